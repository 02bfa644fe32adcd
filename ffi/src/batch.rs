//! Batches: the arrays that a gather fills.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use gpudev::batch::Batch;

use crate::boundary::{Out, VersionedStruct, return_count, return_status};
use crate::handle::Table;

/// One array of a gather, borrowed by the stream that requested it.
pub struct gpudev_batch(pub(crate) Batch);

pub(crate) static BATCHES: Table<gpudev_batch> = Table::new("batch");

/// The device addresses of a batch.
#[repr(C)]
pub struct gpudev_batch_layout {
    pub struct_size: usize,
    /// The index of this batch in its gather, from 0.
    pub number: u64,
    /// The contiguous payloads, aligned to 256 bytes. Missing payloads are zeros.
    pub data: *mut c_void,
    pub data_size: usize,
    /// Bit `i % 32` of word `i / 32` is set if payload `i` arrived.
    pub bitmap: *mut u32,
    pub bitmap_size: usize,
    /// For kernels: `struct { uint64_t first; uint32_t present, flags; }`. Flag 1 says that
    /// `first` is valid, and flag 2 marks a restart.
    pub summary: *mut c_void,
}

/// The contents of a completed batch.
#[repr(C)]
pub struct gpudev_batch_summary {
    pub struct_size: usize,
    /// The sequence number of payload 0.
    pub first: u64,
    /// How many payloads arrived.
    pub present: usize,
    /// 0 if the batch timed out before any packet arrived. `first` is then invalid.
    pub is_numbered: u32,
    /// 1 if its sequence numbers do not continue those of the previous numbered batch.
    pub is_restart: u32,
}

// SAFETY: `repr(C)`, with `struct_size` first and only integers and raw pointers after it.
unsafe impl VersionedStruct for gpudev_batch_layout {}
// SAFETY: `repr(C)`, with `struct_size` first and only integers after it.
unsafe impl VersionedStruct for gpudev_batch_summary {}

/// Gets the device addresses of a batch, without blocking.
///
/// @param batch The batch.
/// @param layout Receives the addresses and sizes.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `batch` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_batch_layout_get(
    batch: *mut gpudev_batch,
    layout: Out<gpudev_batch_layout>,
) -> c_int {
    return_status(|| {
        let batch = &BATCHES.get(batch)?.0;
        layout.fill(gpudev_batch_layout {
            struct_size: 0,
            number: batch.number(),
            data: batch.data().address() as _,
            data_size: batch.data().size(),
            bitmap: batch.bitmap().address() as _,
            bitmap_size: batch.bitmap().size(),
            summary: batch.raw_summary().address() as _,
        })
    })
}

/// Tests whether a batch is complete, without blocking.
///
/// @param batch The batch.
/// @return 1 if it is, 0 if it is not, or a negative errno:
/// - -EINVAL if `batch` is null.
/// - -EBADF if `batch` is stale.
/// - -ENOTRECOVERABLE if device code has crashed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_batch_is_ready(batch: *mut gpudev_batch) -> c_int {
    return_count(|| Ok(BATCHES.get(batch)?.0.is_ready()?.into()))
}

/// Blocks until a batch is complete.
///
/// @param batch The batch.
/// @param summary Receives the batch's first sequence number and payload count.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `batch` is stale.
/// - -ENOTRECOVERABLE if device code has crashed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_batch_wait(
    batch: *mut gpudev_batch,
    summary: Out<gpudev_batch_summary>,
) -> c_int {
    return_status(|| {
        let current = BATCHES.get(batch)?.0.summary()?;
        summary.fill(gpudev_batch_summary {
            struct_size: 0,
            first: current.first.unwrap_or(0),
            present: current.present,
            is_numbered: current.first.is_some().into(),
            is_restart: current.is_restart.into(),
        })
    })
}

/// Destroys a batch handle without blocking. Its array is reused after the work queued so far on
/// its stream.
///
/// @param batch The batch, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `batch` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_batch_give_back(batch: *mut gpudev_batch) -> c_int {
    if batch.is_null() {
        return 0;
    }
    return_status(|| match Arc::into_inner(BATCHES.remove(batch)?) {
        Some(batch) => Ok(batch.0.give_back()?),
        // A concurrent call holds the last reference, and releases the batch when it returns.
        None => Ok(()),
    })
}
