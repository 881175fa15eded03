//! Nodes, topologies, switches, links and group plans. Nothing here reads a clock or opens a socket.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

pub mod node;
pub mod time;

pub use node::{Node, NodeId};
pub use time::{Span, Time};
