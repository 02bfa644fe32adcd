//! Copies and fills. Each address is resolved to the object that contains it, so that bounds and
//! ownership are checked as they are in Rust.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Arc;

use gpudev::compute::{Global, Place};
use gpudev::memory::lookup;
use gpudev::{Buffer, Device};

use crate::allocations::Allocations;
use crate::batch::BATCHES;
use crate::boundary::{Failure, In, Out, Result, return_status};
use crate::device::{DEVICES, get_device, gpudev_device};
use crate::flag::FLAGS;
use crate::module::find_global;
use crate::pool::POOLS;
use crate::stream::{STREAMS, gpudev_stream};

enum Backing {
    Allocation(Arc<Buffer>),
    /// The memory of a pool, a flag or a batch.
    Object(Range<u64>),
    Global(Global),
}

/// An address, as its backing object and an offset into it.
pub(crate) struct ResolvedAddress(Backing, usize);

impl ResolvedAddress {
    pub fn new(device: &Device, address: *const c_void) -> Result<Self> {
        let raw_address = address as u64;
        let unknown = || {
            let reason = format!("{address:p} is in no allocation, registration or global");
            Failure::new(libc::EFAULT, reason)
        };
        let Some(region) = lookup(raw_address) else {
            let global = find_global(raw_address).ok_or_else(unknown)?;
            let offset = (raw_address - global.address()) as usize;
            return Ok(Self(Backing::Global(global), offset));
        };
        let find_owner =
            || DEVICES.find(|other| (other.0.id() == region.owner).then(|| other.1.clone()));
        let owner = find_owner().unwrap_or_else(|| Allocations::new(device));
        if let Ok((buffer, offset)) = owner.find(raw_address) {
            return Ok(Self(Backing::Allocation(buffer), offset));
        }
        // Any other region is internal to the library, or has been freed and is quarantined.
        let object = find_object_range(raw_address).ok_or_else(unknown)?;
        if region.owner != device.id() {
            return Err(Failure::invalid(format!(
                "{address:p} is in a pool, flag or batch of another device"
            )));
        }
        let offset = (raw_address - object.start) as usize;
        Ok(Self(Backing::Object(object), offset))
    }

    pub fn to_place(&self) -> Place<'_> {
        let start = match &self.0 {
            Backing::Allocation(buffer) => Place::from(&**buffer),
            // SAFETY: `new` checked that the range belongs to this device, and the header requires
            // the caller to keep its object alive until the copy has run.
            Backing::Object(range) => unsafe {
                Place::raw(range.start, (range.end - range.start) as usize)
            },
            Backing::Global(global) => global.into(),
        };
        start.at(self.1)
    }
}

/// Returns the range of the pool, flag or batch array that contains `address`.
fn find_object_range(address: u64) -> Option<Range<u64>> {
    let range_if_contains = |start: u64, size: usize| {
        Some(start..start + size as u64).filter(|range| range.contains(&address))
    };
    POOLS
        .find(|pool| range_if_contains(pool.start() as u64, pool.size()))
        .or_else(|| {
            BATCHES.find(|batch| {
                [batch.0.data(), batch.0.bitmap(), batch.0.raw_summary()]
                    .iter()
                    .find_map(|part| range_if_contains(part.address(), part.size()))
            })
        })
        .or_else(|| FLAGS.find(|flag| range_if_contains(flag.0.address(), size_of::<u32>())))
}

/// Copies from ordinary host memory to known memory: an allocation, a registration, a pool, a flag,
/// a batch or a module's global. The copy is complete on return, and waits for no stream.
///
/// @param device The device.
/// @param destination An address in known memory.
/// @param source A host address.
/// @param size The size in bytes. If it is 0, the addresses are ignored.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if a range exceeds its allocation, or belongs to
///   another device.
/// - -EFAULT if an address is not in known memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_write(
    device: *mut gpudev_device,
    destination: *mut c_void,
    source: In<c_void>,
    size: usize,
) -> c_int {
    return_status(|| {
        let device = &get_device(device)?.0;
        if size == 0 {
            return Ok(());
        }
        Ok(device.write(
            ResolvedAddress::new(device, destination)?.to_place(),
            source.as_bytes(size)?,
        )?)
    })
}

