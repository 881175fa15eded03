//! The binomial tree, and the double binary tree of Sanders, Speck and Träff.
//!
//! Both are laid on the ring order, so a subtree is a run of neighbours and most messages stay on their switch.

use std::ops::Range;

use genz_wire::MAX_PAYLOAD;

use super::builder::{Builder, Data, Links, Tag};
use super::call::{Call, Pattern, output};
use super::ring_order::RingOrder;
use crate::Region;

pub(super) fn binomial(call: &Call, builder: &mut Builder) {
    let ring = call.ring();
    let rooted = !matches!(call.pattern, Pattern::AllReduce | Pattern::AllGather | Pattern::ReduceScatter);
    let root = if rooted { call.root } else { ring.ranks[0] };
    let lengths = (0..call.counts.map_or(0, |_| ring.len())).map(|place| call.block(ring.after(root, place)).len());
    let ends = lengths.scan(0, |end, len| {
        *end += len;
        Some(*end)
    });
    let tree = Binomial { call, ring: &ring, root, place: ring.distance(root, call.me), ends: ends.collect() };
    let links = binomial_links(tree.place, ring.len(), |place| ring.after(root, place));
    let (block, whole) = (0..call.block(call.me).len(), 0..call.block(ring.len() as u32 - 1).end);
    match call.pattern {
        Pattern::Scatter => tree.scatter(builder, call.input, output(block)),
        Pattern::Gather => _ = tree.gather(builder),
        Pattern::AllGather => {
            let gathered = tree.gather(builder);
            builder.down(0, &links, gathered, output(whole));
        }
        Pattern::ReduceScatter => {
            let sum = builder.up(0, &links, call.input.part(whole), None);
            tree.scatter(builder, sum, output(block));
        }
        _ => call.flow(builder, 0, block, &links, &links),
    }
    builder.send_at_most(1);
}

/// Two binary trees carry alternate tiles. The inner ranks of one are leaves of the other, so no rank sends or
/// receives more than the vector's length each way.
pub(super) fn double(call: &Call, builder: &mut Builder) {
    let ring = call.ring();
    // A root stands outside the trees and feeds them both.
    let root = (call.pattern != Pattern::AllReduce).then_some(call.root);
    let size = ring.len() - usize::from(root.is_some());
    let first = root.map_or(ring.ranks[0], |root| ring.after(root, 1));
    let trees = [0, 1].map(|shift| {
        let rank = |label: usize| ring.after(first, (label - 1 + shift) % size);
        if root == Some(call.me) {
            return Links::new(None, size.checked_ilog2().map(|height| rank(1 << height)));
        }
        let (parent, children) = in_order((ring.distance(first, call.me) + size - shift) % size + 1, size);
        Links::new(parent.map(rank).or(root), children.into_iter().flatten().map(rank))
    });
    let depth = 2 * ring.len().ilog2() as usize;
    let mut tiles = 0;
    for (id, tile) in call.tiles(depth, 2).enumerate() {
        let (tree, turn) = (&trees[id % 2], 2 * id as u32);
        call.flow(builder, id, tile, &tree.after(turn), &tree.after(turn + 1));
        tiles += 1;
    }
    if call.pattern == Pattern::AllReduce {
        // A leaf could send all its tiles at once, which would hold up those of the other tree and leave links idle at the
        // end. So it keeps ahead of its results only by what the pipeline holds: a few tiles and a trip for each hop.
        let trip_bytes = call.plan.messages.window.unwrap_or(call.plan.window) as usize * MAX_PAYLOAD / 4;
        let lead = 2 * depth * (2 + trip_bytes * tiles / call.bytes().max(1) / 2);
        builder.limit_lead((2 * lead.min(tiles)).max(2) as u32 - 1);
    }
}

/// The neighbours of `place` in a binomial tree of `size` places with 0 at the root.
pub(super) fn binomial_links(place: usize, size: usize, rank: impl Fn(usize) -> u32) -> Links {
    Links::new((place > 0).then(|| rank(place & (place - 1))), children(place, size).map(&rank))
}

/// The places at and below `place`.
fn subtree(place: usize, size: usize) -> Range<usize> {
    place..if place == 0 { size } else { size.min(place + (1 << place.trailing_zeros())) }
}

