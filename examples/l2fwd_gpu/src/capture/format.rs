//! Finds the records of a pcap or pcapng stream. Blocks are not re-encoded, so every block, option
//! and byte order reaches the output unchanged.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::record::{
    ByteOrder, Container, ENHANCED_HEADER_LEN, ENHANCED_PACKET, Interface, Layout, MAX_FRAME,
};

/// The longest pcapng block. It is libpcap's limit too.
pub const MAX_RECORD: usize = 16 << 20;
/// The most interfaces in one pcapng section.
const MAX_INTERFACES: usize = 1 << 20;

/// The Section Length field of a Section Header Block.
pub const SECTION_LENGTH_FIELD: Range<usize> = 16..24;

const PCAP_HEADER: usize = 24;
/// In pcap's link type field: the top four bits hold the FCS length, in 16-bit words.
const FCS_LENGTH_PRESENT: u32 = 0x0400_0000;
const SECTION: u32 = 0x0a0d_0d0a;
const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;
const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;

// The codes of pcapng options.
const OPT_ENDOFOPT: u16 = 0;
const IF_FCSLEN: u16 = 13;
/// Also `pack_flags`, in the obsolete Packet Block.
const EPB_FLAGS: u16 = 2;

/// A pcapng Section Header Block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SectionHeader {
    pub block_len: usize,
    pub order: ByteOrder,
    /// The size of the blocks that follow it, if it specifies one.
    pub declared_len: Option<u64>,
}

/// What stands at the start of some bytes.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    /// The record needs at least this many bytes.
    Incomplete(usize),
    /// A file header, or a block that holds no packet, of this size.
    Other(usize),
    /// A pcapng Section Header Block.
    Section(SectionHeader),
    /// A record of this size with a packet in it.
    Packet(usize, Layout),
}

/// What earlier records said about later ones.
#[derive(Default)]
pub struct Parser(State);

#[derive(Default)]
enum State {
    #[default]
    Start,
    Pcap(Layout),
    Pcapng(Section),
}

struct Section {
    order: ByteOrder,
    interfaces: Vec<Interface>,
}

impl Parser {
    /// Looks at the record that starts `bytes`. Unless it is incomplete, the next call must start
    /// after it.
    #[inline]
    pub fn next(&mut self, bytes: &[u8]) -> Result<Next> {
        match &mut self.0 {
            State::Start => self.file_header(bytes),
            State::Pcap(layout) => pcap_record(*layout, bytes),
            State::Pcapng(section) => section.block(bytes),
        }
    }

    fn file_header(&mut self, bytes: &[u8]) -> Result<Next> {
        if bytes.len() < 4 {
            return Ok(Next::Incomplete(4));
        }
        for order in ByteOrder::BOTH {
            let header_len = match order.read_u32(bytes, 0) {
                SECTION => {
                    let interfaces = Vec::new();
                    self.0 = State::Pcapng(Section { order, interfaces });
                    return self.next(bytes);
                }
                // Times in microseconds, and in nanoseconds.
                0xa1b2_c3d4 | 0xa1b2_3c4d => 16,
                // The "modified" format, which some routers write.
                0xa1b2_cd34 => 24,
                _ => continue,
            };
            if bytes.len() < PCAP_HEADER {
                return Ok(Next::Incomplete(PCAP_HEADER));
            }
            let version = order.read_u16(bytes, 4);
            ensure!(version == 2, "pcap version {version} is not supported");
            let link_field = order.read_u32(bytes, 20);
            let has_fcs = link_field & FCS_LENGTH_PRESENT != 0;
            self.0 = State::Pcap(Layout {
                interface: Interface {
                    link_type: link_field as u16,
                    fcs_len: if has_fcs {
                        (link_field >> 28) as u8 * 2
                    } else {
                        0
                    },
                    snap_length: order.read_u32(bytes, 16),
                },
                container: Container::Pcap,
                order,
                header_len,
                captured_len: 0,
                original_len: 0,
            });
            return Ok(Next::Other(PCAP_HEADER));
        }
        let (format, command) = match bytes {
            [0xfd, b'7', b'z', b'X', ..] => ("xz", "xzcat"),
            [b'B', b'Z', b'h', ..] => ("bzip2", "bzcat"),
            _ => bail!(
                "not a pcap or pcapng capture, plain, gzip, Zstandard or LZ4: it starts with \"{}\"",
                bytes[..4].escape_ascii()
            ),
        };
        bail!("{format} compression is not supported: use `{command} FILE | l2fwd_gpu --input -`")
    }
}

#[inline]
fn pcap_record(layout: Layout, bytes: &[u8]) -> Result<Next> {
    if bytes.len() < layout.header_len.into() {
        return Ok(Next::Incomplete(layout.header_len.into()));
    }
    let layout = Layout {
        captured_len: within_limit(layout.order.read_u32(bytes, 8))?,
        original_len: layout.order.read_u32(bytes, 12),
        ..layout
    };
    let size = layout.captured_range().end;
    Ok(if bytes.len() < size {
        Next::Incomplete(size)
    } else {
        Next::Packet(size, layout)
    })
}

#[inline]
fn within_limit(captured: u32) -> Result<u32> {
    ensure!(
        captured as usize <= MAX_FRAME,
        "a packet of {captured} bytes is past the limit of {MAX_FRAME}"
    );
    Ok(captured)
}

