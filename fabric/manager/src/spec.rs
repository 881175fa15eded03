//! What a group asks of the planner.

use genz_collective::{MessageTuning, Timers};
use genz_fabric::NodeId;

use crate::split::{Load, SplitSpec};

/// What a group asks for.
#[derive(Clone, Debug)]
pub struct GroupSpec {
    /// The endpoints, by rank.
    pub members: Vec<NodeId>,
    /// Its access key, below 64.
    pub akey: u8,
    /// The most segments of one collective to have unanswered.
    pub window: u32,
    /// The most collectives to run at once.
    pub lanes: u32,
    /// Whether accelerators are to carry collectives that run in phases.
    pub skewed: bool,
    /// Whether they are to carry others. A group that needs neither holds no slots.
    pub waiting: bool,
    /// The most segments that any of its collectives sends through slots.
    pub segments: u32,
    /// Whether to do without accelerators whose slots are so few that a host algorithm is faster.
    pub slot_fallback: bool,
    /// Where slots are limited, how many groups are to share what is free, this one among them.
    pub sharing: u32,
    /// Whether members reach their first accelerator by multicast encapsulation.
    pub encapsulate: bool,
    /// The number of its first collective.
    pub first_collective: u64,
    /// When to poll, and when to give up.
    pub timers: Timers,
    /// See [`genz_collective::GroupPlan::messages`].
    pub messages: MessageTuning,
    /// The subgroups that it wants.
    pub split: SplitSpec,
    /// If it is one itself, what its siblings put on the links.
    pub siblings: Option<Load>,
    /// See [`genz_collective::GroupPlan::recover`].
    pub recover: bool,
}

impl GroupSpec {
    /// A group of these endpoints with a window of 1,024 segments and 8 lanes.
    pub fn new(members: Vec<NodeId>, timers: Timers) -> Self {
        Self {
            members,
            akey: 0,
            window: 1024,
            lanes: 8,
            skewed: true,
            waiting: true,
            segments: u32::MAX,
            slot_fallback: false,
            sharing: 1,
            encapsulate: false,
            first_collective: 0,
            messages: MessageTuning::default(),
            recover: false,
            split: SplitSpec { trees: Some(1), ..SplitSpec::default() },
            siblings: None,
            timers,
        }
    }

    pub(crate) fn banks(&self) -> u32 {
        u32::from(self.waiting) + u32::from(self.skewed)
    }

    /// Whether a host algorithm would beat accelerators that had only this window.
    ///
    /// Both are counted in round trips. The whole window is about two, and a host sends the vector twice.
    pub(crate) fn is_starved_by(&self, window: u32) -> bool {
        let by_hosts =
            4 * u64::from(self.segments) / u64::from(self.window) + 2 * u64::from(self.members.len().ilog2());
        u64::from(self.segments.div_ceil(window)) > by_hosts.max(1)
    }
}
