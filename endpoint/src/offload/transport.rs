//! The reliable transport: a channel to each peer, which delivers packets once and in order.
//!
//! It sends the messages that it is given, and hands on the packets that come. It does not know which receive they are for.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::sync::Arc;

use genz_collective::{Congestion, Counters, GroupPlan, PollTimer, RankSet, Timers};
use genz_fabric::adaptive::MAY_MOVE;
use genz_fabric::flow::{Edge, Edges, FlowHandle, FlowRequest, Links, Traffic};
use genz_fabric::routes::Routes;
use genz_fabric::{Span, Time};
use genz_wire::ack::{Ack, reason};
use genz_wire::message::{MulticastWriteMsg, WriteMsg};
use genz_wire::train::Train;
use genz_wire::{GlobalId, Header, MAX_PAYLOAD, Packet, patch};
use slab::Slab;
use smallvec::smallvec;

use crate::stream_flow::NO_CHANNEL;

use super::bulk::InTransit;
use super::outbox::{CREDIT, Outbox, Outgoing};
use super::packet::{Label, MASK_24, Receipt, Role};
use super::run::{Event, Runs};
use super::window::{Receiver, RetransmitBuffer, Sender};

/// How many unexpected messages a receiver holds for each peer before it says that it is not ready.
///
/// Credit lets in 8,192 at most. The others are offers, each of which keeps a send open at the peer.
const MAX_UNEXPECTED: usize = 65_536;

#[derive(Debug, Default)]
pub struct Transport {
    pub counters: Counters,
    pub channels: Slab<Channel>,
    /// Each context's group, and our rank in it.
    pub groups: BTreeMap<u32, (Arc<GroupPlan>, u32)>,
    /// Channels by the peer's address, our context and their path.
    directory: BTreeMap<(GlobalId, u32, u8), usize>,
    /// For an endpoint with several links.
    routes: Option<Arc<Routes>>,
    copies: RetransmitBuffer,
    /// With their contexts.
    multicasts: VecDeque<(u32, Outgoing)>,
    next_multicast: u32,
    /// By port, as far as any has been used.
    queues: Vec<PortQueue>,
    deadlines: BinaryHeap<Reverse<(Time, usize)>>,
    /// In the flow model, the flows that it has yet to ask for. Boxed, since most endpoints never have any.
    #[expect(clippy::box_collection)]
    pub flows: Option<Box<VecDeque<FlowRequest>>>,
}

#[derive(Debug, Default)]
struct PortQueue {
    /// Channels that owe an acknowledgment, a report or a poll, which go before any data.
    urgent: VecDeque<usize>,
    /// Whose packet leaves next: a channel's, or for `None` a multicast's. Taking turns interleaves concurrent sends.
    turns: VecDeque<Option<usize>>,
    /// The channel that was given a message last.
    latest: Option<usize>,
}

/// Both directions between one of this endpoint's contexts and one member of its group.
#[derive(Debug)]
pub struct Channel {
    /// The peer's rank.
    pub rank: u32,
    pub addressing: Addressing,
    pub outbox: Outbox,
    pub backlog: Backlog,
    sender: Sender,
    receiver: Receiver,
    owed: PendingAck,
    /// Whether a packet has come with ECN set since the last report.
    is_marked: bool,
    /// Whether the peer has polled since its last numbered packet. The next may be one sent again, which cannot ask.
    was_polled: bool,
    port: usize,
    /// In the flow model, the length of an empty packet.
    header_bytes: Option<usize>,
    is_adaptive: bool,
    /// Whether it stands in its port's turns.
    has_turn: bool,
    timers: Timers,
    poll_timer: PollTimer,
    /// The time of its one live entry in [`Transport::deadlines`]. Packets move the timer and leave the heap alone.
    armed: Time,
    /// When it last sent a packet or had an answer, if only that the peer is not ready.
    silent_since: Time,
    /// How long a full window has held it up in all, and since when it does now.
    blocked: (Span, Option<Time>),
}

/// What every packet of a channel carries.
#[derive(Debug)]
pub struct Addressing {
    pub context: u32,
    peer_context: u32,
    epoch: u16,
    path: u8,
    header: Header,
}

