//! The graph of a fabric: its nodes, their names and addresses, and the links between them.
//!
//! Node ids run through the endpoints, then the switches, then the accelerators. An accelerator has one link, to
//! its switch. An endpoint may have several, of which the first, its uplink, leads to every other endpoint. Two
//! nodes share at most one link, so a neighbour names a port.

mod build;
mod placement;
mod shape;
mod spec;

use std::collections::VecDeque;
use std::fmt;
use std::sync::OnceLock;

use genz_wire::{GlobalId, MAX_PACKET};
use serde::{Deserialize, Serialize};

pub use self::placement::Placement;
pub(crate) use self::shape::NextHop;
pub use self::shape::Shape;
pub use self::spec::{Accelerators, LinkSpec, Spec};
pub use crate::text::Error;
use crate::units::Rate;
use crate::{NodeId, Span, text};

/// A link's rate where none is given.
pub const DEFAULT_RATE: Rate = Rate::from_gbps(100);
/// A link's delay where none is given.
pub const DEFAULT_DELAY: Span = Span::from_ns(500);
/// The distance of a switch that no path leads to.
pub(crate) const UNREACHABLE: u32 = u32::MAX;

/// A checked, connected fabric.
pub struct Topology {
    spec: Spec,
    shape: Option<Shape>,
    nodes: Vec<NodeEntry>,
    ids: Vec<NodeId>,
    first_switch: usize,
    first_accelerator: usize,
    links: Vec<Link>,
    ports: Vec<Port>,
    /// Node `n` has `ports[first_port[n]..first_port[n + 1]]`.
    first_port: Vec<u32>,
    by_address: Vec<NodeId>,
    /// Subnet `s` holds `by_address[first_in_subnet[s]..first_in_subnet[s + 1]]`.
    first_in_subnet: Vec<u32>,
    by_name: OnceLock<Vec<NodeId>>,
    diameter_hops: u32,
    diameter_time: Span,
}

/// What a node is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeKind {
    /// A member of groups: the NIC of a host.
    Endpoint,
    /// Relays packets.
    Switch,
    /// Combines and repeats collective packets for its switch.
    Accelerator,
}

/// A link's index in its topology.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LinkId(pub u32);

/// One end of a link, seen from its node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Port {
    /// The node at the other end.
    pub peer: NodeId,
    /// The link.
    pub link: LinkId,
    /// Which of the link's `ends` this node is.
    pub side: u8,
    /// The index of the link among the peer's ports.
    pub peer_port: u32,
}

/// A full-duplex link, alike in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// In the order of the link's name: the endpoint or accelerator first, or else the lower switch.
    pub ends: [NodeId; 2],
    /// The whole rate, with `width` counted in.
    pub rate: Rate,
    /// How long a bit takes to cross.
    pub delay: Span,
    /// The bytes that a switch can queue for it, if that is limited.
    pub buffer: Option<u64>,
    /// How many links it counts as.
    pub width: u32,
    /// It joins an accelerator to the switch that it sits in, and so has no faults and is not captured.
    pub internal: bool,
    /// The rate was asked for, so real links are held to it too.
    pub rate_given: bool,
    /// The delay was asked for, so real links are held to it too.
    pub delay_given: bool,
}

impl Topology {
    /// What it was built from.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The regular shape that its links form, if it was made from one.
    pub fn shape(&self) -> Option<&Shape> {
        self.shape.as_ref()
    }

    /// The number of nodes of all kinds.
    #[allow(clippy::len_without_is_empty, reason = "a topology is never empty")]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Every node.
    pub fn nodes(&self) -> &[NodeId] {
        &self.ids
    }

    /// The endpoints. The one at index `i` is `NodeId(i)`.
    pub fn endpoints(&self) -> &[NodeId] {
        &self.ids[..self.first_switch]
    }

    /// The switches.
    pub fn switches(&self) -> &[NodeId] {
        &self.ids[self.first_switch..self.first_accelerator]
    }

    /// The accelerators.
    pub fn accelerators(&self) -> &[NodeId] {
        &self.ids[self.first_accelerator..]
    }

    /// What a node is.
    #[inline]
    pub fn kind(&self, node: NodeId) -> NodeKind {
        match node.0 as usize {
            index if index < self.first_switch => NodeKind::Endpoint,
            index if index < self.first_accelerator => NodeKind::Switch,
            _ => NodeKind::Accelerator,
        }
    }

    /// A node's name. It may be any text that a user wrote.
    pub fn name(&self, node: NodeId) -> &str {
        &self.entry(node).name
    }

    /// The node with this name, in any letter case.
    pub fn find(&self, name: &str) -> Option<NodeId> {
        let by_name = self.by_name();
        by_name.binary_search_by(|&node| folded(self.name(node)).cmp(folded(name.trim()))).ok().map(|at| by_name[at])
    }

