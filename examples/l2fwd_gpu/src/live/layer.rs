//! An IP packet within a frame: the outermost one, or one inside a tunnel.

use std::array;

use etherparse::checksum::Sum16BitWords;
use gpudev::kernel::batch::{Ip, TCP, UDP};

use super::checksum::Unfinished;

pub const SCTP: u8 = 132;
const GRE: u8 = 47;
const GRE_HAS_CHECKSUM: u8 = 0x80;

/// An IP header whose packet ends where the frame does, and what it carries.
#[derive(Clone, Copy)]
pub struct Layer {
    ip: Ip,
    pub protocol: u8,
    /// Of the header of `protocol`.
    pub start: usize,
    /// The source and the destination that its checksum covers.
    addresses: [usize; 2],
}

impl Layer {
    #[inline]
    pub fn outermost(frame: &[u8]) -> Option<Self> {
        Self::new(Ip::find(frame, frame.len() as u32)?, frame)
    }

    /// Tunnels' own headers vary, so an inner packet is found by trying each place.
    #[inline]
    pub fn at(frame: &[u8], start: usize) -> Option<Self> {
        let (size, is_v6) = match *frame.get(start)? {
            first @ 0x45..=0x4f => (u32::from(first & 0xf) * 4, false),
            0x60..=0x6f => (40, true),
            _ => return None,
        };
        let (start, end) = (start as u32, start as u32 + size);
        Self::new(Ip { start, end, is_v6 }, frame)
    }

    /// Whether a packet may start at an even distance from `first`, up to `last`: the word at its
    /// byte 2 or 4 would be its length. Without branches, this tries eight places at once. It
    /// reads up to 20 bytes past `last`.
    #[inline(always)]
    pub fn may_start(frame: &[u8], first: usize, last: usize) -> bool {
        let mut rest: [u16; 8] = array::from_fn(|lane| (frame.len() - first - 2 * lane) as u16);
        let mut found = [0u16; 8];
        for words in frame[first..last + 20]
            .as_chunks::<2>()
            .0
            .as_chunks::<8>()
            .0
        {
            for lane in 0..8 {
                let excess = u16::from_be_bytes(words[lane]).wrapping_sub(rest[lane]);
                found[lane] |= u16::from((excess == 2) | (excess == 4u16.wrapping_sub(40)));
                rest[lane] = rest[lane].wrapping_sub(16);
            }
        }
        found != [0; 8]
    }

    #[inline(always)]
    fn new(ip: Ip, frame: &[u8]) -> Option<Self> {
        let (field, from) = ip.length_field();
        if from as usize + usize::from(word(frame, field as usize)?) != frame.len() {
            return None;
        }
        let transport = ip.transport(frame, frame.len() as u32)?;
        Some(Self {
            ip,
            protocol: transport.protocol,
            start: transport.start as usize,
            addresses: [transport.source, transport.destination].map(|at| at as usize),
        })
    }

    /// Its checksum, if it has one, and what a sender leaves in that for a NIC.
    #[inline(always)]
    pub fn checksum(self, frame: &[u8]) -> Option<(Unfinished, [u8; 2])> {
        let start = self.start;
        let (offset, seed) = match self.protocol {
            TCP => (16, self.pseudo_header(frame)),
            UDP if word(frame, start + 6)? != 0 => (6, self.pseudo_header(frame)),
            GRE if frame.get(start)? & GRE_HAS_CHECKSUM != 0 => (4, [0; 2]),
            SCTP => (8, [0; 2]),
            _ => return None,
        };
        let field = start + offset;
        (field + 2 <= frame.len()).then_some((Unfinished { start, field }, seed))
    }

    #[inline(always)]
    fn pseudo_header(self, frame: &[u8]) -> [u8; 2] {
        let add = |sum: Sum16BitWords, start: usize| match self.ip.is_v6 {
            true => sum.add_slice(&frame[start..start + 16]),
            false => sum.add_slice(&frame[start..start + 4]),
        };
        let sum = (self.addresses.into_iter().fold(Sum16BitWords::new(), add))
            .add_2bytes([0, self.protocol])
            .add_4bytes(((frame.len() - self.start) as u32).to_be_bytes());
        (!sum.ones_complement()).to_ne_bytes()
    }

    pub fn set_checksum(self, frame: &mut [u8]) {
        if let Some((checksum, seed)) = self.checksum(frame) {
            checksum.redo(frame, seed);
        }
    }

    /// Fits the lengths and checksums to the segment with this number.
    pub fn fit(self, segment: &mut [u8], number: usize) {
        let (start, len) = (self.ip.start as usize, segment.len());
        let (field, from) = self.ip.length_field();
        set_word(segment, field as usize, (len - from as usize) as u16);
        if !self.ip.is_v6 {
            let id = u16::from_be_bytes([segment[start + 4], segment[start + 5]]);
            set_word(segment, start + 4, id.wrapping_add(number as u16));
            let field = start + 10;
            Unfinished { start, field }.redo(&mut segment[..self.ip.end as usize], [0; 2]);
        }
        if self.protocol == UDP {
            set_word(segment, self.start + 4, (len - self.start) as u16);
        }
        self.set_checksum(segment);
    }
}

#[inline]
pub fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}
