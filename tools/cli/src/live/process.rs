//! A process that a command starts, watches and ends.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// How long a launcher gets to act on a Ctrl-C or a failure by itself before it is sent a signal: Open MPI takes a second
/// one to mean that it should not clean up.
const GRACE: Duration = Duration::from_secs(2);

/// How long it gets to act on SIGTERM before it is killed.
const CLEAN_UP: Duration = Duration::from_secs(10);

const POLL: Duration = Duration::from_millis(20);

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
            Self::wait_for_all(std::slice::from_mut(self), CLEAN_UP);
            self.child.kill()?;
        }
        self.child.wait()
    }

    /// Ends jobs that [lead](Self::start_leader), and all that they started: by SIGTERM, and a little later by SIGKILL.
    pub fn end_all(jobs: &mut [Self]) -> io::Result<()> {
        // A group that has no process left is no error.
        let signal = |job: &Self, signal| _ = killpg(Pid::from_raw(job.child.id().cast_signed()), signal);
        jobs.iter().for_each(|job| signal(job, Signal::SIGTERM));
        Self::wait_for_all(jobs, GRACE);
        jobs.iter().for_each(|job| signal(job, Signal::SIGKILL));
        jobs.iter_mut().try_for_each(|job| job.child.wait().map(drop))
    }

    fn wait_for_all(jobs: &mut [Self], longest: Duration) {
        let deadline = Instant::now() + longest;
        while Instant::now() < deadline && jobs.iter_mut().any(|job| job.status().is_none()) {
            std::thread::sleep(POLL);
        }
    }
}

/// Ends this process with another's status, as a shell reports it.
pub fn exit_like(status: ExitStatus) -> ! {
    std::process::exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
}
