//! A scenario and its parts.

use std::path::{Path, PathBuf};

use genz_fabric::Span;
use genz_schedule::custom::CustomAlgorithm;
use genz_wire::collective::{Activate, Algorithm, DataType, Filter, Kind, Op, Skew, Transfer, Trigger};
use serde::{Deserialize, Serialize};

use crate::origin::Origin;

/// Everything that one run needs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Scenario {
    /// What runs it. A file does not say; `genz sim` and `genz run` do.
    pub driver: Driver,
    /// Decides the data, the faults, random placement and drawn lateness.
    pub seed: u64,
    /// Draws the ids of groups from this seed, so that a node which swaps two fields is found out.
    pub scramble: Option<u64>,
    /// A shape such as `tree:4x8`, the path of a topology file, or the text of one.
    pub topology: String,
    /// How many endpoints have a rank. `None` is all of them.
    pub ranks: Option<u32>,
    /// Which endpoints those are: `packed`, `spread`, `random`, or a list.
    pub placement: String,
    /// Of each link, in bits of Gen-Z packets a second.
    pub rate: Option<u64>,
    /// Of each link, one way.
    pub delay: Option<Span>,
    /// Of the links inside a server, if not `rate`.
    pub local_rate: Option<u64>,
    /// Of the links inside a server, if not `delay`.
    pub local_delay: Option<Span>,
    /// In bytes: each link's queue or, with credits, what each input port of a switch holds.
    pub buffer: Option<u64>,
    /// What a full buffer does.
    pub flow_control: FlowControl,
    /// How switches choose among equally short paths.
    pub routing: Routing,
    /// The bytes in a queue past which a switch sets ECN. `None` is half of a buffer that drops.
    pub ecn: Option<u64>,
    /// Which switches have an accelerator: `all`, `none`, or a list. `None` is all, unless a topology file says.
    pub accelerators: Option<String>,
    /// Segments that each accelerator can hold.
    pub slots: Option<u32>,
    /// Whether a group does without accelerators whose slots are so few that a host algorithm is faster.
    pub slot_fallback: bool,
    /// How many trees a group stripes its all-reduces over. `None` is as many as help a workload's long ones.
    pub trees: Option<u32>,
    /// Whether switches copy multicast packets.
    pub replicate: bool,
    /// A switch's time to relay a packet, in the simulator.
    pub switch_latency: Span,
    /// An accelerator's time to answer a packet, in the simulator.
    pub accelerator_latency: Span,
    /// Bits a second that an accelerator takes in, in the simulator. `None` is free.
    pub accelerator_rate: Option<u64>,
    /// Bits a second that an endpoint combines, in the simulator. `None` is free.
    pub host_reduce_rate: Option<u64>,
    /// An endpoint's time for one send or receive, and for posting or completing an accelerated collective.
    pub overhead: Span,
    /// An endpoint's time to match one message.
    pub match_time: Span,
    /// What runs a schedule. `None` is the offload engine, or the host of a LogGP machine.
    pub execute: Option<Execute>,
    /// Makes a `star` this LogGP machine.
    pub loggp: Option<LogGp>,
    /// The longest Ethernet payload, in bytes.
    pub mtu: Option<u32>,
    /// The most packets in one frame.
    pub packets_per_frame: Option<u32>,
    /// In the simulator, the most bytes that a node sends as one packet train. `None` sends single packets.
    pub train_size: Option<u64>,
    /// How long a requester waits before it first polls. `None` suits it to the fabric.
    pub retry: Option<Span>,
    /// Segments in flight for each collective. `None` suits it to the fabric.
    pub window: Option<u32>,
    /// Groups other than `all`, which holds every rank.
    pub groups: Vec<Group>,
    /// Each rank runs those of its groups, in this order.
    pub workloads: Vec<Workload>,
    /// How many times the whole list of workloads runs.
    pub rounds: u64,
    /// What links do to packets. Where two apply, each chance is the greater.
    pub faults: Vec<Fault>,
    /// Nodes that die.
    pub kills: Vec<Kill>,
    /// Whether collectives go on through the failure of a switch, an accelerator or a link.
    pub recover: bool,
    /// In the simulator, the time for a switch to report a dead link or neighbour.
    pub detect: Span,
    /// In the simulator, the time for the manager to answer that with new routes and plans.
    pub replan: Span,
    /// TCP flows that compete with the workloads.
    pub flows: Vec<Flow>,
    /// Where to write a pcapng file of every link.
    pub capture: Option<PathBuf>,
    /// Whether results are checked against a plain sequential computation.
    pub verify: bool,
    /// Whether the simulator leaves out payloads, for studies too large to hold in memory.
    pub timing_only: bool,
    /// How the simulator moves long vectors.
    pub model: Model,
}

