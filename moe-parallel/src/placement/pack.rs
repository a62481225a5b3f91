//! Replicating hot experts and packing them so that the busiest shard has little to do.
//!
//! A greedy start is improved by local search. The search weighs several samples of the load, such as the parts of a
//! text, so it prefers deals that stay even as the text changes to one that is even only in sum.

use moe_core::{Error, Result};

use super::Deal;
use crate::mesh::share;

/// The search ends sooner when no move helps.
const MAX_ROUNDS: usize = 24;
/// A move must gain this share of the cost, so that rounding cannot make it go round in circles.
const LEAST_GAIN: f64 = 1e-9;

/// What one layer's experts are packed into.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Room {
    /// How many shards there are.
    pub shards: usize,
    /// How many experts they hold together, replicas included.
    pub slots: usize,
    /// The machines, each with equally many consecutive shards.
    pub nodes: usize,
    /// The equal runs of consecutive experts that a router keeps tokens to; 1 if it has none.
    pub groups: usize,
}

impl Room {
    /// Whether each group of experts can be kept on one node.
    pub fn keeps_groups(self) -> bool {
        self.nodes > 1 && [self.groups, self.shards, self.slots].iter().all(|count| count.is_multiple_of(self.nodes))
    }
}

impl Deal {
    /// A deal that evens out `samples`, each of which has one load for each expert.
    pub fn balanced(samples: &[Vec<f64>], room: Room) -> Result<Self> {
        let experts = samples.first().map_or(0, Vec::len);
        let Room { shards, slots, nodes, groups } = room;
        if experts == 0 || !experts.is_multiple_of(groups) || samples.iter().any(|sample| sample.len() != experts) {
            return Err(Error::operands("placement", "it needs the same number of loads in each sample and group"));
        }
        let most = experts * shards / if room.keeps_groups() { nodes } else { 1 };
        if !(experts..=most).contains(&slots) {
            let [least, most] = [experts.div_ceil(shards), most / shards];
            let problem = format!("each of {shards} shards can hold {least} to {most} of the {experts} experts");
            return Err(Error::setting("slots", problem));
        }
        let by_expert = |expert| samples.iter().map(|sample| sample[expert]).collect();
        let loads: Vec<Vec<f64>> = (0..experts).map(by_expert).collect();
        if !room.keeps_groups() {
            return Ok(Self(pack(&loads, shards, slots)));
        }
        let members = |group| share(experts, groups, group);
        let of_group = |group| samples.iter().map(|sample| sample[members(group)].iter().sum()).collect();
        let mut deal = Vec::new();
        for groups in pack(&(0..groups).map(of_group).collect::<Vec<_>>(), nodes, groups) {
            let local: Vec<_> = groups.into_iter().flat_map(members).collect();
            let loads: Vec<_> = local.iter().map(|&expert| loads[expert].clone()).collect();
            let bins = pack(&loads, shards / nodes, slots / nodes);
            deal.extend(bins.into_iter().map(|bin| bin.into_iter().map(|item| local[item]).collect()));
        }
        Ok(Self(deal))
    }
}

/// Puts `slots` copies of items into `bins` bins. `loads` is by item and sample.
fn pack(loads: &[Vec<f64>], bins: usize, slots: usize) -> Vec<Vec<usize>> {
    let mut packing = Packing::greedy(loads, bins, slots);
    for _ in 0..MAX_ROUNDS {
        if !(packing.swap_items() | packing.move_copies()) {
            break;
        }
    }
    packing.bins.iter_mut().for_each(|bin| bin.sort_unstable());
    packing.bins
}

/// A high power stands for the maximum, and still rewards relieving the second busiest bin.
fn cost(load: f64) -> f64 {
    load.powi(8)
}

#[derive(Clone)]
struct Packing<'a> {
    loads: &'a [Vec<f64>],
    copies: Vec<usize>,
    bins: Vec<Vec<usize>>,
}

impl<'a> Packing<'a> {
    /// Each spare slot goes to the item with the heaviest copies; then each copy, heaviest first, to the lightest bin.
    fn greedy(loads: &'a [Vec<f64>], count: usize, slots: usize) -> Self {
        let (totals, mut copies) =
            (Vec::from_iter(loads.iter().map(|load| load.iter().sum::<f64>())), vec![1; loads.len()]);
        let heavier = |copies: &[usize], a: usize, b: usize| {
            (totals[b] / copies[b] as f64).total_cmp(&(totals[a] / copies[a] as f64))
        };
        for _ in loads.len()..slots {
            let hottest = (0..loads.len()).filter(|&item| copies[item] < count).min_by(|&a, &b| heavier(&copies, a, b));
            copies[hottest.expect("the slots are at most one of each item in each bin")] += 1;
        }
        let mut order: Vec<_> = (0..loads.len()).flat_map(|item| std::iter::repeat_n(item, copies[item])).collect();
        order.sort_by(|&a, &b| heavier(&copies, a, b));
        let (mut bins, mut weights) = (vec![Vec::new(); count], vec![0.0_f64; count]);
        for item in order {
            let open = (0..count).filter(|&bin| bins[bin].len() < share(slots, count, bin).len());
            // A second copy in one bin relieves nobody, so it comes last.
            let has = |bin: usize| bins[bin].contains(&item);
            let bin = open.min_by(|&a, &b| has(a).cmp(&has(b)).then(weights[a].total_cmp(&weights[b])));
            let bin = bin.expect("there are as many slots as copies");
            bins[bin].push(item);
            weights[bin] += totals[item] / copies[item] as f64;
        }
        Self { loads, copies, bins }
    }

