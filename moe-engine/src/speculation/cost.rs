//! What a step costs with drafts and without.

use std::time::Duration;

use moe_models::ModelSpec;

/// What a row costs once arithmetic is the limit: about the speed of decode over that of prefill, on a CPU.
const ROW_COMPUTE: f32 = 0.25;
/// What a row adds while memory is the limit.
const ROW_OVERHEAD: f32 = 0.08;
/// What it adds to a step of a recurrent model that its states are updated afterwards.
const DEFERRED_STATES: f32 = 0.1;
/// The most steps with drafts in a row, after which one without is timed for comparison.
const COMPARED_EVERY: usize = 48;
/// Drafts of 1, 2, 3, up to 7, up to 15, and more rows are measured apart.
const CLASSES: [usize; 6] = [1, 2, 3, 4, 8, 16];

/// The time of a step, in units of a step with one row.
///
/// It comes from the model's shape, so that the same requests always make the same steps. Only where drafting itself
/// takes time is it [corrected by a clock](Self::measured).
#[derive(Debug)]
pub struct StepCost {
    /// The share of the routed experts that one token chooses.
    chosen: f32,
    /// Those experts' share of the weights that one token reads.
    routed: f32,
    /// What a step costs more once it has any draft.
    any_draft: f32,
    timings: Option<Timings>,
}

#[derive(Debug, Default)]
struct Timings {
    /// The rows of the latest steps without drafts, and their seconds.
    plain: Option<(usize, f32)>,
    steps_since_plain: usize,
    /// All steps with drafts so far.
    drafted_steps: usize,
    /// For each class, what its rows have cost over what the shape says.
    surcharges: [Option<f32>; CLASSES.len()],
}

/// Moves an estimate towards a `sample`. A step that was held up moves it only so far.
pub fn follow(estimate: f32, sample: f32) -> f32 {
    // A step with drafts may happen to be quicker than the last one without.
    let sample = sample.max(0.0);
    estimate + (sample.min(2.0 * estimate + 0.1 * sample.min(1.0)) - estimate) / 4.0
}

impl StepCost {
    pub fn new(spec: &ModelSpec) -> Self {
        let any_draft = if spec.is_recurrent() { DEFERRED_STATES } else { 0.0 };
        let Some(moe) = spec.layers.iter().find_map(|layer| layer.moe()) else {
            return Self { chosen: 1.0, routed: 0.0, any_draft, timings: None };
        };
        let chosen = moe.selection.k as f32 / moe.experts as f32;
        let params = (0..spec.layers.len()).flat_map(|layer| spec.layer_params(layer));
        let experts = params.filter(|param| param.role == moe_models::Role::Expert);
        let experts = experts.map(|param| param.count as u64 * param.matrix_len()).sum::<u64>() as f32;
        Self { chosen, routed: (experts * chosen / spec.active_parameters() as f32).min(1.0), any_draft, timings: None }
    }

    /// The same cost, which follows the times that it is [told](Self::measure).
    pub fn measured(self) -> Self {
        Self { timings: Some(Timings::default()), ..self }
    }

    /// Each further row wakes fewer new experts than the last, until all are read and only arithmetic grows.
    fn of(&self, rows: usize) -> f32 {
        let rows = rows as f32;
        let woken = 1.0 - (1.0 - self.chosen).powf(rows);
        let bytes = 1.0 - self.routed + self.routed * woken / self.chosen;
        (bytes + ROW_OVERHEAD * (rows - 1.0)).max(ROW_COMPUTE * rows)
    }

    /// What the shape says that drafts add to a step of `base` rows, if they make it `rows`.
    fn of_drafts(&self, base: usize, rows: usize) -> f32 {
        self.of(rows) - self.of(base) + self.any_draft
    }

    /// The cost of a step of `rows`, of which all but `base` are drafts.
    pub fn with_drafts(&self, base: usize, rows: usize) -> f32 {
        if rows == base {
            return self.of(base);
        }
        let surcharge = self.timings.as_ref().map_or(1.0, |timings| timings.surcharge(class(base, rows)));
        self.of(base) + surcharge * self.of_drafts(base, rows)
    }

    /// The time that one draft of `len` saved in such a step, if `accepted` of its tokens were right.
    pub fn gain(&self, base: usize, rows: usize, len: usize, accepted: usize) -> f32 {
        let token = self.of(base) / base as f32;
        let drafted_row = (self.with_drafts(base, rows) - self.of(base)) / (rows - base) as f32;
        accepted as f32 * token - len as f32 * drafted_row
    }

