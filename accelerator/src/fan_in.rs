//! Fan-in: the children's requests are combined into one upward, and its response is repeated to them.
//!
//! Segment `s` uses slot `s % window`. A child sends a slot's next segment only when it has the result of the last, so
//! once every child has, that result can be overwritten. Until then the slot holds both.

use std::sync::Arc;

use genz_collective::{Peer, PollTimer, RankSet, Segments};
use genz_fabric::Time;
use genz_reduce::Flags;
use genz_wire::MAX_PAYLOAD;
use genz_wire::ack::reason;
use genz_wire::collective::{Collective, Descriptor, Head};

use crate::cells::{CELLS_AHEAD, Cell, Cells, bytes};
use crate::convoy::Convoy;
use crate::lane::{Arrival, Stream};
use crate::outbox::Audience;
use crate::seat::Seat;
use crate::tally::{Combiner, Tally};
use crate::{Defect, Shared};

#[derive(Default)]
pub struct FanIn {
    stream: Stream,
    /// The children that take part, where that is not all of them.
    only: Option<Arc<RankSet>>,
    expected: u32,
    /// From the first request, like the descriptor from the first segment.
    combiner: Option<Combiner>,
    descriptor: Option<Descriptor>,
    /// A slot's two halves are kept apart, since most requests touch only the first.
    work: Vec<Work>,
    memory: Vec<Memory>,
    parked: Parked,
    /// Its slots count as free until it is broken up.
    convoy: Option<Box<Convoy>>,
    /// Slots that are gathering or have been sent up.
    busy: u32,
    sent_up: u32,
    finished: u32,
    poll_timer: PollTimer,
}

#[derive(Default)]
struct Memory {
    /// The first request for the segment that is being worked on.
    first: Head,
    result: Option<Finished>,
}

/// Payloads that came ahead of their turn to be combined, by child and then by slot.
#[derive(Default)]
struct Parked(Vec<Vec<Option<Cell>>>);

#[derive(Default)]
struct Work {
    stage: Stage,
    segment: u32,
    tally: Tally,
    /// The length of the children's payloads, once one has brought any.
    len: u16,
    sum: Option<Cell>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Free,
    Gathering,
    SentUp,
}

struct Finished {
    stream: Stream,
    head: Head,
    payload: Option<Cell>,
}

impl FanIn {
    /// Turns to another stream. Results stay, for children that have yet to get them.
    pub fn begin(&mut self, seat: &Seat, stream: Stream, only: Option<Arc<RankSet>>, shared: &mut Shared) {
        self.abandon(seat, shared);
        let expected = only.as_ref().map_or(seat.children(), |only| only.len());
        let Self { work, memory, parked, .. } = std::mem::take(self);
        *self = Self { stream, only, expected, work, memory, parked, ..Self::default() };
    }

    /// Frees the slots in use, and tells each child that waits on one.
    pub fn abandon(&mut self, seat: &Seat, shared: &mut Shared) {
        self.break_up(seat, &mut shared.outbox.cells);
        if self.busy > 0 {
            for (work, memory) in self.work.iter_mut().zip(&self.memory).filter(|(work, _)| work.stage != Stage::Free) {
                for child in work.tally.seen.iter() {
                    shared.outbox.acknowledge(seat, Peer::Child(child), &memory.first, reason::PKT_EXE_ABORT);
                }
                *work = Work::default();
            }
            self.parked = Parked::default();
        }
        (self.busy, self.sent_up, self.poll_timer) = (0, 0, PollTimer::default());
    }

    /// Whether every segment of a collective's last phase has its result.
    pub fn is_complete(&self) -> bool {
        self.descriptor.is_some_and(|descriptor| descriptor.last && self.finished >= descriptor.segments)
    }

    pub fn is_idle(&self) -> bool {
        self.busy == 0 && self.convoy.is_none()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.poll_timer.deadline()
    }

    /// Whether a slot in use waits for `peer`.
    pub fn awaits(&self, peer: Peer) -> bool {
        let Peer::Child(child) = peer else { return self.sent_up > 0 };
        let slots = self.work.iter().filter(|work| work.stage == Stage::Gathering).map(|work| &work.tally);
        self.only.as_ref().is_none_or(|only| only.contains(child))
            && slots.chain(self.convoy.iter().map(|convoy| &convoy.tally)).any(|tally| !tally.seen.contains(child))
    }

