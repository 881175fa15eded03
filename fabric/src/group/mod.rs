//! Groups: how they are planned, what their members agree on, and the control and retry that all collectives share.

mod arbiter;
mod coordinator;
mod courier;
mod manager;
mod plan;
mod ranks;
pub mod retry;
mod terms;
mod tree;
mod verdict;

pub use arbiter::COLLECTED;
pub use coordinator::{Attendance, Coordinator, Host, Order};
pub use manager::{Change, GroupSpec, Manager, PlanError};
pub use plan::{GroupPlan, Memo, Peer, Vertex, destination_context, unwrap_collective};
pub use ranks::RankSet;
pub use retry::{Counters, MAX_WINDOW, Patience, Segments, Timers, Window};
pub use terms::{Phase, Terms};
pub use verdict::{NO_NODE, NO_RANK, Verdict};

/// Collectives of one group that a member may have open, as a length.
pub const MAX_OPEN: usize = crate::limits::OPEN_COLLECTIVES.max as usize;
