// ptx: tests/rings/staging/prepend.ptx
#![no_std]

mod functions;
gpudev_kernel::packet_function!(thread, functions::prepend_and_rewrite);
