//! Credit flow control: one node's ports, with a queue for each virtual channel. Both drivers use it.
//!
//! A packet holds room in the buffer of the port that it came in by until it has left, and its sender may have no more
//! bytes outstanding than that buffer holds. Gen-Z has such credits, but their units are not public: ours count bytes.
//!
//! **Why it cannot deadlock.** Call a hop *up* if it leads to a switch with a higher number. A packet moves to the next
//! virtual channel whenever it turns from down to up, so on any one channel every path climbs and then descends, and no
//! circle of packets can wait for each other. A channel may always have one packet outstanding, so the others cannot
//! starve it of the shared buffer. The last channel needs no credit. Endpoints and accelerators take all that comes.

use std::collections::VecDeque;

use slab::Slab;

use crate::adaptive::MAY_MOVE;
use crate::driver::PortStats;
use crate::levels::Levels;
use crate::topology::{NodeKind, Topology};
use crate::{NodeId, Span, Time};

/// The bits of `vc` that number the virtual channel, and so the last one's number.
pub const VC_MASK: u8 = MAY_MOVE - 1;

/// The queues and credits of one node. `P` is the driver's handle for a packet.
#[derive(Debug)]
pub struct CreditPorts<P> {
    ports: Vec<PortState<P>>,
    holds: Slab<Hold>,
    /// The ports and channels that have freed room since they last said so.
    owed: VecDeque<(usize, u8)>,
}

/// A running total of bytes on one virtual channel. Being a total, it makes good any that was lost before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Total {
    /// The channel.
    pub vc: u8,
    /// Freed by the receiver, in a credit; sent, in a probe.
    pub bytes: u64,
}

/// A packet's claim on the buffer that it came into.
#[derive(Clone, Copy, Debug)]
pub struct HoldId(usize);

/// A packet that may leave now.
#[derive(Debug)]
pub struct Departure<P> {
    /// The driver's handle.
    pub packet: P,
    /// The channel to put in its header.
    pub vc: u8,
    /// How long it has been queued.
    pub waited: Span,
    /// The bytes that still wait behind it.
    pub behind: u64,
}

#[derive(Debug)]
struct Hold {
    port: usize,
    vc: u8,
    len: u64,
    /// The copies that are queued, and one for the driver until it has let go.
    users: u32,
}

#[derive(Debug)]
struct PortState<P> {
    channels: Vec<VirtualChannel<P>>,
    /// Of the far end, unless that takes all that comes.
    buffer: Option<u64>,
    is_open: bool,
    /// Whether it joins two switches, and if so whether the other has the higher number.
    climbs: Option<bool>,
    turn: usize,
    queued: u64,
    peak: u64,
    stalled_since: Option<Time>,
    stalled: Span,
    /// When its peaks were last taken: the highest `peak` until then, and `stalled`.
    taken: (u64, Span),
}

#[derive(Debug)]
struct VirtualChannel<P> {
    queue: VecDeque<Queued<P>>,
    sent: u64,
    credited: u64,
    received: u64,
    held: u64,
    owes: bool,
}

#[derive(Debug)]
struct Queued<P> {
    packet: P,
    len: u64,
    since: Time,
    hold: Option<HoldId>,
}

impl<P> CreditPorts<P> {
    /// The ports of a node, with nothing queued and all their credit.
    pub fn new(topology: &Topology, node: NodeId) -> Self {
        let is_switch = |node| topology.kind(node) == NodeKind::Switch;
        let ports = topology.ports(node).iter().map(|port| PortState {
            channels: Vec::new(),
            buffer: topology.input_buffer(port.link).filter(|_| is_switch(port.peer)),
            is_open: false,
            climbs: (is_switch(node) && is_switch(port.peer)).then_some(port.peer > node),
            turn: 0,
            queued: 0,
            peak: 0,
            stalled_since: None,
            stalled: Span::ZERO,
            taken: (0, Span::ZERO),
        });
        Self { ports: ports.collect(), holds: Slab::new(), owed: VecDeque::new() }
    }

    /// Takes a packet into a port's buffer, where it stays until it is released and all its copies have left.
    pub fn admit(&mut self, port: usize, vc: u8, len: usize) -> HoldId {
        let vc = if self.ports[port].climbs.is_some() { vc & VC_MASK } else { 0 };
        let (channel, len) = (self.ports[port].channel(vc), len as u64);
        (channel.received, channel.held) = (channel.received + len, channel.held + len);
        HoldId(self.holds.insert(Hold { port, vc, len, users: 1 }))
    }

