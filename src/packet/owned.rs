//! An owned packet.
#![allow(unsafe_code)]

use std::{fmt, slice};

use gpudev_kernel::Verdict;
use gpudev_kernel::ring::ExtendedDescriptor;

use super::pool::Slots;
use crate::error::require;
use crate::memory::check_range;
use crate::{Error, Result};

/// A packet, or one segment of a chain, with its headroom and tailroom. A packet from a
/// [`Pool`](super::Pool) returns to the pool when it is dropped.
///
/// ```
/// use gpudev::{Device, Pool, PoolConfig, Selector};
///
/// let device = Device::open(Selector::Cpu)?;
/// let pool = Pool::new(&device, PoolConfig::default())?;
/// let mut packet = pool.take().expect("a new pool has free slots");
/// packet.set_len(7)?;
/// packet.write(0, b"payload")?;
///
/// // Prepend a 4-byte header, which uses headroom.
/// packet.set_bounds(-4, 11)?;
/// packet.write(0, b"hdr:")?;
/// assert_eq!(packet.data(), Some(&b"hdr:payload"[..]));
/// assert_eq!(packet.headroom(), 124);
/// # Ok::<(), gpudev::Error>(())
/// ```
///
/// It has the layout of this C struct, so bursts cross the C ABI without conversion:
///
/// ```c
/// struct { uint64_t address; uint32_t len, capacity; uint16_t headroom;
///          uint8_t flags, verdict; uint32_t word; uint64_t cookie; };
/// ```
///
/// `capacity` is `len` plus the tailroom. The flags are [`CONTINUED`](Self::CONTINUED),
/// [`POOLED`](Self::POOLED) and [`ON_DEVICE`](Self::ON_DEVICE).
#[repr(C, align(32))]
pub struct Packet(pub(crate) ExtendedDescriptor);

impl Packet {
    /// The maximum length of a packet or segment that a ring accepts.
    pub const MAX_LEN: usize = 262_144;
    /// The maximum number of segments in a chain.
    pub const MAX_SEGMENTS: usize = gpudev_kernel::ring::GROUP_SIZE;
    /// The maximum headroom that a packet records. A packet function cannot use more.
    pub const MAX_HEADROOM: usize = u16::MAX as usize;

    /// Flag: the next packet of the burst is the next segment of this one.
    pub const CONTINUED: u8 = ExtendedDescriptor::CONTINUED;
    /// Flag: the packet is from a pool, which uses the cookie field.
    pub const POOLED: u8 = 2;
    /// Flag: the packet is in device memory, so the CPU cannot dereference its address.
    pub const ON_DEVICE: u8 = 4;

    /// Wraps a caller-owned buffer in host memory, such as an AF_XDP frame or an mbuf. The
    /// `cookie` is returned unchanged, and the packet function does not see it.
    ///
    /// # Safety
    /// The buffer, including headroom and tailroom, stays allocated or registered, and nothing else
    /// accesses it, until the packet is dropped. If its ring fails to stop, that holds indefinitely.
    #[inline]
    pub unsafe fn from_raw(
        data: *mut u8,
        len: usize,
        headroom: usize,
        tailroom: usize,
        cookie: u64,
    ) -> Self {
        Self::from_external(data as u64, len, headroom, tailroom, cookie, 0)
    }

    /// Wraps a caller-owned buffer in device memory.
    ///
    /// # Safety
    /// The buffer meets the lifetime and exclusive access requirements of
    /// [`from_raw`](Self::from_raw).
    #[inline]
    pub unsafe fn from_device_raw(
        address: u64,
        len: usize,
        headroom: usize,
        tailroom: usize,
        cookie: u64,
    ) -> Self {
        Self::from_external(address, len, headroom, tailroom, cookie, Self::ON_DEVICE)
    }

    #[inline(always)]
    fn from_external(
        address: u64,
        len: usize,
        headroom: usize,
        tailroom: usize,
        owner: u64,
        flags: u8,
    ) -> Self {
        let saturate = |bytes: usize| u32::try_from(bytes).unwrap_or(u32::MAX);
        let (len, capacity) = (saturate(len), saturate(len.saturating_add(tailroom)));
        let headroom = headroom.min(Self::MAX_HEADROOM) as u16;
        Self(
            ExtendedDescriptor {
                address,
                len,
                capacity,
                headroom,
                flags,
                owner,
                ..ExtendedDescriptor::default()
            }
            .packed(),
        )
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len as usize
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The number of unused bytes before the packet.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.0.headroom.into()
    }

    /// The number of unused bytes after the packet.
    #[inline]
    pub fn tailroom(&self) -> usize {
        (self.0.capacity - self.0.len) as usize
    }

    /// The value that was passed to [`from_raw`](Self::from_raw), or 0 for a pool's packet.
    #[inline]
    pub fn cookie(&self) -> u64 {
        if self.0.flags & Self::POOLED == 0 {
            self.0.owner
        } else {
            0
        }
    }

