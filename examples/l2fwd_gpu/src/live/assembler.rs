//! Encodes BPF programs. The numbers are from <linux/bpf.h>.

use std::collections::HashMap;

// Operations, 64 bits wide. Those with a source take a constant unless they are `..._REGISTER`.
pub const ADD: u8 = 0x07;
pub const ADD_REGISTER: u8 = 0x0f;
pub const SUBTRACT_REGISTER: u8 = 0x1f;
pub const SHIFT_RIGHT: u8 = 0x77;
pub const MODULO: u8 = 0x97;
pub const XOR: u8 = 0xa7;
pub const SET: u8 = 0xb7;
pub const COPY: u8 = 0xbf;
pub const TO_BIG_ENDIAN: u8 = 0xdc;
pub const LOAD_8: u8 = 0x71;
pub const LOAD_16: u8 = 0x69;
pub const LOAD_32: u8 = 0x61;
pub const STORE_16: u8 = 0x6b;
pub const STORE_32: u8 = 0x63;
pub const STORE_CONSTANT: u8 = 0x7a;
pub const EXIT: u8 = 0x95;
const SET_WIDE: u8 = 0x18;
const CALL: u8 = 0x85;
// Jumps.
pub const ALWAYS: u8 = 0x05;
pub const IF_EQUAL: u8 = 0x15;
pub const UNLESS_EQUAL: u8 = 0x55;
pub const UNLESS_EQUAL_32: u8 = 0x56;
const IF_ABOVE_REGISTER: u8 = 0x2d;

const PSEUDO_MAP_FD: u8 = 1;
const PSEUDO_KFUNC_CALL: u8 = 2;

// Registers. A call takes 1 to 5, answers in 0, and keeps 6 and above.
pub const CONTEXT: u8 = 6;
pub const STACK: u8 = 10;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// A program's instructions. A jump goes forward, to the next label of its name.
#[derive(Default)]
pub struct Code {
    instructions: Vec<Instruction>,
    open_jumps: HashMap<&'static str, Vec<usize>>,
}

impl Code {
    pub fn emit(&mut self, code: u8, to: u8, from: u8, offset: i16, immediate: i32) -> &mut Self {
        self.instructions.push(Instruction {
            code,
            registers: from << 4 | to,
            offset,
            immediate,
        });
        self
    }

    pub fn constant(&mut self, operation: u8, to: u8, value: i32) -> &mut Self {
        self.emit(operation, to, 0, 0, value)
    }

    pub fn register(&mut self, operation: u8, to: u8, from: u8) -> &mut Self {
        self.emit(operation, to, from, 0, 0)
    }

    pub fn memory(&mut self, operation: u8, to: u8, from: u8, offset: i16) -> &mut Self {
        self.emit(operation, to, from, offset, 0)
    }

    pub fn point(&mut self, to: u8, base: u8, offset: i16) -> &mut Self {
        self.register(COPY, to, base)
            .constant(ADD, to, offset.into())
    }

    pub fn map(&mut self, to: u8, fd: i32) -> &mut Self {
        self.emit(SET_WIDE, to, PSEUDO_MAP_FD, 0, fd)
            .emit(0, 0, 0, 0, 0)
    }

    pub fn call(&mut self, helper: i32) -> &mut Self {
        self.constant(CALL, 0, helper)
    }

    pub fn call_kernel(&mut self, btf_id: u32) -> &mut Self {
        self.emit(CALL, 0, PSEUDO_KFUNC_CALL, 0, btf_id as i32)
    }

    pub fn jump(&mut self, test: u8, register: u8, value: i32, label: &'static str) -> &mut Self {
        self.constant(test, register, value).aim(label)
    }

    pub fn jump_if_above(&mut self, register: u8, limit: u8, label: &'static str) -> &mut Self {
        self.register(IF_ABOVE_REGISTER, register, limit).aim(label)
    }

    fn aim(&mut self, label: &'static str) -> &mut Self {
        let jump = self.instructions.len() - 1;
        self.open_jumps.entry(label).or_default().push(jump);
        self
    }

    pub fn label(&mut self, label: &'static str) -> &mut Self {
        for jump in self.open_jumps.remove(label).unwrap_or_default() {
            self.instructions[jump].offset = (self.instructions.len() - jump - 1) as i16;
        }
        self
    }

    pub fn instructions(&self) -> &[Instruction] {
        debug_assert!(self.open_jumps.is_empty());
        &self.instructions
    }
}
