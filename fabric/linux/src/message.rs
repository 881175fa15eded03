//! What the supervisor and the processes say to each other.

use genz_fabric::driver::{Event, Faults, PortStats};
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::LinkId;
use genz_fabric::{NodeId, Time};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::recording::Record;

/// From the supervisor to a node's process.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order<C> {
    /// For its endpoint or accelerator.
    Control(C),
    At(Time, Change),
    /// Answered by [`Report::Done`].
    Configure(SwitchControl),
    /// Answered by [`Report::Done`], after the last frames if it turns recording off.
    Record(bool),
    /// Answered by [`Report::Counters`].
    Count,
}

/// Something that is to happen at a given time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Change {
    Kill(NodeId),
    Faults(Option<LinkId>, Faults),
}

/// From a node's process to the supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) enum Report<E> {
    /// Its first word, unless it failed.
    Ready {
        pid: u32,
        buffer_bytes: usize,
    },
    Failed(Error),
    Event(Event<E>),
    Frames(Vec<Record>),
    Done,
    Counters(Counters),
    /// Its last word when it was told to stop.
    Stopped(Counters),
}

/// For each port: its link, which end of it, and what it has counted.
pub(crate) type Counters = Vec<(LinkId, u8, PortStats)>;

/// From the keeper or init to the supervisor, on the lifeline.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    Failed(Error),
    Exited { process: usize, how: String },
}
