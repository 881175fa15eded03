//! A scenario: its fabric, what goes wrong there, and the list of what runs on it.

use std::path::PathBuf;

use genz_fabric::Span;
use serde::{Deserialize, Serialize};

use crate::origin::Origin;
use crate::{Group, Workload};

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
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
