//! Measures the packet rate while varying one parameter at a time.

use anyhow::Result;
use gpudev::Location;
use gpudev::ring::Frame;

use super::figure::Bench;
use super::packets::report_rate;
use super::workload::{Traffic, Workload};

pub fn run(bench: &mut Bench) -> Result<()> {
    let replay = Workload::default();
    for (series, base) in [
        ("host replay", replay),
        (
            "host fresh",
            Workload {
                traffic: Traffic::Fresh,
                ..replay
            },
        ),
        (
            "GPU replay",
            Workload {
                location: Location::Device,
                ..replay
            },
        ),
    ] {
        for burst in [1, 2, 4, 8, 16, 23, 32, 33, 64, 256, 1024] {
            report_rate::<Frame>(
                bench,
                &format!("{series}, burst {burst}"),
                Workload { burst, ..base },
            )?;
        }
        for size in [60, 61, 333, 1514, 4097, 9000] {
            report_rate::<Frame>(
                bench,
                &format!("{series}, size {size}"),
                Workload { size, ..base },
            )?;
        }
        for queues in [2, 3, 4, 6, 8] {
            report_rate::<Frame>(
                bench,
                &format!("{series}, queues {queues}"),
                Workload { queues, ..base },
            )?;
        }
        for slots in [4096, 16_384, 262_144, 1 << 20] {
            report_rate::<Frame>(
                bench,
                &format!("{series}, slots {slots}"),
                Workload { slots, ..base },
            )?;
        }
    }
    Ok(())
}
