//! Recovery against its time bound, and what a run says when it cannot go on.

use genz_lab::Report;
use genz_lab::report::Status;

use crate::{TIMING_ONLY, ending, run, run_goal, run_toml, scenario, time_ns};

/// `detect` and `replan` by default.
const REACTION_NS: f64 = 110_000.0;

fn causes(report: &Report) -> Vec<&str> {
    report.recoveries.iter().map(|recovery| &*recovery.cause).collect()
}

fn run_file(text: &str) -> Report {
    let report = run_toml(text);
    assert_eq!((report.status, &report.leftover[..]), (Status::Ok, &[][..]), "{:?}", report.errors);
    report
}

/// The error that most ranks got.
#[track_caller]
fn error(line: &str) -> (String, Vec<u32>) {
    let report = ending(line, Status::Failed);
    (report.errors[0].split_once(": ").unwrap().1.to_owned(), report.missing)
}

#[test]
fn a_recovery_takes_the_reaction_and_a_fresh_run_and_is_free_where_nothing_fails() {
    for work in ["all-reduce", "broadcast", "all-reduce algorithm=ring", "all-to-all count=999", "gather transfer=read"]
    {
        for failure in ["kill=s4", "kill=a4", "kill=a1", "fail-link=s0-s4"] {
            let (kind, settings) = work.split_once(' ').unwrap_or((work, ""));
            let line = format!("{kind} topology=clos:4x2x2 count=8000 {settings}");
            assert_eq!(time_ns(&format!("{line} recover=true")), time_ns(&line));
            // The survivors' groups are made anew, with no recovery, once the first workload has outlasted the failure.
            let mut damaged = scenario(&format!("{line} {failure}@0ns"));
            let mut wait = scenario("barrier late=0=1ms timeout=2ms").workloads.remove(0);
            (wait.name, damaged.workloads[0].regroup) = ("wait".into(), true);
            damaged.workloads.insert(0, wait);
            let fresh = genz_lab::run(&damaged).unwrap().workloads[1].time_ns as f64;
            let took = time_ns(&format!("{line} recover=true {failure}@3us"));
            assert!(took <= 3_000.0 + REACTION_NS + 1.1 * fresh, "{line} {failure}: {took} ns, and {fresh} afresh");
        }
    }
}

#[test]
fn the_report_lists_each_recovery_and_hosts_finish_what_the_last_accelerator_left() {
    let report = run("all-reduce topology=clos:4x4x2 count=16K recover=true kill=s4@2us");
    let recovery = &report.recoveries[0];
    assert_eq!((causes(&report), recovery.failed_ns, recovery.resumed_ns), (vec!["s4"], 2_000, 112_000));

    let report = run("all-reduce topology=star:5 type=i32 count=9000 recover=true kill=a0@2us");
    assert_eq!((&*report.workloads[0].path, report.workloads[0].checked), ("rabenseifner", 5));
}

#[test]
fn those_who_have_a_result_hand_over_its_bits() {
    // The far endpoint gets its result 20 µs after the others, so the failures in between leave it alone without one.
    let fabric = "[topology]\nshape = 'clos:2x2x2'\nlinks = [{ ends = ['s1', 's2'], delay = '20us' }, { ends = ['s1', 's3'], delay = '20us' }]";
    for (node, at_us) in
        ["s2", "a2", "s3", "a1"].into_iter().flat_map(|node| (16..48).step_by(4).map(move |at| (node, at)))
    {
        let text =
            format!("collective = 'all-reduce'\ncount = 3000\nrecover = true\nkill = '{node}@{at_us}us'\n{fabric}");
        assert_eq!(run_file(&text).workloads[0].checked, 4);
    }
}

