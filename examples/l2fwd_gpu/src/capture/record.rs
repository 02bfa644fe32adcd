//! The layout of one packet record, and how to write it with a modified frame.

use std::io::{self, Write};
use std::ops::Range;

pub const MAX_FRAME: usize = gpudev::Packet::MAX_LEN;
pub const LINKTYPE_ETHERNET: u16 = 1;
pub const ENHANCED_PACKET: u32 = 6;
/// The size of an Enhanced Packet Block's fields before the packet data. No header is longer.
pub const ENHANCED_HEADER_LEN: usize = 28;
const ETHERNET_FCS_LEN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    pub const BOTH: [Self; 2] = [Self::Little, Self::Big];

    #[inline]
    pub fn read_u16(self, bytes: &[u8], offset: usize) -> u16 {
        let field = [bytes[offset], bytes[offset + 1]];
        match self {
            Self::Little => u16::from_le_bytes(field),
            Self::Big => u16::from_be_bytes(field),
        }
    }

    #[inline]
    pub fn read_u32(self, bytes: &[u8], offset: usize) -> u32 {
        let field = [
            bytes[offset],
            bytes[offset + 1],
            bytes[offset + 2],
            bytes[offset + 3],
        ];
        match self {
            Self::Little => u32::from_le_bytes(field),
            Self::Big => u32::from_be_bytes(field),
        }
    }

    pub fn read_u64(self, bytes: &[u8], offset: usize) -> u64 {
        let [first, second] =
            [offset, offset + 4].map(|offset| u64::from(self.read_u32(bytes, offset)));
        match self {
            Self::Little => second << 32 | first,
            Self::Big => first << 32 | second,
        }
    }

    pub fn encode_u32(self, value: u32) -> [u8; 4] {
        match self {
            Self::Little => value.to_le_bytes(),
            Self::Big => value.to_be_bytes(),
        }
    }

    pub fn encode_u64(self, value: u64) -> [u8; 8] {
        match self {
            Self::Little => value.to_le_bytes(),
            Self::Big => value.to_be_bytes(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    Pcap,
    /// An Enhanced Packet Block, or the obsolete Packet Block.
    Block,
    SimpleBlock,
}

/// What a pcap file header or a pcapng Interface Description Block declares about its packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface {
    pub link_type: u16,
    /// The bytes of frame check sequence (FCS) at the end of each packet.
    pub fcs_len: u8,
    /// 0 means that there is no limit.
    pub snap_length: u32,
}

/// The position and properties of the packet in a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub interface: Interface,
    pub container: Container,
    pub order: ByteOrder,
    pub header_len: u8,
    pub captured_len: u32,
    pub original_len: u32,
}

impl Layout {
    /// The captured bytes within the record, including any FCS.
    #[inline]
    pub fn captured_range(&self) -> Range<usize> {
        let start = usize::from(self.header_len);
        start..start + self.captured_len as usize
    }

    /// The bytes that the packet function sees: the captured bytes before the FCS.
    #[inline]
    pub fn frame_range(&self) -> Range<usize> {
        let start = usize::from(self.header_len);
        start..start + self.captured_len.min(self.original_frame_len()) as usize
    }

    /// Whether the capture lacks bytes of the frame. Missing FCS bytes do not count.
    pub fn is_truncated(&self) -> bool {
        self.captured_len < self.original_frame_len()
    }

    /// Whether the record holds at least one byte of an Ethernet CRC-32.
    #[inline]
    pub fn has_crc(&self) -> bool {
        usize::from(self.interface.fcs_len) == ETHERNET_FCS_LEN
            && self.interface.link_type == LINKTYPE_ETHERNET
            && self.captured_len > self.original_frame_len()
    }

    #[inline]
    fn original_frame_len(&self) -> u32 {
        let original_len = self.original_len.max(self.captured_len);
        original_len.saturating_sub(self.interface.fcs_len.into())
    }

