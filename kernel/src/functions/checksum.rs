//! Verifies IPv4, TCP and UDP checksums.

use super::headers::{Bytes, Ip, LinkType, NextHeader, TCP, Transport, UDP};
use super::warp_reader::{WarpReader, fold_checksum, reduce_checksum};
use crate::{Packet, Verdict};

/// The ones'-complement sum of data that includes its correct checksum.
const VALID_SUM: u16 = 0xffff;
/// How many nested IP packets are searched for a partial checksum, including the outermost.
const MAX_NESTING_DEPTH: u32 = 3;

/// What [`capture_checksum`] needs to know about a packet from a capture file.
///
/// ```
/// use gpudev_kernel::functions::CaptureInfo;
///
/// let raw_ip = CaptureInfo { link_type: 101, is_truncated: false };
/// assert!(raw_ip.is_supported());
/// assert_eq!(CaptureInfo::from_word(raw_ip.to_word()), raw_ip);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CaptureInfo {
    /// The `LINKTYPE_` value of pcap and pcapng.
    pub link_type: u16,
    /// Whether the snap length cut the packet: its captured length is less than its original length.
    pub is_truncated: bool,
}

impl CaptureInfo {
    /// Encodes it as a packet's word: `link_type` in bits 0 to 15, and `is_truncated` in bit 16.
    #[inline]
    pub const fn to_word(self) -> u32 {
        self.link_type as u32 | (self.is_truncated as u32) << 16
    }

    /// Decodes the result of [`to_word`](Self::to_word).
    #[inline]
    pub const fn from_word(word: u32) -> Self {
        Self {
            link_type: word as u16,
            is_truncated: word >> 16 & 1 != 0,
        }
    }

    /// Whether [`capture_checksum`] parses this link type. It forwards other packets unverified.
    #[inline]
    pub fn is_supported(self) -> bool {
        LinkType::from_pcap(self.link_type).is_some()
    }
}

/// Drops an Ethernet frame whose IPv4, TCP or UDP checksum is incorrect. It does not modify the
/// frame, and ignores the packet's word. Its shape is `warp`.
///
/// It parses VLAN tags, MPLS, PPPoE, LLC/SNAP, IPv4 options and IPv6 extension headers, and ignores
/// padding. It forwards what it cannot verify: other protocols, the payload of a fragment or of a
/// truncated packet, and a partial checksum that the sender left for its NIC to complete.
#[inline(always)]
pub fn checksum(packet: &mut Packet) -> Verdict {
    verify_frame(packet, LinkType::Ethernet, None)
}

/// Like [`checksum`], for a packet from a capture file, whose word is [`CaptureInfo::to_word`].
///
/// It also accepts what only a capture on a Windows or BSD sender shows: an IPv4 header checksum of
/// zero, and a partial TCP checksum that omits the length.
#[inline(always)]
pub fn capture_checksum(packet: &mut Packet) -> Verdict {
    let capture = CaptureInfo::from_word(packet.word());
    match LinkType::from_pcap(capture.link_type) {
        Some(link_type) => verify_frame(packet, link_type, Some(capture)),
        None => Verdict::Forward,
    }
}

#[inline(always)]
fn verify_frame(packet: &Packet, link_type: LinkType, capture: Option<CaptureInfo>) -> Verdict {
    // SAFETY: the reader is dropped before this call returns.
    let reader = unsafe { WarpReader::from_packet(packet) };
    let Some(mut header) = NextHeader::after_link_layer(&reader, link_type) else {
        return Verdict::Forward;
    };
    // With local checksum offload, Linux computes a tunnel's outer UDP checksum as if the inner
    // checksum were complete. Until it is, both checksums are off by the same amount.
    let mut outer_sum = None;
    for _ in 0..MAX_NESTING_DEPTH {
        let mismatch = match verify_ip_packet(&reader, header, capture) {
            None | Some(Status::Valid) if outer_sum.is_none() => return Verdict::Forward,
            Some(Status::Mismatch(mismatch)) if outer_sum.is_none_or(|sum| sum == mismatch.sum) => {
                mismatch
            }
            _ => break,
        };
        if mismatch.is_partial_checksum(&reader, capture.is_some()) {
            return Verdict::Forward;
        }
        let Some(inner) = mismatch.transport.guess_tunnel_payload(&reader) else {
            break;
        };
        (header, outer_sum) = (inner, Some(mismatch.sum));
    }
    Verdict::Drop
}

