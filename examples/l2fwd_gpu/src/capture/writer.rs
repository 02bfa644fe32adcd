//! The thread that writes chunks out.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Context, Result};

use super::format::{SECTION_LENGTH_FIELD, SectionHeader};
use super::{Output, PinnedChunk};

/// Runs until `finished` is closed, and returns the number of frames that the snap length
/// truncated. `may_change_length` says whether records may be resized or omitted.
pub fn run(
    output: Option<Output>,
    may_change_length: bool,
    finished: &Receiver<PinnedChunk>,
    empty: &Sender<PinnedChunk>,
) -> Result<u64> {
    // The reader exits first.
    let recycle = |chunk| drop(empty.send(chunk));
    let Some(output) = output else {
        finished.iter().for_each(recycle);
        return Ok(0);
    };
    let name = output.name.clone();
    let write_all = || -> io::Result<u64> {
        // No file is created until there is something to write.
        let Ok(first) = finished.recv() else {
            return Ok(0);
        };
        let mut writer = Writer {
            is_seekable: output.is_seekable(),
            file: BufWriter::with_capacity(1 << 16, output.start()?),
            may_change_length,
            input_position: 0,
            section: None,
            truncated_count: 0,
        };
        for mut chunk in std::iter::once(first).chain(finished) {
            writer.write_chunk(&mut chunk)?;
            recycle(chunk);
        }
        writer.finish_section(writer.input_position, true)?;
        // A network file system may report a full disk only on close.
        nix::unistd::close(writer.file.into_inner()?)?;
        Ok(writer.truncated_count)
    };
    write_all().with_context(|| format!("cannot write {name}"))
}

struct Writer {
    file: BufWriter<File>,
    is_seekable: bool,
    may_change_length: bool,
    /// The offset of the current chunk in the decompressed input.
    input_position: u64,
    section: Option<OpenSection>,
    truncated_count: u64,
}

/// A pcapng section that declares its length, and whose end has not been written yet.
struct OpenSection {
    header: SectionHeader,
    input_start: u64,
    output_start: u64,
}

impl Writer {
    fn write_chunk(&mut self, chunk: &mut PinnedChunk) -> io::Result<()> {
        let mut position = 0;
        for (offset, header) in std::mem::take(&mut chunk.sections) {
            self.truncated_count += chunk.write_records(position..offset, &mut self.file)?;
            position = offset;
            let input_start = self.input_position + offset as u64;
            self.finish_section(input_start, false)?;
            if self.is_seekable && header.declared_len.is_some() {
                self.section = Some(OpenSection {
                    header,
                    input_start,
                    output_start: self.file.stream_position()?,
                });
            } else if self.may_change_length {
                // A stream cannot be corrected later. A length of -1 means "unspecified".
                chunk.bytes[offset..][SECTION_LENGTH_FIELD].fill(0xff);
            }
        }
        self.truncated_count += chunk.write_records(position..chunk.len, &mut self.file)?;
        self.input_position += chunk.len as u64;
        self.file.flush()
    }

    /// Corrects the Section Length field of the open section if records were resized or omitted.
    fn finish_section(&mut self, input_end: u64, is_last: bool) -> io::Result<()> {
        let Some(section) = self.section.take() else {
            return Ok(());
        };
        self.file.flush()?;
        let header = section.header;
        let input_len = input_end - section.input_start - header.block_len as u64;
        let output_len =
            self.file.stream_position()? - section.output_start - header.block_len as u64;
        let has_ended_early = is_last && Some(input_len) < header.declared_len;
        if output_len != input_len || has_ended_early {
            let offset = section.output_start + SECTION_LENGTH_FIELD.start as u64;
            let field = header.order.encode_u64(output_len);
            self.file.get_ref().write_all_at(&field, offset)?;
        }
        Ok(())
    }
}
