//! The transport: it finds the channel of each packet and message, and lets channels and multicasts take turns at the ports.
//!
//! It sends the messages that it is given, and hands on the packets that come. It does not know which receive they are for.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::sync::Arc;

use genz_collective::{Counters, GroupPlan};
use genz_fabric::Time;
use genz_fabric::flow::FlowRequest;
use genz_fabric::routes::Routes;
use genz_wire::ack::Ack;
use genz_wire::message::{MulticastWriteMsg, WriteMsg};
use genz_wire::train::Train;
use genz_wire::{GlobalId, Header, Packet};
use slab::Slab;

use super::channel::{Addressing, Channel, PendingAck};
use super::multicast::Multicasts;
use super::outbox::{Outbox, Outgoing};
use super::packet::{Label, Receipt, Role};
use super::run::{Event, Runs};
use super::window::RetransmitBuffer;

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
    multicasts: Multicasts,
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
        self.multicasts.leave(context);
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
        let (plan, rank) = &self.groups[&context];
        self.multicasts.push(context, plan, *rank, message);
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
        self.multicasts.withdraw(run);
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
                self.channels[index].handle_report(label, &write);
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
            let channel = &mut self.channels[index];
            let len = channel.transmit_owed(&mut self.counters, space);
            if channel.owed.poll {
                self.queues[port].urgent.push_back(index);
            }
            return Some((len, channel.addressing.is_loopback()));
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
        let key = (plan.vertex(rank).address, context, path);
        if let Some(&index) = self.directory.get(&key) {
            return index;
        }
        let (port, may_flow) = (self.port_to(context, rank, path), self.flows.is_some());
        let index = self.channels.insert(Channel::new(plan, context, [*own_rank, rank], path, port, may_flow));
        self.directory.insert(key, index);
        index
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
        if let Some(port) = self.multicasts.port().filter(|&port| !self.queue(port).turns.contains(&None)) {
            self.queue(port).turns.push_back(None);
        }
    }

    /// The channel of a packet that comes from a member, with the group's contexts, access key and epoch (P1).
    #[inline]
    fn admit(&mut self, header: &Header, context: u32, peer_context: u32, (epoch, path): (u16, u8)) -> Option<usize> {
        let index = match self.directory.get(&(header.src, context, path)) {
            Some(&index) => index,
            None => self.channel_to(context, self.groups.get(&context)?.0.rank_at(header.src)?, path),
        };
        self.channels[index].addressing.admits(header, peer_context, epoch).then_some(index)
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

    #[inline]
    fn transmit_numbered(&mut self, now: Time, index: usize, runs: &mut Runs, space: &mut [u8]) -> Option<usize> {
        if let Some(flows) = &mut self.flows {
            let channel = &mut self.channels[index];
            let (plan, own_rank) = &self.groups[&channel.addressing.context];
            self.counters.sent += channel.advance_flows(plan, *own_rank, index as u32, runs, flows, space);
        }
        let (may_move, channel) = (self.may_move(index), &mut self.channels[index]);
        debug_assert!(channel.has_turn, "a channel sends out of turn");
        channel.has_turn = false;
        let (len, wants_poll) = channel.transmit(now, may_move, runs, &mut self.copies, &mut self.counters, space)?;
        if wants_poll {
            self.owe(index, |owed| owed.poll = true);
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

    fn transmit_multicast(&mut self, port: usize, runs: &mut Runs, space: &mut [u8]) -> Option<usize> {
        if self.multicasts.port()? != port {
            self.wake_multicast();
            return None;
        }
        if let Some((request, packets)) = self.multicasts.start_flow(space) {
            self.counters.sent += packets;
            self.request_flow(request);
            return None;
        }
        let len = self.multicasts.transmit(runs, space)?;
        self.wake_multicast();
        Some(len)
    }
}

#[inline(always)]
fn parse(packet: Packet<'_>) -> Option<(Label, WriteMsg<'_>)> {
    let write = WriteMsg::parse(packet).ok()?;
    Some((Label::parse(write.rcvtag?)?, write))
}
