//! Reads a capture, and sums up what was seen of each collective.

use std::collections::BTreeMap;

use genz_capture::Frame;
use genz_collective::recovery::Announcement;
use genz_collective::{AbortReason, Diagnosis};
use genz_lab::report::Recovery;
use genz_wire::collective::{CauseCode, Kind, Skew};
use genz_wire::{Error, GlobalId};

use super::explanation::{
    CollectiveSummary, Explanation, LastArrival, MemberTimes, Outcome, Participant, StragglerTotal, Unanswered,
};
use super::nodes::GroupKey;
use super::observe::{Activity, ObservedAbort, Observer, OpenCollective};

/// The version of [`Explanation`]'s JSON. Adding a field does not change it.
const VERSION: u32 = 1;

/// About how many members' times are kept for drawing, and in at most how many collectives.
const DRAWN_TIMES: usize = 1 << 17;
const DRAWN: usize = 1024;

/// Collectives that are open at once. A packet of an older one would begin it again.
const MOST_OPEN: usize = 4096;

/// A member that sends this many round trips after data reached it was late, and not merely waiting for that data.
const LATE_ROUND_TRIPS: u64 = 50;

/// The members of a group, as far as they are known.
struct KnownMembers {
    ranks: BTreeMap<GlobalId, Option<u32>>,
    size: u32,
    assumed: bool,
}

/// Reads frames in the order of their capture.
#[derive(Default)]
pub struct Explainer {
    explanation: Explanation,
    observer: Observer,
    first_ns: Option<u64>,
    truncated: u64,
    from_hardware: u64,
    ranks_assumed: bool,
    entries_hidden: bool,
    members_hidden: bool,
}

impl Explainer {
    /// Takes the next frame.
    pub fn add(&mut self, frame: &Frame<'_>) {
        for found in frame.packets().filter(|_| !frame.echo) {
            let now_ns = frame.time_ns.map_or(0, |ns| ns.saturating_sub(*self.first_ns.get_or_insert(ns)));
            self.explanation.packets += 1;
            self.explanation.duration_ns = self.explanation.duration_ns.max(now_ns);
            let index = self.observer.nodes.count(frame, found.bytes.len());
            match found.packet.and_then(|packet| packet.check_ecrc().map(|()| packet)) {
                Ok(_) if frame.hardware => self.from_hardware += 1,
                Ok(packet) => {
                    self.explanation.damaged += u64::from(self.observer.observe(now_ns, index, packet).is_err())
                }
                Err(Error::Truncated { .. }) if frame.cut > 0 => self.truncated += 1,
                Err(_) => self.explanation.damaged += 1,
            }
            if self.observer.order.len() > MOST_OPEN {
                self.close_oldest();
            }
        }
    }

    /// Sums up what is still open.
    pub fn finish(mut self) -> Explanation {
        while !self.observer.order.is_empty() {
            self.close_oldest();
        }
        let (caveats, stragglers) = (self.caveats(), stragglers(&self.explanation.collectives));
        let recovery = |(&announcement, &seen_ns): (&Announcement, &u64)| {
            let failed_ns = seen_ns.saturating_sub(announcement.outage.as_ns());
            Recovery::new(self.observer.nodes.culprit(announcement), failed_ns, seen_ns)
        };
        let mut recoveries = Vec::from_iter(self.observer.announcements.iter().map(recovery));
        recoveries.sort_by_key(|recovery| recovery.failed_ns);
        let (trees, links) = (self.observer.nodes.trees(), self.observer.nodes.loads());
        Explanation { version: VERSION, stragglers, recoveries, trees, links, caveats, ..self.explanation }
    }

    fn caveats(&self) -> Vec<String> {
        let Self { truncated, from_hardware, .. } = *self;
        let summaries = &self.explanation.collectives;
        let caveats = [
            (
                self.observer.nodes.is_one_link() && !summaries.is_empty(),
                "This capture shows one link, so it has only the members and requests that crossed it. It cannot show \
                 who was late elsewhere (that is just a long wait for an answer), nor other links' retries and loads."
                    .into(),
            ),
            (
                self.members_hidden && !self.observer.nodes.is_one_link(),
                "It lacks the links of some members, so the last to come is only the last of those that it shows.".into(),
            ),
            (self.first_ns.is_none() && !summaries.is_empty(), "It has no times, so nobody is seen to be late.".into()),
            (
                truncated > 0,
                format!("The snap length cut {truncated} frames short, and what they lost is not counted; use `tcpdump -s 0`."),
            ),
            (
                from_hardware > 0,
                format!("{from_hardware} packets are from Gen-Z hardware, whose collective bodies are not this project's; see --project-layout."),
            ),
            (
                self.ranks_assumed,
                "Most packets carry no rank, so a group's ranks are taken to follow its component ids, as they do unless \
                 placed otherwise."
                    .into(),
            ),
            (
                self.entries_hidden,
                "In a host algorithm a member is seen to enter when it first sends. So a late one is missed if it only receives, or if no \
                 one sends before it."
                    .into(),
            ),
            (
                summaries.iter().any(|summary| summary.retries > 0),
                "Retries include copies that a link made, and leave out requests lost before any capture point.".into(),
            ),
        ];
        caveats.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
    }

