//! Determines from a packet function's PTX whether it can access headroom or tailroom.
//!
//! Staging copies only the bytes that a function can reach. To grow a packet, a function first
//! compares the `headroom` or `capacity` field of its `Packet`. This flow-insensitive taint
//! analysis looks for such a use, and assumes one wherever it loses track of the `Packet` pointer.

use std::collections::HashMap;
use std::ops::Range;

use gpudev_kernel::ring::RoomAccess;

use crate::image::Tokens;

/// Byte ranges of the fields of `Packet` in ABI version 1.
const DATA: Range<i64> = 0..8;
const LEN: Range<i64> = 24..28;
const CAPACITY: Range<i64> = 28..32;
const HEADROOM: Range<i64> = 32..36;

/// Compiler output converges in two or three passes. The limit keeps the time linear.
const MAX_PASS_COUNT: usize = 8;

/// What a register may hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Value {
    /// The address of the `Packet`, plus this offset.
    PacketPointer(i64),
    /// The `data` field.
    Data,
    /// A value computed from the `capacity` field.
    Capacity,
    /// A value computed from the `headroom` field.
    Headroom,
}

/// Returns the parts of a packet's buffer that the function `symbol` in `ptx` may access.
pub(super) fn analyze_room_access(ptx: &str, symbol: &str) -> RoomAccess {
    let analyze = || {
        let (parameter, body) = find_definition(ptx, symbol)?;
        let mut analysis = Analysis {
            parameter,
            ..Analysis::default()
        };
        for _ in 0..MAX_PASS_COUNT {
            let known_count = analysis.registers.len();
            for statement in body.split(|token| *token == ";") {
                analysis.visit_statement(statement)?;
            }
            if analysis.registers.len() == known_count {
                // Only moving the start changes the length without a check of the capacity.
                analysis.access.tailroom |= analysis.writes_len && !analysis.writes_data;
                let has_unchecked_start = analysis.writes_data && !analysis.reads_headroom;
                return (!has_unchecked_start).then_some(analysis.access);
            }
        }
        None
    };
    analyze().unwrap_or(RoomAccess::ALL)
}

/// Returns the name of the function's parameter, and the tokens of its body.
fn find_definition<'a>(ptx: &'a str, symbol: &str) -> Option<(&'a str, Vec<&'a str>)> {
    let mut tokens = Tokens::new(ptx);
    loop {
        tokens.find(|token| *token == symbol)?;
        if tokens.next()? != "(" {
            continue;
        }
        let parameters = Vec::from_iter(tokens.by_ref().take_while(|token| *token != ")"));
        if tokens.find(|token| matches!(*token, "{" | ";"))? == "{" {
            let mut depth = 1;
            let body = tokens.take_while(|token| {
                depth += i32::from(*token == "{") - i32::from(*token == "}");
                depth > 0
            });
            return Some((parameters.last()?, body.collect()));
        }
    }
}

#[derive(Default)]
struct Analysis<'a> {
    parameter: &'a str,
    registers: HashMap<&'a str, Value>,
    access: RoomAccess,
    reads_headroom: bool,
    writes_data: bool,
    writes_len: bool,
}

