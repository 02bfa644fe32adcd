//! Device enumeration, properties and capabilities.

use std::ffi::{c_char, c_int, c_void};

use gpudev::probe::{Capabilities, DeviceInfo, FlushMethods, WriteOrdering, probe};
use gpudev::{Device, Selector};

use crate::boundary::{
    Failure, Out, VersionedStruct, return_count, return_status, to_c_array, write_list,
};
use crate::device::{get_device, gpudev_device};

/// A NIC can read and write device memory.
pub const GPUDEV_CAP_GPUDIRECT_RDMA: u32 = 1;
/// Device memory can be exported as a dma-buf.
pub const GPUDEV_CAP_DMA_BUF: u32 = 2;
/// Device memory can be mapped for the CPU.
pub const GPUDEV_CAP_CPU_MAP: u32 = 4;
/// Running device code sees a NIC's writes in order, with no flush.
pub const GPUDEV_CAP_WRITE_ORDERING: u32 = 8;
/// A NIC's writes can be flushed.
pub const GPUDEV_CAP_FLUSH: u32 = 16;
/// Memory can be shared with another process.
pub const GPUDEV_CAP_SHARE: u32 = 32;
/// The caller's own memory can be registered.
pub const GPUDEV_CAP_REGISTER: u32 = 64;
/// Packet rings run.
pub const GPUDEV_CAP_RINGS: u32 = 128;
/// nvidia-peermem is loaded, so NICs can register GPUDEV_MEM_PLAIN.
pub const GPUDEV_CAP_PEER_MEMORY: u32 = 256;

const _: () = assert!(
    GPUDEV_CAP_GPUDIRECT_RDMA == Capabilities::GPUDIRECT_RDMA.bits()
        && GPUDEV_CAP_DMA_BUF == Capabilities::DMA_BUF.bits()
        && GPUDEV_CAP_CPU_MAP == Capabilities::CPU_MAP.bits()
        && GPUDEV_CAP_WRITE_ORDERING == Capabilities::WRITE_ORDERING.bits()
        && GPUDEV_CAP_FLUSH == Capabilities::FLUSH.bits()
        && GPUDEV_CAP_SHARE == Capabilities::SHARE.bits()
        && GPUDEV_CAP_REGISTER == Capabilities::REGISTER.bits()
        && GPUDEV_CAP_RINGS == Capabilities::RINGS.bits()
        && GPUDEV_CAP_PEER_MEMORY == Capabilities::PEER_MEMORY.bits()
        && (FlushMethods::HOST.bits() == 1 && FlushMethods::STREAM.bits() == 2)
        && WriteOrdering::AllDevices as u32 == 2
);

/// The properties of a device.
#[repr(C)]
pub struct gpudev_info {
    pub struct_size: usize,
    /// Unique among open devices, including children. 0 from gpudev_probe().
    pub id: u64,
    /// The parent's `id`, or 0. Set by gpudev_info_get() only.
    pub parent_id: u64,
    /// The driver's context, such as the CUcontext. Set by gpudev_info_get() only.
    pub context: *mut c_void,
    /// Bytes of device memory.
    pub total_memory: u64,
    /// The granularity in bytes with which a NIC or the CPU maps device memory.
    pub page_size: usize,
    /// GPUDEV_CAP_* flags.
    pub capabilities: u32,
    /// The number of SMs, compute units or CPU cores.
    pub processors: u32,
    /// The nearest NUMA node, or -1.
    pub numa_node: i32,
    /// The device's number within its backend, such as the CUDA ordinal.
    pub ordinal: u32,
    /// Major and minor. Zeros unless the device is an NVIDIA GPU.
    pub compute_capability: [u32; 2],
    /// Major and minor.
    pub driver_version: [u32; 2],
    /// The maximum number of blocks of a launch, in each dimension.
    pub max_grid: [u32; 3],
    /// The maximum number of threads of a block, in each dimension.
    pub max_block: [u32; 3],
    /// The scope in which a NIC's writes are ordered: 0 none, 1 this device, 2 all devices.
    pub write_ordering: u32,
    /// A mask of the ways to flush a NIC's writes: 1 from the host, 2 on a stream.
    pub flush_methods: u32,
    /// "cpu", "cuda" or "hsa".
    pub backend: [c_char; 16],
    pub name: [c_char; 256],
    /// The target architecture, such as "sm_90".
    pub target: [c_char; 64],
    pub uuid: [c_char; 48],
    /// Empty for the CPU device.
    pub pci: [c_char; 32],
}

