//! The fabric's side of programs: the attach socket, each endpoint's sessions, and a fabric made for one job.

mod fabric;
mod folder;
mod host;
mod server;
mod sessions;
mod stragglers;

pub use fabric::{JobFabric, start};
pub use host::{AttachHost, socket_path};
pub use sessions::{AttachEvent, SessionReply};
