//! Attention of a few queries over one cache head, a *segment* of positions at a time.
//!
//! Segments start at fixed positions and are merged in order. So a query gets the same bits in prefill and in decode,
//! and whether one thread or several compute its segments.

use std::ops::Range;

use arrayvec::ArrayVec;
use moe_core::{CacheType, PAGE_TOKENS, op::CacheRole};

use super::{
    cache::{PageLayout, code_bytes},
    latent::Weighted,
    rows, words,
};
use crate::{
    memory::LINE,
    simd::{Isa, Level, MAX_LANES, Simd, enabled, prefetch, with_simd},
};

/// Long enough that merging is cheap, short enough that a tile's scores stay in the first cache level.
pub const SEGMENT: usize = 8 * PAGE_TOKENS;
/// The most queries in a tile.
pub const QUERIES: usize = 6;
/// The most tiles that go through a segment together.
pub const BUNDLE: usize = 8;

/// Where slabs follow each other, the prefetch runs this much more than a slab ahead.
const EXTRA_LEAD: usize = 4 << 10;

/// One cache, as one head of one sequence sees it.
#[derive(Clone, Copy)]
pub struct CacheHead<'a> {
    pub layout: PageLayout,
    pub bytes: &'a [u8],
    pub pages: &'a [u32],
    pub head: usize,
}

impl<'a> CacheHead<'a> {
    /// The slab of the sequence's `page`th page, if it has one.
    #[inline(always)]
    fn slab(&self, page: usize) -> Option<&'a [u8]> {
        let offset = self.layout.offset(*self.pages.get(page)? as usize, self.head);
        self.bytes.get(offset..offset + self.layout.slab_bytes())
    }

    #[inline(always)]
    pub fn address(&self, page: usize) -> *const u8 {
        self.slab(page).unwrap_or(self.bytes).as_ptr()
    }
}

/// Up to [`QUERIES`] queries that share a cache head.
pub struct Queries<'a> {
    /// `[queries, key width]`, already scaled; or as [`words::encode_query`] writes them, for such keys.
    pub vectors: &'a [f32],
    /// The positions that each sees.
    pub visible: &'a [Range<usize>],
    pub keys: CacheHead<'a>,
    /// The keys again, for latent attention.
    pub values: CacheHead<'a>,
    pub value_width: usize,
    pub soft_cap: Option<f32>,
}

/// Floats in one query's unfinished softmax: the weighted values, then the largest score and the mass.
pub fn partial_len(value_width: usize) -> usize {
    value_width.next_multiple_of(MAX_LANES) + MAX_LANES
}

/// Starts a softmax that has seen nothing, or only its sink.
pub fn start(partial: &mut [f32], sink: Option<f32>) {
    partial.fill(0.0);
    set_statistics(partial, sink.map_or((f32::NEG_INFINITY, 0.0), |sink| (sink, 1.0)));
}

#[inline(always)]
fn statistics(partial: &[f32]) -> (f32, f32) {
    (partial[partial.len() - 2], partial[partial.len() - 1])
}

#[inline(always)]
fn set_statistics(partial: &mut [f32], statistics: (f32, f32)) {
    *partial.last_chunk_mut().expect("a partial ends with its statistics") = statistics.into();
}

/// Adds the next segment's partial to a running one.
#[inline(always)]
pub fn merge(total: &mut [f32], next: &[f32]) {
    let ((max, mass), (next_max, next_mass)) = (statistics(total), statistics(next));
    if next_mass == 0.0 {
        return;
    }
    let (keep, take, max) =
        if next_max > max { ((max - next_max).exp(), 1.0, next_max) } else { (1.0, (next_max - max).exp(), max) };
    for (total, next) in total.iter_mut().zip(next) {
        *total = keep * *total + take * next;
    }
    set_statistics(total, (max, keep * mass + take * next_mass));
}

#[inline(always)]
pub fn finish(partial: &[f32], out: &mut [f32]) {
    let scale = 1.0 / statistics(partial).1;
    for (out, value) in out.iter_mut().zip(partial) {
        *out = value * scale;
    }
}

/// Memory that one thread reuses.
pub struct Scratch {
    scores: Box<[Scores; BUNDLE]>,
    /// One page of values as f32, where the cache does not hold them as whole vectors.
    values: Vec<f32>,
}

#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(align(64))]
struct Scores([[f32; SEGMENT]; QUERIES]);

impl Default for Scratch {
    fn default() -> Self {
        Self { scores: bytemuck::zeroed_box(), values: Vec::new() }
    }
}

/// The segments that any query of the tiles sees.
pub fn segments(tiles: &[Queries]) -> Range<usize> {
    let Range { start, end } = hull(tiles.iter().map(Queries::seen));
    start / SEGMENT..end.div_ceil(SEGMENT)
}

