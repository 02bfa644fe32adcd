//! The PTX lexer. Tokens are directives, identifiers, numbers, strings and punctuation.

use super::malformed_error;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Tokens<'a> {
    /// ASCII only, so every offset is a character boundary.
    text: &'a str,
    offset: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, offset: 0 }
    }

    pub fn malformed_error(&self, reason: impl std::fmt::Display) -> Error {
        let line = 1 + self.text[..self.offset].matches('\n').count();
        malformed_error("PTX", format!("{reason}, at line {line}"))
    }

    /// Returns the next token, or an error at the end of the text.
    pub fn expect(&mut self) -> Result<&'a str> {
        self.next()
            .ok_or_else(|| self.malformed_error("it ends inside a declaration"))
    }

    /// Consumes the next token if it equals `token`.
    pub fn accept(&mut self, token: &str) -> bool {
        let mut lookahead = self.clone();
        let found = lookahead.next() == Some(token);
        if found {
            *self = lookahead;
        }
        found
    }

    /// Skips past the `close` that matches an `open` that was just consumed.
    pub fn skip_group(&mut self, open: &str, close: &str) -> Result<()> {
        let mut depth = 1_usize;
        while depth > 0 {
            let token = self.expect()?;
            depth = depth + usize::from(token == open) - usize::from(token == close);
        }
        Ok(())
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        loop {
            let rest = &self.text[self.offset..];
            let bytes = rest.as_bytes();
            let length_through = |end: &str, from: usize| {
                let found = rest[from..].find(end);
                found.map_or(rest.len(), |index| from + index + end.len())
            };
            let run_length = |predicate: fn(u8) -> bool| {
                1 + bytes[1..].iter().take_while(|b| predicate(**b)).count()
            };
            let (length, is_token) = match bytes {
                [] => return None,
                [b'/', b'/', ..] | [b'#', ..] => (length_through("\n", 1), false),
                [b'/', b'*', ..] => (length_through("*/", 2), false),
                [space, ..] if space.is_ascii_whitespace() => (1, false),
                [b'"', ..] => (get_string_length(bytes), true),
                [b'0'..=b'9', ..] => (
                    run_length(|byte| is_identifier_byte(byte) || byte == b'.'),
                    true,
                ),
                [first, ..] if is_identifier_byte(*first) || *first == b'.' => {
                    (run_length(is_identifier_byte), true)
                }
                _ => (1, true),
            };
            self.offset += length;
            if is_token {
                return Some(&rest[..length]);
            }
        }
    }
}

pub(super) fn is_identifier_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%')
}

/// Returns the length of a string literal. A newline also terminates it, because a Windows path in
/// `.file` may end in a backslash.
fn get_string_length(bytes: &[u8]) -> usize {
    let mut escaped = false;
    let end = bytes[1..].iter().position(|&byte| {
        let ends = byte == b'\n' || (byte == b'"' && !escaped);
        escaped = byte == b'\\' && !escaped;
        ends
    });
    end.map_or(bytes.len(), |end| end + 2)
}
