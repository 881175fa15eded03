//! The promises, checked from outside. What a run may do is read from its scenario alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use genz_accelerator::Defect;
use genz_collective::{AbortReason, CollectiveParams};
use genz_endpoint::Error;
use genz_lab::report::{Status, Visit};
use genz_lab::scenario::{Lateness, Workload};
use genz_lab::{Algorithm, Kind, Op, Report, Scenario, Skew};
use genz_model::{Model, Problem};
use genz_runtime::RunOptions;
use genz_runtime::workload::log::Observed;
use genz_wire::collective::CauseCode;

use super::{Rule, Trial, Violation};

/// One seed in this many is run twice, to see that it repeats.
const REPEATED: u64 = 16;

type Checked = Result<(), Violation>;

pub(super) fn judge(scenario: &Scenario, defect: Option<Defect>) -> Trial {
    match Run::new(scenario, defect) {
        Ok(run) => Trial {
            ends: run.collectives.values().map(|collective| collective.ends.len() as u64).sum(),
            paths: run.paths().into_iter().collect(),
            violation: run.check().and_then(|()| run.check_against_others(defect)).err(),
        },
        Err(violation) => Trial::broke(violation.rule, violation.detail),
    }
}

/// All that came out of a scenario.
struct Run<'a> {
    scenario: &'a Scenario,
    report: Report,
    /// By workload and iteration.
    collectives: BTreeMap<(usize, u64), Collective>,
}

struct Collective {
    name: String,
    members: Vec<u32>,
    params: CollectiveParams,
    inputs: Vec<Vec<u8>>,
    ends: Vec<End>,
    partials: Vec<End>,
}

#[derive(PartialEq)]
struct End {
    place: u32,
    contributors: Option<Vec<u32>>,
    responders: u32,
    result: Result<Vec<u8>, Error>,
}

fn require(holds: bool, rule: Rule, detail: impl Display) -> Checked {
    if holds { Ok(()) } else { Err(Violation { rule, detail: detail.to_string() }) }
}

impl<'a> Run<'a> {
    fn new(scenario: &'a Scenario, defect: Option<Defect>) -> Result<Self, Violation> {
        let mut collectives = BTreeMap::new();
        let mut observe = |seen: Observed| {
            let collective = collectives.entry((seen.workload, seen.serial)).or_insert_with(|| Collective {
                name: format!("workload {} ({}), iteration {}", seen.workload, seen.params.kind, seen.serial),
                members: seen.members.to_vec(),
                params: *seen.params,
                inputs: seen.inputs.to_vec(),
                ends: Vec::new(),
                partials: Vec::new(),
            });
            let (contributors, result) =
                (seen.contributors.map(<[u32]>::to_vec), seen.result.map(<[u8]>::to_vec).map_err(Clone::clone));
            let ends = if seen.partial { &mut collective.partials } else { &mut collective.ends };
            ends.push(End { place: seen.place, contributors, responders: seen.responders, result });
        };
        let report = genz_lab::run_with(scenario, RunOptions { defect, observer: Some(&mut observe), partition: None });
        let report = report.map_err(|error| Violation { rule: Rule::Runs, detail: error.to_string() })?;
        Ok(Self { scenario, report, collectives })
    }

    fn check(&self) -> Checked {
        for (&(index, _), collective) in &self.collectives {
            collective.check_results(&self.scenario.workloads[index])?;
        }
        require(!self.report.stalled, Rule::Ends, format_args!("it stalled: {}", self.report.errors.join("; ")))?;
        for (&(index, _), collective) in &self.collectives {
            for end in &collective.ends {
                let Err(error) = &end.result else { continue };
                let (name, rank) = (&collective.name, collective.members[end.place as usize]);
                let detail = format_args!("{name}: rank {rank} got an error that nothing calls for: {error}");
                require(self.explains(index, collective, error), Rule::Blames, detail)?;
            }
            self.check_verdicts(index, collective)?;
        }
        (0..self.scenario.workloads.len())
            .try_for_each(|index| self.check_ends(index).and_then(|()| self.check_times(index)))?;
        self.check_handlers()?;
        let resent = self.report.retransmissions;
        let lossless =
            self.scenario.faults.is_empty() && self.scenario.buffer.is_none() && !self.has_errors(0..usize::MAX);
        require(!lossless || resent == 0, Rule::NoNeedlessRetry, format_args!("{resent} requests were sent again"))?;
        // The top of a skewed collective keeps its bitmap for a member that died before it had signed off. With no one
        // waiting, that death is found only by the group's next collective.
        let last_act = self.scenario.workloads.iter().rposition(|workload| workload.regroup).unwrap_or(0);
        let is_skewed = self.scenario.workloads[last_act..].iter().any(|workload| workload.skew != Skew::Wait);
        let tops = if self.has_death() && is_skewed { self.scenario.workloads.len() - last_act } else { 0 };
        let left = &self.report.leftover;
        require(
            left.len() <= tops,
            Rule::NoStateLeft,
            format_args!("these nodes still hold something: {}", left.join(", ")),
        )
    }

