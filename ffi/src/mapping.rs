//! CPU mappings, dma-buf exports and sharing between processes.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::{Arc, Weak};

use crate::per_process::PerProcess;
use gpudev::Buffer;

use crate::boundary::{Failure, Out, return_count, return_output, return_status};
use crate::device::{get_device, gpudev_device};
use crate::memory::find_whole_allocation;

/// The mapped addresses. An entry expires with its buffer, so a free need not update the table.
static MAPPINGS: PerProcess<MappingTable> = PerProcess::new();

#[derive(Default)]
struct MappingTable {
    buffers: BTreeMap<usize, Weak<Buffer>>,
    /// Expired entries are pruned whenever the table has doubled to this size.
    prune_threshold: usize,
}

impl MappingTable {
    fn insert(&mut self, address: usize, buffer: &Arc<Buffer>) {
        if self.buffers.len() >= self.prune_threshold {
            self.buffers.retain(|_, buffer| buffer.strong_count() > 0);
            self.prune_threshold = 2 * self.buffers.len();
        }
        self.buffers.insert(address, Arc::downgrade(buffer));
    }
}

/// Maps a range of an allocation for the CPU, until it is unmapped or freed. Device memory is
/// write-combined: follow writes with gpudev_wmb(), and expect a read to take a microsecond.
///
/// @param device The device.
/// @param memory The device address of the range.
/// @param size The size in bytes.
/// @param mapped Receives the CPU address, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if the range exceeds its allocation, or belongs to
///   another device.
/// - -ENOENT if `memory` is not allocated.
/// - -ENOTSUP if the device lacks GPUDEV_CAP_CPU_MAP. The message says what to install.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_cpu_map(
    device: *mut gpudev_device,
    memory: *mut c_void,
    size: usize,
    mapped: Out<*mut c_void>,
) -> c_int {
    return_output(mapped, || {
        let (buffer, offset) = get_device(device)?.1.find_range(memory as u64, size)?;
        let start = buffer.map_range(offset, size)?.as_ptr();
        MAPPINGS.with(|mapped| mapped.insert(memory.addr(), &buffer));
        Ok(start.cast())
    })
}

/// Removes a CPU mapping.
///
/// @param device The device.
/// @param memory The device address that was passed to gpudev_mem_cpu_map().
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if `device` is null; or if `memory` is not mapped.
/// - -ENOENT if `memory` is not allocated.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_cpu_unmap(device: *mut gpudev_device, memory: *mut c_void) -> c_int {
    return_status(|| {
        let (buffer, _) = get_device(device)?.1.find_range(memory as u64, 0)?;
        match MAPPINGS.with(|mapped| mapped.buffers.remove(&memory.addr())) {
            Some(mapped) if mapped.as_ptr() == Arc::as_ptr(&buffer) => Ok(()),
            _ => Err(Failure::invalid(format!("{memory:p} is not mapped"))),
        }
    })
}

/// Exports a range of an allocation as a dma-buf, for ibv_reg_dmabuf_mr().
///
/// @param device The device.
/// @param memory The device address of the range.
/// @param size The size in bytes.
/// @param offset Receives the offset of the range in the dma-buf.
/// @return A file descriptor that the caller closes, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if the range exceeds its allocation.
/// - -ENOENT if `memory` is not allocated.
/// - -ENOTSUP if the device lacks GPUDEV_CAP_DMA_BUF.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_dma_buf(
    device: *mut gpudev_device,
    memory: *mut c_void,
    size: usize,
    offset: Out<u64>,
) -> c_int {
    return_count(|| {
        let (buffer, start) = get_device(device)?.1.find(memory as u64)?;
        let export = buffer.dma_buf(start, size)?;
        offset.set(export.offset)?;
        Ok(export.fd.into_raw_fd() as usize)
    })
}

/// Exports a whole allocation for gpudev_mem_import() in another process.
///
/// @param device The device.
/// @param memory The start of a GPUDEV_MEM_DEDICATED allocation.
/// @return A file descriptor that the caller closes, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if `device` is null; or if `memory` is not the start of such an allocation.
/// - -ENOENT if `memory` is not allocated.
/// - -ENOTSUP if the device lacks GPUDEV_CAP_SHARE.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_share(device: *mut gpudev_device, memory: *mut c_void) -> c_int {
    return_count(|| {
        let buffer = find_whole_allocation(&get_device(device)?.0, memory)?;
        Ok(buffer.share()?.into_raw_fd() as usize)
    })
}

/// Maps an allocation that gpudev_mem_share() exported. Release it with gpudev_mem_free().
///
/// @param device The device.
/// @param fd The exported file descriptor, which the caller still owns.
/// @param size The size of the exported allocation in bytes.
/// @param memory Receives the address, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale; or if `fd` is negative.
/// - -ENOTSUP if the device lacks GPUDEV_CAP_SHARE.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_mem_import(
    device: *mut gpudev_device,
    fd: c_int,
    size: usize,
    memory: Out<*mut c_void>,
) -> c_int {
    return_output(memory, || {
        let gpudev_device(device, allocations) = &*get_device(device)?;
        if fd < 0 {
            return Err(Failure::new(
                libc::EBADF,
                format!("invalid file descriptor: fd={fd}"),
            ));
        }
        // SAFETY: `fd` is not negative, and the caller keeps it open during the call.
        let buffer = device.import(unsafe { BorrowedFd::borrow_raw(fd) }, size)?;
        Ok(allocations.insert(buffer)? as _)
    })
}

#[cfg(test)]
mod tests {
    use gpudev::{Device, Selector};

    use super::*;

    #[test]
    fn expired_mappings_are_pruned_when_the_table_doubles() {
        const LIVE: usize = 64;
        let device = Device::open(Selector::Cpu).unwrap();
        let new = || Arc::new(device.alloc(1).unwrap());
        let (kept, mut mapped) = (new(), MappingTable::default());
        (0..LIVE).for_each(|address| mapped.insert(address, &kept));
        let sizes = (LIVE..10 * LIVE).map(|address| {
            mapped.insert(address, &new());
            mapped.buffers.len()
        });
        assert_eq!(sizes.max(), Some(2 * LIVE));
    }
}
