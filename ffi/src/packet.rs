//! Packet descriptors, which have the same layout in C and in Rust.

use std::mem::offset_of;

use gpudev::kernel::ring::ExtendedDescriptor;
use gpudev::ring::Frame;
use gpudev::{Packet, Verdict};

/// A verdict: forward the packet.
pub const GPUDEV_FORWARD: u8 = 0;
/// A verdict: the function dropped the packet.
pub const GPUDEV_DROP: u8 = 1;
/// A verdict: the function failed or set invalid bounds, or the ring stopped before it ran.
pub const GPUDEV_FAILED: u8 = 2;

/// A flag: the next packet of the burst is the next segment of this one.
pub const GPUDEV_CONTINUED: u8 = 1;
/// The maximum length of a packet or segment.
pub const GPUDEV_MAX_LEN: u32 = 262_144;
/// The maximum number of segments in a chain.
pub const GPUDEV_MAX_SEGMENTS: u32 = 32;

/// A packet descriptor, or one segment of a chain. The data, headroom and tailroom must lie in
/// memory that was allocated, registered or pooled for the ring's device. Arrays of these are
/// fastest when aligned to 32 bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct gpudev_packet {
    pub data: *mut u8,
    pub len: u32,
    /// `len` plus the tailroom.
    pub capacity: u32,
    /// The number of free bytes before `data`.
    pub headroom: u16,
    /// 0 or GPUDEV_CONTINUED. No other bit may be set.
    pub flags: u8,
    /// Set by the ring.
    pub verdict: u8,
    /// Passed to the packet function, which may store a result here.
    pub word: u32,
    /// Opaque to the library, and returned unchanged.
    pub cookie: u64,
}

impl gpudev_packet {
    /// The start of the headroom. Unlike `data`, it is inside the buffer even for an empty packet.
    #[inline(always)]
    pub(crate) fn get_buffer_address(&self) -> u64 {
        (self.data as u64).wrapping_sub(self.headroom.into())
    }
}

/// The same address for a Rust packet.
pub(crate) fn get_buffer_address(packet: &Packet) -> u64 {
    packet.address().wrapping_sub(packet.headroom() as u64)
}

/// Declared in `cbindgen.toml`, beside its inline functions.
///
/// cbindgen:ignore
pub(crate) type gpudev_frame = u64;

const _: () = assert!(
    size_of::<gpudev_frame>() == size_of::<Frame>()
        && size_of::<gpudev_packet>() == size_of::<Packet>()
        && align_of::<gpudev_packet>() == align_of::<ExtendedDescriptor>()
        && offset_of!(gpudev_packet, len) == offset_of!(ExtendedDescriptor, len)
        && offset_of!(gpudev_packet, capacity) == offset_of!(ExtendedDescriptor, capacity)
        && offset_of!(gpudev_packet, headroom) == offset_of!(ExtendedDescriptor, headroom)
        && offset_of!(gpudev_packet, flags) == offset_of!(ExtendedDescriptor, flags)
        && offset_of!(gpudev_packet, verdict) == offset_of!(ExtendedDescriptor, verdict)
        && offset_of!(gpudev_packet, word) == offset_of!(ExtendedDescriptor, word)
        && offset_of!(gpudev_packet, cookie) == offset_of!(ExtendedDescriptor, owner)
        && GPUDEV_FORWARD == Verdict::Forward as u8
        && GPUDEV_DROP == Verdict::Drop as u8
        && GPUDEV_FAILED == Verdict::Failed as u8
        && GPUDEV_CONTINUED == Packet::CONTINUED
        && GPUDEV_MAX_LEN as usize == Packet::MAX_LEN
        && GPUDEV_MAX_SEGMENTS as usize == Packet::MAX_SEGMENTS
);
