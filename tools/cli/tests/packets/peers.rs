//! The live tester against the Python peers: each passes, and each of their bugs is caught by its own rule alone.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use tempfile::TempDir;

use crate::common::{expect, genz, genz_in, have, root};
use crate::conform::broken;
use crate::{can_make_links, on_a_link};

/// Each with its settings, and the bytes that rank 1 gives.
const POSTS: [(&str, usize); 7] = [
    ("collective = 'all-reduce'\ntype = 'u32'\ncount = 1300\nch = true", 5200),
    ("collective = 'barrier'", 0),
    ("collective = 'broadcast'\nroot = 4\ncount = 800", 0),
    ("collective = 'broadcast'\nroot = 1\ncount = 200", 800),
    ("collective = 'scatter'\nroot = 0\ncount = 70", 0),
    ("collective = 'scatter'\nroot = 1\ncount = 70", 9 * 280),
    ("collective = 'all-reduce'\ncount = 200", 800),
];

/// A folder with a plan, a scenario and its inputs.
fn folder() -> TempDir {
    let (folder, mut scenario) = (tempfile::tempdir().unwrap(), "topology = 'tree:3x3'\n".to_owned());
    for (nth, (settings, bytes)) in POSTS.into_iter().enumerate() {
        scenario += &format!("[[workload]]\n{settings}\ninput = 'in{nth}'\noutput = 'out{nth}'\n");
        fs::create_dir(folder.path().join(format!("in{nth}"))).unwrap();
        fs::write(folder.path().join(format!("in{nth}/1.bin")), Vec::from_iter((0..bytes).map(|at| (at % 251) as u8)))
            .unwrap();
    }
    fs::write(folder.path().join("posts.toml"), scenario).unwrap();
    let flags = "plan posts.toml --window 16 --retry 20ms --timeout 2s --scramble 5";
    fs::write(folder.path().join("plan.json"), expect(&mut genz_in(&folder, flags), 0).0).unwrap();
    folder
}

fn peer(node: &str) -> String {
    let name = if node.starts_with('e') { "minimal_member.py" } else { "minimal_accelerator.py" };
    // A version manager's wrapper would take longer than the peer, at each of its many starts.
    static PYTHON: LazyLock<String> = LazyLock::new(|| {
        expect(Command::new("python3").args(["-c", "import sys; print(sys.executable, end='')"]), 0).0
    });
    // `-E` ignores variables that would turn the bytecode cache off, which makes each start five times as slow.
    format!("'{}' -E -S -X pycache_prefix=cache '{}'", *PYTHON, root().join("tools/check/peers").join(name).display())
}

fn in_lockstep(folder: &Path, node: &str, defect: &str) -> Command {
    let mut command = genz_in(folder, "conform --plan plan.json --scenario posts.toml --timeout 100ms --cosim");
    command.arg(format!("{node}={} {defect}", peer(node)));
    command
}

fn on_veth(folder: &Path, node: &str, defect: &str) -> Command {
    let mut command =
        on_a_link(r#""$0" conform --interface near --plan plan.json --scenario posts.toml --node $1 --start "$2""#);
    let program = if node.starts_with('e') { "posts.toml" } else { "" };
    command.args([node, &format!("{} far plan.json {node} {program} {defect}", peer(node))]).current_dir(folder);
    command
}

fn catches_every_defect(node: &str) {
    if !have("python3") {
        return;
    }
    let folder = folder();
    let listed =
        expect(Command::new("sh").args(["-c", &format!("{} --defects", peer(node))]).current_dir(&folder), 0).0;
    // In lockstep there are no frames.
    let defects = listed.lines().filter_map(|line| line.split_once(' ')).filter(|&(_, rule)| rule != "W12");
    assert!(defects.clone().count() >= 25);
    let (left, missed) = (Mutex::new(defects), Mutex::new(Vec::new()));
    let work = || {
        for (defect, rule) in std::iter::from_fn(|| left.lock().unwrap().next()) {
            let output = in_lockstep(folder.path(), node, defect).output().unwrap();
            let [report, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            let lines = Vec::from_iter(report.lines().filter(|line| {
                line.starts_with("FAIL")
                    || line.contains(" to ") && !line.contains("not checked") && line.starts_with(' ')
            }));
            missed
                .lock()
                .unwrap()
                .extend((broken(&report) != [rule]).then(|| format!("{defect}:\n{}\n{errors}", lines.join("\n"))));
        }
    };
    std::thread::scope(|scope| [scope.spawn(work), scope.spawn(work)].map(drop));
    assert!(missed.lock().unwrap().is_empty(), "{}", missed.lock().unwrap().join("\n"));
}

#[test]
fn each_bug_of_an_accelerator_breaks_its_own_rule_alone() {
    catches_every_defect("a1");
}

#[test]
fn each_bug_of_a_member_breaks_its_own_rule_alone() {
    catches_every_defect("e1");
}

#[test]
fn both_pass_in_lockstep_but_not_for_what_they_do_not_offer() {
    if !have("python3") {
        return;
    }
    let folder = folder();
    for (node, unoffered) in [("a0", "P14"), ("a1", "P14"), ("e1", "P16")] {
        expect(in_lockstep(folder.path(), node, "").args(["--coverage", "coverage.json"]), 0);
        let report = expect(in_lockstep(folder.path(), node, "").args(["--offers", "all"]), 1).0;
        assert!(broken(&report).contains(&unoffered), "{report}");
    }
    assert!(expect(genz().args(["coverage", "coverage.json"]).current_dir(&folder), 0).0.contains("of 3 runs"));
}

#[test]
fn both_pass_on_a_link_and_a_failure_names_its_frame() {
    if !can_make_links() {
        return;
    }
    let folder = folder();
    for node in ["a0", "e1"] {
        let report = expect(&mut on_veth(folder.path(), node, ""), 0).0;
        assert!(report.contains("pass  W12") && !report.contains("skip  S"), "{report}");
        assert!(!folder.path().join("genz-conform.pcapng").exists());
    }
    for node in ["a0", "e1"] {
        assert_eq!(broken(&expect(&mut on_veth(folder.path(), node, "one-packet-a-frame"), 1).0), ["W12"]);
    }

    let report = expect(&mut on_veth(folder.path(), "e1", "counts-for-nobody"), 1).0;
    let (before, after) = report.split_once(" to a1: `contributors` is 0, expected 1\n").unwrap();
    assert!(before.lines().last().unwrap().contains("all-reduce fan-in request"), "{report}");
    let (frame, bytes) = after.trim_start().strip_prefix("frame ").unwrap().split_once(": ").unwrap();
    let saved = expect(genz().args(["decode", "genz-conform.pcapng", "--json"]).current_dir(&folder), 0).0;
    let packet = saved.lines().find(|line| line.starts_with(&format!("{{\"frame\":{frame},"))).unwrap();
    assert!(crate::pipe_text("encode", packet, 0).starts_with(&bytes[..17].replace(' ', "")));
}