enum Status {
    Valid,
    Invalid,
    Mismatch(Mismatch),
}

/// A TCP or UDP checksum that is either incorrect or partial.
struct Mismatch {
    transport: Transport,
    /// The length of the transport header and payload.
    size: u32,
    /// This lane's part of the sum of the pseudo-header's addresses.
    address_sum: u16,
    /// The sum of the pseudo-header, transport header and payload.
    sum: u16,
}

impl Mismatch {
    /// Whether the checksum field holds the sum of the pseudo-header, which is what a network stack
    /// stores there for checksum offload (`CHECKSUM_PARTIAL` in Linux).
    #[inline(always)]
    fn is_partial_checksum(&self, reader: &WarpReader, is_capture: bool) -> bool {
        let Transport {
            protocol, start, ..
        } = self.transport;
        let field = reader.read_u16(start + if protocol == TCP { 16 } else { 6 }) as u16;
        let without_length = reduce_checksum(self.address_sum.into(), protocol.into());
        field == fold_checksum(u64::from(without_length) + u64::from(self.size))
            // For segmentation offload, Windows and the BSDs let the NIC add each segment's length.
            || (is_capture && protocol == TCP && field == without_length)
    }
}

/// Verifies the IP packet at or after `header`. Returns `None` if there is nothing more to verify.
#[inline(always)]
fn verify_ip_packet(
    reader: &WarpReader,
    header: NextHeader,
    capture: Option<CaptureInfo>,
) -> Option<Status> {
    let len = reader.len();
    let ip = Ip::parse(reader, header.skip_to_ip(reader, len)?, len)?;
    if !ip.is_v6 && reduce_checksum(reader.partial_sum(ip.start..ip.end), 0) != VALID_SUM {
        let is_offloaded = capture.is_some() && reader.read_u16(ip.start + 10) == 0;
        if !is_offloaded {
            return Some(Status::Invalid);
        }
    }
    let end = match ip.find_packet_end(reader) {
        Some(end) if end <= len => end,
        None if !capture.is_some_and(|capture| capture.is_truncated) => len,
        _ => return None,
    };
    let transport = ip.transport(reader, end)?;
    let (start, ip_payload_size) = (transport.start, end - transport.start);
    let size = match transport.protocol {
        TCP if ip_payload_size >= 20 => ip_payload_size,
        UDP if ip_payload_size >= 8 => {
            let size = match reader.read_u16(start + 4) {
                // The length of a jumbogram does not fit in the field (RFC 2675).
                0 if ip_payload_size > 0xffff => ip_payload_size,
                size if (8..=ip_payload_size).contains(&size) => size,
                _ => return None,
            };
            if reader.read_u16(start + 6) == 0 {
                // Only IPv4 lets a sender omit the checksum.
                return ip.is_v6.then_some(Status::Invalid);
            }
            size
        }
        _ => return None,
    };
    let address_range = |start: u32| start..start + ip.address_size();
    let address_sum = fold_checksum(
        reader.partial_sum(address_range(transport.source))
            + reader.partial_sum(address_range(transport.destination)),
    );
    let sum = reduce_checksum(
        u64::from(address_sum) + reader.partial_sum(start..start + size),
        u64::from(transport.protocol) + u64::from(size),
    );
    Some(match sum {
        VALID_SUM => Status::Valid,
        _ => Status::Mismatch(Mismatch {
            transport,
            size,
            address_sum,
            sum,
        }),
    })
}
