//! What whole runs must achieve. Every time here is virtual, so none depends on the machine.

mod algorithms;
mod baselines;
mod corners;
mod custom;
mod failures;
mod fairness;
mod flows;
mod hardware;
mod loads;
mod ports;
mod reports;
mod shortcuts;
mod skew;
mod stored;
mod traces;

use genz_lab::report::Status;
use genz_lab::scenario::Workload;
use genz_lab::{Report, Scenario};

/// Links on which bandwidth is all that counts.
const FAST: &str = "rate=100Gb/s delay=10ns";
/// For long vectors. Other tests check results; here that would take most of the time.
const TIMING_ONLY: &str = "verify=false timing-only=true";
const FAULTS: &str = "loss=0.05 duplicate=0.05 reorder=0.05 corrupt=0.02";

/// `line` is a collective and then settings, as in `reduce topology=star:4 late=1=2ms`.
fn scenario(line: &str) -> Scenario {
    let mut words = line.split_whitespace();
    let mut scenario = Scenario::default().with(Workload::new(words.next().unwrap().parse().unwrap()));
    for (key, value) in words.map(|word| word.split_once('=').unwrap()) {
        scenario.set(key, value).unwrap();
    }
    scenario
}

/// Runs `line` and checks how it ends, that no result was wrong, and that no node is left holding anything.
#[track_caller]
fn ending(line: &str, status: Status) -> Report {
    let report = genz_lab::run(&scenario(line)).unwrap();
    assert_eq!(report.status, status, "{line}: {:?}", report.errors);
    assert_eq!((report.workloads[0].wrong, report.stalled, &report.leftover[..]), (0, false, &[][..]), "{line}");
    report
}

#[track_caller]
fn run(line: &str) -> Report {
    ending(line, Status::Ok)
}

#[track_caller]
fn time_ns(line: &str) -> f64 {
    run(line).time_ns as f64
}

/// Two groups, each of which has a switch of `tree:2x4` to itself.
const HALVES: &str = "[[group]]; name = 'left'; ranks = '0-3'; [[group]]; name = 'right'; ranks = '4-7'";

/// A scenario of these workloads, which are all-reduces unless they say otherwise. `; ` separates lines of TOML.
fn scenario_of(settings: &str, workloads: &[&str]) -> Scenario {
    let workloads = String::from_iter(workloads.iter().map(|keys| format!("[[workload]]; {keys}; ")));
    let text = format!("version = 1; collective = 'all-reduce'; {settings}; {workloads}");
    Scenario::from_toml(&text.replace("; ", "\n")).unwrap()
}

/// Runs a scenario file's text, however that ends.
#[track_caller]
fn run_toml(text: &str) -> Report {
    genz_lab::run(&Scenario::from_toml(text).unwrap()).unwrap()
}

/// Runs a GOAL file's text with the settings of `line`, however that ends.
#[track_caller]
fn run_goal(line: &str, text: &str) -> Report {
    let (file, mut scenario) = (tempfile::NamedTempFile::new().unwrap(), scenario(line));
    std::fs::write(&file, text).unwrap();
    scenario.workloads[0].goal = Some(file.path().into());
    genz_lab::run(&scenario).unwrap()
}

/// The nanoseconds that `bytes` take on a link. A collective packet and a message's both add 40 bytes to 256.
fn link_time_ns(bytes: u64, gbps: u32) -> f64 {
    bytes as f64 * (256.0 + 40.0) / 256.0 * 8.0 / f64::from(gbps)
}
