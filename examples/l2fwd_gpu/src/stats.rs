//! Per-queue counters and latency samples, and their transfer to the reporting thread.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpudev::Verdict;
use hdrhistogram::Histogram;

/// Why a packet was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropCause {
    /// The packet function returned `Verdict::Drop`.
    Function,
    /// The packet function or the device failed on the packet.
    Failed,
    /// The socket's receive buffer was full.
    KernelReceive,
    /// The kernel did not transmit the packet.
    KernelSend,
    PortDown,
    TooLong,
}

const CAUSE_NAMES: [&str; 6] = [
    "function",
    "failed",
    "kernel_rx",
    "kernel_tx",
    "port_down",
    "too_long",
];

/// Once a queue has drained, received = forwarded + dropped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub received: u64,
    queued: u64,
    reclassified: u64,
    queued_bytes: u64,
    reclassified_bytes: u64,
    /// Forwarded packets that differ from the function's expected output.
    pub wrong: u64,
    /// Packets that were forwarded without being submitted, because the function does not
    /// support their link type.
    pub bypassed: u64,
    /// Forwarded packets of a capture that grew past its snap length, and were truncated to it.
    pub truncated: u64,
    dropped: [u64; CAUSE_NAMES.len()],
}

impl Counts {
    #[inline]
    pub fn add_forwarded(&mut self, packets: usize, bytes: usize) {
        self.queued += packets as u64;
        self.queued_bytes += bytes as u64;
    }

    #[inline]
    pub fn add_dropped(&mut self, cause: DropCause, packets: u64) {
        self.dropped[cause as usize] += packets;
    }

    /// Counts packets that were received, but dropped before they were submitted.
    pub fn add_missed(&mut self, cause: DropCause, packets: u64) {
        self.received += packets;
        self.add_dropped(cause, packets);
    }

    /// Counts as dropped packets that were counted as forwarded when they were queued.
    pub fn reclassify_as_dropped(&mut self, cause: DropCause, packets: u64, bytes: u64) {
        self.reclassified += packets;
        self.reclassified_bytes += bytes;
        self.add_dropped(cause, packets);
    }

    /// Returns whether `verdict` is `Forward`. Otherwise counts the packet as dropped.
    #[inline]
    pub fn check_verdict(&mut self, verdict: Verdict) -> bool {
        match verdict {
            Verdict::Forward => return true,
            Verdict::Drop => self.add_dropped(DropCause::Function, 1),
            Verdict::Failed => self.add_dropped(DropCause::Failed, 1),
        }
        false
    }

    pub fn forwarded(&self) -> u64 {
        self.queued.saturating_sub(self.reclassified)
    }

    pub fn forwarded_bytes(&self) -> u64 {
        self.queued_bytes.saturating_sub(self.reclassified_bytes)
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.iter().sum()
    }

    pub fn dropped_by_cause(&self) -> impl Iterator<Item = (&'static str, u64)> {
        CAUSE_NAMES.into_iter().zip(self.dropped)
    }

    pub fn failed(&self) -> u64 {
        self.dropped[DropCause::Failed as usize]
    }

    /// Packets that are neither forwarded nor dropped.
    pub fn missing(&self) -> u64 {
        self.received.abs_diff(self.forwarded() + self.dropped())
    }

    fn add(&mut self, other: &Self) {
        self.received += other.received;
        self.queued += other.queued;
        self.reclassified += other.reclassified;
        self.queued_bytes += other.queued_bytes;
        self.reclassified_bytes += other.reclassified_bytes;
        self.wrong += other.wrong;
        self.bypassed += other.bypassed;
        self.truncated += other.truncated;
        for (sum, count) in self.dropped.iter_mut().zip(other.dropped) {
            *sum += count;
        }
    }
}

/// The statistics of one or more queues over an interval.
pub struct Totals {
    pub counts: Counts,
    /// Nanoseconds from the submit of a burst to the completion of its last packet.
    pub latency: Histogram<u64>,
    /// When the first queue started, and when the last had drained.
    span: Option<(Instant, Instant)>,
}

impl Default for Totals {
    fn default() -> Self {
        let hour = 3_600_000_000_000;
        Self {
            counts: Counts::default(),
            latency: Histogram::new_with_max(hour, 3).expect("the bounds are valid"),
            span: None,
        }
    }
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.counts.add(&other.counts);
        self.latency
            .add(&other.latency)
            .expect("the bounds are the same");
        if let Some(span) = other.span {
            self.extend_span(span);
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.span.map_or(Duration::ZERO, |(start, end)| end - start)
    }

    fn extend_span(&mut self, (start, end): (Instant, Instant)) {
        let (first, last) = self.span.unwrap_or((start, end));
        self.span = Some((first.min(start), last.max(end)));
    }
}

/// The statistics that queues have published, and the reporting thread has not yet taken.
#[derive(Default)]
pub struct SharedStats(Mutex<Totals>);

impl SharedStats {
    /// Returns the statistics published since the last call.
    pub fn take(&self) -> Totals {
        let empty = Totals::default();
        std::mem::replace(&mut self.lock(), empty)
    }

    fn lock(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One queue's statistics, which it periodically publishes to [`SharedStats`].
///
/// Reading the clock costs as much as several packets, so one burst at a time is timed. That is
/// one sample per window of packets in flight, so every stall affects a sample.
pub struct QueueStats<'a> {
    pub counts: Counts,
    shared_stats: &'a SharedStats,
    samples: Vec<Duration>,
    /// The sequence number of the timed burst's last packet, and the time of its submit.
    timed_burst: Option<(u64, Instant)>,
    start: Instant,
    end: Option<Instant>,
    last_publish_time: Instant,
    is_publish_due: bool,
}

impl<'a> QueueStats<'a> {
    const PUBLISH_INTERVAL: Duration = Duration::from_millis(10);

    pub fn start(shared_stats: &'a SharedStats) -> Self {
        let start = Instant::now();
        Self {
            counts: Counts::default(),
            shared_stats,
            samples: Vec::with_capacity(1 << 14),
            timed_burst: None,
            start,
            end: None,
            last_publish_time: start,
            is_publish_due: false,
        }
    }

    /// Called before a submit that raises the cumulative packet count to `total`.
    #[inline]
    pub fn record_submit(&mut self, total: u64) {
        self.timed_burst
            .get_or_insert_with(|| (total, Instant::now()));
    }

    /// Called after a collect that raised the cumulative packet count to `total`.
    #[inline]
    pub fn record_collect(&mut self, total: u64) {
        if let Some((_, submitted)) = self.timed_burst.take_if(|(last, _)| *last <= total) {
            let now = Instant::now();
            self.samples.push(now - submitted);
            self.is_publish_due = now - self.last_publish_time >= Self::PUBLISH_INTERVAL;
        }
    }

    #[inline]
    pub fn is_publish_due(&self) -> bool {
        self.is_publish_due
    }

    /// Ends the interval over which the rate is computed.
    pub fn stop_clock(&mut self) {
        self.end = Some(Instant::now());
    }

    pub fn publish(&mut self) {
        (self.last_publish_time, self.is_publish_due) = (Instant::now(), false);
        let mut totals = self.shared_stats.lock();
        totals.counts.add(&std::mem::take(&mut self.counts));
        for sample in self.samples.drain(..) {
            totals.latency.saturating_record(sample.as_nanos() as u64);
        }
        totals.extend_span((self.start, self.end.unwrap_or(self.last_publish_time)));
    }
}
