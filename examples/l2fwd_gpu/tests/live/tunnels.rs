//! Tunnels whose senders leave checksums and segmentation to the NIC.

use gpudev::kernel::batch::UDP;

use super::*;

/// The checksum error count of the right namespace's network stack.
fn checksum_errors(network: &Network) -> u64 {
    let read = || std::fs::read_to_string("/proc/thread-self/net/snmp").unwrap();
    let table = network.right.enter(read);
    let rows: Vec<_> = table.lines().map(|row| row.split(' ')).collect();
    let cells = rows
        .chunks(2)
        .flat_map(|pair| pair[0].clone().zip(pair[1].clone()));
    let errors = cells.filter(|(name, _)| *name == "InCsumErrors");
    errors.map(|(_, count)| count.parse::<u64>().unwrap()).sum()
}

fn tcp_passes_inside(kinds: &[&str]) {
    for (kind, function) in kinds
        .iter()
        .flat_map(|kind| [(kind, "pass"), (kind, "checksum")])
    {
        with_each_io(1500, 1, |network, io| {
            let device = |host| format!("type {kind} remote 192.0.2.{}", 3 - host);
            if !network.stack(device) {
                return report_skip(&format!("this kernel has no {kind}"));
            }
            let mut running =
                network.forward(&format!("--iface a --iface b --function {function} {io}"));
            transfer_to(network, "198.51.100.2:0");
            let drops = &running.stop_with_signal(Signal::SIGINT)["drops"];
            let faults = ["function", "too_long", "kernel_tx"].map(|cause| &drops[cause]);
            assert_eq!(faults, [0; 3], "{kind} {function} {io}");
            assert_eq!(checksum_errors(network), 0, "{kind} {function} {io}");
        });
    }
}

#[test]
fn tcp_passes_inside_vxlan() {
    tcp_passes_inside(&[
        "vxlan id 7 dstport 4789 noudpcsum",
        "vxlan id 7 dstport 9999 udpcsum",
    ]);
}

#[test]
fn tcp_passes_inside_geneve() {
    tcp_passes_inside(&["geneve id 7 noudpcsum", "geneve id 7 udpcsum"]);
}

#[test]
fn tcp_passes_inside_gre() {
    tcp_passes_inside(&["gre", "gre key 7 csum", "gretap csum"]);
}

#[test]
fn tcp_passes_inside_ip() {
    tcp_passes_inside(&["ipip"]);
}

/// A frame that ends with a datagram of 66 bytes, as its sender leaves it, and where that starts.
fn unfinished(frame: &[u8]) -> (Vec<u8>, u16) {
    let (mut frame, udp) = (frame.to_vec(), frame.len() - 66);
    let pseudo_header = etherparse::checksum::Sum16BitWords::new()
        .add_slice(&frame[udp - 8..udp])
        .add_4bytes([0, UDP, 0, 66]);
    frame[udp + 6..][..2].copy_from_slice(&(!pseudo_header.ones_complement()).to_ne_bytes());
    (frame, udp as u16)
}

/// The header that requests checksum offload (`CHECKSUM_PARTIAL`).
fn offloads(start: u16, field: u16) -> Vec<u8> {
    [1u16.to_le(), 0, 0, start, field]
        .map(u16::to_ne_bytes)
        .concat()
}

#[test]
fn one_unfinished_checksum_behind_many_finished_ones_is_finished() {
    let Some(network) = Network::new(1500, 1) else {
        return;
    };
    let running = network.forward(&format!("{BUMP} --io xdp"));
    let left = Wire::sender(&network.left, "l0");
    let right = Wire::new(&network.right, "r0");
    left.enable(libc::PACKET_VNET_HDR);
    let frame = build_udp_frame(100, 1);
    let (last, start) = unfinished(&frame);
    running.send_signal(Signal::SIGSTOP);
    assert!((0..8000).all(|_| left.send(&[&[0; 10], &frame[..]].concat())));
    assert!(left.send(&[offloads(start, 6), last].concat()));
    running.send_signal(Signal::SIGCONT);
    assert!((0..=8000).all(|_| right.receive().as_ref() == Some(&frame)));
}

