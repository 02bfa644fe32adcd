//! Live ports. The device works on each frame where the kernel put it.

mod assembler;
mod bpf;
mod carrier;
mod checksum;
mod fetch;
mod layer;
mod link;
mod netlink;
mod nic_drops;
mod offloads;
mod packet;
mod packet_socket;
mod requirements;
mod screen;
mod sender;
mod sys;
mod tunnel;
mod xdp;
mod xdp_attach;
mod xdp_layout;
mod xdp_program;
mod xdp_ring;
mod xdp_setup;
mod xdp_side;
mod xdp_socket;
mod xdp_stock;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use gpudev::Packet;
use gpudev::kernel::batch::is_vlan_tag;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

pub use link::Link;
pub use packet::PacketPort;
pub use xdp::XdpPort;

const ADDRESSES: usize = 12;
const ETHERNET_HEADER: usize = 14;
const VLAN_TAG: usize = 4;

pub fn open_links(names: &[String]) -> Result<Vec<Link>> {
    let links = names
        .iter()
        .map(|name| Link::open(name))
        .collect::<Result<Vec<_>>>()?;
    if let [a, b] = &links[..] {
        ensure!(
            a.index != b.index,
            "{} is named twice: name it once to reflect frames",
            a.name
        );
    }
    Ok(links)
}

/// Whether a frame of `len` bytes may leave by a port. Up to two VLAN tags may pass its MTU.
#[inline]
fn fits_mtu(headers: &[u8], len: usize, mtu: usize) -> bool {
    let is_tag =
        |at: &usize| layer::word(headers, *at).is_some_and(|kind| is_vlan_tag(kind.into()));
    let tags = || [12, 16].into_iter().take_while(is_tag).count();
    len <= ETHERNET_HEADER + mtu || len <= ETHERNET_HEADER + mtu + tags() * VLAN_TAG
}

fn ends_frame(segment: &Packet) -> bool {
    !segment.is_continued()
}

/// The port that a frame leaves by: the other one, or the only one.
fn opposite(side: usize, sides: usize) -> usize {
    sides - 1 - side
}

/// A burst starts after the last socket that gave frames, so that a flood on one cannot starve others.
fn in_turn(last: usize, sockets: usize) -> impl Iterator<Item = usize> {
    (last + 1..sockets).chain(0..=last)
}

/// Sleeps until one of the sockets is ready, a signal comes, or the time is over.
fn sleep_on<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    ready: PollFlags,
    timeout: Duration,
) -> Result<bool> {
    let mut polled: Vec<_> = sockets
        .into_iter()
        .map(|fd| PollFd::new(fd, ready))
        .collect();
    let count = match ppoll(&mut polled, Some(timeout.into()), None) {
        Err(Errno::EINTR) => 0,
        count => count?,
    };
    for socket in polled {
        if socket
            .revents()
            .is_some_and(|events| events.contains(PollFlags::POLLERR))
        {
            sys::clear_error(socket);
        }
    }
    Ok(count > 0)
}
