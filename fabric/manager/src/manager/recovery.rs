//! From a failure to new routes, and to a new plan for each group whose tree it has broken (P23).
//!
//! A group's members are suspended, and say where they stand. Once all have, the group is planned again around whatever
//! has failed by then. So a second failure needs no case of its own: it is either in the new plan, or starts over.

use std::collections::BTreeMap;
use std::sync::Arc;

use genz_collective::recovery::{Announcement, Handover, Progress};
use genz_collective::{AbortReason, GroupPlan, RankSet, Vertex};
use genz_fabric::failures::{Element, Failures};
use genz_fabric::switch::SwitchControl;
use genz_fabric::{NodeId, Time};
use genz_wire::collective::CauseCode;

use super::{Manager, Output, Recovery, Suspension};

impl Manager {
    pub(super) fn take_reports(&mut self, now: Time) {
        if let Some(failures) = self.monitor.advance(now, now, self.planner.topology()) {
            self.handle_change(now, failures, self.monitor.policy.reroutes);
        }
    }

    /// Brings routes, endpoints and groups up to date with the monitor. `failures` are the new ones.
    pub(super) fn handle_change(&mut self, now: Time, mut failures: Vec<(Element, Time)>, reroutes: bool) {
        let topology = Arc::clone(self.planner.topology());
        let usable_until_now = std::mem::replace(&mut self.planner.failures, self.monitor.unusable(&topology));
        self.planner.silent.clone_from(&self.monitor.silent);
        let (before, unusable) = (Arc::clone(&self.health), &self.planner.failures);
        let (nodes, links) = (&unusable.nodes - &usable_until_now.nodes, &unusable.links - &usable_until_now.links);
        let lost = Failures { nodes, links };
        let avoided = if reroutes { unusable.avoidable(&topology) } else { before.avoided.clone() };
        if avoided != before.avoided {
            let living = topology.switches().iter().filter(|switch| !avoided.nodes.contains(switch));
            self.configure(living.map(|&switch| (switch, SwitchControl::Avoid(avoided.clone()))));
        }
        self.health = Arc::new(self.monitor.health(avoided));
        if self.health.failed != Failures::default() || !self.health.returned.is_empty() {
            self.outputs.extend(self.placement.iter().map(|&node| (node, Output::Health(Arc::clone(&self.health)))));
        }

        let is_dead = |member: &Vertex| self.health.failed.nodes.contains(&member.node);
        let deserted = |plan: &&Arc<GroupPlan>| !self.failed.contains(&plan.id) && plan.members.iter().all(is_dead);
        // No member is left to tell the accelerators.
        for plan in Vec::from_iter(self.groups().filter(deserted).cloned()) {
            self.fail(&plan, unreachable(&plan, 0, RankSet::all(plan.size())));
        }
        failures.append(&mut self.postponed);
        let (mut causes, mut is_any_apart) = (BTreeMap::new(), false);
        for plan in self.recovering() {
            if let Some(rank) = self.lost_for_good(&plan) {
                self.fail(&plan, unreachable(&plan, rank, [rank].into_iter().collect()));
            } else if self.planner.is_connected(plan.id) {
                let obstacles = &before.in_tree(&topology, &lost, &plan) | &self.planner.damage(plan.id);
                if !obstacles.is_empty() {
                    self.suspend(now, plan.id);
                }
                let is_rerouted = |element| lost.contains(element) && self.health.avoided.contains(element);
                causes.extend(
                    failures
                        .iter()
                        .filter(|(element, _)| is_rerouted(*element) || obstacles.contains(element))
                        .copied(),
                );
            } else {
                is_any_apart = true;
            }
        }
        self.postponed.extend(failures.iter().filter(|(element, _)| is_any_apart && !causes.contains_key(element)));
        // An accelerator that went with its switch is no second failure.
        causes.retain(|cause, _| match *cause {
            Element::Node(node) => topology.switch_of(node) == node || !self.is_dead(topology.switch_of(node)),
            Element::Link(_) => true,
        });
        self.causes.extend(causes);
        Vec::from_iter(self.suspended.keys().copied()).into_iter().for_each(|group| self.resume_if_ready(now, group));
        self.record_if_resumed(now);
    }

    pub(super) fn suspend(&mut self, now: Time, group: u32) {
        let plan = self.planner.group(group).expect("only a group that exists is suspended");
        if !self.suspended.contains_key(&group) && !self.failed.contains(&group) {
            self.outputs.extend(plan.members.iter().map(|member| (member.node, Output::Suspend(group))));
            self.suspended.insert(group, Suspension { progress: BTreeMap::new(), deadline: now + plan.timers.give_up });
        }
    }

    pub(super) fn handle_progress(&mut self, now: Time, node: NodeId, (group, epoch): (u32, u16), progress: Progress) {
        // The group may have been dissolved or failed since it was asked.
        let plan = self.planner.group(group).filter(|plan| plan.epoch == epoch);
        let rank = plan.and_then(|plan| plan.rank_at(self.planner.topology().address(node)));
        if let Some((rank, suspension)) = rank.zip(self.suspended.get_mut(&group)) {
            suspension.progress.insert(rank, progress);
            self.resume_if_ready(now, group);
            self.record_if_resumed(now);
        }
    }

    /// Fails the groups whose members have not all answered, or not come back within reach, in time, and those
    /// that have failed by themselves.
    pub(super) fn give_up_suspended(&mut self, now: Time) {
        for (group, suspension) in Vec::from_iter(self.suspended.extract_if(.., |_, group| group.deadline <= now)) {
            let plan = Arc::clone(self.planner.group(group).expect("a suspension ends with its group"));
            let silent = RankSet::all(plan.size()).without(&suspension.progress.keys().copied().collect());
            let cut_off = self.apart(&plan, self.monitor.failed());
            self.fail(&plan, unreachable(&plan, silent.first().or(cut_off).unwrap_or(plan.size() - 1), silent));
        }
        for (group, (_, reason)) in Vec::from_iter(self.failing.extract_if(.., |_, (at, _)| *at <= now)) {
            self.fail(&Arc::clone(self.planner.group(group).expect("a failure ends with its group")), reason);
        }
        self.record_if_resumed(now);
    }

