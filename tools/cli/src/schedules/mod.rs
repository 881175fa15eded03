//! `genz schedule`: what an algorithm will do, without running it.

mod subject;
mod text;
mod trees;

use std::io::{self, Write};

use clap::Arg;
use genz_collective::Phase;
use genz_lab::{Algorithm, Kind, Skew};
use genz_schedule::goal;

use self::subject::{Subject, phases};
use crate::failure::{Failure, Status};
use crate::output::{print, print_json};
use crate::runs::flags::{Flags, OfRun, Set};
use crate::runs::scenarios;

/// Print an algorithm's trees and tables, or write its schedule as GOAL
///
/// With --late it prints the trees of each phase of a skewed reduction: those of the punctual ranks, then those
/// built around the late ones.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  genz schedule all-reduce --algorithm multitree --topology mesh:2x2
  genz schedule all-reduce --algorithm multitree --topology torus:4x4 --count 1M --late 5=1ms
  genz schedule broadcast --algorithm binomial --topology star:16 --goal > broadcast.goal")]
pub struct Args {
    /// The collective
    #[arg(default_value = "all-reduce", value_parser = genz_scenario::parse_collective)]
    collective: Kind,
    /// Write every rank's schedule as GOAL text, for `genz sim`, `genz run` or LogGOPSim
    #[arg(long, conflicts_with = "json")]
    goal: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Only this phase of a skewed reduction, from 1
    #[arg(long, value_name = "N")]
    phase: Option<usize>,
    #[command(flatten)]
    flags: Flags<OfSchedule>,
}

/// The settings of a run that its schedules depend on.
struct OfSchedule;

impl Set for OfSchedule {
    fn args() -> Vec<(&'static str, Arg)> {
        const KEYS: &str = "topology ranks placement seed accelerators type op root count algorithm tiles late skew \
                            late-trigger";
        OfRun::args().into_iter().filter(|(key, _)| KEYS.split(' ').any(|wanted| wanted == *key)).collect()
    }
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let mut scenario = scenarios::of_collective(args.collective.name().as_ref())?;
    args.flags.apply(&mut scenario)?;
    if args.flags.has("late") && !args.flags.has("skew") {
        scenario.workloads[0].skew = Skew::TwoPhase;
    }
    let subject = Subject::new(&scenario)?;
    let mut phases = phases(&scenario.workloads[0], &subject)?;
    if let Some(number) = args.phase {
        if !(1..=phases.len()).contains(&number) {
            return Err(Failure::usage(format_args!("--phase {number}: the phases are 1 to {}", phases.len())));
        }
        phases = vec![phases.swap_remove(number - 1)];
    }

    let describe = || phases.iter().map(|phase| trees::describe(&subject, phase.as_ref())).collect::<Vec<_>>();
    let printed = match &phases[..] {
        _ if args.json => print_json(&Whole::new(&subject, describe())),
        _ if !args.goal => print(|out| text::write(out, &subject, &describe())),
        _ if subject.params.algorithm == Algorithm::Accelerator => {
            Err(Failure::usage("accelerators run no schedule; choose a host algorithm with --algorithm"))
        }
        [phase] => print(|mut out| write_goal(&mut out, &subject, phase.as_ref())),
        _ => Err(Failure::usage("a GOAL file holds one phase; choose it with --phase")),
    };
    Status::Success.after(printed)
}

fn write_goal(out: &mut impl Write, subject: &Subject, phase: Option<&Phase>) -> io::Result<()> {
    goal::write_header(out, subject.plan.size())?;
    subject.schedules(phase).try_for_each(|(rank, schedule)| goal::write_rank(out, rank, &schedule))
}

/// What `--json` prints.
#[derive(serde::Serialize)]
struct Whole {
    version: u32,
    collective: Kind,
    algorithm: Algorithm,
    ranks: u32,
    phases: Vec<trees::Description>,
}

impl Whole {
    fn new(Subject { plan, params, .. }: &Subject, phases: Vec<trees::Description>) -> Self {
        Self { version: 1, collective: params.kind, algorithm: params.algorithm, ranks: plan.size(), phases }
    }
}
