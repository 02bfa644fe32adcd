//! Staging is invisible: a function gives the same bytes and results as it does in place.

mod functions;

use gpudev::kernel::ring::STAGING_CAPACITY;
use gpudev::{Buffer, Builtin, Device, Function, Location, Packet, Ring, Verdict, kernel};

use crate::common::{
    TIMEOUT, create_pool, is_cpu, make_packet as make_pool_packet, open_test_device, round_trip,
    skip_test,
};

type HostFunction = fn(&mut kernel::Packet) -> Verdict;

const FUNCTIONS: [(HostFunction, &str); 4] = [
    (functions::strip_and_rewrite, include_str!("strip.ptx")),
    (functions::prepend_and_rewrite, include_str!("prepend.ptx")),
    (functions::resize_and_rewrite, include_str!("resize.ptx")),
    (
        functions::resize_and_rewrite_as_warp,
        include_str!("warp.ptx"),
    ),
];

fn load_function(device: &Device, index: usize) -> Function {
    let (on_host, ptx) = FUNCTIONS[index];
    // SAFETY: the PTX is compiled from the same safe function.
    unsafe { Function::new(device, on_host, ptx) }.unwrap()
}

/// One packet or segment, as offsets in a block of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Segment {
    offset: usize,
    len: usize,
    headroom: usize,
    tailroom: usize,
    word: u32,
    is_continued: bool,
    verdict: Verdict,
}

struct Workload {
    segments: Vec<Segment>,
    bytes: Vec<u8>,
}

/// Buffers lie end to end at any alignment, so neighbours share 16-byte units.
fn generate_workload(random: &mut fastrand::Rng) -> Workload {
    let max_len = random.choice([16, 64, 200, 1600, 9000]).unwrap();
    let max_room = random.choice([0, 5, 130, 2100]).unwrap();
    let (has_chains, is_uniform) = (random.bool(), random.u8(..4) == 0);
    let (mut segments, mut end, mut chain_length) = (Vec::new(), random.usize(..128), 0);
    for _ in 0..random.usize(1..100) {
        let len = match random.u8(..) {
            _ if is_uniform => max_len,
            0 => STAGING_CAPACITY as usize - 64 + random.usize(..128),
            _ => random.usize(..=max_len),
        };
        let [headroom, tailroom] = [(); 2].map(|()| {
            if is_uniform {
                max_room
            } else {
                random.usize(..=max_room)
            }
        });
        let is_continued =
            has_chains && chain_length + 1 < Packet::MAX_SEGMENTS && random.u8(..5) < 3;
        chain_length = if is_continued { chain_length + 1 } else { 0 };
        segments.push(Segment {
            offset: end + headroom,
            len,
            headroom,
            tailroom,
            word: if is_uniform && !has_chains {
                0
            } else {
                random.u32(..)
            },
            is_continued,
            verdict: Verdict::Forward,
        });
        end += headroom + len + tailroom;
    }
    segments.last_mut().unwrap().is_continued = false;
    let mut bytes = vec![0; end + 32];
    random.fill(&mut bytes);
    Workload { segments, bytes }
}

fn make_packet(memory: &Buffer, segment: &Segment) -> Packet {
    let Segment {
        len,
        headroom,
        tailroom,
        ..
    } = *segment;
    let address = memory.address() + segment.offset as u64;
    // SAFETY: the buffers do not overlap, and `run_workload` keeps `memory` until they are back.
    let mut packet = unsafe { Packet::from_device_raw(address, len, headroom, tailroom, 0) };
    packet.set_word(segment.word);
    packet.set_continued(segment.is_continued);
    packet
}

fn run_workload(device: &Device, ring: Ring, location: Location, workload: &Workload) -> Workload {
    let memory = device
        .allocate(location.kind(), workload.bytes.len(), 256)
        .unwrap();
    device.write(&memory, &workload.bytes).unwrap();
    let packets = workload
        .segments
        .iter()
        .map(|segment| make_packet(&memory, segment));
    let packets = round_trip(&mut ring.bursts(8).build().unwrap(), packets.collect());
    let describe = |packet: &Packet| Segment {
        offset: (packet.address() - memory.address()) as usize,
        len: packet.len(),
        headroom: packet.headroom(),
        tailroom: packet.tailroom(),
        word: packet.word(),
        is_continued: packet.is_continued(),
        verdict: packet.verdict(),
    };
    let mut bytes = vec![0; workload.bytes.len()];
    device.read(&memory, &mut bytes).unwrap();
    Workload {
        segments: packets.iter().map(describe).collect(),
        bytes,
    }
}

fn assert_equal(actual: &Workload, expected: &Workload, context: &str) {
    assert_eq!(actual.segments, expected.segments, "{context}");
    let mismatch = actual
        .bytes
        .iter()
        .zip(&expected.bytes)
        .position(|(left, right)| left != right);
    assert_eq!(mismatch, None, "{context}");
}

