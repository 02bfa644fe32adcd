//! Live ports, on veth pairs in network namespaces. Each test runs with both kinds of I/O.

#[path = "../common/mod.rs"]
mod common;
mod faults;
mod nics;
mod setup;
mod tags;
mod tunnels;

use std::hash::{DefaultHasher, Hasher};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;
use std::time::{Duration, Instant};

use common::network::{Network, Wire, is_linux, xdp_sees_tags};
use common::{
    TIMEOUT, assert_rejected, build_command, build_udp_frame, get_program_path, report_skip,
    swap_mac_addresses,
};
use nix::sys::signal::Signal;

const BUMP: &str = "--iface a --iface b --function pass";

fn with_each_io(mtu: usize, queues: usize, test: impl Fn(&Network, &str)) {
    for io in ["--io packet", "--io xdp"] {
        if io.ends_with("xdp") && mtu > 3000 && !is_linux([6, 6]) {
            return report_skip("jumbo frames on AF_XDP need Linux 6.6");
        }
        let Some(network) = Network::new(mtu, queues) else {
            return;
        };
        test(&network, io);
    }
}

fn ping(network: &Network, size: usize) {
    network.left.run(&format!(
        "ping -c 3 -i 0.01 -w 30 -M do -s {} 192.0.2.2",
        size - 28
    ));
}

/// Whether this is the QEMU guest that `.ci/guest/boot.sh` boots.
fn is_guest() -> bool {
    std::env::var_os("GPUDEV_TEST_GUEST").is_some()
}

/// Sends 8 MiB (1 MiB on an emulated CPU) from left to right, and compares the hashes of what left and what arrived.
fn transfer(network: &Network) {
    transfer_to(network, "192.0.2.2:0");
}

fn transfer_to(network: &Network, address: &str) {
    let listener = network.right.enter(|| TcpListener::bind(address)).unwrap();
    let address = listener.local_addr().unwrap();
    let mut sender = network
        .left
        .enter(|| TcpStream::connect_timeout(&address, TIMEOUT))
        .unwrap();
    let (mut receiver, _) = listener.accept().unwrap();
    sender.set_write_timeout(Some(TIMEOUT)).unwrap();
    receiver.set_read_timeout(Some(TIMEOUT)).unwrap();
    let size = if is_guest() { 1 << 20 } else { 8 << 20 };
    let (mut sent, mut arrived) = (vec![0; size], Vec::new());
    fastrand::Rng::with_seed(3).fill(&mut sent);
    thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || sender.write_all(sent).unwrap());
        receiver.read_to_end(&mut arrived).unwrap();
    });
    let hash = |bytes: &[u8]| {
        let mut hasher = DefaultHasher::new();
        hasher.write(bytes);
        hasher.finish()
    };
    assert_eq!(hash(&arrived), hash(&sent));
}

fn tagged(frame: &[u8], tags: &[u8]) -> Vec<u8> {
    [&frame[..12], tags, &frame[12..]].concat()
}

#[test]
fn ping_and_tcp_pass_with_offloads_on() {
    for mtu in [1500, 9000] {
        with_each_io(mtu, 1, |network, io| {
            let mut running = network.forward(&format!("{BUMP} {io}"));
            ping(network, 84);
            ping(network, mtu);
            transfer(network);
            assert_eq!(
                running.stop_with_signal(Signal::SIGINT)["drops"]["too_long"],
                0
            );
        });
    }
}

#[test]
fn tcp_passes_under_each_option() {
    for options in [
        "--function checksum",
        "--function pass --memory gpu",
        "--function checksum --split 54",
        "--function pass --mode launch",
    ] {
        with_each_io(9000, 1, |network, io| {
            let mut running = network.forward(&format!("--iface a --iface b {io} {options}"));
            transfer(network);
            assert_eq!(
                running.stop_with_signal(Signal::SIGTERM)["drops"]["function"],
                0,
                "{io} {options}"
            );
        });
    }
}

#[test]
fn tagged_and_jumbo_frames_arrive_whole_and_in_order() {
    with_each_io(9000, 1, |network, io| {
        let mut running = network.forward(&format!("--iface a --iface b {io}"));
        let (left, right) = (
            Wire::new(&network.left, "l0"),
            Wire::new(&network.right, "r0"),
        );
        let mut frames = vec![
            build_udp_frame(9014, 1),
            tagged(&build_udp_frame(9014, 2), &[0x81, 0, 0, 5]),
        ];
        for size in [42, 60, 1514, 3839, 3840, 3841, 8000] {
            let frame = build_udp_frame(size, size as u8);
            let tags: [&[u8]; 4] = [
                &[],
                &[0x81, 0, 0xa0, 7],
                &[0x81, 0, 0, 0],
                &[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2],
            ];
            frames.extend(tags.map(|tags| tagged(&frame, tags)));
        }
        for (from, to) in [(&left, &right), (&right, &left)] {
            assert!(frames.iter().all(|frame| from.send(frame)));
            for frame in &frames {
                assert!(
                    to.receive() == Some(swap_mac_addresses(frame)),
                    "{io}, {} bytes",
                    frame.len()
                );
            }
        }
        assert_eq!(
            running.stop_with_signal(Signal::SIGINT)["forwarded"],
            2 * frames.len()
        );
    });
}

