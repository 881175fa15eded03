//! Pages, plots and Perfetto traces.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{self, expect, have};
use crate::{captured, read, run};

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
        // On a busy machine, polls and their answers could still be in a queue when the trace ends.
        let fabric = "--topology tree:2x4 --rate 1Gb/s --flow-control credit --buffer 4K --retry 5s";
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
fn each_workload_has_its_own_band_and_its_own_loads() {
    let folder = TempDir::new().unwrap();
    let scenario = "version = 1\ntopology = 'tree:2x2'\ncollective = 'all-reduce'\ncount = '16K'\n\
                    [[workload]]\nname = 'one'\n[[workload]]\nname = 'two'\nalgorithm = 'ring'\n";
    fs::write(folder.path().join("two.toml"), scenario).unwrap();
    fs::write(folder.path().join("regroup.toml"), format!("{scenario}regroup = true\n")).unwrap();
    // A switch that dies afterwards does not take its counts with it.
    fs::write(folder.path().join("kill.toml"), format!("{scenario}[[workload]]\ncompute = '1500ms'\n")).unwrap();
    let killing = "run kill.toml --retry 1s --timeout 2s --kill s0@1s --kill s1@1s --kill s2@1s";
    let live = [("run two.toml --retry 1s", 0), (killing, 1)].into_iter().filter(|_| common::namespaces());
    for (line, status) in [("sim two.toml", 0), ("sim regroup.toml", 0)].into_iter().chain(live) {
        run(&folder, &format!("{line} --report it.html"), status);
        let page = read(&folder, "it.html");
        for (name, algorithm) in [("one", "accelerator"), ("two", "ring")] {
            assert!(page.contains(&format!(">{name}: all-reduce by {algorithm}, 4 ranks, ")), "{name}");
            let alone =
                common::report(&format!("sim all-reduce --topology tree:2x2 --count 16K --algorithm {algorithm}"), 0);
            let links = alone["links"].as_array().unwrap();
            let most = links.iter().map(|link| link["bytes"].as_f64().unwrap()).fold(0.0, f64::max);
            let bars = page.split_once(&format!("Busiest links: {name}<")).unwrap().1;
            let drawn: f64 = bars.split_once(" KiB<").unwrap().0.rsplit('>').next().unwrap().parse().unwrap();
            // On namespaces the window differs, and with it the number of acknowledgments.
            let slack = if line.starts_with("run") { 2.0 } else { 0.5 };
            assert!((drawn - most / 1024.0).abs() <= slack, "{line}, {name}: {drawn} KiB against {most} B");
        }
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
