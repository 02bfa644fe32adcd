//! Allocation, registration, mapping and sharing of memory that the NIC, the CPU and the GPU can
//! all access.

mod allocator;
mod arena;
mod buffer;
mod cpu_map;
mod heap;
mod quarantine;
mod registration;
pub(crate) mod registry;
mod sharing;
mod size_class;

pub use allocator::MemoryStats;
pub(crate) use allocator::Shrinker;
pub use buffer::Buffer;
pub(crate) use buffer::{Block, check_range};
pub use cpu_map::CpuMap;
pub use heap::MemoryLimits;
pub use registration::{Registration, RegistrationError};
pub use registry::{Region, lookup};
pub use sharing::DmaBuf;

/// How a buffer's memory was obtained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Device memory, suballocated from an arena. It is the fastest kind to allocate and free.
    Pooled,
    /// Device memory in a separate driver allocation, which can be [shared](Buffer::share).
    Dedicated,
    /// Device memory from `cuMemAlloc`, which NICs can register through nvidia-peermem.
    Plain,
    /// Pinned host memory on the GPU's NUMA node, in huge pages if they are available.
    Host,
    /// Host memory that the caller owns and has registered.
    Registered,
    /// Device memory that another process shared.
    Imported,
}

impl Kind {
    /// Whether memory of this kind is host memory or device memory.
    pub fn location(self) -> Location {
        match self {
            Self::Host | Self::Registered => Location::Host,
            _ => Location::Device,
        }
    }
}

/// Host memory or device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Location {
    /// Pinned host memory, which the GPU accesses over PCIe.
    #[default]
    Host,
    /// The GPU's memory.
    Device,
}

impl Location {
    /// The default allocation kind for this location.
    pub fn kind(self) -> Kind {
        match self {
            Self::Host => Kind::Host,
            Self::Device => Kind::Pooled,
        }
    }
}
