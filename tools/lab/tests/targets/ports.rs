//! Credits, ECN, adaptive routing and several trees.

use genz_lab::scenario::{Group, Workload};
use genz_lab::{Algorithm, Kind, Report};

use crate::{FAULTS, TIMING_ONLY, run, scenario, time_ns};

fn drops(report: &Report) -> u64 {
    report.links.iter().map(|link| link.drops).sum()
}

fn longest_queue(report: &Report) -> u64 {
    report.links.iter().map(|link| link.peak_queue_bytes).max().unwrap()
}

#[test]
fn credits_drop_nothing_and_keep_the_link_full() {
    let line = format!("gather topology=star:16 count=64K algorithm=direct {TIMING_ONLY}");
    let report = run(&format!("{line} buffer=32KiB flow-control=credit"));
    assert_eq!((drops(&report), report.retransmissions), (0, 0));
    assert!(report.time_ns as f64 <= 1.02 * time_ns(&line));
    assert!(drops(&run(&format!("{line} buffer=32KiB"))) > 0);
}

/// Eight flows meet at one endpoint. A ninth shares only the uplink with one of them. With PFC, htsim gives it their time.
#[test]
fn back_pressure_holds_up_a_bystander() {
    let times = |settings| {
        let mut scenario = scenario(&format!("gather topology=tree:2x16 delay=1us {settings} {TIMING_ONLY}"));
        scenario.groups =
            vec![Group::new("incast", [16, 0].into_iter().chain(17..24)), Group::new("bystander", [31, 1])];
        let workloads = scenario.groups.iter().zip([false, true]).map(|(group, concurrent)| {
            let mut workload = Workload::new(Kind::Gather);
            (workload.group, workload.concurrent) = (group.name.clone(), concurrent);
            (workload.count, workload.algorithm) = (256 << 10, Algorithm::Direct);
            workload
        });
        scenario.workloads = workloads.collect();
        let report = genz_lab::run(&scenario).unwrap();
        [0, 1].map(|index| report.workloads[index].time_ns as f64)
    };
    let ([incast, held], [_, free]) = (times("flow-control=credit buffer=80000"), times(""));
    assert!(held > 0.9 * incast && held > 2.5 * free, "{held} beside {incast}, and {free} without credits");
}

#[test]
fn one_packet_of_buffer_deadlocks_no_topology() {
    for shape in ["ring:7", "torus:4x3", "mesh:3x3", "clos:3x3x2", "rail:3x3", "tree:2x2x2"] {
        for work in ["all-to-all algorithm=direct", "all-to-all", "all-reduce", "broadcast algorithm=multicast-chain"] {
            let line = format!("{work} topology={shape} count=600 flow-control=credit buffer=1");
            assert_eq!(drops(&run(&line)), 0, "{line}");
            run(&format!("{line} {FAULTS}"));
        }
    }
}

#[test]
fn marks_shorten_a_queue_at_little_cost() {
    let line = format!("gather topology=star:16 count=256K algorithm=direct {TIMING_ONLY}");
    let (plain, marked) = (run(&line), run(&format!("{line} ecn=32KiB")));
    assert!(longest_queue(&marked) <= longest_queue(&plain) && marked.time_ns * 10 < plain.time_ns * 11);
    // Senders that did not slow down would keep the queue long, and have nearly every packet marked.
    let to_root = marked.links.iter().find(|link| link.to == "e0").unwrap();
    assert!(to_root.ecn_marks > 0 && to_root.ecn_marks * 2 < to_root.packets, "{to_root:?}");
}

#[test]
fn adaptive_routing_finds_emptier_paths_and_reorders_nothing() {
    let line = format!("all-to-all topology=clos:4x4x3 count=16K placement=random {TIMING_ONLY}");
    let report = run(&format!("{line} routing=adaptive"));
    assert!(report.retransmissions == 0 && (report.time_ns as f64) < 0.9 * time_ns(&line));
}

#[test]
fn an_idle_group_does_not_move_the_flow_of_a_busy_one() {
    // The two trees fall back on messages, each in a group of its own.
    let mut scenario = scenario(
        "all-reduce topology=clos:2x2x2 routing=adaptive slots=2 slot-fallback=true trees=2 train-size=4096 count=443 warmup=0",
    );
    let mut beside = crate::scenario("reduce root=3 count=123 warmup=0").workloads.remove(0);
    beside.concurrent = true;
    scenario.workloads.push(beside);
    assert_eq!(genz_lab::run(&scenario).unwrap().retransmissions, 0);
}

#[test]
fn several_trees_share_the_work_of_a_slow_accelerator() {
    let line = "all-reduce topology=clos:8x2x4 count=256K accelerator-rate=200Gb/s";
    let (several, one) = (run(line), run(&format!("{line} trees=1")));
    assert!(several.workloads[0].trees > 1 && 2 * several.time_ns < one.time_ns);
    assert_eq!(
        run("all-reduce topology=clos:8x2x4 count=256K").workloads[0].trees,
        1,
        "members' own links are the limit"
    );
}
