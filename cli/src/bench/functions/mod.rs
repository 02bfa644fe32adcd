//! The rate and latency of ordinary, byte-wise packet functions on rings with default settings.

mod burst_table;
mod dfa;
mod inputs;
mod programs;
mod rust;
mod scenario;
mod slots;
mod source;

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpudev::probe::Capabilities;
use gpudev::ring::RingStats;
use gpudev::{Buffer, Device, Location, Pool, PoolConfig};

use self::burst_table::BurstTable;
pub use self::inputs::InputFiles;
use self::inputs::Inputs;
use self::programs::Language;
use self::scenario::Scenario;
use self::slots::Slots;
use self::source::FunctionSource;
use super::figure::Bench;
use super::traffic_source::TrafficSource;

const SLOT_COUNT: usize = 65_536;
const SLOT_SIZE: usize = 2176;
const HEADROOM: usize = 128;
const BURST_SIZE: usize = 32;
const WARM_UP_BURSTS: u64 = 256;
const LOAD_PERCENTAGES: [u32; 2] = [10, 50];

#[derive(Clone, Copy)]
enum Unit {
    Mpps,
    Gbps,
}

/// A row of the benchmark: its name, the unit of its rate, and how to build its scenario.
type Row = (&'static str, Unit, fn(&Inputs) -> Result<Scenario>);

const ROWS: [Row; 13] = [
    ("DFA scan, 1,024 B in host memory", Unit::Gbps, |inputs| {
        Scenario::scan_dfa(inputs, inputs.split_into_packets(1024))
    }),
    ("DFA scan, capture", Unit::Gbps, |inputs| {
        Scenario::scan_dfa(inputs, inputs.frames.clone())
    }),
    ("DFA scan, 1,024 B in GPU memory", Unit::Gbps, |inputs| {
        Ok(Scenario {
            location: Location::Device,
            ..Scenario::scan_dfa(inputs, inputs.split_into_packets(1024))?
        })
    }),
    ("ChaCha20 in place, 1,024 B", Unit::Gbps, |_| {
        Scenario::encrypt_chacha20(1024)
    }),
    ("count a flow, 64 B", Unit::Mpps, |_| {
        Scenario::count_flow(64, None)
    }),
    ("count a flow, 1,500 B, whole packet", Unit::Mpps, |_| {
        Scenario::count_flow(1500, None)
    }),
    ("count a flow, 1,500 B, read_bytes 64", Unit::Mpps, |_| {
        Scenario::count_flow(1500, Some(64))
    }),
    ("rewrite TTL and MAC addresses", Unit::Mpps, |_| {
        Scenario::rewrite_headers()
    }),
    ("set a result", Unit::Mpps, |_| {
        Scenario::report_destination()
    }),
    ("push a VLAN tag", Unit::Mpps, |_| Scenario::push_vlan()),
    ("take an input word", Unit::Mpps, |_| {
        Scenario::match_destination()
    }),
    ("uneven headroom", Unit::Mpps, |_| {
        Ok(Scenario::rewrite_headers()?.vary_headroom())
    }),
    ("packets from a pool", Unit::Mpps, |_| {
        Ok(Scenario {
            uses_pool: true,
            ..Scenario::rewrite_headers()?
        })
    }),
];

/// The names of the figures of one row in one language.
struct FigureNames {
    rate: String,
    latencies: [String; 2],
}

impl FigureNames {
    fn new(row_name: &str, language: Language) -> Self {
        let subject = format!("{}, {row_name}", language.name());
        Self {
            rate: format!("functions: rate, {subject}"),
            latencies: LOAD_PERCENTAGES
                .map(|percent| format!("functions: latency, {subject}, {percent}% load")),
        }
    }
}

pub fn run(bench: &mut Bench, inputs: &Inputs) -> Result<()> {
    let device = bench.device.clone();
    // Pinning the memory is slow, so all rows share one pool's buffer.
    let config = PoolConfig {
        slots: SLOT_COUNT,
        slot_size: SLOT_SIZE,
        headroom: HEADROOM,
        ..PoolConfig::default()
    };
    let pool = LazyCell::new(|| Pool::new(&device, config));
    let get_pool = || pool.as_ref().map_err(Clone::clone);
    for (row_name, unit, build_scenario) in ROWS {
        let mut selected = Vec::new();
        for language in Language::ALL {
            let names = FigureNames::new(row_name, language);
            let mut should_run = false;
            for name in [&names.rate].into_iter().chain(&names.latencies) {
                should_run |= match language {
                    Language::Rust => bench.should_run(name, Capabilities::RINGS)?,
                    Language::CudaCpp => bench.should_run_cuda_cpp(name)?,
                };
            }
            selected.extend(should_run.then_some((language, names)));
        }
        if selected.is_empty() {
            continue;
        }
        let scenario = build_scenario(inputs)?;
        for (language, names) in selected {
            measure_scenario(bench, &scenario, language, &names, unit, get_pool()?)
                .with_context(|| format!("{row_name} in {}", language.name()))?;
        }
    }

    let name = "functions: host loop without a ring, per packet";
    if bench.is_selected(name) {
        let (scenario, duration) = (Scenario::match_destination()?, bench.duration / 4);
        // SAFETY: no packet of the pool has been taken, and the pool outlives the table.
        #[allow(unsafe_code)]
        let table = unsafe { BurstTable::new(&scenario, get_pool()?.buffer().address()) };
        bench.measure_figure(name, "ns", || table.measure_overhead(duration))?;
    }
    Ok(())
}

fn upload_state(device: &Device, scenario: &Scenario) -> Result<Option<Arc<Buffer>>> {
    if scenario.state_size == 0 {
        return Ok(None);
    }
    let buffer = device.alloc(scenario.state_size)?;
    device.fill(&buffer, 0, buffer.size())?;
    device.write(&buffer, &scenario.state_prefix)?;
    Ok(Some(Arc::new(buffer)))
}

#[allow(unsafe_code)]
fn measure_scenario(
    bench: &mut Bench,
    scenario: &Scenario,
    language: Language,
    names: &FigureNames,
    unit: Unit,
    pool: &Pool,
) -> Result<()> {
    let device = bench.device.clone();
    let (function, state) = (
        scenario.program.load(&device, language)?,
        upload_state(&device, scenario)?,
    );
    function.publish(state.clone())?;
    // SAFETY: `slots` accesses the buffer only here and in `verify`, when the ring is drained.
    let slots = Slots::new(&device, scenario, unsafe { pool.buffer() })?;
    // SAFETY: `slots` has `SLOT_COUNT` slots, and is dropped after `table` and `source`.
    let table = unsafe { BurstTable::new(scenario, slots.base_address()) };
    let mut source = FunctionSource::new(&function, scenario, &table, pool)?;

    // The warm-up is verified separately, because an even number of encryptions cancels out.
    while source.burst_counts().sent < WARM_UP_BURSTS {
        source.step()?;
    }
    slots.verify(&source.finish_passes()?, state.as_deref())?;

    let duration = bench.duration;
    let (unit_name, scale) = match unit {
        Unit::Mpps => ("Mpps", 1.0),
        Unit::Gbps => ("Gb/s", scenario.get_mean_frame_size() * 8.0 / 1e3),
    };
    let (mut rates, mut multiprocessor_counts) = (Vec::new(), Vec::new());
    bench.measure_figure(&names.rate, unit_name, || {
        let (mpps, stats) = measure_full_load(&mut source, duration)?;
        rates.push(mpps);
        multiprocessor_counts.push(f64::from(stats.multiprocessors));
        Ok(mpps * scale)
    })?;
    bench.report(
        &format!("{}, SMs", names.rate),
        "SMs",
        multiprocessor_counts,
    )?;

    for (name, percent) in names.latencies.iter().zip(LOAD_PERCENTAGES) {
        if bench.is_selected(name) && rates.is_empty() {
            rates.push(measure_full_load(&mut source, duration)?.0);
        }
        let mpps = rates.iter().sum::<f64>() / rates.len() as f64 * f64::from(percent) / 100.0;
        bench.measure_figures(name, [(", median", "us"), (", p99", "us")], || {
            let [median, p99, ..] = source.measure_paced_latency(mpps, duration)?.percentiles();
            Ok([median, p99])
        })?;
    }
    slots.verify(&source.finish_passes()?, state.as_deref())
}

/// Returns the rate in Mpps, and the ring's statistics while it was still saturated.
fn measure_full_load(source: &mut FunctionSource, duration: Duration) -> Result<(f64, RingStats)> {
    let (start, start_count) = (Instant::now(), source.completed_packets());
    source.saturate(duration)?;
    let stats = source.consumer_mut().monitor().stats();
    source.drain(|| ())?;
    let packet_count = source.completed_packets() - start_count;
    Ok((
        packet_count as f64 / start.elapsed().as_secs_f64() / 1e6,
        stats,
    ))
}
