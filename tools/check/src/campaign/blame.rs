//! The `blames` rule: an error names what failed, or what that cut off from the member who gets the error.

use genz_collective::AbortReason;
use genz_lab::scenario::{Dissent, Lateness};
use genz_wire::collective::{Cause, CauseCode, Field};

use super::failures::Failures;
use super::observation::ObservedCollective;

/// A way in which the product is known to break a rule. The campaign counts these and does not fail on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KnownFault {
    /// A node that is alive and connected is blamed, because its route to a neighbour in the tree is broken.
    HealthyNodeBlamed,
    /// A mismatch names neither the member that differs nor an accelerator above it.
    DissenterNotNamed,
}

/// How an error compares with the truth. Worse ones compare greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Blame {
    Right,
    Known(KnownFault),
    Wrong,
}

impl KnownFault {
    /// Every one.
    pub const ALL: &[Self] = &[Self::HealthyNodeBlamed, Self::DissenterNotNamed];

    /// Its name among the paths that seeds reach.
    pub fn path(self) -> String {
        format!("known fault {}", ["healthy-node-blamed", "dissenter-not-named"][self as usize])
    }
}

impl Blame {
    pub fn right_if(holds: bool) -> Self {
        if holds { Self::Right } else { Self::Wrong }
    }

    fn or_known(self, fault: KnownFault, applies: bool) -> Self {
        if self == Self::Wrong && applies { Self::Known(fault) } else { self }
    }
}

/// P15: the cause has the field that differs, and gives each side its own value.
pub(super) fn mismatch(collective: &ObservedCollective, dissent: &Dissent, cause: Cause) -> Blame {
    let ObservedCollective { params, plan, members, .. } = collective;
    let (field, agreed) = match dissent.key.as_str() {
        "collective" => (Field::Kind, params.kind.code().into()),
        "type" => (Field::Type, params.data_type.code().into()),
        "op" => (Field::Op, params.op.code().into()),
        "root" => (Field::Root, params.root),
        _ => (Field::Count, params.count),
    };
    let place = (0..).zip(members).find(|&(_, &rank)| rank == dissent.rank).map(|(place, _)| place);
    let mut above = std::iter::successors(place, |&vertex| plan.vertex(vertex).parent);
    let is_named = Some(cause.rank) == place
        || above.any(|at| (Some(at) == place || at >= plan.size()) && plan.vertex(at).address == cause.node);
    // A message's signature shows which field differs, but not its values.
    let is_true = cause.first == cause.second
        || cause.rank >= plan.size()
        || (cause.second == u64::from(agreed)) != (Some(cause.rank) == place);
    let is_true = is_true && cause.field == field;
    Blame::right_if(is_true && is_named).or_known(KnownFault::DissenterNotNamed, is_true)
}

/// P16: with nothing broken, a timeout names the ranks that are later than the timeout, and no others.
pub(super) fn timeout(collective: &ObservedCollective, reason: &AbortReason) -> Blame {
    let ObservedCollective { workload, members, .. } = collective;
    let overdue = workload.late.iter().filter(|late| matches!(late.by, Lateness::Fixed(by) if by > workload.timeout));
    let is_overdue = |rank| overdue.clone().any(|late| late.ranks.contains(rank));
    let places = (0..).zip(members).filter(|(_, rank)| is_overdue(rank)).map(|(place, _)| place);
    Blame::right_if(!reason.missing.is_empty() && places.eq(reason.missing.iter()))
}

/// P17: the silent node and every missing rank are dead, or cut off from the member at `place`.
pub(super) fn failure(collective: &ObservedCollective, failures: &Failures, place: u32, reason: &AbortReason) -> Blame {
    let (plan, AbortReason { cause, missing, .. }) = (&collective.plan, reason);
    let blame = |vertex: u32| {
        let node = plan.vertex(vertex).node;
        let mut neighbours = plan.neighbours(vertex).map(|peer| plan.vertex(plan.peer(vertex, peer)).node);
        let is_rerouted = |other| failures.lie_between(node, other) && !failures.separate(node, other);
        Blame::right_if(failures.separate(plan.vertex(place).node, node))
            .or_known(KnownFault::HealthyNodeBlamed, neighbours.any(is_rerouted))
    };
    let silent = plan.vertices().find(|(_, vertex)| vertex.address == cause.node).map(|(vertex, _)| vertex);
    let silent = silent.filter(|&vertex| {
        cause.code == CauseCode::Unreachable && vertex.min(plan.size()) == cause.rank.min(plan.size())
    });
    let Some(silent) = silent else { return Blame::Wrong };
    missing.iter().chain([silent]).map(blame).max().unwrap_or(Blame::Wrong)
}
