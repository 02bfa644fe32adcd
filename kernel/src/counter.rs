//! An atomic counter for statistics in a packet function's state.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A 64-bit counter that any number of packets can increment concurrently.
///
/// Keep it in device memory: GPU atomics on host memory are not atomic with respect to the CPU.
/// The other atomics of `core` also work in device memory, with `Relaxed` ordering only.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds `amount`, and returns the previous value.
    #[inline]
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed)
    }

    /// The current value.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
