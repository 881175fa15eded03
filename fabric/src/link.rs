//! One direction of a link: its queue, rate, delay and faults. Both drivers use it.
//!
//! The queue is first in, first out (P11) at a known rate, so a packet's fate is settled the moment that it is offered.
//! The driver holds the bytes until the time that it is given; the queue itself is just the time when it will be empty.

use genz_wire::collective::Collective;
use genz_wire::memory::{LdmReadResponse, ReadResponse, Write};
use genz_wire::message::{MulticastWriteMsg, WriteMsg};
use genz_wire::multicast::Encap;
use genz_wire::{Class, MAX_PACKET, Packet, patch};

use crate::credit::{Departure, VC_MASK};
use crate::driver::{Config, Faults, PortStats};
use crate::rng::Rng;
use crate::topology::{NodeKind, Port, Topology};
use crate::units::Rate;
use crate::{Span, Time};

/// The unit of a packet's `deadline`, which queues count down. A deadline of 0 never runs out.
const DEADLINE_TICK: Span = Span::from_us(1);

/// The sending side of one port.
#[derive(Clone, Debug)]
pub struct Transmitter {
    free_at: Time,
    /// The time that a byte takes, in 65,536ths of a picosecond. It is 0 on a link that is not shaped.
    byte_time: u64,
    delay: Span,
    /// The buffer and the ECN threshold, each as the time that it takes to drain.
    longest_wait: Span,
    marking_wait: Span,
    /// The threshold for packets that have waited in a credit queue.
    ecn_bytes: Option<u64>,
    /// Since the peak was last taken.
    peak_wait: Span,
    cut_through: bool,
    payload_only: bool,
    internal: bool,
    faulty: bool,
    /// The counters. The driver adds what only it can see, such as flows and refused packets.
    pub counters: PortStats,
    faults: Faults,
    rng: Rng,
    longest_hold: Span,
}

/// When and how a packet reaches the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// When the peer gets it. Among packets that are not `held`, this never goes back.
    pub at: Time,
    /// It was held back, and later packets may pass it.
    pub held: bool,
    /// The peer gets it two times.
    pub twice: bool,
}

impl Transmitter {
    /// The simulator's model of `port`, with the costs of the node at its far end counted in.
    pub fn new(topology: &Topology, port: &Port, config: &Config) -> Self {
        let (link, costs, peer) = (topology.link(port.link), &config.costs, topology.kind(port.peer));
        let (rate, latency) = match peer {
            NodeKind::Accelerator => {
                (costs.accelerator_rate.map_or(link.rate, |rate| rate.min(link.rate)), costs.accelerator_latency)
            }
            NodeKind::Switch if !link.internal => (link.rate, costs.switch_latency),
            _ => (link.rate, Span::ZERO),
        };
        Self {
            cut_through: costs.loggp && peer == NodeKind::Switch,
            payload_only: costs.loggp,
            ..Self::shaped(topology, port, config, Some(rate), link.delay + latency)
        }
    }

    /// The model for a real link, which has no rate or delay of its own unless one was asked for.
    pub fn real(topology: &Topology, port: &Port, config: &Config) -> Self {
        let link = topology.link(port.link);
        let delay = if link.delay_given { link.delay } else { Span::ZERO };
        let shaped = Self::shaped(topology, port, config, link.rate_given.then_some(link.rate), delay);
        Self { longest_hold: shaped.longest_hold.max(REAL_HOLD), ..shaped }
    }

    /// Offers a packet, which may be marked or damaged in place. Gives `None` if it will not arrive.
    #[inline]
    pub fn send(&mut self, now: Time, packet: &mut [u8]) -> Option<Delivery> {
        debug_assert!(packet.len() <= MAX_PACKET, "a link takes one packet at a time");
        let start = self.free_at.max(now);
        let charged = if self.payload_only { payload_bytes(packet) } else { packet.len() };
        let end = start + self.time_for(charged as u64);
        if start > now && !self.enqueue(start - now, end - now, packet) {
            return None;
        }
        self.free_at = end;
        self.counters.packets += 1;
        self.counters.bytes += packet.len() as u64;
        let at = if self.cut_through { start } else { end } + self.delay;
        if self.faulty { self.inject_faults(at, packet) } else { Some(Delivery { at, held: false, twice: false }) }
    }

