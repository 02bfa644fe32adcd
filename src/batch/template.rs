//! The settings of a scatter, and the template that is precomputed from its header.

use std::ops::Range;

use gpudev_kernel::batch::{self as device, Ip, TCP, Template, UDP, fold_checksum};

use super::Field;
use crate::error::require;
use crate::{Error, Packet, Result};

/// The format of a [`Scatter`](super::Scatter)'s packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScatterConfig<'a> {
    /// The bytes before each payload, starting with the Ethernet header. Its IPv4, IPv6 and UDP
    /// length and checksum fields are overwritten in each packet.
    pub header: &'a [u8],
    /// The payload size in bytes. The last packet of an array may be shorter.
    pub payload_size: usize,
    /// The sequence field in `header`, which must come after any IP and UDP headers.
    pub sequence: Option<Field>,
    /// The sequence number of the first packet.
    pub first: u64,
}

impl ScatterConfig<'_> {
    /// Returns the template, with its `header` address unset, and the header bytes to upload.
    pub(super) fn build_template(&self) -> Result<(Template, Vec<u8>)> {
        let (header_size, payload_size) = (self.header.len(), self.payload_size);
        require!(
            payload_size > 0,
            "payload_size=0: a scatter needs a payload of at least 1 byte"
        );
        let len = header_size.saturating_add(payload_size);
        require!(
            len <= Packet::MAX_LEN,
            "a header of {header_size} bytes plus payload_size={payload_size} exceeds the maximum packet length, {}",
            Packet::MAX_LEN
        );
        let mut template = Template {
            header_size: header_size as u32,
            payload_size: payload_size as u32,
            ..Template::default()
        };
        let ip = Ip::find(self.header, u32::MAX);
        let network_end = ip.map_or(Ok(0), |ip| find_fields(self.header, ip, &mut template))?;
        require!(
            ip.is_none() || len - template.ip_length_from as usize <= u16::MAX.into(),
            "payload_size={payload_size} makes the IP length field exceed 65535"
        );
        if let Some(field) = self.sequence {
            template.sequence = field.to_device_field(self.first)?;
            require!(
                field.offset >= network_end && field.offset + field.width <= header_size,
                "sequence field offset={} width={} must lie within bytes {network_end} to {header_size} of the header",
                field.offset,
                field.width
            );
        }

        let mut header = self.header.to_vec();
        let Template {
            sequence,
            ip_length,
            ip_checksum,
            udp_length,
            udp_checksum,
            ..
        } = template;
        for field in [sequence, ip_length, ip_checksum, udp_length, udp_checksum] {
            header[field.offset as usize..][..field.width.into()].fill(0);
        }
        if let Some(ip) = ip {
            template.ip_sum = compute_sum(&header, ip.start..ip.end);
            if let Some(udp) = ip.transport(self.header, header_size as u32) {
                let sum_address = |start| compute_sum(&header, start..start + ip.address_size());
                template.udp_sum = sum_address(udp.source)
                    + sum_address(udp.destination)
                    + u32::from(UDP)
                    + compute_sum(&header, udp.start..header_size as u32);
            }
        }
        Ok((template, header))
    }
}

/// Records the length and checksum fields in `template`. Returns the end of the IP and UDP headers.
fn find_fields(header: &[u8], ip: Ip, template: &mut Template) -> Result<usize> {
    let field_at = |offset| device::Field {
        offset,
        width: 2,
        is_little_endian: 0,
    };
    let transport = ip.transport(header, header.len() as u32).ok_or_else(|| {
        Error::InvalidArgument(format!(
            "the IP header is truncated or is a fragment: header has {} bytes",
            header.len()
        ))
    })?;
    require!(
        transport.protocol != TCP,
        "header has protocol TCP, which a scatter does not support: it keeps no connection state"
    );
    let (length_offset, length_start) = ip.length_field();
    (template.ip_length, template.ip_length_from) = (field_at(length_offset), length_start);
    if !ip.is_v6 {
        template.ip_checksum = field_at(ip.start + 10);
    }
    let start = transport.start;
    if transport.protocol != UDP {
        return Ok(start as usize);
    }
    require!(
        start as usize + 8 <= header.len(),
        "the UDP header is truncated: it starts at offset {start}, and header has {} bytes",
        header.len()
    );
    template.udp_start = start;
    (template.udp_length, template.udp_checksum) = (field_at(start + 4), field_at(start + 6));
    Ok(start as usize + 8)
}

fn compute_sum(bytes: &[u8], range: Range<u32>) -> u32 {
    let bytes = &bytes[range.start as usize..range.end as usize];
    let read_word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    fold_checksum(bytes.chunks(2).map(read_word).sum()).into()
}
