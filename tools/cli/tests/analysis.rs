//! `genz explain`, the pictures, and `genz campaign`, as a user runs them.

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

use common::{expect, genz, have};
use genz_capture::Reader;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Runs `genz` in `folder`, and gives its standard output and standard error.
#[track_caller]
fn run(folder: &TempDir, line: &str, status: i32) -> (String, String) {
    expect(genz().current_dir(folder).args(line.split_whitespace()), status)
}

/// Simulates on `tree:3x4` into `run.pcapng`.
#[track_caller]
fn captured(line: &str, status: i32) -> TempDir {
    let folder = TempDir::new().unwrap();
    run(&folder, &format!("sim {line} --topology tree:3x4 --capture run.pcapng"), status);
    folder
}

#[track_caller]
fn explained(folder: &TempDir, file: &str) -> Value {
    serde_json::from_str(&run(folder, &format!("explain {file} --json"), 0).0).unwrap()
}

fn read(folder: &TempDir, file: &str) -> String {
    fs::read_to_string(folder.path().join(file)).unwrap()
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
fn a_trace_has_nested_slices_for_every_rank() {
    let folder = captured("all-reduce --late 11=2ms --skew two-phase --trace sim.json", 0);
    run(&folder, "explain run.pcapng --trace explain.json", 0);
    for file in ["sim.json", "explain.json"] {
        let trace: Value = serde_json::from_str(&read(&folder, file)).unwrap();
        let named =
            |name: &str| trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == name).count();
        // A thread for each rank, and one for the critical path.
        assert_eq!(
            ["thread_name", "all-reduce 0", "first phase", "second phase"].map(named),
            [13, 12, 11, 12],
            "{file}"
        );
    }
}

/// The events of the trace that `line` writes.
#[track_caller]
fn traced(line: &str) -> Vec<Value> {
    let folder = TempDir::new().unwrap();
    run(&folder, &format!("{line} --trace it.json"), 0);
    serde_json::from_value(serde_json::from_str::<Value>(&read(&folder, "it.json")).unwrap()["traceEvents"].take())
        .unwrap()
}

/// A slice's start and end, as Perfetto reads them.
fn slice_ns(event: &Value) -> (u64, u64) {
    let [start, length] = ["ts", "dur"].map(|key| (event[key].as_f64().unwrap() * 1e3) as u64);
    (start, start + length)
}

/// The highest value of the counter whose name starts with this, and its last.
fn counter(events: &[Value], name: &str) -> (u64, u64) {
    let own = events.iter().filter(|it| it["ph"] == "C" && it["name"].as_str().unwrap().starts_with(name));
    let values = Vec::from_iter(own.map(|event| event["args"]["value"].as_u64().unwrap()));
    (values.iter().copied().max().unwrap_or(0), values.last().copied().unwrap_or(0))
}

#[test]
fn both_drivers_trace_levels_and_slices_that_still_nest_when_truncated() {
    for driver in ["sim"].into_iter().chain(common::namespaces().then_some("run")) {
        let fabric = "--topology tree:2x4 --rate 1Gb/s --flow-control credit --buffer 4K";
        let events = traced(&format!("{driver} all-reduce {fabric} --count 8K --iterations 8 --late 3=700us"));
        let mut open: Vec<(&Value, u64)> = Vec::new();
        for event in events.iter().filter(|event| event["ph"] == "X") {
            let (start, end) = slice_ns(event);
            open.retain(|&(thread, until)| *thread == event["tid"] && until > start);
            assert!(open.iter().all(|&(_, until)| end <= until), "{driver}: {event}");
            open.push((&event["tid"], end));
        }
        assert!(matches!(counter(&events, "Slots in use"), (1.., 0)), "{driver}");
        let crowded = traced(&format!("{driver} all-to-all {fabric} --count 4K --algorithm direct"));
        for name in ["Queue depth", "Ports stalled"] {
            assert!(matches!(counter(&crowded, name), (1.., 0)), "{driver}: {name}");
        }
    }
}

