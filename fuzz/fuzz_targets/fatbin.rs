#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    gpudev_fuzz::check_reader_invariants(data, &[(0, &0xba55_ed50_u32.to_le_bytes())]);
});
