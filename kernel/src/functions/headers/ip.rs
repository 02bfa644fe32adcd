//! IPv4, IPv6, their options and extension headers, and the start of the transport header.

use core::ops::Range;

use super::Bytes;
use super::link::{IPV4, IPV6, NextHeader};

/// The IP protocol number of TCP.
pub const TCP: u8 = 6;
/// The IP protocol number of UDP.
pub const UDP: u8 = 17;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;

/// IPv6 options, as their type and length bytes.
const JUMBO_PAYLOAD_OPTION: u32 = 0xc204;
const HOME_ADDRESS_OPTION: u32 = 0xc910;

const TRANSPARENT_ETHERNET: u32 = 0x6558;
const VXLAN_VNI_FLAG: u32 = 0x0800_0000;

/// The location of a frame's IP header. All offsets are from the start of the frame.
#[derive(Clone, Copy, Debug)]
pub struct Ip {
    /// The offset of the header.
    pub start: u32,
    /// The end of IPv4's options, or of IPv6's fixed header.
    pub end: u32,
    /// Whether it is IPv6.
    pub is_v6: bool,
}

/// The location of an IP packet's transport header.
#[derive(Clone, Copy, Debug)]
pub struct Transport {
    /// The IP protocol number.
    pub protocol: u8,
    /// The offset of the header.
    pub start: u32,
    /// The offset of the pseudo-header's source address.
    pub source: u32,
    /// The offset of the pseudo-header's destination address: with a source route, the last hop.
    pub destination: u32,
}

impl Ip {
    /// Finds the IP header after the Ethernet header and any VLAN tags, if it is within `len` bytes.
    #[inline(always)]
    pub fn find(frame: &(impl Bytes + ?Sized), len: u32) -> Option<Self> {
        let header = NextHeader::after_ethernet(frame, 0).skip_vlan_tags(frame);
        Self::parse(frame, header, len)
    }

    /// Returns `header` if it is an IP header that lies within `len` bytes.
    #[inline(always)]
    pub fn parse(frame: &(impl Bytes + ?Sized), header: NextHeader, len: u32) -> Option<Self> {
        let start = header.start;
        let (size, is_v6) = match (header.ethertype, frame.read_u8(start)) {
            (IPV4, first @ 0x45..=0x4f) => (u32::from(first & 0xf) * 4, false),
            (IPV6, 0x60..=0x6f) => (40, true),
            _ => return None,
        };
        let end = start + size;
        (end <= len).then_some(Self { start, end, is_v6 })
    }

    /// Returns the end of the IP packet, or `None` if its headers give no length. Segmentation
    /// offload leaves the length field zero, and so does an IPv6 jumbogram (RFC 2675).
    #[inline(always)]
    pub fn find_packet_end(&self, frame: &(impl Bytes + ?Sized)) -> Option<u32> {
        let (field, length_start) = self.length_field();
        let mut length = frame.read_u16(field);
        if length == 0 && self.is_v6 && frame.read_u8(self.start + 6) == HOP_BY_HOP {
            let end = self.end + (u32::from(frame.read_u8(self.end + 1)) + 1) * 8;
            let option = find_ipv6_option(frame, self.end..end, JUMBO_PAYLOAD_OPTION)?;
            length = frame.read_u32(option);
        }
        (length != 0).then(|| length_start.saturating_add(length))
    }

    /// The size of an IP address in bytes.
    #[inline(always)]
    pub fn address_size(&self) -> u32 {
        if self.is_v6 { 16 } else { 4 }
    }

    /// Returns the offset of the length field, and the offset from which that length counts.
    #[inline(always)]
    pub fn length_field(&self) -> (u32, u32) {
        match self.is_v6 {
            true => (self.start + 4, self.end),
            false => (self.start + 2, self.start),
        }
    }

