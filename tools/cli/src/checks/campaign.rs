//! `genz campaign`: seeded scenarios with faults, judged from outside.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::PathBuf;

use genz_check::campaign::{self, CheckResult, Defect, Findings, Subject};
use genz_lab::Scenario;
use genz_lab::cosim::Cosim;
use indicatif::ProgressBar;

use super::coverage;
use crate::failure::{Failure, Status};
use crate::output::{print, print_json, quoted};

/// Run seeded scenarios with faults in the simulator, and check every promise of the protocol
#[derive(clap::Args)]
#[command(after_help = "Examples:
  genz campaign --seeds 10000
  genz campaign --seed 1234 --seeds 1
  genz campaign --seed 1234 --scenario > case.toml && genz sim case.toml --capture case.pcapng
  genz campaign --plant floats-on-arrival")]
pub struct Campaign {
    /// The first seed
    #[arg(long, default_value_t = 0, value_parser = genz_fabric::units::parse_count)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1000, value_parser = genz_fabric::units::parse_count)]
    seeds: u64,
    /// Plant a bug in the accelerators, to see that it is caught
    #[arg(long, value_enum, ignore_case = true)]
    plant: Option<Plant>,
    /// Have a shell command play an accelerator or a member, in scenarios that keep within its offer. Repeatable
    #[arg(long, value_name = "NODE=COMMAND")]
    cosim: Vec<Cosim>,
    /// Add the paths that the seeds reach to this file, for `genz coverage`
    #[arg(long, value_name = "FILE", conflicts_with = "scenario")]
    coverage: Option<PathBuf>,
    /// Print the first seed's scenario file; if it fails, cut down to what the failure needs
    #[arg(long, conflicts_with = "json")]
    scenario: bool,
    /// Threads to use [default: one for each core]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Plant {
    /// A repeated request is combined again
    NoDuplicateCheck,
    /// Floats are added as they arrive, not in tree order
    FloatsOnArrival,
    /// After a recovery, a packet of the old epoch is accepted
    OldEpoch,
}

#[derive(serde::Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    findings: &'a Findings,
}

/// Failures that are printed in full.
const SHOWN: usize = 20;

impl Campaign {
    pub fn run(self) -> Result<Status, Failure> {
        let mut subject = Subject::with_cosims(self.cosim.clone())?;
        (subject.defect, subject.watches_packets) = (self.defect(), self.coverage.is_some());
        let first = subject.scenario(self.seed)?;
        if self.scenario {
            return print_scenario(first, &subject);
        }
        let end = self.seed.checked_add(self.seeds).filter(|_| self.seeds > 0);
        let end = end.ok_or_else(|| Failure::usage("--seeds must be at least 1, and the last seed below 2^64"))?;
        coverage::prepare(self.coverage.as_deref())?;
        let jobs = self.jobs.and_then(|jobs| NonZero::new(jobs.into())).or(std::thread::available_parallelism().ok());
        let (bar, mut failures) = (ProgressBar::new(self.seeds), 0);
        let progress = |seed, result: &CheckResult| {
            bar.inc(1);
            let Some(violation) = result.violation.as_ref().filter(|_| failures < SHOWN && !self.json) else { return };
            failures += 1;
            // An error here shows again when the summary is written.
            _ = bar
                .suspend(|| writeln!(io::stdout(), "seed {seed} breaks {violation}\n  replay: {}", self.replay(seed)));
        };
        let findings = campaign::run(self.seed..end, &subject, jobs.unwrap_or(NonZero::<usize>::MIN), progress);
        bar.finish_and_clear();
        self.coverage.iter().try_for_each(|file| findings.coverage().add_to(file))?;
        let printed = if self.json {
            print_json(&Versioned { version: 1, findings: &findings })
        } else {
            print(|out| summarise(out, &findings))
        };
        Status::of(findings.failures.is_empty()).after(printed)
    }

    fn defect(&self) -> Option<Defect> {
        self.plant.map(|plant| match plant {
            Plant::NoDuplicateCheck => Defect::NoDuplicateCheck,
            Plant::FloatsOnArrival => Defect::FloatsOnArrival,
            Plant::OldEpoch => Defect::OldEpoch,
        })
    }

    fn replay(&self, seed: u64) -> String {
        let plant = self.plant.as_ref().and_then(clap::ValueEnum::to_possible_value);
        let plant = plant.map_or(String::new(), |plant| format!(" --plant {}", plant.get_name()));
        let cosims = self.cosim.iter().map(|cosim| format!(" --cosim {}", quoted(&cosim.to_string())));
        format!("genz campaign --seed {seed} --seeds 1{plant}{}", String::from_iter(cosims))
    }
}

fn print_scenario(mut scenario: Scenario, subject: &Subject) -> Result<Status, Failure> {
    let mut comment = String::new();
    if let Some(violation) = campaign::check(&scenario, subject).violation {
        let (smaller, violation) = campaign::shrink(scenario, subject, violation);
        (scenario, comment) = (smaller, format!("# Breaks {}\n", violation.to_string().replace('\n', " ")));
    }
    print(|out| write!(out, "{comment}{}", scenario.to_toml())).map(|()| Status::Success)
}

fn summarise(out: &mut dyn Write, Findings { seeds, ends, paths, failures }: &Findings) -> io::Result<()> {
    writeln!(out, "Seeds that reached each path:")?;
    paths.iter().try_for_each(|(path, count)| writeln!(out, "{count:>9}  {path}"))?;
    let failed = failures.len();
    writeln!(
        out,
        "Seeds run in the simulator: {seeds}. Ends of collectives checked: {ends}. Seeds that failed: {failed}."
    )
}
