//! Scenario files that every later release must read to the same effect.

use genz_lab::report::Status;

use crate::run_toml;

#[test]
fn a_stored_graph_and_the_other_spellings_still_run() {
    let report = run_toml(include_str!("../stored/v1-graph.toml"));
    let workload = &report.workloads[0];
    assert_eq!(
        (report.status, &*workload.path, workload.checked, workload.bytes),
        (Status::Ok, "accelerator", 2, 8192)
    );
}
