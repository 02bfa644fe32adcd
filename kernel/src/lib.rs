//! The GPU side of gpudev: the packet function API and the ring's serve loop. The crate compiles
//! to PTX, and for the host, where the CPU device runs it.
//!
//! A packet function is an ordinary function:
//!
//! ```
//! use gpudev_kernel::{Packet, Verdict, packet_function};
//!
//! pub fn drop_runts(packet: &mut Packet) -> Verdict {
//!     if packet.len() < 60 { Verdict::Drop } else { Verdict::Forward }
//! }
//! packet_function!(thread, drop_runts);
//! ```
//!
//! Packets are processed concurrently, including packets of the same flow. Only their completions
//! are ordered.
#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch, linkage))]
// The whole crate accesses memory that the host and the device share.
#![allow(unsafe_code)]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

#[cfg_attr(target_arch = "nvptx64", path = "arch/ptx.rs")]
#[cfg_attr(not(target_arch = "nvptx64"), path = "arch/host.rs")]
mod arch;
#[doc(hidden)]
pub mod batch;
mod counter;
mod flag;
pub mod functions;
mod packet;
#[doc(hidden)]
pub mod ring;
pub mod warp;

pub use arch::{nanoseconds, thread_index};
pub use counter::Counter;
pub use flag::Flag;
pub use packet::{ABI_VERSION, Packet, Segments, Verdict};
