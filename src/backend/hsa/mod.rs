//! The backend for AMD GPUs, built on the HSA runtime. It has not been run on hardware.

mod api;
mod discover;
mod dispatch;
#[cfg(test)]
mod header_check;
mod memory;
mod module;
mod pools;
mod queue;
mod runtime;
mod stream;
mod sys;
mod transfer;

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::cpu::{CpuEvent, StreamGroup};
use super::{
    Backend, Code, Driver, Event, Grid, Leases, Limit, Memory, Module, Priority, Source, Stream,
    downcast_object, unsupported,
};
use crate::backend::info::{BackendKind, DeviceInfo, FlushMethods};
use crate::error::require;
use crate::{Error, Result};
use runtime::{Gpu, Runtime};

pub(crate) const DRIVER: Driver = Driver {
    kind: BackendKind::Hsa,
    probe: || {
        Ok(Runtime::get()?
            .gpus
            .iter()
            .map(|gpu| Ok(gpu.as_ref().map_err(Error::clone)?.info.clone()))
            .collect())
    },
    open,
};

/// The default of CUDA and HIP, in bytes.
const DEFAULT_STACK_SIZE: u32 = 1024;
/// A wavefront of 64 work items can have just under 8 MiB of scratch memory.
const MAX_STACK_SIZE: usize = (128 << 10) - 16;

struct HsaDevice {
    gpu: &'static Gpu,
    streams: Arc<StreamGroup>,
    stack_size: Arc<AtomicU32>,
}

fn open(info: DeviceInfo) -> Result<Arc<dyn Backend>> {
    let gpu = Runtime::get()?.gpus.get(info.ordinal);
    let gpu = gpu.and_then(|gpu| gpu.as_ref().ok());
    Ok(Arc::new(HsaDevice {
        gpu: gpu.ok_or_else(|| Error::NoDevice(format!("there is no AMD GPU {}", info.ordinal)))?,
        streams: Arc::new(StreamGroup::new()),
        stack_size: Arc::new(DEFAULT_STACK_SIZE.into()),
    }))
}

impl Backend for HsaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.gpu.info
    }

    fn leases(&self) -> &Arc<Leases> {
        &self.streams.leases
    }

    unsafe fn create_child(&self, _context: *mut c_void) -> Result<Arc<dyn Backend>> {
        Err(unsupported("contexts, which HSA does not have"))
    }

    fn free_memory(&self) -> Result<u64> {
        let agent = discover::Agent {
            api: &Runtime::get()?.api,
            handle: self.gpu.agent,
        };
        let free = agent.get_attribute(sys::HSA_AMD_AGENT_INFO_MEMORY_AVAIL)?;
        free.ok_or_else(|| {
            Error::Unsupported(api::describe_missing_feature(
                "HSA_AMD_AGENT_INFO_MEMORY_AVAIL",
            ))
        })
    }

    fn get_granularity(&self, source: Source) -> usize {
        self.gpu.pools.select(source).alignment
    }

    /// Coarse-grained memory is coherent only at kernel boundaries, so it never qualifies.
    fn get_coherent_source(&self) -> Source {
        match self.gpu.pools.fine {
            Some(pool) if pool.is_mappable => Source::Plain,
            _ => Source::Host,
        }
    }

    fn allocate(&self, source: Source, size: usize) -> Result<Box<dyn Memory>> {
        let pool = self.gpu.pools.select(source);
        Ok(Box::new(memory::Allocation::new(
            Runtime::get()?,
            self.gpu,
            pool,
            size,
        )?))
    }

    unsafe fn register(&self, start: *mut u8, size: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: the range stays mapped until the result is dropped, as `Backend::register`
        // requires.
        Ok(Box::new(unsafe {
            memory::LockedMemory::new(Runtime::get()?, self.gpu, start, size)
        }?))
    }

    fn flush_remote_writes(&self, method: FlushMethods) -> Result<()> {
        Runtime::get()?;
        if !self.gpu.info.flush_methods.contains(method) {
            return Err(unsupported(&format!("the flush method {method:?}")));
        }
        self.gpu.flush_host_data_path();
        Ok(())
    }

    /// HSA gives no access to other libraries' queues, so this covers only our streams.
    fn record_context_event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(self.streams.record_all_streams()?))
    }

    fn synchronize(&self) -> Result<()> {
        self.streams.synchronize()
    }

    fn create_stream(&self, priority: Priority) -> Result<Box<dyn Stream>> {
        Ok(Box::new(stream::HsaStream::new(self, priority)?))
    }

    fn create_event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(CpuEvent::new(self.streams.clone())))
    }

    unsafe fn load_module(&self, code: Code<'_>) -> Result<Box<dyn Module>> {
        let Code::Image(file) = code else {
            return Err(unsupported("code other than AMD code objects"));
        };
        // SAFETY: `file` is well formed, as `Backend::load_module` requires.
        let executable =
            Arc::new(unsafe { module::Executable::load(Runtime::get()?, self.gpu, file) }?);
        // The HSA runtime does not run global constructors. HIP launches each with one work item.
        for name in executable.list_init_kernels() {
            let kernel = executable.kernel(name)?;
            let stream = self.create_stream(Priority::Normal)?;
            // SAFETY: an `init` kernel has no explicit arguments, and accesses only the executable's
            // own globals, which the launch keeps loaded.
            unsafe { stream.launch(&*kernel, Grid::linear(1, 1), &[]) }?;
            stream.synchronize()?;
        }
        Ok(Box::new(executable))
    }

    fn enable_peer(&self, peer: &dyn Backend) -> Result<()> {
        memory::enable_peer_access(
            &Runtime::get()?.api,
            downcast_object::<Self>(peer)?.gpu,
            self.gpu,
        )
    }

    fn limit(&self, limit: Limit) -> Result<usize> {
        match limit {
            Limit::Stack => Ok(self.stack_size.load(Relaxed) as usize),
            Limit::Heap => Err(unsupported("a heap for device code")),
        }
    }

    fn set_limit(&self, limit: Limit, bytes: usize) -> Result<()> {
        self.limit(limit)?;
        require!(
            bytes <= MAX_STACK_SIZE,
            "stack size {bytes} exceeds the limit of {MAX_STACK_SIZE} bytes for each thread"
        );
        self.stack_size.store(bytes as u32, Relaxed);
        Ok(())
    }
}
