//! Link-layer headers, and the encapsulations between them and the IP header.

use super::Bytes;

/// EtherTypes.
pub(super) const IPV4: u32 = 0x0800;
pub(super) const IPV6: u32 = 0x86dd;
const ARP: u32 = 0x0806;
const MPLS: u32 = 0x8847;
const MPLS_MULTICAST: u32 = 0x8848;
const PPP: u32 = 0x880b;
const PPPOE_SESSION: u32 = 0x8864;
const LLC: u32 = 0x8870;
/// In IEEE 802.3, a smaller value in the EtherType field is a length, and an LLC header follows.
const MAX_802_3_LENGTH: u32 = 1500;

/// Whether an EtherType starts a VLAN tag.
#[inline(always)]
pub fn is_vlan_tag(ethertype: u32) -> bool {
    matches!(ethertype, 0x8100 | 0x88a8 | 0x9100)
}

/// The format of a frame's first header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkType {
    Ethernet,
    RawIp,
    LinuxCooked,
    LinuxCookedV2,
    BsdLoopback,
    Ppp,
    Pppoe,
    CiscoHdlc,
    Ieee80211,
    Radiotap,
}

impl LinkType {
    /// Converts a `LINKTYPE_` value of pcap and pcapng. Returns `None` if it is not supported.
    #[inline(always)]
    pub fn from_pcap(link_type: u16) -> Option<Self> {
        Some(match link_type {
            1 => Self::Ethernet,
            // Old files have the platform's DLT_RAW, 12 or 14, in place of 101.
            12 | 14 | 101 | 228 | 229 => Self::RawIp,
            113 => Self::LinuxCooked,
            276 => Self::LinuxCookedV2,
            0 | 108 => Self::BsdLoopback,
            9 | 50 => Self::Ppp,
            51 => Self::Pppoe,
            104 => Self::CiscoHdlc,
            105 => Self::Ieee80211,
            127 => Self::Radiotap,
            _ => return None,
        })
    }
}

/// The protocol and offset of a header that has not been parsed yet.
#[derive(Clone, Copy, Debug)]
pub struct NextHeader {
    /// The protocol, as an EtherType.
    pub ethertype: u32,
    /// The offset of the header in the frame.
    pub start: u32,
}

impl NextHeader {
    #[inline(always)]
    pub(super) fn new(ethertype: u32, start: u32) -> Self {
        Self { ethertype, start }
    }

    /// Returns the header after the Ethernet header at offset `start`.
    #[inline(always)]
    pub fn after_ethernet(frame: &(impl Bytes + ?Sized), start: u32) -> Self {
        Self::new(frame.read_u16(start + 12), start + 14)
    }

    /// Returns the header after the frame's link-layer header, or `None` if it cannot lead to IP.
    #[inline(always)]
    pub fn after_link_layer(frame: &(impl Bytes + ?Sized), link_type: LinkType) -> Option<Self> {
        let (ethertype_offset, start) = match link_type {
            LinkType::Ethernet => (12, 14),
            LinkType::LinuxCooked => (14, 16),
            LinkType::LinuxCookedV2 => (0, 20),
            LinkType::CiscoHdlc => (2, 4),
            LinkType::RawIp => return Self::from_ip_version(frame, 0),
            LinkType::Ppp => return Some(Self::new(PPP, 0)),
            LinkType::Pppoe => return Some(Self::new(PPPOE_SESSION, 0)),
            LinkType::BsdLoopback => {
                // The address family is a 32-bit value in either byte order.
                let ethertype = match frame.read_u8(0) | frame.read_u8(3) {
                    2 => IPV4,
                    // AF_INET6 on Linux, Windows, NetBSD and OpenBSD, FreeBSD, and macOS.
                    10 | 23 | 24 | 28 | 30 => IPV6,
                    _ => return None,
                };
                return Some(Self::new(ethertype, 4));
            }
            LinkType::Ieee80211 | LinkType::Radiotap => {
                let start = match link_type {
                    LinkType::Radiotap => (frame.read_u16(2) as u16).swap_bytes().into(),
                    _ => 0,
                };
                return Self::after_ieee80211(frame, start);
            }
        };
        Some(Self::new(frame.read_u16(ethertype_offset), start))
    }

    #[inline(always)]
    fn from_ip_version(frame: &(impl Bytes + ?Sized), start: u32) -> Option<Self> {
        match frame.read_u8(start) >> 4 {
            4 => Some(Self::new(IPV4, start)),
            6 => Some(Self::new(IPV6, start)),
            _ => None,
        }
    }

