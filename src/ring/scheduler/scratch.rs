//! Sizes the scratch memory in which warps stage packets.

use std::sync::Arc;

use gpudev_kernel::ring::SCRATCH_BYTES_PER_WARP;

use crate::backend::{Backend, Memory, Source};
use crate::{Error, Result};

/// The scratch memory of one launch queue. Its launches run in turn, so they share it.
#[derive(Default)]
pub(super) struct Scratch {
    memory: Option<Arc<dyn Memory>>,
    size: usize,
}

impl Scratch {
    /// Returns memory for `warp_count` warps, which the launch must keep until it exits. Returns
    /// `None` if the device has too little: the packets then run in place, with the same results.
    pub fn reserve(
        &mut self,
        backend: &dyn Backend,
        warp_count: u32,
    ) -> Result<Option<Arc<dyn Memory>>> {
        let size = (warp_count as usize * SCRATCH_BYTES_PER_WARP)
            .next_multiple_of(backend.get_granularity(Source::Arena));
        // The hysteresis keeps a trial with twice the warps from reallocating.
        if size > self.size || size <= self.size / 4 {
            match backend.allocate(Source::Arena, size) {
                Ok(memory) => (self.memory, self.size) = (Some(memory.into()), size),
                Err(Error::OutOfMemory { .. }) => {
                    tracing::debug!(size, "no device memory for staging")
                }
                Err(error) => return Err(error),
            }
        }
        Ok(self.memory.clone().filter(|_| size <= self.size))
    }
}
