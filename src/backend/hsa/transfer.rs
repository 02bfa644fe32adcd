//! Blocking copies and fills, on GPU addresses.

use std::ptr;

use super::memory::Allocation;
use super::runtime::{Gpu, Runtime};
use crate::Result;
use crate::backend::Memory;

const STAGING_SIZE: usize = 64 << 10;

/// Used by one thread at a time. The unsafe methods require their ranges to be valid.
pub(super) struct CopyEngine {
    runtime: &'static Runtime,
    gpu: &'static Gpu,
    /// Pinned, so that the runtime need not lock and unlock a page for each fill.
    staging: Allocation,
}

impl CopyEngine {
    pub fn new(runtime: &'static Runtime, gpu: &'static Gpu) -> Result<Self> {
        let staging = Allocation::new(runtime, gpu, &gpu.pools.host, STAGING_SIZE)?;
        Ok(Self {
            runtime,
            gpu,
            staging,
        })
    }

    fn get_cpu_address(&self, address: u64) -> Option<*mut u8> {
        self.runtime.host_ranges.to_cpu_address(address)
    }

    pub unsafe fn copy(&self, destination: u64, source: u64, size: usize) -> Result<()> {
        // Between two host ranges the runtime calls `memcpy` on the GPU addresses, which the CPU
        // cannot access if the memory is locked.
        if let Some((destination, source)) = self
            .get_cpu_address(destination)
            .zip(self.get_cpu_address(source))
        {
            // SAFETY: both ranges are valid for `size` bytes, and these are their CPU addresses.
            unsafe { ptr::copy(source, destination, size) };
            return Ok(());
        }
        self.gpu.flush_host_data_path();
        // SAFETY: both ranges are valid for `size` bytes, as `CopyEngine` requires.
        unsafe {
            self.runtime
                .api
                .hsa_memory_copy(destination as _, source as _, size)
        }
    }

    /// The runtime's fill accepts only aligned words. This one doubles the filled prefix with
    /// copies.
    pub unsafe fn fill(&self, destination: u64, byte: u8, size: usize) -> Result<()> {
        // SAFETY: the range is writable, as `CopyEngine` requires. Only this thread uses `staging`,
        // which holds `STAGING_SIZE` bytes.
        unsafe {
            if let Some(destination) = self.get_cpu_address(destination) {
                destination.write_bytes(byte, size);
                return Ok(());
            }
            let (staging, mut filled) = (self.staging.address(), size.min(STAGING_SIZE));
            (staging as *mut u8).write_bytes(byte, filled);
            self.copy(destination, staging, filled)?;
            while filled < size {
                let chunk_size = filled.min(size - filled);
                self.copy(destination + filled as u64, destination, chunk_size)?;
                filled += chunk_size;
            }
        }
        Ok(())
    }
}
