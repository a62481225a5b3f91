//! Drafts from the model's own heads for multi-token prediction (MTP).
//!
//! Row `i` of the first head reads the model's hidden state at `i` and token `i + 1`, and predicts token `i + 2`. Each
//! further head reads the one before it and looks one token further. The last head also reads its own output, to go on.
//!
//! A head attends to all its earlier rows, so it must see every token. It does that in arrears and in large batches,
//! which costs little, unless it is asked for a draft.

use std::time::Instant;

use moe_core::{Draw, NONE};

use super::{
    Drafter, Source,
    cost::{StepCost, follow},
};
use crate::{
    RequestId, Result, Runner,
    active::ActiveRequest,
    runner::{HeadFeed, Predicted},
};

const LENGTHS: [usize; 3] = [1, 2, 3];
/// The rows that the heads catch up on at once.
const CHUNK: usize = 128;
/// The rows that a pass for a draft may have. All but the last are tokens that a probe can check the head against.
const RECENT: usize = 9;
/// The first token's rate of acceptance before any is measured, and each further token's share of the one before.
const PRIOR_RATES: [f32; LENGTHS.len()] = [0.75, 0.9, 0.9];
/// A prior counts as this many guesses.
const PRIOR_GUESSES: f32 = 3.0;
/// A rate follows about this many of the latest guesses.
const REMEMBERED_GUESSES: f32 = 48.0;
/// The share of its time that an engine may lose on drafts, beyond what earlier ones have gained.
const PROBING: f32 = 0.0075;
/// The steps that it may lose at the start. It never owes more than this for new plans.
const FIRST_CREDIT: f32 = 1.0;
/// The most steps that it saves up. They carry good heads through a bad run.
const MOST_CREDIT: f32 = 8.0;

/// The hidden states of a sequence's last rows, which the heads have not read yet.
#[derive(Debug, Default)]
pub struct Backlog {
    /// `[rows, D]`.
    hidden: Vec<f32>,
    rows: usize,
    /// The position after the last row.
    end: usize,
}

impl Backlog {
    /// Adds rows of `width` values, after which the sequence has `end` tokens.
    pub fn push(&mut self, hidden: &[f32], width: usize, end: usize) {
        let rows = hidden.len() / width;
        if self.end + rows != end {
            *self = Self::default();
        }
        self.hidden.extend(hidden);
        self.rows += rows;
        self.end = end;
    }

    fn start(&self) -> usize {
        self.end - self.rows
    }

    fn first(&self, rows: usize) -> &[f32] {
        &self.hidden[..self.hidden.len() / self.rows * rows]
    }

    fn drop_first(&mut self, rows: usize) {
        self.hidden.drain(..self.first(rows).len());
        self.hidden.shrink_to(2 * self.hidden.len());
        self.rows -= rows;
    }
}

/// The rows of a job that wait for the heads. After a failed step they may be of other positions, and then none do.
fn waiting(job: &ActiveRequest) -> usize {
    if job.backlog.end == job.sequence.len() { job.backlog.rows } else { 0 }
}

/// How often the token at one place in a draft was right, if those before it were.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    right: f32,
    guesses: f32,
}

impl Tally {
    fn add(&mut self, is_right: bool) {
        self.fade();
        self.right += f32::from(is_right);
        self.guesses += 1.0;
    }

    fn fade(&mut self) {
        let kept = 1.0 - REMEMBERED_GUESSES.recip();
        self.right *= kept;
        self.guesses *= kept;
    }
}

/// One job's way through the heads.
struct Work<'a> {
    job: &'a mut ActiveRequest,
    /// How many of the backlog's first rows go through.
    rows: usize,
    /// The length of the draft that is wanted.
    wanted: usize,
    guesses: Vec<u32>,
    /// What the next pass reads.
    hidden: Vec<f32>,
}

impl<'a> Work<'a> {
    fn new(job: &'a mut ActiveRequest, rows: usize, wanted: usize) -> Self {
        Self { hidden: job.backlog.first(rows).to_vec(), job, rows, wanted, guesses: Vec::new() }
    }

