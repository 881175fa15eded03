//! How programs ask for groups, and why they may not get them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use genz_collective::recovery::Progress;
use genz_collective::{AbortReason, RankSet};
use genz_fabric::{NodeId, Span, Time};
use serde::{Deserialize, Serialize};

/// What an endpoint asks of the manager, or tells it.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Request {
    /// Make a group of these `ranks` of the fabric, once each has asked with the same `key` and list.
    Join { ticket: u64, key: u64, timeout: Span, ranks: Arc<[u32]> },
    /// The program that asked with this ticket has gone.
    Withdraw { ticket: u64 },
    /// The program has finished with a group.
    Release { group: u32 },
    /// Where the endpoint stood when it left the plan with this epoch.
    Progress { group: u32, epoch: u16, progress: Box<Progress> },
    /// Give this group a tree of its members, since its accelerators' tree is broken.
    Repair { group: u32 },
    /// A death has ended this group for the endpoint.
    Failed { group: u32, reason: AbortReason },
}

/// Why a group was not made. Ranks are those of the group that was asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum JoinError {
    #[error("{0}")]
    Refused(String),
    #[error("the group cannot form: timed out waiting for {}", .0.listed())]
    Missing(RankSet),
    #[error("the group cannot form: form the group without dead {}", .0.listed())]
    Dead(RankSet),
    #[error("{0} did not confirm the group")]
    Unconfirmed(String),
}

/// A group that some of its members have asked for.
pub(crate) struct PendingJoin {
    pub key: u64,
    /// The fabric's ranks, as they were asked for.
    pub asked: Arc<[u32]>,
    /// The endpoints, by rank in the group.
    pub members: Vec<NodeId>,
    pub sorted_members: BTreeSet<NodeId>,
    pub timeout: Span,
    pub deadline: Time,
    /// Those that have asked.
    pub tickets: BTreeMap<NodeId, u64>,
}

impl PendingJoin {
    /// The ranks whose endpoints `chosen` picks, if there are any.
    pub fn ranks(&self, chosen: impl Fn(NodeId) -> bool) -> Option<RankSet> {
        let ranks: RankSet =
            (0..).zip(&self.members).filter(|&(_, &node)| chosen(node)).map(|(rank, _)| rank).collect();
        (!ranks.is_empty()).then_some(ranks)
    }
}

/// Says why a request from `node` can never be met, if it cannot.
pub(crate) fn check(placement: &[NodeId], node: NodeId, ranks: &[u32], timeout: Span) -> Result<(), JoinError> {
    let (size, mut seen) = (placement.len(), RankSet::new());
    Err(JoinError::Refused(match ranks.iter().find(|&&rank| rank as usize >= size || !seen.insert(rank)) {
        Some(&rank) if rank as usize >= size => format!("there is no rank {rank}: the fabric has {size}"),
        Some(rank) => format!("rank {rank} is in the group twice"),
        None if ranks.iter().all(|&rank| placement[rank as usize] != node) => {
            "a member can only make a group that it is in".into()
        }
        None if timeout == Span::ZERO => "a group's timeout must be above zero".into(),
        None => return Ok(()),
    }))
}
