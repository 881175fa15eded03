//! Text inputs: hex as people paste it, and hardware traces.

mod array;
mod dump;
mod hex;
mod lines;
mod trace;

pub(crate) use hex::Hex;
pub use hex::from_hex;
pub use lines::Lines;
pub(crate) use trace::Trace;

use crate::error::ReadError;

/// The most bytes that several lines may add up to.
const LONGEST: usize = 1 << 18;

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

/// Tells a trace from hex by the first line that says anything. Either may start with a banner.
pub(crate) fn is_trace(lines: &mut Lines<'_>) -> Result<bool, ReadError> {
    const BANNER_LINES: usize = 200;
    for ahead in 0..BANNER_LINES {
        match lines.peek(ahead)? {
            Some(line) if line.contains('\0') => return Err(ReadError::NotRecognised),
            Some(line) if trace::recognises(line) => return Ok(true),
            Some(line) if !hex::recognises(line) => {}
            _ => break,
        }
    }
    Ok(false)
}
