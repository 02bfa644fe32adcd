//! Tells when a veth's frames may hold unfinished checksums. The XDP program looks, since the
//! kernel has each frame in its cache; here, reading a header would upset [`super::fetch`].

use std::sync::Arc;

use gpudev::kernel::batch::{TCP, UDP, is_vlan_tag};

use super::ADDRESSES;
use super::assembler::*;
use super::bpf::Flags;
use super::checksum::{SHORTEST_INNER, TUNNEL_PORTS, UDP_REACH};
use super::xdp_program::{DATA, DATA_END, RX_QUEUE_INDEX};

// From <linux/bpf.h>.
const FUNC_MAP_LOOKUP_ELEM: i32 = 1;
const FUNC_XDP_GET_BUFF_LEN: i32 = 188;

// Registers.
const VALUE: u8 = 0;
const PROTOCOL: u8 = 2;
/// Of the pseudo-header.
const SUM: u8 = 3;
const CHECKSUM: u8 = 4;
/// The header that is being read, the end of the first buffer, and the bytes left in the frame.
const HEADER: u8 = 7;
const END: u8 = 8;
const LEFT: u8 = 9;

/// Our side of one receive queue's flag.
pub struct Suspicion {
    /// `None` where the program does not screen, so that every frame is suspect.
    flags: Option<Arc<Flags>>,
    queue: u32,
    buffers: usize,
    /// How many more segments the last flag may have been for.
    left: usize,
}

impl Suspicion {
    pub fn new(flags: Option<Arc<Flags>>, queue: u32, buffers: usize) -> Self {
        Self {
            flags,
            queue,
            buffers,
            left: 0,
        }
    }

    /// Whether to examine the `segments` that have just been received. A flag is set before its
    /// frame is queued, behind no more segments than the socket has buffers.
    #[inline]
    pub fn covers(&mut self, segments: usize) -> bool {
        if (self.flags.as_ref()).is_none_or(|flags| flags.take(self.queue)) {
            self.left = segments + self.buffers;
        }
        let is_suspect = self.left > 0;
        self.left = self.left.saturating_sub(segments);
        is_suspect
    }
}

/// Sets the queue's flag, unless the frame is TCP or UDP with no tunnel, no IP option, and a
/// checksum that is not the pseudo-header's sum.
pub fn screen(code: &mut Code, flags: &Flags) {
    code.register(COPY, 1, CONTEXT)
        .call(FUNC_XDP_GET_BUFF_LEN)
        .register(COPY, LEFT, 0)
        .memory(LOAD_32, HEADER, CONTEXT, DATA)
        .memory(LOAD_32, END, CONTEXT, DATA_END);
    pass_ethernet(code);
    pass_ip(code);

    code.register(ADD_REGISTER, SUM, PROTOCOL)
        .register(ADD_REGISTER, SUM, LEFT)
        .jump(IF_EQUAL, PROTOCOL, UDP.into(), "udp")
        .jump(UNLESS_EQUAL, PROTOCOL, TCP.into(), "suspect");
    code.needs(18, "suspect")
        .word(CHECKSUM, 16)
        .jump(ALWAYS, 0, 0, "compare");
    code.label("udp").needs(8, "suspect").word(CHECKSUM, 6);
    look_for_tunnel(code);
    code.label("compare")
        .constant(XOR, CHECKSUM, 0xffff)
        .register(ADD_REGISTER, SUM, CHECKSUM)
        .constant(MODULO, SUM, 0xffff)
        .jump(UNLESS_EQUAL, SUM, 0, "screened");

    code.label("suspect")
        .memory(LOAD_32, VALUE, CONTEXT, RX_QUEUE_INDEX)
        .memory(STORE_32, STACK, VALUE, -4)
        .map(1, flags.fd())
        .point(2, STACK, -4)
        .call(FUNC_MAP_LOOKUP_ELEM)
        .jump(IF_EQUAL, 0, 0, "screened")
        .emit(STORE_CONSTANT, 0, 0, 0, 1)
        .label("screened");
}

