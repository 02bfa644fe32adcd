//! One thread's stack of free slot indices, which it accesses with plain loads and stores.
//!
//! Other threads can steal from the stack while they hold the free list's lock. Stealing removes
//! entries from the bottom, so it never conflicts with a push. It does conflict with a pop, so the
//! thief first revokes the owner's permission to pop, as in a biased lock:
//!
//! | Owner | Thief |
//! |---|---|
//! | sets [`ACTIVE`] | clears the permission |
//! | compiler fence | `membarrier` |
//! | reads the permission | waits until [`ACTIVE`] is clear |
//!
//! Either the owner sees that the permission is revoked, or the thief sees that it is active.
//! Closing a pool revokes the permission to push in the same way.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, compiler_fence};

use crate::sys::{Backoff, Membarrier};

/// The maximum number of slots in a cache.
pub(super) const CACHE_CAPACITY: usize = 1024;

/// Set in `top` while the owner is in a push or a pop.
const ACTIVE: usize = 1 << 30;

/// After a revocation, the owner takes the lock for this many pops. This bounds the rate of
/// `membarrier` calls when several threads compete for the last slots of a pool.
const REVOCATION_COOLDOWN: u32 = 256;

#[repr(C, align(128))]
pub(super) struct ThreadCache {
    /// The end of the valid entries. Only the owner writes it.
    top: AtomicUsize,
    /// Cleared when the pool is closed.
    can_push: AtomicBool,
    /// The start of the valid entries. It is accessed under the lock, and is 0 while `can_pop`.
    bottom: AtomicUsize,
    can_pop: AtomicBool,
    /// The remaining locked pops before `can_pop` is set again. It is accessed under the lock.
    cooldown: AtomicU32,
    membarrier: Membarrier,
    entries: [AtomicU32; CACHE_CAPACITY],
}

/// The methods that only the owning thread calls, without the lock.
impl ThreadCache {
    pub fn new(membarrier: Membarrier) -> Self {
        Self {
            top: AtomicUsize::new(0),
            can_push: AtomicBool::new(true),
            bottom: AtomicUsize::new(0),
            can_pop: AtomicBool::new(false),
            cooldown: AtomicU32::new(0),
            membarrier,
            entries: [const { AtomicU32::new(0) }; CACHE_CAPACITY],
        }
    }

    /// Sets [`ACTIVE`], and returns `top`. The caller's next store to `top` clears the bit.
    #[inline(always)]
    fn enter(&self) -> usize {
        let top = self.top.load(Relaxed);
        self.top.store(top | ACTIVE, Release);
        compiler_fence(SeqCst);
        top
    }

    /// Pushes the slot index of every item, or of none if it returns false.
    #[inline(always)]
    pub fn try_push<T>(&self, items: &[T], get_index: impl Fn(&T) -> u32) -> bool {
        let top = self.enter();
        let new_top = top + items.len();
        let entries = self.entries.get(top..new_top);
        let Some(entries) = entries.filter(|_| self.can_push.load(Relaxed)) else {
            self.top.store(top, Release);
            return false;
        };
        for (entry, item) in entries.iter().zip(items) {
            entry.store(get_index(item), Relaxed);
        }
        self.top.store(new_top, Release);
        true
    }

    /// Pops a slot index for every item, or for none if it returns false.
    #[inline(always)]
    pub fn try_pop<T>(&self, items: &mut [T], set_index: impl Fn(&mut T, u32)) -> bool {
        let top = self.enter();
        let new_top = top.wrapping_sub(items.len());
        let entries = self.entries.get(new_top..top);
        let Some(entries) = entries.filter(|_| self.can_pop.load(Relaxed)) else {
            self.top.store(top, Release);
            return false;
        };
        for (entry, item) in entries.iter().rev().zip(items) {
            set_index(item, entry.load(Relaxed));
        }
        self.top.store(new_top, Release);
        true
    }
}

/// The methods that require the free list's lock.
impl ThreadCache {
    pub fn len(&self) -> usize {
        (self.top.load(Relaxed) & !ACTIVE) - self.bottom.load(Relaxed)
    }

    /// For the owner: moves every entry to `global_list`.
    pub fn flush(&self, global_list: &mut Vec<u32>) {
        self.drain_entries(global_list);
        self.bottom.store(0, Relaxed);
        self.top.store(0, Relaxed);
    }

    /// For the owner, after a [`flush`](Self::flush): moves the last `count` entries of
    /// `global_list` to the cache and permits unlocked pops, unless a revocation was recent.
    pub fn refill(&self, global_list: &mut Vec<u32>, count: usize) {
        if let Some(cooldown) = self.cooldown.load(Relaxed).checked_sub(1) {
            return self.cooldown.store(cooldown, Relaxed);
        }
        let indices = global_list.drain(global_list.len() - count..);
        for (entry, index) in self.entries[..count].iter().zip(indices) {
            entry.store(index, Relaxed);
        }
        self.top.store(count, Relaxed);
        self.can_pop.store(true, Relaxed);
    }

    /// For any other thread: moves every entry to `global_list`.
    pub fn steal(&self, global_list: &mut Vec<u32>) {
        if self.len() == 0 {
            return;
        }
        if self.can_pop.load(Relaxed) {
            self.can_pop.store(false, Relaxed);
            if !self.membarrier.fence_all_threads() {
                return self.can_pop.store(true, Relaxed);
            }
            self.wait_until_inactive();
            self.cooldown.store(REVOCATION_COOLDOWN, Relaxed);
        }
        self.drain_entries(global_list);
    }

    /// Makes later pushes fail. The caller then fences all threads, and calls
    /// [`wait_until_inactive`](Self::wait_until_inactive).
    pub fn revoke_push(&self) {
        self.can_push.store(false, Relaxed);
    }

    pub fn wait_until_inactive(&self) {
        let mut backoff = Backoff::without_timeout();
        while self.top.load(Acquire) & ACTIVE != 0 {
            backoff.pause();
        }
    }

    /// No pop may run concurrently.
    fn drain_entries(&self, global_list: &mut Vec<u32>) {
        let top = self.top.load(Acquire) & !ACTIVE;
        let entries = &self.entries[self.bottom.load(Relaxed)..top];
        global_list.extend(entries.iter().map(|entry| entry.load(Relaxed)));
        self.bottom.store(top, Relaxed);
    }
}
