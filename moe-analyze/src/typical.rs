//! Which tokens each expert is for.

use std::collections::HashMap;

use moe_core::NONE;
use moe_engine::trace::TraceHeader;

/// The most counters. Once they are used up no new kind of token is followed, and by then the frequent ones are.
const MAX_COUNTERS: usize = 8 << 20;

/// Counts edges by kind of token.
pub struct Typical {
    experts: usize,
    k: usize,
    width: usize,
    /// For each token id: how often it came, and its edges `[layers, E]`. Both stop where the first would overflow.
    kinds: HashMap<u32, (u16, Vec<u16>)>,
}

impl Typical {
    pub fn new(header: &TraceHeader) -> Self {
        Self {
            experts: header.experts,
            k: header.k,
            width: header.layers.len() * header.experts,
            kinds: HashMap::new(),
        }
    }

    /// Adds a token with its `[layers, k]` experts.
    pub fn add(&mut self, token: u32, experts: &[u32]) {
        if self.kinds.len() * self.width < MAX_COUNTERS {
            self.kinds.entry(token).or_insert_with(|| (0, vec![0; self.width]));
        }
        let Some((seen, edges)) = self.kinds.get_mut(&token).filter(|(seen, _)| *seen < u16::MAX) else { return };
        *seen += 1;
        for (edges, chosen) in edges.chunks_exact_mut(self.experts).zip(experts.chunks_exact(self.k)) {
            for &expert in chosen.iter().filter(|&&expert| expert != NONE) {
                edges[expert as usize] = edges[expert as usize].saturating_add(1);
            }
        }
    }

    /// For each layer and expert, up to `most` tokens that choose it more often than tokens in general, which do so at
    /// `rates`. Each comes with its edges there and its occurrences.
    pub fn best(&self, rates: &[f64], most: usize) -> Vec<Vec<[u32; 3]>> {
        let mut best: Vec<Vec<(f64, [u32; 3])>> = vec![Vec::new(); self.width];
        for (&token, (seen, edges)) in &self.kinds {
            for ((best, &edges), &usual) in best.iter_mut().zip(edges).zip(rates).filter(|((_, edges), _)| **edges > 1)
            {
                // Evidence grows only with the logarithm of the count, or commas would be typical of everything.
                let rate = f64::from(edges) / (f64::from(*seen) + 1.0);
                let entry = ((rate - usual) * f64::from(edges).ln_1p(), [token, edges.into(), (*seen).into()]);
                let place = best.partition_point(|other| *other > entry);
                if entry.0 > 0.0 && place < most {
                    best.insert(place, entry);
                    best.truncate(most);
                }
            }
        }
        best.into_iter().map(|best| best.into_iter().map(|(_, entry)| entry).collect()).collect()
    }
}
