//! The backend for NVIDIA GPUs, built on the CUDA driver API.
//!
//! It coexists with the application's CUDA code: it uses the primary context, never changes its
//! flags, and restores each thread's current context and stream capture mode.

mod api;
mod attributes;
mod context;
mod cpu_map;
#[cfg(all(test, feature = "cudarc"))]
mod cudarc_check;
mod device_memory;
mod discover;
#[cfg(test)]
mod header_check;
mod host_memory;
mod module;
mod stream;
mod sys;
mod virtual_memory;

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use self::context::Context;
use self::device_memory::DeviceMemory;
use self::host_memory::{DriverHostMemory, Registration, can_all_gpus_use_host_pointers};
use self::module::CudaModule;
use self::stream::{CudaEvent, CudaStream};
use self::sys::*;
use super::host_pages::HUGE_PAGE_SIZE;
use super::{
    Backend, Code, Driver, Event, Leases, Limit, Memory, Module, Priority, Source, Stream,
    downcast_object, unsupported,
};
use crate::backend::info::{BackendKind, Capabilities, DeviceInfo, FlushMethods};
use crate::{Error, Result};

pub(crate) const DRIVER: Driver = Driver {
    kind: BackendKind::Cuda,
    probe: discover::probe,
    open: |info| CudaBackend::from_context(Context::retain_primary(&info)?),
};

/// The page size with which GPUDirect pins GPU memory.
const GPU_PAGE_SIZE: usize = 64 << 10;

struct CudaBackend {
    context: Arc<Context>,
    /// The allocation granularity of arenas and dedicated allocations.
    granularity: usize,
    /// Whether host allocations are our own registered huge pages, or else `cuMemHostAlloc`.
    registers_host_pages: bool,
    flush_stream: OnceLock<CudaStream>,
}

impl CudaBackend {
    fn from_context(context: Arc<Context>) -> Result<Arc<dyn Backend>> {
        let capabilities = context.gpu.info.capabilities;
        Ok(Arc::new(Self {
            granularity: get_arena_granularity(&context)?,
            registers_host_pages: capabilities.contains(Capabilities::REGISTER)
                && can_all_gpus_use_host_pointers(context.api),
            context,
            flush_stream: OnceLock::new(),
        }))
    }

    fn get_flush_stream(&self) -> Result<&CudaStream> {
        if let Some(stream) = self.flush_stream.get() {
            return Ok(stream);
        }
        let stream = CudaStream::new(&self.context, Priority::Highest)?;
        Ok(self.flush_stream.get_or_init(|| stream))
    }
}

fn get_arena_granularity(context: &Context) -> Result<usize> {
    match context.gpu.features.virtual_memory {
        true => virtual_memory::get_granularity(context),
        false => Ok(GPU_PAGE_SIZE),
    }
}

fn to_cuda_limit(limit: Limit) -> CUlimit {
    match limit {
        Limit::Stack => CU_LIMIT_STACK_SIZE,
        Limit::Heap => CU_LIMIT_MALLOC_HEAP_SIZE,
    }
}

impl Backend for CudaBackend {
    fn info(&self) -> &DeviceInfo {
        &self.context.gpu.info
    }

    fn leases(&self) -> &Arc<Leases> {
        &self.context.gpu.leases
    }

    fn context(&self) -> *mut c_void {
        self.context.handle.0
    }

    unsafe fn create_child(&self, context: *mut c_void) -> Result<Arc<dyn Backend>> {
        // SAFETY: `context` outlives the result, as `Backend::create_child` requires.
        Self::from_context(unsafe { self.context.create_child(context) }?)
    }

    fn free_memory(&self) -> Result<u64> {
        let mut free = 0;
        // SAFETY: both arguments are valid output pointers.
        unsafe { self.context.enter()?.cuMemGetInfo_v2(&mut free, &mut 0) }.check()?;
        Ok(free as u64)
    }

    fn get_granularity(&self, source: Source) -> usize {
        match source {
            Source::Arena | Source::Dedicated => self.granularity,
            Source::Host if self.registers_host_pages => HUGE_PAGE_SIZE,
            Source::Host | Source::Plain => GPU_PAGE_SIZE,
        }
    }