/// Copies from known memory to ordinary host memory, as gpudev_write() does in the other direction.
///
/// @param device The device.
/// @param destination A host address.
/// @param source An address in known memory.
/// @param size The size in bytes. If it is 0, the addresses are ignored.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if a range exceeds its allocation, or belongs to
///   another device.
/// - -EFAULT if an address is not in known memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_read(
    device: *mut gpudev_device,
    mut destination: Out<c_void>,
    source: *const c_void,
    size: usize,
) -> c_int {
    return_status(|| {
        let device = &get_device(device)?.0;
        if size == 0 {
            return Ok(());
        }
        Ok(device.read(
            ResolvedAddress::new(device, source)?.to_place(),
            destination.as_bytes(size)?,
        )?)
    })
}

/// Copies between two ranges of known memory (see gpudev_write()), and waits for completion.
///
/// @param device The device.
/// @param destination An address in known memory.
/// @param source An address in known memory. The two ranges must not overlap.
/// @param size The size in bytes. If it is 0, the addresses are ignored.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if `device` is null; or if a range exceeds its allocation, or belongs to another
///   device.
/// - -EFAULT if an address is not in known memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_copy(
    device: *mut gpudev_device,
    destination: *mut c_void,
    source: *const c_void,
    size: usize,
) -> c_int {
    return_status(|| {
        let device = &get_device(device)?.0;
        if size == 0 {
            return Ok(());
        }
        let (destination, source) = (
            ResolvedAddress::new(device, destination)?,
            ResolvedAddress::new(device, source)?,
        );
        Ok(device.copy(destination.to_place(), source.to_place(), size)?)
    })
}

/// Sets every byte of a range of known memory (see gpudev_write()), and waits for completion.
///
/// @param device The device.
/// @param destination An address in known memory.
/// @param byte The value to store.
/// @param size The size in bytes. If it is 0, the addresses are ignored.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if `device` is null; or if a range exceeds its allocation, or belongs to another
///   device.
/// - -EFAULT if an address is not in known memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_fill(
    device: *mut gpudev_device,
    destination: *mut c_void,
    byte: u8,
    size: usize,
) -> c_int {
    return_status(|| {
        let device = &get_device(device)?.0;
        if size == 0 {
            return Ok(());
        }
        Ok(device.fill(
            ResolvedAddress::new(device, destination)?.to_place(),
            byte,
            size,
        )?)
    })
}

/// Copies from another device of any backend, and waits for completion. The copy is direct where
/// gpudev_enable_peer() succeeds, and is otherwise staged in host memory.
///
/// @param device The destination device.
/// @param destination An address in known memory of `device`.
/// @param peer The source device.
/// @param source An address in known memory of `peer`.
/// @param size The size in bytes. If it is 0, the addresses are ignored.
/// @return 0 on success, or a negative errno:
/// - -EBADF if a handle is stale.
/// - -EINVAL if a required pointer is null; or if a range exceeds its allocation, or belongs to
///   another device.
/// - -EFAULT if an address is not in known memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_copy_from_peer(
    device: *mut gpudev_device,
    destination: *mut c_void,
    peer: *mut gpudev_device,
    source: *const c_void,
    size: usize,
) -> c_int {
    return_status(|| {
        let (device, peer) = (&get_device(device)?.0, &get_device(peer)?.0);
        if size == 0 {
            return Ok(());
        }
        let (destination, source) = (
            ResolvedAddress::new(device, destination)?,
            ResolvedAddress::new(peer, source)?,
        );
        Ok(device.copy_from_peer(destination.to_place(), peer, source.to_place(), size)?)
    })
}

/// Lets the copies and kernels of a device access the memory of another.
///
/// @param device The device.
/// @param peer The device whose memory becomes accessible.
/// @return 0 on success, or if access was already enabled, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if a handle is stale.
/// - -ENOTSUP if there is no peer-to-peer path between the devices.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_enable_peer(
    device: *mut gpudev_device,
    peer: *mut gpudev_device,
) -> c_int {
    return_status(|| Ok(get_device(device)?.0.enable_peer(&get_device(peer)?.0)?))
}

