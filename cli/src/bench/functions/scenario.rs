//! The input of each benchmark, and its expected output, computed without the packet function.

use anyhow::Result;
use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher};
use etherparse::Ipv4Header;
use gpudev::Location;

use super::inputs::{Inputs, generate_udp_frames};
use super::programs::{self, Program};
use super::rust::count_flow::{BUCKET_COUNT, get_bucket_index};
use super::rust::scan_dfa::Dfa;
use super::{HEADROOM, SLOT_COUNT};

const VLAN_TAG_SIZE: usize = 4;
const CHACHA20_KEY: [u8; 32] = *b"a key for the ChaCha20 benchmark";
const CHACHA20_NONCE: [u8; 12] = *b"gpudev nonce";

/// One distinct frame. Slot `i` holds frame `i % frames.len()` of its scenario.
pub struct TestFrame {
    pub data: Vec<u8>,
    pub headroom: usize,
    pub input_word: u32,
    pub expected_word: u32,
}

/// What the function changes each time that it processes a packet.
pub enum Effect {
    None,
    /// XORs the packet with this keystream.
    Encrypt(Vec<u8>),
    CountFlow,
    RewriteHeaders,
    PushVlan,
}

pub struct Scenario {
    pub program: Program,
    pub frames: Vec<TestFrame>,
    pub effect: Effect,
    /// The first bytes of the function's state. The rest, up to `state_size`, is zero.
    pub state_prefix: Vec<u8>,
    pub state_size: usize,
    pub location: Location,
    pub read_bytes: Option<usize>,
    /// Whether each burst is taken from a `Pool` and put back.
    pub uses_pool: bool,
}

impl Scenario {
    fn new(program: Program, frames: Vec<Vec<u8>>, effect: Effect) -> Self {
        let frames = frames.into_iter().map(|data| TestFrame {
            data,
            headroom: HEADROOM,
            input_word: 0,
            expected_word: 0,
        });
        Self {
            program,
            frames: frames.collect(),
            effect,
            state_prefix: Vec::new(),
            state_size: 0,
            location: Location::Host,
            read_bytes: None,
            uses_pool: false,
        }
    }

    pub fn scan_dfa(inputs: &Inputs, frames: Vec<Vec<u8>>) -> Result<Self> {
        let matcher = inputs.get_matcher()?;
        let mut scenario = Self::new(programs::SCAN_DFA, frames, Effect::None);
        for frame in &mut scenario.frames {
            frame.expected_word = matcher.count_match_ends(&frame.data)?;
        }
        Ok(Self {
            state_prefix: matcher.table.clone(),
            state_size: size_of::<Dfa>(),
            ..scenario
        })
    }

    pub fn encrypt_chacha20(size: usize) -> Result<Self> {
        let mut keystream = vec![0; size];
        ChaCha20::new(&CHACHA20_KEY.into(), &CHACHA20_NONCE.into()).apply_keystream(&mut keystream);
        let state_prefix = [&CHACHA20_KEY[..], &CHACHA20_NONCE].concat();
        let (frames, effect) = (generate_udp_frames(size)?, Effect::Encrypt(keystream));
        Ok(Self {
            state_size: state_prefix.len(),
            state_prefix,
            ..Self::new(programs::ENCRYPT_CHACHA20, frames, effect)
        })
    }

    pub fn count_flow(size: usize, read_bytes: Option<usize>) -> Result<Self> {
        Ok(Self {
            state_size: BUCKET_COUNT * size_of::<u64>(),
            read_bytes,
            ..Self::new(
                programs::COUNT_FLOW,
                generate_udp_frames(size)?,
                Effect::CountFlow,
            )
        })
    }

    pub fn rewrite_headers() -> Result<Self> {
        Ok(Self::new(
            programs::REWRITE_HEADERS,
            generate_udp_frames(64)?,
            Effect::RewriteHeaders,
        ))
    }

    /// Each frame starts 0 to 28 bytes further into its slot, as after removing tags or labels.
    pub fn vary_headroom(mut self) -> Self {
        let mut random = fastrand::Rng::with_seed(7);
        for frame in &mut self.frames {
            frame.headroom += 4 * random.usize(..8);
        }
        self
    }

    pub fn push_vlan() -> Result<Self> {
        Ok(Self::new(
            programs::PUSH_VLAN,
            generate_udp_frames(64)?,
            Effect::PushVlan,
        ))
    }

    pub fn report_destination() -> Result<Self> {
        let mut scenario = Self::new(
            programs::REPORT_DESTINATION,
            generate_udp_frames(64)?,
            Effect::None,
        );
        for frame in &mut scenario.frames {
            frame.expected_word = u32::from_be_bytes(parse_ipv4_header(&frame.data)?.destination);
        }
        Ok(scenario)
    }

    pub fn match_destination() -> Result<Self> {
        let mut scenario = Self {
            program: programs::MATCH_DESTINATION,
            ..Self::report_destination()?
        };
        for frame in &mut scenario.frames {
            frame.input_word = frame.expected_word;
        }
        Ok(scenario)
    }

    pub fn get_mean_frame_size(&self) -> f64 {
        let total_size: usize = (0..SLOT_COUNT)
            .map(|slot| self.get_frame(slot).data.len())
            .sum();
        total_size as f64 / SLOT_COUNT as f64
    }

    pub fn get_frame(&self, slot: usize) -> &TestFrame {
        &self.frames[slot % self.frames.len()]
    }
}

impl TestFrame {
    /// The counter that `count_flow` must increment for this UDP frame, which has no IP options.
    pub fn get_flow_bucket(&self) -> usize {
        get_bucket_index(self.data[26..38].iter().chain([&17]))
    }
}

impl Effect {
    /// The number of bytes by which the function moves the packet's start towards its headroom.
    pub fn prepended_size(&self) -> usize {
        if matches!(self, Self::PushVlan) {
            VLAN_TAG_SIZE
        } else {
            0
        }
    }

    /// Changes `slot`, which holds a frame at `headroom`, as `pass_count` calls of the function do.
    pub fn apply(&self, slot: &mut [u8], headroom: usize, pass_count: u64) -> Result<()> {
        let is_odd = pass_count % 2 == 1;
        let data = &mut slot[headroom..];
        match self {
            Self::Encrypt(keystream) if is_odd => {
                data.iter_mut()
                    .zip(keystream)
                    .for_each(|(byte, key)| *byte ^= key);
            }
            Self::RewriteHeaders => {
                data[..12].rotate_left(6 * usize::from(is_odd));
                let mut header = parse_ipv4_header(data)?;
                header.time_to_live = header.time_to_live.wrapping_sub(pass_count as u8);
                header.write(&mut &mut data[14..])?;
            }
            Self::PushVlan if pass_count > 0 => {
                // Each pass shifts these 16 bytes down by one tag and appends the next VLAN ID, so
                // only the last four passes leave a trace.
                let source_mac_end = u16::from_be_bytes([data[10], data[11]]);
                let window = &mut slot[headroom - VLAN_TAG_SIZE..][..16];
                for pass in pass_count.saturating_sub(3).max(1)..=pass_count {
                    let vlan_id = source_mac_end.wrapping_add(pass as u16) & 0xfff;
                    window.copy_within(VLAN_TAG_SIZE.., 0);
                    window[12..].copy_from_slice(&(0x8100_0000 | u32::from(vlan_id)).to_be_bytes());
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn parse_ipv4_header(frame: &[u8]) -> Result<Ipv4Header> {
    Ok(Ipv4Header::from_slice(&frame[14..])?.0)
}
