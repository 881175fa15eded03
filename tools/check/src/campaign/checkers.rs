//! The promises, checked from outside. What a run may do is read from its scenario alone.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use genz_collective::{AbortReason, CollectiveParams, GroupPlan};
use genz_endpoint::Error;
use genz_lab::report::{Recovery, Status, Visit};
use genz_lab::scenario::FlowControl;
use genz_lab::{Kind, Op, Scenario, Skew};
use genz_model::Model;
use genz_wire::collective::CauseCode;

use super::damage::Damage;
use super::models::compare_models;
use super::observation::{MemberEnd, Observation, ObservedCollective};
use super::rule::{Rule, Violation, require};
use super::subject::Subject;
use super::{blame, paths};

/// One seed in this many is run twice, to see that it repeats.
const REPEATED: u64 = 16;

type Checked<T = ()> = Result<T, Violation>;

/// What one scenario showed.
#[derive(Debug, Default)]
pub struct CheckResult {
    /// Ends of collectives that were checked.
    pub ends: u64,
    /// The paths that it reached.
    pub paths: BTreeSet<String>,
    /// The first broken promise.
    pub violation: Option<Violation>,
}

/// Runs one scenario and checks it.
pub fn check(scenario: &Scenario, subject: &Subject) -> CheckResult {
    let checked = || {
        if scenario.model == genz_lab::scenario::Model::Flow {
            return compare_models(scenario)
                .map(|_| CheckResult { paths: ["model flow".into()].into(), ..CheckResult::default() });
        }
        let run = Observation::new(scenario, subject)?;
        let (checked, paths) = (run.check().and_then(|()| run.check_against_others(subject)), paths::reached_by(&run));
        let ends = run.collectives.values().map(|collective| collective.ends.len() as u64).sum();
        Ok(CheckResult { ends, paths, violation: checked.err() })
    };
    let checked = catch_unwind(AssertUnwindSafe(checked)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Violation { rule: Rule::Runs, detail: format!("it panicked: {}", message.unwrap_or("with no message")) })
    });
    checked.unwrap_or_else(CheckResult::from)
}

impl From<Violation> for CheckResult {
    fn from(violation: Violation) -> Self {
        Self { violation: Some(violation), ..Self::default() }
    }
}

