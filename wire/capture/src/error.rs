//! Why an input cannot be read.

use std::io::{self, ErrorKind};

/// Why reading stopped.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what each variant and field is")]
pub enum ReadError {
    #[error("{0}")]
    Io(io::Error),
    #[error("it ends in the middle of a record; it was cut short, or is still being written")]
    EndsEarly,
    #[error("it is damaged at byte {offset} (bad {what}), and nothing after that can be read")]
    Damaged { offset: u64, what: &'static str },
    #[error("its compressed data is damaged ({0}), and nothing after that can be read")]
    Compression(io::Error),
    #[error("its link type is {0}; capture on an Ethernet interface, or on `any`")]
    LinkType(i32),
    #[error("it describes more than {0} interfaces, or their names pass 8 MiB; capture fewer links")]
    TooManyInterfaces(usize),
    #[error("it is {0} data; unpack it first, or pipe it in")]
    Packed(&'static str),
    #[error("its format is {0}, which is not read; convert it with `editcap -F pcapng IN OUT`")]
    OtherFormat(&'static str),
    #[error("it is not pcap, pcapng, hex or an OHB trace; if it is text, save it as UTF-8")]
    NotRecognised,
    #[error("line {line}: {problem}")]
    Text { line: u64, problem: String },
}

impl ReadError {
    /// Whether the input is of a known kind and broke off, as against being unusable.
    pub fn broke_off(&self) -> bool {
        matches!(self, Self::EndsEarly | Self::Damaged { .. } | Self::Compression(_))
    }
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        // Only the decompressors make errors of these kinds that the system did not.
        match (error.raw_os_error(), error.kind()) {
            (None, ErrorKind::UnexpectedEof) => Self::EndsEarly,
            (None, ErrorKind::InvalidInput | ErrorKind::InvalidData) => Self::Compression(error),
            _ => Self::Io(error),
        }
    }
}
