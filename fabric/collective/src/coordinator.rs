//! The life cycle that all collectives share, as one vertex of a group's tree plays it.
//!
//! Aborts, timeouts, mismatches and readiness travel up, each hop answering for itself. The tree root decides. Abort
//! reasons, activations and roll calls fan out, and their responses are added up on the way back. The same code runs in
//! accelerators and, where a group has none, in its members; the data plane only obeys its [`Directive`]s.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_wire::collective::{Cause, CauseCode, Collective, Kind};

use crate::chunks::{self, Assembler};
use crate::control::{ControlChannel, ControlMessage, MessageKey, PingKind};
use crate::ranks::CHUNK_RANKS;
use crate::tree_root::TreeRoot;
use crate::{
    AbortReason, CollectiveParams, GroupPlan, MAX_OPEN, NO_NODE, NO_RANK, Peer, RankSet, STILL_MOVING,
    unwrap_collective,
};

/// Finished fan-outs remembered, so that a repeat is answered without being passed on.
const REPLIES_KEPT: usize = 32;
/// Ended collectives remembered. More than can be open, so a straggling packet finds its own.
const ENDED_KEPT: usize = 4 * MAX_OPEN;

/// What the coordinator tells the data plane of its node.
#[derive(Debug)]
pub enum Directive {
    /// Produce no more results for this collective; its abort reason is on the way.
    Stop(u64),
    /// The collective ends without a result.
    End(u64, AbortReason),
    /// A node has died, and with it the group: every open and future collective ends.
    Fail(AbortReason),
    /// This phase of a collective starts, with these members.
    Activate(u64, u16, Box<CollectiveParams>, RankSet),
    /// A member is waiting in this collective with these parameters. Its rank is given if it is known.
    Compare(u64, Box<CollectiveParams>, Option<u32>),
    /// A member is computing its part of this collective, whose timeout therefore starts again.
    Extend(u64),
}

/// What the coordinator asks the data plane of its node.
pub trait DataPlane {
    /// Whether the last result of `collective` has left the tree root, so that it is too late to end it.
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
    /// Whether its data has moved lately.
    pub is_moving: bool,
}

/// One vertex's share of a group's control.
#[derive(Debug)]
pub struct Coordinator {
    plan: Arc<GroupPlan>,
    vertex: u32,
    /// The highest collective known here, by which 32-bit numbers are widened.
    newest: u64,
    channel: ControlChannel,
    replies: BTreeMap<MessageKey, PendingReply>,
    answered: VecDeque<(Arc<ControlMessage>, u32)>,
    /// The serial number of the latest roll call. Answers are remembered by it, so a new tree root must not repeat it.
    roll_call: u16,
    assembler: Assembler,
    /// Each with its reason, once that has come.
    ended: BTreeMap<u64, Option<AbortReason>>,
    dead: BTreeSet<Peer>,
    failed: bool,
    /// Set while the group is between two plans. It then hears and says nothing.
    is_suspended: bool,
    /// The earliest time for the next ping of each kind.
    next_ping: [Time; 4],
    /// The last ordinary ping that was passed on.
    pinged: Option<Arc<ControlMessage>>,
    all_aborts_sent: u64,
    /// Whether the roll call for the last of those has yet to come.
    awaits_all_abort: bool,
    /// The aborts that this member has asked for, to be asked for again if the tree is lost.
    requested: BTreeMap<u64, Cause>,
    root: Option<Box<TreeRoot>>,
    directives: VecDeque<Directive>,
}

/// A control message on its way through this vertex's subtree.
#[derive(Debug)]
struct PendingReply {
    /// The response so far.
    reply: ControlMessage,
    responders: u32,
    waiting: usize,
}

impl Coordinator {
    /// The coordinator of one vertex of `plan`.
    pub fn new(plan: Arc<GroupPlan>, vertex: u32) -> Self {
        let mut this = Self {
            newest: plan.first_collective,
            root: plan.vertex(vertex).parent.is_none().then(Box::default),
            plan,
            vertex,
            channel: ControlChannel::default(),
            replies: BTreeMap::new(),
            answered: VecDeque::new(),
            roll_call: 0,
            assembler: Assembler::default(),
            ended: BTreeMap::new(),
            dead: BTreeSet::new(),
            failed: false,
            is_suspended: false,
            next_ping: [Time::ZERO; 4],
            pinged: None,
            all_aborts_sent: 0,
            awaits_all_abort: false,
            requested: BTreeMap::new(),
            directives: VecDeque::new(),
        };
        let plan = Arc::clone(&this.plan);
        for (&collective, reason) in plan.handover.iter().flat_map(|handover| &handover.ended) {
            this.end(collective, reason.clone());
        }
        for (&collective, resumption) in plan.handover.iter().flat_map(|handover| &handover.resumed) {
            let Some(activations) = &resumption.activations else { continue };
            let ((phase, members), params) = (activations.latest(), Box::new(activations.params));
            this.directives.push_back(Directive::Activate(collective, phase, params, members.clone()));
            this.root
                .iter_mut()
                .for_each(|root| root.phases.adopt(collective, activations, resumption.witness, plan.size()));
        }
        this
    }

