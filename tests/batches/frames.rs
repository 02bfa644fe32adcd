//! Builds test frames. The checksums come from a bytewise reference implementation.

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// The options or extension headers between the fixed IP header and the transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpExtension {
    None,
    /// IPv4 options, or hop-by-hop and long destination options.
    Options,
    /// A source route with remaining hops.
    Route,
    Authentication,
}

#[derive(Clone, Debug)]
pub struct FrameSpec {
    pub vlan_count: usize,
    pub is_v6: bool,
    pub extension: IpExtension,
    pub protocol: u8,
    pub payload: Vec<u8>,
}

/// A frame, and the offsets of its IP and transport headers.
pub struct TestFrame {
    pub bytes: Vec<u8>,
    pub ip: usize,
    pub transport: usize,
}

pub fn generate_bytes(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

pub fn compute_checksum(bytes: &[u8]) -> [u8; 2] {
    let mut sum = 0_u32;
    for (index, &byte) in bytes.iter().enumerate() {
        sum += u32::from(byte) << if index % 2 == 0 { 8 } else { 0 };
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (!sum as u16).to_be_bytes()
}

fn encode_u16(value: usize) -> [u8; 2] {
    u16::try_from(value).unwrap().to_be_bytes()
}

impl FrameSpec {
    pub fn udp(payload: &[u8]) -> Self {
        Self {
            vlan_count: 0,
            is_v6: false,
            extension: IpExtension::None,
            protocol: UDP,
            payload: payload.to_vec(),
        }
    }

    pub fn random(random: &mut fastrand::Rng) -> Self {
        let len = random.choice([40, 600, 5000]).unwrap();
        let len = random.usize(..len);
        let extensions = [
            IpExtension::None,
            IpExtension::Options,
            IpExtension::Route,
            IpExtension::Authentication,
        ];
        Self {
            vlan_count: random.usize(0..4),
            is_v6: random.bool(),
            extension: random.choice(extensions).unwrap(),
            protocol: random.choice([TCP, UDP]).unwrap(),
            payload: generate_bytes(random, len),
        }
    }

    pub fn build(&self) -> TestFrame {
        let address_size = if self.is_v6 { 16 } else { 4 };
        let address =
            |seed: u8| Vec::from_iter((1..=address_size).map(|byte| seed.wrapping_mul(byte)));
        let (source, hop, destination) = (address(0x9d), address(0x35), address(0xe7));
        let segment = self.build_segment(&source, &destination);
        let protocol = self.protocol;
        let (next_header, extension) = match (self.extension, self.is_v6) {
            (IpExtension::None, _) => (protocol, vec![]),
            (IpExtension::Authentication, _) => (51, [&[protocol, 4][..], &[0; 22]].concat()),
            (IpExtension::Options, false) => (protocol, vec![1, 1, 148, 4, 0, 0, 0, 0]),
            (IpExtension::Route, false) => (protocol, [&[1, 131, 7, 4], &destination[..]].concat()),
            (IpExtension::Options, true) => {
                let hop_by_hop = [60, 0, 1, 4, 0, 0, 0, 0];
                (0, [&hop_by_hop[..], &[protocol, 69], &[0; 558]].concat())
            }
            (IpExtension::Route, true) => {
                let header = [protocol, 4, 4, 1, 1, 0, 0, 0];
                (43, [&header[..], &destination, &hop].concat())
            }
        };
        let next_hop = if self.extension == IpExtension::Route {
            &hop
        } else {
            &destination
        };

        let mut bytes = vec![2; 12];
        for tag in 0..self.vlan_count {
            bytes.extend(if tag + 1 < self.vlan_count {
                [0x88, 0xa8, 0, 7]
            } else {
                [0x81, 0, 0, 9]
            });
        }
        bytes.extend(encode_u16(if self.is_v6 { 0x86dd } else { 0x0800 }));
        let (ip, len) = (bytes.len(), extension.len() + segment.len());
        if self.is_v6 {
            bytes.extend(
                [
                    &[0x60, 0, 0, 0][..],
                    &encode_u16(len),
                    &[next_header, 64],
                    &source,
                    next_hop,
                    &extension,
                ]
                .concat(),
            );
        } else {
            let options_size = if self.extension == IpExtension::Authentication {
                0
            } else {
                extension.len()
            };
            let start = [0x45 + options_size as u8 / 4, 0];
            let middle = [0x12, 0x34, 0x40, 0, 64, next_header, 0, 0];
            bytes.extend(
                [
                    &start[..],
                    &encode_u16(20 + len),
                    &middle,
                    &source,
                    next_hop,
                    &extension,
                ]
                .concat(),
            );
            let checksum = compute_checksum(&bytes[ip..ip + 20 + options_size]);
            bytes[ip + 10..ip + 12].copy_from_slice(&checksum);
        }
        let transport = bytes.len();
        bytes.extend(segment);
        TestFrame {
            bytes,
            ip,
            transport,
        }
    }

    fn build_segment(&self, source: &[u8], destination: &[u8]) -> Vec<u8> {
        let (header, checksum_offset) = match self.protocol {
            TCP => (
                [&[4, 0, 5, 0][..], &[7; 8], &[0x50, 0x18, 9, 9], &[0; 4]].concat(),
                16,
            ),
            _ => (
                [[4, 0], [5, 0], encode_u16(8 + self.payload.len()), [0, 0]].concat(),
                6,
            ),
        };
        let mut segment = [&header[..], &self.payload].concat();
        let lengths = [[0, self.protocol], encode_u16(segment.len())].concat();
        let checksum = match compute_checksum(&[source, destination, &lengths, &segment].concat()) {
            [0, 0] if self.protocol == UDP => [0xff; 2],
            checksum => checksum,
        };
        segment[checksum_offset..checksum_offset + 2].copy_from_slice(&checksum);
        segment
    }
}
