//! Packets in flight. Each sits in one buffer from its encoding to its last hop, and only the buffer's number moves.

use std::collections::VecDeque;

use genz_fabric::cache::prefetch;
use genz_fabric::credit::Departure;
use genz_fabric::driver::{Config, PortStats, Stats};
use genz_fabric::link::{Delivery, Transmitter};
use genz_fabric::meter::{Meter, Reading};
use genz_fabric::topology::{LinkId, Port, Topology};
use genz_fabric::{NodeId, Time};
use genz_wire::ack::Ack;
use genz_wire::collective::Acked;
use genz_wire::message::WriteMsg;
use genz_wire::{Class, MAX_PACKET, Packet};

use crate::event_queue::EventKind;
use crate::lookahead::Events;

/// A packet as it reaches the end of a link.
#[derive(Clone, Copy, Debug)]
pub struct Crossing<'a> {
    /// When it arrives.
    pub at: Time,
    /// The node that put it on the link.
    pub from: NodeId,
    /// The node at the other end.
    pub to: NodeId,
    /// Its bytes, which a fault may have damaged.
    pub packet: &'a [u8],
}

/// Every link of a fabric, and the event queue in which their packets arrive.
pub(crate) struct LinkLayer {
    pub events: Events,
    /// Indexed by [`channel_of`].
    pub channels: Vec<Channel>,
    pub meter: Option<Box<Meter>>,
    buffers: Vec<PacketBuffer>,
    /// Reused last in, first out, so that the buffers in use stay in the cache.
    free: Vec<u32>,
    /// On a LogGP machine, the packets of messages, each with its channel.
    instant: Option<VecDeque<(u32, u32)>>,
}

/// One direction of a link. Its packets wait in line, and only the first is in the event queue.
pub(crate) struct Channel {
    pub to: NodeId,
    pub to_port: u32,
    /// Each packet's time of arrival, and its buffer.
    line: VecDeque<(Time, u32)>,
    /// Packets that its far end has taken.
    pub delivered: u64,
    pub transmitter: Transmitter,
}

/// The channel on which a port sends. Flipping its lowest bit gives the one on which the port receives.
#[inline]
pub(crate) fn channel_of(port: &Port) -> u32 {
    port.link.0 << 1 | u32::from(port.side)
}

impl LinkLayer {
    pub fn new(topology: &Topology, config: &Config) -> Self {
        let mut channels = Vec::with_capacity(2 * topology.links().len());
        for link in topology.links() {
            // The end that is named first has few ports, unless both are switches.
            let near = topology.ports(link.ends[0]).iter().find(|port| port.peer == link.ends[1]);
            let near = near.expect("a link is among the ports of its ends");
            for port in [near, &topology.ports(near.peer)[near.peer_port as usize]] {
                let transmitter = Transmitter::new(topology, port, config);
                let (to, to_port) = (port.peer, port.peer_port);
                channels.push(Channel { to, to_port, line: VecDeque::new(), delivered: 0, transmitter });
            }
        }
        let (mut events, needs_order) = (Events::new(), config.credit || config.flows || config.costs.loggp);
        if config.looks_ahead && !needs_order && config.train_bytes.is_none() && !config.faults.any() {
            events.look_ahead(topology, channels.iter().map(|channel| channel.to));
        }
        Self {
            events,
            channels,
            meter: None,
            buffers: Vec::new(),
            free: Vec::new(),
            instant: config.costs.loggp.then(VecDeque::new),
        }
    }

