//! Pipes, SIGINT and SIGTERM, and suspension with SIGSTOP.

use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::common::captures::Capture;
use crate::common::{ChildProcess, TIMEOUT, build_command, get_program_path};
use crate::{Fixture, build_random_frames};

#[test]
fn piped_packet_is_written_before_the_next_arrives() {
    let mut running =
        ChildProcess::start(build_command("--input - --output -").stdin(Stdio::piped()));
    let (mut stdin, mut stdout) = (
        running.child.stdin.take().unwrap(),
        running.child.stdout.take().unwrap(),
    );
    let (mut capture, mut sent) = (Capture::from_frames(&[]), 0);
    for frame in build_random_frames([60, 1500, 14]) {
        capture.add_record(&frame, &[]);
        capture.input[sent..]
            .chunks(3)
            .for_each(|bytes| stdin.write_all(bytes).unwrap());
        let mut received = vec![0; capture.input.len() - sent];
        stdout.read_exact(&mut received).unwrap();
        assert_eq!(received, capture.expected[sent..]);
        sent = capture.input.len();
    }
    // The pipe stays open and idle.
    running.send_signal(Signal::SIGINT);
    running.wait_for_message("stopping before the end of the input");
    running.wait_for_message("received 3, forwarded 3");
    assert_eq!(stdout.read(&mut [0]).unwrap(), 0);
    assert!(running.child.wait().unwrap().success());
}

#[test]
fn data_flushed_to_the_pipe_after_sigint_is_forwarded() {
    let capture = Capture::from_frames(&build_random_frames([60; 3]));
    // The writer exits cleanly, or is killed inside the last record.
    for (unwritten, expected_count) in [(0, 3), (10, 2)] {
        let mut running =
            ChildProcess::start(build_command("--input - --output -").stdin(Stdio::piped()));
        let mut stdin = running.child.stdin.take().unwrap();
        let mut stdout = running.child.stdout.take().unwrap();
        let mut output = vec![0; 24 + 76];
        stdin.write_all(&capture.input[..output.len()]).unwrap();
        stdout.read_exact(&mut output).unwrap();
        running.send_signal(Signal::SIGINT);
        thread::sleep(Duration::from_millis(150));
        stdin
            .write_all(&capture.input[output.len()..capture.input.len() - unwritten])
            .unwrap();
        drop(stdin);
        stdout.read_to_end(&mut output).unwrap();
        assert_eq!(output, capture.expected[..24 + 76 * expected_count]);
        assert!(running.child.wait().unwrap().success());
    }
}

/// Starts a run that needs `packets` times 10 ms on the CPU device, once all of them are in flight.
fn start_slow_run(packets: usize) -> ChildProcess {
    let capture = Capture::from_frames(&build_random_frames(vec![14; packets]));
    let mut command = Command::new(get_program_path());
    command.args("--device cpu --input - --output - --work 10000000".split(' '));
    let mut running = ChildProcess::start(command.stdin(Stdio::piped()));
    let (header, records) = capture.input.split_at(24);
    let mut stdin = running.child.stdin.take().unwrap();
    stdin.write_all(header).unwrap();
    let stdout = running.child.stdout.as_mut().unwrap();
    stdout.read_exact(&mut [0; 24]).unwrap();
    stdin.write_all(records).unwrap();
    running
}

#[test]
fn slow_drain_does_not_time_out() {
    let running = start_slow_run(1300);
    running.send_signal(Signal::SIGINT);
    running.wait_for_message("received 1300, forwarded 1300");
}

#[test]
fn second_sigint_aborts_draining() {
    let mut running = start_slow_run(8000);
    while running.child.try_wait().unwrap().is_none() {
        running.send_signal(Signal::SIGINT);
        thread::sleep(Duration::from_millis(200));
    }
    running.wait_for_message("a second signal");
    assert_eq!(running.child.wait().unwrap().code(), Some(1));
}

