//! How a command ends: its exit status, and one message when it could not do its job.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

/// The end of a command that has already said all it has to say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Exit status 0.
    Success,
    /// Exit status 1: the run or the check failed.
    Failed,
}

/// Why a command stopped early.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Exit status 2: a bad argument or an unusable file.
    #[error("{0}")]
    Usage(String),
    /// Exit status 1: the work began and could not be finished.
    #[error("{0}")]
    Run(String),
    /// Whoever read standard output has gone, which is no error.
    #[error("the reader has gone")]
    ClosedPipe,
}

impl Status {
    pub fn of(succeeded: bool) -> Self {
        if succeeded { Self::Success } else { Self::Failed }
    }

    /// This status, unless the output could not be written. A reader that left early changes nothing.
    pub fn after(self, printed: Result<(), Failure>) -> Result<Self, Failure> {
        match printed {
            Ok(()) | Err(Failure::ClosedPipe) => Ok(self),
            Err(failure) => Err(failure),
        }
    }
}

impl Failure {
    /// A bad argument or an unusable file.
    pub fn usage(cause: impl Display) -> Self {
        Self::Usage(cause.to_string())
    }

    /// Work that began and could not be finished.
    pub fn run(cause: impl Display) -> Self {
        Self::Run(cause.to_string())
    }

    /// A failed write to standard output.
    pub fn output(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::Run(format!("cannot write to standard output: {error}")),
        }
    }
}

impl From<genz_lab::Error> for Failure {
    fn from(error: genz_lab::Error) -> Self {
        match error {
            genz_lab::Error::Input(_) | genz_lab::Error::Host(_) => Self::usage(error),
            _ => Self::run(error),
        }
    }
}

/// The message for a file that could not be written.
pub fn cannot_write(path: &Path, error: &io::Error) -> String {
    format!("cannot write {}: {error}", path.display())
}
