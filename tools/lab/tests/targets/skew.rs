//! What the skew modes gain, and the awkward moments at which a member can arrive, die or abort.

use std::fs;

use genz_lab::report::Status;
use genz_lab::scenario::Lateness;
use genz_lab::{Report, Scenario, Span};

use crate::{FAST, FAULTS, TIMING_ONLY, ending, run, scenario, time_ns};

/// Each way to run a phase, among 16 ranks.
const PATHS: [&str; 3] = [
    "algorithm=accelerator topology=tree:4x4",
    "algorithm=ring topology=star:16",
    "algorithm=multitree topology=torus:4x4",
];
const MS: u64 = 1_000_000;

fn all_but(late: &[u32]) -> Vec<u32> {
    (0..16).filter(|rank| !late.contains(rank)).collect()
}

/// When the last of the first phase's ranks had its partial result.
fn partial_ns(report: &Report) -> u64 {
    report.contributors.iter().map(|&rank| report.ranks[rank as usize].partial_ns.unwrap()).max().unwrap()
}

#[test]
fn the_exact_result_comes_sooner_after_the_last_arrival() {
    for path in &PATHS[1..] {
        let after = |mode| {
            run(&format!("all-reduce {path} {FAST} {TIMING_ONLY} count=1048576 late=6=5ms skew={mode}")).workloads[0]
                .after_last
        };
        let gain = after("wait").mean_ns as f64 / after("two-phase").mean_ns as f64;
        assert!(gain >= 1.5, "{gain} with {path}");
    }
}

#[test]
fn the_partial_result_does_not_wait_for_the_late() {
    for path in PATHS {
        let line = |late| format!("all-reduce {path} count=4096 skew=two-phase quorum=14 late=2,9={late}");
        let times = ["1ms", "30ms", "5s"].map(|late| partial_ns(&run(&line(late))));
        assert!(times[0] < MS && times == [times[0]; 3], "{times:?} with {path}");
    }
}

#[test]
fn with_no_one_late_two_phase_costs_little() {
    for path in PATHS {
        let time = |mode| time_ns(&format!("all-reduce {path} {TIMING_ONLY} count=1048576 grace=100us skew={mode}"));
        let cost = time("two-phase") / time("wait");
        assert!(cost < 1.05, "{cost} with {path}");
    }
}

#[test]
fn a_member_may_arrive_at_any_moment_of_the_probe_or_the_first_phase() {
    for path in PATHS {
        for mode in ["two-phase", "two-phase late-trigger=any", "quorum"] {
            let line = format!("all-reduce {path} type=i32 count=300 skew={mode} quorum=14 grace=1us");
            let sizes = [0, 500, 1_000, 1_500, 2_000, 3_000, 5_000, 9_000, 20_000, 40_000]
                .map(|ns| run(&format!("{line} late=5={ns}ns late=11={}ns", 2 * ns)).contributors.len());
            assert!(sizes.is_sorted_by(|a, b| a >= b) && (sizes[0], sizes[9]) == (16, 14), "{sizes:?}: {line}");
        }
    }
}

#[test]
fn the_root_and_ranks_in_the_middle_of_a_tree_may_be_late() {
    let trees = ["algorithm=binomial topology=tree:4x4", "algorithm=double-tree topology=star:16 accelerators=none"];
    for (seed, path) in PATHS.iter().chain(&trees).enumerate() {
        for kind in ["reduce root=8", "all-reduce", "map-reduce root=0 filter=gt:0", "all-map-reduce filter=lt:0"] {
            for mode in ["two-phase", "two-phase late-trigger=any", "quorum"] {
                let late = "quorum=13 late=0=1s late=8=2s late=3=3s";
                let report = run(&format!("{kind} {path} count=70 skew={mode} {late} {FAULTS} seed={seed}"));
                assert_eq!(report.contributors, all_but(&[0, 3, 8]), "{kind} {path} {mode}");
            }
        }
    }
}

#[test]
fn integers_and_repro_sum_equal_the_ordinary_result_to_the_bit() {
    let results = |line: String| {
        let (folder, mut scenario) = (tempfile::tempdir().unwrap(), scenario(&line));
        scenario.workloads[0].output = Some(folder.path().into());
        assert_eq!(genz_lab::run(&scenario).unwrap().status, Status::Ok, "{line}");
        (0..16).map(|rank| fs::read(folder.path().join(format!("{rank}.bin"))).unwrap()).collect::<Vec<_>>()
    };
    for what in ["all-reduce type=i64", "all-reduce type=f64 op=repro-sum", "reduce-scatter type=u8 op=product"] {
        let ordinary = results(format!("{what} count=50 {}", PATHS[0]));
        for path in PATHS {
            let late = "skew=two-phase late-trigger=any quorum=12 late=1,7=1ms late=12-13=2ms";
            assert!(results(format!("{what} count=50 {path} {late}")) == ordinary, "{what} {path}");
        }
    }
}

#[test]
fn plain_float_sums_agree_among_members() {
    for path in PATHS {
        let folder = tempfile::tempdir().unwrap();
        let mut scenario = scenario(&format!("all-reduce {path} count=3000 skew=two-phase quorum=13 late=4-6=1ms"));
        scenario.workloads[0].output = Some(folder.path().into());
        assert_eq!(genz_lab::run(&scenario).unwrap().status, Status::Ok);
        let read = |rank: u32, name| fs::read(folder.path().join(format!("{rank}.{name}"))).unwrap();
        assert!((0..16).all(|rank| read(rank, "bin") == read(0, "bin")), "{path}");
        assert!(all_but(&[4, 5, 6]).into_iter().all(|rank| read(rank, "partial.bin") == read(0, "partial.bin")));
    }
}

