#![no_main]

const EM_CUDA: u16 = 190;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    gpudev_fuzz::check_reader_invariants(data, &[(0, b"\x7fELF"), (18, &EM_CUDA.to_le_bytes())]);
});
