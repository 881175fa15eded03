//! Cutting messages into packets: eagerly as far as the peer's credit allows, and the rest when it asks.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use genz_fabric::flow::{FlowHandle, Links};
use genz_schedule::{Action, Region, Step};
use genz_wire::message::WriteMsg;
use genz_wire::{MAX_PAYLOAD, train};

use super::bulk::InTransit;
use super::costs::{Costs, EAGER_LIMIT};
use super::packet::{Envelope, Label, MASK_24, MAX_WRITE_BYTES, Role, precedes};
use super::run::{Run, Runs, StepEvent, StepRef};
use crate::Buffer;

/// How many bytes of unexpected eager messages a receiver holds for each peer.
pub const CREDIT: usize = 512 << 10;

/// What an eager message takes of the credit besides its bytes, so that empty ones are bounded too.
pub const CREDIT_PER_MESSAGE: usize = 64;

/// A message of no more bytes than this is cheaper, and more exact, as packets.
pub const FEWEST_FLOW_BYTES: usize = 4 * MAX_PAYLOAD;

/// What a channel has yet to send.
#[derive(Debug, Default)]
pub struct Outbox {
    /// The peer's messages to ask for, and how much of each.
    pub gets: VecDeque<(u32, usize)>,
    /// Oldest first, so that a message which is asked for goes on ahead of later ones.
    queue: VecDeque<Outgoing>,
    /// Messages that wait to be asked for.
    parked: BTreeMap<u32, Outgoing>,
    /// The plan's `eager_scale`, at least 1.
    pub scale: usize,
    /// Only in the flow model.
    pub in_transit: Option<Box<InTransit>>,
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
    /// On a LogGOPS machine, the processor and the interface that it is for. It then goes as an offer, which names them.
    place: Option<[u8; 2]>,
    /// How much goes unasked.
    eager: usize,
    /// How much the receiver takes, once that is known.
    wanted: Option<usize>,
    bulk: Option<Bulk>,
    /// Whether the message before it on its port was for the same peer.
    pub follows: bool,
}

/// The bytes of a message that go as flows. Its packets are then empty: the first has the envelope, and one that follows the
/// flows has in its `word` how many packets' worth have crossed in all.
#[derive(Debug, Default)]
struct Bulk {
    /// Where the latest flow ends.
    end: usize,
    flow: Option<FlowHandle>,
}

#[derive(Debug)]
enum Source {
    /// The send completes with its last packet.
    Step(StepRef, Region),
    /// The send has completed already.
    Copy(Buffer),
}

impl Source {
    /// The buffer, and where in it the message's byte at `offset` is.
    #[inline]
    fn at<'a>(&'a self, offset: usize, runs: &'a Runs) -> (&'a Buffer, usize) {
        match self {
            Self::Step(step, region) => (runs.active[step.run].buffer(region.buffer), region.offset + offset),
            Self::Copy(buffer) => (buffer, offset),
        }
    }
}

/// How much of a message goes unasked, and the credit that this takes. `scale` is 1 unless the message is wide.
pub fn eager_part(length: usize, scale: usize) -> (usize, usize) {
    // A long message begins eagerly too, which hides the round trip of its rendezvous.
    let eager =
        if length <= EAGER_LIMIT { length } else { length.min(EAGER_LIMIT / MAX_PAYLOAD * MAX_PAYLOAD * scale) };
    (eager, eager / scale + CREDIT_PER_MESSAGE)
}

impl Outbox {
    pub fn new(scale: u32, in_transit: Option<InTransit>) -> Self {
        Self { scale: scale.max(1) as usize, in_transit: in_transit.map(Box::new), ..Self::default() }
    }

    pub fn push(&mut self, message: Outgoing) {
        self.queue.push_back(Outgoing { id: self.next_id, ..message });
        self.next_id = self.next_id.wrapping_add(1);
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        let Some(in_transit) = &self.in_transit else { return !self.queue.is_empty() || !self.gets.is_empty() };
        let may_go_on = |message: &Outgoing| {
            if message.is_whole() {
                return !message.is_flowing() && in_transit.is_empty();
            }
            !message.is_bulk() || !message.is_flowing() && (message.has_bulk_due() || !in_transit.holds_up_sender())
        };
        self.queue.front().is_some_and(may_go_on) || !self.gets.is_empty() || in_transit.is_ready()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
            && self.gets.is_empty()
            && self.parked.is_empty()
            && self.in_transit.as_ref().is_none_or(|in_transit| in_transit.is_empty())
    }