/// The peer's messages that no receive has taken yet.
#[derive(Debug, Default)]
pub struct Backlog {
    messages: usize,
    credit: usize,
    /// All the credit returned so far, as the wire has it.
    returned: u32,
}

/// The unnumbered packets that the peer is due.
#[derive(Debug, Default, PartialEq)]
struct PendingAck {
    /// The `tag` of the latest request to acknowledge.
    ack: Option<u16>,
    /// The stamp of the latest poll to answer.
    report: Option<u32>,
    poll: bool,
}

impl Transport {
    /// Forgets a context, with all that it had to send.
    pub fn leave(&mut self, context: u32) {
        self.groups.remove(&context);
        for (_, index) in self.directory.extract_if(.., |&(_, owner, _), _| owner == context) {
            let mut channel = self.channels.remove(index);
            channel.sender.acknowledge(channel.sender.next_sequence(), &mut self.copies);
        }
        let is_open = |index: usize| self.channels.contains(index);
        for PortQueue { urgent, turns, .. } in &mut self.queues {
            urgent.retain(|&index| is_open(index));
            turns.retain(|turn| turn.is_none_or(is_open));
        }
        self.deadlines.retain(|&Reverse((_, index))| is_open(index));
        self.multicasts.retain(|&(owner, _)| owner != context);
    }

    /// Puts each channel on the port that these routes give it.
    pub fn reroute(&mut self, routes: Arc<Routes>) {
        self.routes = Some(routes);
        for index in Vec::from_iter(self.channels.iter().map(|(index, _)| index)) {
            let Channel { addressing: Addressing { context, path, .. }, rank, .. } = self.channels[index];
            self.channels[index].port = self.port_to(context, rank, path);
        }
        for (port, PortQueue { urgent, turns, .. }) in std::mem::take(&mut self.queues).into_iter().enumerate() {
            urgent.into_iter().for_each(|index| self.queue(self.channels[index].port).urgent.push_back(index));
            turns.into_iter().for_each(|turn| {
                self.queue(turn.map_or(port, |index| self.channels[index].port)).turns.push_back(turn)
            });
        }
    }

    /// Queues a message for a rank of the context's group, or for `None` a multicast. `nic` chooses among equal links.
    pub fn send(&mut self, context: u32, to: Option<u32>, nic: u8, mut message: Outgoing) {
        if let Some(to) = to {
            let path = if nic == 0 { 0 } else { nic % self.ports_to(context, to).len() as u8 };
            let index = self.channel_to(context, to, path);
            message.follows = self.queue(self.channels[index].port).latest.replace(index) == Some(index);
            return self.update_outbox(index, |outbox| outbox.push(message));
        }
        self.multicasts.push_back((context, message.unasked(self.next_multicast)));
        self.next_multicast = self.next_multicast.wrapping_add(1);
        self.wake_multicast();
    }

    pub fn channels_of(&self, context: u32) -> impl Iterator<Item = (usize, &Channel)> {
        self.channels.iter().filter(move |(_, channel)| channel.addressing.context == context)
    }

    /// Takes all that is in flight to these ranks for lost.
    pub fn resend(&mut self, context: u32, is_chosen: impl Fn(u32) -> bool) {
        let chosen =
            self.channels_of(context).filter(|(_, channel)| !channel.sender.is_idle() && is_chosen(channel.rank));
        for index in Vec::from_iter(chosen.map(|(index, _)| index)) {
            self.channels[index].sender.lose_all();
            self.wake(index);
        }
    }

    /// Changes what a channel has to send.
    pub fn update_outbox(&mut self, index: usize, change: impl FnOnce(&mut Outbox)) {
        change(&mut self.channels[index].outbox);
        self.wake(index);
    }

    pub fn request_flow(&mut self, request: FlowRequest) {
        self.flows.as_mut().expect("only the flow model has flows").push_back(request);
    }

    pub fn handle_flow_end(&mut self, tag: u32) {
        if self.channels.contains(tag as usize) {
            self.wake(tag as usize);
        }
        self.wake_multicast();
    }

    /// Stops sending from the buffers of a run.
    pub fn withdraw(&mut self, run: usize) {
        self.multicasts.retain(|(_, message)| !message.is_of(run));
        self.channels.iter_mut().for_each(|(_, channel)| channel.outbox.withdraw(run));
    }

