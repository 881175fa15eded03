//! The host algorithms: pure functions from a plan, a collective's parameters and a rank to that rank's [`Schedule`].
//!
//! Nearly all of them are one idea. The vector is cut into pieces, and each piece *flows* up one tree, being combined
//! on the way, and down another. The algorithms differ in their trees: chains for a ring, stars for `direct`, and so
//! on. Each element is combined in one place and a fixed order, so every member gets the same bits; in recursive
//! doubling, where all combine, all do so in the same order.

mod builder;
mod call;
mod catalogue;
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

use std::sync::Arc;

use genz_collective::{CollectiveParams, Counts, GroupPlan, Phase};
use genz_fabric::topology::Topology;
use genz_wire::collective::{Algorithm, Kind};

pub use self::builder::Tag;
use self::builder::{Builder, Data};
pub(crate) use self::call::nth_part;
use self::call::{Call, Pattern};
pub use self::catalogue::{Refusal, check, check_phases, fallback, needs_accelerators, offering, offers, on_hosts};
use crate::{Area, Schedule};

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
        None => catalogue::run(&call, &mut builder),
        Some(phase) => {
            call.count *= if pattern == Pattern::ReduceScatter { plan.size() as usize } else { 1 };
            phases::run(Call { pattern: Pattern::AllReduce, ..call }, phase, &mut builder);
        }
    }
    builder.finish()
}
