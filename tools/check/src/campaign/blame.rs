//! The `blames` rule: an error names what failed, or what that cut off from the member who gets the error.

use genz_collective::{AbortReason, Diagnosis};
use genz_lab::report::Visit;
use genz_lab::scenario::Dissent;
use genz_wire::collective::{Cause, CauseCode, Field};

use super::damage::Damage;
use super::observation::ObservedCollective;

/// P15: the cause has the field that differs, names the member that differs, and gives each side its own value.
pub(super) fn is_true_mismatch(collective: &ObservedCollective, dissent: &Dissent, cause: Cause) -> bool {
    let ObservedCollective { params, plan, members, .. } = collective;
    let (field, agreed) = match dissent.key.as_str() {
        "collective" => (Field::Kind, params.kind.code().into()),
        "type" => (Field::Type, params.data_type.code().into()),
        "op" => (Field::Op, params.op.code().into()),
        "root" => (Field::Root, params.root),
        _ => (Field::Count, params.count),
    };
    let member = (0..).zip(members).find(|&(_, &rank)| rank == dissent.rank).map(|(member, _)| member);
    let is_named = [Some(cause.rank), plan.rank_at(cause.node)].contains(&member);
    // A message's signature shows which field differs, but not its values.
    let is_true = cause.first == cause.second || (cause.second == u64::from(agreed)) != (Some(cause.rank) == member);
    is_named && is_true && cause.field == field
}

/// P16: a timeout names those that came after it had ended or never, and nobody who came in its first half.
///
/// `visits` are the collective's, and `member` is the one that got the error.
pub(super) fn is_true_timeout(
    collective: &ObservedCollective,
    visits: &[&Visit],
    member: u32,
    reason: &AbortReason,
) -> bool {
    let visit = |member: u32| visits.iter().find(|visit| visit.rank == collective.members[member as usize]);
    let first_ns = visits.iter().map(|visit| visit.entered_ns).min().unwrap_or(0);
    let ended_ns = visits.iter().map(|visit| visit.done_ns).max().unwrap_or(0);
    let ended_ns = visit(member).map_or(ended_ns, |own| own.done_ns);
    let came_by = |ns, member| visit(member).is_some_and(|visit| visit.entered_ns <= ns);
    let is_right = |other| match reason.missing.contains(other) {
        true => !came_by(first_ns + collective.workload.timeout.as_ns() / 2, other),
        false => came_by(ended_ns, other) || visit(other).is_none(),
    };
    !reason.missing.is_empty() && (0..collective.members.len() as u32).all(is_right)
}

/// P17: each thing that the error says has failed has, and each rank that it says is missing is lost to `member`.
pub(super) fn is_true_failure(
    collective: &ObservedCollective,
    damage: &Damage,
    (member, at_ns): (u32, u64),
    (reason, diagnosis): (&AbortReason, &Diagnosis),
) -> bool {
    let (plan, topology) = (&collective.plan, &damage.topology);
    let has_failed = |clause: &String| {
        clause.trim_start_matches("the link ").split(' ').next().is_some_and(|name| damage.includes(name, at_ns))
    };
    let silent = topology.node_at(reason.cause.node).filter(|_| reason.cause.code == CauseCode::Unreachable);
    let blames_silent = diagnosis.failed.is_empty() || diagnosis.is_node_lost;
    let holds_at = |ns| {
        let is_lost = damage.is_lost(plan.vertex(member).node, ns);
        (!blames_silent || silent.is_some_and(&is_lost))
            && reason.missing.iter().all(|rank| is_lost(plan.vertex(rank).node))
    };
    // A group that has failed gives the same error ever after, even if a link has come back since.
    diagnosis.failed.iter().all(has_failed) && damage.starts().filter(|&ns| ns <= at_ns).any(holds_at)
}