    /// The largest captured length that readers accept for this record.
    fn max_captured_len(&self) -> usize {
        match self.interface.snap_length {
            // An input record that exceeds its snap length shows that the field is not a limit.
            limit if limit == 0 || limit < self.captured_len => MAX_FRAME,
            limit => MAX_FRAME.min(limit as usize),
        }
    }

    /// Writes `record` with its frame replaced by `frame`. `input_crc` is the CRC-32 of the input
    /// frame, if [`has_crc`](Self::has_crc). Returns whether the snap length truncated the result.
    ///
    /// The original length changes by as much as the frame's length does.
    pub fn rewrite(
        &self,
        record: &[u8],
        frame: &[u8],
        input_crc: u32,
        output: &mut impl Write,
    ) -> io::Result<bool> {
        let mut fcs = &record[self.frame_range().end..self.captured_range().end];
        let mut crc;
        if self.has_crc() {
            // The stored FCS keeps its difference from the correct one, so an invalid FCS stays invalid.
            crc = (input_crc ^ compute_crc(frame)).to_le_bytes();
            crc.iter_mut()
                .zip(fcs)
                .for_each(|(byte, stored)| *byte ^= stored);
            fcs = &crc[..fcs.len()];
        }
        let full_len = frame.len() + fcs.len();
        let captured_len = full_len.min(self.max_captured_len());
        let original_len = match full_len as u32 {
            len if len == self.captured_len => self.original_len,
            len => len.saturating_add(self.original_len.saturating_sub(self.captured_len)),
        };
        let frame = &frame[..frame.len().min(captured_len)];
        let fcs = &fcs[..captured_len - frame.len()];
        self.write_record(record, [frame, fcs], original_len, output)?;
        Ok(captured_len < full_len)
    }

    fn write_record(
        &self,
        record: &[u8],
        [frame, fcs]: [&[u8]; 2],
        original_len: u32,
        output: &mut impl Write,
    ) -> io::Result<()> {
        let captured_len = frame.len() + fcs.len();
        // A Simple Packet Block has no captured length: readers derive it from the snap length. If
        // that would be wrong, it becomes an Enhanced Packet Block for interface 0 at time 0.
        let is_converted = self.container == Container::SimpleBlock
            && captured_len != self.interface.limit_to_snap_length(original_len) as usize;
        let mut header = &mut [0; ENHANCED_HEADER_LEN][..];
        if !is_converted {
            header = &mut header[..self.header_len.into()];
            header.copy_from_slice(&record[..self.header_len.into()]);
        }
        let header_len = header.len();
        let mut set_field = |offset: usize, value: u32| {
            header[offset..offset + 4].copy_from_slice(&self.order.encode_u32(value));
        };
        if self.container == Container::Pcap {
            set_field(8, captured_len as u32);
            set_field(12, original_len);
            return write_parts(&[header, frame, fcs], output);
        }
        let options = match is_converted {
            true => &[],
            false => &record[self.captured_range().end.next_multiple_of(4)..record.len() - 4],
        };
        let padding = &[0; 3][..captured_len.next_multiple_of(4) - captured_len];
        let block_len = (header_len + captured_len + padding.len() + options.len() + 4) as u32;
        set_field(4, block_len);
        set_field(header_len - 4, original_len);
        if header_len == ENHANCED_HEADER_LEN {
            set_field(20, captured_len as u32);
        }
        if is_converted {
            set_field(0, ENHANCED_PACKET);
        }
        let trailer = self.order.encode_u32(block_len);
        write_parts(&[header, frame, fcs, padding, options, &trailer], output)
    }
}

impl Interface {
    pub fn limit_to_snap_length(&self, len: u32) -> u32 {
        match self.snap_length {
            0 => len,
            limit => len.min(limit),
        }
    }
}

/// Computes Ethernet's CRC-32, which is also gzip's.
pub fn compute_crc(frame: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(frame);
    crc.sum()
}

fn write_parts(parts: &[&[u8]], output: &mut impl Write) -> io::Result<()> {
    parts.iter().try_for_each(|part| output.write_all(part))
}
