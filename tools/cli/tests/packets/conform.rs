//! `genz conform`: it passes what is right, and fails what is broken by the right rule.

use serde_json::{Value, json};

use crate::common::{expect, genz};
use crate::{decoded, pipe, pipe_text};

pub fn broken(report: &str) -> Vec<&str> {
    report.lines().filter_map(|line| line.strip_prefix("FAIL")?.split_whitespace().next()).collect()
}

/// The rules that a sample breaks once `edit` has changed its packets.
fn broken_after(name: &str, edit: impl Fn(&mut Vec<Value>)) -> String {
    let mut packets = decoded(name, "");
    edit(&mut packets);
    let lines: String = packets.iter().map(|packet| format!("{packet}\n")).collect();
    broken(&pipe_text("conform -", pipe("encode --recompute --capture -", lines, 0).0, 1)).join(" ")
}

/// Sets a field in the responses whose index `choose` accepts.
fn in_responses(name: &'static str, value: Value, choose: fn(usize) -> bool) -> impl Fn(&mut Vec<Value>) {
    move |packets| {
        let responses = packets.iter_mut().filter(|packet| packet["format"] == "CtxId CollectiveRsp");
        responses
            .enumerate()
            .filter(|(n, _)| choose(*n))
            .for_each(|(_, packet)| packet["fields"][name] = value.clone());
    }
}

#[test]
fn a_codec_is_tested_through_its_command() {
    let (folder, own) = (tempfile::tempdir().unwrap(), format!("'{}'", env!("CARGO_BIN_EXE_genz")));
    let junit = folder.path().join("report.xml");
    let (report, _) = expect(genz().args(["conform", "--codec", &own, "--junit"]).arg(&junit), 0);
    assert!(report.ends_with("Rules kept: 11, broken: 0, not checked: 0\n"), "{report}");
    assert_eq!(std::fs::read_to_string(junit).unwrap().matches("<testcase ").count(), 11);

    let blind = format!(r#"{own} decode - --json | sed 's/\["ecrc[^]]*/[/'"#);
    assert_eq!(broken(&expect(genz().args(["conform", "--decoder", &blind]), 1).0), ["W4"]);
    let cases = r#"{"hex": "8000001c000000000000000000a8691b", "error": "pcrc"}"#;
    assert_eq!(broken(&pipe_text("conform --cases /dev/stdin", cases, 1)), ["W3"]);
}

#[test]
fn captures_of_runs_with_faults_and_late_members_keep_the_rules() {
    let folder = tempfile::tempdir().unwrap();
    let capture = folder.path().join("run.pcapng");
    for run in [
        "all-reduce --count 300",
        "reduce-scatter --op minloc --count 40",
        "broadcast --root 4 --count 300",
        "all-to-all --count 70",
        "all-gather --transfer read --count 200",
        "all-reduce --skew two-phase --quorum 3 --late 2=1ms --count 100",
        "all-reduce --algorithm ring --count 100",
    ] {
        let faults = "--topology tree:2x3 --loss 0.05 --duplicate 0.05 --reorder 0.05 --corrupt 0.02 --capture";
        expect(genz().arg("sim").args(run.split(' ')).args(faults.split(' ')).arg(&capture), 0);
        expect(genz().args(["conform", "--faults"]).arg(&capture), 0);
    }
}

#[test]
fn each_doctored_capture_is_caught_by_its_rule() {
    assert_eq!(broken_after("all-reduce", |packets| drop(packets.pop())), "P9");
    assert_eq!(broken_after("barrier", in_responses("responders", json!(3), |_| true)), "S2");
    assert_eq!(broken_after("barrier", in_responses("responders", json!(5), |_| true)), "S2");
    assert_eq!(broken_after("broadcast", in_responses("responders", json!(2), |n| n == 0)), "S2");
    assert_eq!(broken_after("barrier", in_responses("tag", json!(9), |_| true)), "S1");
    assert_eq!(broken_after("barrier", in_responses("reserved0", json!(1), |n| n == 0)), "W8");
    assert_eq!(broken_after("all-reduce", in_responses("payload", json!("00".repeat(16)), |_| true)), "S3");
    assert_eq!(
        broken_after("all-reduce", |packets| packets.last_mut().unwrap()["fields"]["payload"] = json!("00".repeat(16))),
        "P6"
    );
}

#[test]
fn one_link_of_a_run_is_judged_on_what_it_shows() {
    let lines: String = decoded("all-reduce", "--link e0").iter().map(|packet| format!("{packet}\n")).collect();
    let capture = pipe("encode --capture -", lines, 0).0;
    assert!(pipe_text("conform -", &capture, 0).contains("not checked: what needs all of a group's links"));
    assert_eq!(broken(&pipe_text("conform - --size 3", &capture, 1)), ["S2"]);
}
