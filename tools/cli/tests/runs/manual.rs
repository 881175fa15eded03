//! What the manual shows does run: the example scenarios, and the commands of the README and the tutorial.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::common::{expect, genz, genz_in, have, namespaces, root};

const SMALL_CLOS: &str = "--topology clos:4x4x2 --count 16K";

/// Each example, the flags that scale it down, and its exit status.
const EXAMPLES: &[(&str, &str, i32)] = &[
    ("abort.toml", "", 1),
    ("accelerators.toml", SMALL_CLOS, 0),
    ("arrivals.toml", "", 0),
    ("collectives.toml", "", 0),
    ("conform.toml", "", 0),
    ("faults.toml", "", 0),
    ("graph.toml", "", 0),
    ("groups.toml", "", 0),
    ("multitree.toml", "--count 16K", 0),
    ("ping-pong.goal", "", 0),
    ("regroup.toml", "", 1),
    ("soak.toml", "--iterations 400", 0),
    ("stragglers.toml", "--iterations 30", 0),
    ("tenants.toml", "", 0),
    ("two-grid.toml", "--rounds 4", 0),
    ("two-phase.toml", "--topology clos:2x4x2 --count 64K", 0),
];

fn example(verb: &str, name: &str) -> Value {
    let (_, flags, status) = EXAMPLES.iter().find(|(known, ..)| *known == name).expect("the example is listed");
    let path = root().join("examples").join(name);
    let (out, _) = expect(genz().arg(verb).arg(path).args(flags.split_whitespace()).arg("--json"), *status);
    let report: Value = serde_json::from_str(&out).unwrap();
    assert!(column(&report, "/wrong").iter().all(|wrong| wrong == 0) && report["stalled"] == false, "{name}");
    report
}

