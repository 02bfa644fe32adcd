//! A 32-bit word for signalling between the CPU and the GPU.

use std::time::Duration;

use crate::backend::Source;
use crate::memory::{Buffer, CpuMap, Kind, Location};
use crate::sys::Backoff;
use crate::{Device, Error, Result};

/// A 32-bit word, initially 0, that the CPU and the GPU can both set and poll. Device code uses its
/// [`address`](Self::address) as a `gpudev_kernel::Flag`. Setting it has release semantics, and
/// reading it has acquire semantics.
///
/// Allocate a flag in the memory of the side that waits for it, so that polling never crosses PCIe.
///
/// ```
/// use gpudev::{Device, Flag, Location, Selector};
///
/// let flag = Flag::new(&Device::open(Selector::Cpu)?, Location::Host)?;
/// std::thread::scope(|scope| {
///     scope.spawn(|| flag.set(1));
///     flag.wait(1, std::time::Duration::from_secs(60))
/// })?;
/// assert_eq!(flag.get()?, 1);
/// # Ok::<(), gpudev::Error>(())
/// ```
#[derive(Debug)]
pub struct Flag {
    buffer: Buffer,
    map: CpuMap,
}

impl Flag {
    /// Creates a flag. A flag in device memory requires CPU map support. On an AMD GPU that has no
    /// mappable fine-grained memory it is in host memory, where a running kernel sees it change.
    pub fn new(device: &Device, location: Location) -> Result<Self> {
        let kind = match (location, device.backend()?.get_coherent_source()) {
            (Location::Host, _) | (_, Source::Host) => Kind::Host,
            (_, Source::Plain) => Kind::Plain,
            _ => Kind::Pooled,
        };
        let buffer = device.allocate(kind, size_of::<u32>(), 1)?;
        let flag = Self {
            map: buffer.map()?,
            buffer,
        };
        flag.set(0)?;
        // A PCIe read cannot pass a posted write, so the 0 arrives before any kernel is launched.
        flag.get()?;
        Ok(flag)
    }

    /// The device address of the word.
    pub fn address(&self) -> u64 {
        self.buffer.address()
    }

    /// The buffer that contains the word, for use as a kernel argument.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Stores `value`, ordered after this thread's earlier writes.
    #[inline]
    pub fn set(&self, value: u32) -> Result<()> {
        self.map.write_u32(0, value)
    }

    /// Loads the current value.
    #[inline]
    pub fn get(&self) -> Result<u32> {
        self.map.read_u32(0)
    }

    /// Waits until the flag equals `value`. It spins at first, and then sleeps.
    #[inline]
    pub fn wait(&self, value: u32, timeout: Duration) -> Result<()> {
        let mut backoff = Backoff::new(timeout);
        while self.get()? != value {
            if !backoff.pause() {
                return Err(Error::TimedOut(format!("a flag to become {value}")));
            }
        }
        Ok(())
    }
}
