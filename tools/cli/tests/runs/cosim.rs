//! `--cosim`, `genz vectors` and `--coverage`. `make -C examples/rtl` runs them with real RTL.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use crate::common::{expect, genz_in, have, root};

const LOSSY: &str =
    "all-reduce --topology tree:2x2 --type u32 --count 300 --iterations 3 --loss 5% --corrupt 1% --seed 4";
/// The shell's way to answer one line with nothing.
const PASS: &str = "read -r line; echo wait";

fn replay(node: &str) -> String {
    format!("{node}=python3 '{}' {node}.jsonl", root().join("examples/rtl/replay.py").display())
}

/// What a node of a barrier among two says when it is played by this command.
#[track_caller]
fn failure(flags: &str, cosim: &str, status: i32) -> String {
    expect(genz_in(root(), &format!("sim barrier --topology star:2 {flags} --cosim")).arg(cosim), status).1
}

#[test]
fn a_node_that_replays_its_vectors_gives_the_same_capture_however_slow() {
    if !have("python3") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (at, read) = (folder.path(), |name: &str| fs::read(folder.path().join(name)).unwrap());
    let (out, _) = expect(&mut genz_in(at, &format!("sim {LOSSY} --capture own.pcapng --json")), 0);
    assert!(serde_json::from_str::<Value>(&out).unwrap()["retransmissions"].as_u64() > Some(0));
    for node in ["a0", "a1", "e2"] {
        expect(&mut genz_in(at, &format!("vectors {LOSSY} --node {node} -o {node}.jsonl")), 0);
        expect(genz_in(at, &format!("sim {LOSSY} --capture other.pcapng --cosim")).arg(replay(node)), 0);
        assert!(read("own.pcapng") == read("other.pcapng"), "{node}");
    }
    let slow = replay("a1").replacen('=', "=(sleep 1; cat) | ", 1);
    let both = ["--cosim", &slow, "--cosim", &replay("e2")];
    expect(genz_in(at, &format!("sim {LOSSY} --capture slow.pcapng")).args(both), 0);
    assert!(read("own.pcapng") == read("slow.pcapng"));
}

#[test]
fn a_members_wrong_result_is_caught() {
    let member = |done: &str| {
        format!("e0=while read -r word rest; do [ $word = post ] && echo done group=1 {done}; echo wait; done")
    };
    let run = |done: &str, status| {
        let line = "sim all-reduce --topology star:1 --type u8 --count 1 --cosim";
        let (out, err) = expect(genz_in(root(), line).arg(member(done)), status);
        out + &err
    };
    let (vectors, _) = expect(&mut genz_in(root(), "vectors --topology star:1 --type u8 --count 1 --node e0"), 0);
    let done: Value = serde_json::from_str(vectors.lines().last().unwrap()).unwrap();
    let right = u8::from_str_radix(done["output"].as_str().unwrap(), 16).unwrap();
    assert!(run(&format!("responders=1 output={right:02x}"), 0).contains("no packet reached e0"));
    assert!(run(&format!("responders=1 output={:02x}", !right), 1).contains("wrong"));
    assert!(run("responders=1 output=0000", 1).contains("gave 2 bytes, not 1"));
    assert!(run("collective=7", 1).contains("collective 7 of group 1, which is not open"));
    assert!(run("cause=requested rank=0", 1).contains("rank 0 aborted the collective"));
}

#[test]
fn a_command_that_dies_or_talks_nonsense_is_named() {
    for (command, cause) in [
        ("exit 3", "ended (exit status: 3) before it answered `start`"),
        (&format!("{PASS}; read -r line; kill -SEGV $$"), "before it answered `plan`"),
        ("sleep 60 & exit 4", "exit status: 4"),
        ("exec >&-; sleep 60", "closed its standard output"),
        ("cat", "wrote \"start 0 version=1 node=a0\""),
        ("cat /dev/zero", "a line of over"),
        ("printf 'wait\\nwait\\n'; sleep 60", "had already ended with `wait`"),
        ("echo offer version=2; sleep 60", "speaks version 1"),
        (&format!("{PASS}; read -r line; echo packet 00; echo wait"), "it sent 1 bytes"),
        ("while read -r line; do echo wait 5; done", "at 5 ps: it waits until 5 ps"),
    ] {
        let message = failure("", &format!("a0={command}"), 1);
        assert!(message.contains("error: a0") && message.contains(cause), "{command}: {message}");
    }
}

