//! Shortest paths, with flows spread over those of equal cost.
//!
//! A route leads to the destination's switch, which in a large fabric is to say its subnet. Regular shapes compute
//! it and keep no table. Other graphs, and shapes with failures, share one row of distances for each subnet that is
//! sent to from afar, made when the first such packet comes. Among many switches, near ones need only a small search.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use genz_wire::GlobalId;
use smallvec::{SmallVec, smallvec};

use crate::NodeId;
use crate::failures::Failures;
use crate::topology::{NextHop, NodeKind, Port, Topology, UNREACHABLE};

/// The most switches in a [`Vicinity`].
const NEAR: usize = 128;

/// The routes of every switch in a topology. One source, destination and virtual channel always take one path, which
/// keeps their packets in order (P11).
#[derive(Debug)]
pub struct Routes {
    topology: Arc<Topology>,
    avoided: Failures,
    /// For each destination switch, the hops to it from every switch.
    rows: Vec<OnceLock<Vec<u32>>>,
    /// Empty where rows are short.
    vicinities: Vec<OnceLock<Vicinity>>,
    dividers: OnceLock<Vec<u32>>,
    /// The last result of [`Routes::avoiding`], so that switches told the same thing share their rows.
    successor: Mutex<Weak<Routes>>,
}

/// Something for each link of a path. Most paths are short.
pub type Hops<T> = SmallVec<[T; 4]>;

/// All the switches within some distance of one, each with its hops.
type Vicinity = BTreeMap<NodeId, u32>;

impl Routes {
    /// The routes of a topology in which everything works.
    pub fn new(topology: Arc<Topology>) -> Arc<Self> {
        Self::around(topology, Failures::default())
    }

    /// The routes that use none of these nodes and links, whatever `self` avoids.
    pub fn avoiding(&self, failures: &Failures) -> Arc<Self> {
        let avoided = failures.avoidable(&self.topology);
        let mut successor = self.successor.lock().unwrap_or_else(PoisonError::into_inner);
        let known = successor.upgrade().filter(|routes| routes.avoided == avoided);
        let routes = known.unwrap_or_else(|| Self::around(Arc::clone(&self.topology), avoided));
        *successor = Arc::downgrade(&routes);
        routes
    }

    /// The topology that they cross.
    #[inline]
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// The index of the port by which `switch` sends a packet on to the endpoint or accelerator `to`.
    #[inline]
    pub fn next_port(&self, switch: NodeId, source: GlobalId, to: NodeId, vc: u8) -> Option<usize> {
        if self.topology.kind(to) == NodeKind::Switch {
            return None;
        }
        let last = self.last_hop(switch, to)?;
        if last.peer == switch {
            return Some(last.peer_port as usize);
        }
        let port = self.trunk_toward(switch, last.peer, to.0 + u32::from(vc), source)?;
        debug_assert!(
            self.topology.trunks(switch).get(port).is_some_and(|trunk| self.avoided.allows(trunk)),
            "a route leaves by a working link to another switch"
        );
        Some(port)
    }

    /// Every port by which `switch` has a shortest way to `to`, if that is through another switch.
    pub fn choices(&self, switch: NodeId, to: NodeId) -> impl Iterator<Item = usize> {
        self.last_hop(switch, to).into_iter().flat_map(move |last| self.closer(switch, last.peer))
    }

    /// The ports by which an endpoint best reaches `to`: by the fewest hops, and then the fastest link.
    pub fn first_ports(&self, from: NodeId, to: NodeId) -> Vec<usize> {
        let topology = &*self.topology;
        let cost = |(index, port): (usize, &Port)| {
            let last = self.last_hop(port.peer, to).filter(|_| self.avoided.allows(port))?;
            let hops = match last.peer {
                peer if peer == port.peer => 0,
                // In a shape, only the uplink leads beyond its own switch.
                _ if self.is_regular() => Some(1).filter(|_| index == 0)?,
                peer => self.hops(port.peer, peer),
            };
            Some((hops, Reverse(topology.link(port.link).rate))).filter(|_| hops != UNREACHABLE)
        };
        let costs = Vec::from_iter(topology.ports(from).iter().enumerate().map(cost));
        let least = costs.iter().flatten().min();
        // With no way left, the uplink is as good as any.
        least.map_or(vec![0], |least| (0..costs.len()).filter(|&index| costs[index] == Some(*least)).collect())
    }

    /// The ports that a packet leaves by on its way from one endpoint or accelerator to another.
    pub fn path(&self, from: NodeId, to: NodeId) -> Option<Hops<Port>> {
        self.path_by(if self.topology.is_multihomed(from) { self.first_ports(from, to)[0] } else { 0 }, from, to)
    }

    /// The same, beginning with this port.
    pub fn path_by(&self, first: usize, from: NodeId, to: NodeId) -> Option<Hops<Port>> {
        let mut port = self.topology.ports(from)[first];
        let mut path = smallvec![port];
        while port.peer != to {
            port = self.topology.ports(port.peer)[self.next_port(port.peer, self.topology.address(from), to, 0)?];
            path.push(port);
            debug_assert!(path.len() <= self.topology.switches().len() + 1, "a path crosses no switch twice");
        }
        Some(path)
    }

    fn around(topology: Arc<Topology>, avoided: Failures) -> Arc<Self> {
        let rows = topology.switches().iter().map(|_| OnceLock::new()).collect();
        let many = topology.switches().iter().filter(|_| topology.switches().len() > 4 * NEAR);
        let vicinities = many.map(|_| OnceLock::new()).collect();
        Arc::new(Self { topology, avoided, rows, vicinities, dividers: OnceLock::new(), successor: Mutex::default() })
    }