    /// Like [`Topology::find`], with an error that suggests the nearest name.
    pub fn require(&self, name: &str) -> Result<NodeId, Error> {
        self.find(name).ok_or_else(|| {
            let hint = text::suggestion(name, self.nodes.iter().map(|node| &*node.name));
            Error::about(name, format!("the topology has no node named {name:?}{hint}"))
        })
    }

    /// A node's subnet and component id.
    #[inline]
    pub fn address(&self, node: NodeId) -> GlobalId {
        self.entry(node).address
    }

    /// The node with this address.
    #[inline]
    pub fn node_at(&self, address: GlobalId) -> Option<NodeId> {
        let subnet = (address.0 >> 12) as usize;
        let bounds = self.first_in_subnet.get(subnet..subnet + 2)?;
        let at = bounds[0] + (address.0 & 0xfff);
        (at < bounds[1]).then(|| self.by_address[at as usize])
    }

    /// A node's Ethernet address.
    pub fn mac(&self, node: NodeId) -> genz_wire::frame::Mac {
        genz_wire::frame::mac(self.address(node))
    }

    /// The accelerator that belongs to a switch.
    pub fn accelerator_of(&self, switch: NodeId) -> Option<NodeId> {
        self.ports(switch).last().map(|port| port.peer).filter(|&peer| self.kind(peer) == NodeKind::Accelerator)
    }

    /// The accelerator that is part of this node, if it is a switch with one, and so ends with it.
    pub fn accelerator_inside(&self, node: NodeId) -> Option<NodeId> {
        self.accelerator_of(node).filter(|&accelerator| self.link(self.uplink(accelerator).link).internal)
    }

    /// The switch that this node is part of, if it is an accelerator inside one.
    pub fn switch_around(&self, node: NodeId) -> Option<NodeId> {
        Some(self.switch_of(node)).filter(|&switch| self.accelerator_inside(switch) == Some(node))
    }

    /// The switch at the uplink of an endpoint or an accelerator. A switch is its own.
    #[inline]
    pub fn switch_of(&self, node: NodeId) -> NodeId {
        if self.kind(node) == NodeKind::Switch { node } else { self.uplink(node).peer }
    }

    /// The first port of an endpoint or an accelerator.
    #[inline]
    pub fn uplink(&self, node: NodeId) -> &Port {
        &self.ports[self.first_port[node.0 as usize] as usize]
    }

    /// Whether a node is an endpoint with several links.
    #[inline]
    pub fn is_multihomed(&self, node: NodeId) -> bool {
        self.kind(node) == NodeKind::Endpoint && self.ports(node).len() > 1
    }

    /// The switch inside an endpoint's server: one that it has beside its uplink, and that leads no further.
    pub fn server_of(&self, endpoint: NodeId) -> Option<NodeId> {
        self.ports(endpoint)[1..].iter().map(|port| port.peer).find(|&switch| self.trunks(switch).is_empty())
    }

    /// The places of these endpoints in the list, server by server and within each by rail. Empty unless they span servers.
    pub fn by_server(&self, endpoints: &[NodeId]) -> Vec<Vec<u32>> {
        let key = |&place: &u32| (self.server_of(endpoints[place as usize]), self.switch_of(endpoints[place as usize]));
        let mut places = Vec::from_iter(0..endpoints.len() as u32);
        if places.iter().all(|place| key(place).0 == key(&0).0) {
            return Vec::new();
        }
        places.sort_by_cached_key(key);
        places.chunk_by(|a, b| key(a).0.is_some() && key(a).0 == key(b).0).map(<[u32]>::to_vec).collect()
    }

    /// A node's ports. A switch has those to other switches first, then its endpoints, then its accelerator.
    ///
    /// In a mesh or a torus the neighbours come in the order north, south, west, east.
    #[inline]
    pub fn ports(&self, node: NodeId) -> &[Port] {
        let index = node.0 as usize;
        &self.ports[self.first_port[index] as usize..self.first_port[index + 1] as usize]
    }

    /// The ports of a switch that lead to other switches.
    pub fn trunks(&self, switch: NodeId) -> &[Port] {
        let ports = self.ports(switch);
        &ports[..ports.partition_point(|port| self.kind(port.peer) == NodeKind::Switch)]
    }

    /// The index of the port of `node` that leads to `neighbour`.
    pub fn port_to(&self, node: NodeId, neighbour: NodeId) -> Option<usize> {
        let (ours, theirs) = (self.ports(node), self.ports(neighbour));
        if ours.len() <= theirs.len() {
            ours.iter().position(|port| port.peer == neighbour)
        } else {
            theirs.iter().find(|port| port.peer == node).map(|port| port.peer_port as usize)
        }
    }

    /// Every link, in the order of their ids.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    /// One link.
    #[inline]
    pub fn link(&self, link: LinkId) -> &Link {
        &self.links[link.0 as usize]
    }

