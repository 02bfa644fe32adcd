#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let magic: &[u8] = if data.starts_with(b"C") {
        b"CCOB"
    } else {
        b"__CLANG_OFFLOAD_BUNDLE__"
    };
    gpudev_fuzz::check_reader_invariants(data, &[(0, magic)]);
});
