//! Cases that the command line cannot produce on the CPU device: functions that are faulty or
//! resize frames, packets that the ring rejects, and GPUs that are unusable.

use std::collections::VecDeque;
use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc;

use clap::Parser;
use gpudev::kernel::{self, functions};
use gpudev::probe::{Capabilities, DeviceInfo, Probe};
use gpudev::ring::{Function, Ring};
use gpudev::{Packet, Selector, Verdict};

use super::*;
use crate::forward::{ForwardConfig, RingHalves};
use crate::region::Region;
use crate::stats::SharedStats;

#[path = "../tests/common/captures.rs"]
#[allow(dead_code)]
mod captures;
#[path = "../tests/common/skip.rs"]
pub mod skip;

fn build_ring(
    device: &Device,
    function: impl Fn(&mut kernel::Packet) -> Verdict + Send + Sync + 'static,
) -> RingHalves {
    Ring::builder(&Function::from_fn(device, function).unwrap())
        .build()
        .unwrap()
}

fn run_queue(queue: Queue, max_packets: u64) -> Counts {
    let (shared_stats, config) = (
        SharedStats::default(),
        ForwardConfig {
            burst: 32,
            in_flight: 4,
            max_packets,
            word: 0,
        },
    );
    queue
        .run(config, &AtomicBool::new(false), &shared_stats)
        .unwrap();
    shared_stats.take().counts
}

/// Forwards the capture `input` through `function`, and returns the output file and the counts.
fn run_capture(
    input: &[u8],
    memory_option: &str,
    function: impl Fn(&mut kernel::Packet) -> Verdict + Send + Sync + 'static,
) -> (Vec<u8>, Counts) {
    let device = Device::open(Selector::Cpu).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let (input_path, output_path) = (directory.path().join("in"), directory.path().join("out"));
    fs::write(&input_path, input).unwrap();
    let input = Input::open(&input_path, &ProgressBar::hidden()).unwrap();
    let output = Output::open(&output_path, &input).unwrap();
    let config = CaptureConfig {
        max_packets: u64::MAX,
        may_resize: true,
        may_omit_packets: true,
        needs_capture_info: false,
    };
    let (port, completion) = Capture::open(&device, input, Some(output), config).unwrap();
    let options = Options::parse_from(["", memory_option]);
    let queue = staging::build_queue(&options, &device, build_ring(&device, function), port);
    let counts = run_queue(queue.unwrap(), u64::MAX);
    completion.finish(Ok(()), false).unwrap();
    (fs::read(&output_path).unwrap(), counts)
}

#[test]
fn built_in_traffic_detects_one_incorrect_packet() {
    type PacketFunction = fn(&mut kernel::Packet) -> Verdict;
    let faults: [fn(PacketFunction, &mut kernel::Packet) -> Verdict; 4] = [
        |_, _| Verdict::Forward,
        |correct_function, packet| [correct_function(packet), correct_function(packet)][1],
        |correct_function, packet| {
            packet.data_mut()[63] ^= 1;
            correct_function(packet)
        },
        |correct_function, packet| [correct_function(packet), Verdict::Drop][1],
    ];
    for (traffic, correct_function) in [
        ("fresh", functions::swap as PacketFunction),
        ("replay", functions::counted_swap),
    ] {
        let options =
            Options::parse_from(["", "--device=cpu", "--packets=70000", "--traffic", traffic]);
        let engine = Engine::open(&options).unwrap();
        for (fault, faulty_index) in faults.into_iter().zip([5, 69_990, 1000, 2000]) {
            let calls = AtomicUsize::new(0);
            let function = move |packet: &mut kernel::Packet| match calls
                .fetch_add(1, Ordering::Relaxed)
                == faulty_index
            {
                true => fault(correct_function, packet),
                false => correct_function(packet),
            };
            let ring = build_ring(&engine.device, function);
            let counts = run_queue(
                traffic::build_in_place_queue(&options, &engine, ring, 70_000).unwrap(),
                70_000,
            );
            assert_eq!(
                (counts.wrong, counts.missing()),
                (1, 0),
                "{traffic}, packet {faulty_index}"
            );
        }
    }
}

