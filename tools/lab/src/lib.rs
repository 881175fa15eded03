//! Assembles an emulated Gen-Z fabric and lets programs join it.
//!
//! Describe a run as a [`Scenario`], in code or in a file, and [`run`] it to get a [`Report`].

mod assembly;
mod error;
mod files;
mod ip;
mod live;
mod memory;
#[doc(hidden)]
pub mod model;
pub mod program;
pub mod report;
mod run;
pub mod scenario;
mod setup;
mod workload;

pub use error::{Error, Result};
pub use genz_fabric::Span;
pub use genz_wire::collective::{Activate, Algorithm, DataType, Filter, Kind, Op, Skew, Transfer, Trigger};
pub use report::Report;
pub use run::run;
pub use scenario::Scenario;

/// What the `genz` command needs of this crate. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::assembly::with_stamp;
    pub use crate::files::read_text;
    pub use crate::program::stage::Venue;
    pub use crate::run::{Observed, plans, run_observed, run_share};
    pub use crate::scenario::values::rank_list;
    pub use crate::setup::{placement, topology};

    /// A fabric that stays up, and one that is split among machines.
    pub mod live {
        pub use crate::live::*;
    }

    /// The tables that flags and scenario files are made from.
    pub mod settings {
        pub use crate::scenario::settings::{COSTS, FABRIC, FAULTS, RUN, SKEW, Setting, WORKLOAD};
    }
}
