//! `genz plan`: all that someone else's node needs to take a place in a group.

use std::path::PathBuf;

use genz_lab::scenario::Driver;
use genz_runtime::{CheckedScenario, plan};

use super::flags::{Link, RunFlags};
use super::scenarios;
use crate::failure::{Failure, Status};
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// A collective, a scenario (.toml), a schedule (.goal) or a trace, as for `genz run`
    #[arg(default_value = "all-reduce")]
    what: PathBuf,
    /// Give the window and timers of a run on namespaces, and not of the simulator. Where the host's socket buffers
    /// are small a run narrows its window; give both the same --window to be sure
    #[arg(long, value_enum, ignore_case = true)]
    link: Option<Link>,
    #[command(flatten)]
    flags: RunFlags,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let mut scenario = scenarios::named(&args.what, &args.flags)?;
    scenario.driver = args.link.map_or(Driver::Sim, Driver::from);
    let checked = CheckedScenario::new(&scenario)?;
    let groups = checked.plans()?.iter().map(|(name, it)| plan::group(&checked.topology, Some(name), it)).collect();
    let plans = plan::document(scenario.mtu, scenario.packets_per_frame, groups);
    print(|out| writeln!(out, "{plans:#}")).map(|()| Status::Success)
}
