//! Tests the image reader on the files that `tests/images/build.sh` generates.

mod amd_metadata;
mod containers;

use gpudev::Error;
use gpudev::image::{self, Format, Image};
use gpudev::probe::{BackendKind, DeviceInfo};

const PTX: &str = include_str!("../images/sm_75.ptx");
const CUBIN: &[u8] = include_bytes!("../images/sm_90a.cubin");
const LZ4_FATBIN: &[u8] = include_bytes!("../images/lz4.fatbin");
const ZSTD_FATBIN: &[u8] = include_bytes!("../images/zstd.fatbin");
const V3: &[u8] = include_bytes!("../images/v3.co");
const V4: &[u8] = include_bytes!("../images/v4.co");
const V5: &[u8] = include_bytes!("../images/v5.co");
const V6: &[u8] = include_bytes!("../images/v6.co");
const ZSTD_BUNDLE: &[u8] = include_bytes!("../images/zstd.hipfb");
const BINARIES: [&[u8]; 8] = [CUBIN, LZ4_FATBIN, ZSTD_FATBIN, V3, V4, V5, V6, ZSTD_BUNDLE];

fn read_single_image(file: &[u8]) -> Image<'_> {
    let [image] = image::read(file).unwrap().try_into().unwrap();
    image
}

fn get_error_message(file: &[u8]) -> String {
    match image::read(file) {
        Err(Error::Image(message)) if !message.contains('\n') => message,
        other => panic!("expected a single-line Error::Image, got: {other:?}"),
    }
}

fn get_sorted_globals<'a>(image: &'a Image<'_>) -> Vec<(&'a str, u64)> {
    let mut matching: Vec<_> = image.globals.iter().map(|g| (&*g.name, g.size)).collect();
    matching.sort();
    matching
}

fn get_argument_offsets(image: &Image<'_>, kernel: &str) -> Vec<Option<u32>> {
    let arguments = image.kernel(kernel).unwrap().arguments.iter();
    arguments.filter(|a| !a.hidden).map(|a| a.offset).collect()
}

fn make_device_info(target: &str) -> DeviceInfo {
    let mut device = DeviceInfo::default();
    device.backend = if target.starts_with("sm_") {
        BackendKind::Cuda
    } else {
        BackendKind::Hsa
    };
    device.name = "Test GPU".into();
    device.target = target.into();
    device.driver_version = (13, 0);
    device
}

/// Builds an offload bundle with unaligned `entries`, as clang-offload-bundler does by default.
fn build_bundle(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut file = b"__CLANG_OFFLOAD_BUNDLE__".to_vec();
    file.extend((entries.len() as u64).to_le_bytes());
    let mut offset = file.len() + entries.iter().map(|(id, _)| 24 + id.len()).sum::<usize>();
    for (id, code) in entries {
        file.extend(
            [offset, code.len(), id.len()]
                .map(|n| (n as u64).to_le_bytes())
                .concat(),
        );
        file.extend(id.bytes());
        offset += code.len();
    }
    file.extend(entries.iter().flat_map(|(_, code)| *code));
    file
}

#[test]
fn every_format_reports_the_same_arguments_and_globals() {
    for file in BINARIES.into_iter().chain([PTX.as_bytes()]) {
        for image in image::read(file).unwrap() {
            let sizes = |name| image.kernel(name).unwrap().argument_sizes();
            assert_eq!(sizes("scale"), [8, 1, 16, 2, 8], "{image}");
            assert_eq!(
                get_argument_offsets(&image, "scale"),
                [0, 8, 16, 32, 40].map(Some)
            );
            assert_eq!(sizes("nothing"), []);
            assert_eq!(
                get_sorted_globals(&image),
                [("counter", 4), ("table", 256), ("weights", 60)],
                "{image}"
            );
            if !image.target.starts_with("gfx") {
                assert_eq!(image.kernels.len(), 4);
                assert_eq!(sizes("large"), [4, 5000, 4], "{image}");
                assert_eq!(sizes("wide"), [1, 32]);
            }
        }
    }
}

