//! The host algorithms: pure functions from a plan, a collective's parameters and a rank to that rank's [`Schedule`].
//!
//! Nearly all of them are one idea. The vector is cut into pieces, and each piece *flows* up one tree, being combined
//! on the way, and down another. The algorithms differ in their trees: chains for a ring, stars for `direct`, and so
//! on. Each element is combined in one place and a fixed order, so every member gets the same bits; in recursive
//! doubling, where all combine, all do so in the same order.

mod builder;
mod direct;
mod exchange;
mod hierarchy;
pub mod multitree;
mod network;
mod packing;
mod phases;
mod ring;
mod ring_order;
#[cfg(test)]
mod tests;
mod trees;

use std::ops::Range;
use std::sync::Arc;

pub use builder::Tag;
use builder::{Builder, Data};
use genz_collective::{Blocks, CollectiveParams, Counts, GroupPlan, Phase, RankSet};
use genz_fabric::limits::{self, Exceeded};
use genz_fabric::topology::Topology;
use genz_wire::collective::{Algorithm, Kind};

use self::ring_order::RingOrder;
use crate::{Area, Region, Schedule};

/// Everything that a schedule is made from.
#[derive(Clone, Copy, Debug)]
pub struct Job<'a> {
    /// The fabric.
    pub topology: &'a Arc<Topology>,
    /// The group.
    pub plan: &'a GroupPlan,
    /// The collective.
    pub params: &'a CollectiveParams,
    /// The host algorithm, which differs from that of the parameters after a fallback.
    pub algorithm: Algorithm,
    /// Bytes in an element; in a reduction, in its carried form.
    pub element_size: usize,
    /// Whose schedule to make.
    pub rank: u32,
    /// For a skewed reduction, the phase to run. All of its members get the whole vector, whatever the collective.
    pub phase: Option<&'a Phase>,
    /// The blocks' lengths, if the parameters say that they differ.
    pub counts: Option<&'a Counts>,
    /// Which leg of a long schedule to make, from 0. `None` makes all of it.
    pub leg: Option<u32>,
}

/// Why an algorithm cannot run a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// It has no way to do it.
    #[error("the {algorithm} algorithm does not offer {kind}; these do: {}", listed(offering(*kind)))]
    NotOffered {
        /// What was asked for.
        algorithm: Algorithm,
        /// The collective.
        kind: Kind,
    },
    /// Its schedules would not fit in memory.
    #[error("the group is too large for {kind} by {algorithm}: {cause}; use fewer ranks or another algorithm")]
    TooLarge {
        /// What was asked for.
        algorithm: Algorithm,
        /// The collective.
        kind: Kind,
        /// The limit that was passed.
        cause: Exceeded,
    },
}

/// Whether `algorithm` can carry out `kind`.
pub fn offers(algorithm: Algorithm, kind: Kind) -> bool {
    use Algorithm as A;
    let Some(pattern) = Pattern::of(kind) else { return false };
    match algorithm {
        A::Accelerator | A::Direct | A::Best => true,
        A::Rabenseifner | A::Hierarchical | A::Nvls => {
            matches!(pattern, Pattern::AllReduce | Pattern::AllGather | Pattern::ReduceScatter)
        }
        A::Ring | A::MultiTree | A::Binomial => pattern != Pattern::AllToAll,
        A::DoubleTree => matches!(pattern, Pattern::AllReduce | Pattern::Broadcast | Pattern::Reduce),
        A::RecursiveDoubling | A::HierarchicalAccelerator => pattern == Pattern::AllReduce,
        A::Dissemination => kind == Kind::Barrier,
        A::MulticastChain => kind == Kind::Broadcast,
        _ => false,
    }
}

/// Whether an algorithm has accelerators do some of its work.
pub fn needs_accelerators(algorithm: Algorithm) -> bool {
    matches!(algorithm, Algorithm::Accelerator | Algorithm::Nvls | Algorithm::HierarchicalAccelerator)
}

/// The host algorithms that can carry out `kind`, among which `best` chooses.
pub fn on_hosts(kind: Kind) -> impl Iterator<Item = Algorithm> {
    offering(kind).into_iter().filter(|&algorithm| !needs_accelerators(algorithm) && algorithm != Algorithm::Best)
}

/// The algorithms that can carry out `kind`.
pub fn offering(kind: Kind) -> Vec<Algorithm> {
    Algorithm::ALL.iter().copied().filter(|&algorithm| offers(algorithm, kind)).collect()
}

