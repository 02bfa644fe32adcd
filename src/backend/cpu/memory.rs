//! The CPU device's memory.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::PAGE_SIZE;
use super::stream::StreamGroup;
use crate::Result;
use crate::backend::Memory;
use crate::backend::host_pages::HostPages;
use crate::error::{Error, require};

pub(super) struct PrivateMemory(pub HostPages);

impl Memory for PrivateMemory {
    fn address(&self) -> u64 {
        self.0.start() as u64
    }

    fn map(&self) -> Result<*mut u8> {
        Ok(self.0.start())
    }
}

/// A memfd, sealed so that no process can truncate it while it is mapped.
pub(super) struct SharedMemory {
    file: File,
    map: MmapRaw,
}

impl SharedMemory {
    pub fn new(size: usize) -> Result<Self> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file =
            File::from(memfd_create(c"gpudev", flags).map_err(Error::system("memfd_create"))?);
        file.set_len(size as u64)
            .map_err(Error::system("ftruncate"))?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))
            .map_err(Error::system("fcntl(F_ADD_SEALS)"))?;
        Self::map(file, size)
    }

    pub fn import(fd: BorrowedFd<'_>, size: usize) -> Result<Self> {
        let file = File::from(fd.try_clone_to_owned().map_err(Error::system("dup"))?);
        let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS).unwrap_or(0));
        require!(
            seals.contains(SealFlag::F_SEAL_SHRINK),
            "the descriptor is not a shared buffer of the CPU device"
        );
        let actual_size = file.metadata().map_err(Error::system("fstat"))?.len();
        require!(
            size as u64 <= actual_size,
            "size={size} exceeds the shared buffer's size of {actual_size} bytes"
        );
        Self::map(file, size)
    }

    fn map(file: File, size: usize) -> Result<Self> {
        let map = MmapOptions::new()
            .len(size)
            .map_raw(&file)
            .map_err(Error::system("mmap"))?;
        Ok(Self { file, map })
    }
}

impl Memory for SharedMemory {
    fn address(&self) -> u64 {
        self.map.as_ptr() as u64
    }

    fn map(&self) -> Result<*mut u8> {
        Ok(self.map.as_mut_ptr())
    }

    fn share(&self) -> Result<OwnedFd> {
        Ok(self.file.try_clone().map_err(Error::system("dup"))?.into())
    }
}

pub(super) struct RegisteredMemory {
    address: u64,
    streams: Arc<StreamGroup>,
}

impl RegisteredMemory {
    pub fn new(start: *mut u8, size: usize, streams: Arc<StreamGroup>) -> Result<Self> {
        let page_offset = start.addr() % PAGE_SIZE;
        // SAFETY: `msync` with `MS_ASYNC` accesses no memory. It fails if a page is unmapped.
        let is_mapped = unsafe {
            libc::msync(
                start.wrapping_sub(page_offset).cast(),
                size + page_offset,
                libc::MS_ASYNC,
            )
        } == 0;
        require!(
            is_mapped,
            "cannot register {size} bytes at {start:p}: the range is not fully mapped"
        );
        Ok(Self {
            address: start as u64,
            streams,
        })
    }
}

impl Memory for RegisteredMemory {
    fn address(&self) -> u64 {
        self.address
    }

    fn map(&self) -> Result<*mut u8> {
        Ok(self.address as *mut u8)
    }

    fn is_release_blocking(&self) -> bool {
        true
    }
}

impl Drop for RegisteredMemory {
    fn drop(&mut self) {
        // As on a GPU, the caller may unmap the range next. After an error no work is running.
        let _ = self.streams.synchronize();
    }
}
