//! A buffer of complete records, which passes from the reader to the device to the writer.

use std::io::{self, Write};
use std::ops::{Deref, Range};

use super::format::SectionHeader;
use super::record::Layout;

/// Complete records, as they were in the input. `B` is the buffer type.
pub struct Chunk<B> {
    pub bytes: B,
    pub len: usize,
    /// The records whose frames go to the packet function.
    pub frames: Vec<Frame>,
    /// The frames whose records cannot be written as they are in `bytes`, in order.
    pub edits: Vec<Edit>,
    /// The offset of each pcapng Section Header Block.
    pub sections: Vec<(usize, SectionHeader)>,
    /// The count and total size of the packets whose link type the function does not support.
    pub bypassed: (usize, usize),
}

/// Offsets are `u32`, which keeps the index of a chunk of small packets in the cache.
pub struct Frame {
    pub record: Range<u32>,
    pub layout: Layout,
    /// The offset at which the device finds it: in its record, or in a copy that can grow.
    pub start: u32,
    /// The CRC-32 of the frame before the function ran, if the layout has one.
    pub input_crc: u32,
}

impl Frame {
    #[inline]
    pub fn range_in_record(&self) -> Range<usize> {
        let (start, frame) = (self.record.start as usize, self.layout.frame_range());
        start + frame.start..start + frame.end
    }

    #[inline]
    pub fn range_for_device(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.layout.frame_range().len()
    }
}

pub struct Edit {
    frame_index: usize,
    /// The function's output in the chunk, or `None` if the frame was dropped.
    bytes: Option<Range<usize>>,
}

impl<B: Deref<Target = [u8]>> Chunk<B> {
    pub fn new(bytes: B) -> Self {
        Self {
            bytes,
            len: 0,
            frames: Vec::new(),
            edits: Vec::new(),
            sections: Vec::new(),
            bypassed: (0, 0),
        }
    }

    pub fn clear(&mut self) {
        self.frames.clear();
        self.edits.clear();
        self.sections.clear();
        (self.len, self.bypassed) = (0, (0, 0));
    }

    /// Records the function's output for the next frame. `None` drops the frame.
    #[inline]
    pub fn complete_frame(&mut self, frame_index: usize, bytes: Option<Range<usize>>) {
        let frame = &self.frames[frame_index];
        if bytes != Some(frame.range_in_record()) || frame.layout.has_crc() {
            self.edits.push(Edit { frame_index, bytes });
        }
    }

    /// Writes the records in `range` with their edits applied. Returns the number of frames that
    /// the snap length truncated.
    pub fn write_records(&self, range: Range<usize>, output: &mut impl Write) -> io::Result<u64> {
        let count_edits_before = |offset: usize| {
            let get_start = |edit: &Edit| self.frames[edit.frame_index].record.start as usize;
            self.edits.partition_point(|edit| get_start(edit) < offset)
        };
        let (mut position, mut truncated_count) = (range.start, 0);
        for edit in &self.edits[count_edits_before(range.start)..count_edits_before(range.end)] {
            let frame = &self.frames[edit.frame_index];
            let record = frame.record.start as usize..frame.record.end as usize;
            output.write_all(&self.bytes[position..record.start])?;
            position = record.end;
            if let Some(bytes) = edit.bytes.clone() {
                let (record, bytes) = (&self.bytes[record], &self.bytes[bytes]);
                let is_truncated = frame
                    .layout
                    .rewrite(record, bytes, frame.input_crc, output)?;
                truncated_count += u64::from(is_truncated);
            }
        }
        output.write_all(&self.bytes[position..range.end])?;
        Ok(truncated_count)
    }
}
