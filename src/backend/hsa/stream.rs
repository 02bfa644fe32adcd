//! Streams on HSA, which has kernel queues and blocking copies, but no ordering between the two. As
//! on the CPU device, a stream is a worker thread that runs jobs in order. Consecutive launches are
//! submitted to the GPU together, and run back to back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::dispatch::{Dispatch, HsaKernel};
use super::queue::Queue;
use super::runtime::{Gpu, Runtime};
use super::transfer::CopyEngine;
use crate::Result;
use crate::backend::cpu::{CpuStream, StreamGroup};
use crate::backend::{Event, Grid, Kernel, Priority, Stream, downcast_object};
use crate::sys::Mutex;

pub(super) struct HsaStream {
    runtime: &'static Runtime,
    gpu: &'static Gpu,
    priority: Priority,
    stack_size: Arc<AtomicU32>,
    jobs: CpuStream,
    state: Arc<StreamState>,
}

/// The state that the stream's jobs share. It lives until the last job has run.
struct StreamState {
    copy_engine: CopyEngine,
    /// Created at the first launch, because a GPU has few queues. Lock order: `backlog`, then this.
    queue: Mutex<Option<Queue>>,
    backlog: Mutex<Backlog>,
}

#[derive(Default)]
struct Backlog {
    queue_address: Option<u64>,
    /// Identifies the current sequence of consecutive launches. Every other job increments it.
    sequence_id: u64,
    /// The launches that are not yet submitted to the GPU, each with its `sequence_id`.
    launches: VecDeque<(u64, Dispatch)>,
}

impl HsaStream {
    pub fn new(device: &super::HsaDevice, priority: Priority) -> Result<Self> {
        let (runtime, gpu) = (Runtime::get()?, device.gpu);
        Ok(Self {
            runtime,
            gpu,
            priority,
            stack_size: device.stack_size.clone(),
            state: Arc::new(StreamState {
                copy_engine: CopyEngine::new(runtime, gpu)?,
                queue: Mutex::default(),
                backlog: Mutex::default(),
            }),
            jobs: CpuStream::new(device.streams.clone())?,
        })
    }

    /// Enqueues a job. If it fails, all streams of the device stop: later jobs would use invalid
    /// data.
    fn push(&self, job: impl FnOnce(&StreamGroup) -> Result<()> + Send + 'static) -> Result<()> {
        self.gpu.check()?;
        self.jobs
            .push(move |streams| job(streams).unwrap_or_else(|error| streams.fail(error)))
    }

    /// Enqueues a job that later launches must not overtake.
    fn enqueue_barrier(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        Runtime::get()?;
        let mut backlog = self.state.backlog.lock();
        backlog.sequence_id += 1;
        enqueue()
    }

    fn enqueue_transfer(
        &self,
        work: impl FnOnce(&CopyEngine) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let state = self.state.clone();
        self.enqueue_barrier(|| self.push(move |_| work(&state.copy_engine)))
    }
}

/// The job of one launch. It also submits the launches that directly follow, so it destroys the
/// queue if it fails or is skipped: after the error, the caller may free memory that those kernels
/// use.
struct LaunchJob {
    state: Arc<StreamState>,
    sequence_id: u64,
    is_complete: bool,
}

impl LaunchJob {
    fn execute(mut self, streams: &StreamGroup) -> Result<()> {
        let StreamState { queue, backlog, .. } = &*self.state;
        let free_slot_count = queue.lock().as_ref().map_or(0, Queue::free_slot_count);
        let batch = backlog
            .lock()
            .take_launches(self.sequence_id, free_slot_count);
        if let Some(queue) = queue.lock().as_mut() {
            batch
                .into_iter()
                .try_for_each(|dispatch| queue.submit(dispatch))?;
            while !queue.wait_for_oldest()? {
                streams.check()?;
            }
        }
        self.is_complete = true;
        Ok(())
    }
}

impl Drop for LaunchJob {
    fn drop(&mut self) {
        if !self.is_complete {
            *self.state.queue.lock() = None;
        }
    }
}

impl Backlog {
    fn take_launches(&mut self, sequence_id: u64, max_count: usize) -> Vec<Dispatch> {
        let in_sequence = self
            .launches
            .iter()
            .take(max_count)
            .take_while(|next| next.0 == sequence_id);
        let taken = self.launches.drain(..in_sequence.count());
        taken.map(|(_, dispatch)| dispatch).collect()
    }
}

impl Stream for HsaStream {
    unsafe fn copy(&self, destination: u64, source: u64, size: usize) -> Result<()> {
        // SAFETY: `Stream::copy` requires both ranges to stay valid until the job has run.
        self.enqueue_transfer(move |copy_engine| unsafe {
            copy_engine.copy(destination, source, size)
        })
    }

    unsafe fn fill(&self, destination: u64, byte: u8, size: usize) -> Result<()> {
        // SAFETY: `Stream::fill` requires the range to stay writable until the job has run.
        self.enqueue_transfer(move |copy_engine| unsafe {
            copy_engine.fill(destination, byte, size)
        })
    }

    unsafe fn launch(&self, kernel: &dyn Kernel, grid: Grid, arguments: &[&[u8]]) -> Result<()> {
        Runtime::get()?;
        let kernel = downcast_object::<HsaKernel>(kernel)?;
        let mut backlog = self.state.backlog.lock();
        let queue = match backlog.queue_address {
            Some(address) => address,
            None => {
                let queue = Queue::new(self.runtime, self.gpu, self.priority)?;
                *backlog
                    .queue_address
                    .insert(self.state.queue.lock().insert(queue).address())
            }
        };
        let dispatch = kernel.prepare_dispatch(
            self.gpu,
            queue,
            self.stack_size.load(Relaxed),
            grid,
            arguments,
        )?;
        let sequence_id = backlog.sequence_id;
        let job = LaunchJob {
            state: self.state.clone(),
            sequence_id,
            is_complete: false,
        };
        self.push(|streams| job.execute(streams))?;
        backlog.launches.push_back((sequence_id, dispatch));
        Ok(())
    }

    fn record(&self, event: &dyn Event) -> Result<()> {
        self.jobs.record(event)
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        self.enqueue_barrier(|| self.jobs.wait(event))
    }

    fn is_idle(&self) -> Result<bool> {
        self.jobs.is_idle()
    }

    fn synchronize(&self) -> Result<()> {
        self.jobs.synchronize()
    }
}
