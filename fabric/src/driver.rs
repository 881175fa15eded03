//! What the simulator and the Linux driver have in common: their verbs and their counters.

use std::io;
use std::ops::AddAssign;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use crate::config::{Config, Costs, Faults};
use crate::levels::Step;
use crate::meter::{Accounts, Reading};
use crate::switch::SwitchControl;
use crate::topology::{LinkId, Topology};
use crate::{Node, NodeId, Time};

/// Runs a topology's switches and links, and an `N` in the place of each endpoint and accelerator.
pub trait Driver<N: Node> {
    /// `sim`, `veth` or `tap`.
    fn name(&self) -> &'static str;

    /// The topology that is running.
    fn topology(&self) -> &Arc<Topology>;

    /// Whether a node runs under this driver, and not on another machine or under someone else's implementation.
    fn runs(&self, _node: NodeId) -> bool {
        true
    }

    /// The fabric's time.
    fn now(&self) -> Time;

    /// Sends a node an out-of-band message, reliably and in order. A dead node ignores it.
    fn control(&mut self, node: NodeId, control: N::Control) -> Result<()>;

    /// Changes a switch's tables. The change is in force when this returns.
    fn configure(&mut self, switch: NodeId, control: SwitchControl) -> Result<()>;

    /// Runs until a node reports something, or gives `None` at `until`.
    ///
    /// Given [`Time::NEVER`], the simulator returns `None` once nothing is left to happen, and its clock stays at the
    /// last thing that did.
    fn next_event(&mut self, until: Time) -> Result<Option<Event<N::Event>>>;

    /// Stops a node for good at `at`, or at once if that has passed. A switch takes the accelerator inside it along.
    fn kill(&mut self, node: NodeId, at: Time) -> Result<()>;

    /// Replaces the faults of one link, or of all, from `at` on.
    fn set_faults(&mut self, link: Option<LinkId>, faults: Faults, at: Time) -> Result<()>;

    /// Completes the capture in progress, if any, and starts one to `path`, if given.
    fn capture(&mut self, path: Option<&Path>) -> Result<()>;

    /// The counters so far.
    fn stats(&mut self) -> Result<Stats>;

    /// The latest counters that have come, without waiting for any node. It asks for fresh ones.
    fn sample_stats(&mut self) -> Result<Stats> {
        self.stats()
    }

    /// Gives the levels that have been sampled since the last call, and samples afresh. Before the first call, none are.
    fn take_levels(&mut self) -> Result<Vec<Step>>;

    /// Gives what has been metered since the last call, and divides traffic among these accounts from now on.
    fn meter(&mut self, accounts: Accounts) -> Result<Vec<Reading>>;

    /// Whether a node's process has been stopped, as by SIGSTOP or a debugger.
    fn is_stopped(&self, _node: NodeId) -> bool {
        false
    }

    /// Stops the fabric, completes the capture and gives the final counters.
    fn finish(&mut self) -> Result<Stats>;

    /// How many packets one peer may have in flight before the machine's own buffers overflow, if it has any.
    fn window_limit(&self) -> Option<u32> {
        None
    }
}

/// What the nodes report out of band.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event<E> {
    /// From an endpoint or an accelerator.
    Node(NodeId, E),
    /// Switches have lost the carrier on these links. Each end of a link may say so.
    LinksDown(Vec<LinkId>),
    /// Switches have the carrier on these links again.
    LinksUp(Vec<LinkId>),
    /// A node has stopped, and its out-of-band channel has closed.
    Unreachable(NodeId),
}

/// A driver's result.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a driver cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused something.
    #[error("cannot {doing}: {cause}")]
    Io {
        /// What was being done, to follow "cannot".
        doing: String,
        /// What the system said.
        cause: io::Error,
    },
    /// This machine or these settings cannot run the fabric. The text gives the remedy.
    #[error("{0}")]
    Unsupported(String),
    /// A node's process ended without being told to.
    #[error("{name} crashed: {how}")]
    Crashed {
        /// The node.
        node: NodeId,
        /// Its name.
        name: String,
        /// Its exit status or signal.
        how: String,
    },
}