/// AF_XDP's buffers lie differently at each of these MTUs.
#[test]
fn one_port_reflects_for_more_than_a_lap_of_its_buffers() {
    for mtu in [1500, 1600] {
        with_each_io(mtu, 1, |network, io| {
            let mut running = network.forward(&format!("--iface a --packets 20000 {io}"));
            let wire = Wire::new(&network.left, "l0");
            for round in 0..200 {
                let size = |fill| if fill < 50 { 60 + round } else { mtu + 14 };
                let frames: Vec<_> = (0..100)
                    .map(|fill| build_udp_frame(size(fill), fill))
                    .collect();
                assert!(frames.iter().all(|frame| wire.send(frame)));
                let is_back = |frame: &Vec<u8>| wire.receive() == Some(swap_mac_addresses(frame));
                assert!(frames.iter().all(is_back), "{io}");
            }
            let (code, report) = running.wait_for_report();
            assert_eq!((code, report["forwarded"].as_u64()), (0, Some(20_000)));
        });
    }
}

#[test]
fn several_queues_forward_each_frame_once() {
    with_each_io(1500, 5, |network, io| {
        let mut running = network.forward(&format!("{BUMP} {io} --queues 2"));
        let (left, right) = (
            Wire::sender(&network.left, "l0"),
            Wire::new(&network.right, "r0"),
        );
        let frames: Vec<_> = (0..200).map(|flow| build_udp_frame(60, flow)).collect();
        assert!(frames.iter().all(|frame| left.send(frame)));
        let mut arrived: Vec<_> = frames.iter().map(|_| right.receive().unwrap()).collect();
        arrived.sort();
        assert_eq!(arrived, frames);
        assert_eq!(running.stop_with_signal(Signal::SIGINT)["received"], 200);
    });
}

#[test]
fn overload_is_counted_as_the_kernels_drops() {
    with_each_io(1500, 1, |network, io| {
        let mut running = network.forward(&format!("{BUMP} {io}"));
        let (left, frame) = (Wire::sender(&network.left, "l0"), build_udp_frame(60, 1));
        running.send_signal(Signal::SIGSTOP);
        let sent = (0..50_000).filter(|_| left.send(&frame)).count();
        running.send_signal(Signal::SIGCONT);
        running.wait_for_message("kernel_rx");
        let report = running.stop_with_signal(Signal::SIGINT);
        assert_eq!(report["received"], sent, "{io}");
        assert_eq!(report["forwarded"], network.right.arrivals("r0"), "{io}");
    });
}

#[test]
fn after_an_overload_xdp_has_room_for_a_long_burst_again() {
    let Some(network) = Network::new(1500, 1) else {
        return;
    };
    // One frame at a time, it is slower than its sender.
    let running = network.forward(&format!(
        "{BUMP} --io xdp --burst 1 --in-flight 1 --work 20000"
    ));
    let (left, flood) = (Wire::sender(&network.left, "l0"), build_udp_frame(60, 1));
    running.send_signal(Signal::SIGSTOP);
    assert!((0..10_000).all(|_| left.send(&flood)));
    running.send_signal(Signal::SIGCONT);
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(500) {
        left.send(&flood);
    }
    running.wait_for_message("kernel_rx");
    running.wait_for_message("latency -");
    let (right, frame) = (Wire::new(&network.right, "r0"), build_udp_frame(60, 2));
    running.send_signal(Signal::SIGSTOP);
    assert!((0..8000).all(|_| left.send(&frame)));
    running.send_signal(Signal::SIGCONT);
    assert!((0..8000).all(|_| right.receive().as_ref() == Some(&frame)));
}

#[test]
fn a_slow_port_keeps_order_and_what_it_refuses_is_counted() {
    for (limit, takes_all) in [("10mb", true), ("100kb", false)] {
        let Some(network) = Network::new(1500, 1) else {
            return;
        };
        let shaper = format!("tc qdisc add dev b root tbf rate 20mbit burst 5kb limit {limit}");
        if !network.middle.tries(&shaper) {
            return report_skip("this kernel has no tbf");
        }
        let mut running = network.forward(&format!("{BUMP} --packets 2000"));
        let left = Wire::sender(&network.left, "l0");
        let right = Wire::new(&network.right, "r0");
        let frames: Vec<_> = (0..2000)
            .map(|n| build_udp_frame(500 + n / 4, n as u8))
            .collect();
        running.send_signal(Signal::SIGSTOP);
        assert!(frames.iter().all(|frame| left.send(frame)));
        running.send_signal(Signal::SIGCONT);
        let report = running.wait_for_report().1;
        assert!(!takes_all || report["dropped"] == 0, "{report}");
        assert_eq!(report["dropped"], report["drops"]["kernel_tx"]);
        let mut sent = frames.iter();
        for _ in 0..report["forwarded"].as_u64().unwrap() {
            let frame = right.receive().unwrap();
            assert!(sent.any(|sent| *sent == frame), "out of order");
        }
        assert_eq!(report["forwarded"], network.right.arrivals("r0"));
    }
}

