//! One slot for consecutive segments that every child so far has brought as one train.
//!
//! Their slots would all count the same contributions, so it counts them once, and keeps the payloads side by side. It
//! is only a shortcut: once it is complete, or anything else comes for its segments' slots, those take over.

use genz_collective::RankSet;
use genz_reduce::Flags;
use genz_wire::MAX_PAYLOAD;
use genz_wire::collective::Head;
use genz_wire::train::Train;

use crate::combine::{Combiner, Contributions};
use crate::payload::{Block, BufferPool};

pub struct TrainSlot {
    /// The first request for its first segment.
    pub first: Head,
    pub contributions: Contributions,
    /// For each segment: what combining has raised.
    pub flags: Vec<Flags>,
    /// Empty until a train has had its turn.
    pub sums: Vec<Block>,
    /// Trains that came ahead of their turn to be combined, each with its child.
    pub early: Vec<(u32, Vec<Block>)>,
    combiner: Combiner,
}

impl TrainSlot {
    pub fn new(first: Head, count: u32, combiner: Combiner) -> Self {
        let flags = vec![Flags::default(); count as usize];
        Self { first, contributions: Contributions::default(), flags, sums: Vec::new(), early: Vec::new(), combiner }
    }

    pub fn count(&self) -> u32 {
        self.flags.len() as u32
    }

    /// Whether it has a child's request for `segment`.
    pub fn holds(&self, child: u32, segment: u32) -> bool {
        segment.wrapping_sub(self.first.segment) < self.count() && self.contributions.seen.contains(child)
    }

    /// Whether a child's `count` segments from `first` on are just what it lacks of that child.
    pub fn awaits(&self, child: u32, first: u32, count: u32) -> bool {
        (first, count) == (self.first.segment, self.count()) && !self.contributions.seen.contains(child)
    }

    /// Whether any of `count` segments from `first` on uses one of its segments' slots.
    pub fn overlaps(&self, first: u32, count: u32, window: u32) -> bool {
        let ahead = (first % window + window - self.first.segment % window) % window;
        ahead < self.count() || ahead + count > window
    }

    /// Takes a train that it awaits, which `head` leads. All children take part, or `only` these.
    pub fn add(&mut self, child: u32, head: &Head, train: Train<'_>, only: Option<&RankSet>, pool: &mut BufferPool) {
        let is_new = self.contributions.add(child, head);
        debug_assert!(is_new, "P5: a repeated train goes to the slots, which count it once");
        if self.combiner.ordered && self.contributions.is_early(only) {
            return self.early.push((child, pool.copy_train(train.payloads())));
        }
        self.fold(train.payloads(), pool);
        while let Some(due) = self.contributions.next_due(only) {
            let place = self.early.iter().position(|&(child, _)| child == due).expect("an early train is kept");
            let (_, blocks) = self.early.swap_remove(place);
            self.fold(blocks.iter().map(|block| &block.0), pool);
            pool.free_train(blocks);
        }
    }

    #[inline(always)]
    fn fold<'a>(&mut self, payloads: impl Iterator<Item = &'a [u8; MAX_PAYLOAD]>, pool: &mut BufferPool) {
        if self.sums.is_empty() {
            return self.sums = pool.copy_train(payloads);
        }
        for ((Block(sum), flags), payload) in self.sums.iter_mut().zip(&mut self.flags).zip(payloads) {
            *flags |= self.combiner.combine(sum, payload);
        }
    }
}
