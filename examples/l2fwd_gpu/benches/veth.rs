//! One core forwards between two veth ports while other cores flood the first: l2fwd_gpu with
//! each kind of I/O, and `dpdk-testpmd` on its AF_PACKET ports. Needs root.

#[path = "../tests/common/mod.rs"]
mod common;

use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use common::network::{Network, Wire};
use common::{ChildProcess, TIMEOUT, build_udp_frame, swap_mac_addresses};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::Signal;
use nix::sys::socket::{MsgFlags, MultiHeaders, sendmmsg};
use nix::unistd::Pid;

const FORWARDING_CORE: usize = 1;
const GENERATORS: usize = 4;
const BURST: usize = 32;
const SIZES: [usize; 3] = [64, 600, 1500];
/// A shared machine's speed drifts, so the forwarders alternate in many short rounds.
const ROUNDS: usize = 9;
const WARM_UP: Duration = Duration::from_millis(25);
const TIMED: Duration = Duration::from_millis(60);
/// Losses are counted at this fraction of a forwarder's rate, for this long.
const LOAD: f64 = 0.8;
/// The maximum delay that a rate-limited generator compensates for.
const CATCH_UP: Duration = Duration::from_micros(200);
const PACED: Duration = Duration::from_millis(350);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Forwarder {
    Testpmd { sockets: usize },
    L2fwd { io: &'static str },
}

impl Forwarder {
    fn start(self, network: &Network) -> ChildProcess {
        match self {
            Self::L2fwd { io } => network.forward(&format!("--iface a --iface b --io {io} --cores {FORWARDING_CORE}")),
            Self::Testpmd { sockets } => network.middle.enter(|| {
                let port = |number, name| format!("--vdev net_af_packet{number},iface={name},framecnt=512,qpairs={sockets},qdisc_bypass=1");
                let arguments = format!(
                    "-l 0,{FORWARDING_CORE} --no-huge -m 256 --no-pci --no-shconf --no-telemetry {} {} -- \
                     --forward-mode=macswap --total-num-mbufs=16384 --rxq={sockets} --txq={sockets} --disable-link-check",
                    port(0, "a"),
                    port(1, "b")
                );
                ChildProcess::start(Command::new("dpdk-testpmd").args(arguments.split_whitespace()).stdin(Stdio::piped()))
            }),
        }
    }
}

/// Sends from one core until `end`, at most `rate` frames a second. Returns the accepted count.
fn flood(network: &Network, core: usize, size: usize, rate: f64, end: Instant) -> u64 {
    let mut cores = CpuSet::new();
    cores.set(core).unwrap();
    sched_setaffinity(Pid::from_raw(0), &cores).unwrap();
    // With the qdisc bypassed, each core has its own transmit queue.
    let wire = Wire::sender(&network.left, "l0");
    wire.enable(libc::PACKET_QDISC_BYPASS);
    let flows: Vec<_> = (0..BURST)
        .map(|flow| build_udp_frame(size, flow as u8))
        .collect();
    let frames: Vec<_> = flows.iter().map(|frame| [IoSlice::new(frame)]).collect();
    let mut headers = MultiHeaders::<()>::preallocate(BURST, None);
    let (mut sent, mut due) = (0, Instant::now());
    loop {
        match Instant::now() {
            now if now >= end => return sent,
            now if now < due => continue,
            now => due = due.max(now - CATCH_UP) + Duration::from_secs_f64(BURST as f64 / rate),
        }
        let result = sendmmsg(
            wire.0.as_raw_fd(),
            &mut headers,
            &frames,
            [None; BURST],
            [],
            MsgFlags::empty(),
        );
        sent += result.map_or(0, |results| results.count() as u64);
    }
}

/// Also waits for the forwarder to start.
fn check_swap(network: &Network, frame: &[u8]) {
    let (left, right) = (
        Wire::sender(&network.left, "l0"),
        Wire::new(&network.right, "r0"),
    );
    right.set_timeout(Duration::from_millis(20));
    let start = Instant::now();
    let answer = loop {
        assert!(
            left.send(frame) && start.elapsed() < TIMEOUT,
            "nothing is forwarded"
        );
        if let Some(answer) = right.receive() {
            break answer;
        }
    };
    assert_eq!(answer, swap_mac_addresses(frame));
}

/// A forwarder in its own namespace. It is suspended between rounds, since testpmd never sleeps.
struct Entrant {
    forwarder: Forwarder,
    running: ChildProcess,
    network: Network,
}

impl Entrant {
    fn start(forwarder: Forwarder, queues: usize) -> Option<Self> {
        let network = Network::new(1500, queues)?;
        let running = forwarder.start(&network);
        check_swap(&network, &build_udp_frame(64, 0));
        running.send_signal(Signal::SIGSTOP);
        Some(Self {
            forwarder,
            running,
            network,
        })
    }

    fn turn<T>(&self, action: impl FnOnce(&Network) -> T) -> T {
        self.running.send_signal(Signal::SIGCONT);
        let result = action(&self.network);
        // It drains meanwhile.
        thread::sleep(WARM_UP);
        self.running.send_signal(Signal::SIGSTOP);
        result
    }
}

/// In millions of frames a second.
struct Rates {
    arriving: f64,
    forwarded: f64,
}

fn saturate(network: &Network, generators: &[usize], size: usize) -> Rates {
    let count = || {
        let arrived = network.middle.arrivals("a");
        (arrived, network.right.arrivals("r0"), Instant::now())
    };
    let end = Instant::now() + WARM_UP + TIMED + WARM_UP / 2;
    let (before, after) = thread::scope(|scope| {
        for &core in generators {
            scope.spawn(move || flood(network, core, size, f64::INFINITY, end));
        }
        thread::sleep(WARM_UP);
        let before = count();
        thread::sleep(TIMED);
        (before, count())
    });
    let microseconds = (after.2 - before.2).as_secs_f64() * 1e6;
    Rates {
        arriving: (after.0 - before.0) as f64 / microseconds,
        forwarded: (after.1 - before.1) as f64 / microseconds,
    }
}

/// Returns the lost and total frame counts at this rate.
fn losses(network: &Network, generators: &[usize], size: usize, rate: f64) -> [u64; 2] {
    check_swap(network, &build_udp_frame(size, 0));
    thread::sleep(WARM_UP);
    let before = network.right.arrivals("r0");
    let (share, end) = (rate / generators.len() as f64, Instant::now() + PACED);
    let sent: u64 = thread::scope(|scope| {
        let start = |&core| scope.spawn(move || flood(network, core, size, share, end));
        let senders: Vec<_> = generators.iter().map(start).collect();
        senders
            .into_iter()
            .map(|sender| sender.join().unwrap())
            .sum()
    });
    thread::sleep(WARM_UP);
    [sent - (network.right.arrivals("r0") - before), sent]
}

/// Returns the minimum, the median and the maximum.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|rank| values[rank])
}