    /// Takes a Write MSG packet, and gives `deliver` those of its channel whose turn has come. `None` if it is ignored.
    #[inline]
    pub fn handle_write(
        &mut self,
        now: Time,
        packet: Packet,
        mut deliver: impl FnMut(&mut Self, usize, Label, &WriteMsg),
    ) -> Option<()> {
        let (label, write) = parse(packet)?;
        let index = self.admit(&write.header, write.rspctxid, write.reqctxid, (label.epoch, label.path))?;
        match label.role {
            Role::Poll => {
                let channel = &mut self.channels[index];
                channel.was_polled = channel.timers.backs_off;
                self.owe(index, |owed| owed.report = Some(write.msgid));
            }
            Role::Report | Role::Gap => {
                self.acknowledge(now, index, label.sequence, label.word)?;
                let poll_stamp = (label.role == Role::Report).then_some(write.msgid);
                let Channel { sender, timers, .. } = &mut self.channels[index];
                if sender.find_lost(&RankSet::from_bitmap(write.payload), poll_stamp) && timers.backs_off {
                    sender.slow_down(Congestion::Loss);
                } else if label.echo {
                    sender.slow_down(Congestion::Mark);
                }
                self.wake(index);
            }
            Role::Put | Role::Offer | Role::Data | Role::Get => {
                let channel = &mut self.channels[index];
                let (had_gap, was_polled) = (channel.receiver.has_gap(), std::mem::take(&mut channel.was_polled));
                channel.is_marked |= write.header.ecn;
                if !channel.backlog.is_full() && channel.receiver.accept(label.sequence, packet.bytes()) {
                    deliver(self, index, label, &write);
                    while let Some(early) = self.channels[index].receiver.next_early() {
                        let (label, write) = Packet::new(&early).ok().and_then(parse).expect("it parsed when it came");
                        deliver(self, index, label, &write);
                    }
                }
                if label.ask || was_polled || had_gap != self.channels[index].receiver.has_gap() {
                    self.owe(index, |owed| owed.ack = Some(write.header.tag));
                }
            }
        }
        Some(())
    }

    /// Takes a whole train if it only continues a message, in order. Gives its channel and its `msgid`.
    pub fn accept_train(&mut self, train: Train<'_>) -> Option<(usize, u32)> {
        let (label, write) = parse(train.run().first()).filter(|(label, _)| label.role == Role::Data && !label.ask)?;
        let index = self.admit(&write.header, write.rspctxid, write.reqctxid, (label.epoch, label.path))?;
        let Channel { receiver, backlog, was_polled, is_marked, .. } = &mut self.channels[index];
        *is_marked |= write.header.ecn;
        let is_plain = !*was_polled && !backlog.is_full();
        (is_plain && receiver.accept_all(label.sequence, train.run().count())).then_some((index, write.msgid))
    }

    /// Takes an acknowledgment. `None` if it is ignored.
    pub fn handle_ack(&mut self, now: Time, packet: Packet) -> Option<()> {
        let ack = Ack::parse(packet).ok()?;
        let receipt = Receipt::parse(ack.next?)?;
        let index = self.admit(&ack.header, receipt.reqctxid, receipt.rspctxid, (receipt.epoch, 0))?;
        self.acknowledge(now, index, receipt.expected, receipt.returned)
    }

    /// The context and the sender's rank of a multicast that has a group's address, access key and epoch (P1).
    pub fn admit_multicast(&self, write: &MulticastWriteMsg) -> Option<(u32, u32)> {
        let (header, epoch) = (write.header, Label::parse(write.rcvtag?)?.epoch);
        let is_for = |plan: &GroupPlan| (plan.multicast, plan.akey, plan.epoch) == (header.dst, header.akey, epoch);
        let (&context, (plan, _)) = self.groups.iter().find(|(_, (plan, _))| is_for(plan))?;
        Some((context, plan.rank_at(header.src)?))
    }

