//! Builds a capture together with the expected output of `--function swap`.

pub const ETHERNET: u16 = 1;
pub const RAW_IP: u16 = 101;
pub const MICROSECONDS: u32 = 0xa1b2_c3d4;

#[derive(Default)]
pub struct Capture {
    pub input: Vec<u8>,
    pub expected: Vec<u8>,
    /// The original length minus the captured length, for packets that are added later.
    pub uncaptured: u32,
    is_big_endian: bool,
    link_types: Vec<u16>,
    record_count: u32,
}

impl Capture {
    pub fn pcap(magic: u32, is_big_endian: bool, link_type: u16) -> Self {
        let mut capture = Self {
            is_big_endian,
            link_types: vec![link_type],
            ..Self::default()
        };
        let header = [
            magic,
            capture.pack_u16_pair(2, 4),
            0,
            0,
            262_144,
            link_type.into(),
        ];
        capture.append_unchanged(&capture.encode_words(&header));
        capture
    }

    /// Builds an Ethernet pcap whose header declares a 4-byte FCS.
    pub fn pcap_with_fcs(is_big_endian: bool) -> Self {
        let mut capture = Self::pcap(MICROSECONDS, is_big_endian, ETHERNET);
        let flags_offset = if is_big_endian { 20 } else { 23 };
        capture.input[flags_offset] = 0x24;
        capture.expected[flags_offset] = 0x24;
        capture
    }

    /// Builds an Ethernet pcap that holds `frames`.
    pub fn from_frames(frames: &[Vec<u8>]) -> Self {
        let mut capture = Self::pcap(MICROSECONDS, false, ETHERNET);
        frames
            .iter()
            .for_each(|frame| capture.add_record(frame, &[]));
        capture
    }

    /// Appends a pcap record whose header is followed by the bytes of `extra`.
    pub fn add_record(&mut self, frame: &[u8], extra: &[u8]) {
        let len = frame.len() as u32;
        self.append_unchanged(&self.encode_words(&[
            self.record_count,
            7,
            len,
            len + self.uncaptured,
        ]));
        self.record_count += 1;
        self.append_unchanged(extra);
        self.append_frame(0, frame);
    }

    pub fn add_section(&mut self, is_big_endian: bool) {
        (self.is_big_endian, self.link_types) = (is_big_endian, Vec::new());
        self.add_block(
            0x0a0d_0d0a,
            &[0x1a2b_3c4d, self.pack_u16_pair(1, 0), u32::MAX, u32::MAX],
            None,
            &[],
        );
    }

    pub fn add_interface(&mut self, link_type: u16, snap_length: u32) {
        self.link_types.push(link_type);
        self.add_block(
            1,
            &[self.pack_u16_pair(link_type, 0), snap_length],
            None,
            &[],
        );
    }

    /// Appends an Ethernet interface with the options `if_name` and `if_fcslen`.
    pub fn add_interface_with_fcs(&mut self, fcs_len: u8) {
        self.link_types.push(ETHERNET);
        let value = u32::from(fcs_len) << if self.is_big_endian { 24 } else { 0 };
        let options = [
            self.pack_u16_pair(2, 3),
            0x6161_6161,
            self.pack_u16_pair(13, 1),
            value,
            0,
        ];
        self.add_block(1, &[self.pack_u16_pair(ETHERNET, 0), 0], None, &options);
    }

    /// Appends an Enhanced Packet Block for interface 0, with the option `epb_flags`.
    pub fn add_packet_with_flags(&mut self, frame: &[u8], flags: u32) {
        let (len, options) = (frame.len() as u32, [self.pack_u16_pair(2, 4), flags, 0]);
        self.add_block(
            6,
            &[0, 1, 2, len, len + self.uncaptured],
            Some((0, frame)),
            &options,
        );
    }

    /// Appends an Enhanced Packet Block with a comment option that is not UTF-8.
    pub fn add_enhanced_packet(&mut self, interface: u32, frame: &[u8]) {
        let (len, options) = (
            frame.len() as u32,
            [self.pack_u16_pair(1, 4), 0xfffe_fdfc, 0],
        );
        self.add_block(
            6,
            &[interface, 1, 2, len, len],
            Some((interface, frame)),
            &options,
        );
    }

    pub fn add_obsolete_packet(&mut self, interface: u16, frame: &[u8]) {
        let len = frame.len() as u32;
        self.add_block(
            2,
            &[self.pack_u16_pair(interface, 9), 1, 2, len, len],
            Some((interface.into(), frame)),
            &[],
        );
    }

    pub fn add_simple_packet(&mut self, wire_len: u32, frame: &[u8]) {
        self.add_block(3, &[wire_len], Some((0, frame)), &[]);
    }

    pub fn add_block(
        &mut self,
        block_type: u32,
        fields: &[u32],
        packet: Option<(u32, &[u8])>,
        options: &[u32],
    ) {
        let (interface, frame) = packet.unwrap_or_default();
        let padded = frame.len().next_multiple_of(4);
        let size = (12 + 4 * (fields.len() + options.len()) + padded) as u32;
        self.append_unchanged(&self.encode_words(&[&[block_type, size], fields].concat()));
        self.append_frame(interface, frame);
        self.append_unchanged(&vec![0; padded - frame.len()]);
        self.append_unchanged(&self.encode_words(&[options, &[size]].concat()));
    }

    fn append_frame(&mut self, interface: u32, frame: &[u8]) {
        self.input.extend(frame);
        match self.link_types.get(interface as usize) {
            Some(&ETHERNET) => self.expected.extend(swap_mac_addresses(frame)),
            _ => self.expected.extend(frame),
        }
    }

    fn append_unchanged(&mut self, bytes: &[u8]) {
        self.input.extend(bytes);
        self.expected.extend(bytes);
    }

    fn pack_u16_pair(&self, first: u16, second: u16) -> u32 {
        let (high, low) = if self.is_big_endian {
            (first, second)
        } else {
            (second, first)
        };
        u32::from(high) << 16 | u32::from(low)
    }

    fn encode_words(&self, words: &[u32]) -> Vec<u8> {
        let encode = if self.is_big_endian {
            u32::to_be_bytes
        } else {
            u32::to_le_bytes
        };
        words.iter().copied().flat_map(encode).collect()
    }
}

/// Returns the expected output of `--function swap` for an Ethernet frame.
pub fn swap_mac_addresses(frame: &[u8]) -> Vec<u8> {
    let mut frame = frame.to_vec();
    if frame.len() >= 14 {
        frame[..12].rotate_left(6);
    }
    frame
}

/// Returns `frame` followed by its Ethernet FCS, in which the bits of `error` are inverted.
pub fn append_fcs(frame: &[u8], error: u32) -> Vec<u8> {
    let crc = crc::Crc::<u32>::new(&crc::CRC_32_ISO_HDLC).checksum(frame);
    [frame, &(crc ^ error).to_le_bytes()].concat()
}
