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
        !self.nodes.contains(&node) && topology.ports(node).iter().any(|port| self.allows(port))
    }

    /// Whether a port's link and its peer both work.
    pub fn allows(&self, port: &Port) -> bool {
        !self.nodes.contains(&port.peer) && !self.links.contains(&port.link)
    }

    /// Those that routes must avoid: switches, and the links to which there may be an alternative.
    pub fn avoidable(&self, topology: &Topology) -> Self {
        let is_switch = |node: &NodeId| topology.kind(*node) == NodeKind::Switch;
        let has_choice = |node: &NodeId| is_switch(node) || topology.is_multihomed(*node);
        let links = self.links.iter().copied().filter(|&link| topology.link(link).ends.iter().all(has_choice));
        Self { nodes: self.nodes.iter().copied().filter(is_switch).collect(), links: links.collect() }
    }

    /// The first of them that a packet would meet on this path.
    pub fn first_on(&self, path: &[Port]) -> Option<Element> {
        let mut elements = path.iter().flat_map(|port| [Element::Link(port.link), Element::Node(port.peer)]);
        elements.find(|&element| self.contains(element))
    }

    /// The parts of the fabric that are left.
    pub fn partitions(&self, topology: &Topology) -> Partitions {
        let mut partitions = Partitions::apart(topology);
        for &switch in topology.switches().iter().filter(|switch| !self.nodes.contains(switch)) {
            for port in topology.trunks(switch).iter().filter(|port| self.allows(port)) {
                partitions.join(topology, [switch, port.peer]);
            }
        }
        partitions
    }

    /// The parts that an endpoint or accelerator is in, each with its port there. None if it is dead or cut off.
    pub fn parts_of<'a>(
        &'a self,
        topology: &'a Topology,
        partitions: &'a Partitions,
        node: NodeId,
    ) -> impl Iterator<Item = (u32, &'a Port)> {
        let ports = topology.ports(node).iter().filter(move |port| !self.nodes.contains(&node) && self.allows(port));
        ports.map(|port| (partitions.root(topology, port.peer), port))
    }

    /// The parts that all of these nodes are in. A group needs one.
    pub fn common_parts(&self, topology: &Topology, partitions: &Partitions, nodes: &[NodeId]) -> Vec<u32> {
        let parts = |node| self.parts_of(topology, partitions, node).map(|(part, _)| part);
        let is_common = |common: &u32| nodes.iter().all(|&node| parts(node).any(|part| part == *common));
        nodes.first().into_iter().flat_map(|&first| parts(first)).filter(is_common).collect()
    }

    /// Whether two endpoints or accelerators can reach each other.
    pub fn connects(&self, topology: &Topology, partitions: &Partitions, ends: [NodeId; 2]) -> bool {
        let parts = |node| self.parts_of(topology, partitions, node).map(|(part, _)| part);
        parts(ends[0]).any(|ours| parts(ends[1]).any(|theirs| theirs == ours))
    }
}

impl Partitions {
    /// Every switch by itself.
    pub(crate) fn apart(topology: &Topology) -> Self {
        Self { parents: (0..topology.switches().len() as u32).collect() }
    }

    /// Joins the parts of two switches, and says whether they were apart.
    pub fn join(&mut self, topology: &Topology, switches: [NodeId; 2]) -> bool {
        let [one, other] = switches.map(|switch| self.root(topology, switch));
        for index in switches.map(|switch| topology.switch_index(switch)).into_iter().chain([one.max(other) as usize]) {
            self.parents[index] = one.min(other);
        }
        one != other
    }

    /// The part that a switch is in.
    pub fn root(&self, topology: &Topology, switch: NodeId) -> u32 {
        let mut index = topology.switch_index(switch) as u32;
        while self.parents[index as usize] != index {
            index = self.parents[index as usize];
        }
        index
    }
}
