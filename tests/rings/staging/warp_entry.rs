// ptx: tests/rings/staging/warp.ptx
#![no_std]

mod functions;
gpudev_kernel::packet_function!(warp, functions::resize_and_rewrite_as_warp);
