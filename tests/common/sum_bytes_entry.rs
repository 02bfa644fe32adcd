// ptx: tests/common/sum_bytes.ptx
#![no_std]

mod scripted;
gpudev_kernel::packet_function!(warp, scripted::sum_bytes);
