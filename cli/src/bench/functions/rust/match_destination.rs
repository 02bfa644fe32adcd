// ptx: cli/src/bench/functions/rust/match_destination.ptx
//! Forwards the packet if its IPv4 destination address equals its input word.
#![cfg_attr(target_arch = "nvptx64", no_std)]

use gpudev_kernel::{Packet, Verdict, packet_function};

pub fn match_destination(packet: &mut Packet) -> Verdict {
    let data = packet.data();
    let is_match = data.len() >= 34 && data[30..34] == packet.word().to_be_bytes();
    if is_match {
        Verdict::Forward
    } else {
        Verdict::Drop
    }
}
packet_function!(thread, match_destination);
