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

use crate::lane::Stream;
use crate::outbox::{Audience, Cell, Cells, Seat, bytes};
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
    slots: Vec<Slot>,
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
struct Slot {
    work: Work,
    result: Option<Finished>,
}

#[derive(Default)]
struct Work {
    stage: Stage,
    /// The request that will go up: its count and flags grow as children arrive.
    head: Head,
    seen: RankSet,
    arrived: u32,
    /// The length of the children's payloads, once one has brought any.
    len: usize,
    sum: Option<Cell>,
    /// Children before this position are in `sum`. Later ones wait in `parked`.
    folded: u32,
    parked: Vec<Option<Cell>>,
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
        *self = Self { stream, only, expected, slots: std::mem::take(&mut self.slots), ..Self::default() };
    }

    /// Frees the slots in use, and tells each child that waits on one.
    pub fn abandon(&mut self, seat: &Seat, shared: &mut Shared) {
        if self.busy > 0 {
            for work in self.slots.iter_mut().map(|slot| &mut slot.work).filter(|work| work.stage != Stage::Free) {
                for child in work.seen.iter() {
                    shared.outbox.acknowledge(seat, Peer::Child(child), &work.head, reason::PKT_EXE_ABORT);
                }
                *work = Work::default();
            }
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
        let lacks = |slot: &Slot| slot.work.stage == Stage::Gathering && !slot.work.seen.contains(child);
        self.only.as_ref().is_none_or(|only| only.contains(child)) && self.slots.iter().any(lacks)
    }

    /// Answers a request from memory if its slot has finished it or gone past it, and says whether that was so.
    #[inline]
    pub fn repeat(&self, seat: &Seat, child: u32, stream: Stream, head: &Head, shared: &mut Shared) -> bool {
        let slot = self.slots.get((head.segment % seat.plan.window) as usize);
        let Some(result) = slot.and_then(|slot| slot.result.as_ref()) else { return false };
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
        let work = self.slots.get((segment % seat.plan.window) as usize).map(|slot| &slot.work);
        work.is_some_and(|work| work.stage != Stage::Free && work.head.segment == segment && work.seen.contains(child))
    }

    /// Takes a child's request. One that does not fit the others' is left out; the first segments show the mismatch.
    #[inline]
    pub fn request(&mut self, now: Time, seat: &Seat, child: u32, packet: &Collective<'_>, shared: &mut Shared) {
        let (head, payload) = (&packet.head, packet.payload);
        let combiner = self.combiner.get_or_insert_with(|| Combiner::of(head, shared.defect));
        let takes_part = |child: u32| self.only.as_ref().is_none_or(|only| only.contains(child));
        if !takes_part(child) || !combiner.accepts(head, payload) {
            return;
        }
        let index = (head.segment % seat.plan.window) as usize;
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, Slot::default);
        }
        let work = &mut self.slots[index].work;
        if work.stage == Stage::Free {
            work.open(head);
            self.busy += 1;
        }
        if work.head.segment != head.segment || !(payload.is_empty() || work.len == 0 || work.len == payload.len()) {
            return;
        }
        if !work.seen.insert(child) {
            shared.counters.duplicates += 1;
            if shared.defect == Some(Defect::NoDuplicateCheck) && work.stage == Stage::Gathering {
                work.fold(combiner, payload, &mut shared.outbox.cells);
            }
            return;
        }
        work.add(combiner, child, packet, takes_part, &mut shared.outbox.cells);
        if head.segment == 0 && self.descriptor.is_none() {
            self.descriptor = packet.descriptor();
        }
        if work.arrived < self.expected {
            return;
        }
        if seat.is_top() {
            let (head, sum) = (Head { response: true, ..work.head }, work.sum.take());
            self.finish(seat, index, head, sum, shared);
        } else {
            work.stage = Stage::SentUp;
            self.sent_up += 1;
            self.patience.arm(now, &seat.plan.timers);
            self.send_up(seat, index, shared);
        }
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
            shared.outbox.cells.free(self.slots[index].work.sum.take());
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
        let sent = || self.slots.iter().map(|slot| &slot.work).filter(|work| work.stage == Stage::SentUp);
        let segments: Vec<u32> = sent().map(|work| work.head.segment).collect();
        if let Some((work, segments)) = sent().next().zip(Segments::of(&segments)) {
            shared.counters.polls += 1;
            shared.outbox.poll(seat, Peer::Parent, &work.head, &segments);
        }
    }

    fn awaited(&self, seat: &Seat, segment: u32) -> Option<usize> {
        let index = (segment % seat.plan.window) as usize;
        let work = &self.slots.get(index)?.work;
        (work.stage == Stage::SentUp && work.head.segment == segment).then_some(index)
    }

    fn send_up(&self, seat: &Seat, index: usize, shared: &mut Shared) {
        let work = &self.slots[index].work;
        let letter =
            shared.outbox.letter(work.head, self.descriptor.filter(|_| work.head.segment == 0), bytes(&work.sum));
        shared.outbox.send(seat, letter, Audience::One(Peer::Parent));
    }

    fn finish(&mut self, seat: &Seat, index: usize, head: Head, payload: Option<Cell>, shared: &mut Shared) {
        let letter = shared.outbox.letter(head, None, bytes(&payload));
        shared.outbox.send(
            seat,
            letter,
            Audience::Children { only: self.only.clone(), data_for: data_for(seat, &head) },
        );
        let slot = &mut self.slots[index];
        slot.work.stage = Stage::Free;
        let old = slot.result.replace(Finished { stream: self.stream, head, payload });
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

impl Work {
    #[inline]
    fn open(&mut self, first: &Head) {
        self.head = Head { responders: 0, ..*first };
        self.seen.clear();
        (self.stage, self.arrived, self.len, self.folded) = (Stage::Gathering, 0, 0, 0);
    }

    #[inline]
    fn add(
        &mut self,
        combiner: &Combiner,
        child: u32,
        packet: &Collective<'_>,
        takes_part: impl Fn(u32) -> bool,
        cells: &mut Cells,
    ) {
        self.arrived += 1;
        self.len = self.len.max(packet.payload.len());
        self.head.responders += packet.head.responders;
        self.head.ch |= packet.head.ch;
        self.flag(Flags { overflow: packet.head.overflow, invalid: packet.head.invalid });
        if !combiner.ordered {
            return self.fold(combiner, packet.payload, cells);
        }
        while self.folded < child && !takes_part(self.folded) {
            self.folded += 1;
        }
        if child > self.folded {
            if child as usize >= self.parked.len() {
                self.parked.resize_with(child as usize + 1, || None);
            }
            self.parked[child as usize] = cells.copy(packet.payload);
            return;
        }
        self.fold(combiner, packet.payload, cells);
        self.folded += 1;
        while (self.folded as usize) < self.parked.len()
            && (self.seen.contains(self.folded) || !takes_part(self.folded))
        {
            let parked = self.parked[self.folded as usize].take();
            self.fold(combiner, bytes(&parked), cells);
            cells.free(parked);
            self.folded += 1;
        }
    }

    #[inline]
    fn fold(&mut self, combiner: &Combiner, payload: &[u8], cells: &mut Cells) {
        match (&mut self.sum, &combiner.reduction) {
            (None, _) => self.sum = cells.copy(payload),
            (Some(sum), Some(reduction)) if !payload.is_empty() => {
                let flags = reduction.combine(sum, payload);
                self.flag(flags);
            }
            _ => {}
        }
    }

    #[inline]
    fn flag(&mut self, flags: Flags) {
        self.head.overflow |= flags.overflow;
        self.head.invalid |= flags.invalid;
    }
}
