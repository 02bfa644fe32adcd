//! The command line.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;

use crate::capture;
use crate::report::print_message;
use crate::traffic::SPARE_SLOTS;

/// The duration of built-in traffic without `--packets` or `--duration`.
const DEFAULT_DURATION: Duration = Duration::from_secs(3);
/// Enough packets to hide the PCIe round-trip latency at the maximum packet rate.
const DEFAULT_IN_FLIGHT: usize = 8192;
const MAX_IN_FLIGHT: usize = 1 << 20;

/// Forwards Ethernet frames through a GPU: from a capture, live ports or built-in traffic.
#[derive(Debug, Parser)]
#[command(version, allow_negative_numbers = true)]
pub struct Options {
    /// auto (the first usable GPU, or else the CPU), cpu, or a GPU's number, PCI address or UUID
    #[arg(long, default_value = "auto")]
    pub device: String,
    /// The packet function: swap (MAC addresses), pass, checksum, or a PTX file
    #[arg(long, value_name = "NAME|FILE", default_value = "swap")]
    pub function: PathBuf,
    /// Busy-wait on the device for this many extra nanoseconds per frame
    #[arg(long, value_name = "NS", default_value_t = 0, value_parser = build_range_parser::<u32>(0, 10_000_000))]
    pub work: u32,
    /// resident (a persistent kernel), or launch (one kernel launch per batch of packets)
    #[arg(long, value_enum, default_value_t = Mode::Resident)]
    pub mode: Mode,
    /// The memory that holds the frames for the device [default: host]
    #[arg(long, value_enum)]
    pub memory: Option<Memory>,
    /// Keep the first N bytes of each frame in host memory, and the rest in GPU memory
    #[arg(long, value_name = "N", value_parser = build_range_parser::<usize>(1, gpudev::Packet::MAX_LEN))]
    pub split: Option<usize>,

