// ptx: cli/src/bench/functions/rust/rewrite_headers.ptx
//! Swaps the MAC addresses, decrements the TTL, and updates the IPv4 checksum (RFC 1624).
#![cfg_attr(target_arch = "nvptx64", no_std)]

use gpudev_kernel::{Packet, Verdict, packet_function};

pub fn rewrite_headers(packet: &mut Packet) -> Verdict {
    let data = packet.data_mut();
    if data.len() < 34 || data[12] != 8 || data[13] != 0 {
        return Verdict::Drop;
    }
    for i in 0..6 {
        data.swap(i, i + 6);
    }
    let old_word = u16::from_be_bytes([data[22], data[23]]);
    // The TTL wraps around, so that a packet can be replayed indefinitely.
    data[22] = data[22].wrapping_sub(1);
    let new_word = u16::from_be_bytes([data[22], data[23]]);
    let checksum = u16::from_be_bytes([data[24], data[25]]);
    let mut sum = u32::from(!checksum) + u32::from(!old_word) + u32::from(new_word);
    sum = (sum & 0xffff) + (sum >> 16);
    sum += sum >> 16;
    [data[24], data[25]] = (!sum as u16).to_be_bytes();
    Verdict::Forward
}
packet_function!(thread, rewrite_headers);
