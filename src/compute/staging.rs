//! Copies to and from pageable memory, through pinned staging buffers.
//!
//! One core copies at a fraction of PCIe bandwidth, so several threads share the chunks of a copy.
//! Each is double-buffered: the CPU accesses one half while the copy engine accesses the other.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{io, mem, thread};

use crossbeam_epoch::{Collector, default_collector};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::backend::{Event, Stream};
use crate::error::require;
use crate::sys::{ForkAwareOnce, Mutex, spawn_unpinned};
use crate::{Buffer, CpuMap, Device, Error, Result};

const MAX_THREAD_COUNT: usize = 32;
const DEFAULT_THREAD_COUNT: usize = 12;

/// Large chunks amortize driver calls. A short copy needs small chunks to be pipelined at all.
const MAX_CHUNK_SIZE: usize = 1 << 20;
const MIN_CHUNK_SIZE: usize = 256 << 10;

fn choose_chunk_size(size: usize) -> usize {
    (size / 16)
        .next_power_of_two()
        .clamp(MIN_CHUNK_SIZE, MAX_CHUNK_SIZE)
}

/// The smallest share of a copy that justifies waking a thread.
const MIN_BYTES_PER_THREAD: usize = 2 << 20;

/// A device's staging buffers and copy threads, which are created on first use.
#[derive(Default)]
pub(super) struct Staging {
    buffers: Mutex<Vec<StagingBuffer>>,
    thread_pool: Mutex<CopyThreadPool>,
}

#[derive(Default)]
struct CopyThreadPool {
    /// Includes the calling thread.
    thread_count: Option<usize>,
    workers: Option<Arc<ThreadPool>>,
}

impl Staging {
    pub fn set_thread_count(&self, thread_count: usize) -> Result<()> {
        require!(
            (1..=MAX_THREAD_COUNT).contains(&thread_count),
            "threads={thread_count} is out of range: a copy uses 1 to {MAX_THREAD_COUNT} threads"
        );
        *self.thread_pool.lock() = CopyThreadPool {
            thread_count: Some(thread_count),
            workers: None,
        };
        Ok(())
    }

    /// Releases the staging buffers and threads that no copy is using.
    pub fn trim(&self) {
        drop(mem::take(&mut *self.buffers.lock()));
        self.thread_pool.lock().workers = None;
    }

    /// Returns `None` if the calling thread must copy alone.
    fn get_workers(&self) -> Option<Arc<ThreadPool>> {
        // Rayon's work queues initialize this global with a `Once`. A child that was forked during
        // the initialization would block on it forever.
        static EPOCH_COLLECTOR: ForkAwareOnce<&Collector> = ForkAwareOnce::new();
        EPOCH_COLLECTOR
            .get_or_try_init(|| Ok(default_collector()))
            .ok()?;
        let get_core_count = || thread::available_parallelism().map_or(1, usize::from);
        let mut pool = self.thread_pool.lock();
        let thread_count = *pool
            .thread_count
            .get_or_insert_with(|| get_core_count().min(DEFAULT_THREAD_COUNT));
        if pool.workers.is_none() && thread_count > 1 {
            let builder = ThreadPoolBuilder::new()
                .num_threads(thread_count - 1)
                .spawn_handler(|thread| {
                    let spawned = spawn_unpinned("gpudev-copy", || thread.run());
                    spawned.map(drop).map_err(io::Error::other)
                });
            pool.workers = builder.build().ok().map(Arc::new);
        }
        pool.workers.clone()
    }
}

/// # Safety
/// The device can write `from.len()` bytes at `to`.
pub(super) unsafe fn upload(device: &Device, to: u64, from: &[u8]) -> Result<()> {
    let chunk_size = choose_chunk_size(from.len());
    let chunks = Mutex::new((to..).step_by(chunk_size).zip(from.chunks(chunk_size)));
    // SAFETY: each chunk is within the range at `to` that `# Safety` requires to be writable.
    run_parallel_copy(device, from.len(), |buffer, stream| unsafe {
        buffer.upload(stream, || chunks.lock().next())
    })
}

/// # Safety
/// The device can read `to.len()` bytes at `from`.
pub(super) unsafe fn download(device: &Device, from: u64, to: &mut [u8]) -> Result<()> {
    let (size, chunk_size) = (to.len(), choose_chunk_size(to.len()));
    let chunks = Mutex::new((from..).step_by(chunk_size).zip(to.chunks_mut(chunk_size)));
    // SAFETY: each chunk is within the range at `from` that `# Safety` requires to be readable.
    run_parallel_copy(device, size, |buffer, stream| unsafe {
        buffer.download(stream, || chunks.lock().next())
    })
}

