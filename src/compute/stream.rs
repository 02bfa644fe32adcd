//! Streams: ordered queues of asynchronous work.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::Event;
use super::tracked_stream::TrackedStream;
use crate::backend;
use crate::error::require;
use crate::memory::Block;
use crate::{Buffer, Device, Result};

/// A queue of copies and launches that run in order, like a `CUstream`. It never waits for the
/// default stream. Clones are handles to the same stream, and any thread can use them.
///
/// Queued work keeps its buffers alive. Dropping the stream does not wait, and the work still runs.
///
/// ```
/// let device = gpudev::Device::open(gpudev::Selector::Cpu)?;
/// let (upload_stream, download_stream) = (device.stream()?, device.stream()?);
/// let buffer = device.alloc(4)?;
///
/// upload_stream.write(&buffer, b"data")?;
/// download_stream.wait_for(&upload_stream)?;
/// let mut bytes = [0; 4];
/// download_stream.read(&buffer, &mut bytes)?;
/// assert_eq!(&bytes, b"data");
/// # Ok::<(), gpudev::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    tracked: Arc<TrackedStream>,
    /// For a borrowed stream: the object that keeps it alive.
    stream_owner: Option<Box<dyn Any + Send + Sync>>,
    device: Device,
}

impl Device {
    /// Takes an idle stream from the device's pool.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self, self.compute_resources()?.take_stream()?, None)
    }

    /// Wraps a stream that the caller owns, such as a `CUstream`, and never destroys it.
    ///
    /// # Safety
    /// `handle` is a stream of this device's context that outlives the result and its clones, and
    /// is not the per-thread stream. It is not capturing a graph while it has work that was queued
    /// through the result.
    pub unsafe fn borrow_stream(&self, handle: *mut c_void) -> Result<Stream> {
        // SAFETY: `handle` is a stream of this context that outlives the result, as `# Safety`
        // requires.
        unsafe { self.borrow_stream_with_owner(handle, ()) }
    }

    /// # Safety
    /// As for [`borrow_stream`](Self::borrow_stream). The result keeps `stream_owner` alive.
    pub(crate) unsafe fn borrow_stream_with_owner(
        &self,
        handle: *mut c_void,
        stream_owner: impl Any + Send + Sync,
    ) -> Result<Stream> {
        // SAFETY: `handle` is a stream of this context, and outlives the backend stream, which is
        // dropped before `stream_owner`.
        let stream = unsafe { self.backend()?.borrow_stream(handle) }?;
        Stream::new(self, stream, Some(Box::new(stream_owner)))
    }
}

impl Stream {
    fn new(
        device: &Device,
        stream: Box<dyn backend::Stream>,
        stream_owner: Option<Box<dyn Any + Send + Sync>>,
    ) -> Result<Self> {
        let tracked = Arc::new(TrackedStream::new(stream));
        device.compute_resources()?.add_live_stream(&tracked);
        Ok(Self(Arc::new(Inner {
            tracked,
            stream_owner,
            device: device.clone(),
        })))
    }

    /// The device that it runs on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The driver's handle, such as the `CUstream`, for other libraries. It is null if the backend
    /// has none.
    pub fn handle(&self) -> *mut c_void {
        self.enqueue([], |stream| Ok(stream.handle()))
            .unwrap_or(std::ptr::null_mut())
    }

    /// Calls `queue_work`, and retains `blocks` until the queued work has completed.
    #[inline]
    pub(crate) fn enqueue<'a, T>(
        &self,
        blocks: impl IntoIterator<Item = &'a Block>,
        queue_work: impl FnOnce(&dyn backend::Stream) -> Result<T>,
    ) -> Result<T> {
        let resources = self.0.device.compute_resources()?;
        let result = self.0.tracked.with_stream(queue_work);
        // Retain them after an error too, because part of the work may have been queued.
        self.0.tracked.retain_blocks(resources, blocks);
        result
    }

    #[inline]
    pub(super) fn tracked(&self) -> &TrackedStream {
        &self.0.tracked
    }

    /// Records `event`, which then completes when the work queued so far does.
    pub fn record(&self, event: &Event) -> Result<()> {
        require!(
            event.device().owner()?.context == self.0.device.owner()?.context,
            "the event belongs to another device"
        );
        self.enqueue([], |stream| event.record_on(stream))
    }

    /// Makes later work wait for the latest record of `event`, which may belong to another GPU.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.enqueue([], |stream| {
            event
                .get_if_recorded()
                .map_or(Ok(()), |event| stream.wait(event))
        })
    }

    /// Makes later work wait for all work queued on `other` so far.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        let event = other.0.device.event()?;
        other.record(&event)?;
        self.wait(&event)
    }

    /// Whether all queued work has completed.
    pub fn is_idle(&self) -> Result<bool> {
        self.0
            .tracked
            .release_if_idle(self.0.device.compute_resources()?, |stream| {
                stream.is_idle()
            })
    }

    /// Waits until all work queued so far has completed.
    #[inline]
    pub fn synchronize(&self) -> Result<()> {
        let wait_until_idle = |stream: &dyn backend::Stream| stream.synchronize().map(|()| true);
        self.0
            .tracked
            .release_if_idle(self.0.device.compute_resources()?, wait_until_idle)
            .map(drop)
    }

    /// Frees `buffer` after the work queued so far. Unlike a drop, this does not wait for other
    /// streams, even if [`Buffer::address`] was called.
    ///
    /// # Safety
    /// All work that uses that address outside this library completes before this position in the
    /// stream.
    pub unsafe fn free(&self, buffer: Buffer) -> Result<()> {
        self.enqueue([buffer.block()], |_| {
            buffer.block().clear_address_escaped();
            Ok(())
        })
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        match self.device.compute_resources() {
            Ok(resources) => self.tracked.close(resources, self.stream_owner.is_some()),
            // A forked child must not destroy its parent's driver objects.
            Err(_) => std::mem::forget(self.tracked.clone()),
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.0.device).finish()
    }
}