    /// Polls the peers that are overdue (P10, P12), and reports those that have long been silent.
    pub fn handle_timeout(&mut self, now: Time, events: &mut VecDeque<Event>) {
        while let Some(&Reverse((at, index))) = self.deadlines.peek().filter(|&&Reverse((at, _))| at <= now) {
            self.deadlines.pop();
            let channel = &mut self.channels[index];
            if channel.armed != at {
                continue;
            }
            channel.armed = Time::NEVER;
            if channel.sender.is_idle() {
                continue;
            } else if channel.poll_timer.expired(now, &channel.timers) {
                let lasted = now - channel.silent_since;
                if lasted >= channel.timers.ping_interval() {
                    let (context, rank) = (channel.addressing.context, channel.rank);
                    events.push_back(Event::Silence { context, rank, lasted });
                }
                self.owe(index, |owed| owed.poll = true);
            }
            self.arm(index);
        }
    }

    /// Encodes a port's next packet. Gives its length, and whether it is for this endpoint itself.
    #[inline]
    pub fn poll_transmit(
        &mut self,
        now: Time,
        port: usize,
        runs: &mut Runs,
        space: &mut [u8],
    ) -> Option<(usize, bool)> {
        if let Some(index) = self.queues.get_mut(port)?.urgent.pop_front() {
            return Some((self.transmit_owed(index, space), self.channels[index].addressing.is_loopback()));
        }
        // A turn comes to nothing if its message has been withdrawn, or its lost packet acknowledged.
        loop {
            let turn = self.queues[port].turns.pop_front()?;
            let len = match turn {
                Some(index) => self.transmit_numbered(now, index, runs, space),
                None => self.transmit_multicast(port, runs, space),
            };
            if let Some(len) = len {
                return Some((len, turn.is_some_and(|index| self.channels[index].addressing.is_loopback())));
            }
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.deadlines.peek().filter(|_| !self.copies.is_empty()).map(|&Reverse((at, _))| at)
    }

    pub fn is_idle(&self) -> bool {
        self.queues.iter().all(|queue| queue.urgent.is_empty())
            && self.copies.is_empty()
            && self.channels.iter().all(|(_, to)| to.outbox.is_empty())
    }

    /// The channel from a context to a rank of its group, made on first use.
    fn channel_to(&mut self, context: u32, rank: u32, path: u8) -> usize {
        let (plan, own_rank) = &self.groups[&context];
        let (ours, peer) = (&plan.members[*own_rank as usize], &plan.members[rank as usize]);
        if let Some(&index) = self.directory.get(&(peer.address, context, path)) {
            return index;
        }
        let port = self.port_to(context, rank, path);
        *self.directory.entry((peer.address, context, path)).or_insert_with(|| {
            let header = Header { akey: plan.akey, ..Header::new(ours.address, peer.address) };
            self.channels.insert(Channel {
                rank,
                addressing: Addressing { context, peer_context: peer.context, epoch: plan.epoch, path, header },
                port,
                header_bytes: None,
                is_adaptive: plan.messages.is_adaptive,
                outbox: Outbox::new(
                    plan.messages.eager_scale,
                    self.flows.is_some().then(|| InTransit::new(queued_bytes(plan))),
                ),
                backlog: Backlog::default(),
                sender: Sender::new(plan.message_window()),
                receiver: Receiver::new(plan.message_window()),
                is_marked: false,
                was_polled: false,
                owed: PendingAck::default(),
                has_turn: false,
                timers: plan.timers,
                poll_timer: PollTimer::prompt(own_rank << 16 ^ rank),
                armed: Time::NEVER,
                silent_since: Time::ZERO,
                blocked: (Span::ZERO, None),
            })
        })
    }

    /// The best ports from a context to a rank of its group.
    fn ports_to(&self, context: u32, rank: u32) -> Vec<usize> {
        let (plan, own_rank) = &self.groups[&context];
        let ends = |routes: &Arc<Routes>| routes.first_ports(plan.vertex(*own_rank).node, plan.vertex(rank).node);
        self.routes.as_ref().map_or(vec![0], ends)
    }

    fn port_to(&self, context: u32, rank: u32, path: u8) -> usize {
        let ports = self.ports_to(context, rank);
        ports[usize::from(path) % ports.len()]
    }

    #[inline]
    fn queue(&mut self, port: usize) -> &mut PortQueue {
        if port >= self.queues.len() {
            self.queues.reserve_exact(port + 1 - self.queues.len());
            self.queues.resize_with(port + 1, PortQueue::default);
        }
        &mut self.queues[port]
    }

    /// Gives the oldest multicast a turn at its group's port.
    fn wake_multicast(&mut self) {
        if let Some(port) = self.multicast_port().filter(|&port| !self.queue(port).turns.contains(&None)) {
            self.queue(port).turns.push_back(None);
        }
    }

    fn multicast_port(&self) -> Option<usize> {
        let (plan, rank) = &self.groups[&self.multicasts.front()?.0];
        Some(plan.vertex(*rank).port.into())
    }

    /// The channel of a packet that comes from a member, with the group's contexts, access key and epoch (P1).
    #[inline]
    fn admit(&mut self, header: &Header, context: u32, peer_context: u32, (epoch, path): (u16, u8)) -> Option<usize> {
        let index = match self.directory.get(&(header.src, context, path)) {
            Some(&index) => index,
            None => self.channel_to(context, self.groups.get(&context)?.0.rank_at(header.src)?, path),
        };
        let known = &self.channels[index].addressing;
        let known = (known.header.src, known.header.akey, known.peer_context, known.epoch);
        ((header.dst, header.akey, peer_context, epoch) == known).then_some(index)
    }

    fn acknowledge(&mut self, now: Time, index: usize, expected: u32, returned: u32) -> Option<()> {
        let channel = &mut self.channels[index];
        channel.silent_since = now;
        let count = channel.sender.acknowledge(expected, &mut self.copies)?;
        channel.outbox.refund(returned);
        if count > 0 {
            channel.poll_timer.progress(now, &channel.timers, true);
            self.arm(index);
            self.wake(index);
        }
        Some(())
    }

    #[inline]
    fn arm(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        if let Some(deadline) = channel.poll_timer.deadline().filter(|&deadline| deadline < channel.armed) {
            channel.armed = deadline;
            self.deadlines.push(Reverse((deadline, index)));
        }
    }

    /// Gives a channel a turn if it has a numbered packet to send, and may.
    #[inline]
    fn wake(&mut self, index: usize) {
        let &mut Channel { ref sender, ref outbox, ref mut has_turn, port, .. } = &mut self.channels[index];
        if !*has_turn && (sender.has_lost() || sender.has_room() && outbox.is_ready()) {
            *has_turn = true;
            self.queue(port).turns.push_back(Some(index));
        }
    }

    fn owe(&mut self, index: usize, add: impl FnOnce(&mut PendingAck)) {
        if self.channels[index].owed == PendingAck::default() {
            self.queue(self.channels[index].port).urgent.push_back(index);
        }
        add(&mut self.channels[index].owed);
    }

    fn transmit_owed(&mut self, index: usize, space: &mut [u8]) -> usize {
        let Channel { addressing, backlog, sender, receiver, owed, is_marked, port, .. } = &mut self.channels[index];
        debug_assert_ne!(*owed, PendingAck::default(), "an urgent channel owes nothing");
        let (tag, stamp, expected) = (owed.ack.take(), owed.report.take(), receiver.expected());
        let echo = (tag.is_some() || stamp.is_some()) && std::mem::take(is_marked);
        let mut unnumbered = |role, msgid, payload: &[u8]| {
            let write = WriteMsg { unreliable: true, msgid, msgsz: 1, payload, ..WriteMsg::default() };
            addressing.encode(Label { sequence: expected, echo, ..Label::new(role, backlog.returned) }, write, space)
        };
        if tag.is_none() && stamp.is_none() {
            owed.poll = false;
            self.counters.polls += 1;
            return unnumbered(Role::Poll, sender.stamp(), &[]);
        }
        if owed.poll {
            self.queues[*port].urgent.push_back(index);
        }
        // An acknowledgment has no room for the path.
        if addressing.path > 0 && backlog.is_full() {
            return unnumbered(Role::Gap, 0, &[]);
        }
        // A report would have the peer resend what a full backlog can only refuse again.
        if !backlog.is_full() && (stamp.is_some() || receiver.has_gap() || echo || addressing.path > 0) {
            let role = if stamp.is_some() { Role::Report } else { Role::Gap };
            return unnumbered(role, stamp.unwrap_or(0), receiver.held().chunk(0));
        }
        let Addressing { context: rspctxid, peer_context: reqctxid, epoch, header, .. } = *addressing;
        let receipt = Receipt { expected, epoch, reqctxid, rspctxid, returned: backlog.returned };
        let reason = if backlog.is_full() { reason::RESP_NOT_READY_0 } else { reason::NO_ERROR };
        let header = Header { tag: tag.unwrap_or(expected as u16 & 0xfff), ..header };
        Ack { header, reason, next: Some(receipt.encode()) }.encode(space)
    }

    #[inline]
    fn transmit_numbered(&mut self, now: Time, index: usize, runs: &mut Runs, space: &mut [u8]) -> Option<usize> {
        if self.flows.is_some() {
            self.advance_flows(index, runs, space);
        }
        let may_move = self.may_move(index);
        let Channel { addressing, outbox, sender, has_turn, .. } = &mut self.channels[index];
        debug_assert!(*has_turn, "a channel sends out of turn");
        let was_idle = sender.is_idle();
        *has_turn = false;
        let len = if let Some(len) = sender.resend(&self.copies, space) {
            self.counters.retransmissions += 1;
            // What has been lost once may be lost again, and a poll right behind it finds out in one round trip.
            // In a queue so full that the window has closed, that would only keep it full.
            if !sender.has_lost() && sender.width() > 1 {
                self.owe(index, |owed| owed.poll = true);
            }
            len
        } else if sender.has_room() && outbox.is_ready() {
            let mut may_lead = false;
            let size = outbox.transmit(runs, |label, write| {
                let label = Label { sequence: sender.next_sequence(), ask: sender.asks(label.ask), ..label };
                // 0 stands for 2,048.
                may_lead = label.role == Role::Data && !label.ask && (write.woff + 1) & 0x7ff != write.msgsz;
                addressing.encode(label, write, space)
            })?;
            sender.sent(&space[..size], &mut self.copies);
            if may_move {
                // Not in the copy, which may be sent again while others are in flight.
                patch::set_vc(&mut space[..size], MAY_MOVE);
                size
            } else if may_lead && space.len() >= 2 * size && outbox.in_transit.is_none() && !addressing.is_loopback() {
                let len = outbox.extend(runs, space, size, sender.room_unasked());
                sender.sent_unasked(&space[size..len], size, &mut self.copies);
                len
            } else {
                size
            }
        } else {
            return None;
        };
        let Channel { poll_timer, timers, silent_since, blocked: (total, since), sender, outbox, .. } =
            &mut self.channels[index];
        if let Some(began) = std::mem::replace(since, (!sender.has_room() && outbox.is_ready()).then_some(now)) {
            *total = *total + (now - began);
            self.counters.blocked_ps = self.counters.blocked_ps.max(total.as_ps());
        }
        *silent_since = now;
        if was_idle {
            poll_timer.progress(now, timers, true)
        } else {
            poll_timer.activity(now, timers)
        }
        self.arm(index);
        self.wake(index);
        Some(len)
    }

    /// Whether switches may give a channel's next packet a new route. They know a flow by its two addresses, so no other
    /// channel to that peer may have anything in flight either (P11).
    #[inline]
    fn may_move(&self, index: usize) -> bool {
        let Channel { is_adaptive, sender, addressing, .. } = &self.channels[index];
        let siblings = (addressing.header.dst, 0, 0)..=(addressing.header.dst, u32::MAX, u8::MAX);
        *is_adaptive
            && sender.is_idle()
            && self.directory.range(siblings).all(|(_, &other)| self.channels[other].sender.is_idle())
    }

    /// Asks for the flows of a channel that are due.
    fn advance_flows(&mut self, index: usize, runs: &mut Runs, space: &mut [u8]) {
        let Channel { addressing, outbox, rank, port, header_bytes, .. } = &mut self.channels[index];
        outbox.advance_flows(runs, |links, bytes, weight, handle| {
            let (plan, own_rank) = &self.groups[&addressing.context];
            let header = *header_bytes
                .get_or_insert_with(|| addressing.encode(Label::new(Role::Data, 0), WriteMsg::default(), space));
            let (from, to, own) = (plan.vertex(*own_rank).node, plan.vertex(*rank).node, bulk_traffic(bytes, header));
            let edges = smallvec![Edge { from, port: *port as u8, to, links, own, on_trip: true, ..Edge::default() }];
            self.counters.sent += if links != Links::Rest { own.packets } else { 0 };
            let request =
                bulk_request(edges, own.packets as f64 / f64::from(plan.message_window()), index as u32, handle);
            self.flows.as_mut().expect("only the flow model has flows").push_back(FlowRequest { weight, ..request });
        });
    }

    fn transmit_multicast(&mut self, port: usize, runs: &mut Runs, space: &mut [u8]) -> Option<usize> {
        if self.multicast_port()? != port {
            self.wake_multicast();
            return None;
        }
        let (context, message) = self.multicasts.front_mut()?;
        let (plan, rank) = &self.groups[context];
        let header = Header { akey: plan.akey, ..Header::new(plan.vertex(*rank).address, plan.multicast) };
        if let Some((bytes, handle)) = message.start_flow() {
            let (from, write) =
                (plan.vertex(*rank), MulticastWriteMsg { header, rcvtag: Some([0; 12]), ..Default::default() });
            let edge = Edge {
                from: from.node,
                port: from.port,
                shared: bulk_traffic(bytes, write.encode(space)),
                ..Edge::default()
            };
            let request = bulk_request(
                plan.members.iter().map(|to| Edge { to: to.node, ..edge }).collect(),
                0.0,
                NO_CHANNEL,
                handle,
            );
            self.counters.sent += edge.shared.packets;
            self.request_flow(request);
            return None;
        } else if message.is_flowing() {
            return None;
        }
        let len = message.transmit(Role::Put, runs, |label, WriteMsg { msgid, woff, msgsz, payload, next, .. }| {
            let rcvtag = Some(Label { epoch: plan.epoch, ..label }.encode());
            MulticastWriteMsg { header, msgid, woff, msgsz, rcvtag, payload, next, ..Default::default() }.encode(space)
        });
        if !message.go_on(runs) {
            self.multicasts.pop_front();
        }
        self.wake_multicast();
        Some(len)
    }
}

impl Channel {
    pub fn last_progress(&self) -> Option<Time> {
        self.poll_timer.since()
    }
}

impl Addressing {
    fn is_loopback(&self) -> bool {
        self.header.src == self.header.dst
    }

