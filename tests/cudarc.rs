//! The parts of the cudarc integration that need no GPU. `examples/cudarc.rs` tests the rest.
#![cfg(feature = "cudarc")]

mod common;

use gpudev::cudarc::compile_function;
use gpudev::{Device, Error, Selector, image};

#[test]
fn nvrtc_compiles_function_with_header_or_returns_log() {
    let source = include_str!("compute/probe.cu");
    let ptx = match compile_function(source, &["-arch=compute_80"]) {
        Err(Error::Unsupported(reason)) => return common::skip_test(&reason),
        ptx => ptx.unwrap(),
    };
    let image = &image::read(ptx.as_bytes()).unwrap()[0];
    assert_eq!(image.target, "sm_80");
    assert!(
        image
            .functions
            .contains(&"gpudev_thread_function_v1".into())
    );
    let error = compile_function(&source.replace("atomicAdd", "no_such_call"), &[]).unwrap_err();
    assert!(matches!(error, Error::Link { log } if log.contains("no_such_call")));
}

#[test]
fn input_that_would_panic_cudarc_returns_error() {
    for result in [compile_function("\0", &[]), compile_function("", &["\0"])] {
        assert!(matches!(result, Err(Error::InvalidArgument(_))));
    }
    let device = Device::open(Selector::Cpu).unwrap();
    assert!(matches!(device.to_cudarc(), Err(Error::Unsupported(_))));
}
