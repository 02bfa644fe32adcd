//! Checksums that a sender left for its NIC to finish. A veth has no NIC, so they arrive with
//! only the pseudo-header's sum in their place.

use crc::{CRC_32_ISCSI, Crc};
use etherparse::checksum::Sum16BitWords;
use gpudev::Packet;
use gpudev::kernel::batch::{Ip, TCP, UDP};

use super::ETHERNET_HEADER;
use super::layer::{Layer, SCTP, word};

/// How far into a payload an inner IP header is looked for. Geneve's options alone can take 252
/// bytes, but most UDP is no tunnel at all, and must stay cheap.
const REACH: usize = 512;
pub const UDP_REACH: usize = 80;
/// VXLAN's standard port, the one that Linux takes by default, and Geneve's.
pub const TUNNEL_PORTS: [u16; 3] = [4789, 8472, 6081];
/// An IPv4 header and a UDP header.
pub const SHORTEST_INNER: usize = 28;
const ICMP: u8 = 1;
const ESP: u8 = 50;
const ICMP_V6: u8 = 58;
static CRC32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// Where a checksum starts to cover a frame, and where it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfinished {
    pub start: usize,
    pub field: usize,
}

impl Unfinished {
    /// Recognises an unfinished TCP, UDP, GRE or SCTP checksum where the kernel does not say. A right
    /// checksum can look the same, and finishing that leaves it as it was.
    ///
    /// In a tunnel it is the inner one: the sender has made the outer one to fit.
    pub fn find(frame: &[u8]) -> Option<Self> {
        let Some(outer) = Layer::outermost(frame) else {
            // A sender finishes its checksums before it makes fragments.
            if Ip::find(frame, frame.len() as u32).is_some() {
                return None;
            }
            // MPLS, for one.
            return Self::search(frame, ETHERNET_HEADER, REACH);
        };
        let reach = match outer.protocol {
            TCP | SCTP | ESP | ICMP | ICMP_V6 => return Self::of(outer, frame),
            UDP if !TUNNEL_PORTS.contains(&word(frame, outer.start + 2)?) => UDP_REACH,
            _ => REACH,
        };
        // Once finished, the inner part will sum to the complement of what its field holds now.
        // If the outer checksum was not made to fit that, the inner packet is only a payload.
        let fits = |inner: &Self| {
            outer.checksum(frame).is_none_or(|(outer, seed)| {
                let sum = Sum16BitWords::new()
                    .add_2bytes(seed)
                    .add_slice(&frame[outer.start..inner.start])
                    .add_2bytes([!frame[inner.field], !frame[inner.field + 1]]);
                sum.ones_complement() == 0
            })
        };
        let inner = Self::search(frame, outer.start, reach).filter(fits);
        inner.or_else(|| Self::of(outer, frame))
    }

    #[inline]
    fn search(frame: &[u8], from: usize, reach: usize) -> Option<Self> {
        let last = frame.len().checked_sub(SHORTEST_INNER)?.min(from + reach);
        if last < from || !Layer::may_start(frame, from, last) {
            return None;
        }
        (from..last + 1)
            .step_by(2)
            .find_map(|start| Self::of(Layer::at(frame, start)?, frame))
    }

    #[inline(always)]
    fn of(layer: Layer, frame: &[u8]) -> Option<Self> {
        let (checksum, seed) = layer.checksum(frame)?;
        (frame[checksum.field..][..2] == seed).then_some(checksum)
    }

    /// Computes it afresh, from `seed` and the rest of `frame`.
    pub fn redo(self, frame: &mut [u8], seed: [u8; 2]) {
        frame[self.field..][..2].copy_from_slice(&seed);
        self.finish(frame);
    }

    /// SCTP's is a CRC of four bytes. Only its place tells it from the others.
    pub fn is_crc(self) -> bool {
        self.field - self.start == 8
    }

    /// Does the NIC's work over the rest of `frame`, and returns what the field held.
    pub fn finish(self, frame: &mut [u8]) -> Option<[u8; 2]> {
        if self.is_crc() {
            let crc = CRC32C.checksum(frame.get(self.start..)?).to_le_bytes();
            let field = frame.get_mut(self.field..)?.first_chunk_mut();
            *field.filter(|field| **field == [0; 4])? = crc;
            return Some([0; 2]);
        }
        let sum = Sum16BitWords::new().add_slice(frame.get(self.start..)?);
        let field = frame.get_mut(self.field..)?.first_chunk_mut()?;
        // Zero means "none" to UDP, and all ones is the same number to TCP.
        let is_udp = self.field - self.start == 6;
        let checksum = if is_udp {
            sum.to_ones_complement_with_no_zero()
        } else {
            sum.ones_complement()
        };
        Some(std::mem::replace(field, checksum.to_ne_bytes()))
    }
}

/// Finishes a frame's checksum, if it is unfinished. A longer chain is put together in `joined`.
pub fn finish_chain(chain: &mut [Packet], joined: &mut Vec<u8>) -> Option<()> {
    if let [only] = chain {
        let frame = only.data_mut()?;
        return Unfinished::find(frame)?.finish(frame).map(drop);
    }
    joined.clear();
    for segment in &*chain {
        joined.extend_from_slice(segment.data()?);
    }
    let checksum @ Unfinished { field, .. } = Unfinished::find(joined)?;
    checksum.finish(joined)?;
    let end = field + if checksum.is_crc() { 4 } else { 2 };
    chain[0].write(field, &joined[field..end]).ok()
}