#[test]
fn levels_have_the_peaks_that_the_report_gives_and_drawing_changes_no_figure() {
    for flags in ["", "--flow-control credit --buffer 8K", "--loss 0.001 --iterations 9 --compute 1ms"] {
        let line = format!("sim all-to-all --topology tree:2x4 --count 2K --algorithm direct {flags}");
        let report = common::report(&line, 0);
        let peaks = report["links"].as_array().unwrap().iter().map(|link| link["peak_queue_bytes"].as_u64().unwrap());
        assert_eq!(counter(&traced(&line), "Queue depth"), (peaks.max().unwrap(), 0), "{flags}");
        let drawn = run(&TempDir::new().unwrap(), &format!("{line} --json --plot it.svg"), 0).0;
        assert_eq!(serde_json::from_str::<Value>(&drawn).unwrap(), report, "{flags}");
    }
    // Each of the 16 segments takes a slot, until the late rank comes.
    assert_eq!(counter(&traced("sim all-reduce --topology star:4 --count 1K --late 3=1ms"), "Slots"), (16, 0));
}

#[test]
fn a_timeline_covers_a_long_run_with_its_computation_and_its_recovery() {
    for iterations in [40, 3000] {
        let line = format!(
            "sim barrier --topology clos:2x2x2 --iterations {iterations} --compute 8us --recover --kill s2@50us"
        );
        let (events, report) = (traced(&line), common::report(&line, 0));
        let slices = || events.iter().filter(|event| event["ph"] == "X");
        let done = report["ranks"].as_array().unwrap().iter().map(|rank| rank["done_ns"].as_u64().unwrap()).max();
        assert_eq!(slices().map(|event| slice_ns(event).1).max(), done);
        let computing = slices()
            .filter(|event| event["name"] == "computation")
            .map(|event| event["dur"].as_f64().unwrap() * event["args"]["share of this time"].as_f64().unwrap_or(1.0));
        assert_eq!(computing.sum::<f64>().round(), f64::from(4 * 8 * iterations));
        let marks = events.iter().filter(|event| event["ph"] == "i").map(|event| json!([event["name"], event["ts"]]));
        assert_eq!(Vec::from_iter(marks), [json!(["s2 fails", 50.0]), json!(["recovered from s2", 160.0])]);
    }
}

#[test]
fn each_workload_has_its_own_band_and_after_a_regroup_its_own_loads() {
    let folder = TempDir::new().unwrap();
    let scenario = "version = 1\ntopology = 'star:4'\ncollective = 'all-reduce'\ncount = '16K'\nregroup = true\n\
                    [[workload]]\nname = 'one'\n[[workload]]\nname = 'two'\nalgorithm = 'ring'\n";
    fs::write(folder.path().join("two.toml"), scenario).unwrap();
    run(&folder, "sim two.toml --report it.html", 0);
    let page = read(&folder, "it.html");
    for (name, algorithm) in [("one", "accelerator"), ("two", "ring")] {
        assert!(page.contains(&format!(">{name}: all-reduce by {algorithm}, 4 ranks, ")), "{name}");
        let alone = common::report(&format!("sim all-reduce --topology star:4 --count 16K --algorithm {algorithm}"), 0);
        let most =
            alone["links"].as_array().unwrap().iter().map(|link| link["bytes"].as_f64().unwrap()).fold(0.0, f64::max);
        let bars = page.split_once(&format!("Busiest links: {name}<")).unwrap().1;
        let drawn: f64 = bars.split_once(" KiB<").unwrap().0.rsplit('>').next().unwrap().parse().unwrap();
        assert!((drawn - most / 1024.0).abs() <= 0.5, "{name}: {drawn} KiB against {most} B");
    }
}

