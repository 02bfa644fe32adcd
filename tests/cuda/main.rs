//! The CUDA backend, through the public API.
//!
//! Most tests run against a mock driver, in a child process. Those in `interop`, `sharing` and
//! `launches` use the real driver when `GPUDEV_TEST_DEVICE` names a GPU.
#![allow(unsafe_code)]

mod barriers;
#[path = "../common/mod.rs"]
mod common;
mod discovery;
mod driver;
mod failures;
mod harness;
mod host_memory;
mod interop;
mod launches;
mod maps;
mod mock;
mod peers;
mod sharing;
