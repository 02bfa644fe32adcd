//! Decompression that verifies the size declared in a header and bounds its memory use.

use std::io::Read;

use ruzstd::decoding::StreamingDecoder;

use super::malformed_error;
use crate::{Error, Result};

/// The maximum total decompressed size of one file, in bytes.
pub const MAX_UNPACKED: u64 = 1 << 30;

/// The maximum compression ratio of the LZ4 block format.
const LZ4_MAX_RATIO: u64 = 255;

/// Decompresses the blocks of one file and enforces [`MAX_UNPACKED`] across them.
pub(super) struct Decompressor {
    total_size: u64,
    format_name: &'static str,
}

impl Decompressor {
    pub fn new(format_name: &'static str) -> Self {
        Self {
            total_size: 0,
            format_name,
        }
    }

    pub fn decompress_lz4(&mut self, compressed: &[u8], size: u64) -> Result<Vec<u8>> {
        self.reserve_output(size)?;
        if size > compressed.len() as u64 * LZ4_MAX_RATIO {
            return Err(self.size_mismatch_error(size));
        }
        let mut data = vec![0; size as usize];
        let written = lz4_flex::block::decompress_into(compressed, &mut data)
            .map_err(|error| malformed_error(self.format_name, format!("LZ4: {error}")))?;
        if written != data.len() {
            return Err(self.size_mismatch_error(size));
        }
        Ok(data)
    }

    /// Decompresses one frame, and advances `compressed` past it.
    pub fn decompress_zstd(&mut self, compressed: &mut &[u8], size: u64) -> Result<Vec<u8>> {
        self.reserve_output(size)?;
        let mut data = Vec::new();
        // The decoder's own error messages span many lines, so they are replaced.
        let decode_error =
            || malformed_error(self.format_name, "its Zstandard data does not decode");
        StreamingDecoder::new_with_max_window_size(compressed, MAX_UNPACKED)
            .map_err(|_| decode_error())?
            .take(size + 1)
            .read_to_end(&mut data)
            .map_err(|_| decode_error())?;
        if data.len() as u64 != size {
            return Err(self.size_mismatch_error(size));
        }
        Ok(data)
    }

    fn reserve_output(&mut self, size: u64) -> Result<()> {
        self.total_size = self.total_size.saturating_add(size);
        if self.total_size > MAX_UNPACKED {
            return Err(Error::Image(format!(
                "the {} decompresses to at least {} bytes, and the limit is {MAX_UNPACKED}",
                self.format_name, self.total_size
            )));
        }
        Ok(())
    }

    fn size_mismatch_error(&self, size: u64) -> Error {
        let reason =
            format!("a compressed block does not contain the {size} bytes that it declares");
        malformed_error(self.format_name, reason)
    }
}