impl Section {
    fn block(&mut self, bytes: &[u8]) -> Result<Next> {
        if bytes.len() < 12 {
            return Ok(Next::Incomplete(12));
        }
        let kind = self.order.read_u32(bytes, 0);
        if kind == SECTION {
            let is_right = |order: &ByteOrder| order.read_u32(bytes, 8) == BYTE_ORDER_MAGIC;
            let Some(order) = ByteOrder::BOTH.into_iter().find(is_right) else {
                bail!("not a pcapng section: its byte-order mark is missing");
            };
            self.order = order;
            self.interfaces.clear();
        }
        let order = self.order;
        let size = order.read_u32(bytes, 4) as usize;
        ensure!(
            size <= MAX_RECORD,
            "a block of {size} bytes is past the limit of {MAX_RECORD}"
        );
        let least = match kind {
            SECTION => 28,
            INTERFACE => 20,
            OBSOLETE_PACKET | ENHANCED_PACKET => 32,
            SIMPLE_PACKET => 16,
            _ => 12,
        };
        ensure!(
            size >= least && size.is_multiple_of(4),
            "a block of type {kind} cannot be {size} bytes long"
        );
        let Some(block) = bytes.get(..size) else {
            return Ok(Next::Incomplete(size));
        };
        ensure!(
            order.read_u32(block, size - 4) as usize == size,
            "the two lengths of a block differ"
        );
        match kind {
            SECTION => {
                let version = order.read_u16(block, 12);
                ensure!(version == 1, "pcapng version {version} is not supported");
                let declared_len = order.read_u64(block, SECTION_LENGTH_FIELD.start);
                return Ok(Next::Section(SectionHeader {
                    block_len: size,
                    order,
                    declared_len: Some(declared_len).filter(|&len| len != u64::MAX),
                }));
            }
            INTERFACE => {
                ensure!(
                    self.interfaces.len() < MAX_INTERFACES,
                    "a section is past the limit of {MAX_INTERFACES} interfaces"
                );
                self.interfaces.push(Interface {
                    link_type: order.read_u16(block, 8),
                    fcs_len: parse_interface_fcs_len(order, block),
                    snap_length: order.read_u32(block, 12),
                });
            }
            OBSOLETE_PACKET | SIMPLE_PACKET | ENHANCED_PACKET => {
                return Ok(Next::Packet(size, self.packet(kind, block)?));
            }
            _ => {}
        }
        Ok(Next::Other(size))
    }

    fn packet(&self, kind: u32, block: &[u8]) -> Result<Layout> {
        let order = self.order;
        let number = match kind {
            SIMPLE_PACKET => 0,
            OBSOLETE_PACKET => order.read_u16(block, 8).into(),
            _ => order.read_u32(block, 8),
        };
        let Some(interface) = self.interfaces.get(number as usize) else {
            bail!("a packet names interface {number}, which its section does not describe");
        };
        let (container, header_len, original_len, captured_len) = if kind == SIMPLE_PACKET {
            let original_len = order.read_u32(block, 8);
            let captured_len = interface.limit_to_snap_length(original_len);
            (Container::SimpleBlock, 12, original_len, captured_len)
        } else {
            let header_len = ENHANCED_HEADER_LEN as u8;
            (
                Container::Block,
                header_len,
                order.read_u32(block, 24),
                order.read_u32(block, 20),
            )
        };
        let mut layout = Layout {
            interface: *interface,
            container,
            order,
            header_len,
            captured_len: within_limit(captured_len)?,
            original_len,
        };
        let data_end = layout.captured_range().end;
        ensure!(
            data_end + 4 <= block.len(),
            "a packet of {captured_len} bytes does not fit its block of {}",
            block.len()
        );
        if container == Container::Block
            && let Some(flags) = find_option::<4>(order, block, data_end, EPB_FLAGS)
            // Bits 5 to 8 override the interface's FCS length, unless they are 0.
            && let fcs_len @ 1.. = (order.read_u32(flags, 0) >> 5 & 0xf) as u8
        {
            layout.interface.fcs_len = fcs_len;
        }
        Ok(layout)
    }
}

/// Returns the value of the option `code` if it has `N` bytes. The fields of `block` that precede
/// the options end at `fields_end`. A malformed option ends the search, and is copied like the rest.
fn find_option<const N: usize>(
    order: ByteOrder,
    block: &[u8],
    fields_end: usize,
    code: u16,
) -> Option<&[u8; N]> {
    let mut options = block.get(fields_end.next_multiple_of(4)..block.len() - 4)?;
    while let Some((header, rest)) = options.split_first_chunk::<4>() {
        let value_len = usize::from(order.read_u16(header, 2));
        match order.read_u16(header, 0) {
            OPT_ENDOFOPT => break,
            actual if actual == code => return rest.get(..value_len)?.try_into().ok(),
            _ => options = rest.get(value_len.next_multiple_of(4)..)?,
        }
    }
    None
}

/// The specification defines `if_fcslen` in bits, but its example is 4, so writers use both units.
fn parse_interface_fcs_len(order: ByteOrder, block: &[u8]) -> u8 {
    match find_option(order, block, 16, IF_FCSLEN) {
        Some(&[bytes @ ..8]) => bytes,
        Some(&[bits]) => bits / 8,
        None => 0,
    }
}