    /// Lets go of a packet that has been queued, or is not to be.
    pub fn release(&mut self, hold: HoldId) {
        self.holds[hold.0].users -= 1;
        if self.holds[hold.0].users == 0 {
            let Hold { port, vc, len, .. } = self.holds.remove(hold.0);
            self.ports[port].channel(vc).held -= len;
            self.owe(port, vc);
        }
    }

    /// Queues a packet that came in with this hold, or that the node has made.
    pub fn enqueue(&mut self, now: Time, port: usize, hold: Option<HoldId>, (packet, len): (P, usize)) {
        let came = hold.map(|hold| &mut self.holds[hold.0]).map(|hold| {
            hold.users += 1;
            (self.ports[hold.port].climbs, hold.vc)
        });
        let state = &mut self.ports[port];
        let vc = match (came, state.climbs) {
            (Some((Some(true), vc)), Some(true)) => (vc + 1).min(VC_MASK),
            (Some((_, vc)), Some(_)) => vc,
            _ => 0,
        };
        state.channel(vc).queue.push_back(Queued { packet, len: len as u64, since: now, hold });
        state.queued += len as u64;
    }

    /// The next packet for a port whose link is free, if it has credit. Channels take turns.
    pub fn dequeue(&mut self, now: Time, port: usize) -> Option<Departure<P>> {
        let state = &mut self.ports[port];
        let outstanding: u64 = state.channels.iter().map(VirtualChannel::outstanding).sum();
        let (count, limit) = (state.channels.len(), state.buffer.filter(|_| !state.is_open));
        let may_send = |&vc: &usize| {
            let channel = &state.channels[vc];
            let fits = |len: u64| limit.is_none_or(|limit| outstanding + len <= limit);
            channel
                .queue
                .front()
                .is_some_and(|first| fits(first.len) || channel.outstanding() == 0 || vc == VC_MASK.into())
        };
        let Some(vc) = (1..=count).map(|step| (state.turn + step) % count).find(may_send) else {
            state.stalled_since = state.stalled_since.or((state.queued > 0).then_some(now));
            return None;
        };
        let Queued { packet, len, since, hold } = state.channels[vc].queue.pop_front()?;
        state.channels[vc].sent += len;
        state.peak = state.peak.max(if since < now { state.queued } else { state.queued - len });
        (state.turn, state.queued) = (vc, state.queued - len);
        state.stalled = state.stalled + state.stalled_since.take().map_or(Span::ZERO, |since| now - since);
        let behind = state.queued;
        hold.into_iter().for_each(|hold| self.release(hold));
        Some(Departure { packet, vc: vc as u8, waited: now - since, behind })
    }

    /// Corrects what the last departure cost, where its link delivers it this many times and not once.
    pub fn recount(&mut self, port: usize, vc: u8, len: usize, copies: u64) {
        let channel = self.ports[port].channel(vc);
        channel.sent = channel.sent + copies * len as u64 - len as u64;
    }

    /// The next credit to send, and its port.
    pub fn poll_credit(&mut self) -> Option<(usize, Total)> {
        let (port, vc) = self.owed.pop_front()?;
        let channel = self.ports[port].channel(vc);
        channel.owes = false;
        Some((port, Total { vc, bytes: channel.received.saturating_sub(channel.held) }))
    }

    /// Takes a credit from the far end of a port.
    pub fn handle_credit(&mut self, port: usize, credit: Total) {
        self.ports[port].is_open = false;
        self.ports[port].channel(credit.vc).credited = credit.bytes;
    }

    /// What to send behind a port's packets, to get back credit that went with a lost packet or was itself lost.
    pub fn probes(&self, port: usize) -> impl Iterator<Item = Total> {
        (0..).zip(&self.ports[port].channels).map(|(vc, channel)| Total { vc, bytes: channel.sent })
    }

    /// Takes a probe: all that was sent before it has come, or never will.
    pub fn handle_probe(&mut self, port: usize, probe: Total) {
        self.ports[port].channel(probe.vc).received = probe.bytes.min(u64::MAX / 2);
        self.owe(port, probe.vc & VC_MASK);
    }

    /// Sends without credit until some comes. For a far end that is dead, or knows nothing of credits.
    pub fn open(&mut self, port: usize) {
        self.ports[port].is_open = true;
    }

