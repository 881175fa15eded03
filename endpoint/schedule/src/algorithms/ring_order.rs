//! Ranks in a circle that follows the topology, on which rings, chains and trees are laid out.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use genz_collective::{GroupPlan, RankSet};
use genz_fabric::NodeId;
use genz_fabric::rng::Rng;
use genz_fabric::topology::Topology;

/// Some of a group's ranks in an order.
pub(super) struct RingOrder {
    pub ranks: Vec<u32>,
    /// By rank. It means nothing for a rank that is not in the ring order.
    positions: Vec<u32>,
}

impl RingOrder {
    pub fn new(ranks: Vec<u32>) -> Self {
        let mut positions = vec![0; ranks.iter().max().map_or(0, |&rank| rank as usize + 1)];
        (0..).zip(&ranks).for_each(|(position, &rank)| positions[rank as usize] = position);
        Self { ranks, positions }
    }

    /// `members`, or the whole group, with those in one server or on one switch together, and each near the next.
    pub fn ring(topology: &Topology, plan: &GroupPlan, members: Option<&RankSet>) -> Arc<Self> {
        plan.shared.get(members.cloned(), || {
            let servers = servers(topology, plan, members);
            if !servers.is_empty() {
                return Self::new(servers.concat());
            }
            let mut sites: BTreeMap<NodeId, Vec<u32>> = BTreeMap::new();
            for rank in ranks_of(plan, members) {
                sites.entry(topology.switch_of(plan.members[rank as usize].node)).or_default().push(rank);
            }
            let tour = CycleSearch::through(topology, sites.keys().copied());
            Self::new(tour.iter().flat_map(|switch| &sites[switch]).copied().collect())
        })
    }

    /// Rings that together use every link of the members, each with the `nic` of its sends.
    ///
    /// Across servers there is one for each rail. It enters a server by one rail and leaves by the one before, and goes
    /// through the next server backwards, so that it never changes rails between two.
    pub fn rings(topology: &Topology, plan: &GroupPlan, members: Option<&RankSet>) -> Arc<Vec<(Arc<Self>, u8)>> {
        plan.shared.get(members.cloned(), || {
            let servers = servers(topology, plan, members);
            let through = |rail: usize, (index, server): (usize, &Vec<u32>)| {
                let mut ranks = server.clone();
                ranks.rotate_left(rail % server.len());
                if index % 2 == 1 {
                    ranks.reverse();
                }
                ranks
            };
            if let Some(rails) = servers.iter().map(Vec::len).max() {
                let ring =
                    |rail| Self::new(servers.iter().enumerate().flat_map(|server| through(rail, server)).collect());
                return (0..rails).map(|rail| (Arc::new(ring(rail)), 0)).collect();
            }
            let links = plan.members.iter().map(|member| topology.ports(member.node).len()).min().unwrap_or(1);
            (0..links as u8).map(|nic| (Self::ring(topology, plan, members), nic)).collect()
        })
    }

    pub fn len(&self) -> usize {
        self.ranks.len()
    }

    pub fn position(&self, rank: u32) -> usize {
        self.positions[rank as usize] as usize
    }

    /// The rank `places` on from `rank`.
    pub fn after(&self, rank: u32, places: usize) -> u32 {
        self.ranks[(self.position(rank) + places) % self.len()]
    }

    /// How many places on from `from` it is to `to`.
    pub fn distance(&self, from: u32, to: u32) -> usize {
        (self.position(to) + self.len() - self.position(from)) % self.len()
    }
}

/// The ranks of `members`, or of the whole group, in rising order.
pub(super) fn ranks_of(plan: &GroupPlan, members: Option<&RankSet>) -> Vec<u32> {
    members.map_or_else(|| (0..plan.size()).collect(), |set| set.iter().collect())
}