    fn allocate(&self, source: Source, size: usize) -> Result<Box<dyn Memory>> {
        Ok(match source {
            Source::Host if self.registers_host_pages => {
                Box::new(Registration::allocate(&self.context, size)?)
            }
            Source::Host => Box::new(DriverHostMemory::allocate(&self.context, size)?),
            _ => Box::new(DeviceMemory::allocate(&self.context, source, size)?),
        })
    }

    unsafe fn register(&self, start: *mut u8, size: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: the range stays mapped until the result is dropped, as `Backend::register`
        // requires.
        Ok(Box::new(unsafe {
            Registration::new(&self.context, start, size)
        }?))
    }

    fn import(&self, fd: BorrowedFd<'_>, size: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(DeviceMemory::import(&self.context, fd, size)?))
    }

    fn flush_remote_writes(&self, method: FlushMethods) -> Result<()> {
        if method == FlushMethods::STREAM {
            return self.get_flush_stream()?.flush_remote_writes();
        }
        // SAFETY: a context is current, and the arguments are constants from `cuda.h`.
        unsafe {
            self.context.enter()?.cuFlushGPUDirectRDMAWrites(
                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
            )
        }
        .check()
    }

    fn record_context_event(&self) -> Result<Box<dyn Event>> {
        let event = CudaEvent::new(&self.context)?;
        let api = self.context.enter()?;
        if api.cuCtxRecordEvent.is_some() {
            // SAFETY: both handles are valid, and the event belongs to this context.
            unsafe { api.cuCtxRecordEvent(self.context.handle.0, event.handle.0) }.check()?;
        } else {
            self.synchronize()?;
        }
        Ok(Box::new(event))
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: a context is current, and the call has no arguments.
        self.context
            .call_blocking(|api| unsafe { api.cuCtxSynchronize() }.check())
    }

    fn create_stream(&self, priority: Priority) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CudaStream::new(&self.context, priority)?))
    }

    unsafe fn borrow_stream(&self, handle: *mut c_void) -> Result<Box<dyn Stream>> {
        // SAFETY: `handle` is a stream of this context that outlives the result, as
        // `Backend::borrow_stream` requires.
        Ok(Box::new(unsafe {
            CudaStream::from_raw(&self.context, handle)
        }))
    }

    fn create_event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(CudaEvent::new(&self.context)?))
    }

    unsafe fn load_module(&self, code: Code<'_>) -> Result<Box<dyn Module>> {
        Ok(Box::new(match code {
            // SAFETY: `image` is well formed, as `Backend::load_module` requires.
            Code::Image(image) => unsafe { CudaModule::from_image(&self.context, image) }?,
            Code::Linked(texts) => CudaModule::link(&self.context, texts)?,
            Code::Host(_) => return Err(unsupported("functions that were built for the CPU")),
        }))
    }

    fn enable_peer(&self, peer: &dyn Backend) -> Result<()> {
        let (context, peer_context) = (&self.context, &downcast_object::<Self>(peer)?.context);
        if context.gpu.device == peer_context.gpu.device {
            return Ok(());
        }
        context.call_blocking(|api| {
            let mut can_access = 0;
            // SAFETY: `can_access` is a valid output pointer.
            unsafe {
                api.cuDeviceCanAccessPeer(
                    &mut can_access,
                    context.gpu.device,
                    peer_context.gpu.device,
                )
            }
            .check()?;
            if can_access == 0 {
                return Err(Error::Unsupported(format!(
                    "CUDA device {} has no peer access to the memory of device {}",
                    context.gpu.device, peer_context.gpu.device
                )));
            }
            // SAFETY: `peer` keeps its context alive.
            let status = unsafe { api.cuCtxEnablePeerAccess(peer_context.handle.0, 0) };
            if status.code != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED {
                status.check()?;
            }
            peer_context.gpu.access.lock().add_peer(api, context)
        })
    }

    fn limit(&self, limit: Limit) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: `bytes` is a valid output pointer.
        unsafe {
            self.context
                .enter()?
                .cuCtxGetLimit(&mut bytes, to_cuda_limit(limit))
        }
        .check()?;
        Ok(bytes)
    }

    fn set_limit(&self, limit: Limit, bytes: usize) -> Result<()> {
        self.context.call_blocking(|api| {
            // SAFETY: a context is current, and the arguments are integers.
            unsafe { api.cuCtxSetLimit(to_cuda_limit(limit), bytes) }
                .check_memory(bytes, "GPU memory for that limit")
        })
    }
}
