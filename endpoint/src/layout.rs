//! What follows from a collective's terms: whether it can run, how long its buffers are, and which path it takes.

use genz_fabric::group::{GroupPlan, Terms};
use genz_fabric::limits;
use genz_reduce::Reduction;
use genz_wire::collective::{Algorithm, Kind, Skew, Transfer};

use crate::{Error, Path, algorithms};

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
    /// The sizes for `rank` in a group of `size`, or why the terms make no sense there.
    ///
    /// The refusal does not depend on the rank, so members that agree are all refused or all accepted.
    pub fn of(terms: &Terms, rank: u32, size: u32) -> Result<Self, Error> {
        let Terms { kind, root, quorum, skew, .. } = *terms;
        let filtered = matches!(kind, Kind::MapReduce | Kind::AllMapReduce);
        algorithms::check(terms.algorithm, kind, size, terms.count).map_err(refused)?;
        if root >= size {
            return Err(refused(format!("the root is rank {root}, but the group's ranks end at {}", size - 1)));
        } else if quorum > size {
            return Err(refused(format!("a quorum of {quorum} is more than the group's {size} members")));
        } else if terms.is_phased() && !terms.reduces() {
            return Err(refused(format!("{skew} needs a reduction, which {kind} is not; it offers wait and solo")));
        } else if filtered && terms.filter.is_none() {
            return Err(refused(format!("{kind} needs a filter, such as gt:5")));
        } else if terms.reduces() && !filtered && terms.filter.is_some() {
            return Err(refused(format!("{kind} takes no filter; use map-reduce or all-map-reduce")));
        }
        if terms.is_phased() {
            algorithms::check(terms.algorithm, Kind::AllReduce, size, terms.count)
                .map_err(|refusal| refused(format!("each phase of {skew} is an all-reduce, and {refusal}")))?;
        }
        limits::TILES.check(terms.tiles.into()).map_err(refused)?;
        let reduction = terms.reduces().then(|| Reduction::new(terms.data_type, terms.op, terms.filter));
        let reduction = reduction.transpose().map_err(refused)?;
        let plain = terms.data_type.size();
        let (given, got) =
            reduction.map_or((plain, plain), |reduction| (reduction.input_size(), reduction.output_size()));
        let bytes =
            |blocks: u32, element: usize| (u64::from(blocks) * u64::from(terms.count)).saturating_mul(element as u64);
        let (most_given, most_got) = terms.blocks(root, size);
        limits::VECTOR_BYTES
            .check(bytes(most_given.max(most_got), carried_size(terms, reduction).max(got)))
            .map_err(refused)?;
        let (gives, gets) = terms.blocks(rank, size);
        Ok(Self { input: bytes(gives, given) as usize, output: bytes(gets, got) as usize, reduction })
    }
}

impl Path {
    /// The path of a collective with these terms in this group.
    pub fn of(plan: &GroupPlan, terms: &Terms) -> Self {
        let unserved = match terms.algorithm {
            Algorithm::Accelerator if !plan.is_accelerated() => Some("no accelerator serves the group"),
            Algorithm::Accelerator if terms.is_phased() && !plan.skewed => {
                Some("the group has reserved no slots for skewed collectives")
            }
            _ => None,
        };
        let block_bytes = terms.count as usize * terms.data_type.size();
        let algorithm =
            unserved.map_or(terms.algorithm, |_| algorithms::fallback(terms.kind, block_bytes, plan.size()));
        let inline = match terms.transfer {
            Transfer::Inline => None,
            _ if algorithm != Algorithm::Accelerator => Some("host algorithms send their data as messages"),
            _ if terms.reduces() => Some("accelerators must see the data to combine it, so it goes inline"),
            _ if terms.skew != Skew::Wait => Some("solo collectives send their data inline"),
            _ => None,
        };
        let transfer = inline.map_or(terms.transfer, |_| Transfer::Inline);
        Self { algorithm, transfer, fallback: unserved.or(inline) }
    }
}

/// Bytes in an element as packets carry it.
pub fn carried_size(terms: &Terms, reduction: Option<Reduction>) -> usize {
    reduction.map_or(terms.data_type.size(), |reduction| reduction.carried_size())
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
        let terms = |skew| Terms { algorithm: Algorithm::Ring, skew, ..Terms::new(Kind::Reduce, 4096) };
        assert!(Sizes::of(&terms(Skew::Wait), 0, 1025).is_ok());
        for terms in [Skew::TwoPhase, Skew::Quorum].map(terms) {
            assert!(Sizes::of(&terms, 0, 1024).is_ok());
            assert!(Sizes::of(&terms, 0, 1025).unwrap_err().to_string().contains("over the limit"));
        }
    }
}
