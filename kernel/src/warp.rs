//! Warp-level primitives for functions of the `warp` shape, where [`LANES`] threads share a packet.
//!
//! Every function here except [`lane`] is collective: all lanes must call it together. On the CPU a
//! warp has one lane, so a loop that starts at `lane()` with a stride of `LANES` covers the packet
//! on any device.

use crate::arch;

/// The number of threads in a warp: 32 on the GPU, 1 on the CPU.
pub const LANES: u32 = arch::WARP_THREADS;

/// This thread's index in its warp.
#[inline]
pub fn lane() -> u32 {
    arch::lane()
}

/// A warp barrier: waits for all lanes, and makes their writes visible to each other.
#[inline]
pub fn sync() {
    arch::sync_warp();
}

/// Whether any lane votes true.
#[inline]
pub fn any(vote: bool) -> bool {
    arch::ballot(vote) != 0
}

/// Returns the `value` of lane `lane` on every lane.
#[inline]
pub fn broadcast(value: u32, lane: u32) -> u32 {
    arch::shuffle(value, lane)
}

/// Returns the 64-bit `value` of lane `lane` on every lane.
#[inline]
pub fn broadcast_u64(value: u64, lane: u32) -> u64 {
    u64::from(broadcast((value >> 32) as u32, lane)) << 32
        | u64::from(broadcast(value as u32, lane))
}

/// Returns the wrapping sum of all lanes' values on every lane.
#[inline]
pub fn sum(value: u32) -> u32 {
    (0..LANES.ilog2()).fold(value, |sum, step| {
        sum.wrapping_add(broadcast(sum, lane() ^ 1 << step))
    })
}
