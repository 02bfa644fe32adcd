//! The output file: replacing an existing one, special files, and write errors.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::process::{Command, Stdio};
use std::thread;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::common::captures::Capture;
use crate::common::{
    assert_rejected, build_command, get_program_path, get_test_device, run_for_report,
};
use crate::{Fixture, build_random_frames, compress_gzip};

#[test]
fn invalid_input_leaves_the_output_unchanged() {
    let header = Capture::from_frames(&[]).input;
    for input in [
        &b""[..],
        b"some text\n",
        b"\n\r\r\nand more text",
        &header[..23],
        &compress_gzip(b"text"),
    ] {
        let fixture = Fixture::new(input);
        fixture.write("out", b"existing");
        assert_rejected(&fixture.run(""), "not a ");
        assert_eq!(fixture.read("out"), b"existing");
    }
    assert_rejected(
        &build_command("--input /no/such/file").output().unwrap(),
        "No such file",
    );
    assert_rejected(&build_command("--input /").output().unwrap(), "directory");
}

#[test]
fn startup_error_neither_creates_nor_truncates_the_output() {
    for (options, cause) in [
        ("--function ./missing", "./missing"),
        ("--function ./text", "cannot load"),
    ] {
        let fixture = Fixture::new(&Capture::from_frames(&build_random_frames([60])).input);
        fixture.write("text", b"not PTX");
        assert_rejected(&fixture.run(options), cause);
        assert!(!fixture.0.path().join("out").exists(), "{options}");
        fixture.write("out", b"existing");
        assert_rejected(&fixture.run(options), cause);
        assert_eq!(fixture.read("out"), b"existing");
    }
    let fixture = Fixture::new(&Capture::from_frames(&[]).input);
    let output = fixture
        .build_command("--input in --output no/directory")
        .output();
    assert_rejected(&output.unwrap(), "No such file");
}

#[test]
fn longer_existing_output_is_fully_replaced() {
    let capture = Capture::from_frames(&build_random_frames([60]));
    let fixture = Fixture::new(&capture.input);
    fixture.write("out", &[1; 1000]);
    assert!(fixture.run("").status.success());
    assert_eq!(fixture.read("out"), capture.expected);
}

#[test]
fn input_file_is_rejected_as_the_output_under_any_name() {
    let input = Capture::from_frames(&build_random_frames([60])).input;
    let fixture = Fixture::new(&input);
    let path = fixture.0.path().join("in");
    fs::hard_link(&path, fixture.0.path().join("hard")).unwrap();
    std::os::unix::fs::symlink("in", fixture.0.path().join("soft")).unwrap();
    for options in [
        "in --output ./in",
        "in --output hard",
        "soft --output in",
        "- --output in",
        "in --output -",
    ] {
        let mut command = fixture.build_command(&format!("--input {options}"));
        command
            .stdin(File::open(&path).unwrap())
            .stdout(File::options().append(true).open(&path).unwrap());
        assert_rejected(&command.output().unwrap(), "same file");
        assert_eq!(fixture.read("in"), input);
    }
}

#[test]
fn a_full_disk_is_an_error() {
    for frames in [1, 10_000] {
        let fixture = Fixture::new(&Capture::from_frames(&vec![vec![1; 1000]; frames]).input);
        assert_rejected(
            &fixture
                .build_command("--input in --output /dev/full")
                .output()
                .unwrap(),
            "No space left",
        );
    }
}

#[test]
fn output_may_be_the_file_that_feeds_the_input_pipe() {
    // Larger than the pipe and the chunks, so the file is still being read when writing starts.
    let capture = Capture::from_frames(&vec![build_random_frames([10_000]).remove(0); 2000]);
    let fixture = Fixture::new(&capture.input);
    let (reader, mut writer) = io::pipe().unwrap();
    let mut file = File::open(fixture.0.path().join("in")).unwrap();
    let feeder = thread::spawn(move || io::copy(&mut file, &mut writer));
    let report = run_for_report(fixture.build_command("--input - --output in").stdin(reader));
    feeder.join().unwrap().unwrap();
    assert_eq!(report["complete"], true);
    assert!(fixture.read("in") == capture.expected);
    assert_eq!(fixture.list_files(), ["in"]);
}