/// What runs a scenario.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Driver {
    /// Virtual time, which predicts a fabric.
    #[default]
    Sim,
    /// Network namespaces joined by veth. Its times describe this machine.
    Veth,
    /// Network namespaces joined by TAP. Its times describe this machine.
    Tap,
}

/// What runs a schedule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Execute {
    /// The endpoint's offload engine, which computation does not delay.
    #[default]
    Offload,
    /// The host's CPU, which computation does delay.
    Host,
}

/// What a full buffer does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FlowControl {
    /// It drops what comes.
    #[default]
    Drop,
    /// Its sender waits for credit.
    Credit,
}

/// How switches choose among equally short paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Routing {
    /// By the addresses alone.
    #[default]
    Static,
    /// A flow of messages that has nothing in flight may move to an emptier path.
    Adaptive,
}

/// How the simulator moves long vectors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Model {
    /// Packet by packet.
    #[default]
    Packet,
    /// As flows that share the links fairly, at a cost that does not depend on their length. They have no payloads.
    Flow,
}

/// The parameters of a LogGP machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogGp {
    /// L, from one endpoint to another.
    pub latency: Span,
    /// o, for each send and each receive.
    pub overhead: Span,
    /// g, between one endpoint's messages.
    pub gap: Span,
    /// G, for each byte of payload.
    pub gap_per_byte: Span,
    /// O, a processor's time for each byte.
    pub overhead_per_byte: Span,
    /// S, the longest message that is sent eagerly. `None` is 65,535 bytes.
    pub eager_limit: Option<u64>,
}

/// Some ranks that run collectives together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// What workloads call it.
    pub name: String,
    /// Its members, in the order of their places in it. Empty is every rank.
    pub ranks: Vec<u32>,
    /// Its access key, from 0 to 63. Switches keep an endpoint to the keys of its own groups.
    pub tenant: u8,
    /// Whether its members know no accelerator, and reach the first one by multicast encapsulation.
    pub encapsulate: bool,
    /// The number of its first collective. One just below 2^32 makes the numbers on the wire wrap.
    pub first_collective: u64,
    #[doc(hidden)]
    pub origin: Origin,
}

