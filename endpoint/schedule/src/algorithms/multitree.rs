//! MultiTree (Huang et al., ISCA 2021): every rank roots a tree, which carries its share of the vector.
//!
//! The trees are grown together, step by step, so that no two use a link in the same step. Played backwards they
//! are a reduce-scatter, and forwards an all-gather. A broadcast or a reduce has only one root, and uses the
//! pipelined trees of `packing` instead.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use genz_collective::{GroupPlan, RankSet};
use genz_fabric::topology::Topology;
use serde::Serialize;

use super::builder::{Builder, Hop, Links};
use super::call::{Call, Pattern, cut};
use super::network::Network;
use super::packing::{Packing, Source};

/// The trees of a set of ranks.
pub struct Forest {
    network: Arc<Network>,
    /// For each root, each member's place in its tree. A hop's turn is its step, from 1.
    trees: Vec<Vec<Links>>,
    steps: u32,
}

/// A line of one node's table: what it sends in one step of an all-reduce.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Row {
    /// What the node does.
    pub operation: Operation,
    /// The root of the tree, unless the node is idle.
    pub flow: Option<u32>,
    /// The node's parent in that tree: whom a reduce goes to, or whom a gather waits for.
    pub parent: Option<u32>,
    /// Whom a reduce waits for, or whom a gather goes to in this step.
    pub children: Vec<u32>,
    /// From 1. The all-gather's steps follow the reduce-scatter's.
    pub step: u32,
    /// The first byte of the share.
    pub offset: usize,
    /// The bytes in the share.
    pub size: usize,
}

/// The operation of a [`Row`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    /// Sends a partial sum towards the root.
    Reduce,
    /// Passes a finished share away from the root.
    Gather,
    /// Sends nothing.
    Idle,
}

impl Forest {
    /// The trees of `members`, or of the whole group. They are built once for each plan and set.
    pub fn of(topology: &Arc<Topology>, plan: &GroupPlan, members: Option<&RankSet>) -> Arc<Self> {
        plan.shared.get(members.cloned(), || {
            // Serving the trees with more height left first suits uneven graphs, but is no sure gain. Try both.
            let [in_turn, by_height] =
                [false, true].map(|by_height| Self::grow(Network::of(topology, plan, members), by_height));
            if in_turn.steps < by_height.steps { in_turn } else { by_height }
        })
    }

    /// The steps in a reduce-scatter, and as many again in an all-gather.
    pub fn steps(&self) -> u32 {
        self.steps
    }

    /// The ranks, each of which is a root.
    pub fn ranks(&self) -> &[u32] {
        &self.network.order.ranks
    }

    /// The links of the tree that one of the [`Forest::ranks`] roots, as step, parent and child, in rising order.
    pub fn tree(&self, root: u32) -> Vec<(u32, u32, u32)> {
        let places = self.trees[self.network.order.position(root)].iter().zip(self.ranks());
        let mut links: Vec<_> =
            places.filter_map(|(at, &child)| at.parent.map(|up| (up.turn, up.rank, child))).collect();
        links.sort_unstable();
        links
    }

    /// The table of one of the [`Forest::ranks`], for an all-reduce of `count` elements.
    pub fn table(&self, rank: u32, count: usize, element_size: usize) -> Vec<Row> {
        let mut rows = Vec::new();
        for (root, share) in cut(count, element_size, self.trees.len()).enumerate() {
            self.add_rows(&mut rows, root, rank, share);
        }
        let busy: RankSet = rows.iter().map(|row| row.step).collect();
        rows.extend((1..=2 * self.steps).filter(|&step| !busy.contains(step)).map(Row::idle));
        rows.sort_by_key(|row| row.step);
        rows
    }

    fn add_rows(&self, rows: &mut Vec<Row>, root: usize, rank: u32, share: Range<usize>) {
        let Links { parent, children, .. } = self.links(root, rank);
        let row = |operation, step, children: &[Hop]| Row {
            operation,
            flow: Some(self.ranks()[root]),
            parent: parent.map(|hop| hop.rank),
            children: children.iter().map(|hop| hop.rank).collect(),
            step,
            offset: share.start,
            size: share.len(),
        };
        rows.extend(parent.map(|hop| row(Operation::Reduce, self.steps + 1 - hop.turn, children)));
        let by_step = children.chunk_by(|a, b| a.turn == b.turn);
        rows.extend(by_step.map(|together| row(Operation::Gather, self.steps + together[0].turn, together)));
    }

    fn links(&self, root: usize, rank: u32) -> &Links {
        &self.trees[root][self.network.order.position(rank)]
    }

    /// For each tree, the ranks that have one of `givers` at or below them.
    fn fed_by(&self, givers: &RankSet) -> Vec<RankSet> {
        let in_tree = |root| {
            let mut fed = RankSet::new();
            for giver in givers.iter() {
                let mut next = Some(giver);
                while let Some(rank) = next.filter(|&rank| fed.insert(rank)) {
                    next = self.links(root, rank).parent.map(|hop| hop.rank);
                }
            }
            fed
        };
        (0..self.trees.len()).map(in_tree).collect()
    }

