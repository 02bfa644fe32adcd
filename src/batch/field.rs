//! The position and encoding of a packet's sequence number.

use gpudev_kernel::batch as device;

use crate::error::require;
use crate::{Packet, Result};

/// The byte order of an integer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ByteOrder {
    /// The most significant byte first, as in network protocols.
    #[default]
    BigEndian,
    /// The least significant byte first.
    LittleEndian,
}

/// An unsigned integer in a packet. A sequence number increases by one with each packet, and wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// The offset from the start of the packet, in bytes.
    pub offset: usize,
    /// The width in bytes, from 1 to 8.
    pub width: usize,
    /// The byte order.
    pub order: ByteOrder,
}

impl Field {
    /// A field in network byte order.
    pub const fn big_endian(offset: usize, width: usize) -> Self {
        Self {
            offset,
            width,
            order: ByteOrder::BigEndian,
        }
    }

    /// A field with its least significant byte first.
    pub const fn little_endian(offset: usize, width: usize) -> Self {
        Self {
            order: ByteOrder::LittleEndian,
            ..Self::big_endian(offset, width)
        }
    }

    /// Validates the field, checks that `first` fits in it, and converts it to the device's layout.
    pub(super) fn to_device_field(self, first: u64) -> Result<device::Field> {
        let Self { offset, width, .. } = self;
        require!(
            (1..=8).contains(&width),
            "sequence field width={width} is out of range: expected 1 to 8 bytes"
        );
        require!(
            offset <= Packet::MAX_LEN - width,
            "sequence field offset={offset} plus width={width} exceeds the maximum packet length, {}",
            Packet::MAX_LEN
        );
        let field = device::Field {
            offset: offset as u32,
            width: width as u16,
            is_little_endian: (self.order == ByteOrder::LittleEndian).into(),
        };
        require!(
            first <= field.mask(),
            "first={first} does not fit in a sequence field of width={width}"
        );
        Ok(field)
    }
}