/// Writes the partials of one segment, [`QUERIES`] for each of up to [`BUNDLE`] tiles of one sequence.
///
/// It goes page by page through all tiles, since a page's heads lie side by side: slabs that are far apart come from
/// memory at two thirds of the speed. Each slab prefetches the one that is read next, and the last one `after`.
pub fn attend(isa: Isa, tiles: &[Queries], segment: usize, after: *const u8, scratch: &mut Scratch, out: &mut [f32]) {
    with_simd!(isa, |simd| attend_with(simd, tiles, segment * SEGMENT, after, scratch, out));
}

#[inline(always)]
fn attend_with<S: Simd>(
    simd: S,
    tiles: &[Queries],
    base: usize,
    after: *const u8,
    scratch: &mut Scratch,
    partials: &mut [f32],
) {
    let seen: ArrayVec<_, BUNDLE> = tiles.iter().map(|tile| within(&tile.seen(), base, SEGMENT)).collect();
    let (first, first_page, pages) = (&tiles[0], base / PAGE_TOKENS, pages_of(&hull(seen.iter().cloned())));
    let (tile_len, is_latent) = (
        QUERIES * partial_len(first.value_width),
        first.values.layout.role == CacheRole::Keys && !first.values.layout.has_words,
    );
    let next_slab = |role, index: usize, page: usize| {
        let other_head = tiles[index..].iter().find(|tile| tile.keys.head != tiles[index].keys.head);
        let (tile, page) = other_head.map_or((first, page + 1), |tile| (tile, page));
        match role {
            CacheRole::Keys if page < pages.end => tile.keys.address(first_page + page),
            CacheRole::Keys if !is_latent => tile.values.address(first_page + pages.start),
            CacheRole::Values if page < pages.end => tile.values.address(first_page + page),
            _ => after,
        }
    };
    for page in pages.clone() {
        for (index, (tile, Scores(scores))) in tiles.iter().zip(&mut *scratch.scores).enumerate() {
            let slab = tile.keys.slab(first_page + page).filter(|_| pages_of(&seen[index]).contains(&page));
            let (Some(slab), layout, count) = (slab, tile.keys.layout, tile.visible.len()) else { continue };
            let ahead = next_slab(CacheRole::Keys, index, page);
            if layout.has_words && simd.has_word_dot() {
                let product =
                    words::Scores { queries: tile.vectors, width: layout.width, slab, ahead: lead(slab, ahead) };
                product.write(simd, &mut scores[..count], page);
                continue;
            }
            let b = Codes { kind: layout.kind, bytes: slab, cols: PAGE_TOKENS, rows: layout.width };
            let out = Strided(&mut scores.as_flattened_mut()[page * PAGE_TOKENS..], SEGMENT);
            multiply(simd, count, Strided(tile.vectors, layout.width), b, ahead, Start::Zero, out);
            scale_by_tokens(layout, slab, &mut scores[..count], page);
        }
    }
    for (index, (tile, Scores(scores))) in tiles.iter().zip(&mut *scratch.scores).enumerate() {
        let partials = &mut partials[index * tile_len..][..tile_len / QUERIES * tile.visible.len()];
        tile.weigh(simd, base, seen[index].end, scores, partials);
        if is_latent {
            tile.sum_keys(simd, first_page, seen[index].clone(), scores, partials);
        }
    }
    for page in pages.clone().filter(|_| !is_latent) {
        for (index, (tile, Scores(scores))) in tiles.iter().zip(&mut *scratch.scores).enumerate() {
            // Only places that some query sees: the others may hold NaN, which a weight of zero would not cancel.
            let (places, count) = (within(&seen[index], page * PAGE_TOKENS, PAGE_TOKENS), tile.visible.len());
            let Some(slab) = tile.values.slab(first_page + page).filter(|_| !places.is_empty()) else { continue };
            scale_by_tokens(tile.values.layout, slab, &mut scores[..count], page);
            let weights = Strided(&scores.as_flattened()[page * PAGE_TOKENS + places.start..], SEGMENT);
            let b = tile.value_rows(slab, places, &mut scratch.values);
            let out = Strided(&mut partials[index * tile_len..], tile_len / QUERIES);
            multiply(simd, count, weights, b, next_slab(CacheRole::Values, index, page), Start::Output, out);
        }
    }
}

