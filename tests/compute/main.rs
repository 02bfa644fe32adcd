//! Streams, copies and launches, on the device that GPUDEV_TEST_DEVICE names.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;

mod copies;
mod cuda_cpp;
mod kernels;
mod launches;
mod streams;
