//! Ports that refuse frames, or change while the forwarder runs.

use super::*;

/// Every other one is short.
fn mixed_frames(count: usize) -> Vec<Vec<u8>> {
    let size = |number| [60, 1514, 256, 900][number % 4];
    (0..count)
        .map(|n| build_udp_frame(size(n), n as u8))
        .collect()
}

#[test]
fn frames_for_a_port_with_no_carrier_are_counted_as_dropped() {
    with_each_io(1500, 1, |network, io| {
        let mut running = network.forward(&format!("{BUMP} {io} --packets 1000"));
        network.right.run("ip link set dev r0 down");
        running.wait_for_message("b is down, with no carrier");
        let left = Wire::sender(&network.left, "l0");
        assert!(mixed_frames(1000).iter().all(|frame| left.send(frame)));
        let (code, report) = running.wait_for_report();
        assert_eq!(code, 0, "{io} {report}");
        assert_eq!(report["drops"]["kernel_tx"], 1000, "{io} {report}");
        assert_eq!(report["gbps"], 0.0, "{io} {report}");
    });
}

#[test]
fn forwarded_count_equals_delivered_count_while_the_carrier_flaps() {
    with_each_io(1500, 1, |network, io| {
        let mut forwarder = network.forward(&format!("{BUMP} {io}"));
        let (left, frame) = (Wire::sender(&network.left, "l0"), build_udp_frame(60, 1));
        thread::scope(|scope| {
            let flapper = scope.spawn(|| {
                for state in ["down", "up"].repeat(10) {
                    network.right.run(&format!("ip link set dev r0 {state}"));
                    thread::sleep(Duration::from_millis(20));
                }
            });
            while !flapper.is_finished() {
                (0..50).for_each(|_| _ = left.send(&frame));
                thread::sleep(Duration::from_micros(100));
            }
        });
        let report = forwarder.stop_with_signal(Signal::SIGINT);
        assert_ne!(report["drops"]["kernel_tx"], 0, "{io} {report}");
        assert_eq!(
            report["forwarded"],
            network.right.arrivals("r0"),
            "{io} {report}"
        );
    });
}

#[test]
fn frames_that_the_peer_refuses_hold_up_no_others() {
    with_each_io(1500, 1, |network, io| {
        network.right.run("ip link set dev r0 mtu 500");
        let mut running = network.forward(&format!("{BUMP} {io}"));
        let left = Wire::sender(&network.left, "l0");
        let right = Wire::new(&network.right, "r0");
        let mut frames = vec![build_udp_frame(1000, 0); 500];
        frames.extend(mixed_frames(499));
        assert!(frames.iter().all(|frame| left.send(frame)));
        for frame in frames.iter().filter(|frame| frame.len() < 500) {
            assert_eq!(right.receive().as_ref(), Some(frame), "{io}");
        }
        let report = running.stop_with_signal(Signal::SIGINT);
        assert_eq!(report["forwarded"], 250, "{io} {report}");
    });
}

#[test]
fn a_frame_that_waited_for_its_port_is_counted_if_it_is_then_dropped() {
    with_each_io(1500, 1, |network, io| {
        let mut running = network.forward(&format!("{BUMP} {io}"));
        network.middle.run("ip link set dev b down");
        network.right.run("ip link set dev r0 down");
        running.wait_for_message("b is down");
        assert!(Wire::sender(&network.left, "l0").send(&build_udp_frame(60, 1)));
        running.wait_for_message("Mpps");
        network.middle.run("ip link set dev b up");
        running.wait_for_message("no carrier");
        running.wait_for_message("Mpps");
        assert_eq!(
            running.stop_with_signal(Signal::SIGINT)["dropped"],
            1,
            "{io}"
        );
    });
}

/// News of a later change shows that the forwarder has seen the last one.
fn wait_until_noticed(network: &Network, running: &common::ChildProcess) {
    for (state, news) in [("down", "a is down"), ("up", "a is up again")] {
        network.middle.run(&format!("ip link set dev a {state}"));
        running.wait_for_message(news);
    }
    network.left.wait_for_carrier(1);
}

#[test]
fn a_new_mtu_takes_effect() {
    for (before, after, too_long) in [(1000, 1500, 0), (1500, 1000, 1)] {
        with_each_io(1500, 1, |network, io| {
            network
                .middle
                .run(&format!("ip link set dev b mtu {before}"));
            let mut running = network.forward(&format!("{BUMP} {io} --packets 2"));
            network
                .middle
                .run(&format!("ip link set dev b mtu {after}"));
            wait_until_noticed(network, &running);
            let left = Wire::sender(&network.left, "l0");
            assert!(left.send(&build_udp_frame(1015, 1)) && left.send(&build_udp_frame(1014, 2)));
            assert_eq!(
                running.wait_for_report().1["drops"]["too_long"],
                too_long,
                "{io}"
            );
            assert_eq!(network.right.arrivals("r0"), 2 - too_long, "{io}");
        });
    }
}

