//! The three compressions that Wireshark reads: gzip, zstd and lz4.

use std::io::{self, ErrorKind, Read};

use flate2::read::MultiGzDecoder;
use ruzstd::decoding::BlockDecodingStrategy;

use crate::buffer::ReadBuffer;
use crate::error::ReadError;

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const LZ4: &[u8] = b"\x04\x22\x4d\x18";
const LEGACY_LZ4: &[u8] = b"\x02\x21\x4c\x18";

const UNREAD: [(&[u8], &str); 6] = [
    (b"\xfd7zXZ", "xz"),
    (b"BZh", "bzip2"),
    (b"PK\x03\x04", "zip"),
    (GZIP, "twice-compressed"),
    (ZSTD, "twice-compressed"),
    (LZ4, "twice-compressed"),
];

/// The stream's content, whether it is compressed or not.
pub(crate) fn decompress(mut input: ReadBuffer<'_>) -> Result<ReadBuffer<'_>, ReadError> {
    find_frame(&mut input)?;
    let mut content = match input.held() {
        start if start.starts_with(GZIP) => ReadBuffer::new(MultiGzDecoder::new(input)),
        start if start.starts_with(ZSTD) => ReadBuffer::new(Zstd::new(input)),
        start if start.starts_with(LZ4) || start.starts_with(LEGACY_LZ4) => {
            ReadBuffer::new(Lz4(lz4_flex::frame::FrameDecoder::new(input)))
        }
        _ => input,
    };
    let start = content.fill(8)?;
    match UNREAD.iter().find(|(magic, _)| start.starts_with(magic)) {
        Some((_, name)) => Err(ReadError::Packed(name)),
        None => Ok(content),
    }
}

/// Passes the "skippable frames" that zstd and lz4 allow between their own. False at the stream's end.
fn find_frame(input: &mut ReadBuffer<'_>) -> io::Result<bool> {
    while let [0x50..=0x5f, 0x2a, 0x4d, 0x18, a, b, c, d, ..] = *input.fill(8)? {
        if !input.skip(8 + u32::from_le_bytes([a, b, c, d]) as usize)? {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(!input.held().is_empty())
}

/// Reads frame after frame, as in files that were joined. `lz4_flex` stops at the end of each.
struct Lz4<'a>(lz4_flex::frame::FrameDecoder<ReadBuffer<'a>>);

impl Read for Lz4<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(into) {
                Ok(0) if find_frame(self.0.get_mut())? => {}
                Err(error) if error.kind() == ErrorKind::Other => return Err(damaged(error)),
                outcome => return outcome,
            }
        }
    }
}

/// The same for `ruzstd`, which also leaves the checksum to its caller.
struct Zstd<'a> {
    input: ReadBuffer<'a>,
    decoder: ruzstd::decoding::FrameDecoder,
    is_cut: bool,
}

impl<'a> Zstd<'a> {
    fn new(input: ReadBuffer<'a>) -> Self {
        Self { input, decoder: ruzstd::decoding::FrameDecoder::new(), is_cut: false }
    }

    /// Decodes a frame's header or one block. False at the stream's end.
    fn advance(&mut self) -> io::Result<bool> {
        /// An empty last block, and room for a checksum.
        const FRAME_END: &[u8] = &[1, 0, 0, 0, 0, 0, 0];
        let Self { input, decoder, is_cut } = self;
        let outcome = if !decoder.is_finished() {
            decoder.decode_blocks(&mut *input, BlockDecodingStrategy::UptoBlocks(1)).map(drop)
        } else if decoder.get_checksum_from_data().is_some_and(|sum| Some(sum) != decoder.get_calculated_checksum()) {
            return Err(damaged("the checksum is wrong"));
        } else if find_frame(input)? {
            decoder.reset(&mut *input)
        } else {
            return Ok(false);
        };
        match outcome {
            Err(_) if input.is_exhausted() => {
                *is_cut = true;
                // The decoder holds back its window, megabytes of good frames, until it sees an end.
                if !decoder.is_finished() {
                    decoder.decode_blocks(FRAME_END, BlockDecodingStrategy::All).map_err(damaged)?;
                }
            }
            outcome => outcome.map_err(damaged)?,
        }
        Ok(true)
    }
}

impl Read for Zstd<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 {
            if self.is_cut {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            if !self.advance()? {
                return Ok(0);
            }
        }
        self.decoder.read(into)
    }
}

fn damaged(why: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.to_string())
}
