//! The dispatcher that brings tokens to experts on other ranks.
//!
//! 1. The ranks tell each other their tokens' edges, from which each knows how many rows it gets from whom.
//! 2. A token is sent once to each rank that holds any of its experts, with its edges' weights.
//! 3. Each rank runs its experts on all that has arrived, in one [`Expert::mix`](moe_core::Expert::mix).
//! 4. The weighted sums go back, and are added in order of rank.
//!
//! A rank can receive at most every token of the team, so all shapes are fixed and the pass can be recorded.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use moe_core::{
    Arrival, Bank, Cx, DType, Dense, DispatchInput, Dispatched, Dispatcher, Error, Fabric, NONE, Parcel, Result,
    Routing, Tensor,
};

use crate::{Deal, Ranks, placement::Homes, ranks::end_to_end};

/// The ranks that hold the experts of the same layers, and what joins their devices.
#[derive(Clone)]
pub struct Team {
    /// The members.
    pub ranks: Ranks,
    /// Carries their tensors.
    pub fabric: Arc<dyn Fabric>,
}

/// Serves every edge, on whichever member of a team holds its expert. Each member brings its own tokens, or none.
///
/// All members must issue it together, and all must record their plans again when one does.
#[derive(Clone)]
pub struct AllToAll {
    team: Team,
    homes: Arc<Homes>,
    /// Consecutive members that each hold a slice of the same experts.
    slices: usize,
    bank: Option<Bank>,
    shared: Vec<Dense>,
}

impl AllToAll {
    /// `bank` holds this member's experts in the order of `deal`, or is `None` if it has none.
    ///
    /// If the team is `n` times as large as the deal, each `n` members hold one shard, cut along its hidden units.
    pub fn new(team: Team, experts: usize, deal: &Deal, bank: Option<Bank>) -> Result<Self> {
        let (homes, size) = (Homes::new(deal, experts)?, team.ranks.size());
        let slices = size / homes.shards().max(1);
        let held = bank.as_ref().map_or(0, Bank::slots);
        if slices * homes.shards() != size || homes.slots_of(team.ranks.me() / slices).len() != held {
            return Err(Error::operands(
                "dispatch",
                format!("{:?} with {held} experts does not fit {deal:?}", team.ranks),
            ));
        }
        Ok(Self { team, homes: Arc::new(homes), slices, bank, shared: Vec::new() })
    }

    /// Also adds the output of `shared`, which it computes while the tokens travel. Take them out of the layer.
    pub fn with_shared(self, shared: Vec<Dense>) -> Self {
        Self { shared, ..self }
    }

