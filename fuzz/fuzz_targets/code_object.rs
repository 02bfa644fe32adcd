#![no_main]

const EM_AMDGPU: u16 = 224;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    gpudev_fuzz::read_with(data, &[(0, b"\x7fELF"), (18, &EM_AMDGPU.to_le_bytes())]);
});
