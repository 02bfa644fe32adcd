//! Conversion between packets and arrays. [`Gather`] assembles payloads into arrays on the device,
//! and [`Scatter`] splits an array into packets. `docs/batches.md` describes their behaviour.

mod config;
mod field;
mod gather;
mod handle;
mod kernels;
mod scatter;
mod template;

pub use config::GatherConfig;
pub use field::{ByteOrder, Field};
pub use gather::{Gather, GatherStats};
pub use gpudev_kernel::batch::Refusal;
pub use handle::{Batch, BatchSummary};
pub use scatter::{Scatter, Writing};
pub use template::ScatterConfig;
