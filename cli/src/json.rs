//! JSON output that is safe to print on a terminal.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

/// Writes `value` as indented JSON and a newline, without building the text in memory. The output
/// is printable ASCII.
pub fn write_json(output: &mut impl Write, value: &impl Serialize) -> Result<()> {
    // `main` recognizes a broken pipe by its `io::Error`.
    serde_json::to_writer_pretty(AsciiEscaper(&mut *output), value).map_err(io::Error::from)?;
    Ok(writeln!(output)?)
}

/// serde_json escapes only the C0 controls. This also escapes DEL and all non-ASCII characters,
/// which include the C1 and bidirectional controls. They occur only inside strings, and serde_json
/// writes whole characters.
struct AsciiEscaper<W>(W);

impl<W: Write> Write for AsciiEscaper<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const DELETE: u8 = 0x7f;
        if bytes.iter().all(|&byte| byte < DELETE) {
            return self.0.write(bytes);
        }
        for unit in str::from_utf8(bytes)
            .map_err(io::Error::other)?
            .encode_utf16()
        {
            match u8::try_from(unit) {
                Ok(byte) if byte < DELETE => self.0.write_all(&[byte])?,
                _ => write!(self.0, "\\u{unit:04x}")?,
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
