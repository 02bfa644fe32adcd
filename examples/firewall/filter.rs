// ptx: examples/firewall/filter.ptx
//! The firewall's packet function. This file is compiled for both the CPU and the GPU.
#![cfg_attr(target_arch = "nvptx64", no_std)]

use gpudev_kernel::{Counter, Packet, Verdict, packet_function};

pub const RULE_COUNT: usize = 16;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Rule {
    pub network: u32,
    pub mask: u32,
    pub ports: [u16; 2],
    pub accepts: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct Table {
    /// One counter per rule, then one for packets that match no rule.
    pub hits: [Counter; RULE_COUNT + 1],
    pub rules: [Rule; RULE_COUNT],
    pub generation: u64,
}

/// Returns the source address and the destination port of a UDP packet.
fn parse_flow(packet: &Packet) -> Option<(u32, u16)> {
    // Ethernet, IPv4 without options, and UDP.
    let head = packet.head::<42>()?;
    let is_udp = head[12..15] == [8, 0, 0x45] && head[23] == 17;
    let is_first_fragment = u16::from_be_bytes([head[20], head[21]]) & 0x1fff == 0;
    let source = u32::from_be_bytes([head[26], head[27], head[28], head[29]]);
    let port = u16::from_be_bytes([head[36], head[37]]);
    (is_udp && is_first_fragment).then_some((source, port))
}

/// Applies the first rule that matches a UDP packet's source address and destination port. Other
/// packets are counted as unmatched and dropped. The result word is the table's generation.
pub fn filter(packet: &mut Packet) -> Verdict {
    // SAFETY: every state buffer that the example publishes holds a `Table`.
    let Some(table) = (unsafe { packet.state::<Table>() }) else {
        return Verdict::Drop;
    };
    let matched = parse_flow(packet).and_then(|(source, port)| {
        table.rules.iter().position(|rule| {
            source & rule.mask == rule.network && (rule.ports[0]..=rule.ports[1]).contains(&port)
        })
    });
    table.hits[matched.unwrap_or(RULE_COUNT)].add(1);
    packet.set_result(table.generation as u32);
    match matched {
        Some(rule) if table.rules[rule].accepts != 0 => Verdict::Forward,
        _ => Verdict::Drop,
    }
}
packet_function!(thread, filter);
