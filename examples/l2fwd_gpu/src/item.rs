//! A common interface to the two descriptor types of a ring. Built-in traffic uses the 8-byte
//! [`Frame`] where possible. Every other source needs a [`Packet`].
#![allow(unsafe_code)]

use gpudev::ring::{self, Frame, Room};
use gpudev::{Location, Packet, Verdict};

pub trait Item: ring::Item {
    /// # Safety
    /// Nothing accesses the buffer until the item is collected. A ring of frames must have been
    /// built with the headroom and capacity of `layout`.
    unsafe fn from_buffer(address: u64, len: usize, layout: BufferLayout) -> Self;

    /// Returns the address, length and verdict.
    fn get_completion(&self) -> (u64, usize, Verdict);

    fn is_continued(&self) -> bool;

    /// Returns `None` for a `Frame`, which has no word and cannot be chained.
    fn as_packet(&mut self) -> Option<&mut Packet>;
}

/// The location, headroom and tailroom of an item's buffer.
#[derive(Clone, Copy)]
pub struct BufferLayout {
    pub location: Location,
    pub headroom: usize,
    pub tailroom: usize,
}

impl BufferLayout {
    /// Returns the `Room` for frames of `len` bytes, or `None` if it exceeds `Room::MAX`.
    pub fn to_room(self, len: usize) -> Option<Room> {
        (self.headroom + len + self.tailroom <= Room::MAX).then_some(Room {
            headroom: self.headroom as u16,
            capacity: (len + self.tailroom) as u16,
        })
    }
}

impl Item for Packet {
    #[inline]
    unsafe fn from_buffer(address: u64, len: usize, layout: BufferLayout) -> Self {
        let BufferLayout {
            location,
            headroom,
            tailroom,
        } = layout;
        // SAFETY: the packet has exclusive use of the buffer, as `from_buffer` requires.
        unsafe {
            match location {
                Location::Host => Self::from_raw(address as _, len, headroom, tailroom, 0),
                Location::Device => Self::from_device_raw(address, len, headroom, tailroom, 0),
            }
        }
    }

    #[inline]
    fn get_completion(&self) -> (u64, usize, Verdict) {
        (self.address(), self.len(), self.verdict())
    }

    #[inline]
    fn is_continued(&self) -> bool {
        self.is_continued()
    }

    #[inline]
    fn as_packet(&mut self) -> Option<&mut Packet> {
        Some(self)
    }
}

impl Item for Frame {
    #[inline]
    unsafe fn from_buffer(address: u64, len: usize, _: BufferLayout) -> Self {
        Self::new(address, len)
    }

    #[inline]
    fn get_completion(&self) -> (u64, usize, Verdict) {
        (self.address(), self.len(), self.verdict())
    }

    #[inline]
    fn is_continued(&self) -> bool {
        false
    }

    #[inline]
    fn as_packet(&mut self) -> Option<&mut Packet> {
        None
    }
}
