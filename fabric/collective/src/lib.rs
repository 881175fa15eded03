//! What accelerators and endpoints share: a group's plan, a collective's parameters, control messages and retry.

mod abort;
mod arbiter;
mod coordinator;
mod courier;
mod params;
mod plan;
mod ranks;
pub mod retry;

pub use abort::{AbortReason, NO_NODE, NO_RANK};
pub use arbiter::COLLECTED;
pub use coordinator::{Coordinator, DataPlane, Directive, MemberStatus};
pub use params::{CollectiveParams, Phase};
pub use plan::{GroupPlan, Peer, PlanCache, Vertex, destination_context, unwrap_collective};
pub use ranks::RankSet;
pub use retry::{Counters, MAX_WINDOW, PollTimer, Segments, Timers, Window};

/// Collectives of one group that a member may have open, as a length.
pub const MAX_OPEN: usize = genz_fabric::limits::OPEN_COLLECTIVES.max as usize;
