//! Pinned host memory, which always has the same address on the CPU and on the GPU.
//!
//! `cuda.h` guarantees that for `cuMemHostAlloc` under unified addressing. For registered memory it
//! does so only on a GPU with `CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM`, which WSL2 lacks.

use std::ptr::null_mut;
use std::sync::Arc;

use super::GPU_PAGE_SIZE;
use super::api::Api;
use super::attributes::CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
use super::context::{Context, Handle};
use super::discover::{get_device, require_capability};
use super::sys::*;
use crate::backend::Memory;
use crate::backend::host_pages::HostPages;
use crate::backend::info::Capabilities;
use crate::{Error, Result};

/// Whether every visible GPU accesses registered memory at its CPU address. All of them count,
/// because one GPU may use the host buffers of another. A GPU whose query fails counts as no.
pub(super) fn can_all_gpus_use_host_pointers(api: &Api) -> bool {
    let can_use_host_pointers = |ordinal| {
        let (mut value, attribute) = (0, CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM.number);
        get_device(api, ordinal as usize).is_ok_and(|device| {
            // SAFETY: `value` is a valid output pointer.
            let status = unsafe { api.cuDeviceGetAttribute(&mut value, attribute, device) };
            status.code == CUDA_SUCCESS && value != 0
        })
    };
    let mut gpu_count = 0;
    // SAFETY: `gpu_count` is a valid output pointer.
    let status = unsafe { api.cuDeviceGetCount(&mut gpu_count) };
    status.code == CUDA_SUCCESS && (0..gpu_count).all(can_use_host_pointers)
}

/// A range that `cuMemHostRegister` pinned: the caller's memory, or huge pages that we own.
pub(super) struct Registration {
    context: Arc<Context>,
    start: Handle,
    _pages: Option<HostPages>,
}

impl Registration {
    pub fn allocate(context: &Arc<Context>, size: usize) -> Result<Self> {
        let pages = HostPages::new(size, context.gpu.info.numa_node)?;
        // SAFETY: `_pages` keeps the range mapped until the registration is dropped.
        let mut registration = unsafe { Self::new(context, pages.start(), size) }?;
        registration._pages = Some(pages);
        Ok(registration)
    }

    /// # Safety
    /// The range stays mapped until the result is dropped.
    pub unsafe fn new(context: &Arc<Context>, start: *mut u8, size: usize) -> Result<Self> {
        require_capability(
            &context.gpu.info,
            Capabilities::REGISTER,
            "register host memory",
        )?;
        let api = context.enter()?;
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range stays mapped until it is unregistered, as `# Safety` requires.
        let status = unsafe { api.cuMemHostRegister_v2(start.cast(), size, flags) };
        match status.code {
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => Err(Error::Overlap {
                address: start as u64,
                size,
            }),
            CUDA_ERROR_INVALID_VALUE => Err(Error::InvalidArgument(format!(
                "the driver cannot pin {size} bytes at {start:p}: they must be writable host \
                 memory that CUDA did not allocate"
            ))),
            _ => status.check_memory(size, "pinnable host memory"),
        }?;
        Ok(Self {
            context: Arc::clone(context),
            start: Handle(start.cast()),
            _pages: None,
        })
    }
}

impl Memory for Registration {
    fn address(&self) -> u64 {
        self.start.0 as u64
    }

    fn map(&self) -> Result<*mut u8> {
        Ok(self.start.0.cast())
    }

    fn is_release_blocking(&self) -> bool {
        true
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `start` was registered by `new`, is unregistered only here, and is no longer in
        // use.
        self.context
            .release_blocking(|api| unsafe { api.cuMemHostUnregister(self.start.0) }.log_failure());
    }
}

/// A `cuMemHostAlloc` allocation. It is padded by one GPU page, because the driver documents no
/// alignment.
pub(super) struct DriverHostMemory {
    context: Arc<Context>,
    base: Handle,
}

impl DriverHostMemory {
    pub fn allocate(context: &Arc<Context>, size: usize) -> Result<Self> {
        if !context.gpu.features.unified_addressing {
            return Err(Error::Unsupported(format!(
                "{} cannot access host memory at its CPU address: unified_addressing=0",
                context.gpu.info.name
            )));
        }
        let api = context.enter()?;
        let mut base = null_mut();
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: `base` is a valid output pointer.
        unsafe { api.cuMemHostAlloc(&mut base, size.saturating_add(GPU_PAGE_SIZE), flags) }
            .check_memory(size, "pinnable host memory")?;
        Ok(Self {
            context: Arc::clone(context),
            base: Handle(base),
        })
    }
}

impl Memory for DriverHostMemory {
    fn address(&self) -> u64 {
        (self.base.0 as u64).next_multiple_of(GPU_PAGE_SIZE as u64)
    }

    fn map(&self) -> Result<*mut u8> {
        Ok(self.address() as *mut u8)
    }

    fn is_release_blocking(&self) -> bool {
        true
    }
}

impl Drop for DriverHostMemory {
    fn drop(&mut self) {
        // SAFETY: `base` came from `cuMemHostAlloc`, is freed only here, and is no longer in use.
        self.context
            .release_blocking(|api| unsafe { api.cuMemFreeHost(self.base.0) }.log_failure());
    }
}
