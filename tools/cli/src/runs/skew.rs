//! `genz skew`: how long a barrier takes after its last member comes, for each member in turn as the last.

use std::path::Path;

use genz_lab::scenario::{Driver, Late};
use genz_lab::{Report, Scenario, Span, report};
use genz_runtime::setup;
use serde::Serialize;

use super::flags::{Link, RunFlags};
use super::{scenarios, show};
use crate::failure::{Failure, Status};
use crate::output::{print, print_json, table};

#[derive(clap::Args)]
pub struct Args {
    /// Measure on network namespaces joined by this, and not in the simulator
    #[arg(long, value_enum, ignore_case = true)]
    link: Option<Link>,
    /// How long each member is delayed. It must outlast the barrier
    #[arg(long, value_name = "TIME", default_value = "10ms")]
    by: genz_fabric::units::Duration,
    /// Of a larger group, delay only this many members, evenly spaced
    #[arg(long, value_name = "N", default_value = "256")]
    most: std::num::NonZeroUsize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: RunFlags,
}

#[derive(Serialize)]
struct Measurement {
    version: u32,
    driver: Driver,
    /// The longest `completion_ns` less the shortest.
    spread_ns: u64,
    ranks: Vec<Turn>,
}

/// The barrier with one member late. Times are means from that member's arrival.
#[derive(Serialize)]
struct Turn {
    rank: u32,
    node: String,
    /// Until it left the barrier itself.
    completion_ns: u64,
    /// Until everyone had.
    all_done_ns: u64,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let mut scenario = scenarios::named(Path::new("barrier"), &args.flags)?;
    scenario.driver = args.link.map_or(Driver::Sim, Driver::from);
    if args.link.is_some() && !args.flags.has("iterations") {
        scenario.workloads[0].iterations = 5;
    }
    let size = setup::placement(&scenario, &*setup::topology(&scenario)?)?.len();
    let turns = size.min(args.most.get());
    let ranks = (0..turns).map(|turn| measure(scenario.clone(), (turn * size / turns) as u32, args.by.0));
    let ranks = ranks.collect::<Result<Vec<_>, _>>()?;
    let times = || ranks.iter().map(|turn| turn.completion_ns);
    let (least, most) = (times().min().unwrap_or(0), times().max().unwrap_or(0));
    let measurement = Measurement { version: 1, driver: scenario.driver, spread_ns: most - least, ranks };
    if args.json {
        return print_json(&measurement).map(|()| Status::Success);
    }
    print(|out| {
        writeln!(
            out,
            "A barrier of {size} ranks ({}), with each of {turns} in turn {} late\n",
            scenario.driver, args.by.0
        )?;
        let row = |turn: &Turn| {
            vec![turn.rank.to_string(), turn.node.clone(), show::time(turn.completion_ns), show::time(turn.all_done_ns)]
        };
        table(out, 2, &["late rank", "node", "it left after", "all left after"], measurement.ranks.iter().map(row))?;
        writeln!(out, "\nspread: {}, from {} to {}", show::time(most - least), show::time(least), show::time(most))
    })?;
    Ok(Status::Success)
}

fn measure(mut scenario: Scenario, rank: u32, by: Span) -> Result<Turn, Failure> {
    scenario.workloads[0].late.push(Late::fixed(rank, by));
    let Report { status, errors, timeline, workloads, ranks, .. } = genz_lab::run(&scenario)?;
    if status != report::Status::Ok {
        return Err(Failure::run(format_args!("with rank {rank} late: {}", errors.join("; "))));
    }
    let stays = || timeline.iter().filter(|visit| visit.rank == rank).map(|visit| visit.done_ns - visit.entered_ns);
    let completion_ns = stays().sum::<u64>() / stays().count().max(1) as u64;
    let node = ranks[rank as usize].node.clone();
    Ok(Turn { rank, node, completion_ns, all_done_ns: workloads[0].after_last.mean_ns })
}
