//! GPU memory allocations, with their CPU mappings and exports.

use std::ffi::{c_int, c_uint};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use super::GPU_PAGE_SIZE;
use super::context::Context;
use super::cpu_map::Mapping;
use super::discover::require_capability;
use super::sys::*;
use super::virtual_memory::VirtualMemory;
use crate::backend::info::Capabilities;
use crate::backend::{Memory, Source, unsupported};
use crate::sys::Mutex;
use crate::{Error, Result};

pub(super) struct DeviceMemory {
    /// Declared before `backing`, so that it is dropped first.
    mapping: Mutex<Option<Box<dyn Mapping>>>,
    backing: Backing,
    pub context: Arc<Context>,
    pub size: usize,
    /// False for an arena, whose file descriptor would expose all of its buffers.
    is_shareable: bool,
}

enum Backing {
    Virtual(VirtualMemory),
    Plain(PlainMemory),
}

impl DeviceMemory {
    pub fn allocate(context: &Arc<Context>, source: Source, size: usize) -> Result<Self> {
        let is_shareable = source == Source::Dedicated;
        if is_shareable {
            require_capability(
                &context.gpu.info,
                Capabilities::SHARE,
                "create dedicated allocations",
            )?;
        }
        let backing = if source != Source::Plain && context.gpu.features.virtual_memory {
            Backing::Virtual(VirtualMemory::create(context, size)?)
        } else {
            Backing::Plain(PlainMemory::allocate(context, size)?)
        };
        Ok(Self::new(context, backing, size, is_shareable))
    }

    pub fn import(context: &Arc<Context>, fd: BorrowedFd<'_>, size: usize) -> Result<Self> {
        require_capability(
            &context.gpu.info,
            Capabilities::SHARE,
            "share memory between processes",
        )?;
        let backing = Backing::Virtual(VirtualMemory::import(context, fd, size)?);
        Ok(Self::new(context, backing, size, false))
    }

    fn new(context: &Arc<Context>, backing: Backing, size: usize, is_shareable: bool) -> Self {
        Self {
            mapping: Mutex::new(None),
            backing,
            context: Arc::clone(context),
            size,
            is_shareable,
        }
    }

    pub fn as_virtual_memory(&self) -> Option<&VirtualMemory> {
        match &self.backing {
            Backing::Virtual(memory) => Some(memory),
            Backing::Plain(_) => None,
        }
    }
}

impl Memory for DeviceMemory {
    fn address(&self) -> u64 {
        match &self.backing {
            Backing::Virtual(memory) => memory.address,
            Backing::Plain(plain) => plain.base.next_multiple_of(GPU_PAGE_SIZE as u64),
        }
    }

    fn map(&self) -> Result<*mut u8> {
        self.context.api.process.check()?;
        let mut slot = self.mapping.lock();
        let mapping = match &mut *slot {
            Some(mapping) => mapping,
            empty => empty.insert(self.context.gpu.mapping_methods.map(self)?),
        };
        Ok(mapping.start())
    }

    fn dma_buf(&self, offset: usize, size: usize) -> Result<(OwnedFd, u64)> {
        require_capability(
            &self.context.gpu.info,
            Capabilities::DMA_BUF,
            "export a dma-buf",
        )?;
        let api = self.context.enter()?;
        let (mut fd, start) = (-1, self.address() + offset as u64);
        let kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: `fd` is a valid output pointer. On success it is a new descriptor that we own.
        unsafe {
            api.cuMemGetHandleForAddressRange((&raw mut fd).cast(), start, size, kind, 0)
                .check_memory(size, "space in the GPU's BAR")?;
            Ok((adopt_fd(fd)?, 0))
        }
    }

    fn share(&self) -> Result<OwnedFd> {
        match self.as_virtual_memory() {
            Some(memory) if self.is_shareable => memory.export(),
            _ => Err(unsupported(
                "sharing memory other than its own dedicated allocations",
            )),
        }
    }

    fn is_release_blocking(&self) -> bool {
        matches!(self.backing, Backing::Plain(_))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if !self.context.api.process.is_current() {
            // Unmapping would change the parent's driver state, through the inherited descriptors.
            std::mem::forget(self.mapping.get_mut().take());
        }
    }
}

/// Takes ownership of a file descriptor from the driver, and sets close-on-exec on it.
///
/// # Safety
/// `fd` is open, and nothing else closes it.
pub(super) unsafe fn adopt_fd(fd: c_int) -> Result<OwnedFd> {
    // SAFETY: `fd` is open and has no other owner, as `# Safety` requires.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    fcntl(&fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map_err(Error::system("fcntl"))?;
    Ok(fd)
}

/// A `cuMemAlloc` allocation, padded by one GPU page: the driver guarantees only 256-byte
/// alignment, and NICs and CPU mappings need whole pages.
struct PlainMemory {
    context: Arc<Context>,
    base: CUdeviceptr,
}

impl PlainMemory {
    fn allocate(context: &Arc<Context>, size: usize) -> Result<Self> {
        let api = context.enter()?;
        let mut base = 0;
        // SAFETY: `base` is a valid output pointer.
        unsafe { api.cuMemAlloc_v2(&mut base, size.saturating_add(GPU_PAGE_SIZE)) }
            .check_memory(size, "GPU memory")?;
        let plain = Self {
            context: Arc::clone(context),
            base,
        };
        // GPUDirect RDMA requires `SYNC_MEMOPS`, so that a completed copy is visible to a NIC.
        let enabled: c_uint = 1;
        // SAFETY: `enabled` has the attribute's type, and `base` is a live allocation.
        unsafe {
            api.cuPointerSetAttribute(
                (&raw const enabled).cast(),
                CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                base,
            )
        }
        .check()?;
        Ok(plain)
    }
}

impl Drop for PlainMemory {
    fn drop(&mut self) {
        // SAFETY: `base` came from `cuMemAlloc`, is freed only here, and is no longer in use.
        self.context
            .release_blocking(|api| unsafe { api.cuMemFree_v2(self.base) }.log_failure());
    }
}