/// One collective, run some number of times by one group.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    /// What the report calls it. Empty is the collective's name.
    pub name: String,
    /// What to run, unless there is a `goal` or a `trace`.
    pub collective: Kind,
    /// A GOAL schedule to run in place of a collective.
    pub goal: Option<PathBuf>,
    /// A whole job to run in place of a collective: a folder of Chakra files, or one of them.
    pub trace: Option<PathBuf>,
    /// A JSON file of the trace's process groups.
    pub groups: Option<PathBuf>,
    /// Settings that hold only for some of the trace's process groups. Later ones go over earlier ones.
    pub in_group: Vec<GroupSetting>,
    /// A device's operations in a second, for the trace's computations that have no duration.
    pub flops: u64,
    /// The bits that it moves to or from its memory in a second, for the same.
    pub memory_rate: u64,
    /// The name of its group.
    pub group: String,
    /// The type of an element. Its key is `type`.
    pub data_type: DataType,
    /// How a reduction combines elements.
    pub op: Op,
    /// Which elements a map-reduce takes: a comparison, and a value as text.
    pub filter: Option<(Filter, String)>,
    /// `None` is the group's first member.
    pub root: Option<u32>,
    /// Elements for each rank.
    pub count: u64,
    /// In place of `count`: a CSV file of each rank's own, or the numbers themselves, as `3,0,5` or `1,2;3,4`.
    pub counts: Option<String>,
    /// Whether requests ask for the receiver's completion handler.
    pub ch: bool,
    /// Accelerators, or which host algorithm.
    pub algorithm: Algorithm,
    /// An algorithm of your own, which takes its place. A file cannot hold one.
    pub custom: Option<CustomAlgorithm>,
    /// Pieces of a pipelined ring broadcast. `None` leaves it to the algorithm.
    pub tiles: Option<u32>,
    /// How data moves.
    pub transfer: Transfer,
    /// Timed collectives in each round.
    pub iterations: u64,
    /// Untimed ones before the start. `None` is 3 when iterating, and otherwise 0.
    pub warmup: Option<u64>,
    /// How many iterations a rank keeps posted at once.
    pub outstanding: u32,
    /// The longest that a rank stays in one collective.
    pub timeout: Span,
    /// Computation before each iteration, on every member.
    pub compute: Span,
    /// In its place: a distribution from which each rank draws in each iteration. Its key is `compute` too.
    pub drawn_compute: Option<Lateness>,
    /// How many times as long every computation takes.
    pub compute_scale: f64,
    /// Ranks whose computations take longer. Entries multiply.
    pub slow: Vec<Slow>,
    /// Computation between posting each iteration and waiting for it.
    pub overlap: Span,
    /// Who enters each iteration late. Entries add up.
    pub late: Vec<Late>,
    /// A CSV file of measured arrivals, which add to `late`.
    pub arrivals: Option<PathBuf>,
    /// What to do about late members.
    pub skew: Skew,
    /// How many ready members start the first phase. `None` is all but one.
    pub quorum: Option<Quorum>,
    /// How much longer to wait once the quorum is reached.
    pub grace: Span,
    /// When the second phase starts.
    pub late_trigger: Trigger,
    /// Who starts a solo collective.
    pub activate: Activate,
    /// How many iterations of a solo collective a rank keeps posted before it enters them.
    pub ahead: u32,
    /// Aborts that members send.
    pub aborts: Vec<Abort>,
    /// Members that post something else, to show how a disagreement ends.
    pub dissent: Vec<Dissent>,
    /// Whether it runs at once with the workload before it, and not after.
    pub concurrent: bool,
    /// Whether the fabric first makes its groups again, without the nodes and links that have failed by then.
    pub regroup: bool,
    /// Rank r's data is `r.bin` in this folder. `None` is seeded data.
    pub input: Option<PathBuf>,
    /// Rank r's last result goes to `r.bin` in this folder, and a partial one to `r.partial.bin`.
    pub output: Option<PathBuf>,
    #[doc(hidden)]
    pub origin: Origin,
}

/// How many members are enough.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Quorum {
    /// This many.
    Ranks(u32),
    /// This share of the group, from 0 to 100, rounded up.
    Percent(f64),
}

/// Ranks that enter each iteration late.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Late {
    /// Empty is every member.
    pub ranks: Vec<u32>,
    /// By how much.
    pub by: Lateness,
}

/// How late a rank is. Each rank draws its own value in each iteration.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Lateness {
    /// Always this.
    Fixed(Span),
    /// Anything from the first to the second.
    Uniform(Span, Span),
    /// Heavy-tailed: a Pareto distribution with this least value and this shape. A smaller shape is a heavier tail.
    Pareto(Span, f64),
    /// A normal distribution with this mean and this standard deviation, cut at 0.
    Normal(Span, Span),
}

/// Ranks whose computations take longer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Slow {
    /// Empty is every member.
    pub ranks: Vec<u32>,
    /// The share of those that is slow, from 0 to 100 and rounded up. The seed picks them.
    pub percent: f64,
    /// How many times as long.
    pub factor: f64,
}

/// One setting of a workload, changed for some of a trace's process groups.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupSetting {
    /// A group's name, or a kind of group such as `dp`.
    pub group: String,
    /// The setting, such as `algorithm`.
    pub key: String,
    /// Its value there.
    pub value: String,
}