/// One field of every workload.
fn column(report: &Value, pointer: &str) -> Vec<Value> {
    report["workloads"].as_array().unwrap().iter().map(|workload| workload.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn every_example_runs_and_shows_what_it_says() {
    let files = fs::read_dir(root().join("examples")).unwrap().map(|file| file.unwrap().file_name());
    let files: BTreeSet<_> = files
        .map(|name| name.into_string().unwrap())
        .filter(|name| name.ends_with(".toml") || name.ends_with(".goal"))
        .collect();
    assert_eq!(files, EXAMPLES.iter().map(|&(name, ..)| name.to_owned()).collect());

    let reports: Vec<_> = EXAMPLES.iter().map(|&(name, ..)| (name, example("sim", name))).collect();
    let of = |wanted: &str| &reports.iter().find(|(name, _)| *name == wanted).unwrap().1;
    let times = |name, pointer| column(of(name), pointer).iter().map(|ns| ns.as_f64().unwrap()).collect::<Vec<_>>();
    let first_over_second = |name, pointer| times(name, pointer)[0] / times(name, pointer)[1];
    assert!(first_over_second("accelerators.toml", "/time_ns") < 0.5);
    assert!(first_over_second("multitree.toml", "/time_ns") > 2.0);
    assert!(first_over_second("two-phase.toml", "/after_last/mean_ns") > 1.2);
    assert!(
        times("stragglers.toml", "/punctual_wait/mean_ns")[0] < times("stragglers.toml", "/arrival_skew/mean_ns")[0]
    );
    assert_eq!(column(of("arrivals.toml"), "/last/0"), [serde_json::json!({ "rank": 2, "times": 20 })]);
    assert!(column(of("tenants.toml"), "/fallback").iter().all(|why| why.to_string().contains("slots are short")));
}

#[test]
fn groups_work_after_an_abort_and_survivors_go_on_in_each_driver() {
    for verb in ["sim", "run"].into_iter().filter(|&verb| verb == "sim" || namespaces()) {
        assert_eq!(column(&example(verb, "abort.toml"), "/status"), ["aborted", "ok", "ok"]);
        let regrouped = example(verb, "regroup.toml");
        assert_eq!(column(&regrouped, "/status"), ["failed", "ok"]);
        assert_eq!(column(&regrouped, "/checked"), [0, 70]);
    }
}

#[test]
fn examples_run_on_namespaces() {
    if namespaces() {
        for name in ["collectives.toml", "graph.toml", "groups.toml", "ping-pong.goal", "soak.toml", "tenants.toml"] {
            assert_eq!(example("run", name)["leftover"], serde_json::json!([]), "{name}");
        }
    }
}

#[test]
fn the_readmes_commands_run() {
    run_page("README.md");
}

#[test]
fn the_tutorials_commands_run() {
    run_page("docs/tutorial.md");
}

#[test]
fn the_recovery_pages_commands_run() {
    run_page("docs/recovery.md");
}

#[test]
fn the_rtl_pages_commands_run() {
    run_page("docs/rtl.md");
}

#[test]
fn the_protocol_pages_worked_exchange_has_the_bytes_that_are_sent() {
    let folder = tempfile::tempdir().unwrap();
    for (rank, value) in [5u32, 7].into_iter().enumerate() {
        fs::write(folder.path().join(format!("{rank}.bin")), value.to_le_bytes()).unwrap();
    }
    let run = "sim all-reduce --topology star:2 --type u32 --count 1 --input . --scramble 1 --capture two.pcapng";
    expect(&mut genz_in(&folder, run), 0);
    let capture = fs::read(folder.path().join("two.pcapng")).unwrap();
    let sent = genz_capture::to_hex(&capture);

    let page = fs::read_to_string(root().join("docs/protocol.md")).unwrap();
    for (heading, words) in [("| Word | Request |", 19), ("| Word | Response |", 11)] {
        let rows = page.split_once(heading).unwrap().1.lines().skip(2).take_while(|line| line.starts_with('|'));
        let shown: String = rows.flat_map(|row| row.split('`').nth(1).unwrap().split(' ')).collect();
        assert_eq!(shown.len(), 8 * words);
        assert!(sent.contains(&shown), "{heading} {shown}");
    }
}

#[test]
fn the_scenario_page_names_every_key() {
    let page = fs::read_to_string(root().join("docs/scenarios.md")).unwrap();
    let (out, _) = expect(genz().arg("sim").arg(root().join("examples/regroup.toml")).arg("--json"), 1);
    let settings = &serde_json::from_str::<Value>(&out).unwrap()["settings"];
    for key in [settings, &settings["workload"][0]].into_iter().flat_map(|table| table.as_object().unwrap().keys()) {
        assert!(page.contains(&format!("`{key}`")) || page.contains(&format!("`[[{key}]]`")), "{key}");
    }
}

/// Runs the `genz` commands in a page's `sh` blocks, in order and in one folder. `# exits N` gives a line's status.
fn run_page(page: &str) {
    let folder = tempfile::tempdir().unwrap();
    for shown in ["examples", "pcap-samples"] {
        std::os::unix::fs::symlink(root().join(shown), folder.path().join(shown)).unwrap();
    }
    let text =
        fs::read_to_string(root().join(page)).unwrap().replace("\\\n", "").replace("cargo run --release --", "genz");
    let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let blocks: Vec<_> = blocks.filter(|block| block.contains("genz ") && can_run(block)).collect();
    assert!(!blocks.is_empty(), "{page} shows no command");
    let binary = Path::new(env!("CARGO_BIN_EXE_genz"));
    let path = format!("{}:{}", binary.parent().unwrap().display(), std::env::var("PATH").unwrap_or_default());
    for line in blocks.iter().flat_map(|block| block.lines()).filter(|line| line.starts_with("genz ")) {
        let status = line.rsplit_once("# exits ").map_or(0, |(_, status)| status.trim().parse().unwrap());
        let mut shell = Command::new("bash");
        shell.args(["-o", "pipefail", "-c", line]).current_dir(folder.path());
        expect(shell.env("PATH", &path).env("XDG_RUNTIME_DIR", folder.path()), status);
    }
}

fn can_run(block: &str) -> bool {
    let uses = |words: &[&str]| words.iter().any(|word| block.contains(word));
    (!uses(&["genz run", "genz up", "genz mpirun"]) || namespaces()) && (!uses(&["genz mpirun"]) || have("mpirun"))
}
