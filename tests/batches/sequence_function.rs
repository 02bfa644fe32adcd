// ptx: tests/batches/sequence_function.ptx
//! A sequence function for packets whose byte 0 is the header length and byte 1 the sequence number.
#![cfg_attr(target_arch = "nvptx64", no_std)]

use gpudev_kernel::{Counter, Packet, Verdict, packet_function};

pub fn parse_sequence_number(packet: &mut Packet) -> Verdict {
    // SAFETY: the test publishes only a buffer that holds one `Counter`.
    if let Some(call_count) = unsafe { packet.state::<Counter>() } {
        call_count.add(1);
    }
    match packet.head() {
        Some([header_len @ 2..=255, number]) if packet.strip(header_len.into()) => {
            packet.set_result(number.into());
            Verdict::Forward
        }
        _ => Verdict::Drop,
    }
}
packet_function!(thread, parse_sequence_number);