    #[inline]
    fn encode(&self, label: Label, write: WriteMsg, space: &mut [u8]) -> usize {
        let header = Header { tag: label.sequence as u16 & 0xfff, ..self.header };
        let rcvtag = Some(Label { epoch: self.epoch, path: self.path, ..label }.encode());
        WriteMsg { header, reqctxid: self.context, rspctxid: self.peer_context, rcvtag, ..write }.encode(space)
    }
}

impl Backlog {
    pub fn hold(&mut self, credit: usize) {
        (self.messages, self.credit) = (self.messages + 1, self.credit + credit);
    }

    pub fn release(&mut self, credit: usize) {
        (self.messages, self.credit) = (self.messages - 1, self.credit - credit);
        self.returned = (self.returned + credit as u32) & MASK_24;
    }

    /// Whether the peer has sent more unexpected messages than it may.
    #[inline]
    fn is_full(&self) -> bool {
        self.messages >= MAX_UNEXPECTED || self.credit > CREDIT
    }
}

/// How much of a channel's window can stand in queues. The rest is on the wires, or waits to be acknowledged.
fn queued_bytes(plan: &GroupPlan) -> usize {
    plan.message_window() as usize * MAX_PAYLOAD * 3 / 4
}

/// The packets that would carry so many bytes of a message, less the two headers that cross as real packets.
fn bulk_traffic(bytes: usize, header: usize) -> Traffic {
    Traffic::new(bytes.div_ceil(MAX_PAYLOAD).saturating_sub(2) as u64, header, bytes as u64)
}

fn bulk_request(edges: Edges, round_trips: f64, tag: u32, handle: &FlowHandle) -> FlowRequest {
    FlowRequest { joint: None, edges, round_trips, weight: 1.0, head_start: 0.0, tag, watch: handle.watch() }
}

#[inline(always)]
fn parse(packet: Packet<'_>) -> Option<(Label, WriteMsg<'_>)> {
    let write = WriteMsg::parse(packet).ok()?;
    Some((Label::parse(write.rcvtag?)?, write))
}
