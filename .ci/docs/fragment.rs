// The imports and variables that a Rust fragment in docs/ may use without declaring them.
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use gpudev::*;

fn run_fragment(
    (device, stream, function, pool): (Device, Stream, Function, Pool),
    (kernel, grid, array, buffer): (Kernel, Grid, Buffer, Buffer),
    (mut producer, mut consumer, mut packet): (Producer, Consumer, Packet),
    (mut burst, mut empty, mut ready): (Vec<Packet>, Vec<Packet>, Vec<Packet>),
    (header, input, mut output): (&[u8], Vec<u8>, Vec<u8>),
    (size, count): (usize, u64),
) -> std::result::Result<(), Box<dyn std::error::Error>> {
    /* FRAGMENT */
    Ok(())
}