#[test]
fn a_frame_that_outgrows_its_xdp_buffer_is_counted_and_harms_no_other() {
    if !xdp_sees_tags() {
        return report_skip("XDP's buffers overlap only with Linux 6.8 and its BTF");
    }
    let Some(network) = Network::new(1600, 1) else {
        return;
    };
    let set_mtu = |mtu| network.middle.run(&format!("ip link set dev a mtu {mtu}"));
    // With two tags, a frame of this MTU fills a buffer exactly.
    set_mtu(1514);
    let mut running = network.forward("--iface a --io xdp");
    let wire = Wire::new(&network.left, "l0");
    let frames = [1536, 1537, 1536, 1614, 1536].map(|size| {
        tagged(
            &build_udp_frame(size - 8, size as u8 + 1),
            &[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2],
        )
    });
    running.send_signal(Signal::SIGSTOP);
    // The forwarder would end the run if it saw the larger MTU.
    set_mtu(1600);
    assert!(frames.iter().all(|frame| wire.send(frame)));
    set_mtu(1514);
    running.send_signal(Signal::SIGCONT);
    for frame in frames.iter().step_by(2) {
        assert!(wire.receive() == Some(swap_mac_addresses(frame)));
    }
    assert_eq!(
        running.stop_with_signal(Signal::SIGINT)["drops"]["kernel_rx"],
        2
    );
}

#[test]
fn small_large_and_unsegmented_frames_of_one_flow_keep_their_order() {
    with_each_io(1500, 1, |network, io| {
        if !is_linux([6, 2]) {
            return report_skip("segmenting UDP from a packet socket needs Linux 6.2");
        }
        // The kernel cuts them up at `b` at the latest.
        network.middle.run("ethtool -K b tx off");
        let _running = network.forward(&format!("{BUMP} {io}"));
        let left = Wire::sender(&network.left, "l0");
        let right = Wire::new(&network.right, "r0");
        left.enable(libc::PACKET_VNET_HDR);
        let in_500s = [
            &[1, 5],
            &[42, 500, 34, 6].map(u16::to_ne_bytes).concat()[..],
        ]
        .concat();
        let (mut random, mut expected) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..50 {
            for (size, is_cut) in [(18, false), (900, true), (1472, false), (4100, true)] {
                let mut frame = build_udp_frame(42 + size, 1);
                random.fill(&mut frame[42..]);
                let (offloads, piece) = match is_cut {
                    true => (&in_500s[..], 500),
                    false => (&[0; 10][..], size),
                };
                assert!(left.send(&[offloads, &frame].concat()));
                expected.extend(frame[42..].chunks(piece).map(<[u8]>::to_vec));
            }
            for payload in expected.drain(..) {
                assert_eq!(right.receive().unwrap()[42..], payload, "{io}");
            }
        }
    });
}

#[test]
fn a_frame_that_left_in_part_is_not_sent_again() {
    let Some(network) = Network::new(9000, 1) else {
        return;
    };
    // Cut into 300 segments at `b`, it overflows the peer's GRO queue of 256 frames.
    // Before Linux 7.0, the send of the whole frame then fails.
    network.right.run("ethtool -K r0 gro on");
    network.middle.run("ethtool -K b tx off");
    let mut frame = [&[1, 1], &[54, 8, 34, 16].map(u16::to_ne_bytes).concat()[..]].concat();
    let ip = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([1; 4], [2; 4], 64);
    ip.tcp(1, 2, 0, 3).write(&mut frame, &[0; 2400]).unwrap();
    let mut running = network.forward(&format!("{BUMP} --packets 2"));
    let left = Wire::sender(&network.left, "l0");
    left.enable(libc::PACKET_VNET_HDR);
    running.send_signal(Signal::SIGSTOP);
    assert!(left.send(&[&[0; 10], &build_udp_frame(60, 1)[..]].concat()) && left.send(&frame));
    running.send_signal(Signal::SIGCONT);
    let (report, arrivals) = (running.wait_for_report().1, network.right.arrivals("r0"));
    assert!((2..=301).contains(&arrivals), "{arrivals} {report}");
}
