//! The CPU device's streams, events and kernels.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, MutexGuard, OnceLock, PoisonError, Weak};
use std::{ptr, thread};

use crate::backend::{Event, Grid, HostKernel, Kernel, Leases, Module, Stream, downcast_object};
use crate::sys::Mutex;
use crate::sys::{Process, spawn_unpinned};
use crate::{Error, Result};

/// The maximum number of blocks of a launch that run concurrently.
pub(crate) const RESIDENT_BLOCKS: u32 = 64;

type Job = Box<dyn FnOnce(&StreamGroup) + Send>;

/// The state that all streams of a device share.
pub(crate) struct StreamGroup {
    pub leases: Arc<Leases>,
    process: Process,
    queues: Mutex<Vec<Weak<Queue>>>,
    fault: OnceLock<Error>,
}

impl StreamGroup {
    pub fn new() -> Self {
        Self {
            leases: Arc::default(),
            process: Process::current(),
            queues: Mutex::default(),
            fault: OnceLock::new(),
        }
    }

    /// Faults the device: jobs that have not started are skipped.
    pub fn fail(&self, error: Error) {
        let _ = self.fault.set(error);
    }

    pub fn check(&self) -> Result<()> {
        self.process.check()?;
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    pub fn record_all_streams(self: &Arc<Self>) -> Result<CpuEvent> {
        self.process.check()?;
        let positions = self
            .queues
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .map(|queue| queue.get_tail_position())
            .collect();
        Ok(CpuEvent {
            positions: Mutex::new(positions),
            streams: self.clone(),
        })
    }

    pub fn synchronize(self: &Arc<Self>) -> Result<()> {
        self.process.check()?;
        let _preemption = self.leases.request_preemption();
        self.record_all_streams()?.synchronize()
    }

    fn run_or_fault(&self, work: impl FnOnce()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            self.fail(Error::Faulted(format!(
                "panic: {}",
                text.unwrap_or("no message")
            )));
        }
    }
}

/// A stream's job queue, which one worker thread drains.
#[derive(Default)]
struct Queue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    jobs: VecDeque<Job>,
    queued_count: u64,
    finished_count: u64,
    is_closed: bool,
}

impl Queue {
    fn wait_until(&self, predicate: impl Fn(&QueueState) -> bool) -> MutexGuard<'_, QueueState> {
        let state = self
            .changed
            .wait_while(self.state.lock(), |state| !predicate(state));
        state.unwrap_or_else(PoisonError::into_inner)
    }

    fn get_tail_position(self: Arc<Self>) -> QueuePosition {
        let job_count = self.state.lock().queued_count;
        QueuePosition {
            queue: self,
            job_count,
        }
    }

    fn run_worker(&self, streams: &StreamGroup) {
        let has_work_or_is_closed = |state: &QueueState| state.is_closed || !state.jobs.is_empty();
        loop {
            let Some(job) = self.wait_until(has_work_or_is_closed).jobs.pop_front() else {
                return;
            };
            if streams.fault.get().is_none() {
                job(streams);
            } else {
                // Dropping an HSA launch stops its queue, which must precede the job's completion.
                drop(job);
            }
            self.state.lock().finished_count += 1;
            self.changed.notify_all();
        }
    }
}

/// The position after the first `job_count` jobs of a queue.
#[derive(Clone)]
struct QueuePosition {
    queue: Arc<Queue>,
    job_count: u64,
}

impl QueuePosition {
    fn is_reached(&self) -> bool {
        self.queue.state.lock().finished_count >= self.job_count
    }

    fn wait(&self) {
        drop(
            self.queue
                .wait_until(|state| state.finished_count >= self.job_count),
        );
    }
}

pub(crate) struct CpuEvent {
    positions: Mutex<Vec<QueuePosition>>,
    streams: Arc<StreamGroup>,
}

impl CpuEvent {
    pub fn new(streams: Arc<StreamGroup>) -> Self {
        Self {
            positions: Mutex::default(),
            streams,
        }
    }
}

// A fault is reported only after the work has ended: unlike warps, the other threads keep running.
impl Event for CpuEvent {
    fn is_complete(&self) -> Result<bool> {
        self.streams.process.check()?;
        if !self.positions.lock().iter().all(QueuePosition::is_reached) {
            return Ok(false);
        }
        self.streams.check().map(|()| true)
    }

    fn synchronize(&self) -> Result<()> {
        self.streams.process.check()?;
        let positions = self.positions.lock().clone();
        positions.iter().for_each(QueuePosition::wait);
        self.streams.check()
    }
}