    /// Sends a packet that has had its turn in a credit queue, on a link that is free. Gives `None` if it will not arrive.
    pub fn send_queued<P>(&mut self, now: Time, queued: &Departure<P>, packet: &mut [u8]) -> Option<Delivery> {
        if queued.waited >= DEADLINE_TICK && !count_down(packet, queued.waited) {
            self.counters.expired += 1;
            return None;
        }
        if let Ok(vc) = Packet::new(packet).map(|packet| packet.header().vc)
            && vc & VC_MASK != queued.vc
        {
            patch::set_vc(packet, vc & !VC_MASK | queued.vc);
        }
        if self.ecn_bytes.is_some_and(|threshold| queued.behind > threshold) {
            patch::set_ecn(packet, true);
            self.counters.ecn_marked += 1;
        }
        self.send(now.max(self.free_at), packet)
    }

    /// The bytes that have been offered and have yet to leave.
    pub fn backlog(&self, now: Time) -> u64 {
        ((u128::from((self.free_at - now).as_ps()) << FRACTION_BITS) / u128::from(self.byte_time.max(1))) as u64
    }

    /// Offers a packet that takes no time, and passes those that do.
    pub fn send_at_once(&mut self, now: Time, packet: &mut [u8]) -> Option<Delivery> {
        self.counters.packets += 1;
        self.counters.bytes += packet.len() as u64;
        if self.faulty {
            self.inject_faults(now, packet)
        } else {
            Some(Delivery { at: now, held: false, twice: false })
        }
    }

    /// When everything offered so far will have left.
    #[inline]
    pub fn free_at(&self) -> Time {
        self.free_at
    }

    /// How long a packet is under way once it has left.
    pub fn delay(&self) -> Span {
        self.delay
    }

    /// Its rate.
    pub fn bytes_per_ps(&self) -> f64 {
        (1 << FRACTION_BITS) as f64 / self.byte_time.max(1) as f64
    }

    /// Whether every packet arrives at once, unchanged.
    #[inline]
    pub fn is_transparent(&self) -> bool {
        !self.faulty && self.byte_time == 0 && self.delay == Span::ZERO
    }

    /// Whether the link is inside a switch.
    pub fn is_internal(&self) -> bool {
        self.internal
    }

    /// Whether the link has failed.
    #[inline]
    pub fn is_down(&self) -> bool {
        self.faulty && self.faults.down
    }

    /// Replaces its faults. A link inside a switch keeps having none.
    pub fn set_faults(&mut self, faults: Faults) {
        self.faults = faults;
        self.faulty = faults.any() && !self.internal;
    }

    /// The counters, with the peak of the queue.
    pub fn stats(&self) -> PortStats {
        PortStats { peak_queue_bytes: self.counters.peak_queue_bytes.max(self.peak_bytes()), ..self.counters }
    }

    /// The longest that the queue has been since the last call.
    pub fn take_peak(&mut self) -> u64 {
        if self.peak_wait == Span::ZERO {
            return 0;
        }
        let peak = self.peak_bytes();
        (self.counters.peak_queue_bytes, self.peak_wait) = (self.counters.peak_queue_bytes.max(peak), Span::ZERO);
        peak
    }

    fn peak_bytes(&self) -> u64 {
        let byte_time = u128::from(self.byte_time.max(1));
        (((u128::from(self.peak_wait.as_ps()) << FRACTION_BITS) + byte_time / 2) / byte_time) as u64
    }

