//! Rings of 8-byte frames.

use gpudev::ring::{Frame, Room};
use gpudev::{Buffer, Consumer, Error, Function, PacketError, Producer, Ring, Verdict};

use crate::common::scripted::{DROP_MARK, shift};
use crate::common::*;

const ROOM: Room = Room {
    headroom: 16,
    capacity: 112,
};
const SLOT_COUNT: usize = 1000;

fn build_frame_ring(function: &Function) -> (Producer<Frame>, Consumer<Frame>) {
    // SAFETY: each frame has its own slot with `ROOM`, in memory that outlives the ring.
    unsafe { Ring::builder(function).bursts(8).build_for_frames(ROOM) }.unwrap()
}

fn get_slot_address(memory: &Buffer, index: usize) -> u64 {
    memory.address() + 128 * index as u64 + 16
}

#[test]
fn frames_return_in_order_with_verdicts_and_can_be_resubmitted() {
    let device = open_test_device();
    let memory = device.alloc_host(128 * SLOT_COUNT).unwrap();
    let map = memory.map().unwrap();
    let mut ring = build_frame_ring(&load_scripted_function(&device));
    let mut random = fastrand::Rng::with_seed(5);
    for round in 0..200 {
        let count = random.usize(1..=if round % 2 == 0 { 32 } else { SLOT_COUNT });
        let first_bytes: Vec<u8> = (0..count)
            .map(|_| {
                if random.u8(..) < 4 {
                    DROP_MARK
                } else {
                    random.u8(..100)
                }
            })
            .collect();
        first_bytes
            .iter()
            .enumerate()
            .for_each(|(index, &first)| map.fill(128 * index, 128, first).unwrap());
        let submitted: Vec<_> = (0..count)
            .map(|index| Frame::new(get_slot_address(&memory, index), random.usize(1..=112)))
            .collect();

        let first_pass = round_trip(&mut ring, submitted.clone());
        assert!(
            first_pass
                .iter()
                .zip(&first_bytes)
                .all(|(frame, &first)| (frame.verdict() == Verdict::Drop) == (first == DROP_MARK))
        );
        assert_eq!(round_trip(&mut ring, first_pass), submitted);
        for (index, (frame, first)) in submitted.iter().zip(first_bytes).enumerate() {
            let (mut actual, mut expected) = ([0; 128], [first; 128]);
            expected[16..][..frame.len()].fill(first + 2);
            map.read(128 * index, &mut actual).unwrap();
            assert_eq!(actual, expected);
        }
    }
}

#[test]
fn frame_returns_with_its_new_bounds() {
    let device = open_test_device();
    let memory = device.alloc_host(128 * SLOT_COUNT).unwrap();
    // SAFETY: the function accesses only its packet's buffer.
    let mut ring = build_frame_ring(
        &unsafe { Function::new(&device, shift, include_str!("../common/shift.ptx")) }.unwrap(),
    );
    let collected = round_trip(
        &mut ring,
        (0..40)
            .map(|index| Frame::new(get_slot_address(&memory, index), index))
            .collect(),
    );
    for (index, frame) in collected.iter().enumerate() {
        let (growth, verdict) = if index <= 16 {
            (index, Verdict::Forward)
        } else {
            (0, Verdict::Failed)
        };
        assert_eq!(
            (frame.address(), frame.len(), frame.verdict()),
            (
                get_slot_address(&memory, index) - growth as u64,
                index + growth,
                verdict
            )
        );
    }
}

#[test]
fn out_of_range_frames_and_buffer_sizes_are_rejected() {
    let device = open_test_device();
    let memory = device.register(vec![0_u8; 256]).unwrap();
    let function = load_scripted_function(&device);
    let mut ring = build_frame_ring(&function);
    let (first, last) = (get_slot_address(&memory, 0), get_slot_address(&memory, 1));
    for (address, len) in [
        (first - 1, 1),
        (last + 1, 1),
        (first | 1 << 48, 1),
        (first, 113),
        (first, 1 << 14),
        (first, usize::MAX),
    ] {
        round_trip(
            &mut ring,
            vec![Frame::new(first, 112), Frame::new(last, 112)],
        );
        let error = ring
            .0
            .submit(&mut vec![Frame::new(address, len)])
            .unwrap_err();
        let is_expected = match error {
            Error::Unreachable { .. } => len == 1,
            Error::InvalidPacket(PacketError::ExceedsCapacity { capacity: 112, .. }) => len > 112,
            _ => false,
        };
        assert!(is_expected, "{error}");
    }
    // SAFETY: the call fails, so no frame is ever submitted.
    let error = unsafe {
        Ring::builder(&function).build_for_frames(Room {
            headroom: 1,
            capacity: 16_382,
        })
    }
    .unwrap_err();
    assert!(error.to_string().contains("16382"), "{error}");
}
