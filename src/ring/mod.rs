//! Packet rings: pass packets to a function on the device, and collect them in the same order.
//!
//! Packets are processed concurrently, including packets of the same flow, so a function that keeps
//! per-flow state needs atomics. `docs/architecture.md` explains the protocol.

mod builder;
mod consumer;
mod function;
#[cfg(test)]
mod gpu_plan_tests;
mod item;
mod launcher;
mod monitor;
mod packing;
mod plan;
mod producer;
mod program;
mod room_analysis;
mod scheduler;
mod shared;
mod state;
mod validation;

pub use crate::packet::{Frame, Room};
pub use builder::{Mode, Ring};
pub use consumer::Consumer;
pub use function::{Builtin, Function};
pub use item::Item;
pub use monitor::{Monitor, RingStats};
pub use producer::Producer;
pub(crate) use program::PtxFunction;
