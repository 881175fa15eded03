//! Cases in which a window, a path or a timer of ours could pass for a property of the fabric.

use genz_lab::report::BoundKind;
use genz_lab::scenario::{Group, Workload};
use genz_lab::{Kind, Scenario};

use crate::{TIMING_ONLY, time_ns};

fn time_us(line: &str) -> f64 {
    time_ns(&format!("{line} {TIMING_ONLY}")) / 1000.0
}

#[test]
fn a_buffer_that_never_fills_costs_nothing() {
    let line = "all-reduce topology=star:2 rate=400Gb/s count=1M algorithm=ring";
    let time = time_us(&format!("{line} buffer=32KiB"));
    assert!(time == time_us(line) && time <= 101.0, "{time}");
}

#[test]
fn the_window_fills_the_fastest_links() {
    let time = time_us("all-reduce topology=star:8 rate=1800GB/s count=4M algorithm=ring");
    assert!(time < 40.0, "{time}");
}

#[test]
fn an_all_to_all_uses_every_spine() {
    let line = "all-to-all topology=clos:4x8x8 rate=400Gb/s count=8K";
    assert!(time_us(line) <= 1.25 * time_us(&format!("{line} algorithm=direct")));
}

#[test]
fn direct_is_as_fast_on_a_full_clos_as_on_a_star() {
    let time = |shape| time_us(&format!("all-reduce topology={shape} rate=400Gb/s count=1M algorithm=direct"));
    assert!(time("clos:4x8x8") <= 1.25 * time("star:32"));
}

#[test]
fn a_little_loss_costs_a_little_time() {
    for case in ["all-reduce", "broadcast", "all-reduce algorithm=ring"] {
        let time = |loss| time_us(&format!("{case} topology=star:8 count=1M loss={loss}"));
        assert!(time("0.1%") <= 1.5 * time("0"), "{case}");
    }
}

#[test]
fn senders_back_off_when_queues_overflow() {
    let line = "reduce-scatter topology=tree:4x10 algorithm=direct count=69 rate=100Mb/s";
    let slowing = time_us(&format!("{line} buffer=2K")) / time_us(line);
    assert!(slowing < 3.3, "{slowing}");
    assert!(time_us("gather topology=star:200 algorithm=direct count=64 buffer=2K rate=1Gb/s") < 3000.0);
}

#[test]
fn a_job_that_is_starved_of_slots_is_told_so_and_may_do_without() {
    let mut scenario = Scenario::new("tree:2x4");
    scenario.slots = Some(2);
    for (index, name) in ["one", "two", "three"].into_iter().enumerate() {
        let mut workload = Workload::new(Kind::AllReduce);
        (workload.group, workload.count, workload.concurrent) = (name.into(), 16 << 10, index > 0);
        scenario.groups.push(Group::new(name, 0..8));
        scenario.workloads.push(workload);
    }
    let starved = genz_lab::run(&scenario).unwrap();
    assert!(starved.notes.iter().any(|note| note.contains("slot-fallback")), "{:?}", starved.notes);
    assert_eq!(starved.workloads[0].bound.kind, BoundKind::Slots);
    scenario.slot_fallback = true;
    assert!(5 * genz_lab::run(&scenario).unwrap().time_ns < starved.time_ns);
}

#[test]
fn idle_lanes_hold_no_slots() {
    let time = |slots| time_us(&format!("all-reduce topology=star:4 count=256K {slots}"));
    assert_eq!(time("slots=128"), time(""));
}
