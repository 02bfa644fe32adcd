// ptx: cli/src/bench/functions/rust/count_flow.ptx
//! Parses Ethernet, IPv4 and TCP or UDP, and counts the packet under the hash of its 5-tuple.
#![cfg_attr(target_arch = "nvptx64", no_std)]

use gpudev_kernel::{Counter, Packet, Verdict, packet_function};

pub const BUCKET_COUNT: usize = 1 << 16;

/// The 32-bit FNV-1a hash of `bytes`, reduced to a bucket index.
#[inline]
pub fn get_bucket_index<'a>(bytes: impl Iterator<Item = &'a u8>) -> usize {
    let hash = bytes.fold(0x811c_9dc5_u32, |hash, &byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    hash as usize % BUCKET_COUNT
}

#[allow(unsafe_code)]
pub fn count_flow(packet: &mut Packet) -> Verdict {
    // SAFETY: the benchmark publishes `BUCKET_COUNT` 64-bit counters, which are atomic.
    let Some(counters) = (unsafe { packet.state::<[Counter; BUCKET_COUNT]>() }) else {
        return Verdict::Failed;
    };
    let data = packet.data();
    if data.len() < 34 || data[12] != 8 || data[13] != 0 || data[14] >> 4 != 4 {
        return Verdict::Drop;
    }
    let (protocol, l4_offset) = (data[23], 14 + usize::from(data[14] & 15) * 4);
    if (protocol != 6 && protocol != 17) || data.len() < l4_offset + 4 {
        return Verdict::Drop;
    }
    let (addresses, ports) = (&data[26..34], &data[l4_offset..l4_offset + 4]);
    counters[get_bucket_index(addresses.iter().chain(ports).chain([&protocol]))].add(1);
    Verdict::Forward
}
packet_function!(thread, count_flow);