    fn close_oldest(&mut self) {
        let Some(key @ (group, collective)) = self.observer.order.pop_front() else { return };
        // A control message such as a ping may name a collective that nobody has begun.
        let Some(mut open) =
            self.observer.open.remove(&key).filter(|open| open.start_ns.is_some() || open.abort.is_some())
        else {
            return;
        };
        let known = self.known(group, &open);
        open.apply_announcements(&known);
        let activities: Vec<_> =
            known.ranks.keys().map(|id| (*id, open.nodes.get(id).copied().unwrap_or_default())).collect();
        let member =
            |id: GlobalId| Participant { id: id.0, node: self.observer.nodes.name(id), rank: known.ranks[&id] };
        let (unanswered, data_unanswered) = self.unanswered(group, &open);
        let outcome = outcome(open.abort.as_ref(), &known, data_unanswered);
        let start_ns =
            open.start_ns.or_else(|| open.nodes.values().filter_map(|activity| activity.told_ns).min()).unwrap_or(0);
        let end_ns = activities.iter().filter_map(|(_, activity)| activity.done_ns(outcome)).max();
        let end_ns =
            if outcome == Outcome::Unfinished { self.explanation.duration_ns } else { end_ns.unwrap_or(start_ns) };
        let duration_ns = end_ns.saturating_sub(start_ns);
        let absent =
            activities.iter().filter(|(_, activity)| outcome != Outcome::Completed && activity.entered_ns.is_none());
        let is_drawn = self.explanation.collectives.len() < DRAWN.min(DRAWN_TIMES.div_ceil(activities.len().max(1)));
        let drawn = activities.iter().filter(|_| is_drawn);
        let times = |&(id, activity): &(GlobalId, Activity)| {
            let entered_ns = activity.entered_ns.or(activity.prompted_ns)?;
            let [first_ns, later_ns] = activity.heard_ns;
            let phased = open.params.is_some_and(|params| params.skew == Skew::TwoPhase) && later_ns.is_some();
            let done_ns =
                activity.done_ns(outcome).filter(|_| outcome != Outcome::Unfinished).unwrap_or(end_ns).max(entered_ns);
            let partial_ns = first_ns.filter(|&ns| phased && ns >= entered_ns);
            Some(MemberTimes { member: member(id), entered_ns, partial_ns, done_ns, retries: activity.retries })
        };
        let params = open.params;
        let with_data = params.filter(|params| params.kind != Kind::Barrier);
        let summary = CollectiveSummary {
            group: open.group,
            epoch: group.1,
            collective,
            kind: open.kind,
            data_type: with_data.map(|params| params.data_type),
            op: params.filter(|params| params.reduces()).map(|params| params.op),
            count: with_data.map(|params| params.count),
            algorithm: params.map(|params| params.algorithm),
            skew: params.map(|params| params.skew),
            members: known.size,
            start_ns,
            duration_ns,
            last: self
                .last(&activities, start_ns, duration_ns)
                .map(|(by_ns, id)| LastArrival { member: member(id), by_ns }),
            retries: open.nodes.values().map(|activity| activity.retries).sum(),
            polls: open.polls,
            outcome,
            abort: open.abort.as_ref().map(|abort| self.describe(abort, &known)),
            absent: absent.map(|&(id, _)| member(id)).collect(),
            unanswered,
            member_times: drawn.filter_map(times).collect(),
        };
        self.ranks_assumed |= known.assumed && (summary.last.is_some() || !summary.absent.is_empty());
        self.members_hidden |= (known.ranks.len() as u32) < known.size;
        self.entries_hidden |= open.has_followers && open.announced.is_empty();
        self.explanation.lacks_member_times |= !is_drawn;
        self.explanation.collectives.push(summary);
    }