impl Observation<'_> {
    /// Checks the rules that need no second run.
    fn check(&self) -> Checked {
        let (Self { scenario, report, .. }, damage) = (self, Damage::new(self.scenario));
        self.collectives.values().try_for_each(check_results)?;
        require!(!report.stalled, Ends, "it stalled: {}", report.errors.join("; "));
        self.check_blames(&damage)?;
        self.check_recoveries(&damage)?;
        for index in 0..scenario.workloads.len() {
            self.check_agreement(index, &damage)?;
            self.check_ends(index, &damage)?;
            self.check_times(index)?;
        }
        self.check_handlers(&damage)?;
        let loses = scenario.faults.iter().any(|fault| fault.down || fault.loss + fault.corrupt + fault.reorder > 0.0);
        let may_resend = loses
            || scenario.buffer.is_some() && scenario.flow_control == FlowControl::Drop
            || !scenario.kills.is_empty();
        let resent = report.retransmissions;
        require!(may_resend || resent == 0, NoNeedlessRetry, "{resent} requests were sent again");
        for node in &report.leftover {
            let is_excused = self.awaits_a_lost_member(node, &damage) || self.is_deserted(node, &damage);
            require!(is_excused, NoStateLeft, "{node} still holds something");
        }
        Ok(())
    }

    /// Whether a failure may end this workload's collectives. Groups that are made after the last failure must keep clear
    /// of it, and with recovery all must go on while their members are alive and connected.
    fn is_exposed(&self, index: usize, damage: &Damage) -> bool {
        let regrouped = self.regrouped_at(index);
        let earlier = self.report.timeline.iter().filter(|visit| (visit.workload as usize) < regrouped);
        let made_ns = earlier.map(|visit| visit.done_ns).max().unwrap_or(0);
        let is_split = |plan: &GroupPlan| damage.splits(&Vec::from_iter(plan.members.iter().map(|member| member.node)));
        let plan = self.collectives_of(index).next().map(|collective| &*collective.plan);
        let may_fail = plan.is_none_or(|plan| is_split(plan) || !plan.recover);
        // A link that is up and silent is known only once something has been sent over it.
        let is_hidden = self.scenario.faults.iter().any(|fault| fault.loss == 1.0);
        damage.last.is_some_and(|at| at.as_ns() >= made_ns || is_hidden) && may_fail
    }

    /// The report lists only what did fail.
    fn check_recoveries(&self, damage: &Damage) -> Checked {
        for Recovery { cause, failed_ns, resumed_ns, .. } in &self.report.recoveries {
            let is_true = self.scenario.recover && damage.includes(cause, *failed_ns) && failed_ns <= resumed_ns;
            require!(
                is_true,
                Blames,
                "the report has a recovery from {cause}, between {failed_ns} and {resumed_ns} ns"
            );
        }
        Ok(())
    }

    fn check_blames(&self, damage: &Damage) -> Checked {
        for (&(index, iteration), collective) in &self.collectives {
            let ObservedCollective { name, workload, members, .. } = collective;
            let in_group = |other: &&ObservedCollective| other.workload.group == workload.group;
            let workloads = self.scenario.workloads.iter().filter(|other| other.group == workload.group);
            let aborts: Vec<_> = workloads.flat_map(|other| &other.aborts).collect();
            let is_aborted = |other: &&ObservedCollective| other.abort_reasons().any(|(_, reason)| reason.is_abort());
            let (asked, ended) = (aborts.len(), self.collectives.values().filter(in_group).filter(is_aborted).count());
            let may_end = ended <= asked || aborts.iter().any(|abort| abort.all);
            require!(may_end, Blames, "{asked} aborts ended {ended} collectives of group {}", workload.group);
            let is_visit = |visit: &&Visit| (visit.workload as usize, visit.iteration) == (index, iteration);
            let visits = Vec::from_iter(self.report.timeline.iter().filter(is_visit));
            let is_exposed = self.is_exposed(index, damage);
            let is_true = |member, reason: &AbortReason, diagnosis| match (reason.cause.code, workload.dissent.first())
            {
                (CauseCode::Requested, _) => {
                    let rank = members.get(reason.cause.rank as usize);
                    aborts.iter().any(|abort| abort.all == reason.all && Some(&abort.rank) == rank)
                }
                (CauseCode::Mismatch, Some(dissent)) => blame::is_true_mismatch(collective, dissent, reason.cause),
                (CauseCode::Timeout, _) if blame::is_true_timeout(collective, &visits, member, reason) => true,
                _ => {
                    let own = visits.iter().find(|visit| visit.rank == members[member as usize]);
                    let at_ns = own.map_or(u64::MAX, |visit| visit.done_ns);
                    is_exposed && blame::is_true_failure(collective, damage, (member, at_ns), (reason, diagnosis))
                }
            };
            for MemberEnd { member, result, .. } in &collective.ends {
                let Err(error) = result else { continue };
                let rank = members[*member as usize];
                let is_true =
                    matches!(error, Error::Ended { reason, diagnosis } if is_true(*member, reason, diagnosis));
                require!(is_true, Blames, "{name}: rank {rank}'s error names the wrong cause: {error}");
            }
        }
        Ok(())
    }

    /// P13 and P15.
    fn check_agreement(&self, index: usize, damage: &Damage) -> Checked {
        for collective in self.collectives_of(index) {
            let ObservedCollective { name, ends, params, workload, .. } = collective;
            let reasons: Vec<_> = collective.abort_reasons().map(|(_, reason)| reason).collect();
            // With another root rank, a host algorithm can leave every member with nothing to receive and compare.
            let is_seen = |key: &str| self.is_accelerated(index) || key != "root";
            let must_fail =
                workload.dissent.iter().any(|dissent| is_seen(&dissent.key)) && !self.is_exposed(index, damage);
            require!(!must_fail || !reasons.is_empty(), Mismatch, "{name}: nobody was told of the mismatch");
            // In a skewed collective the others may finish before the dissenter comes.
            let decided_once = self.is_accelerated(index)
                && !self.is_exposed(index, damage)
                && (params.skew == Skew::Wait || workload.dissent.is_empty());
            let (alike, all) = (reasons.iter().filter(|&&reason| reason == reasons[0]).count(), ends.len());
            let agreed = reasons.is_empty() || alike == all;
            require!(!decided_once || agreed, OneVerdict, "{name}: only {alike} of {all} members got the first error");
        }
        Ok(())
    }

    /// Each member ends each collective once, unless it is dead or has been told that its group has failed.
    fn check_ends(&self, index: usize, damage: &Damage) -> Checked {
        let workload = &self.scenario.workloads[index];
        let made = self.regrouped_at(index);
        let mut stopped: BTreeSet<_> = self.dead_ranks(damage).collect();
        for (_, other) in self.collectives.range((made, 0)..(index + 1, 0)) {
            let failed = other.abort_reasons().filter(|_| other.workload.group == workload.group);
            stopped.extend(failed.map(|(member, _)| other.members[member as usize]));
        }
        stopped.retain(|_| self.is_exposed(index, damage));
        let members = self.report.workloads[index].members as usize;
        for iteration in 0..workload.iterations {
            let name = format_args!("workload {index}, iteration {iteration}");
            let ends = self.collectives.get(&(index, iteration)).into_iter();
            let ranks: Vec<_> =
                ends.flat_map(|seen| seen.ends.iter().map(|end| seen.members[end.member as usize])).collect();
            let ended: BTreeSet<_> = ranks.iter().copied().collect();
            require!(ended.len() == ranks.len(), Ends, "{name} ended twice at one of the ranks {ranks:?}");
            let group = self.scenario.groups.iter().find(|group| group.name == workload.group);
            let is_member = |rank: &&u32| group.is_none_or(|group| group.ranks.contains(rank));
            let excused = stopped.difference(&ended).filter(is_member).count();
            require!(ended.len() + excused >= members, Ends, "{name} ended only at {ended:?}, of {members} members");
        }
        Ok(())
    }

    fn check_times(&self, index: usize) -> Checked {
        let workload = &self.scenario.workloads[index];
        let visits = || self.report.timeline.iter().filter(|visit| visit.workload as usize == index);
        for &Visit { rank, iteration, entered_ns, done_ns, status, .. } in visits() {
            let name = format_args!("workload {index}, iteration {iteration}: rank {rank}");
            // One that is queued behind others starts its clock when a lane comes free.
            let ahead = visits().filter(|other| other.rank == rank && other.iteration < iteration);
            let freed_ns = ahead.map(|other| other.done_ns).filter(|&ns| ns <= done_ns).max();
            // So does one that a recovery starts again.
            let resumed_ns =
                self.report.recoveries.iter().map(|recovery| recovery.resumed_ns).filter(|&ns| ns <= done_ns);
            let took_ns = done_ns - resumed_ns.chain(freed_ns).fold(entered_ns, u64::max);
            require!(took_ns <= workload.timeout.as_ns(), Ends, "{name} took {took_ns} ns, past its timeout");
            if (workload.collective, workload.skew, status) == (Kind::Barrier, Skew::Wait, Status::Ok) {
                let early = visits().any(|other| other.iteration == iteration && other.entered_ns > done_ns);
                require!(!early, Barrier, "{name} left before another entered");
            }
        }
        Ok(())
    }

    /// P8: every receiver of a collective with CH has one call. Whether a lone requester has one is left open.
    fn check_handlers(&self, damage: &Damage) -> Checked {
        let mut bounds = BTreeMap::<u32, (u64, u64)>::new();
        for collective in self.collectives.values().filter(|collective| collective.workload.ch) {
            for (rank, end) in collective.successes() {
                let (least, most) = bounds.entry(rank).or_default();
                let receives = collective.params.kind == Kind::Broadcast && end.member != collective.params.root;
                (*least, *most) = (*least + u64::from(receives), *most + 1);
            }
        }
        // A dead endpoint never hands over its count.
        for row in self.report.ranks.iter().filter(|row| self.dead_ranks(damage).all(|rank| rank != row.rank)) {
            let (rank, calls) = (row.rank, row.handler_calls);
            let (least, most) = bounds.get(&rank).copied().unwrap_or_default();
            let due = least..=most;
            require!(due.contains(&calls), Handlers, "rank {rank}'s handler ran {calls} times, not {due:?}");
        }
        Ok(())
    }

    fn dead_ranks(&self, damage: &Damage) -> impl Iterator<Item = u32> {
        let is_dead = |name: &str| damage.lasting.nodes.iter().any(|&node| damage.topology.name(node) == name);
        self.report.ranks.iter().filter(move |row| is_dead(&row.node)).map(|row| row.rank)
    }

    /// A tree root keeps a skewed collective until every member has collected it (P20). If one is lost before that and
    /// nobody is waiting, only the group's next collective would find out.
    fn awaits_a_lost_member(&self, node: &str, damage: &Damage) -> bool {
        let regrouped = self.scenario.workloads.iter().rposition(|workload| workload.regroup).unwrap_or(0);
        self.collectives.range((regrouped, 0)..).any(|(&(index, _), ObservedCollective { plan, params, .. })| {
            let mut tree_root = plan.vertices().filter(|(_, vertex)| vertex.parent.is_none());
            let is_broken = |(_, vertex): (u32, &genz_collective::Vertex)| {
                vertex.parent.is_some_and(|parent| damage.lies_between(vertex.node, plan.vertex(parent).node))
            };
            tree_root.any(|(_, vertex)| damage.topology.name(vertex.node) == node)
                && params.skew != Skew::Wait
                && self.is_exposed(index, damage)
                && plan.vertices().any(is_broken)
        })
    }

    /// An accelerator that is cut off from its parent, and whose members have all died, has nobody to hear from.
    fn is_deserted(&self, node: &str, damage: &Damage) -> bool {
        self.collectives.values().any(|ObservedCollective { plan, .. }| {
            let is_dead = |&child: &u32| damage.lasting.nodes.contains(&plan.vertex(child).node);
            plan.accelerators.iter().filter(|vertex| damage.topology.name(vertex.node) == node).any(|vertex| {
                vertex.children.iter().all(is_dead)
                    && vertex.parent.is_some_and(|parent| damage.lies_between(vertex.node, plan.vertex(parent).node))
            })
        })
    }

    /// Compares it with itself, and with the same work on a fabric where nothing goes wrong.
    fn check_against_others(&self, subject: &Subject) -> Checked {
        if self.scenario.seed.is_multiple_of(REPEATED) {
            require!(
                Observation::new(self.scenario, subject)?.report == self.report,
                Repeats,
                "a second run gave another report"
            );
        }
        let is_ordered = |(_, ObservedCollective { params, workload, .. }): &(_, &ObservedCollective)| {
            let rounds =
                params.reduces() && params.data_type.is_float() && matches!(params.op, Op::Sum | Op::Product | Op::Avg);
            rounds && !params.is_phased() && !workload.regroup
        };
        let ordered: Vec<_> = self.collectives.iter().filter(is_ordered).collect();
        if ordered.is_empty() {
            return Ok(());
        }
        let mut calm = self.scenario.clone();
        (calm.faults, calm.kills) = Default::default();
        calm.workloads.iter_mut().for_each(|workload| (workload.late, workload.aborts) = Default::default());
        let calm = Observation::new(&calm, subject)?;
        // Another tree or algorithm rounds floats differently.
        let has_moved = |index: usize| {
            self.report.workloads[index].fallback != calm.report.workloads[index].fallback
                || calm.report.workloads[index].trees > 0 && !self.report.recoveries.is_empty()
        };
        for (key, collective @ ObservedCollective { name, .. }) in
            ordered.into_iter().filter(|(key, _)| !has_moved(key.0))
        {
            let theirs = || calm.collectives.get(key).into_iter().flat_map(ObservedCollective::successes);
            let differs = |(rank, end): (u32, &MemberEnd)| theirs().any(|other| other.0 == rank && other.1 != end);
            let same = !collective.successes().any(differs);
            require!(same, TreeOrder, "{name}: the bits differ when nobody is late and nothing is lost");
        }
        Ok(())
    }
}

