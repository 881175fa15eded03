//! What follows from a collective's parameters: whether it can run, how long its buffers are, and which path it takes.

use genz_collective::{CollectiveParams, GroupPlan};
use genz_fabric::limits;
use genz_reduce::Reduction;
use genz_schedule::algorithms;
use genz_wire::MAX_PAYLOAD;
use genz_wire::collective::{Algorithm, Kind, Skew, Transfer};

use crate::{Error, Path};

/// An all-to-all with less than this from each member is bound by latency, whichever way it goes.
const SHORT_EXCHANGE_BYTES: usize = 4 << 10;

/// The lengths in bytes of one rank's buffers.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// What it gives.
    pub input: usize,
    /// What it gets.
    pub output: usize,
    /// How elements are combined, if they are.
    pub reduction: Option<Reduction>,
}

impl Sizes {
    /// The sizes for `rank` in a group of `size`, or why the parameters make no sense there.
    ///
    /// The refusal does not depend on the rank, so members that agree are all refused or all accepted.
    pub fn of(params: &CollectiveParams, rank: u32, size: u32) -> Result<Self, Error> {
        let CollectiveParams { kind, root, quorum, skew, .. } = *params;
        let filtered = matches!(kind, Kind::MapReduce | Kind::AllMapReduce);
        algorithms::check(params.algorithm, kind, size, params.count).map_err(refused)?;
        if root >= size {
            return Err(refused(format!("the root is rank {root}, but the group's ranks end at {}", size - 1)));
        } else if quorum > size {
            return Err(refused(format!("a quorum of {quorum} is more than the group's {size} members")));
        } else if params.is_phased() && !params.reduces() {
            return Err(refused(format!("{skew} needs a reduction, which {kind} is not; it offers wait and solo")));
        } else if filtered && params.filter.is_none() {
            return Err(refused(format!("{kind} needs a filter, such as gt:5")));
        } else if params.reduces() && !filtered && params.filter.is_some() {
            return Err(refused(format!("{kind} takes no filter; use map-reduce or all-map-reduce")));
        }
        if params.is_phased() {
            algorithms::check(params.algorithm, Kind::AllReduce, size, params.count)
                .map_err(|refusal| refused(format!("each phase of {skew} is an all-reduce, and {refusal}")))?;
        }
        limits::TILES.check(params.tiles.into()).map_err(refused)?;
        let reduction = params.reduces().then(|| Reduction::new(params.data_type, params.op, params.filter));
        let reduction = reduction.transpose().map_err(refused)?;
        let plain = params.data_type.size();
        let (given, got) =
            reduction.map_or((plain, plain), |reduction| (reduction.input_size(), reduction.output_size()));
        let bytes =
            |blocks: u32, element: usize| (u64::from(blocks) * u64::from(params.count)).saturating_mul(element as u64);
        let (most_given, most_got) = params.blocks(root, size);
        limits::VECTOR_BYTES
            .check(bytes(most_given.max(most_got), carried_size(params, reduction).max(got)))
            .map_err(refused)?;
        let (gives, gets) = params.blocks(rank, size);
        Ok(Self { input: bytes(gives, given) as usize, output: bytes(gets, got) as usize, reduction })
    }
}

impl Path {
    /// The path of a collective with these parameters in this group.
    pub fn of(plan: &GroupPlan, params: &CollectiveParams) -> Self {
        let block_bytes = params.count as usize * params.data_type.size();
        let is_long_exchange = (params.kind, params.transfer) == (Kind::AllToAll, Transfer::Inline)
            && block_bytes * plan.size() as usize > SHORT_EXCHANGE_BYTES;
        let unserved = match params.algorithm {
            Algorithm::Accelerator if !plan.is_accelerated() => Some("no accelerator serves the group"),
            Algorithm::Accelerator if params.is_phased() && !plan.skewed => {
                Some("the group has reserved no slots for skewed collectives")
            }
            Algorithm::Accelerator if is_long_exchange && plan.messages.carries_all_to_all => {
                Some("an all-to-all combines nothing, and one tree would leave the other paths idle")
            }
            _ => None,
        };
        let algorithm =
            unserved.map_or(params.algorithm, |_| algorithms::fallback(params.kind, block_bytes, plan.size()));
        let inline = match params.transfer {
            Transfer::Inline => None,
            _ if algorithm != Algorithm::Accelerator => Some("host algorithms send their data as messages"),
            _ if params.reduces() => Some("accelerators must see the data to combine it, so it goes inline"),
            _ if params.skew != Skew::Wait => Some("solo collectives send their data inline"),
            _ => None,
        };
        let transfer = inline.map_or(params.transfer, |_| Transfer::Inline);
        Self { algorithm, transfer, fallback: unserved.or(inline) }
    }
}

/// How many segments of an accelerated collective go through slots, in a group of `size`.
pub fn slot_segments(params: &CollectiveParams, size: u32) -> u32 {
    let reduction = Reduction::new(params.data_type, params.op, params.filter).ok().filter(|_| params.reduces());
    let pieces = params.count.div_ceil((MAX_PAYLOAD / carried_size(params, reduction)) as u32);
    let segments = match params.kind {
        // Each member's reference is a segment.
        _ if params.transfer != Transfer::Inline && !params.reduces() => size,
        Kind::AllGather | Kind::ReduceScatter => pieces.saturating_mul(size),
        Kind::Scatter | Kind::Gather | Kind::AllToAll => 1,
        _ => pieces,
    };
    segments.max(1)
}

/// Bytes in an element as packets carry it.
pub fn carried_size(params: &CollectiveParams, reduction: Option<Reduction>) -> usize {
    reduction.map_or(params.data_type.size(), |reduction| reduction.carried_size())
}

/// Where the block that moves from rank `from` to rank `to` lies in the one's input and the other's output, counted in
/// blocks. `None` if no block moves between them. For the kinds that only move data.
pub fn block_places(kind: Kind, root: u32, from: u32, to: u32) -> Option<(usize, usize)> {
    let (source, sink) = match kind {
        Kind::Broadcast if from == root => (0, 0),
        Kind::Scatter if from == root => (to, 0),
        Kind::Gather if to == root => (0, from),
        Kind::AllGather => (0, from),
        Kind::AllToAll => (to, from),
        _ => return None,
    };
    Some((source as usize, sink as usize))
}

fn refused(why: impl ToString) -> Error {
    Error::Refused(why.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reduce_in_phases_has_the_limit_of_an_all_reduce() {
        let params =
            |skew| CollectiveParams { algorithm: Algorithm::Ring, skew, ..CollectiveParams::new(Kind::Reduce, 4096) };
        assert!(Sizes::of(&params(Skew::Wait), 0, 1025).is_ok());
        for params in [Skew::TwoPhase, Skew::Quorum].map(params) {
            assert!(Sizes::of(&params, 0, 1024).is_ok());
            assert!(Sizes::of(&params, 0, 1025).unwrap_err().to_string().contains("over the limit"));
        }
    }
}
