//! The life cycle that all collectives share, as one vertex of a group's tree plays it.
//!
//! Aborts, timeouts, mismatches and readiness travel up, each hop answering for itself. The top decides. Verdicts,
//! activations and roll calls fan out, and their responses are added up on the way back. The same code runs in
//! accelerators and, where a group has none, in its members; the data paths only obey its [`Directive`]s.

mod top;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_wire::GlobalId;
use genz_wire::collective::{Cause, CauseCode, Collective, Field, Kind};
use top::Top;

use super::courier::{Courier, Key, Notice};
use super::ranks::CHUNK_RANKS;
use super::{AbortReason, CollectiveParams, GroupPlan, MAX_OPEN, NO_NODE, NO_RANK, Peer, RankSet, unwrap_collective};

/// Finished fan-outs remembered, so that a repeat is answered without being passed on.
const ANSWERS_KEPT: usize = 32;
/// Ended collectives remembered. More than can be open, so a straggling packet finds its own.
const ENDINGS_KEPT: usize = 4 * MAX_OPEN;

/// What the coordinator tells the node that hosts it.
#[derive(Debug)]
pub enum Directive {
    /// Produce no more results for this collective; its verdict is on the way.
    Stop(u64),
    /// The collective ends without a result.
    End(u64, AbortReason),
    /// A node has died, and with it the group: every open and future collective ends.
    Fail(AbortReason),
    /// This phase of a collective starts, with these members.
    Activate(u64, u16, Box<CollectiveParams>, RankSet),
    /// Some member is waiting in this collective with these parameters.
    Compare(u64, Box<CollectiveParams>),
}

/// What the coordinator asks the node that hosts it.
pub trait DataPlane {
    /// Whether the last result of `collective` has left the top, so that it is too late to end it.
    fn is_complete(&self, collective: u64) -> bool;

    /// A member's answer to a roll call; an accelerator has none.
    fn member_status(&self, collective: u64) -> Option<MemberStatus>;
}

/// Where a member stands.
#[derive(Clone, Copy, Debug)]
pub struct MemberStatus {
    /// Whether it has entered the collective in question.
    pub entered: bool,
    /// Its oldest open collective.
    pub oldest: u64,
    /// The one that it would post next.
    pub next: u64,
}

/// One vertex's share of a group's control.
#[derive(Debug)]
pub struct Coordinator {
    plan: Arc<GroupPlan>,
    vertex: u32,
    /// The highest collective known here, by which 32-bit numbers are widened.
    newest: u64,
    courier: Courier,
    rounds: BTreeMap<Key, Round>,
    answered: VecDeque<Round>,
    /// Sets of ranks that are still coming in, each with the chunks seen.
    assembling: BTreeMap<Key, (RankSet, RankSet)>,
    ended: BTreeSet<u64>,
    dead: BTreeSet<Peer>,
    failed: bool,
    /// The earliest times for the next ordinary ping, and for the next last call.
    next_ping: [Time; 2],
    /// The last ordinary ping that was passed on.
    pinged: Option<Arc<Notice>>,
    all_aborts_sent: u64,
    top: Option<Box<Top>>,
    directives: VecDeque<Directive>,
}

/// A notice on its way through this vertex's subtree.
#[derive(Debug)]
struct Round {
    /// The response so far.
    reply: Notice,
    responders: u32,
    waiting: usize,
}

impl Coordinator {
    /// The coordinator of one vertex of `plan`.
    pub fn new(plan: Arc<GroupPlan>, vertex: u32) -> Self {
        Self {
            newest: plan.first_collective,
            top: plan.vertex(vertex).parent.is_none().then(Box::default),
            plan,
            vertex,
            courier: Courier::default(),
            rounds: BTreeMap::new(),
            answered: VecDeque::new(),
            assembling: BTreeMap::new(),
            ended: BTreeSet::new(),
            dead: BTreeSet::new(),
            failed: false,
            next_ping: [Time::ZERO; 2],
            pinged: None,
            all_aborts_sent: 0,
            directives: VecDeque::new(),
        }
    }

