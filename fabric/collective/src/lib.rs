//! What accelerators and endpoints share: a group's plan, a collective's parameters, control messages, retry
//! and recovery.

mod abort;
mod blocks;
mod chunks;
mod congestion;
mod control;
mod coordinator;
mod counters;
mod handover;
mod health;
mod params;
mod phases;
mod plan;
mod ranks;
pub mod recovery;
pub mod retry;
mod tree_root;

pub use abort::{AbortReason, Diagnosis, NO_NODE, NO_RANK, STILL_MOVING};
pub use blocks::{Blocks, Counts};
pub use congestion::{Congestion, CongestionWindow};
pub use coordinator::{Coordinator, DataPlane, Directive, MemberStatus};
pub use counters::Counters;
pub use health::Health;
pub use params::{CollectiveParams, Phase};
pub use phases::COLLECTED;
pub use plan::{GroupPlan, MessageTuning, Peer, PlanCache, Split, Vertex, destination_context, unwrap_collective};
pub use ranks::RankSet;
pub use retry::{POLL_SPAN, PollTimer, Segments, Timers, Window};

/// Collectives of one group that a member may have open, as a length.
pub const MAX_OPEN: usize = genz_fabric::limits::OPEN_COLLECTIVES.max as usize;
