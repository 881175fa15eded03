//! What `genz explain` finds in a capture.

use std::fs;
use std::path::Path;

use genz_capture::Reader;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{captured, read, run};

#[track_caller]
fn explained(folder: &TempDir, file: &str) -> Value {
    serde_json::from_str(&run(folder, &format!("explain {file} --json"), 0).0).unwrap()
}

/// What tcpdump would write on one link: classic pcap, with no names and no directions.
fn one_link(capture: &Path, link: &str) -> Vec<u8> {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let mut pcap = words(&[0xa1b2_3c4d, 0x0004_0002, 0, 0, 0xffff, 1]);
    let mut reader = Reader::open(capture).unwrap();
    while let Some(frame) = reader.next_frame().unwrap() {
        for found in frame.packets().filter(|_| frame.link == Some(link)) {
            let bytes = [&genz_wire::frame::header([2; 6], [4; 6]), found.bytes].concat();
            pcap.extend(words(&[1_700_000_000, frame.time_ns.unwrap() as u32, bytes.len() as u32, bytes.len() as u32]));
            pcap.extend(bytes);
        }
    }
    pcap
}

#[test]
fn the_late_rank_is_named_however_the_collective_runs() {
    for how in [
        "all-reduce",
        "barrier",
        "broadcast",
        "gather",
        "all-to-all --count 9",
        "broadcast --transfer read",
        "all-reduce --skew two-phase",
        "all-reduce --algorithm ring",
        "reduce --algorithm binomial",
        "all-reduce --algorithm ring --skew two-phase --accelerators none",
    ] {
        let explanation = explained(&captured(&format!("{how} --late 11=2ms"), 0), "run.pcapng");
        let [collective] = &explanation["collectives"].as_array().unwrap()[..] else { panic!("{how}: {explanation}") };
        let facts = ["kind", "members", "outcome", "retries", "unanswered"].map(|key| &collective[key]);
        assert_eq!(json!(facts), json!([how.split(' ').next(), 12, "completed", 0, []]), "{how}");
        assert_eq!(json!([collective["last"]["rank"], collective["last"]["node"]]), json!([11, "e11"]), "{how}");
        assert!(collective["last"]["by_ns"].as_u64().unwrap().abs_diff(2_000_000) < 20_000, "{how}: {collective}");
    }
}

#[test]
fn the_late_rank_is_found_behind_long_messages_and_outside_a_quorum() {
    let hosts =
        ["ring", "binomial", "double-tree", "recursive-doubling", "direct"].map(|name| format!("--algorithm {name}"));
    for how in hosts.iter().map(String::as_str).chain(["--skew quorum"]) {
        let folder = captured(&format!("all-reduce --ranks 4 --count 80K --late 2=20ms {how}"), 0);
        let last = &explained(&folder, "run.pcapng")["collectives"][0]["last"];
        assert!(
            last["node"] == "e2" && last["by_ns"].as_u64().unwrap().abs_diff(20_000_000) < 100_000,
            "{how}: {last}"
        );
    }
}

#[test]
fn nobody_is_blamed_when_all_come_together() {
    for how in ["all-reduce", "scatter", "reduce --algorithm binomial", "broadcast --algorithm ring"] {
        assert_eq!(explained(&captured(how, 0), "run.pcapng")["stragglers"], json!([]), "{how}");
    }
}

#[test]
fn a_habitual_straggler_and_the_retries_are_counted() {
    let folder = captured("all-reduce --iterations 40 --warmup 0 --late 4=5ms --loss 0.01", 0);
    let explanation = explained(&folder, "run.pcapng");
    assert_eq!(json!([explanation["stragglers"][0]["node"], explanation["stragglers"][0]["times"]]), json!(["e4", 40]));
    let collectives = explanation["collectives"].as_array().unwrap();
    assert!(collectives.iter().all(|collective| collective["outcome"] == "completed"));
    assert!(collectives.iter().any(|collective| collective["retries"] != 0));
    let (text, _) = run(&folder, "explain run.pcapng", 0);
    assert!(text.starts_with("40 collectives in ") && text.contains("rank 4 (e4): last in 40 of them"), "{text}");
    assert!(text.contains("--all lists the other 10"), "{text}");
}

#[test]
fn aborts_and_deaths_are_told_in_words() {
    let (text, _) = run(&captured("all-reduce --late 5=10ms --abort 2@1ms", 1), "explain run.pcapng", 0);
    assert!(
        text.contains("rank 2 aborted the collective") && text.contains("never seen to enter: rank 5 (e5)"),
        "{text}"
    );
    let (text, _) = run(&captured("all-reduce --late 5=50ms --kill e5@0ms --timeout 10ms", 1), "explain run.pcapng", 0);
    assert!(text.contains("1 failed") && text.contains("missing: rank 5"), "{text}");
}

#[test]
fn a_capture_of_one_link_says_what_it_cannot_show() {
    let folder = captured("all-reduce --late 11=2ms", 0);
    for link in ["e0-s1", "s0-s1"] {
        fs::write(folder.path().join("one.pcap"), one_link(&folder.path().join("run.pcapng"), link)).unwrap();
        let explanation = explained(&folder, "one.pcap --report one.html");
        let facts = ["kind", "members", "outcome", "last"].map(|key| &explanation["collectives"][0][key]);
        assert_eq!(json!(facts), json!(["all-reduce", 12, "completed", null]), "{link}");
        assert!(explanation["collectives"][0]["duration_ns"].as_u64().unwrap() > 2_000_000);
        assert!(read(&folder, "one.html").contains("This capture shows one link"));
    }
}

#[test]
fn a_capture_that_ends_early_is_explained_as_far_as_it_goes() {
    let folder = captured("all-reduce --late 11=2ms", 0);
    let whole = fs::read(folder.path().join("run.pcapng")).unwrap();
    fs::write(folder.path().join("cut.pcapng"), &whole[..(whole.len() * 2 / 5) | 1]).unwrap();
    let (text, _) = run(&folder, "explain cut.pcapng", 1);
    assert!(text.contains("1 unfinished") && text.contains("requests never answered: 16 from e0 to"), "{text}");
    assert!(run(&folder, "explain missing.pcapng", 2).1.contains("missing.pcapng"));
    assert!(run(&folder, "explain run.pcapng --report ./run.pcapng", 2).1.contains("is the input"));
}

#[test]
fn a_recovery_is_found_and_its_collective_is_one() {
    for (failure, cause) in
        [("--kill s4", "s4"), ("--fail-link s0-s4", "s0-s4"), ("--kill a4", "the accelerator at s4")]
    {
        let folder = TempDir::new().unwrap();
        run(
            &folder,
            &format!("sim all-reduce --topology clos:4x2x2 --count 9K --recover {failure}@3us --capture r.pcapng"),
            0,
        );
        let found = explained(&folder, "r.pcapng");
        let ([collective], [recovery]) =
            (&found["collectives"].as_array().unwrap()[..], &found["recoveries"].as_array().unwrap()[..])
        else {
            panic!("{found}");
        };
        assert_eq!((&collective["outcome"], &recovery["cause"]), (&json!("completed"), &json!(cause)));
        assert_eq!(recovery["resumed_ns"].as_u64().unwrap() - recovery["failed_ns"].as_u64().unwrap(), 110_000);
    }
}
