// ptx: cli/src/bench/kernels.ptx
//! The kernels of the benchmarks that use no ring.
#![no_std]
#![feature(abi_ptx, asm_experimental_arch)]

use core::arch::asm;
use core::sync::atomic::AtomicU64;

use gpudev_kernel::ring::Word;
use gpudev_kernel::{Flag, thread_index};

/// Makes a ring's memory accesses without a ring: adds 1 to each slot's header, `passes` times.
#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn rewrite_headers(
    base: u64,
    stride: u64,
    slots: u64,
    threads: u64,
    passes: u32,
) {
    for _ in 0..passes {
        for slot in (thread_index()..slots).step_by(threads as usize) {
            // SAFETY: `base` points to `slots` 16-byte-aligned slots, and each belongs to one
            // thread.
            unsafe { *((base + slot * stride) as *mut u128) += 1 };
            AtomicU64::release_fence();
        }
    }
}

/// Copies each value of `ping` to `pong`, for `rounds` rounds or until a 1 s timeout.
#[unsafe(no_mangle)]
extern "ptx-kernel" fn echo(ping: &Flag, pong: &Flag, rounds: u32, is_fenced: u32) {
    for round in 0..rounds {
        if !ping.wait(round + 1, 1_000_000_000) {
            return;
        }
        if is_fenced != 0 {
            pong.set(round + 1);
        } else {
            pong.signal(round + 1);
        }
    }
}

#[unsafe(no_mangle)]
extern "ptx-kernel" fn add_one(count: &mut u64) {
    *count += 1;
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct F32x8([f32; 8]);

/// `product = transpose(left) * right`, where both have `depth` rows of `side`. A block of 256
/// threads makes 128 by 128 of it.
#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn multiply(
    left: *const F32x8,
    right: *const F32x8,
    product: *mut F32x8,
    side: u32,
    depth: u32,
) {
    let (block, thread) = (thread_index() as u32 / 256, thread_index() as u32 % 256);
    let (vectors_per_row, blocks) = (side / 8, side / 128);
    let (row, column) = (
        block / blocks * 16 + thread / 16,
        block % blocks * 16 + thread % 16,
    );
    let mut sums = [F32x8([0.0; 8]); 8];
    // SAFETY: the indices are within `depth * side` inputs and `side * side` outputs, which the
    // host allocated.
    unsafe {
        for step in 0..depth {
            let (a, b) = (
                left.add((step * vectors_per_row + row) as usize).read(),
                right.add((step * vectors_per_row + column) as usize).read(),
            );
            for i in 0..8 {
                for j in 0..8 {
                    asm!("fma.rn.f32 {0}, {1}, {2}, {0};", inout(reg32) sums[i].0[j], in(reg32) a.0[i], in(reg32) b.0[j], options(nomem, pure));
                }
            }
        }
        for i in 0..8 {
            product
                .add(((row * 8 + i as u32) * vectors_per_row + column) as usize)
                .write(sums[i]);
        }
    }
}