/// Refuses what [`generate`] cannot make, or could only with too much time and memory.
pub fn check(algorithm: Algorithm, kind: Kind, ranks: u32, count: u32) -> Result<(), Refusal> {
    if !offers(algorithm, kind) {
        return Err(Refusal::NotOffered { algorithm, kind });
    }
    let flows_a_rank = match (algorithm, Pattern::of(kind)) {
        (Algorithm::Ring, Some(Pattern::Broadcast | Pattern::Reduce)) => 1,
        (Algorithm::Direct, Some(Pattern::Scatter | Pattern::Gather)) => 1,
        (Algorithm::Ring | Algorithm::Direct, Some(Pattern::AllReduce | Pattern::Broadcast | Pattern::Reduce)) => {
            count.clamp(1, ranks.max(1))
        }
        (Algorithm::Ring | Algorithm::Direct | Algorithm::MultiTree, _) => ranks,
        (Algorithm::Rabenseifner | Algorithm::Hierarchical, Some(Pattern::AllGather | Pattern::ReduceScatter)) => ranks,
        _ => 1,
    };
    let goes_in_legs = algorithm == Algorithm::Ring && !matches!(kind, Kind::Scatter | Kind::Gather);
    let pieces = u64::from(ranks) * u64::from(flows_a_rank);
    if goes_in_legs { limits::RING_PIECES } else { limits::SCHEDULE_PIECES }
        .check(pieces)
        .map_err(|cause| Refusal::TooLarge { algorithm, kind, cause })
}

/// The same for each phase of a skewed reduction, which is an all-reduce made in one piece.
pub fn check_phases(algorithm: Algorithm, ranks: u32, count: u32) -> Result<(), Refusal> {
    let kind = Kind::AllReduce;
    check(algorithm, kind, ranks, count)?;
    let pieces = u64::from(ranks) * if algorithm == Algorithm::Ring { count.clamp(1, ranks).into() } else { 1 };
    limits::SCHEDULE_PIECES.check(pieces).map_err(|cause| Refusal::TooLarge { algorithm, kind, cause })
}

/// The host algorithm that usually does best, for when no accelerator can serve. `bytes` is the size of one rank's block.
pub fn fallback(kind: Kind, bytes: usize, ranks: u32) -> Algorithm {
    // Below this, a message's latency costs more than its bytes, and the fewest rounds win.
    const SHORT_BYTES: usize = 8 << 10;
    let short = bytes <= SHORT_BYTES;
    let preferred = match Pattern::of(kind) {
        _ if kind == Kind::Barrier => Algorithm::Dissemination,
        Some(Pattern::AllToAll) => return Algorithm::Direct,
        Some(Pattern::AllReduce) if short => Algorithm::RecursiveDoubling,
        Some(Pattern::AllReduce) if bytes < ranks as usize * SHORT_BYTES || ranks > 256 => Algorithm::Rabenseifner,
        Some(Pattern::AllGather | Pattern::ReduceScatter) if short && (3..=1024).contains(&ranks) => {
            Algorithm::Rabenseifner
        }
        Some(Pattern::Broadcast | Pattern::Reduce) if !short => Algorithm::DoubleTree,
        Some(Pattern::Scatter | Pattern::Gather) if !short => Algorithm::Direct,
        Some(Pattern::AllReduce | Pattern::AllGather | Pattern::ReduceScatter) => Algorithm::Ring,
        _ => Algorithm::Binomial,
    };
    if check(preferred, kind, ranks, u32::MAX).is_ok() && (ranks <= 1024 || preferred != Algorithm::Ring) {
        preferred
    } else {
        Algorithm::Binomial
    }
}

/// One rank's schedule. An algorithm that does not offer the collective is replaced by the [`fallback`].
pub fn generate(job: &Job<'_>) -> Schedule {
    let Job { topology, plan, params, element_size, rank, .. } = *job;
    let Some(pattern) = Pattern::of(params.kind) else { return Schedule::default() };
    let count = if params.kind == Kind::Barrier { 0 } else { params.count as usize };
    let algorithm = match job.algorithm {
        Algorithm::HierarchicalAccelerator if plan.split.is_some() => Algorithm::HierarchicalAccelerator,
        chosen if !needs_accelerators(chosen) && chosen != Algorithm::Best && offers(chosen, params.kind) => chosen,
        _ => fallback(params.kind, count * element_size, plan.size()),
    };
    let mut call = Call {
        topology,
        plan,
        algorithm,
        pattern,
        members: None,
        givers: None,
        me: rank,
        root: params.root,
        count,
        element_size,
        tiles: params.tiles as usize,
        input: Data::given(Area::Input),
        counts: job.counts,
        leg: job.leg.filter(|_| job.phase.is_none()),
    };
    let mut builder = Builder::default();
    match job.phase.filter(|_| params.reduces()) {
        None => call.run(&mut builder),
        Some(phase) => {
            call.count *= if pattern == Pattern::ReduceScatter { plan.size() as usize } else { 1 };
            phases::run(Call { pattern: Pattern::AllReduce, ..call }, phase, &mut builder);
        }
    }
    builder.finish()
}

