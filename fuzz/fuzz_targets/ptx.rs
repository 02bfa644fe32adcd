#![no_main]

// Input without a known magic number goes to the PTX parser.
libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    gpudev_fuzz::check_reader_invariants(data, &[]);
});
