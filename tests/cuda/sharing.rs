//! File descriptors that export memory to NICs and other processes.

use std::fs::File;
use std::io::{Seek, SeekFrom, stdin};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use gpudev::probe::Capabilities;
use gpudev::{Device, Error, Kind};
use nix::fcntl::{FcntlArg, fcntl};

use crate::common::skip_if_missing;
use crate::harness::{
    assert_passes, count_open_fds, make_pattern, make_rerun_command, open_gpu, run_on_any_driver,
};
use crate::mock::MockDriver;

const PAGE: u64 = 4096;
const SLICES: [(usize, usize); 5] = [(0, 1), (1, 4095), (4095, 2), (4097, 70_001), (99_999, 1)];

#[test]
fn an_unaligned_slice_exports_the_pages_that_it_touches() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        if skip_if_missing(&device, Capabilities::DMA_BUF) {
            return;
        }
        for kind in [Kind::Pooled, Kind::Dedicated, Kind::Plain] {
            let buffers = [(); 2].map(|()| device.allocate(kind, 100_000, 1).unwrap());
            for (offset, size) in SLICES {
                let export = buffers[1].dma_buf(offset, size).unwrap();
                let page_offset = (buffers[1].address() + offset as u64) % PAGE;
                assert_eq!((export.offset, export.size), (page_offset, size));
                assert_eq!(fcntl(&export.fd, FcntlArg::F_GETFD), Ok(libc::FD_CLOEXEC));
                let length = File::from(export.fd).seek(SeekFrom::End(0)).unwrap();
                assert_eq!(length, (page_offset + size as u64).next_multiple_of(PAGE));
            }
        }
    });
}

#[test]
fn an_exported_slice_holds_the_buffers_bytes() {
    MockDriver::new().run(|| {
        let (device, bytes) = (open_gpu(), make_pattern(100_000));
        let buffers = [(); 2].map(|()| device.alloc(bytes.len()).unwrap());
        buffers[1].map().unwrap().write(0, &bytes).unwrap();
        for (offset, size) in SLICES {
            let export = buffers[1].dma_buf(offset, size).unwrap();
            let mut actual = vec![0; size];
            File::from(export.fd)
                .read_exact_at(&mut actual, export.offset)
                .unwrap();
            assert_eq!(actual, bytes[offset..][..size]);
        }
    });
}

#[test]
fn repeated_maps_and_exports_hold_no_descriptor() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        if skip_if_missing(
            &device,
            Capabilities::CPU_MAP | Capabilities::DMA_BUF | Capabilities::SHARE,
        ) {
            return;
        }
        let mapped = || {
            let buffer = device.allocate(Kind::Dedicated, 100, 1).unwrap();
            buffer.dma_buf(0, 100).unwrap();
            buffer.share().unwrap();
            buffer.map().unwrap()
        };
        let run_iteration = || {
            drop(mapped());
            device.trim().unwrap();
        };
        run_iteration();
        let before = count_open_fds();
        (0..100).for_each(|_| run_iteration());
        assert_eq!(count_open_fds(), before);
    });
}

#[test]
fn two_processes_share_a_dedicated_buffer() {
    const IMPORTER: &str = "GPUDEV_TEST_IMPORTER";
    const SIZE: usize = (3 << 20) + 8;
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        if skip_if_missing(&device, Capabilities::SHARE | Capabilities::CPU_MAP) {
            return;
        }
        if std::env::var_os(IMPORTER).is_some() {
            let map = device.import(stdin().as_fd(), SIZE).unwrap().map().unwrap();
            assert_eq!(map.read_u64(SIZE - 8), Ok(0x1234));
            map.write_u64(0, 0x5678).unwrap();
            assert_eq!(map.read_u64(0), Ok(0x5678));
            return;
        }
        let buffer = device.allocate(Kind::Dedicated, SIZE, 1).unwrap();
        let map = buffer.map().unwrap();
        map.write_u64(0, 0).unwrap();
        map.write_u64(SIZE - 8, 0x1234).unwrap();
        assert_passes(
            make_rerun_command()
                .env(IMPORTER, "1")
                .stdin(buffer.share().unwrap()),
            "the importer",
        );
        assert_eq!(map.read_u64(0), Ok(0x5678));
    });
}

#[test]
fn import_rejects_an_invalid_descriptor_or_size() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        if skip_if_missing(&device, Capabilities::SHARE) {
            return;
        }
        let buffer = device.allocate(Kind::Dedicated, 100, 1).unwrap();
        for (fd, size) in [
            (File::open("/dev/null").unwrap().into(), 100),
            (buffer.share().unwrap(), 64 << 20),
        ] {
            let rejected = device.import(fd.as_fd(), size);
            assert!(
                matches!(rejected, Err(Error::InvalidArgument(_))),
                "{rejected:?}"
            );
        }
        assert!(
            device.alloc(100).unwrap().share().is_err(),
            "sharing an arena would expose its other buffers"
        );
    });
}
