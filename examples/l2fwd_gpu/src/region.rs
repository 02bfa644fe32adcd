//! Host memory that the CPU and the device share, addressed by offset.
#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
use std::ops::{Deref, DerefMut, Range};

use anyhow::{Context, Result};
use gpudev::{Buffer, Device, Kind, Packet};
use memmap2::MmapRaw;

pub const PAGE_SIZE: usize = 4096;

#[inline]
pub fn prefetch_address<const HINT: i32>(address: usize) {
    // SAFETY: a prefetch never faults.
    unsafe { _mm_prefetch::<HINT>(std::ptr::without_provenance(address)) };
}

pub struct Region {
    start: *mut u8,
    /// Declared before `_mapping`, so that the memory is unregistered before it is unmapped.
    buffer: Buffer,
    _mapping: Option<MmapRaw>,
}

// SAFETY: `start` points into `buffer`, which the region owns and which has no thread affinity.
unsafe impl Send for Region {}

impl Region {
    pub fn allocate_pinned(device: &Device, size: usize) -> Result<Self> {
        let buffer = device.allocate(Kind::Host, size, PAGE_SIZE)?;
        Ok(Self {
            start: buffer.map()?.as_ptr(),
            buffer,
            _mapping: None,
        })
    }

    /// Registers a socket's memory-mapped ring with the device.
    pub fn register_mapping(device: &Device, mapping: MmapRaw) -> Result<Self> {
        let start = mapping.as_mut_ptr();
        // SAFETY: the mapping is writable, and outlives the buffer.
        let buffer = unsafe { device.register_raw(start, mapping.len()) };
        Ok(Self {
            start,
            buffer: buffer.context("cannot register the socket's memory with the device")?,
            _mapping: Some(mapping),
        })
    }

    pub fn len(&self) -> usize {
        self.buffer.size()
    }

    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    #[inline]
    pub fn pointer_at(&self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }

    /// # Safety
    /// Neither the device, the kernel nor another reference accesses `range` while the slice lives.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn bytes_mut(&self, range: Range<usize>) -> &mut [u8] {
        assert!(range.end <= self.len());
        // SAFETY: the range is within the region, and the caller has exclusive access to it.
        unsafe { std::slice::from_raw_parts_mut(self.pointer_at(range.start), range.len()) }
    }

    /// # Safety
    /// `frame`, its headroom and its tailroom lie in the region, and nothing else accesses them
    /// until the packet is collected.
    #[inline]
    pub unsafe fn make_packet(
        &self,
        frame: Range<usize>,
        headroom: usize,
        tailroom: usize,
    ) -> Packet {
        // SAFETY: the packet has exclusive use of the buffer, as `# Safety` requires. The buffer
        // stays allocated, because a queue whose ring fails to drain leaks its regions.
        unsafe {
            Packet::from_raw(
                self.pointer_at(frame.start),
                frame.end - frame.start,
                headroom,
                tailroom,
                0,
            )
        }
    }

    /// Returns the current byte range of a packet that was made from this region.
    #[inline]
    pub fn get_range(&self, packet: &Packet) -> Range<usize> {
        let start = packet.address() as usize - self.start.addr();
        start..start + packet.len()
    }

    #[inline]
    pub fn prefetch(&self, offset: usize) {
        prefetch_address::<_MM_HINT_T1>(self.pointer_at(offset).addr());
    }
}

/// A pinned region that dereferences to a slice. Bytes of packets in flight must not be accessed.
pub struct PinnedBytes(Region);

impl PinnedBytes {
    pub fn allocate_pinned(device: &Device, size: usize) -> Result<Self> {
        Region::allocate_pinned(device, size).map(Self)
    }

    pub fn region(&self) -> &Region {
        &self.0
    }
}

impl Deref for PinnedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the region is allocated, and `make_packet` forbids access to bytes in flight.
        unsafe { std::slice::from_raw_parts(self.0.start, self.0.len()) }
    }
}

impl DerefMut for PinnedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `&mut self` excludes other references, and `make_packet` forbids access to bytes
        // in flight.
        unsafe { self.0.bytes_mut(0..self.0.len()) }
    }
}
