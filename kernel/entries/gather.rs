// ptx: src/batch/ptx/gather.ptx
#![no_std]

use gpudev_kernel::{Packet, Verdict, batch, packet_function};

fn gather(packet: &mut Packet) -> Verdict {
    // SAFETY: the host publishes only a gather's memory as this function's state.
    unsafe { batch::gather(packet) }
}
packet_function!(warp, gather);
