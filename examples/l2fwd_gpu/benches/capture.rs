//! Times a 1 GB capture from file to file in `TMPDIR`, compared with `tcprewrite`, and measures
//! the peak resident memory for 1 GB and 10 GB through a pipe.

#[path = "../tests/common/mod.rs"]
mod common;

use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Instant;

use common::captures::Capture;
use common::{ChildProcess, build_command, build_udp_frame};

const GIGABYTE: usize = 1_000_000_000;
const FILE_HEADER_LEN: usize = 24;
/// In a virtual machine, page faults on memory that the host has reclaimed can add seconds to a run.
const RUN_COUNT: usize = 3;

/// Builds about 1 MB of frames to repeat. All have the same MAC addresses, so `tcprewrite` can
/// swap them by setting constants.
fn build_sample(sizes: &[usize]) -> Capture {
    let count = 1_000_000 * sizes.len() / sizes.iter().sum::<usize>();
    let frames: Vec<_> = sizes
        .iter()
        .cycle()
        .take(count)
        .map(|&size| build_udp_frame(size, 0))
        .collect();
    Capture::from_frames(&frames)
}

fn write_repeated(mut writer: impl Write, capture: &[u8], size: usize) {
    let (header, records) = capture.split_at(FILE_HEADER_LEN);
    writer.write_all(header).unwrap();
    (0..size / records.len()).for_each(|_| writer.write_all(records).unwrap());
}

/// The file header is not compared, since `tcprewrite` writes its own.
fn check_repeated(reader: impl Read, capture: &[u8], size: usize) {
    let (mut reader, expected) = (BufReader::new(reader), &capture[FILE_HEADER_LEN..]);
    reader.read_exact(&mut [0; FILE_HEADER_LEN]).unwrap();
    let mut records = vec![0; expected.len()];
    for _ in 0..size / expected.len() {
        reader.read_exact(&mut records).unwrap();
        assert!(records == expected, "the output is wrong");
    }
}

/// Returns the minimum run time of the process, including startup.
fn measure_seconds(command: &mut Command, output: &Path, capture: &Capture) -> f64 {
    let run = |_| {
        let start = Instant::now();
        assert!(command.stdout(Stdio::null()).status().unwrap().success());
        let elapsed = start.elapsed().as_secs_f64();
        check_repeated(File::open(output).unwrap(), &capture.expected, GIGABYTE);
        fs::remove_file(output).unwrap();
        elapsed
    };
    (0..RUN_COUNT).map(run).fold(f64::INFINITY, f64::min)
}

fn measure_peak_memory(capture: &Capture, size: usize) -> String {
    let mut running =
        ChildProcess::start(build_command("--input - --output -").stdin(Stdio::piped()));
    let (mut writer, reader) = (
        running.child.stdin.take().unwrap(),
        running.child.stdout.take().unwrap(),
    );
    thread::scope(|scope| {
        scope.spawn(|| write_repeated(&mut writer, &capture.input, size));
        check_repeated(reader, &capture.expected, size);
    });
    let status = fs::read_to_string(format!("/proc/{}/status", running.child.id())).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap()
        .trim()
        .into()
}

/// Command-line arguments select cases by name. Without arguments, all cases run.
fn is_selected(case: &str) -> bool {
    let names: Vec<_> = std::env::args()
        .skip(1)
        .filter(|name| name != "--bench")
        .collect();
    names.is_empty() || names.iter().any(|name| case.contains(name))
}

fn main() {
    let directory = tempfile::tempdir().unwrap();
    let (input, output) = (directory.path().join("in"), directory.path().join("out"));
    let mixed = [&[64; 7][..], &[576; 4], &[1500]].concat();
    for (name, sizes) in [("64 B", &[64][..]), ("IMIX", &mixed), ("1500 B", &[1500])] {
        if !is_selected(name) {
            continue;
        }
        let capture = build_sample(sizes);
        write_repeated(File::create(&input).unwrap(), &capture.input, GIGABYTE);
        let l2fwd_seconds = measure_seconds(
            build_command("--input")
                .arg(&input)
                .arg("--output")
                .arg(&output),
            &output,
            &capture,
        );
        let mut peer = Command::new("tcprewrite");
        peer.args([
            "--enet-dmac=02:01:02:03:04:05",
            "--enet-smac=06:07:08:09:0a:0b",
        ]);
        let tcprewrite_seconds = measure_seconds(
            peer.arg("-i").arg(&input).arg("-o").arg(&output),
            &output,
            &capture,
        );
        println!(
            "{name}: l2fwd_gpu {l2fwd_seconds:.2} s, tcprewrite {tcprewrite_seconds:.2} s, {:.2}x",
            tcprewrite_seconds / l2fwd_seconds
        );
    }
    for gigabytes in [1, 10].into_iter().filter(|_| is_selected("pipe")) {
        println!(
            "{gigabytes} GB through a pipe: {} peak resident memory",
            measure_peak_memory(&build_sample(&mixed), gigabytes * GIGABYTE)
        );
    }
}
