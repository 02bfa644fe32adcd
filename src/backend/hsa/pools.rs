//! Chooses the runtime's memory pools for one GPU.

use super::api::{Api, collect_items, read_output};
use super::sys::*;
use crate::Result;
use crate::backend::Source;

const FINE: u32 = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED;
const COARSE: u32 = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
const KERNARG: u32 = HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT;

#[derive(Clone, Copy)]
pub(super) struct Pool {
    pub handle: hsa_amd_memory_pool_t,
    pub size: usize,
    pub alignment: usize,
    pub on_host: bool,
    pub is_mappable: bool,
    flags: u32,
}

pub(super) struct Pools {
    /// Device memory that is coherent at the start and end of a kernel.
    pub coarse: Pool,
    /// Device memory that is coherent while a kernel runs.
    pub fine: Option<Pool>,
    pub host: Pool,
    pub kernarg: Pool,
    /// The CPU agent nearest to this GPU.
    pub cpu: Option<hsa_agent_t>,
    /// The maximum size in bytes of a workgroup's shared memory (LDS).
    pub group_size: Option<usize>,
}

impl Pools {
    /// Returns `None` if the GPU has no device memory pool, or there is no host kernarg pool.
    pub fn find(api: &Api, gpu: hsa_agent_t, cpus: &[hsa_agent_t]) -> Result<Option<Self>> {
        let cpu = cpus.first().copied();
        let (mut pools, mut group_size) = (Vec::new(), None);
        // A NUMA node may have no memory, so the other nodes follow as fallbacks.
        for &owner in cpus.iter().chain([&gpu]) {
            // SAFETY: `owner` came from `hsa_iterate_agents`, and `data` is the argument that
            // `visit` expects.
            for handle in collect_items(|visit, data| unsafe {
                api.hsa_amd_agent_iterate_memory_pools(owner, visit, data)
            })? {
                // SAFETY: the segment attribute is a `u32`, and the size attribute is a `size_t`.
                let (segment, size): (u32, usize) = unsafe {
                    (
                        get_pool_attribute(api, handle, HSA_AMD_MEMORY_POOL_INFO_SEGMENT)?,
                        get_pool_attribute(api, handle, HSA_AMD_MEMORY_POOL_INFO_SIZE)?,
                    )
                };
                match segment {
                    HSA_AMD_SEGMENT_GROUP => group_size = Some(size),
                    HSA_AMD_SEGMENT_GLOBAL if size > 0 => {
                        pools.extend(Pool::describe(api, handle, size, owner != gpu, cpu)?)
                    }
                    _ => {}
                }
            }
        }
        let find_pool = |on_host, set, clear| {
            let matches_flags =
                |pool: &&Pool| pool.on_host == on_host && pool.flags & (set | clear) == set;
            pools.iter().find(matches_flags).copied()
        };
        let (Some(coarse), Some(kernarg)) = (
            find_pool(false, COARSE, 0),
            find_pool(true, KERNARG | FINE, 0),
        ) else {
            return Ok(None);
        };
        Ok(Some(Self {
            coarse,
            fine: find_pool(false, FINE, 0),
            host: find_pool(true, FINE, KERNARG).unwrap_or(kernarg),
            kernarg,
            cpu,
            group_size,
        }))
    }

    pub fn select(&self, source: Source) -> &Pool {
        match source {
            Source::Arena | Source::Dedicated => &self.coarse,
            // A NIC's writes should be visible to kernels that are already running.
            Source::Plain => self.fine.as_ref().unwrap_or(&self.coarse),
            Source::Host => &self.host,
        }
    }
}

impl Pool {
    fn describe(
        api: &Api,
        handle: hsa_amd_memory_pool_t,
        size: usize,
        owned_by_cpu: bool,
        cpu: Option<hsa_agent_t>,
    ) -> Result<Option<Self>> {
        // SAFETY: each type is the one that `hsa_ext_amd.h` gives the attribute. C's `bool` is one
        // byte.
        let (flags, alignment, accessible_by_all): (u32, usize, u8) = unsafe {
            if get_pool_attribute::<u8>(
                api,
                handle,
                HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED,
            )? == 0
            {
                return Ok(None);
            }
            (
                get_pool_attribute(api, handle, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS)?,
                get_pool_attribute(
                    api,
                    handle,
                    HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT,
                )?,
                get_pool_attribute(api, handle, HSA_AMD_MEMORY_POOL_INFO_ACCESSIBLE_BY_ALL)?,
            )
        };
        let mut pool = Self {
            handle,
            size,
            alignment: alignment.max(1),
            on_host: owned_by_cpu || flags & KERNARG != 0,
            is_mappable: accessible_by_all != 0,
            flags,
        };
        // The CPU can access a GPU's memory only if the BAR covers all of it.
        if let Some(cpu) = cpu {
            pool.is_mappable |= pool.is_accessible_to(api, cpu)?;
        }
        Ok(Some(pool))
    }

    pub fn is_accessible_to(&self, api: &Api, agent: hsa_agent_t) -> Result<bool> {
        let attribute_id = HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS;
        // SAFETY: the attribute is a 32-bit enumeration, and `value` is a valid output pointer.
        let access = read_output(|value: *mut u32| unsafe {
            api.hsa_amd_agent_memory_pool_get_info(agent, self.handle, attribute_id, value.cast())
        })?;
        Ok(access != HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED)
    }
}

/// # Safety
/// `T` is the attribute's type.
unsafe fn get_pool_attribute<T: Default>(
    api: &Api,
    pool: hsa_amd_memory_pool_t,
    attribute_id: u32,
) -> Result<T> {
    // SAFETY: `T` is the attribute's type, as `# Safety` requires.
    read_output(|value: *mut T| unsafe {
        api.hsa_amd_memory_pool_get_info(pool, attribute_id, value.cast())
    })
}
