//! gpudev and cudarc in one context. A gpudev ring runs a function, compiled by NVRTC, that builds
//! a histogram of packet bytes in a gpudev buffer. A cudarc kernel then computes its prefix sums.
//!
//! Usage: `cargo run --release --features cudarc --example cudarc -- N`
#![allow(unsafe_code)]

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use gpudev::cudarc::{View, compile_function};
use gpudev::{Device, Function, Pool, PoolConfig, Ring};

const COUNT_BYTES: &str = r#"
#include <gpudev_function.cuh>

GPUDEV_WARP_FUNCTION(packet) {
    for (unsigned index = gpudev::lane(); index < packet.len(); index += gpudev::LANES)
        atomicAdd(packet.state<unsigned>() + packet.data()[index], 1);
    return gpudev::Verdict::Forward;
}"#;

const PREFIX_SUMS: &str = r#"
extern "C" __global__ void compute_prefix_sums(unsigned *totals, const unsigned *counts) {
    for (unsigned value = 0; value <= threadIdx.x; value++) totals[threadIdx.x] += counts[value];
}"#;

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::open(std::env::args().nth(1).unwrap_or("0".into()).parse()?)?;
    let context = device.to_cudarc()?;
    assert_eq!(Device::from_cudarc(&context)?, device);
    let cudarc_stream = context.new_stream()?;
    let gpudev_stream = device.share_stream(&cudarc_stream)?;

    let counts = Arc::new(device.alloc(256 * size_of::<u32>())?);
    gpudev_stream.fill(&*counts, 0, counts.size())?;
    cudarc_stream.synchronize()?;
    // SAFETY: the function accesses only its packet and the 256 counters.
    let function = unsafe { Function::from_ptx(&device, &compile_function(COUNT_BYTES, &[])?) }?;
    function.publish(Some(counts.clone()))?;

    let (mut producer, mut consumer) = Ring::builder(&function).build()?;
    let pool = Pool::new(&device, PoolConfig::default())?;
    let (mut packets, mut expected) = (Vec::new(), [0_u32; 256]);
    pool.take_burst(&mut packets, 4096);
    for packet in &mut packets {
        packet.set_len(fastrand::usize(..1500))?;
        for byte in packet.data_mut().ok_or("the pool is in host memory")? {
            *byte = fastrand::u8(..);
            expected[usize::from(*byte)] += 1;
        }
    }
    while !packets.is_empty() || !consumer.is_empty() {
        producer.submit(&mut packets)?;
        assert!(
            consumer.wait(Duration::from_secs(10))?,
            "the ring has stalled"
        );
        consumer.collect(&mut Vec::new(), 4096)?;
    }

    let module = context.load_module(cudarc::nvrtc::compile_ptx(PREFIX_SUMS)?)?;
    let kernel = module.load_function("compute_prefix_sums")?;
    let mut totals = cudarc_stream.alloc_zeros::<u32>(256)?;
    let grid = LaunchConfig {
        grid_dim: (1, 1, 1),
        block_dim: (256, 1, 1),
        shared_mem_bytes: 0,
    };
    // SAFETY: every bit pattern is a valid u32, and the kernel accesses 256 elements of each array.
    let view = unsafe {
        let view = View::<u32>::new(&*counts, &cudarc_stream)?;
        cudarc_stream
            .launch_builder(&kernel)
            .arg(&mut totals)
            .arg(&view)
            .launch(grid)?;
        view
    };

    assert_eq!(cudarc_stream.clone_dtoh(&view)?, expected);
    for (value, total) in cudarc_stream.clone_dtoh(&totals)?.into_iter().enumerate() {
        assert_eq!(total, expected[..=value].iter().sum::<u32>());
    }
    println!(
        "{} bytes counted: all results match",
        expected.iter().sum::<u32>()
    );
    Ok(())
}
