//! The fabric manager.

mod planner;
mod tree;

pub use planner::{Change, GroupSpec, Manager, PlanError};
