// ptx: tests/rings/staging/resize.ptx
#![no_std]

mod functions;
gpudev_kernel::packet_function!(thread, functions::resize_and_rewrite);