    fn known(&self, key: GroupKey, open: &OpenCollective) -> KnownMembers {
        let Some(group) = self.observer.nodes.groups.get(&key) else {
            return KnownMembers { ranks: BTreeMap::new(), size: 0, assumed: false };
        };
        let mut members = self.observer.nodes.members(group);
        let size = group.size.max(members.len() as u32);
        let all_seen = members.len() as u32 == size && !self.observer.nodes.is_one_link();
        let in_order =
            all_seen && (0..).zip(&members).all(|(rank, id)| group.ranks.get(id).is_none_or(|&given| given == rank));
        if members.is_empty() {
            // Between switches, an accelerator stands for the members behind it.
            members.extend(open.nodes.iter().filter(|(_, activity)| activity.contributors > 0).map(|(&id, _)| id));
            return KnownMembers { ranks: members.into_iter().map(|id| (id, None)).collect(), size, assumed: false };
        }
        let rank = |(index, id)| (id, group.ranks.get(&id).copied().or(in_order.then_some(index)));
        let assumed = in_order && members.iter().any(|id| !group.ranks.contains_key(id));
        KnownMembers { ranks: (0..).zip(members).map(rank).collect(), size, assumed }
    }

    /// The member that most delayed the collective by itself, and by how long.
    fn last(&self, activities: &[(GlobalId, Activity)], start_ns: u64, duration_ns: u64) -> Option<(u64, GlobalId)> {
        let ordinary_ns =
            self.observer.round_trip_ns.map_or(u64::MAX, |ns| ns.saturating_mul(LATE_ROUND_TRIPS)).min(duration_ns / 2);
        // A packet is seen when it has crossed its link, so a long one seems to start after a short one.
        let blur_ns = self.observer.round_trip_ns.unwrap_or(0) / 4;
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
    fn unanswered(&self, group: GroupKey, open: &OpenCollective) -> (Vec<Unanswered>, bool) {
        let exchanges = open.exchanges.iter().map(|(key, exchange)| {
            ((key.requester, key.responder), exchange.asked.beyond(&exchange.answered), key.control.is_none())
        });
        let messages = open.messages.iter().map(|(&(src, dst), sent)| {
            let expected = self.observer.channels.get(&(group, src, dst)).and_then(|channel| channel.expected);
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
        let name = |((from, to), requests)| Unanswered {
            from: self.observer.nodes.name(from),
            to: self.observer.nodes.name(to),
            requests,
        };
        (owed.into_iter().map(name).collect(), data)
    }

    fn describe(&self, ObservedAbort { all, cause, missing, .. }: &ObservedAbort, known: &KnownMembers) -> String {
        let (node, node_rank) = (self.observer.nodes.name(cause.node), known.ranks.get(&cause.node).copied().flatten());
        let reason = AbortReason { all: *all, cause: *cause, missing: missing.iter().collect() };
        reason.describe(&Diagnosis { node, node_rank, ..Diagnosis::default() })
    }
}

fn stragglers(summaries: &[CollectiveSummary]) -> Vec<StragglerTotal> {
    let mut by_id = BTreeMap::new();
    for LastArrival { member, by_ns } in summaries.iter().filter_map(|summary| summary.last.as_ref()) {
        let straggler =
            by_id.entry(member.id).or_insert_with(|| StragglerTotal { member: member.clone(), times: 0, total_ns: 0 });
        straggler.times += 1;
        straggler.total_ns = straggler.total_ns.saturating_add(*by_ns);
        // A node may have another rank in each of its groups.
        straggler.member.rank = straggler.member.rank.filter(|_| straggler.member.rank == member.rank);
    }
    let mut stragglers: Vec<_> = by_id.into_values().collect();
    stragglers.sort_by_key(|straggler| std::cmp::Reverse((straggler.times, straggler.total_ns)));
    stragglers
}

fn outcome(abort: Option<&ObservedAbort>, known: &KnownMembers, data_unanswered: bool) -> Outcome {
    // An abort that lost its race with completion goes no further than the tree root.
    let reached_all = |abort: &ObservedAbort| known.ranks.keys().all(|id| abort.reached.contains(id));
    match abort {
        Some(abort) if abort.cause.code != CauseCode::Requested => Outcome::Failed,
        Some(abort) if reached_all(abort) => Outcome::Aborted,
        _ if data_unanswered => Outcome::Unfinished,
        _ => Outcome::Completed,
    }
}

impl OpenCollective {
    /// In a skewed collective a late member's engine sends before the member enters, so only its own word counts.
    fn apply_announcements(&mut self, known: &KnownMembers) {
        if self.announced.is_empty() {
            return;
        }
        for (id, rank) in known.ranks.iter().filter_map(|(id, rank)| Some((id, (*rank)?))) {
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
