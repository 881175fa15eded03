//! The paths that one run has reached, by name, which show that it tests what it claims to.

use std::collections::BTreeSet;
use std::fmt::Display;

use genz_lab::Algorithm;
use genz_lab::report::{Recovery, Visit};
use genz_lab::scenario::Fault;

use super::observation::{Observation, ObservedCollective};

pub(super) fn reached_by(run: &Observation) -> BTreeSet<String> {
    let mut paths = run.traffic.paths();
    let mut reached = |holds: bool, path: &dyn Display| paths.extend(holds.then(|| path.to_string()));
    run.report.counters.iter().for_each(|(name, &count)| reached(count > 0, &format_args!("counted {name}")));
    reached(run.report.retransmissions > 0, &"counted retransmissions");
    reached(run.report.polls > 0, &"counted polls");
    let recoveries = &run.report.recoveries;
    for Recovery { cause, failed_ns, .. } in recoveries {
        let is_silent = |fault: &Fault| fault.link.as_ref() == Some(cause) && fault.loss == 1.0;
        let what = match cause.as_bytes() {
            _ if run.scenario.faults.iter().any(is_silent) => "a silent link",
            name if name.contains(&b'-') => "a link",
            [b'a', ..] => "an accelerator",
            _ => "a switch",
        };
        reached(true, &format_args!("recovery from {what}"));
        let is_under_way = |other: &Recovery| (other.failed_ns + 1..other.resumed_ns).contains(failed_ns);
        reached(recoveries.iter().any(is_under_way), &"recovery from a failure during another");
    }
    reached(run.report.links.iter().any(|link| link.stalled_ns > 0), &"setup a port that waits for credit");
    reached(run.scenario.topology.starts_with("rail"), &"setup rails");
    reached(run.report.workloads.iter().any(|workload| workload.trees > 1), &"setup several trees");
    reached(run.scenario.workloads.iter().any(|workload| workload.counts.is_some()), &"setup uneven counts");
    reached(run.report.ranks.len() > 100, &"setup over 100 ranks");
    for (&(index, _), collective) in &run.collectives {
        let ObservedCollective { workload, params, partials, members, .. } = collective;
        let (report, succeeded) = (&run.report.workloads[index], collective.successes().next().is_some());
        let by = if run.is_accelerated(index) { "accelerators" } else { "hosts" };
        reached(succeeded, &format_args!("collective {} by {by}", params.kind));
        reached(succeeded, &format_args!("algorithm {}", report.path));
        reached(succeeded && workload.algorithm == Algorithm::Best, &"algorithm best");
        reached(succeeded, &format_args!("skew {} by {by}", params.skew));
        let as_asked = run.is_accelerated(index) && report.fallback.is_none();
        reached(succeeded && as_asked, &format_args!("transfer {}", params.transfer));
        let is_interrupted = |visit: &Visit| {
            let stay = visit.entered_ns..visit.done_ns;
            visit.workload as usize == index && recoveries.iter().any(|recovery| stay.contains(&recovery.resumed_ns))
        };
        let has_recovered = succeeded && run.report.timeline.iter().any(is_interrupted);
        reached(has_recovered, &format_args!("recovery of {} by {by}", params.kind));
        reached(has_recovered, &format_args!("recovery of skew {} by {by}", params.skew));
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
