//! Allocations from the runtime's pools, and locked host memory.

use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use super::api::{Api, get_status, read_output};
use super::discover::{DMA_BUF_HINT, SMALL_BAR_HINT};
use super::pools::Pool;
use super::runtime::{Gpu, Runtime};
use super::sys::*;
use crate::backend::info::Capabilities;
use crate::backend::{Memory, unsupported};
use crate::sys::RwLock;
use crate::{Error, Result};

/// Maps the GPU address of each host memory range to its size and CPU address. The two addresses
/// differ for locked memory.
#[derive(Default)]
pub(super) struct HostRanges(RwLock<BTreeMap<u64, (usize, usize)>>);

impl HostRanges {
    pub fn to_cpu_address(&self, address: u64) -> Option<*mut u8> {
        let ranges = self.0.read();
        let (base, &(size, start)) = ranges.range(..=address).next_back()?;
        let offset = (address - base) as usize;
        (offset < size).then(|| (start + offset) as *mut u8)
    }
}

/// The agents that may access a GPU's memory. The runtime keeps one access list for each
/// allocation, and a new list replaces the old one.
#[derive(Default)]
pub(super) struct PeerAccess {
    peers: Vec<hsa_agent_t>,
    /// Each allocation's pool, and whether the CPU has mapped it.
    allocations: BTreeMap<u64, (Pool, bool)>,
}

impl PeerAccess {
    fn grant(
        &self,
        api: &Api,
        gpu: &Gpu,
        address: u64,
        pool: &Pool,
        include_cpu: bool,
    ) -> Result<()> {
        let mut agents = vec![gpu.agent];
        agents.extend(gpu.pools.cpu.filter(|_| include_cpu));
        for &peer in &self.peers {
            if pool.is_accessible_to(api, peer)? {
                agents.push(peer);
            }
        }
        set_access_list(api, &agents, address)
    }
}

fn set_access_list(api: &Api, agents: &[hsa_agent_t], address: u64) -> Result<()> {
    // SAFETY: `agents` is passed with its length, and the runtime only looks up `address`.
    unsafe {
        api.hsa_amd_agents_allow_access(
            agents.len() as u32,
            agents.as_ptr(),
            ptr::null(),
            address as _,
        )
    }
}

/// Grants `peer_gpu` access to the current and future allocations of `owner`.
pub(super) fn enable_peer_access(api: &Api, owner: &Gpu, peer_gpu: &Gpu) -> Result<()> {
    let mut access = owner.access.lock();
    if peer_gpu.agent == owner.agent || access.peers.contains(&peer_gpu.agent) {
        return Ok(());
    }
    if !owner.pools.coarse.is_accessible_to(api, peer_gpu.agent)? {
        return Err(Error::Unsupported(format!(
            "AMD GPU {} has no peer access to the memory of AMD GPU {}",
            peer_gpu.info.ordinal, owner.info.ordinal
        )));
    }
    access.peers.push(peer_gpu.agent);
    let mut allocations = access.allocations.iter();
    let granted = allocations.try_for_each(|(&address, (pool, is_mapped))| {
        access.grant(api, owner, address, pool, *is_mapped)
    });
    granted.inspect_err(|_| _ = access.peers.pop())
}

pub(super) struct Allocation {
    runtime: &'static Runtime,
    gpu: &'static Gpu,
    pool: Pool,
    address: u64,
}

impl Allocation {
    pub fn new(
        runtime: &'static Runtime,
        gpu: &'static Gpu,
        pool: &Pool,
        size: usize,
    ) -> Result<Self> {
        let api = &runtime.api;
        let resource = if pool.on_host {
            "host memory"
        } else {
            "device memory"
        };
        // SAFETY: `start` is a valid output pointer, and `pool` allows runtime allocation.
        let address = read_output(|start: *mut u64| unsafe {
            api.hsa_amd_memory_pool_allocate(pool.handle, size, 0, start.cast())
        })
        .map_err(|error| convert_allocation_error(error, size, resource))?;
        let allocation = Self {
            runtime,
            gpu,
            pool: *pool,
            address,
        };
        if pool.on_host {
            let gpus: Vec<_> = runtime.gpus.iter().flatten().map(|gpu| gpu.agent).collect();
            set_access_list(api, &gpus, address)
                .map_err(|error| convert_allocation_error(error, size, resource))?;
            runtime
                .host_ranges
                .0
                .write()
                .insert(address, (size, address as usize));
        } else {
            let mut access = gpu.access.lock();
            if !access.peers.is_empty() {
                access.grant(api, gpu, address, pool, false)?;
            }
            access.allocations.insert(address, (*pool, false));
        }
        Ok(allocation)
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }

