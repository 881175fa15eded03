//! Notices, and their reliable delivery to a vertex's neighbours.
//!
//! A notice is small and harmless to repeat, so it is its own poll: it is sent again until it is answered. A neighbour
//! that is being asked and stays silent for `give_up` is reported dead.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_wire::ack::reason;
use genz_wire::collective::{Cause, CauseCode, Collective, Flow, Head, Kind};

use crate::retry::acknowledge;
use crate::{CollectiveParams, GroupPlan, Peer, PollTimer, RankSet, Timers};

/// A control message between neighbours in a group's tree.
#[derive(Clone, Debug)]
pub struct Notice {
    pub kind: Kind,
    pub collective: u64,
    pub phase: u16,
    /// Which piece of a set of ranks `bitmap` is.
    pub chunk: u32,
    pub params: Option<CollectiveParams>,
    pub cause: Option<Cause>,
    pub bitmap: RankSet,
}

/// What matches a notice with its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(u8, u32, u16, u32);

#[derive(Debug, Default)]
pub struct Courier {
    /// Only neighbours that owe an answer have a line.
    lines: BTreeMap<Peer, Line>,
    queue: VecDeque<(Peer, Item)>,
    /// No line's timer is earlier.
    deadline: Option<Time>,
    pub repeats: u64,
}

#[derive(Debug)]
struct Line {
    errands: BTreeMap<Key, Errand>,
    poll_timer: PollTimer,
    silent_since: Time,
}

#[derive(Debug)]
struct Errand {
    notice: Arc<Notice>,
    queued: bool,
}

#[derive(Debug)]
enum Item {
    Request(Key),
    Response(Arc<Notice>, u32),
    NotReady(Arc<Notice>),
}

impl Notice {
    pub fn new(kind: Kind, collective: u64, phase: u16) -> Self {
        Self { kind, collective, phase, chunk: 0, params: None, cause: None, bitmap: RankSet::new() }
    }

    pub fn of(packet: &Collective<'_>, collective: u64) -> Self {
        Self {
            chunk: packet.head.segment,
            params: CollectiveParams::of(packet),
            cause: packet.cause(),
            bitmap: RankSet::from_bitmap(packet.payload),
            ..Self::new(packet.head.kind, collective, packet.head.phase)
        }
    }

    pub fn key(&self) -> Key {
        Key(self.kind.code(), self.collective as u32, self.phase, self.chunk)
    }

    /// Whether it asks after a neighbour because a collective is about to time out.
    pub fn is_last_call(&self) -> bool {
        matches!(self.kind, Kind::Ping | Kind::RollCall)
            && self.cause.is_some_and(|cause| cause.code == CauseCode::Timeout)
    }

    fn head(&self, response: bool) -> Head {
        let mut head = Head {
            response,
            kind: self.kind,
            flow: Flow::Notice,
            collective: self.collective as u32,
            phase: self.phase,
            segment: self.chunk,
            ..Head::default()
        };
        if let Some(params) = &self.params {
            params.stamp(&mut head);
        }
        head
    }

    fn encode(&self, head: &Head, space: &mut [u8]) -> usize {
        let descriptor = self.params.filter(|_| !head.response).map(|params| params.descriptor());
        head.encode(descriptor.as_ref(), self.cause.as_ref(), self.bitmap.chunk(0), space)
    }
}

impl Line {
    fn is_dead(&self, now: Time, timers: &Timers) -> bool {
        let hurried = self.errands.values().any(|errand| errand.notice.is_last_call());
        now - self.silent_since >= if hurried { timers.last_call_give_up() } else { timers.give_up }
    }
}

impl Courier {
    /// Sends `notice` until it is answered. If its like is still unanswered, their bitmaps are merged.
    pub fn send(&mut self, now: Time, timers: &Timers, peer: Peer, notice: &Arc<Notice>) {
        let line = self.lines.entry(peer).or_insert_with(|| Line {
            errands: BTreeMap::new(),
            poll_timer: PollTimer::default(),
            silent_since: now,
        });
        line.poll_timer.progress(now, timers, true);
        self.deadline = earliest(self.deadline, line.poll_timer.deadline());
        let key = notice.key();
        let errand = line.errands.entry(key).or_insert_with(|| Errand { notice: Arc::clone(notice), queued: false });
        if !Arc::ptr_eq(&errand.notice, notice) {
            Arc::make_mut(&mut errand.notice).bitmap.merge_chunk(0, notice.bitmap.chunk(0));
        }
        if !std::mem::replace(&mut errand.queued, true) {
            self.queue.push_back((peer, Item::Request(key)));
        }
    }

