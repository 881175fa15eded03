//! Running a user's command inside a node of a running fabric.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::error::{Error, Explain};

/// Moves the calling process, which must have one thread, into the network namespace of the node with this process id.
///
/// Where the fabric has a user namespace of its own, the process enters that too, and is root in it. Its children are
/// born in the fabric's PID namespace if `with_children`, so they end when the fabric does; it can then start no thread.
pub fn enter_node(pid: u32, with_children: bool) -> Result<(), Error> {
    let path = |kind| format!("/proc/{pid}/ns/{kind}");
    let open = |kind| File::open(path(kind)).context(format_args!("open {}", path(kind)));
    let (user, network, processes) = (open("user")?, open("net")?, open("pid")?);
    if fs::read_link(path("user")).ok() != fs::read_link("/proc/self/ns/user").ok() {
        setns(user, CloneFlags::CLONE_NEWUSER).context("enter the fabric's user namespace")?;
    }
    if with_children {
        setns(processes, CloneFlags::CLONE_NEWPID).context("enter the fabric's PID namespace")?;
    }
    setns(network, CloneFlags::CLONE_NEWNET).context("enter the node's network namespace")
}

/// Runs a command after [`enter_node`], and passes on to it the signals that ask this process to end.
pub fn run_in_node(command: &mut Command) -> io::Result<ExitStatus> {
    let passed_on =
        [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];
    let awaited: SigSet = passed_on.into_iter().chain([Signal::SIGCHLD]).collect();
    awaited.thread_block()?;
    let signals = SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC)?;
    // SAFETY: the hook makes only system calls, with paths that fit on the stack.
    let child = unsafe { command.pre_exec(prepare_child) }.spawn()?;
    wait(child, &signals)
}

fn prepare_child() -> io::Result<()> {
    SigSet::empty().thread_set_mask()?;
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    // So that `ps` and /sys/class/net show the node's own. Containers may refuse, and most commands do not care.
    let none = None::<&str>;
    if unshare(CloneFlags::CLONE_NEWNS)
        .and_then(|()| mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none))
        .is_ok()
    {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        for (kind, place) in [("proc", "/proc"), ("sysfs", "/sys")] {
            let _ = mount(Some(kind), place, Some(kind), flags, none);
        }
    }
    Ok(())
}

fn wait(mut child: Child, signals: &SignalFd) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // What the terminal sends has reached the child already.
        let sent = signals.read_signal()?.filter(|info| info.ssi_code <= libc::SI_USER);
        if let Some(signal) = sent.and_then(|info| Signal::try_from(info.ssi_signo as i32).ok()) {
            kill(Pid::from_raw(child.id() as i32), signal)?;
        }
    }
}
