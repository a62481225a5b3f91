//! Choosing entries of a cache, and attending to them. Keys are decoded a tile at a time, once for many heads.

use arrayvec::ArrayVec;
use moe_core::{CacheType, PAGE_TOKENS, Result, op::*};

use super::{Executor, rotary::page_layout};
use crate::{
    kernel::{cache::PageLayout, rows::exponentiate},
    memory::{Input, input, optional_input, output, row},
    simd::{Isa, Simd, with_simd},
};

/// Keys in a tile, and channels of values that are summed together.
const TILE: usize = 64;
/// The most heads in one task. Fewer would decode keys more often; more would leave threads idle on one token.
const TASK_HEADS: usize = 32;

type Line = [f32; TILE];

/// One row's scores, and scratch to rank them.
#[derive(Default)]
pub struct Ranking {
    scores: Vec<f32>,
    order: Vec<u32>,
}

/// [`Entries`] whose cache is locked.
struct Locked<'a> {
    entries: &'a Entries,
    layout: PageLayout,
    bytes: Input<'a, u8>,
}

impl<'a> Locked<'a> {
    fn new(isa: Isa, entries: &'a Entries) -> Result<Self> {
        Ok(Self { entries, layout: page_layout(isa, &entries.cache, CacheRole::Keys), bytes: input(&entries.cache)? })
    }

    /// Writes an entry into one column of `tile`, `[W, TILE]`.
    #[inline(always)]
    fn decode(&self, pages: &[u32], entry: usize, tile: &mut [Line], column: usize) {
        let slot = self.entries.slot(pages, entry);
        let (page, place) = (slot / PAGE_TOKENS, slot % PAGE_TOKENS);
        let Some(slab) = self.bytes.chunks_exact(self.layout.slab_bytes()).nth(page) else {
            return tile.iter_mut().for_each(|line| line[column] = 0.0);
        };
        let scale = if self.layout.kind == CacheType::Q8 { self.layout.scales(slab)[place] } else { 1.0 };
        for (channel, line) in tile.iter_mut().enumerate() {
            line[column] = scale * self.layout.code(slab, place, channel);
        }
    }
}

/// `sum += Σ factors[i] * lines[i]`.
#[inline(always)]
fn add_lines<S: Simd>(simd: S, sum: &mut Line, factors: &[f32], lines: &[Line]) {
    const VECTORS: usize = 4;
    for first in (0..TILE).step_by(VECTORS * S::LANES) {
        let mut sums = [simd.splat(0.0); VECTORS];
        for (&factor, line) in factors.iter().zip(lines) {
            for v in 0..VECTORS {
                sums[v] = simd.mul_add(simd.splat(factor), simd.load(&line[first + v * S::LANES..]), sums[v]);
            }
        }
        for v in 0..VECTORS {
            let sum = &mut sum[first + v * S::LANES..];
            simd.store(sum, simd.add(simd.load(sum), sums[v]));
        }
    }
}

impl Executor {
    pub(super) fn select_entries(&mut self, op: &SelectEntries) -> Result<()> {
        let SelectEntries { q, weights, entries, sequences: Sequences { starts, positions, pages }, ids } = op;
        let (isa, heads, width, k, table_width) = (self.isa, weights.cols(), q.cols(), ids.cols(), pages.cols());
        let (q, weights, keys) = (input::<f32>(q)?, input::<f32>(weights)?, Locked::new(isa, entries)?);
        let (starts, positions, table) = (input::<u32>(starts)?, input::<u32>(positions)?, input::<u32>(pages)?);
        let (mut ids, Ranking { scores, order }) = (output::<u32>(ids)?, &mut self.ranking);
        for (sequence, rows) in super::ranges(&starts, positions.len()).enumerate() {
            for token in rows {
                let (pages, visible) =
                    (row(&table, sequence, table_width), entries.visible(positions[token], table_width));
                let queries = row(&q, token, heads * width).chunks_exact(width).zip(row(&weights, token, heads));
                scores.clear();
                scores.resize(visible.next_multiple_of(TILE), 0.0);
                // While all entries are kept, their scores do not matter.
                let scored = if visible > k { &mut scores[..] } else { &mut [] };
                self.pool.for_rows_with(&mut self.scratch, scored, TILE, |index, scores, scratch| {
                    scratch.floats.resize(width * TILE, 0.0);
                    let tile = scratch.floats.as_chunks_mut().0;
                    with_simd!(isa, |simd| {
                        for entry in index * TILE..visible.min((index + 1) * TILE) {
                            keys.decode(pages, entry, tile, entry % TILE);
                        }
                        for (q, weight) in queries.clone() {
                            let mut products = [0.0; TILE];
                            add_lines(simd, &mut products, q, tile);
                            for (score, product) in scores.iter_mut().zip(products) {
                                *score += weight * product.max(0.0);
                            }
                        }
                    });
                });
                SelectEntries::choose(&scores[..visible], order, &mut ids[token * k..][..k]);
            }
        }
        Ok(())
    }