/// Needs no tunnel in the kernel.
#[test]
fn a_checksum_that_was_left_to_the_nic_is_finished_in_any_wrapping() {
    let inner = build_udp_frame(100, 1);
    let ip = || {
        let builder = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6]);
        builder.ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64)
    };
    let in_ip = |protocol: u8, header: &[u8], inner: &[u8]| {
        let mut frame = Vec::new();
        let payload = [header, inner].concat();
        ip().write(&mut frame, protocol.into(), &payload).unwrap();
        frame
    };
    let in_udp = |port, header: &[u8], inner: &[u8]| {
        let mut frame = Vec::new();
        let payload = [header, inner].concat();
        ip().udp(5, port).write(&mut frame, &payload).unwrap();
        frame
    };
    let geneve = [&[63, 0, 0x65, 0x58][..], &[0; 4 + 63 * 4]].concat();
    let frames = [
        tagged(&inner, &[0x81, 0, 0, 7]),
        [&inner[..12], &[0x88, 0x47, 0, 1, 1, 64], &inner[14..]].concat(),
        in_ip(4, &[], &inner[14..]),
        in_ip(47, &[0, 0, 8, 0], &inner[14..]),
        in_udp(6081, &geneve, &inner),
        in_udp(2152, &[0x30, 0xff, 0, 86, 0, 0, 0, 1], &inner[14..]),
    ];
    with_each_io(1500, 1, |network, io| {
        let _running = network.forward(&format!("--iface a --iface b --function checksum {io}"));
        let left = Wire::sender(&network.left, "l0");
        let right = Wire::new(&network.right, "r0");
        left.enable(libc::PACKET_VNET_HDR);
        for frame in &frames {
            let (sent, start) = unfinished(frame);
            assert!(left.send(&[offloads(start, 6), sent].concat()));
            assert_eq!(right.receive().as_ref(), Some(frame), "{io}");
        }
        // GRE's own checksum is left when there is none inside to finish.
        let mut gre = in_ip(47, &[0x80, 0, 8, 0, 0, 0, 0, 0], &inner[14..]);
        assert!(left.send(&[&offloads(34, 4), &gre[..]].concat()));
        let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&gre[34..]);
        gre[38..40].copy_from_slice(&sum.ones_complement().to_ne_bytes());
        assert_eq!(right.receive(), Some(gre), "{io}");
        // RFC 3720 gives the CRC of 32 zeros.
        let mut sctp = in_ip(132, &[], &[0; 32]);
        assert!(left.send(&[&offloads(34, 8), &sctp[..]].concat()));
        sctp[42..46].copy_from_slice(&[0xaa, 0x36, 0x91, 0x8a]);
        assert_eq!(right.receive(), Some(sctp), "{io}");
        // A capture of an unfinished packet is only somebody's payload.
        let mirrored = in_udp(37008, &[1, 0, 0, 1], &unfinished(&inner).0);
        // So is whatever looks like one in a later fragment, or in ESP.
        let mut fragment = in_ip(UDP, &[0; 8], &unfinished(&inner).0);
        fragment[20..22].copy_from_slice(&[0, 185]);
        fragment[24..26].fill(0);
        let sum = etherparse::checksum::Sum16BitWords::new().add_slice(&fragment[14..34]);
        fragment[24..26].copy_from_slice(&sum.ones_complement().to_ne_bytes());
        for frame in [
            mirrored,
            fragment,
            in_ip(50, &[1; 8], &unfinished(&inner).0),
        ] {
            assert!(left.send(&[&[0; 10], &frame[..]].concat()));
            assert_eq!(right.receive(), Some(frame), "{io}");
        }
    });
}
