//! `genz bench`.

use serde_json::Value;

use crate::common::{expect, genz, namespaces, report};

fn bench(line: &str, status: i32) -> (String, String) {
    expect(genz().arg("bench").args(line.split_whitespace()), status)
}

fn rows(line: &str, status: i32) -> Vec<Value> {
    report(&format!("bench {line}"), status)["rows"].as_array().unwrap().clone()
}

fn number(row: &Value, name: &str) -> f64 {
    row[name].as_f64().unwrap()
}

#[test]
fn a_row_is_what_sim_reports_for_the_same_settings() {
    let rows = rows("allreduce --topology star:4 --algorithm accelerator,ring --sizes 16K --iterations 2", 0);
    for (row, algorithm, vectors_sent) in [(&rows[0], "accelerator", 1.0), (&rows[1], "ring", 1.5)] {
        let line = format!("sim all-reduce --topology star:4 --algorithm {algorithm} --count 4096 --iterations 2");
        assert_eq!(row["time_ns"], report(&line, 0)["time_ns"]);
        assert!((number(row, "busbw") - 1.5 * 16384.0 / number(row, "time_ns")).abs() < 1e-9);
        let headers = number(row, "busiest_link_bytes") / (16384.0 * vectors_sent);
        assert!((1.0..1.3).contains(&headers) && row["wrong"] == 0, "{row}");
    }
}

#[test]
fn sizes_are_those_of_nccl_tests() {
    let (table, _) = bench("all-gather --topology star:4 --sizes 4..100 --factor 4", 0);
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let starts: Vec<_> = rows.map(|row| row.split_whitespace().take(4).collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(starts, ["16 1 f32 none", "64 4 f32 none", "96 6 f32 none"]);
    assert_eq!(self::rows("barrier", 0).len(), 1);
}

#[test]
fn shards_and_threads_change_no_row() {
    let sweep = "all-reduce --topology star:3,ring:4 --sizes 8..1K --factor 8 --vary loss=0,0.1 --seeds 3 --csv";
    let lines = |more: &str| bench(&format!("{sweep} {more}"), 0).0.lines().skip(1).map(str::to_owned).collect();
    let mut whole: Vec<String> = lines("--jobs 1");
    assert_eq!((whole.len(), &whole), (16, &lines("--jobs 3")));
    whole.sort();
    for parts in [0..=2, 1..=3] {
        let mut shards: Vec<String> = parts.flat_map(|part| lines(&format!("--shard {part}/3"))).collect();
        shards.sort();
        assert_eq!(shards, whole);
    }
}

#[test]
fn lateness_and_skew_are_axes() {
    let rows = rows("all-reduce --topology star:4 --sizes 1K --skew wait,two-phase --lateness none,1ms", 0);
    assert_eq!(rows.iter().map(|row| number(row, "time_ns") > 1e6).collect::<Vec<_>>(), [false, true, false, true]);
    assert!(number(&rows[3], "to_partial_ns") < 1e5 && rows[1]["to_partial_ns"].is_null());
}

#[test]
fn a_plot_shows_the_median_and_not_the_time_between_iterations() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("plot.svg");
    bench(&format!("all-reduce --sizes 8 --iterations 4 --compute 1s --plot {}", plot.display()), 0);
    let plot = std::fs::read_to_string(plot).unwrap();
    assert!(plot.lines().any(|line| line.contains("accelerator, 8 B: ") && line.contains(" µs, ")), "{plot}");
}

#[test]
fn a_plot_has_the_setting_that_was_swept_on_its_axis() {
    let plot = tempfile::NamedTempFile::new().unwrap();
    for (flags, title, point) in [
        ("--sizes 8..1K --vary rate=1Gb/s,2Gb/s", "Size (log scale)", "ring, rate=2Gb/s, 1 KiB: "),
        ("--sizes 1K --vary rate=1Gb/s,2Gb/s", "Rate", "ring, 2Gb/s: "),
        ("--sizes 1K --vary loss=0,0.0001,1%", "Loss (not to scale)", "ring, 1%: "),
        ("--sizes 1K --lateness none,10us --skew wait,two-phase", "Lateness", "ring, two-phase, 10us: "),
        ("--sizes 1K --topology star:2,star:4", "Topology, by its number of ranks", "ring, star:4: "),
        ("--sizes 1K", "Algorithm", "all-reduce, ring: "),
    ] {
        bench(&format!("all-reduce --algorithm accelerator,ring {flags} --plot {}", plot.path().display()), 0);
        let plot = std::fs::read_to_string(&plot).unwrap();
        assert!(plot.contains(&format!(">{title}<")) && plot.contains(&format!("<title>{point}")), "{flags}: {plot}");
    }
}

#[test]
fn a_failed_run_fails_the_sweep_and_a_refused_row_spares_the_others() {
    assert_eq!(rows("barrier --kill e1@0ms --late 1=1ms --timeout 5ms", 1)[0]["status"], "failed");
    assert_eq!(rows("all-reduce --sizes 8 --algorithm dissemination,ring", 2)[0]["algorithm"], "ring");
}

#[test]
fn bad_arguments_are_refused_before_anything_runs() {
    for (flags, cause) in [
        ("--sizes 1M..8", "a range rises"),
        ("--sizes 8..1T", "over the limit"),
        ("--shard 9/8", "I at most N"),
        ("--seeds 99999999999", "runs in a sweep"),
        ("--vary los=1", "loss"),
        ("--topology star:2,taurus:2x2", "torus"),
        ("--csv /nonexistent/out.csv", "cannot write"),
    ] {
        let (out, error) = bench(&format!("all-reduce {flags}"), 2);
        assert!(out.is_empty() && error.contains(cause), "{flags}: {error}");
    }
}

#[test]
fn a_name_from_a_file_stays_text_in_csv() {
    let folder = tempfile::tempdir().unwrap();
    let graph = "version = 1\nswitches = ['s']\nendpoints = ['=a,b', '=c']\n\
        links = [{ ends = ['=a,b', 's'] }, { ends = ['=c', 's'] }]";
    std::fs::write(folder.path().join("graph.toml"), graph).unwrap();
    expect(genz().current_dir(&folder).args(["bench", "barrier", "--topology", "graph.toml", "--csv", "out.csv"]), 0);
    let csv = std::fs::read_to_string(folder.path().join("out.csv")).unwrap();
    assert!(csv.contains(",\"'=a,b-s\","), "{csv}");
}

#[test]
fn it_runs_on_namespaces() {
    if namespaces() {
        let rows = rows("all-reduce --driver veth --topology star:2 --sizes 8,4K --iterations 3", 0);
        assert!(rows.len() == 2 && rows.iter().all(|row| row["driver"] == "veth" && row["wrong"] == 0));
    }
}