    fn shaped(topology: &Topology, port: &Port, config: &Config, rate: Option<Rate>, delay: Span) -> Self {
        let link = topology.link(port.link);
        // Only switches queue. Other nodes are asked for a packet when there is room for it.
        let queues = topology.kind(link.ends[usize::from(port.side)]) == NodeKind::Switch;
        let drain_time = |bytes: Option<u64>| match (rate, bytes) {
            (Some(rate), Some(bytes)) if queues => rate.time_for(bytes),
            _ => Span::from_ps(u64::MAX),
        };
        Self {
            free_at: Time::ZERO,
            byte_time: rate.map_or(0, |rate| rate.time_for(1 << FRACTION_BITS).as_ps()),
            delay,
            longest_wait: drain_time(link.buffer),
            marking_wait: drain_time(config.ecn_bytes.or(link.buffer.map(|bytes| bytes / 2))),
            ecn_bytes: config.ecn_bytes.filter(|_| queues),
            peak_wait: Span::ZERO,
            cut_through: false,
            payload_only: false,
            internal: link.internal,
            faulty: config.faults.any() && !link.internal,
            counters: PortStats::default(),
            faults: config.faults,
            rng: Rng::stream(config.seed, u64::from(port.link.0) << 1 | u64::from(port.side)),
            longest_hold: link.delay + link.rate.time_for(HOLD_PACKETS * MAX_PACKET as u64),
        }
    }

    #[inline]
    fn time_for(&self, bytes: u64) -> Span {
        let ps = (u128::from(bytes) * u128::from(self.byte_time)) >> FRACTION_BITS;
        Span::from_ps(ps as u64)
    }

    /// Whether a packet survives a `wait` in the queue, which with it in takes `backlog` to drain.
    #[inline]
    fn enqueue(&mut self, wait: Span, backlog: Span, packet: &mut [u8]) -> bool {
        debug_assert!(Span::ZERO < wait && wait <= backlog, "a queued packet waits behind others, and adds to them");
        if backlog > self.longest_wait {
            self.counters.dropped += 1;
            return false;
        }
        if wait >= DEADLINE_TICK && !count_down(packet, wait) {
            self.counters.expired += 1;
            return false;
        }
        if wait > self.marking_wait {
            patch::set_ecn(packet, true);
            self.counters.ecn_marked += 1;
        }
        self.peak_wait = self.peak_wait.max(backlog);
        true
    }

    fn inject_faults(&mut self, mut at: Time, packet: &mut [u8]) -> Option<Delivery> {
        debug_assert!(!self.internal, "a link inside a switch has no faults");
        if self.faults.down || self.rng.chance(self.faults.loss) {
            self.counters.lost += 1;
            return None;
        }
        if self.rng.chance(self.faults.corrupt) && !packet.is_empty() {
            let bit = self.rng.below(8 * packet.len() as u64) as usize;
            packet[bit / 8] ^= 1 << (bit % 8);
            self.counters.corrupted += 1;
        }
        let (held, twice) = (self.rng.chance(self.faults.reorder), self.rng.chance(self.faults.duplicate));
        if held {
            at += Span::from_ps(1 + self.rng.below(self.longest_hold.as_ps()));
        }
        self.counters.reordered += u64::from(held);
        self.counters.duplicated += u64::from(twice);
        Some(Delivery { at, held, twice })
    }
}

const FRACTION_BITS: u32 = 16;
/// A reordered packet is held for up to the link's delay and the time of this many of the longest packets.
const HOLD_PACKETS: u64 = 8;
/// On a real link anything much shorter would be over before the next frame was sent.
const REAL_HOLD: Span = Span::from_us(200);

/// Takes `wait` off a packet's deadline, if it has one. Gives false if that uses it up.
#[inline]
fn count_down(packet: &mut [u8], wait: Span) -> bool {
    let deadline = Packet::new(packet).map_or(0, |packet| packet.header().deadline);
    if deadline == 0 {
        return true;
    }
    let left = u64::from(deadline).saturating_sub(wait.as_ps() / DEADLINE_TICK.as_ps());
    patch::set_deadline(packet, left as u16);
    left > 0
}

