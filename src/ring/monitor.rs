//! A ring's counters, and the flags that its producer, consumer and scheduler exchange.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use crossbeam_utils::CachePadded;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{Error, Result};

/// A snapshot of a ring's counters. A chain counts once for each segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RingStats {
    /// Packets that the ring accepted.
    pub submitted: u64,
    /// Packets that stayed with the caller because the ring was full, counted at each attempt.
    pub pushed_back: u64,
    /// Packets that the ring [rejected](crate::Error::is_packet_rejection), counted at each
    /// attempt. Here a chain counts once.
    pub rejected: u64,
    /// Packets whose headers the CPU [packed](super::Ring::header_bytes) for the device.
    pub packed: u64,
    /// Packets collected with the verdict `Forward`.
    pub forwarded: u64,
    /// Packets collected with the verdict `Drop`.
    pub dropped: u64,
    /// Packets collected with the verdict `Failed`.
    pub failed: u64,
    /// Pauses because the persistent kernel was relaunched late. No packet is lost in one.
    pub late_renewals: u64,
    /// How often the ring parked: it went idle, and released its share of the device.
    pub parks: u64,
    /// Whether the ring is parked now.
    pub is_parked: bool,
    /// The SMs of the kernel that last served the ring, which its function's other rings share.
    pub multiprocessors: u32,
}

/// Reads a ring's counters from any thread, even after the ring has been dropped.
#[derive(Clone, Debug)]
pub struct Monitor(pub(super) Arc<RingStatus>);

impl Monitor {
    /// The current counters. Each is exact, but they are not read atomically together.
    pub fn stats(&self) -> RingStats {
        let RingStatus {
            producer, consumer, ..
        } = &*self.0;
        RingStats {
            forwarded: consumer.forwarded.get(),
            dropped: consumer.dropped.get(),
            failed: consumer.failed.get(),
            submitted: producer.submitted.get(),
            pushed_back: producer.pushed_back.get(),
            rejected: producer.rejected.get(),
            packed: producer.packed.get(),
            late_renewals: self.0.late_renewals.get(),
            parks: self.0.parks.get(),
            is_parked: self.0.is_parked.load(Relaxed),
            multiprocessors: self.0.multiprocessors.load(Relaxed),
        }
    }
}

/// A counter that only one thread writes, so an increment needs no locked instruction.
#[derive(Debug, Default)]
pub(super) struct SingleWriterCounter(AtomicU64);

impl SingleWriterCounter {
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.store(self.get() + amount as u64, Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
pub(super) struct ProducerCounters {
    pub submitted: SingleWriterCounter,
    pub pushed_back: SingleWriterCounter,
    pub rejected: SingleWriterCounter,
    pub packed: SingleWriterCounter,
}

#[derive(Debug, Default)]
pub(super) struct ConsumerCounters {
    pub forwarded: SingleWriterCounter,
    pub dropped: SingleWriterCounter,
    pub failed: SingleWriterCounter,
}

#[derive(Debug)]
pub(super) struct RingStatus {
    pub producer: CachePadded<ProducerCounters>,
    pub consumer: CachePadded<ConsumerCounters>,
    pub late_renewals: SingleWriterCounter,
    pub parks: SingleWriterCounter,
    pub is_parked: AtomicBool,
    pub multiprocessors: AtomicU32,
    /// Whether a submit must wake the scheduler thread. The producer reads this without a fence
    /// and may miss it, so the scheduler also polls shortly after setting it.
    pub needs_wakeup: AtomicBool,
    /// Whether the consumer has asked for `eventfd` to be signaled.
    pub is_notification_armed: AtomicBool,
    pub eventfd: EventFd,
    pub is_producer_dropped: AtomicBool,
    /// Set when the ring stops accepting packets.
    pub close_reason: OnceLock<Error>,
    /// Set after `close_reason`, once the device no longer accesses the ring or its packets.
    pub is_halted: AtomicBool,
    pub scheduler_thread: Thread,
}

impl RingStatus {
    pub fn new(scheduler_thread: Thread) -> Result<Self> {
        Ok(Self {
            producer: CachePadded::default(),
            consumer: CachePadded::default(),
            late_renewals: SingleWriterCounter::default(),
            parks: SingleWriterCounter::default(),
            is_parked: AtomicBool::new(true),
            multiprocessors: AtomicU32::new(0),
            needs_wakeup: AtomicBool::new(true),
            is_notification_armed: AtomicBool::new(false),
            eventfd: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
                .map_err(Error::system("eventfd"))?,
            is_producer_dropped: AtomicBool::new(false),
            close_reason: OnceLock::new(),
            is_halted: AtomicBool::new(false),
            scheduler_thread,
        })
    }

    #[inline]
    pub fn is_halted(&self) -> bool {
        self.is_halted.load(Acquire)
    }

    pub fn signal_eventfd(&self) {
        // The write fails only if the counter is at its maximum, and the fd is then readable.
        let _ = self.eventfd.write(1);
    }

    pub fn reset_eventfd(&self) {
        // The read fails only if the counter is already 0.
        let _ = self.eventfd.read();
    }
}
