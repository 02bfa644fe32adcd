//! Random rules and packets, and the reference implementation of the filter.

use std::array;

use gpudev::Verdict;

use crate::filter::{RULE_COUNT, Rule};

pub fn generate_rules(generation: usize) -> [Rule; RULE_COUNT] {
    let mut random = fastrand::Rng::with_seed(generation as u64);
    array::from_fn(|_| {
        let (mask, port) = (u32::MAX << random.u32(28..32), random.u16(..40_000));
        let (network, accepts) = (random.u32(..) & mask, random.u32(..2));
        Rule {
            network,
            mask,
            ports: [port, port + 25_000],
            accepts,
        }
    })
}

/// Some frames are unpadded, and some are truncated before the end of the UDP header.
pub fn generate_udp_frame() -> Vec<u8> {
    let mut frame = vec![0; 60];
    (frame[12], frame[14], frame[23]) = (8, 0x45, 17);
    fastrand::fill(&mut frame[26..38]);
    frame.truncate(fastrand::usize(30..=90));
    frame
}

/// Returns the expected rule index and verdict for `frame`.
pub fn classify_frame(rules: &[Rule], frame: &[u8]) -> (usize, Verdict) {
    if frame.len() < 42 {
        return (RULE_COUNT, Verdict::Drop);
    }
    let read_big_endian = |bytes: &[u8]| {
        bytes
            .iter()
            .fold(0, |sum, &byte| sum << 8 | u32::from(byte))
    };
    let (source, port) = (
        read_big_endian(&frame[26..30]),
        read_big_endian(&frame[36..38]) as u16,
    );
    for (index, rule) in rules.iter().enumerate() {
        if source & rule.mask == rule.network && rule.ports[0] <= port && port <= rule.ports[1] {
            return (
                index,
                [Verdict::Drop, Verdict::Forward][rule.accepts as usize],
            );
        }
    }
    (RULE_COUNT, Verdict::Drop)
}
