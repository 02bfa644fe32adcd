//! The GPU implementation of the primitives. Accesses to memory shared with the CPU use inline
//! PTX, because the compiler's atomics lose their ordering and scope on this target.
//!
//! The warp instructions use a full mask, so all 32 lanes must call them together.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::ring::Word;

pub const WARP_THREADS: u32 = 32;

macro_rules! special_register {
    ($name:literal) => {{
        let value: u32;
        // SAFETY: reading a special register has no side effects.
        unsafe { asm!(concat!("mov.u32 {}, %", $name, ";"), out(reg32) value, options(nomem, pure)) };
        value
    }};
}

/// A monotonic clock, in nanoseconds from an arbitrary origin.
#[inline]
pub fn nanoseconds() -> u64 {
    let now;
    // SAFETY: reading a special register has no side effects.
    unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nomem)) };
    now
}

/// This thread's index in a one-dimensional grid, or 0 on the CPU.
#[inline]
pub fn thread_index() -> u64 {
    u64::from(special_register!("ctaid.x")) * u64::from(special_register!("ntid.x"))
        + u64::from(special_register!("tid.x"))
}

#[inline]
pub fn pause(_poll_count: u32) {
    // SAFETY: `nanosleep` accesses no memory.
    unsafe { asm!("nanosleep.u32 20;", options(nomem)) };
}

/// Sleeps for between 0 and twice `nanoseconds`.
#[inline]
pub fn sleep_ns(nanoseconds: u32) {
    if nanoseconds > 0 {
        // SAFETY: `nanosleep` accesses no memory.
        unsafe { asm!("nanosleep.u32 {};", in(reg32) nanoseconds, options(nomem)) };
    }
}

#[inline]
pub fn load_acquire_u32(word: &AtomicU32) -> u32 {
    let value;
    // SAFETY: the reference guarantees a valid, aligned atomic.
    unsafe { asm!("ld.acquire.sys.u32 {}, [{}];", out(reg32) value, in(reg64) word.as_ptr()) };
    value
}

#[inline]
pub fn store_release_u32(word: &AtomicU32, value: u32) {
    // SAFETY: the reference guarantees a valid, aligned atomic.
    unsafe { asm!("st.release.sys.u32 [{}], {};", in(reg64) word.as_ptr(), in(reg32) value) };
}

#[inline]
pub fn store_relaxed_u32(word: &AtomicU32, value: u32) {
    // SAFETY: the reference guarantees a valid, aligned atomic.
    unsafe { asm!("st.relaxed.sys.u32 [{}], {};", in(reg64) word.as_ptr(), in(reg32) value) };
}

/// One cached 16-byte load, which the compiler cannot narrow to the fields that are used.
///
/// # Safety
/// `source` is readable and 16-byte aligned.
#[inline]
pub unsafe fn load_u128(source: *const u128) -> u128 {
    let (low, high): (u64, u64);
    // SAFETY: `source` is readable and 16-byte aligned, as `# Safety` requires.
    unsafe {
        asm!("ld.v2.u64 {{{}, {}}}, [{}];", out(reg64) low, out(reg64) high, in(reg64) source, options(readonly))
    };
    u128::from(high) << 64 | u128::from(low)
}

impl Word for AtomicU64 {
    #[inline]
    fn read(&self) -> u64 {
        let value;
        // SAFETY: the reference guarantees a valid, aligned atomic.
        unsafe { asm!("ld.relaxed.sys.u64 {}, [{}];", out(reg64) value, in(reg64) self.as_ptr()) };
        value
    }

    #[inline]
    fn acquire(&self) -> u64 {
        let value;
        // SAFETY: the reference guarantees a valid, aligned atomic.
        unsafe { asm!("ld.acquire.sys.u64 {}, [{}];", out(reg64) value, in(reg64) self.as_ptr()) };
        value
    }

    #[inline]
    fn write(&self, value: u64) {
        // SAFETY: the reference guarantees a valid, aligned atomic.
        unsafe { asm!("st.relaxed.sys.u64 [{}], {};", in(reg64) self.as_ptr(), in(reg64) value) };
    }

    #[inline]
    fn release_fence() {
        // SAFETY: a fence only orders memory accesses.
        unsafe { asm!("fence.acq_rel.sys;") };
    }
}

#[inline]
pub fn lane() -> u32 {
    special_register!("laneid")
}

#[inline]
pub fn sync_warp() {
    // SAFETY: all 32 lanes execute this barrier.
    unsafe { asm!("bar.warp.sync -1;") };
}

