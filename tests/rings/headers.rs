//! Rings with `header_bytes`, which pack headers when the device has a backlog.

use std::time::Instant;

use gpudev::ring::{Frame, Item, Room};
use gpudev::{Buffer, Builtin, Consumer, Device, Function, Packet, Producer, Ring, Verdict};

use crate::common::scripted::{DROP_MARK, REPORT_ROOM, SET_LEN, STRIP};
use crate::common::*;

const SLOT_SIZE: usize = 131;
const SLOT_COUNT: usize = 512;
const ROOM: Room = Room {
    headroom: 3,
    capacity: 128,
};

/// A ring that one submit fills. It is larger on the CPU device, where each generation can wait for
/// the OS scheduler.
fn configure_small_ring(function: &Function) -> Ring<'_> {
    Ring::builder(function).bursts(if is_cpu() { 16 } else { 4 })
}

fn configure_header_ring(function: &Function, header_bytes: usize) -> Ring<'_> {
    configure_small_ring(function).header_bytes(Some(header_bytes))
}

fn build_frame_ring(builder: Ring<'_>) -> (Producer<Frame>, Consumer<Frame>) {
    // SAFETY: each frame has its own slot with `ROOM`, in memory that outlives the ring.
    unsafe { builder.build_for_frames(ROOM) }.unwrap()
}

fn get_slot_address(memory: &Buffer, slot: usize) -> u64 {
    memory.address() + (slot * SLOT_SIZE) as u64 + u64::from(ROOM.headroom)
}

fn make_frames(memory: &Buffer, count: usize) -> Vec<Frame> {
    (0..count)
        .map(|slot| Frame::new(get_slot_address(memory, slot), 60))
        .collect()
}

fn read_buffer(device: &Device, memory: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; memory.size()];
    device.read(memory, &mut bytes).unwrap();
    bytes
}

#[test]
fn function_sees_only_the_header_and_cannot_change_its_bounds() {
    let device = open_test_device();
    let (function, pool) = (load_scripted_function(&device), create_pool(&device, 16));
    let mut ring = configure_header_ring(&function, 32).build().unwrap();
    let submitted = [
        (100, 0),
        (20, 0),
        (100, REPORT_ROOM),
        (100, STRIP | 4),
        (100, SET_LEN | 8),
    ];
    let collected = round_trip(
        &mut ring,
        submitted
            .map(|(len, word)| make_packet(&pool, &vec![0; len], word))
            .into(),
    );
    assert_eq!(
        collected[0].data().unwrap(),
        [&[1; 32][..], &[0; 68]].concat()
    );
    assert_eq!(collected[1].data().unwrap(), [1; 20]);
    assert_eq!(
        (
            collected[2].verdict(),
            collected[2].word(),
            collected[2].len()
        ),
        (Verdict::Forward, 0, 100)
    );
    for moved in &collected[3..] {
        assert_eq!((moved.verdict(), moved.len()), (Verdict::Failed, 100));
    }

    let mut chain = vec![
        make_packet(&pool, &[0; 40], 0),
        make_packet(&pool, &[0; 40], 0),
    ];
    chain[0].set_continued(true);
    let collected = round_trip(&mut ring, chain);
    assert_eq!(
        collected[0].data().unwrap(),
        [&[1; 32][..], &[0; 8]].concat()
    );
    assert_eq!(collected[1].data().unwrap(), [0; 40]);
}

#[test]
fn invalid_header_bytes_is_rejected() {
    let function = load_scripted_function(&open_test_device());
    for bytes in [0, 14, 80, usize::MAX] {
        let error = configure_header_ring(&function, bytes)
            .build()
            .unwrap_err()
            .to_string();
        assert!(error.contains(&format!("or 64, not {bytes}")), "{error}");
    }
}

/// Sends random packets until 8,000 have been packed, and verifies every byte after each pass.
fn check_until_packed<T: Item>(
    device: &Device,
    mut ring: (Producer<T>, Consumer<T>),
    header_bytes: usize,
    make_item: impl Fn(u64, usize) -> T,
    get_result: impl Fn(&T) -> (u64, usize, Verdict),
) {
    let memory = device.alloc_host(SLOT_SIZE * SLOT_COUNT).unwrap();
    let (mut random, start_time) = (fastrand::Rng::with_seed(8), Instant::now());
    let mut expected = vec![0; memory.size()];
    while ring.0.monitor().stats().packed < 8000 {
        assert!(
            start_time.elapsed() < TIMEOUT,
            "too few headers were packed"
        );
        random.fill(&mut expected);
        memory.map().unwrap().write(0, &expected).unwrap();
        let mut submitted = Vec::new();
        // A single group's headers are packed after the low-latency slot.
        let counts = if random.bool() {
            1..=32
        } else {
            SLOT_COUNT / 2..=SLOT_COUNT
        };
        for slot in 0..random.usize(counts) {
            let len = random.usize(if slot % 100 == 99 { 1 } else { header_bytes }..=128);
            let header = &mut expected[slot * SLOT_SIZE + 3..][..len.min(header_bytes)];
            let verdict = if header[0] == DROP_MARK {
                Verdict::Drop
            } else {
                Verdict::Forward
            };
            header
                .iter_mut()
                .for_each(|byte| *byte = byte.wrapping_add(1));
            submitted.push((get_slot_address(&memory, slot), len, verdict));
        }
        let items = submitted
            .iter()
            .map(|&(address, len, _)| make_item(address, len));
        let collected = round_trip(&mut ring, items.collect());
        assert!(collected.iter().map(&get_result).eq(submitted));
        assert!(read_buffer(device, &memory) == expected);
    }
}

