//! The shortest-path tree of switches that spans a group. It carries the group's multicast, and its accelerators, in
//! the order in which they lie on it, form the aggregation tree.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};

use genz_fabric::NodeId;
use genz_fabric::failures::Failures;
use genz_fabric::topology::{LinkId, Topology};

/// Searches for the centre before the best root so far is taken. Regular shapes need fewer.
const ROOT_SEARCHES: usize = 8;
const UNREACHED: u32 = u32::MAX;

/// Shortest paths from one switch to all that it can reach.
pub struct Paths {
    first_switch: u32,
    /// Nearest first.
    order: Vec<NodeId>,
    /// For each switch: its distance, and the next switch towards the root.
    steps: Vec<(u32, Option<NodeId>)>,
}

impl Paths {
    pub fn from(topology: &Topology, failures: &Failures, root: NodeId) -> Self {
        let switches = topology.switches();
        let first_switch = switches.first().map_or(0, |switch| switch.0);
        let mut paths = Self { first_switch, order: Vec::new(), steps: vec![(UNREACHED, None); switches.len()] };
        paths.steps[(root.0 - first_switch) as usize].0 = 0;
        let mut queue = VecDeque::from([root]);
        while let Some(switch) = queue.pop_front() {
            paths.order.push(switch);
            let distance = paths.distance(switch) + 1;
            for port in topology.trunks(switch) {
                let step = &mut paths.steps[(port.peer.0 - first_switch) as usize];
                if step.0 == UNREACHED && failures.allows(port) {
                    *step = (distance, Some(switch));
                    queue.push_back(port.peer);
                }
            }
        }
        paths
    }

    /// The paths from the same root that keep off the links with a `load` as far as they can, and are otherwise short.
    pub fn lightened(mut self, topology: &Topology, failures: &Failures, load: impl Fn(LinkId) -> u32) -> Self {
        let mut frontier = BinaryHeap::from([Reverse((0, 0, self.order[0], None))]);
        self.steps.fill((UNREACHED, None));
        self.order.clear();
        while let Some(Reverse((_, distance, switch, parent))) = frontier.pop() {
            if self.distance(switch) == UNREACHED {
                self.steps[(switch.0 - self.first_switch) as usize] = (distance, parent);
                self.order.push(switch);
                let open = topology.trunks(switch).iter().filter(|port| failures.allows(port));
                frontier.extend(open.map(|port| Reverse((load(port.link), distance + 1, port.peer, Some(switch)))));
            }
        }
        self
    }

    /// Paths from the candidate that is nearest to the farthest of `leaves`. Of equals, the earlier candidate wins.
    ///
    /// A search from every candidate would be quadratic. Distances from the far ends found so far bound each
    /// candidate's reach from below, and the search stops when a candidate meets its bound.
    pub fn from_centre(
        topology: &Topology,
        failures: &Failures,
        candidates: &[NodeId],
        leaves: &[NodeId],
    ) -> Option<Self> {
        let mut bounds = vec![0; candidates.len()];
        let (mut far_end, mut best) = (*leaves.first()?, None::<(u32, Self)>);
        for _ in 0..ROOT_SEARCHES {
            let from_far_end = Self::from(topology, failures, far_end);
            for (bound, &candidate) in bounds.iter_mut().zip(candidates) {
                *bound = from_far_end.distance(candidate).max(*bound);
            }
            let (&bound, &root) = bounds.iter().zip(candidates).min_by_key(|&(&bound, _)| bound)?;
            let paths = Self::from(topology, failures, root);
            far_end = *leaves.iter().max_by_key(|&&leaf| paths.distance(leaf))?;
            let reach = paths.distance(far_end);
            if best.as_ref().is_none_or(|(shortest, _)| reach < *shortest) {
                best = Some((reach, paths));
            }
            if reach <= bound {
                break;
            }
        }
        best.filter(|(reach, _)| *reach != UNREACHED).map(|(_, paths)| paths)
    }

    pub fn parent(&self, switch: NodeId) -> Option<NodeId> {
        self.steps[(switch.0 - self.first_switch) as usize].1
    }

    /// The switches on the paths to `leaves`, each after its parent.
    pub fn spanning(&self, leaves: &[NodeId]) -> Vec<NodeId> {
        let mut used = BTreeSet::new();
        for &leaf in leaves {
            let mut next = Some(leaf);
            while let Some(switch) = next.filter(|&switch| used.insert(switch)) {
                next = self.parent(switch);
            }
        }
        self.order.iter().copied().filter(|switch| used.contains(switch)).collect()
    }

    fn distance(&self, switch: NodeId) -> u32 {
        self.steps[(switch.0 - self.first_switch) as usize].0
    }
}
