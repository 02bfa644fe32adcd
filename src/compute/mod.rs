//! Streams, events, copies, modules and launches.
//!
//! Copies and fills on a [`Device`] are synchronous, and do not wait for any stream. Those
//! on a [`Stream`] are queued, run in order, and keep their buffers alive.
//!
//! ```
//! let device = gpudev::Device::open(gpudev::Selector::Cpu)?;
//! let (buffer, stream) = (device.alloc(8)?, device.stream()?);
//! stream.fill(&buffer, b'.', 8)?;
//! stream.write(buffer.at(2), b"gpu")?;
//! let mut bytes = [0; 8];
//! stream.read(&buffer, &mut bytes)?;
//! assert_eq!(&bytes, b"..gpu...");
//! # Ok::<(), gpudev::Error>(())
//! ```

mod composite_module;
mod copy;
mod event;
mod launch;
mod module;
mod place;
mod resources;
mod staging;
mod stream;
mod tracked_stream;

pub use event::Event;
pub use launch::{Argument, Kernel};
pub use module::{Global, Module};
pub use place::Place;
pub use stream::Stream;

pub use crate::backend::{Grid, Limit};
use crate::{Device, Result};

impl Device {
    /// The per-thread stack size or the device heap size, in bytes.
    pub fn limit(&self, limit: Limit) -> Result<usize> {
        self.backend()?.limit(limit)
    }

    /// Changes a limit for all code in the device's context. The driver may round it up, and
    /// rejects a new heap size once a kernel that uses the heap has run.
    pub fn set_limit(&self, limit: Limit, bytes: usize) -> Result<()> {
        self.backend()?.set_limit(limit, bytes)
    }
}
