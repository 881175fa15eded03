//! A set of ranks as a graph: who is whose neighbour, and which links a message between them uses up.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use genz_collective::{GroupPlan, RankSet};
use genz_fabric::NodeId;
use genz_fabric::routes::Routes;
use genz_fabric::topology::Topology;

use super::ring_order::{RingOrder, ranks_of};

/// Members are numbered by their position in `order`, which is in rank order.
pub(super) struct Network {
    pub order: RingOrder,
    /// Each member's neighbours, the nearest first and otherwise in the order of the ports.
    pub edges: Vec<Vec<Edge>>,
    /// For each port, how many links it counts as. Ports are numbered by link, and then by side.
    pub widths: Vec<u32>,
    nodes: Vec<NodeId>,
    routes: Arc<Routes>,
}

/// The way to a neighbour.
pub(super) struct Edge {
    pub to: usize,
    /// As the switches really route it. The first is the sender's own.
    pub ports: Box<[u32]>,
}

impl Network {
    /// Two members are neighbours when some path between them passes no other member's switch. So all the members of
    /// a tree are neighbours, and on a torus only those next door, or across a rank that is left out.
    pub fn of(topology: &Arc<Topology>, plan: &GroupPlan, members: Option<&RankSet>) -> Arc<Self> {
        plan.shared.get(members.cloned(), || {
            let ranks = ranks_of(plan, members);
            let nodes: Vec<NodeId> = ranks.iter().map(|&rank| plan.members[rank as usize].node).collect();
            let mut sites: BTreeMap<NodeId, Vec<usize>> = BTreeMap::new();
            for (member, &node) in nodes.iter().enumerate() {
                sites.entry(topology.switch_of(node)).or_default().push(member);
            }
            let mut network = Self {
                edges: nodes.iter().map(|_| Vec::new()).collect(),
                widths: topology.links().iter().flat_map(|link| [link.width; 2]).collect(),
                routes: Routes::new(Arc::clone(topology)),
                order: RingOrder::new(ranks),
                nodes,
            };
            for (&switch, locals) in &sites {
                let near = reachable(topology, switch, &sites);
                for &from in locals {
                    let others = near.iter().filter(|&&to| to != from);
                    network.edges[from] = others.map(|&to| Edge { to, ports: network.route(from, to) }).collect();
                }
            }
            network
        })
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// The ports that a packet leaves by, from one member to any other.
    pub fn route(&self, from: usize, to: usize) -> Box<[u32]> {
        let ports = self.routes.path(self.nodes[from], self.nodes[to]).unwrap_or_default();
        ports.iter().map(|port| 2 * port.link.0 + u32::from(port.side)).collect()
    }

    /// How many links a member's own link counts as.
    pub fn width(&self, member: usize) -> u32 {
        let topology = self.routes.topology();
        topology.link(topology.uplink(self.nodes[member]).link).width
    }

    /// The number of edges from `root` to each member.
    pub fn hops_from(&self, root: usize) -> Vec<u32> {
        let mut hops = vec![u32::MAX; self.len()];
        hops[root] = 0;
        let (mut queue, mut left) = (VecDeque::from([root]), self.len() - 1);
        while let Some(member) = queue.pop_front().filter(|_| left > 0) {
            for edge in &self.edges[member] {
                if hops[edge.to] == u32::MAX {
                    hops[edge.to] = hops[member] + 1;
                    queue.push_back(edge.to);
                    left -= 1;
                }
            }
        }
        hops
    }
}

/// The members on `start`, and on the switches with members at which a search from it first arrives.
fn reachable(topology: &Topology, start: NodeId, sites: &BTreeMap<NodeId, Vec<usize>>) -> Vec<usize> {
    let mut members = sites[&start].clone();
    let (mut seen, mut queue) = (BTreeSet::from([start]), VecDeque::from([start]));
    while let Some(switch) = queue.pop_front() {
        for port in topology.trunks(switch).iter().filter(|port| seen.insert(port.peer)) {
            match sites.get(&port.peer) {
                Some(there) => members.extend(there),
                None => queue.push_back(port.peer),
            }
        }
    }
    members
}