#[inline]
pub fn ballot(vote: bool) -> u32 {
    let mask;
    // SAFETY: all 32 lanes execute this instruction, and it writes only its output register.
    unsafe {
        asm!(
            "{{ .reg .pred vote; setp.ne.u32 vote, {vote}, 0; vote.sync.ballot.b32 {mask}, vote, -1; }}",
            vote = in(reg32) u32::from(vote),
            mask = out(reg32) mask,
        );
    }
    mask
}

#[inline]
pub fn shuffle(value: u32, lane: u32) -> u32 {
    let result;
    // SAFETY: all 32 lanes execute this instruction, and it writes only its output register.
    unsafe {
        asm!("shfl.sync.idx.b32 {}, {}, {}, 31, -1;", out(reg32) result, in(reg32) value, in(reg32) lane)
    };
    result
}

/// One value for each lane: each thread holds its lane's value.
pub struct Lanes<T>(pub T);

impl<T: Copy> Lanes<T> {
    #[inline]
    pub fn new(mut value_of: impl FnMut(u32) -> T) -> Self {
        Self(value_of(lane()))
    }

    #[inline]
    pub fn map<U: Copy>(&self, mut f: impl FnMut(u32, T) -> U) -> Lanes<U> {
        Lanes(f(lane(), self.0))
    }

    /// Returns one bit for each lane for which `vote` is true.
    #[inline]
    pub fn ballot(&self, vote: impl Fn(T) -> bool) -> u32 {
        ballot(vote(self.0))
    }
}

/// A panic executes `trap`, which aborts the kernel.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: `trap` aborts the kernel and does not return.
    unsafe { asm!("trap;", options(noreturn)) }
}

/// Slice comparison calls `memcmp`, and the GPU has no C library. Every module gets a weak symbol.
#[unsafe(no_mangle)]
#[linkage = "weak_odr"]
unsafe extern "C" fn memcmp(left: *const u8, right: *const u8, size: usize) -> i32 {
    // SAFETY: `memcmp`'s contract makes `size` bytes readable at `left` and `right`.
    let difference = |index| unsafe { i32::from(*left.add(index)) - i32::from(*right.add(index)) };
    (0..size)
        .map(difference)
        .find(|&value| value != 0)
        .unwrap_or(0)
}

impl<T: Copy> Lanes<T> {
    /// Returns the value of `lane`, which is the calling lane.
    #[inline]
    pub fn get_own(&self, _lane: u32) -> T {
        self.0
    }
}

impl Lanes<u64> {
    /// Returns the value of any lane. All lanes call this together.
    #[inline]
    pub fn get(&self, lane: u32) -> u64 {
        crate::warp::broadcast_u64(self.0, lane)
    }
}

impl Lanes<u32> {
    /// Returns the value of any lane. All lanes call this together.
    #[inline]
    pub fn get(&self, lane: u32) -> u32 {
        shuffle(self.0, lane)
    }

    /// Returns the exclusive prefix sums, and the total.
    #[inline]
    pub fn prefix_sum(&self) -> (Self, u32) {
        let inclusive = [1, 2, 4, 8, 16].into_iter().fold(self.0, |sum, distance| {
            let earlier = shuffle(sum, lane().wrapping_sub(distance) % WARP_THREADS);
            sum + if lane() >= distance { earlier } else { 0 }
        });
        (
            Self(inclusive - self.0),
            shuffle(inclusive, WARP_THREADS - 1),
        )
    }
}

/// Loads the bytes of `range` from a 16-byte unit. The others are unspecified.
///
/// The load is predicated, because a branch would make it wait for the previous one.
///
/// # Safety
/// `address` is 16-byte aligned, and the bytes of `range` after it are readable global memory.
#[inline]
pub unsafe fn load_unit(address: u64, range: Range<u32>) -> u128 {
    let (low, high): (u64, u64);
    // SAFETY: an aligned unit lies in one page, so all of it is mapped if any byte is.
    unsafe {
        asm!(
            "{{ .reg .pred is_used; setp.lt.u32 is_used, {start}, {end}; mov.b64 {low}, 0; mov.b64 {high}, 0;",
            "@is_used ld.global.v2.u64 {{{low}, {high}}}, [{address}]; }}",
            start = in(reg32) range.start,
            end = in(reg32) range.end,
            address = in(reg64) address,
            low = out(reg64) low,
            high = out(reg64) high,
            options(readonly),
        );
    }
    u128::from(high) << 64 | u128::from(low)
}

/// # Safety
/// `address` is 16-byte aligned, and 16 bytes of global memory after it are writable.
#[inline]
pub unsafe fn store_unit(address: u64, unit: u128) {
    // SAFETY: the unit is aligned and writable, as `# Safety` requires.
    unsafe {
        asm!("st.global.v2.u64 [{}], {{{}, {}}};", in(reg64) address, in(reg64) unit as u64, in(reg64) (unit >> 64) as u64)
    };
}
