//! The endpoint: a NIC that outlives programs. They post [`Command`]s and get [`Event`]s back.
//!
//! Start at `operation`, the life of one collective. It runs a `stream` through the accelerators, or has the `offload`
//! engine run a schedule from `genz-schedule`.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

mod buffer;
mod command;
mod context;
mod context_table;
mod endpoint;
mod layout;
mod mark;
mod memory;
mod messages;
mod offload;
mod operation;
mod ports;
mod queue;
mod shared;
mod stream;
mod stream_flow;

pub use buffer::{Buffer, Memory};
pub use command::{AbortTarget, Command, Completion, Envelope, Error, Event, Outcome, Post};
pub use endpoint::Endpoint;
pub use layout::{Path, Sizes, carried_size, slot_segments};
pub use mark::mark;
#[doc(hidden)]
pub use offload::packet as write_msg;
pub use offload::{Costs, EAGER_LIMIT, Execute, LogGp};
pub use shared::Config;
