//! Dead nodes and failed links, and what they cut off from what.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::NodeId;
use crate::topology::{LinkId, NodeKind, Port, Topology};

/// Something that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Element {
    /// An endpoint, a switch or an accelerator.
    Node(NodeId),
    /// A link, in both directions.
    Link(LinkId),
}

/// A set of elements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the types describe the fields")]
pub struct Failures {
    pub nodes: BTreeSet<NodeId>,
    pub links: BTreeSet<LinkId>,
}

/// The parts into which failures split a fabric: a disjoint-set forest of its switches.
#[derive(Debug)]
pub struct Partitions {
    parents: Vec<u32>,
}

impl Element {
    /// As flags and captures write it: `s4`, or `s0-s4`.
    pub fn name(self, topology: &Topology) -> String {
        match self {
            Self::Node(node) => topology.name(node).to_owned(),
            Self::Link(link) => topology.link_name(link),
        }
    }
}

impl Failures {
    /// Adds or removes an element, and says whether that changed anything.
    pub fn set(&mut self, element: Element, has_failed: bool) -> bool {
        match (element, has_failed) {
            (Element::Node(node), true) => self.nodes.insert(node),
            (Element::Node(node), false) => self.nodes.remove(&node),
            (Element::Link(link), true) => self.links.insert(link),
            (Element::Link(link), false) => self.links.remove(&link),
        }
    }

    /// Whether this is one of them.
    pub fn contains(&self, element: Element) -> bool {
        match element {
            Element::Node(node) => self.nodes.contains(&node),
            Element::Link(link) => self.links.contains(&link),
        }
    }

    /// Whether an endpoint or accelerator is alive and joined to a live switch.
    pub fn reaches_fabric(&self, topology: &Topology, node: NodeId) -> bool {
        !self.nodes.contains(&node) && self.allows(topology.uplink(node))
    }

    /// Whether a port's link and its peer both work.
    pub fn allows(&self, port: &Port) -> bool {
        !self.nodes.contains(&port.peer) && !self.links.contains(&port.link)
    }

    /// Those that routes must avoid: only switches and the links between them lie on anyone else's path.
    pub fn between_switches(&self, topology: &Topology) -> Self {
        let is_switch = |node: &NodeId| topology.kind(*node) == NodeKind::Switch;
        let links = self.links.iter().copied().filter(|&link| topology.link(link).ends.iter().all(is_switch));
        Self { nodes: self.nodes.iter().copied().filter(is_switch).collect(), links: links.collect() }
    }

    /// The first of them that a packet would meet on this path.
    pub fn first_on(&self, path: &[Port]) -> Option<Element> {
        let elements = path.iter().flat_map(|port| [Element::Link(port.link), Element::Node(port.peer)]);
        elements.into_iter().find(|&element| self.contains(element))
    }

    /// The parts of the fabric that are left.
    pub fn partitions(&self, topology: &Topology) -> Partitions {
        let mut partitions = Partitions { parents: (0..topology.switches().len() as u32).collect() };
        for &switch in topology.switches().iter().filter(|switch| !self.nodes.contains(switch)) {
            for port in topology.trunks(switch).iter().filter(|port| self.allows(port)) {
                partitions.join(topology, [switch, port.peer]);
            }
        }
        partitions
    }

    /// The part that an endpoint or accelerator is in. `None` if it is dead, or cut off from every other.
    pub fn partition_of(&self, topology: &Topology, partitions: &Partitions, node: NodeId) -> Option<u32> {
        self.reaches_fabric(topology, node).then(|| partitions.root(topology, topology.switch_of(node)))
    }
}

impl Partitions {
    /// Joins the parts of two switches, and says whether they were apart.
    pub fn join(&mut self, topology: &Topology, switches: [NodeId; 2]) -> bool {
        let [one, other] = switches.map(|switch| self.root(topology, switch));
        for index in switches.map(|switch| topology.switch_index(switch)).into_iter().chain([one.max(other) as usize]) {
            self.parents[index] = one.min(other);
        }
        one != other
    }

    fn root(&self, topology: &Topology, switch: NodeId) -> u32 {
        let mut index = topology.switch_index(switch) as u32;
        while self.parents[index as usize] != index {
            index = self.parents[index as usize];
        }
        index
    }
}
