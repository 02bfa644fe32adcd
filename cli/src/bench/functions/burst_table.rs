//! Precomputed descriptors, which keep the cost of the timed loop below that of the ring.
#![allow(unsafe_code)]

use std::arch::x86_64::{__m128i, _mm_add_epi64, _mm_or_si128, _mm_set_epi64x, _mm_xor_si128};
use std::hint::black_box;
use std::mem::transmute;
use std::time::Duration;

use anyhow::{Result, ensure};
use gpudev::{Location, Packet};

use super::scenario::{Scenario, TestFrame};
use super::{BURST_SIZE, SLOT_COUNT, SLOT_SIZE};
use crate::bench::figure::measure_ns_per_call;

pub const BURSTS_PER_PASS: u64 = (SLOT_COUNT / BURST_SIZE) as u64;

/// A [`Packet`] that belongs to no pool, in its documented C layout, which starts with the address.
/// The compiler does not vectorize the equivalent loops over `u64`s.
type PacketWords = [__m128i; 2];

/// The descriptors of one burst, with addresses relative to the start of the burst's first slot.
type BurstWords = [PacketWords; BURST_SIZE];

/// Returns the descriptor of `frame` in slot `index` of its burst.
fn encode_packet(
    scenario: &Scenario,
    frame: &TestFrame,
    index: usize,
    is_completed: bool,
) -> PacketWords {
    let (prepended_size, word) = if is_completed {
        (scenario.effect.prepended_size(), frame.expected_word)
    } else {
        (0, frame.input_word)
    };
    let (headroom, len) = (
        frame.headroom - prepended_size,
        frame.data.len() + prepended_size,
    );
    let (offset, tailroom) = (index * SLOT_SIZE + headroom, SLOT_SIZE - headroom - len);
    // SAFETY: the packet is only converted to words, so its address is never dereferenced. It has
    // no padding.
    unsafe {
        let mut packet = match scenario.location {
            Location::Host => Packet::from_raw(offset as *mut u8, len, headroom, tailroom, 0),
            Location::Device => Packet::from_device_raw(offset as u64, len, headroom, tailroom, 0),
        };
        packet.set_word(word);
        transmute::<Packet, PacketWords>(packet)
    }
}

/// The packets in a scenario's slots, as they are submitted and as they must complete.
pub struct BurstTable {
    pub base_address: u64,
    /// Both lengths are the same power of two, and burst `i` uses entry `i % len`.
    submitted: Vec<BurstWords>,
    expected: Vec<BurstWords>,
}

impl BurstTable {
    /// # Safety
    /// `base_address` is the start of `SLOT_COUNT` slots that the device can access. They outlive
    /// the table and any ring that carries its packets, and are not accessed while in flight.
    pub unsafe fn new(scenario: &Scenario, base_address: u64) -> Self {
        // A short period keeps the table in the CPU's cache.
        let period = match scenario.frames.len() {
            count if count.is_power_of_two() => count.max(BURST_SIZE),
            _ => SLOT_COUNT,
        };
        let encode_bursts = |is_completed| {
            let encode_burst = |first_slot| {
                std::array::from_fn(|index| {
                    encode_packet(
                        scenario,
                        scenario.get_frame(first_slot + index),
                        index,
                        is_completed,
                    )
                })
            };
            (0..period).step_by(BURST_SIZE).map(encode_burst).collect()
        };
        Self {
            base_address,
            submitted: encode_bursts(false),
            expected: encode_bursts(true),
        }
    }

    /// Returns the descriptors of burst `burst_index` in `table`, with absolute addresses.
    #[inline]
    fn relocate_burst<'a>(
        &self,
        table: &'a [BurstWords],
        burst_index: u64,
    ) -> impl Iterator<Item = PacketWords> + use<'a> {
        let first_address =
            self.base_address + burst_index % BURSTS_PER_PASS * (BURST_SIZE * SLOT_SIZE) as u64;
        let burst = &table[burst_index as usize & (table.len() - 1)];
        // SAFETY: every x86-64 CPU has SSE2.
        burst.iter().map(move |&[low, high]| unsafe {
            [
                _mm_add_epi64(low, _mm_set_epi64x(0, first_address as i64)),
                high,
            ]
        })
    }

    #[inline]
    pub fn build_burst(&self, burst_index: u64, burst: &mut Vec<Packet>) {
        // SAFETY: the words describe a packet, its headroom and its tailroom within one slot, which
        // stays valid as `new` requires.
        let decode = |words| unsafe { transmute::<PacketWords, Packet>(words) };
        burst.extend(
            self.relocate_burst(&self.submitted, burst_index)
                .map(decode),
        );
    }

    /// Checks every field of the descriptors, including verdict and result, and empties `burst`.
    #[inline]
    pub fn check_burst(&self, burst_index: u64, burst: &mut Vec<Packet>) -> Result<()> {
        // SAFETY: a `Packet` has the size of `PacketWords`, a larger alignment, and no padding.
        let actual = unsafe {
            std::slice::from_raw_parts(burst.as_ptr().cast::<PacketWords>(), burst.len())
        };
        let pairs = actual
            .iter()
            .zip(self.relocate_burst(&self.expected, burst_index));
        // SAFETY: every x86-64 CPU has SSE2, and any 16 bytes are a valid `u128`.
        let difference = unsafe {
            transmute::<__m128i, u128>(pairs.fold(
                _mm_set_epi64x(0, 0),
                |bits, (actual, expected)| {
                    let [low, high] = [0, 1].map(|i| _mm_xor_si128(actual[i], expected[i]));
                    _mm_or_si128(bits, _mm_or_si128(low, high))
                },
            ))
        };
        if difference != 0 {
            return self.report_mismatch(burst_index, burst, actual);
        }
        // SAFETY: length 0 is always valid. No packet belongs to a pool, so none needs `drop`.
        unsafe { burst.set_len(0) };
        Ok(())
    }

    #[cold]
    fn report_mismatch(
        &self,
        burst_index: u64,
        burst: &[Packet],
        actual: &[PacketWords],
    ) -> Result<()> {
        let expected = self.relocate_burst(&self.expected, burst_index);
        for ((packet, actual), expected) in burst.iter().zip(actual).zip(expected) {
            // SAFETY: the types have the same size, and any bytes are valid `u64`s.
            let [actual, expected] =
                unsafe { transmute::<[PacketWords; 2], [[u64; 4]; 2]>([*actual, expected]) };
            ensure!(
                actual == expected,
                "burst {burst_index} completed with {packet:?}: descriptor {actual:x?}, expected {expected:x?}"
            );
        }
        Ok(())
    }

    /// The nanoseconds per packet of building and checking bursts, with no ring in between. The
    /// scenario's function must return its packets unchanged.
    pub fn measure_overhead(&self, duration: Duration) -> Result<f64> {
        let (mut burst, mut burst_index) = (Vec::new(), 0);
        let burst_ns = measure_ns_per_call(duration, 256, || {
            burst_index += 1;
            self.build_burst(burst_index, &mut burst);
            self.check_burst(burst_index, black_box(&mut burst))
        })?;
        Ok(burst_ns / BURST_SIZE as f64)
    }
}
