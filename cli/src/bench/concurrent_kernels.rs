//! Measures how saturated rings slow down the application's concurrent kernels.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use gpudev::compute::Grid;
use gpudev::probe::Capabilities;
use gpudev::ring::Frame;

use super::figure::{Bench, LatencyHistogram, PERCENTILES, measure_ns_per_call, run_on_threads};
use super::kernels::load_kernel;
use super::packets::run_with_queues;
use super::traffic_source::TrafficSource;
use super::workload::{Queue, Workload};

pub fn run(bench: &mut Bench) -> Result<()> {
    measure_small_kernels(bench)?;
    measure_matrix_product(bench, "matrix product beside 1 busy ring", 1)?;
    measure_matrix_product(bench, "matrix product beside 8 busy rings", 8)
}

/// Runs `work` while at most four threads saturate `queues`, which leaves a core for `work`.
fn run_under_traffic<R>(queues: &mut [Queue], work: impl FnOnce() -> Result<R>) -> Result<R> {
    let is_done = AtomicBool::new(false);
    let generate_traffic = |queues: &mut [Queue]| {
        while !is_done.load(Relaxed) {
            queues.iter_mut().try_for_each(Queue::step)?;
        }
        queues.iter_mut().try_for_each(|queue| queue.drain(|| ()))
    };
    std::thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            run_on_threads(
                queues.chunks_mut(queues.len().div_ceil(4)),
                generate_traffic,
            )
        });
        std::thread::sleep(Duration::from_millis(10));
        let result = work();
        is_done.store(true, Relaxed);
        traffic.join().map_err(|_| anyhow!("a thread panicked"))??;
        result
    })
}

fn measure_small_kernels(bench: &mut Bench) -> Result<()> {
    let name = "small kernel on 16 streams beside 16 busy rings";
    let Some(kernel) = load_kernel(bench, name, "add_one", Capabilities::RINGS)? else {
        return Ok(());
    };
    let (device, duration) = (bench.device.clone(), bench.duration);
    let streams = (0..16)
        .map(|_| device.stream())
        .collect::<gpudev::Result<Vec<_>>>()?;
    let count = device.alloc(8)?;
    let measure = || {
        device.write(&count, &[0; 8])?;
        let (mut latencies, mut launch_count) = (LatencyHistogram::new()?, 0_u64);
        measure_ns_per_call(duration, 16, || {
            let (stream, start) = (
                &streams[launch_count as usize % streams.len()],
                Instant::now(),
            );
            // SAFETY: the argument matches the kernel's signature, and it accesses only `count`.
            unsafe { stream.launch(&kernel, Grid::linear(1, 1), &[&count]) }?;
            stream.synchronize()?;
            latencies.record(start.elapsed());
            launch_count += 1;
            Ok(())
        })?;
        let mut actual = [0; 8];
        device.read(&count, &mut actual)?;
        ensure!(
            actual == launch_count.to_ne_bytes(),
            "the counter does not equal launch_count={launch_count}"
        );
        Ok(latencies.percentiles())
    };
    let workload = Workload {
        queues: 16,
        slots: 16_384,
        ..Workload::default()
    };
    run_with_queues::<Frame>(bench, name, workload, |bench, name, queues| {
        bench.measure_figures(name, PERCENTILES, || run_under_traffic(queues, measure))
    })
}

fn measure_matrix_product(bench: &mut Bench, name: &str, ring_count: usize) -> Result<()> {
    const SIDE: usize = 8192;
    const DEPTH: usize = 1024;
    let Some(kernel) = load_kernel(bench, name, "multiply", Capabilities::RINGS)? else {
        return Ok(());
    };
    let (device, duration) = (bench.device.clone(), bench.duration / 2);
    let mut random = fastrand::Rng::with_seed(3);
    // Small integers, whose sums are exact in `f32`.
    let factor: Vec<f32> = (0..SIDE * DEPTH).map(|_| random.i8(-8..8).into()).collect();
    let (input, product, stream) = (
        device.alloc(4 * factor.len())?,
        device.alloc(4 * SIDE * SIDE)?,
        device.stream()?,
    );
    device.write(
        &input,
        &factor
            .iter()
            .flat_map(|value| value.to_ne_bytes())
            .collect::<Vec<_>>(),
    )?;
    let mut measure = || {
        device.fill(&product, 0xff, product.size())?;
        let nanoseconds = measure_ns_per_call(duration, 1, || {
            let grid = Grid::linear((SIDE / 128).pow(2) as u32, 256);
            // SAFETY: `input` has `SIDE * DEPTH` elements and `product` has `SIDE * SIDE`, as the
            // kernel requires.
            unsafe {
                stream.launch(
                    &kernel,
                    grid,
                    &[&input, &input, &product, &(SIDE as u32), &(DEPTH as u32)],
                )
            }?;
            Ok(stream.synchronize()?)
        })?;
        for _ in 0..100 {
            let (row, column, mut actual) = (random.usize(..SIDE), random.usize(..SIDE), [0; 4]);
            device.read(product.at(4 * (row * SIDE + column)), &mut actual)?;
            let expected: f32 = factor
                .chunks(SIDE)
                .map(|step| step[row] * step[column])
                .sum();
            ensure!(
                f32::from_ne_bytes(actual) == expected,
                "the product is wrong at row {row}, column {column}"
            );
        }
        Ok(nanoseconds)
    };
    run_with_queues::<Frame>(
        bench,
        name,
        Workload {
            queues: ring_count,
            ..Workload::default()
        },
        |bench, name, queues| {
            bench.measure_figures(
                name,
                [(", slowed by", "%"), (", the rings' rate", "Mpps")],
                || {
                    queues.iter().for_each(Queue::wait_until_parked);
                    let idle_ns = measure()?;
                    let (start, before) = (
                        Instant::now(),
                        queues.iter().map(Queue::completed_packets).sum::<u64>(),
                    );
                    let loaded_ns = run_under_traffic(queues, &mut measure)?;
                    let packets = queues.iter().map(Queue::completed_packets).sum::<u64>() - before;
                    Ok([
                        100.0 * (loaded_ns / idle_ns - 1.0),
                        packets as f64 / start.elapsed().as_secs_f64() / 1e6,
                    ])
                },
            )
        },
    )
}
