//! Enumerates the runtime's GPUs and their capabilities.

use std::ffi::CStr;

use bytemuck::Pod;

use super::api::{
    Api, collect_items, describe_missing_feature, ignore_unknown_attribute, read_output,
};
use super::pools::Pools;
use super::runtime::Gpu;
use super::sys::*;
use crate::backend::info::{
    BackendKind, Capabilities, DeviceInfo, FlushMethods, Missing, PciAddress, Uuid,
};
use crate::backend::sysfs;
use crate::{Error, Result};

pub(super) const SMALL_BAR_HINT: &str = "the GPU's BAR does not cover its memory: enable \
                                    Above 4G Decoding and Resizable BAR in the firmware";
pub(super) const DMA_BUF_HINT: &str = "dma-buf export requires ROCm 5.6 and Linux 6.4, or newer";

/// The limit of every AMD GPU, used if the runtime does not report one.
const DEFAULT_MAX_BLOCK: [u16; 3] = [1024; 3];

/// In blocks, as in HIP. The runtime's own limit counts work items, and each launch is checked
/// against that too.
const MAX_GRID: [u32; 3] = [i32::MAX as u32, u16::MAX as u32, u16::MAX as u32];

/// The attributes reported in `DeviceInfo::attributes`. Each is a `u32`.
const REPORTED_ATTRIBUTES: [(&str, u32); 11] = [
    ("wavefront_size", HSA_AGENT_INFO_WAVEFRONT_SIZE),
    ("workgroup_max_size", HSA_AGENT_INFO_WORKGROUP_MAX_SIZE),
    ("queues_max", HSA_AGENT_INFO_QUEUES_MAX),
    ("chip_id", HSA_AMD_AGENT_INFO_CHIP_ID),
    ("cacheline_size", HSA_AMD_AGENT_INFO_CACHELINE_SIZE),
    ("max_clock_mhz", HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY),
    ("memory_bus_bits", HSA_AMD_AGENT_INFO_MEMORY_WIDTH),
    (
        "memory_max_clock_mhz",
        HSA_AMD_AGENT_INFO_MEMORY_MAX_FREQUENCY,
    ),
    ("max_waves_per_cu", HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU),
    ("simds_per_cu", HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU),
    ("queue_min_size", HSA_AGENT_INFO_QUEUE_MIN_SIZE),
];

/// Returns each GPU, or the error that occurred while querying it, by ordinal.
pub(super) fn enumerate_gpus(api: &Api) -> Result<Vec<Result<Gpu>>> {
    let (mut cpus, mut agents) = (Vec::new(), Vec::new());
    // SAFETY: the runtime is initialized, and `data` is the argument that `visit` expects.
    for handle in collect_items(|visit, data| unsafe { api.hsa_iterate_agents(visit, data) })? {
        let agent = Agent { api, handle };
        match agent.get_u32(HSA_AGENT_INFO_DEVICE) {
            Ok(Some(HSA_DEVICE_TYPE_CPU)) => cpus.push(handle),
            Ok(Some(HSA_DEVICE_TYPE_GPU)) => agents.push(Ok(agent)),
            Ok(_) => {}
            Err(error) => agents.push(Err(error)),
        }
    }
    let mut gpus = Vec::new();
    for agent in agents {
        let gpu = agent.and_then(|agent| {
            let nearest = agent.get_attribute::<hsa_agent_t>(HSA_AMD_AGENT_INFO_NEAREST_CPU)?;
            let mut cpus = cpus.clone();
            cpus.sort_by_key(|&cpu| Some(cpu) != nearest);
            let pools = Pools::find(api, agent.handle, &cpus)?;
            pools
                .map(|pools| agent.describe(gpus.len(), pools))
                .transpose()
        });
        gpus.extend(gpu.transpose());
    }
    if gpus.is_empty() {
        let reason = match std::env::var("ROCR_VISIBLE_DEVICES") {
            Ok(list) => format!("ROCR_VISIBLE_DEVICES is {list:?}"),
            Err(_) => {
                "check that it supports the chip, and that /dev/dri/renderD* can be opened".into()
            }
        };
        return Err(Error::NoDevice(format!(
            "AMD's runtime lists no usable GPU: {reason}"
        )));
    }
    Ok(gpus)
}

