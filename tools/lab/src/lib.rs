//! Assembles an emulated Gen-Z fabric and lets programs join it.
//!
//! Describe a run as a [`Scenario`], in code or in a file, and [`run`] it to get a [`Report`].

pub mod algorithm;
pub mod cosim;
#[doc(hidden)]
pub mod history;
mod launch;
pub mod program;
pub mod report;
mod run;
pub mod scenario;

pub use genz_fabric::Span;
pub use genz_scenario::{Error, Result, Scenario};
pub use genz_wire::collective::{Activate, Algorithm, DataType, Filter, Kind, Op, Skew, Transfer, Trigger};
pub use report::Report;
pub use run::{run, run_with};
