//! The scheduler: one thread for each device, which launches the serve kernels of its rings,
//! renews their leases, parks idle rings and wakes waiting consumers.

mod launch_queue;
mod notification;
mod parking;
mod scaling;
mod scratch;
mod service;

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use self::service::Service;
use super::Mode;
use super::function::LoadedCode;
use super::launcher::Launcher;
use super::plan::LaunchPlan;
use super::shared::SharedRing;
use crate::backend::{Backend, ExecutionModel};
use crate::device::Layer;
use crate::sys::{Mutex, spawn_unpinned};
use crate::{Device, Error, Result};

/// The ring layer's state for one device.
pub(super) struct Scheduler {
    pub plan: LaunchPlan,
    /// The library's own functions, keyed by their PTX.
    pub function_cache: Mutex<HashMap<&'static str, LoadedCode>>,
    backend: Arc<dyn Backend>,
    pending: Arc<Mutex<PendingRings>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// The only state that the scheduler thread shares under a lock. The thread never holds that lock
/// during a driver call.
#[derive(Default)]
struct PendingRings {
    added: Vec<(Arc<SharedRing>, Arc<Launcher>, Mode)>,
    /// The number of rings that have not halted, including those in `added`.
    ring_count: usize,
    is_shutting_down: bool,
}

/// The inputs to one iteration of the scheduler loop.
struct Iteration<'a> {
    backend: &'a dyn Backend,
    plan: &'a LaunchPlan,
    /// The number of rings on the device that are not parked.
    active_ring_count: usize,
    now: Instant,
}

impl Device {
    pub(super) fn get_scheduler(&self) -> Result<&Scheduler> {
        self.get_or_create_scheduler(LaunchPlan::new)
    }

    pub(super) fn get_or_create_scheduler(
        &self,
        make_plan: impl FnOnce(ExecutionModel) -> LaunchPlan,
    ) -> Result<&Scheduler> {
        self.get_layer(Layer::Rings, |backend| Scheduler {
            plan: make_plan(backend.execution_model()),
            function_cache: Mutex::default(),
            backend: backend.clone(),
            pending: Arc::default(),
            thread: Mutex::default(),
        })
    }
}

impl Scheduler {
    pub fn get_or_spawn_thread(&self) -> Result<Thread> {
        let mut thread = self.thread.lock();
        if let Some(thread) = &*thread {
            return Ok(thread.thread().clone());
        }
        let (backend, plan, pending) = (self.backend.clone(), self.plan, self.pending.clone());
        let handle = spawn_unpinned("gpudev-lease", move || {
            run_scheduler(&*backend, &plan, &pending)
        })?;
        Ok(thread.insert(handle).thread().clone())
    }

    pub fn add_ring(
        &self,
        ring: Arc<SharedRing>,
        launcher: Arc<Launcher>,
        mode: Mode,
    ) -> Result<()> {
        let thread = ring.status.scheduler_thread.clone();
        let mut pending = self.pending.lock();
        if pending.ring_count >= self.plan.max_rings {
            return Err(Error::Exhausted(format!(
                "ring limit reached on {}: max_rings={}",
                self.backend.info().name,
                self.plan.max_rings
            )));
        }
        pending.ring_count += 1;
        pending.added.push((ring, launcher, mode));
        thread.unpark();
        Ok(())
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        let mut pending = self.pending.lock();
        pending.is_shutting_down = true;
        // If a function has not returned, the thread is detached and keeps that ring's memory.
        let will_exit = pending.ring_count == 0;
        drop(pending);
        if let Some(thread) = self.thread.get_mut().take() {
            thread.thread().unpark();
            if will_exit {
                let _ = thread.join();
            }
        }
    }
}

fn run_scheduler(backend: &dyn Backend, plan: &LaunchPlan, pending: &Mutex<PendingRings>) {
    // The default timer slack of 50 µs is longer than the shortest sleep.
    let _ = nix::sys::prctl::set_timerslack(1000);
    let mut services: Vec<Service> = Vec::new();
    loop {
        let mut guard = pending.lock();
        if guard.is_shutting_down && guard.ring_count == 0 {
            return;
        }
        let added = mem::take(&mut guard.added);
        drop(guard);

        let now = Instant::now();
        for (ring, launcher, mode) in added {
            match services.iter_mut().find(|service| service.uses(&launcher)) {
                Some(service) => service.add_ring(ring, now),
                None => services.push(Service::new(launcher, mode, ring, now)),
            }
        }
        let iteration = Iteration {
            backend,
            plan,
            active_ring_count: services
                .iter_mut()
                .map(|service| service.update_parking(now))
                .sum(),
            now,
        };
        let mut halted = Vec::new();
        let timeout: Option<Duration> = services
            .iter_mut()
            .map(|service| service.poll_launches(&iteration, &mut halted))
            .min();
        services.retain(Service::has_rings);

        // This thread has dropped its references by now, so a ring's owner is the one to free it.
        pending.lock().ring_count -= halted.len();
        for status in &halted {
            status.is_halted.store(true, SeqCst);
            status.signal_eventfd();
        }
        match timeout {
            _ if !halted.is_empty() => {}
            Some(timeout) => thread::park_timeout(timeout),
            None => thread::park(),
        }
    }
}
