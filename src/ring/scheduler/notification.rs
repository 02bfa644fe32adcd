//! Signals a waiting consumer's eventfd, and tells the producer when to wake the scheduler.

use std::mem;
use std::sync::atomic::Ordering;

use crate::ring::shared::SharedRing;

#[derive(Default)]
pub(super) struct Notifier {
    /// Whether the eventfd may still be readable from the last notification.
    may_be_signaled: bool,
    /// The end of the stream is signaled once, so that a level-triggered epoll loop does not spin.
    has_signaled_end: bool,
}

impl Notifier {
    /// Notifies the consumer if it has asked for that and has a completion or has reached the end
    /// of the stream. `is_launch_needed` says whether the next submit needs a launch. Returns
    /// whether the consumer is still waiting for the device.
    pub fn update(&mut self, ring: &SharedRing, is_launch_needed: bool) -> bool {
        let status = &ring.status;
        let mut is_armed = status.is_notification_armed.load(Ordering::Acquire);
        let is_new_end = is_armed && !self.has_signaled_end && ring.is_at_end_of_stream();
        self.has_signaled_end |= is_new_end;
        if is_new_end || is_armed && ring.has_completion() {
            // Disarm before signaling, so that the woken consumer always rearms. Otherwise an
            // edge-triggered epoll would never wake it again.
            status.is_notification_armed.store(false, Ordering::Release);
            status.signal_eventfd();
            (is_armed, self.may_be_signaled) = (false, true);
        } else if is_armed && mem::take(&mut self.may_be_signaled) {
            // A consumer that rearmed between those two steps reset the eventfd too early.
            status.reset_eventfd();
        }
        let is_empty = ring.groups_in_flight().is_empty();
        let needs_wakeup = is_launch_needed || (is_armed && is_empty);
        // The producer reads this cache line on every submit, so write it only on a change.
        if status.needs_wakeup.load(Ordering::Relaxed) != needs_wakeup {
            status.needs_wakeup.store(needs_wakeup, Ordering::SeqCst);
        }
        is_armed && !is_empty
    }
}
