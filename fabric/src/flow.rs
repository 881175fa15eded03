//! What a node and the simulator tell each other in the flow model.
//!
//! The bulk of a message or a stream crosses as a flow, whose cost does not depend on its length. Its first or last packets
//! are still real, so matching, skew, aborts and recovery are the packet model's own.

use std::ops::Add;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use crate::NodeId;
use crate::meter::Mark;

/// A node's part in a flow.
#[derive(Debug)]
pub struct FlowRequest {
    /// For a flow that begins once several nodes have asked for it: what they call it, and how many they are.
    pub joint: Option<(FlowKey, u32)>,
    /// The traffic that this node adds. It all moves in step, at the pace of its slowest link.
    pub edges: Edges,
    /// How many round trips its window needs. One is the way along all the edges that are `on_trip`.
    pub round_trips: f64,
    /// The part of a window that it has in flight. A queue serves flows in proportion to what they hold in it.
    pub weight: f64,
    /// The part of a joint flow that this node can move while others have yet to ask for it.
    pub head_start: f64,
    /// What its packets would have said of themselves.
    pub mark: Mark,
    /// Comes back with the flow's end.
    pub tag: u32,
    /// The other side of the node's [`FlowHandle`].
    pub watch: FlowWatch,
}

/// A message has only one.
pub type Edges = SmallVec<[Edge; 1]>;

/// A group, its epoch, a collective and a phase.
pub type FlowKey = (u32, u16, u64, u16);

/// Traffic along the route from one endpoint or accelerator to another.
#[derive(Clone, Copy, Debug, Default)]
pub struct Edge {
    /// The sender.
    pub from: NodeId,
    /// Its port.
    pub port: u8,
    /// The receiver.
    pub to: NodeId,
    /// The links of the route that it loads.
    pub links: Links,
    /// Traffic that is combined or copied on the way, so that a link carries only the most that anyone names.
    pub shared: Traffic,
    /// Traffic that adds to everyone else's.
    pub own: Traffic,
    /// See [`FlowRequest::round_trips`].
    pub on_trip: bool,
}

/// A part of a route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Links {
    /// The whole.
    #[default]
    All,
    /// The sender's own link.
    First,
    /// All but that.
    Rest,
}

/// What some packets put on a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Traffic {
    /// With their headers.
    pub bytes: u64,
    /// How many they are.
    pub packets: u64,
}

/// Held by whatever waits for a flow. Dropping it withdraws the flow.
#[derive(Debug, Default)]
pub struct FlowHandle(Arc<AtomicBool>);

/// The simulator's side of a [`FlowHandle`].
#[derive(Debug)]
pub struct FlowWatch(Weak<AtomicBool>);

impl Traffic {
    /// So many packets, each with this header, that carry `payload` bytes among them.
    pub fn new(packets: u64, header: usize, payload: u64) -> Self {
        Self { bytes: packets * header as u64 + payload, packets }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, packets: self.packets + other.packets }
    }
}

impl FlowHandle {
    /// For the request.
    pub fn watch(&self) -> FlowWatch {
        FlowWatch(Arc::downgrade(&self.0))
    }

    /// Whether the flow's last byte has left.
    pub fn has_ended(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl FlowWatch {
    /// Whether nobody waits for the flow any more.
    pub fn is_withdrawn(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// Tells the handle.
    pub fn end(&self) {
        self.0.upgrade().iter().for_each(|ended| ended.store(true, Ordering::Relaxed));
    }
}