    /// Takes a child's train of requests, which may be of an earlier stream.
    #[inline]
    pub fn requests(&mut self, arrival: Arrival<'_>, child: u32, is_current: bool, shared: &mut Shared) {
        let Arrival { now, seat, stream, first, train, .. } = arrival;
        let takes_part = self.only.as_ref().is_none_or(|only| only.contains(child));
        let combiner = is_current
            .then(|| *self.combiner.get_or_insert_with(|| Combiner::of(&first.head, shared.defect)))
            // One that does not fit the others' is left out; the first segments show the mismatch.
            .filter(|combiner| takes_part && combiner.accepts(&first.head, first.payload));
        if (train.run().count() > 1 || self.convoy.is_some()) && self.join_convoy(arrival, child, combiner, shared) {
            return;
        }
        let (window, mut index) = (seat.plan.window as usize, (first.head.segment % seat.plan.window) as usize);
        train.for_each(first, |packet| {
            let is_open = |work: &Work| work.stage != Stage::Free && work.segment == packet.head.segment;
            let is_awaited = combiner.is_some() && self.work.get(index).is_some_and(is_open);
            if (is_awaited || !self.repeat(seat, (child, index), stream, &packet.head, shared))
                && let Some(combiner) = &combiner
                && self.add(combiner, (child, index), packet, shared)
            {
                self.pass_on(now, seat, index, shared);
            }
            index = if index + 1 == window { 0 } else { index + 1 };
        });
    }

    /// Gives a train to the convoy, or starts one with it. Otherwise leaves its slots up to date, and says so.
    fn join_convoy(
        &mut self,
        arrival: Arrival<'_>,
        child: u32,
        combiner: Option<Combiner>,
        shared: &mut Shared,
    ) -> bool {
        let Arrival { now, seat, first: Collective { head, .. }, train, .. } = arrival;
        let (window, count, cells) = (seat.plan.window, train.run().count() as u32, &mut shared.outbox.cells);
        let segments = || (0..count).map(|ahead| head.segment + ahead);
        let fits = match &self.convoy {
            Some(convoy) => convoy.awaits(child, head.segment, count),
            None => count <= window && segments().all(|segment| self.is_ready_for(segment, window)),
        };
        let Some(combiner) = combiner.filter(|_| fits) else {
            if self.convoy.as_ref().is_some_and(|convoy| convoy.shares_a_slot(head.segment, count, window)) {
                self.break_up(seat, cells);
            }
            return false;
        };
        let convoy = self.convoy.get_or_insert_with(|| Box::new(Convoy::new(*head, count)));
        convoy.add(&combiner, self.only.as_deref(), (child, head, train), cells);
        if convoy.tally.arrived == self.expected {
            self.break_up(seat, cells);
            segments().for_each(|segment| self.pass_on(now, seat, (segment % window) as usize, shared));
        }
        true
    }

    /// Whether a segment's slot is free, and has yet to finish it.
    fn is_ready_for(&self, segment: u32, window: u32) -> bool {
        let index = (segment % window) as usize;
        let result = self.memory.get(index).and_then(|memory| memory.result.as_ref());
        self.work.get(index).is_none_or(|work| work.stage == Stage::Free)
            && result.is_none_or(|result| (result.stream, result.head.segment) < (self.stream, segment))
    }

    /// Puts what the convoy holds into its slots.
    fn break_up(&mut self, seat: &Seat, cells: &mut Cells) {
        let Some(convoy) = self.convoy.take() else { return };
        let Convoy { first, tally, flags, sums, parked } = *convoy;
        for (ahead, flags) in flags.into_iter().enumerate() {
            let head = Head { segment: first.segment + ahead as u32, ..first };
            let index = (head.segment % seat.plan.window) as usize;
            self.open(index, &head);
            let work = &mut self.work[index];
            (work.tally, work.len) = (tally.clone(), MAX_PAYLOAD as u16);
            work.tally.flags |= flags;
            work.sum = sums.as_ref().and_then(|sums| cells.copy(&sums[ahead].0));
            for (child, row) in &parked {
                *self.parked.place(*child, index) = cells.copy(&row[ahead].0);
            }
        }
        parked.into_iter().map(|(_, row)| row).chain(sums).for_each(|row| cells.free_row(row));
    }

