//! Fan-in: the children's requests are combined into one upward, and its response is repeated to them.
//!
//! P7: a child sends a slot's next segment only when it has the result of the last, so once every child has, that
//! result can be overwritten. Until then the slot holds both.

use std::mem::take;
use std::sync::Arc;

use genz_collective::{Peer, PollTimer, RankSet, Segments};
use genz_fabric::Time;
use genz_reduce::Flags;
use genz_wire::ack::reason;
use genz_wire::collective::{Collective, Descriptor, Head};
use genz_wire::train::Train;
use genz_wire::{Header, MAX_PAYLOAD};

use crate::combine::{Combiner, Contributions, ReorderBuffer};
use crate::env::GroupEnv;
use crate::payload::{BufferPool, PREFETCH_DISTANCE, Payload};
use crate::train_slot::TrainSlot;
use crate::tree::TreePosition;
use crate::tx_queue::Recipients;

#[derive(Default)]
pub struct FanIn {
    stream: StreamId,
    /// The children that take part, where that is not all of them.
    only: Option<Arc<RankSet>>,
    expected: u32,
    /// From the first request, like the descriptor from the first segment.
    combiner: Option<Combiner>,
    descriptor: Option<Descriptor>,
    /// A slot's two halves are kept apart, since most requests touch only the first.
    slots: Vec<Slot>,
    replay: Vec<SlotReplay>,
    early: ReorderBuffer,
    /// Its segments' slots count as free until they take over from it.
    train_slot: Option<Box<TrainSlot>>,
    /// Slots that are gathering or have been sent up.
    busy: u32,
    sent_up: u32,
    finished: u32,
    poll_timer: PollTimer,
}

/// One phase of one collective. Later streams compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub collective: u64,
    pub phase: u16,
}

/// A train of one stream, from a neighbour that has been admitted.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub peer: Peer,
    pub stream: StreamId,
    pub first: &'a Collective<'a>,
    pub train: Train<'a>,
}

#[derive(Default)]
struct Slot {
    state: SlotState,
    segment: u32,
    contributions: Contributions,
    /// The length of the children's payloads, once one has brought any.
    len: u16,
    sum: Payload,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum SlotState {
    #[default]
    Free,
    Gathering,
    SentUp,
}

/// What a slot needs to send its request or its last result again.
#[derive(Default)]
struct SlotReplay {
    /// The first request for the segment that is being worked on.
    first: Head,
    result: Option<CachedResult>,
}

struct CachedResult {
    stream: StreamId,
    head: Head,
    payload: Payload,
}

impl FanIn {
    /// Turns to another stream. Results stay, for children that have yet to get them.
    pub fn begin(&mut self, stream: StreamId, only: Option<Arc<RankSet>>, env: &mut GroupEnv) {
        self.abandon(env);
        let expected = only.as_ref().map_or(env.tree.children(), |only| only.len());
        let Self { slots, replay, early, .. } = take(self);
        let poll_timer = PollTimer::patient(env.tree.vertex);
        *self = Self { stream, only, expected, slots, replay, early, poll_timer, ..Self::default() };
    }

    /// Frees the slots in use, and tells each child that waits on one (P9).
    pub fn abandon(&mut self, env: &mut GroupEnv) {
        self.split_train_slot(env);
        debug_assert_eq!(self.busy as usize, self.slots.iter().filter(|slot| !slot.is_free()).count(), "busy slots");
        if self.busy > 0 {
            for (slot, replay) in self.slots.iter_mut().zip(&self.replay).filter(|(slot, _)| !slot.is_free()) {
                for child in take(slot).contributions.seen.iter() {
                    env.acknowledge(Peer::Child(child), &replay.first, reason::PKT_EXE_ABORT);
                }
            }
            self.early = ReorderBuffer::default();
        }
        (self.busy, self.sent_up, self.poll_timer) = (0, 0, PollTimer::default());
    }