    /// One copy's load, by sample.
    fn portion(&self, item: usize) -> impl Iterator<Item = f64> {
        let fraction = (self.copies[item] as f64).recip();
        self.loads[item].iter().map(move |load| load * fraction)
    }

    /// A bin's load, by sample.
    fn weight(&self, bin: usize) -> Vec<f64> {
        let mut sums = vec![0.0; self.loads[0].len()];
        for &item in &self.bins[bin] {
            sums.iter_mut().zip(self.portion(item)).for_each(|(sum, load)| *sum += load);
        }
        sums
    }

    fn cost_of(&self, bin: usize) -> f64 {
        self.weight(bin).into_iter().map(cost).sum()
    }

    /// The cost of all bins, and the sum over samples of the heaviest one's load.
    fn score(&self) -> [f64; 2] {
        let weights: Vec<_> = (0..self.bins.len()).map(|bin| self.weight(bin)).collect();
        let peak = |sample: usize| weights.iter().map(|weight| weight[sample]).fold(0.0, f64::max);
        [weights.iter().flatten().copied().map(cost).sum(), (0..self.loads[0].len()).map(peak).sum()]
    }

    /// Makes the best swap between each two bins, if it helps. Returns whether any did.
    fn swap_items(&mut self) -> bool {
        let (mut weights, mut has_helped) = (Vec::from_iter((0..self.bins.len()).map(|bin| self.weight(bin))), false);
        for (a, b) in (0..self.bins.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            if self.bins[a].len() + self.bins[b].len() <= 2 {
                continue;
            }
            let movable = |from: usize, to: usize| {
                let (items, there) = (self.bins[from].iter().copied().enumerate(), &self.bins[to]);
                items.filter(|(_, item)| !there.contains(item)).collect::<Vec<_>>()
            };
            let (ours, theirs) = (movable(a, b), movable(b, a));
            let before: f64 = weights[a].iter().chain(&weights[b]).copied().map(cost).sum();
            let (mut least, mut best) = (before * (1.0 - LEAST_GAIN), None);
            for (&(here, given), &(there, taken)) in ours.iter().flat_map(|ours| theirs.iter().map(move |t| (ours, t)))
            {
                let shifts = self.portion(taken).zip(self.portion(given)).map(|(taken, given)| taken - given);
                let pairs = weights[a].iter().zip(&weights[b]).zip(shifts);
                let after: f64 = pairs.map(|((a, b), shift)| cost(a + shift) + cost(b - shift)).sum();
                if after < least {
                    (least, best) = (after, Some((here, given, there, taken)));
                }
            }
            if let Some((here, given, there, taken)) = best {
                (self.bins[a][here], self.bins[b][there], has_helped) = (taken, given, true);
                (weights[a], weights[b]) = (self.weight(a), self.weight(b));
            }
        }
        has_helped
    }

    /// Gives a spare copy's slot to an item of the costliest bin, if some such move helps and raises no peak.
    fn move_copies(&mut self) -> bool {
        let costs: Vec<_> = (0..self.bins.len()).map(|bin| self.cost_of(bin)).collect();
        let worst = (0..costs.len()).max_by(|&a, &b| costs[a].total_cmp(&costs[b])).expect("there is a bin");
        let ([before, peak], mut best) = (self.score(), None);
        let mut least = before * (1.0 - LEAST_GAIN);
        for (bin, held) in self.bins.iter().enumerate() {
            for (place, &spare) in held.iter().enumerate().filter(|(_, item)| self.copies[**item] > 1) {
                for &hot in self.bins[worst].iter().filter(|item| !held.contains(item)) {
                    let mut trial = self.clone();
                    trial.bins[bin][place] = hot;
                    trial.copies[hot] += 1;
                    trial.copies[spare] -= 1;
                    let [after, new_peak] = trial.score();
                    if after < least && new_peak <= peak {
                        (least, best) = (after, Some(trial));
                    }
                }
            }
        }
        best.map(|best| *self = best).is_some()
    }
}