    /// The packet function's verdict from the last pass through a ring.
    #[inline]
    pub fn verdict(&self) -> Verdict {
        Verdict::from_code(self.0.verdict.into())
    }

    /// Records a verdict for later stages. A submit resets it.
    #[inline]
    pub fn set_verdict(&mut self, verdict: Verdict) {
        self.0.verdict = verdict as u8;
    }

    /// The 32-bit value that the caller set, or the result with which the packet function replaced it.
    #[inline]
    pub fn word(&self) -> u32 {
        self.0.word
    }

    /// Sets the word that the packet function sees. A burst whose words are all 0 is faster.
    #[inline]
    pub fn set_word(&mut self, word: u32) {
        self.0.word = word;
    }

    /// Whether the next packet of the burst is the next segment of this one.
    #[inline]
    pub fn is_continued(&self) -> bool {
        self.0.is_continued()
    }

    /// Chains the next packet of the burst to this one. The function runs once for a chain, and
    /// every segment is returned with the chain's verdict.
    #[inline]
    pub fn set_continued(&mut self, is_continued: bool) {
        self.0.flags = self.0.flags & !Self::CONTINUED | u8::from(is_continued);
    }

    /// Sets the length, which can grow into the tailroom.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        self.set_bounds(0, len)
    }

    /// Moves the start by `offset` and sets the length, within the headroom and tailroom.
    #[inline]
    pub fn set_bounds(&mut self, offset: isize, len: usize) -> Result<()> {
        require!(
            self.try_set_bounds(offset, len),
            "offset={offset} and len={len} are outside the packet's buffer: headroom={}, capacity={}",
            self.0.headroom,
            self.0.capacity
        );
        Ok(())
    }

    #[inline]
    pub(crate) fn try_set_bounds(&mut self, offset: isize, len: usize) -> bool {
        let headroom = self.headroom().checked_add_signed(offset);
        let capacity = (self.0.capacity as isize)
            .checked_sub(offset)
            .and_then(|bytes| u32::try_from(bytes).ok());
        let (Some(headroom), Some(capacity)) = (
            headroom,
            capacity.filter(|&capacity| len <= capacity as usize),
        ) else {
            return false;
        };
        self.0.address = self.0.address.wrapping_add_signed(offset as i64);
        self.0.headroom = headroom.min(Self::MAX_HEADROOM) as u16;
        (self.0.len, self.0.capacity) = (len as u32, capacity);
        true
    }

    /// The packet's data, or `None` if it is in device memory.
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        // SAFETY: a `Packet` exclusively owns `len` bytes at `address`. While the device accesses
        // them, the ring owns the `Packet`.
        self.is_on_host()
            .then(|| unsafe { slice::from_raw_parts(self.0.address as *const u8, self.len()) })
    }

    /// The packet's mutable data, or `None` if it is in device memory.
    #[inline]
    pub fn data_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: a `Packet` exclusively owns `len` bytes at `address`, and `self` is borrowed
        // mutably.
        self.is_on_host()
            .then(|| unsafe { slice::from_raw_parts_mut(self.0.address as *mut u8, self.len()) })
    }

    /// Copies data from `offset` into `to`. A pool packet in device memory is read through a CPU map.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        check_range(offset, to.len(), self.len())?;
        match self.data() {
            Some(data) => to.copy_from_slice(&data[offset..][..to.len()]),
            None => self
                .device_slots()
                .and_then(|(slots, start)| slots.get_or_create_map()?.read(start + offset, to))?,
        }
        Ok(())
    }

    /// Copies `from` to `offset`. A pool packet in device memory is written through a CPU map.
    #[inline]
    pub fn write(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        check_range(offset, from.len(), self.len())?;
        match self.data_mut() {
            Some(data) => data[offset..][..from.len()].copy_from_slice(from),
            None => self.device_slots().and_then(|(slots, start)| {
                slots.get_or_create_map()?.write(start + offset, from)
            })?,
        }
        Ok(())
    }

    #[inline]
    fn is_on_host(&self) -> bool {
        self.0.flags & Self::ON_DEVICE == 0
    }

    #[inline]
    pub(super) fn pool(&self) -> Option<*const Slots> {
        (self.0.flags & Self::POOLED != 0).then_some(self.0.owner as *const Slots)
    }

    fn device_slots(&self) -> Result<(&Slots, usize)> {
        let pool = self.pool().ok_or_else(|| {
            Error::InvalidArgument("a caller-owned packet in device memory has no CPU map".into())
        })?;
        // SAFETY: a pool's slots live until its last packet is back.
        let slots = unsafe { &*pool };
        Ok((slots, slots.get_offset(self.0.address)))
    }
}

impl Drop for Packet {
    #[inline]
    fn drop(&mut self) {
        if let Some(pool) = self.pool() {
            // SAFETY: this packet came from that pool, and is not used again.
            unsafe { Slots::put(pool, slice::from_ref(self)) };
        }
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Packet({} bytes at {:#x}, {:?}, word {})",
            self.len(),
            self.address(),
            self.verdict(),
            self.word()
        )
    }
}