#[test]
fn a_frame_past_the_mtu_is_dropped_alone() {
    with_each_io(1500, 1, |network, io| {
        network.middle.run("ip link set dev b mtu 1000");
        let mut running = network.forward(&format!("{BUMP} {io} --packets 4"));
        let left = Wire::sender(&network.left, "l0");
        let right = Wire::new(&network.right, "r0");
        let frames = [60, 1100, 1014, 61].map(|size| build_udp_frame(size, 1));
        assert!(frames.iter().all(|frame| left.send(frame)));
        assert_eq!(running.wait_for_report().1["drops"]["too_long"], 1, "{io}");
        for index in [0, 2, 3] {
            assert_eq!(right.receive().as_ref(), Some(&frames[index]), "{io}");
        }
    });
}

#[test]
fn a_port_that_goes_down_is_named_and_used_again_and_one_that_vanishes_ends_the_run() {
    with_each_io(1500, 1, |network, io| {
        let mut running = network.forward(&format!("{BUMP} {io}"));
        let left = Wire::sender(&network.left, "l0");
        network.middle.run("ip link set dev b down");
        running.wait_for_message("b is down: `ip link set dev b up`");
        // XDP queues the first frames, and learns from those that the port is down.
        let (finish, finished) = mpsc::channel::<()>();
        let sender = thread::spawn(move || {
            while finished.recv_timeout(Duration::from_millis(100)) == Err(Timeout) {
                assert!(left.send(&build_udp_frame(60, 1)));
            }
        });
        running.wait_for_message("port_down");
        drop(finish);
        sender.join().unwrap();
        network.middle.run("ip link set dev b up");
        running.wait_for_message("b is up again");
        ping(network, 84);
        network.middle.run("ip link delete dev b");
        running.wait_for_message("b has disappeared");
        assert_eq!(running.wait_for_report().0, 1);
    });
}

#[test]
fn the_ports_are_left_as_they_were() {
    with_each_io(1500, 1, |network, io| {
        let settings = || network.middle.run("ip -details link show");
        let before = settings();
        let mut running = network.forward(&format!("{BUMP} {io}"));
        assert_ne!(settings(), before);
        running.stop_with_signal(Signal::SIGTERM);
        assert_eq!(settings(), before);
        // The kernel may not have let go of the last run's queues yet.
        assert_eq!(
            network
                .forward(&format!("{BUMP} {io} --duration 0.1"))
                .wait_for_report()
                .0,
            0
        );
    });
}

#[test]
fn what_cannot_work_is_refused_with_its_cure() {
    let Some(network) = Network::new(1500, 2) else {
        return;
    };
    network.prepare_for_xdp();
    let refused = |command: &mut Command, cause| {
        assert_rejected(&network.middle.enter(|| command.output()).unwrap(), cause)
    };
    refused(
        &mut build_command("--iface a --io xdp --queues 3"),
        "ethtool -L a rx 3",
    );
    network.middle.run("ethtool -L b tx 1");
    refused(
        &mut build_command("--iface b --io xdp --queues 2 --duration 1"),
        "ethtool -L b tx 2",
    );
    refused(&mut build_command("--iface a --iface a"), "twice");
    refused(&mut build_command("--iface lo"), "not an Ethernet port");
    for (dropped, io, named) in [
        ("-net_raw", "packet", "CAP_NET_RAW"),
        ("-sys_admin,-bpf", "xdp", "CAP_BPF"),
        ("-sys_admin,-net_admin", "xdp", "CAP_NET_ADMIN"),
        ("-ipc_lock", "xdp", "CAP_IPC_LOCK"),
    ] {
        let mut command = Command::new("prlimit");
        command
            .args([
                "--memlock=65536",
                "setpriv",
                "--inh-caps=-all",
                "--bounding-set",
                dropped,
            ])
            .arg(get_program_path());
        refused(
            command.args([
                "--device=cpu",
                "--iface=a",
                "--queues=2",
                "--duration=1",
                "--io",
                io,
            ]),
            named,
        );
    }
    network.middle.run("ip link set dev a down");
    refused(&mut build_command("--iface a"), "ip link set dev a up");
}