    /// The job's part of the pass for place `depth` of its draft, with this many `heads`.
    fn feed(&mut self, depth: usize, heads: usize) -> HeadFeed<'_> {
        let text = &self.job.tokens;
        let (start, rows, shift) = match depth.checked_sub(heads) {
            None => (self.job.backlog.start(), self.rows, depth + 1),
            Some(beyond) => (self.job.backlog.end + beyond, 1, heads),
        };
        // A token that is neither known nor guessed may be any, since its row is fed again later.
        let token = |position: usize| text.get(position).or_else(|| self.guesses.get(position - text.len()));
        let tokens = (start..start + rows).map(|row| token(row + shift).copied().unwrap_or(0)).collect();
        // With the model's own random number, a head that has nearly its distribution mostly draws its token.
        let draws = Vec::from_iter((depth < self.wanted).then(|| self.job.draw_at(text.len() + depth)));
        HeadFeed { sequence: &mut self.job.sequence, start, tokens, hidden: &self.hidden, draws }
    }
}

pub struct MtpDrafter {
    heads: usize,
    tallies: [Tally; LENGTHS.len()],
    /// The time of one pass of a head, in steps of the same jobs.
    pass_cost: f32,
    /// The steps that drafts may still lose.
    credit: f32,
    /// The steps that new plans have taken. They are paid off before any credit is earned.
    debt: f32,
    /// The job whose next draft is a probe.
    probed: Option<RequestId>,
}

impl MtpDrafter {
    pub fn new(runner: &Runner) -> Self {
        let spec = runner.spec();
        let output_head = (spec.vocabulary * spec.width) as f32 / spec.active_parameters() as f32;
        Self {
            heads: runner.mtp_heads(),
            tallies: Default::default(),
            pass_cost: output_head + 1.0 / spec.layers.len() as f32,
            credit: FIRST_CREDIT,
            debt: 0.0,
            probed: None,
        }
    }

    /// Takes the rows of `works` through every head, and on through the last until each has its guesses.
    fn run(&self, runner: &mut Runner, works: &mut [Work]) -> Result<()> {
        for depth in 0..works.iter().map(|work| work.wanted).fold(self.heads, usize::max) {
            let mut going: Vec<_> = works.iter_mut().filter(|work| depth < work.wanted.max(self.heads)).collect();
            if going.is_empty() {
                break;
            }
            let mut feeds: Vec<_> = going.iter_mut().map(|work| work.feed(depth, self.heads)).collect();
            let predicted = runner.predict(depth.min(self.heads - 1), &mut feeds)?;
            for (work, Predicted { tokens, hidden }) in going.into_iter().zip(predicted) {
                work.hidden = hidden;
                match tokens[..] {
                    [NONE] => work.wanted = work.guesses.len(),
                    _ => work.guesses.extend(tokens),
                }
            }
        }
        for work in works {
            let with_known_tokens = work.job.backlog.rows.saturating_sub(self.heads - 1);
            work.job.backlog.drop_first(work.rows.min(with_known_tokens));
        }
        Ok(())
    }

    /// Has the heads read a job's backlog, but for its [`RECENT`] rows, while at least `least` rows are due.
    fn catch_up(&self, runner: &mut Runner, job: &mut ActiveRequest, least: usize) -> Result<()> {
        while waiting(job) >= RECENT + least {
            let rows = (waiting(job) - RECENT).min(CHUNK);
            self.run(runner, &mut [Work::new(job, rows, 0)])?;
        }
        Ok(())
    }

    /// Fills in the planned drafts, and catches up on any backlog that is due.
    fn make_drafts(
        &mut self,
        runner: &mut Runner,
        jobs: &mut [ActiveRequest],
        source: Source,
        cost: &StepCost,
    ) -> Result<()> {
        let probed = self.probed.take();
        let mut works = Vec::new();
        for job in jobs {
            let wanted = job.draft().filter(|draft| draft.source == source).map(|draft| draft.len);
            self.catch_up(runner, job, if wanted.is_some() { 1 } else { CHUNK })?;
            let Some(wanted) = wanted else { continue };
            if probed == Some(job.id) {
                self.audit(runner, job)?;
            }
            let rows = waiting(job);
            works.push(Work::new(job, rows, wanted));
        }
        let Some(longest) = works.iter().map(|work| work.wanted).max() else { return Ok(()) };
        let step = cost.of(works.len());
        let plans = runner.plans_recorded();
        let start = Instant::now();
        self.run(runner, &mut works)?;
        if let Some(steps) = cost.in_steps(start.elapsed()).filter(|_| plans == runner.plans_recorded()) {
            self.pass_cost = follow(self.pass_cost, steps / step / longest.max(self.heads) as f32);
        }
        self.credit -= self.cost(longest) * step;
        works.into_iter().for_each(|work| work.job.fill_draft(&work.guesses));
        Ok(())
    }