impl Queries<'_> {
    #[inline(always)]
    fn seen(&self) -> Range<usize> {
        let Range { start, end } = hull(self.visible.iter().cloned());
        start..end.min(self.keys.pages.len() * PAGE_TOKENS)
    }

    /// Turns the first `len` scores of a segment into weights, and starts the partials with their statistics.
    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, base: usize, len: usize, scores: &mut [[f32; SEGMENT]], partials: &mut [f32]) {
        partials.fill(0.0);
        let partials = partials.chunks_mut(partial_len(self.value_width));
        for ((scores, visible), partial) in scores.iter_mut().zip(self.visible).zip(partials) {
            let (visible, scores) = (within(visible, base, len), &mut scores[..len.next_multiple_of(PAGE_TOKENS)]);
            if visible.is_empty() {
                scores.fill(0.0);
                continue;
            }
            if let Some(cap) = self.soft_cap {
                scores[visible.clone()].iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
            }
            if visible.len() < scores.len() {
                scores[..visible.start].fill(f32::NEG_INFINITY);
                scores[visible.end..].fill(f32::NEG_INFINITY);
            }
            set_statistics(partial, rows::exponentiate(simd, scores));
        }
    }

    /// The second product of latent attention.
    #[inline(always)]
    fn sum_keys<S: Simd>(
        &self,
        simd: S,
        first_page: usize,
        seen: Range<usize>,
        weights: &mut [[f32; SEGMENT]; QUERIES],
        partials: &mut [f32],
    ) {
        let (mut slabs, mut mask) = (ArrayVec::<_, { SEGMENT / PAGE_TOKENS }>::new(), [0; SEGMENT]);
        for page in pages_of(&seen) {
            let Some(slab) = self.values.slab(first_page + page) else { continue };
            scale_by_tokens(self.values.layout, slab, &mut weights[..self.visible.len()], page);
            slabs.push((page * PAGE_TOKENS, slab));
        }
        for weights in &mut weights[..self.visible.len()] {
            weights[..seen.start].fill(0.0);
            weights[seen.end..].fill(0.0);
        }
        mask[seen].fill(u32::MAX);
        let weighted = Weighted { kind: self.values.layout.kind, slabs: &slabs, seen: &mask, weights };
        weighted.sum(simd, self.value_width, partials, partial_len(self.value_width));
    }

    #[inline(always)]
    fn value_rows<'a>(&self, slab: &'a [u8], places: Range<usize>, copy: &'a mut Vec<f32>) -> Codes<'a> {
        let (layout, rows) = (self.values.layout, places.len());
        let cols = self.value_width.next_multiple_of(MAX_LANES);
        if layout.width == cols && !layout.has_words {
            let bytes = &slab[places.start * cols * code_bytes(layout.kind)..];
            return Codes { kind: layout.kind, bytes, cols, rows };
        }
        copy.clear();
        for place in places {
            copy.extend((0..self.value_width).map(|channel| layout.code(slab, place, channel)));
            copy.resize(copy.len().next_multiple_of(cols), 0.0);
        }
        Codes { kind: CacheType::F32, bytes: bytemuck::cast_slice(copy), cols, rows }
    }
}

/// Where to prefetch from while `slab` is read, if `next` is read after it.
#[inline(always)]
fn lead(slab: &[u8], next: *const u8) -> *const u8 {
    next.wrapping_add(if next == slab.as_ptr_range().end { EXTRA_LEAD } else { 0 })
}

/// The shortest range that holds all of them.
#[inline(always)]
fn hull(ranges: impl Iterator<Item = Range<usize>>) -> Range<usize> {
    let filled = ranges.filter(|range| !range.is_empty());
    filled.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
}

#[inline(always)]
fn pages_of(places: &Range<usize>) -> Range<usize> {
    places.start / PAGE_TOKENS..places.end.div_ceil(PAGE_TOKENS)
}

/// The part of `range` that lies in `base..base + len`, counted from `base`.
#[inline(always)]
fn within(range: &Range<usize>, base: usize, len: usize) -> Range<usize> {
    let end = range.end.saturating_sub(base).min(len);
    range.start.saturating_sub(base).min(end)..end
}

/// Multiplies one page of scores by the tokens' scales, if the cache has any.
#[inline(always)]
fn scale_by_tokens(layout: PageLayout, slab: &[u8], scores: &mut [[f32; SEGMENT]], page: usize) {
    if layout.kind == CacheType::Q8 {
        for scores in scores {
            for (score, scale) in scores[page * PAGE_TOKENS..][..PAGE_TOKENS].iter_mut().zip(layout.scales(slab)) {
                *score *= scale;
            }
        }
    }
}

/// Rows of floats, and the distance between them.
#[derive(Clone, Copy)]
struct Strided<T>(T, usize);

/// A row-major matrix of cache codes.
#[derive(Clone, Copy)]
struct Codes<'a> {
    kind: CacheType,
    bytes: &'a [u8],
    rows: usize,
    /// A multiple of [`MAX_LANES`].
    cols: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Start {
    Zero,
    Output,
}