#[test]
fn sigint_under_load_leaves_a_valid_file() {
    let (fixture, capture) = (
        Fixture::new(&[]),
        Capture::from_frames(&build_random_frames([1000; 100])),
    );
    let mut running = ChildProcess::start(
        fixture
            .build_command("--input - --output out --json --work 20000")
            .stdin(Stdio::piped()),
    );
    let mut stdin = running.child.stdin.take().unwrap();
    let (header, records) = capture.input.split_at(24);
    stdin.write_all(header).unwrap();
    // More than all the buffers hold, so the queue is running.
    (0..100).for_each(|_| stdin.write_all(records).unwrap());
    let result = thread::scope(|scope| {
        scope.spawn(move || while stdin.write_all(records).is_ok() {});
        running.stop_with_signal(Signal::SIGINT)
    });
    let output = fixture.read("out");
    assert_eq!(
        output.len() as u64,
        24 + 1016 * result["received"].as_u64().unwrap()
    );
    assert!(
        output[24..]
            .chunks(records.len())
            .all(|part| capture.expected[24..].starts_with(part))
    );
}

/// Waits until the output, or the temporary file that replaces it, holds `min_len` bytes.
fn wait_for_output(fixture: &Fixture, min_len: usize) {
    let is_written = |name: &String| {
        let metadata = fs::metadata(fixture.0.path().join(name));
        name != "in" && metadata.is_ok_and(|metadata| metadata.len() >= min_len as u64)
    };
    let start = Instant::now();
    while !fixture.list_files().iter().any(is_written) {
        assert!(start.elapsed() < TIMEOUT, "no output has {min_len} bytes");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn signal_before_the_end_of_a_file_is_an_error() {
    // Many more packets than the reader buffers, at 5 ms each.
    let capture = Capture::from_frames(&vec![build_random_frames([16_000]).remove(0); 2000]);
    for (signal, has_existing_output) in [(Signal::SIGINT, false), (Signal::SIGTERM, true)] {
        let fixture = Fixture::new(&capture.input);
        if has_existing_output {
            fixture.write("out", b"existing");
        }
        let options = "--input in --output out --json --work 5000000 --burst 1 --in-flight 1";
        let mut running = ChildProcess::start(&mut fixture.build_command(options));
        wait_for_output(&fixture, 24);
        running.send_signal(signal);
        let (code, report) = running.wait_for_report();
        assert_eq!((code, &report["complete"]), (1, &false.into()), "{report}");
        running.wait_for_message("interrupted by a signal");
        let output_len = 24 + 16_016 * report["forwarded"].as_u64().unwrap() as usize;
        let expected = match has_existing_output {
            true => b"existing",
            false => &capture.expected[..output_len],
        };
        assert!(fixture.read("out") == expected);
        assert_eq!(fixture.list_files(), ["in", "out"]);
    }
}

#[test]
fn interrupted_pipeline_keeps_the_existing_file_and_the_partial_output() {
    let capture = Capture::from_frames(&build_random_frames([60; 3]));
    let fixture = Fixture::new(&[]);
    fixture.write("out", b"existing");
    let mut command = fixture.build_command("--input - --output out --json");
    let mut running = ChildProcess::start(command.stdin(Stdio::piped()));
    let mut stdin = running.child.stdin.take().unwrap();
    stdin.write_all(&capture.input).unwrap();
    wait_for_output(&fixture, capture.input.len());
    // Ctrl-C also terminates the writer, here at a record boundary.
    running.send_signal(Signal::SIGINT);
    drop(stdin);
    let (code, report) = running.wait_for_report();
    assert_eq!((code, &report["complete"]), (1, &false.into()), "{report}");
    assert_eq!(fixture.read("out"), b"existing");
    let partial = &fixture.list_files()[1];
    assert_eq!(fixture.read(partial), capture.expected);
    running.wait_for_message(partial);
}

#[test]
fn suspension_longer_than_the_stall_timeout_loses_no_packet() {
    // One run is forwarding when it is suspended, and the other is draining after a signal.
    let mut runs = [start_slow_run(300), start_slow_run(300)];
    runs[1].send_signal(Signal::SIGINT);
    thread::sleep(Duration::from_millis(500));
    runs.iter()
        .for_each(|running| running.send_signal(Signal::SIGSTOP));
    thread::sleep(Duration::from_secs(11));
    for running in &mut runs {
        running.send_signal(Signal::SIGCONT);
        running.wait_for_message("received 300, forwarded 300");
        assert!(running.child.wait().unwrap().success());
    }
}
