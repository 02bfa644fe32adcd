//! Module loading and launch validation.

use std::sync::Arc;

use gpudev::compute::{Argument, Limit};
use gpudev::probe::BackendKind;
use gpudev::{Device, Error, Grid, Kernel, Module, Stream};

use crate::common::{self, open_test_device};
use crate::kernels::{PTX, StreamBlocker, load_count_kernel, load_module, read_u32};

pub fn open_nvidia_device() -> Option<Device> {
    let device =
        Some(open_test_device()).filter(|device| device.info().backend == BackendKind::Cuda);
    if device.is_none() {
        common::skip_test("it needs an NVIDIA GPU");
    }
    device
}

fn load_image(device: &Device, file: &[u8]) -> gpudev::Result<Module> {
    // SAFETY: the image is a trusted test input, or the parser rejects it.
    unsafe { Module::load(device, file) }
}

/// Launches a grid for `items`, and counts the executed items with an index of at least `first`.
fn count_executed_items(device: &Device, first: u64, items: u64) -> u32 {
    let (stream, total, kernel) = (
        device.stream().unwrap(),
        device.alloc(4).unwrap(),
        load_count_kernel(device),
    );
    stream.fill(&total, 0, 4).unwrap();
    let grid = kernel.grid_for(items).unwrap();
    // SAFETY: the kernel accesses only `total`.
    unsafe { stream.launch(&kernel, grid, &[&total, &first, &items, &1_u32]) }.unwrap();
    // The launch must keep the code loaded.
    drop(kernel);
    read_u32(&stream, &total)
}

#[test]
fn a_grid_covers_every_work_item() {
    for items in [1, 256, 257, 100_003] {
        assert_eq!(
            count_executed_items(&open_test_device(), 0, items.into()),
            items
        );
    }
}

#[test]
fn synchronized_launches_use_own_arguments_and_do_not_block_other_streams() {
    if !common::enter_exclusive_context() {
        return;
    }
    let device = open_test_device();
    let (kernel, total) = (load_count_kernel(&device), device.alloc(4).unwrap());
    let streams = [(); 2].map(|()| device.stream().unwrap());
    let launch = |stream: &Stream, items: u32, amount: u32| {
        let grid = kernel.grid_for(items.into()).unwrap();
        // SAFETY: the kernel accesses only `total`.
        unsafe { stream.launch(&kernel, grid, &[&total, &0_u64, &u64::from(items), &amount]) }
            .unwrap();
        items * amount
    };
    device.write(&total, &[0; 4]).unwrap();
    let mut expected = 0;
    for iteration in 1..400 {
        let stream = &streams[iteration as usize / 150 % 2];
        expected += launch(stream, 7 * iteration, iteration % 5);
        stream.synchronize().unwrap();
        assert_eq!(read_u32(stream, &total), expected);
    }

    let blocked_stream = device.stream().unwrap();
    let blocker = StreamBlocker::new(&blocked_stream);
    streams[0].wait_for(&blocked_stream).unwrap();
    let blocked_amount = launch(&streams[0], 1, 1000);
    expected += launch(&streams[1], 1, 1);
    assert_eq!(read_u32(&streams[1], &total), expected);
    drop(kernel);
    drop(blocker);
    assert_eq!(read_u32(&streams[0], &total), expected + blocked_amount);
}

#[test]
fn item_count_above_u32_is_covered_or_rejected() {
    let device = open_test_device();
    let kernel = load_count_kernel(&device);
    for items in [(1 << 32) + 1000, (1 << 40) + 1] {
        let Grid {
            blocks, threads, ..
        } = kernel.grid_for(items).unwrap();
        assert_eq!(u64::from(blocks[0]), items.div_ceil(threads[0].into()));
    }
    for items in [0, 1 << 43, u64::MAX] {
        assert!(matches!(
            kernel.grid_for(items),
            Err(Error::InvalidArgument(_))
        ));
    }
    if let Some(device) = open_nvidia_device() {
        assert_eq!(
            count_executed_items(&device, (1 << 32) - 500, (1 << 32) + 1000),
            1500
        );
    }
}