/// Each method returns `None` if the result is unknown.
impl<'a> Analysis<'a> {
    fn visit_statement(&mut self, statement: &[&'a str]) -> Option<()> {
        // Labels, guards and `.loc` directives precede the opcode, which a `.modifier` follows.
        let is_opcode = |index: &usize| {
            statement[*index].starts_with(|first: char| first.is_ascii_lowercase())
                && statement[index + 1].starts_with('.')
        };
        let Some(start) = (0..statement.len().saturating_sub(1)).find(is_opcode) else {
            let is_declaration = statement.contains(&".reg");
            return if is_declaration {
                Some(())
            } else {
                self.record_uses(statement)
            };
        };
        let rest = &statement[start + 1..];
        // A qualifier such as `.L2::128B` has several tokens.
        let operands_start = (0..rest.len()).find(|&index| {
            !rest[index].starts_with(['.', ':']) && rest.get(index.wrapping_sub(1)) != Some(&":")
        });
        let (modifiers, operands) = rest.split_at(operands_start.unwrap_or(rest.len()));
        match (statement[start], operands) {
            ("ld" | "st", _) => self.visit_access(statement[start] == "ld", modifiers, operands),
            (opcode @ ("mov" | "cvta" | "cvt" | "add" | "sub"), [target, ",", sources @ ..]) => {
                self.visit_arithmetic(opcode, target, sources)
            }
            _ => self.record_uses(operands),
        }
    }

    fn visit_arithmetic(&mut self, opcode: &str, target: &'a str, sources: &[&str]) -> Option<()> {
        let (first, others) = sources.split_first()?;
        match (self.registers.get(first).copied(), opcode) {
            (Some(Value::PacketPointer(offset)), "mov" | "cvta" | "add") => {
                let offset = offset.checked_add(parse_offset(others)?)?;
                self.assign(target, Value::PacketPointer(offset))
            }
            (Some(Value::Data), "cvta") => self.assign(target, Value::Data),
            (first_value, _) => {
                let is_subtraction = opcode == "sub" || (opcode == "add" && others.contains(&"-"));
                self.access.headroom |= first_value == Some(Value::Data) && is_subtraction;
                for source in sources {
                    match self.registers.get(source).copied() {
                        Some(Value::PacketPointer(_)) => return None,
                        Some(Value::Data) | None => {}
                        Some(field) => self.assign(target, field)?,
                    }
                }
                // Any other instruction may take the address of the parameter.
                (*first != self.parameter).then_some(())
            }
        }
    }

    fn visit_access(
        &mut self,
        is_load: bool,
        modifiers: &[&str],
        operands: &[&'a str],
    ) -> Option<()> {
        let open = operands.iter().position(|token| *token == "[")?;
        let close = operands.iter().position(|token| *token == "]")?;
        let (base, offset) = operands.get(open + 1..close)?.split_first()?;
        let values = if is_load {
            &operands[..open]
        } else {
            &operands[close + 1..]
        };
        let base_offset = match self.registers.get(base) {
            _ if *base == self.parameter => {
                let is_pointer = is_load && values.len() == 2 && modifiers.last()?.ends_with("64");
                return is_pointer.then(|| self.assign(values[0], Value::PacketPointer(0)))?;
            }
            Some(Value::PacketPointer(base_offset)) => *base_offset,
            base_value => {
                self.access.headroom |= base_value == Some(&Value::Data) && offset.contains(&"-");
                return self.record_uses(if is_load { &operands[open..] } else { operands });
            }
        };
        let size = modifiers
            .last()?
            .get(2..)?
            .parse::<u8>()
            .ok()
            .map(|bits| i64::from(bits / 8))?;
        let mut start = base_offset.checked_add(parse_offset(offset)?)?;
        for value in values
            .iter()
            .filter(|token| !matches!(**token, "{" | "}" | "," | "-"))
        {
            let bytes = start..start.checked_add(size)?;
            start = bytes.end;
            let overlaps = |field: Range<i64>| bytes.start < field.end && field.start < bytes.end;
            if is_load {
                self.reads_headroom |= overlaps(HEADROOM);
                let fields = [
                    (DATA, Value::Data),
                    (CAPACITY, Value::Capacity),
                    (HEADROOM, Value::Headroom),
                ];
                for (range, field) in fields {
                    if overlaps(range) {
                        self.assign(value, field)?;
                    }
                }
                continue;
            }
            self.writes_data |= overlaps(DATA);
            self.writes_len |= overlaps(LEN);
            match self.registers.get(value) {
                // `strip` updates both fields, and accesses neither part of the buffer.
                Some(Value::Capacity) if bytes == CAPACITY => {}
                Some(Value::Headroom) if bytes == HEADROOM => {}
                _ => self.record_uses(&[value])?,
            }
        }
        Some(())
    }

    fn assign(&mut self, register: &'a str, value: Value) -> Option<()> {
        (*self.registers.entry(register).or_insert(value) == value).then_some(())
    }

    fn record_uses(&mut self, operands: &[&str]) -> Option<()> {
        for operand in operands {
            match self.registers.get(operand) {
                _ if *operand == self.parameter => return None,
                Some(Value::PacketPointer(_)) => return None,
                Some(Value::Capacity) => self.access.tailroom = true,
                Some(Value::Headroom) => self.access.headroom = true,
                Some(Value::Data) | None => {}
            }
        }
        Some(())
    }
}

/// Parses the decimal constant after a base register, as in `+8`, `+-8` or `, 8`.
fn parse_offset(tokens: &[&str]) -> Option<i64> {
    match tokens {
        [] | ["+" | ",", "0"] => Some(0),
        // A leading zero makes a PTX constant octal.
        [.., digits] if digits.starts_with('0') => None,
        ["+" | ",", digits] => digits.parse().ok(),
        ["+" | ",", "-", digits] => digits.parse::<i64>().ok().map(|value| -value),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYMBOL: &str = "gpudev_thread_function_v1";

    fn analyze_body(body: &str) -> (bool, bool) {
        let ptx = format!(
            ".func (.param .b32 verdict) {SYMBOL}(.param .b64 unused);
             .visible .func (.param .b32 verdict) {SYMBOL}(.param .b64 packet) {{
                 .reg .b64 %rd<9>; .loc 1 2 3
                 ld.param.u64 %rd1, [packet]; {body} ret;
             }}"
        );
        let access = analyze_room_access(&ptx, SYMBOL);
        (access.headroom, access.tailroom)
    }

    #[test]
    fn reading_bytes_setting_a_result_and_stripping_access_no_room() {
        for body in [
            "ld.u64 %rd2, [%rd1]; ld.v2.u32 {%r1, %r2}, [%rd1+24]; st.u8 [%rd2+3], %r1;",
            "add.s64 %rd2, %rd1, 24; ld.u64 %rd3, [%rd2+-24]; st.u32 [%rd2+12], -1;",
            "ld.u32 %r1, [%rd1+32]; add.s32 %r2, %r1, 14; st.u32 [%rd1+32], %r2;
             ld.u32 %r3, [%rd1+28]; sub.s32 %r4, %r3, 14; st.v2.u32 [%rd1+24], {%r9, %r4};
             st.u64 [%rd1], %rd5;",
        ] {
            assert_eq!(analyze_body(body), (false, false), "{body}");
        }
    }

    #[test]
    fn compiler_output_is_analyzed_exactly() {
        for (ptx, expected) in [
            (
                include_str!("../../tests/rings/staging/strip.ptx"),
                (false, false),
            ),
            (
                include_str!("../../tests/rings/staging/prepend.ptx"),
                (true, false),
            ),
            (
                include_str!("../../tests/rings/staging/resize.ptx"),
                (true, true),
            ),
            (
                include_str!("../../cli/src/bench/functions/cuda/push_vlan.ptx"),
                (true, false),
            ),
            (
                include_str!("../../cli/src/bench/functions/cuda/scan_dfa.ptx"),
                (false, false),
            ),
        ] {
            let access = analyze_room_access(ptx, SYMBOL);
            assert_eq!((access.headroom, access.tailroom), expected);
        }
    }

    #[test]
    fn each_use_of_a_room_field_is_found() {
        for (body, expected) in [
            (
                "ld.u32 %r1, [%rd1+32]; L: @!%p1 setp.lt.u32 %p2, %r1, 4;",
                (true, false),
            ),
            ("ld.u64 %rd2, [%rd1]; st.u8 [%rd2+-8], 1;", (true, false)),
            (
                "ld.u64 %rd2, [%rd1]; add.s64 %rd3, %rd2, -8;",
                (true, false),
            ),
            (
                "ld.v2.u32 {%r1, %r2}, [%rd1+24]; st.u32 [%rd1+24], 100;",
                (false, true),
            ),
            (
                "ld.v2.u32 {%r1, %r2}, [%rd1+24]; min.u32 %r3, %r2, 9;",
                (false, true),
            ),
            (
                "ld.u64 %rd2, [%rd1+24]; shr.u64 %rd3, %rd2, 32;",
                (false, true),
            ),
            // The use precedes the load in the text, as in a loop.
            (
                "st.u32 [%rd1+36], %r2; cvt.u32.u16 %r2, %r1; ld.u32 %r1, [%rd1+28];",
                (false, true),
            ),
        ] {
            assert_eq!(analyze_body(body), expected, "{body}");
        }
    }

    #[test]
    fn an_untracked_pointer_or_unchecked_bounds_access_all_room() {
        for body in [
            "{ .param .b64 argument; st.param.b64 [argument], %rd1; call.uni helper, (argument); }",
            "call helper, (%rd1);",
            "add.s64 %rd2, %rd1, %rd5; ld.u32 %r1, [%rd2];",
            "mov.u64 %rd2, packet;",
            "ld.u32 %r1, [%rd1+0x20];",
            "st.u64 [%rd1], %rd5;",
        ] {
            assert_eq!(analyze_body(body), (true, true), "{body}");
        }
        assert_eq!(analyze_room_access("", SYMBOL), RoomAccess::ALL);
    }
}
