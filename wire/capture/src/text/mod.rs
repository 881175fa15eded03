//! Text inputs: hex as people paste it, and hardware traces.

mod hex;
mod lines;
mod trace;

pub use lines::Lines;

use crate::frame::Frame;
use crate::reader::{Counts, ReadError};
use crate::window::Window;
use hex::Hex;
use trace::Trace;

/// Appends bytes as lower-case hex.
pub fn push_hex(out: &mut Vec<u8>, bytes: &[u8]) {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    let start = out.len();
    out.resize(start + 2 * bytes.len(), 0);
    for (pair, &byte) in out[start..].as_chunks_mut().0.iter_mut().zip(bytes) {
        *pair = [DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 15)]];
    }
}

/// Bytes as lower-case hex.
pub fn to_hex(bytes: &[u8]) -> String {
    let mut digits = Vec::new();
    push_hex(&mut digits, bytes);
    digits.into_iter().map(char::from).collect()
}

/// Reads one line of hex, in either case, with or without `0x` and separators.
pub fn from_hex(text: &str) -> Result<Vec<u8>, String> {
    hex::plain(text)
}

pub(crate) enum Text<'a> {
    Hex(Hex<'a>),
    Trace(Trace<'a>),
}

impl<'a> Text<'a> {
    /// Tells hex from a trace by the first line that says anything. Either may start with a banner.
    pub(crate) fn new(window: Window<'a>) -> Result<Self, ReadError> {
        const BANNER_LINES: usize = 200;
        let mut lines = Lines::over(window)?;
        let mut ahead = 0;
        while let Some(line) = lines.peek(ahead)?.filter(|_| ahead < BANNER_LINES) {
            if line.contains('\0') {
                return Err(ReadError::NotRecognised);
            }
            if trace::recognises(line) {
                return Ok(Self::Trace(Trace::new(lines)));
            }
            if hex::recognises(line) {
                break;
            }
            ahead += 1;
        }
        Ok(Self::Hex(Hex::new(lines)))
    }

    /// The next frame. `link` holds its link's name.
    pub(crate) fn next_frame<'s>(
        &'s mut self,
        link: &'s mut String,
        counts: &mut Counts,
    ) -> Result<Option<Frame<'s>>, ReadError> {
        match self {
            Self::Hex(hex) => hex.next_frame(),
            Self::Trace(trace) => trace.next_frame(link, counts),
        }
    }
}
