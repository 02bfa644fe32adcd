// ptx: src/ring/ptx/pass.ptx
#![no_std]

gpudev_kernel::packet_function!(thread, gpudev_kernel::functions::pass);
