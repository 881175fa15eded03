//! The `blames` rule: an error names what failed, or what that cut off from the member who gets the error.

use genz_collective::AbortReason;
use genz_lab::scenario::{Dissent, Lateness};
use genz_wire::collective::{Cause, CauseCode, Field};

use super::failures::Failures;
use super::observation::ObservedCollective;

/// A way in which the product is known to break a rule. The campaign counts these and does not fail on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KnownFault {
    /// A node that is alive and connected is blamed, because its route to a peer is broken.
    HealthyNodeBlamed,
    /// A collective times out, because a route between members that no control message takes is broken.
    BrokenRouteNotNamed,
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
    /// Its name among the paths that seeds reach.
    pub fn path(self) -> String {
        format!(
            "known fault {}",
            ["healthy-node-blamed", "broken-route-not-named", "dissenter-not-named"][self as usize]
        )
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
    let member = (0..).zip(members).find(|&(_, &rank)| rank == dissent.rank).map(|(member, _)| member);
    let mut above = std::iter::successors(member, |&vertex| plan.vertex(vertex).parent);
    let is_named = Some(cause.rank) == member
        || above.any(|at| (Some(at) == member || at >= plan.size()) && plan.vertex(at).address == cause.node);
    // A message's signature shows which field differs, but not its values.
    let is_true = cause.first == cause.second
        || cause.rank >= plan.size()
        || (cause.second == u64::from(agreed)) != (Some(cause.rank) == member);
    let is_true = is_true && cause.field == field;
    Blame::right_if(is_true && is_named).or_known(KnownFault::DissenterNotNamed, is_true)
}

/// P16: with nothing broken, a timeout names the ranks that are later than the timeout, and no others.
pub(super) fn timeout(collective: &ObservedCollective, reason: &AbortReason) -> Blame {
    let ObservedCollective { workload, members, .. } = collective;
    let overdue = workload.late.iter().filter(|late| matches!(late.by, Lateness::Fixed(by) if by > workload.timeout));
    let is_overdue = |rank| overdue.clone().any(|late| late.ranks.contains(rank));
    let group_ranks = (0..).zip(members).filter(|(_, rank)| is_overdue(rank)).map(|(member, _)| member);
    Blame::right_if(!reason.missing.is_empty() && group_ranks.eq(reason.missing.iter()))
}

/// P17: the silent node and every missing rank are dead, or cut off from `member`.
pub(super) fn failure(
    collective: &ObservedCollective,
    failures: &Failures,
    member: u32,
    reason: &AbortReason,
) -> Blame {
    let (plan, AbortReason { cause, missing, .. }) = (&collective.plan, reason);
    let members = || plan.members.iter().map(|member| member.node);
    let blame = |vertex: u32| {
        let node = plan.vertex(vertex).node;
        let neighbours = plan.neighbours(vertex).map(|peer| plan.vertex(plan.peer(vertex, peer)).node);
        let mut neighbours = neighbours.chain(members().filter(|_| vertex < plan.size()));
        let is_rerouted = |other| failures.lie_between(node, other) && !failures.separate(node, other);
        Blame::right_if(failures.separate(plan.vertex(member).node, node))
            .or_known(KnownFault::HealthyNodeBlamed, neighbours.any(is_rerouted))
    };
    let silent = plan.vertices().find(|(_, vertex)| vertex.address == cause.node).map(|(vertex, _)| vertex);
    let silent = silent.filter(|&vertex| {
        cause.code == CauseCode::Unreachable && vertex.min(plan.size()) == cause.rank.min(plan.size())
    });
    let is_cut = cause.code == CauseCode::Timeout
        && members().any(|one| members().any(|other| failures.lie_between(one, other)));
    let Some(silent) = silent else { return Blame::Wrong.or_known(KnownFault::BrokenRouteNotNamed, is_cut) };
    missing.iter().chain([silent]).map(blame).max().unwrap_or(Blame::Wrong)
}
