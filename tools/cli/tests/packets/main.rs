//! `genz decode`, `encode`, `dissector`, `formats` and `conform`, and the sample captures.

#[path = "../common/mod.rs"]
mod common;
mod conform;
mod decode;
mod dissector;
mod exports;
mod formats;
mod peers;
mod samples;

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use common::{expect, genz, root};
use serde_json::Value;

fn sample(name: &str) -> PathBuf {
    root().join("pcap-samples").join(name).with_extension("pcapng")
}

/// Runs `genz` on the words of `line` with `input`, checks its exit status, and gives its output and its messages.
#[track_caller]
fn pipe(line: &str, input: impl AsRef<[u8]>, status: i32) -> (Vec<u8>, String) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input.as_ref()).unwrap();
    let output = genz().args(line.split_whitespace()).stdin(Stdio::from(file.reopen().unwrap())).output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(status), "{line}\n{}\n{messages}", String::from_utf8_lossy(&output.stdout));
    (output.stdout, messages)
}

#[track_caller]
fn pipe_text(line: &str, input: impl AsRef<[u8]>, status: i32) -> String {
    String::from_utf8(pipe(line, input, status).0).unwrap()
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A sample's packets that pass the filters in `flags`.
#[track_caller]
fn decoded(name: &str, flags: &str) -> Vec<Value> {
    json_lines(&expect(genz().args(["decode", "--json"]).arg(sample(name)).args(flags.split_whitespace()), 0).0)
}

/// The packets of all built-in conformance cases, a line of hex each.
fn case_packets() -> String {
    let read = |name| std::fs::read_to_string(root().join("tools/check/cases").join(name)).unwrap();
    let cases = json_lines(&["genz-1.1.jsonl", "project.jsonl", "edges.jsonl"].map(read).concat());
    cases.iter().map(|case| format!("{}\n", case["hex"].as_str().unwrap())).collect()
}

/// A shell script in a network namespace of its own, with a veth pair `near` and `far`. `$0` is `genz`.
fn on_a_link(script: &str) -> Command {
    let link = "ip link add near type veth peer name far && ip link set near up && ip link set far up";
    let mut command = Command::new("unshare");
    // When the script ends, its PID namespace takes with it whatever it started.
    command.args([
        "-Urnp",
        "--fork",
        "--kill-child",
        "sh",
        "-c",
        &format!("{link} && {script}"),
        env!("CARGO_BIN_EXE_genz"),
    ]);
    command
}

fn can_make_links() -> bool {
    common::have("unshare") && common::have("ip") && common::have("python3") && common::namespaces()
}
