//! Measures the PCIe link without a ring, as a baseline for the other figures.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpudev::compute::Grid;
use gpudev::probe::Capabilities;
use gpudev::{Flag, Location};

use super::figure::{Bench, LatencyHistogram, PERCENTILES, measure_ns_per_call};
use super::kernels::load_kernel;

pub fn run(bench: &mut Bench) -> Result<()> {
    measure_header_rewrites(bench, "limit: rewriting host headers, 65,536 slots", 65_536)?;
    measure_header_rewrites(
        bench,
        "limit: rewriting host headers, 524,288 slots",
        524_288,
    )?;
    measure_pinned_copies(bench)?;
    measure_flag_round_trips(bench, "flag round trip, host memory", Location::Host, false)?;
    measure_flag_round_trips(bench, "flag round trip, CPU map", Location::Device, false)?;
    measure_flag_round_trips(
        bench,
        "flag round trip, CPU map, ordering the GPU's writes",
        Location::Device,
        true,
    )
}

fn measure_header_rewrites(bench: &mut Bench, name: &str, slot_count: u64) -> Result<()> {
    const STRIDE: u64 = 2176;
    const PACKET_COUNT: u64 = 1 << 23;
    let Some(kernel) = load_kernel(bench, name, "rewrite_headers", Capabilities::empty())? else {
        return Ok(());
    };
    let (memory, stream) = (
        bench.device.alloc_host((slot_count * STRIDE) as usize)?,
        bench.device.stream()?,
    );
    let map = memory.map()?;
    let header_offsets = || (0..slot_count).map(|slot| (slot * STRIDE) as usize);
    let pass_count = PACKET_COUNT / slot_count;
    bench.measure_figure(name, "Mpps", || {
        // The best number of threads differs from host to host.
        [32, 128].into_iter().try_fold(0.0, |best, blocks| {
            header_offsets().try_for_each(|offset| map.write(offset, &[0; 16]))?;
            let start = Instant::now();
            // SAFETY: the arguments match the kernel's signature, and it accesses only `slot_count
            // * STRIDE` bytes, the size of `memory`.
            unsafe {
                stream.launch(
                    &kernel,
                    Grid::linear(blocks, 256),
                    &[
                        &memory,
                        &STRIDE,
                        &slot_count,
                        &u64::from(blocks * 256),
                        &(pass_count as u32),
                    ],
                )
            }?;
            stream.synchronize()?;
            let mpps = PACKET_COUNT as f64 / start.elapsed().as_secs_f64() / 1e6;
            ensure!(
                header_offsets().all(|offset| map.read_u64(offset) == Ok(pass_count)),
                "a header's counter does not equal pass_count={pass_count}"
            );
            Ok(mpps.max(best))
        })
    })
}

fn measure_pinned_copies(bench: &mut Bench) -> Result<()> {
    const SIZE: usize = 64 << 20;
    let name = "limit: pinned copy";
    if !bench.is_selected(name) {
        return Ok(());
    }
    let (device, duration) = (bench.device.clone(), bench.duration / 4);
    let (source, device_buffer, destination) = (
        device.alloc_host(SIZE)?,
        device.alloc(SIZE)?,
        device.alloc_host(SIZE)?,
    );
    let mut byte = 0_u8;
    bench.measure_figures(name, [(", to GPU", "Gb/s"), (", from GPU", "Gb/s")], || {
        byte = byte.wrapping_add(1);
        source.map()?.fill(0, SIZE, byte)?;
        let to_gpu_ns = measure_ns_per_call(duration, 1, || {
            Ok(device.copy(&device_buffer, &source, SIZE)?)
        })?;
        let from_gpu_ns = measure_ns_per_call(duration, 1, || {
            Ok(device.copy(&destination, &device_buffer, SIZE)?)
        })?;
        let mut bytes = vec![0; SIZE];
        destination.map()?.read(0, &mut bytes)?;
        ensure!(
            bytes.iter().all(|&actual| actual == byte),
            "the copied data differs from the fill value {byte}"
        );
        Ok([to_gpu_ns, from_gpu_ns].map(|nanoseconds| 8.0 * SIZE as f64 / nanoseconds))
    })
}

/// The GPU waits on a flag at `ping_location`, and the CPU on one in host memory.
fn measure_flag_round_trips(
    bench: &mut Bench,
    name: &str,
    ping_location: Location,
    is_fenced: bool,
) -> Result<()> {
    const ROUND_COUNT: u32 = 20_000;
    let required = if ping_location == Location::Device {
        Capabilities::CPU_MAP
    } else {
        Capabilities::empty()
    };
    let Some(kernel) = load_kernel(bench, name, "echo", required)? else {
        return Ok(());
    };
    let device = bench.device.clone();
    bench.measure_figures(name, PERCENTILES, || {
        let (ping, pong, stream) = (
            Flag::new(&device, ping_location)?,
            Flag::new(&device, Location::Host)?,
            device.stream()?,
        );
        // SAFETY: the arguments match the kernel's signature, and it accesses only `ping` and
        // `pong`.
        unsafe {
            stream.launch(
                &kernel,
                Grid::linear(1, 1),
                &[
                    ping.buffer(),
                    pong.buffer(),
                    &ROUND_COUNT,
                    &u32::from(is_fenced),
                ],
            )
        }?;
        let mut latencies = LatencyHistogram::new()?;
        for round in 1..=ROUND_COUNT {
            let start = Instant::now();
            ping.set(round)?;
            pong.wait(round, Duration::from_secs(5))?;
            // The first round waits for the launch.
            if round > 1 {
                latencies.record(start.elapsed());
            }
        }
        stream.synchronize()?;
        Ok(latencies.percentiles())
    })
}
