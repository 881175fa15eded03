//! The virtual-time driver. Real packets cross modelled links, and one seed gives one run, to the byte.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

mod agenda;
mod recorder;
mod wires;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use genz_fabric::driver::{Config, Driver, Event, Faults, Result, Stats};
use genz_fabric::routes::Routes;
use genz_fabric::switch::{Decision, Switch, SwitchControl};
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{Node, NodeId, Span, Time};
use genz_wire::MAX_PACKET;

use crate::agenda::Due;
use crate::recorder::Recorder;
use crate::wires::{Wires, channel_of};

/// A fabric in virtual time. It runs every node itself, even those that the topology marks as external.
pub struct Sim<N: Node> {
    topology: Arc<Topology>,
    now: Time,
    /// The endpoints, then the accelerators.
    stations: Vec<Station<N>>,
    switches: Vec<Switch>,
    wires: Wires,
    reports: VecDeque<Event<N::Event>>,
    script: Vec<Change>,
    /// When each node died, or `Time::NEVER`.
    died: Vec<Time>,
    /// Whether an arrival needs more than delivering: something has failed, or someone is watching.
    wary: bool,
    recorder: Option<Recorder>,
    interceptor: Option<Interceptor>,
}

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

impl<N: Node> Sim<N> {
    /// Builds the fabric, calling `make` for each endpoint and then each accelerator.
    pub fn new(topology: Arc<Topology>, config: Config, mut make: impl FnMut(NodeId) -> N) -> Result<Self> {
        let routes = Routes::new(Arc::clone(&topology));
        let station = |&id: &NodeId| {
            let channel = channel_of(topology.uplink(id));
            Station { id, channel, timer: Time::NEVER, awaits_room: false, node: make(id) }
        };
        let switch = |&id: &NodeId| Switch::new(Arc::clone(&routes), id, config.replicate);
        let mut sim = Self {
            now: Time::ZERO,
            stations: topology.endpoints().iter().chain(topology.accelerators()).map(station).collect(),
            switches: topology.switches().iter().map(switch).collect(),
            wires: Wires::new(&topology, &config),
            reports: VecDeque::new(),
            script: Vec::new(),
            died: vec![Time::NEVER; topology.len()],
            wary: false,
            recorder: None,
            interceptor: None,
            topology,
        };
        sim.capture(config.capture.as_deref())?;
        (0..sim.stations.len()).for_each(|station| sim.serve(station));
        Ok(sim)
    }

    /// The state of an endpoint or an accelerator.
    pub fn node(&self, node: NodeId) -> &N {
        &self.stations[self.station_of(node)].node
    }

    /// The tables of a switch.
    pub fn switch(&self, switch: NodeId) -> &Switch {
        &self.switches[switch.0 as usize - self.topology.endpoints().len()]
    }

    /// Whether a node has been killed.
    pub fn is_dead(&self, node: NodeId) -> bool {
        self.died[node.0 as usize] != Time::NEVER
    }

    /// How many packets are on links or in queues.
    pub fn in_flight(&self) -> usize {
        self.wires.in_flight()
    }

