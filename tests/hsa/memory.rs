//! What the backend-independent memory tests cannot observe: pools, exports and the HDP flush.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;

use gpudev::{Error, Flag, Kind, Location};

use crate::mock::*;

#[test]
fn each_kind_of_memory_comes_from_its_pool() {
    with_mock("", |mock| {
        let device = open_gpu(GFX90A);
        for (kind, pool) in [
            (Kind::Pooled, ("gfx90a", "coarse")),
            (Kind::Dedicated, ("gfx90a", "coarse")),
            (Kind::Plain, ("gfx90a", "fine")),
            (Kind::Host, ("near cpu", "fine")),
        ] {
            let buffer = device.allocate(kind, 100, 1).unwrap();
            assert_eq!(mock.get_pool(buffer.address()), pool);
        }
        let registered = device.register(vec![0_u8; 100]).unwrap();
        assert_eq!(mock.get_pool(registered.address()), ("near cpu", "fine"));
    });
}

#[test]
fn a_full_gpu_is_out_of_memory_until_something_is_freed() {
    with_mock("", |_| {
        let device = open_gpu(GFX942);
        let large_buffer = device.alloc(3 << 30).unwrap();
        assert!(device.free_memory().unwrap() <= 1 << 30);
        assert!(matches!(
            device.alloc(2 << 30),
            Err(Error::OutOfMemory { .. })
        ));
        drop(large_buffer);
        device.alloc(2 << 30).unwrap();
    });
}

#[test]
fn an_unaligned_slice_is_exported_at_the_right_offset() {
    with_mock("", |_| {
        let device = open_gpu(GFX942);
        let buffers = [(); 3].map(|()| device.alloc(10_000).unwrap());
        buffers[1]
            .map()
            .unwrap()
            .write(4090, b"across pages")
            .unwrap();
        let export = buffers[1].dma_buf(4090, 12).unwrap();
        let mut bytes = [0; 12];
        File::from(export.fd)
            .read_exact_at(&mut bytes, export.offset)
            .unwrap();
        assert_eq!(&bytes, b"across pages");
    });
}

#[test]
fn the_write_barrier_flushes_the_host_data_path() {
    with_mock("", |mock| {
        let device = open_gpu(GFX942);
        assert_eq!(mock.get_flush_register().load(SeqCst), 0);
        device.wmb().unwrap();
        assert_eq!(mock.get_flush_register().load(SeqCst), 1);
    });
}

#[test]
fn wmb_flushes_cpu_writes_without_gpudirect_rdma() {
    with_mock("old", |mock| {
        open_gpu(GFX942).wmb().unwrap();
        assert_eq!(mock.get_flush_register().load(SeqCst), 1);
    });
}

#[test]
fn wmb_is_only_a_fence_if_nothing_can_write_through_the_bar() {
    with_mock("small_bar", |mock| {
        open_gpu(GFX942).wmb().unwrap();
        assert_eq!(mock.get_flush_register().load(SeqCst), 0);
    });
}

fn assert_device_flag_pool(options: &str, expected: (&str, &str)) {
    with_mock(options, |mock| {
        let flag = Flag::new(&open_gpu(GFX90A), Location::Device).unwrap();
        assert_eq!(mock.get_pool(flag.address()), expected);
    });
}

#[test]
fn device_flag_is_in_fine_grained_memory() {
    assert_device_flag_pool("", ("gfx90a", "fine"));
}

#[test]
fn device_flag_is_in_host_memory_without_a_fine_grained_pool() {
    assert_device_flag_pool("no_fine_grain", ("near cpu", "fine"));
}