    /// `time` in steps of one row, once such steps have been timed.
    pub fn in_steps(&self, time: Duration) -> Option<f32> {
        let (rows, seconds) = self.timings.as_ref()?.plain?;
        Some(time.as_secs_f32() / seconds * self.of(rows))
    }

    /// Whether the next step should have no drafts, so that others can be compared with it.
    pub fn needs_plain_step(&self) -> bool {
        // The first steps meet cold caches, and would make later drafts look cheap. So early comparisons come sooner.
        let is_due = |it: &Timings| it.steps_since_plain >= it.drafted_steps.div_ceil(2).clamp(1, COMPARED_EVERY);
        self.timings.as_ref().is_some_and(|it| it.plain.is_none() || is_due(it))
    }

    /// Hears that a step of `rows`, of which all but `base` were drafts, took `time`.
    pub fn measure(&mut self, base: usize, rows: usize, time: Duration) {
        let sample = self.in_steps(time).map(|cost| (cost - self.of(base)) / self.of_drafts(base, rows));
        let Some(timings) = &mut self.timings else { return };
        let comparable = timings.plain.filter(|&(plain_rows, _)| plain_rows == base);
        if rows == base {
            let seconds = time.as_secs_f32();
            // Nothing makes a step faster than it is, so a fast one is believed sooner than a slow one.
            let smoothed = |(_, usual): (usize, f32)| follow(usual, seconds.min(2.0 * usual)).min(1.1 * seconds);
            timings.plain = Some((base, comparable.map_or(seconds, smoothed)));
            timings.steps_since_plain = 0;
            return;
        }
        timings.steps_since_plain += 1;
        timings.drafted_steps += 1;
        if let Some(sample) = comparable.and(sample) {
            let class = class(base, rows);
            timings.surcharges[class] = Some(follow(timings.surcharge(class), sample));
        }
    }
}

impl Timings {
    /// A class that has not been measured is taken to be like the next smaller one that has.
    fn surcharge(&self, class: usize) -> f32 {
        self.surcharges[..=class].iter().rev().find_map(|&surcharge| surcharge).unwrap_or(1.0)
    }
}

/// Goes by the drafted rows for each other row.
fn class(base: usize, rows: usize) -> usize {
    CLASSES.iter().rposition(|&least| least * base <= rows - base).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use moe_models::family;

    use super::*;

    fn granite() -> StepCost {
        StepCost::new(&family::spec(&family::preset("granite-3.1-1b-a400m").unwrap()).unwrap())
    }

    #[test]
    fn a_drafted_row_costs_less_than_a_step_until_arithmetic_is_the_limit() {
        let cost = granite();
        assert!((1.3..1.7).contains(&cost.with_drafts(1, 2)));
        assert_eq!(cost.with_drafts(512, 513) - cost.with_drafts(512, 512), ROW_COMPUTE);
    }

    #[test]
    fn a_draft_gains_a_step_for_each_right_token_and_pays_for_every_row() {
        let cost = granite();
        let two_rows = cost.with_drafts(1, 3) - 1.0;
        assert_eq!([0, 2].map(|accepted| cost.gain(1, 3, 2, accepted)), [-two_rows, 2.0 - two_rows]);
        assert_eq!(cost.gain(512, 520, 1, 1), 0.0, "where arithmetic is the limit");
    }

    #[test]
    fn a_measured_cost_follows_the_clock_and_shrugs_off_one_slow_step() {
        let mut cost = granite().measured();
        assert!(cost.needs_plain_step());
        cost.measure(1, 1, Duration::from_micros(1000));
        (0..40).for_each(|_| cost.measure(1, 2, Duration::from_micros(1100)));
        assert!((cost.with_drafts(1, 2) - 1.1).abs() < 0.01);
        cost.measure(1, 2, Duration::from_secs(1));
        assert!(cost.with_drafts(1, 2) < 1.15 && cost.with_drafts(1, 4) < granite().with_drafts(1, 4));
        (0..40).for_each(|_| cost.measure(1, 2, Duration::from_micros(10)));
        assert!((cost.with_drafts(1, 2) - 1.0).abs() < 0.01, "a draft never saves time");
    }

    #[test]
    fn plain_steps_are_timed_often_at_first_and_then_seldom() {
        let mut cost = granite().measured();
        let mut plain_steps = Vec::new();
        for step in 0..200 {
            let is_plain = cost.needs_plain_step();
            plain_steps.extend(is_plain.then_some(step));
            cost.measure(1, if is_plain { 1 } else { 2 }, Duration::from_millis(1));
        }
        assert_eq!(plain_steps, [0, 2, 4, 7, 12, 21, 38, 71, 120, 169]);
    }
}
