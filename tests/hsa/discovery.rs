//! GPU discovery, and the reasons reported when there is no GPU.

use std::path::Path;

use gpudev::probe::{BackendKind, Capabilities, DeviceInfo};
use gpudev::{Device, Error, Ring, Selector};

use crate::common::{scripted, skip_test};
use crate::mock::*;

fn get_remedy(info: &DeviceInfo, capability: Capabilities) -> &str {
    assert!(!info.capabilities.contains(capability));
    let missing = info
        .missing
        .iter()
        .find(|missing| missing.capability == capability);
    &missing.unwrap().remedy
}

#[test]
fn installed_runtime_reports_why_there_is_no_gpu() {
    if Path::new("/dev/kfd").exists() {
        return skip_test("this machine has AMD's kernel driver");
    }
    // SAFETY: the runtime's initializers have no preconditions.
    let expected = match unsafe { libloading::Library::new("libhsa-runtime64.so.1") } {
        Ok(_) => "AMD's runtime is installed, but /dev/kfd is missing: there is no AMD GPU",
        Err(_) => "AMD's runtime is not installed",
    };
    let reason = try_open_gpu(0).unwrap_err();
    assert!(reason.starts_with(expected), "{reason}");
}

#[test]
fn runtime_with_only_cpu_agents_reports_a_reason() {
    with_mock("no_gpu", |_| {
        assert!(try_open_gpu(0).unwrap_err().contains("lists no usable GPU"));
    });
}

fn assert_only_second_gpu_is_missing(_: &MockRuntime) {
    assert!(
        try_open_gpu(GFX90A)
            .unwrap_err()
            .contains("injected failure")
    );
    for (gpu, target) in [(GFX942, "gfx942"), (GFX1100, "gfx1100")] {
        let device = open_gpu(gpu);
        assert!(device.info().target.starts_with(target));
        device.alloc_host(1).unwrap();
    }
}

#[test]
fn agent_whose_queries_all_fail_does_not_affect_other_gpus() {
    with_mock("failing_agent", assert_only_second_gpu_is_missing);
}

#[test]
fn failed_name_query_does_not_affect_other_gpus() {
    with_mock("failing_name", assert_only_second_gpu_is_missing);
}

#[test]
fn a_gpu_is_described_from_its_agent_and_pools() {
    with_mock("", |_| {
        let device = open_gpu(GFX942);
        let info = device.info();
        assert_eq!((info.backend, &*info.name), (BackendKind::Hsa, "Mock GPU"));
        assert_eq!(info.target, "gfx942:sramecc+:xnack-");
        assert_eq!(info.pci.unwrap().to_string(), "00ab:03:1f.2");
        assert_eq!(
            info.uuid.to_string(),
            "GPU-00000000-0000-0000-0123-456789abcdef"
        );
        assert_eq!((info.total_memory, info.processors), (4 << 30, 304));
        assert_eq!((info.driver_version, info.max_block), ((1, 14), [1024; 3]));
        assert!(info.attributes.contains(&("wavefront_size", 64)));
        let expected = ["GPUDIRECT_RDMA", "DMA_BUF", "CPU_MAP", "FLUSH", "REGISTER"];
        assert!(
            info.capabilities
                .iter_names()
                .map(|(name, _)| name)
                .eq(expected)
        );
        assert_eq!(open_gpu(GFX1100).info().target, "gfx1100");
    });
}

#[test]
fn old_runtime_and_small_bar_each_report_a_remedy() {
    with_mock("old small_bar", |_| {
        let device = open_gpu(GFX942);
        assert!(get_remedy(device.info(), Capabilities::CPU_MAP).contains("Resizable BAR"));
        assert!(get_remedy(device.info(), Capabilities::GPUDIRECT_RDMA).contains("BAR"));
        assert!(get_remedy(device.info(), Capabilities::DMA_BUF).contains("ROCm 5.6"));
        let buffer = device.alloc(100).unwrap();
        assert!(expect_error(buffer.map()).contains("Resizable BAR"));
        assert!(expect_error(buffer.dma_buf(0, 100)).contains("ROCm 5.6"));
        assert!(expect_error(device.free_memory()).contains("upgrade ROCm"));
        device
            .alloc_host(100)
            .unwrap()
            .map()
            .unwrap()
            .write_u32(0, 1)
            .unwrap();
    });
}

#[test]
fn a_ring_is_unsupported() {
    with_mock("", |_| {
        let device = open_gpu(GFX942);
        let ptx = include_str!("../common/scripted.ptx");
        // SAFETY: the function accesses only its packet.
        let function = unsafe { gpudev::Function::new(&device, scripted::scripted, ptx) };
        let ring = function.and_then(|function| Ring::builder(&function).build());
        let Err(Error::Unsupported(message)) = ring else {
            panic!("expected Error::Unsupported");
        };
        assert!(message.contains("unsupported on AMD GPUs"), "{message}");
    });
}

#[test]
fn uuid_that_two_gpus_share_is_rejected() {
    with_mock("", |_| {
        let reopen = |ordinal| Device::open(Selector::Uuid(open_gpu(ordinal).info().uuid));
        assert_eq!(reopen(GFX942).unwrap().info().ordinal, GFX942);
        assert!(expect_error(reopen(GFX1100)).contains("select one by index"));
    });
}
