//! The commands that run a scenario and say what came of it.

pub mod bench;
mod demo;
pub mod flags;
mod hardware;
mod logs;
mod plan;
pub mod scenarios;
pub mod show;
pub mod single;
mod skew;
mod vectors;
mod workload;

use genz_lab::scenario::Driver;

use self::flags::Link;
use crate::failure::{Failure, Status};

#[derive(clap::Subcommand)]
#[allow(clippy::large_enum_variant, reason = "one value exists, for the life of the process")]
pub enum Command {
    /// The first run: three switches, a late member, a comparison and a capture
    #[command(after_help = "Examples:\n  genz demo\n  genz demo --output /tmp/demo")]
    Demo(demo::Args),
    /// Run a collective, a scenario, a schedule or a trace on network namespaces
    ///
    /// Each endpoint and each switch is a process in its own namespace. The times describe this machine.
    #[command(after_help = "Examples:
  genz run all-reduce --topology tree:2x4 --count 1000 --capture run.pcapng
  genz run broadcast --link tap --root 3 --loss 1%
  genz run examples/groups.toml --json")]
    Run {
        /// What joins the namespaces
        #[arg(long, value_enum, ignore_case = true, default_value_t)]
        link: Link,
        #[command(flatten)]
        args: single::Args,
    },
    /// Run a collective, a scenario, a schedule or a trace in virtual time
    ///
    /// The times predict a fabric, and one seed gives one run, to the byte.
    #[command(after_help = "Examples:
  genz sim all-reduce --topology tree:4x8 --count 1M
  genz sim all-reduce --algorithm ring --late 3=2ms --skew two-phase --report run.html
  genz sim examples/regroup.toml")]
    Sim(single::Args),
    Bench(bench::Args),
    Workload(workload::Args),
    /// Measure a barrier's skew: delay each member in turn, and time the barrier from its arrival
    #[command(after_help = "Examples:
  genz skew --topology tree:4x4 --algorithm dissemination
  genz skew --topology tree:2x4 --link veth --iterations 20")]
    Skew(skew::Args),
    /// Print the groups' plans as JSON: ids, MACs, contexts, trees, slots and timers
    #[command(after_help = "Examples:\n  genz plan --topology tree:2x4\n  genz plan examples/groups.toml --link veth")]
    Plan(plan::Args),
    Vectors(vectors::Args),
    /// List the presets of --hardware, or print one as a scenario file to copy
    #[command(after_help = "Examples:\n  genz hardware\n  genz hardware h100-nvswitch > mine.toml")]
    Hardware(hardware::Args),
}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {
        Command::Demo(args) => demo::run(&args),
        Command::Run { link, args } => single::run(link.into(), &args),
        Command::Sim(args) => single::run(Driver::Sim, &args),
        Command::Bench(args) => bench::run(&args),
        Command::Workload(args) => workload::run(&args),
        Command::Skew(args) => skew::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Vectors(args) => vectors::run(&args),
        Command::Hardware(args) => hardware::run(&args),
    }
}
