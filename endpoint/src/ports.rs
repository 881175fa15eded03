//! The ports of an endpoint that has several links.
//!
//! Messages and streams wait for their own port. All else is little or is held to a window, so it is taken as it comes
//! and sorted by its destination.

use std::collections::VecDeque;
use std::sync::Arc;

use genz_fabric::NodeId;
use genz_fabric::routes::Routes;
use genz_wire::Packet;

use crate::context::Context;

pub struct Ports {
    node: NodeId,
    pub routes: Arc<Routes>,
    /// By port.
    staged: Vec<VecDeque<Box<[u8]>>>,
}

impl Ports {
    pub fn new(node: NodeId, routes: Arc<Routes>) -> Self {
        Self { staged: vec![VecDeque::new(); routes.topology().ports(node).len()], node, routes }
    }

    /// The port to another node.
    fn towards(&self, node: NodeId) -> usize {
        self.routes.first_ports(self.node, node)[0]
    }

    /// Keeps a packet for the port that it must take.
    pub fn stage(&mut self, packet: &[u8], contexts: &[Context]) {
        let port = Packet::new(packet).ok().and_then(|packet| {
            let to = packet.header().dst;
            let group = || contexts.iter().find(|context| context.plan.multicast == to);
            match packet.is_multicast() {
                true => group().map(Context::tree_port),
                false => self.routes.topology().node_at(to).map(|node| self.towards(node)),
            }
        });
        self.staged[port.unwrap_or(0)].push_back(packet.into());
    }

    pub fn take(&mut self, port: usize) -> Option<Box<[u8]>> {
        self.staged[port].pop_front()
    }

    pub fn is_idle(&self) -> bool {
        self.staged.iter().all(VecDeque::is_empty)
    }
}
