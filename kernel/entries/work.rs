// ptx: src/ring/ptx/work.ptx
#![no_std]

gpudev_kernel::packet_function!(thread, gpudev_kernel::functions::work);