    pub fn has_parked_over(&self, length: usize) -> bool {
        self.parked.values().any(|message| message.length > length)
    }

    /// Whether a send of this run has yet to leave.
    pub fn holds(&self, run: usize) -> bool {
        self.queue.iter().chain(self.parked.values()).any(|message| message.is_of(run))
    }

    pub fn withdraw(&mut self, run: usize) {
        self.queue.retain(|message| !message.is_of(run));
        self.parked.retain(|_, message| !message.is_of(run));
    }

    /// Notes the peer's total of returned credit, unless it is old news.
    pub fn refund(&mut self, returned: u32) {
        let gained = returned.wrapping_sub(self.returned) & MASK_24;
        if gained <= self.spent.wrapping_sub(self.returned) {
            self.returned = self.returned.wrapping_add(gained);
        }
    }

    /// Takes the peer's request for the first `wanted` bytes of a message. One for a withdrawn message does nothing.
    pub fn handle_get(&mut self, msgid: u32, wanted: u64, runs: &mut Runs) {
        self.in_transit.iter_mut().filter(|_| wanted > 0).for_each(|in_transit| in_transit.handle_get(msgid));
        let grant = |message: &mut Outgoing| message.wanted = Some(wanted.min(message.length as u64) as usize);
        let place = self.queue.partition_point(|message| precedes(message.id, msgid));
        if let Some(mut message) = self.parked.remove(&msgid) {
            grant(&mut message);
            if message.go_on(runs) {
                self.queue.insert(place, message);
            }
        } else if let Some(message) = self.queue.get_mut(place)
            && (message.id, message.wanted, message.envelope) == (msgid, None, None)
        {
            grant(message);
        }
    }

    /// In the flow model, lets messages leave as far as their flows have come, and gives `start` the flows that are due:
    /// their links, `msgid`, bytes and weight.
    pub fn advance_flows(&mut self, runs: &mut Runs, mut start: impl FnMut(Links, u32, usize, f64, &FlowHandle)) {
        let Some(in_transit) = &mut self.in_transit else { return };
        in_transit.collect();
        while let Some(message) = self.queue.front_mut().filter(|message| message.is_bulk() && !message.is_flowing()) {
            if let Some((msgid, bytes, handle)) = message.start_flow() {
                in_transit.push_bytes(msgid, bytes);
                start(Links::First, msgid, bytes, 1.0, handle);
            } else if in_transit.holds_up_sender() {
                break;
            } else {
                message.pass_flowed();
                in_transit.push_arrival(message.id, message.sent);
                message.go_on(runs);
                let unasked = self.queue.pop_front().filter(|message| message.wanted.is_none());
                self.parked.extend(unasked.map(|message| (message.id, message)));
            }
        }
        if let Some(Outgoing { id, envelope: Some(envelope), bulk: Some(bulk), place: None, follows, .. }) =
            self.queue.front_mut()
            && bulk.flow.is_none()
            && envelope.is_wide
            && (envelope.has_flowed || in_transit.is_expected(envelope.scope, *id) && *follows)
        {
            envelope.has_flowed = true;
            if in_transit.is_empty() {
                bulk.end = envelope.length;
                start(Links::All, *id, bulk.end, 1.0, bulk.flow.insert(FlowHandle::default()));
            }
        }
        let weight = in_transit.weight();
        if let Some((msgid, bytes, handle)) = in_transit.start_flow() {
            start(Links::Rest, msgid, bytes, weight, handle);
        }
    }

