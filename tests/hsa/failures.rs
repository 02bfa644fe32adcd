//! Fault injection: each runtime call fails in turn.

use std::error::Error;
use std::sync::atomic::Ordering::SeqCst;

use gpudev::Kind;

use crate::common::wait_until;
use crate::mock::*;
use crate::scale::*;

/// Makes every runtime call that the backend has, and checks the results.
fn exercise_backend() -> Result<(), Box<dyn Error>> {
    let (device, peer) = (try_open_gpu(GFX942)?, try_open_gpu(GFX90A)?);
    device.free_memory()?;
    let plain = device.allocate(Kind::Plain, 100, 1)?;
    peer.enable_peer(&device)?;
    let output = allocate_list(&device)?;
    plain.map()?.write_u32(0, 5)?;
    plain.dma_buf(0, 100)?;
    device.wmb()?;

    let module = load_module(&device, V5)?;
    let (scale, table) = (
        ScaleKernel(module.kernel("scale")?),
        module.global("table")?,
    );
    let (stream, registered) = (
        device.stream()?,
        device
            .register(vec![0_u8; 4096])
            .map_err(gpudev::Error::from)?,
    );
    stream.copy(&output, &table, 8)?;
    scale.launch(&stream, Operation::Append, &output, 3)?;
    stream.copy(&*registered, &output, 4096)?;
    stream.synchronize()?;
    assert_eq!(read_entries(&device, &registered)?, [2, 3]);
    Ok(())
}

#[test]
fn failure_of_any_call_is_reported_and_leaks_nothing() {
    with_mock("", |mock| {
        let (calls, live) = (mock.get_counter("calls"), mock.get_counter("live_objects"));
        let failure_was_reached = |n| {
            mock.get_counter("failing_call").store(n, SeqCst);
            let result = exercise_backend().map_err(|error| error.to_string());
            let mut stops_streams = false;
            if let Err(message) = &result {
                assert!(message.contains("injected failure"), "call {n}: {message}");
                stops_streams = message.contains("hsa_memory_copy");
            }
            // Memory that the stopped streams may have been using is leaked deliberately.
            if !stops_streams {
                wait_until(&format!("all is freed after call {n}: {result:?}"), || {
                    live.load(SeqCst) == 0
                });
            }
            calls.load(SeqCst) >= n
        };
        let count = (1..)
            .take_while(|&n| run_in_fork(|| failure_was_reached(n)))
            .count();
        assert!(count > 300, "only {count} calls");
        println!("failed each of {count} calls");
    });
}
