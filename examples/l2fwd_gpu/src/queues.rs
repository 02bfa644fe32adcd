//! Runs each queue on a thread, and monitors the duration, signals and link state.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use indicatif::ProgressBar;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::capture::CutOff;
use crate::forward::{ForwardConfig, Port, RingHalves, STALL_TIMEOUT, forward_packets};
use crate::item::Item;
use crate::live::Link;
use crate::options::Options;
use crate::report::{self, print_message};
use crate::stats::{QueueStats, SharedStats, Totals};
use crate::timer::ActiveTimer;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Ctrl-C signals the whole pipeline, so the input's writer gets this long to flush and exit.
const PIPE_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// A signal within this time of the first is a duplicate, such as `timeout` and `sudo` send.
const SIGNAL_DEBOUNCE: Duration = Duration::from_secs(1);

/// A ring and its port, ready to run.
pub struct Queue(Box<QueueTask>);

type QueueTask = dyn FnOnce(ForwardConfig, &AtomicBool, &SharedStats) -> Result<()> + Send;

impl Queue {
    pub fn new<T: Item>(mut ring: RingHalves<T>, port: impl Port<T>) -> Self {
        Self(Box::new(move |config, stop, shared_stats| {
            // The port is leaked unless the ring drains, because the device may still access its memory.
            let mut port = ManuallyDrop::new(port);
            let mut stats = QueueStats::start(shared_stats);
            let drain_result = forward_packets(&mut *port, &mut ring, config, stop, &mut stats);
            let flush_result = port
                .flush(&mut stats.counts)
                .and(port.count_missed(&mut stats.counts));
            stats.stop_clock();
            let verify_result = drain_result
                .and_then(|()| ManuallyDrop::into_inner(port).verify(&mut stats.counts));
            stats.publish();
            verify_result.and(flush_result)
        }))
    }

    pub fn run(
        self,
        config: ForwardConfig,
        stop: &AtomicBool,
        shared_stats: &SharedStats,
    ) -> Result<()> {
        self.0(config, stop, shared_stats)
    }
}

/// How a run ended.
pub struct RunResult {
    pub totals: Totals,
    /// The first error of any queue.
    pub result: Result<()>,
    pub is_signalled: bool,
}

/// The running queues.
pub struct Queues {
    stop: Arc<AtomicBool>,
    is_signalled: Arc<AtomicBool>,
    reads_pipe: bool,
    shared_stats: Arc<SharedStats>,
    /// The result of each queue's thread.
    results: Receiver<Result<()>>,
}

impl Queues {
    pub fn start(
        queues: Vec<Queue>,
        options: &Options,
        word: u32,
        reads_pipe: bool,
    ) -> Result<Self> {
        let (result_sender, results) = mpsc::channel();
        let running = Self {
            stop: Arc::default(),
            is_signalled: Arc::default(),
            reads_pipe,
            shared_stats: Arc::default(),
            results,
        };
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, running.is_signalled.clone())?;
            if !reads_pipe {
                signal_hook::flag::register(signal, running.stop.clone())?;
            }
        }
        for (index, queue) in queues.into_iter().enumerate() {
            let config = ForwardConfig {
                burst: options.burst,
                in_flight: options.in_flight(),
                // A capture's reader applies `--packets` itself, because it also sees bypassed packets.
                max_packets: if options.input.is_some() {
                    u64::MAX
                } else {
                    options.compute_queue_packets(index)
                },
                word,
            };
            let (stop, shared_stats, result_sender) = (
                running.stop.clone(),
                running.shared_stats.clone(),
                result_sender.clone(),
            );
            let core = options.cores.get(index).copied();
            let body = move || {
                let run = || {
                    core.map_or(Ok(()), pin_to_core)
                        .and_then(|()| queue.run(config, &stop, &shared_stats))
                };
                let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
                result_sender
                    .send(result.unwrap_or_else(|_| Err(anyhow!("queue {index} panicked"))))
            };
            thread::Builder::new()
                .name(format!("queue-{index}"))
                .spawn(body)?;
        }
        Ok(running)
    }

    /// Blocks until all queues have exited.
    pub fn supervise(
        self,
        options: &Options,
        links: &mut [Link],
        progress: &ProgressBar,
    ) -> RunResult {
        // `--duration` and the status lines use wall-clock time. The timeouts use `timer`.
        let (start, mut timer) = (Instant::now(), ActiveTimer::start());
        let (mut totals, mut recent) = (Totals::default(), Totals::default());
        let (mut last_status, mut last_progress) = (Duration::ZERO, Duration::ZERO);
        let (mut result, mut first_signal_time) = (Ok(()), None::<Duration>);
        loop {
            let remaining = options
                .duration()
                .unwrap_or(Duration::MAX)
                .checked_sub(start.elapsed());
            let is_grace_expired = first_signal_time
                .is_some_and(|first| timer.read_elapsed() - first > PIPE_GRACE_PERIOD);
            if remaining.is_none() || result.is_err() || is_grace_expired {
                self.stop.store(true, Ordering::Relaxed);
            }
            let queue_result = self
                .results
                .recv_timeout(remaining.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL));
            let active_time = timer.read_elapsed();
            let is_repeated = self.is_signalled.swap(false, Ordering::Relaxed)
                && active_time - *first_signal_time.get_or_insert(active_time) > SIGNAL_DEBOUNCE;
            match queue_result {
                // The signal also terminated the pipe's writer, possibly in the middle of a record.
                Ok(Err(error))
                    if self.reads_pipe && first_signal_time.is_some() && error.is::<CutOff>() =>
                {
                    print_message(format_args!("{error:#}"));
                }
                Ok(queue_result) => result = result.and(queue_result),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            result = result.and(links.iter_mut().try_for_each(report_link_events));

            let (now, published) = (start.elapsed(), self.shared_stats.take());
            totals.add(&published);
            recent.add(&published);
            if links.is_empty() {
                report::show_progress(options, progress, &totals);
            } else if now.as_secs() > last_status.as_secs() {
                report::print_status(now, now - last_status, &std::mem::take(&mut recent));
                last_status = now;
            }

            if is_repeated {
                result = result.and(Err(anyhow!("draining was aborted by a second signal")));
                break;
            } else if first_signal_time.is_none()
                || published.counts.forwarded() + published.counts.dropped() > 0
            {
                last_progress = active_time;
            } else if active_time - last_progress > STALL_TIMEOUT + 5 * POLL_INTERVAL {
                result = result.and(Err(anyhow!("draining timed out: the output is blocked")));
                break;
            }
        }
        progress.finish_and_clear();
        RunResult {
            totals,
            result,
            is_signalled: first_signal_time.is_some(),
        }
    }
}

fn report_link_events(link: &mut Link) -> Result<()> {
    link.check()?.into_iter().for_each(print_message);
    Ok(())
}

fn pin_to_core(core: usize) -> Result<()> {
    let mut cores = CpuSet::new();
    cores.set(core)?;
    sched_setaffinity(Pid::from_raw(0), &cores)
        .with_context(|| format!("cannot pin the thread to core {core}"))
}
