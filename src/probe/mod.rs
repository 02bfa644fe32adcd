//! Device discovery: lists GPUs and their capabilities, and explains why one is unavailable.

mod topology;

pub use crate::backend::info::{
    BackendKind, Capabilities, DeviceInfo, FlushMethods, Missing, PciAddress, Uuid, WriteOrdering,
};
pub use topology::{Distance, Link, Nic, Topology};

use std::fmt;

use crate::{Error, backend};

/// The result of [`probe`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Probe {
    /// Every usable GPU, in the order of its index. The CPU device is not listed: it is opened by
    /// name.
    pub devices: Vec<DeviceInfo>,
    /// The backends that have no GPU, and the GPUs whose properties could not be queried.
    pub unavailable: Vec<Unavailable>,
}

/// A backend that has no GPU, or a single GPU that is unusable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unavailable {
    /// The backend.
    pub backend: BackendKind,
    /// The GPU's index, if the reason applies to a single GPU. No other GPU gets that index.
    pub index: Option<usize>,
    /// A human-readable reason.
    pub reason: String,
}

/// Formats as "cuda GPU: …" or "cuda GPU 1: …", to follow the word "no".
impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Some(index) => write!(f, "{} GPU {index}: {}", self.backend, self.reason),
            None => write!(f, "{} GPU: {}", self.backend, self.reason),
        }
    }
}

impl Probe {
    /// Returns the number of GPU indexes, including those of unavailable GPUs.
    pub fn count(&self) -> usize {
        let unavailable_indexes = self.unavailable.iter().filter_map(|entry| entry.index);
        self.devices.len() + unavailable_indexes.count()
    }

    /// Iterates over the usable GPUs, each with the index that opens it.
    pub fn indexed(&self) -> impl Iterator<Item = (usize, &DeviceInfo)> {
        let is_usable = |&index: &usize| {
            self.unavailable
                .iter()
                .all(|entry| entry.index != Some(index))
        };
        (0..).filter(is_usable).zip(&self.devices)
    }
}

/// Lists the GPUs of every backend, without opening any.
///
/// ```
/// let found = gpudev::probe::probe();
/// for (index, gpu) in found.indexed() {
///     println!("{index}: {} ({})", gpu.name, gpu.target);
/// }
/// for unavailable in &found.unavailable {
///     println!("no {unavailable}");
/// }
/// assert!(found.count() >= found.devices.len());
/// ```
pub fn probe() -> Probe {
    let mut found = Probe::default();
    for driver in backend::DRIVERS {
        let unavailable = |index, error: Error| Unavailable {
            backend: driver.kind,
            index,
            reason: error.to_string(),
        };
        let gpus = (driver.probe)().unwrap_or_else(|error| {
            found.unavailable.push(unavailable(None, error));
            Vec::new()
        });
        for gpu in gpus {
            let index = Some(found.count());
            match gpu {
                Ok(info) => found.devices.push(info),
                Err(error) => found.unavailable.push(unavailable(index, error)),
            }
        }
    }
    found
}