    /// Leaves the group's tree, and gives the collectives that it knows to have ended (P23).
    pub fn suspend(&mut self) -> BTreeMap<u64, AbortReason> {
        let repeats = self.channel.repeats;
        (self.channel, self.replies, self.root) = Default::default();
        (self.channel.repeats, self.is_suspended) = (repeats, true);
        self.ended.iter().filter_map(|(&collective, reason)| Some((collective, reason.clone()?))).collect()
    }

    /// Whether it has left the group's tree.
    #[inline]
    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    /// Takes this member's place in a new tree, and asks again for the aborts that may have been lost with the old one.
    pub fn resume(&mut self, now: Time, plan: Arc<GroupPlan>, data: &dyn DataPlane) {
        let old = std::mem::replace(self, Self::new(plan, self.vertex));
        (self.newest, self.all_aborts_sent, self.channel.repeats) =
            (old.newest, old.all_aborts_sent, old.channel.repeats);
        let oldest = data.member_status(0).map_or(0, |member| member.oldest);
        for (&collective, &cause) in old.requested.range(oldest..) {
            if !self.is_ended(collective) {
                self.request_abort(now, collective, cause, data);
            }
        }
        if old.awaits_all_abort {
            self.request_abort_all(now, data);
        }
    }

    /// The full number of a collective named on the wire (P2).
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
        self.failed || self.ended.contains_key(&collective)
    }

    /// A cause that concerns this vertex.
    pub fn cause(&self, code: CauseCode) -> Cause {
        self.cause_at(code, self.vertex)
    }

    /// A cause that concerns another vertex.
    pub fn cause_at(&self, code: CauseCode, vertex: u32) -> Cause {
        self.plan.cause(code, vertex)
    }

    /// How two sets of parameters differ (P15). Each comes with a member that has it, where one is known.
    ///
    /// Nothing says which side is wrong, so the cause names both if it can: one by `rank`, the other by `node`.
    pub fn disagreement(&self, sides: [(&CollectiveParams, Option<u32>); 2]) -> Option<Cause> {
        let [first, second] = if sides[1].1.is_some() { sides } else { [sides[1], sides[0]] };
        let address = |vertex| self.plan.vertex(vertex).address;
        let node = first.1.or(Some(self.vertex).filter(|_| second.1.is_none())).map_or(NO_NODE, address);
        first.0.disagreement(second.0, second.1.unwrap_or(NO_RANK), node)
    }

    /// Asks the tree root to end `collective`.
    pub fn request_abort(&mut self, now: Time, collective: u64, cause: Cause, data: &dyn DataPlane) {
        if matches!(cause.code, CauseCode::Requested | CauseCode::Mismatch) {
            self.remember_request(collective, cause, data);
        }
        self.send_up(now, ControlMessage::abort(Kind::Abort, collective, cause), data);
    }

    /// Asks the tree root, for this member, to end every collective that anyone has posted (P14).
    pub fn request_abort_all(&mut self, now: Time, data: &dyn DataPlane) {
        debug_assert!(self.vertex < self.plan.size(), "an accelerator asks for an All-Abort");
        (self.all_aborts_sent, self.awaits_all_abort) = (self.all_aborts_sent + 1, true);
        let cause = Some(Cause { first: self.all_aborts_sent, ..self.cause(CauseCode::Requested) });
        let phase = (self.all_aborts_sent % 0x1000) as u16;
        let message =
            ControlMessage { chunk: self.vertex, cause, ..ControlMessage::new(Kind::AllAbort, self.newest, phase) };
        self.send_up(now, message, data);
    }

    /// Tells the tree root that this member has entered a skewed collective.
    pub fn report_ready(&mut self, now: Time, collective: u64, params: CollectiveParams, data: &dyn DataPlane) {
        let message = ControlMessage { params: Some(params), ..self.own(Kind::Probe, collective, 0) };
        self.send_up(now, message, data);
    }

    /// Tells the tree root that this member has finished `phase`, which may be [`super::COLLECTED`].
    pub fn report_done(&mut self, now: Time, collective: u64, phase: u16, data: &dyn DataPlane) {
        self.send_up(now, self.own(Kind::Done, collective, phase), data);
    }

    /// Has every vertex check its neighbours, because this member has been waiting for a while (P17).
    pub fn keepalive(&mut self, now: Time, collective: u64, params: Option<CollectiveParams>) {
        let (ping, origin) = (ControlMessage::ping(PingKind::Keepalive, collective, None), params.map(|_| self.vertex));
        self.ping(now, &Arc::new(ControlMessage { params, origin, ..ping }), None);
    }

    /// Tells every member that this one is computing its part of `collective`, and so is not stuck (P16).
    pub fn report_busy(&mut self, now: Time, collective: u64) {
        self.ping(now, &Arc::new(ControlMessage::ping(PingKind::Busy, collective, None)), None);
    }

    /// Tells this vertex's neighbours of a recovery (P25).
    pub fn report_recovery(&mut self, now: Time, cause: Cause) {
        self.ping(now, &Arc::new(ControlMessage::ping(PingKind::Recovered, self.newest, Some(cause))), None);
    }

    /// A keepalive in a hurry, because this member's collective is about to time out.
    pub fn last_call(&mut self, now: Time, collective: u64) {
        let cause = Some(self.cause(CauseCode::Timeout));
        self.ping(now, &Arc::new(ControlMessage::ping(PingKind::LastCall, collective, cause)), None);
    }

    /// Notes an acknowledgment from `peer`.
    pub fn handle_ack(&mut self, now: Time, peer: Peer) {
        self.channel.heard(now, peer);
    }

    /// Takes a control message, or the response to one, that the plan has admitted from `peer` (P1).
    pub fn handle_packet(&mut self, now: Time, peer: Peer, packet: &Collective<'_>, data: &dyn DataPlane) {
        // A number from before the first possible one, a parent that was given up, or ranks beyond the group: all ignored.
        let Some(collective) = self.unwrap_collective(packet.head.collective) else { return };
        let message = ControlMessage::of(packet, collective);
        if self.dead.contains(&peer) && peer == Peer::Parent || !chunks::is_in_range(&self.plan, &message) {
            return;
        }
        self.channel.heard(now, peer);
        if packet.head.response {
            if self.channel.settle(peer, &message) && peer != Peer::Parent {
                self.add_reply(now, message.key(), Some((&message, packet.head.responders)), data);
            }
        } else if message.kind == Kind::Ping {
            let message = Arc::new(message);
            self.channel.respond(peer, Arc::clone(&message), 1);
            self.compare(now, &message, data);
            self.directives.extend((message.ping_kind() == PingKind::Busy).then_some(Directive::Extend(collective)));
            self.ping(now, &message, Some(peer));
        } else if peer == Peer::Parent {
            self.send_down(now, message, data);
        } else {
            self.channel.respond(peer, Arc::new(message.clone()), 1);
            self.send_up(now, message, data);
        }
    }

    /// Repeats control messages, gives up on silent neighbours, and ends grace periods.
    pub fn handle_timeout(&mut self, now: Time, data: &dyn DataPlane) {
        let dead = self.channel.handle_timeout(now, &self.plan.timers);
        self.dead.extend(dead.iter().map(|&(peer, _)| peer));
        for (peer, unanswered) in dead {
            let vertex = self.plan.peer(self.vertex, peer);
            tracing::warn!(group = self.plan.id, node = self.plan.name(vertex), "no answer");
            if peer == Peer::Parent {
                // What is left of the tree on this side needs a root to tell it so (P17).
                self.root = Some(Box::new(TreeRoot::after(self.roll_call)));
            } else {
                unanswered.into_iter().for_each(|key| self.add_reply(now, key, None, data));
            }
            self.request_abort(now, self.newest, self.cause_at(CauseCode::Unreachable, vertex), data);
        }
        self.activate(now, data);
    }

    /// Encodes the next control message or response.
    #[inline]
    pub fn poll_transmit(&mut self, space: &mut [u8]) -> Option<usize> {
        self.channel.poll_transmit(&self.plan, self.vertex, space)
    }

    /// The next thing for the data plane to do. It must obey all of them before the node takes another packet.
    #[inline]
    pub fn poll_directive(&mut self) -> Option<Directive> {
        self.directives.pop_front()
    }

    /// When [`Self::handle_timeout`] is next needed.
    #[inline]
    pub fn poll_deadline(&self) -> Option<Time> {
        earliest(self.channel.deadline, self.root.as_ref().and_then(|root| root.phases.deadline))
    }

    /// Control messages sent more than once.
    pub fn repeats(&self) -> u64 {
        self.channel.repeats
    }

    /// Whether nothing is unanswered or undecided.
    pub fn is_idle(&self) -> bool {
        self.channel.is_idle() && self.replies.is_empty() && self.root.as_deref().is_none_or(TreeRoot::is_idle)
    }

    /// At the tree root: who has yet to enter each skewed collective, in words.
    pub fn waits(&self) -> impl Iterator<Item = String> {
        let absentees = self.root.iter().flat_map(|root| root.phases.absentees(self.plan.size()));
        absentees.map(|(collective, absent)| self.plan.describe_wait(collective, absent.iter()))
    }

    /// A control message whose bitmap is this member alone.
    fn own(&self, kind: Kind, collective: u64, phase: u16) -> ControlMessage {
        debug_assert!(self.vertex < self.plan.size(), "an accelerator speaks as a member");
        let bitmap = [self.vertex % CHUNK_RANKS].into_iter().collect();
        ControlMessage { chunk: self.vertex / CHUNK_RANKS, bitmap, ..ControlMessage::new(kind, collective, phase) }
    }

    /// Checks a ping's parameters against this member's, and against those of the last ping passed on (P15).
    fn compare(&mut self, now: Time, ping: &ControlMessage, data: &dyn DataPlane) {
        // Only a member that waits in a collective has parameters to send.
        let Some(theirs) = &ping.params else { return };
        self.directives.push_back(Directive::Compare(ping.collective, Box::new(*theirs), ping.origin));
        let earlier = self.pinged.as_ref().filter(|last| last.collective == ping.collective);
        let earlier = earlier.and_then(|last| Some((last.params.as_ref()?, last.origin)));
        if let Some(cause) = earlier.and_then(|ours| self.disagreement([ours, (theirs, ping.origin)])) {
            self.request_abort(now, ping.collective, cause, data);
        }
    }

    fn ping(&mut self, now: Time, message: &Arc<ControlMessage>, except: Option<Peer>) {
        // The parameters of the oldest open collective always get through, or two members that disagree might never meet.
        let is_news = |last: &Arc<ControlMessage>| last.params.is_none() || message.collective < last.collective;
        let overtakes = message.params.is_some() && self.pinged.as_ref().is_none_or(is_news);
        let kind = message.ping_kind();
        let is_due = match kind {
            PingKind::Recovered => except.is_none(),
            _ => now >= self.next_ping[kind as usize] || overtakes,
        };
        if !is_due || self.failed || self.is_suspended {
            return;
        }
        self.next_ping[kind as usize] = now + self.plan.timers.ping_interval() / 2;
        if kind == PingKind::Keepalive {
            self.pinged = Some(Arc::clone(message));
        }
        self.send_to_all(now, message, except);
    }

    /// Sends to the living neighbours, and gives their number.
    fn send_to_all(&mut self, now: Time, message: &Arc<ControlMessage>, except: Option<Peer>) -> usize {
        let peers = self.plan.neighbours(self.vertex).filter(|peer| Some(*peer) != except && !self.dead.contains(peer));
        peers.inspect(|&peer| self.channel.send(now, &self.plan.timers, peer, message)).count()
    }

    /// Passes a control message towards the tree root.
    fn send_up(&mut self, now: Time, message: ControlMessage, data: &dyn DataPlane) {
        let unanswered = self.channel.unanswered(Peer::Parent, message.key());
        let earlier = match &self.root {
            Some(root) => root.phases.params(message.collective),
            None => unanswered.and_then(|earlier| Some((earlier.params.as_ref()?, earlier.witness()))),
        };
        let theirs = message.params.as_ref().map(|theirs| (theirs, message.witness()));
        let disagreement = earlier.zip(theirs).and_then(|(ours, theirs)| self.disagreement([ours, theirs]));
        if let Some(cause) = disagreement {
            self.request_abort(now, message.collective, cause, data);
        } else if let Some(root) = &mut self.root {
            let ended = self.failed || self.ended.contains_key(&message.collective);
            if let Some(reason) = root.handle_message(&self.plan, &message, ended) {
                self.begin_abort(now, message.collective, reason, data);
            }
            self.activate(now, data);
        } else if !self.failed && !self.is_suspended {
            self.channel.send(now, &self.plan.timers, Peer::Parent, &Arc::new(message));
        }
    }

    /// Obeys a control message from above, and passes it on to the children.
    fn send_down(&mut self, now: Time, message: ControlMessage, data: &dyn DataPlane) {
        let key = message.key();
        if self.replies.contains_key(&key) {
            return self.channel.not_ready(Peer::Parent, Arc::new(message));
        }
        if let Some((reply, responders)) = self.answered.iter().find(|(reply, _)| reply.key() == key) {
            return self.channel.respond(Peer::Parent, Arc::clone(reply), *responders);
        }
        let status = data.member_status(message.collective);
        let mut reply = ControlMessage { bitmap: RankSet::new(), ..message.clone() };
        if message.kind != Kind::RollCall {
            self.obey(&message);
        } else if let Some(cause) = &mut reply.cause {
            self.roll_call = message.phase;
            (cause.first, cause.second) = status.map_or((u64::MAX, 0), |member| (member.oldest, member.next));
            match (cause.code, status, message.cause) {
                // P16: a timeout names the ranks that had not entered.
                (CauseCode::Timeout, Some(member), _) if !member.entered => reply.mark(self.vertex),
                (CauseCode::Timeout, Some(member), _) if member.is_moving => cause.second = STILL_MOVING,
                (CauseCode::Requested, Some(member), Some(asked)) => {
                    self.awaits_all_abort &= (asked.rank, asked.first) != (self.vertex, self.all_aborts_sent);
                    (member.oldest..member.next).for_each(|open| self.remember_request(open, asked, data));
                }
                _ => {}
            }
        }
        let waiting = 1 + self.send_to_all(now, &Arc::new(message), Some(Peer::Parent));
        self.replies.insert(key, PendingReply { reply, responders: status.is_some().into(), waiting });
        self.add_reply(now, key, None, data);
    }

    /// Turns an abort or an activation into a directive, once all of its bitmap is here.
    fn obey(&mut self, message: &ControlMessage) {
        let Some(ranks) = self.assembler.add(&self.plan, message) else { return };
        let collective = message.collective;
        match (message.kind, message.cause, message.params) {
            (Kind::Activate, _, Some(params)) if !self.is_ended(collective) => {
                self.directives.push_back(Directive::Activate(collective, message.phase, Box::new(params), ranks));
            }
            (Kind::Abort | Kind::AllAbort, Some(cause), _) => {
                let reason = AbortReason { all: message.kind == Kind::AllAbort, cause, missing: ranks };
                if cause.code == CauseCode::Unreachable {
                    self.failed = true;
                    self.directives.push_back(Directive::Fail(reason));
                } else {
                    self.end(collective, reason);
                }
            }
            _ => {}
        }
    }

    fn end(&mut self, collective: u64, reason: AbortReason) {
        self.remember_ended(collective, Some(reason.clone()));
        self.directives.push_back(Directive::End(collective, reason));
    }

    fn remember_request(&mut self, collective: u64, cause: Cause, data: &dyn DataPlane) {
        // An accelerator does not outlive its tree.
        let Some(member) = data.member_status(collective) else { return };
        self.requested = self.requested.split_off(&member.oldest);
        self.requested.entry(collective).or_insert(cause);
    }

    fn remember_ended(&mut self, collective: u64, reason: Option<AbortReason>) {
        self.ended.insert(collective, reason);
        if self.ended.len() > ENDED_KEPT {
            self.ended.pop_first();
        }
    }

    /// Counts one more child as answered, or as never going to, and answers upward after the last.
    fn add_reply(&mut self, now: Time, key: MessageKey, reply: Option<(&ControlMessage, u32)>, data: &dyn DataPlane) {
        // Pings are answered hop by hop, and nothing adds them up.
        let Entry::Occupied(mut entry) = self.replies.entry(key) else { return };
        let pending = entry.get_mut();
        if let Some((reply, responders)) = reply {
            pending.responders = pending.responders.saturating_add(responders).min(self.plan.size());
            pending.reply.bitmap.merge_chunk(0, reply.bitmap.chunk(0));
            if let Some((ours, theirs)) = pending.reply.cause.as_mut().zip(reply.cause) {
                (ours.first, ours.second) = (ours.first.min(theirs.first), ours.second.max(theirs.second));
            }
        }
        debug_assert!(pending.waiting > 0, "a finished fan-out is still open");
        pending.waiting -= 1;
        if pending.waiting > 0 {
            return;
        }
        let mut pending = entry.remove();
        if pending.reply.kind == Kind::RollCall {
            let dead = self.dead.iter().map(|&peer| self.plan.peer(self.vertex, peer));
            dead.filter(|&vertex| vertex < self.plan.size()).for_each(|rank| pending.reply.mark(rank));
        }
        if self.root.is_some() {
            return self.conclude(now, &pending.reply, data);
        }
        let reply = Arc::new(pending.reply);
        self.channel.respond(Peer::Parent, Arc::clone(&reply), pending.responders);
        if self.answered.len() == REPLIES_KEPT {
            self.answered.pop_front();
        }
        self.answered.push_back((reply, pending.responders));
    }
}

