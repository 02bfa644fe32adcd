//! Scales the number of warps that serve a function with its backlog.
//!
//! A backlog alone does not show that more warps would help: a ring that is bound by PCIe has one
//! too, and more warps would only take SMs from other kernels. So each change under a backlog is a
//! trial, which is kept only if the measured rate justifies it.

use std::time::{Duration, Instant};

/// Time for a new launch to fill its pipeline, before its rate is measured.
const SETTLING_TIME: Duration = Duration::from_micros(900);
/// A measurement lasts until each warp has served [`MIN_GROUPS_PER_WARP`] groups, within these bounds.
const MIN_WINDOW: Duration = Duration::from_millis(4);
const MAX_WINDOW: Duration = Duration::from_millis(50);
const MIN_GROUPS_PER_WARP: u64 = 12;

/// Twice the warps must raise the rate by the first factor, or divide the backlog by the second.
const MIN_GAIN: f64 = 1.08;
const MIN_BACKLOG_RATIO: f64 = 1.5;
/// The delay after a failed trial doubles from the first of these to the second.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(1280);
/// How long most warps are idle before their number is halved.
const SCALE_DOWN_DELAY: Duration = Duration::from_millis(50);

/// One observation of a function's rings.
#[derive(Clone, Copy, Debug)]
pub(super) struct LoadSample {
    /// Groups collected so far.
    pub group_count: u64,
    /// Warps that serve each ring now.
    pub warp_count: u32,
    /// Unfinished groups in the ring that has the most.
    pub backlog: u64,
    /// Whether the SM limit and the rings' depths allow more warps.
    pub can_grow: bool,
}

#[derive(Clone, Copy)]
struct Window {
    start: Instant,
    first_group: u64,
    sample_count: u32,
    backlog_sum: u64,
}

/// Means over one window.
#[derive(Clone, Copy)]
struct Measurement {
    /// Groups a second.
    rate: f64,
    backlog: f64,
}

/// The state before a change that is being measured.
#[derive(Clone, Copy)]
struct Trial {
    previous_level: u32,
    previous: Measurement,
}

pub(super) struct WarpScaler {
    /// The base number of warps is doubled this many times.
    level: u32,
    /// Set by the first sample after a change.
    settled_at: Option<Instant>,
    window: Option<Window>,
    trial: Option<Trial>,
    /// The measurement before the last failed trial.
    steady: Option<Measurement>,
    next_trial_at: Instant,
    retry_delay: Duration,
    was_last_trial_upward: bool,
    last_busy_at: Instant,
}

impl WarpScaler {
    pub fn new(now: Instant) -> Self {
        Self {
            level: 0,
            settled_at: None,
            window: None,
            trial: None,
            steady: None,
            next_trial_at: now,
            retry_delay: MIN_RETRY_DELAY,
            was_last_trial_upward: false,
            last_busy_at: now,
        }
    }

    pub fn level(&self) -> u32 {
        self.level
    }

    /// Discards the measurement in progress, because the set of rings has changed.
    pub fn restart_measurement(&mut self, now: Instant) {
        (self.window, self.trial, self.settled_at) = (None, None, None);
        (self.next_trial_at, self.retry_delay, self.last_busy_at) = (now, MIN_RETRY_DELAY, now);
    }

    /// Records a sample, and returns whether the level has changed.
    pub fn update(&mut self, sample: LoadSample, now: Instant) -> bool {
        if now < *self.settled_at.get_or_insert(now + SETTLING_TIME) {
            return false;
        }
        let window = self.window.get_or_insert(Window {
            start: now,
            first_group: sample.group_count,
            sample_count: 0,
            backlog_sum: 0,
        });
        window.sample_count += 1;
        window.backlog_sum += sample.backlog;
        let (elapsed, group_count) = (
            now - window.start,
            sample.group_count.saturating_sub(window.first_group),
        );
        let has_enough_groups = group_count >= MIN_GROUPS_PER_WARP * u64::from(sample.warp_count);
        if elapsed
            < if has_enough_groups {
                MIN_WINDOW
            } else {
                MAX_WINDOW
            }
        {
            return false;
        }
        let measurement = Measurement {
            rate: group_count as f64 / elapsed.as_secs_f64(),
            backlog: window.backlog_sum as f64 / f64::from(window.sample_count),
        };
        self.window = None;
        let level = self.choose_level(measurement, sample, now);
        if level == self.level {
            return false;
        }
        (self.level, self.settled_at, self.last_busy_at) = (level, None, now);
        true
    }

