//! The switch: it looks at a packet's header and says where it goes. Queues belong to [`crate::link`].

use genz_wire::GlobalId;
use serde::{Deserialize, Serialize};

use crate::NodeId;
use crate::topology::LinkId;

/// A change to a switch's tables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SwitchControl {
    /// Sets this switch's part of a multicast group. With both lists empty it removes the group.
    Multicast {
        /// The group's address.
        mgid: GlobalId,
        /// The neighbours on the group's tree. A packet from one is copied to all the others.
        ports: Vec<NodeId>,
        /// For a switch that does not replicate: the accelerator that gets each member's encapsulated requests.
        first: Vec<(GlobalId, GlobalId)>,
    },
    /// Sets the access keys that may pass a port, in and out. Until then all may.
    AccessKeys {
        /// The node at the port's other end.
        neighbour: NodeId,
        /// Bit `k` lets `akey` = `k` through.
        mask: u64,
    },
    /// Routes around these failures, in place of any given before. Every switch must be told the same.
    Avoid {
        /// Dead nodes.
        nodes: Vec<NodeId>,
        /// Failed links.
        links: Vec<LinkId>,
    },
}
