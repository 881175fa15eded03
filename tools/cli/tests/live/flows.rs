//! TCP flows in the background of a run.

use crate::common::{expect, genz, namespaces, report};

const RUN: &str = "all-reduce --topology tree:2x2 --placement e0,e2 --count 100000";

#[test]
fn a_flow_on_the_same_trunk_slows_a_collective_and_replays_exactly() {
    let time = |report: &serde_json::Value| report["time_ns"].as_u64().unwrap();
    let alone = report(&format!("sim {RUN}"), 0);
    let crowded = report(&format!("sim {RUN} --flow e1:e3"), 0);
    assert!(time(&crowded) > time(&alone) * 11 / 10, "{} and {}", time(&crowded), time(&alone));
    assert!(crowded["flows"][0]["bytes"].as_u64().unwrap() > 20_000);
    assert_eq!(crowded, report(&format!("sim {RUN} --flow e1:e3"), 0));
}

#[test]
fn flows_of_a_given_size_arrive_whole_despite_faults() {
    let flows = "--flow e0:e3=300kB --flow e0:e1=1000@1ms --flow e3:e0=70000";
    let faults = "--loss 0.1% --reorder 1% --duplicate 1% --corrupt 0.1%";
    let report = report(&format!("sim barrier --topology tree:2x2 --late 0=20s {flows} {faults}"), 0);
    assert_eq!([0, 1, 2].map(|flow| &report["flows"][flow]["bytes"]), [300_000, 1000, 70_000]);
}

#[test]
fn a_flow_runs_on_namespaces_too() {
    if namespaces() {
        let report = report("run barrier --topology tree:2x2 --late 0=500ms --flow e0:e3=100kB", 0);
        assert!(report["flows"][0]["bytes"].as_u64().unwrap() > 0);
    }
}

#[test]
fn a_flow_needs_two_endpoints() {
    for (flow, said) in [("e0", "e0:e5"), ("e0:s0", "not an endpoint"), ("e0:e0", "both ends"), ("e0:e99", "no node")] {
        let (_, err) = expect(genz().args(["sim", "barrier", "--flow", flow]), 2);
        assert!(err.contains(said), "{err}");
    }
}
