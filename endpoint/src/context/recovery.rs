//! A member's way from one plan of its group to the next (P23).
//!
//! Only what goes through the tree is affected. Messages are retried from end to end, under the group's first epoch.

use std::sync::Arc;

use genz_collective::recovery::Progress;
use genz_collective::{AbortReason, GroupPlan, Health};
use genz_fabric::Time;
use genz_fabric::failures::Element;
use genz_wire::collective::Cause;

use super::Context;
use crate::operation::EngineState;
use crate::shared::{OpContext, Shared};
use crate::{Error, Event};

impl Context {
    /// Leaves the tree, and tells the manager where every collective stands. No accelerated one moves until `resume`.
    pub fn suspend(&mut self, shared: &mut Shared) {
        let failure = match self.failure() {
            Some(Error::Ended { reason, .. }) => Some(reason.clone()),
            _ => None,
        };
        let collectives =
            self.queue.known().map(|(collective, operation)| (collective, operation.progress())).collect();
        let progress = Progress { failure, next: self.queue.next, collectives, ended: self.coordinator.suspend() };
        // A member that resumes sooner may send this one messages of a collective that was over here.
        shared.offload.reopen(self.id(), progress.collectives.keys().next().copied().unwrap_or(u64::MAX));
        let (group, epoch) = (self.plan.id, self.plan.epoch);
        shared.events.push_back(Event::Suspended { group, epoch, progress: Box::new(progress) });
    }

    /// Goes on under a plan that has a handover.
    pub fn resume(&mut self, now: Time, plan: Arc<GroupPlan>, shared: &mut Shared) {
        debug_assert!(self.coordinator.is_suspended(), "a handover is decided from every member's progress");
        debug_assert_eq!((plan.lanes, plan.vertex(self.rank).context), (self.plan.lanes, self.id()));
        tracing::info!(group = plan.id, epoch = plan.epoch, "resumed");
        (self.knows_accelerator, self.awaits_repair, self.plan) = (!plan.encapsulate, false, Arc::clone(&plan));
        if self.failure.is_none() {
            let resumed = plan.handover.iter().flat_map(|handover| handover.resumed.keys());
            resumed.for_each(|&collective| self.queue.reopen(collective));
            for (collective, operation) in self.queue.all_mut() {
                operation.restart(&mut OpContext { now, plan: &plan, rank: self.rank, collective, shared });
            }
        }
        shared.offload.retire(self.id(), self.queue.oldest());
        self.coordinator.resume(now, plan, &self.queue);
        // An ending must take effect before anything starts again.
        while let Some(directive) = self.coordinator.poll_directive() {
            self.apply(now, directive, shared);
        }
        for collective in Vec::from_iter(self.queue.all().map(|(collective, _)| collective)) {
            self.change(now, collective, shared, |_, _| {});
        }
        self.settle(now, shared);
    }

    /// The manager has found that the group cannot go on, and tells every member itself.
    pub fn abandon(&mut self, now: Time, reason: AbortReason, shared: &mut Shared) {
        self.coordinator.suspend();
        self.fail(now, shared.error(now, &self.plan, self.rank, reason), shared);
        self.settle(now, shared);
    }

    pub fn announce(&mut self, now: Time, cause: Cause) {
        self.coordinator.report_recovery(now, cause);
    }

    /// Takes news of the fabric. What was sent into a failure goes again at once, if the new routes are clear.
    pub fn handle_health(&mut self, before: &Health, shared: &mut Shared) {
        self.check_tree(false, shared);
        let Some(health) = shared.health.as_ref().filter(|_| self.plan.recover) else { return };
        let was_cut_off = |peer: u32| {
            let ends = [self.rank, peer].map(|rank| self.plan.vertex(rank).node);
            let blocks =
                |routes: &Health, state: &Health| routes.obstacle(&shared.topology, &state.failed, ends).is_some();
            (blocks(before, health) || blocks(before, before)) && !blocks(health, health)
        };
        shared.offload.resend(self.id(), was_cut_off);
        for (_, operation) in self.queue.active_mut() {
            if let EngineState::Remote(remote) = &mut operation.engine {
                remote.resend(&self.plan, was_cut_off);
            }
        }
    }

    /// Without recovery, asks for a tree of members if a host algorithm is open and the accelerators' tree is broken.
    ///
    /// A link may come back, so that counts only once the member `has_waited`.
    pub(super) fn check_tree(&mut self, has_waited: bool, shared: &mut Shared) {
        let (plan, topology) = (&self.plan, &shared.topology);
        let is_concerned = !plan.recover && plan.is_accelerated() && !self.awaits_repair && self.failure.is_none();
        let Some(health) = shared.health.as_ref().filter(|_| is_concerned) else { return };
        let mut open =
            self.queue.all().map(|(_, operation)| operation).filter(|operation| !operation.is_over()).peekable();
        if open.peek().is_none() || open.any(|operation| operation.is_accelerated()) {
            return;
        }
        let [is_dead, is_cut] = *plan.shared.get(("broken", health.serial), || {
            let is_dead = plan.accelerators.iter().any(|vertex| health.failed.nodes.contains(&vertex.node));
            // No other tree would reach a member whose own link has failed.
            let is_own = |element| {
                plan.members.iter().any(|member| {
                    !topology.is_multihomed(member.node) && element == Element::Link(topology.uplink(member.node).link)
                })
            };
            [is_dead, health.in_tree(topology, &health.failed, plan).into_iter().any(|element| !is_own(element))]
        });
        self.awaits_repair = is_dead || is_cut && has_waited;
        shared.events.extend(self.awaits_repair.then_some(Event::TreeBroken { group: plan.id }));
    }
}
