//! Allocation, registration and memory statistics. C identifies memory by its address.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use gpudev::memory::{MemoryLimits, Region, lookup};
use gpudev::{Buffer, Device, Error, Kind, Location};

use crate::allocations::Allocations;
use crate::boundary::{
    Failure, In, Out, Result, VersionedStruct, decode_constant, decode_timeout, or_default,
    return_count, return_output, return_status,
};
use crate::device::{get_device, gpudev_device};

/// Device memory, suballocated from an arena. The fastest to allocate and free.
pub const GPUDEV_MEM_POOLED: u32 = 0;
/// Device memory in an allocation of its own, for gpudev_mem_share().
pub const GPUDEV_MEM_DEDICATED: u32 = 1;
/// Device memory that NICs can register through nvidia-peermem.
pub const GPUDEV_MEM_PLAIN: u32 = 2;
/// Pinned host memory, which the CPU uses at the same address.
pub const GPUDEV_MEM_HOST: u32 = 3;
/// From gpudev_mem_register().
pub const GPUDEV_MEM_REGISTERED: u32 = 4;
/// From gpudev_mem_import().
pub const GPUDEV_MEM_IMPORTED: u32 = 5;

const KINDS: &[(u32, Kind)] = &[
    (GPUDEV_MEM_POOLED, Kind::Pooled),
    (GPUDEV_MEM_DEDICATED, Kind::Dedicated),
    (GPUDEV_MEM_PLAIN, Kind::Plain),
    (GPUDEV_MEM_HOST, Kind::Host),
    (GPUDEV_MEM_REGISTERED, Kind::Registered),
    (GPUDEV_MEM_IMPORTED, Kind::Imported),
];

/// A location: pinned host memory.
pub const GPUDEV_ON_HOST: u32 = 0;
/// A location: the device's own memory.
pub const GPUDEV_ON_DEVICE: u32 = 1;

pub(crate) fn decode_location(constant: u32) -> Result<Location> {
    decode_constant(
        "location",
        constant,
        &[
            (GPUDEV_ON_HOST, Location::Host),
            (GPUDEV_ON_DEVICE, Location::Device),
        ],
    )
}

pub(crate) fn find_whole_allocation(device: &Device, start: *mut c_void) -> Result<Arc<Buffer>> {
    match Allocations::new(device).find(start as u64)? {
        (buffer, 0) => Ok(buffer),
        _ => Err(Failure::invalid(format!(
            "{start:p} is not the start of its allocation"
        ))),
    }
}

/// A live allocation or registration.
#[repr(C)]
pub struct gpudev_region {
    pub struct_size: usize,
    pub start: *mut c_void,
    /// The requested size in bytes.
    pub size: usize,
    /// The `id` of the device that owns it.
    pub owner: u64,
    /// GPUDEV_MEM_*.
    pub kind: u64,
}

impl From<Region> for gpudev_region {
    fn from(region: Region) -> Self {
        Self {
            struct_size: size_of::<Self>(),
            start: region.start as _,
            size: region.size,
            owner: region.owner.0,
            kind: KINDS
                .iter()
                .find(|kind| kind.1 == region.kind)
                .map_or(u64::MAX, |kind| kind.0.into()),
        }
    }
}

/// The memory statistics of a device. Sizes are in bytes.
#[repr(C)]
pub struct gpudev_mem_stats {
    pub struct_size: usize,
    /// How many allocations and registrations are alive, the library's own included.
    pub live_regions: usize,
    pub device_in_use: usize,
    pub host_in_use: usize,
    pub registered: usize,
    /// Reserved from the driver.
    pub device_reserved: usize,
    pub host_reserved: usize,
    /// Of the reserved bytes, those in empty arenas.
    pub cached: usize,
    /// Of the reserved bytes, those freed and waiting for earlier GPU work.
    pub quarantined: usize,
    /// Device memory that no process has allocated.
    pub device_free: u64,
}

