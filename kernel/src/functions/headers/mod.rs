//! The header parser, from the link layer to the start of the transport header. The same code runs
//! on a byte slice on the host, and on a warp's registers on the GPU.

mod ip;
mod link;

pub use ip::{Ip, TCP, Transport, UDP};
pub use link::{LinkType, NextHeader, is_vlan_tag};

/// A source of header bytes. Reads past the end return zero.
pub trait Bytes {
    /// The byte at `offset`.
    fn read_u8(&self, offset: u32) -> u8;

    /// The big-endian 16-bit value at `offset`.
    #[inline(always)]
    fn read_u16(&self, offset: u32) -> u32 {
        u32::from(self.read_u8(offset)) << 8 | u32::from(self.read_u8(offset + 1))
    }

    /// The big-endian 32-bit value at `offset`.
    #[inline(always)]
    fn read_u32(&self, offset: u32) -> u32 {
        self.read_u16(offset) << 16 | self.read_u16(offset + 2)
    }
}

impl Bytes for [u8] {
    fn read_u8(&self, offset: u32) -> u8 {
        self.get(offset as usize).copied().unwrap_or(0)
    }
}

impl Bytes for super::warp_reader::WarpReader {
    #[inline(always)]
    fn read_u8(&self, offset: u32) -> u8 {
        self.read_u8(offset)
    }
}