// SAFETY: `repr(C)`, with `struct_size` first and only integers and a raw pointer after it.
unsafe impl VersionedStruct for gpudev_info {}

impl From<&DeviceInfo> for gpudev_info {
    fn from(info: &DeviceInfo) -> Self {
        Self {
            struct_size: size_of::<Self>(),
            id: 0,
            parent_id: 0,
            context: std::ptr::null_mut(),
            total_memory: info.total_memory,
            page_size: info.page_size,
            capabilities: info.capabilities.bits(),
            processors: info.processors,
            numa_node: info.numa_node.map_or(-1, |node| node as i32),
            ordinal: info.ordinal as u32,
            compute_capability: info.compute_capability.unwrap_or_default().into(),
            driver_version: info.driver_version.into(),
            max_grid: info.max_grid,
            max_block: info.max_block,
            write_ordering: info.write_ordering as u32,
            flush_methods: info.flush_methods.bits(),
            backend: to_c_array(&info.backend.to_string()),
            name: to_c_array(&info.name),
            target: to_c_array(&info.target),
            uuid: to_c_array(&info.uuid.to_string()),
            pci: to_c_array(
                &info
                    .pci
                    .map(|address| address.to_string())
                    .unwrap_or_default(),
            ),
        }
    }
}

/// A named device attribute from the driver.
#[repr(C)]
pub struct gpudev_attribute {
    pub name: [c_char; 64],
    pub value: i64,
}

/// Counts the GPUs, which exclude the CPU device. A GPU whose properties cannot be queried is
/// counted, and keeps its index.
///
/// @return The number of GPUs, which is 0 if no driver is installed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_count() -> c_int {
    return_count(|| Ok(probe().count()))
}

/// Queries the properties of a GPU without opening it.
///
/// @param index The index of the GPU, below gpudev_count().
/// @param info Receives the properties.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `info` is null.
/// - -ENODEV if there is no such GPU, or the query failed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_probe(index: usize, info: Out<gpudev_info>) -> c_int {
    return_status(|| match probe().indexed().find(|gpu| gpu.0 == index) {
        Some((_, found)) => info.fill(found.into()),
        // Opening it fails, with every backend's reason.
        None => info.fill(Device::open(Selector::Index(index))?.info().into()),
    })
}

/// Queries the properties of an open device.
///
/// @param device The device.
/// @param info Receives the properties.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_info_get(device: *mut gpudev_device, info: Out<gpudev_info>) -> c_int {
    return_status(|| {
        let device = &get_device(device)?.0;
        info.fill(gpudev_info {
            id: device.id().0,
            parent_id: device.parent().map_or(0, |parent| parent.id().0),
            context: device.context(),
            ..device.info().into()
        })
    })
}

/// Lists the driver's attributes of a device.
///
/// @param device The device.
/// @param attributes Receives up to `max_count` attributes.
/// @param max_count The length of `attributes`. It may be 0.
/// @return The total number of attributes, which may exceed `max_count`, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_attributes(
    device: *mut gpudev_device,
    attributes: Out<gpudev_attribute>,
    max_count: usize,
) -> c_int {
    return_count(|| {
        let device = get_device(device)?;
        let all = device.0.info().attributes.iter();
        write_list(
            attributes,
            max_count,
            all.map(|&(name, value)| gpudev_attribute {
                name: to_c_array(name),
                value,
            }),
        )
    })
}

/// Checks that a device has the given capabilities.
///
/// @param device The device.
/// @param capabilities A mask of GPUDEV_CAP_* flags.
/// @return 0 if the device has all of them, or a negative errno:
/// - -EINVAL if `device` is null.
/// - -EBADF if `device` is stale.
/// - -ENOTSUP if one is missing. The message says how to enable it.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_require(device: *mut gpudev_device, capabilities: u32) -> c_int {
    return_status(|| {
        let device = get_device(device)?;
        let info = device.0.info();
        let Some(absent) = (Capabilities::from_bits_retain(capabilities) - info.capabilities)
            .iter()
            .next()
        else {
            return Ok(());
        };
        let name = absent
            .iter_names()
            .next()
            .map_or("an unknown capability", |(name, _)| name);
        let missing = info
            .missing
            .iter()
            .find(|missing| missing.capability == absent);
        let remedy = missing.map_or("it cannot be enabled", |missing| &missing.remedy);
        Err(Failure::new(
            libc::ENOTSUP,
            format!("{} lacks {name}: {remedy}", info.name),
        ))
    })
}
