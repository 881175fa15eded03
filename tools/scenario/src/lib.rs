//! Scenarios: what to run, the tables that make flags and files of it, and errors that point at a file's line.
//!
//! This crate is internal to genz and may change in any release; `genz-lab` re-exports what programs may use.

mod error;
mod file;
mod files;
pub mod hardware;
mod origin;
mod scenario;
pub mod settings;
mod skew;
#[cfg(test)]
mod stored;
mod values;
mod workload;

pub use error::{Error, Result};
pub use files::{read_text, unreadable};
pub use scenario::*;
pub use skew::{draw_lateness, quorum_size, slow_ranks};
pub use values::flops::read as parse_flops;
pub use values::{parse_collective, rank_list, unknown};
pub use workload::*;
