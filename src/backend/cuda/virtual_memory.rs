//! Allocations from the virtual-memory API, which are released without waiting for kernels.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use super::api::Api;
use super::context::{Context, Gpu};
use super::device_memory::adopt_fd;
use super::sys::*;
use crate::{Error, Result};

/// The peers that may access one GPU's virtual memory. `cuCtxEnablePeerAccess` does not cover it,
/// so each peer is granted each range, whichever of the two was added first.
#[derive(Default)]
pub(super) struct PeerAccess {
    ranges: BTreeMap<CUdeviceptr, usize>,
    peers: Vec<(CUdevice, Weak<Context>)>,
}

impl PeerAccess {
    pub fn add_peer(&mut self, api: &Api, peer: &Arc<Context>) -> Result<()> {
        let weak = Arc::downgrade(peer);
        self.peers.retain(|(_, context)| context.strong_count() > 0);
        if !self.peers.iter().any(|(_, context)| context.ptr_eq(&weak)) {
            for (&address, &size) in &self.ranges {
                grant_access(api, address, size, peer.gpu.device)?;
            }
            self.peers.push((peer.gpu.device, weak));
        }
        Ok(())
    }

    fn add_range(&mut self, api: &Api, address: CUdeviceptr, size: usize) -> Result<()> {
        self.peers.retain(|(_, context)| context.strong_count() > 0);
        for &(device, _) in &self.peers {
            grant_access(api, address, size, device)?;
        }
        self.ranges.insert(address, size);
        Ok(())
    }
}

fn get_device_location(id: CUdevice) -> CUmemLocation {
    CUmemLocation {
        r#type: CU_MEM_LOCATION_TYPE_DEVICE,
        id,
    }
}

fn grant_access(api: &Api, address: CUdeviceptr, size: usize, device: CUdevice) -> Result<()> {
    let access = CUmemAccessDesc {
        location: get_device_location(device),
        flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    // SAFETY: `access` is one valid descriptor, and the call only grants access.
    unsafe { api.cuMemSetAccess(address, size, &access, 1) }
        .check_memory(size, "GPU memory for page tables")
}

fn duplicate_fd(fd: BorrowedFd<'_>) -> Result<OwnedFd> {
    fd.try_clone_to_owned().map_err(Error::system("dup"))
}

fn get_allocation_properties(gpu: &Gpu) -> CUmemAllocationProp {
    CUmemAllocationProp {
        r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
        // Arenas need a handle type too, because Vulkan imports them through a file descriptor.
        requestedHandleTypes: match gpu.features.share {
            true => CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            false => CU_MEM_HANDLE_TYPE_NONE,
        },
        location: get_device_location(gpu.device),
        gpuDirectRDMACapable: gpu.features.rdma.into(),
        ..Default::default()
    }
}

pub(super) fn get_granularity(context: &Context) -> Result<usize> {
    let (mut granularity, properties) = (0, get_allocation_properties(&context.gpu));
    let api = context.enter()?;
    // SAFETY: `properties` is initialized, and `granularity` is a valid output pointer.
    unsafe {
        api.cuMemGetAllocationGranularity(
            &mut granularity,
            &properties,
            CU_MEM_ALLOC_GRANULARITY_MINIMUM,
        )
    }
    .check()?;
    Ok(granularity.next_power_of_two().max(super::GPU_PAGE_SIZE))
}

/// A physical allocation and the virtual address range that it is mapped to.
pub(super) struct VirtualMemory {
    context: Arc<Context>,
    handle: CUmemGenericAllocationHandle,
    /// Zero until reserved.
    pub address: CUdeviceptr,
    size: usize,
    is_mapped: bool,
    /// The descriptor of an import, kept for Vulkan because the driver cannot export it again.
    imported_fd: Option<OwnedFd>,
}

impl VirtualMemory {
    pub fn create(context: &Arc<Context>, size: usize) -> Result<Self> {
        let api = context.enter()?;
        let (mut handle, properties) = (0, get_allocation_properties(&context.gpu));
        // SAFETY: `properties` is initialized, and `handle` is a valid output pointer.
        unsafe { api.cuMemCreate(&mut handle, size, &properties, 0) }
            .check_memory(size, "GPU memory")?;
        Self::map(context, &api, handle, size)
    }

    pub fn import(context: &Arc<Context>, fd: BorrowedFd<'_>, size: usize) -> Result<Self> {
        let api = context.enter()?;
        let mut handle = 0;
        // The driver takes the descriptor as a pointer, and rejects null. A duplicate is never 0.
        let fd = duplicate_fd(fd)?;
        let os_handle = std::ptr::without_provenance_mut(fd.as_raw_fd() as usize);
        let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        // SAFETY: `handle` is a valid output pointer. `fd` is open, and the driver does not close
        // it.
        let mut memory = unsafe {
            api.cuMemImportFromShareableHandle(&mut handle, os_handle, kind)
        }
        .check()
        .and_then(|()| Self::map(context, &api, handle, size))
        .map_err(|error| match error {
            Error::Driver { .. } | Error::Unsupported(_) => Error::InvalidArgument(format!(
                "the descriptor is not a shared buffer of {size} bytes that this GPU can \
                     access ({error})"
            )),
            other => other,
        })?;
        memory.imported_fd = Some(fd);
        Ok(memory)
    }

    /// Takes ownership of `handle`, even on failure.
    fn map(
        context: &Arc<Context>,
        api: &Api,
        handle: CUmemGenericAllocationHandle,
        size: usize,
    ) -> Result<Self> {
        let mut memory = Self {
            context: Arc::clone(context),
            handle,
            address: 0,
            size,
            is_mapped: false,
            imported_fd: None,
        };
        let mut address = 0;
        // SAFETY: `address` is a valid output pointer.
        unsafe { api.cuMemAddressReserve(&mut address, size, get_granularity(context)?, 0, 0) }
            .check_memory(size, "address space")?;
        memory.address = address;
        // SAFETY: the range was just reserved and is unmapped, and `handle` is a live allocation.
        unsafe { api.cuMemMap(address, size, 0, handle, 0) }.check_memory(size, "GPU memory")?;
        memory.is_mapped = true;
        grant_access(api, address, size, context.gpu.device)?;
        context.gpu.access.lock().add_range(api, address, size)?;
        Ok(memory)
    }

    pub fn export(&self) -> Result<OwnedFd> {
        if let Some(fd) = &self.imported_fd {
            return duplicate_fd(fd.as_fd());
        }
        let api = self.context.enter()?;
        let mut fd = -1;
        let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        // SAFETY: `fd` is a valid output pointer. On success it is a new descriptor that we own.
        unsafe {
            api.cuMemExportToShareableHandle((&raw mut fd).cast(), self.handle, kind, 0)
                .check()?;
            adopt_fd(fd)
        }
    }
}

impl Drop for VirtualMemory {
    fn drop(&mut self) {
        self.context.release(|api| {
            // SAFETY: this reverts exactly the steps that `map` completed, and the memory is no
            // longer in use.
            unsafe {
                if self.is_mapped {
                    self.context.gpu.access.lock().ranges.remove(&self.address);
                    api.cuMemUnmap(self.address, self.size).log_failure();
                }
                if self.address != 0 {
                    api.cuMemAddressFree(self.address, self.size).log_failure();
                }
                api.cuMemRelease(self.handle).log_failure();
            }
        });
    }
}