pub(super) struct Agent<'a> {
    pub api: &'a Api,
    pub handle: hsa_agent_t,
}

/// Large enough for any attribute that we query. The largest are names, of 64 bytes.
type AttributeBuffer = [u64; 16];

/// Returns the leading bytes of what `query` writes, or `None` if the attribute is unsupported.
fn read_attribute<T: Pod>(
    query: impl FnOnce(*mut AttributeBuffer) -> Result<()>,
) -> Result<Option<T>> {
    const { assert!(size_of::<T>() <= size_of::<AttributeBuffer>()) };
    let buffer = ignore_unknown_attribute(read_output(query))?;
    Ok(buffer
        .map(|buffer| bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&buffer)[..size_of::<T>()])))
}

fn get_system_attribute<T: Pod>(api: &Api, attribute_id: hsa_system_info_t) -> Result<Option<T>> {
    // SAFETY: `AttributeBuffer` is large enough for every attribute that `sys` declares.
    read_attribute(|buffer| unsafe { api.hsa_system_get_info(attribute_id, buffer.cast()) })
}

fn decode_c_string(bytes: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes);
    String::from_utf8_lossy(text.trim_ascii()).into_owned()
}

impl Agent<'_> {
    pub fn get_attribute<T: Pod>(&self, attribute_id: hsa_agent_info_t) -> Result<Option<T>> {
        // SAFETY: `AttributeBuffer` is large enough for every attribute that `sys` declares.
        read_attribute(|buffer| unsafe {
            self.api
                .hsa_agent_get_info(self.handle, attribute_id, buffer.cast())
        })
    }

    fn get_u32(&self, attribute_id: hsa_agent_info_t) -> Result<Option<u32>> {
        self.get_attribute(attribute_id)
    }

    fn get_string(&self, attribute_id: hsa_agent_info_t) -> Result<Option<String>> {
        let text = self
            .get_attribute::<[u8; 64]>(attribute_id)?
            .map(|bytes| decode_c_string(&bytes));
        Ok(text.filter(|text| !text.is_empty()))
    }

    fn describe(&self, ordinal: usize, pools: Pools) -> Result<Gpu> {
        let chip = self.get_string(HSA_AGENT_INFO_NAME)?.unwrap_or_default();
        let version = |attribute_id| {
            get_system_attribute::<u16>(self.api, attribute_id).map(|part| part.unwrap_or(0).into())
        };
        let max_block = self.get_attribute(HSA_AGENT_INFO_WORKGROUP_MAX_DIM)?;
        let flush = self.get_attribute::<hsa_amd_hdp_flush_t>(HSA_AMD_AGENT_INFO_HDP_FLUSH)?;
        let flush_register = flush.unwrap_or_default().HDP_MEM_FLUSH_CNTL;
        let pci = self.get_pci()?;
        let mut info = DeviceInfo {
            backend: BackendKind::Hsa,
            ordinal,
            name: self
                .get_string(HSA_AMD_AGENT_INFO_PRODUCT_NAME)?
                .unwrap_or_else(|| chip.clone()),
            target: self.get_target()?.unwrap_or(chip),
            uuid: self.get_uuid()?,
            pci,
            numa_node: pci.and_then(sysfs::read_numa_node),
            total_memory: pools.coarse.size as u64,
            processors: self
                .get_u32(HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT)?
                .unwrap_or(1),
            driver_version: (
                version(HSA_SYSTEM_INFO_VERSION_MAJOR)?,
                version(HSA_SYSTEM_INFO_VERSION_MINOR)?,
            ),
            page_size: pools.coarse.alignment.max(4096),
            max_grid: MAX_GRID,
            max_block: max_block.unwrap_or(DEFAULT_MAX_BLOCK).map(u32::from),
            ..DeviceInfo::default()
        };
        info.flush_methods
            .set(FlushMethods::HOST, flush_register != 0);
        self.add_capabilities(&mut info, &pools)?;
        for (label, attribute_id) in REPORTED_ATTRIBUTES {
            info.attributes.extend(
                self.get_u32(attribute_id)?
                    .map(|value| (label, value.into())),
            );
        }
        info.attributes
            .push(("fine_grained_memory", pools.fine.is_some().into()));
        info.attributes.extend(
            pools
                .group_size
                .map(|size| ("group_segment_size", size as i64)),
        );
        Ok(Gpu {
            agent: self.handle,
            info,
            pools,
            min_queue_size: self.get_u32(HSA_AGENT_INFO_QUEUE_MIN_SIZE)?.unwrap_or(0),
            flush_register,
            access: Default::default(),
            in_flight_count: Default::default(),
            fault: Default::default(),
        })
    }

    fn add_capabilities(&self, info: &mut DeviceInfo, pools: &Pools) -> Result<()> {
        let kernel_supports_dma_buf =
            get_system_attribute::<u8>(self.api, HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED)?;
        let has_dma_buf =
            self.api.hsa_amd_portable_export_dmabuf.is_some() && kernel_supports_dma_buf != Some(0);
        let has_large_bar = pools.coarse.is_mappable;
        let can_lock = self.api.hsa_amd_memory_lock_to_pool.is_some();
        let can_flush = !info.flush_methods.is_empty();
        let rdma_hint = if has_large_bar {
            DMA_BUF_HINT
        } else {
            SMALL_BAR_HINT
        };
        for (capability, is_supported, remedy) in [
            (
                Capabilities::GPUDIRECT_RDMA,
                has_large_bar && has_dma_buf,
                rdma_hint,
            ),
            (Capabilities::DMA_BUF, has_dma_buf, DMA_BUF_HINT),
            (Capabilities::CPU_MAP, has_large_bar, SMALL_BAR_HINT),
            (
                Capabilities::WRITE_ORDERING,
                false,
                "AMD GPUs do not guarantee write ordering: use the write barrier",
            ),
            (
                Capabilities::FLUSH,
                can_flush,
                "amdgpu does not expose the flush register here: launch a kernel for each batch",
            ),
            (
                Capabilities::SHARE,
                false,
                "sharing between processes is unsupported on AMD GPUs: export a dma-buf",
            ),
            (
                Capabilities::REGISTER,
                can_lock,
                &describe_missing_feature("hsa_amd_memory_lock_to_pool"),
            ),
            (
                Capabilities::RINGS,
                false,
                "packet rings are unsupported on AMD GPUs: launch your own kernel for each batch",
            ),
        ] {
            info.capabilities.set(capability, is_supported);
            if !is_supported {
                let remedy = remedy.into();
                info.missing.push(Missing { capability, remedy });
            }
        }
        Ok(())
    }

    /// Returns the target ID, from an ISA name such as `amdgcn-amd-amdhsa--gfx90a:xnack-`.
    fn get_target(&self) -> Result<Option<String>> {
        let Some(isa) = self.get_attribute::<hsa_isa_t>(HSA_AGENT_INFO_ISA)? else {
            return Ok(None);
        };
        // SAFETY: the length attribute is a `u32`, and `name` has space for that many bytes and a
        // NUL.
        let name = unsafe {
            let length = read_output(|value: *mut u32| {
                self.api
                    .hsa_isa_get_info_alt(isa, HSA_ISA_INFO_NAME_LENGTH, value.cast())
            })?;
            let mut name = vec![0_u8; length as usize + 1];
            self.api
                .hsa_isa_get_info_alt(isa, HSA_ISA_INFO_NAME, name.as_mut_ptr().cast())?;
            decode_c_string(&name)
        };
        Ok(name.split_once("--").map(|(_, target)| target.into()))
    }

    /// The runtime's 16 hexadecimal digits become the last 16 of the UUID. Chips with none get
    /// zeros.
    fn get_uuid(&self) -> Result<Uuid> {
        let text = self
            .get_string(HSA_AMD_AGENT_INFO_UUID)?
            .unwrap_or_default();
        let number = u128::from_str_radix(text.trim_start_matches("GPU-"), 16);
        Ok(Uuid(number.unwrap_or(0).to_be_bytes()))
    }

    fn get_pci(&self) -> Result<Option<PciAddress>> {
        let domain = self.get_u32(HSA_AMD_AGENT_INFO_DOMAIN)?.unwrap_or(0);
        Ok(self
            .get_u32(HSA_AMD_AGENT_INFO_BDFID)?
            .map(|id| PciAddress {
                domain,
                bus: (id >> 8) as u8,
                device: id as u8 >> 3,
                function: id as u8 & 7,
            }))
    }
}
