//! CPU access to memory that a device may be writing concurrently.
//!
//! No slice of such memory is ever created. Word accesses are atomic and bulk copies are opaque to
//! the compiler, so a race can only produce a mix of old and new bytes.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::buffer::check_range;
use super::{Block, Buffer};
use crate::Result;
use crate::error::require;
use crate::sys::store_fence;

/// A CPU mapping of a range of a [`Buffer`]. It keeps the buffer's memory alive.
///
/// Device memory is write-combined: writes are fast, and each read is a PCIe round trip of about
/// a microsecond. Every write method flushes the CPU's write-combining buffers before it returns.
///
/// ```
/// let device = gpudev::Device::open(gpudev::Selector::Cpu)?;
/// let map = device.alloc_host(64)?.map()?;
/// map.fill(0, map.size(), 0)?;
/// map.write(8, &7_u32.to_ne_bytes())?;
/// assert_eq!(map.read_u32(8)?, 7);
/// assert!(map.read_u32(64).is_err());
/// # Ok::<(), gpudev::Error>(())
/// ```
#[derive(Clone)]
pub struct CpuMap {
    block: Block,
    start: usize,
    size: usize,
}

impl Buffer {
    /// Maps the whole buffer. Host memory can always be mapped. If device memory cannot be, the
    /// error says what to install.
    pub fn map(&self) -> Result<CpuMap> {
        self.map_range(0, self.size())
    }

    /// Maps `size` bytes starting at `offset`, at any alignment.
    pub fn map_range(&self, offset: usize, size: usize) -> Result<CpuMap> {
        self.check_range(offset, size)?;
        Ok(CpuMap {
            start: self.block().map()? as usize + offset,
            block: self.block().clone(),
            size,
        })
    }
}

macro_rules! word_access {
    ($read:ident, $write:ident, $word:ty, $atomic:ty) => {
        /// Reads an aligned word atomically, with acquire ordering.
        #[inline]
        pub fn $read(&self, offset: usize) -> Result<$word> {
            // SAFETY: `get_word_pointer` checked bounds and alignment, and `self` keeps the mapping.
            let word = unsafe { <$atomic>::from_ptr(self.get_word_pointer(offset)?) };
            Ok(word.load(Ordering::Acquire))
        }

        /// Writes an aligned word atomically, ordered after all earlier writes.
        #[inline]
        pub fn $write(&self, offset: usize, value: $word) -> Result<()> {
            // SAFETY: `get_word_pointer` checked bounds and alignment, and `self` keeps the mapping.
            let word = unsafe { <$atomic>::from_ptr(self.get_word_pointer(offset)?) };
            store_fence();
            word.store(value, Ordering::Release);
            store_fence();
            Ok(())
        }
    };
}

impl CpuMap {
    /// The size of the mapped range, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The CPU address of the first byte, which is valid while the map exists. After writing
    /// through it, call [`Device::wmb`](crate::Device::wmb).
    pub fn as_ptr(&self) -> *mut u8 {
        self.block.mark_address_escaped();
        self.start as *mut u8
    }

    /// Copies out of the buffer.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let from = self.range(offset, to.len())?;
        // SAFETY: `from` is within the mapping, and cannot overlap `to`: no slice covers a buffer.
        unsafe { copy_opaque(to.as_mut_ptr(), from, to.len()) };
        Ok(())
    }

    /// Copies into the buffer.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let to = self.range(offset, from.len())?;
        // SAFETY: `to` is within the mapping, and cannot overlap `from`: no slice covers a buffer.
        unsafe { copy_opaque(to, from.as_ptr(), from.len()) };
        store_fence();
        Ok(())
    }

    /// Sets `size` bytes to `byte`.
    pub fn fill(&self, offset: usize, size: usize, byte: u8) -> Result<()> {
        let to = self.range(offset, size)?;
        // SAFETY: `size` bytes at `to` are within the mapping, which `self` keeps.
        unsafe {
            black_box(libc::memset as unsafe extern "C" fn(_, _, _) -> _)(
                to.cast(),
                byte.into(),
                size,
            )
        };
        store_fence();
        Ok(())
    }

    word_access!(read_u32, write_u32, u32, AtomicU32);
    word_access!(read_u64, write_u64, u64, AtomicU64);

    /// The CPU address of a bounds-checked range. The caller must hold the map while using it.
    #[inline]
    pub(crate) fn range(&self, offset: usize, size: usize) -> Result<*mut u8> {
        self.block.check_process()?;
        check_range(offset, size, self.size)?;
        Ok((self.start + offset) as *mut u8)
    }

    #[inline]
    fn get_word_pointer<T>(&self, offset: usize) -> Result<*mut T> {
        let word = self.range(offset, size_of::<T>())?.cast::<T>();
        require!(
            word.is_aligned(),
            "offset {offset} is not aligned for a word of {} bytes",
            size_of::<T>()
        );
        Ok(word)
    }
}

/// # Safety
/// Both ranges are mapped, and do not overlap.
#[inline]
unsafe fn copy_opaque(to: *mut u8, from: *const u8, size: usize) {
    // SAFETY: both ranges are mapped and disjoint, as `# Safety` requires.
    unsafe {
        black_box(libc::memcpy as unsafe extern "C" fn(_, _, _) -> _)(to.cast(), from.cast(), size)
    };
}

impl std::fmt::Debug for CpuMap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CpuMap({} bytes at {:#x})", self.size, self.start)
    }
}
