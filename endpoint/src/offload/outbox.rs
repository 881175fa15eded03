//! Cutting messages into packets: eagerly as far as the peer's credit allows, and the rest when it asks.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use genz_schedule::{Action, Region};
use genz_wire::message::MulticastWriteMsg;
use genz_wire::{Header, MAX_PAYLOAD};
use slab::Slab;

use super::Offload;
use super::channel::Fragment;
use super::packet::{Envelope, Label, MASK_24, MAX_WRITE_BYTES, Role, precedes};
use super::run::{Active, Task, Work};
use crate::Buffer;

/// The longest message that is sent whole before its receive is known to be posted.
pub const EAGER_LIMIT: usize = 65_535;

/// How many bytes of unexpected eager messages a receiver holds for each peer.
pub const CREDIT: usize = 512 << 10;

/// What an eager message takes of the credit besides its bytes, so that empty ones are bounded too.
pub const CREDIT_PER_MESSAGE: usize = 64;

/// Whose packet leaves next. Taking turns interleaves concurrent sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Channel(usize),
    Multicast,
}

/// What a channel has yet to send.
#[derive(Debug, Default)]
pub struct Outbox {
    /// The peer's messages to ask for, and how much of each.
    gets: VecDeque<(u32, usize)>,
    /// Oldest first, so that a message which is asked for goes on ahead of later ones.
    queue: VecDeque<Outgoing>,
    /// Messages that wait to be asked for.
    parked: BTreeMap<u32, Outgoing>,
    next_id: u32,
    spent: u32,
    returned: u32,
}

/// A message being sent.
#[derive(Debug)]
pub struct Outgoing {
    id: u32,
    source: Source,
    /// Taken by the first packet.
    envelope: Option<Envelope>,
    length: usize,
    sent: usize,
    /// The bytes of the Write MSG now leaving.
    write: Range<usize>,
    /// How much the receiver takes, once that is known.
    wanted: Option<usize>,
}

#[derive(Debug)]
enum Source {
    /// The send completes with its last packet.
    Step(Task, Region),
    /// The send has completed already.
    Copy(Buffer),
}

impl Outbox {
    #[inline]
    pub fn is_ready(&self) -> bool {
        !self.queue.is_empty() || !self.gets.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        !self.is_ready() && self.parked.is_empty()
    }

    /// Whether a send of this run has yet to leave.
    pub fn holds(&self, run: usize) -> bool {
        self.queue.iter().chain(self.parked.values()).filter_map(Outgoing::task).any(|task| task.run == run)
    }

    /// Notes the peer's total of returned credit, unless it is old news.
    pub fn refund(&mut self, returned: u32) {
        let gained = returned.wrapping_sub(self.returned) & MASK_24;
        if gained <= self.spent.wrapping_sub(self.returned) {
            self.returned = self.returned.wrapping_add(gained);
        }
    }

    /// Decides how the first message of the queue begins, when its first packet is about to leave.
    fn open(&mut self) -> Option<Role> {
        let message = self.queue.front_mut()?;
        if message.envelope.is_none() {
            return Some(Role::Data);
        }
        let is_short = message.length <= EAGER_LIMIT;
        // A long message begins eagerly too, which hides the round trip of its rendezvous.
        let eager = if is_short { message.length } else { EAGER_LIMIT / MAX_PAYLOAD * MAX_PAYLOAD };
        let price = eager + CREDIT_PER_MESSAGE;
        if self.spent.wrapping_sub(self.returned) as usize + price > CREDIT {
            return Some(Role::Offer);
        }
        self.spent = self.spent.wrapping_add(price as u32);
        (message.write, message.wanted) = (0..eager, is_short.then_some(eager));
        Some(Role::Put)
    }

