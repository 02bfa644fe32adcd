//! Opens AF_XDP sockets on every receive queue of the ports, or says what to change.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use gpudev::Device;
use nix::errno::Errno;

use super::bpf::{Flags, SocketMap};
use super::requirements::{Requirements, XdpRequirements, check_vlan_tags_are_visible};
use super::screen::Suspicion;
use super::xdp::XdpPort;
use super::xdp_attach::{BPF_CAPABILITIES, attach_program, explain_missing_capability};
use super::xdp_layout::Layout;
use super::xdp_program;
use super::xdp_side::Side;
use super::xdp_socket::{Buffers, XdpSocket};
use super::{Link, opposite};
use crate::region::Region;

/// Buffers for one thread, and the fewest for one socket.
const BUFFERS: usize = 16_384;
const FEWEST_BUFFERS: usize = 2048;

/// A port's receive queues, and the program that feeds their sockets.
struct Intake {
    queues: u32,
    sockets: SocketMap,
    bpf_link: OwnedFd,
    restores_vlan_tags: bool,
    /// Where a veth's program tells of unfinished checksums. Such a one also drops metadata.
    flags: Option<Arc<Flags>>,
}

struct Setup<'a> {
    links: &'a [Link],
    intakes: Vec<Intake>,
    threads: usize,
    layout: Layout,
    is_veth_only: bool,
    allows_zero_copy: bool,
}

impl XdpPort {
    /// Deals the ports' receive queues out to `threads` queues of ours.
    pub fn open(
        device: &Device,
        links: &[Link],
        threads: usize,
        may_resize: bool,
        allows_zero_copy: bool,
    ) -> Result<Vec<Self>> {
        let mtu = links.iter().map(Link::mtu).max().unwrap_or(0);
        let is_veth_only = links.iter().all(Link::is_veth);
        let mut layout = Layout::new(mtu, is_veth_only);
        let intake = |link| Intake::new(link, threads, layout.is_chained);
        let intakes = links.iter().map(intake).collect::<Result<Vec<_>>>()?;
        if !may_resize && intakes.iter().all(|intake| intake.flags.is_some()) {
            layout.condense(mtu);
        }
        let setup = Setup {
            links,
            intakes,
            threads,
            layout,
            is_veth_only,
            allows_zero_copy,
        };
        let shares = (0..threads as u32)
            .map(|thread| setup.share(device, thread))
            .collect::<Result<Vec<_>>>()?;
        for (link, intake) in links.iter().zip(setup.intakes) {
            let mut sides = shares.iter().flat_map(|(sides, _)| sides);
            link.start_monitoring(Requirements::Xdp(XdpRequirements {
                _bpf_link: intake.bpf_link,
                program: link.update_statistics()?.xdp_program,
                queue_count: intake.queues,
                max_mtu: layout.max_mtu(),
                restores_vlan_tags: intake.restores_vlan_tags,
                is_zero_copy: sides.any(|side| side.link.index == link.index && side.is_zero_copy),
            }))?;
        }
        let port = |(sides, region)| Self::new(sides, region, layout);
        Ok(shares.into_iter().map(port).collect())
    }
}

