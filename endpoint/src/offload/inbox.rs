//! Putting packets together into messages: straight into a posted receive, or aside until there is one.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use genz_schedule::Region;
use genz_wire::MAX_PAYLOAD;
use genz_wire::message::{MulticastWriteMsg, WriteMsg};

use super::matching::Pattern;
use super::outbox::{CREDIT, CREDIT_PER_MESSAGE, EAGER_LIMIT};
use super::packet::{Envelope, Label, MASK_24, Role, Scope};
use super::run::{Task, Work};
use super::{Event, Offload};

/// How many unexpected messages a receiver holds for each peer before it says that it is not ready.
///
/// Credit lets in 8,192 at most. The others are offers, each of which keeps a send open at the peer.
const MAX_UNEXPECTED: usize = 65_536;

/// What a channel is receiving.
#[derive(Debug, Default)]
pub struct Inbox {
    /// Indices into [`Offload::incoming`], by `msgid`.
    open: BTreeMap<u32, usize>,
    unexpected: usize,
    credit_held: usize,
    returned: u32,
}

/// A message that has begun to come, and is not yet delivered.
#[derive(Debug)]
pub struct Incoming {
    pub channel: usize,
    msgid: u32,
    envelope: Envelope,
    /// How much comes unasked; `None` for an offer.
    eager: Option<usize>,
    received: usize,
    /// How much is to come in all.
    end: usize,
    place: Place,
}

#[derive(Debug)]
enum Place {
    Aside(Vec<u8>),
    Receive(Task, Region),
}

/// A multicast that has come whole so far.
#[derive(Debug)]
pub struct Arriving {
    pub task: Task,
    into: Region,
    msgid: u32,
    received: usize,
}

impl Inbox {
    /// All the credit returned so far, as the wire has it.
    pub fn returned(&self) -> u32 {
        self.returned & MASK_24
    }

    /// Whether the peer has sent more unexpected messages than it may.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.unexpected >= MAX_UNEXPECTED || self.credit_held > CREDIT
    }
}

impl Incoming {
    /// Whether it is going into a receive of this run.
    pub fn is_for(&self, run: usize) -> bool {
        matches!(self.place, Place::Receive(task, _) if task.run == run)
    }

    fn price(&self) -> usize {
        self.eager.map_or(0, |bytes| bytes + CREDIT_PER_MESSAGE)
    }
}

impl Offload {
    /// Takes a channel's next packet.
    #[inline]
    pub(super) fn consume(&mut self, channel: usize, label: Label, write: &WriteMsg) -> Option<()> {
        match label.role {
            Role::Get => self.handle_get(channel, write.msgid, u64::from_le_bytes(write.payload.try_into().ok()?)),
            Role::Data => self.fill(*self.channels[channel].inbox.open.get(&write.msgid)?, write.payload),
            _ => self.begin_message(channel, label, write)?,
        }
        Some(())
    }

    /// Posts a receive, which takes an unexpected message if one matches.
    pub(super) fn post(&mut self, task: Task, wanted: Pattern) {
        self.agenda.push_back(Work::Start(task));
        let context = self.runs[task.run].run.context;
        if let Some(slot) = self.context(context).and_then(|context| context.matcher.post(wanted, task)) {
            self.attach(slot, task, &[]);
        }
    }

    /// Reports and drops the messages that came before a run and disagree with it.
    pub(super) fn check_signatures(&mut self, run: usize) {
        let active = &self.runs[run];
        let (scope, signature) = (active.scope(), active.run.signature);
        let context = self.contexts.iter_mut().find(|context| context.id == active.run.context);
        let Some(context) = context.filter(|_| scope != Scope::Program) else { return };
        for slot in context.matcher.extract(scope..=scope, |&slot| self.incoming[slot].envelope.signature != signature)
        {
            self.reject(slot, run);
        }
    }

    pub(super) fn decline_unexpected(&mut self, context: u32, scopes: RangeInclusive<Scope>) {
        let slots = self.context(context).map(|context| context.matcher.extract(scopes, |_| true));
        slots.into_iter().flatten().for_each(|slot| self.decline(slot));
    }

    /// Stops receiving into the buffers of a run.
    pub(super) fn withdraw_incoming(&mut self, run: usize) {
        self.incoming.retain(|_, message| {
            let goes = message.is_for(run);
            if goes {
                self.channels[message.channel].inbox.open.remove(&message.msgid);
            }
            !goes
        });
    }

    /// Takes a packet of a multicast. Nothing is resent, so after a gap the rest of the message is of no use.
    pub(super) fn handle_multicast(&mut self, write: &MulticastWriteMsg) -> Option<()> {
        let (label, header) = (Label::parse(write.rcvtag?)?, write.header);
        let context = self.contexts.iter_mut().find(|context| {
            let plan = &context.plan;
            (plan.multicast, plan.akey, plan.epoch) == (header.dst, header.akey, label.epoch)
        })?;
        let rank = context.rank_at(header.src)?;
        if label.role == Role::Put {
            let envelope = Envelope::parse(label.word, write.next?)?;
            let scope = context.locate(envelope.scope)?;
            let active = &self.runs[*context.running.get(&scope)?];
            (active.run.signature == envelope.signature).then_some(())?;
            let pattern = Pattern { scope, multicast: true, from: Some(rank), tag: Some(envelope.tag) };
            let task = context.matcher.take_receive(pattern)?;
            let into = active.step(task.step).action.writes().filter(|into| into.len == envelope.length)?;
            let arriving = Arriving { task, into, msgid: write.msgid, received: 0 };
            context.arriving.insert(rank, arriving);
        }
        let arriving = context.arriving.get_mut(&rank)?;
        if (arriving.msgid, arriving.received) == (write.msgid, label.sequence as usize * MAX_PAYLOAD) {
            self.runs[arriving.task.run].write(arriving.into, arriving.received, write.payload);
            arriving.received += write.payload.len();
            if arriving.received >= arriving.into.len {
                self.agenda.push_back(Work::Deliver(arriving.task));
                context.arriving.remove(&rank);
            }
        }
        Some(())
    }

