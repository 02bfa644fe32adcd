//! Detects and decodes the compression formats that Wireshark writes: gzip, Zstandard and LZ4.
//!
//! A truncated stream yields the bytes that can be decoded, then `ErrorKind::UnexpectedEof`.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Chain, Cursor, ErrorKind, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::FrameDecoderError;
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const BUFFER_SIZE: usize = 1 << 18;
/// An empty raw block with `Last_Block` set, and a checksum field (RFC 8878, section 3.1.1.2).
const ZSTD_FRAME_END: [u8; 7] = [1, 0, 0, 0, 0, 0, 0];

pub type ByteStream = Box<dyn Read + Send>;
type Source = BufReader<Chain<Cursor<Vec<u8>>, ByteStream>>;

/// The kind of frame that a magic number starts.
enum FrameType {
    Zstd,
    Lz4,
    /// Metadata, in either format. `pzstd` starts its output with one.
    Skippable,
}

/// Returns a stream of the decompressed bytes of `stream`, or of the same bytes if it is plain.
pub fn decompress(mut stream: ByteStream) -> io::Result<ByteStream> {
    let magic = read_magic(&mut stream)?;
    let is_gzip = magic.starts_with(&[0x1f, 0x8b]);
    let is_framed = detect_frame_type(&magic).is_some();
    let stream = Cursor::new(magic).chain(stream);
    if !is_gzip && !is_framed {
        return Ok(Box::new(stream));
    }
    let source = BufReader::with_capacity(BUFFER_SIZE, stream);
    Ok(match is_gzip {
        true => Box::new(MultiGzDecoder::new(source)),
        false => Box::new(FrameSequence(State::BetweenFrames(source))),
    })
}

fn read_magic(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut magic = Vec::new();
    source.take(4).read_to_end(&mut magic)?;
    Ok(magic)
}

fn detect_frame_type(magic: &[u8]) -> Option<FrameType> {
    match u32::from_le_bytes(magic.try_into().ok()?) {
        0xfd2f_b528 => Some(FrameType::Zstd),
        // The second is the legacy format of `lz4 -l`.
        0x184d_2204 | 0x184c_2102 => Some(FrameType::Lz4),
        0x184d_2a50..=0x184d_2a5f => Some(FrameType::Skippable),
        _ => None,
    }
}

/// Concatenated Zstandard or LZ4 frames. Each library's decoder stops after one frame.
struct FrameSequence(State);

enum State {
    BetweenFrames(Source),
    Zstd(Box<ZstdFrame>),
    Lz4(Box<lz4_flex::frame::FrameDecoder<Chain<Cursor<Vec<u8>>, Source>>>),
    Finished,
}

impl State {
    /// Moves to the next state once the current one has no more bytes.
    fn advance(self) -> io::Result<Self> {
        let mut source = match self {
            Self::BetweenFrames(source) => source,
            Self::Zstd(frame) => return frame.finish().map(Self::BetweenFrames),
            Self::Lz4(frame) => return Ok(Self::BetweenFrames(frame.into_inner().into_inner().1)),
            Self::Finished => return Ok(self),
        };
        if source.fill_buf()?.is_empty() {
            return Ok(Self::Finished);
        }
        let magic = read_magic(&mut source)?;
        match detect_frame_type(&magic) {
            Some(FrameType::Zstd) => Ok(Self::Zstd(Box::new(ZstdFrame::open(&magic, source)?))),
            Some(FrameType::Lz4) => {
                let decoder = lz4_flex::frame::FrameDecoder::new(Cursor::new(magic).chain(source));
                Ok(Self::Lz4(Box::new(decoder)))
            }
            Some(FrameType::Skippable) => {
                let mut size = [0; 4];
                source.read_exact(&mut size)?;
                let size = u32::from_le_bytes(size).into();
                if io::copy(&mut source.by_ref().take(size), &mut io::sink())? < size {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                Ok(Self::BetweenFrames(source))
            }
            None if magic.len() < 4 => Err(ErrorKind::UnexpectedEof.into()),
            None => Err(io::Error::other(format!(
                "a compressed frame is followed by \"{}\", which starts no Zstandard or LZ4 frame",
                magic.escape_ascii()
            ))),
        }
    }
}

impl Read for FrameSequence {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let size = match &mut self.0 {
                State::BetweenFrames(_) => 0,
                State::Zstd(frame) => frame.read(buffer)?,
                State::Lz4(frame) => frame.read(buffer).map_err(|error| {
                    io::Error::new(error.kind(), format!("invalid LZ4 frame: {error}"))
                })?,
                State::Finished => return Ok(0),
            };
            if size > 0 || buffer.is_empty() {
                return Ok(size);
            }
            self.0 = std::mem::replace(&mut self.0, State::Finished).advance()?;
        }
    }
}

struct ZstdFrame {
    source: Source,
    decoder: FrameDecoder,
    is_truncated: bool,
}

impl ZstdFrame {
    fn open(magic: &[u8], mut source: Source) -> io::Result<Self> {
        let mut decoder = FrameDecoder::new();
        decoder
            .init(magic.chain(&mut source))
            .map_err(convert_zstd_error)?;
        Ok(Self {
            source,
            decoder,
            is_truncated: false,
        })
    }

    fn decode_block(&mut self) -> io::Result<()> {
        let one_block = || BlockDecodingStrategy::UptoBlocks(1);
        let result = self.decoder.decode_blocks(&mut self.source, one_block());
        match result.map_err(convert_zstd_error) {
            // The decoder withholds its window, which can be the whole file, until the frame ends.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                self.is_truncated = true;
                let result = self.decoder.decode_blocks(&ZSTD_FRAME_END[..], one_block());
                result.map(drop).map_err(convert_zstd_error)
            }
            result => result.map(drop),
        }
    }

    /// Verifies the frame after its last byte has been read, and returns the rest of the stream.
    fn finish(self) -> io::Result<Source> {
        if self.is_truncated {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let stored = self.decoder.get_checksum_from_data();
        if stored.is_some() && stored != self.decoder.get_calculated_checksum() {
            return Err(io::Error::other(
                "invalid Zstandard frame: checksum mismatch",
            ));
        }
        Ok(self.source)
    }
}

impl Read for ZstdFrame {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 && !self.decoder.is_finished() {
            self.decode_block()?;
        }
        self.decoder.read(buffer)
    }
}

/// Preserves the kind of an underlying I/O error, which identifies a truncated stream.
fn convert_zstd_error(error: FrameDecoderError) -> io::Error {
    let kind = std::iter::successors(error.source(), |&cause| cause.source())
        .find_map(|cause| cause.downcast_ref::<io::Error>())
        .map_or(ErrorKind::InvalidData, io::Error::kind);
    io::Error::new(kind, format!("invalid Zstandard frame: {error}"))
}
