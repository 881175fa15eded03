//! The decisions that only the top of a group's tree makes: abort or completion, whom to blame, and when a phase starts.

use std::collections::BTreeMap;

use genz_fabric::Time;
use genz_wire::collective::{Cause, CauseCode, Kind};

use super::{Coordinator, DataPlane, Directive, ENDINGS_KEPT};
use crate::arbiter::{Activation, Arbiter};
use crate::courier::Notice;
use crate::{AbortReason, CollectiveParams, RankSet};

#[derive(Debug, Default)]
pub struct Top {
    arbiter: Arbiter,
    /// By the serial number that their roll calls carry as `phase`.
    inquiries: BTreeMap<u16, Inquiry>,
    serial: u16,
    /// Each rank's newest All-Abort: a straggling copy must not end collectives posted since.
    all_aborts: BTreeMap<u32, u64>,
    failing: bool,
}

/// A verdict that waits for its roll call.
#[derive(Debug)]
struct Inquiry {
    collective: u64,
    verdict: AbortReason,
    chunks_left: u32,
}

impl Top {
    pub fn params(&self, collective: u64) -> Option<&CollectiveParams> {
        self.arbiter.params(collective)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.arbiter.deadline()
    }

    pub fn absentees(&self, size: u32) -> impl Iterator<Item = (u64, RankSet)> {
        self.arbiter.absentees(size)
    }

    pub fn is_idle(&self) -> bool {
        self.arbiter.is_idle() && self.inquiries.is_empty()
    }
}

impl Coordinator {
    pub(super) fn decide(&mut self, now: Time, notice: &Notice, data: &dyn DataPlane) {
        let (collective, ended) = (notice.collective, self.is_ended(notice.collective));
        let Some(top) = self.top.as_mut().filter(|top| !top.failing) else { return };
        let (chunk, bitmap) = (notice.chunk, notice.bitmap.chunk(0));
        match (notice.kind, notice.cause, notice.params) {
            (Kind::Probe, _, Some(params)) if !ended => {
                top.arbiter.ready(&self.plan, collective, params, chunk, bitmap)
            }
            (Kind::Done, ..) => top.arbiter.done(&self.plan, collective, notice.phase, chunk, bitmap),
            (Kind::Abort, Some(cause), _) if cause.code == CauseCode::Unreachable => {
                (top.failing, top.arbiter) = (true, Arbiter::default());
                self.inquire(now, collective, true, cause, data);
            }
            (Kind::Abort, Some(cause), _) if self.stop(collective, data) => match cause.code {
                CauseCode::Timeout => self.inquire(now, collective, false, cause, data),
                _ => self.pronounce(now, collective, &AbortReason { all: false, cause, missing: RankSet::new() }, data),
            },
            (Kind::AllAbort, Some(cause), _) if cause.rank < self.plan.size() => {
                let Some(top) = &mut self.top else { return };
                let newest = top.all_aborts.entry(cause.rank).or_default();
                if cause.first > *newest {
                    *newest = cause.first;
                    self.inquire(now, collective, true, cause, data);
                }
            }
            _ => {}
        }
        self.activate(now, data);
    }

    /// Decides that `collective` will not complete, unless it has, or has been ended already.
    fn stop(&mut self, collective: u64, data: &dyn DataPlane) -> bool {
        if self.is_ended(collective) || data.is_complete(collective) {
            return false;
        }
        self.remember_ended(collective);
        self.directives.push_back(Directive::Stop(collective));
        if let Some(top) = &mut self.top {
            top.arbiter.forget(collective);
        }
        true
    }

    /// Starts the roll call that will complete a verdict.
    fn inquire(&mut self, now: Time, collective: u64, all: bool, cause: Cause, data: &dyn DataPlane) {
        let chunks_left = self.chunks(Some(cause));
        let Some(top) = &mut self.top else { return };
        top.serial = (top.serial + 1) % 0x1000;
        let verdict = AbortReason { all, cause, missing: RankSet::new() };
        top.inquiries.insert(top.serial, Inquiry { collective, verdict, chunks_left });
        let notice = Notice { cause: Some(cause), ..Notice::new(Kind::RollCall, collective, top.serial) };
        self.fan_out(now, &notice, &RankSet::new(), data);
    }

    /// Takes the whole tree's answer to one packet of a fan-out.
    pub(super) fn conclude(&mut self, now: Time, reply: &Notice, data: &dyn DataPlane) {
        let Some(top) = self.top.as_mut().filter(|_| reply.kind == Kind::RollCall) else { return };
        let Some((inquiry, answer)) = top.inquiries.get_mut(&reply.phase).zip(reply.cause) else { return };
        inquiry.verdict.missing.merge_chunk(reply.chunk, reply.bitmap.chunk(0));
        inquiry.chunks_left = inquiry.chunks_left.saturating_sub(1);
        if inquiry.chunks_left > 0 {
            return;
        }
        let Some(Inquiry { collective, verdict, .. }) = top.inquiries.remove(&reply.phase) else { return };
        if !verdict.is_abort() {
            return self.pronounce(now, collective, &verdict, data);
        }
        for collective in (answer.first..answer.second).take(ENDINGS_KEPT) {
            if self.stop(collective, data) {
                self.pronounce(now, collective, &verdict, data);
            }
        }
        self.activate(now, data);
    }

    fn pronounce(&mut self, now: Time, collective: u64, verdict: &AbortReason, data: &dyn DataPlane) {
        tracing::debug!(group = self.plan.id, collective, ?verdict, "ending");
        let (kind, cause) = (if verdict.all { Kind::AllAbort } else { Kind::Abort }, verdict.cause);
        let notice = Notice { cause: Some(cause), ..Notice::new(kind, collective, cause.code.code().into()) };
        self.fan_out(now, &notice, &verdict.missing, data);
    }

    pub(super) fn activate(&mut self, now: Time, data: &dyn DataPlane) {
        let Some(top) = &mut self.top else { return };
        for Activation { collective, phase, params, members } in top.arbiter.decide(now, &self.plan) {
            tracing::debug!(group = self.plan.id, collective, phase, %members, "activating");
            let notice = Notice { params: Some(params), ..Notice::new(Kind::Activate, collective, phase) };
            self.fan_out(now, &notice, &members, data);
        }
    }

    fn fan_out(&mut self, now: Time, notice: &Notice, ranks: &RankSet, data: &dyn DataPlane) {
        for chunk in 0..self.chunks(notice.cause) {
            self.descend(
                now,
                Notice { chunk, bitmap: RankSet::from_bitmap(ranks.chunk(chunk)), ..notice.clone() },
                data,
            );
        }
    }
}
