//! The driver calls that the write barrier makes.

use gpudev::{Builtin, Error, Function, Location, Pool, PoolConfig, Ring};

use crate::driver::get_call_count;
use crate::harness::open_gpu;
use crate::mock::MockDriver;

const RDMA_SUPPORTED: u32 = 116;
const FLUSH_OPTIONS: u32 = 117;
const ORDERING: u32 = 118;
const HOST: i64 = 1;
const MEMOPS: i64 = 2;

#[test]
fn wmb_flushes_only_without_write_ordering() {
    for ordering in [0, 100, 200] {
        for options in [0, HOST, MEMOPS, HOST | MEMOPS] {
            let mock_driver = MockDriver::new()
                .with_setting(ORDERING, ordering)
                .with_setting(FLUSH_OPTIONS, options);
            mock_driver.run(|| {
                let result = open_gpu().wmb();
                let functions = [
                    c"cuFlushGPUDirectRDMAWrites",
                    c"cuStreamBatchMemOp_v2",
                    c"cuStreamSynchronize",
                ];
                match (ordering, options) {
                    (0, 0) => assert!(matches!(result, Err(Error::Unsupported(_)))),
                    (0, MEMOPS) => {
                        assert_eq!((result, functions.map(get_call_count)), (Ok(()), [0, 1, 1]))
                    }
                    (0, _) => {
                        assert_eq!((result, functions.map(get_call_count)), (Ok(()), [1, 0, 0]))
                    }
                    _ => assert_eq!((result, functions.map(get_call_count)), (Ok(()), [0, 0, 0])),
                }
            });
        }
    }
}

#[test]
fn wmb_makes_no_driver_call_without_gpudirect_rdma() {
    for options in [0, HOST, MEMOPS] {
        let mock_driver = MockDriver::new()
            .with_setting(RDMA_SUPPORTED, 0)
            .with_setting(ORDERING, 0)
            .with_setting(FLUSH_OPTIONS, options);
        mock_driver.run(|| {
            assert_eq!(open_gpu().wmb(), Ok(()));
            let flush_calls = [c"cuFlushGPUDirectRDMAWrites", c"cuStreamBatchMemOp_v2"];
            assert_eq!(flush_calls.map(get_call_count), [0, 0]);
        });
    }
}

#[test]
fn wmb_uses_a_stream_if_the_host_flush_symbol_is_missing() {
    let mock_driver = MockDriver::new()
        .with_setting(ORDERING, 0)
        .with_setting(FLUSH_OPTIONS, HOST | MEMOPS);
    MockDriver {
        hidden_symbols: vec!["cuFlushGPUDirectRDMAWrites"],
        ..mock_driver
    }
    .run(|| {
        let device = open_gpu();
        (0..3).for_each(|_| device.wmb().unwrap());
        assert_eq!(get_call_count(c"cuStreamBatchMemOp_v2"), 3);
        assert_eq!(get_call_count(c"cuStreamCreateWithPriority"), 1);
    });
}

#[test]
fn ring_flushes_once_per_burst_in_gpu_memory_and_never_for_host_memory() {
    for ordering in [0, 100] {
        MockDriver::new().with_setting(ORDERING, ordering).run(|| {
            let device = open_gpu();
            let function = Function::builtin(&device, Builtin::Pass).unwrap();
            let (mut producer, consumer) = Ring::builder(&function).build().unwrap();
            for location in [Location::Host, Location::Device] {
                let config = PoolConfig {
                    location,
                    slots: 64,
                    ..PoolConfig::default()
                };
                let (pool, mut burst) = (Pool::new(&device, config).unwrap(), Vec::new());
                pool.take_burst(&mut burst, 20);
                assert_eq!(producer.submit(&mut burst), Ok(20));
                let is_needed = ordering == 0 && location == Location::Device;
                assert_eq!(
                    get_call_count(c"cuFlushGPUDirectRDMAWrites"),
                    is_needed.into()
                );
            }
            // The mock runs no kernels, so dropping the ring would wait for these packets.
            std::mem::forget((producer, consumer));
        });
    }
}
