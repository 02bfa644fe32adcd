//! Devices and their memory, on the device that GPUDEV_TEST_DEVICE names.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;

mod allocation;
mod devices;
mod fork;
mod maps;
mod model;
mod pools;
mod quarantine;
mod registration;
