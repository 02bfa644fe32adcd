//! Text and JSON output: messages, the progress bar, status lines and the final report.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use serde_json::{Map, Value, json};

use crate::options::Options;
use crate::stats::{Counts, Totals};

/// Writes a line to standard error. Write errors are ignored, so that forwarding continues.
pub fn print_message(text: impl Display) {
    let _ = io::stderr().write_all(format!("l2fwd_gpu: {text}\n").as_bytes());
}

/// On a terminal, draws a progress bar for a file of known length, or else a spinner.
pub fn show_progress(options: &Options, bar: &ProgressBar, totals: &Totals) {
    let template = match bar.length() {
        _ if options.json => return,
        Some(_) => "{wide_bar} {percent}%, {eta} left  {msg}",
        // In a pipeline, the last command writes to the terminal.
        None if options.is_output_stdout() => return,
        None => "{spinner} {msg}",
    };
    bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
    if bar.is_hidden() {
        bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
    }
    let (mpps, gbps) = compute_rates(&totals.counts, totals.elapsed());
    let packets = HumanCount(totals.counts.forwarded());
    bar.set_message(format!("{packets} packets, {mpps:.2} Mpps, {gbps:.2} Gb/s"));
    bar.tick();
}

/// Prints the statistics of the last `interval`.
pub fn print_status(since_start: Duration, interval: Duration, recent: &Totals) {
    let (mpps, gbps) = compute_rates(&recent.counts, interval);
    let line = format!(
        "{:5.0} s  {mpps:.3} Mpps  {gbps:.3} Gb/s  {}  {}\n",
        since_start.as_secs_f64(),
        format_latency(recent),
        format_drops(&recent.counts)
    );
    let _ = io::stderr().write_all(line.as_bytes());
}

pub fn print_result(
    options: &Options,
    device: &str,
    totals: &Totals,
    is_complete: bool,
) -> Result<()> {
    let text = if options.json {
        format!("{}\n", build_json(device, totals, is_complete))
    } else {
        format_summary(device, totals)
    };
    let written = if options.is_output_stdout() {
        io::stderr().write_all(text.as_bytes())
    } else {
        io::stdout().write_all(text.as_bytes())
    };
    written.context("cannot write the report")
}

fn format_summary(device: &str, totals: &Totals) -> String {
    let counts = &totals.counts;
    let (mpps, gbps) = compute_rates(counts, totals.elapsed());
    let bypassed = match counts.bypassed {
        0 => String::new(),
        count => format!(" ({count} of an unsupported link type, copied unchanged)"),
    };
    let truncated = match counts.truncated {
        0 => String::new(),
        count => format!(" ({count} truncated to the snap length)"),
    };
    format!(
        "device {device}\n\
         received {}, forwarded {}{bypassed}{truncated}, {}, wrong {}\n\
         {mpps:.3} Mpps, {gbps:.3} Gb/s over {:.3} s\n\
         {}\n",
        counts.received,
        counts.forwarded(),
        format_drops(counts),
        counts.wrong,
        totals.elapsed().as_secs_f64(),
        format_latency(totals)
    )
}

fn build_json(device: &str, totals: &Totals, is_complete: bool) -> Value {
    let counts = &totals.counts;
    let (mpps, gbps) = compute_rates(counts, totals.elapsed());
    json!({
        "device": device,
        "complete": is_complete,
        "received": counts.received,
        "forwarded": counts.forwarded(),
        "dropped": counts.dropped(),
        "drops": build_json_object(counts.dropped_by_cause()),
        "wrong": counts.wrong,
        "bypassed": counts.bypassed,
        "truncated": counts.truncated,
        "seconds": totals.elapsed().as_secs_f64(),
        "mpps": mpps,
        "gbps": gbps,
        "latency_us": build_json_object(compute_percentiles(totals)),
    })
}

fn build_json_object<V: Into<Value>>(
    fields: impl IntoIterator<Item = (&'static str, V)>,
) -> Map<String, Value> {
    let fields = fields.into_iter();
    fields
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Returns the forwarding rate in Mpps and Gb/s.
fn compute_rates(counts: &Counts, elapsed: Duration) -> (f64, f64) {
    let nanoseconds = elapsed.as_nanos().max(1) as f64;
    (
        counts.forwarded() as f64 * 1e3 / nanoseconds,
        counts.forwarded_bytes() as f64 * 8.0 / nanoseconds,
    )
}

/// Returns the latency percentiles in microseconds.
fn compute_percentiles(totals: &Totals) -> [(&'static str, f64); 4] {
    [("p50", 0.5), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)].map(|(name, quantile)| {
        (
            name,
            totals.latency.value_at_quantile(quantile) as f64 / 1e3,
        )
    })
}

fn format_latency(totals: &Totals) -> String {
    if totals.latency.is_empty() {
        return "latency -".into();
    }
    let parts = compute_percentiles(totals).map(|(name, time)| format!("{name} {time:.1}"));
    format!("latency {} us", parts.join(", "))
}

fn format_drops(counts: &Counts) -> String {
    let causes = counts.dropped_by_cause().filter(|(_, count)| *count > 0);
    let causes: Vec<_> = causes
        .map(|(name, count)| format!("{name} {count}"))
        .collect();
    match counts.dropped() {
        0 => "dropped 0".into(),
        total => format!("dropped {total} ({})", causes.join(", ")),
    }
}