    /// Issues step 1.
    fn agree_on_paths(&self, cx: &Cx, experts: &Tensor, logits: &Tensor) -> Result<Paths> {
        let (tokens, k) = (experts.rows(), experts.cols());
        let lens: Vec<_> = self.team.ranks.counts(tokens)?.into_iter().map(|tokens| tokens * k).collect();
        let stops = k.min(self.homes.shards()) * self.slices;
        let paths = Paths {
            leaving: cx.temporary(DType::U32, &[tokens * stops])?,
            returning: cx.temporary(DType::U32, &[tokens, stops])?,
            edges: cx.temporary(DType::U32, &[lens.iter().sum::<usize>() / k, k])?,
            crossing: Crossing { team: self.team.clone(), counts: Arc::default() },
        };
        let (ranks, homes, slices) = (self.team.ranks.clone(), self.homes.clone(), self.slices);
        let counts = paths.crossing.counts.clone();
        cx.on_host(
            &[experts, logits],
            &[&paths.leaving, &paths.returning, &paths.edges],
            move |cx, inputs, outputs| {
                let slots = choose_slots(cx, &homes, &inputs[0], &inputs[1])?;
                let visitors = homes.visitors(&slots, k);
                let mut leaving: Vec<u32> = (0..ranks.size()).flat_map(|to| &visitors[to / slices]).copied().collect();
                let (mut returning, mut stops_made) = (vec![NONE; tokens * stops], vec![0; tokens]);
                for (row, token) in (0..).zip(leaving.iter().map(|&token| token as usize)) {
                    returning[token * stops + stops_made[token]] = row;
                    stops_made[token] += 1;
                }
                leaving.resize(tokens * stops, NONE);

                let (all, mine) = (ranks.concatenate(slots, &lens)?, homes.slots_of(ranks.me() / slices));
                let local = |&slot: &u32| if mine.contains(&(slot as usize)) { slot - mine.start as u32 } else { NONE };
                let (mut edges, mut received) = (Vec::with_capacity(all.len()), Vec::new());
                for theirs in end_to_end(lens.iter().copied()) {
                    let guests = all[theirs].chunks(k).filter(|slots| slots.iter().any(|slot| local(slot) != NONE));
                    let before = edges.len();
                    edges.extend(guests.flatten().map(local));
                    received.push((edges.len() - before) / k);
                }
                edges.resize(all.len(), NONE);
                *lock(&counts) = [(0..ranks.size()).map(|to| visitors[to / slices].len()).collect(), received];
                outputs
                    .iter()
                    .zip([leaving, returning, edges])
                    .try_for_each(|(tensor, values)| cx.write(tensor, &values))
            },
        )?;
        Ok(paths)
    }
}

impl Dispatcher for AllToAll {
    fn dispatch(&self, cx: &Cx, input: &DispatchInput, routing: &Routing) -> Result<Dispatched> {
        let (tokens, dealt, gated) = (input.route.tokens, self.homes.experts(), input.route.logits.cols());
        if dealt != gated || routing.experts.cols() == 0 {
            return Err(Error::operands("dispatch", format!("the gate has {gated} experts, but {dealt} are dealt")));
        }
        let Paths { leaving, returning, edges, crossing } =
            self.agree_on_paths(cx, &routing.experts, input.route.logits)?;
        let packed = [cx.gather(tokens.x, &leaving)?, cx.gather(&routing.weights, &leaving)?];
        let travelling = crossing.start(cx, Way::Out, packed, edges.rows())?;
        let shared = self.shared.iter().enumerate().map(|(index, shared)| {
            shared.forward_with(cx, tokens.x, tokens.training.map(|seed| seed.fork(&format!("shared {index}"))))
        });
        let shared = shared.collect::<Result<Vec<_>>>()?;
        let [x, weights] = travelling.finish(cx)?;
        let sums = match &self.bank {
            Some(bank) => input.expert.mix(cx, bank, &x, &Routing { experts: edges, weights }, tokens.training)?,
            // Nothing has come, but the others expect this rank in every exchange, backwards too.
            None => x.clone(),
        };
        drop(x);
        let [sums] = crossing.start(cx, Way::Back, [sums], leaving.len())?.finish(cx)?;
        let routed = cx.combine(&sums, &returning, &cx.filled(returning.shape(), 1.0)?)?;
        let output = shared.iter().try_fold(routed, |sum, shared| cx.add(&sum, shared))?;
        Ok(Dispatched { output, served: routing.clone() })
    }
}

impl fmt::Debug for AllToAll {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AllToAll").field("ranks", &self.team.ranks).field("bank", &self.bank).finish_non_exhaustive()
    }
}

/// Each edge's slot. Its logit chooses among replicas, so that a token goes the same way in any batch.
fn choose_slots(cx: &Cx, homes: &Homes, experts: &Tensor, logits: &Tensor) -> Result<Vec<u32>> {
    let logits: Vec<f32> = if homes.has_replicas() { cx.read(logits)? } else { Vec::new() };
    let slot = |(edge, expert): (usize, u32)| {
        homes.slot(expert, || logits[edge / experts.cols() * homes.experts() + expert as usize].to_bits())
    };
    Ok(cx.read(experts)?.into_iter().enumerate().map(slot).collect())
}

