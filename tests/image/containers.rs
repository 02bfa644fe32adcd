//! Files with several containers, groups of images, and unknown entries.

use super::*;

const KIND_PTX: u16 = 1;
const KIND_CUBIN: u16 = 2;
const KIND_LINK_TIME_IR: u16 = 8;
const KIND_GROUP: u16 = 0x100;
const AMD_ENTRY_ID: &str = "hipv4-amdgcn-amd-amdhsa--gfx942";

fn describe_images(file: &[u8]) -> Vec<String> {
    let images = image::read(file).unwrap();
    images
        .iter()
        .map(|image| format!("{}: {image}", image.container))
        .collect()
}

fn write_u32(header: &mut [u8], offset: usize, value: usize) {
    header[offset..][..4].copy_from_slice(&(value as u32).to_le_bytes());
}

/// The fixed 64 bytes of a fatbin entry's header, for sm_90.
fn build_header(kind: u16, size_or_offset: usize, payload_size: usize) -> Vec<u8> {
    let mut header = vec![0; 64];
    for (offset, value) in [
        (0, kind.into()),
        (4, size_or_offset),
        (8, payload_size),
        (28, 90),
    ] {
        write_u32(&mut header, offset, value);
    }
    header
}

fn build_entry(kind: u16, payload: &[u8]) -> Vec<u8> {
    [&build_header(kind, 64, payload.len()), payload].concat()
}

fn build_fatbin(entries: &[Vec<u8>]) -> Vec<u8> {
    let entries = entries.concat();
    let size = (entries.len() as u64).to_le_bytes();
    [&b"\x50\xed\x55\xba\x01\0\x10\0"[..], &size, &entries].concat()
}

/// An LZ4 group as `nvcc --concat` writes it. The member headers cycle through three sizes: with
/// no strings, with options, and with a name.
fn build_group(members: &[(u16, &[u8])]) -> Vec<u8> {
    let (mut headers, mut block) = (Vec::new(), Vec::new());
    for (index, &(kind, code)) in members.iter().enumerate() {
        let mut header = build_header(kind, block.len(), code.len());
        if index % 3 == 1 {
            header.extend(b"\x48\0\0\0\x08\0\0\0-O3 -G  \0\0\0\0\0\0\0\0");
            write_u32(&mut header, 20, 64);
        } else if index % 3 == 2 {
            header.extend(b"a.cu\0\0\0\0");
            write_u32(&mut header, 32, 64);
            write_u32(&mut header, 36, 4);
        }
        headers.extend(header);
        block.extend(code);
    }
    let compressed = lz4_flex::block::compress(&block);
    let mut group = build_header(KIND_GROUP, 72 + headers.len(), compressed.len());
    group.resize(72, 0);
    for (offset, value) in [
        (16, compressed.len()),
        (40, 0x2000),
        (56, block.len()),
        (64, members.len()),
        (68, 8 + headers.len()),
    ] {
        write_u32(&mut group, offset, value);
    }
    [group, headers, compressed].concat()
}

#[test]
fn reads_every_member_of_a_group() {
    let (ptx, cubin) = ((KIND_PTX, PTX.as_bytes()), (KIND_CUBIN, CUBIN));
    let file = build_fatbin(&[
        build_entry(KIND_CUBIN, CUBIN),
        build_group(&[ptx, cubin, ptx, cubin]),
    ]);
    assert_eq!(
        image::read(&file).unwrap(),
        [CUBIN, ptx.1, CUBIN, ptx.1, CUBIN].map(read_single_image)
    );
}

#[test]
fn rejects_a_group_whose_headers_are_inconsistent() {
    const SECOND_MEMBER: usize = 72 + 64;
    for (offset, value) in [
        (64, 1),
        (64, 3),
        (SECOND_MEMBER + 4, 1 << 30),
        (72 + 8, CUBIN.len() + 8),
    ] {
        let mut group = build_group(&[(KIND_CUBIN, CUBIN); 2]);
        write_u32(&mut group, offset, value);
        assert!(
            get_error_message(&build_fatbin(&[group])).contains("damaged"),
            "offset {offset}"
        );
    }
}