fn check_results(collective: &ObservedCollective) -> Checked {
    let ObservedCollective { name, workload, members, params, inputs, ends, partials, .. } = collective;
    let (CollectiveParams { skew, quorum, .. }, problem) = (*params, collective.problem.clone());
    let (mut model, mut first_phase) = (Model::new(problem, inputs.iter().collect()), None);
    for (end, partial) in partials.iter().map(|end| (end, true)).chain(ends.iter().map(|end| (end, false))) {
        let rank = members[end.member as usize];
        // A dissenter that finishes unaware has solved another problem.
        let dissents = workload.dissent.iter().any(|dissent| dissent.rank == rank);
        let (Ok(result), false) = (&end.result, dissents) else { continue };
        let name = format_args!("{name}: rank {rank}'s {}result", if partial { "partial " } else { "" });
        let counted = end.contributors.as_deref().filter(|_| partial || skew == Skew::Quorum);
        let checked = match counted {
            Some(counted) if partial => model.check_partial(0, counted, end.member, result),
            _ => model.check(0, counted, end.member, result),
        };
        checked.map_err(|wrong| Violation { rule: Rule::Right, detail: format!("{name} is wrong: {wrong}") })?;
        let due = counted.map_or(members.len(), <[u32]>::len);
        require!(end.responders as usize == due, CountsOnce, "{name} counts {}, not {due}", end.responders);
        if params.is_phased() && workload.dissent.is_empty() {
            let ours = end.contributors.as_deref().unwrap_or_default();
            let first = *first_phase.get_or_insert(ours);
            require!(ours == first, CountsOnce, "{name} has the first phase {ours:?}, and another has {first:?}");
            require!(
                ours.len() >= quorum as usize,
                CountsOnce,
                "{name} has the first phase {ours:?}, not {quorum} ranks"
            );
        }
    }
    Ok(())
}
