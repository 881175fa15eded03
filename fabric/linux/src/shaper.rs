//! Rate, delay and faults in front of the real ports, by the same link model that the simulator uses.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use genz_fabric::credit::{CreditPorts, HoldId};
use genz_fabric::driver::{Config, Faults};
use genz_fabric::link::{Delivery, Transmitter};
use genz_fabric::time::earliest;
use genz_fabric::topology::{LinkId, Port, Topology};
use genz_fabric::{NodeId, Span, Time};
use genz_wire::MAX_PACKET;

use crate::credit::{CREDIT_SUBTYPE, Credits};
use crate::message::PortCounters;
use crate::ports::{Ports, Traffic};

/// How far ahead of a shaped link a node is asked for packets. Without it the link would idle at each late wake-up.
const RUN_AHEAD: Span = Span::from_us(200);

/// The sending side of a node's links.
pub(crate) struct Shaper {
    pub ports: Ports,
    ends: Vec<(Port, Transmitter)>,
    /// Packets that are still under way in the model, soonest first, and at equal times in their order (P11).
    waiting: BinaryHeap<Reverse<Waiting>>,
    offered: u64,
    /// Buffers that packets have waited in, kept for the next.
    spare: Vec<Vec<u8>>,
    pub credits: Option<Credits>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Waiting {
    at: Time,
    order: u64,
    port: usize,
    content: Content,
    packet: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Content {
    Packet,
    Damaged,
    Credit,
}

impl Shaper {
    pub fn new(topology: &Topology, node: NodeId, config: &Config, ports: Ports) -> Self {
        let ends =
            Vec::from_iter(topology.ports(node).iter().map(|port| (*port, Transmitter::real(topology, port, config))));
        let credits = config.credit.then(|| Credits::new(CreditPorts::new(topology, node), ends.len()));
        Self { ports, ends, waiting: BinaryHeap::new(), offered: 0, spare: Vec::new(), credits }
    }

    /// Sends a switch's packets, which queue if the link is busy. With credits they come singly, each with its hold.
    #[inline]
    pub fn relay(&mut self, now: Time, port: usize, packets: &[u8], size: usize, hold: Option<HoldId>) {
        if self.credits.is_some() {
            self.enqueue(now, port, packets, hold);
        } else if self.ends[port].1.is_transparent() {
            self.count(port, Traffic { packets: packets.len() / size, bytes: packets.len() });
            self.ports.push(port, packets, size);
        } else {
            packets
                .chunks(size)
                .for_each(|packet| _ = self.offer(now, port, packet, |link, bytes| link.send(now, bytes)));
        }
    }

    /// The bytes that wait at a port.
    pub fn queued(&self, now: Time, port: usize) -> u64 {
        self.ends[port].1.backlog(now) + self.credits.as_ref().map_or(0, |credits| credits.queues.queued(port))
    }

    /// Whether a port has packets that it could not send.
    pub fn is_blocked(&self, port: usize) -> bool {
        self.credits.as_ref().is_some_and(|credits| credits.queues.queued(port) > 0)
    }

    /// Sends the packets that have credit by now, then credits and probes. Gives when a link will have room for more.
    pub fn exchange_credits(&mut self, now: Time) -> Option<Time> {
        self.credits.as_ref()?;
        let mut more_at = None;
        for port in 0..self.ends.len() {
            let (link, probes) = (&self.ends[port].1, self.credits.as_mut()?.poll_probes(now, port));
            let behind_packets = link.free_at().max(now) + link.delay();
            probes.into_iter().for_each(|probe| self.wait(behind_packets, port, Content::Credit, &probe));
            self.drain(now, port);
            more_at = earliest(more_at, self.busy_until(now, port).filter(|_| self.is_blocked(port)));
        }
        while let Some((port, credit)) = self.credits.as_mut()?.poll_credit() {
            if !self.ends[port].1.is_internal() {
                self.wait(now + self.ends[port].1.delay(), port, Content::Credit, &credit);
            }
        }
        self.release(now);
        earliest(more_at, self.credits.as_ref()?.deadline())
    }

    /// Whether packets go out of a port as they come, in long frames.
    pub fn is_express(&self, port: usize) -> bool {
        self.credits.is_none() && self.ends[port].1.is_transparent() && self.ports.has_long_frames(port)
    }

    /// Sends what `encode` writes, if anything, and gives its length.
    #[inline]
    pub fn originate(
        &mut self,
        now: Time,
        port: usize,
        encode: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        if self.credits.is_none() && self.ends[port].1.is_transparent() {
            return self.ports.write(port, encode).inspect(|&load| self.count(port, load)).map(|load| load.bytes);
        }
        let mut space = [0; MAX_PACKET];
        let length = encode(&mut space)?;
        if self.credits.is_some() {
            self.enqueue(now, port, &space[..length], None);
        } else {
            // The node was asked early, so its packet is offered when the link is free and not counted as queued.
            self.offer(now, port, &space[..length], |link, bytes| link.send(now.max(link.free_at()), bytes));
        }
        Some(length)
    }

    /// When to ask for more packets, if the link is too busy for that now.
    #[inline]
    pub fn busy_until(&self, now: Time, port: usize) -> Option<Time> {
        let free_at = self.ends[port].1.free_at();
        (free_at > now + RUN_AHEAD).then(|| now + (free_at - now - RUN_AHEAD / 2))
    }

    /// Counts packets that took no part in the model.
    #[inline]
    pub fn count(&mut self, port: usize, load: Traffic) {
        load.add_to(&mut self.ends[port].1.counters);
    }

    #[inline]
    pub fn count_received(&mut self, port: usize, count: usize) {
        self.ends[port].1.counters.received += count as u64;
    }

    /// Counts packets, or a frame, that came in by `port` and went no further.
    pub fn refuse(&mut self, port: usize, count: usize) {
        self.ends[port].1.counters.refused += count as u64;
    }

    /// Puts on the real links what has arrived in the model.
    #[inline]
    pub fn release(&mut self, now: Time) {
        while self.next_release().is_some_and(|at| at <= now)
            && let Some(Reverse(Waiting { port, content, packet, .. })) = self.waiting.pop()
        {
            self.put(port, &packet, content);
            self.spare.push(packet);
        }
    }

    #[inline]
    pub fn next_release(&self) -> Option<Time> {
        self.waiting.peek().map(|Reverse(next)| next.at)
    }

    /// Gives the links that this takes down or brings up.
    pub fn set_faults(&mut self, link: Option<LinkId>, faults: Faults) -> Vec<LinkId> {
        let chosen = self.ends.iter_mut().filter(|(port, _)| link.is_none_or(|link| link == port.link));
        let changed = chosen.filter_map(|(port, transmitter)| {
            let was_down = transmitter.is_down();
            transmitter.set_faults(faults);
            (transmitter.is_down() != was_down).then_some(port.link)
        });
        changed.collect()
    }

    pub fn counters(&mut self) -> PortCounters {
        let mut counters: PortCounters =
            self.ends.iter().map(|(port, model)| (port.link, port.side, model.stats())).collect();
        for (port, ((_, _, stats), drops)) in counters.iter_mut().zip(self.ports.kernel_drops()).enumerate() {
            *stats = self.credits.as_ref().map_or(*stats, |credits| credits.queues.stats(port, *stats));
            stats.kernel_drops = drops;
        }
        counters
    }

    fn enqueue(&mut self, now: Time, port: usize, packet: &[u8], hold: Option<HoldId>) {
        let copy = (self.copy(packet), packet.len());
        if let Some(credits) = &mut self.credits {
            credits.queues.enqueue(now, port, hold, copy);
        }
        self.drain(now, port);
    }

    /// Sends from a port's credit queue for as long as it may.
    fn drain(&mut self, now: Time, port: usize) {
        while self.busy_until(now, port).is_none()
            && let Some(departure) = self.credits.as_mut().and_then(|credits| credits.queues.dequeue(now, port))
        {
            let copies =
                self.offer(now, port, &departure.packet, |link, bytes| link.send_queued(now, &departure, bytes));
            self.credits
                .iter_mut()
                .for_each(|credits| credits.queues.recount(port, departure.vc, departure.packet.len(), copies));
            self.spare.push(departure.packet);
        }
    }

    /// Passes a packet through the link's model by way of `send`, and says how many times it will arrive.
    #[inline(never)]
    fn offer(
        &mut self,
        now: Time,
        port: usize,
        packet: &[u8],
        send: impl FnOnce(&mut Transmitter, &mut [u8]) -> Option<Delivery>,
    ) -> u64 {
        let mut space = [0; MAX_PACKET];
        let bytes = &mut space[..packet.len()];
        bytes.copy_from_slice(packet);
        let transmitter = &mut self.ends[port].1;
        let corrupted = transmitter.counters.corrupted;
        // The model has counted a packet that it drops.
        let Some(delivery) = send(transmitter, bytes) else { return 0 };
        let content = if transmitter.counters.corrupted == corrupted { Content::Packet } else { Content::Damaged };
        for _ in 0..=u8::from(delivery.twice) {
            if delivery.at <= now {
                self.release(now);
                self.put(port, bytes, content);
            } else {
                self.wait(delivery.at, port, content, bytes);
            }
        }
        1 + u64::from(delivery.twice)
    }

    fn wait(&mut self, at: Time, port: usize, content: Content, bytes: &[u8]) {
        let packet = self.copy(bytes);
        self.offered += 1;
        self.waiting.push(Reverse(Waiting { at, order: self.offered, port, content, packet }));
    }

    fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut copy = self.spare.pop().unwrap_or_default();
        copy.clear();
        copy.extend_from_slice(bytes);
        copy
    }

    fn put(&mut self, port: usize, bytes: &[u8], content: Content) {
        if content == Content::Credit {
            return self.ports.push_frame(port, CREDIT_SUBTYPE, bytes);
        }
        self.ports.push(port, bytes, bytes.len());
        // A damaged length would lose the rest of the frame, and a fault is meant to cost one packet.
        if content == Content::Damaged {
            self.ports.end_frame(port);
        }
    }
}