    /// Lends `encode` the space for a packet, and gives the buffer if it wrote one.
    #[inline]
    pub fn fill(&mut self, encode: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<u32> {
        if self.free.is_empty() {
            let added = self.grow();
            self.release(added);
        }
        let buffer = &mut self.buffers[*self.free.last()? as usize];
        buffer.len = encode(&mut buffer.bytes)? as u16;
        self.free.pop()
    }

    #[inline]
    pub fn packet(&self, buffer: u32) -> &[u8] {
        let buffer = &self.buffers[buffer as usize];
        &buffer.bytes[..buffer.len as usize]
    }

    #[inline]
    pub fn release(&mut self, buffer: u32) {
        self.free.push(buffer);
    }

    pub fn copy(&mut self, original: u32) -> u32 {
        let copy = self.allocate();
        let [from, to] = self.buffers.get_disjoint_mut([original as usize, copy as usize]).expect("one is free");
        (to.len, to.vc) = (from.len, from.vc);
        to.bytes[..from.len as usize].copy_from_slice(&from.bytes[..from.len as usize]);
        copy
    }

    /// Puts a packet on a channel, which takes over its buffer.
    #[inline]
    pub fn send(&mut self, now: Time, channel: u32, buffer: u32) {
        if self.instant.is_some() && is_of_message(self.packet(buffer)) {
            return self.send_at_once(now, channel, buffer);
        }
        match self.offer(channel, buffer, |link, packet| link.send(now, packet)) {
            Some(Delivery { at, held: false, twice: false }) => self.line_up(at, channel, buffer),
            Some(delivery) => self.schedule(delivery, channel, buffer),
            None => self.release(buffer),
        }
    }

    /// Puts a packet from a credit queue on its channel, and says how many times it will arrive.
    pub fn send_queued(&mut self, now: Time, channel: u32, departure: &Departure<u32>) -> u64 {
        self.buffers[departure.packet as usize].vc = departure.vc;
        let delivery = self.offer(channel, departure.packet, |link, packet| link.send_queued(now, departure, packet));
        match delivery {
            Some(delivery) => self.schedule(delivery, channel, departure.packet),
            None => self.release(departure.packet),
        }
        delivery.map_or(0, |delivery| 1 + u64::from(delivery.twice))
    }

    /// The virtual channel whose credit a packet took, whatever a fault has since made of its header.
    pub fn vc(&self, buffer: u32) -> u8 {
        self.buffers[buffer as usize].vc
    }

    /// The node at the end of a channel, and its port.
    #[inline]
    pub fn receiver(&self, channel: u32) -> (NodeId, usize) {
        let Channel { to, to_port, .. } = self.channels[channel as usize];
        (to, to_port as usize)
    }

    #[inline]
    pub fn free_at(&self, channel: u32) -> Time {
        self.channels[channel as usize].transmitter.free_at()
    }

    #[cold]
    fn send_at_once(&mut self, now: Time, channel: u32, buffer: u32) {
        match self.offer(channel, buffer, |link, packet| link.send_at_once(now, packet)) {
            Some(Delivery { held: false, twice: false, .. }) => {
                self.instant.get_or_insert_default().push_back((channel, buffer));
                self.events.push(now, EventKind::Instant, 0);
            }
            Some(delivery) => self.schedule(Delivery { held: true, ..delivery }, channel, buffer),
            None => self.release(buffer),
        }
    }

    /// Takes the oldest packet that takes no time, and gives its channel and its buffer.
    pub fn take_instant(&mut self) -> (u32, u32) {
        self.instant.as_mut().and_then(VecDeque::pop_front).expect("each has its event")
    }

    /// Puts copies of packets on a channel, to arrive with the last of them unless a fault holds one back.
    ///
    /// `offered_at` gives the time at which each is offered, from the time at which the channel is free.
    pub fn send_train<'a>(
        &mut self,
        channel: u32,
        train: impl Iterator<Item = &'a [u8]>,
        offered_at: impl Fn(Time) -> Time,
    ) {
        let mut sent = Vec::new();
        for packet in train {
            let buffer = self.allocate();
            let PacketBuffer { bytes, len, .. } = &mut self.buffers[buffer as usize];
            bytes[..packet.len()].copy_from_slice(packet);
            *len = packet.len() as u16;
            match self.offer(channel, buffer, |link, packet| link.send(offered_at(link.free_at()), packet)) {
                Some(delivery) => sent.push((delivery, buffer)),
                None => self.release(buffer),
            }
        }
        let end = sent.iter().rfind(|(delivery, _)| !delivery.held).map_or(Time::ZERO, |(last, _)| last.at);
        for (delivery, buffer) in sent {
            self.schedule(Delivery { at: delivery.at.max(end), ..delivery }, channel, buffer);
        }
    }

    /// When the first packet in line on a channel arrives.
    pub fn next_arrival(&self, channel: u32) -> Option<Time> {
        self.channels[channel as usize].line.front().map(|&(at, _)| at)
    }

    /// Counts packets that came by a channel and that its switch did not relay.
    pub fn count_refused(&mut self, channel: u32, count: usize) {
        self.channels[channel as usize ^ 1].transmitter.counters.refused += count as u64;
    }