    /// Whether a node dies or a link is cut for good.
    fn has_death(&self) -> bool {
        !self.scenario.kills.is_empty() || self.scenario.faults.iter().any(|fault| fault.down && fault.until.is_none())
    }

    fn has_errors(&self, workloads: std::ops::Range<usize>) -> bool {
        let collectives = self.collectives.range((workloads.start, 0)..(workloads.end, 0));
        collectives.flat_map(|(_, collective)| &collective.ends).any(|end| end.result.is_err())
    }

    /// Whether the scenario gives a reason for this error, and the error names that reason.
    fn explains(&self, index: usize, collective: &Collective, error: &Error) -> bool {
        let Error::Ended { verdict: AbortReason { all, cause, missing }, node, .. } = error else { return false };
        let (workloads, rank) =
            (&self.scenario.workloads, |place: u32| collective.members.get(place as usize).copied());
        let workload = &workloads[index];
        // Once a death has been noticed, groups that are made afterwards must keep clear of it.
        let mortal = self.has_death() && !(workload.regroup && self.has_errors(0..index));
        match cause.code {
            CauseCode::Requested => {
                let mut aborts =
                    workloads.iter().filter(|other| other.group == workload.group).flat_map(|other| &other.aborts);
                aborts.any(|abort| abort.all == *all && Some(abort.rank) == rank(cause.rank))
            }
            CauseCode::Mismatch => !workload.dissent.is_empty(),
            CauseCode::Timeout if !mortal => {
                let overdue =
                    workload.late.iter().filter(|late| matches!(late.by, Lateness::Fixed(by) if by > workload.timeout));
                let overdue: BTreeSet<_> = overdue.flat_map(|late| &late.ranks).map(|&rank| Some(rank)).collect();
                !overdue.is_empty() && overdue == missing.iter().map(rank).collect()
            }
            // A rank that is held up by a death in one group is late in its others.
            CauseCode::Timeout => true,
            // A dead switch or link silences everyone behind it, but any other death silences one node.
            _ => mortal && self.scenario.kills.iter().all(|kill| kill.node.starts_with('s') || kill.node == *node),
        }
    }

    fn check_verdicts(&self, index: usize, collective: &Collective) -> Checked {
        let Collective { name, ends, params, .. } = collective;
        let failed = ends.iter().filter(|end| end.result.is_err()).count();
        let dissent = &self.scenario.workloads[index].dissent;
        let dissents = !dissent.is_empty();
        // With another root, a host algorithm can leave every member with nothing to receive, and so nothing to compare.
        let may_go_unseen = !self.is_accelerated(index) && dissent.iter().all(|dissent| dissent.key == "root");
        require(
            failed > 0 || !dissents || may_go_unseen,
            Rule::Mismatch,
            format_args!("{name}: nobody was told of the mismatch"),
        )?;
        // In a skewed collective the others may finish before the dissenter comes.
        let decided_once = self.is_accelerated(index) && !self.has_death() && (params.skew == Skew::Wait || !dissents);
        let detail = format_args!("{name}: {failed} of {} members got an error, and the rest a result", ends.len());
        require(!decided_once || failed == 0 || failed == ends.len(), Rule::OneVerdict, detail)
    }

    fn is_accelerated(&self, index: usize) -> bool {
        self.report.workloads[index].path == Algorithm::Accelerator.name()
    }

