//! A ring that an AF_XDP socket shares with the kernel.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use libc::xdp_ring_offset;
use memmap2::{MmapOptions, MmapRaw};
use nix::Result;
use nix::errno::Errno;

/// Our end of it: we only push, or only pop.
pub struct Ring<T> {
    map: MmapRaw,
    offsets: xdp_ring_offset,
    entries: Entries<T>,
    /// Our index, which the kernel sees at the next commit.
    ours: u32,
    /// The kernel's index, when we last looked.
    theirs: u32,
}

// SAFETY: `entries` points into `map`, which the ring owns and which is not tied to a thread.
unsafe impl<T> Send for Ring<T> {}

#[derive(Clone, Copy)]
struct Entries<T> {
    first: *mut T,
    mask: u32,
}

impl<T> Entries<T> {
    #[inline]
    fn at(self, index: u32) -> *mut T {
        self.first.wrapping_add((index & self.mask) as usize)
    }
}

impl<T: Copy> Ring<T> {
    /// `size` is a power of two.
    pub fn map(socket: &OwnedFd, page: u64, offsets: xdp_ring_offset, size: u32) -> Result<Self> {
        let len = offsets.desc as usize + size as usize * size_of::<T>();
        let map = MmapOptions::new()
            .offset(page)
            .len(len)
            .populate()
            .map_raw(socket);
        let map = map.map_err(|_| Errno::last())?;
        Ok(Self {
            entries: Entries {
                first: map.as_mut_ptr().wrapping_add(offsets.desc as usize).cast(),
                mask: size - 1,
            },
            map,
            offsets,
            ours: 0,
            theirs: 0,
        })
    }

    #[inline]
    pub fn push(&mut self, entries: impl IntoIterator<Item = T>) {
        let (ring, mut ours) = (self.entries, self.ours);
        for entry in entries {
            // SAFETY: the index is masked to the mapping. The ring's capacity covers every buffer,
            // so the kernel has consumed this entry.
            unsafe { ring.at(ours).write(entry) };
            ours = ours.wrapping_add(1);
        }
        self.ours = ours;
    }

    /// Takes up to `most` entries. They can be read until the next commit.
    #[inline]
    pub fn pop(&mut self, most: usize) -> impl ExactSizeIterator<Item = T> {
        let (ring, first) = (self.entries, self.ours);
        if (self.theirs.wrapping_sub(first) as usize) < most {
            self.theirs = self.index(self.offsets.producer).load(Ordering::Acquire);
        }
        let count = most.min(self.theirs.wrapping_sub(first) as usize) as u32;
        self.ours = first.wrapping_add(count);
        // SAFETY: the entries precede the producer index that was loaded with `Acquire`, and the
        // kernel does not reuse them until `commit_pops`.
        (0..count).map(move |step| unsafe { ring.at(first.wrapping_add(step)).read() })
    }

    pub fn commit_pushes(&self) {
        self.index(self.offsets.producer)
            .store(self.ours, Ordering::Release);
    }

    pub fn commit_pops(&self) {
        self.index(self.offsets.consumer)
            .store(self.ours, Ordering::Release);
    }

    /// Entries that could be popped.
    pub fn waiting(&self) -> u32 {
        let theirs = self.index(self.offsets.producer).load(Ordering::Relaxed);
        theirs.wrapping_sub(self.ours)
    }

    /// Entries that were pushed, and that the kernel has not taken.
    pub fn backlog(&self) -> u32 {
        self.ours
            .wrapping_sub(self.index(self.offsets.consumer).load(Ordering::Acquire))
    }

    /// Entries that were pushed to this TX ring, and have not reached the ring `completions`.
    pub fn count_uncompleted(&self, completions: &Ring<u64>) -> u32 {
        (self.ours.wrapping_sub(completions.ours)).wrapping_sub(completions.waiting())
    }

    /// The ring's entries, from the last one pushed backwards.
    pub fn iter_newest_first(&self) -> impl Iterator<Item = T> {
        // SAFETY: the index is masked to the mapping, which starts zeroed, and the kernel never
        // writes the entries of a ring that user space produces.
        (1..=self.entries.mask + 1)
            .map(|age| unsafe { self.entries.at(self.ours.wrapping_sub(age)).read() })
    }

    /// Whether the driver has stopped polling this ring.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.index(self.offsets.flags).load(Ordering::Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    fn index(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: `offset` is from XDP_MMAP_OFFSETS, and names an aligned `u32` in `map` that the
        // kernel accesses atomically.
        unsafe { AtomicU32::from_ptr(self.map.as_mut_ptr().add(offset as usize).cast()) }
    }
}
