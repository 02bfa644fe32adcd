//! Packet functions for tests. `scripted` executes the command in each packet's word.

use gpudev_kernel::{Flag, Packet, Verdict, nanoseconds, warp};

/// With no command, every byte is incremented, and a packet whose first byte was this is dropped.
pub const DROP_MARK: u8 = 0xdd;

// The command is the top four bits of the word. The other bits are its argument.
pub const TRAP: u32 = 1 << 28;
/// Sets the packet's first 32 bits to 1, waits `argument` milliseconds, then fills it with 0xee.
pub const BUSY_WAIT: u32 = 2 << 28;
pub const PREPEND: u32 = 3 << 28;
pub const STRIP: u32 = 4 << 28;
pub const SET_LEN: u32 = 5 << 28;
pub const REPORT_ROOM: u32 = 6 << 28;
pub const FORGE_LEN: u32 = 7 << 28;
/// Returns the first of the state's 64 words as the result, and fails if they are not all equal.
pub const READ_STATE: u32 = 8 << 28;

pub fn scripted(packet: &mut Packet) -> Verdict {
    let argument = packet.word() & 0x0fff_ffff;
    let succeeded = match packet.word() - argument {
        TRAP => panic!("expected panic: TRAP"),
        BUSY_WAIT => {
            // SAFETY: tests use this command only on aligned packets of at least four bytes.
            unsafe { &*packet.data_mut().as_mut_ptr().cast::<Flag>() }.set(1);
            let start = nanoseconds();
            while nanoseconds() - start < u64::from(argument) * 1_000_000 {}
            packet.data_mut().fill(0xee);
            true
        }
        PREPEND => packet.prepend(argument as usize),
        STRIP => packet.strip(argument as usize),
        SET_LEN => packet.set_len(argument as usize),
        REPORT_ROOM => {
            packet.set_result((packet.headroom() << 16 | packet.tailroom()) as u32);
            true
        }
        FORGE_LEN => {
            // SAFETY: `len` is at offset 24 of the `repr(C)` packet, and its data is not read again.
            unsafe {
                core::ptr::from_mut(packet)
                    .cast::<u32>()
                    .add(6)
                    .write(argument)
            };
            true
        }
        READ_STATE => {
            // SAFETY: tests that use this command publish a state of 64 words, or none.
            let state = unsafe { packet.state::<[u32; 64]>() };
            state.is_some_and(|words| {
                packet.set_result(words[0]);
                words.iter().all(|&word| word == words[0])
            })
        }
        _ => return increment_bytes(packet),
    };
    if succeeded {
        Verdict::Forward
    } else {
        Verdict::Failed
    }
}

fn increment_bytes(packet: &mut Packet) -> Verdict {
    let is_marked = packet.data().first() == Some(&DROP_MARK);
    packet
        .segments()
        .flatten()
        .for_each(|byte| *byte = byte.wrapping_add(1));
    if is_marked {
        Verdict::Drop
    } else {
        Verdict::Forward
    }
}

/// For the `warp` shape: returns the sum of the bytes as the result, and drops the packet if that is odd.
pub fn sum_bytes(packet: &mut Packet) -> Verdict {
    let lane_bytes = packet
        .data()
        .iter()
        .skip(warp::lane() as usize)
        .step_by(warp::LANES as usize);
    let sum = warp::sum(lane_bytes.map(|&byte| u32::from(byte)).sum());
    packet.set_result(sum);
    if sum % 2 == 1 {
        Verdict::Drop
    } else {
        Verdict::Forward
    }
}

/// Doubles the packet's length by prepending.
pub fn shift(packet: &mut Packet) -> Verdict {
    if packet.prepend(packet.len()) {
        Verdict::Forward
    } else {
        Verdict::Failed
    }
}
