//! `genz mpirun`: the user's own MPI, with its collectives on a fabric.
//!
//! `shim.c` is preloaded into every rank. It finds its endpoint, and leaves its counts, in the fabric's private folder.

mod launcher;
mod library;
pub mod rank;
mod summary;

use std::env;
use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use genz_fabric::driver::Stats;
use genz_lab::{Algorithm, Kind, Scenario, Span};
use genz_runtime::attach::{JobFabric, Machines};
use genz_schedule::algorithms;
use serde::{Deserialize, Serialize};

use self::launcher::LaunchLine;
use self::library::{Library, Mpi};
use self::summary::Summary;
use super::job::{Job, JobArgs, parse_timeout};
use crate::Invocation;
use crate::failure::{Failure, Status};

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
    /// Let the ranks be on other hosts, which reach the manager at this address of this one
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// The arguments of mpirun
    #[arg(last = true, required = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
    #[command(flatten)]
    job: JobArgs,
}

/// What each rank is started with.
#[derive(Serialize, Deserialize)]
struct Shim {
    library: Library,
    /// The algorithm of each kind of collective, as a character counted from '0'.
    algorithms: String,
    timeout: Span,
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
    let scenario = args.scenario(line.ranks(&args.mpirun))?;
    let mpi = Mpi::find(&args.mpirun, args.mpicc.as_deref())?;
    args.job.prepare()?;
    let (shim, mut launcher) = (args.shim(&mpi)?, Command::new(&mpi.mpirun));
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
    let arguments = line.with_commands(|command| [&prefix, command].concat()).filter(|_| scenario.ranks.is_some());
    let arguments = arguments
        .ok_or_else(|| Failure::usage("--listen needs the launcher's arguments to name a program, and its ranks"))?;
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
    // A host's own name often stands for a loopback address too.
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

    fn shim(&self, mpi: &Mpi) -> Result<Shim, Failure> {
        let offers = |kind: &Kind| algorithms::offers(self.job.algorithm, *kind);
        let algorithm =
            |code| Kind::from_code(code).filter(offers).map_or(Algorithm::Accelerator, |_| self.job.algorithm);
        let algorithms = (0..=Kind::AllToAll.code()).map(|code| char::from(b'0' + algorithm(code).code())).collect();
        Ok(Shim { library: mpi.library(self.job.record.is_some())?, algorithms, timeout: self.timeout })
    }
}

impl Shim {
    /// Puts the library and these ranks' sockets in a private folder, and has the command use them. Gives the library's path.
    fn install<'a>(
        &self,
        folder: &Path,
        sockets: impl IntoIterator<Item = (u32, &'a PathBuf)>,
        command: &mut Command,
    ) -> io::Result<PathBuf> {
        sockets.into_iter().try_for_each(|(rank, socket)| symlink(socket, folder.join(format!("rank-{rank}"))))?;
        let library = folder.join("shim.so");
        self.library.save(&library)?;
        // AddressSanitizer would refuse to be loaded after any other library.
        for (name, first) in
            [("LD_PRELOAD", library.as_os_str()), ("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref())]
        {
            let others = env::var_os(name).into_iter().flat_map(|others| [":".into(), others]);
            command.env(name, OsString::from_iter([first.to_owned()].into_iter().chain(others)));
        }
        command.env("GENZ_MPI_FOLDER", folder).env("GENZ_MPI_ALGORITHMS", &self.algorithms);
        command.env("GENZ_MPI_TIMEOUT_NS", self.timeout.as_ns().max(1).to_string());
        Ok(library)
    }
}
