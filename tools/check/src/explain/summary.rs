//! Turns what was seen of a collective into its account.

use std::collections::BTreeMap;

use genz_collective::AbortReason;
use genz_wire::GlobalId;
use genz_wire::collective::{CauseCode, Kind, Skew};

use super::nodes::GroupKey;
use super::observe::{Abort, Activity, Open};
use super::{Account, DRAWN, Explainer, Lateness, Member, Outcome, Stay, Unanswered};

/// A member that sends this many round trips after data reached it was late, and not merely waiting for that data.
const LATE_ROUND_TRIPS: u64 = 50;

/// The members of a group, as far as they are known.
struct Roster {
    ranks: BTreeMap<GlobalId, Option<u32>>,
    size: u32,
    assumed: bool,
}

impl Explainer {
    pub(super) fn close_oldest(&mut self) {
        let Some(key @ (group, collective)) = self.order.pop_front() else { return };
        // A notice such as a ping may name a collective that nobody has begun.
        let Some(mut open) = self.open.remove(&key).filter(|open| open.start_ns.is_some() || open.abort.is_some())
        else {
            return;
        };
        let roster = self.roster(group, &open);
        open.apply_announcements(&roster);
        let activities: Vec<_> =
            roster.ranks.keys().map(|id| (*id, open.nodes.get(id).copied().unwrap_or_default())).collect();
        let member = |id: GlobalId| Member { id: id.0, node: self.nodes.name(id), rank: roster.ranks[&id] };
        let (unanswered, data_unanswered) = self.unanswered(group, &open);
        let outcome = outcome(open.abort.as_ref(), &roster, data_unanswered);
        let start_ns =
            open.start_ns.or_else(|| open.nodes.values().filter_map(|activity| activity.told_ns).min()).unwrap_or(0);
        let end_ns = activities.iter().filter_map(|(_, activity)| activity.done_ns(outcome)).max();
        let end_ns =
            if outcome == Outcome::Unfinished { self.explanation.duration_ns } else { end_ns.unwrap_or(start_ns) };
        let duration_ns = end_ns.saturating_sub(start_ns);
        let absent =
            activities.iter().filter(|(_, activity)| outcome != Outcome::Completed && activity.entered_ns.is_none());
        let drawn = activities.iter().filter(|_| self.explanation.collectives.len() < DRAWN);
        let stay = |&(id, activity): &(GlobalId, Activity)| {
            let entered_ns = activity.entered_ns.or(activity.prompted_ns)?;
            let [first_ns, later_ns] = activity.heard_ns;
            let phased = open.params.is_some_and(|params| params.skew == Skew::TwoPhase) && later_ns.is_some();
            let done_ns =
                activity.done_ns(outcome).filter(|_| outcome != Outcome::Unfinished).unwrap_or(end_ns).max(entered_ns);
            let partial_ns = first_ns.filter(|&ns| phased && ns >= entered_ns);
            Some(Stay { member: member(id), entered_ns, partial_ns, done_ns, retries: activity.retries })
        };
        let params = open.params;
        let with_data = params.filter(|params| params.kind != Kind::Barrier);
        let account = Account {
            group: open.group,
            epoch: group.1,
            collective,
            kind: open.kind,
            data_type: with_data.map(|params| params.data_type),
            op: params.filter(|params| params.reduces()).map(|params| params.op),
            count: with_data.map(|params| params.count),
            algorithm: params.map(|params| params.algorithm),
            skew: params.map(|params| params.skew),
            members: roster.size,
            start_ns,
            duration_ns,
            last: self
                .last(&activities, start_ns, duration_ns)
                .map(|(by_ns, id)| Lateness { member: member(id), by_ns }),
            retries: open.nodes.values().map(|activity| activity.retries).sum(),
            polls: open.polls,
            outcome,
            abort: open.abort.as_ref().map(|abort| self.describe(abort)),
            absent: absent.map(|&(id, _)| member(id)).collect(),
            unanswered,
            stays: drawn.filter_map(stay).collect(),
        };
        self.ranks_assumed |= roster.assumed && (account.last.is_some() || !account.absent.is_empty());
        self.members_hidden |= (roster.ranks.len() as u32) < roster.size;
        self.entries_hidden |= open.has_followers && open.announced.is_empty();
        self.explanation.collectives.push(account);
    }