pub(crate) struct CpuStream {
    queue: Arc<Queue>,
    streams: Arc<StreamGroup>,
}

impl CpuStream {
    pub fn new(streams: Arc<StreamGroup>) -> Result<Self> {
        streams.check()?;
        let queue = Arc::<Queue>::default();
        let worker = (queue.clone(), streams.clone());
        spawn_unpinned("gpudev-cpu", move || worker.0.run_worker(&worker.1))?;
        let mut queues = streams.queues.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        drop(queues);
        Ok(Self { queue, streams })
    }

    pub fn push(&self, job: impl FnOnce(&StreamGroup) + Send + 'static) -> Result<()> {
        self.streams.check()?;
        let mut state = self.queue.state.lock();
        state.jobs.push_back(Box::new(job));
        state.queued_count += 1;
        self.queue.changed.notify_all();
        Ok(())
    }

    fn record_new_event(&self) -> Result<CpuEvent> {
        let event = CpuEvent::new(self.streams.clone());
        self.record(&event)?;
        Ok(event)
    }
}

impl Stream for CpuStream {
    unsafe fn copy(&self, destination: u64, source: u64, size: usize) -> Result<()> {
        // SAFETY: `Stream::copy` requires both ranges to stay valid until the job has run.
        self.push(move |_| unsafe { ptr::copy(source as *const u8, destination as *mut u8, size) })
    }

    unsafe fn fill(&self, destination: u64, byte: u8, size: usize) -> Result<()> {
        // SAFETY: `Stream::fill` requires the range to stay writable until the job has run.
        self.push(move |_| unsafe { ptr::write_bytes(destination as *mut u8, byte, size) })
    }

    unsafe fn launch(&self, kernel: &dyn Kernel, grid: Grid, arguments: &[&[u8]]) -> Result<()> {
        let kernel = downcast_object::<CpuKernel>(kernel)?.clone();
        let arguments: Vec<Vec<u8>> = arguments.iter().map(|argument| argument.to_vec()).collect();
        self.push(move |streams| kernel.run(streams, grid.blocks[0], &arguments))
    }

    unsafe fn write_word(&self, address: u64, value: u32) -> Result<()> {
        self.push(move |_| {
            // SAFETY: `Stream::write_word` requires `address` to be an aligned `u32` that stays
            // writable until the job has run.
            unsafe { AtomicU32::from_ptr(address as *mut u32) }.store(value, Ordering::Release)
        })
    }

    fn record(&self, event: &dyn Event) -> Result<()> {
        self.streams.process.check()?;
        *downcast_object::<CpuEvent>(event)?.positions.lock() =
            vec![self.queue.clone().get_tail_position()];
        Ok(())
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        self.streams.check()?;
        let positions = downcast_object::<CpuEvent>(event)?.positions.lock().clone();
        self.push(move |_| positions.iter().for_each(QueuePosition::wait))
    }

    fn is_idle(&self) -> Result<bool> {
        self.record_new_event()?.is_complete()
    }

    fn synchronize(&self) -> Result<()> {
        self.record_new_event()?.synchronize()
    }
}

impl Drop for CpuStream {
    fn drop(&mut self) {
        if self.streams.process.is_current() {
            self.queue.state.lock().is_closed = true;
            self.queue.changed.notify_all();
        }
    }
}

#[derive(Clone)]
pub(super) struct CpuKernel(pub HostKernel);

impl CpuKernel {
    fn run(&self, streams: &StreamGroup, blocks: u32, arguments: &[Vec<u8>]) {
        let next_block = AtomicU64::new(0);
        let work = || {
            streams.run_or_fault(|| {
                while let block = next_block.fetch_add(1, Ordering::Relaxed)
                    && block < blocks.into()
                {
                    (self.0)(block as u32, arguments);
                }
            });
        };
        thread::scope(|scope| {
            for _ in 1..blocks.min(RESIDENT_BLOCKS) {
                // If a spawn fails, the remaining threads run the blocks in turn.
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
    }
}

impl Module for CpuKernel {
    fn kernel(&self, _name: &str) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(self.clone()))
    }

    fn global(&self, name: &str) -> Result<(u64, usize)> {
        Err(Error::NotFound(format!(
            "global {name:?} not found: kernels of the CPU device have no globals"
        )))
    }
}

impl Kernel for CpuKernel {
    fn max_threads(&self) -> u32 {
        1024
    }
}