/// An Abort or All-Abort that a member sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abort {
    /// Who sends it.
    pub rank: u32,
    /// When.
    pub at: Span,
    /// Whether it ends all of the group's open collectives, and not only the sender's oldest.
    pub all: bool,
}

/// A member that posts a workload with one setting changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dissent {
    /// Who.
    pub rank: u32,
    /// The setting, such as `count`.
    pub key: String,
    /// Its value at that member.
    pub value: String,
}

/// What a link does to packets for a while. Chances are for each packet, from 0 to 1.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Fault {
    /// A link such as `s0-s1`. `None` is every link.
    pub link: Option<String>,
    /// When it starts.
    pub from: Span,
    /// When it stops. `None` is never.
    pub until: Option<Span>,
    /// The chance that a packet is lost.
    pub loss: f64,
    /// The chance that it arrives twice.
    pub duplicate: f64,
    /// The chance that it is held back for a bounded time.
    pub reorder: f64,
    /// The chance that a bit of it flips.
    pub corrupt: f64,
    /// Whether the link carries nothing at all.
    pub down: bool,
    #[doc(hidden)]
    pub origin: Origin,
}

/// A node's death.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kill {
    /// An endpoint, a switch or an accelerator, by name.
    pub node: String,
    /// When.
    pub at: Span,
}

/// A TCP flow between two endpoints, tunnelled in Write MSG packets. It ends with the workloads, if not before.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flow {
    /// The endpoint that sends, by name. It need not have a rank.
    pub from: String,
    /// The endpoint that receives.
    pub to: String,
    /// How much it sends. `None` is as much as it can.
    pub bytes: Option<u64>,
    /// When it connects.
    pub start: Span,
}

impl Scenario {
    /// A fabric of this topology with nothing to run yet.
    pub fn new(topology: impl Into<String>) -> Self {
        Self { topology: topology.into(), ..Self::default() }
    }

    /// Adds a workload after the others.
    #[must_use]
    pub fn with(mut self, workload: Workload) -> Self {
        self.workloads.push(workload);
        self
    }
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            driver: Driver::Sim,
            seed: 1,
            scramble: None,
            topology: "tree:2x4".into(),
            ranks: None,
            placement: "packed".into(),
            rate: None,
            delay: None,
            local_rate: None,
            local_delay: None,
            buffer: None,
            flow_control: FlowControl::Drop,
            routing: Routing::Static,
            accelerators: None,
            slots: None,
            trees: None,
            ecn: None,
            slot_fallback: false,
            replicate: true,
            switch_latency: Span::ZERO,
            accelerator_latency: Span::ZERO,
            accelerator_rate: None,
            host_reduce_rate: None,
            overhead: Span::ZERO,
            match_time: Span::ZERO,
            execute: None,
            loggp: None,
            mtu: None,
            packets_per_frame: None,
            train_size: None,
            retry: None,
            window: None,
            groups: Vec::new(),
            workloads: Vec::new(),
            rounds: 1,
            faults: Vec::new(),
            kills: Vec::new(),
            recover: false,
            detect: Span::from_us(10),
            replan: Span::from_us(100),
            flows: Vec::new(),
            capture: None,
            verify: true,
            timing_only: false,
            model: Model::Packet,
        }
    }
}

impl std::fmt::Display for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Sim => "sim",
            Self::Veth => "veth",
            Self::Tap => "tap",
        })
    }
}

impl Group {
    /// The name of the group that every scenario has.
    pub const ALL: &str = "all";

    /// A group of these ranks.
    pub fn new(name: impl Into<String>, ranks: impl IntoIterator<Item = u32>) -> Self {
        Self { name: name.into(), ranks: ranks.into_iter().collect(), ..Self::default() }
    }
}

