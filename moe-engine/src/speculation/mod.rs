//! Exact speculative decoding: a step feeds guessed tokens too, and keeps those that it would have drawn.

mod cost;
mod lookup;
mod mtp;

use std::time::Duration;

use cost::StepCost;
pub use lookup::Lookup;
use lookup::LookupDrafter;
pub use mtp::Backlog;
use mtp::MtpDrafter;

use crate::{Result, Runner, Stats, active::ActiveRequest};

pub const LONGEST_DRAFT: usize = 31;
/// The share of a draft's expected tokens that is counted on, so that an even bet is not taken.
const CAUTION: f32 = 0.9;

/// A source of guesses at the next tokens of an answer.
trait Drafter: Send {
    /// The lengths of draft that it offers, ascending.
    fn lengths(&self) -> &'static [usize];

    /// How many tokens of a draft of `len` for `job` should be accepted.
    fn expected(&self, job: &ActiveRequest, len: usize) -> f32;

    /// The time that drafts of `len` take to make, for all jobs together, in steps of those jobs.
    fn cost(&self, _len: usize) -> f32 {
        0.0
    }

    /// Whether it wants to try one token for `job` although that should lose `loss` steps, to see if that is still so.
    fn probes(&mut self, _job: &ActiveRequest, _loss: f32) -> bool {
        false
    }

    /// Comes before each step. Fills in the drafts of the `jobs` that have [planned](Draft) one from `source`.
    fn draft(&mut self, runner: &mut Runner, jobs: &mut [ActiveRequest], source: Source, cost: &StepCost)
    -> Result<()>;

    /// Hears that `accepted` tokens of one of its drafts of `len` were right, and that checking them saved `gain` steps.
    fn score(&mut self, _len: usize, _accepted: usize, _gain: f32) {}

    /// Comes before a job's sequence goes to the prefix cache.
    fn release(&mut self, _runner: &mut Runner, _job: &mut ActiveRequest) -> Result<()> {
        Ok(())
    }
}

/// Which drafter a draft is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Lookup,
    Mtp,
}

/// The guessed tokens at the end of a job's rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Draft {
    pub source: Source,
    pub len: usize,
}

/// What the drafts that are planned so far make of a step.
#[derive(Clone, Copy)]
struct Outlook {
    rows: usize,
    tokens: f32,
    /// The time that the drafts take to make.
    drafting: f32,
}

/// The drafters of one engine, and what it knows of the cost of a step.
pub struct Speculation {
    drafters: Vec<(Source, Box<dyn Drafter>)>,
    cost: StepCost,
    /// The rows of the planned step, without its drafts.
    base_rows: usize,
    /// Whether all of those rows are of answers.
    only_decodes: bool,
    plans_recorded: u64,
    hidden: Vec<f32>,
}

impl Speculation {
    pub fn new(runner: &Runner) -> Self {
        let mut drafters = vec![(Source::Lookup, Box::new(LookupDrafter) as Box<dyn Drafter>)];
        let mut cost = StepCost::new(runner.spec());
        if runner.mtp_heads() > 0 {
            drafters.push((Source::Mtp, Box::new(MtpDrafter::new(runner))));
            cost = cost.measured();
        }
        Self { drafters, cost, base_rows: 0, only_decodes: false, plans_recorded: 0, hidden: Vec::new() }
    }

    /// Gives each decoding job the draft that gives the whole step the most tokens for its time, if any does.
    pub fn plan(&mut self, runner: &Runner, jobs: &mut [ActiveRequest]) {
        let decoding = jobs.iter().filter(|job| job.is_decoding()).count();
        self.base_rows = jobs.iter().map(ActiveRequest::rows).sum();
        self.only_decodes = decoding == self.base_rows;
        if self.only_decodes && self.cost.needs_plain_step(self.base_rows) {
            return;
        }
        let mut outlook = Outlook { rows: self.base_rows, tokens: self.base_rows as f32, drafting: 0.0 };
        for job in jobs.iter_mut().filter(|job| job.is_decoding() && job.rows() == 1) {
            let longest = job.longest_draft(runner, runner.max_rows_with_drafts().saturating_sub(outlook.rows));
            if let Some((draft, with_it)) = self.choose(job, longest, decoding, outlook) {
                job.plan_draft(draft);
                outlook = with_it;
            }
        }
    }

