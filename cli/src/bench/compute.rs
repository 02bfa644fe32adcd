//! Blocking copies and launches.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpudev::probe::BackendKind;
use gpudev::{Buffer, Device, Grid, Kernel, Module, Stream};

use super::driver::DriverLauncher;
use super::figure::{Bench, measure_ns_per_call};

const LARGE_COPY_SIZE: usize = 64 << 20;

const COUNT_PTX: &str = "
.version 7.0
.target sm_70
.address_size 64
.visible .entry count(.param .u64 counter, .param .u64 step) {
    .reg .u64 word, amount;
    ld.param.u64 word, [counter];
    ld.param.u64 amount, [step];
    red.add.u64 [word], amount;
    ret;
}";

pub fn run(bench: &mut Bench) -> Result<()> {
    let device = bench.device.child()?;
    measure_copies(bench, &device, "blocking copy, 64 B", 64)?;
    measure_copies(
        bench,
        &device,
        "blocking copy, 64 MiB pageable",
        LARGE_COPY_SIZE,
    )?;
    for threads in [1, 2, 4, 8] {
        device.set_copy_threads(threads)?;
        let name = format!("blocking copy, 64 MiB pageable, threads: {threads}");
        measure_copies(bench, &device, &name, LARGE_COPY_SIZE)?;
    }
    measure_launches(bench, &device)
}

fn measure_copies(bench: &mut Bench, device: &Device, name: &str, size: usize) -> Result<()> {
    if !bench.is_selected(name) {
        return Ok(());
    }
    let (buffer, duration) = (device.alloc(size)?, bench.duration / 2);
    let (mut source, mut received) = (vec![0; size], vec![1; size]);
    let (unit, batch_size) = if size < LARGE_COPY_SIZE {
        ("us", 100)
    } else {
        ("GB/s", 1)
    };
    bench.measure_figures(name, [(", to GPU", unit), (", from GPU", unit)], || {
        fastrand::fill(&mut source);
        let times = [
            measure_ns_per_call(duration, batch_size, || Ok(device.write(&buffer, &source)?))?,
            measure_ns_per_call(duration, batch_size, || {
                Ok(device.read(&buffer, &mut received)?)
            })?,
        ];
        ensure!(
            source == received,
            "the data read back differs from the data written"
        );
        Ok(times.map(|time| {
            if size < LARGE_COPY_SIZE {
                time / 1e3
            } else {
                size as f64 / time
            }
        }))
    })
}

fn measure_launches(bench: &mut Bench, device: &Device) -> Result<()> {
    let name = "launch and wait";
    let kernel = match device.info().backend {
        _ if !bench.is_selected(name) => return Ok(()),
        BackendKind::Cuda => {
            // SAFETY: `COUNT_PTX` is a constant, valid PTX module.
            unsafe { Module::load(device, COUNT_PTX.as_bytes()) }?.kernel("count")?
        }
        BackendKind::Cpu => Kernel::from_fn(device, |_, arguments| {
            let [counter, step] = [0, 1].map(|index| {
                (arguments[index].iter()).rfold(0, |sum, &byte| sum << 8 | u64::from(byte))
            });
            // SAFETY: the first argument is the address of the aligned 8-byte counter, which the
            // stream keeps allocated during the launch.
            unsafe { AtomicU64::from_ptr(counter as *mut u64) }.fetch_add(step, Relaxed);
        })?,
        _ => return bench.skip(name, "its kernel is PTX"),
    };
    let (stream, counter, duration) = (device.stream()?, device.alloc(8)?, bench.duration);
    let library_launches = |count: u64| {
        (1..=count).try_for_each(|step| {
            // SAFETY: the arguments match the kernel's signature, and it accesses only `counter`.
            unsafe { stream.launch(&kernel, Grid::linear(1, 1), &[&counter, &step]) }?;
            Ok(stream.synchronize()?)
        })
    };
    if device.info().backend != BackendKind::Cuda {
        return bench.measure_figures(name, [("", "us")], || {
            measure_interleaved([&library_launches], &stream, &counter, duration)
        });
    }
    // SAFETY: the backend is CUDA, and the kernel accesses only `counter`.
    let driver = unsafe { DriverLauncher::new(COUNT_PTX, "count", &stream, &counter) }?;
    let parts = [
        ("", "us"),
        (", the bare driver", "us"),
        (", of the driver's time", "%"),
    ];
    bench.measure_figures(name, parts, || {
        let launchers: [Launcher; 2] = [&library_launches, &|count| driver.run(count)];
        let [library_us, driver_us] =
            measure_interleaved(launchers, &stream, &counter, 2 * duration)?;
        Ok([library_us, driver_us, 100.0 * library_us / driver_us])
    })
}

/// Launches and waits for the counting kernel `count` times, with steps from 1 to `count`.
type Launcher<'a> = &'a dyn Fn(u64) -> Result<()>;

/// Returns the microseconds per launch of each launcher. They are interleaved, because the host's
/// speed drifts.
fn measure_interleaved<const N: usize>(
    launchers: [Launcher; N],
    stream: &Stream,
    counter: &Buffer,
    duration: Duration,
) -> Result<[f64; N]> {
    const LAUNCHES_PER_ROUND: u64 = 100;
    stream.fill(counter, 0, 8)?;
    let (start, mut times, mut launch_count) = (Instant::now(), [Duration::ZERO; N], 0);
    while launch_count == 0 || start.elapsed() < duration {
        for (launcher, time) in launchers.iter().zip(&mut times) {
            let start = Instant::now();
            launcher(LAUNCHES_PER_ROUND)?;
            *time += start.elapsed();
        }
        launch_count += LAUNCHES_PER_ROUND;
    }
    let mut counter_bytes = [0; 8];
    stream.read(counter, &mut counter_bytes)?;
    ensure!(
        u64::from_ne_bytes(counter_bytes) == launch_count * N as u64 * (LAUNCHES_PER_ROUND + 1) / 2,
        "the counter does not match launch_count={launch_count}"
    );
    Ok(times.map(|time| time.as_secs_f64() * 1e6 / launch_count as f64))
}