#[test]
fn a_quorum_that_is_never_reached_times_out_and_names_the_absent() {
    for path in PATHS {
        for mode in ["two-phase", "quorum"] {
            let line = format!("all-reduce {path} count=9 skew={mode} quorum=15 late=3,12=1s timeout=10ms");
            let report = ending(&line, Status::Failed);
            assert_eq!(report.missing, [3, 12], "{line}");
            assert!(report.ranks.iter().all(|rank| rank.partial_ns.is_none() && rank.error.is_some()), "{line}");
        }
    }
}

#[test]
fn a_late_member_that_dies_fails_the_exact_result_and_leaves_the_partial_one() {
    for path in PATHS {
        for dies in ["0ms", "1ms"] {
            let line = format!("all-reduce {path} count=300 skew=two-phase late=7=5ms kill=e7@{dies} timeout=1s");
            let report = ending(&line, Status::Failed);
            assert_eq!((&report.missing, &report.contributors), (&vec![7], &all_but(&[7])), "{line}");
            assert!(partial_ns(&report) < MS && report.errors.iter().any(|error| error.contains("e7")), "{line}");
        }
    }
}

#[test]
fn an_abort_between_the_phases_leaves_the_partial_result() {
    for path in PATHS {
        let report =
            ending(&format!("all-reduce {path} count=300 skew=two-phase late=7=5ms abort=2@1ms"), Status::Aborted);
        assert!(partial_ns(&report) < MS, "{path}");
        assert!(all_but(&[7]).into_iter().all(|rank| report.ranks[rank as usize].done_ns.unwrap() < 2 * MS), "{path}");
    }
}

#[test]
fn a_quorum_runs_ahead_of_a_slow_member_only_as_far_as_the_limit() {
    const LAG_LIMIT: u64 = 8;
    for path in PATHS {
        // Each iteration has its own data and is checked, so data that leaked into a later one would show.
        let report = run(&format!("all-reduce {path} type=i32 count=40 skew=quorum late=9=1ms iterations=20 warmup=0"));
        let done_by =
            |rank, ns| report.timeline.iter().filter(|visit| visit.rank == rank && visit.done_ns <= ns).count();
        let leads =
            report.timeline.iter().map(|visit| done_by(0, visit.done_ns).saturating_sub(done_by(9, visit.done_ns)));
        assert_eq!(leads.max(), Some(LAG_LIMIT as usize), "{path}");
    }
}

#[test]
fn a_solo_collective_waits_for_no_one_unless_the_root_must_start_it() {
    for path in PATHS {
        for kind in ["broadcast", "scatter", "gather", "reduce", "all-reduce", "reduce-scatter"] {
            let done = |flags| run(&format!("{kind} {path} count=70 skew=solo {flags}")).ranks[1].done_ns.unwrap();
            assert!(done("late=0,5-9=1s") < MS, "{kind} {path}");
            assert!(done("late=5-9=1s activate=root") < MS, "{kind} {path}");
            assert!(done("late=0=1s activate=root") > 1_000 * MS, "{kind} {path}");
        }
    }
}

#[test]
fn members_that_start_a_solo_collective_together_run_it_once() {
    for path in PATHS {
        let bytes = |flags| {
            let report = run(&format!("all-reduce {path} count=16384 skew=solo {flags}"));
            report.links.iter().map(|link| link.bytes).sum::<u64>() as f64
        };
        let ratio = bytes("") / bytes("late=1-15=1ms");
        assert!((0.98..1.02).contains(&ratio), "{ratio} with {path}");
    }
}

#[test]
fn a_bitmap_may_need_several_packets() {
    for path in ["", "accelerators=none"] {
        let report =
            run(&format!("all-reduce topology=tree:50x50 count=1 skew=two-phase quorum=2498 late=3,2499=1ms {path}"));
        assert_eq!(report.contributors, (0..2499).filter(|&rank| rank != 3).collect::<Vec<_>>());
    }
}

#[test]
fn solo_speeds_up_the_two_grid_solver() {
    let time = |mode, coarse_us| {
        let mut scenario =
            Scenario::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/two-grid.toml")).unwrap();
        scenario.set("skew", mode).unwrap();
        scenario.workloads[1].late[0].by = Lateness::Fixed(Span::from_us(coarse_us));
        genz_lab::run(&scenario).unwrap().time_ns as f64
    };
    let gain = |coarse_us| time("wait", coarse_us) / time("solo", coarse_us);
    assert!((1.45..1.55).contains(&gain(2_000)), "{}", gain(2_000));
    assert!(gain(500) < 1.05, "with little coarse work, nobody waits in the first place");
}

#[test]
fn a_solo_collective_that_times_out_names_the_program_that_it_needed() {
    for needed in ["root=3 activate=root", "algorithm=ring execute=host"] {
        let line = format!("all-reduce count=9 skew=solo {needed} late=3=60ms timeout=40ms");
        assert_eq!(ending(&line, Status::Failed).missing, [3], "{line}");
    }
}

#[test]
fn an_abort_during_a_phase_gives_the_input_back_for_the_next_iteration() {
    for at_ns in (500..8_000).step_by(500) {
        let line = format!("all-reduce topology=star:5 count=1 skew=two-phase iterations=8 all-abort=2@{at_ns}ns");
        let report = genz_lab::run(&scenario(&line)).unwrap();
        assert_ne!(report.status, Status::Failed, "{line}: {:?}", report.errors);
    }
}