    fn map(&self) -> Result<*mut u8> {
        let api = &Runtime::get()?.api;
        if !self.pool.is_mappable {
            return Err(Error::Unsupported(
                match self.gpu.pools.coarse.is_mappable {
                    true => {
                        "the runtime denies the CPU access to this GPU's plain memory: use pooled memory"
                            .into()
                    }
                    false => SMALL_BAR_HINT.into(),
                },
            ));
        }
        let mut access = self.gpu.access.lock();
        if let Some((_, false)) = access.allocations.get(&self.address) {
            access.grant(api, self.gpu, self.address, &self.pool, true)?;
            access.allocations.insert(self.address, (self.pool, true));
        }
        Ok(self.address as *mut u8)
    }

    fn dma_buf(&self, offset: usize, size: usize) -> Result<(OwnedFd, u64)> {
        let api = &Runtime::get()?.api;
        if self.pool.on_host {
            return Err(unsupported("dma-buf export of host memory"));
        }
        if !self.gpu.info.capabilities.contains(Capabilities::DMA_BUF) {
            return Err(Error::Unsupported(DMA_BUF_HINT.into()));
        }
        let (start, mut fd, mut dma_buf_offset) = (self.address + offset as u64, -1, 0);
        // SAFETY: the runtime validates the range. On success `fd` is a new descriptor that we own.
        unsafe {
            api.hsa_amd_portable_export_dmabuf(start as _, size, &mut fd, &mut dma_buf_offset)?;
            Ok((OwnedFd::from_raw_fd(fd), dma_buf_offset))
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.runtime.release(|api| {
            self.runtime.host_ranges.0.write().remove(&self.address);
            self.gpu.access.lock().allocations.remove(&self.address);
            // SAFETY: the allocation is freed only here, and the higher layers have waited for the
            // work that uses it.
            unsafe { api.hsa_amd_memory_pool_free(self.address as _) }
        });
    }
}

/// The caller's memory, pinned for every GPU.
pub(super) struct LockedMemory {
    runtime: &'static Runtime,
    start: usize,
    address: u64,
}

impl LockedMemory {
    /// # Safety
    /// The range stays mapped until the result is dropped.
    pub unsafe fn new(
        runtime: &'static Runtime,
        gpu: &Gpu,
        start: *mut u8,
        size: usize,
    ) -> Result<Self> {
        // Without a pool, the memory would be coherent only at kernel boundaries.
        let pool = gpu.pools.host.handle;
        // SAFETY: the range stays mapped until it is unlocked, as `# Safety` requires.
        let address = read_output(|address: *mut u64| unsafe {
            runtime.api.hsa_amd_memory_lock_to_pool(
                start.cast(),
                size,
                ptr::null_mut(),
                0,
                pool,
                0,
                address.cast(),
            )
        })
        .map_err(|error| convert_allocation_error(error, size, "lockable memory"))?;
        let start = start as usize;
        runtime.host_ranges.0.write().insert(address, (size, start));
        Ok(Self {
            runtime,
            start,
            address,
        })
    }
}

impl Memory for LockedMemory {
    fn address(&self) -> u64 {
        self.address
    }

    fn map(&self) -> Result<*mut u8> {
        Ok(self.start as *mut u8)
    }
}

impl Drop for LockedMemory {
    fn drop(&mut self) {
        self.runtime.release(|api| {
            self.runtime.host_ranges.0.write().remove(&self.address);
            // SAFETY: `new` locked the range, and the higher layers have waited for the work that
            // uses it.
            unsafe { api.hsa_amd_memory_unlock(self.start as _) }
        });
    }
}

fn convert_allocation_error(error: Error, requested: usize, resource: &str) -> Error {
    let cause = match get_status(&error) {
        Some(HSA_STATUS_ERROR_OUT_OF_RESOURCES) => format!("the runtime ran out of {resource}"),
        Some(HSA_STATUS_ERROR_INVALID_ALLOCATION) => {
            format!("the size exceeds the runtime's limit for one allocation of {resource}")
        }
        _ => return error,
    };
    Error::OutOfMemory { requested, cause }
}
