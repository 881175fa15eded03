//! `genz demo`: a real run on three switches, then what accelerators and `two-phase` gain there in virtual time.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use genz_lab::scenario::{Driver, Late, Workload};
use genz_lab::{Algorithm, DataType, Error, Kind, Report, Scenario, Skew, Span, report};
use genz_runtime::{RunOptions, setup};

use super::show;
use crate::analysis::{PictureFlags, pictures};
use crate::failure::{Failure, Status};
use crate::output::{print, quoted, table};

const LATE_RANK: u32 = 7;

const PICTURE: &str = "\
Three switches, each with an accelerator and three members:

       a0            a1            a2
       s0 ---------- s1 ---------- s2
    e0 e1 e2      e3 e4 e5      e6 e7 e8

Rank 0 broadcasts. Then all sum a vector, and rank 7 comes 20 ms late.
";

#[derive(clap::Args)]
pub struct Args {
    /// The folder for genz-demo.pcapng and genz-demo.html [default: the working directory]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let folder = args.output.clone().unwrap_or_default();
    let made = std::fs::create_dir_all(&folder);
    made.map_err(|error| Failure::usage(format_args!("cannot make {}: {error}", folder.display())))?;
    let (capture, page) = (folder.join("genz-demo.pcapng"), folder.join("genz-demo.html"));
    let pictures = PictureFlags { report: Some(page.clone()), ..PictureFlags::default() };
    pictures.check()?;

    print(|out| writeln!(out, "{PICTURE}"))?;
    let first = first_run(&capture)?;
    print(|out| show::report(out, &first))?;

    let compared = [
        ("the best host algorithm", compared(Algorithm::Best, None)?),
        ("accelerators", compared(Algorithm::Accelerator, None)?),
        ("the best, one late, wait", compared(Algorithm::Best, Some(Skew::Wait))?),
        ("ring, one late, two-phase", compared(Algorithm::Ring, Some(Skew::TwoPhase))?),
    ];
    let runs: Vec<_> = compared.iter().map(|(label, report)| (*label, report)).collect();
    let topology = setup::topology(&fabric())?;
    pictures.write(|| pictures::of_runs(&topology, &runs))?;
    print(|out| comparison(out, &runs).and_then(|()| next_steps(out, &capture, &page)))?;
    let all_ok = runs.iter().map(|&(_, run)| run).chain([&first]).all(|run| run.status == report::Status::Ok);
    Ok(Status::of(all_ok))
}

fn fabric() -> Scenario {
    let endpoints: Vec<_> = (0..9).map(|index| format!("e{index}")).collect();
    let edges = (0..9).map(|index| format!(r#"{{ ends = ["e{index}", "s{}"] }}"#, index / 3));
    let trunks = (0..2).map(|index| format!(r#"{{ ends = ["s{index}", "s{}"] }}"#, index + 1));
    let links = edges.chain(trunks).collect::<Vec<_>>().join(", ");
    Scenario::new(format!("switches = [\"s0\", \"s1\", \"s2\"]\nendpoints = {endpoints:?}\nlinks = [{links}]\n"))
}

/// On namespaces, or in the simulator where the machine forbids them.
fn first_run(capture: &Path) -> Result<Report, Failure> {
    let [broadcast, mut sum] = [Kind::Broadcast, Kind::AllReduce].map(|kind| {
        let mut workload = Workload::new(kind);
        (workload.data_type, workload.count) = (DataType::F32, 256);
        workload
    });
    sum.late.push(Late::fixed(LATE_RANK, Span::from_ms(20)));
    let mut scenario = fabric().with(broadcast).with(sum);
    (scenario.driver, scenario.capture) = (Driver::Veth, Some(capture.into()));
    match genz_lab::run(&scenario) {
        Err(Error::Host(why)) => print(|out| writeln!(out, "{why}\nSo this demo is using the simulator.\n"))?,
        other => return Ok(other?),
    }
    scenario.driver = Driver::Sim;
    Ok(genz_lab::run(&scenario)?)
}

/// A 1 MiB all-reduce in the simulator. With a skew mode, one rank is late.
fn compared(algorithm: Algorithm, skew: Option<Skew>) -> Result<Report, Error> {
    let mut workload = Workload::new(Kind::AllReduce);
    (workload.count, workload.algorithm, workload.skew) = (1 << 18, algorithm, skew.unwrap_or_default());
    workload.late.extend(skew.map(|_| Late::fixed(LATE_RANK, Span::from_us(500))));
    genz_lab::run_with(&fabric().with(workload), RunOptions { draws: true, ..RunOptions::default() })
}

fn comparison(out: &mut dyn Write, runs: &[(&str, &Report)]) -> io::Result<()> {
    writeln!(out, "\nThe same fabric in the simulator, at 100 Gb/s: a 1 MiB all-reduce.")?;
    writeln!(out, "Where one is late, rank {LATE_RANK} comes after 500 µs.\n")?;
    let after_last = |run: &Report| run.workloads[0].after_last.mean_ns;
    let row = |(index, &(label, run)): (usize, &(&str, &Report))| {
        let partial = run.workloads[0].to_partial.map_or("-".into(), |summary| show::time(summary.mean_ns));
        // Each odd row is measured against the one above it.
        let gain = after_last(runs[index & !1].1) as f64 / after_last(run) as f64;
        let gain = if index % 2 == 1 { format!("{gain:.2}x") } else { String::new() };
        vec![label.into(), run.status.to_string(), partial, show::time(run.time_ns), show::time(after_last(run)), gain]
    };
    let header = ["", "status", "partial result", "exact result", "after the last arrival", "gain"];
    table(out, 2, &header, runs.iter().enumerate().map(row))
}

fn next_steps(out: &mut dyn Write, capture: &Path, page: &Path) -> io::Result<()> {
    writeln!(
        out,
        "\nWrote the first run's packets to {}, and the comparison to {}.",
        capture.display(),
        page.display()
    )?;
    let path = capture.to_string_lossy();
    let safe = path.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    let path = if safe { path.into_owned() } else { quoted(&path) };
    writeln!(out, "\nNext, try:\n  genz explain {path}\n  genz decode {path}")?;
    writeln!(out, "  genz sim all-reduce --topology clos:32x16x8 --count 16K --late 3=1ms --skew two-phase")?;
    writeln!(out, "  genz bench all-reduce --topology star:16")
}
