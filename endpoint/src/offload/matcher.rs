//! The matcher: it puts packets together into messages, straight into a posted receive or aside until there is one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use genz_collective::unwrap_collective;
use genz_fabric::Time;
use genz_schedule::Region;
use genz_wire::MAX_PAYLOAD;
use genz_wire::message::{MulticastWriteMsg, WriteMsg};

use super::match_list::{MatchList, Pattern};
use super::outbox::{FEWEST_FLOW_BYTES, eager_part};
use super::packet::{Envelope, Label, Role, Scope};
use super::run::{Event, Runs, StepEvent, StepRef};
use super::transport::Transport;

/// The receives and the incoming messages of one context.
#[derive(Debug, Default)]
pub struct Matcher {
    list: MatchList<StepRef, MessageId>,
    incoming: BTreeMap<MessageId, Incoming>,
    /// The multicast now coming from each rank.
    multicasts: BTreeMap<u32, IncomingMulticast>,
    /// The runs of collectives, as indices into [`Runs::active`].
    pub running: BTreeMap<Scope, usize>,
    /// The collective near which the 32-bit numbers on the wire are taken to lie (P2).
    latest: u64,
    /// By which the latest message came.
    latest_channel: usize,
    retired_below: u64,
    cancelled: BTreeSet<u64>,
}

/// A channel, and a `msgid` on it.
type MessageId = (usize, u32);

/// A message that has begun to come, and is not yet delivered.
#[derive(Debug)]
struct Incoming {
    id: MessageId,
    from: u32,
    envelope: Envelope,
    /// How much comes unasked; `None` for an offer.
    eager: Option<usize>,
    credit: usize,
    /// In the flow model, the sender of a pipeline gains by hearing that its messages are expected.
    is_worth_a_get: bool,
    /// See [`StepEvent::Deliver`].
    paid: Option<Time>,
    received: usize,
    /// How much is to come in all.
    end: usize,
    place: Placement,
}

#[derive(Debug)]
enum Placement {
    Unexpected(Vec<u8>),
    Receive(StepRef, Region),
}

/// A multicast that has come whole so far.
#[derive(Debug)]
struct IncomingMulticast {
    step: StepRef,
    into: Region,
    msgid: u32,
    received: usize,
}

impl Matcher {
    pub fn new(first_collective: u64) -> Self {
        Self { latest: first_collective, ..Self::default() }
    }

    /// Takes on a run. Reports and drops the messages that came before it and disagree with it (P15).
    pub fn open(&mut self, run: usize, transport: &mut Transport, runs: &mut Runs) {
        let (scope, signature) = (runs.active[run].scope(), runs.active[run].run.signature);
        if let Scope::Run { collective, .. } = scope {
            self.latest = collective;
            self.running.insert(scope, run);
            for id in self.list.extract(scope..=scope, |id| self.incoming[id].envelope.signature != signature) {
                self.take(id).reject(run, transport, runs);
            }
        }
    }

    /// Stops receiving into the buffers of a run.
    pub fn withdraw(&mut self, scope: Scope, run: usize) {
        self.list.withdraw(scope, |step| step.run == run);
        self.multicasts.retain(|_, multicast| multicast.step.run != run);
        self.incoming.retain(|_, message| !message.is_for(run));
    }

    /// Drops a collective's messages, now and later, and gives its runs.
    pub fn cancel(&mut self, collective: u64, transport: &mut Transport) -> Vec<usize> {
        if collective >= self.retired_below {
            self.cancelled.insert(collective);
        }
        self.decline(Scope::phases(collective, collective), transport);
        self.running.range(Scope::phases(collective, collective)).map(|(_, &run)| run).collect()
    }

    /// Drops the messages, now and later, of all collectives before `below`.
    pub fn retire(&mut self, below: u64, transport: &mut Transport) {
        if below > self.retired_below {
            let scopes = Scope::phases(0, below - 1);
            debug_assert!(!self.running.keys().any(|scope| scopes.contains(scope)), "a running collective retires");
            (self.retired_below, self.latest) = (below, self.latest.max(below));
            self.cancelled.retain(|&collective| collective >= below);
            self.decline(scopes, transport);
        }
    }

    pub fn reopen(&mut self, first: u64) {
        self.retired_below = self.retired_below.min(first);
    }

    /// Posts a receive, which takes an unexpected message if one matches.
    pub fn post(&mut self, step: StepRef, wanted: Pattern, transport: &mut Transport, runs: &mut Runs) {
        if let Some(id) = self.list.post(wanted, step) {
            let mut message = self.take(id);
            if message.attach(step, transport, runs) && !message.fill(&[], runs) {
                self.incoming.insert(id, message);
            }
        }
    }

