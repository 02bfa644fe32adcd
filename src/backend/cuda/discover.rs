//! Enumerates NVIDIA GPUs and their capabilities, or explains why there are none.

use std::ffi::c_int;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, eaccess};

use super::api::{Api, Status, decode_c_string, split_version};
use super::attributes::*;
use super::sys::*;
use super::{GPU_PAGE_SIZE, cpu_map};
use crate::backend::info::{
    BackendKind, Capabilities, DeviceInfo, FlushMethods, Missing, Uuid, WriteOrdering,
};
use crate::backend::sysfs;
use crate::{Error, Result};

pub(super) fn probe() -> Result<Vec<Result<DeviceInfo>>> {
    let api = Api::get()?;
    // SAFETY: `cuInit` takes no pointer, and may be called repeatedly.
    let status = unsafe { api.cuInit(0) };
    if status.code != CUDA_SUCCESS {
        return Err(Error::NoDevice(explain_init_failure(status)));
    }
    let mut count = 0;
    // SAFETY: `count` is a valid output pointer.
    unsafe { api.cuDeviceGetCount(&mut count) }.check()?;
    if count <= 0 {
        return Err(Error::NoDevice(explain_missing_gpu()));
    }
    Ok((0..count as usize)
        .map(|ordinal| describe_device(api, ordinal))
        .collect())
}

fn explain_init_failure(status: Status) -> String {
    let inaccessible_node = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia0"]
        .into_iter()
        .find(|node| eaccess(*node, AccessFlags::R_OK | AccessFlags::W_OK) == Err(Errno::EACCES));
    match (status.code, inaccessible_node) {
        (CUDA_ERROR_STUB_LIBRARY, _) => {
            "libcuda.so.1 is the toolkit's stub: remove its directory from LD_LIBRARY_PATH".into()
        }
        (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, _) => {
            "libcuda.so.1 and NVIDIA's kernel module differ in version: reload the module or reboot"
                .into()
        }
        (CUDA_ERROR_SYSTEM_NOT_READY, _) => {
            "NVIDIA's driver is not ready: start nvidia-fabricmanager".into()
        }
        (_, Some(node)) => {
            format!("no permission to use {node}: join its group, or change its mode")
        }
        (CUDA_ERROR_NO_DEVICE | CUDA_ERROR_INVALID_DEVICE, _) => explain_missing_gpu(),
        _ => status.to_error().to_string(),
    }
}

fn explain_missing_gpu() -> String {
    match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(value) => format!("NVIDIA's driver sees no GPU with CUDA_VISIBLE_DEVICES={value:?}"),
        None => "NVIDIA's driver sees no GPU: check that its kernel module is loaded, \
                 and that a container has access to /dev/nvidia*"
            .into(),
    }
}

pub(super) fn get_device(api: &Api, ordinal: usize) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: `device` is a valid output pointer.
    unsafe { api.cuDeviceGet(&mut device, ordinal as c_int) }.check()?;
    Ok(device)
}

fn describe_device(api: &Api, ordinal: usize) -> Result<DeviceInfo> {
    let device = get_device(api, ordinal)?;
    let (mut name, mut bus_id) = ([0_u8; 256], [0_u8; 32]);
    let (mut uuid, mut memory, mut version) = ([0; 16], 0, 0);
    // SAFETY: every output pointer is valid, and each string buffer is passed with its length.
    unsafe {
        api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device)
            .check()?;
        api.cuDeviceGetPCIBusId(bus_id.as_mut_ptr().cast(), bus_id.len() as c_int, device)
            .check()?;
        api.cuDeviceGetUuid_v2(&mut uuid, device).check()?;
        api.cuDeviceTotalMem_v2(&mut memory, device).check()?;
        api.cuDriverGetVersion(&mut version).check()?;
    }
    let attributes = Attributes::read(api, device, split_version(version))?;
    let major = attributes.get(COMPUTE_CAPABILITY_MAJOR);
    let minor = attributes.get(COMPUTE_CAPABILITY_MINOR);
    let pci = decode_c_string(&bus_id).parse().ok();
    let mut info = DeviceInfo {
        backend: BackendKind::Cuda,
        ordinal,
        name: decode_c_string(&name),
        uuid: Uuid(uuid),
        pci,
        numa_node: pci.and_then(sysfs::read_numa_node),
        total_memory: memory as u64,
        processors: attributes.get(MULTIPROCESSOR_COUNT),
        target: format!("sm_{major}{minor}"),
        compute_capability: Some((major, minor)),
        driver_version: split_version(version),
        page_size: GPU_PAGE_SIZE,
        max_grid: [MAX_GRID_DIM_X, MAX_GRID_DIM_Y, MAX_GRID_DIM_Z].map(|a| attributes.get(a)),
        max_block: [MAX_BLOCK_DIM_X, MAX_BLOCK_DIM_Y, MAX_BLOCK_DIM_Z].map(|a| attributes.get(a)),
        write_ordering: match attributes.get(GPU_DIRECT_RDMA_WRITES_ORDERING) {
            CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES.. => WriteOrdering::AllDevices,
            CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER.. => WriteOrdering::Owner,
            _ => WriteOrdering::None,
        },
        flush_methods: get_flush_methods(api, &attributes),
        ..DeviceInfo::default()
    };
    add_capabilities(&mut info, &attributes, Features::new(api, &attributes));
    info.attributes = attributes.0;
    Ok(info)
}