    /// Shows `keep` every packet at the end of every link, those inside switches too. Where it says no, the packet
    /// is lost.
    pub fn intercept(&mut self, keep: impl FnMut(Crossing<'_>) -> bool + Send + 'static) {
        self.interceptor = Some(Box::new(keep));
        self.wary = true;
    }

    #[inline]
    fn station_of(&self, node: NodeId) -> usize {
        let index = node.0 as usize;
        if index < self.topology.endpoints().len() { index } else { index - self.switches.len() }
    }

    #[inline]
    fn step(&mut self, at: Time, due: Due) {
        let (channel, slot) = match due {
            Due::Arrival(channel) => (channel, self.wires.take_first(channel)),
            Due::Stray(slot) => (self.wires.channel_of_stray(slot), slot),
            Due::Room(station) => return self.room(at, station as usize),
            Due::Timer(station) => return self.timer(at, station as usize),
            Due::Change(entry) => return self.apply(at, self.script[entry as usize]),
        };
        self.now = at;
        if self.wary && !self.survives(channel, slot) {
            return self.wires.release(slot);
        }
        let to = self.wires.channels[channel as usize].to;
        if self.topology.kind(to) == NodeKind::Switch {
            self.relay(to, channel, slot);
        } else {
            let station = self.station_of(to);
            self.stations[station].node.handle_packet(at, self.wires.packet(slot));
            self.wires.release(slot);
            self.serve(station);
        }
    }

    #[inline]
    fn relay(&mut self, node: NodeId, channel: u32, slot: u32) {
        let switch = &mut self.switches[node.0 as usize - self.topology.endpoints().len()];
        let (wires, ports) = (&mut self.wires, self.topology.ports(node));
        match switch.forward(wires.channels[channel as usize].to_port as usize, wires.packet(slot)) {
            Decision::Relay(port) => return wires.send(self.now, channel_of(&ports[port]), slot),
            Decision::Copy(copies) => {
                for &port in copies {
                    let copy = wires.copy(slot);
                    wires.send(self.now, channel_of(&ports[port]), copy);
                }
            }
            Decision::Refuse(_) => wires.channels[channel as usize ^ 1].transmitter.counters.refused += 1,
        }
        wires.release(slot);
    }

    /// Whether a packet at the end of its link reaches a live node. If it crossed, it is captured.
    fn survives(&mut self, channel: u32, slot: u32) -> bool {
        let [forth, back] = [channel, channel ^ 1].map(|channel| &self.wires.channels[channel as usize]);
        let crossing = Crossing { at: self.now, from: back.to, to: forth.to, packet: self.wires.packet(slot) };
        let died_in_queue = self.died[crossing.from.0 as usize] + forth.transmitter.delay() < self.now;
        if died_in_queue || forth.transmitter.is_down() || self.interceptor.as_mut().is_some_and(|keep| !keep(crossing))
        {
            self.wires.channels[channel as usize].transmitter.counters.lost += 1;
            return false;
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.record(&self.topology, LinkId(channel >> 1), crossing);
        }
        !self.is_dead(crossing.to)
    }

    #[inline]
    fn room(&mut self, at: Time, index: usize) {
        if !(self.wary && self.is_dead(self.stations[index].id)) {
            self.now = at;
            self.stations[index].awaits_room = false;
            self.serve(index);
        }
    }

    /// A deadline that moves later leaves its old entry on the agenda, so a timer is only a reason to look.
    fn timer(&mut self, at: Time, index: usize) {
        let station = &mut self.stations[index];
        if station.timer != at || self.died[station.id.0 as usize] != Time::NEVER {
            return;
        }
        if station.node.poll_deadline().is_some_and(|deadline| deadline <= at) {
            self.now = at;
            station.node.handle_timeout(at);
            self.serve(index);
        }
        // Never the same instant again, so that time moves on past a node that leaves its deadline standing.
        self.stations[index].timer = Time::NEVER;
        self.arm(index, at + Span::from_ps(1));
    }

    /// Takes from a node whatever its port has room for, its reports and its deadline.
    #[inline]
    fn serve(&mut self, index: usize) {
        let (station, wires, now) = (&mut self.stations[index], &mut self.wires, self.now);
        while !station.awaits_room {
            let Some(slot) = wires.fill(|space| station.node.poll_transmit(now, space)) else { break };
            wires.send(now, station.channel, slot);
            let free_at = wires.channels[station.channel as usize].transmitter.free_at();
            if free_at > now {
                station.awaits_room = true;
                wires.agenda.push(free_at, Due::Room(index as u32));
            }
        }
        while let Some(event) = station.node.poll_event() {
            self.reports.push_back(Event::Node(station.id, event));
        }
        self.arm(index, now);
    }

    #[inline]
    fn arm(&mut self, index: usize, earliest: Time) {
        let station = &mut self.stations[index];
        let deadline = station.node.poll_deadline().map_or(Time::NEVER, |deadline| deadline.max(earliest));
        if deadline < station.timer {
            station.timer = deadline;
            self.wires.agenda.push(deadline, Due::Timer(index as u32));
        }
    }

    fn schedule(&mut self, at: Time, change: Change) {
        if at <= self.now {
            return self.apply(self.now, change);
        }
        self.wires.agenda.push(at, Due::Change(self.script.len() as u32));
        self.script.push(change);
    }

    fn apply(&mut self, at: Time, change: Change) {
        self.now = at;
        self.wary = true;
        match change {
            Change::Kill(node) => {
                for node in [node].into_iter().chain(self.topology.accelerator_inside(node)) {
                    if !self.is_dead(node) {
                        self.died[node.0 as usize] = at;
                        self.reports.push_back(Event::Unreachable(node));
                    }
                }
            }
            Change::Faults(link, faults) => {
                let mut changed = Vec::new();
                for link in link.map_or(0..self.topology.links().len() as u32, |link| link.0..link.0 + 1) {
                    let ends = &mut self.wires.channels[2 * link as usize..][..2];
                    let was_down = ends[0].transmitter.is_down();
                    ends.iter_mut().for_each(|end| end.transmitter.set_faults(faults));
                    changed.extend((ends[0].transmitter.is_down() != was_down).then_some(LinkId(link)));
                }
                let reports = |&node: &NodeId| self.topology.kind(node) == NodeKind::Switch && !self.is_dead(node);
                changed.retain(|&link| self.topology.link(link).ends.iter().any(reports));
                self.reports.extend(Event::carrier(changed, faults.down));
            }
        }
    }
}

impl<N: Node> Driver<N> for Sim<N> {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    fn now(&self) -> Time {
        self.now
    }

