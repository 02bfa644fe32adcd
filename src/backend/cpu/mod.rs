//! The CPU device: host memory, and a worker thread for each stream.

mod memory;
mod stream;

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use self::memory::{PrivateMemory, RegisteredMemory, SharedMemory};
use self::stream::CpuKernel;
pub(crate) use self::stream::{CpuEvent, CpuStream, RESIDENT_BLOCKS, StreamGroup};
use super::host_pages::{HUGE_PAGE_SIZE, HostPages};
use super::{
    Backend, Code, Event, ExecutionModel, Leases, Memory, Module, Priority, Source, Stream,
};
use crate::backend::info::{Capabilities, DeviceInfo, FlushMethods, Missing, WriteOrdering};
use crate::{Error, Result};

const PAGE_SIZE: usize = 4096;

pub(crate) fn describe_device() -> DeviceInfo {
    let capabilities = Capabilities::CPU_MAP
        | Capabilities::WRITE_ORDERING
        | Capabilities::SHARE
        | Capabilities::REGISTER
        | Capabilities::RINGS;
    let missing = |capability| Missing {
        capability,
        remedy: "this capability requires a GPU".into(),
    };
    DeviceInfo {
        name: "CPU".into(),
        target: "cpu".into(),
        total_memory: get_system_memory(libc::_SC_PHYS_PAGES),
        processors: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32),
        page_size: PAGE_SIZE,
        max_grid: [u32::MAX, 1, 1],
        max_block: [1024, 1, 1],
        capabilities,
        missing: capabilities.complement().iter().map(missing).collect(),
        write_ordering: WriteOrdering::AllDevices,
        ..DeviceInfo::default()
    }
}

pub(crate) fn open(info: DeviceInfo) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(CpuBackend {
        info,
        streams: Arc::new(StreamGroup::new()),
    }))
}

fn get_system_memory(sysconf_name: libc::c_int) -> u64 {
    // SAFETY: `sysconf` takes no pointer, and accepts any name.
    unsafe { libc::sysconf(sysconf_name) }.max(0) as u64 * PAGE_SIZE as u64
}

struct CpuBackend {
    info: DeviceInfo,
    streams: Arc<StreamGroup>,
}

impl Backend for CpuBackend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn execution_model(&self) -> ExecutionModel {
        ExecutionModel::for_cpu(RESIDENT_BLOCKS)
    }

    fn leases(&self) -> &Arc<Leases> {
        &self.streams.leases
    }

    unsafe fn create_child(&self, _context: *mut c_void) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self {
            info: self.info.clone(),
            streams: self.streams.clone(),
        }))
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(get_system_memory(libc::_SC_AVPHYS_PAGES))
    }

    fn get_granularity(&self, source: Source) -> usize {
        if source == Source::Dedicated {
            PAGE_SIZE
        } else {
            HUGE_PAGE_SIZE
        }
    }

    fn allocate(&self, source: Source, size: usize) -> Result<Box<dyn Memory>> {
        Ok(match source {
            Source::Dedicated => Box::new(SharedMemory::new(size)?),
            _ => Box::new(PrivateMemory(HostPages::new(size, None)?)),
        })
    }

    unsafe fn register(&self, start: *mut u8, size: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(RegisteredMemory::new(
            start,
            size,
            self.streams.clone(),
        )?))
    }

    fn import(&self, fd: BorrowedFd<'_>, size: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(SharedMemory::import(fd, size)?))
    }

    fn flush_remote_writes(&self, _method: FlushMethods) -> Result<()> {
        Ok(())
    }

    fn record_context_event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(self.streams.record_all_streams()?))
    }

    fn synchronize(&self) -> Result<()> {
        self.streams.synchronize()
    }

    fn create_stream(&self, _priority: Priority) -> Result<Box<dyn Stream>> {
        Ok(Box::new(CpuStream::new(self.streams.clone())?))
    }

    fn create_event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(CpuEvent::new(self.streams.clone())))
    }

    unsafe fn load_module(&self, code: Code<'_>) -> Result<Box<dyn Module>> {
        match code {
            Code::Host(kernel) => Ok(Box::new(CpuKernel(kernel))),
            _ => Err(Error::Unsupported(
                "the CPU device runs Rust and C functions, not GPU images".into(),
            )),
        }
    }

    fn enable_peer(&self, peer: &dyn Backend) -> Result<()> {
        super::downcast_object::<Self>(peer).map(drop)
    }
}
