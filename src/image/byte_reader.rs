//! Bounds-checked reading of little-endian fields.

use super::malformed_error;
use crate::Result;

/// A cursor over the unread bytes of a file.
#[derive(Clone)]
pub(super) struct ByteReader<'a> {
    remaining: &'a [u8],
    /// The name of the file format, for error messages.
    format_name: &'static str,
}

impl<'a> ByteReader<'a> {
    pub fn new(remaining: &'a [u8], format_name: &'static str) -> Self {
        Self {
            remaining,
            format_name,
        }
    }

    pub fn remaining_bytes(&self) -> &'a [u8] {
        self.remaining
    }

    pub fn take(&mut self, size: u64) -> Result<&'a [u8]> {
        let remaining_size = self.remaining.len();
        usize::try_from(size)
            .ok()
            .and_then(|size| self.remaining.split_off(..size))
            .ok_or_else(|| {
                let reason = format!("expected {size} more bytes, but {remaining_size} remain");
                malformed_error(self.format_name, reason)
            })
    }

    /// Splits off the next `size` bytes.
    pub fn take_reader(&mut self, size: u64) -> Result<Self> {
        Ok(Self::new(self.take(size)?, self.format_name))
    }

    /// Returns a reader that starts `offset` bytes further on.
    pub fn at_offset(&self, offset: u64) -> Result<Self> {
        let mut reader = self.clone();
        reader.take(offset)?;
        Ok(reader)
    }

    /// Consumes `magic`, which must come next.
    pub fn expect_magic(&mut self, magic: &[u8]) -> Result<()> {
        let remaining_size = self.remaining.len();
        if self.take(magic.len() as u64)? != magic {
            let reason =
                format!("its last {remaining_size} bytes do not start with the magic number");
            return Err(malformed_error(self.format_name, reason));
        }
        Ok(())
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N as u64)?);
        Ok(array)
    }

    pub fn read_u8(&mut self) -> Result<u8> {
        self.read_array().map(u8::from_le_bytes)
    }

    pub fn read_u16(&mut self) -> Result<u16> {
        self.read_array().map(u16::from_le_bytes)
    }

    pub fn read_u32(&mut self) -> Result<u32> {
        self.read_array().map(u32::from_le_bytes)
    }

    pub fn read_u64(&mut self) -> Result<u64> {
        self.read_array().map(u64::from_le_bytes)
    }
}