    /// Takes the first message off the queue if it can go no further, and gives it if it is finished.
    #[inline]
    fn advance(&mut self) -> Option<Outgoing> {
        if self.queue.front_mut()?.can_continue() {
            return None;
        }
        let message = self.queue.pop_front()?;
        if message.wanted.is_some() {
            return Some(message);
        }
        self.parked.insert(message.id, message);
        None
    }
}

impl Outgoing {
    fn new(id: u32, source: Source, envelope: Envelope) -> Self {
        Self { id, source, envelope: Some(envelope), length: envelope.length, sent: 0, write: 0..0, wanted: None }
    }

    fn task(&self) -> Option<Task> {
        match self.source {
            Source::Step(task, _) => Some(task),
            Source::Copy(_) => None,
        }
    }

    /// Whether there is more to send now. Begins another Write MSG when one is used up.
    #[inline]
    fn can_continue(&mut self) -> bool {
        if self.sent == self.write.end {
            self.write = self.sent..self.wanted.unwrap_or(0).clamp(self.sent, self.sent + MAX_WRITE_BYTES);
        }
        self.sent < self.write.end
    }

    #[inline]
    fn fragment<'a>(&'a self, role: Role, runs: &'a Slab<Active>) -> Fragment<'a> {
        let (buffer, start) = match &self.source {
            Source::Step(task, region) => (runs[task.run].buffer(region.buffer), region.offset + self.sent),
            Source::Copy(buffer) => (buffer, self.sent),
        };
        let len = (self.write.end - self.sent).min(MAX_PAYLOAD);
        Fragment {
            role,
            msgid: self.id,
            place: ((self.sent - self.write.start) / MAX_PAYLOAD, self.write.len().div_ceil(MAX_PAYLOAD).max(1)),
            envelope: self.envelope.as_ref().map(Envelope::encode),
            payload: if len == 0 { &[] } else { buffer.read(start, len) },
        }
    }

    /// Whether the next packet is the last that may be sent now.
    #[inline]
    fn is_at_last_packet(&self) -> bool {
        self.sent + MAX_PAYLOAD >= self.write.end.max(self.wanted.unwrap_or(0))
    }

    #[inline]
    fn step_past_packet(&mut self) {
        (self.envelope, self.sent) = (None, self.write.end.min(self.sent + MAX_PAYLOAD));
    }
}

impl Offload {
    /// Hands the message of a send or a multicast to the interface.
    pub(super) fn transmit(&mut self, task: Task) {
        let active = &self.runs[task.run];
        let (to, tag, from) = match active.step(task.step).action {
            Action::Send { to, tag, from } => (Some(to), tag, from),
            Action::Multicast { tag, from } => (None, tag, from),
            _ => return,
        };
        let (context, signature) = (active.run.context, active.run.signature);
        let envelope = Envelope { scope: active.scope(), signature, tag, length: from.len, flags: active.flags };
        let source = if self.costs.gaps.is_some() && from.len <= EAGER_LIMIT {
            self.agenda.push_back(Work::Complete(task));
            let bytes = active.buffer(from.buffer).bytes().and_then(|bytes| bytes.get(from.range()));
            Source::Copy(bytes.map_or(Buffer::Absent(from.len), |bytes| bytes.to_vec().into()))
        } else {
            Source::Step(task, from)
        };
        if let Some(to) = to {
            let index = self.channel_to(context, to);
            let outbox = &mut self.channels[index].outbox;
            outbox.queue.push_back(Outgoing::new(outbox.next_id, source, envelope));
            outbox.next_id = outbox.next_id.wrapping_add(1);
            self.wake(index);
        } else {
            let mut message =
                Outgoing { wanted: Some(from.len), ..Outgoing::new(self.next_multicast, source, envelope) };
            message.can_continue();
            self.next_multicast = self.next_multicast.wrapping_add(1);
            self.multicasts.push_back((context, message));
            if !self.turns.contains(&Turn::Multicast) {
                self.turns.push_back(Turn::Multicast);
            }
        }
    }

