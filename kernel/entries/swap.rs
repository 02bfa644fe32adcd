// ptx: src/ring/ptx/swap.ptx
#![no_std]

gpudev_kernel::packet_function!(thread, gpudev_kernel::functions::swap);