    pub(super) fn sparse_attention(&mut self, op: &SparseAttention) -> Result<()> {
        let SparseAttention { q, entries, chosen, recent, sequences, scale, sinks, out } = op;
        let Sequences { starts, positions, pages } = sequences;
        let (isa, heads, width, value_width, table_width) =
            (self.isa, q.shape()[1], q.cols(), out.cols(), pages.cols());
        let (k, all) = (chosen.as_ref().map_or(0, |chosen| chosen.cols()), Locked::new(isa, entries)?);
        let recent = match recent {
            Some(Recent { entries, pages, window }) => {
                Some((Locked::new(isa, entries)?, input::<u32>(pages)?, *window))
            }
            None => None,
        };
        let (q, chosen) = (input::<f32>(q)?, optional_input::<u32>(chosen.as_ref())?);
        let (starts, positions, table) = (input::<u32>(starts)?, input::<u32>(positions)?, input::<u32>(pages)?);
        let (sinks, mut out) = (optional_input::<f32>(sinks.as_ref())?, output::<f32>(out)?);
        let task_heads = (1..=TASK_HEADS).rfind(|count| heads % count == 0).unwrap_or(1);
        let strips = value_width.div_ceil(TILE);
        self.pool.for_rows_with(&mut self.scratch, &mut out, task_heads * value_width, |task, out, scratch| {
            let (token, first_head) = (task * task_heads / heads, task * task_heads % heads);
            let sequence = super::ranges(&starts, positions.len()).position(|rows| rows.contains(&token));
            let own = sequence.map_or(0..0, |sequence| sequence * table_width..(sequence + 1) * table_width);
            let pages = &table[own.clone()];
            let visible = |keys: &Locked| keys.entries.visible(positions[token], pages.len());
            let (listed, unlisted) =
                chosen.as_ref().map_or((&[][..], visible(&all)), |chosen| (row(chosen, token, k), 0));
            let older = listed.iter().map(|&id| id as usize).filter(|&id| id < visible(&all)).chain(0..unlisted);
            let latest = recent.iter().flat_map(|(keys, table, window)| {
                let pages = &table[own.clone()];
                (visible(keys).saturating_sub(*window)..visible(keys)).map(move |id| (keys, pages, id))
            });
            let mut wanted = older.map(|id| (&all, pages, id)).chain(latest).peekable();

            scratch.floats.resize((width + strips * (TILE + task_heads)) * TILE, 0.0);
            let (keys, rest) = scratch.floats.as_chunks_mut().0.split_at_mut(width);
            let (values, sums) = rest.split_at_mut(strips * TILE);
            sums.fill([0.0; TILE]);
            let start = |head: usize| sinks.as_ref().map_or((f32::NEG_INFINITY, 0.0), |sinks| (sinks[head], 1.0));
            let mut totals: ArrayVec<_, TASK_HEADS> = (first_head..first_head + task_heads).map(start).collect();
            while wanted.peek().is_some() {
                with_simd!(isa, |simd| {
                    let mut count = 0;
                    for (source, pages, id) in wanted.by_ref().take(TILE) {
                        source.decode(pages, id, keys, count);
                        for channel in 0..value_width {
                            values[channel / TILE * TILE + count][channel % TILE] = keys[channel][count];
                        }
                        count += 1;
                    }
                    let queries = row(&q, task, task_heads * width).chunks_exact(width);
                    for ((q, total), sums) in queries.zip(&mut totals).zip(sums.chunks_exact_mut(strips)) {
                        attend(simd, q, *scale, [keys, values], count, total, sums);
                    }
                });
            }
            for ((out, sums), (_, mass)) in out.chunks_exact_mut(value_width).zip(sums.chunks_exact(strips)).zip(totals)
            {
                let share = if mass == 0.0 { 0.0 } else { mass.recip() };
                out.iter_mut().zip(sums.as_flattened()).for_each(|(out, sum)| *out = share * sum);
            }
        });
        Ok(())
    }
}

/// Adds the first `count` keys of a tile to one head's running softmax: its largest score, its mass and its sums.
#[inline(always)]
fn attend<S: Simd>(
    simd: S,
    q: &[f32],
    scale: f32,
    [keys, values]: [&[Line]; 2],
    count: usize,
    (peak, mass): &mut (f32, f32),
    sums: &mut [Line],
) {
    let mut scores = [0.0; TILE];
    add_lines(simd, &mut scores, q, keys);
    for score in &mut scores {
        *score *= scale;
    }
    scores[count..].fill(f32::NEG_INFINITY);
    let (own_peak, own_mass) = exponentiate(simd, &mut scores);
    let new_peak = own_peak.max(*peak);
    let (fade, weight) = ((*peak - new_peak).exp(), (own_peak - new_peak).exp());
    (*peak, *mass) = (new_peak, *mass * fade + own_mass * weight);
    for score in &mut scores {
        *score *= weight;
    }
    for (sum, values) in sums.iter_mut().zip(values.chunks_exact(TILE)) {
        for sum in &mut *sum {
            *sum *= fade;
        }
        add_lines(simd, sum, &scores[..count], values);
    }
}
