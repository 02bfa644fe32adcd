//! A fixed table of locks, each biased towards one thread.
//!
//! A thread takes its own lock with plain loads and stores. An atomic read-modify-write would stall
//! until its stores to a ring had drained. Any other thread first revokes the bias:
//!
//! | Owner | Other thread |
//! |---|---|
//! | sets `is_owner_active` | clears `is_biased` |
//! | compiler fence | `membarrier` |
//! | reads `is_biased` | waits until `is_owner_active` is clear |
//!
//! Without its bias, a lock is an ordinary spin lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, compiler_fence};
use std::time::Duration;
use std::{hint, thread};

use crate::membarrier::Membarrier;
use crate::thread_index::{acquire_thread_index, get_thread_index};

/// Leaves two values of a byte free beside the lock indices.
pub(crate) const LOCK_COUNT: u8 = 254;

/// The lock of every thread that has none of its own. It is never biased.
const SHARED_INDEX: u8 = LOCK_COUNT - 1;

/// The bias returns once the owner has taken its lock this many times in a row.
const REBIAS_THRESHOLD: u32 = 1024;

#[repr(align(128))]
struct BiasedLock {
    is_owner_active: AtomicBool,
    /// Written only while `is_locked` is held, as is `owner_streak`.
    is_biased: AtomicBool,
    is_locked: AtomicBool,
    owner_streak: AtomicU32,
}

static LOCKS: [BiasedLock; LOCK_COUNT as usize] = [const {
    BiasedLock {
        is_owner_active: AtomicBool::new(false),
        is_biased: AtomicBool::new(false),
        is_locked: AtomicBool::new(false),
        owner_streak: AtomicU32::new(0),
    }
}; LOCK_COUNT as usize];

/// Holds the lock `index`.
pub(crate) struct LockGuard {
    pub index: u8,
    flag: &'static AtomicBool,
}

impl Drop for LockGuard {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.store(false, Release);
    }
}

/// Takes the calling thread's lock. The thread must hold no other.
#[inline(always)]
pub(crate) fn lock_own() -> LockGuard {
    if let Some(index) = get_thread_index()
        && let Some(lock) = LOCKS.get(index)
    {
        lock.is_owner_active.store(true, Relaxed);
        let guard = LockGuard {
            index: index as u8,
            flag: &lock.is_owner_active,
        };
        compiler_fence(SeqCst);
        if lock.is_biased.load(Acquire) {
            return guard;
        }
    }
    lock_own_unbiased()
}

#[inline(never)]
fn lock_own_unbiased() -> LockGuard {
    let index =
        acquire_thread_index().map_or(SHARED_INDEX, |index| index.min(SHARED_INDEX.into()) as u8);
    let (lock, guard) = spin_lock(index);
    let streak = lock.owner_streak.load(Relaxed).wrapping_add(1);
    lock.owner_streak.store(streak, Relaxed);
    if streak == REBIAS_THRESHOLD && index != SHARED_INDEX && Membarrier::register().is_some() {
        lock.is_biased.store(true, Release);
    }
    guard
}

/// Takes any lock. The thread must hold none with the same or a higher index.
pub(crate) fn lock_index(index: u8) -> LockGuard {
    let (lock, guard) = spin_lock(index);
    lock.owner_streak.store(0, Relaxed);
    if lock.is_biased.load(Relaxed) {
        lock.is_biased.store(false, SeqCst);
        if !Membarrier::register().is_some_and(Membarrier::fence_all_threads) {
            // A seccomp filter was installed after the lock was biased. The owner's store buffer
            // drains long before this ends.
            thread::sleep(Duration::from_millis(10));
        }
        wait_until_clear(&lock.is_owner_active);
    }
    guard
}

fn spin_lock(index: u8) -> (&'static BiasedLock, LockGuard) {
    register_fork_handler();
    let lock = &LOCKS[usize::from(index)];
    let flag = &lock.is_locked;
    while flag.swap(true, Acquire) {
        wait_until_clear(flag);
    }
    (lock, LockGuard { index, flag })
}

fn wait_until_clear(flag: &AtomicBool) {
    for _ in 0..256 {
        if !flag.load(Acquire) {
            return;
        }
        hint::spin_loop();
    }
    while flag.load(Acquire) {
        thread::yield_now();
    }
}

/// The threads that hold locks at a fork do not exist in the child.
fn register_fork_handler() {
    extern "C" fn release_all() {
        for lock in &LOCKS {
            lock.is_owner_active.store(false, Relaxed);
            lock.is_locked.store(false, Relaxed);
        }
    }
    // Not a `Once`, which a fork could leave running. Running the handler twice is harmless.
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.load(Acquire) {
        // SAFETY: the handler only stores to atomics, which is async-signal-safe.
        unsafe { libc::pthread_atfork(None, None, Some(release_all)) };
        IS_REGISTERED.store(true, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revocation_excludes_the_biased_owner() {
        const REVOCATION_COUNT: u32 = 200;
        let (counter, is_done) = (AtomicU32::new(0), AtomicBool::new(false));
        let increment = |_guard: LockGuard| {
            let value = counter.load(Relaxed);
            hint::spin_loop();
            counter.store(value + 1, Relaxed);
        };
        let index = lock_own().index;
        let mut owner_count = 0;
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..REVOCATION_COUNT {
                    let start = counter.load(Relaxed);
                    while counter.load(Relaxed) - start <= REBIAS_THRESHOLD {
                        thread::yield_now();
                    }
                    increment(lock_index(index));
                }
                is_done.store(true, Relaxed);
            });
            while !is_done.load(Relaxed) {
                increment(lock_own());
                owner_count += 1;
            }
        });
        assert_eq!(counter.into_inner(), owner_count + REVOCATION_COUNT);
    }
}