#[test]
fn a_function_may_resize_the_frames_of_a_capture() {
    // The first byte selects the edit: prepend one byte, strip two, or append three.
    let function = |packet: &mut kernel::Packet| {
        let (kind, len) = (packet.data()[0], packet.len());
        match kind {
            0 if packet.prepend(1) => packet.data_mut()[0] = 7,
            1 if packet.strip(2) => {}
            2 if packet.is_chained() => {}
            2 if packet.set_len(len + 3) => packet.data_mut()[len..].fill(9),
            _ => return Verdict::Failed,
        }
        Verdict::Forward
    };
    let build_capture = |is_pcap: bool, resize: &dyn Fn(Vec<u8>) -> Vec<u8>| {
        let frames =
            (0..30).map(|index| resize([vec![index % 3], (0..20 + index).collect()].concat()));
        let mut capture = captures::Capture::default();
        if is_pcap {
            capture = captures::Capture::from_frames(&[]);
            capture.uncaptured = 4;
            frames.for_each(|frame| capture.add_record(&frame, &[]));
            return capture.input;
        }
        capture.add_section(true);
        capture.add_interface(captures::ETHERNET, 0);
        for frame in frames {
            capture.add_enhanced_packet(0, &frame);
            capture.add_simple_packet(frame.len() as u32, &frame);
        }
        capture.input
    };
    for (is_pcap, memory) in [
        (true, "--memory=host"),
        (false, "--memory=host"),
        (true, "--memory=gpu"),
        (false, "--split=14"),
    ] {
        let (output, counts) =
            run_capture(&build_capture(is_pcap, &|frame| frame), memory, function);
        assert_eq!(counts.dropped(), 0);
        let expected = build_capture(is_pcap, &|frame| match frame[0] {
            0 => [&[7], &frame[..]].concat(),
            1 => frame[2..].to_vec(),
            _ if memory == "--split=14" => frame,
            _ => [&frame[..], &[9; 3]].concat(),
        });
        assert_eq!(output, expected, "pcap {is_pcap}, {memory}");
    }
}

fn prepend_four_bytes(packet: &mut kernel::Packet) -> Verdict {
    assert!(packet.prepend(4));
    packet.data_mut()[..4].fill(7);
    Verdict::Forward
}

#[test]
fn frame_that_grows_past_the_snap_length_is_truncated_to_it() {
    // The snap length is 64. Each pair is a packet's captured and original length.
    let build_capture = |is_pcap: bool, prefix: &[u8], lengths: [(usize, u32); 3]| {
        let mut capture = captures::Capture::from_frames(&[]);
        capture.input[16..20].copy_from_slice(&64_u32.to_le_bytes());
        if !is_pcap {
            capture = captures::Capture::default();
            capture.add_section(false);
            capture.add_interface(captures::ETHERNET, 64);
        }
        for (captured_len, original_len) in lengths {
            let frame = &[prefix, &[1; 64]].concat()[..captured_len];
            capture.uncaptured = original_len - captured_len as u32;
            if is_pcap {
                capture.add_record(frame, &[]);
            } else {
                capture.add_packet_with_flags(frame, 0);
                capture.add_simple_packet(original_len, frame);
            }
        }
        capture.input
    };
    for (is_pcap, truncated_count) in [(true, 2), (false, 4)] {
        let input = build_capture(is_pcap, &[], [(60, 60), (61, 61), (64, 1500)]);
        let (output, counts) = run_capture(&input, "--memory=host", prepend_four_bytes);
        assert_eq!(
            output,
            build_capture(is_pcap, &[7; 4], [(64, 64), (64, 65), (64, 1504)])
        );
        assert_eq!(counts.truncated, truncated_count);
    }
}

#[test]
fn truncated_simple_packet_that_shrinks_keeps_its_original_length() {
    let [mut input, mut expected] = [(); 2].map(|()| {
        let mut capture = captures::Capture::default();
        capture.add_section(true);
        capture.add_interface(captures::ETHERNET, 64);
        capture
    });
    input.add_simple_packet(1500, &[1; 64]);
    expected.add_block(6, &[0, 0, 0, 61, 1497], Some((0, &[1; 61])), &[]);
    let (output, _) = run_capture(&input.input, "--memory=host", |packet| {
        assert!(packet.strip(3));
        Verdict::Forward
    });
    assert_eq!(output, expected.input);
}

#[test]
fn fcs_follows_a_resized_frame() {
    let build_capture = |frame: &[u8]| {
        let mut capture = captures::Capture::pcap_with_fcs(false);
        for error in [0, 1] {
            capture.add_record(&captures::append_fcs(frame, error), &[]);
        }
        capture.input
    };
    let (output, _) = run_capture(&build_capture(&[1; 60]), "--memory=host", |packet| {
        assert_eq!(packet.data(), [1; 60]);
        prepend_four_bytes(packet)
    });
    assert_eq!(output, build_capture(&[&[7; 4][..], &[1; 60]].concat()));
}

