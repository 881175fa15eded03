//! Why an operation of a program gave no result.

use std::fmt::Display;

use genz_collective::NO_RANK;
use genz_wire::collective::CauseCode;
use serde::{Deserialize, Serialize};

/// Why an operation gave no result. Ranks are those of the operation's group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) rank: Option<u32>,
    pub(crate) missing: Vec<u32>,
    pub(crate) message: String,
}

/// What went wrong. The numbers are those of the attach protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operation is not valid, and the other members know nothing of it.
    Refused = 0,
    /// A member aborted it.
    Aborted = 1,
    /// Some members did not come in time.
    Timeout = 2,
    /// The members posted different things.
    Mismatch = 3,
    /// A member, a switch or an accelerator no longer answers.
    Unreachable = 4,
    /// This member has lost its own endpoint, or never had one.
    Disconnected = 5,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The rank that aborted, disagreed or gave up, if it is known.
    pub fn rank(&self) -> Option<u32> {
        self.rank
    }

    /// The ranks that had not come, or that no longer answer.
    pub fn missing(&self) -> &[u32] {
        &self.missing
    }

    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, rank: None, missing: Vec::new(), message: message.to_string() }
    }

    #[doc(hidden)]
    pub fn refused(message: impl Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub(crate) fn disconnected(message: impl Display) -> Self {
        Self::new(ErrorKind::Disconnected, message)
    }

    #[doc(hidden)]
    pub fn with_missing(self, missing: Vec<u32>) -> Self {
        Self { missing, ..self }
    }

    #[doc(hidden)]
    pub fn from_endpoint(error: genz_endpoint::Error) -> Self {
        let message = error.to_string();
        let genz_endpoint::Error::Ended { reason, .. } = error else { return Self::refused(error) };
        let kind = match reason.cause.code {
            CauseCode::Requested => ErrorKind::Aborted,
            CauseCode::Timeout => ErrorKind::Timeout,
            CauseCode::Mismatch => ErrorKind::Mismatch,
            _ => ErrorKind::Unreachable,
        };
        let rank = Some(reason.cause.rank).filter(|&rank| rank != NO_RANK);
        Self { kind, rank, missing: reason.missing.iter().collect(), message }
    }
}

impl ErrorKind {
    pub(crate) const ALL: [Self; 6] =
        [Self::Refused, Self::Aborted, Self::Timeout, Self::Mismatch, Self::Unreachable, Self::Disconnected];
}
