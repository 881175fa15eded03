//! What follows from a collective's parameters: whether it can run, how long its buffers are, and which path it takes.

use genz_collective::{CollectiveParams, Counts, GroupPlan};
use genz_fabric::limits;
use genz_reduce::Reduction;
use genz_schedule::algorithms;
use genz_wire::MAX_PAYLOAD;
use genz_wire::collective::{Algorithm, Kind, Skew, Transfer};

use crate::Error;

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

/// How a collective is carried out. Every member works out the same from the plan and the parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// What runs it.
    pub algorithm: Algorithm,
    /// Whether it is one stream through the group's tree, as against a schedule.
    pub is_stream: bool,
    /// How its data moves.
    pub transfer: Transfer,
    /// Why either differs from what was asked for.
    pub fallback: Option<&'static str>,
}

impl Sizes {
    /// The sizes for `rank` in a group of `size`, or why the parameters make no sense there.
    ///
    /// The refusal does not depend on the rank, so members that agree are all refused or all accepted.
    pub fn of(params: &CollectiveParams, counts: Option<&Counts>, rank: u32, size: u32) -> Result<Self, Error> {
        let CollectiveParams { kind, root, quorum, skew, .. } = *params;
        let filtered = kind.is_filtered();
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
        } else if counts.map_or(params.counts != 0, |counts| {
            !counts.fit(kind, size) || counts.summary() != (params.count, params.counts)
        }) {
            return Err(refused(format!("the counts do not fit {kind} among {size} members")));
        } else if counts.is_some() && skew != Skew::Wait {
            return Err(refused(format!(
                "a late member's engine would not know the counts, so they need the skew mode wait, not {skew}"
            )));
        }
        if params.is_phased() {
            algorithms::check_phases(params.algorithm, size, params.count)
                .map_err(|refusal| refused(format!("each phase of {skew} is an all-reduce, and {refusal}")))?;
        }
        limits::TILES.check(params.tiles.into()).map_err(refused)?;
        let reduction = params.reduces().then(|| Reduction::new(params.data_type, params.op, params.filter));
        let reduction = reduction.transpose().map_err(refused)?;
        let plain = params.data_type.size();
        let (given, got) =
            reduction.map_or((plain, plain), |reduction| (reduction.input_size(), reduction.output_size()));
        let (blocks, widest) = (params.layout(counts, 1), carried_size(params, reduction).max(got));
        // With equal counts the root has the most.
        let longest = |rank| blocks.lengths(rank, size).0.max(blocks.lengths(rank, size).1) as u64;
        let most = if counts.is_some() { (0..size).map(longest).max().unwrap_or(0) } else { longest(root) };
        limits::VECTOR_BYTES.check(most.saturating_mul(widest as u64)).map_err(refused)?;
        let (gives, gets) = blocks.lengths(rank, size);
        Ok(Self { input: gives * given, output: gets * got, reduction })
    }
}

impl Path {
    /// The path of a collective with these parameters in this group.
    pub fn of(plan: &GroupPlan, params: &CollectiveParams) -> Self {
        let (algorithm, is_stream, fallback) = Self::choose(plan, params);
        let inline = match params.transfer {
            Transfer::Inline => None,
            _ if !is_stream => Some("host algorithms send their data as messages"),
            _ if params.reduces() => Some("accelerators must see the data to combine it, so it goes inline"),
            _ if params.skew != Skew::Wait => Some("solo collectives send their data inline"),
            _ if params.counts != 0 => Some("blocks of different lengths go inline"),
            _ => None,
        };
        let transfer = inline.map_or(params.transfer, |_| Transfer::Inline);
        Self { algorithm, is_stream, transfer, fallback: fallback.or(inline) }
    }

    /// The algorithm, whether it is a stream, and why it is not the one asked for.
    ///
    /// A recovery may take a group's accelerators, and nothing else that this looks at.
    fn choose(plan: &GroupPlan, params: &CollectiveParams) -> (Algorithm, bool, Option<&'static str>) {
        use Algorithm::{Accelerator, Best, Hierarchical, HierarchicalAccelerator, Nvls};
        let (asked, bytes) = (params.algorithm, params.count as usize * params.data_type.size());
        let on_hosts = |why| (algorithms::fallback(params.kind, bytes, plan.size()), false, why);
        let is_long_exchange = (params.kind, params.transfer) == (Kind::AllToAll, Transfer::Inline)
            && bytes * plan.size() as usize > SHORT_EXCHANGE_BYTES;
        let is_all_reduce = params.kind.is_all_reduce();
        let reduction = Reduction::new(params.data_type, params.op, params.filter).ok();
        let can_split = is_all_reduce && !params.is_phased() && reduction.is_some_and(|it| it.as_plain().is_some());
        match (asked, plan.split.as_ref().map(|split| split.striped_bytes)) {
            (Best, Some(None)) if is_all_reduce && bytes > plan.size() as usize * MAX_PAYLOAD => {
                (Hierarchical, false, None)
            }
            (Best, _) => on_hosts(None),
            _ if !algorithms::needs_accelerators(asked) => (asked, false, None),
            (HierarchicalAccelerator, Some(None)) if can_split => (asked, false, None),
            (Nvls, Some(None)) if can_split => (HierarchicalAccelerator, false, Some("nvls works inside one server")),
            (HierarchicalAccelerator, Some(None)) if is_all_reduce => {
                (Hierarchical, false, Some("the rails' accelerators take no phases, minloc, maxloc or repro-sum"))
            }
            (Accelerator, Some(Some(least))) if can_split && bytes >= least => (asked, false, None),
            _ if !plan.is_accelerated() => on_hosts(Some("no accelerator serves the group")),
            _ if params.is_phased() && !plan.skewed => {
                on_hosts(Some("the group has reserved no slots for skewed collectives"))
            }
            _ if is_long_exchange && plan.messages.carries_all_to_all => {
                on_hosts(Some("an all-to-all combines nothing, and one tree would leave the other paths idle"))
            }
            (HierarchicalAccelerator, _) => {
                (Accelerator, true, is_all_reduce.then_some("the group does not span servers"))
            }
            _ => (asked, true, None),
        }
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
        _ if params.algorithm == Algorithm::Nvls => pieces.saturating_mul(2),
        _ => pieces,
    };
    segments.max(1)
}

/// Bytes in an element as packets carry it.
pub fn carried_size(params: &CollectiveParams, reduction: Option<Reduction>) -> usize {
    reduction.map_or(params.data_type.size(), |reduction| reduction.carried_size())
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
        assert!(Sizes::of(&params(Skew::Wait), None, 0, 1025).is_ok());
        for params in [Skew::TwoPhase, Skew::Quorum].map(params) {
            assert!(Sizes::of(&params, None, 0, 1024).is_ok());
            assert!(Sizes::of(&params, None, 0, 1025).unwrap_err().to_string().contains("over the limit"));
        }
    }
}
