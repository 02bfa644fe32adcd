//! Ring tests. They run on the device that GPUDEV_TEST_DEVICE selects.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;

mod concurrent_kernels;
mod faults;
mod frames;
mod functions;
mod handoff;
mod headers;
mod invalid_input;
mod isolation;
mod staging;
mod waiting;
