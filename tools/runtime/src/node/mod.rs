//! The one kind of node that a driver runs: an endpoint with its host, or an accelerator.

mod interface;
mod runtime;

pub use interface::{Control, Event, Host, Inspection};
pub use runtime::NodeRuntime;