/// Runs `copy_chunks` on a number of threads that depends on `size`. Each thread has a staging
/// buffer and a stream.
fn run_parallel_copy(
    device: &Device,
    size: usize,
    copy_chunks: impl Fn(&StagingBuffer, &dyn Stream) -> Result<()> + Sync,
) -> Result<()> {
    let resources = device.compute_resources()?;
    let staging = &resources.staging;
    let copy_on_this_thread = || {
        let spare = staging.buffers.lock().pop();
        let buffer = spare.map_or_else(|| StagingBuffer::new(device), Ok)?;
        // With one shared stream, the copy engine would idle between copies.
        let stream = resources.take_stream()?;
        // After an error a copy may still be running, so the buffer must be quarantined.
        copy_chunks(&buffer, &*stream)
            .inspect_err(|_| buffer.memory.block().mark_address_escaped())?;
        resources.put_stream(stream);
        let mut buffers = staging.buffers.lock();
        if buffers.len() < MAX_THREAD_COUNT {
            buffers.push(buffer);
        }
        Ok::<_, Error>(())
    };
    let first_error = Mutex::new(None);
    let run_task = || {
        if let Err(error) = copy_on_this_thread() {
            first_error.lock().get_or_insert(error);
        }
    };
    let max_worker_count = (size / MIN_BYTES_PER_THREAD).saturating_sub(1);
    match (max_worker_count > 0)
        .then(|| staging.get_workers())
        .flatten()
    {
        Some(workers) => workers.in_place_scope(|scope| {
            for _ in 0..max_worker_count.min(workers.current_num_threads()) {
                scope.spawn(|_| run_task());
            }
            run_task();
        }),
        None => run_task(),
    }
    first_error.into_inner().map_or(Ok(()), Err)
}

/// One thread's double buffer.
struct StagingBuffer {
    memory: Buffer,
    map: CpuMap,
    /// For each half, the event recorded after its latest copy.
    copy_events: [Box<dyn Event>; 2],
}

impl StagingBuffer {
    fn new(device: &Device) -> Result<Self> {
        let (memory, backend) = (device.alloc_host(2 * MAX_CHUNK_SIZE)?, device.backend()?);
        Ok(Self {
            map: memory.map()?,
            memory,
            copy_events: [backend.create_event()?, backend.create_event()?],
        })
    }

    fn get_half_address(&self, half: usize) -> u64 {
        self.memory.block().address() + (half * MAX_CHUNK_SIZE) as u64
    }

    /// # Safety
    /// The device can write each chunk at its address.
    unsafe fn upload<'a>(
        &self,
        stream: &dyn Stream,
        next_chunk: impl Fn() -> Option<(u64, &'a [u8])>,
    ) -> Result<()> {
        let mut chunk_count = 0;
        while let Some((to, bytes)) = next_chunk() {
            let half = chunk_count % 2;
            if chunk_count >= 2 {
                self.copy_events[half].synchronize()?;
            }
            self.map.write(half * MAX_CHUNK_SIZE, bytes)?;
            // SAFETY: `to` is writable, as `# Safety` requires, and this half is not reused before
            // its event completes.
            unsafe { stream.copy(to, self.get_half_address(half), bytes.len()) }?;
            stream.record(&*self.copy_events[half])?;
            chunk_count += 1;
        }
        self.copy_events[(chunk_count + 1) % 2].synchronize()
    }

    /// # Safety
    /// The device can read each chunk at its address.
    unsafe fn download<'a>(
        &self,
        stream: &dyn Stream,
        next_chunk: impl Fn() -> Option<(u64, &'a mut [u8])>,
    ) -> Result<()> {
        let (mut half, mut in_flight) = (0, None);
        loop {
            let next = next_chunk();
            if let Some((from, bytes)) = &next {
                // SAFETY: `from` is readable, as `# Safety` requires, and the previous chunk in this
                // half has been copied out.
                unsafe { stream.copy(self.get_half_address(half), *from, bytes.len()) }?;
                stream.record(&*self.copy_events[half])?;
            }
            half ^= 1;
            if let Some((_, bytes)) = mem::replace(&mut in_flight, next) {
                self.copy_events[half].synchronize()?;
                self.map.read(half * MAX_CHUNK_SIZE, bytes)?;
            }
            if in_flight.is_none() {
                return Ok(());
            }
        }
    }
}