    /// The full number of a collective named on the wire.
    #[inline]
    pub fn unwrap_collective(&self, wire: u32) -> Option<u64> {
        unwrap_collective(wire, self.newest)
    }

    /// Notes that `collective` has begun here.
    #[inline]
    pub fn note_started(&mut self, collective: u64) {
        self.newest = self.newest.max(collective);
    }

    /// Whether `collective` has been stopped or ended.
    #[inline]
    pub fn is_ended(&self, collective: u64) -> bool {
        self.failed || self.ended.contains(&collective)
    }

    /// A cause that concerns this vertex.
    pub fn cause(&self, code: CauseCode) -> Cause {
        self.cause_at(code, self.vertex)
    }

    /// A cause that concerns another vertex.
    pub fn cause_at(&self, code: CauseCode, vertex: u32) -> Cause {
        let (rank, node) = self.identify(vertex);
        Cause { code, field: Field::None, rank, node, first: 0, second: 0 }
    }

    /// How two sets of parameters differ. Each comes with the vertex that it was heard from, where that is known.
    ///
    /// Nothing says which side is wrong, so the cause names both if it can: a member by `rank`, the other by `node`.
    pub fn disagreement(
        &self,
        first: (&CollectiveParams, Option<u32>),
        second: (&CollectiveParams, u32),
    ) -> Option<Cause> {
        let (rank, node) = self.identify(second.1);
        match first.1.map(|vertex| self.identify(vertex)) {
            Some((_, other)) if rank != NO_RANK => first.0.disagreement(second.0, rank, other),
            Some((other, _)) if other != NO_RANK => second.0.disagreement(first.0, other, node),
            _ => first.0.disagreement(second.0, rank, if rank == NO_RANK { node } else { NO_NODE }),
        }
    }

    /// Asks the top to end `collective`.
    pub fn request_abort(&mut self, now: Time, collective: u64, cause: Cause, data: &dyn DataPlane) {
        let notice = Notice { cause: Some(cause), ..Notice::new(Kind::Abort, collective, cause.code.code().into()) };
        self.ascend(now, notice, self.vertex, data);
    }

    /// Asks the top, for this member, to end every collective that anyone has posted.
    pub fn request_abort_all(&mut self, now: Time, data: &dyn DataPlane) {
        self.all_aborts_sent += 1;
        let cause = Some(Cause { first: self.all_aborts_sent, ..self.cause(CauseCode::Requested) });
        let phase = (self.all_aborts_sent % 0x1000) as u16;
        let notice = Notice { chunk: self.vertex, cause, ..Notice::new(Kind::AllAbort, self.newest, phase) };
        self.ascend(now, notice, self.vertex, data);
    }

    /// Tells the top that this member has entered a skewed collective.
    pub fn report_ready(&mut self, now: Time, collective: u64, params: CollectiveParams, data: &dyn DataPlane) {
        let notice = Notice { params: Some(params), ..self.own(Kind::Probe, collective, 0) };
        self.ascend(now, notice, self.vertex, data);
    }

    /// Tells the top that this member has finished `phase`, which may be [`super::COLLECTED`].
    pub fn report_done(&mut self, now: Time, collective: u64, phase: u16, data: &dyn DataPlane) {
        self.ascend(now, self.own(Kind::Done, collective, phase), self.vertex, data);
    }

    /// Has every vertex check its neighbours, because this member has been waiting for a while.
    pub fn keepalive(&mut self, now: Time, collective: u64, params: Option<CollectiveParams>) {
        self.ping(now, &Arc::new(Notice { params, ..Notice::new(Kind::Ping, collective, 0) }), None);
    }

    /// The same in a hurry, because this member's collective is about to time out.
    pub fn last_call(&mut self, now: Time, collective: u64) {
        let cause = Some(self.cause(CauseCode::Timeout));
        self.ping(now, &Arc::new(Notice { cause, ..Notice::new(Kind::Ping, collective, 1) }), None);
    }

    /// Notes an acknowledgment from `peer`.
    pub fn handle_ack(&mut self, now: Time, peer: Peer) {
        self.courier.heard(now, peer);
    }