#[test]
fn staged_and_in_place_runs_are_equal_in_every_byte() {
    let device = open_test_device();
    for index in 0..FUNCTIONS.len() {
        let function = load_function(&device, index);
        for seed in 0..if is_cpu() { 60 } else { 150 } {
            let random = &mut fastrand::Rng::with_seed(seed << 2 | index as u64);
            let workload = generate_workload(random);
            let location = if random.u8(..4) == 0 {
                Location::Device
            } else {
                Location::Host
            };
            let header_bytes = (random.u8(..8) == 0).then(|| 16 * random.usize(1..=4));
            let [staged, in_place] = [true, false].map(|is_staged| {
                let ring = Ring::builder(&function)
                    .staging(is_staged)
                    .header_bytes(header_bytes);
                run_workload(&device, ring, location, &workload)
            });
            assert_ne!(in_place.segments, workload.segments);
            assert_equal(
                &staged,
                &in_place,
                &format!("function {index}, seed {seed}"),
            );
        }
    }
}

#[test]
fn read_bytes_shows_the_true_length_and_zeros_after_the_copied_units() {
    const LEN: usize = 1500;
    const READ_BYTES: usize = 64;
    let device = open_test_device();
    let function = load_function(&device, 0);
    // Word 1 rewrites every byte, and strips none.
    let segments = (0..100).map(|index| Segment {
        offset: index * 2048,
        len: LEN,
        headroom: 0,
        tailroom: 0,
        word: 1 | 0xa5 << 24,
        is_continued: false,
        verdict: Verdict::Forward,
    });
    let mut workload = Workload {
        segments: segments.collect(),
        bytes: vec![0; 100 * 2048],
    };
    fastrand::Rng::with_seed(1).fill(&mut workload.bytes);
    let ring = Ring::builder(&function).read_bytes(Some(READ_BYTES));
    let actual = run_workload(&device, ring, Location::Host, &workload);

    let original = workload.bytes.clone();
    workload
        .bytes
        .chunks_mut(2048)
        .for_each(|slot| slot[READ_BYTES..].fill(0));
    let mut expected = run_workload(
        &device,
        Ring::builder(&function).staging(false),
        Location::Host,
        &workload,
    );
    for (slot, original) in expected.bytes.chunks_mut(2048).zip(original.chunks(2048)) {
        slot[READ_BYTES..].copy_from_slice(&original[READ_BYTES..]);
    }
    assert_equal(&actual, &expected, "read_bytes");
}

#[test]
fn invalid_staging_settings_are_rejected() {
    let function = load_function(&open_test_device(), 0);
    let builder = || Ring::builder(&function);
    for (ring, parameter) in [
        (builder().read_bytes(Some(0)), "read_bytes"),
        (builder().read_bytes(Some(64)).staging(false), "staging"),
        (builder().max_multiprocessors(0), "max_multiprocessors"),
    ] {
        let error = ring.build().unwrap_err().to_string();
        assert!(error.contains(parameter), "{error}");
    }
}

#[test]
fn an_unchanged_packet_is_not_written() {
    const SIZE: usize = 8192;
    let device = open_test_device();
    let function = load_function(&device, 2);
    let map = memmap2::MmapMut::map_anon(SIZE).unwrap();
    // SAFETY: `map` is declared first, so it outlives the registration.
    let memory = unsafe { device.register_raw(map.as_ptr().cast_mut(), SIZE) }.unwrap();
    // On the CPU device, a write now ends the process.
    // SAFETY: the range is exactly this test's own mapping.
    let status = unsafe { libc::mprotect(map.as_ptr().cast_mut().cast(), SIZE, libc::PROT_READ) };
    assert_eq!(status, 0);
    // This word grows both ends of a packet, and changes no byte.
    let packets = (0..8).map(|index| Segment {
        offset: index * 1001 + 100,
        len: 700,
        headroom: 100,
        tailroom: 200,
        word: 40 << 7 | 100 << 13,
        is_continued: false,
        verdict: Verdict::Forward,
    });
    let packets = packets
        .map(|segment| make_packet(&memory, &segment))
        .collect();
    let packets = round_trip(
        &mut Ring::builder(&function).staging(true).build().unwrap(),
        packets,
    );
    assert!(packets.iter().all(|packet| packet.len() == 700 + 40 + 68));
}

#[test]
fn a_backlog_adds_multiprocessors_up_to_the_limit() {
    if is_cpu() {
        return skip_test("it needs an NVIDIA GPU");
    }
    const WORK_NS: u32 = 500_000;
    let device = open_test_device();
    let function = Function::builtin(&device, Builtin::Work).unwrap();
    let pool = create_pool(&device, 65_536);
    for (limit, expected) in [
        (Some(3), 2..=3),
        (
            None,
            device.info().processors / 4..=device.info().processors / 2,
        ),
    ] {
        let ring = Ring::builder(&function);
        let ring = match limit {
            Some(limit) => ring.max_multiprocessors(limit),
            None => ring,
        };
        let (mut producer, mut consumer) = ring.build().unwrap();
        let mut packets =
            Vec::from_iter((0..65_536).map(|_| make_pool_packet(&pool, &[0; 16], WORK_NS)));
        let (start, mut collected_count) = (std::time::Instant::now(), 0);
        while collected_count < 200_000
            || !expected.contains(&consumer.monitor().stats().multiprocessors)
        {
            assert!(
                start.elapsed() < TIMEOUT,
                "{:?}",
                consumer.monitor().stats()
            );
            producer.submit(&mut packets).unwrap();
            collected_count += consumer.collect(&mut packets, 4096).unwrap();
            assert!(consumer.monitor().stats().multiprocessors <= *expected.end());
        }
    }
}