    /// Takes the first packet off a channel.
    #[inline]
    pub fn take_first(&mut self, number: u32) -> u32 {
        let line = &mut self.channels[number as usize].line;
        let (_, buffer) = line.pop_front().expect("each arrival has its packet");
        line.front().inspect(|&&(at, _)| self.events.push(at, EventKind::Arrival, number));
        // A packet has left the caches by the time that it arrives.
        line.iter().take(2).for_each(|&(_, later)| prefetch(&self.buffers[later as usize], 0));
        buffer
    }

    /// The channel of a packet that is out of line.
    pub fn channel_of_reordered(&self, buffer: u32) -> u32 {
        self.buffers[buffer as usize].channel
    }

    pub fn in_flight(&self) -> usize {
        self.buffers.len() - self.free.len()
    }

    pub fn stats(&self) -> Stats {
        let port = |out: &Channel, back: &Channel| PortStats { received: back.delivered, ..out.transmitter.stats() };
        let both = |pair: &[Channel]| [port(&pair[0], &pair[1]), port(&pair[1], &pair[0])];
        Stats { links: self.channels.chunks_exact(2).map(both).collect() }
    }

    /// Tells the meter of bytes that a channel has counted.
    pub fn charge(&mut self, account: Option<u32>, channel: u32, bytes: u64) {
        if let Some((meter, account)) = self.meter.as_mut().zip(account) {
            meter.add(Reading { account, link: LinkId(channel >> 1), side: channel as u8 & 1, bytes });
        }
    }

    /// Passes a packet through a channel's model by way of `send`.
    #[inline(always)]
    fn offer(
        &mut self,
        channel: u32,
        buffer: u32,
        send: impl FnOnce(&mut Transmitter, &mut [u8]) -> Option<Delivery>,
    ) -> Option<Delivery> {
        let PacketBuffer { bytes, len, .. } = &mut self.buffers[buffer as usize];
        let (link, packet) = (&mut self.channels[channel as usize].transmitter, &mut bytes[..*len as usize]);
        let account = self.meter.as_mut().and_then(|meter| meter.account_of(Packet::new(packet).ok()?));
        let (before, delivery) = (link.counters.bytes, send(link, packet));
        if account.is_some() {
            let counted = link.counters.bytes - before;
            self.charge(account, channel, counted);
        }
        delivery
    }

    #[inline]
    fn line_up(&mut self, at: Time, number: u32, buffer: u32) {
        let line = &mut self.channels[number as usize].line;
        debug_assert!(line.back().is_none_or(|&(last, _)| last <= at), "P11: a link keeps its packets in order");
        if line.is_empty() {
            self.events.push(at, EventKind::Arrival, number);
        }
        line.push_back((at, buffer));
    }

    fn schedule(&mut self, delivery: Delivery, channel: u32, buffer: u32) {
        let copy = delivery.twice.then(|| self.copy(buffer));
        for buffer in [buffer].into_iter().chain(copy) {
            if delivery.held {
                self.buffers[buffer as usize].channel = channel;
                self.events.push(delivery.at, EventKind::Reordered, buffer);
            } else {
                self.line_up(delivery.at, channel, buffer);
            }
        }
    }

    #[inline]
    fn allocate(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.buffers.push(PacketBuffer { channel: 0, len: 0, vc: 0, bytes: [0; MAX_PACKET] });
        self.buffers.len() as u32 - 1
    }
}

/// Whether a packet belongs to the endpoints' reliable messages.
fn is_of_message(packet: &[u8]) -> bool {
    let is_one = Packet::new(packet).and_then(|packet| match packet.class() {
        Class::WriteMsg => WriteMsg::parse(packet).map(|write| write.rcvtag.is_some()),
        Class::Ack => Ack::parse(packet).map(|ack| ack.next.as_ref().and_then(Acked::from_next).is_none()),
        _ => Ok(false),
    });
    is_one.unwrap_or(false)
}

/// The fields keep this order so that a packet's header shares a cache line with them.
#[repr(C, align(64))]
struct PacketBuffer {
    /// Only while it is out of line.
    channel: u32,
    len: u16,
    vc: u8,
    bytes: [u8; MAX_PACKET],
}
