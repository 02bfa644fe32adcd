//! `Gather::placed_by`: sequence numbers computed by a user's packet function.

#[path = "sequence_function.rs"]
mod function;

use std::sync::Arc;

use gpudev::{Gather, GatherConfig, Verdict};

use crate::common::{self, round_trip};
use crate::fixture::{generate_payload, short_timeout_config, take_batch};

#[test]
fn user_function_numbers_payloads_after_variable_length_headers() {
    let device = common::open_test_device();
    let (call_count, stream) = (Arc::new(device.alloc(8).unwrap()), device.stream().unwrap());
    device.fill(&*call_count, 0, 8).unwrap();
    let config = GatherConfig {
        payload_offset: 1,
        ..short_timeout_config(40, 2)
    };
    let (host_function, ptx) = (
        function::parse_sequence_number,
        include_str!("sequence_function.ptx"),
    );
    // SAFETY: the function accesses only its packet and the 8-byte counter.
    let gather = unsafe {
        Gather::placed_by(
            &device,
            host_function,
            ptx,
            Some(call_count.clone()),
            config,
        )
    };
    let (gather, pool) = (gather.unwrap(), common::create_pool(&device, 64));

    let build_frame = |number: u8| {
        let mut bytes = vec![if number == 7 { 0 } else { 2 + number }, number];
        bytes.resize(3 + usize::from(number), 0xee);
        [bytes, generate_payload(number.into(), 100)].concat()
    };
    let packets = (0..40).map(|number| common::make_packet(&pool, &build_frame(number), 0));
    let completed = round_trip(&mut gather.ring().build().unwrap(), packets.collect());
    for (packet, number) in completed.iter().zip(0..) {
        assert_eq!(packet.data().unwrap(), build_frame(number));
        assert_eq!(
            (packet.verdict() == Verdict::Drop, packet.word()),
            (number == 7, 0)
        );
    }
    assert_eq!(
        take_batch(&gather, &stream, 4).1,
        Vec::from_iter((0..7).chain(8..40))
    );
    let mut count = [0; 8];
    device.read(&*call_count, &mut count).unwrap();
    assert_eq!(u64::from_ne_bytes(count), 40);
}
