//! A running node or fabric. [`node`] is what a driver runs, and a [`Runner`] joins the driver to the fabric's manager.
//!
//! An endpoint's host is the [`workload`] driver, or the server that programs [`attach`] to. The [`daemon`] keeps a
//! fabric up. This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

pub mod attach;
mod checked;
pub mod cosim;
pub mod daemon;
mod faults;
pub mod ip;
pub mod node;
mod options;
mod partition;
pub mod plan;
pub mod process;
mod runner;
pub mod setup;
pub mod tap;
pub mod workload;

pub use checked::{CheckedScenario, JobGroup};
pub use faults::FaultSchedule;
pub use options::RunOptions;
pub use partition::{Partition, linger};
pub use runner::{Recovery, Runner};
