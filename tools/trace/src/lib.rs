//! Whole jobs: each rank's graph of computations, sends, receives and collectives.
//!
//! A [`Graph`] is one rank's part, as a file or a generator gives it. A [`Linker`] joins the ranks' graphs into a
//! [`Trace`], in which every message has its two ends, every collective has all its members, and nothing can deadlock.
//!
//! This crate is internal to genz and may change in any release.

pub mod chakra;
mod deadlock;
mod folder;
mod graph;
mod groups;
mod link;
mod notes;
#[cfg(test)]
mod tests;
mod trace;
pub mod training;

pub use folder::{Files, Options};
pub use graph::{Call, Graph, GroupDefinition, Message, Node, Work};
pub use link::Linker;
pub use notes::{Assumption, Notes};
pub use trace::{Action, Collective, ProcessGroup, Program, Step, StepId, Trace};
