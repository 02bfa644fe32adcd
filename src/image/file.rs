//! Reads a file of GPU code into memory, with a size limit.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::MAX_UNPACKED;
use crate::{Error, Result};

/// Returns the contents of the file or pipe at `path`, for [`read`](super::read) to parse.
///
/// # Errors
/// [`Error::System`] if `path` cannot be read, and [`Error::Image`] if it is larger than
/// [`MAX_UNPACKED`] bytes.
pub fn read_file(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    let file = File::open(path).map_err(Error::system("open"))?;
    let size = file.metadata().map_err(Error::system("stat"))?.len();
    let mut bytes = Vec::new();
    if size <= MAX_UNPACKED {
        // One more byte than the file, so that detecting its end does not double the capacity.
        bytes.reserve_exact(size as usize + 1);
        // A pipe reports no size and may be unbounded.
        file.take(MAX_UNPACKED + 1)
            .read_to_end(&mut bytes)
            .map_err(Error::system("read"))?;
    }
    if size.max(bytes.len() as u64) > MAX_UNPACKED {
        return Err(Error::Image(format!(
            "the file is larger than the limit of {MAX_UNPACKED} bytes"
        )));
    }
    Ok(bytes)
}
