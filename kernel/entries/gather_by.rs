// ptx: src/batch/ptx/gather_by.ptx
//! The loader renames the user's function to the one that this calls.
#![no_std]

use gpudev_kernel::{Packet, Verdict, batch, packet_function};

unsafe extern "C" {
    fn gpudev_linked_function_sequence(packet: *mut Packet) -> u32;
}

fn gather(packet: &mut Packet) -> Verdict {
    // SAFETY: the host publishes only a gather's memory as this function's state.
    unsafe { batch::gather_by(packet, |packet| gpudev_linked_function_sequence(packet)) }
}
packet_function!(warp, gather);
