//! `genz sim` and `genz run` from the outside, with their neighbours `demo`, `skew` and `plan`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::common::{expect, genz, genz_in, namespaces, report, taps};

/// The commands that run a workload, where this machine allows them.
fn verbs() -> Vec<&'static str> {
    if namespaces() { vec!["sim", "run"] } else { vec!["sim"] }
}

fn in_folder(folder: &Path, line: &str, status: i32) -> (String, String) {
    expect(&mut genz_in(folder, line), status)
}

fn of_ranks(report: &Value, key: &str) -> Vec<Value> {
    report["ranks"].as_array().unwrap().iter().map(|rank| rank[key].clone()).collect()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a number"))
}

fn words(values: &[i32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

#[test]
fn files_go_in_and_the_partial_and_exact_sums_come_out() {
    for verb in verbs() {
        let folder = tempfile::tempdir().unwrap();
        let file = |name: &str| folder.path().join(name);
        (0..4).for_each(|rank| fs::write(file(&format!("{rank}.bin")), words(&[1 << rank, -rank])).unwrap());
        let line = "all-reduce --topology tree:2x2 --type i32 --count 2 --late 2=300ms --skew two-phase";
        let (out, _) = in_folder(folder.path(), &format!("{verb} {line} --input . --output out/new --json"), 0);
        let report: Value = serde_json::from_str(&out).unwrap();
        assert_eq!(report["contributors"], json!([0, 1, 3]));
        assert_eq!(report["driver"], if verb == "sim" { "sim" } else { "veth" });
        assert_eq!(of_ranks(&report, "responders"), [4; 4]);
        assert_eq!(fs::read(file("out/new/0.partial.bin")).unwrap(), words(&[11, -4]));
        assert_eq!(fs::read(file("out/new/2.bin")).unwrap(), words(&[15, -6]));
        assert!(!file("out/new/2.partial.bin").exists());
    }
}

#[test]
fn every_iteration_is_checked_under_faults_in_each_driver() {
    let on_tap = taps().then_some("run --link tap");
    for verb in verbs().into_iter().chain(on_tap) {
        let faults = "--loss 2% --duplicate 2% --reorder 2% --corrupt 1%";
        let report = report(&format!("{verb} all-reduce --count 100 --iterations 60 --outstanding 8 --ch {faults}"), 0);
        let workload = &report["workloads"][0];
        assert_eq!([&workload["completed"], &workload["checked"], &workload["wrong"]], [480, 480, 0], "{verb}");
        assert_eq!(of_ranks(&report, "handler_calls"), [60; 8]);
        assert!(number(&report["retransmissions"]) > 0 && number(&report["counters"]["lost"]) > 0);
        assert_eq!(report["leftover"], json!([]));
    }
}

#[test]
fn credits_rails_and_uneven_counts_work_in_each_driver() {
    for verb in verbs() {
        for line in [
            "all-to-all --topology ring:5 --count 3K --algorithm direct --flow-control credit --buffer 2K",
            "all-reduce --topology clos:2x2x2 --count 10K --flow-control credit --loss 1% --routing adaptive --trees 2",
            "all-reduce --topology rail:2x3 --count 10K --algorithm hierarchical-accelerator --op avg",
            "all-reduce --topology star:3 --count 10K --algorithm nvls --type f8e5m2",
            "all-gather --topology rail:2x2 --counts 3,0,700,1 --algorithm best",
        ] {
            let report = report(&format!("{verb} {line}"), 0);
            assert!(number(&report["workloads"][0]["checked"]) > 0, "{verb} {line}");
            assert_eq!(report["counters"]["queue_drops"], 0, "{verb} {line}");
        }
    }
}

#[test]
fn a_dead_rank_is_named_and_an_abort_reaches_everyone() {
    for verb in verbs() {
        let dead = report(&format!("{verb} barrier --late 5=300ms --kill e5@0ms --timeout 1s"), 1);
        assert_eq!((&dead["status"], &dead["missing"]), (&json!("failed"), &json!([5])), "{verb}");
        let aborted = report(&format!("{verb} barrier --late 5=300ms --abort 2@1ms"), 1);
        assert_eq!((&aborted["status"], &aborted["workloads"][0]["aborted"]), (&json!("aborted"), &json!(8)));
    }
}

#[test]
fn one_seed_gives_one_run_to_the_byte() {
    let folder = tempfile::tempdir().unwrap();
    let run = |seed: u32| {
        let line = "sim all-to-all --placement random --loss 5% --late all=pareto:1us:2 --iterations 3 --count 80";
        let (out, _) = in_folder(folder.path(), &format!("{line} --seed {seed} --capture run.pcapng --json"), 0);
        (out, fs::read(folder.path().join("run.pcapng")).unwrap())
    };
    assert!(run(1) == run(1) && run(1).1 != run(2).1);
}

#[test]
fn a_result_that_is_cut_short_says_so() {
    let is_cut = |line| expect(genz().args(format!("sim {line}").split(' ')), 0).0.contains(", ...");
    assert!(is_cut("all-gather --count 1") && !is_cut("all-reduce --count 1"));
    assert!(is_cut("all-gather --topology star:2 --count 1 --counts 50,50"));
    assert!(!is_cut("all-gather --topology star:2 --counts 1,1"));
}

#[test]
fn warming_up_is_in_no_figure() {
    let [cold, warm] = [0, 7].map(|warmup| report(&format!("sim all-reduce --iterations 2 --warmup {warmup}"), 0));
    for key in ["time_ns", "ranks", "counters"] {
        assert_eq!(cold[key], warm[key], "{key}");
    }
}

#[test]
fn timing_only_gives_the_same_times_and_says_so() {
    for what in ["all-reduce", "all-reduce --algorithm ring --op minloc", "all-to-all", "broadcast --transfer read"] {
        let line = format!("sim {what} --count 3000 --host-reduce-rate 100Gb/s --late 1=1us");
        let (full, timed) = (report(&line, 0), report(&format!("{line} --timing-only"), 0));
        assert_eq!((&full["ranks"], &full["links"]), (&timed["ranks"], &timed["links"]), "{what}");
        assert!(timed["notes"].to_string().contains("timing only") && timed["workloads"][0]["checked"] == 0);
    }
}

#[test]
fn computation_comes_before_a_collective_or_overlaps_it() {
    let time = |flags: &str| number(&report(&format!("sim all-reduce --iterations 10 {flags}"), 0)["time_ns"]);
    assert_eq!(time("--compute 10us"), time("") + 10_000);
    assert_eq!(time("--overlap 10us"), 10_000);
}

#[test]
fn solo_runs_as_far_ahead_as_versions_are_posted() {
    let line = "sim all-reduce --skew solo --late 3=1ms --iterations 4";
    let done = |ahead: u32| number(&report(&format!("{line} --ahead {ahead}"), 0)["ranks"][0]["done_ns"]);
    assert!(done(4) < 1_000_000 && done(1) > 3_000_000);
}

#[test]
fn errors_name_the_scenarios_ranks_and_not_places_in_a_group() {
    let folder = tempfile::tempdir().unwrap();
    let text = "collective = 'barrier'\nlate = '6=1s'\ntimeout = '10ms'\n[[group]]\nname = 'g'\nranks = [7, 6, 2]\n";
    fs::write(folder.path().join("s.toml"), format!("{text}[[workload]]\ngroup = 'g'")).unwrap();
    let (out, _) = in_folder(folder.path(), "sim s.toml", 1);
    assert!(out.contains("timed out waiting for rank 6") && out.contains("failed: missing rank 6"), "{out}");
    in_folder(folder.path(), "sim s.toml --late 2=1ms", 0);
}

#[test]
fn a_deadlock_says_who_waits_for_whom() {
    // Rank 2's message comes first and takes the wildcard, so the receive that only it can match waits for ever.
    let text = "num_ranks 3
        rank 0 { any: recv 8b from -1 \n two: recv 8b from 2 \n two requires any }
        rank 1 { work: calc 100000 \n late: send 8b to 0 \n late requires work }
        rank 2 { early: send 8b to 0 }";
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("race.goal"), text).unwrap();
    let (out, _) = in_folder(folder.path(), "sim race.goal --timeout 10ms", 1);
    assert!(out.lines().any(|line| line.starts_with("error: rank 0: ") && line.contains("waits for")), "{out}");
}

#[test]
fn a_disagreement_and_a_fallback_are_explained() {
    let errors = report("sim all-reduce --dissent 3:op=max", 1)["errors"].to_string();
    assert!(errors.contains("disagree on the op: rank 3 has max"), "{errors}");
    let workload = &report("sim all-reduce --accelerators none", 0)["workloads"][0];
    assert!(workload["path"] != "accelerator" && workload["fallback"] == "the fabric has no accelerator");
    let errors = report("sim all-to-all --accelerators none --topology star:1025 --count 1", 1)["errors"].to_string();
    assert!(errors.contains("too large for all-to-all by direct"), "{errors}");
}

#[test]
fn flags_print_as_a_scenario_that_gives_the_same_run() {
    let folder = tempfile::tempdir().unwrap();
    let line = "sim AllReduce --topology MESH:2x2 --type float64 --rate 25Gbps --delay 2.5µs --late 1=1ms --loss 1%";
    fs::write(folder.path().join("s.toml"), in_folder(folder.path(), &format!("{line} --print-scenario"), 0).0)
        .unwrap();
    assert_eq!(
        in_folder(folder.path(), "sim s.toml --json", 0),
        in_folder(folder.path(), &format!("{line} --json"), 0)
    );
}

#[test]
fn bad_input_gets_one_message_with_the_remedy_and_spoils_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("0.bin", "12345678"),
        ("good.pcapng", "precious"),
        ("typo.toml", "collective = 'barrier'\n\niteratons = 3"),
        ("empty.toml", ""),
        ("root.toml", "[[workload]]\ncollective = 'reduce'\nroot = 99"),
        ("link.toml", "topology = 'star:2'\ncollective = 'barrier'\n[[fault]]\nloss = 0.1\nlink = 's0-s9'"),
        ("until.toml", "collective = 'barrier'\n[[fault]]\nfrom = '2ms'\nuntil = '1ms'"),
        ("binary.toml", "\0\u{1}"),
        ("twice.toml", "collective = 'barrier'\n[[group]]\nname = 'g'\n[[group]]\nname = 'G'"),
        (
            "apart.toml",
            "collective = 'barrier'\n[topology]\nswitches = ['a', 'b']\nendpoints = ['x']\nlinks = [{ ends = ['x', 'a'] }]",
        ),
        ("bad.goal", "num_ranks 1\nrank 0 {\nl: sned 8b to 0\n}"),
    ];
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    for (line, hint) in [
        ("alreduce", "did you mean \"all-reduce\""),
        ("0.bin", "neither a scenario"),
        ("missing.toml", "cannot read missing.toml"),
        ("typo.toml", "typo.toml:3: unknown key \"iteratons\"; did you mean \"iterations\""),
        ("empty.toml", "nothing to run"),
        ("root.toml", "root.toml:3: "),
        ("link.toml", "link.toml:5: "),
        ("until.toml", "until.toml:4: "),
        ("barrier --report good.pcapng", "is the capture"),
        ("binary.toml", "not a text file"),
        ("twice.toml", "two groups are named"),
        ("apart.toml", "\"b\""),
        ("bad.goal", "bad.goal: line 3"),
        ("all-reduce --input .", "set count to 2"),
        ("all-reduce --input . --count 2", "rank 1's input"),
        ("all-reduce --output 0.bin", "cannot write 0.bin"),
        ("all-reduce --capture no/such.pcapng", "cannot write no/such.pcapng"),
        ("all-reduce --op xor", "xor"),
        ("all-reduce --filter gt:1", "takes no filter"),
        ("map-reduce", "needs a filter"),
        ("map-reduce --type u8 --filter gt:300", "300"),
        ("all-reduce --late 8=1ms", "has ranks 0-7"),
        ("all-reduce --late 3=2", "with its unit"),
        ("all-reduce --skew quorum --quorum 9", "from 1 to 8"),
        ("barrier --algorithm multicast-chain", "dissemination"),
        ("barrier --kill e9@1ms", "no node named"),
        ("barrier --fail-link e0-e1@1ms", "as e0-s1"),
        ("barrier --loss 2", "--loss"),
        ("barrier --iterations 0", "at least 1"),
        ("barrier --loggp L=1,o=1,g=1,G=1", "needs a star"),
        ("barrier --topology star:9999999", "limit"),
        ("all-reduce --count 1e10", "limit"),
        ("all-reduce --topology tree:64x64 --count 1G", "GiB"),
    ] {
        let (out, err) = in_folder(folder.path(), &format!("sim --capture good.pcapng {line}"), 2);
        assert!(out.is_empty() && err.matches("error:").count() == 1 && err.contains(hint), "{line}: {err}");
    }
    assert_eq!(fs::read_to_string(folder.path().join("good.pcapng")).unwrap(), "precious");
}

