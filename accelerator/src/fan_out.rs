//! Fan-out: a request from one neighbour is repeated to all the others, and their responder counts are added up.

use genz_collective::{Peer, PollTimer, RankSet, Segments};
use genz_fabric::Time;
use genz_wire::ack::reason;
use genz_wire::collective::{Collective, Descriptor, Head};

use crate::env::GroupEnv;
use crate::payload::Payload;
use crate::tree::TreePosition;
use crate::tx_queue::Recipients;

#[derive(Default)]
pub struct FanOut {
    /// The neighbour on the root rank's side.
    source: Option<Peer>,
    descriptor: Option<Descriptor>,
    slots: Vec<Option<Slot>>,
    /// Slots that some neighbour has yet to answer.
    open: u32,
    poll_timer: PollTimer,
}

struct Slot {
    request: Head,
    payload: Payload,
    /// By position. The source counts as having answered.
    answered: RankSet,
    waiting: u32,
    responders: u32,
}

impl FanOut {
    /// Frees every slot, and tells the source of each that is unanswered (P9).
    pub fn abandon(&mut self, env: &mut GroupEnv) {
        debug_assert_eq!(self.open as usize, self.open_slots().count(), "open slots");
        if let Some(source) = self.source {
            self.open_slots().for_each(|slot| env.acknowledge(source, &slot.request, reason::PKT_EXE_ABORT));
            *self = Self::default();
        }
    }

    pub fn slots_in_use(&self) -> u32 {
        self.open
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
        self.open_slots().any(|slot| !slot.answered.contains(position))
    }

    /// Whether a request is here and will be answered.
    pub fn holds(&self, tree: &TreePosition, peer: Peer, segment: u32) -> bool {
        self.source == Some(peer) && self.slot(tree, segment).is_some_and(|slot| slot.waiting > 0)
    }

    /// Takes a request. A second source means a second root rank, which the first segments show to be a mismatch (P15).
    pub fn handle_request(&mut self, peer: Peer, packet: &Collective<'_>, env: &mut GroupEnv) {
        if *self.source.get_or_insert(peer) != peer {
            return;
        }
        let (request, index) = (packet.head, env.tree.slot_of(packet.head.segment));
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, || None);
        }
        if let Some(slot) =
            self.slots[index].as_ref().filter(|slot| slot.request.segment >= request.segment || slot.waiting > 0)
        {
            // P5: a repeat is not passed on, and is answered from memory.
            env.counters.duplicates += 1;
            if slot.request.segment == request.segment && slot.waiting == 0 {
                slot.answer(peer, env);
            }
            return;
        }
        if self.open == 0 {
            self.poll_timer = PollTimer::patient(env.tree.vertex);
        }
        self.descriptor = self.descriptor.or(packet.descriptor());
        let mut answered = self.slots[index].take().map(|old| old.answered).unwrap_or_default();
        answered.clear();
        answered.insert(env.tree.position(peer));
        let mut slot =
            Slot { request, payload: Payload::Empty, answered, waiting: env.tree.neighbours() - 1, responders: 0 };
        if slot.waiting == 0 {
            slot.answer(peer, env);
        } else {
            slot.payload = env.pool.copy(packet.payload);
            self.repeat(&slot, Recipients::AllBut(peer), env);
            self.open += 1;
            self.poll_timer.arm(env.now, &env.tree.plan.timers);
        }
        self.slots[index] = Some(slot);
    }

    /// Takes a neighbour's response, or its reply to a poll.
    pub fn handle_response(&mut self, peer: Peer, packet: &Collective<'_>, env: &mut GroupEnv) {
        let (head, tree, position) = (&packet.head, env.tree, env.tree.position(peer));
        if head.poll {
            let lost = Segments::named(head, packet.payload).filter_map(|segment| self.slot(tree, segment));
            for slot in lost.filter(|slot| !slot.answered.contains(position)) {
                env.counters.retransmissions += 1;
                self.repeat(slot, Recipients::One(peer), env);
            }
            return if self.open > 0 {
                self.poll_timer.activity(env.now, &env.tree.plan.timers)
            };
        }
        // P10: responses keep their order, so there is no need to wait for the timer to ask about a gap.
        let is_owed = |segment: &u32| self.slot(tree, *segment).is_some_and(|slot| !slot.answered.contains(position));
        let overtaken = (0..head.segment).rev().take_while(is_owed);
        if let Some(segments) = Segments::of(&Vec::from_iter(overtaken)).filter(|_| is_owed(&head.segment)) {
            env.poll(peer, &Head { response: false, ..*head }, &segments);
        }
        let slot = self.slots.get_mut(env.tree.slot_of(head.segment)).and_then(Option::as_mut);
        let slot = slot.filter(|slot| slot.request.segment == head.segment && !slot.answered.contains(position));
        let Some((slot, source)) = slot.zip(self.source) else {
            env.counters.duplicates += 1;
            return;
        };
        slot.answered.insert(position);
        slot.responders = slot.responders.saturating_add(head.responders);
        slot.request.header.ecn |= head.header.ecn;
        slot.waiting -= 1;
        if slot.waiting == 0 {
            env.pool.free(std::mem::take(&mut slot.payload));
            slot.answer(source, env);
            self.open -= 1;
        }
        self.poll_timer.progress(env.now, &env.tree.plan.timers, self.open > 0);
    }

    /// P10: the timer only polls.
    pub fn handle_timeout(&mut self, env: &mut GroupEnv) {
        if !self.poll_timer.expired(env.now, &env.tree.plan.timers) {
            return;
        }
        let open: Vec<&Slot> = self.open_slots().collect();
        for position in 0..env.tree.neighbours() {
            let owed = open.iter().filter(|slot| !slot.answered.contains(position));
            if let Some(segments) = Segments::of(&owed.map(|slot| slot.request.segment).collect::<Vec<_>>()) {
                env.poll(env.tree.at(position), &open[0].request, &segments);
            }
        }
    }

    fn open_slots(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().flatten().filter(|slot| slot.waiting > 0)
    }

    fn slot(&self, tree: &TreePosition, segment: u32) -> Option<&Slot> {
        self.slots.get(tree.slot_of(segment))?.as_ref().filter(|slot| slot.request.segment == segment)
    }

    fn repeat(&self, slot: &Slot, to: Recipients, env: &mut GroupEnv) {
        let descriptor = self.descriptor.filter(|_| slot.request.segment == 0);
        env.send_copy(to, slot.request, descriptor, slot.payload.bytes());
    }
}

impl Slot {
    fn answer(&self, source: Peer, env: &mut GroupEnv) {
        let head = Head { response: true, responders: self.responders, ..self.request };
        env.send(Recipients::One(source), head, None, Payload::Empty);
    }
}