fn listed(algorithms: Vec<Algorithm>) -> String {
    algorithms.into_iter().map(Algorithm::name).collect::<Vec<_>>().join(", ")
}

/// How a collective moves data. A filter is applied beforehand, and a barrier is an all-reduce of nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pattern {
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
    fn of(kind: Kind) -> Option<Self> {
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
struct Call<'a> {
    topology: &'a Arc<Topology>,
    plan: &'a GroupPlan,
    algorithm: Algorithm,
    pattern: Pattern,
    /// `None` is the whole group. Only an all-reduce runs among fewer.
    members: Option<&'a RankSet>,
    /// The members that have an input, if not all do. Only the ring and MultiTree all-reduces allow that.
    givers: Option<&'a RankSet>,
    me: u32,
    root: u32,
    /// Elements in a block.
    count: usize,
    element_size: usize,
    /// As the caller asked; 0 leaves it open.
    tiles: usize,
    input: Data,
    counts: Option<&'a Counts>,
    leg: Option<u32>,
}

impl Call<'_> {
    fn run(&self, builder: &mut Builder) {
        match self.algorithm {
            Algorithm::Ring => ring::run(self, builder),
            Algorithm::MulticastChain => ring::multicast_chain(self, builder),
            Algorithm::Binomial => trees::binomial(self, builder),
            Algorithm::DoubleTree => trees::double(self, builder),
            Algorithm::RecursiveDoubling => exchange::recursive_doubling(self, builder),
            Algorithm::Dissemination => exchange::dissemination(self, builder),
            Algorithm::MultiTree => multitree::run(self, builder),
            Algorithm::Rabenseifner | Algorithm::Hierarchical | Algorithm::HierarchicalAccelerator => {
                hierarchy::run(self, builder)
            }
            _ => direct::run(self, builder),
        }
    }

    fn ring(&self) -> Arc<RingOrder> {
        RingOrder::ring(self.topology, self.plan, self.members)
    }

    fn gives(&self, rank: u32) -> bool {
        self.givers.is_none_or(|givers| givers.contains(rank))
    }

    fn bytes(&self) -> usize {
        self.count * self.element_size
    }

    /// A rank's bytes in a vector that has a block for each.
    fn block(&self, rank: u32) -> Range<usize> {
        self.blocks().of(rank)
    }

    fn blocks(&self) -> Blocks<'_> {
        Blocks {
            kind: Kind::AllToAll,
            root: self.root,
            count: self.count,
            counts: self.counts,
            unit: self.element_size,
        }
    }

    /// A block in `parts` even pieces, or fewer so that none is empty. An empty block is one piece.
    fn cut(&self, parts: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        cut(self.count, self.element_size, parts)
    }

    /// A block as the tiles of a pipeline `depth` links long, to be dealt out in turn to `trees` trees.
    fn tiles(&self, depth: usize, trees: usize) -> impl Iterator<Item = Range<usize>> + use<> {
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
    fn shares(&self, ranks: &[u32]) -> Vec<(usize, Range<usize>)> {
        match self.pattern {
            Pattern::AllGather | Pattern::ReduceScatter => ranks.iter().map(|&r| self.block(r)).enumerate().collect(),
            _ => self.cut(ranks.len()).enumerate().collect(),
        }
    }

    /// Carries one piece along this rank's links in its trees. The pattern decides which of the two trees are used.
    fn flow(&self, builder: &mut Builder, id: usize, piece: Range<usize>, up: &builder::Links, down: &builder::Links) {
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
    fn relay(&self, builder: &mut Builder, owner: u32, path: &builder::Links) {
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

fn cut(count: usize, element_size: usize, parts: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = parts.clamp(1, count.max(1));
    (0..parts).map(move |part| nth_part(0..count * element_size, element_size, part, parts))
}

/// One of `parts` even pieces of these bytes. It may be empty.
pub(crate) fn nth_part(bytes: Range<usize>, element_size: usize, part: usize, parts: usize) -> Range<usize> {
    let count = bytes.len() / element_size;
    let edge = |part: usize| bytes.start + (count / parts * part + part.min(count % parts)) * element_size;
    edge(part)..edge(part + 1)
}

fn output(bytes: Range<usize>) -> Region {
    Region::new(Area::Output, bytes.start, bytes.len())
}
