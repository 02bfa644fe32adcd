//! GPU discovery, with drivers of different versions and in different error states.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use gpudev::probe::{BackendKind, Capabilities, Distance, Topology, probe};
use gpudev::{Device, Error, Kind, Selector};

use crate::driver::{self, get_call_count, get_object_count};
use crate::harness::{assert_contains, open_gpu};
use crate::mock::MockDriver;

fn assert_no_gpu(mock_driver: MockDriver, expected: &str) {
    mock_driver.run(|| {
        let found = probe();
        assert!(
            found
                .devices
                .iter()
                .all(|gpu| gpu.backend != BackendKind::Cuda)
        );
        let entry = found
            .unavailable
            .iter()
            .find(|entry| entry.backend == BackendKind::Cuda);
        assert_contains(&entry.unwrap().reason, expected);
        if found.devices.is_empty() {
            assert_contains(Device::open(Selector::Index(0)).unwrap_err(), expected);
        }
    });
}

#[test]
fn failed_property_query_does_not_affect_other_gpus() {
    MockDriver::new()
        .with_setting("GPUS", 3)
        .with_setting("FAILING_GPU", 1)
        .run(|| {
            let found = probe();
            let ordinals = found.devices.iter().map(|gpu| gpu.ordinal);
            assert!(ordinals.take(2).eq([0, 2]));
            assert_contains(&found.unavailable[0].reason, "cuDeviceGetName failed");
            let last = Device::open("abcd:a2:00.0".parse().unwrap()).unwrap();
            assert_eq!(last, Device::open(Selector::Index(2)).unwrap());
            last.alloc(1).unwrap();
            for name in ["1", "abcd:a1:00.0"] {
                let rejected = Device::open(name.parse().unwrap()).unwrap_err();
                assert_contains(rejected, "cuda GPU 1: cuDeviceGetName failed");
            }
        });
}

#[test]
fn unusable_driver_reports_its_reason() {
    let new = MockDriver::new;
    assert_no_gpu(
        MockDriver {
            libraries: vec![],
            ..new()
        },
        "not installed",
    );
    let old = MockDriver {
        hidden_symbols: vec!["cuDeviceGetUuid_v2"],
        ..new().with_setting("VERSION", 11020)
    };
    assert_no_gpu(old, "too old: it supports CUDA 11.2");
    assert_no_gpu(
        MockDriver {
            hidden_symbols: vec!["cuMemAlloc_v2"],
            ..new()
        },
        "does not export cuMemAlloc_v2",
    );
    assert_no_gpu(new().with_setting("INIT", 34), "stub");
    assert_no_gpu(new().with_setting("INIT", 803), "differ in version");
    assert_no_gpu(new().with_setting("GPUS", 0), "sees no GPU");
    let mut no_visible_gpu = new();
    no_visible_gpu
        .environment
        .insert("CUDA_VISIBLE_DEVICES".into(), String::new());
    assert_no_gpu(no_visible_gpu, "CUDA_VISIBLE_DEVICES=\"\"");
}

#[test]
fn unknown_gpu_model_is_listed_and_opens_by_every_selector() {
    let future = MockDriver::new()
        .with_setting(75, 17)
        .with_setting(76, 3)
        .with_setting("VERSION", 19010)
        .with_setting("GPUS", 2);
    future.run(|| {
        let info = probe().devices.remove(1);
        assert_eq!(get_object_count(), 0, "probing opens nothing");
        assert_eq!(
            (info.target.as_str(), info.driver_version),
            ("sm_173", (19, 1))
        );
        assert_eq!((info.processors, info.total_memory), (132, 1 << 30));
        assert!(info.capabilities.contains(Capabilities::RINGS));
        assert!(info.attributes.contains(&("warp_size", 32)));
        for name in [
            "1",
            "abcd:a1:00.0",
            "GPU-11111111-1111-1111-1111-111111111111",
        ] {
            let device = Device::open(name.parse().unwrap()).unwrap();
            assert_eq!(device.info().ordinal, 1);
        }
    });
}

#[test]
fn missing_optional_symbol_disables_only_its_capability() {
    for (function, expected_missing) in [
        ("cuMemGetHandleForAddressRange", Capabilities::DMA_BUF),
        ("cuFlushGPUDirectRDMAWrites", Capabilities::FLUSH),
        // Vulkan maps memory by importing an exported handle.
        (
            "cuMemExportToShareableHandle",
            Capabilities::SHARE | Capabilities::CPU_MAP,
        ),
        ("cuCtxRecordEvent", Capabilities::empty()),
    ] {
        MockDriver {
            hidden_symbols: vec![function],
            ..MockDriver::new()
        }
        .run(|| {
            let device = open_gpu();
            let info = device.info();
            let missing_flags = Capabilities::all() - info.capabilities;
            assert_eq!(missing_flags - Capabilities::PEER_MEMORY, expected_missing);
            let explained = info
                .missing
                .iter()
                .filter(|missing| !missing.remedy.is_empty());
            assert_eq!(
                explained
                    .map(|missing| missing.capability)
                    .collect::<Capabilities>(),
                missing_flags
            );
            device.alloc(100).unwrap().address();
            device.trim().unwrap();
            assert_eq!(device.free_memory().unwrap(), info.total_memory);
        });
    }
}