    /// Read a pcap or pcapng capture, plain, gzip, Zstandard or LZ4; - is standard input
    #[arg(long, value_name = "FILE", help_heading = "Captures")]
    pub input: Option<PathBuf>,
    /// Write the capture in the format that was read; - is standard output
    #[arg(
        long,
        value_name = "FILE",
        requires = "input",
        help_heading = "Captures"
    )]
    pub output: Option<PathBuf>,

    /// Once, to reflect frames on a port; twice, to forward both ways between two
    #[arg(
        long,
        value_name = "PORT",
        conflicts_with = "input",
        help_heading = "Live ports"
    )]
    pub iface: Vec<String>,
    /// The socket type [default: packet]
    #[arg(long, value_enum, requires = "iface", help_heading = "Live ports")]
    pub io: Option<Io>,

    /// The traffic when there is no capture or port [default: fresh]
    #[arg(long, value_enum, conflicts_with_all = ["input", "iface"], help_heading = "Built-in traffic")]
    pub traffic: Option<Traffic>,
    /// The frame size in bytes
    #[arg(long, value_name = "B", default_value_t = 64, value_parser = build_range_parser::<usize>(42, 65_549))]
    #[arg(conflicts_with_all = ["input", "iface"], help_heading = "Built-in traffic")]
    pub size: usize,
    /// Buffers that each queue cycles through [default: 65536, or fewer for long frames]
    #[arg(long, value_name = "N", value_parser = build_range_parser::<usize>(2 * SPARE_SLOTS, 1 << 24))]
    #[arg(conflicts_with_all = ["input", "iface"], help_heading = "Built-in traffic")]
    pub slots: Option<usize>,

    /// Stop after this many packets over all queues
    #[arg(long, value_name = "N")]
    packets: Option<NonZeroU64>,
    /// Stop after this many seconds [default: 3 for built-in traffic without --packets]
    #[arg(long, value_name = "S", value_parser = parse_seconds)]
    duration: Option<Duration>,
    /// The maximum number of packets per submit
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = build_range_parser::<usize>(1, 65_536))]
    pub burst: usize,
    /// The number of queues, each with its own ring and thread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = build_range_parser::<usize>(1, 256))]
    pub queues: usize,
    /// Pin the queues' threads to these cores, one for each queue
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub cores: Vec<usize>,
    /// The maximum number of bursts in flight per queue [default: 8192 / burst]
    #[arg(long, value_name = "N")]
    in_flight: Option<NonZeroUsize>,
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    Resident,
    Launch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Memory {
    Host,
    Gpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Io {
    /// AF_PACKET, which carries any traffic
    Packet,
    /// AF_XDP, which is faster; in zero-copy mode where the driver has it
    Xdp,
    /// AF_XDP in copy mode, whatever the driver has
    XdpCopy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Traffic {
    /// The CPU writes a new header before each submit, and verifies it on completion
    Fresh,
    /// The CPU does not access the packets, and verifies at the end that each submit was processed once
    Replay,
}

impl Options {
    /// Exits the process after printing `--help` or `--version`.
    pub fn from_command_line() -> Result<Self> {
        match Self::try_parse() {
            Ok(options) => options.validate(),
            Err(help) if !help.use_stderr() => help.exit(),
            Err(error) => {
                // The cause is the first paragraph. The usage follows it.
                let text = error.to_string();
                let cause = text.lines().take_while(|line| !line.is_empty());
                let cause = cause.map(str::trim).collect::<Vec<_>>().join(" ");
                bail!("{}", cause.trim_start_matches("error: "))
            }
        }
    }

    fn validate(mut self) -> Result<Self> {
        ensure!(
            self.iface.len() <= 2,
            "--iface takes one or two ports, not {}",
            self.iface.len()
        );
        ensure!(
            self.iface.is_empty() || self.packets.is_none() || self.queues == 1,
            "--packets on live ports requires --queues 1, not {}: use --duration",
            self.queues
        );
        ensure!(
            self.split.is_none() || self.memory != Some(Memory::Host),
            "--split puts the payload in GPU memory, which conflicts with --memory host"
        );
        ensure!(
            self.in_flight().saturating_mul(self.burst) <= MAX_IN_FLIGHT,
            "--in-flight {} times --burst {} exceeds the limit of {MAX_IN_FLIGHT} packets",
            self.in_flight(),
            self.burst
        );
        let min_slot_count = self.min_slot_count();
        ensure!(
            self.slots.is_none_or(|slots| slots >= min_slot_count),
            "--slots must be {min_slot_count} or more for --in-flight {} and --burst {}",
            self.in_flight(),
            self.burst
        );
        ensure!(
            self.cores.is_empty() || self.cores.len() == self.queues,
            "--cores lists {} cores for {} queues",
            self.cores.len(),
            self.queues
        );
        ensure!(
            !(self.json && self.is_output_stdout()),
            "--json and --output cannot both write to standard output"
        );
        let affinity = sched_getaffinity(Pid::from_raw(0))?;
        for &core in &self.cores {
            ensure!(
                affinity.is_set(core) == Ok(true),
                "--cores: core {core} is not in this process's CPU affinity mask"
            );
        }
        if self.input.is_some() && self.queues > 1 {
            print_message(
                "--queues is ignored: a capture uses one queue, to preserve packet order",
            );
            self.queues = 1;
        }
        Ok(self)
    }

    pub fn packets(&self) -> u64 {
        self.packets.map_or(u64::MAX, NonZeroU64::get)
    }

    /// Returns the share of `--packets` for the queue with this index.
    pub fn compute_queue_packets(&self, queue: usize) -> u64 {
        self.packets()
            .saturating_sub(queue as u64)
            .div_ceil(self.queues as u64)
    }

    pub fn in_flight(&self) -> usize {
        let default = (DEFAULT_IN_FLIGHT / self.burst).clamp(8, 1024);
        let max_count = self
            .slots
            .map_or(default, |slots| (slots - SPARE_SLOTS) / self.burst);
        self.in_flight
            .map_or(max_count.clamp(1, default), NonZeroUsize::get)
    }

    pub fn min_slot_count(&self) -> usize {
        self.in_flight() * self.burst + SPARE_SLOTS
    }

    pub fn duration(&self) -> Option<Duration> {
        let is_unbounded = self.input.is_none() && self.iface.is_empty() && self.packets.is_none();
        self.duration.or(is_unbounded.then_some(DEFAULT_DURATION))
    }

    /// Whether the user set `--packets` or `--duration`.
    pub fn has_limit(&self) -> bool {
        self.packets.is_some() || self.duration.is_some()
    }

    /// The leading bytes of each frame that stay in host memory, or `None` if all of them do.
    pub fn host_bytes(&self) -> Option<usize> {
        self.split
            .or((self.memory == Some(Memory::Gpu)).then_some(0))
    }

    pub fn is_output_stdout(&self) -> bool {
        self.output
            .as_deref()
            .is_some_and(capture::is_standard_output)
    }
}

fn build_range_parser<T: TryFrom<u64> + Clone + Send + Sync>(
    min: usize,
    max: usize,
) -> RangedU64ValueParser<T> {
    (min as u64..=max as u64).into()
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "the duration must be greater than 0");
    Ok(duration)
}
