// ptx: src/ring/ptx/checksum.ptx
#![no_std]

gpudev_kernel::packet_function!(warp, gpudev_kernel::functions::checksum);
