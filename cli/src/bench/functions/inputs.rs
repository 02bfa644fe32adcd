//! The literals and frames of the benchmarks: read from files, or generated from a fixed seed.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use fastrand::Rng;
use pcap_file::pcap::PcapReader;

use super::dfa::Matcher;
use super::{HEADROOM, SLOT_COUNT, SLOT_SIZE};

/// The number of distinct generated frames, and so of flows.
const GENERATED_FRAME_COUNT: usize = 4096;
const GENERATED_LITERAL_COUNT: usize = 3000;
/// The frame sizes of the simple IMIX, in their 7:4:1 ratio.
const IMIX_SIZES: [usize; 12] = [60, 60, 60, 60, 60, 60, 60, 590, 590, 590, 590, 1514];

/// Real inputs for the `functions:` figures.
#[derive(Debug, clap::Args)]
pub struct InputFiles {
    /// Literals for the DFA scan, in hex, one per line [default: generated]
    #[arg(long, value_name = "FILE")]
    literals: Option<PathBuf>,
    /// A pcap file whose frames the DFA scans [default: generated]
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
}

pub struct Inputs {
    literals: Vec<Vec<u8>>,
    /// The frames of the capture, or generated text in frames of IMIX sizes.
    pub frames: Vec<Vec<u8>>,
    matcher: OnceCell<Matcher>,
}

impl InputFiles {
    pub fn read(&self) -> Result<Inputs> {
        let literals = match &self.literals {
            Some(path) => read_literals(path).with_context(|| format!("--literals {path:?}"))?,
            None => generate_literals(),
        };
        let frames = match &self.capture {
            Some(path) => read_capture(path).with_context(|| format!("--capture {path:?}"))?,
            None => generate_text_frames(&literals),
        };
        Ok(Inputs {
            literals,
            frames,
            matcher: OnceCell::new(),
        })
    }
}

impl Inputs {
    /// Builds the DFA on first use.
    pub fn get_matcher(&self) -> Result<&Matcher> {
        if let Some(matcher) = self.matcher.get() {
            return Ok(matcher);
        }
        let matcher = Matcher::new(&self.literals).context("--literals")?;
        Ok(self.matcher.get_or_init(|| matcher))
    }

    /// Concatenates the frames, repeating them if necessary, and cuts them into `size`-byte packets.
    pub fn split_into_packets(&self, size: usize) -> Vec<Vec<u8>> {
        let mut bytes = self.frames.concat();
        if bytes.len() < size {
            bytes = bytes.repeat(size.div_ceil(bytes.len()));
        }
        bytes
            .chunks_exact(size)
            .take(SLOT_COUNT)
            .map(Vec::from)
            .collect()
    }
}

fn read_literals(path: &Path) -> Result<Vec<Vec<u8>>> {
    let text = fs::read_to_string(path)?;
    let literals = (text.lines().map(str::trim).zip(1..))
        .filter(|(line, _)| !line.is_empty())
        .map(|(line, number)| {
            hex::decode(line).with_context(|| format!("line {number} is not hex"))
        })
        .collect::<Result<Vec<_>>>()?;
    ensure!(!literals.is_empty(), "the file contains no literal");
    Ok(literals)
}

/// Reads at most one frame per slot, each truncated to the slot's capacity.
fn read_capture(path: &Path) -> Result<Vec<Vec<u8>>> {
    let mut reader = PcapReader::new(File::open(path)?).context("not a pcap file")?;
    let mut frames = Vec::new();
    while frames.len() < SLOT_COUNT
        && let Some(record) = reader.next_raw_packet()
    {
        let data = record?.data;
        frames.push(data[..data.len().min(SLOT_SIZE - HEADROOM)].to_vec());
    }
    frames.retain(|frame| !frame.is_empty());
    ensure!(!frames.is_empty(), "the file contains no frame");
    Ok(frames)
}

fn generate_literals() -> Vec<Vec<u8>> {
    let mut random = Rng::with_seed(4);
    let generate_literal = |_| {
        (0..random.usize(4..=24))
            .map(|_| random.u8(b'a'..=b'z'))
            .collect()
    };
    (0..GENERATED_LITERAL_COUNT).map(generate_literal).collect()
}

/// Printable text. About half of the frames contain a literal, in upper case.
fn generate_text_frames(literals: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut random = Rng::with_seed(5);
    let generate_frame = |_| {
        let size = IMIX_SIZES[random.usize(..IMIX_SIZES.len())];
        let mut frame: Vec<u8> = (0..size).map(|_| random.u8(b' '..=b'~')).collect();
        let literal = &literals[random.usize(..literals.len())];
        if random.bool() && literal.len() <= size {
            let offset = random.usize(..=size - literal.len());
            frame[offset..][..literal.len()].copy_from_slice(&literal.to_ascii_uppercase());
        }
        frame
    };
    (0..GENERATED_FRAME_COUNT).map(generate_frame).collect()
}

/// UDP over IPv4 in frames of `size` bytes, with random addresses, ports and payloads.
pub fn generate_udp_frames(size: usize) -> Result<Vec<Vec<u8>>> {
    let mut random = Rng::with_seed(6);
    let generate_frame = |_| {
        let [source_mac, destination_mac] = [(); 2].map(|()| [(); 6].map(|()| random.u8(..)));
        let builder = PacketBuilder::ethernet2(source_mac, destination_mac)
            .ipv4(
                random.u32(..).to_be_bytes(),
                random.u32(..).to_be_bytes(),
                64,
            )
            .udp(random.u16(..), random.u16(..));
        let (mut payload, mut frame) = (vec![0; size - builder.size(0)], Vec::with_capacity(size));
        random.fill(&mut payload);
        builder.write(&mut frame, &payload)?;
        Ok(frame)
    };
    (0..GENERATED_FRAME_COUNT).map(generate_frame).collect()
}
