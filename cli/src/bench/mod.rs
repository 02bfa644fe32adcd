//! `gpudev bench`: measures every figure in the documentation and verifies the results.

mod compute;
mod concurrent_kernels;
mod driver;
mod figure;
mod functions;
mod kernels;
mod memory;
mod packets;
mod payload;
mod pcie;
mod ring_item;
mod sweep;
mod traffic_source;
mod workload;

use std::time::Duration;

use anyhow::Result;
use gpudev::{Device, Selector};

use self::figure::Bench;

/// Measures a device, and checks every result.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// cpu, an index, a PCI address or a UUID
    #[arg(long, default_value = "0")]
    device: Selector,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Run only the figures whose names contain this text; may be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Sweep bursts, sizes, queues and pools, in place of the standard figures
    #[arg(long)]
    sweep: bool,
    /// Number of runs per figure
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    runs: u32,
    /// Duration of each run
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..=60_000))]
    milliseconds: u64,
    #[command(flatten)]
    input_files: functions::InputFiles,
}

/// Runs the benchmarks and prints their figures.
pub fn run(options: Options) -> Result<()> {
    let inputs = options.input_files.read()?;
    let device = Device::open(options.device)?;
    let mut bench = Bench::new(
        device,
        options.only,
        options.runs,
        Duration::from_millis(options.milliseconds),
        !options.json,
    );
    if options.sweep {
        sweep::run(&mut bench)?;
    } else {
        pcie::run(&mut bench)?;
        packets::run(&mut bench)?;
        concurrent_kernels::run(&mut bench)?;
        memory::run(&mut bench)?;
        payload::run(&mut bench)?;
        functions::run(&mut bench, &inputs)?;
        compute::run(&mut bench)?;
    }
    bench.finish()
}
