//! One reliable channel to a peer: its state, and the packets that it sends.

use std::collections::VecDeque;

use genz_collective::{Congestion, Counters, GroupPlan, PollTimer, RankSet, Timers};
use genz_fabric::adaptive::MAY_MOVE;
use genz_fabric::flow::{Edge, FlowRequest, Links};
use genz_fabric::meter::{Mark, MessageId};
use genz_fabric::{Span, Time};
use genz_wire::ack::{Ack, reason};
use genz_wire::message::WriteMsg;
use genz_wire::{Header, MAX_PAYLOAD, patch};
use smallvec::smallvec;

use super::bulk::{InTransit, bulk_request, bulk_traffic};
use super::outbox::{CREDIT, Outbox};
use super::packet::{Label, MASK_24, Receipt, Role, pair};
use super::run::Runs;
use super::window::{Receiver, RetransmitBuffer, Sender};

/// How many unexpected messages a receiver holds for each peer before it says that it is not ready.
///
/// Credit lets in 8,192 at most. The others are offers, each of which keeps a send open at the peer.
const MAX_UNEXPECTED: usize = 65_536;

/// Both directions between one of this endpoint's contexts and one member of its group.
#[derive(Debug)]
pub struct Channel {
    /// The peer's rank.
    pub rank: u32,
    pub addressing: Addressing,
    pub outbox: Outbox,
    pub backlog: Backlog,
    pub sender: Sender,
    pub receiver: Receiver,
    pub owed: PendingAck,
    /// Whether a packet has come with ECN set since the last report.
    pub is_marked: bool,
    /// Whether the peer has polled since its last numbered packet. The next may be one sent again, which cannot ask.
    pub was_polled: bool,
    pub port: usize,
    /// In the flow model, the length of an empty packet.
    header_bytes: Option<usize>,
    pub is_adaptive: bool,
    /// Whether it stands in its port's turns.
    pub has_turn: bool,
    pub timers: Timers,
    pub poll_timer: PollTimer,
    /// The time of its one live entry in the transport's deadlines. Packets move the timer and leave the heap alone.
    pub armed: Time,
    /// When it last sent a packet or had an answer, if only that the peer is not ready.
    pub silent_since: Time,
    /// How long a full window has held it up in all, and since when it does now.
    blocked: (Span, Option<Time>),
}

/// What every packet of a channel carries.
#[derive(Debug)]
pub struct Addressing {
    pub context: u32,
    peer_context: u32,
    epoch: u16,
    pub path: u8,
    pub header: Header,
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
pub struct PendingAck {
    /// The `tag` of the latest request to acknowledge.
    pub ack: Option<u16>,
    /// The stamp of the latest poll to answer.
    pub report: Option<u32>,
    pub poll: bool,
}

impl Channel {
    pub fn new(
        plan: &GroupPlan,
        context: u32,
        [own_rank, rank]: [u32; 2],
        path: u8,
        port: usize,
        may_flow: bool,
    ) -> Self {
        let peer = plan.vertex(rank);
        let header = Header { akey: plan.akey, ..Header::new(plan.vertex(own_rank).address, peer.address) };
        Self {
            rank,
            addressing: Addressing { context, peer_context: peer.context, epoch: plan.epoch, path, header },
            port,
            header_bytes: None,
            is_adaptive: plan.messages.is_adaptive,
            outbox: Outbox::new(plan.messages.eager_scale, may_flow.then(|| InTransit::new(queued_bytes(plan)))),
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
        }
    }

    pub fn last_progress(&self) -> Option<Time> {
        self.poll_timer.since()
    }

    /// Takes what a report or a gap says of loss and congestion, once its acknowledgment has been taken.
    pub fn handle_report(&mut self, label: Label, write: &WriteMsg) {
        let poll_stamp = (label.role == Role::Report).then_some(write.msgid);
        if self.sender.find_lost(&RankSet::from_bitmap(write.payload), poll_stamp) && self.timers.backs_off {
            self.sender.slow_down(Congestion::Loss);
        } else if label.echo {
            self.sender.slow_down(Congestion::Mark);
        }
    }

