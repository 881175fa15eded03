//! What to run: a fabric, its groups, their workloads, and what goes wrong.
//!
//! Each field has the name of its key in a scenario file and of its flag. Every rank number is the scenario's own,
//! from 0 to [`Scenario::ranks`], whichever group it is used in. Every time counts from the first workload's start.
//!
//! ```
//! use genz_lab::scenario::{Late, Scenario, Workload};
//! use genz_lab::{Kind, Span};
//!
//! let mut workload = Workload::new(Kind::AllReduce);
//! workload.count = 1000;
//! workload.late.push(Late::fixed(3, Span::from_ms(2)));
//! let scenario = Scenario::new("tree:2x4").with(workload);
//! assert_eq!(scenario.workloads.len(), 1);
//! ```

pub use genz_scenario::{
    Abort, Dissent, Driver, Execute, Fault, Flow, FlowControl, Group, GroupSetting, Kill, Late, Lateness, LogGp, Model,
    Quorum, Routing, Scenario, Slow, Workload,
};