#[test]
fn packed_headers_give_the_same_bytes_and_verdicts() {
    let device = open_test_device();
    let function = load_scripted_function(&device);
    for bytes in [16, 48] {
        let get_result = |frame: &Frame| (frame.address(), frame.len(), frame.verdict());
        check_until_packed(
            &device,
            build_frame_ring(configure_header_ring(&function, bytes)),
            bytes,
            Frame::new,
            get_result,
        );
    }
    for bytes in [32, 64] {
        // SAFETY: each packet has its own slot, in memory that outlives it.
        let make_item =
            |address, len| unsafe { Packet::from_raw(address as *mut u8, len, 3, 128 - len, 0) };
        let get_result = |packet: &Packet| (packet.address(), packet.len(), packet.verdict());
        check_until_packed(
            &device,
            configure_header_ring(&function, bytes).build().unwrap(),
            bytes,
            make_item,
            get_result,
        );
    }
}

#[test]
fn another_thread_collects_packed_headers() {
    const TOTAL: u32 = 20_000;
    let device = open_test_device();
    let pool = create_pool(&device, SLOT_COUNT);
    let mut ring = configure_header_ring(&load_scripted_function(&device), 16)
        .build()
        .unwrap();
    let (monitor, start_time) = (ring.0.monitor(), Instant::now());
    // With two threads a backlog depends on OS scheduling, so one thread triggers packing first.
    while monitor.stats().packed < 4000 {
        assert!(
            start_time.elapsed() < TIMEOUT,
            "too few headers were packed"
        );
        round_trip(
            &mut ring,
            (0..SLOT_COUNT)
                .map(|_| make_packet(&pool, &[0; 20], 0))
                .collect(),
        );
    }
    let ((mut producer, mut consumer), before) = (ring, monitor.stats().packed);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut burst, mut created_count) = (Vec::new(), 0);
            while (created_count < TOTAL || !burst.is_empty()) && start_time.elapsed() < 2 * TIMEOUT
            {
                while created_count < TOTAL && pool.available() > 0 {
                    burst.push(make_packet(&pool, &[created_count as u8; 20], 0));
                    created_count += 1;
                }
                producer.submit(&mut burst).unwrap();
                std::thread::yield_now();
            }
        });
        let (mut collected, mut checked_count) = (Vec::new(), 0);
        while checked_count < TOTAL {
            assert!(consumer.wait(TIMEOUT).unwrap());
            consumer.collect(&mut collected, 100).unwrap();
            for packet in collected.drain(..) {
                let expected = [
                    &[(checked_count + 1) as u8; 16][..],
                    &[checked_count as u8; 4],
                ]
                .concat();
                assert_eq!(packet.data().unwrap(), expected);
                checked_count += 1;
            }
        }
    });
    assert!(monitor.stats().packed > before);
}

#[test]
fn stop_unpacks_every_header_and_collect_then_writes_nothing() {
    let device = open_test_device();
    let memory = device.alloc_host(SLOT_SIZE * SLOT_COUNT).unwrap();
    let map = memory.map().unwrap();
    let mut ring = build_frame_ring(configure_header_ring(&load_scripted_function(&device), 16));
    let (monitor, start_time) = (ring.0.monitor(), Instant::now());
    loop {
        assert!(start_time.elapsed() < TIMEOUT, "nothing was packed");
        round_trip(&mut ring, make_frames(&memory, SLOT_COUNT));
        map.fill(0, memory.size(), 0).unwrap();
        let before = monitor.stats().packed;
        // Two groups, because a single group may use the low-latency slot.
        ring.0.submit(&mut make_frames(&memory, 64)).unwrap();
        assert!(ring.1.wait(TIMEOUT).unwrap());
        if monitor.stats().packed == before + 64 {
            break;
        }
        wait_until("the remaining frames are collected", || {
            ring.1.collect(&mut Vec::new(), 64).is_ok() && ring.1.is_empty()
        });
    }
    ring.1.stop(TIMEOUT).unwrap();
    assert_eq!(
        read_buffer(&device, &memory)[3..][..17],
        [&[1; 16][..], &[0]].concat()
    );
    map.fill(0, memory.size(), 7).unwrap();
    let mut collected = Vec::new();
    assert_eq!(ring.1.collect(&mut collected, 64).unwrap(), 64);
    assert_eq!(collected[0].verdict(), Verdict::Forward);
    assert!(read_buffer(&device, &memory).iter().all(|&byte| byte == 7));
}

#[test]
fn packing_requires_host_memory_and_header_bytes() {
    let device = open_test_device();
    let swap = Function::builtin(&device, Builtin::Swap).unwrap();
    let new_builder = || configure_small_ring(&swap);
    let (host, on_device) = (
        device.alloc_host(SLOT_SIZE * SLOT_COUNT).unwrap(),
        device.alloc(SLOT_SIZE * SLOT_COUNT).unwrap(),
    );
    let mut cases = [
        (build_frame_ring(new_builder()), &host),
        (build_frame_ring(new_builder().header_bytes(None)), &host),
        (build_frame_ring(new_builder()), &on_device),
    ];
    let start_time = Instant::now();
    while cases[0].0.0.monitor().stats().packed < 1000 {
        assert!(
            start_time.elapsed() < TIMEOUT,
            "too few headers were packed"
        );
        for (ring, memory) in &mut cases {
            round_trip(ring, make_frames(memory, SLOT_COUNT));
        }
    }
    assert!(
        cases[1..]
            .iter()
            .all(|(ring, _)| ring.0.monitor().stats().packed == 0)
    );
}
