//! `genz mpirun`: the user's own MPI, with its collectives on a fabric.
//!
//! `shim.c` is preloaded into every rank. It finds its endpoint, and leaves its counts, in the fabric's private folder.

mod library;
mod recording;
mod summary;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use genz_lab::{Algorithm, Kind, Scenario, Span};
use genz_runtime::attach::JobFabric;
use genz_schedule::algorithms;
use genz_trace::Files;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use self::library::Mpi;
use self::summary::Summary;
use crate::failure::{Failure, Status};
use crate::runs::Link;
use crate::runs::flags::FabricFlags;

/// How long `mpirun` gets to act on a Ctrl-C of its own before it is sent a signal: Open MPI takes a second one to
/// mean that it should not clean up.
const INTERRUPT_GRACE: Duration = Duration::from_secs(2);

/// Run an unmodified MPI program with its collectives on the fabric
///
/// Starts a fabric on namespaces and runs your own mpirun, preloading a shim that takes over Barrier, Bcast, Scatter,
/// Gather, Allgather, Reduce, Allreduce, Reduce_scatter_block and Alltoall. Everything else goes to the real MPI.
/// Without --topology, the fabric is a star with as many endpoints as -np asks for.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  genz mpirun --topology tree:2x2 --capture mpi.pcapng -- -np 4 ./solver\n  \
    genz mpirun --mpirun mpirun.mpich --algorithm ring -- -n 8 ./solver\n  \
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
    /// The arguments of mpirun
    #[arg(last = true, required = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
    #[command(flatten)]
    fabric: FabricFlags,
}

pub fn run(args: Args) -> Result<Status, Failure> {
    let scenario = args.scenario()?;
    let mpi = Mpi::find(&args.mpirun, args.mpicc.as_deref())?;
    args.record.as_deref().map(Files::prepare).transpose()?;
    let library = mpi.library(args.record.is_some())?;
    let mut fabric = JobFabric::open(&scenario)?;
    let cannot_start = |cause| Failure::run(format_args!("cannot start {}: {cause}", mpi.mpirun.display()));
    let mut job = args.command(&mpi, &library.path, &fabric).and_then(Job::start).map_err(cannot_start)?;

    let served = fabric.serve(|| job.is_over());
    let status = job.end().map_err(Failure::run)?;
    served?;
    let mut summary = Summary::read(fabric.folder());
    let recoveries: String =
        fabric.recoveries().iter().map(|recovery| format!("genz: recovered: {recovery}\n")).collect();
    let recorded = match &args.record {
        Some(folder) if status.success() => recording::save(fabric.folder(), folder),
        Some(_) => Ok("genz: a job that fails is not recorded\n".into()),
        None => Ok("genz: times here describe this machine; for a fabric's, use --record and then `genz sim`\n".into()),
    };
    let stats;
    (stats, summary.last_counts) = fabric.close()?;

    let (driver, packets) = (scenario.driver, stats.total().packets);
    let ending = if status.success() { String::new() } else { format!("genz: mpirun failed ({status})\n") };
    // Standard output is the program's.
    let _ =
        write!(io::stderr(), "genz: {summary}genz: links carried {packets} packets, on {driver}\n{recoveries}{ending}");
    let _ = write!(io::stderr(), "{}", recorded?);
    Ok(if status.success() { Status::Success } else { Status::Failed })
}

impl Args {
    fn scenario(&self) -> Result<Scenario, Failure> {
        if self.timeout == Span::ZERO {
            return Err(Failure::usage("--timeout must be above zero"));
        }
        let processes = processes(&self.arguments);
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
        scenario.ranks = scenario.ranks.or(processes);
        Ok(scenario)
    }

    fn command(&self, mpi: &Mpi, library: &Path, fabric: &JobFabric) -> io::Result<Command> {
        let folder = fabric.folder();
        for (rank, socket) in fabric.sockets().iter().enumerate() {
            symlink(socket, folder.join(format!("rank-{rank}")))?;
        }
        // LD_PRELOAD cannot hold a path with a space or a colon, which the cache's may have.
        let mut preload = folder.join("shim.so").into_os_string();
        symlink(library, &preload)?;
        if let Some(others) = std::env::var_os("LD_PRELOAD") {
            preload.extend([":".into(), others]);
        }
        let offers = |kind: &Kind| algorithms::offers(self.algorithm, *kind);
        let algorithm = |code| Kind::from_code(code).filter(offers).map_or(Algorithm::Accelerator, |_| self.algorithm);
        // One character for each kind of collective, counted from '0'.
        let digits: String =
            (0..=Kind::AllToAll.code()).map(|code| char::from(b'0' + algorithm(code).code())).collect();
        let mut command = Command::new(&mpi.mpirun);
        command.args(&self.arguments).env("LD_PRELOAD", preload).env("GENZ_MPI_FOLDER", folder);
        command.env("GENZ_MPI_ALGORITHMS", digits).env("GENZ_MPI_TIMEOUT_NS", self.timeout.as_ns().max(1).to_string());
        Ok(command)
    }
}

/// How many ranks the arguments ask for, if each of their programs has a count.
fn processes(arguments: &[OsString]) -> Option<u32> {
    let of_one_program = |words: &[OsString]| {
        let is_flag = |word: &OsString| ["-n", "-np", "--n", "--np"].iter().any(|flag| word == flag);
        let before_program = words.iter().enumerate().take_while(|&(index, word)| {
            // No flag of mpirun takes more than two values, so a third plain word is past the program's name.
            let is_plain = |word: &OsString| !word.as_encoded_bytes().starts_with(b"-");
            !(is_plain(word) && (index == 0 || (index >= 2 && words[index - 2..index].iter().all(is_plain))))
        });
        let flag = before_program.map(|(_, word)| word).position(is_flag)?;
        words.get(flag + 1)?.to_str()?.parse::<u32>().ok().filter(|&count| count > 0)
    };
    arguments.split(|word| word == ":").try_fold(0u32, |total, words| total.checked_add(of_one_program(words)?))
}

/// The running `mpirun`. While it runs, signals that would end this process end it instead, so that the fabric is
/// still taken down in order.
struct Job {
    child: Child,
    is_interrupted: Arc<AtomicBool>,
    terminate_at: Option<Instant>,
}

impl Job {
    fn start(mut command: Command) -> io::Result<Self> {
        let is_interrupted = Arc::new(AtomicBool::new(false));
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            signal_hook::flag::register(signal as i32, Arc::clone(&is_interrupted))?;
        }
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        Ok(Self { child: command.spawn()?, is_interrupted, terminate_at: None })
    }

    fn is_over(&mut self) -> bool {
        if self.is_interrupted.swap(false, Ordering::Relaxed) {
            self.terminate_at.get_or_insert(Instant::now() + INTERRUPT_GRACE);
        }
        self.terminate_at.is_some_and(|at| at <= Instant::now()) || !matches!(self.child.try_wait(), Ok(None))
    }

    fn end(mut self) -> io::Result<ExitStatus> {
        if self.child.try_wait()?.is_none() {
            kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM)?;
        }
        self.child.wait()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_counted_from_mpirun_s_arguments_and_not_the_program_s() {
        let count = |line: &str| processes(&line.split(' ').map(OsString::from).collect::<Vec<_>>());
        assert_eq!(count("--mca btl tcp,self -np 4 ./a -n 100"), Some(4));
        assert_eq!(count("-n 2 ./a : -np 3 ./b"), Some(5));
        assert_eq!(count("./a -n 100"), None);
        assert_eq!(count("--mca btl self ./a -n 100"), None);
        assert_eq!(count("-np four ./a"), None);
    }
}
