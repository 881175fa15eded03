//! Consecutive segments that every child so far has brought as one train.
//!
//! Their slots would all hold the same tally, so a convoy keeps one for all, with the payloads side by side. It is only
//! a shortcut: once it is complete, or anything else comes for its slots, it is broken up into them.

use genz_collective::RankSet;
use genz_reduce::Flags;
use genz_wire::MAX_PAYLOAD;
use genz_wire::collective::Head;
use genz_wire::train::Train;

use crate::cells::{Cells, Payload, Row};
use crate::tally::{Combiner, Tally};

pub struct Convoy {
    /// The first request for its first segment.
    pub first: Head,
    pub tally: Tally,
    /// For each segment: what combining has raised.
    pub flags: Vec<Flags>,
    pub sums: Option<Row>,
    /// Trains that came ahead of their turn to be combined, each with its child.
    pub parked: Vec<(u32, Row)>,
}

impl Convoy {
    pub fn new(first: Head, count: u32) -> Self {
        let flags = vec![Flags::default(); count as usize];
        Self { first, tally: Tally::default(), flags, sums: None, parked: Vec::new() }
    }

    pub fn count(&self) -> u32 {
        self.flags.len() as u32
    }

    /// Whether it has a child's request for `segment`.
    pub fn holds(&self, child: u32, segment: u32) -> bool {
        segment.wrapping_sub(self.first.segment) < self.count() && self.tally.seen.contains(child)
    }

    /// Whether a child's `count` segments from `first` on are just what it lacks of that child.
    pub fn awaits(&self, child: u32, first: u32, count: u32) -> bool {
        (first, count) == (self.first.segment, self.count()) && !self.tally.seen.contains(child)
    }

    /// Whether any of `count` segments from `first` on uses one of its slots.
    pub fn shares_a_slot(&self, first: u32, count: u32, window: u32) -> bool {
        let ahead = (first % window + window - self.first.segment % window) % window;
        ahead < self.count() || ahead + count > window
    }

    /// Takes a train that it awaits, which `head` leads. All children take part, or `only` these.
    pub fn add(
        &mut self,
        combiner: &Combiner,
        only: Option<&RankSet>,
        (child, head, train): (u32, &Head, Train<'_>),
        cells: &mut Cells,
    ) {
        self.tally.add(child, head);
        if combiner.ordered && self.tally.is_early(only) {
            return self.parked.push((child, cells.copy_row(train.payloads())));
        }
        self.fold(combiner, train.payloads(), cells);
        while let Some(due) = self.tally.next_due(only)
            && let Some(place) = self.parked.iter().position(|&(child, _)| child == due)
        {
            let (_, row) = self.parked.swap_remove(place);
            self.fold(combiner, row.iter().map(|payload| &payload.0), cells);
            cells.free_row(row);
        }
    }

    #[inline(always)]
    fn fold<'a>(
        &mut self,
        combiner: &Combiner,
        payloads: impl Iterator<Item = &'a [u8; MAX_PAYLOAD]>,
        cells: &mut Cells,
    ) {
        let Some(sums) = &mut self.sums else { return self.sums = Some(cells.copy_row(payloads)) };
        for ((Payload(sum), flags), payload) in sums.iter_mut().zip(&mut self.flags).zip(payloads) {
            *flags |= combiner.combine(sum, payload);
        }
    }
}