    fn begin_message(&mut self, channel: usize, label: Label, write: &WriteMsg) -> Option<()> {
        let envelope = Envelope::parse(label.word, write.next?)?;
        let eager = (label.role == Role::Put).then(|| envelope.length.min(usize::from(write.msgsz) * MAX_PAYLOAD));
        let state = &mut self.channels[channel];
        if state.inbox.open.contains_key(&write.msgid) || eager > Some(EAGER_LIMIT) {
            return None;
        }
        let (msgid, end, place) = (write.msgid, eager.unwrap_or(0), Place::Aside(Vec::new()));
        let message = Incoming { channel, msgid, envelope, eager, received: 0, end, place };
        state.inbox.unexpected += 1;
        state.inbox.credit_held += message.price();
        let slot = self.incoming.insert(message);
        state.inbox.open.insert(msgid, slot);

        let context = self.contexts.iter_mut().find(|context| context.id == state.context)?;
        let Some(scope) = context.locate(envelope.scope) else {
            self.decline(slot);
            return None;
        };
        let run = context.running.get(&scope).copied();
        if let Some(run) = run.filter(|&run| self.runs[run].run.signature != envelope.signature) {
            self.reject(slot, run);
            return None;
        }
        let pattern = Pattern { scope, multicast: false, from: Some(state.rank), tag: Some(envelope.tag) };
        match context.matcher.take_receive(pattern) {
            Some(task) => self.attach(slot, task, write.payload),
            None => {
                context.matcher.keep(pattern, slot);
                self.fill(slot, write.payload);
            }
        }
        Some(())
    }

    /// Gives a message to its receive, with what has come so far and then `payload`.
    fn attach(&mut self, slot: usize, task: Task, payload: &[u8]) {
        let Some(into) = self.runs[task.run].step(task.step).action.writes() else { return };
        if self.runs[task.run].run.exact && self.incoming[slot].envelope.length != into.len {
            return self.reject(slot, task.run);
        }
        self.settle(slot, into.len);
        let (message, active) = (&mut self.incoming[slot], &mut self.runs[task.run]);
        active.flags |= message.envelope.flags;
        active.received = (self.channels[message.channel].rank, message.envelope.tag, message.envelope.length);
        if let Place::Aside(bytes) = std::mem::replace(&mut message.place, Place::Receive(task, into)) {
            active.write(into, 0, &bytes);
        }
        self.fill(slot, payload);
    }

    /// Ends a message's stay on the unexpected list: returns its credit, and asks for as much as there is `room` for.
    fn settle(&mut self, slot: usize, room: usize) {
        let message = &mut self.incoming[slot];
        let inbox = &mut self.channels[message.channel].inbox;
        inbox.unexpected -= 1;
        inbox.credit_held -= message.price();
        inbox.returned = inbox.returned.wrapping_add(message.price() as u32);
        if message.eager != Some(message.envelope.length) {
            let (channel, msgid, wanted) = (message.channel, message.msgid, room.min(message.envelope.length));
            message.end = message.end.max(wanted);
            self.get(channel, msgid, wanted);
        }
    }

    /// Drops an unexpected message. Asking for none of it lets its sender finish.
    fn decline(&mut self, slot: usize) {
        self.settle(slot, 0);
        self.close(slot);
    }

    fn reject(&mut self, slot: usize, run: usize) {
        let (message, run) = (&self.incoming[slot], &self.runs[run].run);
        let (rank, signature) = (self.channels[message.channel].rank, message.envelope.signature);
        self.events.push_back(Event::Mismatch { context: run.context, collective: run.collective, rank, signature });
        self.decline(slot);
    }

    /// Adds bytes to a message, and delivers it if it is whole and has a receive.
    #[inline]
    fn fill(&mut self, slot: usize, payload: &[u8]) {
        let message = &mut self.incoming[slot];
        let (offset, payload) = (message.received, &payload[..payload.len().min(message.end - message.received)]);
        message.received += payload.len();
        match message.place {
            Place::Aside(ref mut bytes) => {
                bytes.reserve_exact(message.end - offset);
                bytes.extend_from_slice(payload);
            }
            Place::Receive(task, into) => {
                self.runs[task.run].write(into, offset, payload);
                if message.received == message.end {
                    self.agenda.push_back(Work::Deliver(task));
                    self.close(slot);
                }
            }
        }
    }

    fn close(&mut self, slot: usize) {
        let message = self.incoming.remove(slot);
        self.channels[message.channel].inbox.open.remove(&message.msgid);
    }
}