/// Is told the fabric's time now and then, while a run lasts.
pub type Progress = Arc<dyn Fn(Time) + Send + Sync>;

/// What the links have carried.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// Indexed by link, then by end: `links[l][i]` is the port of `ends[i]` on link `l`.
    pub links: Vec<[PortStats; 2]>,
}

/// One port's counters. All are about what it sent, except where they say otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortStats {
    /// Packets put on the link, whatever then became of them.
    pub packets: u64,
    /// The bytes of those packets.
    pub bytes: u64,
    /// Packets that found the buffer full.
    pub dropped: u64,
    /// Packets whose deadline ran out in the queue.
    pub expired: u64,
    /// Packets marked with ECN.
    pub ecn_marked: u64,
    /// The longest that the queue has been.
    pub peak_queue_bytes: u64,
    /// Picoseconds with a packet to send and no credit.
    #[serde(default)]
    pub stalled_ps: u64,
    /// Packets lost to a fault or a failed link.
    pub lost: u64,
    /// Packets that a fault doubled.
    pub duplicated: u64,
    /// Packets that a fault held back.
    pub reordered: u64,
    /// Packets that a fault damaged.
    pub corrupted: u64,
    /// Packets that it received.
    #[serde(default)]
    pub received: u64,
    /// Packets that a switch received here and did not relay.
    pub refused: u64,
    /// Frames for this port that the kernel dropped.
    pub kernel_drops: u64,
    /// Packets that arrived with a wrong `pcrc` or `ecrc`. Only an external node's are counted, by its neighbour.
    #[serde(default)]
    pub bad_crcs: u64,
}

impl<E> Event<E> {
    /// The report of a change of carrier on these links, if there are any.
    pub fn carrier(links: Vec<LinkId>, is_down: bool) -> Option<Self> {
        (!links.is_empty()).then(|| if is_down { Self::LinksDown(links) } else { Self::LinksUp(links) })
    }
}

impl Error {
    /// For `map_err`: the system refused what `doing` says.
    pub fn io(doing: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { doing: doing.into(), cause }
    }
}

impl PortStats {
    /// What to say of a node whose port this is, if nothing that it sent could be used.
    pub fn crc_warning(&self, node: &str) -> Option<String> {
        let (packets, advice) = (self.packets, "`genz decode --tree` on a capture shows whether pcrc or ecrc is wrong");
        (packets > 0 && self.bad_crcs == packets)
            .then(|| format!("every packet from {node} had a bad CRC, {packets} in all; {advice}"))
    }
}

impl Stats {
    /// The sum over all ports, with the highest of their peaks.
    pub fn total(&self) -> PortStats {
        let mut total = PortStats::default();
        self.links.iter().flatten().for_each(|&port| total += port);
        total
    }

    /// The link outside a switch that carried the most bytes in one direction, and how many.
    pub fn busiest(&self, topology: &Topology) -> Option<(LinkId, u64)> {
        let loads = (0..).map(LinkId).zip(&self.links).map(|(link, [a, b])| (link, a.bytes.max(b.bytes)));
        loads.filter(|&(link, _)| !topology.link(link).internal).min_by_key(|&(_, bytes)| std::cmp::Reverse(bytes))
    }
}

impl AddAssign for PortStats {
    fn add_assign(&mut self, other: Self) {
        self.packets += other.packets;
        self.bytes += other.bytes;
        self.dropped += other.dropped;
        self.expired += other.expired;
        self.ecn_marked += other.ecn_marked;
        self.peak_queue_bytes = self.peak_queue_bytes.max(other.peak_queue_bytes);
        self.stalled_ps = self.stalled_ps.saturating_add(other.stalled_ps);
        self.lost += other.lost;
        self.duplicated += other.duplicated;
        self.reordered += other.reordered;
        self.corrupted += other.corrupted;
        self.received += other.received;
        self.refused += other.refused;
        self.kernel_drops += other.kernel_drops;
        self.bad_crcs += other.bad_crcs;
    }
}
