//! Text inputs: hex as people paste it, and hardware traces.

mod array;
mod digits;
mod dump;
mod hex;
mod lines;
mod trace;

pub use digits::{from_hex, push_hex, to_hex};
pub(crate) use hex::Hex;
pub use lines::Lines;
pub(crate) use trace::Trace;

use crate::error::ReadError;

/// The most bytes that several lines may add up to.
const LONGEST: usize = 1 << 18;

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