    fn choose_level(&mut self, current: Measurement, sample: LoadSample, now: Instant) -> u32 {
        let occupancy = current.backlog / f64::from(sample.warp_count);
        let (is_busy, is_saturated) = (occupancy >= 0.25, occupancy >= 0.75);
        if let Some(Trial {
            previous_level,
            previous,
        }) = self.trial.take()
        {
            // Once the warps keep up, the rate is the offered load and only the backlog differs.
            let is_better = |more: Measurement, fewer: Measurement, gain: f64| {
                more.rate >= fewer.rate * gain || more.backlog * MIN_BACKLOG_RATIO < fewer.backlog
            };
            let is_kept = match self.level > previous_level {
                true => is_better(current, previous, MIN_GAIN),
                // A lower threshold, so that the level does not oscillate.
                false => !is_better(previous, current, MIN_GAIN.sqrt()),
            };
            if !is_kept {
                self.postpone_trials(previous, now);
                return previous_level;
            }
            if self.level > previous_level {
                self.retry_delay = MIN_RETRY_DELAY;
            } else {
                self.was_last_trial_upward = true;
            }
        }
        if !is_busy {
            let is_idle = now - self.last_busy_at >= SCALE_DOWN_DELAY;
            return self.level.saturating_sub(is_idle.into());
        }
        self.last_busy_at = now;
        if !is_saturated {
            return self.level;
        }
        let has_load_changed = self.steady.is_some_and(|steady| {
            current.rate * MIN_BACKLOG_RATIO < steady.rate
                || current.backlog > steady.backlog * MIN_BACKLOG_RATIO
        });
        if has_load_changed {
            (self.steady, self.next_trial_at, self.retry_delay) = (None, now, MIN_RETRY_DELAY);
        }
        if now < self.next_trial_at {
            return self.level;
        }
        // Fewer warps halve a compute-bound rate, so they are tried rarely, and only in overload.
        let may_shrink = self.level > 0 && self.retry_delay == MAX_RETRY_DELAY && occupancy >= 0.9;
        let level = if may_shrink && (self.was_last_trial_upward || !sample.can_grow) {
            self.level - 1
        } else if sample.can_grow {
            self.level + 1
        } else {
            self.postpone_trials(current, now);
            return self.level;
        };
        self.was_last_trial_upward = level > self.level;
        self.trial = Some(Trial {
            previous_level: self.level,
            previous: current,
        });
        level
    }

    fn postpone_trials(&mut self, steady: Measurement, now: Instant) {
        (self.steady, self.next_trial_at) = (Some(steady), now + self.retry_delay);
        self.retry_delay = (4 * self.retry_delay).min(MAX_RETRY_DELAY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE_WARP_COUNT: u32 = 128;
    const MAX_LEVEL: u32 = 4;
    const RING_DEPTH: f64 = 2048.0;

    /// A queue in simulated time. Rates are in groups a millisecond.
    struct Simulation {
        scaler: WarpScaler,
        now: Instant,
        queued: f64,
        served: f64,
    }

    impl Simulation {
        fn new() -> Self {
            let now = Instant::now();
            Self {
                scaler: WarpScaler::new(now),
                now,
                queued: 0.0,
                served: 0.0,
            }
        }

        /// Returns the milliseconds spent at each level.
        fn run(
            &mut self,
            milliseconds: u32,
            offered: f64,
            warp_rate: f64,
            pcie_limit: f64,
        ) -> [u32; 5] {
            let mut histogram = [0; 5];
            for _ in 0..milliseconds {
                let level = self.scaler.level();
                let warp_count = BASE_WARP_COUNT << level;
                let served = (self.queued + offered)
                    .min(f64::from(warp_count) * warp_rate)
                    .min(pcie_limit);
                self.queued = (self.queued + offered - served).min(RING_DEPTH);
                self.served += served;
                self.now += Duration::from_millis(1);
                let sample = LoadSample {
                    group_count: self.served as u64,
                    warp_count,
                    backlog: (self.queued + served / warp_rate).min(RING_DEPTH) as u64,
                    can_grow: level < MAX_LEVEL,
                };
                self.scaler.update(sample, self.now);
                histogram[level as usize] += 1;
            }
            histogram
        }
    }

    #[test]
    fn the_level_settles_where_more_warps_gain_nothing() {
        let mut simulation = Simulation::new();
        // Compute-bound, PCIe-bound from 512 warps, PCIe-bound from the start, and back.
        for (warp_rate, pcie_limit, expected) in [
            (4.0, 1e9, 4),
            (4.0, 1900.0, 2),
            (100.0, 1900.0, 0),
            (1.0, 1900.0, 4),
        ] {
            simulation.run(2000, 1e5, warp_rate, pcie_limit);
            let histogram = simulation.run(5000, 1e5, warp_rate, pcie_limit);
            assert!(
                histogram[expected] > 4750,
                "level {expected}: {histogram:?}"
            );
        }
    }

    #[test]
    fn a_compute_bound_function_reaches_the_limit_within_60_ms() {
        let mut simulation = Simulation::new();
        simulation.run(60, 1e5, 3.0, 1e9);
        assert_eq!(simulation.scaler.level(), MAX_LEVEL);
    }

    #[test]
    fn a_slight_overload_gets_more_warps_and_an_idle_ring_releases_them() {
        let mut simulation = Simulation::new();
        let histogram = simulation.run(3000, 1.03 * 256.0 * 4.0, 4.0, 1e9);
        assert!(histogram[2] > 2500, "{histogram:?}");
        simulation.run(300, 1.0, 4.0, 1e9);
        assert_eq!(simulation.scaler.level(), 0);
    }
}