/// Jumps to "ipv4" or "ipv6", past up to two tags.
fn pass_ethernet(code: &mut Code) {
    let tags: Vec<_> = (0..=0xffff).filter(|&kind| is_vlan_tag(kind)).collect();
    for before_type in [ADDRESSES as i16, 2, 2] {
        code.needs(before_type + 2, "suspect")
            .word(VALUE, before_type)
            .advance(before_type + 2)
            .jump(IF_EQUAL, VALUE, libc::ETH_P_IP, "ipv4")
            .jump(IF_EQUAL, VALUE, libc::ETH_P_IPV6, "ipv6");
        for &kind in &tags {
            code.jump(IF_EQUAL, VALUE, kind as i32, "tag");
        }
        code.jump(ALWAYS, 0, 0, "suspect").label("tag");
    }
    code.jump(ALWAYS, 0, 0, "suspect");
}

/// Notes the protocol, and adds up the addresses.
fn pass_ip(code: &mut Code) {
    let pass = |code: &mut Code, protocol, addresses, size| {
        code.memory(LOAD_8, PROTOCOL, HEADER, protocol)
            .constant(SET, SUM, 0);
        for at in (addresses..size).step_by(2) {
            code.word(VALUE, at).register(ADD_REGISTER, SUM, VALUE);
        }
        code.advance(size);
    };
    code.label("ipv6").needs(40, "suspect");
    pass(code, 6, 8, 40);
    code.jump(ALWAYS, 0, 0, "transport");
    code.label("ipv4")
        .needs(20, "suspect")
        .memory(LOAD_8, VALUE, HEADER, 0)
        .jump(UNLESS_EQUAL, VALUE, 0x45, "suspect");
    pass(code, 9, 12, 20);
    code.label("transport");
}

/// Suspects UDP to a tunnel's port, or with what could be an inner packet's version and length.
fn look_for_tunnel(code: &mut Code) {
    code.word(VALUE, 2);
    for port in TUNNEL_PORTS {
        code.jump(IF_EQUAL, VALUE, port.into(), "suspect");
    }
    // Each version's length field, and the bytes that it leaves out.
    const VERSIONS: [(i32, i16, i16); 2] = [(4, 2, 0), (6, 4, 40)];
    let places = || (8 + 2..=UDP_REACH as i16 + 4).step_by(2);
    let with_packet = |at| at - 2 + SHORTEST_INNER as i16;
    // A glance with no jump taken clears most long frames.
    code.needs(with_packet(UDP_REACH as i16 + 4), "look closely");
    for at in places() {
        code.word(VALUE, at)
            .register(SUBTRACT_REGISTER, VALUE, LEFT);
        for (_, field, uncounted) in VERSIONS {
            code.jump(
                IF_EQUAL,
                VALUE,
                (field - at - uncounted).into(),
                "look closely",
            );
        }
    }
    code.jump(ALWAYS, 0, 0, "compare").label("look closely");
    for at in places() {
        code.needs(with_packet(at), "compare")
            .word(VALUE, at)
            .register(SUBTRACT_REGISTER, VALUE, LEFT);
        for (version, field, uncounted) in VERSIONS {
            code.jump(
                UNLESS_EQUAL,
                VALUE,
                (field - at - uncounted).into(),
                "no packet",
            )
            .memory(LOAD_8, 1, HEADER, at - field)
            .constant(SHIFT_RIGHT, 1, 4)
            .jump(IF_EQUAL, 1, version, "suspect")
            .label("no packet");
        }
    }
}

impl Code {
    /// Jumps unless the header has so many bytes.
    fn needs(&mut self, bytes: i16, or_else: &'static str) -> &mut Self {
        self.point(1, HEADER, bytes).jump_if_above(1, END, or_else)
    }

    fn word(&mut self, to: u8, at: i16) -> &mut Self {
        self.memory(LOAD_16, to, HEADER, at)
            .constant(TO_BIG_ENDIAN, to, 16)
    }

