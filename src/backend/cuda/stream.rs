//! Streams and events.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use super::context::{Context, Handle};
use super::module::CudaKernel;
use super::sys::*;
use crate::Result;
use crate::backend::{Event, Grid, Kernel, Priority, Stream, downcast_object};

pub(super) struct CudaStream {
    context: Arc<Context>,
    handle: Handle,
    is_owned: bool,
}

impl CudaStream {
    pub fn new(context: &Arc<Context>, priority: Priority) -> Result<Self> {
        let api = context.enter()?;
        let (mut handle, mut priority_value) = (null_mut(), 0);
        // SAFETY: every argument that is a pointer is a valid output pointer.
        unsafe {
            if priority == Priority::Highest {
                api.cuCtxGetStreamPriorityRange(&mut 0, &mut priority_value)
                    .check()?;
            }
            api.cuStreamCreateWithPriority(&mut handle, CU_STREAM_NON_BLOCKING, priority_value)
                .check()?;
        }
        // SAFETY: `handle` is a new stream of `context`, which only the result destroys.
        let mut stream = unsafe { Self::from_raw(context, handle) };
        stream.is_owned = true;
        Ok(stream)
    }

    /// # Safety
    /// `handle` is a stream of `context` that outlives the result.
    pub unsafe fn from_raw(context: &Arc<Context>, handle: CUstream) -> Self {
        Self {
            context: Arc::clone(context),
            handle: Handle(handle),
            is_owned: false,
        }
    }

    /// Enqueues a flush of a NIC's writes, and waits for it.
    pub fn flush_remote_writes(&self) -> Result<()> {
        let mut flush = CUstreamBatchMemOpParams {
            operation: CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES,
            ..Default::default()
        };
        // SAFETY: the stream is valid, and `flush` is one operation that accesses no memory.
        unsafe {
            self.context
                .bind()?
                .cuStreamBatchMemOp_v2(self.handle.0, 1, &mut flush, 0)
        }
        .check()?;
        self.synchronize()
    }
}

impl Stream for CudaStream {
    fn handle(&self) -> *mut c_void {
        self.handle.0
    }

    unsafe fn copy(&self, destination: u64, source: u64, size: usize) -> Result<()> {
        // SAFETY: `Stream::copy` requires both ranges to stay valid until the copy has run.
        unsafe {
            self.context
                .enter()?
                .cuMemcpyAsync(destination, source, size, self.handle.0)
        }
        .check()
    }

    unsafe fn fill(&self, destination: u64, byte: u8, size: usize) -> Result<()> {
        // SAFETY: `Stream::fill` requires the range to stay writable until the fill has run.
        unsafe {
            self.context
                .enter()?
                .cuMemsetD8Async(destination, byte, size, self.handle.0)
        }
        .check()
    }

    unsafe fn launch(&self, kernel: &dyn Kernel, grid: Grid, arguments: &[&[u8]]) -> Result<()> {
        let kernel = downcast_object::<CudaKernel>(kernel)?;
        // The driver only reads through these pointers. Up to 16 of them need no heap allocation.
        let (mut inline_pointers, mut heap_pointers) = ([null_mut::<c_void>(); 16], Vec::new());
        let pointers = inline_pointers
            .get_mut(..arguments.len())
            .unwrap_or_else(|| {
                heap_pointers.resize(arguments.len(), null_mut());
                &mut heap_pointers
            });
        for (pointer, argument) in pointers.iter_mut().zip(arguments) {
            *pointer = argument.as_ptr().cast_mut().cast();
        }
        kernel.raise_shared_memory_limit(grid.shared_bytes)?;
        let api = self.context.bind()?;
        let (blocks, threads) = (grid.blocks, grid.threads);
        // SAFETY: `Stream::launch` requires the arguments to match the kernel, and their memory to
        // stay valid until it has run.
        unsafe {
            api.cuLaunchKernel(
                kernel.function.0,
                blocks[0],
                blocks[1],
                blocks[2],
                threads[0],
                threads[1],
                threads[2],
                grid.shared_bytes,
                self.handle.0,
                pointers.as_mut_ptr(),
                null_mut(),
            )
        }
        .check()
    }

    unsafe fn write_word(&self, address: u64, value: u32) -> Result<()> {
        let api = self.context.bind()?;
        let with_barrier = CU_STREAM_WRITE_VALUE_DEFAULT;
        // SAFETY: `Stream::write_word` requires `address` to stay writable until the write has run.
        unsafe { api.cuStreamWriteValue32_v2(self.handle.0, address, value, with_barrier) }.check()
    }

    fn record(&self, event: &dyn Event) -> Result<()> {
        let event = downcast_object::<CudaEvent>(event)?.handle.0;
        // SAFETY: `self` and the borrowed event keep both handles valid.
        unsafe { self.context.bind()?.cuEventRecord(event, self.handle.0) }.check()
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        let event = downcast_object::<CudaEvent>(event)?.handle.0;
        // SAFETY: `self` and the borrowed event keep both handles valid.
        unsafe {
            self.context
                .bind()?
                .cuStreamWaitEvent(self.handle.0, event, 0)
        }
        .check()
    }

    fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream handle is valid for the lifetime of `self`.
        unsafe { self.context.enter()?.cuStreamQuery(self.handle.0) }.is_ready()
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream handle is valid for the lifetime of `self`.
        unsafe { self.context.enter()?.cuStreamSynchronize(self.handle.0) }.check()
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: we created the stream, and destroy it only here. Its pending work still
            // completes.
            self.context
                .release(|api| unsafe { api.cuStreamDestroy_v2(self.handle.0) }.log_failure());
        }
    }
}

pub(super) struct CudaEvent {
    context: Arc<Context>,
    pub handle: Handle,
}

impl CudaEvent {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `handle` is a valid output pointer.
        unsafe {
            context
                .enter()?
                .cuEventCreate(&mut handle, CU_EVENT_DISABLE_TIMING)
        }
        .check()?;
        Ok(Self {
            context: Arc::clone(context),
            handle: Handle(handle),
        })
    }
}

impl Event for CudaEvent {
    fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event handle is valid for the lifetime of `self`.
        unsafe { self.context.enter()?.cuEventQuery(self.handle.0) }.is_ready()
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event handle is valid for the lifetime of `self`.
        unsafe { self.context.enter()?.cuEventSynchronize(self.handle.0) }.check()
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: the event is destroyed only here. The driver defers that while streams wait for
        // it.
        self.context
            .release(|api| unsafe { api.cuEventDestroy_v2(self.handle.0) }.log_failure());
    }
}