    /// Whether every segment of a collective's last phase has its result.
    pub fn is_complete(&self) -> bool {
        self.descriptor.is_some_and(|descriptor| descriptor.last && self.finished >= descriptor.segments)
    }

    pub fn slots_in_use(&self) -> u32 {
        self.busy + self.train_slot.as_ref().map_or(0, |slot| slot.count())
    }

    pub fn is_idle(&self) -> bool {
        self.busy == 0 && self.train_slot.is_none()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.poll_timer.deadline()
    }

    /// Whether a slot in use waits for `peer`.
    pub fn awaits(&self, peer: Peer) -> bool {
        let Peer::Child(child) = peer else { return self.sent_up > 0 };
        let slots = self.slots.iter().filter(|slot| slot.state == SlotState::Gathering).map(|slot| &slot.contributions);
        let mut open = slots.chain(self.train_slot.iter().map(|slot| &slot.contributions));
        self.takes_part(child) && open.any(|contributions| !contributions.seen.contains(child))
    }

    /// Whether a child's request is here and will be answered.
    pub fn holds(&self, tree: &TreePosition, child: u32, segment: u32) -> bool {
        self.open_slot(tree.slot_of(segment), segment).is_some_and(|slot| slot.contributions.seen.contains(child))
            || self.train_slot.as_ref().is_some_and(|slot| slot.holds(child, segment))
    }

    /// Takes a child's train of requests, which may be of an earlier stream.
    #[inline]
    pub fn handle_requests(&mut self, arrival: Arrival<'_>, child: u32, is_current: bool, env: &mut GroupEnv) {
        let Arrival { stream, first, train, .. } = arrival;
        let combiner = is_current
            .then(|| *self.combiner.get_or_insert_with(|| Combiner::of(&first.head)))
            // One that does not fit the others' is left out; the first segments show the mismatch (P15).
            .filter(|combiner| self.takes_part(child) && combiner.accepts(&first.head, first.payload));
        if (train.run().count() > 1 || self.train_slot.is_some()) && self.add_train(arrival, child, combiner, env) {
            return;
        }
        let (window, mut index) = (env.tree.plan.window as usize, env.tree.slot_of(first.head.segment));
        train.for_each(first, |packet| {
            let is_awaited = combiner.is_some() && self.open_slot(index, packet.head.segment).is_some();
            if (is_awaited || !self.answer_repeat(child, index, (stream, packet.head.segment), env))
                && let Some(combiner) = &combiner
                && self.add(combiner, child, index, packet, env)
            {
                let sum = take(&mut self.slots[index].sum);
                self.pass_on(index, sum, env);
            }
            index = if index + 1 == window { 0 } else { index + 1 };
        });
    }

    /// Takes the parent's responses, or its replies to a poll.
    #[inline]
    pub fn handle_responses(&mut self, Arrival { first, train, .. }: Arrival<'_>, env: &mut GroupEnv) {
        let (head, count, tree) = (first.head, train.run().count() as u32, env.tree);
        if count > 1 && !head.poll && (0..count).all(|ahead| self.awaited(tree, head.segment + ahead).is_some()) {
            let results = Payload::shared(env.pool.copy_train(train.payloads()));
            return self.take_results(head, results, env);
        }
        train.for_each(first, |packet| {
            if head.poll {
                Segments::named(&packet.head, packet.payload).for_each(|segment| self.resend(segment, env));
            } else if self.awaited(tree, packet.head.segment).is_some() {
                self.take_results(packet.head, env.pool.copy(packet.payload), env);
            } else {
                env.counters.duplicates += 1;
            }
        });
    }