    /// What a switch's input port on this link holds. Its accelerator's holds as much as all the others.
    pub fn input_buffer(&self, link: LinkId) -> Option<u64> {
        let Link { internal, ends: [_, switch], buffer, .. } = *self.link(link);
        let others =
            || self.ports(switch).iter().filter(|port| port.link != link).map(|port| self.link(port.link).buffer);
        if internal { others().try_fold(0, |sum, buffer| Some(buffer?.saturating_add(sum))) } else { buffer }
    }

    /// A link's name: `s0-s1` or `e3-s1`.
    pub fn link_name(&self, link: LinkId) -> String {
        let [a, b] = self.link(link).ends;
        format!("{}-{}", self.name(a), self.name(b))
    }

    /// The link with this name, whichever end comes first.
    pub fn find_link(&self, name: &str) -> Option<LinkId> {
        let between = |a, b| self.port_to(a, b).map(|port| self.ports(a)[port].link);
        name.match_indices('-').find_map(|(at, _)| between(self.find(&name[..at])?, self.find(&name[at + 1..])?))
    }

    /// Whether a node is left for someone else's implementation.
    pub fn is_external(&self, node: NodeId) -> bool {
        self.entry(node).external
    }

    /// The machine that runs a node, in a topology that is split among several.
    pub fn host(&self, node: NodeId) -> Option<&str> {
        self.hosts().nth(self.entry(node).host? as usize)
    }

    /// The machines that it is split among, in the order of their names.
    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.spec.hosts.keys().map(String::as_str)
    }

    /// Whether these endpoints are on several switches, of a fabric that is no tree.
    pub fn has_many_paths(&self, endpoints: &[NodeId]) -> bool {
        let is_spread = endpoints.iter().any(|&endpoint| self.switch_of(endpoint) != self.switch_of(endpoints[0]));
        is_spread && self.links.len() >= self.len()
    }

    /// An upper bound on the links that a packet crosses from one node to another.
    pub fn diameter_hops(&self) -> u32 {
        self.diameter_hops
    }

    /// An upper bound on a full packet's trip across the idle fabric, without the costs of switches.
    pub fn diameter_time(&self) -> Span {
        self.diameter_time
    }

    /// A switch's place among [`Topology::switches`].
    #[inline]
    pub(crate) fn switch_index(&self, switch: NodeId) -> usize {
        debug_assert_eq!(self.kind(switch), NodeKind::Switch, "only a switch has a place among the switches");
        switch.0 as usize - self.first_switch
    }

    /// The hops from `start` to every switch, through ports that are `usable`.
    pub(crate) fn hops_from(&self, start: NodeId, usable: impl Fn(&Port) -> bool) -> Vec<u32> {
        let mut hops = vec![UNREACHABLE; self.switches().len()];
        hops[self.switch_index(start)] = 0;
        let mut queue = VecDeque::from([start]);
        while let Some(switch) = queue.pop_front() {
            for port in self.trunks(switch) {
                if hops[self.switch_index(port.peer)] == UNREACHABLE && usable(port) {
                    hops[self.switch_index(port.peer)] = hops[self.switch_index(switch)] + 1;
                    queue.push_back(port.peer);
                }
            }
        }
        hops
    }

    fn entry(&self, node: NodeId) -> &NodeEntry {
        &self.nodes[node.0 as usize]
    }

    /// Sorted on first use, since a large generated fabric is seldom searched.
    fn by_name(&self) -> &[NodeId] {
        self.by_name.get_or_init(|| {
            let mut sorted = self.ids.clone();
            sorted.sort_by(|&a, &b| folded(self.name(a)).cmp(folded(self.name(b))));
            sorted
        })
    }
}

impl Link {
    /// How long the longest packet takes to cross when nothing is ahead of it.
    pub fn crossing_time(&self) -> Span {
        self.delay + self.rate.time_for(MAX_PACKET as u64)
    }
}

impl NodeKind {
    /// `endpoint`, `switch` or `accelerator`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Endpoint => "endpoint",
            Self::Switch => "switch",
            Self::Accelerator => "accelerator",
        }
    }
}

impl PartialEq for Topology {
    fn eq(&self, other: &Self) -> bool {
        self.spec == other.spec
    }
}

impl Eq for Topology {}

impl fmt::Display for Topology {
    /// Its shape, or its size if it has none.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.shape {
            Some(shape) => shape.fmt(f),
            None => write!(f, "graph of {} endpoints and {} switches", self.endpoints().len(), self.switches().len()),
        }
    }
}

impl fmt::Debug for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Topology({self})")
    }
}

struct NodeEntry {
    name: Box<str>,
    address: GlobalId,
    host: Option<u32>,
    external: bool,
}

fn folded(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().map(|byte| byte.to_ascii_lowercase())
}
