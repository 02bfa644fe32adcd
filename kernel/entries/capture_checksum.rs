// ptx: src/ring/ptx/capture_checksum.ptx
#![no_std]

gpudev_kernel::packet_function!(warp, gpudev_kernel::functions::capture_checksum);
