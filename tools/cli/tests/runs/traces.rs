//! Traces from the command line: generating, running and sweeping them.

use std::fs;

use serde_json::Value;

use crate::common::{expect, genz, genz_in, namespaces, report, root};

const MODEL: &str = "layers = 2\nhidden = 64\nfeed-forward = 128\nheads = 4\nvocabulary = 100\nsequence = 32\n";

/// A folder in which `step` is a trace of eight ranks.
fn generated() -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tiny.toml"), MODEL).unwrap();
    let line = "workload tiny.toml --tp 2 --pp 2 --dp 2 --bucket 16K --flops 100GFLOP/s --output step";
    expect(&mut genz_in(&folder, line), 0);
    let step = folder.path().join("step").display().to_string();
    (folder, step)
}

#[test]
fn a_generated_step_runs_in_both_drivers() {
    let (folder, step) = generated();
    let simulated = report(&format!("sim {step}/step.3.et --report {}/run.html", folder.path().display()), 0);
    assert_eq!(simulated["settings"]["topology"], "star:8");
    assert!(fs::read_to_string(folder.path().join("run.html")).unwrap().contains("On the critical path"));
    let (text, _) = expect(genz().args(["sim", &step, "--slow", "5=2"]), 0);
    assert!(text.contains("waited for    rank 5") && text.contains("critical path"), "{text}");
    if namespaces() {
        let real = report(&format!("run {step} --topology tree:2x4 --loss 1%"), 0);
        let computed = |report: &Value| report["ranks"][0]["compute_ns"].as_u64().unwrap();
        assert!(computed(&real) >= computed(&simulated) && real["leftover"] == serde_json::json!([]), "{real}");
        assert_eq!(report(&format!("run {step} --kill e2@0ms --timeout 2s"), 1)["missing"], serde_json::json!([2]));
    }
}

#[test]
fn a_scenario_finds_its_trace_beside_itself() {
    let (folder, step) = generated();
    fs::write(folder.path().join("groups.json"), "{}").unwrap();
    fs::write(folder.path().join("job.toml"), "topology = 'star:8'\ntrace = 'step'\ngroups = 'groups.json'").unwrap();
    let from_file = report(&format!("sim {}/job.toml", folder.path().display()), 0);
    assert_eq!(from_file["time_ns"], report(&format!("sim {step}"), 0)["time_ns"]);
}

#[test]
fn a_sweep_takes_a_trace_or_a_schedule() {
    let (_folder, step) = generated();
    let sweep = report(
        &format!("bench {step} --algorithm accelerator,ring --topology star:8,tree:2x8 --skew wait,two-phase"),
        0,
    );
    let rows = sweep["rows"].as_array().unwrap();
    assert_eq!((rows.len(), &rows[0]["collective"]), (8, &"trace".into()));
    assert_eq!(rows[2]["time_ns"], report(&format!("sim {step} --algorithm ring"), 0)["time_ns"]);
    assert!(rows.iter().all(|row| row["compute_ns"] == rows[0]["compute_ns"] && row["exposed_ns"].as_u64() > Some(0)));

    let goal = root().join("examples/ping-pong.goal");
    let (table, _) = expect(genz().arg("bench").arg(goal).args(["--vary", "delay=1us,2us"]), 0);
    assert_eq!(table.lines().filter(|line| !line.starts_with('#') && line.contains("delay=")).count(), 2, "{table}");
}

#[test]
fn what_cannot_run_says_why() {
    let (folder, step) = generated();
    fs::write(folder.path().join("odd.toml"), MODEL.replace("heads", "haeds")).unwrap();
    for (line, wanted) in [
        (format!("sim {step} --ranks 4"), "has 8 ranks, and its group has 4"),
        (format!("sim {step} --abort 0@1us"), "not for a trace"),
        (format!("sim {step} --groups tiny.toml"), "a groups file is like"),
        (format!("sim {step} --slow 0=1e6 --compute-scale 1e6"), "hours of computation"),
        ("sim .".into(), "has no Chakra files"),
        ("workload odd.toml --output x".into(), "heads"),
        ("workload llama-7b --output x".into(), "did you mean"),
        ("workload llama-8b --output tiny.toml".into(), "cannot write"),
    ] {
        let (_, err) = expect(&mut genz_in(&folder, &line), 2);
        assert!(err.contains(wanted), "{line}: {err}");
    }
}