    fn control(&mut self, node: NodeId, control: N::Control) -> Result<()> {
        assert_ne!(self.topology.kind(node), NodeKind::Switch, "a switch is told through `configure`");
        if !self.is_dead(node) {
            let station = self.station_of(node);
            self.stations[station].node.handle_control(self.now, control);
            self.serve(station);
        }
        Ok(())
    }

    fn configure(&mut self, switch: NodeId, control: SwitchControl) -> Result<()> {
        self.switches[switch.0 as usize - self.topology.endpoints().len()].configure(control);
        Ok(())
    }

    fn next_event(&mut self, until: Time) -> Result<Option<Event<N::Event>>> {
        while self.reports.is_empty() {
            let Some((at, due)) = self.wires.agenda.pop(until) else {
                if until != Time::NEVER {
                    self.now = self.now.max(until);
                }
                break;
            };
            self.step(at, due);
        }
        self.recorder.as_ref().map(Recorder::check).transpose()?;
        Ok(self.reports.pop_front())
    }

    fn kill(&mut self, node: NodeId, at: Time) -> Result<()> {
        self.schedule(at, Change::Kill(node));
        Ok(())
    }

    fn set_faults(&mut self, link: Option<LinkId>, faults: Faults, at: Time) -> Result<()> {
        self.schedule(at, Change::Faults(link, faults));
        Ok(())
    }

    fn capture(&mut self, path: Option<&Path>) -> Result<()> {
        self.recorder.take().map(Recorder::finish).transpose()?;
        self.recorder = path.map(|path| Recorder::create(path, &self.topology)).transpose()?;
        self.wary |= self.recorder.is_some();
        Ok(())
    }

    fn stats(&mut self) -> Result<Stats> {
        Ok(self.wires.stats())
    }

    fn finish(&mut self) -> Result<Stats> {
        self.capture(None)?;
        self.stats()
    }

    fn window_limit(&self) -> Option<u32> {
        let smallest = self.topology.links().iter().filter_map(|link| link.buffer).min()?;
        Some((smallest / MAX_PACKET as u64).clamp(1, u32::MAX.into()) as u32)
    }
}

/// An endpoint or an accelerator, and what the agenda holds for it.
struct Station<N> {
    id: NodeId,
    channel: u32,
    /// Its earliest timer on the agenda, or `Time::NEVER`.
    timer: Time,
    awaits_room: bool,
    node: N,
}

#[derive(Clone, Copy)]
enum Change {
    Kill(NodeId),
    Faults(Option<LinkId>, Faults),
}

type Interceptor = Box<dyn FnMut(Crossing<'_>) -> bool + Send>;