impl Workload {
    /// One such collective by every rank, with every setting at its default.
    pub fn new(collective: Kind) -> Self {
        Self {
            name: String::new(),
            collective,
            goal: None,
            trace: None,
            groups: None,
            in_group: Vec::new(),
            flops: 400_000_000_000_000,
            memory_rate: 24_000_000_000_000,
            group: Group::ALL.into(),
            data_type: DataType::F32,
            op: Op::Sum,
            filter: None,
            root: None,
            count: 1024,
            counts: None,
            ch: false,
            algorithm: Algorithm::Accelerator,
            custom: None,
            tiles: None,
            transfer: Transfer::Inline,
            iterations: 1,
            warmup: None,
            outstanding: 1,
            timeout: Span::from_ms(30_000),
            compute: Span::ZERO,
            drawn_compute: None,
            compute_scale: 1.0,
            slow: Vec::new(),
            overlap: Span::ZERO,
            late: Vec::new(),
            arrivals: None,
            skew: Skew::Wait,
            quorum: None,
            grace: Span::ZERO,
            late_trigger: Trigger::All,
            activate: Activate::Any,
            ahead: 4,
            aborts: Vec::new(),
            dissent: Vec::new(),
            concurrent: false,
            regroup: false,
            input: None,
            output: None,
            origin: Origin::default(),
        }
    }

    /// What it runs: `trace`, `goal`, or the collective's name.
    #[doc(hidden)]
    pub fn what(&self) -> &'static str {
        match (&self.trace, &self.goal) {
            (Some(_), _) => "trace",
            (_, Some(_)) => "goal",
            _ => self.collective.name(),
        }
    }

    /// The name of the algorithm that it asks for.
    #[doc(hidden)]
    pub fn algorithm_name(&self) -> &str {
        self.custom.as_ref().map_or(self.algorithm.name(), CustomAlgorithm::name)
    }

    /// Whether a file says what it runs, in place of `collective`.
    #[doc(hidden)]
    pub fn is_from_file(&self) -> bool {
        self.trace.is_some() || self.goal.is_some()
    }

    /// The file that `counts` names, if it names one.
    #[doc(hidden)]
    pub fn counts_file(&self) -> Option<&Path> {
        self.counts
            .as_ref()
            .filter(|text| !text.chars().all(|c| c.is_ascii_digit() || ",; ".contains(c)))
            .map(Path::new)
    }
}

impl Late {
    /// These ranks are late by this much.
    pub fn new(ranks: impl IntoIterator<Item = u32>, by: Lateness) -> Self {
        Self { ranks: ranks.into_iter().collect(), by }
    }

    /// One rank is always this late.
    pub fn fixed(rank: u32, by: Span) -> Self {
        Self::new([rank], Lateness::Fixed(by))
    }
}

impl Slow {
    /// These ranks take this many times as long.
    pub fn new(ranks: impl IntoIterator<Item = u32>, factor: f64) -> Self {
        Self { ranks: ranks.into_iter().collect(), percent: 100.0, factor }
    }

    /// This share of the members, from 0 to 100, takes this many times as long.
    pub fn share(percent: f64, factor: f64) -> Self {
        Self { ranks: Vec::new(), percent, factor }
    }
}

impl GroupSetting {
    /// In this group, or this kind of group, this setting has this value.
    pub fn new(group: impl Into<String>, key: impl Into<String>, value: impl Into<String>) -> Self {
        Self { group: group.into(), key: key.into(), value: value.into() }
    }
}

impl Abort {
    /// An Abort, which ends one collective.
    pub fn one(rank: u32, at: Span) -> Self {
        Self { rank, at, all: false }
    }

    /// An All-Abort, which ends all that are open in the group.
    pub fn all(rank: u32, at: Span) -> Self {
        Self { rank, at, all: true }
    }
}

impl Dissent {
    /// This rank has this value for this setting.
    pub fn new(rank: u32, key: impl Into<String>, value: impl Into<String>) -> Self {
        Self { rank, key: key.into(), value: value.into() }
    }
}

impl Flow {
    /// One that sends as much as it can, from the start.
    pub fn new(from: impl Into<String>, to: impl Into<String>) -> Self {
        Self { from: from.into(), to: to.into(), bytes: None, start: Span::ZERO }
    }
}

impl Kill {
    /// This node dies then.
    pub fn new(node: impl Into<String>, at: Span) -> Self {
        Self { node: node.into(), at }
    }
}
