//! Soak test: packets of random sizes flow while other threads allocate, register and load modules.
//! GPUDEV_SOAK_PACKETS sets the packet count. `--nocapture` shows the longest stall.

mod common;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use common::*;
use gpudev::{Builtin, Device, Function, Kind, Pool, PoolConfig, Ring, Verdict};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const PHASE_COUNT: u64 = 10;

static PACKED_COUNT: AtomicU64 = AtomicU64::new(0);

/// Returns the header and the length of packet `number`.
fn generate_content(number: u64) -> ([u8; 16], usize) {
    let bits = u128::from(number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    (bits.to_le_bytes(), 16 + (bits >> 100) as usize % 2033)
}

/// Payloads take this many times longer to generate and verify than headers.
const PAYLOAD_COST: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Rewrite {
    SwapMacAddresses,
    /// A staged function increments every byte.
    IncrementPayload,
}

/// Fills `data` with copies of `header`, plus `increment` in each byte.
fn fill_payload(data: &mut [u8], mut header: [u8; 16], increment: u8) {
    header[0] = !scripted::DROP_MARK;
    let header = header.map(|byte| byte.wrapping_add(increment));
    let (units, remainder) = data.as_chunks_mut();
    units.fill(header);
    remainder.copy_from_slice(&header[..remainder.len()]);
}

/// Sends packets `numbers` through a new ring, verifies each, and returns the longest stall.
fn stream_packets(
    function: &Function,
    rewrite: Rewrite,
    numbers: std::ops::Range<u64>,
) -> Duration {
    let pool = Pool::new(
        function.device(),
        PoolConfig {
            slots: 4096,
            ..PoolConfig::default()
        },
    )
    .unwrap();
    let mut random = fastrand::Rng::with_seed(numbers.start);
    // The pool can fill the smaller rings, which then pack headers.
    let ring = Ring::builder(function)
        .bursts(8 << random.u8(0..=5))
        .staging(rewrite == Rewrite::IncrementPayload);
    let mut expected = [0; 2048];
    let (mut producer, mut consumer) = ring.build().unwrap();
    let (mut created_count, mut checked_count) = (numbers.start, numbers.start);
    let (mut burst, mut collected) = (Vec::new(), Vec::new());
    let (mut last_progress, mut longest_stall) = (Instant::now(), Duration::ZERO);
    while checked_count < numbers.end {
        if burst.is_empty() {
            pool.take_burst(
                &mut burst,
                random.u64(1..=256).min(numbers.end - created_count) as usize,
            );
            for packet in &mut burst {
                let (header, len) = generate_content(created_count);
                packet.set_len(len).unwrap();
                match rewrite {
                    Rewrite::SwapMacAddresses => packet.write(0, &header).unwrap(),
                    Rewrite::IncrementPayload => {
                        fill_payload(packet.data_mut().unwrap(), header, 0)
                    }
                }
                created_count += 1;
            }
        }
        if producer.submit(&mut burst).unwrap() == 0 {
            assert!(consumer.wait(TIMEOUT).unwrap());
        }
        if consumer
            .collect(&mut collected, random.usize(1..=512))
            .unwrap()
            > 0
        {
            longest_stall =
                longest_stall.max(std::mem::replace(&mut last_progress, Instant::now()).elapsed());
        }
        for packet in &collected {
            let (mut header, len) = generate_content(checked_count);
            let has_expected_bytes = match rewrite {
                Rewrite::SwapMacAddresses => {
                    header[..12].rotate_left(6);
                    packet.data().unwrap()[..16] == header
                }
                Rewrite::IncrementPayload => {
                    fill_payload(&mut expected[..len], header, 1);
                    packet.data() == Some(&expected[..len])
                }
            };
            let is_correct =
                has_expected_bytes && packet.len() == len && packet.verdict() == Verdict::Forward;
            assert!(is_correct, "packet {checked_count} is wrong: {packet:?}");
            checked_count += 1;
        }
        Pool::put_burst(&mut collected);
    }
    let stats = consumer.monitor().stats();
    assert_eq!(
        (stats.submitted, stats.forwarded),
        (numbers.end - numbers.start, numbers.end - numbers.start)
    );
    PACKED_COUNT.fetch_add(stats.packed, Relaxed);
    longest_stall
}

fn allocate_buffer(device: &Device, random: &mut fastrand::Rng) {
    let kind = random
        .choice([
            Kind::Pooled,
            Kind::Pooled,
            Kind::Host,
            Kind::Plain,
            Kind::Dedicated,
        ])
        .unwrap();
    let size = 1 << random.u32(..23);
    device
        .allocate(kind, random.usize(1..=size), 1)
        .unwrap()
        .address();
}

fn register_and_synchronize(device: &Device, random: &mut fastrand::Rng) {
    let _registration = device
        .register(vec![0_u8; random.usize(1..100_000)])
        .unwrap();
    device.synchronize().unwrap();
}

/// Rate-limited, because the CUDA 13.0 driver leaks 1.8 KB of heap for every module that it loads.
fn load_module(device: &Device, _: &mut fastrand::Rng) {
    drop(load_scripted_function(device));
    std::thread::sleep(Duration::from_millis(50));
}

fn run_ring(device: &Device, random: &mut fastrand::Rng) {
    let pool = create_pool(device, 1);
    let mut ring = Ring::builder(&Function::builtin(device, Builtin::Pass).unwrap())
        .bursts(random.usize(1..512))
        .build()
        .unwrap();
    assert_eq!(
        round_trip(&mut ring, vec![make_packet(&pool, &[1], 0)])[0].data(),
        Some(&[1][..])
    );
}

/// Returns the resident set size in KiB, the thread count and the file descriptor count.
fn measure_resource_usage() -> [usize; 3] {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let field = |name| {
        status
            .lines()
            .find_map(|line| {
                line.strip_prefix(name)?
                    .split_whitespace()
                    .next()?
                    .parse()
                    .ok()
            })
            .unwrap()
    };
    [
        field("VmRSS:"),
        field("Threads:"),
        std::fs::read_dir("/proc/self/fd").unwrap().count(),
    ]
}

#[test]
fn soak_loses_no_packets_and_leaks_no_resources() {
    let requested_count = std::env::var("GPUDEV_SOAK_PACKETS").ok();
    // A subprocess, so that the resource usage is only this test's.
    if requested_count.is_none() && !enter_subprocess() {
        return;
    }
    let ring_count = if is_cpu() { 2 } else { 8 };
    let packets_per_ring = requested_count
        .map_or(4_000_000, |count| count.parse::<u64>().unwrap())
        .div_ceil(PHASE_COUNT * ring_count);
    let device = open_test_device();
    let function = Function::builtin(&device, Builtin::Swap).unwrap();
    let payload_function = &load_scripted_function(&device);
    let mut usage_history = Vec::new();
    for phase in 0..PHASE_COUNT {
        let is_done = AtomicBool::new(false);
        let (stalls, background_tasks): (Vec<_>, Vec<u32>) = std::thread::scope(|scope| {
            let (device, function, is_done) = (&device, &function, &is_done);
            let background_tasks = [
                allocate_buffer,
                register_and_synchronize,
                load_module,
                run_ring,
            ]
            .map(|task| {
                scope.spawn(move || {
                    let (mut random, mut rounds) = (fastrand::Rng::with_seed(phase), 0);
                    while rounds == 0 || !is_done.load(Relaxed) {
                        task(device, &mut random);
                        std::thread::sleep(Duration::from_millis(1));
                        rounds += 1;
                    }
                    rounds
                })
            });
            let first_numbers = (0..ring_count)
                .map(|ring_index| (phase * ring_count + ring_index) * packets_per_ring);
            let streams: Vec<_> = first_numbers
                .flat_map(|first| {
                    let swap = (function, Rewrite::SwapMacAddresses, packets_per_ring);
                    let increment = (
                        payload_function,
                        Rewrite::IncrementPayload,
                        packets_per_ring / PAYLOAD_COST,
                    );
                    let has_payload_ring = (first / packets_per_ring).is_multiple_of(2);
                    let streams = [swap]
                        .into_iter()
                        .chain(has_payload_ring.then_some(increment));
                    streams.map(move |(function, rewrite, count)| {
                        scope.spawn(move || stream_packets(function, rewrite, first..first + count))
                    })
                })
                .collect();
            let stalls = streams.into_iter().map(|stream| stream.join()).collect();
            is_done.store(true, Relaxed);
            (
                stalls,
                background_tasks.map(|task| task.join().unwrap()).into(),
            )
        });
        let stall = stalls.into_iter().map(Result::unwrap).max().unwrap();
        device.trim().unwrap();
        // Detached threads exit asynchronously.
        std::thread::sleep(Duration::from_millis(50));
        let (usage, stats) = (measure_resource_usage(), device.memory_stats().unwrap());
        println!(
            "{} packets, {PACKED_COUNT:?} packed: longest stall {stall:?}, background task rounds {background_tasks:?}, [KiB, threads, fds] {usage:?}",
            (phase + 1) * ring_count * packets_per_ring
        );
        usage_history.push((usage, stats.live_regions));
    }
    let ([first, ..], [.., last]) = (&usage_history[2..], &usage_history[..]) else {
        unreachable!()
    };
    assert!(
        last.0[0] < first.0[0] + 16 * 1024
            && last.0[1] <= first.0[1] + 2
            && last.0[2] <= first.0[2]
            && last.1 == first.1,
        "{usage_history:?}"
    );
}

#[test]
fn suspended_process_resumes_and_killed_process_leaves_the_device_usable() {
    const SUBPROCESS_VARIABLE: &str = "GPUDEV_SOAK_SUBPROCESS";
    let run_traffic = |numbers| {
        stream_packets(
            &Function::builtin(&get_root_device(), Builtin::Swap).unwrap(),
            Rewrite::SwapMacAddresses,
            numbers,
        )
    };
    if std::env::var_os(SUBPROCESS_VARIABLE).is_some() {
        let start = Instant::now();
        for round in (0..).take_while(|_| start.elapsed() < TIMEOUT) {
            run_traffic(round * 200_000..(round + 1) * 200_000);
            eprintln!("checked");
        }
        return;
    }
    let mut subprocess = Command::new(std::env::current_exe().unwrap())
        .args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--nocapture",
        ])
        .env(SUBPROCESS_VARIABLE, "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let pid = Pid::from_raw(subprocess.id() as i32);
    let mut lines = BufReader::new(subprocess.stderr.take().unwrap()).lines();
    let mut expect_progress =
        || (0..3).for_each(|_| assert_eq!(lines.next().unwrap().unwrap(), "checked"));
    for _ in 0..3 {
        expect_progress();
        kill(pid, Signal::SIGSTOP).unwrap();
        run_traffic(0..100_000);
        kill(pid, Signal::SIGCONT).unwrap();
    }
    expect_progress();
    subprocess.kill().unwrap();
    subprocess.wait().unwrap();
    run_traffic(0..100_000);
}
