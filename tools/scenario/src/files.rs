//! Reading the files that users give.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use genz_fabric::limits;

use crate::{Error, Result};

/// Reads a text file in UTF-8, UTF-16 with a byte-order mark, or else Latin-1. Every line then ends in `\n` alone.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bounded(path)?;
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).unwrap_or_else(|error| error.as_bytes().iter().map(|&b| char::from(b)).collect()),
    };
    if text.contains('\0') {
        return Err(Error::input(format_args!("{} is not a text file", path.display())));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn read_bounded(path: &Path) -> Result<Vec<u8>> {
    let within = |len| limits::FILE_BYTES.check(len).map_err(|error| unreadable(path, error));
    let file = File::open(path).map_err(|error| unreadable(path, error))?;
    within(file.metadata().map_or(0, |about| about.len()))?;
    // A pipe has no length to go by.
    let mut bytes = Vec::new();
    file.take(limits::FILE_BYTES.max + 1).read_to_end(&mut bytes).map_err(|error| unreadable(path, error))?;
    within(bytes.len() as u64)?;
    Ok(bytes)
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format_args!("cannot read {}: {cause}", path.display()))
}
