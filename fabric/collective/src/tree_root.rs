//! What only the tree root keeps: the aborts that it is deciding, and the phases of skewed collectives.

use std::collections::BTreeMap;

use genz_wire::collective::{Cause, CauseCode, Kind};

use crate::control::ControlMessage;
use crate::phases::PhaseScheduler;
use crate::{AbortReason, GroupPlan, NO_NODE, RankSet, STILL_MOVING};

#[derive(Debug, Default)]
pub struct TreeRoot {
    pub phases: PhaseScheduler,
    /// The aborts that wait for a roll call, by the serial number that it carries as `phase`. Each has its collective,
    /// and the number of chunks that are still to be answered.
    roll_calls: BTreeMap<u16, (u64, AbortReason, u32)>,
    serial: u16,
    /// Each rank's newest All-Abort: a straggling copy must not end collectives posted since (P14).
    all_aborts: BTreeMap<u32, u64>,
    failing: bool,
}

impl TreeRoot {
    /// One that takes over from a root whose roll calls had come this far, and may have gone further elsewhere.
    pub fn after(serial: u16) -> Self {
        Self { serial: (serial + 0x100) % 0x1000, ..Self::default() }
    }

    /// Takes a message that has come up the tree, and gives the abort that it asks for, if that is to be heeded.
    pub fn handle_message(&mut self, plan: &GroupPlan, message: &ControlMessage, ended: bool) -> Option<AbortReason> {
        let abort = |all, cause| Some(AbortReason { all, cause, missing: RankSet::new() });
        match (message.kind, message.cause, message.params) {
            _ if self.failing => {}
            (Kind::Probe, _, Some(params)) if !ended => self.phases.ready(plan, message, params),
            (Kind::Done, ..) => self.phases.done(plan, message),
            // P17: a death fails the whole group.
            (Kind::Abort, Some(cause), _) if cause.code == CauseCode::Unreachable => {
                (self.failing, self.phases) = (true, PhaseScheduler::default());
                return abort(true, cause);
            }
            // P15: an activation does not say whose parameters it has.
            (Kind::Abort, Some(cause), _) if (cause.code, cause.node) == (CauseCode::Mismatch, NO_NODE) => {
                let witness = self.phases.params(message.collective).and_then(|(_, witness)| witness);
                return abort(
                    false,
                    Cause { node: witness.map_or(NO_NODE, |rank| plan.vertex(rank).address), ..cause },
                );
            }
            (Kind::Abort, Some(cause), _) => return abort(false, cause),
            (Kind::AllAbort, Some(cause), _) if cause.rank < plan.size() => {
                let newest = self.all_aborts.entry(cause.rank).or_default();
                if cause.first > std::mem::replace(newest, cause.first.max(*newest)) {
                    return abort(true, cause);
                }
            }
            _ => {}
        }
        None
    }

    /// Holds an abort back until a roll call of `chunks` packets has found who is missing. Gives its serial number.
    pub fn start_roll_call(&mut self, collective: u64, reason: AbortReason, chunks: u32) -> u16 {
        self.serial = (self.serial + 1) % 0x1000;
        self.roll_calls.insert(self.serial, (collective, reason, chunks));
        self.serial
    }

    /// Takes the whole tree's answer to one packet of a roll call, and gives the abort after the last.
    pub fn handle_roll_call(&mut self, reply: &ControlMessage) -> Option<(u64, AbortReason)> {
        let (_, reason, chunks_left) = self.roll_calls.get_mut(&reply.phase)?;
        reason.missing.merge_chunk(reply.chunk, reply.bitmap.chunk(0));
        if reason.cause.code == CauseCode::Timeout && reply.cause.is_some_and(|cause| cause.second == STILL_MOVING) {
            reason.cause.second = STILL_MOVING;
        }
        *chunks_left -= 1;
        (*chunks_left == 0)
            .then(|| self.roll_calls.remove(&reply.phase))?
            .map(|(collective, reason, _)| (collective, reason))
    }

    pub fn is_idle(&self) -> bool {
        self.phases.is_idle() && self.roll_calls.is_empty()
    }
}