    /// Returns the LLC header of the unencrypted IEEE 802.11 data frame at offset `start`.
    #[inline(always)]
    fn after_ieee80211(frame: &(impl Bytes + ?Sized), start: u32) -> Option<Self> {
        let control = frame.read_u16(start);
        let (is_data, is_protected) = (control & 0x4f00 == 0x0800, control & 0x40 != 0);
        let address4_size = if control & 3 == 3 { 6 } else { 0 };
        // A QoS frame has a QoS Control field, and an HT Control field if its Order bit is set.
        let qos_size = match control & 0x8080 {
            0x8080 => 6,
            0x8000 => 2,
            _ => 0,
        };
        (is_data && !is_protected).then_some(Self::new(LLC, start + 24 + address4_size + qos_size))
    }

    #[inline(always)]
    pub(super) fn skip_vlan_tags(mut self, frame: &(impl Bytes + ?Sized)) -> Self {
        while is_vlan_tag(self.ethertype) {
            self = Self::new(frame.read_u16(self.start + 2), self.start + 4);
        }
        self
    }

    /// Skips VLAN tags and LLC/SNAP, PPPoE, PPP and MPLS headers in a frame of `len` bytes. Returns
    /// the IP header, or `None` if the frame carries another protocol.
    #[inline(always)]
    pub fn skip_to_ip(mut self, frame: &(impl Bytes + ?Sized), len: u32) -> Option<Self> {
        loop {
            self = self.skip_vlan_tags(frame);
            if matches!(self.ethertype, IPV4 | IPV6) {
                return Some(self);
            }
            let start = Some(self.start).filter(|&start| start < len)?;
            let word = frame.read_u32(start);
            self = match self.ethertype {
                MPLS | MPLS_MULTICAST if word & 0x100 == 0 => Self::new(MPLS, start + 4),
                MPLS | MPLS_MULTICAST => return Self::guess_mpls_payload(frame, start + 4, len),
                // Version 1, type 1, and the code of session data (RFC 2516).
                PPPOE_SESSION if word >> 16 == 0x1100 => Self::new(PPP, start + 6),
                PPP => Self::after_ppp(word, start)?,
                0..=MAX_802_3_LENGTH | LLC => Self::after_llc(frame, word, start)?,
                _ => return None,
            };
        }
    }

    /// `word` is the first four bytes of the PPP header at offset `start`.
    #[inline(always)]
    fn after_ppp(word: u32, start: u32) -> Option<Self> {
        // The address and control bytes are optional, and an odd byte ends the protocol (RFC 1661).
        let (field, start) = match word >> 16 {
            0xff03 => (word & 0xffff, start + 2),
            field => (field, start),
        };
        let (protocol, size) = if field & 0x100 != 0 {
            (field >> 8, 1)
        } else {
            (field, 2)
        };
        let ethertype = match protocol {
            0x21 => IPV4,
            0x57 => IPV6,
            0x281 | 0x283 => MPLS,
            _ => return None,
        };
        Some(Self::new(ethertype, start + size))
    }

    /// `word` is the first four bytes of the LLC header at offset `start`.
    #[inline(always)]
    fn after_llc(frame: &(impl Bytes + ?Sized), word: u32, start: u32) -> Option<Self> {
        // IPv4 has its own service access point, 6.
        if word >> 8 == 0x06_06_03 {
            return Some(Self::new(IPV4, start + 3));
        }
        // SNAP carries an EtherType if its OUI is 00-00-00 (RFC 1042) or 00-00-F8 (IEEE 802.1H).
        let snap = frame.read_u32(start + 4);
        let has_ethertype = word == 0xaa_aa_03_00 && matches!(snap >> 16, 0 | 0xf8);
        has_ethertype.then_some(Self::new(snap & 0xffff, start + 8))
    }

    /// MPLS does not identify its payload, and the destination MAC address of an Ethernet pseudowire
    /// can start like an IP header (RFC 4928). The payload is therefore taken as IP only if its
    /// length field fits the frame, and it has no common EtherType at the offset of Ethernet's.
    #[inline(always)]
    fn guess_mpls_payload(frame: &(impl Bytes + ?Sized), start: u32, len: u32) -> Option<Self> {
        let header = Self::from_ip_version(frame, start)?;
        let length = frame.read_u16(start + if header.ethertype == IPV4 { 2 } else { 4 });
        let ethertype = Self::after_ethernet(frame, start).ethertype;
        let is_ethernet =
            is_vlan_tag(ethertype) || matches!(ethertype, IPV4 | IPV6 | ARP | MPLS | PPPOE_SESSION);
        (start + length <= len && !is_ethernet).then_some(header)
    }
}
