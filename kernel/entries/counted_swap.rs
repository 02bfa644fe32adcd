// ptx: src/ring/ptx/counted_swap.ptx
#![no_std]

gpudev_kernel::packet_function!(thread, gpudev_kernel::functions::counted_swap);
