//! CPU cache line prefetching.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

const CACHE_LINE_SIZE: usize = 64;

/// The cache lines that cover `size` bytes at `start`, which is aligned to a cache line.
#[inline(always)]
pub(crate) fn lines(start: *const u8, size: usize) -> impl Iterator<Item = *const u8> {
    (0..size.div_ceil(CACHE_LINE_SIZE)).map(move |line| start.wrapping_add(line * CACHE_LINE_SIZE))
}

#[inline(always)]
pub(crate) fn prefetch(line: *const u8) {
    // SAFETY: a prefetch never faults and does not modify memory, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
}

#[inline(always)]
pub(crate) fn prefetch_for_write(line: *const u8) {
    // SAFETY: `prefetchw` never faults and does not modify memory, whatever the address.
    unsafe { asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags)) };
}
