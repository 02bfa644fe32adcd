// ptx: tests/common/shift.ptx
#![no_std]

mod scripted;
gpudev_kernel::packet_function!(thread, scripted::shift);
