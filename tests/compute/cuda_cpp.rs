//! A packet function in CUDA C++ has the same behaviour as one in Rust.

use std::sync::Arc;

use gpudev::{Function, Ring, Verdict};

use crate::common::{self, round_trip};
use crate::kernels::read_u32;
use crate::launches::open_nvidia_device;

#[test]
fn cuda_header_exposes_chain_headroom_tailroom_and_state() {
    let Some(device) = open_nvidia_device() else {
        return;
    };
    if device.info().driver_version.0 < 13 {
        return common::skip_test("its PTX needs CUDA 13");
    }
    // SAFETY: the function accesses only its packet and its counter.
    let function = unsafe { Function::from_ptx(&device, include_str!("probe.ptx")) }.unwrap();
    let (call_count, pool) = (
        Arc::new(device.alloc(4).unwrap()),
        common::create_pool(&device, 4),
    );
    device.fill(&*call_count, 0, 4).unwrap();
    function.publish(Some(call_count.clone())).unwrap();
    let segments = [&[1, 2, 3, 4, 5, 6][..], &[10; 3], &[100], &[9]];
    let mut packets = Vec::from(segments.map(|bytes| common::make_packet(&pool, bytes, 1000)));
    packets[..2]
        .iter_mut()
        .for_each(|packet| packet.set_continued(true));
    packets[0].set_len(7).unwrap();
    packets[0].write(6, &[7]).unwrap();
    packets[0].set_len(6).unwrap();
    let weighted_free_bytes = (packets[0].headroom() + 3 * packets[0].tailroom()) as u32;

    let collected = round_trip(&mut Ring::builder(&function).build().unwrap(), packets);
    assert_eq!(collected[0].data().unwrap(), [4, 5, 6, 7]);
    assert_eq!(
        collected[0].word(),
        1000 + weighted_free_bytes + 21 + 30 + 100
    );
    assert_eq!(
        [collected[2].verdict(), collected[3].verdict()],
        [Verdict::Forward, Verdict::Drop]
    );
    assert_eq!(read_u32(&device.stream().unwrap(), &call_count), 2);
}
