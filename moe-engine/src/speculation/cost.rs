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
/// A time that has not been measured for about so many steps no longer counts.
const REMEMBERED_STEPS: usize = 4 * COMPARED_EVERY;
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
    /// For each size of batch that has run lately. The one that was timed last is last.
    baselines: Vec<Baseline>,
    steps: usize,
    /// For each class, what its rows have cost over what the shape says.
    surcharges: [Option<f32>; CLASSES.len()],
}

/// The time of steps of one size without drafts.
#[derive(Debug, Clone, Copy)]
struct Baseline {
    rows: usize,
    seconds: f32,
    /// The count of all steps when it was last timed.
    timed_at: usize,
    /// The steps with drafts that have been compared with it.
    comparisons: usize,
    /// How many comparisons it will have had when it is timed again.
    due_at: usize,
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

    /// The cost of `rows` without drafts. Each wakes fewer new experts than the last, until only arithmetic grows.
    pub fn of(&self, rows: usize) -> f32 {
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

    /// `time` in steps of one row, once any step has been timed.
    pub fn in_steps(&self, time: Duration) -> Option<f32> {
        Some(self.in_steps_by(*self.timings.as_ref()?.baselines.last()?, time))
    }

    fn in_steps_by(&self, Baseline { rows, seconds, .. }: Baseline, time: Duration) -> f32 {
        time.as_secs_f32() / seconds * self.of(rows)
    }

    /// Whether the next step, of `base` rows, should have no drafts, so that others can be compared with it.
    pub fn needs_plain_step(&self, base: usize) -> bool {
        let Some(timings) = &self.timings else { return false };
        let is_due = |it: Baseline| it.comparisons >= it.due_at || timings.steps - it.timed_at >= COMPARED_EVERY;
        timings.baseline(base).is_none_or(is_due)
    }

    /// Hears that a step of `rows`, of which all but `base` were drafts, took `time`.
    pub fn measure(&mut self, base: usize, rows: usize, time: Duration) {
        let baseline = self.timings.as_ref().and_then(|timings| timings.baseline(base));
        let sample = baseline.map(|it| (self.in_steps_by(it, time) - self.of(base)) / self.of_drafts(base, rows));
        let Some(timings) = self.timings.as_mut().filter(|_| !time.is_zero()) else { return };
        timings.steps += 1;
        if rows == base {
            timings.time_plain_step(base, time.as_secs_f32());
        } else if let Some(sample) = sample {
            timings.baselines.iter_mut().filter(|it| it.rows == base).for_each(|it| it.comparisons += 1);
            timings.follow_surcharge(class(base, rows), sample);
        }
    }
}

impl Timings {
    fn is_recent(steps: usize, baseline: &Baseline) -> bool {
        steps - baseline.timed_at <= REMEMBERED_STEPS
    }

    fn baseline(&self, rows: usize) -> Option<Baseline> {
        self.baselines.iter().copied().find(|it| it.rows == rows && Self::is_recent(self.steps, it))
    }

    fn time_plain_step(&mut self, rows: usize, seconds: f32) {
        let known = self.baseline(rows);
        let comparisons = known.map_or(0, |it| it.comparisons);
        self.baselines.retain(|it| it.rows != rows && Self::is_recent(self.steps, it));
        // Nothing makes a step faster than it is, so a fast one is believed sooner than a slow one.
        let smoothed = |usual: f32| follow(usual, seconds.min(2.0 * usual)).min(1.1 * seconds);
        self.baselines.push(Baseline {
            rows,
            seconds: known.map_or(seconds, |it| smoothed(it.seconds)),
            timed_at: self.steps,
            comparisons,
            // The first steps meet cold caches, and would make later drafts look cheap. So they are timed again soon.
            due_at: (2 * comparisons).max(1),
        });
    }

    fn follow_surcharge(&mut self, class: usize, sample: f32) {
        let surcharge = follow(self.surcharge(class), sample);
        self.surcharges[class] = Some(surcharge);
        // Longer drafts that once looked dear are not chosen, and so would never be measured again.
        for longer in self.surcharges[class + 1..].iter_mut().flatten() {
            *longer += (surcharge - *longer) / REMEMBERED_STEPS as f32;
        }
    }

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
        assert!(cost.needs_plain_step(1));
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
            let is_plain = cost.needs_plain_step(1);
            plain_steps.extend(is_plain.then_some(step));
            cost.measure(1, if is_plain { 1 } else { 2 }, Duration::from_millis(1));
        }
        assert_eq!(plain_steps, [0, 2, 4, 7, 12, 21, 38, 71, 120, 169]);
    }

    #[test]
    fn each_size_of_batch_is_compared_with_its_own_plain_steps() {
        let mut cost = granite().measured();
        let mut plain_steps = 0;
        for base in [1, 2].into_iter().cycle().take(400) {
            let is_plain = cost.needs_plain_step(base);
            plain_steps += usize::from(is_plain);
            let rows = if is_plain { base } else { 2 * base };
            // A drafted row takes half as long as the shape says, and a batch of two is slow throughout.
            let steps = (cost.of(base) + cost.of(rows)) / 2.0;
            cost.measure(base, rows, Duration::from_secs_f32(steps * base as f32));
        }
        let expected = (cost.of(1) + cost.of(2)) / 2.0;
        assert!((cost.with_drafts(1, 2) - expected).abs() < 0.01 && plain_steps < 40, "{cost:?}, {plain_steps}");
    }

    #[test]
    fn long_drafts_that_were_slow_once_get_another_chance() {
        let mut cost = granite().measured();
        let mut run = |steps, rows, milliseconds| {
            for _ in 0..steps {
                cost.measure(1, 1, Duration::from_millis(10));
                cost.measure(1, rows, Duration::from_millis(milliseconds));
            }
            cost.with_drafts(1, 3)
        };
        assert!(run(20, 3, 50) > 4.0);
        assert!(run(600, 2, 11) < 1.5);
    }
}
