//! What belongs to the process and not to a node: the stamp on its log lines, its signals and its memory.

use std::cell::{Cell, RefCell};
use std::fs::read_to_string;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use genz_fabric::topology::Topology;
use genz_fabric::{NodeId, Time};
use nix::sys::resource::{Resource, getrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

thread_local! {
    /// The node that this thread is working for, if any, and the time there.
    static STAMP: Cell<(Time, Option<NodeId>)> = const { Cell::new((Time::ZERO, None)) };
    static NAMES: RefCell<Weak<Topology>> = const { RefCell::new(Weak::new()) };
}

/// Shows what a log line from this thread is to be stamped with: the fabric's time, and who is speaking.
pub fn with_stamp<T>(show: impl FnOnce(Time, &str) -> T) -> T {
    let ((time, node), topology) = (STAMP.get(), NAMES.with_borrow(Weak::upgrade));
    show(time, topology.as_ref().zip(node).map_or("manager", |(topology, node)| topology.name(node)))
}

/// Stamps this thread's next log lines as a node's, or with `None` as the manager's.
#[inline]
pub(crate) fn stamp(now: Time, node: Option<NodeId>) {
    STAMP.set((now, node));
}

/// Says where stamps get their names from.
pub(crate) fn name_nodes(topology: &Arc<Topology>) {
    NAMES.set(Arc::downgrade(topology));
}

/// From now on Ctrl-C and SIGTERM only leave their number in `caught`. A second one ends the process as usual.
///
/// Nodes must have been forked before, or they would catch them too.
pub fn catch_signals(caught: &Arc<AtomicUsize>) -> std::io::Result<()> {
    let is_second = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, Arc::clone(&is_second))?;
        flag::register(signal, Arc::clone(&is_second))?;
        flag::register_usize(signal, Arc::clone(caught), signal as usize)?;
    }
    Ok(())
}

/// The most memory that this process has held, less the program's own pages, which all nodes share.
pub(crate) fn peak_bytes() -> Option<u64> {
    let status = |key| kibibytes("/proc/self/status", key);
    Some(status("VmHWM:")?.saturating_sub(status("RssFile:")?))
}

/// What the system could give, or if it is less, what `ulimit` or this process's control group allows.
pub fn available_bytes() -> Option<u64> {
    let system = kibibytes("/proc/meminfo", "MemAvailable:")? + kibibytes("/proc/meminfo", "SwapFree:").unwrap_or(0);
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = std::path::Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
    let limit = |group: &std::path::Path| read_to_string(format!("/sys/fs/cgroup/{}/memory.max", group.display())).ok();
    let by_ulimit = [(Resource::RLIMIT_AS, "VmSize:"), (Resource::RLIMIT_DATA, "VmData:")].into_iter().filter_map(
        |(resource, used)| Some(getrlimit(resource).ok()?.0.saturating_sub(kibibytes("/proc/self/status", used)?)),
    );
    Some(own.ancestors().filter_map(|group| limit(group)?.trim().parse().ok()).chain(by_ulimit).fold(system, u64::min))
}

fn kibibytes(file: &str, key: &str) -> Option<u64> {
    let text = read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    value.split_whitespace().next()?.parse::<u64>().ok().map(|kibibytes| kibibytes << 10)
}