    /// Answers a request from memory if its slot has finished it or gone past it, and says whether that was so.
    fn repeat(
        &self,
        seat: &Seat,
        (child, index): (u32, usize),
        stream: Stream,
        head: &Head,
        shared: &mut Shared,
    ) -> bool {
        let Some(result) = self.memory.get(index).and_then(|memory| memory.result.as_ref()) else { return false };
        let order = (result.stream, result.head.segment).cmp(&(stream, head.segment));
        if order.is_eq() {
            let with_data = data_for(seat, &result.head).is_none_or(|peer| peer == Peer::Child(child));
            let letter = shared.outbox.letter(result.head, None, if with_data { bytes(&result.payload) } else { &[] });
            shared.outbox.send(seat, letter, Audience::One(Peer::Child(child)));
        }
        shared.counters.duplicates += u64::from(order.is_ge());
        order.is_ge()
    }

    /// Whether a child's request is here and will be answered.
    pub fn holds(&self, seat: &Seat, child: u32, segment: u32) -> bool {
        let work = self.work.get((segment % seat.plan.window) as usize);
        work.is_some_and(|work| work.stage != Stage::Free && work.segment == segment && work.tally.seen.contains(child))
            || self.convoy.as_ref().is_some_and(|convoy| convoy.holds(child, segment))
    }

    /// Puts a child's request into its slot, and says whether it was the last to be awaited there.
    #[inline]
    fn add(
        &mut self,
        combiner: &Combiner,
        (child, index): (u32, usize),
        packet: &Collective<'_>,
        shared: &mut Shared,
    ) -> bool {
        let (head, payload, cells) = (&packet.head, packet.payload, &mut shared.outbox.cells);
        self.work
            .get(index + CELLS_AHEAD)
            .filter(|later| later.tally.turn == child)
            .and_then(|later| later.sum.as_ref())
            .inspect(|sum| sum.prefetch());
        if self.work.get(index).is_none_or(|work| work.stage == Stage::Free) {
            self.open(index, head);
        }
        let (work, len) = (&mut self.work[index], payload.len() as u16);
        if work.segment != head.segment || !(len == 0 || work.len == 0 || work.len == len) {
            return false;
        }
        if !work.tally.add(child, head) {
            shared.counters.duplicates += 1;
            if shared.defect == Some(Defect::NoDuplicateCheck) && work.stage == Stage::Gathering {
                work.fold(combiner, payload, cells);
            }
            return false;
        }
        work.len = work.len.max(len);
        if head.segment == 0 && self.descriptor.is_none() {
            self.descriptor = packet.descriptor();
        }
        let only = self.only.as_deref();
        if combiner.ordered && work.tally.is_early(only) {
            *self.parked.place(child, index) = cells.copy(payload);
            return false;
        }
        work.fold(combiner, payload, cells);
        while let Some(due) = work.tally.next_due(only) {
            let parked = self.parked.take(due, index);
            work.fold(combiner, bytes(&parked), cells);
            cells.free(parked);
        }
        work.tally.arrived == self.expected
    }

    fn open(&mut self, index: usize, first: &Head) {
        if index >= self.work.len() {
            self.work.resize_with(index + 1, Work::default);
            self.memory.resize_with(index + 1, Memory::default);
        }
        let tally = std::mem::take(&mut self.work[index].tally).emptied();
        self.work[index] = Work { stage: Stage::Gathering, segment: first.segment, tally, ..Work::default() };
        self.memory[index].first = *first;
        self.busy += 1;
    }

    /// Sends a segment that every child has brought upward or, at the top, back down.
    fn pass_on(&mut self, now: Time, seat: &Seat, index: usize, shared: &mut Shared) {
        if seat.is_top() {
            let (head, sum) = (Head { response: true, ..self.combined(index) }, self.work[index].sum.take());
            self.finish(seat, index, head, sum, shared);
        } else {
            self.work[index].stage = Stage::SentUp;
            self.sent_up += 1;
            self.poll_timer.arm(now, &seat.plan.timers);
            self.send_up(seat, index, shared);
        }
    }