#[test]
fn targets_and_versions_are_read() {
    let names = |file| {
        let mut names: Vec<_> = image::read(file)
            .unwrap()
            .iter()
            .map(Image::to_string)
            .collect();
        names.sort();
        names.join(", ")
    };
    assert_eq!(names(PTX.as_bytes()), "PTX 9.0 for sm_75");
    assert_eq!(names(CUBIN), "cubin for sm_90a");
    assert_eq!(names(LZ4_FATBIN), "PTX 9.0 for sm_80, cubin for sm_80");
    assert_eq!(
        names(ZSTD_FATBIN),
        "PTX 9.0 for sm_120, cubin for sm_100f, cubin for sm_120, cubin for sm_90, cubin for sm_90a"
    );
    assert_eq!(names(V3), "AMD code object v3 for gfx90a:sramecc+:xnack-");
    assert_eq!(names(V5), "AMD code object v5 for gfx942");
    assert_eq!(
        names(ZSTD_BUNDLE),
        "AMD code object v4 for gfx942:sramecc+:xnack-, AMD code object v6 for gfx11-generic"
    );
}

#[test]
fn reads_the_target_of_cuda_12_cubins_from_e_flags() {
    // The header that ptxas 12.4 writes for sm_90a.
    let mut cubin = CUBIN.to_vec();
    cubin[7..9].copy_from_slice(&[0x33, 7]);
    cubin[48..52].copy_from_slice(&0x004b_0d5a_u32.to_le_bytes());
    assert_eq!(read_single_image(&cubin).target, "sm_90a");
}

#[test]
fn ptx_omits_architecture_dependent_offsets() {
    assert_eq!(
        get_argument_offsets(&read_single_image(PTX.as_bytes()), "wide"),
        [Some(0), None]
    );
    assert_eq!(
        get_argument_offsets(&read_single_image(CUBIN), "wide"),
        [Some(0), Some(16)]
    );
}

