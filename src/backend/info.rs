//! The properties and capabilities of a device.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// The driver stack behind a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// The CPU device: threads and host memory.
    #[default]
    Cpu,
    /// NVIDIA's CUDA driver.
    Cuda,
    /// AMD's HSA runtime.
    Hsa,
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Hsa => "hsa",
        })
    }
}

/// A device's identity, limits and capabilities.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The driver stack.
    pub backend: BackendKind,
    /// The device's ordinal within its backend, such as the CUDA ordinal.
    pub ordinal: usize,
    /// The product name.
    pub name: String,
    /// The identifier that is stable across reboots and changes of `CUDA_VISIBLE_DEVICES`.
    pub uuid: Uuid,
    /// The PCI address.
    pub pci: Option<PciAddress>,
    /// The NUMA node that the device is attached to.
    pub numa_node: Option<u32>,
    /// The size of device memory in bytes.
    pub total_memory: u64,
    /// The number of streaming multiprocessors (SMs), compute units or CPU cores.
    pub processors: u32,
    /// The compilation target, such as `sm_90` or `gfx942:sramecc+:xnack-`.
    pub target: String,
    /// The CUDA compute capability, as major and minor version.
    pub compute_capability: Option<(u32, u32)>,
    /// The major and minor version of the driver's API.
    pub driver_version: (u32, u32),
    /// The page size in bytes with which a NIC or the CPU maps device memory.
    pub page_size: usize,
    /// The maximum number of blocks in a launch, for each dimension.
    pub max_grid: [u32; 3],
    /// The maximum number of threads in a block, for each dimension.
    pub max_block: [u32; 3],
    /// The capabilities that the device has.
    pub capabilities: Capabilities,
    /// The capabilities that it lacks, each with a hint on how to enable it.
    pub missing: Vec<Missing>,
    /// The scope in which a NIC's writes to device memory are ordered.
    pub write_ordering: WriteOrdering,
    /// The supported methods of flushing a NIC's writes.
    pub flush_methods: FlushMethods,
    /// The driver's other attributes, by name, for display.
    pub attributes: Vec<(&'static str, i64)>,
}

bitflags::bitflags! {
    /// The optional features of a device.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// A NIC can read and write device memory.
        const GPUDIRECT_RDMA = 1;
        /// Device memory can be exported as a dma-buf.
        const DMA_BUF = 1 << 1;
        /// A method of mapping device memory into the CPU's address space is installed.
        const CPU_MAP = 1 << 2;
        /// Running device code sees a NIC's writes in order, with no flush.
        const WRITE_ORDERING = 1 << 3;
        /// A NIC's writes can be flushed.
        const FLUSH = 1 << 4;
        /// A buffer can be shared with another process.
        const SHARE = 1 << 5;
        /// The caller's own memory can be registered.
        const REGISTER = 1 << 6;
        /// Packet rings are supported.
        const RINGS = 1 << 7;
        /// nvidia-peermem or nv_peer_mem is loaded, so `ibv_reg_mr` accepts plain allocations.
        const PEER_MEMORY = 1 << 8;
    }
}

/// A capability that a device lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Missing {
    /// The missing flag. Exactly one bit is set.
    pub capability: Capabilities,
    /// A hint on how to enable the capability.
    pub remedy: String,
}

/// The scope in which a NIC's writes to device memory are observed in order without a flush.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteOrdering {
    /// No ordering is guaranteed.
    #[default]
    None,
    /// The device that owns the memory.
    Owner,
    /// Every device.
    AllDevices,
}

bitflags::bitflags! {
    /// The methods of flushing a NIC's writes to device memory.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct FlushMethods: u32 {
        /// A driver call on the host.
        const HOST = 1;
        /// A memory operation on a stream.
        const STREAM = 1 << 1;
    }
}

/// A PCI address, written `0000:3b:00.0`. The domain is optional.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PciAddress {
    /// The domain, or segment.
    pub domain: u32,
    /// The bus number.
    pub bus: u8,
    /// The device number.
    pub device: u8,
    /// The function number.
    pub function: u8,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            domain,
            bus,
            device,
            function,
        } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (path, function) = text.split_once('.')?;
            let mut parts = path.rsplitn(3, ':');
            Some(Self {
                function: u8::from_str_radix(function, 16).ok()?,
                device: u8::from_str_radix(parts.next()?, 16).ok()?,
                bus: u8::from_str_radix(parts.next()?, 16).ok()?,
                domain: u32::from_str_radix(parts.next().unwrap_or("0"), 16).ok()?,
            })
        };
        parse().ok_or_else(|| Error::InvalidArgument(format!("{text:?} is not a PCI address")))
    }
}

/// A device's UUID, written as `nvidia-smi` does: `GPU-` and 32 hexadecimal digits in groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Uuid(pub [u8; 16]);

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        for (index, byte) in self.0.iter().enumerate() {
            let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) {
                "-"
            } else {
                ""
            };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

impl FromStr for Uuid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let digits = text
            .trim_start_matches("GPU-")
            .trim_start_matches("MIG-")
            .replace('-', "");
        u128::from_str_radix(&digits, 16)
            .ok()
            .filter(|_| digits.len() == 32)
            .map(|value| Self(value.to_be_bytes()))
            .ok_or_else(|| Error::InvalidArgument(format!("{text:?} is not a UUID")))
    }
}
