//! The list of algorithms: what each can carry out, among how many ranks, when it does best, and where its code is.

use genz_fabric::limits::{self, Exceeded};
use genz_wire::collective::{Algorithm, Kind};

use super::builder::Builder;
use super::call::{Call, Pattern};
use super::{direct, exchange, hierarchy, multitree, ring, trees};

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

/// Refuses what [`super::generate`] cannot make, or could only with too much time and memory.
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

/// Adds the steps of the call's algorithm.
pub(super) fn run(call: &Call, builder: &mut Builder) {
    match call.algorithm {
        Algorithm::Ring => ring::run(call, builder),
        Algorithm::MulticastChain => ring::multicast_chain(call, builder),
        Algorithm::Binomial => trees::binomial(call, builder),
        Algorithm::DoubleTree => trees::double(call, builder),
        Algorithm::RecursiveDoubling => exchange::recursive_doubling(call, builder),
        Algorithm::Dissemination => exchange::dissemination(call, builder),
        Algorithm::MultiTree => multitree::run(call, builder),
        Algorithm::Rabenseifner | Algorithm::Hierarchical | Algorithm::HierarchicalAccelerator => {
            hierarchy::run(call, builder)
        }
        _ => direct::run(call, builder),
    }
}

fn listed(algorithms: Vec<Algorithm>) -> String {
    algorithms.into_iter().map(Algorithm::name).collect::<Vec<_>>().join(", ")
}
