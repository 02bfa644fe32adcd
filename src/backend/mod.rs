//! The traits that a backend implements. Arenas, the registry, argument validation and the ring are
//! implemented once, on top of these traits.
//!
//! Every object keeps the device state that it needs alive, releases its resource when dropped, and
//! does nothing when dropped in a forked child. All addresses are device addresses.
#![allow(unsafe_code)]

pub(crate) mod cpu;
pub(crate) mod cuda;
mod execution;
pub(crate) mod host_pages;
pub(crate) mod hsa;
pub(crate) mod info;
mod leases;
pub(crate) mod sysfs;

use std::any::Any;
use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

pub(crate) use execution::ExecutionModel;
pub(crate) use leases::{Lease, Leases};

use self::info::{BackendKind, DeviceInfo, FlushMethods};
use crate::{Error, Result};

/// The entry points of one vendor's backend.
pub(crate) struct Driver {
    pub kind: BackendKind,
    /// Returns each GPU's properties or query error, by ordinal. Fails if there is no GPU at all.
    pub probe: fn() -> Result<Vec<Result<DeviceInfo>>>,
    /// Opens a device that `probe` listed.
    pub open: fn(DeviceInfo) -> Result<Arc<dyn Backend>>,
}

pub(crate) const DRIVERS: [Driver; 2] = [cuda::DRIVER, hsa::DRIVER];

/// The kind of memory that an allocation requests from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// Device memory to suballocate. Releasing it should not wait for kernels.
    Arena,
    /// Device memory that [`Memory::share`] can export to another process.
    Dedicated,
    /// Device memory from the driver's legacy allocator, which every NIC driver can pin.
    Plain,
    /// Pinned host memory on the device's NUMA node.
    Host,
}

/// One open device.
pub(crate) trait Backend: Any + Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// Returns how the device runs kernels.
    fn execution_model(&self) -> ExecutionModel {
        ExecutionModel::for_gpu(self.info().processors)
    }

    /// The leases of this GPU's persistent kernels. A backend calls [`Leases::request_preemption`]
    /// before each driver call that waits for all kernels.
    fn leases(&self) -> &Arc<Leases>;

    /// The driver's handle for the context, or null.
    fn context(&self) -> *mut c_void {
        std::ptr::null_mut()
    }

    /// Creates a backend for the same device that uses the caller's context.
    ///
    /// # Safety
    /// `context` is a context of this driver that outlives the result and all objects created from
    /// it.
    unsafe fn create_child(&self, context: *mut c_void) -> Result<Arc<dyn Backend>>;

    /// Returns the number of unallocated bytes of device memory.
    fn free_memory(&self) -> Result<u64>;

    /// Returns the allocation granularity, a power of two. Sizes passed to `allocate` and the
    /// addresses that it returns are multiples of it.
    fn get_granularity(&self, source: Source) -> usize;

    /// Returns the memory nearest to the device in which a running kernel and the CPU see each
    /// other's writes.
    fn get_coherent_source(&self) -> Source {
        Source::Arena
    }

    fn allocate(&self, source: Source, size: usize) -> Result<Box<dyn Memory>>;

    /// Pins exactly this range of the caller's memory.
    ///
    /// # Safety
    /// The range stays mapped until the result is dropped.
    unsafe fn register(&self, start: *mut u8, size: usize) -> Result<Box<dyn Memory>>;

    /// Maps an allocation of `size` bytes that another process exported with [`Memory::share`].
    fn import(&self, _fd: BorrowedFd<'_>, _size: usize) -> Result<Box<dyn Memory>> {
        Err(unsupported("sharing memory between processes"))
    }

    /// Makes a NIC's completed writes visible to running device code. `method` has one bit set.
    fn flush_remote_writes(&self, method: FlushMethods) -> Result<()>;

    /// Records an event that completes after all work queued so far in this context, including
    /// other libraries' work. Blocks if the driver cannot record such an event.
    fn record_context_event(&self) -> Result<Box<dyn Event>>;

    /// Waits for all work queued so far in this context, including other libraries' work.
    fn synchronize(&self) -> Result<()>;

    /// Creates a stream that does not synchronize with the default stream.
    fn create_stream(&self, priority: Priority) -> Result<Box<dyn Stream>>;

    /// Wraps the caller's stream, and never destroys it.
    ///
    /// # Safety
    /// `handle` is a stream of this context that outlives the result.
    unsafe fn borrow_stream(&self, _handle: *mut c_void) -> Result<Box<dyn Stream>> {
        Err(unsupported("external streams"))
    }

    /// Creates an event, which is complete until it is first recorded.
    fn create_event(&self) -> Result<Box<dyn Event>>;

    /// Loads code eagerly, so that no later launch waits for other kernels.
    ///
    /// # Safety
    /// An image is well formed: drivers do not validate it.
    unsafe fn load_module(&self, code: Code<'_>) -> Result<Box<dyn Module>>;

    /// Enables access from this device to `peer`'s memory. Succeeds if it is already enabled.
    fn enable_peer(&self, _peer: &dyn Backend) -> Result<()> {
        Err(unsupported("peer access"))
    }

    fn limit(&self, _limit: Limit) -> Result<usize> {
        Err(unsupported("stack and heap limits"))
    }

    fn set_limit(&self, _limit: Limit, _bytes: usize) -> Result<()> {
        Err(unsupported("stack and heap limits"))
    }
}

