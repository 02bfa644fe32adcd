//! Reads the attributes of a PCI device from sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use super::info::PciAddress;

pub(crate) const SYSFS: &str = "/sys";

/// The canonical sysfs directory of a PCI device. Its path lists the bridges above the device.
pub(crate) struct PciNode(pub PathBuf);

impl PciNode {
    pub fn find(sysfs: &Path, address: PciAddress) -> Option<Self> {
        let link = sysfs.join(format!("bus/pci/devices/{address}"));
        link.canonicalize().ok().map(Self)
    }

    /// Parses the first whitespace-separated field of the attribute `file`.
    pub fn read_value<T: std::str::FromStr>(&self, file: &str) -> Option<T> {
        let text = fs::read_to_string(self.0.join(file)).ok()?;
        text.split_whitespace().next()?.parse().ok()
    }

    /// Returns `None` for a device with no NUMA affinity, whose attribute holds -1.
    pub fn read_numa_node(&self) -> Option<u32> {
        self.read_value("numa_node")
    }
}

pub(super) fn read_numa_node(address: PciAddress) -> Option<u32> {
    PciNode::find(Path::new(SYSFS), address)?.read_numa_node()
}
