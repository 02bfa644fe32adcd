//! Packets, frames and packet pools.

mod frame;
mod owned;
mod pool;

pub use frame::{Frame, Room};
pub use owned::Packet;
pub use pool::{Pool, PoolConfig};