    /// Takes a notice, or the response to one, that the plan has admitted from `peer`.
    pub fn handle_packet(&mut self, now: Time, peer: Peer, packet: &Collective<'_>, data: &dyn DataPlane) {
        let Some(collective) = self.unwrap_collective(packet.head.collective) else { return };
        let notice = Notice::of(packet, collective);
        if self.dead.contains(&peer) && peer == Peer::Parent || !self.is_in_range(&notice) {
            return;
        }
        self.courier.heard(now, peer);
        if packet.head.response {
            if self.courier.settle(peer, &notice) && peer != Peer::Parent {
                self.add_reply(now, notice.key(), Some((&notice, packet.head.responders)), data);
            }
        } else if notice.kind == Kind::Ping {
            let notice = Arc::new(notice);
            self.courier.respond(peer, Arc::clone(&notice), 1);
            self.compare(now, &notice, peer, data);
            self.ping(now, &notice, Some(peer));
        } else if peer == Peer::Parent {
            self.descend(now, notice, data);
        } else {
            self.courier.respond(peer, Arc::new(notice.clone()), 1);
            self.ascend(now, notice, self.plan.peer(self.vertex, peer), data);
        }
    }

    /// Repeats notices, gives up on silent neighbours, and ends grace periods.
    pub fn handle_timeout(&mut self, now: Time, data: &dyn DataPlane) {
        let dead = self.courier.handle_timeout(now, &self.plan.timers);
        self.dead.extend(dead.iter().map(|&(peer, _)| peer));
        for (peer, unanswered) in dead {
            let vertex = self.plan.peer(self.vertex, peer);
            tracing::warn!(group = self.plan.id, node = self.plan.name(vertex), "no answer");
            if peer == Peer::Parent {
                // What is left of the tree on this side needs a top to tell it so.
                self.top = Some(Box::default());
            } else {
                unanswered.into_iter().for_each(|key| self.add_reply(now, key, None, data));
            }
            self.request_abort(now, self.newest, self.cause_at(CauseCode::Unreachable, vertex), data);
        }
        self.activate(now, data);
    }

    /// Encodes the next notice or response.
    #[inline]
    pub fn poll_transmit(&mut self, space: &mut [u8]) -> Option<usize> {
        self.courier.poll_transmit(&self.plan, self.vertex, space)
    }

    /// The next thing for the host to do. The host must obey all of them before it takes another packet.
    #[inline]
    pub fn poll_directive(&mut self) -> Option<Directive> {
        self.directives.pop_front()
    }

    /// When [`Self::handle_timeout`] is next needed.
    #[inline]
    pub fn poll_deadline(&self) -> Option<Time> {
        earliest(self.courier.deadline(), self.top.as_ref().and_then(|top| top.deadline()))
    }

    /// Notices sent more than once.
    pub fn repeats(&self) -> u64 {
        self.courier.repeats
    }

    /// Whether nothing is unanswered or undecided.
    pub fn is_idle(&self) -> bool {
        self.courier.is_idle() && self.rounds.is_empty() && self.top.as_deref().is_none_or(Top::is_idle)
    }

    /// At the top: who has yet to enter each skewed collective, in words.
    pub fn waits(&self) -> impl Iterator<Item = String> {
        let absentees = self.top.iter().flat_map(|top| top.absentees(self.plan.size()));
        absentees.map(|(collective, absent)| self.plan.describe_wait(collective, absent.iter()))
    }

    fn identify(&self, vertex: u32) -> (u32, GlobalId) {
        (if vertex < self.plan.size() { vertex } else { NO_RANK }, self.plan.vertex(vertex).address)
    }

    /// A notice whose bitmap is this member alone.
    fn own(&self, kind: Kind, collective: u64, phase: u16) -> Notice {
        let bitmap = [self.vertex % CHUNK_RANKS].into_iter().collect();
        Notice { chunk: self.vertex / CHUNK_RANKS, bitmap, ..Notice::new(kind, collective, phase) }
    }

