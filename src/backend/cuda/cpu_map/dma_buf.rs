//! Maps GPU memory with `mmap` of a dma-buf, which requires CUDA 13.3. Not run on hardware.

use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use super::{DeviceMemory, Gpu, Mapping, MappingMethod, make_bar_exhausted_error};
use crate::backend::Memory;
use crate::{Error, Result};

struct DmaBuf;

pub(super) fn load(gpu: &Gpu) -> Result<Arc<dyn MappingMethod>, String> {
    match gpu.features.dma_buf_mmap {
        true => Ok(Arc::new(DmaBuf)),
        false => Err("the driver does not support mmap".into()),
    }
}

impl MappingMethod for DmaBuf {
    fn map(self: Arc<Self>, memory: &DeviceMemory) -> Result<Box<dyn Mapping>> {
        // The mapping keeps the dma-buf alive, so the descriptor can be closed.
        let (fd, offset) = memory.dma_buf(0, memory.size)?;
        match MmapOptions::new()
            .offset(offset)
            .len(memory.size)
            .map_raw(&fd)
        {
            Ok(map) => Ok(Box::new(map)),
            Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => {
                Err(make_bar_exhausted_error(memory, error))
            }
            Err(error) => Err(Error::Unsupported(format!("mmap failed: {error}"))),
        }
    }
}

impl Mapping for MmapRaw {
    fn start(&self) -> *mut u8 {
        self.as_mut_ptr()
    }
}
