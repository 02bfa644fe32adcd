//! The rate and the latency of rings.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpudev::probe::Capabilities;
use gpudev::ring::Frame;
use gpudev::{Builtin, Function, Location, Mode, Packet, Pool, PoolConfig, Ring};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::figure::{Bench, PERCENTILES, run_on_threads};
use super::ring_item::RingItem;
use super::traffic_source::TrafficSource;
use super::workload::{Queue, Traffic, Workload, measure_rate};
use crate::timeout::wait_in_steps;

pub fn run(bench: &mut Bench) -> Result<()> {
    let replay = Workload::default();
    let fresh = Workload {
        traffic: Traffic::Fresh,
        ..replay
    };
    let in_place = Workload {
        packs_headers: false,
        ..replay
    };
    let on_device = Workload {
        location: Location::Device,
        ..replay
    };
    for (name, workload) in [
        ("host packets, replay", replay),
        ("host packets, fresh", fresh),
        (
            "host packets, 8 queues, replay",
            Workload {
                queues: 8,
                ..replay
            },
        ),
        (
            "host packets, 8 queues, fresh",
            Workload { queues: 8, ..fresh },
        ),
        (
            "host packets, 3 queues, fresh, bursts of 23, 333 bytes",
            Workload {
                queues: 3,
                burst: 23,
                size: 333,
                ..fresh
            },
        ),
        (
            "host packets, a launch a batch",
            Workload {
                mode: Mode::Launch,
                ..replay
            },
        ),
        ("host packets in place, 1 queue", in_place),
        (
            "host packets in place, 8 queues",
            Workload {
                queues: 8,
                ..in_place
            },
        ),
        ("GPU packets, 1 queue", on_device),
        (
            "GPU packets, 8 queues",
            Workload {
                queues: 8,
                ..on_device
            },
        ),
    ] {
        report_rate::<Frame>(bench, name, workload)?;
    }
    for (name, workload) in [
        ("host, replay", replay),
        ("host, fresh", fresh),
        ("GPU, 1 queue", on_device),
        (
            "GPU, 8 queues",
            Workload {
                queues: 8,
                ..on_device
            },
        ),
    ] {
        report_rate::<Packet>(bench, &format!("32-byte items: {name}"), workload)?;
    }

    let duration = bench.duration;
    // With one burst in flight two bursts of slots suffice, and a pool would reuse them likewise.
    let single_burst = Workload {
        slots: 2 * fresh.burst,
        ..replay
    };
    for (name, workload) in [
        ("round trip of a burst", single_burst),
        (
            "round trip of a burst in place",
            Workload {
                packs_headers: false,
                ..single_burst
            },
        ),
        ("round trip of a burst, 65,536 slots in turn", replay),
    ] {
        run_with_queues::<Frame>(bench, name, workload, |bench, name, queues| {
            bench.measure_figures(name, PERCENTILES, || {
                Ok(queues[0].measure_round_trips(duration)?.percentiles())
            })
        })?;
    }
    run_with_queues::<Frame>(
        bench,
        "latency under load",
        replay,
        |bench, name, queues| {
            // Timing each burst slows the CPU, so full load is the rate of the timed loop under
            // overload.
            let overload_mpps = 2.0 * measure_rate(queues, duration / 4)?;
            let (start, before) = (Instant::now(), queues[0].completed_packets());
            queues[0].measure_paced_latency(overload_mpps, duration / 2)?;
            let full_load_mpps = (queues[0].completed_packets() - before) as f64
                / start.elapsed().as_secs_f64()
                / 1e6;
            bench.measure_figure(&format!("{name}: full load"), "Mpps", || Ok(full_load_mpps))?;
            for percent in [10, 50, 90] {
                let mpps = full_load_mpps * f64::from(percent) / 100.0;
                bench.measure_figures(&format!("{name} of {percent}%"), PERCENTILES, || {
                    Ok(queues[0]
                        .measure_paced_latency(mpps, duration)?
                        .percentiles())
                })?;
            }
            Ok(())
        },
    )?;
    measure_second_ring(bench)?;
    measure_idle_ring(bench)
}

fn measure_idle_ring(bench: &mut Bench) -> Result<()> {
    let duration = bench.duration;
    let cpu_seconds = || -> Result<f64> {
        let usage = getrusage(UsageWho::RUSAGE_SELF)?;
        Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
    };
    run_with_queues::<Frame>(
        bench,
        "idle ring, use of a core",
        Workload {
            slots: 64,
            ..Workload::default()
        },
        |bench, name, queues| {
            queues[0].measure_round_trips(Duration::ZERO)?;
            queues[0].wait_until_parked();
            bench.measure_figure(name, "%", || {
                let before = cpu_seconds()?;
                std::thread::sleep(duration);
                Ok(100.0 * (cpu_seconds()? - before) / duration.as_secs_f64())
            })
        },
    )
}

pub fn report_rate<T: RingItem>(bench: &mut Bench, name: &str, workload: Workload) -> Result<()> {
    let duration = bench.duration;
    run_with_queues::<T>(bench, name, workload, |bench, name, queues| {
        bench.measure_figure(name, "Mpps", || measure_rate(queues, duration))
    })
}

/// Sets up `workload` for `measure`, and checks every packet afterwards.
pub fn run_with_queues<T: RingItem>(
    bench: &mut Bench,
    name: &str,
    workload: Workload,
    measure: impl FnOnce(&mut Bench, &str, &mut [Queue<T>]) -> Result<()>,
) -> Result<()> {
    let map_capability = if workload.location == Location::Device {
        Capabilities::CPU_MAP
    } else {
        Capabilities::empty()
    };
    if !bench.should_run(name, Capabilities::RINGS | map_capability)? {
        return Ok(());
    }
    let mut queues = workload.create_queues(&bench.device)?;
    measure(bench, name, &mut queues)?;
    run_on_threads(&mut queues, Queue::verify).context(name.to_owned())?;
    Ok(())
}

fn measure_second_ring(bench: &mut Bench) -> Result<()> {
    let name = "second ring for 4,096 bursts, to its first packet";
    if !bench.should_run(name, Capabilities::RINGS)? {
        return Ok(());
    }
    let device = bench.device.clone();
    let pool = Pool::new(
        &device,
        PoolConfig {
            slots: 1,
            ..PoolConfig::default()
        },
    )?;
    let first_packet = || -> Result<_> {
        let (mut producer, mut consumer) =
            Ring::builder(&Function::builtin(&device, Builtin::Swap)?)
                .bursts(4096)
                .build()?;
        let mut burst = Vec::from_iter(pool.take());
        producer.submit(&mut burst)?;
        wait_in_steps(Duration::from_secs(10), |step| consumer.wait(step))?;
        ensure!(
            consumer.collect(&mut burst, 1)? == 1,
            "no packet completed within 10 s"
        );
        Ok(consumer)
    };
    let _first = first_packet()?;
    bench.measure_figure(name, "ms", || {
        // Without a trim, the ring would reuse memory cached by the allocator.
        device.trim()?;
        let start = Instant::now();
        let _second = first_packet()?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    })
}
