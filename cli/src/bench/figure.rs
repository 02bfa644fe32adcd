//! Repeats a measurement, and reports its median and spread.

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use gpudev::Device;
use gpudev::probe::{BackendKind, Capabilities};
use serde_json::json;

pub struct Bench {
    pub device: Device,
    /// The target duration of one run.
    pub duration: Duration,
    pub runs: u32,
    name_filters: Vec<String>,
    prints_table: bool,
    figures: Vec<serde_json::Value>,
    skipped: Vec<serde_json::Value>,
}

impl Bench {
    pub fn new(
        device: Device,
        name_filters: Vec<String>,
        runs: u32,
        duration: Duration,
        prints_table: bool,
    ) -> Self {
        Self {
            device,
            duration,
            runs,
            name_filters,
            prints_table,
            figures: Vec::new(),
            skipped: Vec::new(),
        }
    }

    /// Whether `--only` selects the figure `name`. Call it before any expensive set-up.
    pub fn is_selected(&self, name: &str) -> bool {
        self.name_filters.is_empty() || self.name_filters.iter().any(|part| name.contains(part))
    }

    /// Whether the figure `name` is selected and the device has the `required` capabilities.
    /// Reports a selected figure as skipped if it does not.
    pub fn should_run(&mut self, name: &str, required: Capabilities) -> Result<bool> {
        let missing = required - self.device.info().capabilities;
        if self.is_selected(name) && !missing.is_empty() {
            let names: Vec<_> = missing.iter_names().map(|(name, _)| name).collect();
            self.skip(name, &format!("the device lacks {}", names.join(", ")))?;
        }
        Ok(self.is_selected(name) && missing.is_empty())
    }

    /// [`should_run`](Self::should_run) for a packet function whose PTX was compiled by nvcc 13.
    pub fn should_run_cuda_cpp(&mut self, name: &str) -> Result<bool> {
        let info = self.device.info();
        let is_supported = info.backend == BackendKind::Cuda && info.driver_version.0 >= 13;
        if self.is_selected(name) && !is_supported {
            self.skip(name, "its PTX needs an NVIDIA driver with CUDA 13")?;
        }
        Ok(is_supported && self.should_run(name, Capabilities::RINGS)?)
    }

    pub fn skip(&mut self, name: &str, reason: &str) -> Result<()> {
        self.skipped.push(json!({ "name": name, "reason": reason }));
        self.print_line(format_args!("{name:<66} skipped: {reason}"))
    }

    /// Reports one figure, from several calls of `measure`.
    pub fn measure_figure(
        &mut self,
        name: &str,
        unit: &str,
        mut measure: impl FnMut() -> Result<f64>,
    ) -> Result<()> {
        self.measure_figures(name, [("", unit)], || Ok([measure()?]))
    }

    /// Reports figures that one measurement gives together, each with a suffix and a unit.
    pub fn measure_figures<const N: usize>(
        &mut self,
        name: &str,
        parts: [(&str, &str); N],
        mut measure: impl FnMut() -> Result<[f64; N]>,
    ) -> Result<()> {
        if !self.is_selected(name) {
            return Ok(());
        }
        let runs = (0..self.runs)
            .map(|_| measure())
            .collect::<Result<Vec<_>>>()
            .context(name.to_owned())?;
        for (part, (suffix, unit)) in parts.into_iter().enumerate() {
            let values = runs.iter().map(|run| run[part]).collect();
            self.report(&format!("{name}{suffix}"), unit, values)?;
        }
        Ok(())
    }

    /// Reports the median and range of `values` as the figure `name`, unless there are none.
    pub fn report(&mut self, name: &str, unit: &str, mut values: Vec<f64>) -> Result<()> {
        values.sort_by(f64::total_cmp);
        if let (Some(min), Some(max)) = (values.first(), values.last()) {
            let median = values[values.len() / 2];
            self.print_line(format_args!(
                "{name:<66} {median:>9.2} {unit:<5} ({min:.2} to {max:.2})"
            ))?;
            self.figures.push(
                json!({ "name": name, "unit": unit, "median": median, "min": min, "max": max }),
            );
        }
        Ok(())
    }

    fn print_line(&self, line: std::fmt::Arguments) -> Result<()> {
        if self.prints_table {
            writeln!(stdout(), "{line}")?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        ensure!(
            self.figures.len() + self.skipped.len() > 0,
            "no figure has any of {:?} in its name",
            self.name_filters
        );
        if !self.prints_table {
            let report = json!({ "device": self.device.info().name, "runs": self.runs, "figures": self.figures, "skipped": self.skipped });
            crate::json::write_json(&mut stdout(), &report)?;
        }
        Ok(())
    }
}

/// Returns the mean nanoseconds per call of `step` over about `duration`. The clock is read every
/// `batch_size` calls.
pub fn measure_ns_per_call(
    duration: Duration,
    batch_size: u32,
    mut step: impl FnMut() -> Result<()>,
) -> Result<f64> {
    step()?;
    let (start, mut call_count) = (Instant::now(), 0_u64);
    while call_count == 0 || start.elapsed() < duration {
        (0..batch_size).try_for_each(|_| step())?;
        call_count += u64::from(batch_size);
    }
    Ok(start.elapsed().as_nanos() as f64 / call_count as f64)
}

/// The name suffixes and units of the values that [`LatencyHistogram::percentiles`] returns.
pub const PERCENTILES: [(&str, &str); 4] = [
    (", median", "us"),
    (", p99", "us"),
    (", p99.9", "us"),
    (", maximum", "us"),
];

pub struct LatencyHistogram(hdrhistogram::Histogram<u64>);

impl LatencyHistogram {
    pub fn new() -> Result<Self> {
        Ok(Self(hdrhistogram::Histogram::new_with_max(
            60_000_000_000,
            3,
        )?))
    }

    #[inline]
    pub fn record(&mut self, latency: Duration) {
        self.0.saturating_record(latency.as_nanos() as u64);
    }

    pub fn percentiles(&self) -> [f64; 4] {
        [0.5, 0.99, 0.999, 1.0].map(|quantile| self.0.value_at_quantile(quantile) as f64 / 1e3)
    }
}

/// Runs `work` on a thread for each item, all starting together, and returns the results.
pub fn run_on_threads<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let items: Vec<T> = items.into_iter().collect();
    let start = std::sync::Barrier::new(items.len());
    std::thread::scope(|scope| {
        let run = |item| {
            start.wait();
            work(item)
        };
        let threads: Vec<_> = items
            .into_iter()
            .map(|item| scope.spawn(move || run(item)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
            .collect()
    })
}
