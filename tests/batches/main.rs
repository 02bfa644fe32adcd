//! Tests of gather, scatter and the checksum function, on the device that GPUDEV_TEST_DEVICE selects.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;

mod checksum;
mod custom_sequence;
mod encapsulation;
mod fixture;
mod frames;
mod gather;
mod offload;
mod races;
mod scatter;
