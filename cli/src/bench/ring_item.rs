//! Makes benchmarks generic over the ring's item types, `Frame` and `Packet`.
#![allow(unsafe_code)]

use gpudev::ring::{Frame, Item, Room};
use gpudev::{Consumer, Packet, Producer, Ring};

/// The operations that the benchmarks need from a ring item.
pub trait RingItem: Item + Sized {
    /// # Safety
    /// The buffer at `address` has the headroom and capacity in `room`, is accessible to the
    /// device, and is owned exclusively by the item.
    unsafe fn from_address(address: u64, len: usize, room: Room) -> Self;

    /// # Safety
    /// Every submitted item is created by [`from_address`](Self::from_address) with the same
    /// `room`.
    unsafe fn build(ring: Ring, room: Room) -> gpudev::Result<(Producer<Self>, Consumer<Self>)>;

    fn data_address(&self) -> u64;
}

impl RingItem for Frame {
    #[inline]
    unsafe fn from_address(address: u64, len: usize, _: Room) -> Self {
        Self::new(address, len)
    }

    unsafe fn build(ring: Ring, room: Room) -> gpudev::Result<(Producer<Self>, Consumer<Self>)> {
        // SAFETY: every frame has `room` and owns its buffer, as `# Safety` requires.
        unsafe { ring.build_for_frames(room) }
    }

    fn data_address(&self) -> u64 {
        self.address()
    }
}

impl RingItem for Packet {
    #[inline]
    unsafe fn from_address(address: u64, len: usize, room: Room) -> Self {
        // SAFETY: the item owns the buffer that `address` and `room` describe, as `# Safety`
        // requires.
        unsafe {
            Self::from_device_raw(
                address,
                len,
                room.headroom.into(),
                usize::from(room.capacity) - len,
                0,
            )
        }
    }

    unsafe fn build(ring: Ring, _: Room) -> gpudev::Result<(Producer, Consumer)> {
        ring.build()
    }

    fn data_address(&self) -> u64 {
        self.address()
    }
}
