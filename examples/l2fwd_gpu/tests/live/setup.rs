//! Port names, and port settings that the forwarder cannot work with.

use super::*;

#[test]
fn port_opens_by_a_long_altname() {
    const ALTNAME: &str = "enp129s0f1np1v127";
    with_each_io(1500, 1, |network, io| {
        network
            .middle
            .run(&format!("ip link property add dev a altname {ALTNAME}"));
        let _forwarder =
            network.forward(&format!("--iface {ALTNAME} --iface b --function pass {io}"));
        ping(network, 84);
        network.assert_start_fails(&format!("--iface a --iface {ALTNAME}"), "twice");
        for length in [15, 16, 200, 70_000] {
            network.assert_start_fails(
                &format!("--iface {}", "x".repeat(length)),
                "there is no port",
            );
        }
    });
}

#[test]
fn xdp_run_fails_when_its_port_outgrows_the_sockets() {
    for (command, expected_message) in [
        ("ethtool -L a rx 4", "a now has 4 receive queues"),
        ("ip link set dev a mtu 1800", "a now has MTU 1800"),
    ] {
        let Some(network) = Network::new(1500, 4) else {
            return;
        };
        network.left.run("ethtool -L l0 tx 1");
        network.middle.run("ethtool -L a rx 1");
        let mut forwarder = network.forward(&format!("{BUMP} --io xdp"));
        network.middle.run(command);
        forwarder.wait_for_message(expected_message);
        assert_eq!(forwarder.wait_for_report().0, 1);
    }
}

/// `ip link set dev a xdp off` cannot remove a BPF link.
#[test]
fn second_xdp_forwarder_is_told_to_stop_the_first() {
    let Some(network) = Network::new(1500, 1) else {
        return;
    };
    let arguments = "--iface a --io xdp";
    let mut first = network.forward(arguments);
    network.assert_start_fails(arguments, "stop the process that attached it");
    first.stop_with_signal(Signal::SIGINT);
    network.forward(arguments).stop_with_signal(Signal::SIGINT);
}

#[test]
fn failed_xdp_attachment_gives_the_drivers_reason_and_a_fix() {
    let Some(network) = Network::new(1500, 2) else {
        return;
    };
    network.prepare_for_xdp();
    let arguments = "--iface a --io xdp";
    network.middle.run("ethtool -L a rx 1");
    network.assert_start_fails(
        arguments,
        "not less than peer tx queues: run `ethtool -L a rx ",
    );
    network.middle.run("ethtool -L a rx 2");
    network.left.run("ip link set dev l0 mtu 9000");
    network.assert_start_fails(
        arguments,
        "veth: Peer MTU is too large to set XDP: run `ip link",
    );
    assert!(!network.middle.run("ip link show dev a").contains("xdp"));
}