    /// Gives `encode` the next packet, unnumbered and unaddressed. Its label has `ask` set if no other can follow it.
    #[inline]
    pub fn transmit(&mut self, runs: &mut Runs, encode: impl FnOnce(Label, WriteMsg) -> usize) -> Option<usize> {
        if let Some((msgid, wanted)) = self.gets.pop_front() {
            let get = WriteMsg { msgid, msgsz: 1, payload: &(wanted as u64).to_le_bytes(), ..WriteMsg::default() };
            return Some(encode(Label { ask: !self.is_ready(), ..Label::new(Role::Get, 0) }, get));
        }
        if let Some(in_transit) = &mut self.in_transit {
            if let Some((msgid, bytes)) = in_transit.take_arrival() {
                let label = Label::new(Role::Data, bytes.div_ceil(MAX_PAYLOAD) as u32);
                // Its acknowledgment brings the credit back.
                return Some(encode(Label { ask: true, ..label }, WriteMsg { msgid, msgsz: 1, ..WriteMsg::default() }));
            }
            let is_due = |message: &&Outgoing| !message.is_bulk() && (!message.is_whole() || message.has_flowed());
            self.queue.front().filter(is_due)?;
        }
        let (role, is_alone) = (self.open()?, self.queue.len() == 1);
        let message = &mut self.queue[0];
        let is_last = if message.bulk.is_some() {
            role != Role::Put || message.is_whole()
        } else {
            message.sent + MAX_PAYLOAD >= message.end()
        };
        let ask = is_alone && is_last;
        let len = message.transmit(role, runs, |label, write| encode(Label { ask, ..label }, write));
        if !message.go_on(runs)
            && let Some(message) = self.queue.pop_front().filter(|message| message.wanted.is_none())
        {
            self.parked.insert(message.id, message);
        }
        Some(len)
    }

    /// Makes a train of the packet of `size` bytes that the first message has just put in `space`, with at most `most`
    /// more. Gives its length. The last packet of a Write MSG always goes alone, and does what its end calls for.
    pub fn extend(&mut self, runs: &Runs, space: &mut [u8], size: usize, most: usize) -> usize {
        let message = &mut self.queue[0];
        let (buffer, start) = message.source.at(message.sent, runs);
        let followers = 0..((message.write.end - message.sent - 1) / MAX_PAYLOAD).min(most);
        let payloads = followers.filter_map(|at| buffer.read(start + at * MAX_PAYLOAD, MAX_PAYLOAD).first_chunk());
        let len = train::extend(space, size, payloads);
        message.sent += (len / size - 1) * MAX_PAYLOAD;
        len
    }

    /// Decides how the first message of the queue begins, when its first packet is about to leave.
    fn open(&mut self) -> Option<Role> {
        let message = self.queue.front_mut()?;
        let Some(envelope) = &mut message.envelope else { return Some(Role::Data) };
        if envelope.has_flowed {
            message.wanted = Some(message.length);
            return Some(Role::Put);
        }
        envelope.is_wide &= self.scale > 1;
        let (eager, price) = eager_part(message.length, if envelope.is_wide { self.scale } else { 1 });
        if message.place.is_some() || self.spent.wrapping_sub(self.returned) as usize + price > CREDIT {
            return Some(Role::Offer);
        }
        self.spent = self.spent.wrapping_add(price as u32);
        (message.write, message.eager) = (0..eager.min(MAX_WRITE_BYTES), eager);
        message.wanted = (eager == message.length).then_some(eager);
        Some(Role::Put)
    }
}

impl Outgoing {
    /// The message of a send or a multicast. A short send of a LogGOPS machine is copied, and the executor completes it.
    pub fn new(step: StepRef, costs: &Costs, runs: &Runs, may_flow: bool) -> Self {
        let &Step { action, cpu, nic, .. } = runs.step(step);
        let place = costs.loggp.and(action.peer()).map(|_| [cpu, nic]);
        let (Action::Send { tag, from, .. } | Action::Multicast { tag, from }) = action else {
            unreachable!("only sends are transmitted")
        };
        let (state, length) = (&runs.active[step.run], from.len);
        // A program or a GOAL file can tell where the eager limit lies, and an algorithm cannot.
        let (Run { signature, exact: is_wide, .. }, flags) = (&state.run, state.flags);
        let envelope = Envelope {
            scope: state.scope(),
            signature: *signature,
            tag,
            length,
            flags,
            is_wide: *is_wide,
            has_flowed: false,
        };
        let source = if place.is_some() && length <= costs.eager_limit() {
            Source::Copy(state.read(from))
        } else {
            Source::Step(step, from)
        };
        let bulk = (may_flow && length > FEWEST_FLOW_BYTES).then(Bulk::default);
        Self {
            id: 0,
            source,
            envelope: Some(envelope),
            length,
            sent: 0,
            write: 0..0,
            place,
            eager: 0,
            wanted: None,
            bulk,
            follows: false,
        }
    }

    /// As a multicast, which goes whole without being asked for.
    pub fn unasked(self, id: u32) -> Self {
        Self { id, write: 0..self.length.min(MAX_WRITE_BYTES), wanted: Some(self.length), ..self }
    }

