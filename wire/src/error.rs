//! What can be wrong with a packet or a frame.

use crate::Operation;

/// The result of reading a packet.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What is wrong with a packet. Each message starts with [`Error::kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes end before the packet does.
    #[error("truncated: {found} bytes of at least {needed}")]
    Truncated {
        /// Bytes that the packet needs.
        needed: u16,
        /// Bytes that are there.
        found: u16,
    },
    /// `len` or `vc` is damaged, so the packet's end is not known.
    #[error("pcrc: {found:#04x}, but len and vc give {expected:#04x}")]
    Pcrc {
        /// The value in the packet.
        found: u8,
        /// The value that it should be.
        expected: u8,
    },
    /// The packet is damaged.
    #[error("ecrc: {found:#08x}, but the bytes give {expected:#08x}")]
    Ecrc {
        /// The value in the packet.
        found: u32,
        /// The value that it should be.
        expected: u32,
    },
    /// A length does not fit the format.
    #[error("malformed: {field} is {value}, {flaw}")]
    Malformed {
        /// `len` or `padcnt`.
        field: &'static str,
        /// Its value.
        value: u8,
        /// What is wrong with that.
        flaw: Flaw,
    },
    /// A field has a value whose meaning, or whose further fields, are not known.
    #[error("unsupported: the meaning of {field} = {value} is not known")]
    Unsupported {
        /// The field.
        field: &'static str,
        /// Its value.
        value: u8,
    },
    /// A typed body was asked to parse a packet of another format.
    #[error("unsupported: a {0} packet was not expected here")]
    Unexpected(Operation),
    /// A frame is of a later version.
    #[error("unsupported: Ethernet framing version {0}; this program reads version 1")]
    Version(u8),
}

/// How a length fails to fit its format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Flaw {
    /// `len` is not from 4 to 126.
    #[error("outside 4 to 126 words")]
    OutOfRange,
    /// `len` leaves no room for a field.
    #[error("too short for the fields of its format")]
    TooShort,
    /// `len` leaves bytes that no field takes.
    #[error("too long for the fields of its format")]
    TooLong,
    /// `len` leaves more than 256 bytes of payload.
    #[error("which leaves more than 256 bytes of payload")]
    PayloadTooLong,
    /// `padcnt` counts more bytes than there are.
    #[error("but there is no payload")]
    NothingToPad,
}

impl Error {
    /// `truncated`, `pcrc`, `ecrc`, `malformed` or `unsupported`.
    pub const fn kind(&self) -> &'static str {
        match self {
            Self::Truncated { .. } => "truncated",
            Self::Pcrc { .. } => "pcrc",
            Self::Ecrc { .. } => "ecrc",
            Self::Malformed { .. } => "malformed",
            Self::Unsupported { .. } | Self::Unexpected(_) | Self::Version(_) => "unsupported",
        }
    }

    /// A packet of `bytes` does not fit its format.
    #[cold]
    pub(crate) const fn length(bytes: usize, flaw: Flaw) -> Self {
        Self::Malformed { field: "len", value: (bytes / 4) as u8, flaw }
    }

    #[cold]
    pub(crate) const fn padding(padcnt: u64) -> Self {
        Self::Malformed { field: "padcnt", value: padcnt as u8, flaw: Flaw::NothingToPad }
    }
}
