//! Where each rank's block lies in a collective's vectors, whether the members' counts are equal or not.

use std::ops::Range;

use genz_fabric::rng::mix;
use genz_wire::collective::Kind;
use serde::{Deserialize, Serialize};

/// Counts that differ: one for each rank or, for an all-to-all, from each rank to each. Every member has them all.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    ranks: usize,
    /// Each row's running totals, from 0.
    rows: Vec<u64>,
    /// Each column's, in a matrix.
    columns: Vec<u64>,
    greatest: u32,
    digest: u32,
}

/// The blocks of one collective, in any unit.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a> {
    /// How data moves.
    pub kind: Kind,
    /// The root rank, if it has one.
    pub root: u32,
    /// Elements in a block, unless there are `counts`.
    pub count: usize,
    /// The blocks' own lengths.
    pub counts: Option<&'a Counts>,
    /// Units in an element.
    pub unit: usize,
}

impl Counts {
    /// From one number for each of `ranks`, or from a square of them, row by row.
    pub fn new(ranks: usize, counts: &[u32]) -> Self {
        fn totals(counts: impl Iterator<Item = u32>) -> impl Iterator<Item = u64> {
            [0].into_iter().chain(counts).scan(0, |sum, count| {
                *sum += u64::from(count);
                Some(*sum)
            })
        }
        let column = |to: usize| totals(counts[to..].iter().step_by(ranks).copied());
        Self {
            ranks,
            rows: counts.chunks(ranks).flat_map(|row| totals(row.iter().copied())).collect(),
            columns: (0..ranks).filter(|_| counts.len() == ranks * ranks).flat_map(column).collect(),
            greatest: counts.iter().copied().max().unwrap_or(0),
            digest: (counts.iter().fold(0, |all, &count| mix(!all ^ u64::from(count))) as u32).max(1),
        }
    }

    /// Whether there are as many as this collective needs, in a group of `size`.
    pub fn fit(&self, kind: Kind, size: u32) -> bool {
        let rows = if kind == Kind::AllToAll { self.ranks } else { 1 };
        kind.has_blocks() && self.ranks == size as usize && self.rows.len() == rows * (self.ranks + 1)
    }

    /// The parameters' `count` and `counts`: the greatest, and a digest of all that is never 0.
    pub fn summary(&self) -> (u32, u32) {
        (self.greatest, self.digest)
    }
}

impl Blocks<'_> {
    /// A rank's block in a vector that has one for each.
    #[inline]
    pub fn of(&self, rank: u32) -> Range<usize> {
        self.span(|counts| &counts.rows, 0, rank)
    }

    /// Where the block that moves between two ranks lies in the one's input and the other's output, if one does.
    /// For the kinds that only move data.
    #[inline]
    pub fn between(&self, from: u32, to: u32) -> Option<(Range<usize>, Range<usize>)> {
        let alone = |block: Range<usize>| 0..block.len();
        Some(match self.kind {
            Kind::Broadcast if from == self.root => (self.of(0), self.of(0)),
            Kind::Scatter if from == self.root => (self.of(to), alone(self.of(to))),
            Kind::Gather if to != self.root => return None,
            Kind::Gather | Kind::AllGather => (alone(self.of(from)), self.of(from)),
            Kind::AllToAll => {
                (self.span(|counts| &counts.rows, from, to), self.span(|counts| &counts.columns, to, from))
            }
            _ => return None,
        })
    }

    /// The lengths of what `rank` gives and gets, in a group of `size`.
    pub fn lengths(&self, rank: u32, size: u32) -> (usize, usize) {
        let (own, all) = (self.of(rank).len(), self.of(size - 1).end);
        let if_root = |len: usize| if rank == self.root { len } else { 0 };
        match self.kind {
            Kind::Broadcast => (if_root(own), own),
            Kind::Scatter => (if_root(all), own),
            Kind::Gather => (own, if_root(all)),
            Kind::AllGather => (own, all),
            Kind::Reduce | Kind::MapReduce => (own, if_root(own)),
            Kind::AllReduce | Kind::AllMapReduce => (own, own),
            Kind::ReduceScatter => (all, own),
            Kind::AllToAll => (
                self.span(|counts| &counts.rows, rank, size - 1).end,
                self.span(|counts| &counts.columns, rank, size - 1).end,
            ),
            _ => (0, 0),
        }
    }

    #[inline]
    fn span(&self, totals: impl Fn(&Counts) -> &Vec<u64>, line: u32, index: u32) -> Range<usize> {
        let edge = |index: usize| match self.counts {
            None => index * self.count * self.unit,
            Some(counts) => totals(counts)[line as usize * (counts.ranks + 1) + index] as usize * self.unit,
        };
        edge(index as usize)..edge(index as usize + 1)
    }
}