    /// The tree tells the members of a death (P17). Later the manager clears up whatever that did not reach.
    pub(super) fn handle_failure(&mut self, now: Time, group: u32, reason: AbortReason) {
        if let Some(plan) = self.planner.group(group).filter(|_| !self.failed.contains(&group)) {
            self.failing.entry(group).or_insert((now + plan.timers.give_up, reason));
        }
    }

    fn resume_if_ready(&mut self, now: Time, group: u32) {
        let plan = Arc::clone(self.planner.group(group).expect("a suspension ends with its group"));
        if let Some(rank) = self.lost_for_good(&plan).filter(|_| !plan.recover) {
            return self.fail(&plan, unreachable(&plan, rank, [rank].into_iter().collect()));
        }
        if self.suspended[&group].progress.len() < plan.members.len() || !self.planner.is_connected(group) {
            return;
        }
        let members =
            Vec::from_iter(self.suspended.remove(&group).into_iter().flat_map(|group| group.progress.into_values()));
        // Without recovery nobody has retained anything, so only host algorithms can go on.
        let mut open = members.iter().flat_map(|member| member.collectives.values());
        if !plan.recover && open.any(|progress| progress.is_accelerated && !progress.is_over) {
            let dead = accelerators(&plan).find(|&vertex| self.is_dead(plan.vertex(vertex).node));
            return self.fail(&plan, unreachable(&plan, dead.unwrap_or(plan.size()), RankSet::new()));
        }
        if let Some(reason) = members.iter().find_map(|member| member.failure.clone()) {
            return self.fail(&plan, reason);
        }
        let [undone, made] = self.planner.replan(group, Handover::decide(now, &plan, &members));
        tracing::info!(group, epoch = made.plan.epoch, accelerators = made.plan.accelerators.len(), %now, "replanned");
        self.configure(undone.switches.into_iter().chain(made.switches));
        self.tell(&plan, accelerators(&plan), |plan, _| Output::Leave(plan.id));
        // Members send at once, so the accelerators must be ready first.
        let vertices = accelerators(&made.plan).chain(0..plan.size());
        self.tell(&made.plan, vertices, |plan, vertex| Output::Join(Arc::clone(plan), vertex));
    }

    /// Ends a group for every member, since its tree may be in no state to.
    fn fail(&mut self, plan: &Arc<GroupPlan>, reason: AbortReason) {
        self.suspended.remove(&plan.id);
        self.failing.remove(&plan.id);
        self.failed.insert(plan.id);
        self.outputs.extend(plan.members.iter().map(|member| (member.node, Output::Fail(plan.id, reason.clone()))));
        self.tell(plan, accelerators(plan), |plan, _| Output::Leave(plan.id));
    }

    /// Once no group is left between two plans, the failures so far have been recovered from.
    fn record_if_resumed(&mut self, now: Time) {
        if !self.suspended.is_empty() || self.causes.is_empty() {
            return;
        }
        let groups = self.recovering();
        self.causes.sort_by_key(|&(_, failed)| failed);
        for (cause, failed) in std::mem::take(&mut self.causes).into_iter().filter(|_| !groups.is_empty()) {
            self.recoveries.push(Recovery { cause, failed, resumed: now });
            let announcement = Announcement::new(self.planner.topology(), cause, now - failed).cause();
            self.outputs
                .extend(groups.iter().map(|plan| (plan.members[0].node, Output::Announce(plan.id, announcement))));
        }
    }

    /// The groups that are to go on through failures, and still can.
    fn recovering(&self) -> Vec<Arc<GroupPlan>> {
        self.groups().filter(|plan| plan.recover && !self.failed.contains(&plan.id)).cloned().collect()
    }

    /// A member that is dead, or that dead switches have cut off from the others.
    fn lost_for_good(&self, plan: &GroupPlan) -> Option<u32> {
        let dead = Failures { nodes: self.monitor.failed().nodes.clone(), ..Failures::default() };
        *plan.shared.get(("lost for good", dead.nodes.len()), || self.apart(plan, &dead))
    }

    /// A member that these failures have taken off the fabric or, failing that, away from rank 0.
    fn apart(&self, plan: &GroupPlan, failures: &Failures) -> Option<u32> {
        let topology = self.planner.topology();
        let partitions = failures.partitions(topology);
        let nodes = Vec::from_iter(plan.members.iter().map(|member| member.node));
        failures.common_parts(topology, &partitions, &nodes).is_empty().then_some(())?;
        let find = |is_apart: &dyn Fn(NodeId) -> bool| nodes.iter().position(|&node| is_apart(node));
        let is_off = |node| !failures.reaches_fabric(topology, node) || !failures.allows(topology.uplink(node));
        let rank = find(&is_off).or_else(|| find(&|node| !failures.connects(topology, &partitions, [nodes[0], node])));
        Some(rank.unwrap_or(0) as u32)
    }
}

fn accelerators(plan: &GroupPlan) -> impl Iterator<Item = u32> + use<> {
    plan.size()..plan.size() + plan.accelerators.len() as u32
}

/// The reason that blames a vertex. Each member adds what it knows of the failures.
fn unreachable(plan: &GroupPlan, vertex: u32, missing: RankSet) -> AbortReason {
    AbortReason { all: true, cause: plan.cause(CauseCode::Unreachable, vertex), missing }
}
