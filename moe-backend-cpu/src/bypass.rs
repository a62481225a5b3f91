//! Whether what a plan reads once should bypass the larger caches. It is timed both ways, since results are the same.
//!
//! Weights that stream through a cache push out all that is small and used in every step: page tables, norms, routers,
//! the start of the attention cache. Bypassing avoids that. But it loses where the weights would have stayed in cache,
//! and on processors that read more slowly with that hint.

use std::time::Duration;

/// Replays of each kind in a trial. The quickest counts, so the first may refill the caches.
const BURST: usize = 3;
/// Trials start this far apart at first, and four times as far each time, up to [`LONGEST_PERIOD`].
const FIRST_PERIOD: usize = 8;
const LONGEST_PERIOD: usize = 256;
/// The most that one trial counts for, as a share of the time. More than that is usually another program.
const LARGEST_GAIN: f64 = 0.1;
/// A smaller loss is no reason to stop bypassing, which also spares other programs' data.
const NOISE: f64 = 0.02;

/// One plan's choice.
pub struct Bypass {
    /// The share of time that bypassing saved in each trial, of which older ones count less.
    gain: f64,
    /// Replays since the last trial, and how many will have passed when the next one ends.
    replays: usize,
    period: usize,
    /// In this trial, without bypassing and with it.
    quickest: [Duration; 2],
}

impl Default for Bypass {
    fn default() -> Self {
        Self { gain: 0.0, replays: 0, period: FIRST_PERIOD, quickest: [Duration::MAX; 2] }
    }
}

impl Bypass {
    /// Whether the next replay should bypass.
    pub fn is_on(&self) -> bool {
        let tries_the_other = (BURST + 1..=2 * BURST).contains(&(self.period - self.replays));
        (self.gain > -NOISE) != tries_the_other
    }

    /// Notes how long that replay took.
    pub fn record(&mut self, time: Duration) {
        if self.period - self.replays <= 2 * BURST {
            let quickest = &mut self.quickest[usize::from(self.is_on())];
            *quickest = time.min(*quickest);
        }
        self.replays += 1;
        if self.replays == self.period {
            let [without, with] = self.quickest.map(|time| time.as_secs_f64().max(1e-9));
            let gain = self.gain / 2.0 + (1.0 - with / without).clamp(-LARGEST_GAIN, LARGEST_GAIN);
            *self = Self { gain, period: LONGEST_PERIOD.min(4 * self.period), ..Self::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `count` replays bypass, if they take `micros[0]` without and `micros[1]` with it.
    fn bypassing(choice: &mut Bypass, count: usize, micros: [u64; 2]) -> usize {
        let mut replay = || {
            let is_on = choice.is_on();
            choice.record(Duration::from_micros(micros[usize::from(is_on)]));
            is_on
        };
        (0..count).filter(|_| replay()).count()
    }

    #[test]
    fn the_quicker_way_is_taken_but_for_trials_and_a_change_is_followed() {
        // Trials end after 8, 40, 168 and then every 256 replays.
        let mut choice = Bypass::default();
        assert_eq!(bypassing(&mut choice, 936, [100, 93]), 936 - 6 * BURST);
        bypassing(&mut choice, 256, [100, 130]);
        assert_eq!(bypassing(&mut choice, 512, [100, 130]), 2 * BURST);
        assert_eq!(bypassing(&mut Bypass::default(), 40, [100, 103]), 2 + 2 * BURST);
        assert_eq!(bypassing(&mut Bypass::default(), 40, [100, 101]), 40 - 2 * BURST);
    }
}
