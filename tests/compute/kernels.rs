//! The kernels of `kernels.ptx`, and their equivalents for the CPU device.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use gpudev::probe::BackendKind;
use gpudev::{Buffer, Device, Flag, Grid, Kernel, Location, Module, Stream};

use crate::common;

pub const PTX: &str = include_str!("kernels.ptx");

pub fn load_module(device: &Device) -> Module {
    let file = match device.info().backend {
        BackendKind::Hsa => include_bytes!("../images/compute.co"),
        _ => PTX.as_bytes(),
    };
    // SAFETY: the image is a trusted test input.
    unsafe { Module::load(device, file) }.unwrap()
}

fn decode_integer(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rfold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

fn get_atomic_word<'a>(address: &[u8]) -> &'a AtomicU32 {
    // SAFETY: `address` is that of an aligned buffer, which the stream retains during the kernel.
    unsafe { AtomicU32::from_ptr(decode_integer(address) as *mut u32) }
}

/// The `count` kernel. On the CPU device it requires a grid from `grid_for`.
pub fn load_count_kernel(device: &Device) -> Kernel {
    if !common::is_cpu() {
        return load_module(device).kernel("count").unwrap();
    }
    let run = |block: u32, arguments: &[Vec<u8>]| {
        let [first, items, amount] = [1, 2, 3].map(|index| decode_integer(&arguments[index]));
        let threads = (u64::from(block) * 256..).take(256);
        let counted = threads
            .filter(|thread| (first..items).contains(thread))
            .count();
        get_atomic_word(&arguments[0]).fetch_add(counted as u32 * amount as u32, SeqCst);
    };
    Kernel::from_fn(device, run).unwrap()
}

pub fn read_u32(stream: &Stream, buffer: &Buffer) -> u32 {
    let mut bytes = [0; 4];
    stream.read(buffer, &mut bytes).unwrap();
    u32::from_ne_bytes(bytes)
}

/// Blocks a stream until it is dropped.
pub struct StreamBlocker {
    flag: Flag,
    _kernel: Kernel,
}

impl StreamBlocker {
    pub fn new(stream: &Stream) -> Self {
        let device = stream.device();
        let wait_for_flag = |_, arguments: &[Vec<u8>]| {
            common::wait_until("the stream is unblocked", || {
                get_atomic_word(&arguments[0]).load(SeqCst) != 0
            });
        };
        let kernel = match device.info().backend == BackendKind::Cpu {
            true => Kernel::from_fn(device, wait_for_flag).unwrap(),
            false => load_module(device).kernel("gate").unwrap(),
        };
        let flag = Flag::new(device, Location::Host).unwrap();
        // SAFETY: the kernel only reads the flag.
        unsafe { stream.launch(&kernel, Grid::linear(1, 1), &[flag.buffer()]) }.unwrap();
        Self {
            flag,
            _kernel: kernel,
        }
    }
}

impl Drop for StreamBlocker {
    fn drop(&mut self) {
        self.flag.set(1).unwrap();
    }
}
