//! Channels: the packets between one context and one peer, with their acknowledgments, polls and reports.

use std::cmp::Reverse;

use genz_collective::Timers;
use genz_fabric::Time;
use genz_wire::ack::{Ack, reason};
use genz_wire::message::{MulticastWriteMsg, WriteMsg};
use genz_wire::{Class, Header, MAX_PAYLOAD, Packet};

use super::inbox::Inbox;
use super::outbox::{Outbox, Turn};
use super::packet::{Label, Receipt, Role};
use super::window::{Receiver, Sender};
use super::{Event, Offload};

/// Both directions between one of this endpoint's contexts and one member of its group.
#[derive(Debug)]
pub struct Channel {
    pub context: u32,
    /// The peer's rank.
    pub rank: u32,
    pub sender: Sender,
    pub outbox: Outbox,
    pub inbox: Inbox,
    /// Whether it stands in [`Offload::turns`].
    pub has_turn: bool,
    header: Header,
    peer_context: u32,
    epoch: u16,
    receiver: Receiver,
    owed: Owed,
    timer: PollTimer,
}

/// A packet of a message, before it is numbered.
#[derive(Debug)]
pub struct Fragment<'a> {
    pub role: Role,
    pub msgid: u32,
    /// The packet's index in its Write MSG, and how many that has.
    pub place: (usize, usize),
    pub envelope: Option<(u32, [u8; 16])>,
    pub payload: &'a [u8],
}

/// The unnumbered packets that the peer is due.
#[derive(Debug, Default)]
struct Owed {
    /// The `tag` of the latest request to acknowledge.
    ack: Option<u16>,
    /// The stamp of the latest poll to answer.
    report: Option<u32>,
    poll: bool,
}

#[derive(Debug)]
struct PollTimer {
    timers: Timers,
    /// When the channel last sent a packet or had one acknowledged.
    since: Time,
    /// When the peer last answered, if only to say that it is not ready.
    heard: Time,
    due: Time,
    /// The time of its one live entry in [`Offload::poll_timers`]. Packets move `due` and leave the heap alone.
    armed: Time,
}

impl Fragment<'_> {
    /// `woff` and `msgsz`, where 0 stands for 2,048.
    pub fn position(&self) -> (u16, u16) {
        (self.place.0 as u16, self.place.1 as u16 & 0x7ff)
    }
}

impl Owed {
    fn any(&self) -> bool {
        self.ack.is_some() || self.report.is_some() || self.poll
    }
}

impl Channel {
    /// Whether it has a numbered packet to send, and may.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.sender.has_lost() || (self.sender.has_room() && self.outbox.is_ready())
    }

    /// Encodes the packet numbered [`Sender::next_sequence`].
    #[inline]
    pub fn encode_next(&self, fragment: &Fragment, ask: bool, space: &mut [u8]) -> usize {
        let word = fragment.envelope.map_or(0, |(word, _)| word);
        let label = Label { sequence: self.sender.next_sequence(), epoch: self.epoch, role: fragment.role, ask, word };
        self.encode(label, fragment, space)
    }

    #[inline]
    fn encode(&self, label: Label, fragment: &Fragment, space: &mut [u8]) -> usize {
        let (woff, msgsz) = fragment.position();
        let message = WriteMsg {
            header: Header { tag: label.sequence as u16 & 0xfff, ..self.header },
            unreliable: matches!(label.role, Role::Poll | Role::Report | Role::Gap),
            reqctxid: self.context,
            rspctxid: self.peer_context,
            msgid: fragment.msgid,
            woff,
            msgsz,
            rcvtag: Some(label.encode()),
            payload: fragment.payload,
            next: fragment.envelope.map(|(_, next)| next),
            ..WriteMsg::default()
        };
        message.encode(space)
    }

    /// Encodes one of the packets that are owed.
    fn encode_owed(&mut self, space: &mut [u8]) -> usize {
        let (expected, returned) = (self.receiver.expected(), self.inbox.returned());
        if self.owed.ack.is_none() && self.owed.report.is_none() {
            self.owed.poll = false;
            let stamp = self.sender.stamp();
            return self.encode_unnumbered(Role::Poll, stamp, &[], space);
        }
        let (tag, stamp) = (self.owed.ack.take(), self.owed.report.take());
        // A report would have the peer resend what a full inbox can only refuse again.
        if !self.inbox.is_full() && (stamp.is_some() || self.receiver.has_gap()) {
            let role = if stamp.is_some() { Role::Report } else { Role::Gap };
            let mut bitmap = [0; MAX_PAYLOAD];
            return self.encode_unnumbered(role, stamp.unwrap_or(0), self.receiver.held(&mut bitmap), space);
        }
        let (reqctxid, rspctxid) = (self.peer_context, self.context);
        let receipt = Receipt { expected, epoch: self.epoch, reqctxid, rspctxid, returned };
        let reason = if self.inbox.is_full() { reason::RESP_NOT_READY_0 } else { reason::NO_ERROR };
        let header = Header { tag: tag.unwrap_or(expected as u16 & 0xfff), ..self.header };
        Ack { header, reason, next: Some(receipt.encode()) }.encode(space)
    }

    fn encode_unnumbered(&self, role: Role, stamp: u32, payload: &[u8], space: &mut [u8]) -> usize {
        let (sequence, word) = (self.receiver.expected(), self.inbox.returned());
        let label = Label { sequence, epoch: self.epoch, role, ask: false, word };
        self.encode(label, &Fragment { role, msgid: stamp, place: (0, 1), envelope: None, payload }, space)
    }
}

