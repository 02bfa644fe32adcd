//! A 32-bit synchronization flag that the CPU and the GPU share.

use core::sync::atomic::AtomicU32;

use crate::arch;

/// The device's view of a `gpudev::Flag`. `set` has release ordering and `get` has acquire
/// ordering, both with system scope.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Flag(AtomicU32);

impl Flag {
    /// Stores `value`, ordered after this thread's earlier writes.
    #[inline]
    pub fn set(&self, value: u32) {
        arch::store_release_u32(&self.0, value);
    }

    /// Stores `value` with relaxed ordering, which saves a GPU a fence of almost a microsecond. Use
    /// it when the reader needs no data other than `value`.
    #[inline]
    pub fn signal(&self, value: u32) {
        arch::store_relaxed_u32(&self.0, value);
    }

    /// The current value.
    #[inline]
    pub fn get(&self) -> u32 {
        arch::load_acquire_u32(&self.0)
    }

    /// Waits until the flag holds `value`. Returns false after `timeout_ns`, so that a kernel
    /// terminates even if its host process has died.
    #[inline]
    #[must_use]
    pub fn wait(&self, value: u32, timeout_ns: u64) -> bool {
        let mut start = None;
        let mut poll_count = 0_u32;
        while self.get() != value {
            poll_count = poll_count.saturating_add(1);
            // The first polls skip the clock, because reading it would add latency to a short wait.
            if poll_count > 64 {
                let now = arch::nanoseconds();
                if now.wrapping_sub(*start.get_or_insert(now)) >= timeout_ns {
                    return false;
                }
                arch::pause(poll_count);
            }
        }
        true
    }
}