    /// Encodes an acknowledgment, a report or a poll. A poll that is due with one of the others stays owed.
    pub fn transmit_owed(&mut self, counters: &mut Counters, space: &mut [u8]) -> usize {
        let Self { addressing, backlog, sender, receiver, owed, is_marked, .. } = self;
        debug_assert_ne!(*owed, PendingAck::default(), "an urgent channel owes nothing");
        let (tag, stamp, expected) = (owed.ack.take(), owed.report.take(), receiver.expected());
        let echo = (tag.is_some() || stamp.is_some()) && std::mem::take(is_marked);
        let mut unnumbered = |role, msgid, payload: &[u8]| {
            let write = WriteMsg { unreliable: true, msgid, msgsz: 1, payload, ..WriteMsg::default() };
            addressing.encode(Label { sequence: expected, echo, ..Label::new(role, backlog.returned) }, write, space)
        };
        if tag.is_none() && stamp.is_none() {
            owed.poll = false;
            counters.polls += 1;
            return unnumbered(Role::Poll, sender.stamp(), &[]);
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

    /// Encodes a lost packet, or else a new one or a train. Gives the length, and whether a poll should follow.
    #[inline]
    pub fn transmit(
        &mut self,
        now: Time,
        may_move: bool,
        runs: &mut Runs,
        copies: &mut RetransmitBuffer,
        counters: &mut Counters,
        space: &mut [u8],
    ) -> Option<(usize, bool)> {
        let Self { addressing, outbox, sender, poll_timer, timers, silent_since, blocked: (total, since), .. } = self;
        let (was_idle, mut wants_poll) = (sender.is_idle(), false);
        let len = if let Some(len) = sender.resend(copies, space) {
            counters.retransmissions += 1;
            // What has been lost once may be lost again, and a poll right behind it finds out in one round trip.
            // In a queue so full that the window has closed, that would only keep it full.
            wants_poll = !sender.has_lost() && sender.width() > 1;
            len
        } else if sender.has_room() && outbox.is_ready() {
            let mut may_lead = false;
            let size = outbox.transmit(runs, |label, write| {
                let label = Label { sequence: sender.next_sequence(), ask: sender.asks(label.ask), ..label };
                // 0 stands for 2,048.
                may_lead = label.role == Role::Data && !label.ask && (write.woff + 1) & 0x7ff != write.msgsz;
                addressing.encode(label, write, space)
            })?;
            sender.sent(&space[..size], copies);
            if may_move {
                // Not in the copy, which may be sent again while others are in flight.
                patch::set_vc(&mut space[..size], MAY_MOVE);
                size
            } else if may_lead && space.len() >= 2 * size && outbox.in_transit.is_none() && !addressing.is_loopback() {
                let len = outbox.extend(runs, space, size, sender.room_unasked());
                sender.sent_unasked(&space[size..len], size, copies);
                len
            } else {
                size
            }
        } else {
            return None;
        };
        if let Some(began) = std::mem::replace(since, (!sender.has_room() && outbox.is_ready()).then_some(now)) {
            *total = *total + (now - began);
            counters.blocked_ps = counters.blocked_ps.max(total.as_ps());
        }
        *silent_since = now;
        if was_idle {
            poll_timer.progress(now, timers, true)
        } else {
            poll_timer.activity(now, timers)
        }
        Some((len, wants_poll))
    }

    /// Adds the flows that are due to `flows`, with this `tag`. Gives how many packets they take out of the port.
    pub fn advance_flows(
        &mut self,
        plan: &GroupPlan,
        own_rank: u32,
        tag: u32,
        runs: &mut Runs,
        flows: &mut VecDeque<FlowRequest>,
        space: &mut [u8],
    ) -> u64 {
        let (Self { addressing, outbox, rank, port, header_bytes, .. }, mut sent) = (self, 0);
        outbox.advance_flows(runs, |links, number, bytes, weight, handle| {
            let header = *header_bytes
                .get_or_insert_with(|| addressing.encode(Label::new(Role::Data, 0), WriteMsg::default(), space));
            let (from, to, own) = (plan.vertex(own_rank).node, plan.vertex(*rank).node, bulk_traffic(bytes, header));
            let edges = smallvec![Edge { from, port: *port as u8, to, links, own, on_trip: true, ..Edge::default() }];
            sent += if links != Links::Rest { own.packets } else { 0 };
            let round_trips = own.packets as f64 / f64::from(plan.message_window());
            let message = MessageId { series: (addressing.epoch, addressing.path), number };
            let mark = Mark::Follows(pair(plan.id, &addressing.header), message);
            flows.push_back(FlowRequest { round_trips, weight, ..bulk_request(edges, mark, tag, handle) });
        });
        sent
    }
}

impl Addressing {
    /// Whether a packet from the peer has the group's addresses, contexts, access key and epoch (P1).
    #[inline]
    pub fn admits(&self, header: &Header, peer_context: u32, epoch: u16) -> bool {
        let known = (self.header.src, self.header.akey, self.peer_context, self.epoch);
        (header.dst, header.akey, peer_context, epoch) == known
    }

    pub fn is_loopback(&self) -> bool {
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
    pub fn is_full(&self) -> bool {
        self.messages >= MAX_UNEXPECTED || self.credit > CREDIT
    }
}

/// How much of a channel's window can stand in queues. The rest is on the wires, or waits to be acknowledged.
fn queued_bytes(plan: &GroupPlan) -> usize {
    plan.message_window() as usize * MAX_PAYLOAD * 3 / 4
}