/// `out[m] = start + a[m] · b` for `count` rows, while as many bytes as `b` has are prefetched from `ahead`.
#[inline(always)]
fn multiply<S: Simd>(
    simd: S,
    count: usize,
    a: Strided<&[f32]>,
    b: Codes,
    ahead: *const u8,
    start: Start,
    out: Strided<&mut [f32]>,
) {
    assert!((1..=QUERIES).contains(&count) && b.cols.is_multiple_of(MAX_LANES), "a tile of queries and whole vectors");
    let fits = (count - 1) * a.1 + b.rows <= a.0.len() && (count - 1) * out.1 + b.cols <= out.0.len();
    assert!(fits && b.rows * b.cols * code_bytes(b.kind) <= b.bytes.len(), "operands hold their shapes");
    let ahead = lead(b.bytes, ahead);
    let job = Product { a: Strided(a.0.as_ptr(), a.1), b, ahead, start, out: Strided(out.0.as_mut_ptr(), out.1) };
    // SAFETY: the lengths are checked above, and each constant is the kind's size.
    unsafe {
        match b.kind {
            CacheType::F32 => job.by_count::<S, 4>(simd, count),
            CacheType::F16 => job.by_count::<S, 2>(simd, count),
            CacheType::Q8 => job.by_count::<S, 1>(simd, count),
        }
    }
}

/// The operands of [`multiply`]. Its methods need them valid for `count` or `M` rows of codes of `BYTES` bytes.
struct Product<'a> {
    a: Strided<*const f32>,
    b: Codes<'a>,
    ahead: *const u8,
    start: Start,
    out: Strided<*mut f32>,
}

impl Product<'_> {
    #[inline(always)]
    unsafe fn by_count<S: Simd, const BYTES: usize>(&self, simd: S, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match count {
                1 => enabled!(simd, self.by_columns::<S, BYTES, 1>(simd)),
                2 => enabled!(simd, self.by_columns::<S, BYTES, 2>(simd)),
                3 => enabled!(simd, self.by_columns::<S, BYTES, 3>(simd)),
                4 => enabled!(simd, self.by_columns::<S, BYTES, 4>(simd)),
                5 => enabled!(simd, self.by_columns::<S, BYTES, 5>(simd)),
                _ => enabled!(simd, self.by_columns::<S, BYTES, QUERIES>(simd)),
            }
        }
    }

    #[inline(always)]
    unsafe fn by_columns<S: Simd, const BYTES: usize, const M: usize>(&self, simd: S) {
        let mut col = 0;
        while col < self.b.cols {
            let left = (self.b.cols - col) / S::LANES;
            // SAFETY: the caller's promise, and the tile is no wider than what is left.
            col += unsafe {
                if const { 4 * M + 4 < S::REGISTERS } && left >= 4 {
                    self.tile::<S, BYTES, M, 4>(simd, col)
                } else if const { S::LANES < MAX_LANES } {
                    self.tile::<S, BYTES, M, 2>(simd, col)
                } else {
                    self.tile::<S, BYTES, M, 1>(simd, col)
                }
            };
        }
    }

    /// Computes `N` vectors of columns from `col`, and returns how many columns that is.
    #[inline(always)]
    unsafe fn tile<S: Simd, const BYTES: usize, const M: usize, const N: usize>(&self, simd: S, col: usize) -> usize {
        let (Strided(a, a_stride), Strided(out, out_stride)) = (self.a, self.out);
        let tile_bytes = N * S::LANES * BYTES;
        let mut ahead = self.ahead.wrapping_add(col * BYTES * self.b.rows);
        let mut sums = [[simd.splat(0.0); N]; M];
        // SAFETY: the caller's promise.
        unsafe {
            if self.start == Start::Output {
                for m in 0..M {
                    for n in 0..N {
                        sums[m][n] = simd.load_f32(out.add(m * out_stride + col + n * S::LANES).cast());
                    }
                }
            }
            for row in 0..self.b.rows {
                for line in 0..tile_bytes.div_ceil(LINE) {
                    prefetch(ahead.wrapping_add(line * LINE), Level::First);
                }
                ahead = ahead.wrapping_add(tile_bytes);
                let mut vectors = [simd.splat(0.0); N];
                for (n, vector) in vectors.iter_mut().enumerate() {
                    let codes = self.b.bytes.as_ptr().add((row * self.b.cols + col + n * S::LANES) * BYTES);
                    *vector = match BYTES {
                        4 => simd.load_f32(codes),
                        2 => simd.load_f16(codes),
                        _ => simd.to_float(simd.load_i8(codes)),
                    };
                }
                for m in 0..M {
                    let factor = simd.splat(*a.add(m * a_stride + row));
                    for n in 0..N {
                        sums[m][n] = simd.mul_add(factor, vectors[n], sums[m][n]);
                    }
                }
            }
            for m in 0..M {
                for n in 0..N {
                    simd.store_f32(out.add(m * out_stride + col + n * S::LANES).cast(), sums[m][n]);
                }
            }
        }
        N * S::LANES
    }
}
