//! What every algorithm is given: one collective as one rank sees it, and the ways to cut its vector and move the pieces.

use std::ops::Range;
use std::sync::Arc;

use genz_collective::{Blocks, Counts, GroupPlan, RankSet};
use genz_fabric::limits;
use genz_fabric::topology::Topology;
use genz_wire::collective::{Algorithm, Kind};

use super::builder::{Builder, Data, Links, Tag};
use super::ring_order::RingOrder;
use crate::{Area, Region};

/// How a collective moves data. A filter is applied beforehand, and a barrier is an all-reduce of nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pattern {
    Broadcast,
    Scatter,
    Gather,
    AllGather,
    Reduce,
    AllReduce,
    ReduceScatter,
    AllToAll,
}

impl Pattern {
    pub fn of(kind: Kind) -> Option<Self> {
        Some(match kind {
            Kind::Broadcast => Self::Broadcast,
            Kind::Scatter => Self::Scatter,
            Kind::Gather => Self::Gather,
            Kind::AllGather => Self::AllGather,
            Kind::Reduce | Kind::MapReduce => Self::Reduce,
            Kind::Barrier | Kind::AllReduce | Kind::AllMapReduce => Self::AllReduce,
            Kind::ReduceScatter => Self::ReduceScatter,
            Kind::AllToAll => Self::AllToAll,
            _ => return None,
        })
    }
}

/// One ordinary collective, as one rank sees it.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub topology: &'a Arc<Topology>,
    pub plan: &'a GroupPlan,
    pub algorithm: Algorithm,
    pub pattern: Pattern,
    /// `None` is the whole group. Only an all-reduce runs among fewer.
    pub members: Option<&'a RankSet>,
    /// The members that have an input, if not all do. Only the ring and MultiTree all-reduces allow that.
    pub givers: Option<&'a RankSet>,
    pub me: u32,
    pub root: u32,
    /// Elements in a block.
    pub count: usize,
    pub element_size: usize,
    /// As the caller asked; 0 leaves it open.
    pub tiles: usize,
    pub input: Data,
    pub counts: Option<&'a Counts>,
    pub leg: Option<u32>,
}

impl Call<'_> {
    pub fn ring(&self) -> Arc<RingOrder> {
        RingOrder::ring(self.topology, self.plan, self.members)
    }

    pub fn gives(&self, rank: u32) -> bool {
        self.givers.is_none_or(|givers| givers.contains(rank))
    }

    pub fn bytes(&self) -> usize {
        self.count * self.element_size
    }

    /// A rank's bytes in a vector that has a block for each.
    pub fn block(&self, rank: u32) -> Range<usize> {
        self.blocks().of(rank)
    }

    pub fn blocks(&self) -> Blocks<'_> {
        Blocks {
            kind: Kind::AllToAll,
            root: self.root,
            count: self.count,
            counts: self.counts,
            unit: self.element_size,
        }
    }

    /// A block in `parts` even pieces, or fewer so that none is empty. An empty block is one piece.
    pub fn cut(&self, parts: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        cut(self.count, self.element_size, parts)
    }

    /// A block as the tiles of a pipeline `depth` links long, to be dealt out in turn to `trees` trees.
    pub fn tiles(&self, depth: usize, trees: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        // Filling the pipeline takes `depth` tiles' time, and each tile costs about this much more than its bytes.
        let cost_bytes = (self.plan.messages.cost_bytes as usize).max(1 << 10);
        let best = (self.bytes().saturating_mul(depth * trees) / cost_bytes).isqrt();
        // In smaller tiles, an endpoint's processor would be slower than its link.
        let tiles = match (self.tiles, best.min(self.bytes() / cost_bytes)) {
            (0, 0 | 1) => 1,
            (0, tiles) => tiles.next_multiple_of(trees),
            (asked, _) => asked,
        };
        self.cut(tiles.min(limits::SCHEDULE_PIECES.max as usize / self.plan.size() as usize))
    }

    /// Who owns each piece, as a position in `ranks`, and the piece. Blocks go to their own ranks.
    pub fn shares(&self, ranks: &[u32]) -> Vec<(usize, Range<usize>)> {
        match self.pattern {
            Pattern::AllGather | Pattern::ReduceScatter => ranks.iter().map(|&r| self.block(r)).enumerate().collect(),
            _ => self.cut(ranks.len()).enumerate().collect(),
        }
    }

    /// Carries one piece along this rank's links in its trees. The pattern decides which of the two trees are used.
    pub fn flow(&self, builder: &mut Builder, id: usize, piece: Range<usize>, up: &Links, down: &Links) {
        let place = output(piece.clone());
        let (own, at_top) = (self.input.part(piece.clone()), up.parent.is_none());
        match self.pattern {
            Pattern::AllReduce => {
                let sum = builder.up(id, up, own, Some(place));
                builder.down(id, down, sum, place);
            }
            Pattern::Reduce => _ = builder.up(id, up, own, at_top.then_some(place)),
            Pattern::ReduceScatter => _ = builder.up(id, up, own, at_top.then_some(output(0..piece.len()))),
            Pattern::AllGather => _ = builder.down(id, down, self.input.part(0..piece.len()), place),
            _ => _ = builder.down(id, down, own, place),
        }
    }

    /// Passes the block of a scatter or a gather that belongs to `owner` along a path that this rank is on.
    pub fn relay(&self, builder: &mut Builder, owner: u32, path: &Links) {
        let (whole, block) = (0..self.block(owner).len(), self.block(owner));
        let (from, to) = if self.pattern == Pattern::Scatter { (block, whole) } else { (whole, block) };
        match (path.parent, path.children.first()) {
            (None, Some(&next)) => builder.send(next, Tag::down(owner as usize), self.input.part(from)),
            (_, next) => {
                let into = if next.is_none() { output(to) } else { builder.scratch(to.len()) };
                builder.down(owner as usize, path, self.input.part(from), into);
            }
        }
    }
}

pub(super) fn cut(count: usize, element_size: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = parts.clamp(1, count.max(1));
    (0..parts).map(move |part| nth_part(0..count * element_size, element_size, part, parts))
}

/// One of `parts` even pieces of these bytes. It may be empty.
pub(crate) fn nth_part(bytes: Range<usize>, element_size: usize, part: usize, parts: usize) -> Range<usize> {
    let count = bytes.len() / element_size;
    let edge = |part: usize| bytes.start + (count / parts * part + part.min(count % parts)) * element_size;
    edge(part)..edge(part + 1)
}

pub(super) fn output(bytes: Range<usize>) -> Region {
    Region::new(Area::Output, bytes.start, bytes.len())
}