#[test]
fn what_cannot_be_played_is_refused() {
    let offering = |offer| format!("a0=echo offer {offer}; while read -r line; do echo wait; done");
    for (flags, cosim, cause) in [
        ("", "./bench", "as in a0=./bench"),
        ("", "a7=true", "no node named \"a7\""),
        ("", "s0=true", "s0 is a switch"),
        ("--model flow", "a0=true", "needs packets"),
        ("--recover", "e0=true", "no part in recovery"),
        ("", &offering("kinds=broadcast"), "does not offer the collective barrier, only broadcast"),
        ("--window 9", &offering("window=8"), "lower --window"),
    ] {
        let message = failure(flags, cosim, 2);
        assert!(message.contains(cause), "{cosim}: {message}");
    }
}

#[test]
fn no_child_outlives_a_run_even_if_that_is_killed() {
    let folder = tempfile::tempdir().unwrap();
    let pause = |_: &i32| std::thread::sleep(Duration::from_millis(10));
    let soon = |holds: &dyn Fn() -> bool| (0..2000).inspect(pause).any(|_| holds());
    for (name, then) in [("failed", "exit 1"), ("killed", "wait")] {
        let script = format!("a0=sleep 60 & echo $! > {name}.new; mv {name}.new {name}; {then}");
        let mut run = genz_in(folder.path(), "sim barrier --cosim").arg(script).stderr(Stdio::null()).spawn().unwrap();
        assert!(soon(&|| folder.path().join(name).exists()));
        if name == "killed" {
            run.kill().unwrap();
        }
        run.wait().unwrap();
        let stat = format!("/proc/{}/stat", fs::read_to_string(folder.path().join(name)).unwrap().trim());
        assert!(soon(&|| !fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z "))), "{name}");
    }
}

#[test]
fn both_forms_of_vectors_have_the_same_packets() {
    let vectors = |form| expect(&mut genz_in(root(), &format!("vectors {LOSSY} --node e1 --as {form}")), 0).0;
    let (records, memory) = (vectors("jsonl"), vectors("readmemh"));
    let words = memory.lines().filter(|line| !line.starts_with("//")).flat_map(str::split_whitespace);
    let words = Vec::from_iter(words.map(|word| u32::from_str_radix(word, 16).unwrap()));
    assert!(memory.contains(&format!(" {} words", words.len())));
    let mut rest = &words[..];
    for record in records.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let ([tag, count, high, low], after) = rest.split_first_chunk().unwrap();
        let (body, after) = after.split_at(*count as usize);
        assert_eq!(record["record"], ["end", "stimulus", "expected", "plan", "leave", "post", "done"][*tag as usize]);
        assert_eq!(record["time_ps"], u64::from(*high) << 32 | u64::from(*low));
        let hex = String::from_iter(body.iter().map(|word| format!("{:08x}", word.swap_bytes())));
        let data = ["hex", "input", "output"].iter().find_map(|key| record[key].as_str());
        assert!(hex.ends_with(data.unwrap_or_default()), "{record}");
        rest = after;
    }
    assert_eq!(rest, [0]);
}

#[test]
fn coverage_adds_up_over_runs() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str, status| expect(&mut genz_in(folder.path(), line), status);
    let after = |line: &str| -> Value {
        run(&format!("{line} --coverage all.json"), 0);
        serde_json::from_str(&run("coverage all.json --json", 0).0).unwrap()
    };
    let calm = after("sim barrier --topology tree:2x2");
    let paths = Vec::from_iter(calm["paths"].as_object().unwrap().keys());
    assert_eq!(paths, ["flow fan-in request", "flow fan-in response", "kind barrier request", "kind barrier response"]);
    let lossy = after(&format!("sim {LOSSY}"));
    let count = |path: &str| lossy["paths"][path].as_u64();
    assert_eq!(
        ["flow fan-in request", "reduction u32 sum", "recovery repeated fan-in request"].map(count),
        [2, 1, 1].map(Some)
    );
    assert!(lossy["missing"].as_array().unwrap().contains(&"op xor".into()));
    assert_eq!(after("campaign --seeds 10")["runs"], 12);
    assert!(run("coverage all.json all.json", 0).0.contains("24 runs"));

    fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    assert!(run("sim barrier --coverage notes.txt", 2).1.contains("not a coverage file"));
    assert_eq!(fs::read_to_string(folder.path().join("notes.txt")).unwrap(), "mine");
}
