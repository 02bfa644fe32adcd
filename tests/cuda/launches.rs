//! Module loading and kernel launches.

use gpudev::compute::{Grid, Module};
use gpudev::{Device, Error};

use crate::driver::{Handle, cuda};
use crate::harness::{assert_contains, run_on_any_driver};

pub const ADD_PTX: &str = "
.version 7.0
.target sm_70
.address_size 64
.visible .entry add(.param .u64 word, .param .u32 amount) {
    .reg .u64 address;
    .reg .u32 increment;
    ld.param.u64 address, [word];
    ld.param.u32 increment, [amount];
    red.add.u32 [address], increment;
    ret;
}";

#[test]
fn launch_accepts_shared_memory_up_to_the_opt_in_limit() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        let mut attributes = device.info().attributes.iter();
        let max_bytes = attributes
            .find(|(name, _)| name.ends_with("per_block_optin"))
            .unwrap()
            .1 as u32;
        // SAFETY: `ADD_PTX` is well-formed PTX.
        let module = unsafe { Module::load(&device, ADD_PTX.as_bytes()) }.unwrap();
        let (kernel, stream) = (module.kernel("add").unwrap(), device.stream().unwrap());
        let word = device.alloc(4).unwrap();
        let launch = |shared_bytes| {
            let grid = Grid {
                shared_bytes,
                ..Grid::linear(1, 1)
            };
            // SAFETY: the kernel accesses only `word`, which the stream keeps alive.
            unsafe { stream.launch(&kernel, grid, &[&word, &1_u32]) }
        };
        for bytes in [0, 48 << 10, max_bytes, 1] {
            launch(bytes).unwrap();
        }
        assert_contains(launch(max_bytes + 1).unwrap_err(), &max_bytes.to_string());
        stream.synchronize().unwrap();
    });
}

#[test]
fn launches_invalidate_no_graph_capture_and_can_be_captured() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        // SAFETY: `ADD_PTX` is well-formed PTX.
        let module = unsafe { Module::load(&device, ADD_PTX.as_bytes()) }.unwrap();
        let (kernel, stream) = (module.kernel("add").unwrap(), device.stream().unwrap());
        let word = device.alloc(4).unwrap();
        // SAFETY: the kernel accesses only `word`, which outlives the stream's work.
        let launch =
            || unsafe { stream.launch(&kernel, Grid::linear(1, 1), &[&word.address(), &1_u32]) };
        cuda!(cuCtxPushCurrent_v2(device.context() => Handle));
        let capture = |stream: Handle, workload: &dyn Fn()| {
            let mut graph: Handle = std::ptr::null_mut();
            cuda!(cuStreamBeginCapture_v2(stream => Handle, 0 => u32));
            workload();
            cuda!(cuStreamEndCapture(stream => Handle, &mut graph => *mut Handle));
            assert!(!graph.is_null());
        };
        let other = device.stream().unwrap();
        capture(other.handle(), &|| {
            launch().unwrap();
            stream.synchronize().unwrap();
        });
        capture(stream.handle(), &|| launch().unwrap());
    });
}

#[test]
fn invalid_ptx_returns_the_compiler_log_and_unknown_symbols_are_not_found() {
    run_on_any_driver(|selector| {
        let device = Device::open(selector).unwrap();
        // SAFETY: the input is PTX text, which the driver's compiler validates.
        let load = |text: &str| unsafe { Module::load(&device, text.as_bytes()) };
        let error = load(&ADD_PTX.replace("red.add", "nonsense")).unwrap_err();
        assert!(matches!(error, Error::Link { .. }), "{error}");
        assert_contains(error, "nonsense");
        let module = load(ADD_PTX).unwrap();
        for name in ["subtract", "add\0"] {
            assert!(matches!(module.kernel(name), Err(Error::NotFound(_))));
            assert!(matches!(module.global(name), Err(Error::NotFound(_))));
        }
    });
}
