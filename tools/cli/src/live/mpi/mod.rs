//! `genz mpirun`: the user's own MPI, with its collectives on a fabric.
//!
//! `shim.c` is preloaded into every rank. It finds its endpoint, and leaves its counts, in the fabric's private folder.

mod launcher;
mod library;
pub mod rank;
mod recording;
mod summary;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use genz_fabric::driver::Stats;
use genz_lab::{Algorithm, Kind, Scenario, Span};
use genz_runtime::attach::{JobFabric, Machines};
use genz_schedule::algorithms;
use genz_trace::Files;
use serde::{Deserialize, Serialize};

use self::launcher::{Job, LaunchLine};
use self::library::{Library, Mpi};
use self::summary::Summary;
use crate::failure::{Failure, Status};
use crate::runs::Link;
use crate::runs::flags::FabricFlags;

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
    /// The kind of link
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    link: Link,
    /// What carries out collectives. Those that it does not offer go to the accelerators
    #[arg(long, default_value = "accelerator")]
    algorithm: Algorithm,
    /// The longest that a rank stays in one collective
    #[arg(long, value_name = "TIME", default_value = "1440min", value_parser = genz_fabric::units::parse_span)]
    timeout: Span,
    /// Also write the program's communication, and the computation between, as a trace for `genz sim`
    #[arg(long, value_name = "FOLDER")]
    record: Option<PathBuf>,
    /// Let the ranks be on other hosts, which reach the manager at this address of this one
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// The arguments of mpirun
    #[arg(last = true, required = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
    #[command(flatten)]
    fabric: FabricFlags,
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

pub fn run(args: Args) -> Result<Status, Failure> {
    let line = LaunchLine::parse(&args.arguments);
    let scenario = args.scenario(line.ranks(&args.mpirun))?;
    let mpi = Mpi::find(&args.mpirun, args.mpicc.as_deref())?;
    args.record.as_deref().map(Files::prepare).transpose()?;
    let (shim, mut launcher) = (args.shim(&mpi)?, Command::new(&mpi.mpirun));
    let Ended { status, fabric, stats, last_counts } = match args.listen {
        Some(address) => run_across(&scenario, &shim, &mut launcher, &line, address),
        None => run_here(&scenario, &shim, &mut launcher, &line),
    }?;

    let summary = Summary::read(fabric.folder(), last_counts);
    let recoveries: String =
        fabric.recoveries().iter().map(|recovery| format!("genz: recovered: {recovery}\n")).collect();
    let recorded = match &args.record {
        Some(folder) if status.success() => recording::save(fabric.folder(), folder),
        Some(_) => Ok("genz: a job that fails is not recorded\n".into()),
        None => Ok("genz: times here describe this machine; for a fabric's, use --record and then `genz sim`\n".into()),
    };
    let (driver, packets) = (scenario.driver, stats.total().packets);
    let ending = if status.success() { String::new() } else { format!("genz: mpirun failed ({status})\n") };
    // Standard output is the program's.
    let _ =
        write!(io::stderr(), "genz: {summary}genz: links carried {packets} packets, on {driver}\n{recoveries}{ending}");
    let _ = write!(io::stderr(), "{}", recorded?);
    Ok(if status.success() { Status::Success } else { Status::Failed })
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
) -> Result<Ended, Failure> {
    let mut machines = Machines::listen(address)?;
    let (address, secret) = machines.invitation();
    let prefix =
        [env::current_exe().map_err(Failure::run)?.into(), "rank".into(), address.to_string().into(), "--".into()];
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
        if self.timeout == Span::ZERO {
            return Err(Failure::usage("--timeout must be above zero"));
        }
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let mut scenario = Scenario::new(format!("star:{}", processes.unwrap_or(cores)));
        scenario.driver = self.link.into();
        self.fabric.apply(&mut scenario)?;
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
        let offers = |kind: &Kind| algorithms::offers(self.algorithm, *kind);
        let algorithm = |code| Kind::from_code(code).filter(offers).map_or(Algorithm::Accelerator, |_| self.algorithm);
        let algorithms = (0..=Kind::AllToAll.code()).map(|code| char::from(b'0' + algorithm(code).code())).collect();
        Ok(Shim { library: mpi.library(self.record.is_some())?, algorithms, timeout: self.timeout })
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