/// Limits on the freed memory that a device retains. Since 0 selects the default, use 1 for the
/// minimum.
#[repr(C)]
pub struct gpudev_mem_limits {
    pub struct_size: usize,
    /// Bytes of empty arenas kept for reuse. 256 MiB by default.
    pub cached: usize,
    /// Bytes that may wait for earlier GPU work before an allocation waits too. 1 GiB by default.
    pub quarantined: usize,
    /// How long that allocation, or a trim, waits before it fails. 10 s by default.
    pub wait_us: i64,
}

// SAFETY: `repr(C)`, with `struct_size` first and only integers and a raw pointer after it.
unsafe impl VersionedStruct for gpudev_region {}
// SAFETY: `repr(C)`, with `struct_size` first and only integers after it.
unsafe impl VersionedStruct for gpudev_mem_stats {}
// SAFETY: `repr(C)`, with `struct_size` first and only integers after it.
unsafe impl VersionedStruct for gpudev_mem_limits {}

/// Allocates uninitialized memory.
///
/// @param device The device.
/// @param kind GPUDEV_MEM_POOLED, GPUDEV_MEM_DEDICATED, GPUDEV_MEM_PLAIN or GPUDEV_MEM_HOST.
/// @param size The size in bytes.
/// @param align 0 or a power of two. The result is aligned to at least 256 bytes.
/// @param memory Receives the address, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if `kind` or `align` is invalid, or `size` is 0 or
///   overflows.
/// - -ENOMEM if there is not enough memory.
/// - -ENOTSUP if the device does not support `kind`.
/// - -ETIMEDOUT if quarantined memory was not released within `wait_us` of gpudev_mem_limits.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_alloc(
    device: *mut gpudev_device,
    kind: u32,
    size: usize,
    align: usize,
    memory: Out<*mut c_void>,
) -> c_int {
    return_output(memory, || {
        let gpudev_device(device, allocations) = &*get_device(device)?;
        let buffer = device.allocate(
            decode_constant("memory kind", kind, KINDS)?,
            size,
            align.max(1),
        )?;
        Ok(allocations.insert(buffer)? as _)
    })
}

/// Frees an allocation or an import, and removes its CPU mappings. The memory is not reused until
/// GPU work queued before this call has completed. First collect any packets in it from their
/// rings.
///
/// @param device The device.
/// @param memory The start of the allocation, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if `device` is null; or if `memory` is an interior address, a registration, or belongs
///   to another device.
/// - -ENOENT if `memory` is not allocated.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_free(device: *mut gpudev_device, memory: *mut c_void) -> c_int {
    return_status(|| {
        let allocations = &get_device(device)?.1;
        if !memory.is_null() {
            allocations.remove(memory as u64, false)?;
        }
        Ok(())
    })
}

/// Makes exactly the given range of host memory accessible to the device, at the same address.
/// Registered ranges may share a page.
///
/// @param device The device.
/// @param start The start of writable memory that stays mapped until it is unregistered.
/// @param size The size in bytes.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if `device` is null; or if the range is empty, overflows or is not writable.
/// - -EEXIST if the range overlaps an allocation or a registration.
/// - -ENOTSUP if the device lacks GPUDEV_CAP_REGISTER, or cannot access the range at `start`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_register(
    device: *mut gpudev_device,
    start: *mut c_void,
    size: usize,
) -> c_int {
    return_status(|| {
        let gpudev_device(device, allocations) = &*get_device(device)?;
        // SAFETY: the header requires the range to be writable, and mapped until it is
        // unregistered.
        let buffer = unsafe { device.register_raw(start.cast(), size) }?;
        // C has only `start` to pass to a kernel, so the device must accept that address.
        if buffer.address() != start as u64 {
            return Err(Error::Unsupported(format!(
                "{} cannot access registered memory at its CPU address {start:p}: allocate \
                 GPUDEV_MEM_HOST memory instead",
                device.info().name
            ))
            .into());
        }
        allocations.insert(buffer)?;
        Ok(())
    })
}