/// One allocation, registration or import.
pub(crate) trait Memory: Send + Sync {
    fn address(&self) -> u64;

    /// Returns the CPU address of the first byte. The first call maps the whole allocation, which
    /// stays mapped until it is dropped.
    fn map(&self) -> Result<*mut u8>;

    /// Exports a range whose offset and size are multiples of the host's page size. Returns the
    /// dma-buf and the offset of the range in it.
    fn dma_buf(&self, _offset: usize, _size: usize) -> Result<(OwnedFd, u64)> {
        Err(unsupported("dma-buf export of this memory"))
    }

    /// Exports a whole [`Source::Dedicated`] allocation as a file descriptor.
    fn share(&self) -> Result<OwnedFd> {
        Err(unsupported("sharing this memory between processes"))
    }

    /// Whether dropping this waits for every running kernel, including other libraries' kernels.
    fn is_release_blocking(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    Normal,
    Highest,
}

/// A resource limit that applies to all kernels of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// Bytes of stack for each thread.
    Stack,
    /// Bytes of heap for `malloc` in device code.
    Heap,
}

/// A queue of work that runs in order. Dropping it does not wait, and the work still runs.
///
/// The unsafe methods require their memory and kernel to stay valid until the work has run. After a
/// fault in device code, every method returns [`Error::Faulted`].
pub(crate) trait Stream: Send + Sync {
    /// The driver's handle, or null.
    fn handle(&self) -> *mut c_void {
        std::ptr::null_mut()
    }

    /// Copies between two non-overlapping ranges that are accessible to this device.
    unsafe fn copy(&self, destination: u64, source: u64, size: usize) -> Result<()>;

    unsafe fn fill(&self, destination: u64, byte: u8, size: usize) -> Result<()>;

    /// `arguments` holds the bytes of each explicit argument, and is copied before returning.
    /// The caller has checked their sizes, the kernel's device, and the grid against
    /// [`DeviceInfo`] and [`Kernel::max_threads`].
    unsafe fn launch(&self, kernel: &dyn Kernel, grid: Grid, arguments: &[&[u8]]) -> Result<()>;

    /// Stores `value` after earlier work, and after that work's writes are visible.
    unsafe fn write_word(&self, _address: u64, _value: u32) -> Result<()> {
        Err(unsupported("stream memory operations"))
    }

    fn record(&self, event: &dyn Event) -> Result<()>;

    /// Delays later work until the event's most recent recording completes.
    fn wait(&self, event: &dyn Event) -> Result<()>;

    fn is_idle(&self) -> Result<bool>;

    fn synchronize(&self) -> Result<()>;
}

/// A completion marker in a stream.
pub(crate) trait Event: Any + Send + Sync {
    fn is_complete(&self) -> Result<bool>;

    fn synchronize(&self) -> Result<()>;
}

/// A kernel of the CPU device. It is called once for each block, with the block index and the
/// launch's arguments. A panic faults the device.
pub(crate) type HostKernel = Arc<dyn Fn(u32, &[Vec<u8>]) + Send + Sync>;

pub(crate) enum Code<'a> {
    /// One complete image. PTX need not end in a NUL.
    Image(&'a [u8]),
    /// PTX texts to link into one module.
    Linked(&'a [&'a str]),
    /// For the CPU device: a module with one kernel, which every name resolves to.
    Host(HostKernel),
}

/// Loaded code.
pub(crate) trait Module: Send + Sync {
    /// The kernel keeps the module loaded.
    fn kernel(&self, name: &str) -> Result<Box<dyn Kernel>>;

    /// Returns the address and size of a global variable.
    fn global(&self, name: &str) -> Result<(u64, usize)>;
}

pub(crate) trait Kernel: Any + Send + Sync {
    /// The maximum number of threads in a block, given the kernel's register usage.
    fn max_threads(&self) -> u32;
}

/// The dimensions of a kernel launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Blocks in each dimension.
    pub blocks: [u32; 3],
    /// Threads of a block in each dimension.
    pub threads: [u32; 3],
    /// Bytes of dynamic shared memory for each block.
    pub shared_bytes: u32,
}

impl Grid {
    /// Creates a one-dimensional grid with no dynamic shared memory.
    pub const fn linear(blocks: u32, threads: u32) -> Self {
        Self {
            blocks: [blocks, 1, 1],
            threads: [threads, 1, 1],
            shared_bytes: 0,
        }
    }
}

pub(crate) fn unsupported(feature: &str) -> Error {
    Error::Unsupported(format!("this device does not support {feature}"))
}

/// Recovers a backend's own type from an event, kernel or peer that was passed back to it.
pub(crate) fn downcast_object<T: Any>(object: &dyn Any) -> Result<&T> {
    object.downcast_ref().ok_or_else(|| {
        Error::InvalidArgument("the object belongs to a device of another backend".into())
    })
}