    /// Each member ends each collective once, unless its group fails. An Abort ends no more than one.
    fn check_ends(&self, index: usize) -> Checked {
        let workload = &self.scenario.workloads[index];
        let members = self.report.workloads[index].members as usize;
        let may_stop = self.has_death() && !(workload.regroup && self.has_errors(0..index));
        for iteration in 0..workload.iterations {
            let ends = self.collectives.get(&(index, iteration)).map_or(&[][..], |collective| &collective.ends);
            let (ends, places) = (ends.len(), ends.iter().map(|end| end.place).collect::<BTreeSet<_>>().len());
            let detail =
                format_args!("workload {index}, iteration {iteration}: {ends} ends at {places} of {members} members");
            require(ends == places && (places == members || may_stop), Rule::Ends, detail)?;
        }
        let same_group = |other: &Workload| other.group == workload.group;
        let aborts: Vec<_> =
            self.scenario.workloads.iter().filter(|other| same_group(other)).flat_map(|other| &other.aborts).collect();
        let collectives = self.collectives.iter().filter(|(key, _)| same_group(&self.scenario.workloads[key.0]));
        let aborted = collectives.filter(|(_, collective)| collective.verdicts().any(AbortReason::is_abort)).count();
        let detail = format_args!("{} aborts ended {aborted} collectives of group {}", aborts.len(), workload.group);
        require(aborted <= aborts.len() || aborts.iter().any(|abort| abort.all), Rule::Blames, detail)
    }

    fn check_times(&self, index: usize) -> Checked {
        let workload = &self.scenario.workloads[index];
        let visits = || self.report.timeline.iter().filter(|visit| visit.workload as usize == index);
        for &Visit { rank, iteration, entered_ns, done_ns, status, .. } in visits() {
            let name = format_args!("workload {index}, iteration {iteration}: rank {rank}");
            // One that is queued behind others starts its clock when a lane comes free.
            let ahead = visits().filter(|other| other.rank == rank && other.iteration < iteration);
            let freed_ns = ahead.map(|other| other.done_ns).filter(|&ns| ns <= done_ns).max();
            let within = done_ns - entered_ns.max(freed_ns.unwrap_or(0)) <= workload.timeout.as_ns();
            require(
                within,
                Rule::Ends,
                format_args!("{name} stayed for {} ns, past its timeout", done_ns - entered_ns),
            )?;
            if (workload.collective, workload.skew, status) == (Kind::Barrier, Skew::Wait, Status::Ok) {
                let early = visits().any(|other| other.iteration == iteration && other.entered_ns > done_ns);
                require(!early, Rule::Barrier, format_args!("{name} left before another entered"))?;
            }
        }
        Ok(())
    }

    /// Every receiver of a collective with CH has one call. Whether a lone requester has one is left open.
    fn check_handlers(&self) -> Checked {
        let mut bounds = BTreeMap::<u32, (u64, u64)>::new();
        for (_, collective) in self.collectives.iter().filter(|(key, _)| self.scenario.workloads[key.0].ch) {
            for end in collective.ends.iter().filter(|end| end.result.is_ok()) {
                let (least, most) = bounds.entry(collective.members[end.place as usize]).or_default();
                let receives = collective.params.kind == Kind::Broadcast && end.place != collective.params.root;
                (*least, *most) = (*least + u64::from(receives), *most + 1);
            }
        }
        self.report.ranks.iter().filter(|_| !self.has_death()).try_for_each(|rank| {
            let ((least, most), calls) = (bounds.get(&rank.rank).copied().unwrap_or_default(), rank.handler_calls);
            let detail = format_args!("rank {}'s handler ran {calls} times, not from {least} to {most}", rank.rank);
            require((least..=most).contains(&calls), Rule::Handlers, detail)
        })
    }

    /// Compares it with itself, and with the same work on a fabric where nothing goes wrong.
    fn check_against_others(&self, defect: Option<Defect>) -> Checked {
        if self.scenario.seed.is_multiple_of(REPEATED) {
            require(
                Run::new(self.scenario, defect)?.report == self.report,
                Rule::Repeats,
                "a second run gave another report",
            )?;
        }
        let ordered = |(key, collective): &(&(usize, u64), &Collective)| {
            let CollectiveParams { data_type, op, .. } = collective.params;
            let rounds = collective.params.reduces() && data_type.is_float() && matches!(op, Op::Sum | Op::Product);
            rounds && !collective.params.is_phased() && !self.scenario.workloads[key.0].regroup
        };
        if !self.collectives.iter().any(|entry| ordered(&entry)) {
            return Ok(());
        }
        let mut calm = self.scenario.clone();
        (calm.faults, calm.kills) = Default::default();
        calm.workloads.iter_mut().for_each(|workload| (workload.late, workload.aborts) = Default::default());
        let calm = Run::new(&calm, defect)?;
        for (key, collective) in self.collectives.iter().filter(ordered) {
            let theirs = calm.collectives.get(key).map_or(&[][..], |collective| &collective.ends);
            let differs =
                |end: &End| theirs.iter().any(|other| other.place == end.place && other.result.is_ok() && other != end);
            let same = !collective.ends.iter().filter(|end| end.result.is_ok()).any(differs);
            require(
                same,
                Rule::TreeOrder,
                format_args!("{}: the bits differ when nobody is late and nothing is lost", collective.name),
            )?;
        }
        Ok(())
    }

