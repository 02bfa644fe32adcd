// ptx: src/ring/ptx/serve.ptx
//! The persistent kernel. The loader replaces `gpudev_linked_function` with the user's symbol.
#![no_std]
#![feature(abi_ptx)]

use gpudev_kernel::ring::{ServeArguments, serve};
use gpudev_kernel::{Packet, thread_index, warp};

unsafe extern "C" {
    fn gpudev_linked_function(packet: *mut Packet) -> u32;
}

#[unsafe(no_mangle)]
unsafe extern "ptx-kernel" fn gpudev_serve(arguments: ServeArguments) {
    let warp_index = thread_index() as u32 / warp::LANES;
    // SAFETY: the host keeps every address in `arguments` valid until the kernel has exited.
    unsafe { serve(&arguments, warp_index, |packet| gpudev_linked_function(packet)) }
}
