//! What `genz mpirun` and `genz launch` share: their flags, their running processes, and what they say at the end.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use genz_fabric::driver::Stats;
use genz_lab::scenario::Driver;
use genz_lab::{Algorithm, Scenario, Span};
use genz_runtime::attach::JobFabric;
use genz_trace::Files;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::recording;
use crate::failure::{Failure, Status};
use crate::runs::Link;
use crate::runs::flags::FabricFlags;

/// How long a launcher gets to act on a Ctrl-C or a failure by itself before it is sent a signal: Open MPI takes a second
/// one to mean that it should not clean up.
const GRACE: Duration = Duration::from_secs(2);

const POLL: Duration = Duration::from_millis(20);

/// The flags of a fabric that exists for one job.
#[derive(clap::Args)]
pub struct JobArgs {
    /// The kind of link
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    link: Link,
    /// What carries out collectives. Those that it does not offer go to the accelerators
    #[arg(long, default_value = "accelerator")]
    pub algorithm: Algorithm,
    /// Also write the program's communication, and the computation between, as a trace for `genz sim`
    #[arg(long, value_name = "FOLDER")]
    pub record: Option<PathBuf>,
    #[command(flatten)]
    fabric: FabricFlags,
}

impl JobArgs {
    /// Unless the flags give a topology, a star of `processes`, of `--ranks` or of the cores.
    pub fn scenario(&self, processes: Option<u32>) -> Result<Scenario, Failure> {
        let mut scenario = Scenario::default();
        scenario.driver = self.link.into();
        self.fabric.apply(&mut scenario)?;
        if !self.fabric.has("topology") {
            let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
            scenario.topology = format!("star:{}", processes.or(scenario.ranks).unwrap_or_else(cores));
        }
        Ok(scenario)
    }

    /// Refuses a folder that cannot take the recording, before the job has run for nothing.
    pub fn prepare(&self) -> Result<(), Failure> {
        Ok(self.record.as_deref().map_or(Ok(()), Files::prepare)?)
    }

    /// Saves the recording under `name`, and says how the job went, after the command's own `summary`.
    pub fn conclude(
        &self,
        fabric: &JobFabric,
        stats: &Stats,
        name: &str,
        summary: &str,
        failures: &[String],
    ) -> Result<Status, Failure> {
        let recorded = match &self.record {
            Some(folder) if failures.is_empty() => recording::save(fabric.folder(), folder, name),
            Some(_) => Ok("genz: a job that fails is not recorded\n".into()),
            None => {
                Ok("genz: times here describe this machine; for a fabric's, use --record and then `genz sim`\n".into())
            }
        };
        let carried = format!("links carried {} packets, on {}", stats.total().packets, Driver::from(self.link));
        let recoveries = fabric.recoveries().into_iter().map(|recovery| format!("recovered: {recovery}"));
        let lines = [carried].into_iter().chain(recoveries).chain(failures.iter().cloned());
        // Standard output is the program's.
        let _ = write!(io::stderr(), "{summary}{}", String::from_iter(lines.map(|line| format!("genz: {line}\n"))));
        let _ = write!(io::stderr(), "{}", recorded?);
        Ok(Status::of(failures.is_empty()))
    }
}

pub fn parse_timeout(text: &str) -> Result<Span, String> {
    let span = genz_fabric::units::parse_span(text).map_err(|error| error.to_string())?;
    if span == Span::ZERO { Err("--timeout must be above zero".into()) } else { Ok(span) }
}

/// A line on who kept the others waiting, from how many of `what` each rank was the last to enter.
pub fn most_often_last(last_counts: &[u64], what: &str) -> Option<String> {
    let (rank, count) = last_counts.iter().enumerate().rev().max_by_key(|&(_, count)| count)?;
    let all: u64 = last_counts.iter().sum();
    (all > 0).then(|| format!("rank {rank} was most often last: in {count} of {all} {what}\n"))
}

/// A running launcher, or a rank's program. While it runs, signals that would end this process end it instead, so that the
/// fabric is still taken down in order.
pub struct Job {
    child: Child,
    is_interrupted: Arc<AtomicBool>,
    terminate_at: Option<Instant>,
}

impl Job {
    pub fn start(command: &mut Command) -> io::Result<Self> {
        let is_interrupted = Arc::new(AtomicBool::new(false));
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            signal_hook::flag::register(signal as i32, Arc::clone(&is_interrupted))?;
        }
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        Ok(Self { child: command.spawn()?, is_interrupted, terminate_at: None })
    }

    /// Starts it in a session of its own, which Ctrl-C does not reach.
    pub fn start_leader(command: &mut Command) -> io::Result<Self> {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        Self::start(unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) })
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }

    /// Gives it only a little longer.
    pub fn hurry(&mut self) {
        self.terminate_at.get_or_insert(Instant::now() + GRACE);
    }

    pub fn is_over(&mut self) -> bool {
        if self.is_interrupted.swap(false, Ordering::Relaxed) {
            self.hurry();
        }
        self.terminate_at.is_some_and(|at| at <= Instant::now()) || !matches!(self.child.try_wait(), Ok(None))
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Waits until it is over, and then ends it if it has not ended.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        while !self.is_over() {
            std::thread::sleep(POLL);
        }
        if self.child.try_wait()?.is_none() {
            kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM)?;
        }
        self.child.wait()
    }

    /// Ends jobs that [lead](Self::start_leader), and all that they started: by SIGTERM, and a little later by SIGKILL.
    pub fn end_all(jobs: &mut [Self]) -> io::Result<()> {
        // A group that has no process left is no error.
        let signal = |job: &Self, signal| _ = killpg(Pid::from_raw(job.child.id().cast_signed()), signal);
        jobs.iter().for_each(|job| signal(job, Signal::SIGTERM));
        let deadline = Instant::now() + GRACE;
        while Instant::now() < deadline && jobs.iter_mut().any(|job| job.status().is_none()) {
            std::thread::sleep(POLL);
        }
        jobs.iter().for_each(|job| signal(job, Signal::SIGKILL));
        jobs.iter_mut().try_for_each(|job| job.child.wait().map(drop))
    }
}
