//! The command line that started this process.

use std::ffi::OsString;

/// How this process was started, so that a command can start it again.
pub struct Invocation {
    /// The words that run `genz`: the binary, or an interpreter and its arguments.
    pub program: Vec<OsString>,
    /// The words after them.
    pub arguments: Vec<OsString>,
}
