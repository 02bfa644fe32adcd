// ptx: src/ring/ptx/measure.ptx
//! A kernel that is never launched. It only calls the packet function, so its register count is the
//! function's.
#![no_std]
#![feature(abi_ptx)]

use gpudev_kernel::Packet;

unsafe extern "C" {
    fn gpudev_linked_function(packet: *mut Packet) -> u32;
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn gpudev_measure(packet: *mut Packet) {
    // SAFETY: this kernel is never launched.
    unsafe { gpudev_linked_function(packet) };
}