/// The largest subtree comes first, since it has the most still to do.
fn children(place: usize, size: usize) -> impl Iterator<Item = usize> {
    let levels = subtree(place, size).len().next_power_of_two().ilog2();
    (0..levels).rev().map(move |level| place + (1 << level))
}

/// The parent and children of `label` in a binary search tree of 1 to `size` whose leaves are the odd numbers.
fn in_order(label: usize, size: usize) -> (Option<usize>, [Option<usize>; 2]) {
    let lowest = |label: usize| 1_usize << label.trailing_zeros();
    let above = |&label: &usize| Some((label - lowest(label)) | lowest(label) << 1);
    let is_top = label == 1 << size.ilog2();
    let parent = std::iter::successors(above(&label).filter(|_| !is_top), above).find(|&parent| parent <= size);
    let offsets = || (0..label.trailing_zeros()).rev().map(|level| 1 << level);
    let left = offsets().next().map(|offset| label - offset);
    (parent, [left, offsets().map(|offset| label + offset).find(|&child| child <= size)])
}

/// A scatter or gather in which a subtree's blocks travel as one message, in the order of their places.
struct Binomial<'a> {
    call: &'a Call<'a>,
    ring: &'a RingOrder,
    root: u32,
    place: usize,
    /// Where each place's block ends in the root's store, if blocks differ in length.
    ends: Vec<usize>,
}

impl Binomial<'_> {
    fn scatter(&self, builder: &mut Builder, source: Data, own: Region) {
        let store = self.store(builder);
        let blocks = match self.parent() {
            Some(parent) => builder.receive(parent, Tag::down(1), store.region),
            None => {
                let copies: Vec<_> = self
                    .blocks()
                    .map(|(ranked, placed)| builder.copy(source.part(ranked), store.part(placed).region))
                    .collect();
                builder.join(store.region, copies.into_iter().chain([source]))
            }
        };
        for child in children(self.place, self.ring.len()) {
            builder.send(self.ring.after(self.root, child), Tag::down(1), blocks.part(self.bytes_of(child)));
        }
        builder.copy(blocks.part(0..own.len), own);
    }

    /// Gives the root's output.
    fn gather(&self, builder: &mut Builder) -> Data {
        let (store, own) = (self.store(builder), 0..self.call.block(self.call.me).len());
        let mut parts = vec![builder.copy(self.call.input.part(own.clone()), store.part(own).region)];
        for child in children(self.place, self.ring.len()) {
            let into = store.part(self.bytes_of(child)).region;
            parts.push(builder.receive(self.ring.after(self.root, child), Tag::down(1), into));
        }
        let blocks = builder.join(store.region, parts);
        if let Some(parent) = self.parent() {
            builder.send(parent, Tag::down(1), blocks);
            return blocks;
        }
        let copies: Vec<_> =
            self.blocks().map(|(ranked, placed)| builder.copy(blocks.part(placed), output(ranked))).collect();
        builder.join(output(0..store.region.len), copies)
    }

    fn parent(&self) -> Option<u32> {
        (self.place > 0).then(|| self.ring.after(self.root, self.place & (self.place - 1)))
    }

    /// Room for the blocks of this rank's subtree.
    fn store(&self, builder: &mut Builder) -> Data {
        Data { region: builder.scratch(self.bytes_of(self.place).len()), after: None }
    }

    /// Where in the store the subtree of `place` lies.
    fn bytes_of(&self, place: usize) -> Range<usize> {
        let Range { start, end } = subtree(place, self.ring.len());
        self.start_of(start) - self.start_of(self.place)..self.start_of(end) - self.start_of(self.place)
    }

    fn start_of(&self, place: usize) -> usize {
        place.checked_sub(1).and_then(|last| self.ends.get(last).copied()).unwrap_or(place * self.call.bytes())
    }

    /// Where each block lies in the root's vector, and in its store.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let block = |rank| self.call.block(rank);
        (0..self.ring.len()).map(move |place| {
            (block(self.ring.after(self.root, place)), self.start_of(place)..self.start_of(place + 1))
        })
    }
}