#[test]
fn replacement_preserves_links_and_permissions() {
    let capture = Capture::from_frames(&build_random_frames([60]));
    for has_hard_link in [false, true] {
        let fixture = Fixture::new(&capture.input);
        let path = fixture.0.path().join("target");
        fixture.write("target", &[1; 1000]);
        fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
        symlink("target", fixture.0.path().join("out")).unwrap();
        if has_hard_link {
            fs::hard_link(&path, fixture.0.path().join("hard")).unwrap();
        }
        let names = fixture.list_files();
        assert!(fixture.run("").status.success());
        assert!(fixture.0.path().join("out").is_symlink());
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o7777, 0o640);
        assert_eq!(fixture.list_files(), names);
        for name in names.iter().filter(|name| *name != "in") {
            assert_eq!(fixture.read(name), capture.expected, "{name}");
        }
    }
}

#[test]
fn truncated_input_leaves_an_existing_output_unchanged() {
    let input = Capture::from_frames(&build_random_frames([60; 2])).input;
    let fixture = Fixture::new(&input[..input.len() - 1]);
    fixture.write("out", b"existing");
    assert_rejected(&fixture.run(""), "is unchanged");
    assert_eq!(fixture.read("out"), b"existing");
    assert_eq!(fixture.list_files(), ["in", "out"]);
}

#[test]
fn write_error_leaves_an_existing_output_unchanged() {
    // RLIMIT_FSIZE fails a write as a full disk does, and needs no privileges.
    let fixture = Fixture::new(&Capture::from_frames(&vec![vec![1; 100_000]; 400]).input);
    fixture.write("out", b"existing");
    let script =
        r#"trap '' XFSZ; ulimit -f 65536; exec "$0" --device "$1" --input in --output out"#;
    let mut command = Command::new("sh");
    command
        .args(["-c", script])
        .arg(get_program_path())
        .arg(get_test_device());
    assert_rejected(
        &command.current_dir(&fixture.0).output().unwrap(),
        "too large",
    );
    assert_eq!(fixture.read("out"), b"existing");
    assert_eq!(fixture.list_files(), ["in", "out"]);
}

#[test]
fn fifo_is_written_and_not_replaced() {
    let capture = Capture::from_frames(&build_random_frames([60]));
    let fixture = Fixture::new(&capture.input);
    let path = fixture.0.path().join("out");
    mkfifo(&path, Mode::S_IRWXU).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(fixture.read("out"), capture.expected));
        assert!(fixture.run("").status.success());
    });
    assert!(fs::metadata(&path).unwrap().file_type().is_fifo());
}

#[test]
fn dev_stdout_keeps_the_append_mode_of_a_redirection() {
    let capture = Capture::from_frames(&build_random_frames([60]));
    let fixture = Fixture::new(&capture.input);
    fixture.write("out", b"existing");
    let file = File::options()
        .append(true)
        .open(fixture.0.path().join("out"));
    let mut command = fixture.build_command("--input in --output /dev/stdout");
    assert!(
        command
            .stdout(file.unwrap())
            .stderr(Stdio::null())
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(
        fixture.read("out"),
        [b"existing", &capture.expected[..]].concat()
    );
}

#[test]
fn duration_that_expires_at_once_gives_a_valid_capture() {
    let capture = Capture::from_frames(&build_random_frames([60]));
    let fixture = Fixture::new(&capture.input);
    fixture.write("out", b"existing");
    assert!(fixture.run("--duration 0.000000001").status.success());
    let output = fixture.read("out");
    assert!(output == capture.expected || output == capture.expected[..24]);
}