    fn paths(&self) -> BTreeSet<String> {
        let mut paths: BTreeSet<_> = self
            .report
            .counters
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(name, _)| format!("counted {name}"))
            .collect();
        let mut reached = |holds: bool, path: &dyn Display| paths.extend(holds.then(|| path.to_string()));
        reached(self.report.retransmissions > 0, &"counted retransmissions");
        reached(self.report.polls > 0, &"counted polls");
        for (&(index, _), collective) in &self.collectives {
            let (workload, Collective { params, ends, partials, members, .. }) =
                (&self.scenario.workloads[index], collective);
            let (report, succeeded) = (&self.report.workloads[index], ends.iter().any(|end| end.result.is_ok()));
            let by = if self.is_accelerated(index) { "accelerators" } else { "hosts" };
            reached(succeeded, &format_args!("collective {} by {by}", params.kind));
            reached(succeeded, &format_args!("algorithm {}", report.path));
            reached(succeeded, &format_args!("skew {} by {by}", params.skew));
            reached(
                succeeded && self.is_accelerated(index) && report.fallback.is_none(),
                &format_args!("transfer {}", params.transfer),
            );
            reached(report.fallback.is_some(), &"setup a fallback or a shortfall");
            reached(workload.outstanding > 1 && workload.iterations > 1, &"setup several outstanding");
            reached(workload.group != self.scenario.workloads[0].group, &"setup several groups");
            reached(!partials.is_empty() && partials.len() < members.len(), &"skew partial result without the late");
            reached(succeeded && workload.regroup && self.has_errors(0..index), &"end success after regrouping");
            reached(succeeded && collective.verdicts().next().is_some(), &"end result for some, error for others");
            reached(!workload.aborts.is_empty() && !self.has_errors(0..usize::MAX), &"end abort too late");
            for verdict in collective.verdicts() {
                let all = if verdict.all && verdict.is_abort() { " for all" } else { "" };
                reached(true, &format_args!("end {}{all} by {by}", verdict.cause.code));
            }
        }
        paths
    }
}

impl Collective {
    fn verdicts(&self) -> impl Iterator<Item = &AbortReason> {
        self.ends.iter().filter_map(|end| match &end.result {
            Err(Error::Ended { verdict, .. }) => Some(verdict),
            _ => None,
        })
    }

    fn check_results(&self, workload: &Workload) -> Checked {
        let CollectiveParams { kind, data_type, op, filter, root, count, skew, quorum, .. } = self.params;
        let problem = Problem { kind, data_type, op, filter, root, count: count as usize };
        let mut model = Model::new(problem, self.inputs.iter().collect());
        let mut first_phase = None;
        for (end, partial) in
            self.partials.iter().map(|end| (end, true)).chain(self.ends.iter().map(|end| (end, false)))
        {
            let rank = self.members[end.place as usize];
            // A dissenter that finishes unaware has solved another problem.
            let Some(result) =
                end.result.as_ref().ok().filter(|_| workload.dissent.iter().all(|dissent| dissent.rank != rank))
            else {
                continue;
            };
            let name = format_args!("{}: rank {rank}'s {}result", self.name, if partial { "partial " } else { "" });
            let counted = end.contributors.as_deref().filter(|_| partial || skew == Skew::Quorum);
            let checked = match counted {
                Some(counted) if partial => model.check_partial(0, counted, end.place, result),
                _ => model.check(0, counted, end.place, result),
            };
            checked.or_else(|wrong| require(false, Rule::Right, format_args!("{name} is wrong: {wrong}")))?;
            let expected = counted.map_or(self.members.len(), <[u32]>::len);
            require(
                end.responders as usize == expected,
                Rule::CountsOnce,
                format_args!("{name} counts {}, not {expected}", end.responders),
            )?;
            if self.params.is_phased() && workload.dissent.is_empty() {
                let ours = end.contributors.as_deref().unwrap_or_default();
                let agreed = *first_phase.get_or_insert(ours) == ours && ours.len() >= quorum as usize;
                require(
                    agreed,
                    Rule::CountsOnce,
                    format_args!(
                        "{name} has the first phase {ours:?}; the first was {first_phase:?}, the quorum {quorum}"
                    ),
                )?;
            }
        }
        Ok(())
    }
}