    /// P10: the timer only polls.
    pub fn handle_timeout(&mut self, env: &mut GroupEnv) {
        if self.poll_timer.expired(env.now, &env.tree.plan.timers) {
            let sent = || (0..self.slots.len()).filter(|&index| self.slots[index].state == SlotState::SentUp);
            let segments: Vec<u32> = sent().map(|index| self.slots[index].segment).collect();
            debug_assert!(!segments.is_empty(), "the poll timer runs only while a request is unanswered");
            if let Some((index, segments)) = sent().next().zip(Segments::of(&segments)) {
                env.poll(Peer::Parent, &self.combined(index), &segments);
            }
        }
    }

    #[inline]
    fn takes_part(&self, child: u32) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(child))
    }

    /// The slot at `index`, if it is in use for `segment`.
    #[inline]
    fn open_slot(&self, index: usize, segment: u32) -> Option<&Slot> {
        self.slots.get(index).filter(|slot| !slot.is_free() && slot.segment == segment)
    }

    /// The index of a segment's slot, if that waits for the parent.
    fn awaited(&self, tree: &TreePosition, segment: u32) -> Option<usize> {
        let index = tree.slot_of(segment);
        self.open_slot(index, segment).filter(|slot| slot.state == SlotState::SentUp).map(|_| index)
    }

    /// A slot's last result, if that is of this segment or a later one.
    fn result_since(&self, index: usize, segment: (StreamId, u32)) -> Option<&CachedResult> {
        self.replay.get(index)?.result.as_ref().filter(|result| (result.stream, result.head.segment) >= segment)
    }

    /// P5: answers a request from memory if its slot has finished it or gone past it, and says whether that was so.
    fn answer_repeat(&self, child: u32, index: usize, segment: (StreamId, u32), env: &mut GroupEnv) -> bool {
        let Some(CachedResult { stream, head, payload }) = self.result_since(index, segment) else { return false };
        if (*stream, head.segment) == segment {
            let with_data = env.tree.data_for(head).is_none_or(|peer| peer == Peer::Child(child));
            let bytes = if with_data { payload.bytes() } else { &[] };
            env.send_copy(Recipients::One(Peer::Child(child)), *head, None, bytes);
        }
        env.counters.duplicates += 1;
        true
    }

    /// Puts a child's request into its slot, and says whether it was the last to be awaited there.
    #[inline]
    fn add(&mut self, combiner: &Combiner, child: u32, index: usize, packet: &Collective, env: &mut GroupEnv) -> bool {
        let (head, payload) = (&packet.head, packet.payload);
        let later = self.slots.get(index + PREFETCH_DISTANCE);
        later.filter(|later| later.contributions.turn == child).inspect(|later| later.sum.prefetch());
        if self.slots.get(index).is_none_or(Slot::is_free) {
            self.open(index, head);
        }
        let (slot, len) = (&mut self.slots[index], payload.len() as u16);
        // The child has overrun its window (P3), or its vector has another length than the others'.
        if slot.segment != head.segment || !(len == 0 || slot.len == 0 || slot.len == len) {
            return false;
        }
        if !slot.contributions.add(child, head) {
            env.counters.duplicates += 1;
            return false;
        }
        debug_assert_eq!(slot.state, SlotState::Gathering, "a slot that was sent up has every child");
        slot.len = slot.len.max(len);
        if head.segment == 0 && self.descriptor.is_none() {
            self.descriptor = packet.descriptor();
        }
        let only = self.only.as_deref();
        if combiner.ordered && !env.pool.is_timing_only && slot.contributions.is_early(only) {
            self.early.put(child, index, env.pool.copy(payload));
            return false;
        }
        slot.fold(combiner, payload, env.pool);
        while let Some(due) = slot.contributions.next_due(only) {
            let early = self.early.take(due, index);
            slot.fold(combiner, early.bytes(), env.pool);
            env.pool.free(early);
        }
        slot.contributions.arrived == self.expected
    }

    fn open(&mut self, index: usize, first: &Head) -> &mut Slot {
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, Slot::default);
            self.replay.resize_with(index + 1, SlotReplay::default);
        }
        let slot = &mut self.slots[index];
        debug_assert!(slot.is_free(), "P7: a slot gathers one segment at a time");
        let contributions = take(&mut slot.contributions).emptied();
        *slot = Slot { state: SlotState::Gathering, segment: first.segment, contributions, ..Slot::default() };
        self.replay[index].first = *first;
        self.busy += 1;
        slot
    }

    /// Gives a train to the train slot, or starts one with it. Otherwise leaves its slots up to date, and says so.
    fn add_train(&mut self, arrival: Arrival<'_>, child: u32, combiner: Option<Combiner>, env: &mut GroupEnv) -> bool {
        let (head, count, tree) = (&arrival.first.head, arrival.train.run().count() as u32, env.tree);
        let is_ready_for = |segment| {
            let index = tree.slot_of(segment);
            self.slots.get(index).is_none_or(Slot::is_free)
                && self.result_since(index, (self.stream, segment)).is_none()
        };
        let fits = match &self.train_slot {
            Some(slot) => slot.awaits(child, head.segment, count),
            None => count <= tree.plan.window && (0..count).all(|ahead| is_ready_for(head.segment + ahead)),
        };
        let Some(combiner) = combiner.filter(|_| fits) else {
            if self.train_slot.as_ref().is_some_and(|slot| slot.overlaps(head.segment, count, tree.plan.window)) {
                self.split_train_slot(env);
            }
            return false;
        };
        let slot = self.train_slot.get_or_insert_with(|| Box::new(TrainSlot::new(*head, count, combiner)));
        slot.add(child, head, arrival.train, self.only.as_deref(), env.pool);
        if let Some(slot) = self.train_slot.take_if(|slot| slot.contributions.arrived == self.expected) {
            debug_assert!(slot.early.is_empty(), "P6: once every child has come, each has had its turn");
            env.counters.trains_combined += 1;
            (0..count).for_each(|ahead| _ = self.open_for_train(&slot, ahead, tree));
            let (sums, mut done) = (Payload::shared(slot.sums), 0);
            // The packets of a train have the same flags.
            for len in slot.flags.chunk_by(Flags::eq).map(|alike| alike.len() as u32) {
                self.pass_on(tree.slot_of(head.segment + done), env.pool.slice(&sums, done..done + len), env);
                done += len;
            }
        }
        true
    }

    /// Puts what the train slot holds, if there is one, into its segments' slots.
    fn split_train_slot(&mut self, env: &mut GroupEnv) {
        let Some(slot) = self.train_slot.take() else { return };
        for ahead in 0..slot.count() as usize {
            let index = self.open_for_train(&slot, ahead as u32, env.tree);
            self.slots[index].sum = slot.sums.get(ahead).map_or(Payload::Empty, |sum| env.pool.copy(&sum.0));
            for (child, blocks) in &slot.early {
                self.early.put(*child, index, env.pool.copy(&blocks[ahead].0));
            }
        }
        slot.early.into_iter().map(|(_, blocks)| blocks).chain([slot.sums]).for_each(|old| env.pool.free_train(old));
    }

    /// Opens the slot of one of a train slot's segments with its contributions, and gives its index.
    fn open_for_train(&mut self, train_slot: &TrainSlot, ahead: u32, tree: &TreePosition) -> usize {
        let head = Head { segment: train_slot.first.segment + ahead, ..train_slot.first };
        let index = tree.slot_of(head.segment);
        let slot = self.open(index, &head);
        (slot.contributions, slot.len) = (train_slot.contributions.clone(), MAX_PAYLOAD as u16);
        slot.contributions.flags |= train_slot.flags[ahead as usize];
        index
    }

    /// Sends the sums of the complete slots from `index` on upward or, at the tree root, back down.
    fn pass_on(&mut self, index: usize, sums: Payload, env: &mut GroupEnv) {
        let head = self.combined(index);
        if env.tree.is_root() {
            return self.finish(Head { response: true, ..head }, sums, env);
        }
        for ahead in 0..sums.count() {
            let slot = &mut self.slots[env.tree.slot_of(head.segment + ahead)];
            (slot.state, slot.sum) = (SlotState::SentUp, env.pool.slice(&sums, ahead..ahead + 1));
        }
        self.sent_up += sums.count();
        self.poll_timer.arm(env.now, &env.tree.plan.timers);
        self.send_up(head, sums, env);
    }

    /// P10: sends a request again that the parent lacks, unless its result has come meanwhile.
    fn resend(&mut self, segment: u32, env: &mut GroupEnv) {
        if let Some(index) = self.awaited(env.tree, segment) {
            env.counters.retransmissions += 1;
            self.poll_timer.activity(env.now, &env.tree.plan.timers);
            self.send_up(self.combined(index), env.pool.slice(&self.slots[index].sum, 0..1), env);
        }
    }

    /// The request that stands for all the children's.
    fn combined(&self, index: usize) -> Head {
        let Contributions { responders, ch, ecn, flags: Flags { overflow, invalid }, .. } =
            self.slots[index].contributions;
        let first = self.replay[index].first;
        Head { header: Header { ecn, ..first.header }, responders, ch, overflow, invalid, ..first }
    }

    fn send_up(&self, head: Head, sums: Payload, env: &mut GroupEnv) {
        env.send(Recipients::One(Peer::Parent), head, self.descriptor.filter(|_| head.segment == 0), sums);
    }

    /// Takes the parent's results for slots that await them.
    fn take_results(&mut self, head: Head, results: Payload, env: &mut GroupEnv) {
        // P10: results keep their order, so there is no need to wait for the timer to ask about a gap.
        let overtaken = (0..head.segment).rev().take_while(|&segment| self.awaited(env.tree, segment).is_some());
        if let Some(segments) = Segments::of(&Vec::from_iter(overtaken)) {
            env.poll(Peer::Parent, &self.combined(env.tree.slot_of(segments.first)), &segments);
        }
        self.sent_up -= results.count();
        self.poll_timer.progress(env.now, &env.tree.plan.timers, self.sent_up > 0);
        self.finish(head, results, env);
    }

    /// Sends the children results at once (P12), from the segment of `head` on. Their slots are freed, and keep them.
    fn finish(&mut self, head: Head, results: Payload, env: &mut GroupEnv) {
        for ahead in 0..results.count() {
            let head = Head { segment: head.segment + ahead, ..head };
            let index = env.tree.slot_of(head.segment);
            let slot = &mut self.slots[index];
            debug_assert_eq!(slot.contributions.arrived, self.expected, "a result counts every child");
            debug_assert!(!slot.is_free() && slot.segment == head.segment, "a result has an open slot");
            slot.state = SlotState::Free;
            env.pool.free(take(&mut slot.sum));
            let result =
                CachedResult { stream: self.stream, head, payload: env.pool.slice(&results, ahead..ahead + 1) };
            env.pool.free(self.replay[index].result.replace(result).map_or(Payload::Empty, |old| old.payload));
        }
        self.busy -= results.count();
        self.finished += results.count();
        let to = Recipients::Children { only: self.only.clone(), data_for: env.tree.data_for(&head) };
        env.send(to, head, None, results);
    }
}

impl Slot {
    #[inline]
    fn is_free(&self) -> bool {
        self.state == SlotState::Free
    }

    #[inline(always)]
    fn fold(&mut self, combiner: &Combiner, payload: &[u8], pool: &mut BufferPool) {
        debug_assert!(!matches!(self.sum, Payload::Shared(..)), "only finished sums are shared");
        match &mut self.sum {
            Payload::Single(sum, len) => {
                self.contributions.flags |= combiner.combine(&mut sum.0[..(*len).into()], payload)
            }
            Payload::Absent(_) => {}
            _ => self.sum = pool.copy(payload),
        }
    }
}
