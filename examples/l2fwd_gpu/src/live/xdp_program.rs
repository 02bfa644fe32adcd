//! The XDP programs that hand a port's frames to AF_XDP sockets.

use aya_obj::btf::{Btf, BtfKind};

use super::assembler::*;
use super::bpf::{Flags, Program, SocketMap};
use super::screen::screen;

// From <linux/bpf.h>.
const FUNC_XDP_ADJUST_HEAD: i32 = 44;
const FUNC_REDIRECT_MAP: i32 = 51;
const FUNC_XDP_ADJUST_META: i32 = 54;
const FUNC_XDP_LOAD_BYTES: i32 = 189;
const FUNC_XDP_STORE_BYTES: i32 = 190;
const XDP_PASS: i32 = 2;
/// In `struct xdp_md`.
pub const DATA: i16 = 0;
pub const DATA_END: i16 = 4;
const DATA_META: i16 = 8;
pub const RX_QUEUE_INDEX: i16 = 16;

/// Sends each frame to its queue's socket. `chained` admits frames that span buffers.
pub fn plain(sockets: &SocketMap, chained: bool) -> nix::Result<Program> {
    Program::load(redirect(&mut begin(), sockets), chained, None)
}

/// As [`plain`], but first puts back offloaded VLAN tags. `None` before Linux 6.8, or without its
/// BTF or its JIT. If it comes with flags, it sets those for unfinished checksums, and drops metadata.
pub fn for_veth(
    sockets: &SocketMap,
    chained: bool,
    port: u32,
    queues: u32,
) -> Option<(Program, Option<Flags>)> {
    let get_tag = Btf::from_sys_fs()
        .and_then(|types| types.id_by_type_name_kind("bpf_xdp_metadata_rx_vlan_tag", BtfKind::Func))
        .ok()?;
    let load = |flags: Option<Flags>| {
        let mut code = begin();
        if let Some(flags) = &flags {
            if has_metadata() {
                drop_metadata(&mut code);
            }
            screen(&mut code, flags);
        }
        restore_tag(&mut code, get_tag);
        let program = Program::load(redirect(&mut code, sockets), chained, Some(port));
        Some((program.ok()?, flags))
    };
    // Verifiers differ, and the screen only saves time.
    load(Flags::new(queues).ok()).or_else(|| load(None))
}

pub fn begin() -> Code {
    let mut code = Code::default();
    code.register(COPY, CONTEXT, 1);
    code
}

pub fn redirect<'a>(code: &'a mut Code, sockets: &SocketMap) -> &'a Code {
    code.map(1, sockets.fd())
        .memory(LOAD_32, 2, CONTEXT, RX_QUEUE_INDEX)
        .constant(SET, 3, XDP_PASS)
        .call(FUNC_REDIRECT_MAP)
        .constant(EXIT, 0, 0)
}

/// Whether programs on this kernel can give a frame metadata.
fn has_metadata() -> bool {
    let mut code = Code::default();
    code.constant(SET, 2, 0)
        .call(FUNC_XDP_ADJUST_META)
        .constant(EXIT, 0, 0);
    !matches!(Program::load(&code, false, None), Err(nix::Error::EINVAL))
}

/// A frame that another program has redirected may have some, which AF_XDP would copy before it.
fn drop_metadata(code: &mut Code) {
    code.memory(LOAD_32, 1, CONTEXT, DATA_META)
        .memory(LOAD_32, 2, CONTEXT, DATA)
        .constant(ADD, 1, 4)
        .jump_if_above(1, 2, "has no metadata");
    // Its length takes CAP_PERFMON to compute, but is a sum of these, and too long a step fails.
    for step in [128, 64, 32, 16, 8, 4] {
        code.register(COPY, 1, CONTEXT)
            .constant(SET, 2, step)
            .call(FUNC_XDP_ADJUST_META);
    }
    code.label("has no metadata");
}

/// Moves a tag that came beside the frame into it.
fn restore_tag(code: &mut Code, get_tag: u32) {
    // The frame's new start is put together on the stack.
    let (addresses, protocol, tag) = (-16, -4, -2);
    let move_start = |code: &mut Code, helper, len| {
        code.register(COPY, 1, CONTEXT)
            .constant(SET, 2, 0)
            .point(3, STACK, addresses)
            .constant(SET, 4, len)
            .call(helper);
    };
    // Without CAP_PERFMON, only stack that the program has set itself may be read.
    for at in [addresses, addresses + 8] {
        code.emit(STORE_CONSTANT, STACK, 0, at, 0);
    }
    code.register(COPY, 1, CONTEXT)
        .point(2, STACK, protocol)
        .point(3, STACK, tag)
        .call_kernel(get_tag)
        .jump(UNLESS_EQUAL_32, 0, 0, "has no tag");
    code.memory(LOAD_16, 1, STACK, tag)
        .constant(TO_BIG_ENDIAN, 1, 16)
        .memory(STORE_16, STACK, 1, tag);
    // A veth leaves 256 bytes of headroom before a whole Ethernet header, so none of these fails.
    move_start(code, FUNC_XDP_LOAD_BYTES, 12);
    code.register(COPY, 1, CONTEXT)
        .constant(SET, 2, -4)
        .call(FUNC_XDP_ADJUST_HEAD);
    move_start(code, FUNC_XDP_STORE_BYTES, 16);
    code.label("has no tag");
}

#[cfg(test)]
mod tests {
    use super::super::bpf::is_permitted;
    use super::*;
    use crate::tests::skip::report_skip;

    /// The length of a frame's metadata after it has been given `bytes`, and then this treatment.
    fn metadata_after(bytes: i32, treat: fn(&mut Code)) -> u32 {
        let mut code = begin();
        code.constant(SET, 2, -bytes).call(FUNC_XDP_ADJUST_META);
        treat(&mut code);
        code.memory(LOAD_32, 0, CONTEXT, DATA)
            .memory(LOAD_32, 1, CONTEXT, DATA_META)
            .register(SUBTRACT_REGISTER, 0, 1)
            .constant(EXIT, 0, 0);
        let program = Program::load(&code, false, None).unwrap();
        program.run(&[0; 60]).unwrap()
    }

    #[test]
    fn metadata_of_any_length_is_dropped() {
        if !is_permitted() {
            return;
        }
        if !has_metadata() {
            return report_skip("this kernel has no XDP metadata");
        }
        assert_eq!(metadata_after(32, |_| {}), 32);
        for bytes in (0..256).step_by(4) {
            assert_eq!(metadata_after(bytes, drop_metadata), 0, "{bytes}");
        }
    }
}
