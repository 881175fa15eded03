//! The paths that a scenario reached, by name, which show that the campaign tests what it claims to.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::observation::{Observation, ObservedCollective};

pub(super) fn paths(run: &Observation) -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    let mut reached = |holds: bool, path: &dyn Display| paths.extend(holds.then(|| path.to_string()));
    run.report.counters.iter().for_each(|(name, &count)| reached(count > 0, &format_args!("counted {name}")));
    reached(run.report.retransmissions > 0, &"counted retransmissions");
    reached(run.report.polls > 0, &"counted polls");
    for (&(index, _), collective) in &run.collectives {
        let ObservedCollective { workload, params, partials, members, .. } = collective;
        let (report, succeeded) = (&run.report.workloads[index], collective.successes().next().is_some());
        let by = if run.is_accelerated(index) { "accelerators" } else { "hosts" };
        reached(succeeded, &format_args!("collective {} by {by}", params.kind));
        reached(succeeded, &format_args!("algorithm {}", report.path));
        reached(succeeded, &format_args!("skew {} by {by}", params.skew));
        let as_asked = run.is_accelerated(index) && report.fallback.is_none();
        reached(succeeded && as_asked, &format_args!("transfer {}", params.transfer));
        reached(report.fallback.is_some(), &"setup a fallback or a shortfall");
        reached(workload.outstanding > 1 && workload.iterations > 1, &"setup several outstanding");
        reached(workload.group != run.scenario.workloads[0].group, &"setup several groups");
        reached(!partials.is_empty() && partials.len() < members.len(), &"skew partial result without the late");
        reached(succeeded && workload.regroup && run.has_errors(index), &"end success after regrouping");
        reached(!workload.aborts.is_empty() && !run.has_errors(usize::MAX), &"end abort too late");
        for (_, reason) in collective.abort_reasons() {
            let all = if reason.all && reason.is_abort() { " for all" } else { "" };
            reached(true, &format_args!("end {}{all} by {by}", reason.cause.code));
            reached(succeeded, &"end result for some, error for others");
        }
    }
    paths
}
