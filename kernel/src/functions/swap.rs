//! Swaps the MAC addresses of Ethernet frames.

use crate::{Packet, Verdict, nanoseconds};

const ETHERNET_HEADER_SIZE: usize = 14;
const MAC_ADDRESS_MASK: u128 = (1 << 48) - 1;

/// Swaps the MAC addresses of a frame of 14 bytes or more. Shorter frames are forwarded unmodified.
#[inline]
pub fn swap(packet: &mut Packet) -> Verdict {
    rewrite_mac_addresses(packet, |destination, source| (source, destination))
}

/// Like [`swap`], but adds 1 to the last four bytes of the new source address, read as a
/// little-endian number. Two plain swaps cancel out, whereas this counts each pass through the ring.
#[inline]
pub fn counted_swap(packet: &mut Packet) -> Verdict {
    rewrite_mac_addresses(packet, |destination, source| {
        (source, destination + (1 << 16))
    })
}

/// The bit of a packet's word that makes [`work`] leave the packet unchanged.
pub const WORK_ONLY: u32 = 1 << 31;

/// Like [`swap`], then busy-waits for the number of nanoseconds in the packet's word.
#[inline]
pub fn work(packet: &mut Packet) -> Verdict {
    let start = nanoseconds();
    if packet.word() & WORK_ONLY == 0 {
        swap(packet);
    }
    while nanoseconds().wrapping_sub(start) < u64::from(packet.word() & !WORK_ONLY) {}
    Verdict::Forward
}

/// Each store is a PCIe write, so this uses the widest stores that the packet's alignment allows.
#[inline(always)]
fn rewrite_mac_addresses(
    packet: &mut Packet,
    transform: impl Fn(u64, u64) -> (u64, u64),
) -> Verdict {
    let rewrite = |head: u128| {
        let (first, second) = transform(
            (head & MAC_ADDRESS_MASK) as u64,
            (head >> 48 & MAC_ADDRESS_MASK) as u64,
        );
        head >> 96 << 96 | (u128::from(second) & MAC_ADDRESS_MASK) << 48 | u128::from(first)
    };
    let data = packet.data_mut();
    if data.len() >= 16 && data.as_ptr().addr().is_multiple_of(16) {
        let head = data.as_mut_ptr().cast::<u128>();
        // SAFETY: `data` has at least 16 bytes and is 16-byte aligned, as checked above.
        unsafe { head.write(rewrite(head.read())) };
    } else if data.len() >= ETHERNET_HEADER_SIZE && data.as_ptr().addr().is_multiple_of(2) {
        rewrite_units::<u16, 6>(data, rewrite);
    } else if data.len() >= ETHERNET_HEADER_SIZE {
        rewrite_units::<u8, 12>(data, rewrite);
    } else if packet.is_chained() {
        rewrite_across_segments(packet, rewrite);
    }
    Verdict::Forward
}

/// `data` starts with `N` aligned `Unit`s, which make up the two MAC addresses.
#[inline(always)]
fn rewrite_units<Unit: Copy, const N: usize>(data: &mut [u8], rewrite: impl Fn(u128) -> u128) {
    let addresses = data.as_mut_ptr().cast::<[Unit; N]>();
    let mut head = 0_u128;
    let copy = (&raw mut head).cast::<[Unit; N]>();
    // SAFETY: `addresses` and `copy` each point to at least 12 bytes that are aligned for `Unit`.
    unsafe {
        copy.write(addresses.read());
        copy.cast::<u128>()
            .write(rewrite(copy.cast::<u128>().read()));
        addresses.write(copy.read());
    }
}

/// Returns byte `index` of a chain. Walking the chain for each byte keeps this rare path from
/// raising the register count of the whole function.
#[inline(always)]
fn find_chain_byte<'a>(packet: &'a mut Packet, mut index: u32) -> Option<&'a mut u8> {
    let (mut data, mut len, mut next) = (packet.data, packet.len, packet.next);
    while index >= len {
        index -= len;
        // SAFETY: a chain's descriptors are consecutive, and unchanged while it is in flight.
        let descriptor = unsafe { next.as_ref() }?;
        (data, len, next) = (
            descriptor.address as *mut u8,
            descriptor.len,
            descriptor.next(next),
        );
    }
    // SAFETY: `index < len`, and `packet` is borrowed for as long as the result.
    Some(unsafe { &mut *data.add(index as usize) })
}

#[inline(always)]
fn rewrite_across_segments(packet: &mut Packet, rewrite: impl Fn(u128) -> u128) {
    let mut head = 0;
    for index in (0..ETHERNET_HEADER_SIZE as u32).rev() {
        let Some(byte) = find_chain_byte(packet, index) else {
            return;
        };
        head = head << 8 | u128::from(*byte);
    }
    head = rewrite(head);
    for index in 0..12 {
        if let Some(byte) = find_chain_byte(packet, index) {
            *byte = head as u8;
        }
        head >>= 8;
    }
}
