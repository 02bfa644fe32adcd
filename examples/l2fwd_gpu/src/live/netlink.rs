//! The rtnetlink requests that have no ioctl: altnames, statistics and XDP's extended ack.

use std::os::fd::{AsRawFd, RawFd};

use netlink_packet_core::{
    DefaultMessage, DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_REQUEST, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NlasIterator, parse_string, parse_u32,
};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

use super::sys;

// From <linux/if_link.h>.
const IFLA_XDP_FD: u16 = 1;
const IFLA_XDP_FLAGS: u16 = 3;
const IFLA_XDP_DRV_PROG_ID: u16 = 5;
const IFLA_XDP_SKB_PROG_ID: u16 = 6;
const IFLA_XDP_EXPECTED_FD: u16 = 8;
const XDP_FLAGS_UPDATE_IF_NOEXIST: u32 = 1;
const XDP_FLAGS_REPLACE: u32 = 1 << 4;
/// The size of `struct ifinfomsg`, and the offset of its `ifi_index`.
const LINK_HEADER_SIZE: usize = 16;
const INDEX_OFFSET: usize = 4;

#[derive(Debug, PartialEq)]
pub struct NetlinkError {
    pub errno: Errno,
    /// The message of the extended ack.
    pub reason: Option<String>,
}

impl From<Errno> for NetlinkError {
    fn from(errno: Errno) -> Self {
        Self {
            errno,
            reason: None,
        }
    }
}

type Result<T> = std::result::Result<T, NetlinkError>;

/// The values are the `XDP_FLAGS_*_MODE` bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpMode {
    /// Native if the driver has XDP, and otherwise generic.
    Default = 0,
    Generic = 1 << 1,
    Native = 1 << 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttachedProgram {
    pub id: u32,
    pub mode: XdpMode,
}

/// The drop counters of `struct rtnl_link_stats64`.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkStatistics {
    pub rx_dropped: u64,
    pub tx_dropped: u64,
    pub rx_over_errors: u64,
    pub rx_fifo_errors: u64,
    pub rx_missed_errors: u64,
}

impl LinkStatistics {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let counters = bytes.as_chunks().0;
        let get_counter = |index: usize| counters.get(index).copied().map(u64::from_ne_bytes);
        Some(Self {
            rx_dropped: get_counter(6)?,
            tx_dropped: get_counter(7)?,
            rx_over_errors: get_counter(11)?,
            rx_fifo_errors: get_counter(14)?,
            rx_missed_errors: get_counter(15)?,
        })
    }
}

pub struct LinkInfo {
    pub index: u32,
    /// The primary name.
    pub name: String,
    pub statistics: LinkStatistics,
    pub xdp_program: Option<AttachedProgram>,
}

impl LinkInfo {
    fn parse(message: &[u8]) -> Option<Self> {
        let (header, attributes) = message.split_at_checked(LINK_HEADER_SIZE)?;
        let xdp_attributes = find_attribute(attributes, libc::IFLA_XDP).unwrap_or_default();
        let modes = [
            (IFLA_XDP_DRV_PROG_ID, XdpMode::Native),
            (IFLA_XDP_SKB_PROG_ID, XdpMode::Generic),
        ];
        Some(Self {
            index: u32::from_ne_bytes(*header[INDEX_OFFSET..].first_chunk()?),
            name: parse_string(find_attribute(attributes, libc::IFLA_IFNAME)?).ok()?,
            statistics: LinkStatistics::parse(find_attribute(attributes, libc::IFLA_STATS64)?)?,
            xdp_program: modes.into_iter().find_map(|(kind, mode)| {
                let id = parse_u32(find_attribute(xdp_attributes, kind)?).ok()?;
                Some(AttachedProgram { id, mode })
            }),
        })
    }
}

/// Finds an interface by its primary name or an altname.
pub fn find_link(name: &str) -> Result<LinkInfo> {
    let kind = match name.len() < libc::IFNAMSIZ {
        true => libc::IFLA_IFNAME,
        false => libc::IFLA_ALT_IFNAME,
    };
    let name = DefaultNla::new(kind, [name.as_bytes(), &[0]].concat());
    query_link(0, &[name])
}

