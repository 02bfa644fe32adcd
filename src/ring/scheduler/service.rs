//! The lifecycle of the rings that share a launcher, from being added to halting or failing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Iteration;
use super::launch_queue::LaunchQueue;
use super::notification::Notifier;
use super::parking::{Activity, Parking};
use crate::backend::Lease;
use crate::ring::Mode;
use crate::ring::launcher::Launcher;
use crate::ring::monitor::RingStatus;
use crate::ring::shared::SharedRing;
use crate::{Error, Result};

/// The poll interval while a consumer is waiting or a kernel is about to exit.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(10);
/// The poll interval while kernels run.
const ACTIVE_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The poll interval while all rings are parked.
const PARKED_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The scheduler's state for one ring.
pub(super) struct ScheduledRing {
    pub shared: Arc<SharedRing>,
    pub parking: Parking,
    notifier: Notifier,
    /// The last launch that included the ring.
    pub last_launch_id: Option<u64>,
}

impl ScheduledRing {
    pub fn is_closed(&self) -> bool {
        self.shared.status.close_reason.get().is_some()
    }
}

/// The rings of one launcher: those that share a persistent kernel, or one with its own kernel.
pub(super) struct Service {
    rings: Vec<ScheduledRing>,
    failure: Option<Error>,
    /// When fast polling began, or last saw progress.
    fast_polling_start: Option<Instant>,
    launches: LaunchQueue,
}

impl Service {
    pub fn new(launcher: Arc<Launcher>, mode: Mode, ring: Arc<SharedRing>, now: Instant) -> Self {
        let mut service = Self {
            rings: Vec::new(),
            failure: None,
            fast_polling_start: None,
            launches: LaunchQueue::new(launcher, mode, now),
        };
        service.add_ring(ring, now);
        service
    }

    pub fn add_ring(&mut self, shared: Arc<SharedRing>, now: Instant) {
        self.rings.push(ScheduledRing {
            shared,
            parking: Parking::new(now),
            notifier: Notifier::default(),
            last_launch_id: None,
        });
    }

    pub fn uses(&self, launcher: &Arc<Launcher>) -> bool {
        Arc::ptr_eq(&self.launches.launcher, launcher)
    }

    pub fn has_rings(&self) -> bool {
        !self.rings.is_empty()
    }

    /// Parks and unparks rings, and returns the number of active ones.
    pub fn update_parking(&mut self, now: Instant) -> usize {
        let mut active_count = 0;
        for ring in &mut self.rings {
            let activity = ring.parking.update(&ring.shared, now);
            if activity != Activity::Idle {
                self.fast_polling_start = None;
            }
            if activity == Activity::Unparked {
                self.launches.scaler.restart_measurement(now);
            }
            // The queued launches do not have this ring in their tables.
            if activity == Activity::Unparked
                && self.launches.mode == Mode::Resident
                && !self.launches.is_empty()
            {
                self.launches.launcher.preempt();
            }
            active_count += usize::from(ring.parking.is_active());
        }
        active_count
    }

    /// Retires and launches kernels, notifies consumers, and moves the rings that have halted to
    /// `halted`. Returns how long the scheduler thread may sleep.
    pub fn poll_launches(
        &mut self,
        iteration: &Iteration,
        halted: &mut Vec<Arc<RingStatus>>,
    ) -> Duration {
        if self.failure.is_none()
            && let Err(error) = self.renew_launches(iteration)
        {
            tracing::error!(%error, "stopping rings");
            self.launches.launcher.preempt();
            self.failure = Some(error);
        }
        if let Some(failure) = self.failure.clone() {
            self.close_rings(failure);
        }
        let has_halted = |ring: &mut ScheduledRing| {
            ring.is_closed() && self.launches.has_retired(ring.last_launch_id)
        };
        let removed = self.rings.extract_if(.., has_halted);
        halted.extend(removed.map(|ring| ring.shared.status.clone()));

        let mut needs_fast_polling = self.launches.is_exit_imminent();
        for ring in &mut self.rings {
            let is_launch_needed = !ring.parking.is_active() || self.launches.mode == Mode::Launch;
            needs_fast_polling |= ring.notifier.update(&ring.shared, is_launch_needed);
        }
        self.choose_poll_interval(needs_fast_polling, iteration.now)
    }

    fn renew_launches(&mut self, iteration: &Iteration) -> Result<()> {
        if self.launches.retire_launches(&self.rings)? {
            self.fast_polling_start = None;
        }
        self.launches.scale_warps(&self.rings, iteration.now);
        self.launches.refill(&mut self.rings, iteration)
    }

    /// Closes every ring. They halt, which releases their packets, only once no kernel is running.
    fn close_rings(&mut self, failure: Error) {
        for ring in &self.rings {
            let _ = ring.shared.status.close_reason.set(failure.clone());
        }
        self.launches.abandon_launches();
    }

    fn choose_poll_interval(&mut self, needs_fast_polling: bool, now: Instant) -> Duration {
        if needs_fast_polling {
            // Back off while a slow function runs.
            let elapsed = now - *self.fast_polling_start.get_or_insert(now);
            return (elapsed / 8).clamp(MIN_POLL_INTERVAL, ACTIVE_POLL_INTERVAL);
        }
        self.fast_polling_start = None;
        // A submit that raced with parking may have missed `needs_wakeup`, so poll once more.
        let needs_polling = |ring: &ScheduledRing| {
            ring.parking.is_active() || now - ring.parking.last_change() < ACTIVE_POLL_INTERVAL
        };
        if !self.launches.is_empty() || self.rings.iter().any(needs_polling) {
            ACTIVE_POLL_INTERVAL
        } else {
            PARKED_POLL_INTERVAL
        }
    }
}
