//! Packet functions, and the state that they read.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use gpudev::{Buffer, Builtin, Device, Function, Verdict, kernel};

use crate::boundary::{Failure, In, Out, Result, decode_constant, return_status};
use crate::device::{get_device, gpudev_device};
use crate::handle::Table;
use crate::memory::find_whole_allocation;
use crate::packet::gpudev_packet;

/// Swaps the source and destination MAC addresses.
pub const GPUDEV_SWAP: u32 = 0;
/// Changes nothing.
pub const GPUDEV_PASS: u32 = 1;
/// Swaps, and increments the little-endian counter in the last four bytes of the new source MAC
/// address.
pub const GPUDEV_COUNTED_SWAP: u32 = 2;
/// Swaps, then spins for the number of nanoseconds in the packet's word.
pub const GPUDEV_WORK: u32 = 3;
/// Drops packets whose IPv4, TCP or UDP checksum is wrong, and changes no byte.
pub const GPUDEV_CHECKSUM: u32 = 4;
/// Like GPUDEV_CHECKSUM, for packets from a capture file. Bits 0 to 15 of each packet's word are its
/// pcap link type, and bit 16 is set if the snap length truncated it.
pub const GPUDEV_CAPTURE_CHECKSUM: u32 = 5;

const BUILTINS: &[(u32, Builtin)] = &[
    (GPUDEV_SWAP, Builtin::Swap),
    (GPUDEV_PASS, Builtin::Pass),
    (GPUDEV_COUNTED_SWAP, Builtin::CountedSwap),
    (GPUDEV_WORK, Builtin::Work),
    (GPUDEV_CHECKSUM, Builtin::Checksum),
    (GPUDEV_CAPTURE_CHECKSUM, Builtin::CaptureChecksum),
];

/// A packet function, loaded on a device. One persistent kernel serves all of its rings.
pub struct gpudev_function(pub(crate) Function);

pub(crate) static FUNCTIONS: Table<gpudev_function> = Table::new("function");

/// The argument of a packet function on the CPU device. The function may move `data` within the
/// headroom and tailroom, and change `len` and `word`.
#[repr(C)]
pub struct gpudev_view {
    pub data: *mut u8,
    /// The state from gpudev_function_publish(), or null.
    pub state: *mut c_void,
    /// The next segment, or null. Further ones follow it while they are GPUDEV_CONTINUED.
    pub next: *const gpudev_packet,
    pub len: u32,
    /// `len` plus the tailroom.
    pub capacity: u32,
    /// The number of free bytes before `data`.
    pub headroom: u32,
    pub word: u32,
}

const _: () =
    assert!(kernel::ABI_VERSION == 1 && size_of::<gpudev_view>() == size_of::<kernel::Packet>());

/// A packet function, which returns a verdict. It runs on several threads at once, and must not
/// throw.
pub type gpudev_packet_fn = Option<unsafe extern "C" fn(packet: *mut gpudev_view) -> u32>;

/// Wraps a C packet function in a closure. If `code` is null, the closure fails every packet.
pub(crate) fn wrap_host_function(
    code: gpudev_packet_fn,
) -> impl Fn(&mut kernel::Packet) -> Verdict + Send + Sync {
    move |packet| {
        // SAFETY: `gpudev_view` has the layout of `kernel::Packet`, and the ring validates the
        // bounds that the function leaves.
        let verdict = code.map(|code| unsafe { code(ptr::from_mut(packet).cast()) });
        verdict.map_or(Verdict::Failed, Verdict::from_code)
    }
}

/// Finds the allocation that starts at `state`, unless that is null.
pub(crate) fn find_state(device: &Device, state: *mut c_void) -> Result<Option<Arc<Buffer>>> {
    (!state.is_null())
        .then(|| find_whole_allocation(device, state))
        .transpose()
}