    /// How much is to be sent, as far as is known.
    fn end(&self) -> usize {
        self.eager.max(self.wanted.unwrap_or(0))
    }

    /// Whether it goes on as flows, its first packet having left.
    fn is_bulk(&self) -> bool {
        self.bulk.is_some() && self.envelope.is_none()
    }

    /// Whether it goes as one flow, and then one packet.
    fn is_whole(&self) -> bool {
        self.envelope.is_some_and(|envelope| envelope.has_flowed)
    }

    fn has_flowed(&self) -> bool {
        self.bulk.as_ref().and_then(|bulk| bulk.flow.as_ref()).is_some_and(FlowHandle::has_ended)
    }

    fn has_bulk_due(&self) -> bool {
        self.is_bulk() && self.bulk.as_ref().is_some_and(|bulk| bulk.end < self.end())
    }

    /// Counts what its flows have carried as sent.
    fn pass_flowed(&mut self) {
        if let Some(flowed) = self.bulk.as_ref().map(|bulk| bulk.end).filter(|&flowed| flowed > 0) {
            (self.sent, self.write) = (flowed, flowed..flowed);
        }
    }

    /// Whether its next packet waits for a flow.
    #[inline]
    pub fn is_flowing(&self) -> bool {
        self.bulk.as_ref().and_then(|bulk| bulk.flow.as_ref()).is_some_and(|flow| !flow.has_ended())
    }

    /// Begins a flow of the bytes that are due, if any are. Gives its `msgid`, how many cross the links, and a handle.
    pub fn start_flow(&mut self) -> Option<(u32, usize, &FlowHandle)> {
        let (end, is_due) = (self.end(), self.has_bulk_due() && !self.is_flowing());
        let bulk = self.bulk.as_mut().filter(|_| is_due)?;
        let bytes = end - std::mem::replace(&mut bulk.end, end);
        // A LogGOPS machine pays for them in its endpoints.
        Some((self.id, if self.place.is_some() { 0 } else { bytes }, bulk.flow.insert(FlowHandle::default())))
    }

    pub fn is_of(&self, run: usize) -> bool {
        matches!(self.source, Source::Step(step, _) if step.run == run)
    }

    /// Gives `encode` the next packet, with its index in the message as `sequence`. The first has the role `first`.
    #[inline]
    pub fn transmit(&mut self, first: Role, runs: &Runs, encode: impl FnOnce(Label, WriteMsg) -> usize) -> usize {
        let (buffer, start) = self.source.at(self.sent, runs);
        let flowed = self.bulk.as_ref().map(|bulk| bulk.end);
        let len = if flowed.is_some() { 0 } else { (self.write.end - self.sent).min(MAX_PAYLOAD) };
        let (word, next) = self.envelope.take().map(|envelope| envelope.encode()).unzip();
        let label = word.map_or(Label::new(Role::Data, flowed.unwrap_or(0).div_ceil(MAX_PAYLOAD) as u32), |word| {
            Label::new(first, word)
        });
        let label = Label { sequence: (self.sent / MAX_PAYLOAD) as u32, ..label };
        let woff = ((self.sent - self.write.start) / MAX_PAYLOAD) as u16;
        // 0 stands for 2,048.
        let msgsz = self.write.len().div_ceil(MAX_PAYLOAD).max(1) as u16 & 0x7ff;
        let payload = match &self.place {
            Some(place) if next.is_some() => place,
            _ if len == 0 => &[][..],
            _ => buffer.read(start, len),
        };
        self.sent += len;
        let len = encode(label, WriteMsg { msgid: self.id, woff, msgsz, payload, next, ..WriteMsg::default() });
        self.pass_flowed();
        len
    }

    /// Says whether there is more to send now, in another Write MSG if need be. Completes the send if all has left.
    #[inline]
    pub fn go_on(&mut self, runs: &mut Runs) -> bool {
        if self.sent == self.write.end {
            self.write = self.sent..self.end().clamp(self.sent, self.sent + MAX_WRITE_BYTES);
        }
        debug_assert!(self.sent <= self.write.end && self.write.end <= self.length, "a message overruns its length");
        let more = self.sent < self.write.end;
        if let (false, Some(_), Source::Step(step, _)) = (more, self.wanted, &self.source) {
            runs.ready.push_back(StepEvent::Complete(*step));
        }
        more
    }
}