#[test]
fn grids_outside_device_limits_are_rejected() {
    let device = open_test_device();
    let (stream, total, kernel) = (
        device.stream().unwrap(),
        device.alloc(4).unwrap(),
        load_count_kernel(&device),
    );
    for (blocks, threads) in [
        ([0, 1, 1], [1; 3]),
        ([1, u32::MAX, 1], [1; 3]),
        ([1; 3], [1, 1, 0]),
        ([1; 3], [1025, 1, 1]),
        ([1; 3], [1024, 2, 1]),
    ] {
        let grid = Grid {
            blocks,
            threads,
            shared_bytes: 0,
        };
        // SAFETY: the kernel accesses only `total`.
        let result = unsafe { stream.launch(&kernel, grid, &[&total, &0_u64, &0_u64, &0_u32]) };
        assert!(matches!(result, Err(Error::InvalidArgument(_))), "{grid:?}");
    }
}

#[test]
fn wrong_argument_count_or_size_is_rejected() {
    let Some(device) = open_nvidia_device() else {
        return;
    };
    let (stream, total, kernel) = (
        device.stream().unwrap(),
        device.alloc(4).unwrap(),
        load_count_kernel(&device),
    );
    let cases: [(&[&dyn Argument], &str); 3] = [
        (&[&total], "takes 4 arguments, not 1"),
        (
            &[&total, &0_u64, &0_u32, &0_u32],
            "argument 2 of count has 8 bytes, not 4",
        ),
        (&[&total.at(5), &0_u64, &0_u64, &0_u32], "offset 5"),
    ];
    for (arguments, expected) in cases {
        // SAFETY: the launch is rejected, so no kernel runs.
        let error = unsafe { stream.launch(&kernel, Grid::linear(1, 1), arguments) }.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn arguments_of_every_type_and_count_are_passed_as_bytes() {
    let device = Device::open(gpudev::Selector::Cpu).unwrap();
    let (sender, receiver) = std::sync::mpsc::channel();
    let kernel = Kernel::from_fn(&device, move |_, arguments| {
        sender.send(arguments.to_vec()).unwrap()
    });
    let (kernel, stream, buffer) = (
        kernel.unwrap(),
        device.stream().unwrap(),
        device.alloc(9).unwrap(),
    );
    let kinds: [&dyn Argument; 5] = [
        &-2_i16,
        &1.5_f32,
        b"a struct of some size",
        &buffer.at(9),
        &7_u8,
    ];
    let expected = [
        (-2_i16).to_ne_bytes().to_vec(),
        1.5_f32.to_ne_bytes().to_vec(),
        b"a struct of some size".to_vec(),
        (buffer.address() + 9).to_ne_bytes().to_vec(),
        vec![7],
    ];
    for count in [0, 5, 8, 9, 40] {
        // SAFETY: the kernel accesses no memory.
        unsafe { stream.launch(&kernel, Grid::linear(1, 1), &kinds.repeat(8)[..count]) }.unwrap();
        assert!(
            receiver
                .recv()
                .unwrap()
                .iter()
                .eq(expected.iter().cycle().take(count))
        );
    }
}

#[test]
fn globals_are_read_written_and_passed_by_name() {
    let Some(device) = open_nvidia_device() else {
        return;
    };
    let (module, stream) = (load_module(&device), device.stream().unwrap());
    let (table, kernel) = (
        module.global("table").unwrap(),
        module.kernel("count").unwrap(),
    );
    assert!(matches!(module.global("absent"), Err(Error::NotFound(_))));
    drop(module);
    device.write(&table, &10_u32.to_ne_bytes()).unwrap();
    // SAFETY: the kernel accesses only the table's first word.
    unsafe {
        stream.launch(
            &kernel,
            Grid::linear(1, 1),
            &[&table, &0_u64, &1_u64, &5_u32],
        )
    }
    .unwrap();
    let mut words = [[0; 4]; 4];
    stream.read(&table, words.as_flattened_mut()).unwrap();
    assert_eq!(words.map(u32::from_ne_bytes), [15, 2, 3, 4]);
    assert!(device.write(&table, &[0; 17]).is_err());
}

#[test]
fn compatible_cubins_and_fatbins_load_and_run() {
    let Some(device) = open_nvidia_device() else {
        return;
    };
    let stream = device.stream().unwrap();
    let files: [&[u8]; 4] = [
        include_bytes!("../images/sm_75.ptx"),
        include_bytes!("../images/sm_90a.cubin"),
        include_bytes!("../images/lz4.fatbin"),
        include_bytes!("../images/zstd.fatbin"),
    ];
    for (file, value) in files.into_iter().zip(1_u8..) {
        let module = match load_image(&device, file) {
            Err(Error::Image(reason)) if reason.starts_with("no image is compatible") => {
                common::skip_test(&reason);
                continue;
            }
            module => module.unwrap(),
        };
        let (kernel, counter) = (
            module.kernel("wide").unwrap(),
            module.global("counter").unwrap(),
        );
        // SAFETY: the kernel stores one word of its second argument in the counter.
        unsafe { stream.launch(&kernel, Grid::linear(1, 1), &[&3_u8, &[value; 32]]) }.unwrap();
        let mut bytes = [0; 4];
        stream.read(&counter, &mut bytes).unwrap();
        assert_eq!(bytes, [value; 4]);
    }
}

#[test]
fn incompatible_image_error_names_both_targets() {
    let device = open_test_device();
    let device_target = if common::is_cpu() {
        "CPU"
    } else {
        &device.info().target
    };
    for (file, image_target) in [
        (PTX.replace("sm_70", "sm_990a").as_bytes(), "sm_990a"),
        (
            PTX.replace(".version 7.0", ".version 99.1").as_bytes(),
            "99.1",
        ),
        (include_bytes!("../images/v3.co"), "gfx90a"),
    ] {
        let error = load_image(&device, file).unwrap_err();
        assert!(
            matches!(&error, Error::Image(reason) if reason.contains(device_target) && reason.contains(image_target)),
            "{error}"
        );
    }
}

#[test]
fn truncated_or_unrecognized_image_is_rejected_before_driver() {
    let cubin = include_bytes!("../images/sm_90a.cubin");
    let fatbin = include_bytes!("../images/zstd.fatbin");
    for file in [
        &cubin[..cubin.len() / 2],
        &fatbin[..fatbin.len() - 9],
        b"",
        b"\x89PNG\r\n",
    ] {
        assert!(matches!(
            load_image(&open_test_device(), file),
            Err(Error::Image(_))
        ));
    }
}

#[test]
fn stack_and_heap_limits_can_be_raised() {
    let Some(device) = open_nvidia_device().filter(|_| common::enter_subprocess()) else {
        return;
    };
    for (limit, bytes) in [(Limit::Stack, 4096), (Limit::Heap, 32 << 20)] {
        assert!(device.limit(limit).unwrap() < bytes);
        device.set_limit(limit, bytes).unwrap();
        assert!(device.limit(limit).unwrap() >= bytes);
    }
}

#[test]
fn closure_that_owns_map_is_dropped_while_another_kernel_runs() {
    // Other tests must not see the blocked stream, which delays every free on the CPU device.
    if !common::enter_subprocess() {
        return;
    }
    let device = Device::open(gpudev::Selector::Cpu).unwrap();
    let map = Arc::new(device.alloc_host(4).unwrap().map().unwrap());
    let weak_map = Arc::downgrade(&map);
    let kernel = Kernel::from_fn(&device, move |_, _| map.write_u32(0, 1).unwrap()).unwrap();
    let _blocker = StreamBlocker::new(&device.stream().unwrap());
    drop(kernel);
    assert_eq!(weak_map.strong_count(), 0);
}
