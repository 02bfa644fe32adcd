//! Built-in traffic, options and the report.

mod common;

use std::process::Command;

use common::{assert_rejected, build_command, get_program_path, run_for_report};

#[test]
fn every_packet_is_correct_with_each_option() {
    let variations = [
        "",
        "--burst 1 --in-flight 1",
        "--burst 100 --in-flight 3",
        "--queues 3",
        "--size 42",
        "--slots 64",
        "--slots 333 --burst 100 --size 9018",
        "--size 9018",
        "--size 20000 --memory gpu",
        "--function pass",
        "--function checksum --size 333",
        "--mode launch",
        "--work 500",
        "--work 500 --function pass",
        "--memory gpu",
        "--split 14 --size 1500",
        "--split 5 --function checksum",
        "--split 7",
        "--split 64",
    ];
    for traffic in ["fresh", "replay"] {
        for options in variations {
            let result = run_for_report(&mut build_command(&format!(
                "--traffic {traffic} --packets 2001 {options}"
            )));
            let counts = ["received", "forwarded", "dropped", "wrong"].map(|name| &result[name]);
            assert_eq!(counts, [2001, 2001, 0, 0], "{traffic} {options}");
        }
    }
}

#[test]
fn slots_are_reused() {
    for options in [
        "fresh",
        "replay",
        "replay --split 7",
        "fresh --memory gpu --burst 77",
    ] {
        let result = run_for_report(&mut build_command(&format!(
            "--packets 300007 --traffic {options}"
        )));
        assert_eq!(
            [&result["forwarded"], &result["wrong"]],
            [300_007, 0],
            "{options}"
        );
    }
}

#[test]
fn too_few_slots_for_the_packets_in_flight_are_rejected() {
    for options in ["--slots 100 --in-flight 3", "--slots 100 --burst 96"] {
        assert_rejected(&build_command(options).output().unwrap(), "128 or more");
    }
}

#[test]
fn packet_limit_may_be_lower_than_the_queue_count() {
    assert_eq!(
        run_for_report(&mut build_command("--packets 2 --queues 3"))["forwarded"],
        2
    );
}

#[test]
fn work_adds_to_the_latency() {
    let result = run_for_report(&mut build_command(
        "--packets 5 --burst 1 --in-flight 1 --work 2000000",
    ));
    let times =
        ["p50", "p99", "p999", "max"].map(|name| result["latency_us"][name].as_f64().unwrap());
    assert!(times[0] >= 2000.0 && times.is_sorted(), "{result}");
}

#[test]
fn default_run_reports_its_device_and_terminates() {
    let output = Command::new(get_program_path())
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("ROCR_VISIBLE_DEVICES", "")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(
        String::from_utf8_lossy(&output.stderr)
            .contains("using the CPU device, since there is no GPU (")
    );
    assert!(String::from_utf8_lossy(&output.stdout).contains("wrong 0"));
}

#[test]
fn invalid_option_gives_a_one_line_error() {
    for (options, cause) in [
        ("--burst 0", "--burst"),
        ("--size 41", "--size"),
        ("--packets -1", "--packets"),
        ("--duration nan", "--duration"),
        ("--traffic stale", "fresh, replay"),
        ("--colour", "--colour"),
        ("--output x", "--input"),
        ("--input x --iface y", "--iface"),
        ("--iface x --iface y --iface z", "one or two ports"),
        ("--iface no-such-port", "no-such-port"),
        ("--function swop", "swop"),
        ("--function checksum --work 5", "--work"),
        ("--split 14 --memory host", "--split"),
        ("--burst 65536 --in-flight 65536", "limit"),
        ("--cores 0,1", "--cores"),
        ("--cores 1023", "core 1023"),
        ("--input - --output - --json", "standard output"),
    ] {
        assert_rejected(&build_command(options).output().unwrap(), cause);
    }
    assert_rejected(
        &Command::new(get_program_path())
            .args(["--device", "99"])
            .output()
            .unwrap(),
        "no GPU 99",
    );
}