#[test]
fn results_that_an_earlier_run_left_are_pointed_out() {
    let folder = tempfile::tempdir().unwrap();
    assert!(!in_folder(folder.path(), "sim all-reduce --output out", 0).0.contains("did not write"));
    let (out, _) = in_folder(folder.path(), "sim reduce --output out", 0);
    assert!(out.contains("this run did not write 1.bin and 6 more like it in out"), "{out}");
}

#[test]
fn a_topology_files_keys_may_be_in_any_case() {
    let folder = tempfile::tempdir().unwrap();
    let text = "Version = 1\nSWITCHES = ['S']\nEndpoints = ['A']\nLinks = [{ Ends = ['A', 'S'], Delay = '1us' }]";
    fs::write(folder.path().join("t.toml"), text).unwrap();
    assert!(in_folder(folder.path(), "sim barrier --topology t.toml", 0).0.contains("A-S"));
}

#[test]
fn a_run_that_ulimit_would_end_is_refused() {
    let line = "ulimit -v 1000000 && exec \"$0\" sim all-reduce --count 64M";
    let (_, error) = expect(std::process::Command::new("sh").args(["-c", line]).arg(genz().get_program()), 2);
    assert!(error.contains("GiB of memory"), "{error}");
}

#[test]
fn a_preset_is_a_scenario_file_that_flags_override() {
    let folder = tempfile::tempdir().unwrap();
    for name in in_folder(folder.path(), "hardware", 0).0.lines() {
        let (file, _) = in_folder(folder.path(), &format!("hardware {name}"), 0);
        let mut values = file.lines().filter(|line| line.contains(" = \"") && !line.starts_with("collective"));
        assert!(
            values.all(|line| ["# published", "# fitted", "# guessed"].iter().any(|source| line.contains(source))),
            "{name}"
        );
        fs::write(folder.path().join("copy.toml"), file).unwrap();
        let print = |what: &str| in_folder(folder.path(), &format!("sim --delay 7ns {what} --print-scenario"), 0).0;
        let by_flag = print(&format!("all-reduce --hardware {name}"));
        assert!(by_flag == print("copy.toml") && by_flag.contains("delay = \"7ns\""), "{by_flag}");
    }
    let (rows, _) =
        in_folder(folder.path(), "bench all-reduce --hardware h100-nvswitch --sizes 1G --model flow --json", 0);
    assert!(rows.contains("star:8") && rows.contains("\"flow\""), "{rows}");
}

