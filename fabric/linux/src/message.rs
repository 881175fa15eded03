//! What the supervisor and the processes say to each other.

use genz_fabric::driver::{Event, Faults, PortStats};
use genz_fabric::levels::Step;
use genz_fabric::meter::{Accounts, Reading};
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::LinkId;
use genz_fabric::{NodeId, Time};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::capture::CapturedFrame;

/// From the supervisor to a node's process.
#[derive(Serialize, Deserialize)]
pub(crate) enum ToNode<C> {
    /// For its endpoint or accelerator.
    Control(C),
    At(Time, FaultAction),
    /// Answered by [`FromNode::Done`].
    Configure(SwitchControl),
    /// Answered by [`FromNode::Done`], after the last frames if it turns recording off.
    Record(bool),
    /// Answered by [`FromNode::Counters`].
    Count,
    /// Answered by [`FromNode::Levels`]. The first starts the sampling.
    TakeLevels,
    /// Answered by [`FromNode::Readings`], which are those of the accounts before.
    Meter(Accounts),
}

/// Something that is to happen at a given time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum FaultAction {
    Kill(NodeId),
    Faults(Option<LinkId>, Faults),
}

/// From a node's process to the supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) enum FromNode<E> {
    /// Its first message, unless it failed.
    Ready {
        pid: u32,
        buffer_bytes: usize,
    },
    Failed(Error),
    Event(Event<E>),
    Frames(Vec<CapturedFrame>),
    Done,
    Counters(PortCounters),
    Levels(Vec<Step>),
    /// Its last message when it was told to stop.
    Stopped(PortCounters, Vec<Reading>),
    Readings(Vec<Reading>),
}

impl<E> FromNode<E> {
    /// Whether the supervisor waits for it.
    pub fn is_answer(&self) -> bool {
        matches!(self, Self::Ready { .. } | Self::Done | Self::Counters(_) | Self::Levels(_) | Self::Readings(_))
    }
}

/// For each port: its link, which end of it, and what it has counted.
pub(crate) type PortCounters = Vec<(LinkId, u8, PortStats)>;

/// From the keeper or init to the supervisor, on the lifeline.
#[derive(Serialize, Deserialize)]
pub(crate) enum FromInit {
    Failed(Error),
    Exited { process: usize, how: String },
}
