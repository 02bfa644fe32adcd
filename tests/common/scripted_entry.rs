// ptx: tests/common/scripted.ptx
#![no_std]

mod scripted;
gpudev_kernel::packet_function!(thread, scripted::scripted);