fn compare(entrants: &[Entrant], generators: &[usize], size: usize) {
    let round = |_| -> Vec<_> {
        let turn = |entrant: &Entrant| entrant.turn(|network| saturate(network, generators, size));
        entrants.iter().map(turn).collect()
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let forwarded = |index: usize| spread(rounds.iter().map(|round| round[index].forwarded));
    let peer = (0..entrants.len())
        .filter(|&index| matches!(entrants[index].forwarder, Forwarder::Testpmd { .. }))
        .map(|index| forwarded(index)[1])
        .fold(0.0, f64::max);
    println!("{size} bytes");
    for (index, entrant) in entrants.iter().enumerate() {
        let [least, median, most] = forwarded(index);
        let [_, arriving, _] = spread(rounds.iter().map(|round| round[index].arriving));
        let [lost, sent] =
            entrant.turn(|network| losses(network, generators, size, LOAD * median * 1e6));
        let load = sent as f64 / PACED.as_secs_f64() / 1e6 / median;
        let caveat = match arriving < 1.1 * median {
            true => "; the generators set this rate",
            false => "",
        };
        println!(
            "  {:?}: {:.2}x, {median:.3} Mpps ({least:.2} to {most:.2}) of {arriving:.2} arriving; \
             at {load:.2} of that, {lost} lost of {sent}{caveat}",
            entrant.forwarder,
            median / peer,
        );
    }
}

fn main() {
    let cores = thread::available_parallelism().unwrap().get();
    let mut generators: Vec<_> = (FORWARDING_CORE + 3..cores).take(GENERATORS).collect();
    if generators.is_empty() {
        generators.push(0);
    }
    let queues = generators.len();
    println!(
        "forwarding on core {FORWARDING_CORE}, generating on {generators:?}, device {}",
        common::get_test_device()
    );
    let mut forwarders = vec![
        Forwarder::Testpmd { sockets: 1 },
        Forwarder::Testpmd { sockets: queues },
        Forwarder::L2fwd { io: "packet" },
        Forwarder::L2fwd { io: "xdp" },
    ];
    forwarders.dedup();
    let start = |forwarder| Entrant::start(forwarder, queues);
    let Some(entrants) = forwarders
        .into_iter()
        .map(start)
        .collect::<Option<Vec<_>>>()
    else {
        return;
    };
    for size in SIZES {
        compare(&entrants, &generators, size);
    }
}