    fn is_regular(&self) -> bool {
        self.topology.shape().is_some() && self.avoided == Failures::default()
    }

    /// The port of `to` by which packets from `switch` reach it.
    #[inline]
    fn last_hop(&self, switch: NodeId, to: NodeId) -> Option<&Port> {
        let ports = self.topology.ports(to);
        if ports.len() == 1 {
            return ports.first();
        }
        let mut open = ports.iter().filter(|port| self.avoided.allows(port));
        match open.clone().find(|port| port.peer == switch) {
            None if self.is_regular() => open.next(),
            None => open.min_by_key(|port| self.hops(switch, port.peer)),
            direct => direct,
        }
    }

    fn hops(&self, from: NodeId, to: NodeId) -> u32 {
        let topology = &*self.topology;
        if topology.trunks(to).is_empty() {
            return if from == to { 0 } else { UNREACHABLE };
        }
        let row =
            self.rows[topology.switch_index(to)].get_or_init(|| topology.hops_from(to, |p| self.avoided.allows(p)));
        row[topology.switch_index(from)]
    }

    /// The ports of `from` that lead closer to another switch.
    fn closer(&self, from: NodeId, to: NodeId) -> impl Iterator<Item = usize> {
        let near =
            self.vicinities.get(self.topology.switch_index(to)).map(|near| near.get_or_init(|| self.vicinity(to)));
        let near = near.and_then(|near| {
            let beyond = || self.neighbours(from).any(|peer| near.contains_key(&peer)).then_some(UNREACHABLE);
            Some((near, near.get(&from).copied().or_else(beyond)?))
        });
        let hops = near.map_or_else(|| self.hops(from, to), |(_, hops)| hops);
        let is_closer = move |peer| match near {
            Some((near, _)) => near.get(&peer).is_some_and(|&theirs| theirs < hops),
            None => self.hops(peer, to) < hops,
        };
        let ports = self.topology.trunks(from).iter().enumerate();
        ports.filter(move |(_, port)| self.avoided.allows(port) && is_closer(port.peer)).map(|(index, _)| index)
    }

    fn neighbours(&self, switch: NodeId) -> impl Iterator<Item = NodeId> {
        self.topology.trunks(switch).iter().filter(|port| self.avoided.allows(port)).map(|port| port.peer)
    }

    fn vicinity(&self, centre: NodeId) -> Vicinity {
        let (mut near, mut rim) = (Vicinity::from([(centre, 0)]), BTreeSet::from([centre]));
        for hops in 1.. {
            let next = rim.iter().flat_map(|&switch| self.neighbours(switch)).filter(|peer| !near.contains_key(peer));
            let next = Vec::from_iter(next.take(NEAR));
            if next.is_empty() || near.len() + next.len() > NEAR {
                break;
            }
            rim = next.into_iter().collect();
            near.extend(rim.iter().map(|&switch| (switch, hops)));
        }
        near
    }

    fn trunk_toward(&self, from: NodeId, to: NodeId, ecmp_key: u32, source: GlobalId) -> Option<usize> {
        let topology = &*self.topology;
        let first = topology.switches()[0].0;
        if let Some(shape) = topology.shape().filter(|_| self.is_regular()) {
            return match shape.route(from.0 - first, to.0 - first, ecmp_key, source.0) {
                NextHop::Port(port) => Some(port as usize),
                NextHop::Switch(next) => topology.port_to(from, NodeId(first + next)),
                NextHop::None => None,
            };
        }
        if let Some(direct) =
            topology.port_to(from, to).filter(|&port| self.avoided.allows(&topology.ports(from)[port]))
        {
            return Some(direct);
        }
        let closer = || self.closer(from, to);
        let choice = ecmp_key / self.dividers.get_or_init(|| dividers(topology))[topology.switch_index(from)];
        closer().nth(choice.checked_rem(closer().count() as u32)? as usize)
    }
}

/// For each switch, how many ways there were to climb to its level from the switches that have endpoints.
///
/// Those choices used up the low digits of the destination, so the switch divides them off before it makes its own.
/// On a fat tree that is written out as a graph, this is the routing of [`crate::topology::Shape::FatTree`].
fn dividers(topology: &Topology) -> Vec<u32> {
    let (index, count) = (|switch| topology.switch_index(switch), topology.switches().len());
    let (mut levels, mut dividers) = (vec![UNREACHABLE; count], vec![1u32; count]);
    let edges: BTreeSet<_> = topology.endpoints().iter().map(|&endpoint| topology.switch_of(endpoint)).collect();
    edges.iter().for_each(|&edge| levels[index(edge)] = 0);
    let mut queue = VecDeque::from_iter(edges);
    while let Some(switch) = queue.pop_front() {
        let level = levels[index(switch)];
        let peers = topology.trunks(switch).iter().map(|port| port.peer);
        let above: Vec<_> = peers.filter(|&peer| levels[index(peer)] > level).collect();
        let ways = dividers[index(switch)].saturating_mul(above.len() as u32);
        for peer in above {
            dividers[index(peer)] = dividers[index(peer)].max(ways);
            if std::mem::replace(&mut levels[index(peer)], level + 1) == UNREACHABLE {
                queue.push_back(peer);
            }
        }
    }
    dividers
}
