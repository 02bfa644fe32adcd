//! The built-in packet functions.

mod checksum;
#[cfg(test)]
mod header_layout;
pub(crate) mod headers;
mod swap;
pub(crate) mod warp_reader;

pub use checksum::{CaptureInfo, capture_checksum, checksum};
pub use swap::{WORK_ONLY, counted_swap, swap, work};

use crate::{Packet, Verdict};

/// The text of `gpudev_function.cuh`, for functions in CUDA C++ that are compiled at run time.
pub const CUDA_HEADER: &str = include_str!("../../include/gpudev_function.cuh");

/// Forwards every packet unmodified.
#[inline]
pub fn pass(_: &mut Packet) -> Verdict {
    Verdict::Forward
}
