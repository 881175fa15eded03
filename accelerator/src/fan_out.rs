//! Fan-out: a request from one neighbour is repeated to all the others, and their responder counts are added up.

use genz_collective::{Peer, PollTimer, RankSet, Segments};
use genz_fabric::Time;
use genz_wire::ack::reason;
use genz_wire::collective::{Collective, Descriptor, Head};

use crate::Shared;
use crate::cells::{Cell, bytes};
use crate::outbox::Audience;
use crate::seat::Seat;

#[derive(Default)]
pub struct FanOut {
    /// The neighbour on the root's side.
    source: Option<Peer>,
    descriptor: Option<Descriptor>,
    /// Segment `s` uses slot `s % window`.
    slots: Vec<Option<Slot>>,
    /// Slots that some neighbour has yet to answer.
    open: u32,
    poll_timer: PollTimer,
}

struct Slot {
    request: Head,
    payload: Option<Cell>,
    /// By position. The source counts as having answered.
    answered: RankSet,
    waiting: u32,
    responders: u32,
}

impl FanOut {
    /// Frees every slot, and tells the source of each that is unanswered.
    pub fn abandon(&mut self, seat: &Seat, shared: &mut Shared) {
        let Some(source) = self.source else { return };
        for slot in self.slots.drain(..).flatten().filter(|slot| slot.waiting > 0) {
            shared.outbox.acknowledge(seat, source, &slot.request, reason::PKT_EXE_ABORT);
        }
        *self = Self::default();
    }

    pub fn is_idle(&self) -> bool {
        self.open == 0
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.poll_timer.deadline()
    }

    /// Whether the neighbour at `position` owes a response.
    pub fn awaits(&self, position: u32) -> bool {
        self.slots.iter().flatten().any(|slot| !slot.answered.contains(position))
    }

    /// Whether a request is here and will be answered.
    pub fn holds(&self, seat: &Seat, peer: Peer, segment: u32) -> bool {
        self.source == Some(peer) && self.slot(seat, segment).is_some_and(|slot| slot.waiting > 0)
    }

    /// Takes a request. A second source means a second root, which the first segments show to be a mismatch.
    pub fn request(&mut self, now: Time, seat: &Seat, peer: Peer, packet: &Collective<'_>, shared: &mut Shared) {
        if *self.source.get_or_insert(peer) != peer {
            return;
        }
        let (request, index) = (packet.head, (packet.head.segment % seat.plan.window) as usize);
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, || None);
        }
        if let Some(slot) =
            self.slots[index].as_ref().filter(|slot| slot.request.segment >= request.segment || slot.waiting > 0)
        {
            shared.counters.duplicates += 1;
            if slot.request.segment == request.segment && slot.waiting == 0 {
                slot.answer(seat, peer, shared);
            }
            return;
        }
        self.descriptor = self.descriptor.or(packet.descriptor());
        let mut answered = self.slots[index].take().map(|old| old.answered).unwrap_or_default();
        answered.clear();
        answered.insert(seat.position(peer));
        let mut slot = Slot { request, payload: None, answered, waiting: seat.neighbours() - 1, responders: 0 };
        if slot.waiting == 0 {
            slot.answer(seat, peer, shared);
        } else {
            slot.payload = shared.outbox.cells.copy(packet.payload);
            self.repeat(seat, &slot, Audience::AllBut(peer), shared);
            self.open += 1;
            self.poll_timer.arm(now, &seat.plan.timers);
        }
        self.slots[index] = Some(slot);
    }

    /// Takes a neighbour's response, or its reply to a poll.
    pub fn response(&mut self, now: Time, seat: &Seat, peer: Peer, packet: &Collective<'_>, shared: &mut Shared) {
        let (head, position) = (&packet.head, seat.position(peer));
        if head.poll {
            let lost = Segments::named(head, packet.payload).filter_map(|segment| self.slot(seat, segment));
            for slot in lost.filter(|slot| !slot.answered.contains(position)) {
                shared.counters.retransmissions += 1;
                self.repeat(seat, slot, Audience::One(peer), shared);
            }
            return self.poll_timer.progress(now, &seat.plan.timers, self.open > 0);
        }
        let slot = self.slots.get_mut((head.segment % seat.plan.window) as usize).and_then(Option::as_mut);
        let slot = slot.filter(|slot| slot.request.segment == head.segment && !slot.answered.contains(position));
        let Some((slot, source)) = slot.zip(self.source) else {
            shared.counters.duplicates += 1;
            return;
        };
        slot.answered.insert(position);
        slot.responders = slot.responders.saturating_add(head.responders);
        slot.waiting -= 1;
        if slot.waiting == 0 {
            shared.outbox.cells.free(slot.payload.take());
            slot.answer(seat, source, shared);
            self.open -= 1;
        }
        self.poll_timer.progress(now, &seat.plan.timers, self.open > 0);
    }

    pub fn handle_timeout(&mut self, now: Time, seat: &Seat, shared: &mut Shared) {
        if !self.poll_timer.expired(now, &seat.plan.timers) {
            return;
        }
        let open: Vec<&Slot> = self.slots.iter().flatten().filter(|slot| slot.waiting > 0).collect();
        for position in 0..seat.neighbours() {
            let owed = open.iter().filter(|slot| !slot.answered.contains(position));
            if let Some(segments) = Segments::of(&owed.map(|slot| slot.request.segment).collect::<Vec<_>>()) {
                shared.counters.polls += 1;
                shared.outbox.poll(seat, seat.at(position), &open[0].request, &segments);
            }
        }
    }

    fn slot(&self, seat: &Seat, segment: u32) -> Option<&Slot> {
        self.slots.get((segment % seat.plan.window) as usize)?.as_ref().filter(|slot| slot.request.segment == segment)
    }

    fn repeat(&self, seat: &Seat, slot: &Slot, audience: Audience, shared: &mut Shared) {
        let descriptor = self.descriptor.filter(|_| slot.request.segment == 0);
        let letter = shared.outbox.letter(slot.request, descriptor, bytes(&slot.payload));
        shared.outbox.send(seat, letter, audience);
    }
}

impl Slot {
    fn answer(&self, seat: &Seat, source: Peer, shared: &mut Shared) {
        let letter =
            shared.outbox.letter(Head { response: true, responders: self.responders, ..self.request }, None, &[]);
        shared.outbox.send(seat, letter, Audience::One(source));
    }
}
