//! Packets in flight. Each sits in one slot from its encoding to its last hop, and only the slot's number moves.

use genz_fabric::driver::{Config, Stats};
use genz_fabric::link::{Delivery, Transmitter};
use genz_fabric::topology::{Port, Topology};
use genz_fabric::{NodeId, Time};
use genz_wire::MAX_PACKET;

use crate::agenda::{Agenda, Due};

/// Every link of a fabric, and the agenda on which their packets arrive.
pub(crate) struct Wires {
    pub agenda: Agenda,
    /// Indexed by [`channel_of`].
    pub channels: Vec<Channel>,
    slots: Vec<Slot>,
    /// Reused last in, first out, so that the slots in use stay in the cache.
    free: Vec<u32>,
}

/// One direction of a link. Its packets wait in line, and only the first is on the agenda.
pub(crate) struct Channel {
    pub to: NodeId,
    pub to_port: u32,
    first: u32,
    last: u32,
    pub transmitter: Transmitter,
}

/// The channel on which a port sends. Flipping its lowest bit gives the one on which the port receives.
#[inline]
pub(crate) fn channel_of(port: &Port) -> u32 {
    port.link.0 << 1 | u32::from(port.side)
}

impl Wires {
    pub fn new(topology: &Topology, config: &Config) -> Self {
        let mut channels = Vec::with_capacity(2 * topology.links().len());
        for link in topology.links() {
            // The end that is named first has few ports, unless both are switches.
            let near = topology.ports(link.ends[0]).iter().find(|port| port.peer == link.ends[1]);
            let near = near.expect("a link is among the ports of its ends");
            for port in [near, &topology.ports(near.peer)[near.peer_port as usize]] {
                let transmitter = Transmitter::new(topology, port, config);
                channels.push(Channel { to: port.peer, to_port: port.peer_port, first: NONE, last: NONE, transmitter });
            }
        }
        Self { agenda: Agenda::new(), channels, slots: Vec::new(), free: Vec::new() }
    }

    /// Lends `encode` the space for a packet, and gives the slot if it wrote one.
    #[inline]
    pub fn fill(&mut self, encode: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<u32> {
        let number = self.free.last().copied().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[number as usize];
        slot.len = encode(&mut slot.bytes)? as u32;
        self.free.pop()
    }

    #[inline]
    pub fn packet(&self, slot: u32) -> &[u8] {
        let slot = &self.slots[slot as usize];
        &slot.bytes[..slot.len as usize]
    }

    #[inline]
    pub fn release(&mut self, slot: u32) {
        self.free.push(slot);
    }

    pub fn copy(&mut self, original: u32) -> u32 {
        if self.free.is_empty() {
            self.grow();
        }
        let copy = self.free.pop().expect("a slot was just freed");
        let [from, to] = self.slots.get_disjoint_mut([original as usize, copy as usize]).expect("one is free");
        to.len = from.len;
        to.bytes[..from.len as usize].copy_from_slice(&from.bytes[..from.len as usize]);
        copy
    }

    /// Puts a packet on a channel, which takes over its slot.
    #[inline]
    pub fn send(&mut self, now: Time, channel: u32, slot: u32) {
        let Slot { bytes, len, .. } = &mut self.slots[slot as usize];
        match self.channels[channel as usize].transmitter.send(now, &mut bytes[..*len as usize]) {
            Some(Delivery { at, held: false, twice: false }) => self.line_up(at, channel, slot),
            Some(delivery) => self.send_disturbed(delivery, channel, slot),
            None => self.release(slot),
        }
    }

    /// Takes the first packet off a channel.
    #[inline]
    pub fn take_first(&mut self, number: u32) -> u32 {
        let channel = &mut self.channels[number as usize];
        let slot = channel.first;
        channel.first = self.slots[slot as usize].next;
        if let Some(next) = self.slots.get(channel.first as usize) {
            self.agenda.push(next.at, Due::Arrival(number));
        }
        slot
    }

    /// The channel of a packet that is out of line.
    pub fn channel_of_stray(&self, slot: u32) -> u32 {
        self.slots[slot as usize].next
    }

    pub fn in_flight(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn stats(&self) -> Stats {
        let both = |pair: &[Channel]| [pair[0].transmitter.stats(), pair[1].transmitter.stats()];
        Stats { links: self.channels.chunks_exact(2).map(both).collect() }
    }

    #[inline]
    fn line_up(&mut self, at: Time, number: u32, slot: u32) {
        let entry = &mut self.slots[slot as usize];
        (entry.at, entry.next) = (at, NONE);
        let channel = &mut self.channels[number as usize];
        if channel.first == NONE {
            channel.first = slot;
            self.agenda.push(at, Due::Arrival(number));
        } else {
            self.slots[channel.last as usize].next = slot;
        }
        channel.last = slot;
    }

    #[cold]
    fn send_disturbed(&mut self, delivery: Delivery, channel: u32, slot: u32) {
        let copy = delivery.twice.then(|| self.copy(slot));
        for slot in [slot].into_iter().chain(copy) {
            if delivery.held {
                self.slots[slot as usize].next = channel;
                self.agenda.push(delivery.at, Due::Stray(slot));
            } else {
                self.line_up(delivery.at, channel, slot);
            }
        }
    }

    /// Adds a free slot and gives its number.
    #[cold]
    fn grow(&mut self) -> u32 {
        let number = self.slots.len() as u32;
        self.slots.push(Slot { at: Time::ZERO, next: NONE, len: 0, bytes: [0; MAX_PACKET] });
        self.free.push(number);
        number
    }
}

const NONE: u32 = u32::MAX;

/// The fields keep this order so that a packet's header shares a cache line with them.
#[repr(C)]
struct Slot {
    at: Time,
    /// The slot behind it in line or, for a stray, its channel.
    next: u32,
    len: u32,
    bytes: [u8; MAX_PACKET],
}
