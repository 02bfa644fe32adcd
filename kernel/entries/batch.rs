// ptx: src/batch/ptx/batch.ptx
//! The kernels that run on the user's stream.
#![no_std]
#![feature(abi_ptx)]

use gpudev_kernel::batch::{ScatterParams, FinalizeParams, wait_for_batch, scatter, finalize_batch};
use gpudev_kernel::{thread_index, warp};

fn warp_index() -> u64 {
    thread_index() / u64::from(warp::LANES)
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn gpudev_wait_for_batch(params: FinalizeParams) {
    if thread_index() == 0 {
        // SAFETY: the host launches this in batch order, and keeps the memory until it completes.
        unsafe { wait_for_batch(&params) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn gpudev_finalize_batch(params: FinalizeParams) {
    // SAFETY: the host launches this once after `gpudev_wait_for_batch`, with `warp_count` warps,
    // and keeps the memory until it completes.
    unsafe { finalize_batch(&params, warp_index()) }
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn gpudev_scatter(params: ScatterParams) {
    // SAFETY: the host has validated the addresses and capacities, launches `warp_count` warps, and
    // keeps the packets until the kernel completes.
    unsafe { scatter(&params, warp_index()) }
}
