//! The endpoint: a NIC that outlives programs. They post [`Command`]s and get [`Event`]s back.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

mod buffer;
mod command;
pub mod schedule;

pub use buffer::{Buffer, Memory};
pub use command::{AbortTarget, Command, Completion, Envelope, Error, Event, Outcome, Path, Post};
