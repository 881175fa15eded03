//! The one place that decides who is in each phase of a skewed collective (P18). It sits at the tree root.

use std::collections::BTreeMap;

use genz_fabric::Time;
use genz_wire::collective::{Kind, Skew, Trigger};

use crate::control::ControlMessage;
use crate::handover::Activations;
use crate::{CollectiveParams, GroupPlan, RankSet};

/// The `phase` of a Done control message that says: my program has its result, and my engine has nothing left to do.
pub const COLLECTED: u16 = 0xfff;

#[derive(Debug, Default)]
pub struct PhaseScheduler {
    open: BTreeMap<u64, (CollectiveParams, PhaseState)>,
    /// For each lane, the newest collective that every member has collected. Control messages about it, or older, are stale.
    retired: BTreeMap<u64, u64>,
    /// When the earliest grace period ends.
    pub deadline: Option<Time>,
}

#[derive(Debug, Default)]
struct PhaseState {
    ready: CountedSet,
    /// When the grace period ends, once the quorum is there.
    grace_ends: Option<Time>,
    running: Option<RunningPhase>,
    collected: CountedSet,
}

#[derive(Debug)]
struct RunningPhase {
    phase: u16,
    members: CountedSet,
    done: CountedSet,
    last: bool,
}

/// A set that knows its size.
#[derive(Clone, Debug, Default)]
struct CountedSet {
    ranks: RankSet,
    len: u32,
}

impl PhaseScheduler {
    /// The parameters that `collective` was announced with, and a member that has them.
    pub fn params(&self, collective: u64) -> Option<(&CollectiveParams, Option<u32>)> {
        self.open.get(&collective).map(|(params, state)| (params, state.ready.ranks.first()))
    }

    /// Takes over a collective whose latest phase an earlier tree root started. Its members say again how far they are.
    pub fn adopt(&mut self, collective: u64, activations: &Activations, witness: Option<u32>, size: u32) {
        let ((phase, members), params) = (activations.latest(), activations.params);
        let members = CountedSet::of(members.clone());
        let last = members.len == size || params.skew == Skew::Quorum && phase > 0;
        let ready = if last { CountedSet::of(witness.into_iter().collect()) } else { members.clone() };
        let running = Some(RunningPhase { phase, members, done: CountedSet::default(), last });
        self.open.insert(collective, (params, PhaseState { ready, running, ..PhaseState::default() }));
    }

    /// Notes members that have entered.
    pub fn ready(&mut self, plan: &GroupPlan, probe: &ControlMessage, params: CollectiveParams) {
        if self.retired.get(&lane(plan, probe.collective)).is_none_or(|&retired| retired < probe.collective) {
            let (_, state) = self.open.entry(probe.collective).or_insert_with(|| (params, PhaseState::default()));
            state.ready.merge(probe);
        }
    }

    /// Notes members that have finished a phase, or have collected the result.
    pub fn done(&mut self, plan: &GroupPlan, done: &ControlMessage) {
        let (collective, phase) = (done.collective, done.phase);
        // The collective may have been ended or retired since.
        let Some((_, state)) = self.open.get_mut(&collective) else { return };
        if phase == COLLECTED {
            state.collected.merge(done);
            if state.collected.len >= plan.size() {
                self.open.remove(&collective);
                self.retired.insert(lane(plan, collective), collective);
            }
        } else if let Some(running) = state.running.as_mut().filter(|running| running.phase == phase) {
            running.done.merge(done);
        }
    }

    /// Drops a collective that has been ended.
    pub fn forget(&mut self, collective: u64) {
        self.open.remove(&collective);
    }

    /// The phases that can start now: the activation of each, and its members.
    ///
    /// Only the `lanes` oldest numbers are looked at (P20). That holds the others back when a member falls that far behind,
    /// and it means that a lane's slots are reused only when every member is done with them.
    pub fn decide(&mut self, now: Time, plan: &GroupPlan) -> Vec<(ControlMessage, RankSet)> {
        self.deadline = None;
        let oldest = self.open.keys().next().copied().unwrap_or(0);
        let mut decided = Vec::new();
        for (&collective, (params, state)) in self.open.range_mut(..oldest + u64::from(plan.lanes)) {
            if let Some(running) = state.next_phase(params, now, plan.size()) {
                debug_assert!(running.phase < COLLECTED && running.members.len > 0, "an impossible phase: {running:?}");
                let activation = ControlMessage::new(Kind::Activate, collective, running.phase);
                decided.push((ControlMessage { params: Some(*params), ..activation }, running.members.ranks.clone()));
                state.running = Some(running);
            } else if state.running.is_none() {
                self.deadline = genz_fabric::time::earliest(self.deadline, state.grace_ends);
            }
        }
        decided
    }

    /// The collectives that some members have yet to enter, and those members.
    pub fn absentees(&self, size: u32) -> impl Iterator<Item = (u64, RankSet)> {
        self.open.iter().filter_map(move |(&collective, (_, state))| {
            let absent = RankSet::all(size).without(&state.ready.ranks.union(&state.collected.ranks));
            (!absent.is_empty()).then_some((collective, absent))
        })
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }
}

impl PhaseState {
    fn next_phase(&mut self, params: &CollectiveParams, now: Time, size: u32) -> Option<RunningPhase> {
        let all_ready = self.ready.len >= size;
        let start = |phase, members, last| Some(RunningPhase { phase, members, done: CountedSet::default(), last });
        let Some(running) = &self.running else {
            if params.skew == Skew::Solo || all_ready {
                return start(0, CountedSet::of(RankSet::all(size)), true);
            }
            if params.quorum == 0 || self.ready.len < params.quorum {
                return None;
            }
            let grace_ends = *self.grace_ends.get_or_insert(now + params.grace);
            return if now < grace_ends { None } else { start(0, self.ready.clone(), false) };
        };
        if running.last || running.done.len < running.members.len {
            return None;
        }
        let phase = running.phase + 1;
        if params.skew == Skew::Quorum {
            // P19: the late members, and one that holds the result.
            let mut members = RankSet::all(size).without(&running.members.ranks);
            members.insert(running.members.ranks.first()?);
            return start(phase, CountedSet::of(members), true);
        }
        // The last phase number is kept for the phase that has everyone.
        let one_more = params.trigger == Trigger::Any && self.ready.len > running.members.len && phase < COLLECTED - 1;
        if all_ready || one_more { start(phase, self.ready.clone(), all_ready) } else { None }
    }
}

impl CountedSet {
    fn of(ranks: RankSet) -> Self {
        Self { len: ranks.len(), ranks }
    }

    fn merge(&mut self, message: &ControlMessage) {
        self.len += self.ranks.merge_chunk(message.chunk, message.bitmap.chunk(0));
    }
}

fn lane(plan: &GroupPlan, collective: u64) -> u64 {
    collective % u64::from(plan.lanes)
}
