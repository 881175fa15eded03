//! The fabric manager: it plans groups, hands out their plans, and routes around what has failed.
//!
//! Start at [`Manager`]. This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

mod join;
mod manager;
mod monitor;
mod multicast;
mod planner;
mod spec;
mod split;
mod tree;

pub use join::{JoinError, Request};
pub use manager::{Manager, Output, Recovery};
pub use monitor::Policy;
pub use planner::{Change, PlanError, Planner};
pub use spec::GroupSpec;
pub use split::SplitSpec;
