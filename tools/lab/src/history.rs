//! What pictures need of a run beyond its report, in bounded memory. It may change in any release.
//!
//! Times count from the first workload's start.

use std::collections::BTreeMap;
use std::ops::Range;

pub use genz_fabric::levels::Levels;

/// How many workloads have their loads kept.
pub const MOST_LOADS: usize = 16;

/// A run over time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    /// The workloads from one `regroup` to the next, as indexes into the report's.
    pub generations: Vec<Range<usize>>,
    /// Those of the first [`MOST_LOADS`] workloads, and of each generation of them in which traffic ran at once.
    pub loads: Vec<Loads>,
    /// By workload and rank, for traces, and for workloads that have more collectives than the report's timeline holds.
    pub stretches: BTreeMap<(u32, u32), Stretches>,
    /// When a node was killed, a link went down, or a workload first ended without a result, and that in words.
    pub failures: Vec<(u64, String)>,
    /// Each holds until the next.
    pub levels: Vec<(u64, Levels)>,
}

/// What some workloads put on the links.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loads {
    /// Indexes into the report's.
    pub workloads: Vec<usize>,
    /// Whether this is all that the links carried meanwhile, and the workloads have loads of their own too.
    pub is_total: bool,
    /// By link, what each of its ends sent.
    pub link_bytes: Vec<[u64; 2]>,
}

/// Some of a rank's time, and how much of it went on what.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stretch {
    /// When it begins.
    pub start_ns: u64,
    /// When it ends.
    pub end_ns: u64,
    /// Computing.
    pub compute_ns: u64,
    /// Communicating, with no computation to hide that.
    pub exposed_ns: u64,
    /// In an iteration of a trace whose steps were not kept.
    pub undivided_ns: u64,
}

/// One rank's stretches. When there are too many, each two neighbours become one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stretches {
    all: Vec<Stretch>,
    /// How often they have been paired, and how many more the last is to take in.
    doublings: u32,
    room: u64,
}

impl Stretch {
    pub(crate) fn computing(start_ns: u64, end_ns: u64) -> Self {
        Self { start_ns, end_ns, compute_ns: end_ns.saturating_sub(start_ns), ..Self::default() }
    }

    pub(crate) fn exposed(start_ns: u64, end_ns: u64) -> Self {
        Self { start_ns, end_ns, exposed_ns: end_ns.saturating_sub(start_ns), ..Self::default() }
    }

    pub(crate) fn undivided(start_ns: u64, end_ns: u64) -> Self {
        Self { start_ns, end_ns, undivided_ns: end_ns.saturating_sub(start_ns), ..Self::default() }
    }

    pub(crate) fn join(self, other: Self) -> Self {
        Self {
            start_ns: self.start_ns.min(other.start_ns),
            end_ns: self.end_ns.max(other.end_ns),
            compute_ns: self.compute_ns + other.compute_ns,
            exposed_ns: self.exposed_ns + other.exposed_ns,
            undivided_ns: self.undivided_ns + other.undivided_ns,
        }
    }
}

impl Stretches {
    /// In the order in which they ended.
    pub fn all(&self) -> &[Stretch] {
        &self.all
    }

    /// Adds one, and keeps no more than `most`, which is 2 at least.
    pub(crate) fn push(&mut self, next: Stretch, most: usize) {
        if next.end_ns <= next.start_ns {
            return;
        }
        if let Some(last) = self.all.last_mut().filter(|_| self.room > 0) {
            (*last, self.room) = (last.join(next), self.room - 1);
            return;
        }
        if self.all.len() >= most {
            self.all = self.all.chunks(2).filter_map(|pair| pair.iter().copied().reduce(Stretch::join)).collect();
            self.doublings += 1;
        }
        self.all.push(next);
        self.room = (1 << self.doublings) - 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_stay_few_and_even_and_lose_no_time() {
        let mut stretches = Stretches::default();
        for start in (0..10_000).step_by(10) {
            stretches.push(Stretch::computing(start, start + 7), 16);
            stretches.push(Stretch::exposed(start + 7, start + 10), 16);
        }
        assert!(stretches.all()[..15].iter().all(|stretch| stretch.end_ns - stretch.start_ns == 640));
        let whole = stretches.all().iter().copied().reduce(Stretch::join).unwrap();
        assert_eq!(
            (stretches.all().len(), whole.end_ns, whole.compute_ns, whole.exposed_ns),
            (16, 10_000, 7_000, 3_000)
        );
    }
}
