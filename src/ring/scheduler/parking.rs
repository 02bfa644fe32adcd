//! Parks a ring that is idle, so that no kernel runs for it, and unparks it after a submit.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::ring::shared::{FIRST_GROUP, SharedRing};

/// How long a ring is idle before it parks.
const IDLE_TIMEOUT: Duration = Duration::from_millis(20);

/// What [`Parking::update`] observed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    /// Nothing was submitted.
    Idle,
    /// An active ring has new groups.
    Submitted,
    /// A parked ring has new groups, and is now active.
    Unparked,
}

pub(super) struct Parking {
    /// The last value seen of the ring's `submitted` counter.
    submitted: u64,
    /// All groups before this one are known to be complete.
    completed: u64,
    /// The time of the last submit, or of parking.
    last_change: Instant,
    is_active: bool,
}

impl Parking {
    /// A new ring is parked.
    pub fn new(now: Instant) -> Self {
        Self {
            submitted: FIRST_GROUP,
            completed: FIRST_GROUP,
            last_change: now,
            is_active: false,
        }
    }

    pub fn is_active(&self) -> bool {
        self.is_active
    }

    pub fn last_change(&self) -> Instant {
        self.last_change
    }

    pub fn update(&mut self, ring: &SharedRing, now: Instant) -> Activity {
        let submitted = ring.submitted.load(Ordering::Acquire);
        if submitted != self.submitted {
            (self.submitted, self.last_change) = (submitted, now);
            if self.is_active {
                return Activity::Submitted;
            }
            self.set_active(ring, true);
            return Activity::Unparked;
        }
        if self.is_active && now - self.last_change >= IDLE_TIMEOUT && self.is_drained(ring) {
            self.set_active(ring, false);
            self.last_change = now;
            ring.status.parks.add(1);
        }
        Activity::Idle
    }

    fn set_active(&mut self, ring: &SharedRing, is_active: bool) {
        self.is_active = is_active;
        ring.status.is_parked.store(!is_active, Ordering::Relaxed);
    }

    /// Whether the device has completed every submitted group.
    fn is_drained(&mut self, ring: &SharedRing) -> bool {
        self.completed = self.completed.max(ring.groups_in_flight().start);
        while self.completed < self.submitted && ring.poll_completion(self.completed).is_some() {
            self.completed += 1;
        }
        self.completed >= self.submitted
    }
}
