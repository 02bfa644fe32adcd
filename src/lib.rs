//! A GPU memory driver for packet processing: it finds GPUs, gives memory that the NIC, the CPU
//! and the GPU can all reach, and hands packets to GPU code and back.
//!
//! | To | Start at |
//! |---|---|
//! | find and open a device | [`probe`], [`Device`] |
//! | allocate, register, map or share memory | [`memory`] |
//! | hold packets, and take them from a pool | [`packet`] |
//! | run a function on each packet | [`ring`], [`kernel`] |
//! | turn packets into arrays and back | [`batch`] |
//! | copy, load and launch | [`compute`] |
//!
//! ```no_run
#![doc = include_str!("../examples/hello.rs")]
//! ```

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("gpudev supports Linux on x86-64");

mod backend;
pub mod batch;
pub mod compute;
#[cfg(feature = "cudarc")]
pub mod cudarc;
mod device;
mod error;
mod flag;
pub mod image;
pub mod memory;
pub mod packet;
pub mod probe;
pub mod ring;
mod sys;
mod wmb;

pub use batch::{Batch, Field, Gather, GatherConfig, Scatter, ScatterConfig};
pub use compute::{Event, Grid, Kernel, Module, Stream};
pub use device::{Device, DeviceEvent, DeviceId, Selector, Subscription, subscribe};
pub use error::{Error, PacketError, Result};
pub use flag::Flag;
pub use gpudev_kernel::{self as kernel, Verdict};
pub use memory::{Buffer, CpuMap, Kind, Location};
pub use packet::{Packet, Pool, PoolConfig};
pub use ring::{Builtin, Consumer, Function, Mode, Producer, Ring};

/// Loads, on any device, a function that `gpudev_build::build_function` compiled in `build.rs`.
///
/// `load_function!(&device, CRATE::FUNCTION)` calls [`Function::new`] with that function and the
/// PTX of `CRATE`, which it embeds in the program. `FUNCTION` must be the function that the crate
/// passes to `packet_function!`.
///
/// # Safety
/// As [`Function::new`] requires, the function accesses only its packet and its state.
#[macro_export]
macro_rules! load_function {
    ($device:expr, $crate_name:ident $(:: $segment:ident)+ $(,)?) => {
        $crate::Function::new(
            $device,
            $crate_name $(:: $segment)+,
            ::core::include_str!(::core::concat!(
                ::core::env!("OUT_DIR", "call `gpudev_build::build_function` in build.rs"),
                "/",
                ::core::stringify!($crate_name),
                ".ptx"
            )),
        )
    };
}