/// How the tokens of one pass travel. Unused places hold [`NONE`].
struct Paths {
    /// The token in each row that is sent, in order of destination.
    leaving: Tensor,
    /// For each token, the rows that come back for it.
    returning: Tensor,
    /// For each row that arrives here, its edges' places in this member's bank.
    edges: Tensor,
    crossing: Crossing,
}

#[derive(Clone, Copy)]
enum Way {
    /// From the tokens' ranks to the experts'.
    Out,
    Back,
}

/// Moves rows along some [`Paths`], in either direction.
#[derive(Clone)]
struct Crossing {
    team: Team,
    /// The rows for each member and those from each, on the way out. Each run of the pass sets them anew.
    counts: Arc<Mutex<[Vec<usize>; 2]>>,
}

impl Crossing {
    fn send(&self, way: Way, from: &[Tensor], to: &[Tensor]) -> Result<Arrival> {
        let [out, back] = &*lock(&self.counts);
        let parcels = |tensors: &[Tensor], counts: &[usize]| {
            let runs = end_to_end(counts.iter().copied()).enumerate().filter(|(_, rows)| !rows.is_empty());
            let runs = runs.map(|(member, rows)| (self.team.ranks.rank_of(member), rows));
            let parcels = runs.flat_map(|(rank, rows)| tensors.iter().map(move |x| Parcel::new(rank, x, rows.clone())));
            parcels.collect::<Result<Vec<_>>>()
        };
        let [sent, received] = match way {
            Way::Out => [out, back],
            Way::Back => [back, out],
        };
        self.team.fabric.start(&parcels(from, sent)?, &parcels(to, received)?)
    }

    /// Issues the start of an exchange into tensors of `rows` rows.
    fn start<const N: usize>(&self, cx: &Cx, way: Way, from: [Tensor; N], rows: usize) -> Result<Travelling<N>> {
        let to =
            from.iter().map(|tensor| cx.temporary(DType::F32, &[rows, tensor.cols()])).collect::<Result<Vec<_>>>()?;
        let arrival = Arc::<Mutex<_>>::default();
        let (crossing, started) = (self.clone(), arrival.clone());
        cx.unwatched().on_host(&from.each_ref(), &Vec::from_iter(&to), move |_, from, to| {
            crossing.send(way, from, to).map(|arrival| *lock(&started) = Some(arrival))
        })?;
        Ok(Travelling { crossing: self.clone(), way, from, to, arrival })
    }
}

/// An exchange that has been started. It keeps its tensors from being reused.
struct Travelling<const N: usize> {
    crossing: Crossing,
    way: Way,
    from: [Tensor; N],
    to: Vec<Tensor>,
    arrival: Arc<Mutex<Option<Arrival>>>,
}

impl<const N: usize> Travelling<N> {
    /// Issues its end, and returns what was received. Gradients go the same paths the other way.
    fn finish(self, cx: &Cx) -> Result<[Tensor; N]> {
        let Self { crossing, way, from, to, arrival } = self;
        let arrive = move |_: &Cx, _: &[Tensor], _: &[Tensor]| lock(&arrival).take().map_or(Ok(()), |arrive| arrive());
        let forward = |cx: &Cx| cx.on_host(&from.each_ref(), &Vec::from_iter(&to), arrive).map(|()| to.clone());
        let (opposite, rows) = (if matches!(way, Way::Out) { Way::Back } else { Way::Out }, from[0].rows());
        let adjoint = move |cx: &Cx, slopes: &[Tensor]| {
            let slopes: [_; N] = std::array::from_fn(|index| slopes[index].clone());
            Ok(crossing.start(cx, opposite, slopes, rows)?.finish(cx)?.map(Some).into())
        };
        Ok(cx.with_adjoint(&from.each_ref(), forward, adjoint)?.try_into().expect("each tensor has its twin"))
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
