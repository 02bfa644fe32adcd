//! CPU fences for memory that a device accesses.

/// Orders this thread's stores, and flushes its write-combining buffers, which CPU maps of device
/// memory use.
#[inline]
#[allow(unsafe_code)]
pub(crate) fn store_fence() {
    // SAFETY: every x86-64 CPU supports SSE.
    unsafe { std::arch::x86_64::_mm_sfence() }
}
