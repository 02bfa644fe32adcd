//! Invariants of the image reader that hold for every input.

use gpudev::image::{self, Format};
use gpudev::probe::{BackendKind, DeviceInfo};

/// Parses `data` after overwriting `fields` (offset and value), so that every mutation reaches the
/// same parser.
pub fn check_reader_invariants(data: &[u8], fields: &[(usize, &[u8])]) {
    let mut file = data.to_vec();
    for (offset, value) in fields {
        let end = offset + value.len();
        file.resize(file.len().max(end), 0);
        file[*offset..end].copy_from_slice(value);
    }
    let images = match image::read(&file) {
        Ok(images) => images,
        Err(error) => return assert!(!error.to_string().contains('\n')),
    };
    assert!(!images.is_empty());
    for image in &images {
        assert_eq!(
            image.ptx().is_some(),
            matches!(image.format, Format::Ptx { .. })
        );
        if matches!(
            image.format,
            Format::UnknownFatbinEntry { .. } | Format::UnknownBundleEntry
        ) {
            continue;
        }
        // The extracted code must declare the same symbols as the original file.
        let reparsed = &image::read(&image.code).unwrap()[0];
        assert_eq!(
            (&reparsed.kernels, &reparsed.globals),
            (&image.kernels, &image.globals)
        );
    }
    for (backend, target) in [
        (BackendKind::Cuda, "sm_90"),
        (BackendKind::Hsa, "gfx942:sramecc+:xnack-"),
    ] {
        let mut device = DeviceInfo::default();
        (device.backend, device.target, device.driver_version) = (backend, target.into(), (13, 0));
        let any_compatible = images.iter().any(|image| image.check_fit(&device).is_ok());
        assert_eq!(image::best(&images, &device).is_ok(), any_compatible);
        let selected = image::select_per_container(&images, &device).unwrap_or_default();
        assert_eq!(!selected.is_empty(), any_compatible);
        assert!(selected.is_sorted_by(|a, b| a.container < b.container));
    }
}
