//! Nodes, topologies, routes, switches and links. Nothing here reads a clock or opens a socket.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

pub mod adaptive;
pub mod cache;
mod config;
pub mod credit;
pub mod driver;
pub mod failures;
pub mod flow;
mod id;
pub mod levels;
pub mod limits;
pub mod link;
pub mod meter;
pub mod node;
pub mod rng;
pub mod routes;
pub mod switch;
pub mod text;
pub mod time;
pub mod topology;
pub mod units;

pub use id::NodeId;
pub use node::Node;
pub use time::{Span, Time};