    /// The bytes that wait at a port.
    pub fn queued(&self, port: usize) -> u64 {
        self.ports[port].queued
    }

    /// The bytes in a port's own buffer.
    pub fn held(&self, port: usize) -> u64 {
        self.ports[port].channels.iter().map(|channel| channel.held).sum()
    }

    /// Since when a port has had a packet to send and no credit.
    pub fn stalled_since(&self, port: usize) -> Option<Time> {
        self.ports[port].stalled_since
    }

    /// Its longest queue, and how many ports are stalled.
    pub fn levels(&self) -> Levels {
        let queue_bytes = self.ports.iter().map(|port| port.queued).max().unwrap_or(0);
        let stalled_ports = self.ports.iter().filter(|port| port.stalled_since.is_some()).count() as u64;
        Levels { queue_bytes, stalled_ports, slots: 0 }
    }

    /// The longest that a queue has been since the last call, and how many ports have been stalled at all.
    pub fn take_peaks(&mut self) -> Levels {
        let mut peaks = Levels::default();
        for port in &mut self.ports {
            let (queue_bytes, (earlier_peak, stalled_before)) = (std::mem::take(&mut port.peak), port.taken);
            let has_stalled = port.stalled > stalled_before || port.stalled_since.is_some();
            peaks = peaks.beside(Levels { queue_bytes, stalled_ports: has_stalled.into(), slots: 0 });
            port.taken = (earlier_peak.max(queue_bytes), port.stalled);
        }
        peaks
    }

    /// A port's counters, with what its queues add to them.
    pub fn stats(&self, port: usize, link: PortStats) -> PortStats {
        let PortState { peak, stalled, taken: (earlier_peak, _), .. } = self.ports[port];
        PortStats { peak_queue_bytes: peak.max(earlier_peak), stalled_ps: stalled.as_ps(), ..link }
    }

    fn owe(&mut self, port: usize, vc: u8) {
        if !std::mem::replace(&mut self.ports[port].channel(vc).owes, true) {
            self.owed.push_back((port, vc));
        }
    }
}

impl<P> PortState<P> {
    fn channel(&mut self, vc: u8) -> &mut VirtualChannel<P> {
        let (index, empty) = (usize::from(vc & VC_MASK), || VirtualChannel {
            queue: VecDeque::new(),
            sent: 0,
            credited: 0,
            received: 0,
            held: 0,
            owes: false,
        });
        self.channels.resize_with(self.channels.len().max(index + 1), empty);
        &mut self.channels[index]
    }
}

impl<P> VirtualChannel<P> {
    fn outstanding(&self) -> u64 {
        self.sent.saturating_sub(self.credited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(shape: &str, name: &str) -> CreditPorts<char> {
        let topology = Topology::from_toml(&format!("version = 1\nshape = '{shape}'\nbuffer = 600")).unwrap();
        CreditPorts::new(&topology, topology.find(name).unwrap())
    }

    #[test]
    fn a_sender_waits_for_credit_and_a_probe_brings_back_what_was_lost() {
        let (mut host, mut switch, at) =
            (ports("star:2", "e0"), ports("star:2", "s0"), |ns| Time::ZERO + Span::from_ns(ns));
        "abc".chars().for_each(|packet| host.enqueue(at(0), 0, None, (packet, 300)));
        assert_eq!(String::from_iter(std::iter::from_fn(|| Some(host.dequeue(at(0), 0)?.packet))), "ab");
        // Only the second arrives, and it stays in the buffer.
        switch.admit(0, 0, 300);
        assert_eq!(switch.poll_credit(), None);
        host.probes(0).for_each(|probe| switch.handle_probe(0, probe));
        host.handle_credit(0, switch.poll_credit().unwrap().1);
        assert_eq!(host.dequeue(at(7), 0).unwrap().packet, 'c');
        assert_eq!(host.stats(0, PortStats::default()).stalled_ps, 7000);
    }

    #[test]
    fn a_packet_changes_channel_only_where_it_turns_from_down_to_up() {
        // Both neighbours of s0 are higher, and one of s1's is lower.
        for (name, out, vc) in [("s0", 1, 3), ("s1", 1, 2), ("s0", 2, 0)] {
            let mut switch = ports("ring:4", name);
            let hold = switch.admit(0, 2, 100);
            switch.enqueue(Time::ZERO, out, Some(hold), ('a', 100));
            assert_eq!(switch.dequeue(Time::ZERO, out).unwrap().vc, vc);
        }
    }
}
