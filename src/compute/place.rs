//! `Place`: the address range that is the source or destination of a copy.

use crate::error::require;
use crate::memory::{Block, Kind, Location, check_range};
use crate::{Buffer, Device, Error, Result};

/// An address range that a device can access: an offset into a buffer, a global variable or
/// external memory. A `&Buffer` or a `&Global` converts to its whole range. Bounds are checked
/// when the range is used.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub(super) buffer: Option<&'a Buffer>,
    /// If `buffer` is `None`: the context that owns the memory, if known.
    context: Option<usize>,
    start: u64,
    size: usize,
    pub(super) offset: usize,
}

impl<'a> Place<'a> {
    /// Wraps `size` bytes at `address` that another library allocated.
    ///
    /// # Safety
    /// The device that uses the range can access it until its work on the range has completed, and
    /// no Rust reference covers the range during that time.
    #[allow(unsafe_code)]
    pub unsafe fn raw(address: u64, size: usize) -> Self {
        Self {
            context: None,
            ..Self::in_context(0, address, size)
        }
    }

    pub(super) fn in_context(context: usize, start: u64, size: usize) -> Self {
        Self {
            buffer: None,
            context: Some(context),
            start,
            size,
            offset: 0,
        }
    }

    /// Advances the start of the range by `offset` bytes.
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        Self {
            offset: self.offset.saturating_add(offset),
            ..self
        }
    }

    /// Truncates the range to at most `size` bytes.
    #[must_use]
    pub fn take(self, size: usize) -> Self {
        Self {
            size: self.size.min(self.offset.saturating_add(size)),
            ..self
        }
    }

    /// The size of the range, in bytes.
    pub fn size(&self) -> usize {
        self.size.saturating_sub(self.offset)
    }

    /// The device address, for another library. As with [`Buffer::address`], the buffer is then
    /// quarantined when it is freed.
    pub fn address(&self) -> u64 {
        self.block().inspect(|block| block.mark_address_escaped());
        self.start.wrapping_add(self.offset as u64)
    }

    #[inline]
    pub(crate) fn block(&self) -> Option<&'a Block> {
        self.buffer.map(Buffer::block)
    }

    /// Checks that `device` can access the first `size` bytes, and returns their device address.
    #[inline]
    pub(crate) fn resolve(&self, device: &Device, size: usize) -> Result<u64> {
        check_range(self.offset, size, self.size)?;
        let address = self.start.wrapping_add(self.offset as u64);
        let accessor = device.owner()?;
        let Some(span) = self.block().map(Block::span) else {
            require!(
                self.context
                    .is_none_or(|context| context == accessor.context),
                "the global belongs to another device"
            );
            return Ok(address);
        };
        let is_reachable = span.owner.context == accessor.context
            || match span.kind {
                // Unregistering waits only for work in the context that registered the memory.
                Kind::Registered => false,
                kind if kind.location() == Location::Host => span.is_reachable_by(accessor),
                _ => device.compute_resources()?.has_peer(span.owner.context),
            };
        if is_reachable {
            Ok(address)
        } else {
            Err(Error::InvalidArgument(format!(
                "{} cannot access a buffer of another device: use enable_peer or copy_from_peer",
                device.info().name
            )))
        }
    }
}

impl Buffer {
    /// The range from `offset` to the end of the buffer.
    pub fn at(&self, offset: usize) -> Place<'_> {
        Place::from(self).at(offset)
    }
}

impl<'a> From<&'a Buffer> for Place<'a> {
    #[inline]
    fn from(buffer: &'a Buffer) -> Self {
        Self {
            buffer: Some(buffer),
            context: None,
            start: buffer.block().address(),
            size: buffer.size(),
            offset: 0,
        }
    }
}