    /// The best draft of at most `longest` tokens for one of `decoding` jobs, and the step's outlook with it.
    fn choose(
        &mut self,
        job: &ActiveRequest,
        longest: usize,
        decoding: usize,
        now: Outlook,
    ) -> Option<(Draft, Outlook)> {
        let time = |outlook: Outlook| self.cost.with_drafts(self.base_rows, outlook.rows) + outlook.drafting;
        let speed = |outlook: Outlook| outlook.tokens / time(outlook);
        let with = |drafter: &dyn Drafter, len| Outlook {
            rows: now.rows + len,
            tokens: now.tokens + CAUTION * drafter.expected(job, len),
            drafting: now.drafting + drafter.cost(len) * self.cost.of(decoding) / decoding as f32,
        };
        let mut best = None;
        for &(source, ref drafter) in &self.drafters {
            for &len in drafter.lengths().iter().filter(|&&len| len <= longest) {
                let outlook = with(&**drafter, len);
                // Measured times need not grow with the rows, so a draft of nothing could seem to save some.
                if outlook.tokens > now.tokens && speed(outlook) > speed(best.map_or(now, |(_, best)| best)) {
                    best = Some((Draft { source, len }, outlook));
                }
            }
        }
        if best.is_some() || longest == 0 || !self.only_decodes {
            return best;
        }
        self.drafters.iter_mut().find_map(|(source, drafter)| {
            let outlook = with(&**drafter, 1);
            let loss = time(outlook) - outlook.tokens / speed(now);
            drafter.probes(job, loss).then_some((Draft { source: *source, len: 1 }, outlook))
        })
    }

    /// Makes the planned drafts, once their pages are free.
    pub fn draft(&mut self, runner: &mut Runner, jobs: &mut [ActiveRequest]) -> Result<()> {
        for (source, drafter) in &mut self.drafters {
            drafter.draft(runner, jobs, *source, &self.cost)?;
        }
        self.plans_recorded = runner.plans_recorded();
        Ok(())
    }

    /// Learns from a step that took `time`, once `jobs`, which were fed `rows` each, have kept what was right.
    pub fn learn(
        &mut self,
        runner: &Runner,
        jobs: &mut [&mut ActiveRequest],
        rows: &[usize],
        time: Duration,
        stats: &mut Stats,
    ) -> Result<()> {
        let all_rows = rows.iter().sum();
        if self.only_decodes && self.plans_recorded == runner.plans_recorded() {
            self.cost.measure(self.base_rows, all_rows, time);
        }
        for job in jobs.iter() {
            let Some(Draft { source, len }) = job.draft() else { continue };
            let accepted = job.rows().saturating_sub(1);
            let gain = self.cost.gain(self.base_rows, all_rows, len, accepted);
            self.drafters
                .iter_mut()
                .filter(|(own, _)| *own == source)
                .for_each(|(_, it)| it.score(len, accepted, gain));
            if source == Source::Mtp {
                stats.mtp_drafted_tokens += len as u64;
                stats.mtp_accepted_tokens += accepted as u64;
            }
        }
        if runner.mtp_heads() > 0 {
            runner.read_hidden(&mut self.hidden)?;
            let width = runner.spec().width;
            let mut rest = &self.hidden[..];
            for (job, fed) in jobs.iter_mut().zip(rows) {
                let kept = &rest[..job.rows() * width];
                job.backlog.push(kept, width, job.sequence.len());
                rest = &rest[fed * width..];
            }
        }
        Ok(())
    }

    /// Completes what drafters keep in a job's pages, before those go to the prefix cache.
    pub fn release(&mut self, runner: &mut Runner, job: &mut ActiveRequest) -> Result<()> {
        self.drafters.iter_mut().try_for_each(|(_, drafter)| drafter.release(runner, job))
    }
}
