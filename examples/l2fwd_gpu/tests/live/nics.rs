//! Real NIC drivers, on the emulated NICs of the guest that `.ci/guest/boot.sh` boots.

use std::sync::{Mutex, MutexGuard, PoisonError};

use common::ChildProcess;

use super::*;

const IGB: [&str; 2] = ["igb0", "igb1"];
const VIRTIO: [&str; 2] = ["virtio0", "virtio1"];
const IO_MODES: [&str; 3] = ["xdp", "xdp-copy", "packet"];

/// A [`Network`] whose ports `a` and `b` are NICs of the guest.
struct NicNetwork {
    network: Network,
    nic_names: [&'static str; 2],
    _exclusive_use: MutexGuard<'static, ()>,
}

impl NicNetwork {
    fn new(nic_names: [&'static str; 2], mtu: usize, queue_count: usize) -> Option<Self> {
        static NICS: Mutex<()> = Mutex::new(());
        if !is_guest() {
            report_skip("needs the NICs of the QEMU guest: run .ci/checks/drivers.sh");
            return None;
        }
        let exclusive_use = NICS.lock().unwrap_or_else(PoisonError::into_inner);
        let network = Network::create_empty()?;
        for (nic, (port, peer, namespace)) in nic_names.iter().zip(network.list_links()) {
            for (suffix, name, namespace) in
                [("", port, &network.middle), ("-peer", peer, namespace)]
            {
                let path = namespace.path();
                let arguments =
                    format!("link set dev {nic}{suffix} netns {path} name {name} mtu {mtu}");
                let status = Command::new("ip").args(arguments.split(' ')).status();
                assert!(status.unwrap().success(), "ip {arguments}");
            }
            if nic.starts_with("igb") {
                network.middle.run(&format!("ethtool -K {port} rxvlan off"));
                network
                    .middle
                    .run(&format!("ethtool -L {port} combined {queue_count}"));
            }
        }
        network.bring_up();
        Some(Self {
            network,
            nic_names,
            _exclusive_use: exclusive_use,
        })
    }

    /// Starts the forwarder. Also returns its first message, which names the zero-copy ports.
    fn start_forwarder(&self, arguments: &str) -> (ChildProcess, String) {
        let mut command = build_command(&format!("{BUMP} --json {arguments}"));
        let process = self
            .network
            .middle
            .enter(|| ChildProcess::start(&mut command));
        let message = process.wait_for_message("forwarding on");
        // igb resets its link when an XDP program is attached or detached.
        self.network.wait_for_carrier();
        (process, message)
    }

    /// Sends a frame of each size in both directions, and returns how many it sent.
    fn assert_sizes_are_forwarded(
        &self,
        sizes: impl Iterator<Item = usize>,
        context: &str,
    ) -> usize {
        let left = Wire::new(&self.network.left, "l0");
        let right = Wire::new(&self.network.right, "r0");
        let mut random = fastrand::Rng::with_seed(1);
        let frames = Vec::from_iter(sizes.map(|size| {
            let mut frame = build_udp_frame(60, 1);
            frame.resize(size, 0);
            random.fill(&mut frame[42..]);
            // Each window is one flow, so RSS keeps its order but uses every queue.
            frame[29] = (size / 64) as u8;
            frame
        }));
        for window in frames.chunk_by(|first, second| first[29] == second[29]) {
            for (sender, receiver) in [(&left, &right), (&right, &left)] {
                assert!(window.iter().all(|frame| sender.send(frame)), "{context}");
                for frame in window {
                    let is_intact = receiver.receive().as_ref() == Some(frame);
                    assert!(
                        is_intact,
                        "{context}: lost a frame of {} bytes",
                        frame.len()
                    );
                }
            }
        }
        2 * frames.len()
    }
}

impl Drop for NicNetwork {
    fn drop(&mut self) {
        let process_id = std::process::id();
        for (nic, (port, peer, namespace)) in self.nic_names.iter().zip(self.network.list_links()) {
            let middle = &self.network.middle;
            middle.tries(&format!(
                "ip link set dev {port} netns {process_id} name {nic}"
            ));
            namespace.tries(&format!(
                "ip link set dev {peer} netns {process_id} name {nic}-peer"
            ));
        }
    }
}

fn check_every_frame_size(nic_names: [&'static str; 2], mtu: usize, has_zero_copy: bool) {
    let Some(nics) = NicNetwork::new(nic_names, mtu, 2) else {
        return;
    };
    for io in IO_MODES {
        let (mut forwarder, message) = nics.start_forwarder(&format!("--io {io}"));
        let sent_count = nics.assert_sizes_are_forwarded(60..=mtu + 14, io);
        let report = forwarder.stop_with_signal(Signal::SIGINT);
        assert_eq!(
            [&report["received"], &report["forwarded"]],
            [sent_count; 2],
            "{io} {report}"
        );
        let expected_count = if io == "xdp" && has_zero_copy { 2 } else { 0 };
        assert_eq!(
            message.matches("zero-copy").count(),
            expected_count,
            "{message}"
        );
    }
}

#[test]
fn igb_forwards_every_frame_size() {
    check_every_frame_size(IGB, 1500, true);
}

#[test]
fn igb_forwards_every_frame_size_at_the_largest_single_buffer_mtu() {
    check_every_frame_size(IGB, 3000, true);
}

#[test]
fn virtio_forwards_every_frame_size() {
    check_every_frame_size(VIRTIO, 1500, true);
}

/// virtio-net has multi-buffer XDP in copy mode only.
#[test]
fn virtio_forwards_every_frame_size_across_two_buffers() {
    check_every_frame_size(VIRTIO, 4200, false);
}

/// NICs merge TCP segments with GRO and split them with TSO, which single frames do not exercise.
#[test]
fn tcp_passes_between_igb_and_virtio() {
    let Some(nics) = NicNetwork::new(["igb0", "virtio1"], 1500, 2) else {
        return;
    };
    for io in IO_MODES {
        let (mut forwarder, _) = nics.start_forwarder(&format!("--io {io}"));
        transfer(&nics.network);
        let report = forwarder.stop_with_signal(Signal::SIGINT);
        assert_eq!(report["drops"]["too_long"], 0, "{io} {report}");
    }
}

/// Stops the forwarder, and sends until its port has run out of receive buffers. Then the socket
/// drops frames, or in zero-copy mode the NIC blocks the sender.
fn exhaust_buffers(network: &Network, forwarder: &ChildProcess) {
    const BUFFER_COUNT: u64 = 8192;
    const MARGIN: u64 = 256;
    let (left, frame) = (Wire::sender(&network.left, "l0"), build_udp_frame(60, 2));
    left.set_timeout(Duration::from_secs(1));
    forwarder.send_signal(Signal::SIGSTOP);
    let (initial_count, start) = (network.middle.arrivals("a"), Instant::now());
    loop {
        let is_blocked = !(0..MARGIN).all(|_| left.send(&frame));
        let count = network.middle.arrivals("a") - initial_count;
        if count > BUFFER_COUNT + MARGIN || is_blocked && count > BUFFER_COUNT - MARGIN {
            return;
        }
        assert!(start.elapsed() < 5 * TIMEOUT, "only {count} frames arrived");
    }
}

/// Continues the forwarder, and waits until no frame is queued anywhere. A driver that ran out of
/// buffers receives again only if the forwarder wakes it.
fn resume_and_drain(network: &Network, forwarder: &ChildProcess) {
    let (left, right) = (
        Wire::sender(&network.left, "l0"),
        Wire::new(&network.right, "r0"),
    );
    left.set_timeout(TIMEOUT);
    right.set_timeout(Duration::from_millis(500));
    forwarder.send_signal(Signal::SIGCONT);
    // A marker may be dropped too. Each differs, so that the last one sent is recognized.
    let (mut marker, start) = (build_udp_frame(61, 2), Instant::now());
    loop {
        match right.receive() {
            Some(frame) if frame == marker => return,
            Some(_) => {}
            None => {
                marker[60] = marker[60].wrapping_add(1);
                left.send(&marker);
                right.set_timeout(start.elapsed());
            }
        }
        assert!(start.elapsed() < 5 * TIMEOUT, "forwarding did not resume");
    }
}

fn check_overload(nic_names: [&'static str; 2]) {
    let Some(nics) = NicNetwork::new(nic_names, 1500, 1) else {
        return;
    };
    let network = &nics.network;
    // QEMU's igb drops frames without counting them, so the reference is what the driver received.
    let count_frames = || [network.middle.arrivals("a"), network.right.arrivals("r0")];
    for io in IO_MODES {
        let (mut forwarder, _) = nics.start_forwarder(&format!("--io {io}"));
        let initial_counts = count_frames();
        exhaust_buffers(network, &forwarder);
        resume_and_drain(network, &forwarder);
        let counts = count_frames();
        let report = forwarder.stop_with_signal(Signal::SIGINT);
        assert_eq!(
            report["received"],
            counts[0] - initial_counts[0],
            "{io} {report}"
        );
        assert_eq!(
            report["forwarded"],
            counts[1] - initial_counts[1],
            "{io} {report}"
        );
    }
}

#[test]
fn igb_accounts_for_every_frame_under_overload() {
    check_overload(IGB);
}

#[test]
fn virtio_accounts_for_every_frame_under_overload() {
    check_overload(VIRTIO);
}

/// The `time_squeeze` column counts the times that NAPI polling used up its budget.
fn count_exhausted_napi_budgets() -> u64 {
    let table = std::fs::read_to_string("/proc/net/softnet_stat").unwrap();
    let counts = table.lines().map(|row| row.split(' ').nth(2).unwrap());
    counts
        .map(|count| u64::from_str_radix(count, 16).unwrap())
        .sum()
}

#[test]
fn driver_stops_polling_while_the_fill_ring_is_empty() {
    let Some(nics) = NicNetwork::new(IGB, 1500, 1) else {
        return;
    };
    let (forwarder, _) = nics.start_forwarder("--io xdp");
    exhaust_buffers(&nics.network, &forwarder);
    let start = Instant::now();
    loop {
        let initial_count = count_exhausted_napi_budgets();
        thread::sleep(Duration::from_secs(1));
        if count_exhausted_napi_budgets() == initial_count {
            break;
        }
        assert!(start.elapsed() < TIMEOUT, "the driver busy-polls");
    }
    resume_and_drain(&nics.network, &forwarder);
}

/// vmxnet3 has XDP, but no zero-copy mode.
#[test]
fn zero_copy_and_copy_ports_work_in_either_order() {
    for (nic_names, zero_copy_port) in [(["igb0", "vmxnet0"], "a"), (["vmxnet0", "igb0"], "b")] {
        let Some(nics) = NicNetwork::new(nic_names, 1500, 1) else {
            return;
        };
        for port in ["a", "b"] {
            nics.network
                .middle
                .run(&format!("ethtool -K {port} rxvlan off"));
        }
        let (_forwarder, message) = nics.start_forwarder("--io xdp");
        nics.assert_sizes_are_forwarded((60..=1514).rev().step_by(7), zero_copy_port);
        assert!(
            message.contains(&format!("{zero_copy_port} (zero-copy)")),
            "{message}"
        );
        assert_eq!(message.matches("zero-copy").count(), 1, "{message}");
    }
}

#[test]
fn lro_is_rejected_with_the_command_that_disables_it() {
    let Some(nics) = NicNetwork::new(["vmxnet0", "virtio1"], 1500, 1) else {
        return;
    };
    let (middle, command) = (&nics.network.middle, "ethtool -K a lro off");
    middle.run("ethtool -K a lro on");
    nics.network.assert_start_fails(BUMP, command);
    middle.run(command);
    let (mut forwarder, _) = nics.start_forwarder("--io packet");
    ping(&nics.network, 1500);
    middle.run("ethtool -K a lro on");
    forwarder.wait_for_message(command);
    assert_eq!(forwarder.wait_for_report().0, 1);
}

#[test]
fn igb_settings_that_xdp_cannot_use_are_rejected_with_a_fix() {
    let Some(nics) = NicNetwork::new(IGB, 9000, 1) else {
        return;
    };
    let middle = &nics.network.middle;
    for expected in [
        "igb: The RX buffer size is too small",
        "ip link set dev a mtu 1500",
    ] {
        nics.network
            .assert_start_fails("--iface a --io xdp", expected);
    }
    middle.run("ip link set dev a mtu 1500");
    middle.run("ip link set dev b mtu 1500");
    let (mut forwarder, _) = nics.start_forwarder("--io xdp");
    middle.run("ethtool -K a rxvlan on");
    forwarder.wait_for_message("ethtool -K a rxvlan off");
    assert_eq!(forwarder.wait_for_report().0, 1);
    nics.network
        .assert_start_fails("--iface a --io xdp", "ethtool -K a rxvlan off");
}
