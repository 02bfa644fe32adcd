//! The loops that drive a ring: at saturation, one burst at a time, and at a constant rate.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpudev::Consumer;
use gpudev::ring::Item;

use super::figure::LatencyHistogram;
use crate::timeout::wait_in_steps;

/// A ring that completes nothing for this long is considered hung.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// The number of bursts that have been started, and that have been completely collected.
#[derive(Clone, Copy, Default)]
pub struct BurstCounts {
    pub sent: u64,
    pub received: u64,
}

/// Generates bursts for one ring, and verifies them when they complete.
pub trait TrafficSource {
    type Item: Item;

    /// Submits the rest of the current burst, or starts the next one if `may_start`.
    fn send(&mut self, may_start: bool) -> Result<()>;

    /// Collects completed packets. Returns whether a whole burst has completed.
    fn receive(&mut self) -> Result<bool>;

    fn burst_counts(&self) -> BurstCounts;

    fn burst_size(&self) -> usize;

    fn consumer_mut(&mut self) -> &mut Consumer<Self::Item>;

    /// Submits one burst, and collects one if it has completed.
    #[inline]
    fn step(&mut self) -> Result<()> {
        self.send(true)?;
        self.receive().map(drop)
    }

    /// The number of packets collected so far.
    fn completed_packets(&self) -> u64 {
        self.burst_counts().received * self.burst_size() as u64
    }

    /// Keeps the ring full for `duration`, and leaves the last bursts in flight.
    fn saturate(&mut self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < duration {
            for _ in 0..256 {
                self.step()?;
            }
        }
        Ok(())
    }

    /// Waits until a packet can be collected, and fails after `STALL_TIMEOUT`.
    fn wait_for_completion(&mut self) -> Result<()> {
        ensure!(
            wait_in_steps(STALL_TIMEOUT, |step| self.consumer_mut().wait(step))?,
            "the ring completed no packet in {STALL_TIMEOUT:?}"
        );
        Ok(())
    }

    /// Collects every burst in flight, and calls `on_burst` after each.
    #[inline]
    fn drain(&mut self, mut on_burst: impl FnMut()) -> Result<()> {
        let mut empty_polls = 0_u32;
        while self.burst_counts().received < self.burst_counts().sent {
            self.send(false)?;
            if self.receive()? {
                on_burst();
                empty_polls = 0;
            } else if empty_polls < 20_000 {
                empty_polls += 1;
            } else {
                self.wait_for_completion()?;
            }
        }
        Ok(())
    }

    /// Measures the time from submit to collect, with one burst in flight.
    fn measure_round_trips(&mut self, duration: Duration) -> Result<LatencyHistogram> {
        let mut latencies = LatencyHistogram::new()?;
        // Wakes a parked ring before the measurement starts.
        self.send(true)?;
        self.drain(|| ())?;
        let start = Instant::now();
        while let submit_time = Instant::now()
            && submit_time - start < duration
        {
            self.send(true)?;
            self.drain(|| latencies.record(submit_time.elapsed()))?;
        }
        Ok(latencies)
    }

    /// Submits bursts at a constant rate of `mpps`. Latency is measured from each burst's scheduled
    /// time, which avoids coordinated omission.
    fn measure_paced_latency(&mut self, mpps: f64, duration: Duration) -> Result<LatencyHistogram> {
        let mut latencies = self.measure_round_trips(Duration::ZERO)?;
        let interval = self.burst_size() as f64 / mpps * 1e3;
        let (start, first) = (Instant::now(), self.burst_counts().sent);
        let get_due_time =
            |burst: u64| Duration::from_nanos(((burst - first) as f64 * interval) as u64);
        let mut recorded = first;
        while get_due_time(recorded) < duration {
            let now = start.elapsed();
            let BurstCounts { sent, received } = self.burst_counts();
            // Being overdue is not yet a stall, because the process may have been suspended.
            if received < sent && now > get_due_time(received) + STALL_TIMEOUT {
                self.wait_for_completion()?;
            }
            // Reading the clock costs as much as a burst, so one reading covers several bursts.
            (recorded..received)
                .for_each(|burst| latencies.record(now.saturating_sub(get_due_time(burst))));
            recorded = received;
            for _ in 0..4 {
                self.receive()?;
                self.send(get_due_time(self.burst_counts().sent) <= now)?;
            }
        }
        self.drain(|| ())?;
        Ok(latencies)
    }
}
