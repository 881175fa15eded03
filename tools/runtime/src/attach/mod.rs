//! The fabric's side of programs: the attach socket, each endpoint's sessions, and a fabric made for one job.

mod connection;
mod fabric;
mod folder;
mod host;
mod machines;
mod remote_rank;
mod server;
mod sessions;
mod stragglers;

pub use fabric::{JobFabric, start};
pub use host::{AttachHost, socket_path};
pub use machines::Machines;
pub use remote_rank::RemoteRank;
pub use sessions::{AttachEvent, SessionReply};
