//! Per-device pools of streams and events, and the incomplete work of dropped streams.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;

use super::module::LoadedModule;
use super::staging::Staging;
use super::tracked_stream::{Checkpoint, TrackedStream};
use crate::backend::{self, Backend, Priority};
use crate::device::Layer;
use crate::memory::Shrinker;
use crate::sys::{Backoff, Mutex, RwLock};
use crate::{Device, Result};

const MAX_SPARE_STREAMS: usize = 32;
const MAX_SPARE_EVENTS: usize = 256;

/// How long closing a device waits for queued work before leaking that work's memory.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The per-device state of the compute layer.
pub(super) struct Resources {
    spare_streams: ArrayQueue<Box<dyn backend::Stream>>,
    spare_events: ArrayQueue<Box<dyn backend::Event>>,
    pub staging: Staging,
    pub module_cache: Mutex<BTreeMap<&'static str, Arc<LoadedModule>>>,
    /// Cleared when mapping device memory first fails.
    pub can_map: AtomicBool,
    live_streams: Mutex<Vec<Weak<TrackedStream>>>,
    detached_work: Mutex<Vec<DetachedStreamWork>>,
    /// A backend's address identifies its context. The `Weak` prevents reuse of that address.
    peers: RwLock<Vec<Weak<dyn Backend>>>,
    backend: Arc<dyn Backend>,
}

/// The incomplete work of a dropped stream.
pub(super) struct DetachedStreamWork {
    pub checkpoint: Checkpoint,
    /// Reused after the work completes. It is `None` if the stream was borrowed.
    pub stream: Option<Box<dyn backend::Stream>>,
}

impl Resources {
    pub fn take_stream(&self) -> Result<Box<dyn backend::Stream>> {
        self.release_detached_work();
        let spare = self.spare_streams.pop();
        spare.map_or_else(|| self.backend.create_stream(Priority::Normal), Ok)
    }

    /// `stream` must be idle. It is destroyed if the pool is full.
    pub fn put_stream(&self, stream: Box<dyn backend::Stream>) {
        let _ = self.spare_streams.push(stream);
    }

    /// The event may still refer to the work of its previous user.
    pub fn take_event(&self) -> Result<Box<dyn backend::Event>> {
        let spare = self.spare_events.pop();
        spare.map_or_else(|| self.backend.create_event(), Ok)
    }

    /// `event` is destroyed if the pool is full.
    pub fn put_event(&self, event: Box<dyn backend::Event>) {
        let _ = self.spare_events.push(event);
    }

    pub fn add_live_stream(&self, stream: &Arc<TrackedStream>) {
        let mut streams = self.live_streams.lock();
        if streams.len() == streams.capacity() {
            streams.retain(|stream| stream.strong_count() > 0);
        }
        streams.push(Arc::downgrade(stream));
    }

    pub fn add_detached_work(&self, work: DetachedStreamWork) {
        self.release_detached_work();
        self.detached_work.lock().push(work);
    }

    /// Releases the detached work that has completed. Returns whether any remains.
    pub fn release_detached_work(&self) -> bool {
        let mut detached_work = self.detached_work.lock();
        let completed: Vec<_> = detached_work
            .extract_if(.., |work| work.checkpoint.is_complete())
            .collect();
        let has_remaining_work = !detached_work.is_empty();
        drop(detached_work);
        for DetachedStreamWork { checkpoint, stream } in completed {
            checkpoint.release(self);
            if let Some(stream) = stream {
                self.put_stream(stream);
            }
        }
        has_remaining_work
    }

    /// The total size of the staging buffers that the work of dropped streams retains.
    pub fn count_detached_staging_bytes(&self) -> usize {
        let detached_work = self.detached_work.lock();
        detached_work
            .iter()
            .map(|work| work.checkpoint.staging_bytes)
            .sum()
    }

    /// Releases the buffers of completed work on all streams. Returns whether incomplete work
    /// still retains a buffer that its owner has dropped.
    fn release_completed_work(&self) -> bool {
        let streams = self.live_streams.lock().clone();
        let mut has_dropped_buffers = false;
        for stream in streams.iter().filter_map(Weak::upgrade) {
            stream.release_completed_blocks(self);
            has_dropped_buffers |= stream.has_dropped_buffers();
        }
        self.release_detached_work();
        let detached_work = self.detached_work.lock();
        has_dropped_buffers
            || detached_work
                .iter()
                .any(|work| work.checkpoint.has_dropped_buffers())
    }

    pub fn has_peer(&self, context: usize) -> bool {
        let peers = self.peers.read();
        peers.iter().any(|peer| peer.as_ptr().addr() == context)
    }
}

impl Shrinker for Resources {
    fn release_buffers(&self, timeout: Duration) {
        self.staging.trim();
        let mut backoff = Backoff::new(timeout);
        while self.release_completed_work() && backoff.pause() {}
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        let mut backoff = Backoff::new(CLOSE_TIMEOUT);
        while self.release_detached_work() {
            if !backoff.pause() {
                tracing::warn!(
                    "leaking the buffers of work that did not complete before its device closed"
                );
                mem::forget(mem::take(self.detached_work.get_mut()));
            }
        }
    }
}

impl Device {
    #[inline]
    pub(super) fn compute_resources(&self) -> Result<&Resources> {
        let resources = self.get_layer(Layer::Compute, |backend| {
            let resources = Arc::new(Resources {
                spare_streams: ArrayQueue::new(MAX_SPARE_STREAMS),
                spare_events: ArrayQueue::new(MAX_SPARE_EVENTS),
                staging: Staging::default(),
                module_cache: Mutex::default(),
                can_map: true.into(),
                live_streams: Mutex::default(),
                detached_work: Mutex::default(),
                peers: RwLock::default(),
                backend: backend.clone(),
            });
            self.set_shrinker(Arc::<Resources>::downgrade(&resources));
            resources
        })?;
        Ok(resources)
    }

    /// Lets this device's copies and kernels access `peer`'s device memory. It succeeds if they
    /// already can, and fails with [`Unsupported`](crate::Error::Unsupported) if there is no
    /// peer-to-peer path between the two devices.
    pub fn enable_peer(&self, peer: &Self) -> Result<()> {
        let resources = self.compute_resources()?;
        if !resources.has_peer(peer.owner()?.context) {
            if self.info().backend != peer.info().backend {
                return Err(backend::unsupported(
                    "peer access to a device of another backend",
                ));
            }
            resources.backend.enable_peer(&**peer.backend()?)?;
            let mut peers = resources.peers.write();
            peers.retain(|peer| peer.strong_count() > 0);
            peers.push(Arc::downgrade(peer.backend()?));
        }
        Ok(())
    }
}