    fn roster(&self, key: GroupKey, open: &Open) -> Roster {
        let Some(group) = self.nodes.groups.get(&key) else {
            return Roster { ranks: BTreeMap::new(), size: 0, assumed: false };
        };
        let mut members = self.nodes.members(group);
        let size = group.size.max(members.len() as u32);
        let all_seen = members.len() as u32 == size && !self.nodes.is_one_link();
        let in_order =
            all_seen && (0..).zip(&members).all(|(rank, id)| group.ranks.get(id).is_none_or(|&known| known == rank));
        if members.is_empty() {
            // Between switches, an accelerator stands for the members behind it.
            members.extend(open.nodes.iter().filter(|(_, activity)| activity.contributors > 0).map(|(&id, _)| id));
            return Roster { ranks: members.into_iter().map(|id| (id, None)).collect(), size, assumed: false };
        }
        let rank = |(place, id)| (id, group.ranks.get(&id).copied().or(in_order.then_some(place)));
        let assumed = in_order && members.iter().any(|id| !group.ranks.contains_key(id));
        Roster { ranks: (0..).zip(members).map(rank).collect(), size, assumed }
    }

    /// The member that most delayed the collective by itself, and by how long.
    fn last(&self, activities: &[(GlobalId, Activity)], start_ns: u64, duration_ns: u64) -> Option<(u64, GlobalId)> {
        let ordinary_ns =
            self.round_trip_ns.map_or(u64::MAX, |ns| ns.saturating_mul(LATE_ROUND_TRIPS)).min(duration_ns / 2);
        // A packet is seen when it has crossed its link, so a long one seems to start after a short one.
        let blur_ns = self.round_trip_ns.unwrap_or(0) / 4;
        let delay = |&(id, activity): &(GlobalId, Activity)| {
            let since = |from_ns| activity.entered_ns.map(|ns| ns.saturating_sub(from_ns));
            let delay_ns = match activity.prompted_ns {
                Some(prompted_ns) => since(prompted_ns).filter(|&ns| ns > ordinary_ns),
                None => since(start_ns).filter(|&ns| ns > blur_ns),
            };
            Some((delay_ns?, id))
        };
        activities.iter().filter(|_| activities.len() > 1).filter_map(delay).max()
    }

    /// Who is owed answers, and whether any of those is for data.
    fn unanswered(&self, group: GroupKey, open: &Open) -> (Vec<Unanswered>, bool) {
        let exchanges = open.exchanges.iter().map(|(topic, exchange)| {
            ((topic.requester, topic.responder), exchange.asked.beyond(&exchange.answered), topic.notice.is_none())
        });
        let messages = open.messages.iter().map(|(&(src, dst), sent)| {
            let expected = self.channels.get(&(group, src, dst)).and_then(|channel| channel.expected);
            let owed = sent
                .iter()
                .filter(|sequence| expected.is_none_or(|first| sequence.wrapping_sub(first).cast_signed() >= 0));
            ((src, dst), owed.count() as u64, true)
        });
        let (mut owed, mut data) = (BTreeMap::<_, u64>::new(), false);
        for (ends, requests, is_data) in exchanges.chain(messages).filter(|&(_, requests, _)| requests > 0) {
            *owed.entry(ends).or_default() += requests;
            data |= is_data;
        }
        let name =
            |((from, to), requests)| Unanswered { from: self.nodes.name(from), to: self.nodes.name(to), requests };
        (owed.into_iter().map(name).collect(), data)
    }

    fn describe(&self, Abort { all, cause, missing, .. }: &Abort) -> String {
        AbortReason { all: *all, cause: *cause, missing: missing.iter().collect() }
            .describe(&self.nodes.name(cause.node))
    }
}

fn outcome(abort: Option<&Abort>, roster: &Roster, data_unanswered: bool) -> Outcome {
    // An abort that lost its race with completion goes no further than the top of the tree.
    let reached_all = |abort: &Abort| roster.ranks.keys().all(|id| abort.reached.contains(id));
    match abort {
        Some(abort) if abort.cause.code != CauseCode::Requested => Outcome::Failed,
        Some(abort) if reached_all(abort) => Outcome::Aborted,
        _ if data_unanswered => Outcome::Unfinished,
        _ => Outcome::Completed,
    }
}

impl Open {
    /// In a skewed collective a late member's engine sends before the member enters, so only its own word counts.
    fn apply_announcements(&mut self, roster: &Roster) {
        if self.announced.is_empty() {
            return;
        }
        for (id, rank) in roster.ranks.iter().filter_map(|(id, rank)| Some((id, (*rank)?))) {
            let activity = self.nodes.entry(*id).or_default();
            // One that has missed a quorum has nothing to announce, and takes the result as it enters.
            let collected =
                self.collected.get(&rank).filter(|_| self.params.is_some_and(|params| params.skew == Skew::Quorum));
            (activity.entered_ns, activity.prompted_ns) = (self.announced.get(&rank).or(collected).copied(), None);
        }
    }
}

impl Activity {
    fn done_ns(&self, outcome: Outcome) -> Option<u64> {
        let ended_ns = self.told_ns.filter(|_| outcome != Outcome::Completed);
        ended_ns.or(self.heard_ns.into_iter().chain([self.entered_ns]).max().flatten())
    }
}