    fn advance(&mut self, bytes: i16) -> &mut Self {
        self.constant(ADD, HEADER, bytes.into())
            .constant(ADD, LEFT, (-bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;
    use fastrand::Rng;

    use super::super::bpf::{Program, SocketMap, is_permitted};
    use super::super::checksum::Unfinished;
    use super::super::layer::Layer;
    use super::super::xdp_program::{begin, redirect};
    use super::*;

    fn load() -> Option<(Program, Arc<Flags>)> {
        is_permitted().then(|| {
            let (flags, sockets) = (Flags::new(1).unwrap(), SocketMap::new(1).unwrap());
            let mut code = begin();
            screen(&mut code, &flags);
            let program = Program::load(redirect(&mut code, &sockets), false, None);
            (program.unwrap(), Arc::new(flags))
        })
    }

    fn packet(random: &mut Rng, is_udp: bool, payload: &[u8]) -> Vec<u8> {
        let ip = match random.bool() {
            true => PacketBuilder::ipv4([1; 4], random.u32(..).to_ne_bytes(), 64),
            false => PacketBuilder::ipv6([1; 16], random.u128(..).to_ne_bytes(), 64),
        };
        let mut packet = Vec::new();
        match is_udp {
            true => ip.udp(1, 2).write(&mut packet, payload).unwrap(),
            false => ip.tcp(1, 2, 3, 4).write(&mut packet, payload).unwrap(),
        }
        packet
    }

    fn any_packet(random: &mut Rng) -> Vec<u8> {
        let (mut payload, is_udp) = (vec![0; random.usize(..150)], random.bool());
        random.fill(&mut payload);
        packet(random, is_udp, &payload)
    }

    fn framed(random: &mut Rng, packet: &[u8]) -> Vec<u8> {
        let tags = &[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2][4 * random.usize(..=2)..];
        let kind = match packet[0] {
            0x45 => [8, 0],
            _ => [0x86, 0xdd],
        };
        [&[2; 12][..], tags, &kind, packet].concat()
    }

    #[test]
    fn each_unfinished_checksum_is_flagged_and_finished() {
        let Some((program, flags)) = load() else {
            return;
        };
        let mut random = Rng::with_seed(1);
        for _ in 0..20_000 {
            let inner = any_packet(&mut random);
            let header = vec![0; 2 * random.usize(..=(UDP_REACH - 8) / 2)];
            let outer = match random.bool() {
                true => packet(&mut random, true, &[&header[..], &inner].concat()),
                false => inner.clone(),
            };
            let frame = framed(&mut random, &outer);
            let layer = Layer::at(&frame, frame.len() - inner.len()).unwrap();
            let (checksum, seed) = layer.checksum(&frame).unwrap();
            let mut sent = frame.clone();
            sent[checksum.field..][..2].copy_from_slice(&seed);
            program.run(&sent).unwrap();
            assert!(flags.take(0), "{sent:02x?}");
            Unfinished::find(&sent).unwrap().finish(&mut sent);
            assert_eq!(sent, frame);
        }
    }

    #[test]
    fn finished_frames_are_seldom_flagged() {
        let Some((program, flags)) = load() else {
            return;
        };
        let mut random = Rng::with_seed(2);
        let flagged = (0..20_000).filter(|_| {
            let packet = any_packet(&mut random);
            program.run(&framed(&mut random, &packet)).unwrap();
            flags.take(0)
        });
        assert!(flagged.count() < 5);
    }

    #[test]
    fn a_flag_covers_a_frame_behind_all_of_the_buffers() {
        let Some((program, flags)) = load() else {
            return;
        };
        let mut suspicion = Suspicion::new(Some(flags), 0, 64);
        assert!(!suspicion.covers(32));
        program.run(&[0; 60]).unwrap();
        let covered = [5, 32, 31, 1, 1].map(|segments| suspicion.covers(segments));
        assert_eq!(covered, [true, true, true, true, false]);
    }
}