fn get_flush_methods(api: &Api, attributes: &Attributes) -> FlushMethods {
    let options = attributes.get(GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    let mut methods = FlushMethods::empty();
    methods.set(
        FlushMethods::HOST,
        options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST != 0
            && api.cuFlushGPUDirectRDMAWrites.is_some(),
    );
    methods.set(
        FlushMethods::STREAM,
        options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_MEMOPS != 0
            && api.cuStreamBatchMemOp_v2.is_some(),
    );
    methods
}

fn add_capabilities(info: &mut DeviceInfo, attributes: &Attributes, features: Features) {
    let table = [
        (
            Capabilities::GPUDIRECT_RDMA,
            attributes.has(GPU_DIRECT_RDMA_SUPPORTED),
            "use a data-centre or workstation GPU; GeForce and most virtual GPUs do not support it",
        ),
        (
            Capabilities::DMA_BUF,
            features.dma_buf,
            "use NVIDIA's open kernel module on Linux 5.12 or newer, with a data-centre or \
             workstation GPU",
        ),
        (
            Capabilities::CPU_MAP,
            cpu_map::is_installed(features),
            cpu_map::REMEDY,
        ),
        (
            Capabilities::WRITE_ORDERING,
            info.write_ordering != WriteOrdering::None,
            "this is a hardware property; call wmb after a NIC has written GPU memory",
        ),
        (
            Capabilities::FLUSH,
            !info.flush_methods.is_empty(),
            "use a GPU with GPUDirect RDMA; a GPU with write ordering needs no flush",
        ),
        (
            Capabilities::SHARE,
            features.share,
            "use a GPU and driver with virtual memory management; a virtual GPU needs unified \
             memory enabled",
        ),
        (
            Capabilities::REGISTER,
            attributes.has(HOST_REGISTER_SUPPORTED)
                && attributes.has(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM),
            "allocate pinned host memory instead; registration requires a GPU that accesses \
             registered memory at its CPU address, which is not the case under WSL2",
        ),
        (
            Capabilities::RINGS,
            attributes.get(COMPUTE_CAPABILITY_MAJOR) >= 7
                && attributes.has(UNIFIED_ADDRESSING)
                && attributes.has(HOST_REGISTER_SUPPORTED)
                && attributes.has(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM),
            "use a GPU of compute capability 7.0 (Volta) or newer that can map host memory at the CPU's addresses",
        ),
        (
            Capabilities::PEER_MEMORY,
            attributes.has(GPU_DIRECT_RDMA_SUPPORTED)
                && is_peer_memory_module_loaded(Path::new(sysfs::SYSFS)),
            "install DOCA-OFED and run `modprobe nvidia-peermem`, on a GPU with GPUDirect RDMA; \
             a NIC that supports dma-buf does not need it",
        ),
    ];
    for (capability, is_supported, remedy) in table {
        if is_supported {
            info.capabilities |= capability;
        } else {
            info.missing.push(Missing {
                capability,
                remedy: remedy.into(),
            });
        }
    }
}

/// Whether `nvidia_peermem`, or its out-of-tree predecessor `nv_peer_mem`, is loaded.
fn is_peer_memory_module_loaded(sysfs: &Path) -> bool {
    ["nvidia_peermem", "nv_peer_mem"]
        .iter()
        .any(|name| sysfs.join("module").join(name).exists())
}

/// Returns [`Error::Unsupported`], with the remedy, if the GPU lacks `capability`.
pub(super) fn require_capability(
    info: &DeviceInfo,
    capability: Capabilities,
    operation: &str,
) -> Result<()> {
    match info
        .missing
        .iter()
        .find(|missing| missing.capability == capability)
    {
        Some(Missing { remedy, .. }) => Err(Error::Unsupported(format!(
            "{} cannot {operation}: {remedy}",
            info.name
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn peer_memory_module_is_detected_under_both_names() {
        for (module, expected) in [
            ("nvidia_peermem", true),
            ("nv_peer_mem", true),
            ("nvidia", false),
        ] {
            let sysfs = tempfile::tempdir().unwrap();
            std::fs::create_dir_all(sysfs.path().join("module").join(module)).unwrap();
            assert_eq!(
                super::is_peer_memory_module_loaded(sysfs.path()),
                expected,
                "{module}"
            );
        }
    }
}
