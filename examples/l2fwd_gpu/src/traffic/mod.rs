//! Built-in UDP traffic, which verifies the output of the packet function.

mod fresh;
mod replay;
mod slots;

use anyhow::Result;

use fresh::Fresh;
use replay::Replay;
pub use slots::SPARE_SLOTS;

use crate::engine::Engine;
use crate::forward::RingHalves;
use crate::item::Item;
use crate::options::{Options, Traffic};
use crate::queues::Queue;
use crate::staging;

/// Builds one queue. It uses `Frame` descriptors unless the options require `Packet`s.
pub fn build_queue(options: &Options, engine: &Engine, max_packets: u64) -> Result<Queue> {
    if options.traffic != Some(Traffic::Replay) && options.host_bytes().is_some() {
        let ring = engine.configure_ring(options).build()?;
        let port = Fresh::new(options, engine, ring.0.monitor(), max_packets)?;
        return staging::build_queue(options, &engine.device, ring, port);
    }
    let room = slots::compute_layout(options.size).to_room(options.size);
    match room.filter(|_| engine.word == 0 && options.split.is_none()) {
        Some(room) => {
            // SAFETY: every slot has this headroom and capacity, and is not accessed while in flight.
            #[allow(unsafe_code)]
            let ring = unsafe { engine.configure_ring(options).build_for_frames(room) }?;
            build_in_place_queue(options, engine, ring, max_packets)
        }
        None => build_in_place_queue(
            options,
            engine,
            engine.configure_ring(options).build()?,
            max_packets,
        ),
    }
}

pub fn build_in_place_queue<T: Item>(
    options: &Options,
    engine: &Engine,
    ring: RingHalves<T>,
    max_packets: u64,
) -> Result<Queue> {
    let monitor = ring.0.monitor();
    Ok(match options.traffic.unwrap_or(Traffic::Fresh) {
        Traffic::Fresh => Queue::new(ring, Fresh::new(options, engine, monitor, max_packets)?),
        Traffic::Replay => Queue::new(ring, Replay::new(options, engine, monitor, max_packets)?),
    })
}
