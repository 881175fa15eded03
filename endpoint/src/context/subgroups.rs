//! A group and its subgroups at one member (P27).
//!
//! A subgroup is an ordinary group, with its own tree, aborts and recovery. To the whole group, a collective that uses
//! them is a host algorithm, one of whose steps takes long. It has the same number in all of them, so a subgroup passes
//! over the numbers of those that did not use it.

use genz_collective::{CollectiveParams, NO_RANK};
use genz_fabric::Time;
use genz_reduce::{Flags, Reduction};
use genz_schedule::StepId;
use genz_wire::collective::{Cause, CauseCode, Kind};

use super::Context;
use crate::operation::Operation;
use crate::shared::Shared;
use crate::{Buffer, Completion, Error, Event, Post};

impl Context {
    /// In a subgroup: begins to sum a share of this collective, for this step of its schedule.
    pub fn post_share(
        &mut self,
        now: Time,
        (collective, step): (u64, StepId),
        data: Buffer,
        reduction: Reduction,
        shared: &mut Shared,
    ) {
        let (data_type, op) = reduction.as_plain().expect("only such a reduction is shared out");
        let params = CollectiveParams {
            data_type,
            op,
            ..CollectiveParams::new(Kind::AllReduce, (data.len() / data_type.size()) as u32)
        };
        let mut post = Box::new(Post::new(self.plan.id, step.into(), params, data));
        match self.accept(&mut post, shared.config.timing_only) {
            Ok(sizes) => {
                // A recovery must not take those that it has passed for over.
                (self.queue.next..collective).for_each(|earlier| _ = self.queue.open(earlier));
                self.post_as(now, collective, post, sizes, shared);
            }
            Err(error) => shared.finished_shares.push_back((collective, post.refused(now, error))),
        }
    }

    /// In a subgroup: the whole group is done with the collectives before `below`, whatever became of their shares.
    pub fn pass_over(&mut self, now: Time, below: u64, shared: &mut Shared) {
        for collective in self.passed_over.max(self.queue.oldest())..below {
            match self.queue.open(collective) {
                Some(operation) if !operation.is_posted() => *operation = Operation::over(),
                Some(operation) if !operation.is_over() => {
                    let cause = self.coordinator.cause(CauseCode::Requested);
                    self.coordinator.request_abort(now, collective, cause, &self.queue);
                }
                _ => {}
            }
        }
        (self.passed_over, self.queue.next) = (below, self.queue.next.max(below));
        self.coordinator.note_started(below);
        self.settle(now, shared);
    }

    /// In a subgroup: the whole group has failed. The manager is told, and clears up the subgroup's tree.
    pub fn fail_with_whole(&mut self, now: Time, error: Error, shared: &mut Shared) {
        if let (None, Error::Ended { reason, .. }) = (&self.failure, &error) {
            shared.events.push_back(Event::GroupFailed { group: self.plan.id, reason: reason.clone() });
            self.coordinator.suspend();
        }
        self.fail(now, error, shared);
        self.settle(now, shared);
    }

    pub fn oldest(&self) -> u64 {
        self.queue.oldest()
    }

    /// In the whole group: takes the end of a share.
    pub fn finish_share(&mut self, now: Time, collective: u64, completion: Completion, shared: &mut Shared) {
        let params = self.queue.get(collective).filter(|operation| !operation.engine.is_over()).map(Operation::params);
        let cause = match (completion.result, params) {
            (_, None) => return,
            (Ok(outcome), _) => {
                let flags = Flags { overflow: outcome.overflow, invalid: outcome.invalid };
                return shared.offload.finish_share(
                    now,
                    (self.id(), collective, completion.token as StepId),
                    &completion.output,
                    flags,
                );
            }
            (Err(Error::Ended { reason, .. }), _) => reason.cause,
            (Err(_), _) => self.coordinator.cause(CauseCode::Requested),
        };
        match cause.code {
            // Another member has heard that the collective has ended, and this one soon will.
            CauseCode::Requested if cause.node != self.plan.vertex(self.rank).address => {}
            // Only the whole group can say what its members disagree on.
            CauseCode::Mismatch => self.coordinator.keepalive(now, collective, params.flatten().copied()),
            CauseCode::Timeout => {
                self.request_abort(now, collective, self.coordinator.cause(CauseCode::Timeout), shared)
            }
            _ => {
                let rank = self.plan.rank_at(cause.node).unwrap_or(NO_RANK);
                self.request_abort(now, collective, Cause { rank, ..cause }, shared);
            }
        }
    }
}