    /// The unanswered notice to `peer` with this key.
    pub fn unanswered(&self, peer: Peer, key: Key) -> Option<&Notice> {
        Some(&self.lines.get(&peer)?.errands.get(&key)?.notice)
    }

    pub fn respond(&mut self, peer: Peer, reply: Arc<Notice>, responders: u32) {
        self.queue.push_back((peer, Item::Response(reply, responders)));
    }

    pub fn not_ready(&mut self, peer: Peer, notice: Arc<Notice>) {
        self.queue.push_back((peer, Item::NotReady(notice)));
    }

    /// Notes a sign of life.
    pub fn heard(&mut self, now: Time, peer: Peer) {
        if let Some(line) = self.lines.get_mut(&peer) {
            line.silent_since = now;
        }
    }

    /// Takes a response, and says whether it settles a notice that was awaited.
    ///
    /// A parent's response repeats the bitmap that it answers, since more ranks may have been merged in since.
    pub fn settle(&mut self, peer: Peer, response: &Notice) -> bool {
        let Some(line) = self.lines.get_mut(&peer) else { return false };
        let Some(errand) = line.errands.get_mut(&response.key()) else { return false };
        if peer == Peer::Parent {
            let left = errand.notice.bitmap.without(&response.bitmap);
            if !left.is_empty() {
                Arc::make_mut(&mut errand.notice).bitmap = left;
                return false;
            }
        }
        line.errands.remove(&response.key());
        if line.errands.is_empty() {
            self.close(peer);
        }
        true
    }

    /// Repeats what is overdue. Gives the neighbours found dead, each with the notices that it will never answer.
    pub fn handle_timeout(&mut self, now: Time, timers: &Timers) -> Vec<(Peer, Vec<Key>)> {
        let mut dead = Vec::new();
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return dead;
        }
        self.deadline = None;
        for (&peer, line) in &mut self.lines {
            if line.poll_timer.expired(now, timers) {
                if line.is_dead(now, timers) {
                    dead.push((peer, line.errands.keys().copied().collect()));
                    continue;
                }
                for (&key, errand) in line.errands.iter_mut().filter(|(_, errand)| !errand.queued) {
                    errand.queued = true;
                    self.repeats += 1;
                    self.queue.push_back((peer, Item::Request(key)));
                }
            }
            self.deadline = earliest(self.deadline, line.poll_timer.deadline());
        }
        for (peer, _) in &dead {
            self.close(*peer);
        }
        dead
    }

    #[inline]
    pub fn poll_transmit(&mut self, plan: &GroupPlan, vertex: u32, space: &mut [u8]) -> Option<usize> {
        while let Some((peer, item)) = self.queue.pop_front() {
            let head = |notice: &Notice, response: bool| {
                let mut head = notice.head(response);
                plan.address(&mut head, vertex, peer);
                head
            };
            return Some(match item {
                Item::Request(key) => {
                    let errand = self.lines.get_mut(&peer).and_then(|line| line.errands.get_mut(&key));
                    let Some(errand) = errand else { continue };
                    errand.queued = false;
                    errand.notice.encode(&head(&errand.notice, false), space)
                }
                Item::Response(reply, responders) => reply.encode(&Head { responders, ..head(&reply, true) }, space),
                Item::NotReady(notice) => acknowledge(&head(&notice, true), reason::RESP_NOT_READY_0, space),
            });
        }
        None
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.deadline
    }

    pub fn is_idle(&self) -> bool {
        self.lines.is_empty() && self.queue.is_empty()
    }

    fn close(&mut self, peer: Peer) {
        self.lines.remove(&peer);
        self.deadline = self.deadline.filter(|_| !self.lines.is_empty());
    }
}
