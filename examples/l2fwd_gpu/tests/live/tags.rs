//! VLAN tags that travel beside their frames, as the kernel's own senders leave them.

use super::*;

const CUSTOMER: &[u8] = &[0x81, 0, 0xa0, 7];
const SERVICE: &[u8] = &[0x88, 0xa8, 0x01, 2];
const BOTH: &[u8] = &[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2];

/// A bridge takes a frame's outer tag out, and leaves it to `l0` to put back.
fn offloading_sender(network: &Network, mtu: usize) -> Option<Wire> {
    if !network
        .left
        .tries("ip link add name br type bridge mcast_snooping 0")
    {
        report_skip("this kernel has no bridge");
        return None;
    }
    let mtu = mtu + BOTH.len();
    for command in [
        &format!("add name in mtu {mtu} up type veth peer name out mtu {mtu}"),
        "set dev out master br up",
        "set dev l0 master br",
        "set dev br up",
    ] {
        network.left.run(&format!("ip link {command}"));
    }
    let start = Instant::now();
    let ports = || network.left.run("ip -details link show master br");
    while ports().matches("state forwarding").count() < 2 && start.elapsed() < TIMEOUT {
        thread::sleep(Duration::from_millis(20));
    }
    Some(Wire::sender(&network.left, "in"))
}

#[test]
fn offloaded_tags_are_kept_up_to_the_full_size() {
    for mtu in [1500, 9000] {
        with_each_io(mtu, 1, |network, io| {
            let Some(left) = offloading_sender(network, mtu) else {
                return;
            };
            // A veth takes in one tag past its MTU, from any socket.
            network
                .right
                .run(&format!("ip link set dev r0 mtu {}", mtu + 4));
            let _running = network.forward(&format!("{BUMP} {io}"));
            let right = Wire::new(&network.right, "r0");
            for size in [60, mtu + 14] {
                for tags in [CUSTOMER, SERVICE, BOTH, &[0x81, 0, 0, 0], &[]] {
                    let frame = tagged(&build_udp_frame(size, 1), tags);
                    // The peer of an old kernel's XDP has put its tags in, so the same limit holds.
                    if frame.len() > mtu + 18 && io.ends_with("xdp") && !xdp_sees_tags() {
                        continue;
                    }
                    assert!(left.send(&frame));
                    assert!(right.receive() == Some(frame), "{io} {size} {tags:x?}");
                }
            }
        });
    }
}

#[test]
fn tcp_passes_between_vlan_interfaces() {
    for protocol in ["802.1Q", "802.1ad"] {
        with_each_io(1500, 1, |network, io| {
            let port = |host| ["l0", "r0"][host - 1];
            if !network
                .stack(|host| format!("link {} type vlan protocol {protocol} id 7", port(host)))
            {
                return report_skip("this kernel has no VLAN interfaces");
            }
            let mut running = network.forward(&format!("{BUMP} {io}"));
            network
                .left
                .run("ping -c 1 -w 30 -M do -s 1472 198.51.100.2");
            transfer_to(network, "198.51.100.2:0");
            assert_eq!(
                running.stop_with_signal(Signal::SIGINT)["drops"]["too_long"],
                0
            );
        });
    }
}

#[test]
fn xdp_sees_tags_with_only_the_stated_capabilities() {
    let Some(network) = Network::new(1500, 1) else {
        return;
    };
    network.prepare_for_xdp();
    let mut command = Command::new("setpriv");
    let kept = "--bounding-set=-all,+net_raw,+net_admin,+bpf,+ipc_lock";
    command
        .args(["--inh-caps=-all", kept])
        .arg(get_program_path());
    command.args("--device cpu --iface a --io xdp --duration 0.1".split(' '));
    let output = network.middle.enter(|| command.output()).unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn xdp_that_cannot_see_tags_is_refused_with_its_cure() {
    let Some(network) = Network::new(1500, 1) else {
        return;
    };
    // In a mount namespace of its own, the program finds no BTF.
    let script = r#"mount -t tmpfs none /sys/kernel; exec "$0" "$@""#;
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "sh", "-c", script])
        .arg(get_program_path());
    command.args("--device cpu --iface a --io xdp --duration 0.1".split(' '));
    let mut run = || network.middle.enter(|| command.output()).unwrap();
    assert_rejected(&run(), "ethtool -K PEER txvlan off");
    network.middle.run("ethtool -K a rxvlan off");
    assert!(run().status.success());
}

#[test]
fn full_size_double_tagged_frames_pass_a_long_qdisc_backlog() {
    const FRAME_COUNT: usize = 600;
    let Some(network) = Network::new(1508, 1) else {
        return;
    };
    network.middle.run("ip link set dev b mtu 1500");
    if !network
        .middle
        .tries("tc qdisc add dev b root tbf rate 5mbit burst 5kb limit 10mb")
    {
        return report_skip("this kernel has no tbf");
    }
    let forwarder = network.forward(BUMP);
    let (left, right) = (
        Wire::sender(&network.left, "l0"),
        Wire::new(&network.right, "r0"),
    );
    let frames = (0..FRAME_COUNT).map(|index| tagged(&build_udp_frame(1514, index as u8), BOTH));
    forwarder.send_signal(Signal::SIGSTOP);
    assert!(frames.clone().all(|frame| left.send(&frame)));
    forwarder.send_signal(Signal::SIGCONT);
    for (index, frame) in frames.enumerate() {
        assert!(right.receive() == Some(frame), "frame {index}");
    }
}