#[test]
fn a_driver_before_12_5_synchronises_before_memory_is_reused() {
    let hidden_symbols = vec!["cuCtxRecordEvent", "cuFuncLoad"];
    MockDriver {
        hidden_symbols,
        ..MockDriver::new().with_setting("VERSION", 12000)
    }
    .run(|| {
        let device = open_gpu();
        device.alloc(100).unwrap().address();
        device.trim().unwrap();
        assert!(get_call_count(c"cuCtxSynchronize") > 0);
    });
}

#[test]
fn without_virtual_memory_arenas_are_plain_allocations() {
    let hidden_symbols = vec!["cuMemCreate"];
    for mock_driver in [
        MockDriver::new().with_setting(102, 0),
        MockDriver {
            hidden_symbols,
            ..MockDriver::new()
        },
    ] {
        mock_driver.run(|| {
            let device = open_gpu();
            for align in [256, 64 << 10, 4 << 20] {
                assert_eq!(
                    device.allocate(Kind::Pooled, 100, align).unwrap().address() % align as u64,
                    0
                );
            }
            assert!(get_call_count(c"cuMemAlloc_v2") > 0);
            assert_eq!(
                get_call_count(c"cuPointerSetAttribute"),
                get_call_count(c"cuMemAlloc_v2")
            );
            assert_contains(
                device.allocate(Kind::Dedicated, 100, 1).unwrap_err(),
                "virtual memory",
            );
            drop(device);
            assert_eq!(get_object_count(), 0);
        });
    }
}

#[test]
fn an_unknown_status_code_is_an_ordinary_error() {
    MockDriver::new().run(|| {
        let device = open_gpu();
        driver::inject_failure(1, 31337);
        assert!(matches!(
            device.alloc(100),
            Err(Error::Driver { code: 31337, .. })
        ));
        device.alloc(100).unwrap();
    });
    assert_no_gpu(
        MockDriver::new().with_setting("INIT", 31337),
        "unknown status (31337)",
    );
}

/// Adds a device below the bridges in `path`.
fn add_device(sysfs: &Path, path: &str, files: &[(&str, &str)]) {
    let directory = sysfs.join("devices").join(path);
    for (name, text) in files {
        fs::create_dir_all(directory.join(name).parent().unwrap()).unwrap();
        fs::write(directory.join(name), format!("{text}\n")).unwrap();
    }
    let index = sysfs.join("bus/pci/devices");
    fs::create_dir_all(&index).unwrap();
    symlink(&directory, index.join(directory.file_name().unwrap())).unwrap();
}

#[test]
fn topology_reads_link_bar_size_and_nic_distances_from_sysfs() {
    let directory = tempfile::tempdir().unwrap();
    let sysfs = directory.path();
    let port = "pci0000:10/0000:10:01.0";
    let bars = "0xa0000000 0xa0ffffff 0x200\n0x2000000000 0x3fffffffff 0x20c\n0x0 0x0 0x0";
    let gpu = [
        ("class", "0x030200"),
        ("numa_node", "0"),
        ("current_link_speed", "2.5 GT/s PCIe"),
        ("current_link_width", "8"),
        ("max_link_speed", "32.0 GT/s PCIe"),
        ("max_link_width", "16"),
        ("resource", bars),
    ];
    let nic = |node| {
        [
            ("class", "0x020000"),
            ("numa_node", node),
            ("virtio3/net/eth0/mtu", "1500"),
        ]
    };
    let rdma = [
        ("class", "0x020700"),
        ("net/ib0/mtu", "4092"),
        ("infiniband/mlx5_0/x", ""),
    ];
    add_device(
        sysfs,
        &format!("{port}/0000:11:00.0/0000:12:00.0/0000:13:00.0"),
        &gpu,
    );
    add_device(
        sysfs,
        &format!("{port}/0000:11:00.0/0000:12:01.0/0000:14:00.0"),
        &rdma,
    );
    add_device(sysfs, "pci0000:10/0000:10:02.0/0000:15:00.0", &nic("0"));
    add_device(sysfs, "pci0000:00/0000:00:01.0/0000:01:00.0", &nic("1"));
    let disk = [
        ("class", "0x010802"),
        ("numa_node", "-1"),
        ("current_link_speed", "Unknown"),
    ];
    add_device(sysfs, "pci0000:10/0000:10:03.0/0000:16:00.0", &disk);

    let read_topology = |address: &str| Topology::in_sysfs(sysfs, address.parse().unwrap());
    let found = read_topology("13:00.0");
    assert_eq!(found.link.unwrap().to_string(), "2.5 GT/s x8");
    assert_eq!(found.max_link.unwrap().to_string(), "32 GT/s x16");
    assert_eq!(found.bar_size, Some(128 << 30));
    let nics: Vec<_> = found
        .nics
        .iter()
        .map(|nic| (nic.pci.bus, nic.distance))
        .collect();
    let expected = [
        (0x14, Distance::Switch),
        (0x15, Distance::RootComplex),
        (0x01, Distance::OtherNode),
    ];
    assert_eq!(nics, expected);
    assert_eq!(found.nics[0].interfaces, ["ib0", "mlx5_0"]);
    assert_eq!(found.nics[1].interfaces, ["eth0"]);
    assert_eq!(read_topology("16:00.0").link, None);
    assert_eq!(read_topology("99:00.0"), Topology::default());
}
