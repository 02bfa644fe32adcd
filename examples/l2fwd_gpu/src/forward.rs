//! The forwarding loop: from a port to the device, and from the device back to the port.

use std::collections::VecDeque;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use gpudev::ring::{Consumer, Producer};
use gpudev::{Error, Packet, Verdict};

use crate::item::Item;
use crate::report::print_message;
use crate::stats::{Counts, QueueStats};
use crate::timer::ActiveTimer;

/// The approximate number of packets that one iteration submits. It collects up to one burst
/// more, which keeps the number of packets in flight no higher than the device needs.
const ITERATION_BUDGET: usize = 128;
/// How long an idle queue busy-polls before it blocks.
const BUSY_POLL_DURATION: Duration = Duration::from_micros(50);
/// The timeout of one blocking wait on the port.
const PORT_WAIT_TIMEOUT: Duration = Duration::from_millis(100);
/// The timeout of one wait for the device, during which the port is not polled.
const DEVICE_POLL_TIMEOUT: Duration = Duration::from_micros(100);
/// The run fails if packets are in flight and none completes for this long.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// The producer and the consumer of one ring.
pub type RingHalves<T = Packet> = (Producer<T>, Consumer<T>);

/// The source and sink of one queue. `transmit` gets packets in the order that they were received.
pub trait Port<T = Packet>: Send + 'static {
    /// Appends up to `max_count` packets to the empty `burst` without blocking, and returns their count.
    /// A chain of segments counts as one packet.
    fn receive(
        &mut self,
        burst: &mut Vec<T>,
        max_count: usize,
        counts: &mut Counts,
    ) -> Result<usize>;

    /// Drains `packets`, which is not empty, and counts each as forwarded or dropped.
    fn transmit(&mut self, packets: &mut Vec<T>, counts: &mut Counts) -> Result<()>;

    /// Blocks until a packet may be available. Returns false at the end of the input.
    fn wait(&mut self, _timeout: Duration) -> Result<bool> {
        Ok(true)
    }

    /// Begins shutdown. Returns an upper bound on the packets that are already queued in the port.
    fn stop(&mut self) -> u64 {
        0
    }

    /// Counts the packets that the kernel dropped on receive.
    fn count_missed(&mut self, _counts: &mut Counts) -> Result<()> {
        Ok(())
    }

    /// Writes any buffered output.
    fn flush(&mut self, _counts: &mut Counts) -> Result<()> {
        Ok(())
    }

    /// Counts the incorrect packets that can be detected only after the run.
    fn verify(&mut self, _counts: &mut Counts) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct ForwardConfig {
    pub burst: usize,
    /// The maximum number of bursts in flight.
    pub in_flight: usize,
    pub max_packets: u64,
    /// The word to set on every packet, unless it is 0.
    pub word: u32,
}

/// Forwards until the input ends, `max_packets` is reached or `stop` is set, then drains the ring.
pub fn forward_packets<T: Item>(
    port: &mut impl Port<T>,
    (producer, consumer): &mut RingHalves<T>,
    config: ForwardConfig,
    stop: &AtomicBool,
    stats: &mut QueueStats<'_>,
) -> Result<()> {
    let (mut burst, mut completed) = (
        Vec::with_capacity(config.burst),
        Vec::with_capacity(ITERATION_BUDGET),
    );
    // Cumulative segment counts. `outstanding` holds the count at the end of each burst in flight.
    let (mut offered, mut collected) = (0, 0);
    let mut outstanding = VecDeque::with_capacity(config.in_flight);
    let (mut remaining, mut is_stopping) = (config.max_packets, false);
    let mut idle_timer = None;
    loop {
        if !is_stopping && stop.load(Ordering::Relaxed) {
            (remaining, is_stopping) = (remaining.min(port.stop()), true);
        }

        let mut progress_count = 0;
        while progress_count < ITERATION_BUDGET {
            if burst.is_empty() && outstanding.len() < config.in_flight {
                let max_count = remaining.min(config.burst as u64) as usize;
                let received = port.receive(&mut burst, max_count, &mut stats.counts)? as u64;
                stats.counts.received += received;
                remaining -= received;
                if burst.is_empty() {
                    break;
                }
                if config.word != 0 {
                    burst
                        .iter_mut()
                        .filter_map(T::as_packet)
                        .for_each(|packet| packet.set_word(config.word));
                }
                offered += burst.len() as u64;
                outstanding.push_back(offered);
                stats.record_submit(offered);
            }
            if burst.is_empty() {
                break;
            }
            match producer.submit(&mut burst) {
                // If the ring is full, the remaining packets stay in `burst`.
                Ok(0) => break,
                Ok(_) => progress_count += config.burst,
                Err(error) => {
                    // Ports need packets in order, so a rejected one waits for those before it.
                    if consumer.is_empty() {
                        take_rejected_packet(error, &mut burst, &mut completed)?;
                    }
                    break;
                }
            }
        }

        consumer.collect(&mut completed, ITERATION_BUDGET + config.burst)?;
        if !completed.is_empty() {
            // Ports transmit whole chains. All segments of a chain complete together.
            while completed.last().is_some_and(T::is_continued) {
                consumer.collect(&mut completed, 1)?;
            }
            progress_count += completed.len();
            collected += completed.len() as u64;
            stats.record_collect(collected);
            while outstanding.front().is_some_and(|&end| end <= collected) {
                outstanding.pop_front();
            }
            port.transmit(&mut completed, &mut stats.counts)?;
        }
        if stats.is_publish_due() {
            port.count_missed(&mut stats.counts)?;
            stats.publish();
        }

        if progress_count > 0 {
            idle_timer = None;
            continue;
        }
        let idle_time = idle_timer
            .get_or_insert_with(ActiveTimer::start)
            .read_elapsed();
        if !outstanding.is_empty() {
            ensure!(
                idle_time < STALL_TIMEOUT,
                "the device has completed no packet for {STALL_TIMEOUT:?}"
            );
            // A slow device may take minutes to complete the burst whose latency is sampled.
            if idle_time > DEVICE_POLL_TIMEOUT {
                stats.publish();
            }
            consumer.wait(DEVICE_POLL_TIMEOUT)?;
        } else if remaining == 0 || is_stopping {
            return Ok(());
        } else if idle_time > BUSY_POLL_DURATION {
            port.count_missed(&mut stats.counts)?;
            stats.publish();
            if !port.wait(PORT_WAIT_TIMEOUT)? {
                return Ok(());
            }
        }
    }
}

/// Moves the first packet of `burst`, with all its segments, to `completed` as failed.
/// Returns `error` if it concerns the ring and not that packet.
#[cold]
fn take_rejected_packet<T: Item>(
    error: Error,
    burst: &mut Vec<T>,
    completed: &mut Vec<T>,
) -> Result<()> {
    // A `Frame` is built-in traffic, for which a rejection is a bug in this program.
    ensure!(
        error.is_packet_rejection() && burst[0].as_packet().is_some(),
        error
    );
    static FIRST_REJECTION: Once = Once::new();
    FIRST_REJECTION.call_once(|| {
        print_message(format_args!(
            "the ring rejected a packet, which is counted as failed: {error}"
        ));
    });
    let last = burst.iter().position(|segment| !segment.is_continued());
    completed.extend(burst.drain(..last.map_or(burst.len(), |index| index + 1)));
    for segment in completed.iter_mut().filter_map(T::as_packet) {
        segment.set_verdict(Verdict::Failed);
    }
    completed
        .last_mut()
        .and_then(T::as_packet)
        .into_iter()
        .for_each(|last| last.set_continued(false));
    Ok(())
}