    fn is_in_range(&self, notice: &Notice) -> bool {
        let rank = |bit: u32| u64::from(notice.chunk) * u64::from(CHUNK_RANKS) + u64::from(bit);
        notice.bitmap.iter().last().is_none_or(|bit| rank(bit) < self.plan.size().into())
    }

    /// Packets that the bitmap of a fan-out takes. An abort or a mismatch blames no set of ranks, and takes one.
    fn chunks(&self, cause: Option<Cause>) -> u32 {
        match cause.map(|cause| cause.code) {
            Some(CauseCode::Requested | CauseCode::Mismatch) => 1,
            _ => self.plan.size().div_ceil(CHUNK_RANKS),
        }
    }

    /// Checks a ping's parameters against this member's, and against those of the ping that it may be held back behind.
    fn compare(&mut self, now: Time, ping: &Notice, peer: Peer, data: &dyn DataPlane) {
        let Some(theirs) = ping.params else { return };
        self.directives.push_back(Directive::Compare(ping.collective, Box::new(theirs)));
        let earlier =
            self.pinged.as_ref().filter(|last| last.collective == ping.collective).and_then(|last| last.params);
        let vertex = self.plan.peer(self.vertex, peer);
        if let Some(cause) = earlier.and_then(|ours| self.disagreement((&ours, None), (&theirs, vertex))) {
            self.request_abort(now, ping.collective, cause, data);
        }
    }

    fn ping(&mut self, now: Time, notice: &Arc<Notice>, except: Option<Peer>) {
        // The parameters of the oldest open collective always get through, or two members that disagree might never meet.
        let is_news = |last: &Arc<Notice>| last.params.is_none() || notice.collective < last.collective;
        let overtakes = notice.params.is_some() && self.pinged.as_ref().is_none_or(is_news);
        let next_ping = &mut self.next_ping[usize::from(notice.is_last_call())];
        if now < *next_ping && !overtakes || self.failed {
            return;
        }
        *next_ping = now + self.plan.timers.ping_interval() / 2;
        if !notice.is_last_call() {
            self.pinged = Some(Arc::clone(notice));
        }
        for peer in self.plan.neighbours(self.vertex) {
            if Some(peer) != except && !self.dead.contains(&peer) {
                self.courier.send(now, &self.plan.timers, peer, notice);
            }
        }
    }

    /// Passes a notice from `vertex` towards the top.
    fn ascend(&mut self, now: Time, notice: Notice, vertex: u32, data: &dyn DataPlane) {
        let earlier = match &self.top {
            Some(top) => top.params(notice.collective),
            None => self.courier.unanswered(Peer::Parent, notice.key()).and_then(|earlier| earlier.params.as_ref()),
        };
        let disagreement =
            earlier.zip(notice.params).and_then(|(ours, theirs)| self.disagreement((ours, None), (&theirs, vertex)));
        if let Some(cause) = disagreement {
            self.request_abort(now, notice.collective, cause, data);
        } else if self.top.is_some() {
            self.decide(now, &notice, data);
        } else if !self.failed {
            self.courier.send(now, &self.plan.timers, Peer::Parent, &Arc::new(notice));
        }
    }

    /// Obeys a notice from above, and passes it on to the children.
    fn descend(&mut self, now: Time, notice: Notice, data: &dyn DataPlane) {
        let key = notice.key();
        if self.rounds.contains_key(&key) {
            return self.courier.not_ready(Peer::Parent, Arc::new(notice));
        }
        if let Some(round) = self.answered.iter().find(|round| round.reply.key() == key) {
            return self.courier.respond(Peer::Parent, Arc::new(round.reply.clone()), round.responders);
        }
        let status = data.member_status(notice.collective);
        let mut reply = Notice { bitmap: RankSet::new(), ..notice.clone() };
        if notice.kind == Kind::RollCall {
            self.answer_roll_call(&mut reply, status);
        } else {
            self.obey(&notice);
        }
        let (notice, mut waiting) = (Arc::new(notice), 1);
        for peer in self.plan.neighbours(self.vertex).filter(|peer| *peer != Peer::Parent && !self.dead.contains(peer))
        {
            self.courier.send(now, &self.plan.timers, peer, &notice);
            waiting += 1;
        }
        self.rounds.insert(key, Round { reply, responders: status.is_some().into(), waiting });
        self.add_reply(now, key, None, data);
    }

