//! An accelerator's neighbours in a group's tree, by position.

use std::sync::Arc;

use genz_collective::{GroupPlan, Peer};
use genz_wire::collective::Head;

/// An accelerator's place in a group.
#[derive(Clone)]
pub struct TreePosition {
    pub plan: Arc<GroupPlan>,
    pub vertex: u32,
}

impl TreePosition {
    #[inline]
    pub fn children(&self) -> u32 {
        self.plan.vertex(self.vertex).children.len() as u32
    }

    #[inline]
    pub fn is_root(&self) -> bool {
        self.plan.vertex(self.vertex).parent.is_none()
    }

    pub fn neighbours(&self) -> u32 {
        self.children() + u32::from(!self.is_root())
    }

    /// A neighbour's position: the children, then the parent.
    pub fn position(&self, peer: Peer) -> u32 {
        match peer {
            Peer::Child(position) => position,
            Peer::Parent => self.children(),
        }
    }

    pub fn at(&self, position: u32) -> Peer {
        if position < self.children() { Peer::Child(position) } else { Peer::Parent }
    }

    pub fn towards(&self, rank: u32) -> Peer {
        self.plan.towards(self.vertex, rank)
    }

    /// The one neighbour that needs a result's data, if it is for a single rank.
    pub fn data_for(&self, head: &Head) -> Option<Peer> {
        head.route.map(|route| self.towards(route.target))
    }

    /// P7: the slot that a segment uses.
    #[inline]
    pub fn slot_of(&self, segment: u32) -> usize {
        (segment % self.plan.window) as usize
    }
}
