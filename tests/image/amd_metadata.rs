//! AMD metadata as hand-written assembly has it.

use super::*;

const ELF_FLAGS_FIELD: std::ops::Range<usize> = 48..52;

fn find_key(file: &[u8], key: &str) -> Option<usize> {
    file.windows(key.len())
        .position(|bytes| bytes == key.as_bytes())
}

/// Renames the metadata key `amdhsa.target`, if `file` has it.
fn remove_target(file: &[u8]) -> Vec<u8> {
    let mut file = file.to_vec();
    if let Some(offset) = find_key(&file, "amdhsa.target") {
        file[offset] = b'_';
    }
    file
}

#[test]
fn the_elf_header_gives_the_target_that_the_metadata_omits() {
    for original in [V4, V5, V6] {
        let file = remove_target(original);
        assert_ne!(file, original);
        assert_eq!(
            read_single_image(&file).target,
            read_single_image(original).target
        );
    }
}

#[test]
fn decodes_processors_and_features_by_code_object_version() {
    let set_flags = |original, flags: u32| {
        let mut file = remove_target(original);
        file[ELF_FLAGS_FIELD].copy_from_slice(&flags.to_le_bytes());
        file
    };
    for (original, flags, expected) in [
        (V6, 0x54f, "gfx950"),
        (V5, 0xe4f, "gfx950:sramecc+:xnack-"),
        (V5, 0xb3f, "gfx90a:sramecc-:xnack+"),
        (V3, 0x14f, "gfx950:sramecc-:xnack+"),
        (V5, 0x04e, "gfx1201"),
        (V6, 0x049, "gfx1250"),
        (V6, 0x0100_0059, "gfx12-generic"),
        (V6, 0x0100_065f, "gfx9-4-generic:xnack-"),
    ] {
        assert_eq!(
            read_single_image(&set_flags(original, flags)).target,
            expected
        );
    }
    let message = get_error_message(&set_flags(V5, 0xfe));
    assert!(
        message.contains("0xfe is unknown") && !message.contains("damaged"),
        "{message}"
    );
}

#[test]
fn accepts_arguments_past_the_declared_kernarg_size() {
    // The first value is that of `scale`: 304, as a MessagePack uint16.
    let (mut file, key) = (V5.to_vec(), ".kernarg_segment_size");
    let offset = find_key(&file, key).unwrap() + key.len();
    file[offset..][..3].copy_from_slice(&[0xcd, 0, 20]);
    let (image, original) = (read_single_image(&file), read_single_image(V5));
    assert_eq!(image.kernels[0].amd.as_ref().unwrap().kernarg_size, 20);
    assert_eq!(image.kernels[0].arguments, original.kernels[0].arguments);
}
