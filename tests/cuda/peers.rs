//! Peer access between two GPUs. These tests have run only on the mock.

use gpudev::{Device, Error, Kind, Result, Selector};

use crate::driver::{Handle, can_access, cuda, get_call_count};
use crate::failures::fail_every_call;
use crate::harness::make_pattern;
use crate::mock::MockDriver;

const KINDS: [Kind; 3] = [Kind::Pooled, Kind::Dedicated, Kind::Plain];

fn make_two_gpu_driver() -> MockDriver {
    MockDriver::new().with_setting("GPUS", 2)
}

fn open_both() -> Result<(Device, Device)> {
    Ok((
        Device::open(Selector::Index(0))?,
        Device::open(Selector::Index(1))?,
    ))
}

fn copy_between_gpus(local: &Device, peer_gpu: &Device) -> Result<()> {
    let (bytes, mut actual) = (make_pattern(100_000), vec![0; 100_000]);
    let (to, from) = (local.alloc(bytes.len())?, peer_gpu.alloc(bytes.len())?);
    peer_gpu.write(&from, &bytes)?;
    local.copy_from_peer(&to, peer_gpu, &from, bytes.len())?;
    local.read(&to, &mut actual)?;
    assert!(actual == bytes);
    Ok(())
}

#[test]
fn peer_access_covers_existing_and_new_allocations_in_one_direction() {
    make_two_gpu_driver().run(|| {
        let (local, peer_gpu) = open_both().unwrap();
        let allocate =
            |device: &Device| KINDS.map(|kind| device.allocate(kind, 8 << 20, 1).unwrap());
        let before = allocate(&peer_gpu);
        assert!(before.iter().all(|buffer| !can_access(0, buffer.address())));
        local.enable_peer(&peer_gpu).unwrap();
        let after = allocate(&peer_gpu);
        assert!(
            before
                .iter()
                .chain(&after)
                .all(|buffer| can_access(0, buffer.address()))
        );
        assert!(
            allocate(&local)
                .iter()
                .all(|buffer| !can_access(1, buffer.address()))
        );
    });
}

#[test]
fn enabling_peer_access_is_idempotent() {
    make_two_gpu_driver().run(|| {
        let (local, peer_gpu) = open_both().unwrap();
        cuda!(cuCtxPushCurrent_v2(local.context() => Handle));
        cuda!(cuCtxEnablePeerAccess(peer_gpu.context() => Handle, 0 => u32));
        let buffer = peer_gpu.alloc(1).unwrap();
        for peer in [&peer_gpu, &peer_gpu, &local] {
            local.enable_peer(peer).unwrap();
        }
        assert!(can_access(0, buffer.address()));
    });
}

#[test]
fn peer_copy_is_direct_or_staged_through_host_memory() {
    for has_peer_access in [true, false] {
        make_two_gpu_driver()
            .with_setting("PEERS", has_peer_access.into())
            .run(|| {
                let (local, peer_gpu) = open_both().unwrap();
                copy_between_gpus(&local, &peer_gpu).unwrap();
                // One upload and one download, in addition to the copies between the GPUs.
                assert_eq!(
                    get_call_count(c"cuMemcpyAsync"),
                    if has_peer_access { 3 } else { 4 }
                );
                let is_rejected =
                    matches!(local.enable_peer(&peer_gpu), Err(Error::Unsupported(_)));
                assert_eq!(is_rejected, !has_peer_access);
            });
    }
}

#[test]
fn a_failure_between_two_gpus_leaks_nothing() {
    make_two_gpu_driver().run(|| {
        fail_every_call(|| {
            let (local, peer_gpu) = open_both()?;
            copy_between_gpus(&local, &peer_gpu)?;
            assert!(can_access(
                0,
                peer_gpu.allocate(Kind::Dedicated, 1, 1)?.address()
            ));
            local.trim().and(peer_gpu.trim())
        });
    });
}