impl Offload {
    /// Takes a Write MSG, a multicast one, or an acknowledgment of one, whose `ecrc` has been checked.
    pub fn handle_packet(&mut self, now: Time, packet: Packet) {
        match packet.class() {
            Class::WriteMsg => WriteMsg::parse(packet).ok().and_then(|write| self.handle_write(now, &write, packet)),
            Class::Ack => Ack::parse(packet).ok().and_then(|ack| self.handle_ack(now, &ack)),
            Class::MulticastWriteMsg => MulticastWriteMsg::parse(packet).ok().and_then(|m| self.handle_multicast(&m)),
            _ => None,
        };
        if !self.agenda.is_empty() {
            self.do_work(now);
        }
    }

    /// Encodes the next packet. Those to this endpoint itself go straight in, and use no link.
    #[inline]
    pub fn poll_transmit(&mut self, now: Time, space: &mut [u8]) -> Option<usize> {
        loop {
            let (len, channel) = match self.urgent.pop_front() {
                Some(index) => (self.transmit_owed(index, space), Some(index)),
                None => match self.turns.pop_front()? {
                    Turn::Multicast => (self.transmit_multicast(space), None),
                    Turn::Channel(index) => (self.transmit_numbered(now, index, space), Some(index)),
                },
            };
            let header = channel.map(|index| &self.channels[index].header);
            let is_local = header.is_some_and(|header| header.src == header.dst);
            if !self.agenda.is_empty() {
                self.do_work(now);
            }
            match len {
                Some(len) if is_local => self.handle_packet(now, Packet::new(&space[..len]).ok()?),
                Some(len) => return Some(len),
                None => {}
            }
        }
    }

    /// The channel from a context to a rank of its group, made on first use.
    pub(super) fn channel_to(&mut self, context: u32, rank: u32) -> usize {
        let state = self.contexts.iter().find(|state| state.id == context).expect("a context outlives its runs");
        let plan = &state.plan;
        let (ours, peer) = (&plan.members[state.rank as usize], &plan.members[rank as usize]);
        *self.directory.entry((context, peer.address)).or_insert_with(|| {
            self.channels.insert(Channel {
                context,
                rank,
                sender: Sender::new(plan.window),
                outbox: Outbox::default(),
                inbox: Inbox::default(),
                has_turn: false,
                header: Header { akey: plan.akey, ..Header::new(ours.address, peer.address) },
                peer_context: peer.context,
                epoch: plan.epoch,
                receiver: Receiver::default(),
                owed: Owed::default(),
                timer: PollTimer {
                    timers: plan.timers,
                    since: Time::ZERO,
                    heard: Time::ZERO,
                    due: Time::NEVER,
                    armed: Time::NEVER,
                },
            })
        })
    }

    /// Gives a channel a turn if it has something to send.
    #[inline]
    pub(super) fn wake(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        if !channel.has_turn && channel.is_ready() {
            channel.has_turn = true;
            self.turns.push_back(Turn::Channel(index));
        }
    }

    pub(super) fn close_channels(&mut self, context: u32) {
        for (_, index) in self.directory.extract_if(.., |&(owner, ..), _| owner == context) {
            let mut channel = self.channels.remove(index);
            channel.sender.acknowledge(channel.sender.next_sequence(), &mut self.copies);
        }
        let is_open = |index: usize| self.channels.contains(index);
        self.incoming.retain(|_, incoming| is_open(incoming.channel));
        self.urgent.retain(|&index| is_open(index));
        self.turns.retain(|&turn| !matches!(turn, Turn::Channel(index) if !is_open(index)));
        self.poll_timers.retain(|&Reverse((_, index))| is_open(index));
        self.multicasts.retain(|&(owner, _)| owner != context);
    }

    pub(super) fn expire_poll_timers(&mut self, now: Time) {
        while let Some(&Reverse((at, index))) = self.poll_timers.peek().filter(|&&Reverse((at, _))| at <= now) {
            self.poll_timers.pop();
            let Channel { context, rank, sender, timer, .. } = &mut self.channels[index];
            if timer.armed != at {
                continue;
            }
            timer.armed = Time::NEVER;
            let due = timer.due;
            if sender.is_idle() {
                continue;
            } else if due > now {
                self.set_poll_timer(index, due);
            } else {
                let lasted = now - timer.since.max(timer.heard);
                if lasted >= timer.timers.ping_interval() {
                    self.events.push_back(Event::Silence { context: *context, rank: *rank, lasted });
                }
                let due = now + timer.timers.backoff(now - timer.since);
                self.set_poll_timer(index, due);
                self.owe(index, |owed| owed.poll = true);
            }
        }
    }