/// Loads each picture in a frame, and lists text that is cut off or that lies over other text, and any stray element.
const INSPECTOR: &str = r#"<body><pre id=out></pre><script>
onload = () => { out.textContent = 'inspected ' + [...document.querySelectorAll('iframe')].map(frame => {
  const page = frame.contentDocument, faults = [...page.querySelectorAll('script, i, parsererror')].map(e => 'stray ' + e.tagName);
  for (const svg of page.querySelectorAll('svg')) {
    const edge = svg.getBoundingClientRect(), texts = [...svg.querySelectorAll('text')].map(t => [t.textContent, t.getBoundingClientRect()]);
    texts.forEach(([text, a], nth) => {
      if (a.left < edge.left || a.right > edge.right || a.top < edge.top || a.bottom > edge.bottom) faults.push('cut ' + text);
      for (const [other, b] of texts.slice(0, nth))
        if (a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom) faults.push(text + ' over ' + other);
    });
  }
  return page.querySelectorAll('svg').length + JSON.stringify(faults);
}).join(' ') };
</script>"#;

#[test]
fn pictures_are_legible_in_a_browser_and_names_stay_text() {
    let folder = captured("all-reduce --late 11=2ms --skew two-phase --plot plot.svg", 0);
    let scenario = "version = 1\ntopology = 'star:4'\n[[workload]]\nname = '<i>&</svg>'\ncollective = 'all-reduce'\n";
    fs::write(folder.path().join("named.toml"), scenario).unwrap();
    run(&folder, "sim named.toml --report small.html", 0);
    run(&folder, "sim barrier --topology tree:64x64 --late 1234=2ms --report large.html", 0);
    run(&folder, "explain run.pcapng --report explain.html", 0);
    run(&folder, "bench all-reduce --sizes 8..4KiB --report bench.html", 0);
    run(&folder, "sim barrier --topology clos:32x16x8 --iterations 30 --recover --kill s32@9us --report clos.html", 0);
    run(&folder, "bench all-reduce --sizes 1K --algorithm all --plot names.svg", 0);
    let large = read(&folder, "large.html");
    assert!(large.contains(">rank 1234<") && large.contains(">4096 endpoints, e0 to e4095<") && large.len() < 500_000);
    if !have("chromium") {
        return;
    }
    let files = ["small.html", "large.html", "explain.html", "bench.html", "plot.svg", "clos.html", "names.svg"];
    let frames = files.map(|file| format!("<iframe width=1100 height=2000 src={file}></iframe>")).concat();
    fs::write(folder.path().join("inspect.html"), format!("<meta charset=utf-8>{INSPECTOR}{frames}")).unwrap();
    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]);
    chromium.args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]);
    chromium.arg(format!("--user-data-dir={}", folder.path().join("profile").display()));
    let (page, _) = expect(chromium.arg(folder.path().join("inspect.html")), 0);
    let verdict = page.split_once("\">inspected ").and_then(|(_, rest)| rest.split('<').next());
    assert_eq!(verdict, Some("5[] 5[] 4[] 2[] 1[] 5[] 1[]"));
}

#[test]
fn a_picture_that_cannot_be_written_is_refused_first() {
    let (out, error) = run(&TempDir::new().unwrap(), "sim barrier --report no/such/folder.html", 2);
    assert!(out.is_empty() && error.contains("no/such/folder.html"), "{error}");
}

#[test]
fn a_reader_that_leaves_early_hides_no_failure() {
    for line in [
        "campaign --seeds 60 --plant no-duplicate-check",
        "bench barrier --kill e1@0ms --late 1=1ms --timeout 5ms --json",
        "sim barrier --late 5=1s --abort 2@1ms",
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        expect(genz().args(line.split(' ')).stdout(closed), 1);
    }
}

#[test]
fn a_campaign_prints_a_command_that_replays_its_failure() {
    let folder = TempDir::new().unwrap();
    let (text, _) = run(&folder, "campaign --seeds 60 --plant no-duplicate-check", 1);
    let replay = text.lines().find_map(|line| line.strip_prefix("  replay: genz ")).unwrap();
    assert!(run(&folder, replay, 1).0.contains("Seeds that failed: 1."));
    assert!(run(&folder, &format!("{replay} --json"), 1).0.starts_with(r#"{"version":1,"seeds":1,"#));
    let (scenario, _) = run(&folder, &format!("{replay} --scenario"), 0);
    assert!(scenario.starts_with("# Breaks ") && scenario.contains("[[workload]]"), "{scenario}");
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
