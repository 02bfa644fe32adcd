//! Forwards Ethernet frames through a GPU. The forwarding loop is in `forward.rs`.

mod capture;
mod engine;
mod forward;
mod item;
mod live;
mod options;
mod queues;
mod region;
mod report;
mod staging;
mod stats;
#[cfg(test)]
mod tests;
mod timer;
mod traffic;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use gpudev::Device;
use indicatif::ProgressBar;

use capture::{Capture, CaptureConfig, Completion, Input, Output};
use engine::{Effect, Engine};
use forward::Port;
use live::{PacketPort, XdpPort};
use options::{Io, Options, Traffic};
use queues::{Queue, Queues, RunResult};
use report::print_message;
use stats::Counts;

fn main() -> ExitCode {
    match Options::from_command_line().and_then(|options| run(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            print_message(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    // Validate the ports and files first, because opening a GPU is slow.
    let progress = ProgressBar::hidden();
    let mut links = live::open_links(&options.iface)?;
    let input = options
        .input
        .as_deref()
        .map(|path| Input::open(path, &progress))
        .transpose()?;
    let output = options.output.as_deref().zip(input.as_ref());
    let output = output
        .map(|(path, input)| Output::open(path, input))
        .transpose()?;

    let engine = Engine::open(options)?;
    if options.host_bytes().is_some() && options.traffic != Some(Traffic::Replay) {
        print_message(
            "this source cannot write to GPU memory, so each frame is copied to the GPU and back",
        );
    }
    let reads_pipe = input.as_ref().is_some_and(Input::is_pipe);
    let mut completion = None;
    let queues = match input {
        Some(input) => {
            let (queue, capture_completion) = build_capture_queue(options, &engine, input, output)?;
            completion = Some(capture_completion);
            vec![queue]
        }
        None if links.is_empty() => build_traffic_queues(options, &engine)?,
        None => match options.io.unwrap_or(Io::Packet) {
            Io::Packet => build_live_queues(options, &engine, |device, queue_count| {
                PacketPort::open(device, &links, queue_count, engine.reads_payload)
            })?,
            io @ (Io::Xdp | Io::XdpCopy) => {
                build_live_queues(options, &engine, |device, queue_count| {
                    XdpPort::open(
                        device,
                        &links,
                        queue_count,
                        engine.may_resize(),
                        io == Io::Xdp,
                    )
                })?
            }
        },
    };

    let queues = Queues::start(queues, options, engine.word, reads_pipe)?;
    if !links.is_empty() {
        print_message(format_args!(
            "forwarding on {} through {}",
            Vec::from_iter(links.iter().map(ToString::to_string)).join(" and "),
            engine.name
        ));
    }
    let RunResult {
        totals,
        mut result,
        is_signalled,
    } = queues.supervise(options, &mut links, &progress);
    result = result.and_then(|()| check_counts(&totals.counts));
    // Live ports without a limit can only be stopped by a signal, so that is no interruption.
    let mut is_interrupted = is_signalled && (options.has_limit() || links.is_empty());
    if let Some(completion) = completion {
        is_interrupted = completion.is_interrupted(is_signalled);
        result = completion.finish(result, is_signalled);
    }
    let is_complete = result.is_ok() && !is_interrupted;
    result.and(report::print_result(
        options,
        &engine.name,
        &totals,
        is_complete,
    ))
}

fn check_counts(counts: &Counts) -> Result<()> {
    let (wrong_count, lost_count) = (counts.wrong, counts.failed() + counts.missing());
    ensure!(
        wrong_count + lost_count == 0,
        "{wrong_count} packets were wrong, and {lost_count} failed or were lost"
    );
    Ok(())
}

fn build_capture_queue(
    options: &Options,
    engine: &Engine,
    input: Input,
    output: Option<Output>,
) -> Result<(Queue, Completion)> {
    let config = CaptureConfig {
        max_packets: options.packets(),
        may_resize: engine.may_resize(),
        may_omit_packets: engine.reads_payload || options.has_limit(),
        needs_capture_info: engine.needs_capture_info,
    };
    let ring = engine.configure_ring(options).build()?;
    let (port, completion) = Capture::open(&engine.device, input, output, config)?;
    let queue = staging::build_queue(options, &engine.device, ring, port)?;
    Ok((queue, completion))
}

fn build_traffic_queues(options: &Options, engine: &Engine) -> Result<Vec<Queue>> {
    if engine.effect == Effect::Unknown {
        print_message(
            "the expected output of a --function file is unknown, so only the packet order is verified",
        );
    }
    (0..options.queues)
        .map(|queue| traffic::build_queue(options, engine, options.compute_queue_packets(queue)))
        .collect()
}

fn build_live_queues<P: Port>(
    options: &Options,
    engine: &Engine,
    open: impl FnOnce(&Device, usize) -> Result<Vec<P>>,
) -> Result<Vec<Queue>> {
    // Build the rings first, because the sockets queue frames as soon as they are open.
    // Header packing is disabled, so that the device processes frames in the socket's memory.
    let rings =
        (0..options.queues).map(|_| engine.configure_ring(options).header_bytes(None).build());
    let rings = rings.collect::<Result<Vec<_>, _>>()?;
    let queues = rings.into_iter().zip(open(&engine.device, options.queues)?);
    queues
        .map(|(ring, port)| staging::build_queue(options, &engine.device, ring, port))
        .collect()
}