    /// Takes a channel's next packet. `None` if it is malformed, or its message has been dropped.
    #[inline]
    pub fn handle_write(
        &mut self,
        channel: usize,
        (label, paid): (Label, Option<Time>),
        write: &WriteMsg,
        transport: &mut Transport,
        runs: &mut Runs,
    ) -> Option<()> {
        let id = (channel, write.msgid);
        match label.role {
            Role::Get => {
                let wanted = u64::from_le_bytes(write.payload.try_into().ok()?);
                transport.update_outbox(channel, |outbox| outbox.handle_get(write.msgid, wanted, runs));
            }
            Role::Data => {
                let message = self.incoming.get_mut(&id)?;
                if transport.flows.is_some() {
                    let flowed = (label.word as usize * MAX_PAYLOAD).clamp(message.received, message.end);
                    transport.counters.received += ((flowed - message.received) / MAX_PAYLOAD).saturating_sub(2) as u64;
                    message.received = flowed;
                }
                if message.fill(write.payload, runs) {
                    self.take(id);
                }
            }
            _ => {
                let envelope = Envelope::parse(label.word, write.next?)?;
                let scale = if envelope.is_wide { transport.channels[channel].outbox.scale } else { 1 };
                let received = if envelope.has_flowed && transport.flows.is_some() { envelope.length } else { 0 };
                let unasked = || if received > 0 { (received, 0) } else { eager_part(envelope.length, scale) };
                let (eager, credit) = (label.role == Role::Put).then(unasked).unzip();
                transport.counters.received += (received / MAX_PAYLOAD).saturating_sub(2) as u64;
                (!self.incoming.contains_key(&id)).then_some(())?;
                let (from, place) = (transport.channels[channel].rank, Placement::Unexpected(Vec::new()));
                let (credit, end) = (credit.unwrap_or(0), eager.unwrap_or(0));
                let follows = std::mem::replace(&mut self.latest_channel, channel) == channel;
                let is_worth_a_get =
                    transport.flows.is_some() && follows && received == 0 && envelope.length > FEWEST_FLOW_BYTES;
                let message =
                    Incoming { id, from, envelope, eager, credit, is_worth_a_get, paid, received, end, place };
                self.begin(message, write.payload, transport, runs);
            }
        }
        Some(())
    }

    /// Takes the next payloads of a message that has begun, unless it has been dropped.
    pub fn handle_data<'a>(
        &mut self,
        id: MessageId,
        mut payloads: impl Iterator<Item = &'a [u8; MAX_PAYLOAD]>,
        runs: &mut Runs,
    ) {
        if self.incoming.get_mut(&id).is_some_and(|message| payloads.any(|payload| message.fill(payload, runs))) {
            self.take(id);
        }
    }

    /// Takes a packet of a multicast. Nothing is resent, so it is ignored after a gap, or without its receive.
    pub fn handle_multicast(&mut self, from: u32, write: &MulticastWriteMsg, runs: &mut Runs) -> Option<()> {
        let label = Label::parse(write.rcvtag?)?;
        if label.role == Role::Put {
            let envelope = Envelope::parse(label.word, write.next?)?;
            let scope = self.locate(envelope.scope)?;
            (runs.active[*self.running.get(&scope)?].run.signature == envelope.signature).then_some(())?;
            let pattern = Pattern { scope, multicast: true, from: Some(from), tag: Some(envelope.tag) };
            let step = self.list.take_receive(pattern)?;
            let into = runs.step(step).action.writes().filter(|into| into.len == envelope.length)?;
            self.multicasts.insert(from, IncomingMulticast { step, into, msgid: write.msgid, received: 0 });
        }
        let IncomingMulticast { step, into, msgid, received } = self.multicasts.get_mut(&from)?;
        if (*msgid, *received) == (write.msgid, label.sequence as usize * MAX_PAYLOAD) {
            runs.active[step.run].write(*into, *received, write.payload);
            // In the flow model, an empty packet stands for those that it counts.
            let flowed =
                (label.role == Role::Data && write.payload.is_empty()).then_some(label.word as usize * MAX_PAYLOAD);
            *received = flowed
                .filter(|_| runs.active[step.run].buffer(into.buffer).is_absent())
                .unwrap_or(*received + write.payload.len());
            if *received >= into.len {
                runs.ready.push_back(StepEvent::Deliver(*step, None));
                self.multicasts.remove(&from);
            }
        }
        Some(())
    }

    /// The ranks that a run's started receives wait for.
    pub fn awaited(&self, scope: Scope, run: usize) -> impl Iterator<Item = u32> {
        let receiving = self.incoming.values().filter(move |message| message.is_for(run));
        self.list.awaited(scope).chain(receiving.map(|message| message.from))
    }

    pub fn is_idle(&self) -> bool {
        self.incoming.is_empty()
    }

    /// Widens the scope of a message from the wire; `None` if its collective is over.
    fn locate(&self, scope: Scope) -> Option<Scope> {
        let Scope::Run { collective, phase } = scope else { return Some(scope) };
        let collective = unwrap_collective(collective as u32, self.latest)?;
        let over = collective < self.retired_below || self.cancelled.contains(&collective);
        (!over).then_some(Scope::Run { collective, phase })
    }

    fn begin(&mut self, mut message: Incoming, payload: &[u8], transport: &mut Transport, runs: &mut Runs) {
        transport.channels[message.id.0].backlog.hold(message.credit);
        let Envelope { scope, signature, tag, .. } = message.envelope;
        let Some(scope) = self.locate(scope) else { return message.settle(0, transport) };
        if let Some(&run) = self.running.get(&scope).filter(|&&run| runs.active[run].run.signature != signature) {
            return message.reject(run, transport, runs);
        }
        let pattern = Pattern { scope, multicast: false, from: Some(message.from), tag: Some(tag) };
        match self.list.take_receive(pattern) {
            Some(step) if !message.attach(step, transport, runs) => return,
            Some(_) => {}
            None => self.list.keep(pattern, message.id),
        }
        if !message.fill(payload, runs) {
            self.incoming.insert(message.id, message);
        }
    }

    /// Drops unexpected messages. Asking for none of one lets its sender finish.
    fn decline(&mut self, scopes: RangeInclusive<Scope>, transport: &mut Transport) {
        self.list.extract(scopes, |_| true).into_iter().for_each(|id| self.take(id).settle(0, transport));
    }

    fn take(&mut self, id: MessageId) -> Incoming {
        self.incoming.remove(&id).expect("a message is held until it is delivered or dropped")
    }
}

