//! Backoff for polling loops.

use std::thread;
use std::time::{Duration, Instant};

/// Delays a polling loop: it spins at first, then yields, then sleeps.
pub(crate) struct Backoff {
    timeout: Duration,
    /// Set when the spin phase ends, so that a short wait never reads the clock.
    last_pause_time: Option<Instant>,
    elapsed: Duration,
    spin_count: u32,
}

impl Backoff {
    const MAX_SPIN_COUNT: u32 = 512;
    const YIELD_DURATION: Duration = Duration::from_micros(200);
    const MAX_SLEEP: Duration = Duration::from_millis(1);
    /// A longer interval between two pauses means that the process was stopped, by a signal or a
    /// debugger. The awaited threads were stopped too, so the excess does not count as waiting.
    const MAX_COUNTED_INTERVAL: Duration = Duration::from_millis(250);

    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            last_pause_time: None,
            elapsed: Duration::ZERO,
            spin_count: if timeout.is_zero() {
                Self::MAX_SPIN_COUNT
            } else {
                0
            },
        }
    }

    pub fn without_timeout() -> Self {
        Self::new(Duration::MAX)
    }

    /// Delays the next poll. Returns false if the timeout has expired.
    #[inline]
    pub fn pause(&mut self) -> bool {
        if self.spin_count < Self::MAX_SPIN_COUNT {
            self.spin_count += 1;
            std::hint::spin_loop();
            return true;
        }
        let now = Instant::now();
        let interval = now - self.last_pause_time.replace(now).unwrap_or(now);
        self.elapsed += interval.min(Self::MAX_COUNTED_INTERVAL);
        let elapsed = self.elapsed;
        if elapsed >= self.timeout {
            return false;
        } else if elapsed < Self::YIELD_DURATION {
            thread::yield_now();
        } else {
            thread::sleep((elapsed / 8).min(Self::MAX_SLEEP));
        }
        true
    }
}