#[test]
fn reads_concatenated_fatbins_and_selects_an_image_from_each() {
    let only_ir = build_fatbin(&[build_entry(KIND_LINK_TIME_IR, b"IR")]);
    let file = [LZ4_FATBIN, &[0; 24], &only_ir, ZSTD_FATBIN, &[0; 3]].concat();
    let images = image::read(&file).unwrap();
    assert_eq!(
        Vec::from_iter(images.iter().map(|image| image.container)),
        [0, 0, 1, 1, 1, 1, 1]
    );
    for (target, expected) in [
        ("sm_90", &["PTX 9.0 for sm_80", "cubin for sm_90a"][..]),
        ("sm_86", &["cubin for sm_80"]),
    ] {
        let selected = image::select_per_container(&images, &make_device_info(target)).unwrap();
        assert_eq!(
            Vec::from_iter(selected.into_iter().map(Image::to_string)),
            expected
        );
    }
    assert!(image::select_per_container(&images, &make_device_info("sm_70")).is_err());
}

#[test]
fn reads_concatenated_bundles_whether_compressed_or_not() {
    let uncompressed = build_bundle(&[(AMD_ENTRY_ID, V5)]);
    // Version 1 lacks the total size that follows the method in version 2.
    assert_eq!(ZSTD_BUNDLE[4], 2);
    let version_1 = [b"CCOB\x01\0", &ZSTD_BUNDLE[6..8], &ZSTD_BUNDLE[12..]].concat();
    let file = [
        &uncompressed[..],
        &[0; 4096],
        ZSTD_BUNDLE,
        &version_1,
        &[0; 5],
        &uncompressed,
    ]
    .concat();
    let images = image::read(&file).unwrap();
    assert_eq!(
        Vec::from_iter(images.iter().map(|image| image.container)),
        [0, 1, 1, 2, 2, 3]
    );
    assert_eq!(images[5].code, V5);
}

#[test]
fn rejects_a_truncated_second_container_and_trailing_data() {
    for container in [
        LZ4_FATBIN,
        ZSTD_BUNDLE,
        &build_bundle(&[(AMD_ENTRY_ID, V5)]),
    ] {
        for trailer in [
            &container[..3],
            &container[..container.len() - 1],
            &[0xff; 100],
        ] {
            assert!(
                get_error_message(&[container, trailer].concat()).contains("truncated or damaged")
            );
        }
    }
}

#[test]
fn the_decompression_limit_covers_the_whole_file() {
    const DECOMPRESSED_SIZE_OFFSET: usize = 12;
    let mut second = ZSTD_BUNDLE.to_vec();
    write_u32(
        &mut second,
        DECOMPRESSED_SIZE_OFFSET,
        image::MAX_UNPACKED as usize,
    );
    assert!(get_error_message(&[ZSTD_BUNDLE, &second].concat()).contains("limit"));
}

#[test]
fn lists_unknown_entries_and_never_selects_them() {
    let fatbin = build_fatbin(&[
        build_entry(0x80, b"new"),
        build_group(&[(0x40, b"newer"), (KIND_CUBIN, CUBIN)]),
    ]);
    assert_eq!(
        describe_images(&fatbin),
        [
            "0: fatbin entry of unknown kind 0x80 for sm_90",
            "0: fatbin entry of unknown kind 0x40 for sm_90",
            "0: cubin for sm_90a"
        ]
    );
    let images = image::read(&fatbin).unwrap();
    assert_eq!(
        image::best(&images, &make_device_info("sm_90"))
            .unwrap()
            .format,
        Format::Cubin
    );
    let error = image::best(&images, &make_device_info("sm_80")).unwrap_err();
    assert!(error.to_string().contains("unknown kind 0x80"));

    let bundle = build_bundle(&[
        ("hip-future-\u{9b}", b"new"),
        ("openmp-nvptx64-nvidia-cuda--sm_90a", CUBIN),
        ("openmp-nvptx64-nvidia-cuda--sm_75", PTX.as_bytes()),
    ]);
    assert_eq!(
        describe_images(&bundle),
        [
            r#"0: unknown bundle entry for "hip-future-\u{9b}""#,
            "0: cubin for sm_90a",
            "0: PTX 9.0 for sm_75"
        ]
    );
}
