//! Reads a GPU's PCIe topology from sysfs.

use std::fmt;
use std::fs;
use std::path::Path;

use super::PciAddress;
use crate::backend::sysfs::{PciNode, SYSFS};

/// A GPU's PCIe link, BAR size and distance to each NIC. A field is `None` or empty if sysfs does
/// not expose it, as in many virtual machines.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Topology {
    /// The current link. An idle GPU lowers its speed to save power.
    pub link: Option<Link>,
    /// The maximum link speed and width that the GPU supports.
    pub max_link: Option<Link>,
    /// The size in bytes of the largest BAR, which limits what NICs and the CPU can map at once.
    pub bar_size: Option<u64>,
    /// Every Ethernet and InfiniBand controller, nearest first.
    pub nics: Vec<Nic>,
}

/// The speed and width of a PCIe link.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Link {
    /// The speed of each lane in GT/s: 32 for PCIe 5.
    pub gigatransfers: f32,
    /// The link width.
    pub lanes: u32,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GT/s x{}", self.gigatransfers, self.lanes)
    }
}

/// A network controller, and its distance from a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Nic {
    /// The PCI address.
    pub pci: PciAddress,
    /// Its network and RDMA interfaces. A NIC that is bound to `vfio-pci` has none.
    pub interfaces: Vec<String>,
    /// The PCIe path between the NIC and the GPU.
    pub distance: Distance,
}

/// The highest level of the PCIe hierarchy that traffic between two devices crosses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// A PCIe switch above both devices. This is the best topology for GPUDirect RDMA.
    Switch,
    /// The CPU's root complex.
    RootComplex,
    /// The interconnect between two NUMA nodes.
    OtherNode,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Switch => "same switch",
            Self::RootComplex => "through the root complex",
            Self::OtherNode => "other NUMA node",
        })
    }
}

impl Topology {
    /// Reads the topology of the device at `address` from `/sys`.
    pub fn of(address: PciAddress) -> Self {
        Self::in_sysfs(SYSFS, address)
    }

    /// Reads the topology from another sysfs mount point, such as the host's in a container.
    pub fn in_sysfs(sysfs: impl AsRef<Path>, address: PciAddress) -> Self {
        let sysfs = sysfs.as_ref();
        let Some(gpu) = PciNode::find(sysfs, address) else {
            return Self::default();
        };
        let mut nics: Vec<Nic> = list_directory(&sysfs.join("bus/pci/devices"))
            .filter_map(|name| {
                let pci = name.parse().ok()?;
                let node = PciNode::find(sysfs, pci).filter(PciNode::is_nic)?;
                Some(Nic {
                    pci,
                    interfaces: node.list_interfaces(),
                    distance: gpu.get_distance(&node),
                })
            })
            .collect();
        nics.sort_by_cached_key(|nic| (nic.distance, nic.pci.to_string()));
        Self {
            link: gpu.read_link("current"),
            max_link: gpu.read_link("max"),
            bar_size: gpu.read_largest_bar_size(),
            nics,
        }
    }
}

fn list_directory(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

impl PciNode {
    fn read_link(&self, prefix: &str) -> Option<Link> {
        Some(Link {
            gigatransfers: self.read_value(&format!("{prefix}_link_speed"))?,
            lanes: self.read_value(&format!("{prefix}_link_width"))?,
        })
    }

    fn read_largest_bar_size(&self) -> Option<u64> {
        // Each line holds a region's first address, last address and flags. The BARs come first.
        let regions = fs::read_to_string(self.0.join("resource")).ok()?;
        let sizes = regions.lines().take(6).filter_map(|line| {
            let mut numbers = line
                .split_whitespace()
                .map(|field| u64::from_str_radix(field.trim_start_matches("0x"), 16).ok());
            let (first, last) = (numbers.next()??, numbers.next()??);
            (last > first).then(|| (last - first).saturating_add(1))
        });
        sizes.max()
    }

    fn is_nic(&self) -> bool {
        let classes = ["0x0200", "0x0207", "0x0c06"];
        self.read_value::<String>("class")
            .is_some_and(|class| classes.iter().any(|prefix| class.starts_with(prefix)))
    }

    fn list_interfaces(&self) -> Vec<String> {
        // A virtio NIC's interface is in the subdirectory of its virtio device.
        let virtio = list_directory(&self.0).filter(|name| name.starts_with("virtio"));
        let mut directories = vec![self.0.join("net"), self.0.join("infiniband")];
        directories.extend(virtio.map(|name| self.0.join(name).join("net")));
        let mut names: Vec<String> = directories
            .iter()
            .flat_map(|directory| list_directory(directory))
            .collect();
        names.sort();
        names
    }

    fn get_distance(&self, other: &Self) -> Distance {
        let common_ancestors = self.0.iter().zip(&other.0).take_while(|(a, b)| a == b);
        let bridge_count = common_ancestors
            .filter(|(name, _)| name.to_string_lossy().parse::<PciAddress>().is_ok())
            .count();
        match (self.read_numa_node(), other.read_numa_node()) {
            // The first shared bridge is a root port. A second is a switch's upstream port.
            _ if bridge_count >= 2 => Distance::Switch,
            (Some(node), Some(other_node)) if node != other_node => Distance::OtherNode,
            _ => Distance::RootComplex,
        }
    }
}
