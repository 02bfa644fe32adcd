//! Parses a device name, and finds the device that it selects.

use std::fmt;
use std::str::FromStr;

use crate::probe::{self, DeviceInfo, PciAddress, Uuid};
use crate::{Error, Result, backend};

/// Selects a device. It parses from `cpu`, an index, a PCI address or a UUID.
///
/// ```
/// use gpudev::Selector;
///
/// assert_eq!("cpu".parse(), Ok(Selector::Cpu));
/// assert_eq!("1".parse(), Ok(Selector::Index(1)));
/// assert!(matches!("0000:3b:00.0".parse(), Ok(Selector::Pci(_))));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selector {
    /// The CPU device, which runs the same packet functions on threads.
    Cpu,
    /// The GPU with this index in [`Probe::indexed`](probe::Probe::indexed).
    Index(usize),
    /// The GPU at this PCI address.
    Pci(PciAddress),
    /// The GPU with this UUID.
    Uuid(Uuid),
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        (text == "cpu")
            .then_some(Self::Cpu)
            .or_else(|| text.parse().ok().map(Self::Uuid))
            .or_else(|| text.parse().ok().map(Self::Index))
            .or_else(|| text.parse().ok().map(Self::Pci))
            .ok_or_else(|| {
                Error::InvalidArgument(format!(
                    "{text:?} names no device: expected cpu, an index, a PCI address or a UUID"
                ))
            })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Index(index) => index.fmt(f),
            Self::Pci(address) => address.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}

pub(super) fn find_device(selector: Selector) -> Result<DeviceInfo> {
    if selector == Selector::Cpu {
        return Ok(backend::cpu::describe_device());
    }
    let found = probe::probe();
    let count = found.devices.len();
    let mut matches = found.indexed().filter(|(index, info)| match selector {
        Selector::Pci(address) => info.pci == Some(address),
        Selector::Uuid(uuid) => info.uuid == uuid,
        _ => selector == Selector::Index(*index),
    });
    let device = matches.next();
    // AMD GPUs that have no UUID all report zeros.
    if let (Selector::Uuid(_), Some((first, _)), Some((second, _))) =
        (selector, device, matches.next())
    {
        return Err(Error::InvalidArgument(format!(
            "{selector} matches GPU {first} and GPU {second}: select one by index or PCI address"
        )));
    }
    device.map(|(_, info)| info.clone()).ok_or_else(|| {
        let reasons = (found.unavailable.iter())
            .filter(|entry| count == 0 || entry.index.is_some())
            .map(|entry| format!("no {entry}"));
        let listed = (count > 0).then(|| format!("{count} found"));
        let details = Vec::from_iter(listed.into_iter().chain(reasons)).join("; ");
        Error::NoDevice(format!("there is no GPU {selector} ({details})"))
    })
}