#[test]
fn a_second_failure_a_flapping_link_and_a_silent_one_are_survived() {
    let head = "topology = 'clos:4x2x3'\ncollective = 'all-reduce'\ncount = '32K'\nrecover = true\n";
    assert_eq!(causes(&run_file(&format!("{head}kill = ['s4@5us', 's5@60us']"))), ["s4", "s5"]);

    let flap = |nth| {
        format!("[[fault]]\nlink = 's0-s4'\ndown = true\nfrom = '{}us'\nuntil = '{}us'\n", 5 + 20 * nth, 15 + 20 * nth)
    };
    let report = run_file(&format!("{head}{}", String::from_iter((0..50).map(flap))));
    assert!(causes(&report) == ["s0-s4"] && report.time_ns < 150_000, "{:?}", report.recoveries);

    let report = run_file(&format!("{head}[[fault]]\nlink = 's0-s4'\nloss = 1\nfrom = '5us'"));
    assert!(causes(&report) == ["s0-s4"] && report.time_ns < 1_000_000, "{}", report.time_ns);
}

#[test]
fn a_dead_member_ends_the_collective_by_name() {
    for recover in [false, true] {
        let line = format!("all-reduce topology=clos:4x4x2 recover={recover} kill=e3@0us");
        assert_eq!(error(&line), ("e3 does not answer; missing: rank 3".into(), vec![3]));
    }
}

#[test]
fn a_host_algorithm_needs_no_accelerator() {
    run("all-reduce topology=star:4 algorithm=ring kill=a0@0us late=3=10s");
}

#[test]
fn an_error_blames_what_failed() {
    for (failure, blamed) in [("kill=s5", "s5 has failed"), ("fail-link=s0-s5", "the link s0-s5 is down")] {
        let (words, missing) = error(&format!(
            "all-reduce topology=clos:4x4x2 count=256K {TIMING_ONLY} algorithm=ring timeout=40ms {failure}@1us"
        ));
        assert!(words.contains(blamed) && words.contains("--recover") && missing.is_empty(), "{words}");
    }
    let (words, _) = error("all-reduce placement=e7,e5,e3,e1 dissent=2:count=5");
    assert_eq!(words, "members disagree on the count: rank 3 has 1024, and rank 2 has 5");
}

#[test]
fn a_timeout_says_why_and_what_to_do() {
    let (words, missing) = error("barrier topology=ring:66 delay=10ms kill=e60@0us");
    assert!(words.contains("too short") && words.contains("longer") && missing == [60], "{words}");
    let (words, _) = error(&format!("all-reduce topology=star:4 count=1M rate=1Mb/s timeout=5s {TIMING_ONLY}"));
    assert!(words.contains("still moving") && words.contains("longer timeout"), "{words}");

    let goal = |[first, second]: [&str; 2]| {
        let text = format!("num_ranks 2\nrank 0 {{\n{first}\n}}\nrank 1 {{\n{second}\n}}\n");
        run_goal("barrier topology=star:2 timeout=1s", &text)
    };
    let computing = goal(["a: calc 3000000000\nb: send 8b to 1\nb requires a", "a: recv 8b from 0"]);
    assert_eq!((computing.status, computing.time_ns / 1_000_000), (Status::Ok, 3_000));
    let stuck = goal([
        "a: send 99999b to 1\nb: recv 99999b from 1\nb requires a",
        "a: send 99999b to 0\nb: recv 99999b from 0\nb requires a",
    ]);
    assert!(stuck.errors[0].contains("deadlock") && stuck.errors[1].contains("eager limit"), "{:?}", stuck.errors);
}

#[test]
fn nothing_is_left_after_two_failures_or_an_all_abort_and_a_death() {
    let text = "topology = 'mesh:3x6'\ncollective = 'gather'\nalgorithm = 'direct'\ncount = 24\nroot = 13\n\
        delay = '10ms'\nkill = ['e14@0us', 's5@4us']";
    let report = run_toml(text);
    assert_eq!((report.missing, report.leftover), (vec![5, 14], vec![]));
    for at_ns in (0..6_000).step_by(500) {
        let line = format!("reduce topology=tree:3x4 timeout=40ms late=1=5us all-abort=4@500ns kill=s0@{at_ns}ns");
        assert_eq!(genz_lab::run(&scenario(&line)).unwrap().leftover, [""; 0], "{line}");
    }
}

#[test]
fn a_failure_is_not_divided_by_iterations_that_never_ran() {
    let took = |count| {
        ending(&format!("barrier kill=a0@0us timeout=40ms warmup=0 iterations={count}"), Status::Failed).time_ns
    };
    assert_eq!(took(5), took(1));
}
