//! Why a run could not start or could not go on. A collective that fails is no error here: it is in the report.

use std::fmt::Display;

/// Why there is no report. Each message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or a file is unusable, or past a limit.
    #[error("{0}")]
    Input(String),
    /// This machine does not allow network namespaces or the chosen kind of link.
    #[error("{0}")]
    Host(String),
    /// The run began and could not be finished.
    #[error("{0}")]
    Run(String),
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[doc(hidden)]
impl From<genz_fabric::driver::Error> for Error {
    fn from(error: genz_fabric::driver::Error) -> Self {
        match error {
            genz_fabric::driver::Error::Unsupported(why) => Self::Input(why),
            other => Self::run(other),
        }
    }
}

impl Error {
    #[doc(hidden)]
    pub fn input(cause: impl Display) -> Self {
        Self::Input(cause.to_string())
    }

    #[doc(hidden)]
    pub fn run(cause: impl Display) -> Self {
        Self::Run(cause.to_string())
    }

    /// Refuses the input for the first of these mistakes that it has.
    #[doc(hidden)]
    pub fn refuse_first<const N: usize>(mistakes: [(bool, &str); N]) -> Result<()> {
        mistakes.into_iter().find(|&(has, _)| has).map_or(Ok(()), |(_, why)| Err(Self::input(why)))
    }
}
