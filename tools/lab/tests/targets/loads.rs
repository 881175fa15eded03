//! Each workload's link loads, when several share the fabric with no regroup between them.

use genz_lab::Report;
use genz_lab::history::Loads;
use genz_lab::report::Status;
use genz_runtime::RunOptions;

use crate::traces::training_step;
use crate::{HALVES, scenario_of};

fn drawn(settings: &str, workloads: &[&str]) -> Report {
    let options = RunOptions { draws: true, ..RunOptions::default() };
    let report = genz_lab::run_with(&scenario_of(settings, workloads), options).unwrap();
    assert_eq!(report.status, Status::Ok, "{settings}; {workloads:?}: {:?}", report.errors);
    report
}

fn bytes(loads: &Loads) -> impl Iterator<Item = u64> {
    loads.link_bytes.iter().flatten().copied()
}

/// Checks that each workload has what it has when it runs alone, to a fiftieth of its busiest link.
fn check(settings: &str, workloads: &[&str]) -> Report {
    let report = drawn(settings, workloads);
    for (index, (loads, &workload)) in report.history.loads.iter().zip(workloads).enumerate() {
        let alone = &drawn(settings, &[workload]).history.loads[0];
        let worst = bytes(loads).zip(bytes(alone)).map(|(among, alone)| among.abs_diff(alone)).max().unwrap();
        let busiest = bytes(alone).max().unwrap();
        assert_eq!(loads.workloads, [index]);
        assert!(worst * 50 < busiest, "{settings}; {workload}: {worst} B out, of {busiest}");
    }
    assert!(report.history.loads.len() >= workloads.len());
    report
}

#[test]
fn a_workload_has_the_loads_that_it_would_have_alone() {
    // The root of a broadcast and the leaves of a reduction are into the next workload long before the others.
    let workloads = [
        "iterations = 2; late = ['5=100us']",
        "collective = 'broadcast'; algorithm = 'binomial'; late = ['7=200us']",
        "algorithm = 'ring'; iterations = 3; outstanding = 2",
        "collective = 'reduce'; algorithm = 'binomial'",
        "collective = 'broadcast'; algorithm = 'multicast-chain'",
        "collective = 'all-gather'; count = '2K'",
    ];
    for settings in ["", "model = 'flow'", "rounds = 2; scramble = 3", "train-size = '4K'", "flow-control = 'credit'"] {
        let report = check(&format!("topology = 'tree:2x4'; count = '16K'; {settings}"), &workloads);
        assert_eq!(report.history.loads.len(), workloads.len(), "a sum says nothing of workloads in turn");
    }
    let by_reference = ["read", "write", "ldm"].map(|how| format!("collective = 'gather'; transfer = '{how}'"));
    check("topology = 'tree:2x4'; count = '16K'", &by_reference.each_ref().map(String::as_str));
    check("topology = 'clos:4x4x2'; count = '64K'; trees = 2", &["algorithm = 'ring'", "", "algorithm = 'direct'"]);
    for model in ["packet", "flow"] {
        let rails = ["algorithm = 'hierarchical'", "algorithm = 'hierarchical-accelerator'", "algorithm = 'ring'"];
        check(&format!("topology = 'rail:4x4'; count = '256K'; timing-only = true; model = '{model}'"), &rails);
    }
}

#[test]
fn workloads_that_run_at_once_add_up_to_all_traffic() {
    let report =
        drawn("topology = 'tree:2x4'; count = '16K'; loss = 0.01", &["", "algorithm = 'ring'; concurrent = true"]);
    let [first, second, total] = &report.history.loads[..] else { panic!("{:?}", report.history.loads) };
    assert!(total.is_total && bytes(first).max() != bytes(second).max());
    assert_eq!(Vec::from_iter(bytes(first).zip(bytes(second)).map(|(a, b)| a + b)), Vec::from_iter(bytes(total)));
}

#[test]
fn a_trace_has_the_loads_of_all_its_groups_and_its_messages() {
    let (folder, fabric) = (training_step(false), "topology = 'tree:4x4'; count = '16K'");
    let trace = &format!("trace = {:?}", folder.path());
    check(fabric, &["", trace, "algorithm = 'ring'"]);
    let maps = drawn(fabric, &[trace, "", trace]).history.loads.into_iter().map(|loads| loads.workloads);
    assert_eq!(Vec::from_iter(maps), [vec![0, 2], vec![1]], "two traces' messages look alike");
}

#[test]
fn the_acknowledgment_of_a_fetch_goes_with_the_fetched_message() {
    let short = "collective = 'reduce'; algorithm = 'binomial'; count = 1";
    let long = "collective = 'broadcast'; algorithm = 'binomial'; count = '64K'; iterations = 10";
    for model in ["packet", "flow"] {
        check(&format!("topology = 'star:2'; model = '{model}'"), &[short, long]);
    }
}

#[test]
fn a_background_flow_is_only_in_the_map_of_all_traffic() {
    let fabric = |flow| format!("topology = 'tree:2x4'; count = '16K'; {flow}; [[group]]; name = 'g'; ranks = '1-3'");
    let report = drawn(&fabric("flow = 'e4:e5'"), &["group = 'g'"]);
    let [own, total] = &report.history.loads[..] else { panic!("{:?}", report.history.loads) };
    assert_eq!(own, &drawn(&fabric(""), &["group = 'g'"]).history.loads[0]);
    assert!(total.is_total && bytes(total).sum::<u64>() > bytes(own).sum());
}

#[test]
fn workloads_of_two_groups_may_overlap_and_so_have_a_total() {
    let report = check(&format!("topology = 'tree:2x4'; {HALVES}"), &["group = 'left'", "group = 'right'"]);
    assert!(report.history.loads[2].is_total);
}
