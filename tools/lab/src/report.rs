//! What happened in a run. Serialized, it is what `--json` prints.
//!
//! Ranks are the scenario's own. Times count from the first workload's start, and warm-up is in no figure.

use std::collections::BTreeMap;

pub use genz_runtime::Recovery;
pub use genz_runtime::workload::log::Status;
use genz_scenario::{Driver, Model};
use serde::Serialize;

use crate::history::History;

/// The outcome of [`run`](crate::run()).
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of this layout. Adding a field does not change it.
    pub version: u32,
    /// The worst of the workloads' ends.
    pub status: Status,
    /// What ran it.
    pub driver: Driver,
    /// How long vectors moved.
    pub model: Model,
    /// From the first entry, and the `compute` before it, to the last completion, divided by the rounds
    /// and, if there is one workload, by its iterations.
    /// Those that never ran do not count.
    pub time_ns: u64,
    /// Ranks that a failure is blamed on.
    pub missing: Vec<u32>,
    /// Ranks in the first phase's result of the last collective whose skew mode is not `wait`.
    pub contributors: Vec<u32>,
    /// Requests sent again, by endpoints and accelerators.
    pub retransmissions: u64,
    /// Polls of a late or silent peer.
    pub polls: u64,
    /// Why the status is not `ok`: errors, wrong results, and who waits for whom in a stall.
    pub errors: Vec<String>,
    /// The failures that collectives went on through, under `recover`.
    pub recoveries: Vec<Recovery>,
    /// What ended the run before its time: a crash, or a signal. It is not part of the JSON, which has it in `errors`.
    #[doc(hidden)]
    #[serde(skip)]
    pub cut_short: Vec<String>,
    /// Whether the run stopped with ranks still waiting.
    pub stalled: bool,
    /// What a reader of the figures should know, such as which costs were free.
    pub notes: Vec<String>,
    /// Every setting in force, by its key in a scenario file.
    pub settings: BTreeMap<String, serde_json::Value>,
    /// In the scenario's order.
    pub workloads: Vec<Workload>,
    /// In rank order.
    pub ranks: Vec<Rank>,
    /// Each direction of each link that carried anything.
    pub links: Vec<Link>,
    /// The background flows.
    pub flows: Vec<Flow>,
    /// Whatever else was counted, summed over the fabric, by name.
    pub counters: BTreeMap<String, u64>,
    /// Living nodes that still held part of a collective at the end.
    pub leftover: Vec<String>,
    /// On namespaces, the most memory that any endpoint's or accelerator's process held.
    pub peak_node_bytes: Option<u64>,
    /// Each rank's first collectives, for drawing. It is not part of the JSON.
    #[doc(hidden)]
    #[serde(skip)]
    pub timeline: Vec<Visit>,
    /// The rest of what pictures need, which is empty unless they were asked for. It is not part of the JSON.
    #[doc(hidden)]
    #[serde(skip)]
    pub history: History,
}

/// What a background TCP flow had delivered when the run ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Flow {
    /// The endpoint that sent it.
    pub from: String,
    /// The endpoint that received it.
    pub to: String,
    /// TCP payload that arrived in order.
    pub bytes: u64,
    /// From the flow's start to its end or, if it had more to send, to the run's.
    pub time_ns: u64,
}

/// One workload's part of a run. Counts are of collectives times ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Workload {
    /// As in the scenario, or else the collective's.
    pub name: String,
    /// The collective's name, `goal` or `trace`.
    pub collective: String,
    /// The name of its group.
    pub group: String,
    /// How many members the group had.
    pub members: u32,
    /// The worst end of any iteration.
    pub status: Status,
    /// The algorithm that ran.
    pub path: String,
    /// Why that is not the one asked for.
    pub fallback: Option<String>,
    /// How many trees of accelerators carried it.
    pub trees: u32,
    /// The group's tree of accelerators, as pairs of child and parent, members included. It is not part of the JSON.
    #[doc(hidden)]
    #[serde(skip)]
    pub tree: Vec<(String, String)>,
    /// The longest input or result of a rank.
    pub bytes: u64,
    /// Timed iterations asked for, over all rounds.
    pub iterations: u64,
    /// From the first entry, and the `compute` before it, to the last completion, divided by the iterations
    /// that ran. Where several workloads take turns over
    /// several rounds, the time in which none of its iterations was open is left out.
    pub time_ns: u64,
    /// What limited it.
    pub bound: Bound,
    /// The vector's bytes in a second, over the full rate of a member's links. Headers leave at most 256/296 of it.
    pub link_share: Option<f64>,
    /// The memory for payloads that it needed in the fullest accelerator.
    pub accelerator_bytes: u64,
    /// Whether its slots were so few that a host algorithm would be faster. The JSON has it among the notes.
    #[doc(hidden)]
    #[serde(skip)]
    pub is_starved: bool,
    /// Ended with a result.
    pub completed: u64,
    /// Ended by an abort.
    pub aborted: u64,
    /// Ended by another error.
    pub failed: u64,
    /// Results checked against the plain model.
    pub checked: u64,
    /// Results that differed from it, or from another member's.
    pub wrong: u64,
    /// Whether a float overflowed.
    pub overflow: bool,
    /// Whether a float operation was invalid.
    pub invalid: bool,
    /// Ranks in the last iteration's first phase, when the skew mode is not `wait`.
    pub contributors: Vec<u32>,
    /// The first few elements of the lowest rank's last result, as text.
    pub result: Vec<String>,
    /// Whether that result has more elements.
    #[doc(hidden)]
    #[serde(skip)]
    pub result_goes_on: bool,
    /// From an iteration's first entry to its last completion.
    pub duration: Summary,
    /// From its first entry to its last entry.
    pub arrival_skew: Summary,
    /// Mean time in the collective of the punctual ranks: those that came in the first half of the arrival skew.
    pub punctual_wait: Summary,
    /// From its first entry until the last punctual rank had the partial result.
    pub to_partial: Option<Summary>,
    /// From its last entry to its last completion.
    pub after_last: Summary,
    /// Who came last most often, worst first: at most eight, and none where all came at once.
    pub last: Vec<Straggler>,
    /// For a trace that ran to its end: where the time of its last iteration went.
    pub trace: Option<TraceTimes>,
}

