//! Segmentation inside tunnels. A packet socket delivers a tunnel's oversized frame whole, with an
//! offload header that says nothing of the tunnel, so the kernel cannot segment it on its way out.

use gpudev::kernel::batch::{TCP, UDP};

use super::layer::Layer;

const UDP_HEADER: usize = 8;
const TCP_FIN_AND_PUSH: u8 = 0x09;
const TCP_WINDOW_REDUCED: u8 = 0x80;

/// The headers of a frame that carries TCP or UDP inside a tunnel.
pub struct Tunnel {
    outer: Layer,
    inner: Layer,
    payload: usize,
}

impl Tunnel {
    /// `None` if the header at `transport` is the frame's outermost one.
    pub fn find(frame: &[u8], transport: usize) -> Option<Self> {
        let outer = Layer::outermost(frame)?;
        let inner = (outer.start..transport)
            .rev()
            .find_map(|start| Layer::at(frame, start).filter(|inner| inner.start == transport))?;
        let size = match inner.protocol {
            TCP => {
                Some(usize::from(frame.get(transport + 12)? >> 4) * 4).filter(|&size| size >= 20)?
            }
            UDP => UDP_HEADER,
            _ => return None,
        };
        let payload = transport + size;
        (payload < frame.len()).then_some(Self {
            outer,
            inner,
            payload,
        })
    }

    /// The sender leaves the tunnel's own checksum until the frame is segmented.
    pub fn finish_outer_checksum(&self, frame: &mut [u8]) {
        self.outer.set_checksum(frame);
    }

    /// Whole frames with `size` bytes of payload each.
    pub fn segments(&self, frame: &[u8], size: usize) -> impl Iterator<Item = Vec<u8>> {
        let (headers, payload) = frame.split_at(self.payload);
        let pieces = payload.chunks(size.max(1));
        let last = pieces.len() - 1;
        pieces.enumerate().map(move |(number, piece)| {
            let mut segment = [headers, piece].concat();
            if self.inner.protocol == TCP {
                let tcp = &mut segment[self.inner.start..];
                let sequence = u32::from_be_bytes([tcp[4], tcp[5], tcp[6], tcp[7]]);
                let sequence = sequence.wrapping_add((number * size) as u32);
                tcp[4..8].copy_from_slice(&sequence.to_be_bytes());
                if number > 0 {
                    tcp[13] &= !TCP_WINDOW_REDUCED;
                }
                if number < last {
                    tcp[13] &= !TCP_FIN_AND_PUSH;
                }
            }
            self.inner.fit(&mut segment, number);
            self.outer.fit(&mut segment, number);
            segment
        })
    }
}

#[cfg(test)]
mod tests {
    use etherparse::checksum::Sum16BitWords;
    use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder};

    use super::*;
    use crate::live::checksum::Unfinished;

    const INNER_TCP: usize = 14 + 40 + 8 + 8 + 14 + 40;

    /// TCP over IPv6, in VXLAN over IPv6.
    fn tunnelled(sequence: u32, is_last: bool, payload: &[u8]) -> Vec<u8> {
        let ip = || PacketBuilder::ethernet2([2; 6], [4; 6]).ipv6([1; 16], [0x60; 16], 64);
        let (mut inner, mut frame) = (vec![8, 0, 0, 0, 0, 0, 7, 0], Vec::new());
        let tcp = ip().tcp(1, 2, sequence, 3);
        let tcp = if is_last { tcp.fin().psh() } else { tcp };
        tcp.write(&mut inner, payload).unwrap();
        ip().udp(5, 4789).write(&mut frame, &inner).unwrap();
        frame
    }

    #[test]
    fn segments_are_the_frames_that_a_sender_would_build() {
        let payload: Vec<_> = (0..=250).collect();
        let frame = tunnelled(u32::MAX - 100, true, &payload);
        let tunnel = Tunnel::find(&frame, INNER_TCP).unwrap();
        let expected = [
            tunnelled(u32::MAX - 100, false, &payload[..101]),
            tunnelled(0, false, &payload[101..202]),
            tunnelled(101, true, &payload[202..]),
        ];
        assert_eq!(Vec::from_iter(tunnel.segments(&frame, 101)), expected);
        assert!(Tunnel::find(&frame, 14 + 40).is_none());
    }

    /// TCP over IPv4, in IPv4 after `header`. A GRE header's checksum is filled in.
    fn in_ip(protocol: u8, header: &[u8], number: u16, payload: &[u8]) -> Vec<u8> {
        let ip = || {
            let mut ip = Ipv4Header::new(0, 64, IpNumber::TCP, [1; 4], [0x45; 4]).unwrap();
            ip.identification = number;
            IpHeaders::Ipv4(ip, Default::default())
        };
        let (mut inner, mut frame) = (header.to_vec(), Vec::new());
        let tcp = PacketBuilder::ip(ip()).tcp(1, 2, u32::from(number) * 100, 3);
        tcp.write(&mut inner, payload).unwrap();
        if header.first().is_some_and(|flags| flags & 0x80 != 0) {
            let sum = Sum16BitWords::new().add_slice(&inner).ones_complement();
            inner[4..6].copy_from_slice(&sum.to_ne_bytes());
        }
        let outer = PacketBuilder::ethernet2([2; 6], [4; 6]).ip(ip());
        outer.write(&mut frame, protocol.into(), &inner).unwrap();
        frame
    }

    #[test]
    fn gre_and_ip_in_ip_are_segmented_too() {
        let payload: Vec<_> = (0..=250).collect();
        let with_checksum_and_key = [0xa0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 0, 7];
        for (protocol, header) in [
            (4, &[][..]),
            (47, &[0, 0, 8, 0]),
            (47, &with_checksum_and_key),
        ] {
            let frame = in_ip(protocol, header, 0, &payload);
            let tunnel = Tunnel::find(&frame, 14 + 20 + header.len() + 20).unwrap();
            let pieces = (0..).zip(payload.chunks(100));
            let expected = pieces.map(|(number, piece)| in_ip(protocol, header, number, piece));
            assert!(tunnel.segments(&frame, 100).eq(expected), "{header:?}");
        }
    }

    #[test]
    fn damaged_headers_never_crash_it() {
        let (mut random, mut found) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..50_000 {
            let mut frame = tunnelled(0, true, &[0; 9]);
            for _ in 0..3 {
                frame[random.usize(..INNER_TCP + 20)] = random.u8(..);
            }
            Unfinished::find(&frame);
            Unfinished::find(&frame[..random.usize(..frame.len())]);
            let transport = random.choice([INNER_TCP, random.clone().usize(..200)]);
            if let Some(tunnel) = Tunnel::find(&frame, transport.unwrap()) {
                tunnel.finish_outer_checksum(&mut frame);
                found += tunnel.segments(&frame, random.usize(..5)).count();
            }
        }
        assert!(found > 0);
    }
}