    fn answer_roll_call(&self, reply: &mut Notice, status: Option<MemberStatus>) {
        let Some(cause) = &mut reply.cause else { return };
        (cause.first, cause.second) = status.map_or((u64::MAX, 0), |member| (member.oldest, member.next));
        if cause.code == CauseCode::Timeout && status.is_some_and(|member| !member.entered) {
            mark(reply, self.vertex);
        }
    }

    /// Turns a verdict or an activation into an order, once all of its bitmap is here.
    fn obey(&mut self, notice: &Notice) {
        let (whole, chunks) =
            (Notice::new(notice.kind, notice.collective, notice.phase).key(), self.chunks(notice.cause));
        if notice.chunk >= chunks {
            return;
        }
        let (ranks, seen) = self.assembling.entry(whole).or_default();
        ranks.merge_chunk(notice.chunk, notice.bitmap.chunk(0));
        seen.insert(notice.chunk);
        if seen.len() < chunks {
            return;
        }
        let ranks = self.assembling.remove(&whole).unwrap_or_default().0;
        let collective = notice.collective;
        match (notice.kind, notice.cause, notice.params) {
            (Kind::Activate, _, Some(params)) if !self.is_ended(collective) => {
                self.directives.push_back(Directive::Activate(collective, notice.phase, Box::new(params), ranks));
            }
            (Kind::Abort | Kind::AllAbort, Some(cause), _) => {
                let verdict = AbortReason { all: notice.kind == Kind::AllAbort, cause, missing: ranks };
                if cause.code == CauseCode::Unreachable {
                    self.failed = true;
                    self.directives.push_back(Directive::Fail(verdict));
                } else {
                    self.remember_ended(collective);
                    self.directives.push_back(Directive::End(collective, verdict));
                }
            }
            _ => {}
        }
    }

    fn remember_ended(&mut self, collective: u64) {
        self.ended.insert(collective);
        if self.ended.len() > ENDINGS_KEPT {
            self.ended.pop_first();
        }
    }

    /// Counts one more child as answered, or as never going to, and answers upward after the last.
    fn add_reply(&mut self, now: Time, key: Key, reply: Option<(&Notice, u32)>, data: &dyn DataPlane) {
        let Some(round) = self.rounds.get_mut(&key) else { return };
        if let Some((reply, responders)) = reply {
            round.responders = round.responders.saturating_add(responders).min(self.plan.size());
            round.reply.bitmap.merge_chunk(0, reply.bitmap.chunk(0));
            if let Some((ours, theirs)) = round.reply.cause.as_mut().zip(reply.cause) {
                (ours.first, ours.second) = (ours.first.min(theirs.first), ours.second.max(theirs.second));
            }
        }
        round.waiting -= 1;
        if round.waiting > 0 {
            return;
        }
        let Some(mut round) = self.rounds.remove(&key) else { return };
        if round.reply.kind == Kind::RollCall {
            let dead = self.dead.iter().map(|&peer| self.plan.peer(self.vertex, peer));
            dead.filter(|&vertex| vertex < self.plan.size()).for_each(|rank| mark(&mut round.reply, rank));
        }
        if self.top.is_some() {
            return self.conclude(now, &round.reply, data);
        }
        self.courier.respond(Peer::Parent, Arc::new(round.reply.clone()), round.responders);
        if self.answered.len() == ANSWERS_KEPT {
            self.answered.pop_front();
        }
        self.answered.push_back(round);
    }
}

/// Sets the bit of `rank`, if it falls in this notice's chunk.
fn mark(notice: &mut Notice, rank: u32) {
    if rank / CHUNK_RANKS == notice.chunk {
        notice.bitmap.insert(rank % CHUNK_RANKS);
    }
}
