//! Module loading, and the dispatch packet and arguments of a launch.

use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;

use gpudev::compute::{Argument, Limit};
use gpudev::{Device, Error, Grid};

use crate::common::skip_test;
use crate::mock::*;
use crate::scale::*;

const GRID: Grid = Grid {
    blocks: [70_000, 6, 5],
    threads: [4, 3, 2],
    shared_bytes: 96,
};
/// The offset in a report: after the 64-byte packet and 48 bytes of explicit arguments.
const HIDDEN_ARGUMENTS_OFFSET: usize = 64 + 48;

fn capture_dispatch(device: &Device, file: &[u8], grid: Grid) -> Vec<u8> {
    let scale = ScaleKernel(load_module(device, file).unwrap().kernel("scale").unwrap());
    let (stream, output) = (device.stream().unwrap(), device.alloc_host(1024).unwrap());
    let mut bytes = vec![0xff; 1024];
    device.write(&output, &bytes).unwrap();
    scale
        .launch_on(&stream, grid, Operation::Report, &output, 0x1122_3344_5566)
        .unwrap();
    stream.synchronize().unwrap();
    device.read(&output, &mut bytes).unwrap();
    assert_eq!(parse_numbers(&bytes[64..], 8), [output.address()]);
    assert_eq!(bytes[80..98], [&[0xab; 16][..], &[0xfe, 0xff]].concat());
    assert_eq!(parse_numbers(&bytes[104..], 8), [0x1122_3344_5566]);
    bytes
}

fn parse_numbers<const N: usize>(bytes: &[u8], size: usize) -> [u64; N] {
    std::array::from_fn(|index| {
        let number = bytes[index * size..][..size].iter().rev();
        number.fold(0, |value, &byte| value << 8 | u64::from(byte))
    })
}

/// The offsets come from "Code Object V5 Metadata" in LLVM's guide, not from our image reader.
#[test]
fn each_version_gets_its_packet_and_hidden_arguments() {
    with_mock("", |_| {
        for (gpu, file, version) in [
            (GFX90A, V3, 3),
            (GFX942, V4, 4),
            (GFX942, V5, 5),
            (GFX1100, V6, 6),
        ] {
            let bytes = capture_dispatch(&open_gpu(gpu), file, GRID);
            assert_eq!(parse_numbers(&bytes[2..], 2), [3, 4, 3, 2]);
            assert_eq!(parse_numbers(&bytes[12..], 4), [280_000, 18, 10, 0, 96]);

            let mut hidden = vec![0; if version < 5 { 56 } else { 256 }];
            let actual = &bytes[HIDDEN_ARGUMENTS_OFFSET..][..hidden.len()];
            if version >= 5 {
                hidden[..12].copy_from_slice(&GRID.blocks.map(u32::to_le_bytes).concat());
                hidden[12..18].copy_from_slice(&[4, 0, 3, 0, 2, 0]);
                hidden[64] = 3;
                assert_ne!(parse_numbers(&actual[200..], 8), [0], "the queue's address");
                hidden[200..208].copy_from_slice(&actual[200..208]);
            }
            assert_eq!(actual, hidden, "version {version}");
        }
        let bytes = capture_dispatch(&open_gpu(GFX942), V5, Grid::linear(9, 64));
        assert_eq!((bytes[2], bytes[HIDDEN_ARGUMENTS_OFFSET + 64]), (1, 1));
    });
}

#[test]
fn launch_enforces_packet_and_kernel_limits() {
    with_mock("", |_| {
        let device = open_gpu(GFX942);
        let (stream, output) = (device.stream().unwrap(), allocate_list(&device).unwrap());
        let scale = ScaleKernel::new(&device);
        let get_launch_error =
            |grid| expect_error(scale.launch_on(&stream, grid, Operation::Append, &output, 1));
        assert!(get_launch_error(Grid::linear(1 << 24, 256)).contains("4294967295 work items"));
        assert!(get_launch_error(Grid::linear((1 << 24) + 1, 256)).contains("work items"));
        assert!(
            get_launch_error(Grid {
                shared_bytes: 65_537,
                ..GRID
            })
            .contains("65536")
        );
        assert!(get_launch_error(Grid::linear(1, 257)).contains("at most 256 threads"));
        assert!(get_launch_error(Grid::linear(1, 0)).contains("is 0"));
        let (other, operation) = (open_gpu(GFX90A).stream().unwrap(), Operation::Append as u8);
        assert!(
            expect_error(scale.launch(&other, Operation::Append, &output, 1))
                .contains("another device")
        );
        // SAFETY: the arguments are rejected, so no kernel runs.
        let get_argument_error =
            |arguments| expect_error(unsafe { stream.launch(&scale.0, GRID, arguments) });
        let (too_few, wrong_size): (&[&dyn Argument], &[&dyn Argument]) = (
            &[&output],
            &[&output, &operation, &[0_u8; 16], &0_u32, &0_u64],
        );
        assert!(get_argument_error(too_few).contains("takes 5 arguments, not 1"));
        assert!(get_argument_error(wrong_size).contains("has 2 bytes, not 4"));
        assert_eq!(read_entries(&device, &output), Ok(vec![]));

        let segments = load_module(&device, V5)
            .unwrap()
            .kernel("segments")
            .unwrap();
        // SAFETY: the mock only copies the packet and the arguments to `out`.
        let launch = |threads| unsafe {
            stream.launch(
                &segments,
                Grid { threads, ..GRID },
                &[&output, &0_u32, &0_u32],
            )
        };
        assert!(expect_error(launch([128, 1, 1])).contains("[64, 2, 1]"));
        launch([64, 2, 1]).unwrap();
        let mut bytes = [0; 512];
        stream.read(&output, &mut bytes).unwrap();
        let [stack, shared] = parse_numbers(&bytes[24..], 4);
        assert!(stack >= 400 && shared == 128 + 96, "{stack} and {shared}");
        assert_eq!(
            parse_numbers(&bytes[64 + 16 + 120..], 4),
            [96],
            "the dynamic part"
        );
    });
}

