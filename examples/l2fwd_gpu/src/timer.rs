//! A timer for timeouts that must not expire while the process is suspended.

use std::time::{Duration, Instant};

/// The maximum that one interval between readings adds. Callers read the timer more often.
const MAX_INTERVAL: Duration = Duration::from_millis(250);

/// `CLOCK_MONOTONIC` advances during SIGSTOP, in a debugger and in a frozen cgroup, although the
/// threads that a timeout waits for cannot run then. This timer leaves out such gaps.
pub struct ActiveTimer {
    last_reading: Instant,
    elapsed: Duration,
}

impl ActiveTimer {
    pub fn start() -> Self {
        Self {
            last_reading: Instant::now(),
            elapsed: Duration::ZERO,
        }
    }

    /// Returns the time since `start` during which the process was running.
    pub fn read_elapsed(&mut self) -> Duration {
        let now = Instant::now();
        self.elapsed += (now - self.last_reading).min(MAX_INTERVAL);
        self.last_reading = now;
        self.elapsed
    }
}
