// ptx: cli/src/bench/functions/rust/push_vlan.ptx
//! Inserts an 802.1Q tag after the MAC addresses.
#![cfg_attr(target_arch = "nvptx64", no_std)]

use gpudev_kernel::{Packet, Verdict, packet_function};

pub fn push_vlan(packet: &mut Packet) -> Verdict {
    if packet.len() < 14 || !packet.prepend(4) {
        return Verdict::Drop;
    }
    let Some(data) = packet.data_mut().first_chunk_mut::<16>() else {
        return Verdict::Failed;
    };
    for i in 0..12 {
        data[i] = data[i + 4];
    }
    // Derived from the source MAC address, so that every replay of a slot writes new bytes.
    let vlan_id = u16::from_be_bytes([data[10], data[11]]).wrapping_add(1) & 0xfff;
    [data[12], data[13]] = [0x81, 0];
    [data[14], data[15]] = vlan_id.to_be_bytes();
    Verdict::Forward
}
packet_function!(thread, push_vlan);