    /// The request that stands for all the children's.
    fn combined(&self, index: usize) -> Head {
        let Tally { responders, ch, flags: Flags { overflow, invalid }, .. } = self.work[index].tally;
        Head { responders, ch, overflow, invalid, ..self.memory[index].first }
    }

    /// Takes the parent's response, or its reply to a poll.
    #[inline]
    pub fn response(&mut self, now: Time, seat: &Seat, packet: &Collective<'_>, shared: &mut Shared) {
        if packet.head.poll {
            for segment in Segments::named(&packet.head, packet.payload) {
                if let Some(index) = self.awaited(seat, segment) {
                    shared.counters.retransmissions += 1;
                    self.poll_timer.progress(now, &seat.plan.timers, true);
                    self.send_up(seat, index, shared);
                }
            }
        } else if let Some(index) = self.awaited(seat, packet.head.segment) {
            self.sent_up -= 1;
            self.poll_timer.progress(now, &seat.plan.timers, self.sent_up > 0);
            shared.outbox.cells.free(self.work[index].sum.take());
            let result = shared.outbox.cells.copy(packet.payload);
            self.finish(seat, index, packet.head, result, shared);
        } else {
            shared.counters.duplicates += 1;
        }
    }

    pub fn handle_timeout(&mut self, now: Time, seat: &Seat, shared: &mut Shared) {
        if !self.poll_timer.expired(now, &seat.plan.timers) {
            return;
        }
        let sent = || (0..self.work.len()).filter(|&index| self.work[index].stage == Stage::SentUp);
        let segments: Vec<u32> = sent().map(|index| self.work[index].segment).collect();
        if let Some((index, segments)) = sent().next().zip(Segments::of(&segments)) {
            shared.counters.polls += 1;
            shared.outbox.poll(seat, Peer::Parent, &self.combined(index), &segments);
        }
    }

    fn awaited(&self, seat: &Seat, segment: u32) -> Option<usize> {
        let index = (segment % seat.plan.window) as usize;
        let work = self.work.get(index)?;
        (work.stage == Stage::SentUp && work.segment == segment).then_some(index)
    }

    fn send_up(&self, seat: &Seat, index: usize, shared: &mut Shared) {
        let (work, head) = (&self.work[index], self.combined(index));
        let letter = shared.outbox.letter(head, self.descriptor.filter(|_| work.segment == 0), bytes(&work.sum));
        shared.outbox.send(seat, letter, Audience::One(Peer::Parent));
    }

    fn finish(&mut self, seat: &Seat, index: usize, head: Head, payload: Option<Cell>, shared: &mut Shared) {
        let letter = shared.outbox.letter(head, None, bytes(&payload));
        shared.outbox.send(
            seat,
            letter,
            Audience::Children { only: self.only.clone(), data_for: data_for(seat, &head) },
        );
        self.work[index].stage = Stage::Free;
        let old = self.memory[index].result.replace(Finished { stream: self.stream, head, payload });
        shared.outbox.cells.free(old.and_then(|old| old.payload));
        self.busy -= 1;
        self.finished += 1;
    }
}

/// The one neighbour that needs a result's data, if it is for a single rank.
fn data_for(seat: &Seat, head: &Head) -> Option<Peer> {
    head.route.map(|route| seat.towards(route.target))
}

impl Parked {
    /// Takes a payload out, and expects the next slot's to be wanted soon.
    #[inline]
    fn take(&mut self, child: u32, index: usize) -> Option<Cell> {
        let row = self.0.get_mut(child as usize)?;
        row.get(index + 1).into_iter().flatten().for_each(Cell::prefetch);
        row.get_mut(index)?.take()
    }

    #[inline]
    fn place(&mut self, child: u32, index: usize) -> &mut Option<Cell> {
        if child as usize >= self.0.len() {
            self.0.resize_with(child as usize + 1, Vec::new);
        }
        let row = &mut self.0[child as usize];
        if index >= row.len() {
            row.resize_with(index + 1, || None);
        }
        &mut row[index]
    }
}

impl Work {
    #[inline(always)]
    fn fold(&mut self, combiner: &Combiner, payload: &[u8], cells: &mut Cells) {
        match &mut self.sum {
            None => self.sum = cells.copy(payload),
            Some(sum) => self.tally.flags |= combiner.combine(sum, payload),
        }
    }
}