/// What the tree root does with its decisions.
impl Coordinator {
    fn tree_root(&mut self) -> &mut TreeRoot {
        self.root.as_mut().expect("only the tree root decides")
    }

    fn begin_abort(&mut self, now: Time, collective: u64, reason: AbortReason, data: &dyn DataPlane) {
        if !reason.all && !self.stop(collective, data) {
            return;
        } else if !reason.all && reason.cause.code != CauseCode::Timeout {
            // P23: what is left of an All-Abort is asked for again one collective at a time.
            let all = self.plan.handover.is_some() && reason.is_abort() && reason.cause.first > 0;
            return self.send_abort(now, collective, &AbortReason { all, ..reason }, data);
        }
        // P14, P16, P17: a roll call finds who is missing, and what has been posted.
        let (cause, chunks) = (Some(reason.cause), chunks::count(&self.plan, Some(reason.cause)));
        let serial = self.tree_root().start_roll_call(collective, reason, chunks);
        let roll_call = ControlMessage { cause, ..ControlMessage::new(Kind::RollCall, collective, serial) };
        self.fan_out(now, &roll_call, &RankSet::new(), data);
    }

    /// Takes the whole tree's answer to one packet of a fan-out. Only the last of a roll call leads to anything.
    fn conclude(&mut self, now: Time, reply: &ControlMessage, data: &dyn DataPlane) {
        let (Kind::RollCall, Some(open)) = (reply.kind, reply.cause) else { return };
        let Some((collective, reason)) = self.tree_root().handle_roll_call(reply) else { return };
        if !reason.is_abort() {
            return self.send_abort(now, collective, &reason, data);
        }
        for collective in (open.first..open.second).take(ENDED_KEPT) {
            if self.stop(collective, data) {
                self.send_abort(now, collective, &reason, data);
            }
        }
        self.activate(now, data);
    }