    #[inline]
    fn restart_poll_timer(&mut self, index: usize, now: Time) {
        let timer = &mut self.channels[index].timer;
        timer.since = now;
        let due = now + timer.timers.poll;
        self.set_poll_timer(index, due);
    }

    #[inline]
    fn set_poll_timer(&mut self, index: usize, due: Time) {
        let timer = &mut self.channels[index].timer;
        timer.due = due;
        if due < timer.armed {
            timer.armed = due;
            self.poll_timers.push(Reverse((due, index)));
        }
    }

    fn owe(&mut self, index: usize, add: impl FnOnce(&mut Owed)) {
        let owed = &mut self.channels[index].owed;
        if !owed.any() {
            self.urgent.push_back(index);
        }
        add(owed);
    }

    fn transmit_owed(&mut self, index: usize, space: &mut [u8]) -> Option<usize> {
        let channel = &mut self.channels[index];
        let was_polling = channel.owed.poll;
        let len = channel.encode_owed(space);
        self.counters.polls += u64::from(was_polling && !channel.owed.poll);
        if channel.owed.any() {
            self.urgent.push_back(index);
        }
        Some(len)
    }

    #[inline]
    fn transmit_numbered(&mut self, now: Time, index: usize, space: &mut [u8]) -> Option<usize> {
        let channel = &mut self.channels[index];
        channel.has_turn = false;
        let len = if let Some(len) = channel.sender.resend(&self.copies, space) {
            self.counters.retransmissions += 1;
            // What has been lost once may be lost again, and a poll right behind it finds out in one round trip.
            if !channel.sender.has_lost() {
                self.owe(index, |owed| owed.poll = true);
            }
            len
        } else if channel.sender.has_room() {
            let len = self.encode_from_outbox(index, space)?;
            self.channels[index].sender.sent(&space[..len], &mut self.copies);
            len
        } else {
            return None;
        };
        self.restart_poll_timer(index, now);
        self.wake(index);
        Some(len)
    }

    /// The channel of a packet that comes from a member, with the group's access key and epoch.
    #[inline]
    fn channel_of(&mut self, header: &Header, context: u32, peer_context: u32, epoch: u16) -> Option<usize> {
        let index = match self.directory.get(&(context, header.src)) {
            Some(&index) => index,
            None => {
                let rank = self.context(context)?.rank_at(header.src)?;
                self.channel_to(context, rank)
            }
        };
        let channel = &self.channels[index];
        let known = (channel.header.src, channel.header.akey, channel.peer_context, channel.epoch);
        ((header.dst, header.akey, peer_context, epoch) == known).then_some(index)
    }

    #[inline]
    fn handle_write(&mut self, now: Time, write: &WriteMsg, packet: Packet) -> Option<()> {
        let label = Label::parse(write.rcvtag?)?;
        let index = self.channel_of(&write.header, write.rspctxid, write.reqctxid, label.epoch)?;
        match label.role {
            Role::Poll => self.owe(index, |owed| owed.report = Some(write.msgid)),
            Role::Report | Role::Gap => {
                self.acknowledge(now, index, label.sequence, label.word)?;
                let poll_stamp = (label.role == Role::Report).then_some(write.msgid);
                self.channels[index].sender.find_lost(write.payload, poll_stamp);
                self.wake(index);
            }
            _ => self.handle_numbered(index, label, write, packet),
        }
        Some(())
    }

    #[inline]
    fn handle_numbered(&mut self, index: usize, label: Label, write: &WriteMsg, packet: Packet) {
        let channel = &mut self.channels[index];
        let had_gap = channel.receiver.has_gap();
        if !channel.inbox.is_full() && channel.receiver.accept(label.sequence, packet.bytes()) {
            self.consume(index, label, write);
            while let Some(early) = self.channels[index].receiver.next_early() {
                if let Ok(write) = Packet::new(&early).and_then(WriteMsg::parse)
                    && let Some(label) = write.rcvtag.and_then(Label::parse)
                {
                    self.consume(index, label, &write);
                }
            }
        }
        if label.ask || had_gap != self.channels[index].receiver.has_gap() {
            self.owe(index, |owed| owed.ack = Some(write.header.tag));
        }
    }

    fn handle_ack(&mut self, now: Time, ack: &Ack) -> Option<()> {
        let receipt = Receipt::parse(ack.next?)?;
        let index = self.channel_of(&ack.header, receipt.reqctxid, receipt.rspctxid, receipt.epoch)?;
        self.acknowledge(now, index, receipt.expected, receipt.returned)
    }

    fn acknowledge(&mut self, now: Time, index: usize, expected: u32, returned: u32) -> Option<()> {
        let channel = &mut self.channels[index];
        channel.timer.heard = now;
        let count = channel.sender.acknowledge(expected, &mut self.copies)?;
        channel.outbox.refund(returned);
        if count > 0 {
            self.restart_poll_timer(index, now);
            self.wake(index);
        }
        Some(())
    }
}
