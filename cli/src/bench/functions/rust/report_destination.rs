// ptx: cli/src/bench/functions/rust/report_destination.ptx
//! Sets the packet's result to its IPv4 destination address.
#![cfg_attr(target_arch = "nvptx64", no_std)]

use gpudev_kernel::{Packet, Verdict, packet_function};

pub fn report_destination(packet: &mut Packet) -> Verdict {
    let data = packet.data();
    if data.len() < 34 || data[12] != 8 || data[13] != 0 {
        return Verdict::Drop;
    }
    packet.set_result(u32::from_be_bytes([data[30], data[31], data[32], data[33]]));
    Verdict::Forward
}
packet_function!(thread, report_destination);