/// The same, server by server. Empty unless they span servers.
fn servers(topology: &Topology, plan: &GroupPlan, members: Option<&RankSet>) -> Vec<Vec<u32>> {
    let ranks = ranks_of(plan, members);
    let mut servers = topology.by_server(&Vec::from_iter(ranks.iter().map(|&rank| plan.vertex(rank).node)));
    servers.iter_mut().flatten().for_each(|place| *place = ranks[*place as usize]);
    servers
}

/// A search for a round trip through some switches that steps between neighbours wherever it can.
///
/// It extends a path while it can, and when stuck reverses its tail to get a new end (Pósa's rotation). On meshes
/// and tori, even with holes, that finds a cycle on which no two hops share a link. Where no step to a neighbour
/// turns up it goes to the nearest switch left, which on a tree visits each subtree once.
struct CycleSearch<'a> {
    topology: &'a Topology,
    path: Vec<NodeId>,
    /// By node.
    marks: Vec<Mark>,
    rng: Rng,
    /// What is left of the work allowed for rotations, in switches looked at.
    effort: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Other,
    Wanted,
    Visited,
}

impl<'a> CycleSearch<'a> {
    const EFFORT: usize = 1 << 24;

    fn through(topology: &'a Topology, switches: impl Iterator<Item = NodeId> + Clone) -> Vec<NodeId> {
        let mut marks = vec![Mark::Other; topology.len()];
        switches.clone().for_each(|switch| marks[switch.0 as usize] = Mark::Wanted);
        let mut tour = Self { topology, path: Vec::new(), marks, rng: Rng::new(0), effort: Self::EFFORT };
        let mut next = switches.clone().next();
        for left in (0..switches.count()).rev() {
            let Some(switch) = next else { break };
            tour.marks[switch.0 as usize] = Mark::Visited;
            tour.path.push(switch);
            if left > 0 {
                next = tour.rotate_until(Self::open_neighbour).or_else(|| tour.nearest());
            }
        }
        tour.rotate_until(|tour| tour.neighbours(tour.end(), Mark::Visited).find(|&switch| switch == tour.path[0]));
        tour.path
    }

    fn end(&self) -> NodeId {
        self.path[self.path.len() - 1]
    }

    fn neighbours(&self, switch: NodeId, mark: Mark) -> impl Iterator<Item = NodeId> {
        let peers = self.topology.trunks(switch).iter().map(|port| port.peer);
        peers.filter(move |peer| self.marks[peer.0 as usize] == mark)
    }

    /// The one with the fewest ways on, which would be the first to be cut off.
    fn open_neighbour(&self) -> Option<NodeId> {
        self.neighbours(self.end(), Mark::Wanted).min_by_key(|&switch| self.neighbours(switch, Mark::Wanted).count())
    }

    fn rotate_until(&mut self, found: impl Fn(&Self) -> Option<NodeId>) -> Option<NodeId> {
        for _ in 0..64 * self.path.len() {
            let pivots: Vec<NodeId> = self.neighbours(self.end(), Mark::Visited).collect();
            if found(self).is_some() || pivots.is_empty() || self.effort < self.path.len() {
                break;
            }
            self.effort -= self.path.len();
            let pivot = *self.rng.pick(&pivots);
            let tail = self.path.iter().rposition(|&switch| switch == pivot)? + 1;
            self.path[tail..].reverse();
            // Now and then the other end gets a turn, in case it is the one in a dead end.
            if self.rng.below(8) == 0 {
                self.path.reverse();
            }
        }
        found(self)
    }

    fn nearest(&self) -> Option<NodeId> {
        let first = self.topology.switches()[0].0;
        let mut seen = vec![false; self.topology.switches().len()];
        let mut queue = VecDeque::from([self.end()]);
        while let Some(switch) = queue.pop_front() {
            for peer in self.topology.trunks(switch).iter().map(|port| port.peer) {
                if self.marks[peer.0 as usize] == Mark::Wanted {
                    return Some(peer);
                }
                if !std::mem::replace(&mut seen[(peer.0 - first) as usize], true) {
                    queue.push_back(peer);
                }
            }
        }
        None
    }
}