    /// Finds the transport header after any options and extension headers. Returns `None` for a
    /// fragment, if those headers extend past `end`, or if the final destination is unknown.
    #[inline(always)]
    pub fn transport(&self, frame: &(impl Bytes + ?Sized), end: u32) -> Option<Transport> {
        let source = self.start + if self.is_v6 { 8 } else { 12 };
        let mut transport = Transport {
            protocol: frame.read_u8(self.start + if self.is_v6 { 6 } else { 9 }),
            start: self.end,
            source,
            destination: source + self.address_size(),
        };
        if !self.is_v6 {
            if frame.read_u16(self.start + 6) & 0x3fff != 0 {
                return None;
            }
            self.follow_source_route(frame, &mut transport)?;
        }
        while transport.start <= end {
            let offset = transport.start;
            let size = match (transport.protocol, self.is_v6) {
                (AUTHENTICATION, _) => (u32::from(frame.read_u8(offset + 1)) + 2) * 4,
                (FRAGMENT, true) if frame.read_u16(offset + 2) & 0xfff9 != 0 => return None,
                (FRAGMENT, true) => 8,
                (HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS, true) => {
                    (u32::from(frame.read_u8(offset + 1)) + 1) * 8
                }
                _ => return Some(transport),
            };
            match transport.protocol {
                ROUTING if frame.read_u8(offset + 3) != 0 => {
                    transport.destination = match frame.read_u8(offset + 2) {
                        _ if size < 24 => return None,
                        0 | 2 => offset + size - 16,
                        // Segment routing lists the last hop first.
                        4 => offset + 8,
                        _ => return None,
                    }
                }
                DESTINATION_OPTIONS => {
                    // In Mobile IPv6 the pseudo-header's source is the home address (RFC 6275).
                    let home_address =
                        find_ipv6_option(frame, offset..offset + size, HOME_ADDRESS_OPTION);
                    transport.source = home_address.unwrap_or(transport.source);
                }
                _ => {}
            }
            (transport.protocol, transport.start) = (frame.read_u8(offset), offset + size);
        }
        None
    }

    #[inline(always)]
    fn follow_source_route(
        &self,
        frame: &(impl Bytes + ?Sized),
        transport: &mut Transport,
    ) -> Option<()> {
        let mut offset = self.start + 20;
        while offset < self.end {
            let type_code = frame.read_u8(offset);
            let size = match type_code {
                0 => break,
                1 => 1,
                _ => Some(u32::from(frame.read_u8(offset + 1))).filter(|&size| size >= 2)?,
            };
            if offset + size > self.end {
                return None;
            }
            let is_route = matches!(type_code, 131 | 137) && size >= 7;
            if is_route && u32::from(frame.read_u8(offset + 2)) <= size {
                transport.destination = offset + size - 4;
            }
            offset += size;
        }
        Some(())
    }
}

impl Transport {
    /// Returns the first header inside a VXLAN or Geneve tunnel, if the UDP payload looks like one.
    /// Tunnels can use any port, so the caller must confirm the result.
    #[inline(always)]
    pub fn guess_tunnel_payload(&self, frame: &(impl Bytes + ?Sized)) -> Option<NextHeader> {
        if self.protocol != UDP {
            return None;
        }
        let (word, start) = (frame.read_u32(self.start + 8), self.start + 16);
        let geneve_end = start + (word >> 24 & 0x3f) * 4;
        let ethernet_start = match word & 0xffff {
            TRANSPARENT_ETHERNET => geneve_end,
            ethertype @ (IPV4 | IPV6) => return Some(NextHeader::new(ethertype, geneve_end)),
            _ if word & VXLAN_VNI_FLAG != 0 => start,
            _ => return None,
        };
        Some(NextHeader::after_ethernet(frame, ethernet_start))
    }
}

/// Returns the offset of an option's data in the IPv6 extension header at `header`.
/// `type_and_length` is the option's first two bytes.
#[inline(always)]
fn find_ipv6_option(
    frame: &(impl Bytes + ?Sized),
    header: Range<u32>,
    type_and_length: u32,
) -> Option<u32> {
    let mut offset = header.start + 2;
    while offset + 2 + (type_and_length & 0xff) <= header.end {
        match frame.read_u16(offset) {
            option if option == type_and_length => return Some(offset + 2),
            // Pad1 has no length byte.
            0..=0xff => offset += 1,
            option => offset += 2 + (option & 0xff),
        }
    }
    None
}