/// Unregisters host memory. Like the driver, it waits for running kernels. First collect any
/// packets in the range, or stop their ring.
///
/// @param device The device.
/// @param start The address that was passed to gpudev_mem_register().
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if `device` is null; or if `start` is an interior address, an allocation, or belongs
///   to another device.
/// - -ENOENT if `start` is not registered.
/// - -EBUSY if the range is the state of a function or a gather, or another thread's call is using
///   it. It stays registered.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_unregister(device: *mut gpudev_device, start: *mut c_void) -> c_int {
    return_status(|| Ok(get_device(device)?.1.remove(start as u64, true).map(drop)?))
}

/// Finds the allocation or registration, of any device, that contains an address.
///
/// @param address Any address.
/// @param region Receives the region.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `region` is null.
/// - -ENOENT if no region contains `address`.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_lookup(address: *const c_void, region: Out<gpudev_region>) -> c_int {
    return_status(|| {
        let found = lookup(address as u64)
            .ok_or_else(|| Error::NotFound(format!("no region holds {address:p}")))?;
        region.fill(found.into())
    })
}

/// The callback of gpudev_mem_regions(). It may call this library.
pub type gpudev_region_fn =
    Option<unsafe extern "C" fn(region: *const gpudev_region, user: *mut c_void)>;

/// Lists the live regions of a device. Just before gpudev_close(), these are the leaks.
///
/// @param device The device.
/// @param visit Called once for each region.
/// @param user Passed to `visit`.
/// @return The number of regions, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_regions(
    device: *mut gpudev_device,
    visit: gpudev_region_fn,
    user: *mut c_void,
) -> c_int {
    return_count(|| {
        let visit = visit.ok_or_else(|| Failure::invalid("the callback is null"))?;
        let regions = get_device(device)?.0.regions();
        // SAFETY: the caller passed `visit` with `user`, and the region outlives the call.
        regions
            .iter()
            .for_each(|&region| unsafe { visit(&region.into(), user) });
        Ok(regions.len())
    })
}

/// Reads the memory statistics of a device. It visits every block, so keep it off the fast path.
///
/// @param device The device.
/// @param stats Receives the statistics.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_stats_get(
    device: *mut gpudev_device,
    stats: Out<gpudev_mem_stats>,
) -> c_int {
    return_status(|| {
        let device = &get_device(device)?.0;
        let current = device.memory_stats()?;
        stats.fill(gpudev_mem_stats {
            struct_size: 0,
            live_regions: current.live_regions,
            device_in_use: current.device_in_use,
            host_in_use: current.host_in_use,
            registered: current.registered,
            device_reserved: current.device_reserved,
            host_reserved: current.host_reserved,
            cached: current.cached,
            quarantined: current.quarantined,
            device_free: device.free_memory()?,
        })
    })
}

/// Sets how much freed memory the device may retain.
///
/// @param device The device.
/// @param limits The limits, or null for the defaults.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
/// - -E2BIG if a setting is newer than the library.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_limits_set(
    device: *mut gpudev_device,
    limits: In<gpudev_mem_limits>,
) -> c_int {
    return_status(|| {
        let (limits, default) = (limits.read_config()?, MemoryLimits::default());
        Ok(get_device(device)?.0.set_memory_limits(MemoryLimits {
            cached: or_default(limits.cached, default.cached),
            quarantined: or_default(limits.quarantined, default.quarantined),
            wait: or_default(decode_timeout(limits.wait_us), default.wait),
        })?)
    })
}

/// Releases all unused memory to the driver.
///
/// @param device The device.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `device` is null.
/// - -EBADF if `device` is stale.
/// - -ETIMEDOUT if quarantined memory was not released within `wait_us` of gpudev_mem_limits.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_trim(device: *mut gpudev_device) -> c_int {
    return_status(|| Ok(get_device(device)?.0.trim()?))
}