    fn grow(network: Arc<Network>, by_height: bool) -> Self {
        let mut trees: Vec<GrowingTree> = (0..network.len()).map(|root| GrowingTree::new(&network, root)).collect();
        let mut steps = 0;
        loop {
            let mut growing: Vec<&mut GrowingTree> = trees.iter_mut().filter(|tree| !tree.missing.is_empty()).collect();
            if growing.is_empty() {
                break;
            }
            steps += 1;
            growing.iter_mut().for_each(|tree| tree.begin_step());
            if by_height {
                growing.sort_by_key(|tree| Reverse(tree.missing.last().map(|&(hops, _)| hops)));
            }
            let mut free = network.widths.clone();
            while !growing.is_empty() {
                growing.retain_mut(|tree| tree.add_one(&network, &mut free, steps));
            }
        }
        Self { trees: trees.into_iter().map(|tree| tree.places).collect(), steps, network }
    }
}

impl Row {
    fn idle(step: u32) -> Self {
        Self { operation: Operation::Idle, flow: None, parent: None, children: Vec::new(), step, offset: 0, size: 0 }
    }
}

pub(super) fn run(call: &Call, builder: &mut Builder) {
    if matches!(call.pattern, Pattern::Broadcast | Pattern::Reduce) {
        let packing = Packing::of(call.topology, call.plan, None, Source::Root(call.root));
        let trees = packing.links(call.me);
        for (id, tile) in call.tiles(packing.depth, trees.len()).enumerate() {
            let (_, links) = &trees[id % trees.len()];
            call.flow(builder, id, tile, links, links);
        }
        return;
    }
    let forest = Forest::of(call.topology, call.plan, call.members);
    if matches!(call.pattern, Pattern::Scatter | Pattern::Gather) {
        return pass_blocks(call, builder, &forest);
    }
    let fed = call
        .givers
        .map(|givers| call.plan.shared.get((call.members.cloned(), givers.clone()), || forest.fed_by(givers)));
    for (root, share) in call.shares(forest.ranks()) {
        let links = forest.links(root, call.me);
        let mut up = Links { only_relays: !call.gives(call.me), ..links.backwards(forest.steps) };
        if let Some(fed) = &fed {
            up.parent = up.parent.filter(|_| fed[root].contains(call.me));
            up.children.retain(|child| fed[root].contains(child.rank));
        }
        call.flow(builder, root, share, &up, &links.after(forest.steps));
    }
    // Keeping each link's messages in the order of their steps is all the lockstep that is needed.
    match forest.network.width(forest.network.order.position(call.me)) {
        1 => builder.send_at_most(1),
        _ => builder.send_in_turn_to_each(),
    }
}

/// Each block follows the root's tree between the root and its owner.
fn pass_blocks(call: &Call, builder: &mut Builder, forest: &Forest) {
    let tree = forest.network.order.position(call.root);
    for &owner in forest.ranks() {
        let parent = |&rank: &u32| forest.links(tree, rank).parent.map(|hop| hop.rank);
        let mut path: Vec<u32> = std::iter::successors(Some(owner), parent).collect();
        if call.pattern == Pattern::Scatter {
            path.reverse();
        }
        if let Some(at) = path.iter().position(|&rank| rank == call.me) {
            call.relay(builder, owner, &Links::new(path[..at].last().copied(), path.get(at + 1).copied()));
        }
    }
}

/// A tree while it grows.
struct GrowingTree {
    places: Vec<Links>,
    joined: Vec<bool>,
    /// Members yet to join and their hops from the root, the furthest last. Only the last is kept up to date.
    missing: Vec<(u32, usize)>,
    /// Members that joined in earlier steps and may still have a neighbour outside, in the order in which they joined.
    parents: VecDeque<usize>,
    /// Parents that can do no more in this step, and after them the members that joined in it.
    resting: Vec<usize>,
    newcomers: Vec<usize>,
}

impl GrowingTree {
    fn new(network: &Network, root: usize) -> Self {
        let mut missing: Vec<_> = network.hops_from(root).into_iter().zip(0..).filter(|&(hops, _)| hops > 0).collect();
        missing.sort_unstable();
        Self {
            places: vec![Links::default(); network.len()],
            joined: (0..network.len()).map(|member| member == root).collect(),
            missing,
            parents: VecDeque::new(),
            resting: Vec::new(),
            newcomers: vec![root],
        }
    }

    fn begin_step(&mut self) {
        self.parents.extend(self.resting.drain(..).chain(self.newcomers.drain(..)));
    }

    /// Adds a member over links that are still free, and says whether there was one.
    fn add_one(&mut self, network: &Network, free: &mut [u32], step: u32) -> bool {
        // Within a step links only fill up, so a parent that fails once is not tried again.
        while let Some(&parent) = self.parents.front().filter(|_| !self.missing.is_empty()) {
            let edges = &network.edges[parent];
            let can_send = free[edges[0].ports[0] as usize] > 0;
            let mut outside = edges.iter().filter(|edge| !self.joined[edge.to]).peekable();
            let has_work = !can_send || outside.peek().is_some();
            if can_send && let Some(edge) = outside.find(|edge| edge.ports.iter().all(|&port| free[port as usize] > 0))
            {
                edge.ports.iter().for_each(|&port| free[port as usize] -= 1);
                self.join(&network.order.ranks, parent, edge.to, step);
                return true;
            }
            self.resting.extend(self.parents.pop_front().filter(|_| has_work));
        }
        false
    }

    fn join(&mut self, ranks: &[u32], parent: usize, child: usize, turn: u32) {
        self.places[parent].children.push(Hop { rank: ranks[child], turn });
        self.places[child].parent = Some(Hop { rank: ranks[parent], turn });
        self.joined[child] = true;
        self.newcomers.push(child);
        while self.missing.pop_if(|&mut (_, member)| self.joined[member]).is_some() {}
    }
}