/// Where a trace's time went.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TraceTimes {
    /// The mean of the ranks' [`Rank::compute_ns`].
    pub compute_ns: u64,
    /// The mean of their [`Rank::exposed_ns`].
    pub exposed_ns: u64,
    /// Each kind of process group, and then `messages` and `host` if they took any time.
    pub kinds: Vec<GroupKind>,
    /// The chain of steps that decided the time, from the start to the end.
    pub critical_path: Vec<Leg>,
    /// Who kept others waiting longest along it, worst first: at most eight.
    pub waited_for: Vec<Wait>,
}

/// Process groups with one purpose or one shape, taken together.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct GroupKind {
    /// What the trace says that they are for, or else their shape.
    pub kind: String,
    /// How many they are.
    pub groups: u32,
    /// The most members in one.
    pub members: u32,
    /// Their collectives, or the messages.
    pub operations: u64,
    /// The algorithms that ran.
    pub paths: Vec<String>,
    /// The part of the ranks' mean exposed time that went on waiting for them.
    pub exposed_ns: u64,
    /// Their part of the critical path, each collective counted from its last member's entry.
    pub critical_ns: u64,
}

/// A stretch of the critical path that stays on one rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Leg {
    /// Which.
    pub rank: u32,
    /// When it begins.
    pub start_ns: u64,
    /// When it ends.
    pub end_ns: u64,
    /// How much of it is computation.
    pub compute_ns: u64,
    /// The name of its first step. Unless it is the first leg, that step waited for the rank of the leg before.
    pub step: String,
}

/// A rank that others waited for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Wait {
    /// Which.
    pub rank: u32,
    /// In how many collectives and messages it came last.
    pub times: u64,
    /// How long it computed on the critical path while some rank further along that was waiting.
    pub waited_ns: u64,
}

/// What limited a workload.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Bound {
    /// What sort of thing.
    pub kind: BoundKind,
    /// Which: a link, a node, a rank or a group.
    pub at: String,
}

/// What can limit a workload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BoundKind {
    /// A link's rate.
    Link,
    /// The time that packets take to cross.
    #[default]
    Latency,
    /// Too few packets in flight, for the window or for want of credit.
    Window,
    /// An accelerator's memory.
    Slots,
    /// An accelerator's rate.
    Accelerator,
    /// An endpoint's processor.
    Host,
    /// A member that came late.
    Lateness,
}

impl std::fmt::Display for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} at {}", format!("{:?}", self.kind).to_lowercase(), self.at)
    }
}

/// One time's spread over the iterations. Percentiles are good to 1%.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The mean.
    pub mean_ns: u64,
    /// The median.
    pub median_ns: u64,
    /// The 99th percentile.
    pub p99_ns: u64,
    /// The longest.
    pub max_ns: u64,
}

/// A rank that came last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Straggler {
    /// Which.
    pub rank: u32,
    /// In how many iterations.
    pub times: u64,
}

/// One rank's part of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Rank {
    /// Its number.
    pub rank: u32,
    /// The endpoint that it ran on.
    pub node: String,
    /// When it entered its first collective.
    pub entered_ns: Option<u64>,
    /// When it left its last, with a result or an error.
    pub done_ns: Option<u64>,
    /// When it last got a partial result.
    pub partial_ns: Option<u64>,
    /// The responder count of its last collective.
    pub responders: u32,
    /// Calls of its completion handler.
    pub handler_calls: u64,
    /// Packets that it sent and received.
    pub packets: u64,
    /// Requests that it sent again.
    pub retransmissions: u64,
    /// Its first error.
    pub error: Option<String>,
    /// In a trace: how long its device computed or, if it gives its device nothing to do, its host.
    pub compute_ns: Option<u64>,
    /// The rest of its time in the trace.
    pub exposed_ns: Option<u64>,
    /// That time, by the [`GroupKind::kind`] that it waited for.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub exposed_by_kind: BTreeMap<String, u64>,
}

/// The load on one direction of a link.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Link {
    /// As in a capture: `e3-s1`.
    pub link: String,
    /// The sending end.
    pub from: String,
    /// The receiving end.
    pub to: String,
    /// Packets sent.
    pub packets: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Packets lost, to faults or to a full queue.
    pub drops: u64,
    /// Packets marked for congestion.
    pub ecn_marks: u64,
    /// Packets dropped because their deadline had run out.
    pub expired: u64,
    /// The longest that its queue grew.
    pub peak_queue_bytes: u64,
    /// Time with a packet to send and no credit.
    pub stalled_ns: u64,
}

/// One rank's stay in one collective.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Visit {
    /// Who.
    pub rank: u32,
    /// An index into [`Report::workloads`].
    pub workload: u32,
    /// Counted from 0, over all rounds.
    pub iteration: u64,
    /// When it entered.
    pub entered_ns: u64,
    /// How long it computed just before that.
    pub computed_ns: u64,
    /// How long it went on computing after that.
    pub overlap_ns: u64,
    /// When it got the partial result.
    pub partial_ns: Option<u64>,
    /// When it left.
    pub done_ns: u64,
    /// Requests that its endpoint sent again meanwhile.
    pub retransmissions: u32,
    /// How it ended.
    pub status: Status,
}
