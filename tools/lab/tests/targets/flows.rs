//! The flow model, in the cases that the campaign's pairs do not draw.

use genz_lab::report::Status;
use genz_lab::scenario::{Group, Model, Workload};
use genz_lab::{Kind, Report, Scenario};

use crate::{TIMING_ONLY, ending, link_time_ns, run, scenario, time_ns};

#[track_caller]
fn assert_near(flows: u64, packets: u64, tolerance: f64, what: &str) {
    assert!((flows as f64 / packets as f64 - 1.0).abs() <= tolerance, "{flows} as flows, {packets} as packets: {what}");
}

#[test]
fn it_agrees_with_packets_on_skew_costs_windows_and_recovery() {
    for line in [
        "all-reduce topology=tree:4x4 skew=two-phase late=2=300us",
        "all-reduce topology=star:8 algorithm=ring skew=two-phase late=2=300us",
        "all-reduce topology=tree:4x4 skew=quorum late=2=300us",
        "broadcast skew=solo late=2=300us iterations=2",
        "broadcast algorithm=multicast-chain",
        "broadcast algorithm=direct topology=tree:3x4 rate=400Gb/s",
        "all-reduce iterations=3 outstanding=3",
        "all-reduce window=16",
        "reduce algorithm=ring window=16",
        "all-reduce op=minloc accelerator-rate=200Gb/s accelerator-latency=300ns",
        "all-reduce algorithm=ring host-reduce-rate=50Gb/s",
        "all-reduce topology=rail:4x4 local-rate=400Gb/s algorithm=hierarchical-accelerator",
        "all-reduce topology=clos:4x4x2 kill=s4@20us recover=true",
        "all-reduce topology=clos:4x4x2 kill=s4@20us recover=true algorithm=ring",
        "all-reduce topology=star:4 loggp=L=2500,o=1500,g=1000,G=0.1 algorithm=ring",
        "gather topology=star:3 counts=100000,7,300000",
    ] {
        let time = |model| run(&format!("{line} count=256K {model}")).time_ns;
        assert_near(time("model=flow"), time(TIMING_ONLY), 0.05, line);
    }
}

#[test]
fn links_and_ranks_count_the_same_traffic() {
    for line in ["all-reduce", "all-reduce algorithm=ring", "reduce-scatter count=32K", "all-to-all count=32K"] {
        let (kind, rest) = line.split_once(' ').unwrap_or((line, ""));
        let [flows, packets] =
            ["model=flow", TIMING_ONLY].map(|model| run(&format!("{kind} count=256K {rest} {model}")));
        assert_eq!((flows.model, packets.model), (Model::Flow, Model::Packet));
        let bytes = |report: &Report| report.links.iter().map(|link| link.bytes).sum();
        assert_near(bytes(&flows), bytes(&packets), 0.02, line);
        assert_near(flows.ranks[0].packets, packets.ranks[0].packets, 0.05, line);
        assert_eq!(flows.workloads[0].bound.kind, packets.workloads[0].bound.kind, "{line}");
    }
}

#[test]
fn concurrent_groups_share_a_link() {
    let time = |model, groups: &[[u32; 2]]| {
        let mut scenario = Scenario::new("tree:2x2");
        (scenario.model, scenario.timing_only) = (model, true);
        for (index, &ranks) in groups.iter().enumerate() {
            let mut workload = Workload::new(Kind::AllReduce);
            (workload.group, workload.count, workload.concurrent) = (format!("g{index}"), 1 << 20, index > 0);
            scenario.groups.push(Group::new(workload.group.clone(), ranks));
            scenario.workloads.push(workload);
        }
        genz_lab::run(&scenario).unwrap().time_ns
    };
    let both = time(Model::Flow, &[[0, 2], [1, 3]]);
    assert_near(both, time(Model::Packet, &[[0, 2], [1, 3]]), 0.02, "two groups");
    assert_near(both, 2 * time(Model::Flow, &[[0, 2]]), 0.02, "twice one group");
}

#[test]
fn sixteen_gibibytes_take_the_links_time() {
    let link_ns = link_time_ns(16 << 30, 100);
    for (algorithm, vectors) in [("accelerator", 1.0), ("ring", 1.5)] {
        let time = time_ns(&format!("all-reduce topology=star:4 type=f64 count=2G model=flow algorithm={algorithm}"));
        assert!((time / link_ns / vectors - 1.0).abs() < 0.001, "{algorithm}: {time}");
    }
}

#[test]
fn failures_and_aborts_end_a_flow() {
    for algorithm in ["accelerator", "ring"] {
        let line = format!("all-reduce topology=clos:4x4x2 count=1M model=flow timeout=50ms algorithm={algorithm}");
        assert_eq!(ending(&format!("{line} kill=e3@10us"), Status::Failed).missing, [3]);
        assert!(ending(&format!("{line} kill=s4@10us"), Status::Failed).errors[0].contains("s4 has failed"));
        assert!(ending(&format!("{line} abort=2@10us"), Status::Aborted).time_ns < 50_000);
    }
}

#[test]
fn what_it_cannot_model_is_refused_by_name() {
    let settings = "loss=1% reorder=1% capture=x.pcapng buffer=1M flow-control=credit ecn=8K routing=adaptive input=x transfer=read";
    for setting in settings.split(' ') {
        let error = genz_lab::run(&scenario(&format!("broadcast model=flow {setting}"))).unwrap_err().to_string();
        assert!(error.contains("flow model") && error.contains(setting.split('=').next().unwrap()), "{error}");
    }
}
