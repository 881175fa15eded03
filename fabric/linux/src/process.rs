//! Forking, and the namespaces that make a fabric vanish with its supervisor.
//!
//! ```text
//! supervisor ── keeper ── init ─┬─ e0     each in an unnamed network namespace
//!      ╰──── lifeline ─────╯    ╰─ s0
//! ```
//!
//! The keeper exists because only a process with one thread can enter a user namespace, and only its children are
//! in its new PID namespace. Init is that namespace's first process. It exits when the lifeline, a socket, is closed,
//! which happens however the supervisor ends. The kernel then kills every node, and an unnamed network namespace
//! goes with its last process, taking its interfaces along.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::panic::{self, AssertUnwindSafe};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getegid, geteuid, setpgid};

use crate::error::{Error, Explain, Needs, STARTED_AS_ROOT};
use crate::netlink::Netlink;

/// The exit status of a child whose code panicked.
pub(crate) const PANICKED: i32 = 101;

/// Runs `body` in a child process, which ends with it and never returns into the caller's code.
///
/// The parent may have other threads. The C library makes allocation safe in the child; `body` must take no other
/// lock that one of them could have held.
pub(crate) fn spawn(name: &str, body: impl FnOnce()) -> Result<Pid, Error> {
    // SAFETY: see above for locks. The child leaves by `_exit`, so nothing of the parent's is dropped or flushed twice.
    match unsafe { fork() }.context(format_args!("start a process for {name}"))? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            // The name is only a help to `ps` and `pgrep`.
            if let Ok(name) = CString::new(format!("genz:{name}")) {
                let _ = nix::sys::prctl::set_name(&name);
            }
            let status = if panic::catch_unwind(AssertUnwindSafe(body)).is_ok() { 0 } else { PANICKED };
            // SAFETY: it takes no pointers and does not return.
            unsafe { libc::_exit(status) }
        }
    }
}

/// Waits for a child to end.
pub(crate) fn reap(child: Pid) -> Option<WaitStatus> {
    loop {
        match waitpid(child, None) {
            Err(Errno::EINTR) => {}
            other => return other.ok(),
        }
    }
}

/// Closes every descriptor but standard error and `kept`. Only for a child of [`spawn`].
///
/// A stray copy of a socket or a pipe would hide its end from whoever waits for it. Standard input and output become
/// `/dev/null`, so that their numbers are not given out again.
pub(crate) fn close_all_but(mut kept: Vec<RawFd>) {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        let _ = (nix::unistd::dup2_stdin(&null), nix::unistd::dup2_stdout(&null));
    }
    kept.sort_unstable();
    let mut first = 3;
    for end in kept.into_iter().chain([RawFd::MAX]) {
        if first < end {
            close_range(first, end - 1);
        }
        first = first.max(end.saturating_add(1));
    }
}

/// Lets whoever sends this process a frame finish its turn first, so that frames are sent and taken in batches.
pub(crate) fn stop_preempting() {
    // SAFETY: the call reads one `sched_param`, which outlives it. If it is refused, the fabric is only slower.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
}

fn close_range(first: RawFd, last: RawFd) {
    // SAFETY: the objects that own these descriptors belong to the parent's stack, which this child never unwinds.
    if unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } != 0 {
        // Linux before 5.9.
        let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let open: Vec<RawFd> = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        for fd in open.into_iter().filter(|fd| (first..=last).contains(fd)) {
            // SAFETY: as above.
            unsafe { libc::close(fd) };
        }
    }
}

/// Lets this process and its children open as many files as the hard limit allows: a fabric needs a few for each node.
pub(crate) fn raise_file_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // If it stays low, the error comes when a descriptor is refused.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Leaves the supervisor's process group and signal handlers: what Ctrl-C means is the supervisor's choice.
///
/// It stays in the session. Linux may schedule each session as a group, and a node gives way only within its own.
pub(crate) fn detach() {
    let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
    let _ = SigSet::empty().thread_set_mask();
    for kind in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGCHLD] {
        // SAFETY: the default action runs none of our code.
        let _ = unsafe { signal(kind, SigHandler::SigDfl) };
    }
    // Under `stty tostop`, the second would stop every node when one wrote to the terminal.
    for kind in [Signal::SIGPIPE, Signal::SIGTTOU] {
        // SAFETY: nor does ignoring.
        let _ = unsafe { signal(kind, SigHandler::SigIgn) };
    }
}

/// Makes the next child the first process of a new PID namespace, with the right to make network namespaces.
///
/// A process that has that right already, and those to set them up, does without a user namespace, so root stays
/// root in the nodes.
pub(crate) fn isolate() -> Result<(), Error> {
    let (user, group, _) = (geteuid(), getegid(), *STARTED_AS_ROOT);
    if has_network_rights() && unshare(CloneFlags::CLONE_NEWPID).is_ok() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWUSER).needing(Needs::Namespaces, "make a user namespace")?;
    // A process that changed its user, or gained capabilities from its file, does not own its /proc entries until this.
    let _ = nix::sys::prctl::set_dumpable(true);
    [("setgroups", "deny".to_owned()), ("uid_map", format!("0 {user} 1")), ("gid_map", format!("0 {group} 1"))]
        .into_iter()
        .try_for_each(|(file, text)| fs::write(format!("/proc/self/{file}"), text))
        .needing(Needs::Namespaces, "become root in a user namespace")?;
    unshare(CloneFlags::CLONE_NEWPID).needing(Needs::Namespaces, "make a PID namespace")
}

/// Some containers give CAP_SYS_ADMIN without these, which then hold in no network namespace that it makes.
fn has_network_rights() -> bool {
    const NET_ADMIN_AND_RAW: u64 = 1 << 12 | 1 << 13;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    effective.is_some_and(|rights| rights & NET_ADMIN_AND_RAW == NET_ADMIN_AND_RAW)
}

/// This process's id as `ps` shows it. `getpid` would give its id within the fabric's PID namespace.
pub(crate) fn outside_pid() -> io::Result<u32> {
    fs::read_link("/proc/self")?.to_string_lossy().parse().map_err(io::Error::other)
}

/// An unnamed network namespace, held open.
pub(crate) struct Namespace {
    file: File,
    pub netlink: Netlink,
}

impl Namespace {
    /// Makes one, and leaves the calling process in it.
    pub fn create() -> Result<Self, Error> {
        unshare(CloneFlags::CLONE_NEWNET).needing(Needs::Namespaces, "make a network namespace")?;
        // New interfaces would chatter IPv6. Where /proc/sys is read-only they do, and nodes never see it.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        let file = File::open("/proc/self/ns/net").context("open /proc/self/ns/net")?;
        let netlink = Netlink::open().needing(Needs::Namespaces, "open a netlink socket")?;
        // For programs that users run in a node.
        netlink.set_up("lo").needing(Needs::Namespaces, "bring up a loopback interface")?;
        Ok(Self { file, netlink })
    }

    pub fn enter(&self) -> Result<(), Error> {
        setns(&self.file, CloneFlags::CLONE_NEWNET).needing(Needs::Namespaces, "enter a network namespace")
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Whether a process has been stopped by a signal or by a debugger.
pub fn is_stopped(pid: u32) -> bool {
    // The state follows the command's name, which is in parentheses and may hold any character.
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['T', 't']))
}
