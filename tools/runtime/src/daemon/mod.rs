//! A fabric that stays up.

mod client;
mod control;
mod folder;
mod server;
mod supervisor;

pub use self::control::{
    GroupStatus, LinkStatus, Location, NodeStatus, Request, State, Status, answer_line, parse_answer,
};
pub use self::folder::{NameLock, RUNTIME_VARIABLE, RuntimeDir};
pub use self::server::serve;
pub use self::supervisor::Supervisor;
