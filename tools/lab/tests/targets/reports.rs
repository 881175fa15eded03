//! What a report says of a run's limits, and of its settings.

use genz_lab::report::BoundKind;

use crate::{HALVES, TIMING_ONLY, run, run_goal, scenario, scenario_of};

#[test]
fn a_report_says_what_bounded_the_run() {
    for (line, kind) in [
        ("count=256K", BoundKind::Link),
        ("count=2", BoundKind::Latency),
        ("count=256K window=4", BoundKind::Window),
        ("count=256K window=4 algorithm=ring", BoundKind::Window),
        ("count=256K slots=4", BoundKind::Slots),
        ("count=256K accelerator-rate=50Gb/s", BoundKind::Accelerator),
        ("count=256K algorithm=ring host-reduce-rate=10Gb/s", BoundKind::Host),
        ("late=2=1ms", BoundKind::Lateness),
    ] {
        let report = run(&format!("all-reduce topology=star:4 {line} {TIMING_ONLY}"));
        assert_eq!(report.workloads[0].bound.kind, kind, "{line}");
    }
}

#[test]
fn a_report_gives_the_share_of_the_link_and_the_accelerators_memory() {
    let workload =
        |line| run(&format!("all-reduce topology=star:4 count=1M type=i32 {line} {TIMING_ONLY}")).workloads.remove(0);
    let (accelerated, ring) = (workload("window=100"), workload("algorithm=ring"));
    assert!((0.99..=1.0).contains(&(accelerated.link_share.unwrap() * 296.0 / 256.0)));
    assert_eq!((accelerated.accelerator_bytes, ring.accelerator_bytes), (100 * 2 * 256, 0));
}

#[test]
fn a_setting_that_changes_nothing_gets_a_note() {
    let cases = ["mtu=9000", "local-rate=1Gb/s", "routing=adaptive", "tiles=4", "grace=1us", "trees=2"];
    let cases = cases.map(|setting| {
        (genz_lab::run(&scenario(&format!("reduce {setting}"))).unwrap(), setting.split('=').next().unwrap())
    });
    let with_goal = run_goal("barrier topology=star:1 host-reduce-rate=1Gb/s", "num_ranks 1\nrank 0 { a: calc 5 }");
    for (report, key) in cases.into_iter().chain([(with_goal, "host-reduce-rate")]) {
        let notes = report.notes;
        assert!(notes.iter().any(|note| note.contains(key)), "{key}: {notes:?}");
    }
    assert_eq!(run("reduce").notes.len(), 1, "only the list of what was free");
}

#[test]
fn a_workload_among_others_has_the_bound_that_it_would_have_alone() {
    let bounds = |settings: &str, workloads: &[&str]| {
        let settings = format!("topology = 'tree:2x4'; count = '128K'; timing-only = true; {settings}; {HALVES}");
        let report = genz_lab::run(&scenario_of(&settings, workloads)).unwrap();
        Vec::from_iter(report.workloads.into_iter().map(|workload| (workload.bound.kind, workload.bound.at)))
    };
    let (left, ring) = ("group = 'left'", "group = 'right'; algorithm = 'ring'");
    for (settings, workloads, kinds) in [
        ("", [left, "group = 'right'"], [BoundKind::Link, BoundKind::Link]),
        ("model = 'flow'", [left, ring], [BoundKind::Link, BoundKind::Link]),
        ("", [left, "group = 'right'; count = 2; concurrent = true"], [BoundKind::Link, BoundKind::Latency]),
        ("accelerator-rate = '50Gb/s'", [left, ring], [BoundKind::Accelerator, BoundKind::Link]),
        ("host-reduce-rate = '10Gb/s'", [left, ring], [BoundKind::Link, BoundKind::Host]),
    ] {
        let among = bounds(settings, &workloads);
        assert_eq!(among, workloads.map(|workload| bounds(settings, &[workload]).remove(0)), "{settings}");
        assert_eq!([among[0].0, among[1].0], kinds, "{settings}");
    }
}