fn payload_bytes(packet: &[u8]) -> usize {
    let payload = Packet::new(packet).and_then(|packet| match packet.class() {
        Class::Collective => Collective::parse(packet).map(|body| body.payload.len()),
        Class::WriteMsg => WriteMsg::parse(packet).map(|body| body.payload.len()),
        Class::MulticastWriteMsg => MulticastWriteMsg::parse(packet).map(|body| body.payload.len()),
        Class::Write => Write::parse(packet).map(|body| body.payload.len()),
        Class::ReadResponse => ReadResponse::parse(packet).map(|body| body.payload.len()),
        Class::LdmReadResponse => LdmReadResponse::parse(packet).map(|body| body.payload.len()),
        Class::Encap => Encap::parse(packet).map(|body| payload_bytes(body.inner)),
        _ => Ok(0),
    });
    payload.unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use genz_wire::Header;

    use super::*;

    /// The port of a switch to an endpoint, on which a byte takes 1 ns and the delay is 100 ns.
    fn transmitter(settings: &str, faults: Faults) -> Transmitter {
        let text = format!("version = 1\nshape = 'star:1'\nrate = '8Gb/s'\ndelay = '100ns'\n{settings}");
        let topology = Topology::from_toml(&text).unwrap();
        Transmitter::new(&topology, &topology.ports(topology.switches()[0])[0], &Config { faults, ..Config::default() })
    }

    fn packet(deadline: u16) -> Vec<u8> {
        let (header, mut space) = (Header { deadline, ..Header::default() }, [0; MAX_PACKET]);
        let len = Write { header, payload: &[7; 226], ..Write::default() }.encode(&mut space);
        assert_eq!(len, 252);
        space[..len].to_vec()
    }

    fn intact_header(packet: &[u8]) -> Option<Header> {
        Packet::new(packet).ok().filter(|packet| packet.check_ecrc().is_ok()).map(|packet| packet.header())
    }

    #[test]
    fn a_queue_delays_then_marks_then_drops() {
        let mut port = transmitter("buffer = 1008", Faults::default());
        let fates = [(); 5].map(|()| {
            let mut packet = packet(0);
            port.send(Time::ZERO, &mut packet).map(|sent| (sent.at.as_ns(), intact_header(&packet).unwrap().ecn))
        });
        assert_eq!(fates, [Some((352, false)), Some((604, false)), Some((856, false)), Some((1108, true)), None]);
        let stats = port.stats();
        assert_eq!((stats.packets, stats.ecn_marked, stats.dropped, stats.peak_queue_bytes), (4, 1, 1, 1008));
    }

    #[test]
    fn a_deadline_counts_down_in_the_queue() {
        let mut port = transmitter("", Faults::default());
        assert!((0..8).all(|_| port.send(Time::ZERO, &mut packet(0)).is_some()));
        let (mut short, mut long) = (packet(2), packet(3));
        assert_eq!(port.send(Time::ZERO, &mut short), None);
        assert!(port.send(Time::ZERO, &mut long).is_some());
        assert_eq!((intact_header(&long).unwrap().deadline, port.stats().expired), (1, 1));
    }

    #[test]
    fn marking_does_not_bless_a_damaged_packet() {
        let mut port = transmitter("buffer = 1008", Faults::default());
        assert!((0..3).all(|_| port.send(Time::ZERO, &mut packet(0)).is_some()));
        let mut damaged = packet(0);
        damaged[100] ^= 1;
        port.send(Time::ZERO, &mut damaged).unwrap();
        assert_eq!((port.stats().ecn_marked, intact_header(&damaged)), (1, None));
    }

    #[test]
    fn faults_strike_at_their_rates_and_all_damage_is_detectable() {
        let mut port = transmitter("", Faults { loss: 0.2, duplicate: 0.1, reorder: 0.05, corrupt: 0.5, down: false });
        let mut detected = 0;
        for _ in 0..10_000 {
            let mut packet = packet(0);
            if let Some(sent) = port.send(port.free_at(), &mut packet) {
                assert!(sent.at - port.free_at() <= port.delay() + port.longest_hold);
                detected += u64::from(intact_header(&packet).is_none());
            }
        }
        let stats = port.stats();
        for (count, mean) in [(stats.lost, 2000), (stats.duplicated, 800), (stats.reordered, 400), (detected, 4000)] {
            assert!(count.abs_diff(mean) < mean / 7, "{stats:?}");
        }
        assert_eq!(detected, stats.corrupted);
    }
}