    /// Decides that `collective` will not complete, unless it has, or has been ended already (P13).
    fn stop(&mut self, collective: u64, data: &dyn DataPlane) -> bool {
        let is_committed = self.plan.resumption(collective).is_some_and(|resumption| resumption.is_committed);
        let stops = !self.is_ended(collective) && !data.is_complete(collective) && !is_committed;
        if stops {
            self.remember_ended(collective, None);
            self.directives.push_back(Directive::Stop(collective));
            self.tree_root().phases.forget(collective);
        }
        stops
    }

    fn send_abort(&mut self, now: Time, collective: u64, reason: &AbortReason, data: &dyn DataPlane) {
        tracing::debug!(group = self.plan.id, collective, ?reason, "ending");
        let kind = if reason.all { Kind::AllAbort } else { Kind::Abort };
        self.fan_out(now, &ControlMessage::abort(kind, collective, reason.cause), &reason.missing, data);
    }

    /// Starts the phases that can start, if this is the tree root (P18).
    fn activate(&mut self, now: Time, data: &dyn DataPlane) {
        for (message, members) in self.root.as_mut().map_or(Vec::new(), |root| root.phases.decide(now, &self.plan)) {
            let ControlMessage { collective, phase, .. } = message;
            tracing::debug!(group = self.plan.id, collective, phase, %members, "activating");
            self.fan_out(now, &message, &members, data);
        }
    }

    fn fan_out(&mut self, now: Time, message: &ControlMessage, ranks: &RankSet, data: &dyn DataPlane) {
        for packet in chunks::cut(&self.plan, message, ranks) {
            self.send_down(now, packet, data);
        }
    }
}