impl Incoming {
    fn is_for(&self, run: usize) -> bool {
        matches!(self.place, Placement::Receive(step, _) if step.run == run)
    }

    /// Gives it to its receive, with what has come so far. Says whether the receive takes it.
    fn attach(&mut self, step: StepRef, transport: &mut Transport, runs: &mut Runs) -> bool {
        debug_assert!(matches!(self.place, Placement::Unexpected(_)), "a message is matched twice");
        runs.prefetch(step);
        let into = runs.step(step).action.writes().expect("only receives are posted");
        let state = &mut runs.active[step.run];
        if state.run.exact && self.envelope.length != into.len {
            self.reject(step.run, transport, runs);
            return false;
        }
        self.settle(into.len, transport);
        state.flags |= self.envelope.flags;
        state.received = (self.from, self.envelope.tag, self.envelope.length);
        if let Placement::Unexpected(bytes) = std::mem::replace(&mut self.place, Placement::Receive(step, into)) {
            state.write(into, 0, &bytes);
        }
        true
    }

    /// Ends its stay in the backlog: returns its credit, and asks for as much as there is `room` for.
    fn settle(&mut self, room: usize, transport: &mut Transport) {
        let (channel, msgid) = self.id;
        transport.channels[channel].backlog.release(self.credit);
        if self.eager != Some(self.envelope.length) || self.is_worth_a_get {
            let wanted = room.min(self.envelope.length);
            self.end = self.end.max(wanted);
            transport.update_outbox(channel, |outbox| outbox.gets.push_back((msgid, wanted)));
        }
    }

    /// Drops it, and reports that it disagrees with its run.
    fn reject(&mut self, run: usize, transport: &mut Transport, runs: &mut Runs) {
        let (run, rank, signature) = (&runs.active[run].run, self.from, self.envelope.signature);
        runs.events.push_back(Event::Mismatch { context: run.context, collective: run.collective, rank, signature });
        self.settle(0, transport);
    }

    /// Adds bytes, and says whether that has delivered it: it is whole and has a receive.
    #[inline]
    fn fill(&mut self, payload: &[u8], runs: &mut Runs) -> bool {
        let (offset, payload) = (self.received, &payload[..payload.len().min(self.end - self.received)]);
        self.received += payload.len();
        match self.place {
            Placement::Unexpected(ref mut bytes) => {
                bytes.reserve_exact(if payload.is_empty() { 0 } else { self.end - offset });
                bytes.extend_from_slice(payload);
                false
            }
            Placement::Receive(step, into) => {
                runs.active[step.run].write(into, offset, payload);
                runs.ready.extend((self.received == self.end).then_some(StepEvent::Deliver(step, self.paid)));
                self.received == self.end
            }
        }
    }
}
