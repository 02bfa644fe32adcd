//! The device code of `gpudev::batch`, and the memory layout that it shares with the host.

mod finalize;
mod gather;
mod layout;
mod scatter;
mod window;

use core::sync::atomic::{AtomicU32, AtomicU64};

pub use finalize::{FinalizeParams, finalize_batch, wait_for_batch};
pub use gather::{gather, gather_by};
pub use layout::*;
pub use scatter::{ScatterParams, Template, scatter};

pub use crate::functions::headers::{Ip, TCP, UDP, is_vlan_tag};
pub use crate::functions::warp_reader::fold_checksum;
use crate::ring::Word;
use crate::warp;

/// Orders this thread's earlier accesses before its later ones, for all threads of the device.
/// It has GPU scope: the ring's system-scope fence also waits for outstanding PCIe writes.
#[inline(always)]
fn fence() {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: a fence instruction accesses no memory.
    unsafe {
        core::arch::asm!("fence.acq_rel.gpu;")
    };
    #[cfg(not(target_arch = "nvptx64"))]
    core::sync::atomic::fence(core::sync::atomic::Ordering::AcqRel);
}

/// Stores `value` after this thread's earlier accesses.
#[inline(always)]
fn store_release_u64(word: &AtomicU64, value: u64) {
    fence();
    word.write(value);
}

/// Stores `value` with release ordering. Unlike [`fence`], it does not invalidate the SM's L1 cache.
#[inline(always)]
fn store_release_u32(word: &AtomicU32, value: u32) {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: the instruction writes only `word`, which is a valid, aligned atomic.
    unsafe {
        core::arch::asm!("st.release.gpu.u32 [{}], {};", in(reg64) word.as_ptr(), in(reg32) value)
    };
    #[cfg(not(target_arch = "nvptx64"))]
    word.store(value, core::sync::atomic::Ordering::Release);
}

/// Runs `work` on lane 0, and broadcasts its result to all lanes.
#[inline(always)]
fn run_on_first_lane(work: impl FnOnce() -> u32) -> u32 {
    let result = if warp::lane() == 0 { work() } else { 0 };
    warp::sync();
    warp::broadcast(result, 0)
}
