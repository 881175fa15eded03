//! Runs a scenario: checks it, settles `best`, has `start` start the fabric and `steps` run the workloads, and reports.

mod best;
mod bound;
mod builder;
mod busiest;
mod counting;
mod loads;
mod memory;
mod notes;
mod recorder;
mod start;
mod steps;
mod timing;
mod trace_times;
mod verifier;

use std::borrow::Cow;

use genz_runtime::{CheckedScenario, RunOptions};
use genz_scenario::{Result, Scenario};

use crate::Report;

/// Runs a scenario to its end. A collective that fails or is aborted is no error: the report's status says so.
///
/// ```
/// use genz_lab::report::Status;
/// use genz_lab::scenario::Workload;
/// use genz_lab::{Kind, Scenario};
///
/// let mut scenario = Scenario::new("tree:2x4").with(Workload::new(Kind::AllReduce));
/// scenario.set("late", "3=2ms")?;
/// let report = genz_lab::run(&scenario)?;
/// assert_eq!((report.status, report.workloads[0].last[0].rank), (Status::Ok, 3));
/// # Ok::<(), genz_lab::Error>(())
/// ```
pub fn run(scenario: &Scenario) -> Result<Report> {
    run_with(scenario, RunOptions::default())
}

/// [`run`] with what the `genz` command adds to it. It may change in any release.
#[doc(hidden)]
pub fn run_with(scenario: &Scenario, options: RunOptions) -> Result<Report> {
    let mut checked = CheckedScenario::new(scenario)?;
    let scenario = &best::resolve(&checked, options.progress.as_ref());
    if matches!(scenario, Cow::Owned(_)) {
        checked = CheckedScenario::new(scenario)?;
    }
    best::resolve_traces(&mut checked, options.progress.as_ref());
    start::run(checked, options)
}
