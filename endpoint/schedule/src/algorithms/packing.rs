//! Trees that carry a pipeline of tiles side by side, sharing as few links as they can.
//!
//! A pipeline runs at the pace of its busiest link, so the aim is to make that link's load least. Each tree is grown
//! by cheapest edges, where a link costs more the fuller it is, and then the trees take turns to be pulled up and
//! grown again. From one rank of a torus this finds four trees with no link in common; on a star, a chain.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use genz_collective::{GroupPlan, RankSet};
use genz_fabric::rng::Rng;
use genz_fabric::topology::Topology;

use super::builder::Links;
use super::network::Network;

/// Edges to look at for each number of trees tried. It bounds the search in a large, densely connected group.
const EFFORT: usize = 1 << 21;

/// Where the tiles come from.
#[derive(Clone, PartialEq)]
pub(super) enum Source {
    /// One rank, which is the root of every tree.
    Root(u32),
    /// Each of `senders` sends every tile to the root of its tree, which is one of `tree_roots`.
    Several { senders: RankSet, tree_roots: RankSet },
}

pub(super) struct Packing {
    network: Arc<Network>,
    trees: Vec<Tree>,
    /// The links on the longest way down.
    pub depth: usize,
    /// The share of the vector that the busiest link carries.
    load: f64,
}

#[derive(Clone, Default)]
struct Tree {
    tree_root: usize,
    /// Parents and children, each parent having come before as a child.
    branches: Vec<(usize, usize)>,
    /// Each as often as it is used.
    ports: Vec<u32>,
    depth: usize,
}

impl Packing {
    pub fn of(topology: &Arc<Topology>, plan: &GroupPlan, members: Option<&RankSet>, source: Source) -> Arc<Self> {
        plan.shared
            .get((members.cloned(), source.clone()), || Self::search(&Network::of(topology, plan, members), &source))
    }

    /// For each tree, its root and the place of `rank` in it.
    pub fn links(&self, rank: u32) -> Vec<(u32, Links)> {
        let (me, ranks) = (self.network.order.position(rank), &self.network.order.ranks);
        let place = |tree: &Tree| {
            let parent = tree.branches.iter().find(|&&(_, child)| child == me).map(|&(parent, _)| ranks[parent]);
            let children = tree.branches.iter().filter(|&&(parent, _)| parent == me).map(|&(_, child)| ranks[child]);
            (ranks[tree.tree_root], Links::new(parent, children))
        };
        self.trees.iter().map(place).collect()
    }

    /// Whether it is quicker than an ordinary all-reduce, which takes the vector twice through the narrowest rank.
    /// The margin is for filling the pipeline.
    pub fn beats_all_reduce(&self) -> bool {
        self.load < 1.8 / narrowest(&self.network)
    }

    fn search(network: &Arc<Network>, source: &Source) -> Self {
        let members = |ranks: &RankSet| ranks.iter().map(|rank| network.order.position(rank)).collect::<Vec<_>>();
        let (senders, tree_roots) = match source {
            Source::Root(root) => (Vec::new(), vec![network.order.position(*root)]),
            Source::Several { senders, tree_roots } => (members(senders), members(tree_roots)),
        };
        let feed = |tree_root| senders.iter().flat_map(|&sender| network.route(sender, tree_root)).collect();
        let feeds: Vec<(usize, Vec<u32>)> = tree_roots.iter().map(|&tree_root| (tree_root, feed(tree_root))).collect();
        let work = 1 + network.edges.iter().map(Vec::len).sum::<usize>() + senders.len() * tree_roots.len();

        // One tree for each link of the source is often perfect. More can split an awkward graph's load more finely.
        let fewest = network.width(*senders.first().unwrap_or(&tree_roots[0])).min(12) as usize;
        let mut best = Self::improve(network, &feeds, fewest, EFFORT / work);
        for count in [12, tree_roots.len().clamp(16, 32)] {
            if !best.is_perfect() && count * work <= EFFORT {
                let other = Self::improve(network, &feeds, count, EFFORT / work);
                best = if other.load < best.load { other } else { best };
            }
        }
        best
    }