#[test]
fn reads_ptx_in_every_text_encoding() {
    let plain = read_single_image(PTX.as_bytes());
    assert_eq!(plain.functions, ["look_up"]);
    let utf16 = format!("\u{feff}{PTX}");
    for file in [
        PTX.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{PTX}\0\0").into_bytes(),
        format!("/* .entry ghost() {{ \n .version 1.0 */ // Größe {{\n{PTX}// end").into_bytes(),
        [b"// Latin-1: \xe9\n", PTX.as_bytes()].concat(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        utf16.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        let image = read_single_image(&file);
        assert_eq!(
            (image.format, &image.kernels),
            (plain.format, &plain.kernels)
        );
        let text = image.ptx().unwrap();
        assert!(text.is_ascii() && !text.contains('\0') && text.starts_with('/'));
    }
}

#[test]
fn distinguishes_ptx_declarations_from_definitions() {
    let image = read_single_image(include_bytes!("../images/rare_syntax.ptx"));
    assert_eq!(image.format, Format::Ptx { version: (8, 0) });
    assert_eq!(image.target, "sm_90a");
    assert_eq!(image.functions, ["later", "$marked"]);
    let names: Vec<_> = image.kernels.iter().map(|kernel| &kernel.name).collect();
    assert_eq!(names, ["pointers", "bare"]);
    assert_eq!(
        get_argument_offsets(&image, "pointers"),
        [0, 8, 16].map(Some)
    );
    assert_eq!(
        get_sorted_globals(&image),
        [("first", 4), ("grid", 24), ("second", 64), ("vector", 16)]
    );
}

#[test]
fn reports_hidden_arguments_and_the_declared_kernarg_size() {
    for (file, hidden, kernarg_size) in [(V3, 7, 104), (V4, 7, 104), (V5, 19, 304), (V6, 19, 304)] {
        let image = read_single_image(file);
        let kernel = image.kernel("scale").unwrap();
        let matching = kernel.arguments.iter().filter(|argument| argument.hidden);
        assert_eq!(matching.count(), hidden, "{image}");
        assert_eq!(kernel.amd.as_ref().unwrap().kernarg_size, kernarg_size);
    }
}

#[test]
fn reads_bundle_entries_at_any_alignment() {
    let file = build_bundle(&[
        ("host-x86_64-unknown-linux-gnu-", b"odd"),
        ("hipv4-amdgcn-amd-amdhsa--gfx942", V5),
        ("hip-spirv64-amd-amdhsa--amdgcnspirv", b"\x03\x02\x23\x07"),
        ("hip-amdgcn-amd-amdhsa-gfx90a", V3),
    ]);
    assert_eq!(
        image::read(&file).unwrap(),
        [read_single_image(V5), read_single_image(V3)]
    );
    let bitcode = build_bundle(&[("hip-amdgcn-amd-amdhsa--gfx942", b"BC\xc0\xde")]);
    assert!(get_error_message(&bitcode).contains("LLVM bitcode"));
    assert!(get_error_message(&build_bundle(&[])).contains("no AMD code object"));
}

#[test]
fn compatibility_follows_vendor_rules_and_errors_name_both_targets() {
    let ptx = PTX.as_bytes();
    for (file, target, compatible, incompatible) in [
        (ptx, "sm_90", "sm_90 sm_100 sm_120", "sm_89 gfx942"),
        (ptx, "sm_100", "sm_100 sm_120", "sm_90"),
        (ptx, "sm_90a", "sm_90", "sm_89 sm_100"),
        (ptx, "sm_100f", "sm_100 sm_103", "sm_90 sm_110 sm_120"),
        (CUBIN, "sm_86", "sm_86 sm_89", "sm_80 sm_90"),
        (CUBIN, "sm_120", "sm_120 sm_121", "sm_100 sm_130"),
        (CUBIN, "sm_100a", "sm_100", "sm_103"),
        (
            V5,
            "gfx942",
            "gfx942:sramecc+:xnack- gfx942:xnack+",
            "gfx90a sm_90",
        ),
        (
            V5,
            "gfx90a:xnack+",
            "gfx90a:sramecc-:xnack+",
            "gfx90a:xnack- gfx90a",
        ),
        (
            V5,
            "gfx90a:sramecc-",
            "gfx90a:sramecc-:xnack+",
            "gfx90a:sramecc+:xnack-",
        ),
        (
            V6,
            "gfx9-generic",
            "gfx900:xnack- gfx90c",
            "gfx908 gfx90a gfx942",
        ),
        (
            V6,
            "gfx9-4-generic:xnack-",
            "gfx942:xnack- gfx950",
            "gfx942:xnack+ gfx906",
        ),
        (V6, "gfx10-3-generic", "gfx1030 gfx1036", "gfx1010 gfx1100"),
        (V6, "gfx11-generic", "gfx1100 gfx1151", "gfx1030 gfx1201"),
        (V6, "gfx12-generic", "gfx1201", "gfx1250"),
    ] {
        let mut image = read_single_image(file);
        image.target = target.into();
        for device_target in compatible.split(' ') {
            image.check_fit(&make_device_info(device_target)).unwrap();
        }
        for device_target in incompatible.split(' ') {
            let message = image
                .check_fit(&make_device_info(device_target))
                .unwrap_err()
                .to_string();
            assert!(
                message.contains(target) && message.contains(device_target),
                "{message}"
            );
        }
    }
    let message = read_single_image(CUBIN)
        .check_fit(&DeviceInfo::default())
        .unwrap_err();
    assert!(message.to_string().contains("the CPU device"));
}

#[test]
fn ptx_newer_than_the_driver_names_both_versions() {
    let mut gpu = make_device_info("sm_90");
    for (cuda, compatible, too_new) in [
        ((12, 0), "8.0", "8.1"),
        ((12, 6), "8.5", "8.6"),
        ((12, 8), "8.7", "9.0"),
        ((13, 0), "9.0", "9.1"),
    ] {
        gpu.driver_version = cuda;
        let check = |isa| {
            read_single_image(format!(".version {isa} .target sm_70").as_bytes()).check_fit(&gpu)
        };
        check(compatible).unwrap();
        let message = check(too_new).unwrap_err().to_string();
        assert!(
            message.contains(compatible) && message.contains(too_new),
            "{message}"
        );
    }
}

#[test]
fn the_best_image_is_the_most_specific() {
    let mut images = image::read(ZSTD_FATBIN).unwrap();
    images.extend([V5, V4, V6].map(read_single_image));
    for (device_target, best) in [
        ("sm_90", "cubin for sm_90a"),
        ("sm_103", "cubin for sm_100f"),
        ("sm_121", "cubin for sm_120"),
        ("sm_130", "PTX 9.0 for sm_120"),
        (
            "gfx942:sramecc+:xnack-",
            "AMD code object v4 for gfx942:sramecc+:xnack-",
        ),
        ("gfx942:sramecc+:xnack+", "AMD code object v5 for gfx942"),
        ("gfx1102", "AMD code object v6 for gfx11-generic"),
    ] {
        assert_eq!(
            image::best(&images, &make_device_info(device_target))
                .unwrap()
                .to_string(),
            best
        );
    }
    let message = image::best(&images, &make_device_info("sm_80"))
        .unwrap_err()
        .to_string();
    assert!(images.iter().all(|image| message.contains(&image.target)));
}

#[test]
fn errors_name_the_unsupported_format() {
    let this_program = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    let mut version_2 = V3.to_vec();
    version_2[8] = 0;
    for (file, expected_text) in [
        (&b""[..], "empty"),
        (b"BC\xc0\xde\x35\x14", "LLVM bitcode"),
        (b"\x03\x02\x23\x07", "SPIR-V"),
        (include_bytes!("../images/kernels.cu"), "CUDA or HIP source"),
        (b"hello\n", "text"),
        (b"\0\x01\x02", "binary"),
        (&this_program, "not GPU code"),
        (&version_2, "version 2"),
    ] {
        assert!(
            get_error_message(file).contains(expected_text),
            "{}",
            get_error_message(file)
        );
    }
}

#[test]
fn rejects_files_truncated_at_any_length() {
    let uncompressed_bundle = build_bundle(&[("hipv4-amdgcn-amd-amdhsa--gfx942", V5)]);
    for file in BINARIES.into_iter().chain([&*uncompressed_bundle]) {
        for length in 24..file.len() {
            let message = get_error_message(&file[..length]);
            assert!(message.contains("truncated"), "{length}: {message}");
        }
    }
    let (start, end) = (PTX.rfind(".visible").unwrap(), PTX.rfind('}').unwrap());
    for length in start + 1..=end {
        assert!(get_error_message(&PTX.as_bytes()[..length]).contains("truncated"));
    }
}

#[test]
fn rejects_a_wrong_decompressed_size() {
    const DECOMPRESSED_SIZE_FIELD: std::ops::Range<usize> = 72..80;
    for fatbin in [LZ4_FATBIN, ZSTD_FATBIN] {
        for (size, expected_text) in [(100, "damaged"), (1 << 29, "declares"), (u64::MAX, "limit")]
        {
            let mut file = fatbin.to_vec();
            file[DECOMPRESSED_SIZE_FIELD].copy_from_slice(&size.to_le_bytes());
            assert!(
                get_error_message(&file).contains(expected_text),
                "{}",
                get_error_message(&file)
            );
        }
    }
}

#[test]
fn random_corruption_gives_an_image_or_a_single_line_error() {
    let mut random = fastrand::Rng::with_seed(7);
    for file in BINARIES.into_iter().chain([PTX.as_bytes()]) {
        for _ in 0..300 {
            let mut file = file.to_vec();
            for _ in 0..random.usize(1..8) {
                let offset = random.usize(..file.len());
                file[offset] = random.u8(..);
            }
            if image::read(&file).is_err() {
                get_error_message(&file);
            }
        }
    }
}
