//! Allocation, lookup, registration and the write barrier.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Result, ensure};
use gpudev::memory::lookup;
use gpudev::probe::Capabilities;
use gpudev::{Buffer, Device};

use super::figure::{Bench, measure_ns_per_call, run_on_threads};

const LIVE_BLOCK_COUNT: usize = 10_000;
const SMALL_SIZES: [usize; 4] = [64, 1000, 4096, 8192];

pub fn run(bench: &mut Bench) -> Result<()> {
    // Uses a child device, so that leaks can be detected at the end.
    let (device, duration) = (&bench.device.child()?, bench.duration);
    bench.measure_figure("allocate + free, up to 8 KiB", "ns", || {
        measure_alloc_free(device, duration, &SMALL_SIZES, false)
    })?;
    bench.measure_figure(
        "allocate + free, up to 8 KiB, through the quarantine",
        "ns",
        || measure_alloc_free(device, duration, &SMALL_SIZES, true),
    )?;
    bench.measure_figure("allocate + free, 64 MiB", "ns", || {
        measure_alloc_free(device, duration, &[64 << 20], false)
    })?;
    bench.measure_figure(
        "allocate + free, 64 MiB, through the quarantine",
        "ns",
        || measure_alloc_free(device, duration, &[64 << 20], true),
    )?;
    bench.measure_figure("allocate + free, 8 threads over one", "times", || {
        let thread_times = run_on_threads(0..8, |_| {
            measure_alloc_free(device, duration, &SMALL_SIZES, false)
        })?;
        Ok(thread_times
            .iter()
            .map(|nanoseconds| 1.0 / nanoseconds)
            .sum::<f64>()
            * measure_alloc_free(device, duration, &SMALL_SIZES, false)?)
    })?;
    measure_with_live_blocks(bench, device)?;
    measure_registrations(bench, device)?;
    bench.measure_figure("write barrier", "ns", || {
        measure_ns_per_call(duration, 1000, || Ok(device.wmb()?))
    })?;
    ensure!(device.regions().is_empty(), "memory leaked");
    Ok(())
}

fn measure_alloc_free(
    device: &Device,
    duration: Duration,
    sizes: &[usize],
    takes_address: bool,
) -> Result<f64> {
    let mut sizes = sizes.iter().cycle();
    measure_ns_per_call(duration, 1000, || {
        let buffer = black_box(device.alloc(sizes.next().copied().unwrap_or(1))?);
        ensure!(
            !takes_address || buffer.address() != 0,
            "an allocation has address 0"
        );
        Ok(())
    })
}

fn measure_with_live_blocks(bench: &mut Bench, device: &Device) -> Result<()> {
    let (duration, mut random) = (bench.duration, fastrand::Rng::with_seed(1));
    let mut live = (0..LIVE_BLOCK_COUNT)
        .map(|_| device.alloc(random.usize(1..=8192)))
        .collect::<gpudev::Result<Vec<_>>>()?;
    bench.measure_figure(
        "allocate + free, up to 8 KiB, among 10,000 live",
        "ns",
        || measure_alloc_free(device, duration, &SMALL_SIZES, false),
    )?;
    bench.measure_figure(
        "allocate + free, 1 B to 256 KiB, freed in random order",
        "ns",
        || {
            measure_ns_per_call(duration, 1000, || {
                let max_size = 1 << random.u32(6..=18);
                live[random.usize(..LIVE_BLOCK_COUNT)] =
                    device.alloc(random.usize(1..=max_size))?;
                Ok(())
            })
        },
    )?;
    measure_lookup(bench, "look up an address among 10,000 blocks", &live)
}

fn measure_lookup(bench: &mut Bench, name: &str, buffers: &[Buffer]) -> Result<()> {
    let mut ranges: Vec<_> = buffers
        .iter()
        .filter_map(|buffer| lookup(buffer.address()))
        .map(|region| (region.start, region.size as u64))
        .collect();
    ranges.sort_unstable();
    ensure!(
        ranges.len() == buffers.len() && ranges.is_sorted_by(|a, b| a.0 + a.1 <= b.0),
        "buffers overlap, or lookup did not find one"
    );
    let (duration, mut random) = (bench.duration, fastrand::Rng::with_seed(2));
    bench.measure_figure(name, "ns", || {
        measure_ns_per_call(duration, 1000, || {
            let (start, size) = ranges[random.usize(..ranges.len())];
            ensure!(
                lookup(start + size / 2).is_some_and(|region| region.start == start),
                "lookup did not return the region that starts at {start:#x}"
            );
            Ok(())
        })
    })
}

#[allow(unsafe_code)]
fn measure_registrations(bench: &mut Bench, device: &Device) -> Result<()> {
    const SPACING: usize = 128;
    let duration = bench.duration;
    let mut memory = vec![1_u8; LIVE_BLOCK_COUNT * SPACING + 4096];
    // Page-aligned, like the DPDK benchmark's range. An unaligned range takes the driver twice as
    // long.
    let start = memory
        .as_mut_ptr()
        .wrapping_add(memory.as_ptr().align_offset(4096));
    // SAFETY: the memory outlives every registration, and is not used otherwise.
    let register =
        |offset: usize, size: usize| unsafe { device.register_raw(start.add(offset), size) };

    let name = "register + unregister, 16 KiB";
    if bench.should_run(name, Capabilities::REGISTER)? {
        bench.measure_figure(name, "us", || {
            Ok(measure_ns_per_call(duration, 10, || Ok(register(0, 16 << 10).map(drop)?))? / 1e3)
        })?;
    }
    let name = "look up an address among 10,000 registrations";
    if bench.should_run(name, Capabilities::REGISTER)? {
        measure_lookup(
            bench,
            name,
            &(0..LIVE_BLOCK_COUNT)
                .map(|index| register(index * SPACING, 80))
                .collect::<gpudev::Result<Vec<_>>>()?,
        )?;
    }
    Ok(())
}
