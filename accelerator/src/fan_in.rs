//! Fan-in: the children's requests are combined into one upward, and its response is repeated to them.
//!
//! Segment `s` uses slot `s % window`. A child sends a slot's next segment only when it has the result of the last, so
//! once every child has, that result can be overwritten. Until then the slot holds both.

use std::sync::Arc;

use genz_fabric::Time;
use genz_fabric::group::{Patience, Peer, RankSet, Segments};
use genz_reduce::{Flags, Reduction};
use genz_wire::ack::reason;
use genz_wire::collective::{Collective, DataType, Descriptor, Head, Op};

use crate::cells::{CELLS_AHEAD, Cell, Cells, bytes};
use crate::lane::{Arrival, Stream};
use crate::outbox::Audience;
use crate::seat::Seat;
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
    /// Slots that are gathering or have been sent up.
    busy: u32,
    sent_up: u32,
    finished: u32,
    patience: Patience,
}

#[derive(Clone, Copy)]
struct Combiner {
    elements: (Option<DataType>, Option<Op>),
    /// Without one, at most one child brings data, which is passed on as it is.
    reduction: Option<Reduction>,
    ordered: bool,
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
    /// The children's counts and flags so far.
    responders: u32,
    ch: bool,
    flags: Flags,
    seen: RankSet,
    arrived: u32,
    /// The length of the children's payloads, once one has brought any.
    len: u16,
    sum: Option<Cell>,
    /// Children before this position are in `sum`. Later ones are parked.
    folded: u32,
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
        if self.busy > 0 {
            for (work, memory) in self.work.iter_mut().zip(&self.memory).filter(|(work, _)| work.stage != Stage::Free) {
                for child in work.seen.iter() {
                    shared.outbox.acknowledge(seat, Peer::Child(child), &memory.first, reason::PKT_EXE_ABORT);
                }
                *work = Work::default();
            }
            self.parked = Parked::default();
        }
        (self.busy, self.sent_up, self.patience) = (0, 0, Patience::default());
    }

    /// Whether every segment of a collective's last phase has its result.
    pub fn is_complete(&self) -> bool {
        self.descriptor.is_some_and(|descriptor| descriptor.last && self.finished >= descriptor.segments)
    }

    pub fn is_idle(&self) -> bool {
        self.busy == 0
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.patience.deadline()
    }

    /// Whether a slot in use waits for `peer`.
    pub fn awaits(&self, peer: Peer) -> bool {
        let Peer::Child(child) = peer else { return self.sent_up > 0 };
        let lacks = |work: &Work| work.stage == Stage::Gathering && !work.seen.contains(child);
        self.only.as_ref().is_none_or(|only| only.contains(child)) && self.work.iter().any(lacks)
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
        work.is_some_and(|work| work.stage != Stage::Free && work.segment == segment && work.seen.contains(child))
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
            .filter(|later| later.folded == child)
            .and_then(|later| later.sum.as_ref())
            .inspect(|sum| sum.prefetch());
        if self.work.get(index).is_none_or(|work| work.stage == Stage::Free) {
            self.open(index, head);
        }
        let (work, len) = (&mut self.work[index], payload.len() as u16);
        if work.segment != head.segment || !(len == 0 || work.len == 0 || work.len == len) {
            return false;
        }
        if !work.seen.insert(child) {
            shared.counters.duplicates += 1;
            if shared.defect == Some(Defect::NoDuplicateCheck) && work.stage == Stage::Gathering {
                work.fold(combiner, payload, cells);
            }
            return false;
        }
        (work.arrived, work.len) = (work.arrived + 1, work.len.max(len));
        work.responders = work.responders.saturating_add(head.responders);
        work.ch |= head.ch;
        work.flags |= Flags { overflow: head.overflow, invalid: head.invalid };
        if head.segment == 0 && self.descriptor.is_none() {
            self.descriptor = packet.descriptor();
        }
        let sits_out = |child: u32| self.only.as_ref().is_some_and(|only| !only.contains(child));
        while work.folded < child && sits_out(work.folded) {
            work.folded += 1;
        }
        if !combiner.ordered {
            work.fold(combiner, payload, cells);
        } else if child > work.folded {
            *self.parked.place(child, index) = cells.copy(payload);
        } else {
            work.fold(combiner, payload, cells);
            work.folded += 1;
            while (work.folded as usize) < self.parked.0.len()
                && (work.seen.contains(work.folded) || sits_out(work.folded))
            {
                let parked = self.parked.take(work.folded, index);
                work.fold(combiner, bytes(&parked), cells);
                cells.free(parked);
                work.folded += 1;
            }
        }
        work.arrived == self.expected
    }

    fn open(&mut self, index: usize, first: &Head) {
        if index >= self.work.len() {
            self.work.resize_with(index + 1, Work::default);
            self.memory.resize_with(index + 1, Memory::default);
        }
        let mut seen = std::mem::take(&mut self.work[index].seen);
        seen.clear();
        self.work[index] = Work { stage: Stage::Gathering, segment: first.segment, seen, ..Work::default() };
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
            self.patience.arm(now, &seat.plan.timers);
            self.send_up(seat, index, shared);
        }
    }

    /// The request that stands for all the children's.
    fn combined(&self, index: usize) -> Head {
        let Work { responders, ch, flags: Flags { overflow, invalid }, .. } = self.work[index];
        Head { responders, ch, overflow, invalid, ..self.memory[index].first }
    }

    /// Takes the parent's response, or its reply to a poll.
    #[inline]
    pub fn response(&mut self, now: Time, seat: &Seat, packet: &Collective<'_>, shared: &mut Shared) {
        if packet.head.poll {
            for segment in Segments::named(&packet.head, packet.payload) {
                if let Some(index) = self.awaited(seat, segment) {
                    shared.counters.retransmissions += 1;
                    self.patience.progress(now, &seat.plan.timers, true);
                    self.send_up(seat, index, shared);
                }
            }
        } else if let Some(index) = self.awaited(seat, packet.head.segment) {
            self.sent_up -= 1;
            self.patience.progress(now, &seat.plan.timers, self.sent_up > 0);
            shared.outbox.cells.free(self.work[index].sum.take());
            let result = shared.outbox.cells.copy(packet.payload);
            self.finish(seat, index, packet.head, result, shared);
        } else {
            shared.counters.duplicates += 1;
        }
    }

    pub fn handle_timeout(&mut self, now: Time, seat: &Seat, shared: &mut Shared) {
        if !self.patience.expired(now, &seat.plan.timers) {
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

impl Combiner {
    fn of(head: &Head, defect: Option<Defect>) -> Self {
        let reduction =
            head.data_type.zip(head.op).and_then(|(data_type, op)| Reduction::new(data_type, op, None).ok());
        let ordered =
            reduction.is_some_and(|reduction| reduction.order_matters()) && defect != Some(Defect::FloatsOnArrival);
        Self { elements: (head.data_type, head.op), reduction, ordered }
    }

    #[inline]
    fn accepts(&self, head: &Head, payload: &[u8]) -> bool {
        self.elements == (head.data_type, head.op)
            && (self.reduction.is_some() || head.op.is_none() || payload.is_empty())
    }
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
        match (&mut self.sum, &combiner.reduction) {
            (None, _) => self.sum = cells.copy(payload),
            (Some(sum), Some(reduction)) if !payload.is_empty() => self.flags |= reduction.combine(sum, payload),
            _ => {}
        }
    }
}
