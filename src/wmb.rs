//! The write memory barrier (`wmb`), which orders CPU and NIC writes to device memory.

use crate::probe::{BackendKind, Capabilities, DeviceInfo, FlushMethods, WriteOrdering};
use crate::sys::store_fence;
use crate::{Device, Error, Result};

impl Device {
    /// Makes earlier writes to device memory visible to running device code before any later write.
    /// It covers this thread's writes, and NIC writes whose completion this thread has observed.
    ///
    /// It calls the driver only if a NIC can write the device's memory and the device does not
    /// order those writes itself. Rings issue the barrier for the packets submitted to them.
    #[inline]
    pub fn wmb(&self) -> Result<()> {
        let backend = self.backend()?;
        store_fence();
        let info = backend.info();
        if !needs_flush(info) {
            return Ok(());
        }
        let method = [FlushMethods::HOST, FlushMethods::STREAM]
            .into_iter()
            .find(|&method| info.flush_methods.contains(method))
            .ok_or_else(|| {
                Error::Unsupported(format!(
                    "{} neither orders nor flushes a NIC's writes: launch a kernel for each batch",
                    info.name
                ))
            })?;
        backend.flush_remote_writes(method)
    }
}

/// Whether running device code could see PCIe writes to device memory out of order.
pub(crate) fn needs_flush(info: &DeviceInfo) -> bool {
    let has = |capabilities| info.capabilities.contains(capabilities);
    // An AMD GPU buffers the CPU's writes in the same host data path as a NIC's.
    let buffers_cpu_writes =
        info.backend == BackendKind::Hsa && has(Capabilities::CPU_MAP | Capabilities::FLUSH);
    info.write_ordering == WriteOrdering::None
        && (has(Capabilities::GPUDIRECT_RDMA) || buffers_cpu_writes)
}