impl Setup<'_> {
    /// One thread's sockets and their memory. It sends by its first socket on each port.
    fn share(&self, device: &Device, thread: u32) -> Result<(Vec<Side>, Region)> {
        let queues_of = |port: usize| (thread..self.intakes[port].queues).step_by(self.threads);
        let sockets: usize = (0..self.links.len())
            .map(|port| queues_of(port).len())
            .sum();
        let owns = (BUFFERS / sockets.next_power_of_two()).max(FEWEST_BUFFERS);
        let region = Region::allocate_pinned(device, sockets * owns * self.layout.size)?;
        let mut sides: Vec<Side> = Vec::new();
        for (port, (link, intake)) in self.links.iter().zip(&self.intakes).enumerate() {
            let other = opposite(port, self.links.len());
            for queue in queues_of(port) {
                // A UMEM has one mode, so each port registers the region itself and gets the best
                // mode of its driver. Veths all copy, and one mapping costs the kernel less.
                let shares_umem = |side: &&Side| self.is_veth_only || side.link.index == link.index;
                let buffers = match sides.iter().find(shares_umem) {
                    None => Buffers::New {
                        region: &region,
                        layout: self.layout,
                        allows_zero_copy: self.allows_zero_copy,
                    },
                    Some(first) => Buffers::SharedWith(&first.socket),
                };
                let sends = if queue == thread {
                    owns * queues_of(other).len()
                } else {
                    1
                };
                let socket = XdpSocket::open(link.index, queue, buffers, owns, sends)
                    .and_then(|socket| intake.sockets.insert(queue, &socket).map(|()| socket))
                    .map_err(explain(link, "an AF_XDP socket", "CAP_NET_RAW"))?;
                // Only a veth delivers checksums that were left for a NIC to finish.
                let suspicion =
                    (link.is_veth()).then(|| Suspicion::new(intake.flags.clone(), queue, owns));
                let exit = other * queues_of(0).len();
                let own = self.layout.buffers(sides.len(), owns);
                sides.push(Side::new(socket, link, exit, suspicion, self.layout, own));
            }
        }
        Ok((sides, region))
    }
}

impl Intake {
    fn new(link: &Link, threads: usize, is_chained: bool) -> Result<Self> {
        check_queue_counts(link, threads)?;
        let max_queue_count = link.get_max_queue_counts().iter().sum::<u32>();
        let capacity = max_queue_count.max(link.receive_queues().0);
        let sockets =
            SocketMap::new(capacity).map_err(explain(link, "a BPF map", BPF_CAPABILITIES))?;
        let for_veth = || xdp_program::for_veth(&sockets, is_chained, link.index, capacity);
        let veth_program = link.is_veth().then(for_veth).flatten();
        let restores_vlan_tags = veth_program.is_some();
        let (program, flags) = match veth_program {
            Some(loaded) => loaded,
            None => {
                let program = xdp_program::plain(&sockets, is_chained).map_err(explain(
                    link,
                    "an XDP program",
                    BPF_CAPABILITIES,
                ))?;
                check_vlan_tags_are_visible(link)?;
                (program, None)
            }
        };
        let bpf_link = attach_program(link, &program)?;
        Ok(Self {
            // Counted after the attachment, for which virtio-net adds queues.
            queues: link.receive_queues().0,
            sockets,
            bpf_link,
            restores_vlan_tags,
            flags: flags.map(Arc::new),
        })
    }
}

fn check_queue_counts(link: &Link, threads: usize) -> Result<()> {
    let (name, receive) = (&link.name, link.receive_queues());
    // A socket past the last send queue would bind, and never send.
    for (role, (queues, kind)) in [("receive", receive), ("send", link.send_queues())] {
        ensure!(
            queues as usize >= threads,
            "{name} has too few {role} queues for XDP: give --queues {queues}, or run \
             `ethtool -L {name} {kind} {threads}`"
        );
    }
    Ok(())
}

fn explain(link: &Link, what: &str, capability: &str) -> impl FnOnce(Errno) -> anyhow::Error {
    move |error| {
        let name = &link.name;
        let fix = match error {
            Errno::EPERM | Errno::EACCES => explain_missing_capability(capability),
            Errno::ENOBUFS => explain_missing_capability("CAP_IPC_LOCK"),
            Errno::EBUSY => "another process has an AF_XDP socket there: stop it".into(),
            Errno::EINVAL | Errno::EOPNOTSUPP if Layout::new(link.mtu(), false).is_chained => {
                format!(
                    "XDP here cannot carry this MTU: run `ip link set dev {name} mtu 1500`, on a veth's peer too, or use --io packet"
                )
            }
            error => format!("{}: use --io packet", error.desc()),
        };
        anyhow!("cannot set up {what} for {name}: {fix}")
    }
}
