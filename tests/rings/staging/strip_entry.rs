// ptx: tests/rings/staging/strip.ptx
#![no_std]

mod functions;
gpudev_kernel::packet_function!(thread, functions::strip_and_rewrite);
