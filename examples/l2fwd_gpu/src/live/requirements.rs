//! The port settings that open sockets depend on. Any other setting would lose or corrupt frames,
//! so it is an error both at the start and during a run.

use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};

use super::Link;
use super::netlink::{AttachedProgram, LinkInfo};

pub enum Requirements {
    Packet,
    Xdp(XdpRequirements),
}

pub struct XdpRequirements {
    /// Keeps `program` attached for as long as it is checked.
    pub _bpf_link: OwnedFd,
    pub program: Option<AttachedProgram>,
    /// The receive queues that have a socket.
    pub queue_count: u32,
    /// The largest MTU whose frames fit the UMEM's chunks.
    pub max_mtu: usize,
    /// Whether the program reinserts offloaded VLAN tags.
    pub restores_vlan_tags: bool,
    pub is_zero_copy: bool,
}

impl Requirements {
    pub fn is_zero_copy(&self) -> bool {
        matches!(self, Self::Xdp(xdp) if xdp.is_zero_copy)
    }

    pub fn check(&self, link: &Link, info: &LinkInfo) -> Result<()> {
        let name = &link.name;
        let Self::Xdp(xdp) = self else {
            // Unlike GRO, LRO does not record how to segment a merged frame again.
            ensure!(
                !link.has_lro(),
                "{name} has LRO on, which merges TCP segments into frames that cannot be \
                 forwarded: run `ethtool -K {name} lro off`"
            );
            return Ok(());
        };
        ensure!(
            info.xdp_program == xdp.program,
            "the XDP program on {name} was detached, so frames go to the host's stack: restart"
        );
        let (queue_count, served_count) = (link.receive_queues().0, xdp.queue_count);
        ensure!(
            queue_count <= served_count,
            "{name} now has {queue_count} receive queues, but only {served_count} have an AF_XDP \
             socket: restart to serve them all"
        );
        let (mtu, max_mtu) = (link.mtu(), xdp.max_mtu);
        ensure!(
            mtu <= max_mtu,
            "{name} now has MTU {mtu}, but the AF_XDP buffers fit MTU {max_mtu}: restart to \
             allocate larger ones"
        );
        if !xdp.restores_vlan_tags {
            check_vlan_tags_are_visible(link)?;
        }
        Ok(())
    }
}

/// Rejects a port that removes VLAN tags before XDP runs.
pub fn check_vlan_tags_are_visible(link: &Link) -> Result<()> {
    if !link.strips_vlan_tags() {
        return Ok(());
    }
    // A veth's peer may be in another namespace, so the port's own setting stands for both.
    let peer_step = match link.is_veth() {
        true => {
            " (that takes Linux 6.8, with BTF and the BPF JIT): run `ethtool -K PEER txvlan off \
             tx-vlan-stag-hw-insert off` on its peer, then"
        }
        false => ": run",
    };
    let name = &link.name;
    anyhow::bail!(
        "XDP would not see the VLAN tags on {name}{peer_step} `ethtool -K {name} rxvlan off`, or use --io packet"
    )
}