    fn improve(network: &Arc<Network>, feeds: &[(usize, Vec<u32>)], count: usize, regrowths: usize) -> Self {
        let mut traffic = Traffic { network, uses: vec![0; network.widths.len()], rng: Rng::new(0) };
        let mut trees = vec![Tree::default(); count];
        let mut best = Self { network: Arc::clone(network), trees: Vec::new(), depth: 0, load: f64::INFINITY };
        for _ in 0..(regrowths / count).clamp(1, 64) {
            for tree in &mut trees {
                tree.ports.iter().for_each(|&port| traffic.uses[port as usize] -= 1);
                *tree = traffic.grow(feeds);
            }
            let (load, depth) = (traffic.peak() / count as f64, trees.iter().map(|tree| tree.depth).max().unwrap_or(0));
            if (load, depth) < (best.load, best.depth) {
                (best.load, best.depth, best.trees) = (load, depth, trees.clone());
            }
        }
        best
    }

    /// Every rank must take in the whole vector, so nothing can beat the narrowest one's link.
    fn is_perfect(&self) -> bool {
        self.load <= 1.0 / narrowest(&self.network)
    }
}

fn narrowest(network: &Network) -> f64 {
    (0..network.len()).map(|member| network.width(member)).min().map_or(1.0, f64::from)
}

/// How many trees use each port.
struct Traffic<'a> {
    network: &'a Network,
    uses: Vec<u32>,
    rng: Rng,
}

impl Traffic<'_> {
    fn peak(&self) -> f64 {
        let loads =
            self.uses.iter().zip(&self.network.widths).map(|(&uses, &width)| f64::from(uses) / f64::from(width));
        loads.fold(0.0, f64::max)
    }

    /// What one more use of `ports` adds to the sum of every load's eighth power, which the busiest ports dominate.
    fn cost(&self, ports: &[u32]) -> f64 {
        // Plain products give the same bits on every machine, which `powi` does not promise; all ranks must agree.
        let eighth = |load: f64| (0..3).fold(load, |power, _| power * power);
        let rise = |&port: &u32| {
            let (uses, width) = (f64::from(self.uses[port as usize]), f64::from(self.network.widths[port as usize]));
            eighth((uses + 1.0) / width) - eighth(uses / width)
        };
        ports.iter().map(rise).sum()
    }

    fn take(&mut self, tree: &mut Tree, ports: &[u32]) {
        ports.iter().for_each(|&port| self.uses[port as usize] += 1);
        tree.ports.extend(ports);
    }

    /// Prim's algorithm, from the root that is cheapest to feed.
    fn grow(&mut self, feeds: &[(usize, Vec<u32>)]) -> Tree {
        let network = self.network;
        let priced = feeds.iter().map(|feed| (self.cost(&feed.1).to_bits(), self.rng.next_u64(), feed));
        let Some((_, _, (tree_root, feed))) = priced.min() else { return Tree::default() };
        let mut tree = Tree { tree_root: *tree_root, ..Tree::default() };
        self.take(&mut tree, feed);

        let mut depths = vec![None; network.len()];
        // Ordered by cost, whose bits sort as it does. Ties go to the shallower parent and then to chance.
        let mut offers = BinaryHeap::new();
        let mut newest = Some((*tree_root, 0));
        while let Some((member, depth)) = newest.take() {
            depths[member] = Some(depth);
            tree.depth = tree.depth.max(depth);
            for (index, edge) in network.edges[member].iter().enumerate().filter(|(_, edge)| depths[edge.to].is_none())
            {
                offers.push(Reverse((self.cost(&edge.ports).to_bits(), depth, self.rng.next_u64(), member, index)));
            }
            while newest.is_none() && tree.branches.len() + 1 < network.len() {
                let Some(Reverse((quoted, depth, luck, parent, index))) = offers.pop() else { break };
                let edge = &network.edges[parent][index];
                if depths[edge.to].is_some() {
                    continue;
                }
                // The tree's own growth may have made the edge dearer since it was offered.
                let cost = self.cost(&edge.ports).to_bits();
                if cost > quoted {
                    offers.push(Reverse((cost, depth, luck, parent, index)));
                    continue;
                }
                self.take(&mut tree, &edge.ports);
                tree.branches.push((parent, edge.to));
                newest = Some((edge.to, depth + 1));
            }
        }
        tree
    }
}
