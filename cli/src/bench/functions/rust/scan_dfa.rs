// ptx: cli/src/bench/functions/rust/scan_dfa.ptx
//! Scans the packet with a DFA. The result is the number of offsets at which a match ends.
#![cfg_attr(target_arch = "nvptx64", no_std)]

use gpudev_kernel::{Packet, Verdict, packet_function};

/// State 0 is the start state, and the match states have the highest numbers.
#[repr(C)]
pub struct Dfa {
    pub first_match_state: u32,
    pub transitions: [[u16; 256]; 1 << 16],
}

#[allow(unsafe_code)]
pub fn scan_dfa(packet: &mut Packet) -> Verdict {
    // SAFETY: the benchmark publishes a buffer with the size and layout of `Dfa`.
    let Some(dfa) = (unsafe { packet.state::<Dfa>() }) else {
        return Verdict::Failed;
    };
    let (mut state, mut match_count) = (0_u16, 0);
    for &byte in packet.data() {
        state = dfa.transitions[usize::from(state)][usize::from(byte)];
        match_count += u32::from(u32::from(state) >= dfa.first_match_state);
    }
    packet.set_result(match_count);
    Verdict::Forward
}
packet_function!(thread, scan_dfa);