#[test]
fn kernels_and_globals_are_found_by_name_in_the_compatible_image() {
    with_mock("", |_| {
        for gpu in [GFX942, GFX1100] {
            let device = open_gpu(gpu);
            let module = load_module(&device, BUNDLE).unwrap();
            let scale = module.kernel("scale").unwrap();
            assert_eq!(
                (scale.argument_sizes(), scale.max_threads()),
                (Some(&[8, 1, 16, 2, 8][..]), 256)
            );
            let (table, mut bytes) = (module.global("table").unwrap(), [9; 8]);
            device.read(&table, &mut bytes).unwrap();
            assert_eq!((table.size(), bytes), (256, [1, 0, 0, 0, 2, 0, 0, 0]));
            assert!(matches!(module.kernel("table"), Err(Error::NotFound(_))));
            assert!(matches!(module.global("scale.kd"), Err(Error::NotFound(_))));
            assert!(expect_error(module.global("counter")).contains("visibility"));
        }
        let message = expect_error(load_module(&open_gpu(GFX90A), BUNDLE));
        assert!(
            ["gfx90a", "gfx942", "gfx11-generic"]
                .iter()
                .all(|name| message.contains(name))
        );
    });
}

#[test]
fn code_object_newer_than_the_runtime_is_reported() {
    with_mock("old", |_| {
        let device = open_gpu(GFX942);
        let message = expect_error(load_module(&device, V5));
        assert!(
            message.contains("v5") && message.contains("newer than the runtime"),
            "{message}"
        );
        load_module(&device, V4).unwrap();
    });
}

#[test]
fn stack_limit_applies_to_kernels_with_a_dynamic_stack() {
    with_mock("", |_| {
        let device = open_gpu(GFX942);
        device.set_limit(Limit::Stack, 5000).unwrap();
        assert!(device.set_limit(Limit::Stack, 1 << 20).is_err());
        assert!(matches!(
            device.limit(Limit::Heap),
            Err(Error::Unsupported(_))
        ));

        // In MessagePack, false and true differ in their last bit.
        let (mut dynamic, key) = (V5.to_vec(), b".uses_dynamic_stack");
        let offset = V5.windows(key.len()).position(|window| window == key);
        dynamic[offset.unwrap() + key.len()] |= 1;
        let stack = |file| parse_numbers(&capture_dispatch(&device, file, GRID)[24..], 4);
        assert_eq!((stack(V5), stack(&dynamic)), ([0], [5000]));
    });
}

#[test]
fn arguments_beyond_the_declared_kernarg_size_reach_the_kernel() {
    with_mock("", |_| {
        // The value is a MessagePack uint16: one type byte, then 304 in big-endian order.
        let (mut understated, key) = (V5.to_vec(), b".kernarg_segment_size\xcd");
        let offset = V5.windows(key.len()).position(|window| window == key);
        let size_field = &mut understated[offset.unwrap() + key.len()..][..2];
        assert_eq!(size_field, 304_u16.to_be_bytes());
        size_field.copy_from_slice(&20_u16.to_be_bytes());

        // `capture_dispatch` checks the explicit arguments, which end at offset 48.
        let bytes = capture_dispatch(&open_gpu(GFX942), &understated, GRID);
        let block_counts = parse_numbers(&bytes[HIDDEN_ARGUMENTS_OFFSET..], 4);
        assert_eq!(block_counts, GRID.blocks.map(u64::from));
    });
}

#[test]
fn loading_a_module_runs_its_global_constructors_once() {
    with_mock("", |mock| {
        let code_object = tempfile::NamedTempFile::new().unwrap();
        let compiled = Command::new("clang-19")
            .args([
                "-O2",
                "-target",
                "amdgcn-amd-amdhsa",
                "-mcpu=gfx942",
                "-nogpulib",
            ])
            .arg(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/tests/hsa/constructor.c"
            ))
            .arg("-o")
            .arg(code_object.path())
            .status();
        let Ok(status) = compiled else {
            return skip_test("needs clang-19");
        };
        assert!(status.success());
        let device = open_gpu(GFX942);
        load_module(&device, V5).unwrap();
        assert_eq!(mock.get_counter("init_launches").load(SeqCst), 0);
        load_module(&device, &std::fs::read(&code_object).unwrap()).unwrap();
        assert_eq!(mock.get_counter("init_launches").load(SeqCst), 1);
    });
}

#[test]
fn a_module_has_the_kernels_of_every_concatenated_bundle() {
    with_mock("", |_| {
        let code = include_bytes!("../images/compute.co");
        let id = b"hipv4-amdgcn-amd-amdhsa--gfx942";
        // The entry count, then the entry's offset, its size and the length of its ID.
        let table = [1, 56 + id.len(), code.len(), id.len()].map(usize::to_le_bytes);
        let magic = b"__CLANG_OFFLOAD_BUNDLE__";
        let file = [magic, table.as_flattened(), id, code, &[0; 9], BUNDLE].concat();

        let device = open_gpu(GFX942);
        let module = load_module(&device, &file).unwrap();
        module.kernel("count").unwrap();
        assert_eq!(module.global("table").unwrap().size(), 256);
        assert!(matches!(module.kernel("absent"), Err(Error::NotFound(_))));
        // This launches `scale`, from the second bundle, and checks its arguments.
        capture_dispatch(&device, &file, GRID);
    });
}