    /// Asks the peer for the first `wanted` bytes of its message, of which it may have sent some or all.
    pub(super) fn get(&mut self, index: usize, msgid: u32, wanted: usize) {
        self.channels[index].outbox.gets.push_back((msgid, wanted));
        self.wake(index);
    }

    pub(super) fn handle_get(&mut self, index: usize, msgid: u32, wanted: u64) {
        let outbox = &mut self.channels[index].outbox;
        let grant = |message: &mut Outgoing| message.wanted = Some(wanted.min(message.length as u64) as usize);
        let place = outbox.queue.partition_point(|message| precedes(message.id, msgid));
        if let Some(mut message) = outbox.parked.remove(&msgid) {
            grant(&mut message);
            if message.can_continue() {
                outbox.queue.insert(place, message);
                self.wake(index);
            } else {
                self.agenda.extend(message.task().map(Work::Complete));
            }
        } else if let Some(message) = outbox.queue.get_mut(place)
            && (message.id, message.wanted, message.envelope) == (msgid, None, None)
        {
            grant(message);
        }
    }

    /// Encodes a channel's next new packet, for which its window has room.
    #[inline]
    pub(super) fn encode_from_outbox(&mut self, index: usize, space: &mut [u8]) -> Option<usize> {
        let channel = &mut self.channels[index];
        if let Some((msgid, wanted)) = channel.outbox.gets.pop_front() {
            let ask = channel.sender.asks(!channel.outbox.is_ready());
            let payload = &(wanted as u64).to_le_bytes();
            let get = Fragment { role: Role::Get, msgid, place: (0, 1), envelope: None, payload };
            return Some(channel.encode_next(&get, ask, space));
        }
        let role = channel.outbox.open()?;
        let message = channel.outbox.queue.front()?;
        let ask = channel.sender.asks(message.is_at_last_packet() && channel.outbox.queue.len() == 1);
        let len = channel.encode_next(&message.fragment(role, &self.runs), ask, space);
        channel.outbox.queue.front_mut()?.step_past_packet();
        if let Some(finished) = channel.outbox.advance() {
            self.agenda.extend(finished.task().map(Work::Complete));
        }
        Some(len)
    }

    pub(super) fn transmit_multicast(&mut self, space: &mut [u8]) -> Option<usize> {
        let (context, message) = self.multicasts.front_mut()?;
        let context = self.contexts.iter().find(|state| state.id == *context)?;
        let (plan, role) = (&context.plan, if message.envelope.is_some() { Role::Put } else { Role::Data });
        let fragment = message.fragment(role, &self.runs);
        let (word, next) = fragment.envelope.unzip();
        let sequence = (message.sent / MAX_PAYLOAD) as u32;
        let label = Label { sequence, epoch: plan.epoch, role, ask: false, word: word.unwrap_or(0) };
        let (woff, msgsz) = fragment.position();
        let len = MulticastWriteMsg {
            header: Header {
                akey: plan.akey,
                ..Header::new(plan.members[context.rank as usize].address, plan.multicast)
            },
            msgid: fragment.msgid,
            woff,
            msgsz,
            rcvtag: Some(label.encode()),
            payload: fragment.payload,
            next,
            ..MulticastWriteMsg::default()
        }
        .encode(space);
        message.step_past_packet();
        if !message.can_continue() {
            self.agenda.extend(message.task().map(Work::Complete));
            self.multicasts.pop_front();
        }
        if !self.multicasts.is_empty() {
            self.turns.push_back(Turn::Multicast);
        }
        Some(len)
    }

    /// Stops sending from the buffers of a run.
    pub(super) fn withdraw_outgoing(&mut self, run: usize) {
        let stays = |message: &Outgoing| message.task().is_none_or(|task| task.run != run);
        self.multicasts.retain(|(_, message)| stays(message));
        for (_, channel) in &mut self.channels {
            channel.outbox.queue.retain(stays);
            channel.outbox.parked.retain(|_, message| stays(message));
        }
    }
}
