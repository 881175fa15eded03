//! A fabric that stays up, and one that is split among machines.

mod control;
mod home;
mod server;
mod share;
mod supervisor;

pub use self::control::{
    GroupStatus, LinkStatus, NodeStatus, Place, Request, State, Status, answer_line, parse_answer,
};
pub use self::home::{Claim, Home, RUNTIME_VARIABLE};
pub use self::server::serve;
pub use self::share::Share;
pub use self::supervisor::Supervisor;
pub use crate::ip::{INTERFACE as IP_INTERFACE, PREFIX_BITS as IP_PREFIX_BITS};