#[test]
fn packet_that_the_function_fails_is_omitted_and_the_run_continues() {
    let build_capture = |first_bytes: &[u8]| {
        let mut capture = captures::Capture::default();
        capture.add_section(false);
        capture.add_interface(captures::ETHERNET, 0);
        first_bytes
            .iter()
            .for_each(|&byte| capture.add_enhanced_packet(0, &[byte; 60]));
        capture.input
    };
    for memory in ["--memory=host", "--memory=gpu", "--split=14"] {
        let (output, counts) =
            run_capture(
                &build_capture(&[0, 1, 0, 2, 0]),
                memory,
                |packet| match packet.data()[0] {
                    0 => Verdict::Failed,
                    _ => Verdict::Forward,
                },
            );
        assert_eq!(output, build_capture(&[1, 2]), "{memory}");
        assert_eq!((counts.failed(), counts.missing()), (3, 0), "{memory}");
    }
}

/// A port that receives `pending`, and reports the word and verdict of each packet it transmits.
struct MockPort {
    pending: VecDeque<Vec<Packet>>,
    transmitted: mpsc::Sender<(u32, Verdict)>,
}

impl Port for MockPort {
    fn receive(
        &mut self,
        burst: &mut Vec<Packet>,
        max_count: usize,
        _: &mut Counts,
    ) -> Result<usize> {
        let count = max_count.min(self.pending.len());
        burst.extend(self.pending.drain(..count).flatten());
        Ok(count)
    }

    fn transmit(&mut self, packets: &mut Vec<Packet>, _: &mut Counts) -> Result<()> {
        for last in packets.drain(..).filter(|segment| !segment.is_continued()) {
            self.transmitted.send((last.word(), last.verdict()))?;
        }
        Ok(())
    }
}

#[test]
fn packet_that_the_ring_rejects_fails_in_order_and_the_run_continues() {
    const PACKET_COUNT: u32 = 100;
    const SLOT_SIZE: usize = Packet::MAX_LEN + 64;
    let device = Device::open(Selector::Cpu).unwrap();
    let region = Region::allocate_pinned(&device, PACKET_COUNT as usize * SLOT_SIZE).unwrap();
    // The segment count and segment length of the packets that exceed a limit of the ring.
    let get_invalid_shape = |index| match index {
        0 | 50 | 99 => Some((1, Packet::MAX_LEN + 1)),
        31 | 51 => Some((Packet::MAX_SEGMENTS + 12, 64)),
        _ => None,
    };
    let build_chain = |index: u32| {
        let (segment_count, len) = get_invalid_shape(index).unwrap_or((2, 64));
        let build_segment = |segment_index| {
            let start = index as usize * SLOT_SIZE + segment_index * len;
            // SAFETY: the segments do not overlap, and `region` outlives the run.
            #[allow(unsafe_code)]
            let mut segment = unsafe { region.make_packet(start..start + len, 0, 0) };
            segment.set_word(index);
            segment.set_continued(segment_index + 1 < segment_count);
            segment
        };
        (0..segment_count).map(build_segment).collect()
    };
    let (transmitted, results) = mpsc::channel();
    let port = MockPort {
        pending: (0..PACKET_COUNT).map(build_chain).collect(),
        transmitted,
    };
    run_queue(
        Queue::new(build_ring(&device, functions::pass), port),
        PACKET_COUNT.into(),
    );
    let expected = (0..PACKET_COUNT).map(|index| match get_invalid_shape(index) {
        Some(_) => (index, Verdict::Failed),
        None => (index, Verdict::Forward),
    });
    assert_eq!(Vec::from_iter(results.try_iter()), Vec::from_iter(expected));
}

#[test]
fn auto_selects_the_first_gpu_that_runs_rings_or_else_the_cpu() {
    // GPU 0 has no rings, and GPU 1 fails to open.
    let select_among = |gpu_count: usize, runs_on_cpu| {
        let mut probe = Probe::default();
        probe.devices.resize(gpu_count, DeviceInfo::default());
        probe.devices[1..]
            .iter_mut()
            .for_each(|info| info.capabilities = Capabilities::RINGS);
        engine::open_first_usable(&probe, runs_on_cpu, |selector| {
            ensure!(
                selector != Selector::Index(1),
                "the GPU is in exclusive mode"
            );
            Ok(selector)
        })
    };
    assert_eq!(select_among(4, true).unwrap(), Selector::Index(2));
    assert_eq!(select_among(2, true).unwrap(), Selector::Cpu);
    assert_eq!(select_among(1, true).unwrap(), Selector::Cpu);
    let message = select_among(2, false).unwrap_err().to_string();
    assert!(
        message.contains("rings are unsupported") && message.contains("exclusive mode"),
        "{message}"
    );
}