/// Also waits for a carrier change that the kernel is applying, because it takes the RTNL lock.
pub fn get_link(index: u32) -> Result<LinkInfo> {
    query_link(index, &[])
}

/// Attaches `program` unless the interface has one. Unlike a BPF link, it outlives the process.
pub fn attach_xdp(index: u32, program: RawFd, mode: XdpMode) -> Result<()> {
    let flags = XDP_FLAGS_UPDATE_IF_NOEXIST | mode as u32;
    set_xdp(
        index,
        &[(IFLA_XDP_FD, program), (IFLA_XDP_FLAGS, flags as i32)],
    )
}

/// Detaches `program`. Fails with `EBUSY` if a BPF link holds the interface, and with `EEXIST` if
/// it has another program.
pub fn detach_xdp(index: u32, program: RawFd, mode: XdpMode) -> Result<()> {
    let flags = XDP_FLAGS_REPLACE | mode as u32;
    set_xdp(
        index,
        &[
            (IFLA_XDP_FD, -1),
            (IFLA_XDP_FLAGS, flags as i32),
            (IFLA_XDP_EXPECTED_FD, program),
        ],
    )
}

fn set_xdp(index: u32, values: &[(u16, i32)]) -> Result<()> {
    let mut nested = Vec::new();
    for (kind, value) in values {
        append(
            &mut nested,
            &[DefaultNla::new(*kind, value.to_ne_bytes().into())],
        )?;
    }
    let attribute = DefaultNla::new(libc::IFLA_XDP | NLA_F_NESTED, nested);
    send_request(libc::RTM_SETLINK, NLM_F_ACK, index, &[attribute]).map(drop)
}

fn query_link(index: u32, attributes: &[DefaultNla]) -> Result<LinkInfo> {
    let reply = send_request(libc::RTM_GETLINK, 0, index, attributes)?;
    Ok(LinkInfo::parse(&reply).ok_or(Errno::EBADMSG)?)
}

fn find_attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut attributes = NlasIterator::new(attributes).ok()?;
    Some(
        attributes
            .find(|attribute| attribute.kind_bare() == kind)?
            .value(),
    )
}

fn append(buffer: &mut Vec<u8>, value: &(impl Emitable + ?Sized)) -> nix::Result<()> {
    value.emit(buffer).map_err(|_| Errno::EMSGSIZE)
}

/// Returns the payload of the reply, which is empty for an ack.
fn send_request(kind: u16, flags: u16, index: u32, attributes: &[DefaultNla]) -> Result<Vec<u8>> {
    let mut payload = vec![0; LINK_HEADER_SIZE];
    payload[INDEX_OFFSET..][..4].copy_from_slice(&index.to_ne_bytes());
    append(&mut payload, attributes)?;
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST | flags;
    let payload = NetlinkPayload::InnerMessage(DefaultMessage::new(kind, payload));
    let mut request = Vec::new();
    append(&mut request, &NetlinkMessage::new(header, payload))?;

    let socket = socket(
        AddressFamily::Netlink,
        SockType::Raw,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkRoute,
    )?;
    sys::set_option(&socket, libc::SOL_NETLINK, libc::NETLINK_EXT_ACK, 1)?;
    let fd = socket.as_raw_fd();
    // The kernel queues its reply before `send` returns, so `recv` does not block.
    send(fd, &request, MsgFlags::empty())?;
    let mut reply = vec![0; recv(fd, &mut [], MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC)?];
    recv(fd, &mut reply, MsgFlags::empty())?;

    let reply = NetlinkMessage::<DefaultMessage>::deserialize(reply).map_err(|_| Errno::EBADMSG)?;
    match reply.payload {
        NetlinkPayload::InnerMessage(message) => Ok(message.payload().into()),
        NetlinkPayload::Error(error) if !error.is_ack() => Err(NetlinkError {
            errno: Errno::from_raw(-error.code),
            reason: error.extended_ack_message().map(Into::into),
        }),
        _ => Ok(Vec::new()),
    }
}
