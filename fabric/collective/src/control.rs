//! Control messages, and their reliable delivery to a vertex's neighbours.
//!
//! A control message is small and harmless to repeat, so it is its own poll: it is sent again until it is answered. A neighbour
//! that is being asked and stays silent for `give_up` is reported dead (P17).

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_wire::ack::reason;
use genz_wire::collective::{Cause, CauseCode, Collective, Flow, Head, Kind};

use crate::ranks::CHUNK_RANKS;
use crate::retry::acknowledge;
use crate::{CollectiveParams, GroupPlan, Peer, PollTimer, RankSet, Timers};

/// A control message between neighbours in a group's tree.
#[derive(Clone, Debug)]
pub struct ControlMessage {
    pub kind: Kind,
    pub collective: u64,
    pub phase: u16,
    /// Which chunk of a set of ranks `bitmap` is.
    pub chunk: u32,
    pub params: Option<CollectiveParams>,
    pub cause: Option<Cause>,
    pub bitmap: RankSet,
    /// In a ping, the rank whose parameters it has.
    pub origin: Option<u32>,
}

/// What a ping says besides asking for a sign of life. This is its `phase`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PingKind {
    /// A member has waited for a while.
    Keepalive,
    /// Its collective is about to time out (P17).
    LastCall,
    /// A member is computing, so the collective's timeout starts again (P16).
    Busy,
    /// The group has recovered from the failure that the cause names. It goes one hop, for captures to show (P25).
    Recovered,
}

/// What matches a control message with its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageKey {
    pub id: (u8, u32, u16),
    pub chunk: u32,
}

#[derive(Debug, Default)]
pub struct ControlChannel {
    /// Only the neighbours that owe an answer.
    neighbours: BTreeMap<Peer, Neighbour>,
    queue: VecDeque<(Peer, Transmission)>,
    /// No neighbour's timer is earlier.
    pub deadline: Option<Time>,
    pub repeats: u64,
}

#[derive(Debug, Default)]
struct Neighbour {
    pending: BTreeMap<MessageKey, PendingRequest>,
    poll_timer: PollTimer,
    silent_since: Time,
}

#[derive(Debug)]
struct PendingRequest {
    message: Arc<ControlMessage>,
    queued: bool,
}

#[derive(Debug)]
enum Transmission {
    Request(MessageKey),
    Response(Arc<ControlMessage>, u32),
    NotReady(Arc<ControlMessage>),
}

impl ControlMessage {
    pub fn new(kind: Kind, collective: u64, phase: u16) -> Self {
        Self { kind, collective, phase, chunk: 0, params: None, cause: None, bitmap: RankSet::new(), origin: None }
    }

    pub fn ping(kind: PingKind, collective: u64, cause: Option<Cause>) -> Self {
        Self { cause, ..Self::new(Kind::Ping, collective, kind as u16) }
    }

    pub fn of(packet: &Collective<'_>, collective: u64) -> Self {
        Self {
            chunk: packet.head.segment,
            params: CollectiveParams::of(packet),
            cause: packet.cause(),
            bitmap: RankSet::from_bitmap(packet.payload),
            origin: packet.head.responders.checked_sub(1).filter(|_| packet.head.kind == Kind::Ping),
            ..Self::new(packet.head.kind, collective, packet.head.phase)
        }
    }

    /// An `abort` or an `all-abort`, on its way up or down.
    pub fn abort(kind: Kind, collective: u64, cause: Cause) -> Self {
        Self { cause: Some(cause), ..Self::new(kind, collective, cause.code.code().into()) }
    }

    /// Sets the bit of `rank`, if it falls in this chunk.
    pub fn mark(&mut self, rank: u32) {
        if rank / CHUNK_RANKS == self.chunk {
            self.bitmap.insert(rank % CHUNK_RANKS);
        }
    }

    /// A member that has the message's parameters. An activation names none, and its `chunk` may hold a count too.
    pub fn witness(&self) -> Option<u32> {
        let first = || self.bitmap.first().filter(|_| self.kind != Kind::Activate);
        self.origin.or_else(|| first().map(|bit| self.chunk * CHUNK_RANKS + bit))
    }

    pub fn ping_kind(&self) -> PingKind {
        match self.phase {
            _ if self.is_last_call() => PingKind::LastCall,
            2 => PingKind::Busy,
            3 => PingKind::Recovered,
            _ => PingKind::Keepalive,
        }
    }

    pub fn key(&self) -> MessageKey {
        MessageKey { id: (self.kind.code(), self.collective as u32, self.phase), chunk: self.chunk }
    }

    /// Whether it asks after a neighbour because a collective is about to time out.
    pub fn is_last_call(&self) -> bool {
        matches!(self.kind, Kind::Ping | Kind::RollCall)
            && self.cause.is_some_and(|cause| cause.code == CauseCode::Timeout)
    }

    fn head(&self, response: bool, plan: &GroupPlan, vertex: u32, peer: Peer) -> Head {
        let (kind, collective, phase, segment) = (self.kind, self.collective as u32, self.phase, self.chunk);
        let mut head = Head { response, kind, flow: Flow::Notice, collective, phase, segment, ..Head::default() };
        head.responders = self.origin.filter(|_| !response).map_or(0, |rank| rank + 1);
        if let Some(params) = &self.params {
            params.stamp(&mut head);
        }
        plan.address(&mut head, vertex, peer);
        head
    }

    fn encode(&self, head: &Head, space: &mut [u8]) -> usize {
        let descriptor = self.params.filter(|_| !head.response).map(|params| params.descriptor());
        head.encode(descriptor.as_ref(), self.cause.as_ref(), self.bitmap.chunk(0), space)
    }
}

