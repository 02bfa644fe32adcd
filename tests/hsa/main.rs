//! The HSA backend, on a mock runtime, on Debian's runtime with no GPU, and on SoftGPU.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;

mod discovery;
mod failures;
mod launches;
mod memory;
mod mock;
mod scale;
mod softgpu;
mod streams;
