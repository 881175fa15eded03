//! Reading the files that users give.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use genz_fabric::{limits, text};

use crate::{Error, Result};

/// Reads a text file. Every line then ends in `\n` alone.
pub fn read_text(path: &Path) -> Result<String> {
    let text = text::decode(&read_bounded(path)?);
    if text.contains('\0') {
        return Err(Error::input(format_args!("{} is not a text file", path.display())));
    }
    Ok(text)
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

/// The error for a file or a folder that cannot be read.
pub fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format_args!("cannot read {}: {cause}", path.display()))
}