impl Neighbour {
    fn is_dead(&self, now: Time, timers: &Timers) -> bool {
        let is_last_call = self.pending.values().any(|request| request.message.is_last_call());
        now - self.silent_since >= if is_last_call { timers.last_call_give_up() } else { timers.give_up }
    }
}

impl ControlChannel {
    /// Sends `message` until it is answered. If its like is still unanswered, their bitmaps are merged.
    pub fn send(&mut self, now: Time, timers: &Timers, peer: Peer, message: &Arc<ControlMessage>) {
        let neighbour =
            self.neighbours.entry(peer).or_insert_with(|| Neighbour { silent_since: now, ..Neighbour::default() });
        neighbour.poll_timer.progress(now, timers, true);
        self.deadline = earliest(self.deadline, neighbour.poll_timer.deadline());
        let key = message.key();
        let new = || PendingRequest { message: Arc::clone(message), queued: false };
        let request = neighbour.pending.entry(key).or_insert_with(new);
        if !Arc::ptr_eq(&request.message, message) {
            Arc::make_mut(&mut request.message).bitmap.merge_chunk(0, message.bitmap.chunk(0));
        }
        if !std::mem::replace(&mut request.queued, true) {
            self.queue.push_back((peer, Transmission::Request(key)));
        }
    }

    /// The unanswered message to `peer` with this key.
    pub fn unanswered(&self, peer: Peer, key: MessageKey) -> Option<&ControlMessage> {
        Some(&self.neighbours.get(&peer)?.pending.get(&key)?.message)
    }

    pub fn respond(&mut self, peer: Peer, reply: Arc<ControlMessage>, responders: u32) {
        self.queue.push_back((peer, Transmission::Response(reply, responders)));
    }

    pub fn not_ready(&mut self, peer: Peer, message: Arc<ControlMessage>) {
        self.queue.push_back((peer, Transmission::NotReady(message)));
    }

    /// Notes a sign of life.
    pub fn heard(&mut self, now: Time, peer: Peer) {
        if let Some(neighbour) = self.neighbours.get_mut(&peer) {
            neighbour.silent_since = now;
        }
    }

    /// Takes a response, and says whether it settles a control message that was awaited.
    ///
    /// A parent's response repeats the bitmap that it answers, since more ranks may have been merged in since.
    pub fn settle(&mut self, peer: Peer, response: &ControlMessage) -> bool {
        // A response to a repeat finds its request settled already.
        let Some(neighbour) = self.neighbours.get_mut(&peer) else { return false };
        let Some(request) = neighbour.pending.get_mut(&response.key()) else { return false };
        if peer == Peer::Parent {
            let left = request.message.bitmap.without(&response.bitmap);
            if !left.is_empty() {
                Arc::make_mut(&mut request.message).bitmap = left;
                return false;
            }
        }
        neighbour.pending.remove(&response.key());
        if neighbour.pending.is_empty() {
            self.close(peer);
        }
        true
    }

    /// Repeats what is overdue (P12). Gives the neighbours found dead, each with the control messages that it will never answer.
    pub fn handle_timeout(&mut self, now: Time, timers: &Timers) -> Vec<(Peer, Vec<MessageKey>)> {
        let mut dead = Vec::new();
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return dead;
        }
        self.deadline = None;
        for (&peer, neighbour) in &mut self.neighbours {
            debug_assert!(!neighbour.pending.is_empty(), "{peer:?} is timed and owes nothing");
            if neighbour.poll_timer.expired(now, timers) {
                if neighbour.is_dead(now, timers) {
                    dead.push((peer, neighbour.pending.keys().copied().collect()));
                    continue;
                }
                for (&key, request) in neighbour.pending.iter_mut().filter(|(_, request)| !request.queued) {
                    request.queued = true;
                    self.repeats += 1;
                    self.queue.push_back((peer, Transmission::Request(key)));
                }
            }
            self.deadline = earliest(self.deadline, neighbour.poll_timer.deadline());
        }
        dead.iter().for_each(|&(peer, _)| self.close(peer));
        dead
    }

    #[inline]
    pub fn poll_transmit(&mut self, plan: &GroupPlan, vertex: u32, space: &mut [u8]) -> Option<usize> {
        while let Some((peer, transmission)) = self.queue.pop_front() {
            let head = |message: &ControlMessage, response: bool| message.head(response, plan, vertex, peer);
            return Some(match transmission {
                Transmission::Request(key) => {
                    let request = self.neighbours.get_mut(&peer).and_then(|neighbour| neighbour.pending.get_mut(&key));
                    // It may have been answered while it was queued.
                    let Some(request) = request else { continue };
                    request.queued = false;
                    request.message.encode(&head(&request.message, false), space)
                }
                Transmission::Response(reply, responders) => {
                    reply.encode(&Head { responders, ..head(&reply, true) }, space)
                }
                Transmission::NotReady(message) => acknowledge(&head(&message, true), reason::RESP_NOT_READY_0, space),
            });
        }
        None
    }

    pub fn is_idle(&self) -> bool {
        self.neighbours.is_empty() && self.queue.is_empty()
    }

    fn close(&mut self, peer: Peer) {
        self.neighbours.remove(&peer);
        self.deadline = self.deadline.filter(|_| !self.neighbours.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_has_a_witness_and_an_activation_has_none() {
        let message =
            |kind, chunk| ControlMessage { chunk, bitmap: RankSet::all(1), ..ControlMessage::new(kind, 0, 0) };
        assert_eq!(message(Kind::Probe, 1).witness(), Some(CHUNK_RANKS));
        assert_eq!(message(Kind::Activate, 1 << 16).witness(), None);
    }
}
