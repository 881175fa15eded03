//! `genz mpirun`: the user's own MPI, with its collectives on a fabric.
//!
//! `shim.c` is preloaded into every rank. It finds its endpoint, and leaves its counts, in the fabric's private folder.

mod launcher;
mod library;
pub mod rank;
mod shim;
mod summary;

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use genz_fabric::driver::Stats;
use genz_lab::{Scenario, Span};
use genz_runtime::attach::{JobFabric, Machines};

use self::launcher::LaunchLine;
use self::library::Mpi;
use self::shim::Shim;
use self::summary::Summary;
use super::job::{JobArgs, parse_timeout};
use super::process::Job;
use crate::failure::{Failure, Status};
use crate::invocation::Invocation;

/// Run an unmodified MPI program with its collectives on the fabric
///
/// Starts a fabric on namespaces and runs your own mpirun, preloading a shim that takes over its barriers, broadcasts,
/// scatters, gathers, all-to-alls and reductions, blocking or not. Everything else goes to the real MPI. Without
/// --topology, the fabric is a star with an endpoint for each rank.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  genz mpirun --topology tree:2x2 --capture mpi.pcapng -- -np 4 ./solver\n  \
    genz mpirun --mpirun mpirun.mpich --algorithm ring -- -n 8 ./solver\n  \
    genz mpirun --listen alpha -- -H alpha:4,beta:4 ./solver\n  \
    genz mpirun --record trace -- -np 4 ./solver && genz sim trace --rate 400Gb/s")]
pub struct Args {
    /// The launcher to run
    #[arg(long, value_name = "PROGRAM", default_value = "mpirun")]
    mpirun: PathBuf,
    /// The compiler for the shim [default: the one that goes with the launcher]
    #[arg(long, value_name = "PROGRAM")]
    mpicc: Option<PathBuf>,
    /// The longest that a rank stays in one collective
    #[arg(long, value_name = "TIME", default_value = "1440min", value_parser = parse_timeout)]
    timeout: Span,
    /// Let the ranks be on other machines, which reach the manager at this address of this one
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// The arguments of mpirun
    #[arg(last = true, required = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
    #[command(flatten)]
    job: JobArgs,
}

/// A job that has ended, and its fabric, which has too.
struct Ended {
    status: ExitStatus,
    fabric: JobFabric,
    stats: Stats,
    last_counts: Vec<u64>,
}

pub fn run(args: &Args, invocation: &Invocation) -> Result<Status, Failure> {
    let line = LaunchLine::parse(&args.arguments);
    let scenario = match line.ranks(&args.mpirun) {
        Err(why) if args.listen.is_some() => {
            return Err(Failure::usage(format_args!("--listen cannot count the ranks: {why}")));
        }
        ranks => args.scenario(ranks.ok())?,
    };
    let mpi = Mpi::find(&args.mpirun, args.mpicc.as_deref())?;
    args.job.prepare()?;
    let shim = Shim::new(mpi.library(args.job.record.is_some())?, args.job.algorithm, args.timeout);
    let mut launcher = Command::new(&mpi.mpirun);
    let Ended { status, fabric, stats, last_counts } = match args.listen {
        Some(address) => run_across(&scenario, &shim, &mut launcher, &line, address, &invocation.program),
        None => run_here(&scenario, &shim, &mut launcher, &line),
    }?;

    let summary = format!("genz: {}", Summary::read(fabric.folder(), last_counts));
    let failure = (!status.success()).then(|| format!("mpirun failed ({status})"));
    args.job.conclude(&fabric, &stats, "mpi", &summary, failure.as_slice())
}

/// The launcher and all that it starts get the shim, so it may be a script that starts many jobs.
fn run_here(scenario: &Scenario, shim: &Shim, launcher: &mut Command, line: &LaunchLine) -> Result<Ended, Failure> {
    let mut fabric = JobFabric::open(scenario)?;
    let library = shim.install(fabric.folder(), (0..).zip(&fabric.sockets()), launcher).map_err(Failure::run)?;
    let mut job = start(launcher.args(line.preloading(&library)))?;
    let served = fabric.serve(|| job.is_over()).inspect_err(|_| job.hurry());
    let status = job.wait().map_err(Failure::run)?;
    let (stats, last_counts) = served.and_then(|()| fabric.close())?;
    Ok(Ended { status, fabric, stats, last_counts })
}

/// The launcher starts `genz rank` in the place of each rank, and those start the fabric where they find themselves.
fn run_across(
    scenario: &Scenario,
    shim: &Shim,
    launcher: &mut Command,
    line: &LaunchLine,
    address: SocketAddr,
    genz: &[OsString],
) -> Result<Ended, Failure> {
    let mut machines = Machines::listen(address)?;
    let (address, secret) = machines.invitation();
    let prefix = [genz, &["rank".into(), address.to_string().into(), "--".into()]].concat();
    let arguments = line.with_commands(|command| [&prefix, command].concat());
    let arguments = arguments.ok_or_else(|| Failure::usage(format_args!("--listen: {}", launcher::NO_PROGRAM)))?;
    let mut job = start(launcher.args(arguments).env(rank::SECRET_VARIABLE, secret))?;
    let closed = JobFabric::across(scenario, &mut machines, || job.is_over()).and_then(|mut fabric| {
        machines.start_ranks(shim, fabric.folder())?;
        fabric.serve(|| machines.have_ended() || job.is_over())?;
        Ok((fabric.close()?, fabric))
    });
    drop(machines);
    // A rank that fails takes its machine's nodes along, and the launcher then says why.
    let closed = closed.inspect_err(|_| job.hurry());
    let status = job.wait().map_err(Failure::run)?;
    let ((stats, last_counts), fabric) = closed?;
    Ok(Ended { status, fabric, stats, last_counts })
}

fn start(launcher: &mut Command) -> Result<Job, Failure> {
    Job::start(launcher)
        .map_err(|cause| Failure::run(format_args!("cannot start {}: {cause}", launcher.get_program().display())))
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let has_port = text.contains(':') && text.parse::<IpAddr>().is_err();
    let found = if has_port { text.to_socket_addrs() } else { (text, 0).to_socket_addrs() };
    // A machine's own name often stands for a loopback address too.
    let best = found.map_err(|cause| cause.to_string())?.min_by_key(|it| (it.ip().is_loopback(), it.is_ipv6()));
    best.ok_or_else(|| "it has no address".into())
}

impl Args {
    fn scenario(&self, processes: Option<u32>) -> Result<Scenario, Failure> {
        let mut scenario = self.job.scenario(processes)?;
        let topology = genz_runtime::setup::topology(&scenario)?;
        let ranks = genz_runtime::setup::placement(&scenario, &topology)?.len();
        if let Some(processes) = processes.filter(|&processes| processes as usize > ranks) {
            return Err(Failure::usage(format_args!(
                "mpirun is to start {processes} ranks, and the fabric has endpoints for {ranks}; give a larger --topology"
            )));
        }
        // Across machines, the manager waits for every rank that the fabric has.
        scenario.ranks = if self.listen.is_some() { processes } else { scenario.ranks.or(processes) };
        Ok(scenario)
    }
}
