//! Rate, delay and faults in front of the real ports, by the same link model that the simulator uses.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use genz_fabric::driver::{Config, Faults};
use genz_fabric::link::Transmitter;
use genz_fabric::topology::{LinkId, Port, Topology};
use genz_fabric::{Span, Time};
use genz_wire::MAX_PACKET;
use genz_wire::train::Run;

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
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Waiting {
    at: Time,
    order: u64,
    port: usize,
    damaged: bool,
    packet: Vec<u8>,
}

impl Shaper {
    pub fn new(topology: &Topology, ends: &[Port], config: &Config, ports: Ports) -> Self {
        let ends = ends.iter().map(|port| (*port, Transmitter::real(topology, port, config))).collect();
        Self { ports, ends, waiting: BinaryHeap::new(), offered: 0, spare: Vec::new() }
    }

    /// Sends a switch's packets, which queue if the link is busy.
    #[inline]
    pub fn relay(&mut self, now: Time, port: usize, run: Run) {
        if self.ends[port].1.is_transparent() {
            self.count(port, run.into());
            self.ports.push(port, run.bytes(), run.size());
        } else {
            run.packets().for_each(|packet| self.offer(now, now, port, packet.bytes()));
        }
    }

    /// Whether packets go out of a port as they come, in long frames.
    pub fn is_express(&self, port: usize) -> bool {
        self.ends[port].1.is_transparent() && self.ports.has_long_frames(port)
    }

    /// Sends what `encode` writes, if anything, and gives its length.
    #[inline]
    pub fn originate(
        &mut self,
        now: Time,
        port: usize,
        encode: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        if self.ends[port].1.is_transparent() {
            return self.ports.write(port, encode).inspect(|&load| self.count(port, load)).map(|load| load.bytes);
        }
        let mut space = [0; MAX_PACKET];
        let length = encode(&mut space)?;
        // The node was asked early, so its packet is offered when the link is free and not counted as queued.
        self.offer(now, now.max(self.ends[port].1.free_at()), port, &space[..length]);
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
            && let Some(Reverse(Waiting { port, damaged, packet, .. })) = self.waiting.pop()
        {
            self.put(port, &packet, damaged);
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
        for ((_, _, stats), drops) in counters.iter_mut().zip(self.ports.kernel_drops()) {
            stats.kernel_drops = drops;
        }
        counters
    }

    #[inline(never)]
    fn offer(&mut self, now: Time, offered_at: Time, port: usize, packet: &[u8]) {
        let mut space = [0; MAX_PACKET];
        let bytes = &mut space[..packet.len()];
        bytes.copy_from_slice(packet);
        let transmitter = &mut self.ends[port].1;
        let corrupted = transmitter.counters.corrupted;
        // The model has counted a packet that it drops.
        let Some(delivery) = transmitter.send(offered_at, bytes) else { return };
        let damaged = transmitter.counters.corrupted != corrupted;
        for _ in 0..=u8::from(delivery.twice) {
            if delivery.at <= now {
                self.release(now);
                self.put(port, bytes, damaged);
            } else {
                let mut packet = self.spare.pop().unwrap_or_default();
                packet.clear();
                packet.extend_from_slice(bytes);
                self.offered += 1;
                self.waiting.push(Reverse(Waiting { at: delivery.at, order: self.offered, port, damaged, packet }));
            }
        }
    }

    fn put(&mut self, port: usize, packet: &[u8], damaged: bool) {
        self.ports.push(port, packet, packet.len());
        // A damaged length would lose the rest of the frame, and a fault is meant to cost one packet.
        if damaged {
            self.ports.end_frame(port);
        }
    }
}