/// Sets how many threads share one large gpudev_write() or gpudev_read().
///
/// @param device The device.
/// @param threads The number of threads, including the calling thread.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if `device` is null; or if `threads` is out of range.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_set_copy_threads(device: *mut gpudev_device, threads: usize) -> c_int {
    return_status(|| Ok(get_device(device)?.0.set_copy_threads(threads)?))
}

/// Queues gpudev_write() on a stream. A large write blocks until the stream has caught up.
///
/// @param stream The stream.
/// @param destination An address in known memory.
/// @param source A host address. The caller may reuse the memory on return.
/// @param size The size in bytes. If it is 0, the addresses are ignored.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `stream` is stale.
/// - -EINVAL if a required pointer is null; or if a range exceeds its allocation, or belongs to
///   another device.
/// - -EFAULT if an address is not in known memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_write(
    stream: *mut gpudev_stream,
    destination: *mut c_void,
    source: In<c_void>,
    size: usize,
) -> c_int {
    return_status(|| {
        let stream = &STREAMS.get(stream)?.0;
        if size == 0 {
            return Ok(());
        }
        Ok(stream.write(
            ResolvedAddress::new(stream.device(), destination)?.to_place(),
            source.as_bytes(size)?,
        )?)
    })
}

/// Waits for the work queued so far on a stream, then does gpudev_read().
///
/// @param stream The stream.
/// @param destination A host address.
/// @param source An address in known memory.
/// @param size The size in bytes. If it is 0, the addresses are ignored.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `stream` is stale.
/// - -EINVAL if a required pointer is null; or if a range exceeds its allocation, or belongs to
///   another device.
/// - -EFAULT if an address is not in known memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_read(
    stream: *mut gpudev_stream,
    mut destination: Out<c_void>,
    source: *const c_void,
    size: usize,
) -> c_int {
    return_status(|| {
        let stream = &STREAMS.get(stream)?.0;
        if size == 0 {
            return Ok(stream.synchronize()?);
        }
        Ok(stream.read(
            ResolvedAddress::new(stream.device(), source)?.to_place(),
            destination.as_bytes(size)?,
        )?)
    })
}

/// Queues gpudev_copy() on a stream. With GPUDEV_MEM_HOST on one side, this is a host transfer that
/// never blocks.
///
/// @param stream The stream.
/// @param destination An address in known memory.
/// @param source An address in known memory. The two ranges must not overlap.
/// @param size The size in bytes. If it is 0, the addresses are ignored.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `stream` is stale.
/// - -EINVAL if `stream` is null; or if a range exceeds its allocation, or belongs to another
///   device.
/// - -EFAULT if an address is not in known memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_copy(
    stream: *mut gpudev_stream,
    destination: *mut c_void,
    source: *const c_void,
    size: usize,
) -> c_int {
    return_status(|| {
        let stream = &STREAMS.get(stream)?.0;
        if size == 0 {
            return Ok(());
        }
        let (destination, source) = (
            ResolvedAddress::new(stream.device(), destination)?,
            ResolvedAddress::new(stream.device(), source)?,
        );
        Ok(stream.copy(destination.to_place(), source.to_place(), size)?)
    })
}

/// Queues gpudev_fill() on a stream.
///
/// @param stream The stream.
/// @param destination An address in known memory.
/// @param byte The value to store.
/// @param size The size in bytes. If it is 0, the addresses are ignored.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `stream` is stale.
/// - -EINVAL if `stream` is null; or if a range exceeds its allocation, or belongs to another
///   device.
/// - -EFAULT if an address is not in known memory.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_fill(
    stream: *mut gpudev_stream,
    destination: *mut c_void,
    byte: u8,
    size: usize,
) -> c_int {
    return_status(|| {
        let stream = &STREAMS.get(stream)?.0;
        if size == 0 {
            return Ok(());
        }
        Ok(stream.fill(
            ResolvedAddress::new(stream.device(), destination)?.to_place(),
            byte,
            size,
        )?)
    })
}
