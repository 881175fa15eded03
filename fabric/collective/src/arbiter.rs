//! The one place that decides who is in each phase of a skewed collective. It sits at the top of the tree.

use std::collections::BTreeMap;

use genz_fabric::Time;
use genz_wire::collective::{Skew, Trigger};

use crate::{CollectiveParams, GroupPlan, RankSet};

/// The `phase` of a Done notice that says: my program has its result, and my engine has nothing left to do.
pub const COLLECTED: u16 = 0xfff;

/// A decision to start a phase.
#[derive(Debug, PartialEq, Eq)]
pub struct Activation {
    pub collective: u64,
    pub phase: u16,
    pub params: CollectiveParams,
    pub members: RankSet,
}

#[derive(Debug, Default)]
pub struct Arbiter {
    open: BTreeMap<u64, Contest>,
    /// For each lane, the newest collective that every member has collected. Notices about it, or older, are stale.
    retired: BTreeMap<u64, u64>,
    deadline: Option<Time>,
}

#[derive(Debug)]
struct Contest {
    params: CollectiveParams,
    ready: Tally,
    /// When the grace period ends, once the quorum is there.
    grace_ends: Option<Time>,
    running: Option<Running>,
    collected: Tally,
}

#[derive(Debug)]
struct Running {
    phase: u16,
    members: Tally,
    done: Tally,
    last: bool,
}

/// A set that knows its size.
#[derive(Clone, Debug, Default)]
struct Tally {
    ranks: RankSet,
    len: u32,
}

impl Arbiter {
    /// The parameters that the first member to announce `collective` gave.
    pub fn params(&self, collective: u64) -> Option<&CollectiveParams> {
        self.open.get(&collective).map(|contest| &contest.params)
    }

    /// Notes members that have entered.
    pub fn ready(&mut self, plan: &GroupPlan, collective: u64, params: CollectiveParams, chunk: u32, bitmap: &[u8]) {
        if self.retired.get(&lane(plan, collective)).is_some_and(|&retired| collective <= retired) {
            return;
        }
        let contest = self.open.entry(collective).or_insert_with(|| Contest {
            params,
            ready: Tally::default(),
            grace_ends: None,
            running: None,
            collected: Tally::default(),
        });
        contest.ready.merge(chunk, bitmap);
    }

    /// Notes members that have finished `phase`, or have collected the result.
    pub fn done(&mut self, plan: &GroupPlan, collective: u64, phase: u16, chunk: u32, bitmap: &[u8]) {
        let Some(contest) = self.open.get_mut(&collective) else { return };
        if phase == COLLECTED {
            contest.collected.merge(chunk, bitmap);
            if contest.collected.len >= plan.size() {
                self.open.remove(&collective);
                self.retired.insert(lane(plan, collective), collective);
            }
        } else if let Some(running) = contest.running.as_mut().filter(|running| running.phase == phase) {
            running.done.merge(chunk, bitmap);
        }
    }

    /// Drops a collective that has been ended.
    pub fn forget(&mut self, collective: u64) {
        self.open.remove(&collective);
    }

    /// The phases that can start now.
    ///
    /// Only the `lanes` oldest numbers are looked at. That holds the others back when a member falls that far behind,
    /// and it means that a lane's slots are reused only when every member is done with them.
    pub fn decide(&mut self, now: Time, plan: &GroupPlan) -> Vec<Activation> {
        self.deadline = None;
        let Some(&oldest) = self.open.keys().next() else { return Vec::new() };
        let mut decided = Vec::new();
        for (&collective, contest) in self.open.range_mut(..oldest + u64::from(plan.lanes)) {
            if let Some(running) = contest.next_phase(now, plan.size()) {
                let (phase, members) = (running.phase, running.members.ranks.clone());
                decided.push(Activation { collective, phase, params: contest.params, members });
                contest.running = Some(running);
            } else if contest.running.is_none() {
                self.deadline = genz_fabric::time::earliest(self.deadline, contest.grace_ends);
            }
        }
        decided
    }

    pub fn deadline(&self) -> Option<Time> {
        self.deadline
    }

    /// The collectives that some members have yet to enter, and those members.
    pub fn absentees(&self, size: u32) -> impl Iterator<Item = (u64, RankSet)> {
        let absent =
            move |contest: &Contest| RankSet::all(size).without(&contest.ready.ranks.union(&contest.collected.ranks));
        self.open
            .iter()
            .map(move |(&collective, contest)| (collective, absent(contest)))
            .filter(|(_, absent)| !absent.is_empty())
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }
}

impl Contest {
    fn next_phase(&mut self, now: Time, size: u32) -> Option<Running> {
        let all_ready = self.ready.len >= size;
        let start = |phase, members, last| Some(Running { phase, members, done: Tally::default(), last });
        let Some(running) = &self.running else {
            if self.params.skew == Skew::Solo || all_ready {
                return start(0, Tally::of(RankSet::all(size)), true);
            }
            if self.params.quorum == 0 || self.ready.len < self.params.quorum {
                return None;
            }
            let grace_ends = *self.grace_ends.get_or_insert(now + self.params.grace);
            return if now < grace_ends { None } else { start(0, self.ready.clone(), false) };
        };
        if running.last || running.done.len < running.members.len {
            return None;
        }
        let phase = running.phase + 1;
        if self.params.skew == Skew::Quorum {
            let mut members = RankSet::all(size).without(&running.members.ranks);
            members.insert(running.members.ranks.first()?);
            return start(phase, Tally::of(members), true);
        }
        // The last phase number is kept for the phase that has everyone.
        let one_more =
            self.params.trigger == Trigger::Any && self.ready.len > running.members.len && phase < COLLECTED - 1;
        if all_ready || one_more { start(phase, self.ready.clone(), all_ready) } else { None }
    }
}

impl Tally {
    fn of(ranks: RankSet) -> Self {
        Self { len: ranks.len(), ranks }
    }

    fn merge(&mut self, chunk: u32, bitmap: &[u8]) {
        self.len += self.ranks.merge_chunk(chunk, bitmap);
    }
}

fn lane(plan: &GroupPlan, collective: u64) -> u64 {
    collective % u64::from(plan.lanes)
}
