//! Reads and writes captures, hex and hardware traces. Internal to genz: its interface may change in any release.

mod atomic;
mod writer;

pub use atomic::AtomicFile;
pub use writer::{Resolution, Writer};
