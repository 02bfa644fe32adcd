//! Detects a lost carrier on the send path. Without a carrier, the kernel's `noop` queueing
//! discipline discards frames and reports success, and a zero-copy driver discards or holds them.

use std::time::{Duration, Instant};

use super::link::{InterfaceName, Link, State};
use crate::stats::DropCause;

/// How long a result of "up" is trusted.
const MAX_RESULT_AGE: Duration = Duration::from_millis(1);

pub struct CarrierMonitor {
    link: Link,
    /// Cached, because the ioctl takes a name and the lookup would double its cost.
    name: InterfaceName,
    /// When the port was last seen up. `None` during an outage.
    last_up: Option<Instant>,
}

impl CarrierMonitor {
    pub fn new(link: &Link) -> Self {
        Self {
            link: link.clone(),
            name: InterfaceName::default(),
            last_up: None,
        }
    }

    /// Call before a send. Returns the reason if the port cannot send.
    #[inline]
    pub fn get_outage(&mut self) -> Option<DropCause> {
        match self.last_up {
            Some(time) if time.elapsed() < MAX_RESULT_AGE => None,
            _ => self.query_outage(),
        }
    }

    /// Call after the kernel has accepted `frame_count` frames. Returns how many of them it
    /// discarded because the carrier was lost during the send.
    #[inline]
    pub fn count_discarded(&mut self, frame_count: u64) -> u64 {
        if self.link.get_state_by_name(self.name) == Ok(State::Up) {
            self.last_up = Some(Instant::now());
            return 0;
        }
        match self.query_outage() {
            Some(_) => self.link.claim_tx_drops(frame_count),
            None => 0,
        }
    }

    fn query_outage(&mut self) -> Option<DropCause> {
        self.name = self.link.get_current_name().unwrap_or_default();
        let was_up = self.last_up.take().is_some();
        match self.link.get_state_by_name(self.name) {
            Ok(State::Up) => {
                // The port reports "up" before its queueing discipline is back. This waits for it.
                if !was_up {
                    let _ = self.link.update_statistics();
                }
                self.last_up = Some(Instant::now());
                None
            }
            Ok(State::NoCarrier) => Some(DropCause::KernelSend),
            Ok(State::Down) | Err(_) => Some(DropCause::PortDown),
        }
    }
}
