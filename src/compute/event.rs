//! Events, for synchronizing with a position in a stream.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Device, Result, backend};

/// A position in a [`Stream`](super::Stream) that the CPU or another stream can wait for, like a
/// `CUevent`. It is complete until it is first recorded.
pub struct Event {
    /// Taken on drop.
    event: Option<Box<dyn backend::Event>>,
    /// Until this is set, a pooled event still refers to the work of its previous user.
    is_recorded: AtomicBool,
    device: Device,
}

impl Device {
    /// Takes an event from the device's pool.
    pub fn event(&self) -> Result<Event> {
        Ok(Event {
            event: Some(self.compute_resources()?.take_event()?),
            is_recorded: AtomicBool::new(false),
            device: self.clone(),
        })
    }
}

impl Event {
    /// The device whose streams can record it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn record_on(&self, stream: &dyn backend::Stream) -> Result<()> {
        if let Some(event) = &self.event {
            stream.record(&**event)?;
            self.is_recorded.store(true, Ordering::Release);
        }
        Ok(())
    }

    pub(super) fn get_if_recorded(&self) -> Option<&dyn backend::Event> {
        let is_recorded = self.is_recorded.load(Ordering::Acquire);
        self.event.as_deref().filter(|_| is_recorded)
    }

    /// Whether the work queued before it was last recorded has completed.
    pub fn is_complete(&self) -> Result<bool> {
        self.device.check_process()?;
        self.get_if_recorded()
            .map_or(Ok(true), |event| event.is_complete())
    }

    /// Waits until it is complete.
    pub fn synchronize(&self) -> Result<()> {
        self.device.check_process()?;
        self.get_if_recorded()
            .map_or(Ok(()), |event| event.synchronize())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let (Ok(resources), Some(event)) = (self.device.compute_resources(), self.event.take()) {
            resources.put_event(event);
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.device).finish()
    }
}