    /// Counts how many of the latest tokens of an answer the first head would have guessed.
    fn audit(&mut self, runner: &mut Runner, job: &mut ActiveRequest) -> Result<()> {
        let start = job.backlog.start();
        let rows = RECENT - 1;
        if waiting(job) < RECENT || start + 2 < job.prompt_len() {
            return Ok(());
        }
        let draws: Vec<Draw> = (start + 2..).take(rows).map(|position| job.draw_at(position)).collect();
        let tokens = job.tokens[start + 1..][..rows].to_vec();
        let feed = HeadFeed { sequence: &mut job.sequence, start, tokens, hidden: job.backlog.first(rows), draws };
        for (guess, token) in runner.predict(0, &mut [feed])?.remove(0).tokens.iter().zip(&job.tokens[start + 2..]) {
            self.tallies[0].add(guess == token);
        }
        Ok(())
    }
}

impl Drafter for MtpDrafter {
    fn lengths(&self) -> &'static [usize] {
        &LENGTHS
    }

    fn expected(&self, job: &ActiveRequest, len: usize) -> f32 {
        if waiting(job) == 0 || self.credit <= 0.0 {
            return 0.0;
        }
        let mut rate = 1.0;
        let mut all_right = 1.0;
        let mut sum = 0.0;
        for (tally, prior) in self.tallies.iter().zip(PRIOR_RATES).take(len) {
            rate = (tally.right + PRIOR_GUESSES * prior * rate) / (tally.guesses + PRIOR_GUESSES);
            all_right *= rate;
            sum += all_right;
        }
        sum
    }

    fn cost(&self, len: usize) -> f32 {
        len.max(self.heads) as f32 * self.pass_cost
    }

    fn probes(&mut self, job: &ActiveRequest, loss: f32) -> bool {
        let has_paused = waiting(job) >= RECENT;
        let audit = if has_paused { 2.0 * self.pass_cost } else { 0.0 };
        // After a pause, a probe is saved up for.
        let price = if has_paused { (loss + audit).min(FIRST_CREDIT) } else { 0.0 };
        if self.credit <= 0.0 || self.credit < price || self.probed.is_some() || waiting(job) == 0 {
            return false;
        }
        self.credit -= audit + PROBING;
        self.probed = Some(job.id);
        true
    }

    fn draft(
        &mut self,
        runner: &mut Runner,
        jobs: &mut [ActiveRequest],
        source: Source,
        cost: &StepCost,
    ) -> Result<()> {
        let decoding = jobs.iter().filter(|job| job.is_decoding()).count();
        let income = PROBING * cost.of(decoding.max(1));
        let repaid = self.debt.min(income);
        self.debt -= repaid;
        self.credit = (self.credit + income - repaid).min(MOST_CREDIT);
        let plans = runner.plans_recorded();
        let start = Instant::now();
        self.make_drafts(runner, jobs, source, cost)?;
        // On a small model, the first run of a plan takes several steps.
        if let Some(steps) = cost.in_steps(start.elapsed()).filter(|_| plans < runner.plans_recorded()) {
            self.debt = (self.debt + steps).min(FIRST_CREDIT);
        }
        Ok(())
    }

    fn score(&mut self, len: usize, accepted: usize, gain: f32) {
        self.credit = (self.credit + gain).min(MOST_CREDIT);
        for (place, tally) in self.tallies.iter_mut().enumerate().take(len.min(accepted + 1)) {
            tally.add(place < accepted);
        }
        // Places that are no longer drafted return to their priors, so that they are tried again.
        self.tallies[len..].iter_mut().for_each(Tally::fade);
    }

    fn release(&mut self, runner: &mut Runner, job: &mut ActiveRequest) -> Result<()> {
        self.catch_up(runner, job, 1)?;
        match waiting(job) {
            0 => Ok(()),
            rows => self.run(runner, &mut [Work::new(job, rows, 0)]),
        }
    }
}
