//! Streams and events.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use gpudev::compute::{Event, Stream};

use crate::allocations::Allocations;
use crate::boundary::{Out, return_count, return_output, return_status};
use crate::device::{get_device, gpudev_device};
use crate::handle::Table;

/// A queue of copies and launches that run in order. It never waits for the default stream.
pub struct gpudev_stream(pub(crate) Stream, Allocations);

/// A point in a stream. It counts as complete until it is first recorded.
pub struct gpudev_event(Event);

pub(crate) static STREAMS: Table<gpudev_stream> = Table::new("stream");
static EVENTS: Table<gpudev_event> = Table::new("event");

/// Creates a stream, reusing an idle one if the device has any.
///
/// @param device The device.
/// @param stream Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_create(
    device: *mut gpudev_device,
    stream: Out<*mut gpudev_stream>,
) -> c_int {
    STREAMS.create(stream, || {
        let gpudev_device(device, allocations) = &*get_device(device)?;
        Ok(gpudev_stream(device.stream()?, allocations.clone()))
    })
}

/// Wraps the caller's own stream. That stream must not capture a graph while it holds work that was
/// queued through the wrapper.
///
/// @param device The device.
/// @param native A CUstream or cudaStream_t of the device's context, which outlives the wrapper.
/// @param stream Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
/// - -ENOTSUP if the backend has no native streams.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_borrow(
    device: *mut gpudev_device,
    native: *mut c_void,
    stream: Out<*mut gpudev_stream>,
) -> c_int {
    STREAMS.create(stream, || {
        let gpudev_device(device, allocations) = &*get_device(device)?;
        // SAFETY: the header requires `native` to be a stream of this context that outlives the
        // wrapper.
        let stream = unsafe { device.borrow_stream(native) }?;
        Ok(gpudev_stream(stream, allocations.clone()))
    })
}

/// Destroys a stream without waiting. Queued work still runs.
///
/// @param stream The stream, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `stream` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_destroy(stream: *mut gpudev_stream) -> c_int {
    STREAMS.destroy(stream)
}

/// Gets the driver's handle of a stream.
///
/// @param stream The stream.
/// @param native Receives the handle, such as a cudaStream_t, or null if the backend has none.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `stream` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_native(
    stream: *mut gpudev_stream,
    native: Out<*mut c_void>,
) -> c_int {
    return_output(native, || Ok(STREAMS.get(stream)?.0.handle()))
}

/// Records an event, which completes when the work queued so far has run.
///
/// @param stream The stream.
/// @param event An event of the stream's device.
/// @return 0 on success, or a negative errno:
/// - -EBADF if a handle is stale.
/// - -EINVAL if a required pointer is null; or if `event` belongs to another device.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_record(
    stream: *mut gpudev_stream,
    event: *mut gpudev_event,
) -> c_int {
    return_status(|| Ok(STREAMS.get(stream)?.0.record(&EVENTS.get(event)?.0)?))
}

/// Makes later work on a stream wait for the most recent record of an event.
///
/// @param stream The stream.
/// @param event The event, which may belong to another GPU.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if a handle is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_wait(
    stream: *mut gpudev_stream,
    event: *mut gpudev_event,
) -> c_int {
    return_status(|| Ok(STREAMS.get(stream)?.0.wait(&EVENTS.get(event)?.0)?))
}

/// Makes later work on a stream wait for all work queued so far on another stream.
///
/// @param stream The stream.
/// @param other The stream to wait for.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if a handle is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_wait_for(
    stream: *mut gpudev_stream,
    other: *mut gpudev_stream,
) -> c_int {
    return_status(|| Ok(STREAMS.get(stream)?.0.wait_for(&STREAMS.get(other)?.0)?))
}

/// Tests whether all queued work has run, without blocking.
///
/// @param stream The stream.
/// @return 1 if it has, 0 if it has not, or a negative errno:
/// - -EINVAL if `stream` is null.
/// - -EBADF if `stream` is stale.
/// - -ENOTRECOVERABLE if device code has crashed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_is_idle(stream: *mut gpudev_stream) -> c_int {
    return_count(|| Ok(STREAMS.get(stream)?.0.is_idle()?.into()))
}

/// Waits until all work queued so far has run.
///
/// @param stream The stream.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `stream` is null.
/// - -EBADF if `stream` is stale.
/// - -ENOTRECOVERABLE if device code has crashed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_synchronize(stream: *mut gpudev_stream) -> c_int {
    return_status(|| Ok(STREAMS.get(stream)?.0.synchronize()?))
}

/// Frees an allocation in stream order. Unlike gpudev_mem_free(), it waits for no other stream, so
/// every use of the memory must be ordered before this point in this stream.
///
/// @param stream The stream.
/// @param memory The start of an allocation of the stream's device, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `stream` is stale.
/// - -EINVAL if `stream` is null; or if `memory` is an interior address, a registration, or belongs
///   to another device.
/// - -ENOENT if `memory` is not allocated.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_stream_free(stream: *mut gpudev_stream, memory: *mut c_void) -> c_int {
    return_status(|| {
        let gpudev_stream(stream, allocations) = &*STREAMS.get(stream)?;
        let buffer = (!memory.is_null())
            .then(|| allocations.remove(memory as u64, false))
            .transpose()?;
        // A buffer that is still a function's state is freed with its last reference.
        if let Some(buffer) = buffer.and_then(Arc::into_inner) {
            // SAFETY: the header requires every use of the buffer to be ordered before this point
            // in the stream.
            unsafe { stream.free(buffer) }?;
        }
        Ok(())
    })
}

/// Creates an event, reusing a free one if the device has any.
///
/// @param device The device.
/// @param event Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_event_create(
    device: *mut gpudev_device,
    event: Out<*mut gpudev_event>,
) -> c_int {
    EVENTS.create(event, || Ok(gpudev_event(get_device(device)?.0.event()?)))
}

/// Destroys an event. Streams that wait for it still do.
///
/// @param event The event, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `event` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_event_destroy(event: *mut gpudev_event) -> c_int {
    EVENTS.destroy(event)
}

/// Tests whether the work before the event's most recent record has run, without blocking.
///
/// @param event The event.
/// @return 1 if it has, 0 if it has not, or a negative errno:
/// - -EINVAL if `event` is null.
/// - -EBADF if `event` is stale.
/// - -ENOTRECOVERABLE if device code has crashed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_event_is_complete(event: *mut gpudev_event) -> c_int {
    return_count(|| Ok(EVENTS.get(event)?.0.is_complete()?.into()))
}

/// Waits until an event is complete.
///
/// @param event The event.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if `event` is null.
/// - -EBADF if `event` is stale.
/// - -ENOTRECOVERABLE if device code has crashed.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_event_synchronize(event: *mut gpudev_event) -> c_int {
    return_status(|| Ok(EVENTS.get(event)?.0.synchronize()?))
}