#[test]
fn a_full_disk_is_an_error() {
    let (_, err) = expect(genz().args(["sim", "all-reduce", "--capture", "/dev/full"]), 1);
    assert!(err.contains("No space left"), "{err}");
}

#[test]
fn logs_are_stamped_with_the_fabrics_time() {
    let (_, err) = expect(genz().args("sim barrier --warmup 1 --delay 1ms --log info".split(' ')), 0);
    assert!(err.lines().any(|line| line.starts_with("   0.004") && line.contains("the workloads start")), "{err}");
}

#[test]
fn skew_shows_which_members_are_far_from_the_top() {
    let measured = report("skew --topology mesh:3x1", 0);
    let times: Vec<_> = of_ranks(&measured, "completion_ns").iter().map(number).collect();
    // The middle one is a trip nearer. The others differ only by their turn among the top's answers.
    assert!(times[0].abs_diff(times[2]) < 10 && times[1] + 1000 < times[0], "{times:?}");
    assert_eq!(number(&measured["spread_ns"]), times[0].max(times[2]) - times[1]);
}

#[test]
fn a_plan_holds_the_addresses_that_a_run_uses() {
    let folder = tempfile::tempdir().unwrap();
    let (out, _) = in_folder(folder.path(), "plan barrier --topology tree:2x2 --retry 3ms --window 16", 0);
    let group = &serde_json::from_str::<Value>(&out).unwrap()["groups"][0];
    assert_eq!([&group["poll_ns"], &group["window"]], [3_000_000, 16]);
    assert_eq!(group["accelerators"][0]["children"], json!(["a1", "a2"]));
    in_folder(folder.path(), "sim barrier --topology tree:2x2 --capture run.pcapng", 0);
    let captured = fs::read(folder.path().join("run.pcapng")).unwrap();
    let member = &group["members"][3];
    let text = format!("{}:{}", member["switch_mac"].as_str().unwrap(), member["mac"].as_str().unwrap());
    let macs: Vec<_> = text.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    assert!(captured.windows(12).any(|window| window == macs));
}

#[test]
fn the_demo_compares_and_leaves_a_capture_and_a_page() {
    let folder = tempfile::tempdir().unwrap();
    let (out, _) = in_folder(folder.path(), "demo", 0);
    assert!(out.contains("Network namespaces (veth)") || out.contains("is using the simulator"), "{out}");
    let gains = out.lines().filter_map(|line| line.rsplit(' ').next()?.strip_suffix('x')?.parse::<f64>().ok());
    assert_eq!(gains.filter(|&gain| gain > 1.2).count(), 2, "{out}");
    assert!(fs::read_to_string(folder.path().join("genz-demo.html")).unwrap().contains("two-phase"));
    assert!(folder.path().join("genz-demo.pcapng").metadata().unwrap().len() > 10_000);
}
