//! The CPU implementation of the primitives. One thread runs all lanes of a warp sequentially.

use core::ops::Range;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use crate::ring::{GROUP_SIZE, Word};

pub const WARP_THREADS: u32 = 1;

/// A monotonic clock, in nanoseconds from an arbitrary origin.
pub fn nanoseconds() -> u64 {
    // `Instant` would need a lazily initialized origin, on which a forked child could deadlock.
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `now` is a writable `timespec`. The call cannot fail for this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// This thread's index in a one-dimensional grid, or 0 on the CPU.
#[inline]
pub fn thread_index() -> u64 {
    0
}

/// Backs off after `poll_count` failed polls: spins, then yields, then sleeps. The thread that is
/// being waited for may need this core.
pub fn pause(poll_count: u32) {
    match poll_count {
        0..256 => core::hint::spin_loop(),
        256..2048 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_micros(20)),
    }
}

#[inline]
pub fn load_acquire_u32(word: &AtomicU32) -> u32 {
    word.load(Ordering::Acquire)
}

#[inline]
pub fn store_release_u32(word: &AtomicU32, value: u32) {
    word.store(value, Ordering::Release);
}

#[inline]
pub fn store_relaxed_u32(word: &AtomicU32, value: u32) {
    word.store(value, Ordering::Relaxed);
}

impl Word for AtomicU64 {
    #[inline]
    fn read(&self) -> u64 {
        self.load(Ordering::Relaxed)
    }

    #[inline]
    fn acquire(&self) -> u64 {
        self.load(Ordering::Acquire)
    }

    #[inline]
    fn write(&self, value: u64) {
        self.store(value, Ordering::Relaxed);
    }

    #[inline]
    fn release_fence() {
        fence(Ordering::Release);
    }
}

#[inline]
pub fn lane() -> u32 {
    0
}

#[inline]
pub fn sync_warp() {}

#[inline]
pub fn ballot(vote: bool) -> u32 {
    vote.into()
}

#[inline]
pub fn shuffle(value: u32, _lane: u32) -> u32 {
    value
}

/// One value for each lane.
pub struct Lanes<T>([T; GROUP_SIZE]);

impl<T: Copy> Lanes<T> {
    #[inline]
    pub fn new(mut value_of: impl FnMut(u32) -> T) -> Self {
        Self(core::array::from_fn(|lane| value_of(lane as u32)))
    }

    #[inline]
    pub fn map<U: Copy>(&self, mut f: impl FnMut(u32, T) -> U) -> Lanes<U> {
        Lanes::new(|lane| f(lane, self.0[lane as usize]))
    }

    /// Returns one bit for each lane for which `vote` is true.
    #[inline]
    pub fn ballot(&self, vote: impl Fn(T) -> bool) -> u32 {
        self.0
            .iter()
            .rev()
            .fold(0, |mask, &value| mask << 1 | u32::from(vote(value)))
    }
}

/// # Safety
/// `source` is readable and 16-byte aligned.
#[inline]
pub unsafe fn load_u128(source: *const u128) -> u128 {
    // SAFETY: `source` is readable and 16-byte aligned, as `# Safety` requires.
    unsafe { source.read() }
}

pub fn sleep_ns(_nanoseconds: u32) {}

impl<T: Copy> Lanes<T> {
    /// Returns the value of `lane`, which is the calling lane.
    #[inline]
    pub fn get_own(&self, lane: u32) -> T {
        self.get(lane)
    }

    /// Returns the value of any lane. All lanes call this together.
    #[inline]
    pub fn get(&self, lane: u32) -> T {
        self.0[lane as usize]
    }
}

impl Lanes<u32> {
    /// Returns the exclusive prefix sums, and the total.
    pub fn prefix_sum(&self) -> (Self, u32) {
        let mut total = 0;
        let sums = self.map(|_, value| {
            total += value;
            total - value
        });
        (sums, total)
    }
}

/// Loads the bytes of `range` from a 16-byte unit. The others are unspecified.
///
/// # Safety
/// `address` is 16-byte aligned, and the bytes of `range` after it are readable.
#[inline]
pub unsafe fn load_unit(address: u64, range: Range<u32>) -> u128 {
    let mut unit = [0; 16];
    for index in range {
        // SAFETY: `index` is in `range`. Another thread may own the unit's other bytes.
        unit[index as usize] = unsafe { ((address + u64::from(index)) as *const u8).read() };
    }
    u128::from_le_bytes(unit)
}

/// # Safety
/// `address` is 16-byte aligned, and 16 bytes after it are writable.
#[inline]
pub unsafe fn store_unit(address: u64, unit: u128) {
    // SAFETY: the unit is aligned and writable, as `# Safety` requires.
    unsafe { (address as *mut u128).write(unit) };
}
