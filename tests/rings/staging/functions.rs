//! Byte-wise packet functions, driven by the packet's word. Each one's result depends on every
//! byte that it can reach, so a byte that staging gets wrong shows in the result.

use gpudev_kernel::{Packet, Verdict, warp};

/// Hashes every segment, and changes none, some or all of its bytes.
#[inline(always)]
fn hash_and_rewrite(packet: &mut Packet, first: usize, step: usize) -> u32 {
    let seed = packet.word();
    let period = [usize::MAX, 1, 7, 211][seed as usize % 4];
    let mut hash = 0_u32;
    for segment in packet.segments() {
        for (index, byte) in segment.iter_mut().enumerate().skip(first).step_by(step) {
            hash =
                hash.wrapping_add((u32::from(*byte) + 1).wrapping_mul(index as u32 ^ 0x9e37_79b9));
            if index % period == period - 1 {
                // A quarter of the writes store 0, as in memory that was cleared.
                *byte = if *byte % 4 == 0 {
                    0
                } else {
                    byte.wrapping_mul(5) ^ (seed >> 24) as u8
                };
            }
        }
    }
    hash
}

#[inline(always)]
fn finish(packet: &mut Packet, hash: u32) -> Verdict {
    packet.set_result(hash);
    if hash.is_multiple_of(5) {
        Verdict::Drop
    } else {
        Verdict::Forward
    }
}

/// Accesses no headroom or tailroom.
#[inline(always)]
pub fn strip_and_rewrite(packet: &mut Packet) -> Verdict {
    let _ = packet.strip(packet.word() as usize >> 2 & 31);
    let hash = hash_and_rewrite(packet, 0, 1);
    finish(packet, hash)
}

/// Accesses the headroom, and may leave bytes changed outside the final bounds.
#[inline(always)]
pub fn prepend_and_rewrite(packet: &mut Packet) -> Verdict {
    let _ = packet.prepend(packet.word() as usize >> 7 & 63);
    let hash = hash_and_rewrite(packet, 0, 1);
    let _ = packet.strip(packet.word() as usize >> 2 & 31);
    finish(packet, hash)
}

/// Accesses the headroom and the tailroom.
#[inline(always)]
pub fn resize_and_rewrite(packet: &mut Packet) -> Verdict {
    let _ =
        packet.set_len((packet.len() + (packet.word() as usize >> 13 & 127)).saturating_sub(32));
    prepend_and_rewrite(packet)
}

/// The `warp` shape.
#[inline(always)]
pub fn resize_and_rewrite_as_warp(packet: &mut Packet) -> Verdict {
    let _ =
        packet.set_len((packet.len() + (packet.word() as usize >> 13 & 127)).saturating_sub(32));
    let _ = packet.prepend(packet.word() as usize >> 7 & 63);
    let hash = hash_and_rewrite(packet, warp::lane() as usize, warp::LANES as usize);
    finish(packet, warp::sum(hash))
}