/// Loads a built-in packet function.
///
/// @param device The device.
/// @param builtin GPUDEV_SWAP, GPUDEV_PASS, GPUDEV_COUNTED_SWAP, GPUDEV_WORK, GPUDEV_CHECKSUM or
/// GPUDEV_CAPTURE_CHECKSUM.
/// @param function Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `device` is stale.
/// - -EINVAL if a required pointer is null; or if `builtin` is invalid.
/// - -ENOTSUP if the device lacks GPUDEV_CAP_RINGS.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_function_builtin(
    device: *mut gpudev_device,
    builtin: u32,
    function: Out<*mut gpudev_function>,
) -> c_int {
    FUNCTIONS.create(function, || {
        let builtin = decode_constant("built-in function", builtin, BUILTINS)?;
        Ok(gpudev_function(Function::builtin(
            &get_device(device)?.0,
            builtin,
        )?))
    })
}

/// Links a packet function for a GPU. The function must access only its packet, that packet's
/// headroom and tailroom, and its state.
///
/// @param device The device.
/// @param ptx PTX text that defines one packet function.
/// @param function Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
/// - -ENOEXEC if `ptx` defines no packet function, or does not link. The message has the compiler's
///   log.
/// - -ENOTSUP if the device cannot run PTX packet functions.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_function_from_ptx(
    device: *mut gpudev_device,
    ptx: In<c_char>,
    function: Out<*mut gpudev_function>,
) -> c_int {
    FUNCTIONS.create(function, || {
        // SAFETY: the header requires the function to access only its packet's buffer and its
        // state.
        Ok(gpudev_function(unsafe {
            Function::from_ptx(&get_device(device)?.0, ptx.as_str()?)
        }?))
    })
}

/// Creates a packet function for the CPU device from a C function.
///
/// @param device The CPU device.
/// @param code The function to call for each packet.
/// @param function Receives the handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `device` is stale.
/// - -ENOTSUP if `device` is a GPU.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_function_from_host(
    device: *mut gpudev_device,
    code: gpudev_packet_fn,
    function: Out<*mut gpudev_function>,
) -> c_int {
    FUNCTIONS.create(function, || {
        let code = code.ok_or_else(|| Failure::invalid("the packet function is null"))?;
        let call = wrap_host_function(Some(code));
        Ok(gpudev_function(Function::from_fn(
            &get_device(device)?.0,
            call,
        )?))
    })
}

/// Creates a function that shares the code and the persistent kernel of another, but has separate
/// state.
///
/// @param function The function.
/// @param copy Receives the new handle, or null on failure.
/// @return 0 on success, or a negative errno:
/// - -EINVAL if a required pointer is null.
/// - -EBADF if `function` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_function_with_own_state(
    function: *mut gpudev_function,
    copy: Out<*mut gpudev_function>,
) -> c_int {
    FUNCTIONS.create(copy, || {
        Ok(gpudev_function(FUNCTIONS.get(function)?.0.with_own_state()))
    })
}

/// Replaces the state of a function, also while its rings run. Each packet sees either the old
/// state or the new. The call returns once no packet can still read the old state.
///
/// @param function The function.
/// @param state The start of an initialized allocation or registration of the function's device, or
///   null for no state.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `function` is stale.
/// - -EINVAL if `function` is null; or if `state` is an interior address, or belongs to another
///   device.
/// - -ENOENT if `state` is neither allocated nor registered.
/// - -ETIMEDOUT if packets that use the old state did not finish.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_function_publish(
    function: *mut gpudev_function,
    state: *mut c_void,
) -> c_int {
    return_status(|| {
        let function = &FUNCTIONS.get(function)?.0;
        function.publish(find_state(function.device(), state)?)?;
        Ok(())
    })
}

/// Destroys a function handle. Its rings keep running.
///
/// @param function The function, or null.
/// @return 0 on success, or a negative errno:
/// - -EBADF if `function` is stale.
///
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn gpudev_function_destroy(function: *mut gpudev_function) -> c_int {
    FUNCTIONS.destroy(function)
}
