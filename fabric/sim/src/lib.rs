//! The virtual-time driver. Real packets cross modelled links, and one seed gives one run, to the byte.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

mod capture;
mod credit;
mod event_queue;
mod flows;
mod link_layer;
mod lookahead;
mod max_min;
mod sampling;
mod trains;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use genz_fabric::credit::HoldId;
use genz_fabric::driver::{Config, Driver, Event, Faults, Progress, Result, Stats};
use genz_fabric::levels::Step;
use genz_fabric::meter::{Accounts, Meter, Reading};
use genz_fabric::routes::Routes;
use genz_fabric::switch::{Decision, Switch, SwitchControl};
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{Node, NodeId, Span, Time};
use genz_wire::frame::Packets;
use genz_wire::{MAX_PACKET, Packet};

use crate::capture::CaptureWriter;
use crate::credit::CreditLayer;
use crate::event_queue::EventKind;
use crate::flows::{FlowLayer, Network};
pub use crate::link_layer::Crossing;
use crate::link_layer::{Channel, LinkLayer, channel_of};
use crate::sampling::Sampler;
use crate::trains::TrainBuffers;

/// The longest packet of a message that has no payload.
const BRIEF_BYTES: usize = 60;

/// A fabric in virtual time. It makes every node that the topology has, so its callers refuse external ones.
pub struct Sim<N: Node> {
    topology: Arc<Topology>,
    now: Time,
    /// The endpoints, then the accelerators.
    nodes: Vec<SimNode<N>>,
    switches: Vec<Switch>,
    links: LinkLayer,
    reports: VecDeque<Event<N::Event>>,
    fault_schedule: Vec<FaultEvent>,
    /// When each node died, or `Time::NEVER`.
    died: Vec<Time>,
    /// Whether an arrival needs more than delivering: something has failed, someone is watching, or there are trains.
    checks_arrivals: bool,
    capture: Option<CaptureWriter>,
    interceptor: Option<Interceptor>,
    trains: Option<TrainBuffers>,
    credits: Option<Box<CreditLayer>>,
    flows: Option<Box<FlowLayer>>,
    sampler: Option<Sampler>,
    /// Is called every so many events, where reports are far apart.
    pub progress: Option<Progress>,
}

impl<N: Node> Sim<N> {
    /// Builds the fabric, calling `make` for each endpoint and then each accelerator.
    pub fn new(topology: Arc<Topology>, config: Config, mut make: impl FnMut(NodeId) -> N) -> Result<Self> {
        debug_assert!(!config.credit || config.train_bytes.is_none(), "credit is for single packets");
        let routes = Routes::new(Arc::clone(&topology));
        let sim_node = |&id: &NodeId| {
            let channel = (!config.credit && !topology.is_multihomed(id)).then(|| channel_of(topology.uplink(id)));
            SimNode { id, channel, timer: Time::NEVER, is_port_busy: false, node: make(id) }
        };
        let switch = |&id: &NodeId| Switch::new(Arc::clone(&routes), id, &config);
        let nodes: Vec<_> = topology.endpoints().iter().chain(topology.accelerators()).map(sim_node).collect();
        let links = LinkLayer::new(&topology, &config);
        let mut sim = Self {
            flows: config.flows.then(|| Box::new(FlowLayer::new(Arc::clone(&routes), &links))),
            now: Time::ZERO,
            trains: config.train_bytes.map(|bytes| TrainBuffers::new(nodes.len(), MAX_PACKET.max(bytes as usize))),
            credits: config.credit.then(|| Box::new(CreditLayer::new(&topology))),
            nodes,
            switches: topology.switches().iter().map(switch).collect(),
            links,
            reports: VecDeque::new(),
            fault_schedule: Vec::new(),
            died: vec![Time::NEVER; topology.len()],
            checks_arrivals: config.train_bytes.is_some(),
            capture: None,
            interceptor: None,
            sampler: None,
            progress: None,
            topology,
        };
        sim.capture(config.capture.as_deref())?;
        (0..sim.nodes.len()).for_each(|index| sim.serve(index));
        Ok(sim)
    }

    /// The state of an endpoint or an accelerator.
    pub fn node(&self, node: NodeId) -> &N {
        &self.nodes[self.index_of(node)].node
    }

    /// Whether a node has been killed.
    pub fn is_dead(&self, node: NodeId) -> bool {
        self.died[node.0 as usize] != Time::NEVER
    }

    /// How many packets are on links or in queues.
    pub fn in_flight(&self) -> usize {
        self.links.in_flight()
    }

    /// Shows `keep` every packet at the end of every link, those inside switches too. Where it says no, the packet
    /// is lost.
    pub fn intercept(&mut self, keep: impl FnMut(Crossing<'_>) -> bool + Send + 'static) {
        self.interceptor = Some(Box::new(keep));
        self.check_arrivals();
    }

    fn check_arrivals(&mut self) {
        self.checks_arrivals = true;
        self.links.events.keep_order();
    }

    #[inline]
    fn index_of(&self, node: NodeId) -> usize {
        let index = node.0 as usize;
        if index < self.topology.endpoints().len() { index } else { index - self.switches.len() }
    }

    #[inline]
    fn step(&mut self, at: Time, kind: EventKind, number: u32) {
        debug_assert!(at >= self.now || self.links.events.looks_ahead(), "virtual time never goes back");
        let (channel, buffer) = match kind {
            EventKind::Arrival => (number, self.links.take_first(number)),
            EventKind::Instant => self.links.take_instant(),
            EventKind::Reordered => (self.links.channel_of_reordered(number), number),
            EventKind::Credit | EventKind::LinkFree => return self.wake(at, number, kind == EventKind::Credit),
            EventKind::PortReady => return self.port_ready(at, number as usize),
            EventKind::Timer => return self.timer(at, number as usize),
            EventKind::FlowEnd => return self.end_flow(at, number as usize),
            EventKind::Rates => return self.with_flows(at, FlowLayer::solve).unwrap_or_default(),
            EventKind::Fault => return self.apply(at, self.fault_schedule[number as usize]),
        };
        self.now = at;
        let hold = self.credits.as_mut().map(|credits| credits.admit(&self.links, channel, buffer));
        let Channel { to, .. } = self.links.channels[channel as usize];
        if self.checks_arrivals && !self.arrives_alone(channel, buffer) {
            self.links.release(buffer);
        } else if self.topology.kind(to) == NodeKind::Switch {
            self.links.channels[channel as usize].delivered += 1;
            self.relay(to, channel, buffer, hold);
        } else {
            self.links.channels[channel as usize].delivered += 1;
            let index = self.index_of(to);
            self.nodes[index].node.handle_packet(at, self.links.packet(buffer));
            self.links.release(buffer);
            self.serve(index);
        }
        if let Some((credits, hold)) = self.credits.as_mut().zip(hold) {
            credits.release(at, (&self.topology, &mut self.links), to, hold);
        }
    }

    #[inline]
    fn relay(&mut self, node: NodeId, channel: u32, buffer: u32, hold: Option<HoldId>) {
        let switch = &mut self.switches[node.0 as usize - self.topology.endpoints().len()];
        let (links, credits, topology, now) = (&mut self.links, &mut self.credits, &*self.topology, self.now);
        let ports = topology.ports(node);
        let send = |links: &mut LinkLayer, credits: &mut Option<Box<CreditLayer>>, port: usize, buffer| match credits {
            None => links.send(now, channel_of(&ports[port]), buffer),
            Some(credits) => credits.send(now, (topology, links), channel_of(&ports[port]), buffer, hold),
        };
        match switch.forward(links.channels[channel as usize].to_port as usize, links.packet(buffer)) {
            Decision::Relay(port) => {
                let queued = |port: usize| match &credits {
                    None => links.channels[channel_of(&ports[port]) as usize].transmitter.backlog(now),
                    Some(credits) => credits.queued(node, port),
                };
                let port = switch.adapt(now, links.packet(buffer), port, queued);
                return send(links, credits, port, buffer);
            }
            Decision::Copy(copies) => {
                for &port in copies {
                    let copy = links.copy(buffer);
                    send(links, credits, port, copy);
                }
            }
            Decision::Refuse(_) => links.count_refused(channel, 1),
        }
        links.release(buffer);
    }

    fn with_flows<T>(&mut self, now: Time, call: impl FnOnce(&mut FlowLayer, &mut Network) -> T) -> Option<T> {
        Some(call(self.flows.as_deref_mut()?, &mut Network { now, links: &mut self.links, died: &self.died }))
    }

    fn end_flow(&mut self, at: Time, number: usize) {
        for party in
            self.with_flows(at, |flows, network| flows.handle_timer(network, number)).flatten().unwrap_or_default()
        {
            let index = self.index_of(party.node);
            self.now = at;
            if !self.is_dead(party.node) {
                self.nodes[index].node.handle_flow_end(party.tag);
                self.serve(index);
            }
        }
    }

    /// A channel with a credit queue may be able to send again.
    fn wake(&mut self, at: Time, channel: u32, is_credit: bool) {
        let was_free_at = self.links.free_at(channel);
        self.now = at;
        self.credits
            .iter_mut()
            .for_each(|credits| credits.wake(at, (&self.topology, &mut self.links), channel, is_credit));
        let (sender, _) = self.links.receiver(channel ^ 1);
        if self.topology.kind(sender) != NodeKind::Switch && !self.is_dead(sender) {
            let index = self.index_of(sender);
            if self.links.free_at(channel) > was_free_at.max(at) {
                self.links.events.push(self.links.free_at(channel), EventKind::PortReady, index as u32);
            }
            self.serve(index);
        }
    }

    /// Whether a packet at the end of its link is still to be delivered: it is neither lost nor taken into a frame.
    fn arrives_alone(&mut self, channel: u32, buffer: u32) -> bool {
        let survives = self.survives(channel, buffer);
        let Some(TrainBuffers { frame, .. }) = &mut self.trains else { return survives };
        // A damaged length would lose the rest of the frame, and a fault is meant to cost one packet.
        let packet = self.links.packet(buffer);
        let is_framed = survives && Packet::new(packet).is_ok_and(|parsed| parsed.bytes().len() == packet.len());
        frame.extend(if is_framed { packet } else { &[] });
        self.links.channels[channel as usize].delivered += u64::from(is_framed);
        if !frame.is_empty() && (!is_framed || self.links.next_arrival(channel) != Some(self.now)) {
            let frame = std::mem::take(frame);
            self.deliver_frame(channel, &frame);
        }
        survives && !is_framed
    }

    fn deliver_frame(&mut self, channel: u32, frame: &[u8]) {
        let (&Channel { to, to_port, .. }, now) = (&self.links.channels[channel as usize], self.now);
        let mut packets = Packets::new(frame);
        let runs = std::iter::from_fn(|| Some(packets.next_run()?.expect("only whole packets are framed")));
        if self.topology.kind(to) != NodeKind::Switch {
            let index = self.index_of(to);
            runs.flat_map(|run| run.trains()).for_each(|train| self.nodes[index].node.handle_train(now, train));
            return self.serve(index);
        }
        let switch = &mut self.switches[to.0 as usize - self.topology.endpoints().len()];
        for run in runs {
            let (ports, packets) = (self.topology.ports(to), run.bytes().chunks(run.size()));
            let send = |links: &mut LinkLayer, port: usize| {
                links.send_train(channel_of(&ports[port]), packets.clone(), |_| now)
            };
            match switch.route(to_port as usize, run.first()) {
                Decision::Relay(port) => {
                    let queued =
                        |port: usize| self.links.channels[channel_of(&ports[port]) as usize].transmitter.backlog(now);
                    let port = switch.adapt(now, run.bytes(), port, queued);
                    send(&mut self.links, port);
                }
                Decision::Copy(copies) => copies.iter().for_each(|&port| send(&mut self.links, port)),
                Decision::Refuse(_) => self.links.count_refused(channel, run.count()),
            }
        }
    }

    /// Whether a packet at the end of its link reaches a live node. If it crossed, it is captured.
    fn survives(&mut self, channel: u32, buffer: u32) -> bool {
        let [forth, back] = [channel, channel ^ 1].map(|channel| &self.links.channels[channel as usize]);
        let crossing = Crossing { at: self.now, from: back.to, to: forth.to, packet: self.links.packet(buffer) };
        let died_in_queue = self.died[crossing.from.0 as usize] + forth.transmitter.delay() < self.now;
        if died_in_queue || forth.transmitter.is_down() || self.interceptor.as_mut().is_some_and(|keep| !keep(crossing))
        {
            self.links.channels[channel as usize].transmitter.counters.lost += 1;
            return false;
        }
        if let Some(capture) = &mut self.capture {
            capture.record(&self.topology, LinkId(channel >> 1), crossing);
        }
        !self.is_dead(crossing.to)
    }

    #[inline]
    fn port_ready(&mut self, at: Time, index: usize) {
        if !(self.checks_arrivals && self.is_dead(self.nodes[index].id)) {
            self.now = at;
            self.nodes[index].is_port_busy = false;
            self.serve(index);
        }
    }

    /// A deadline that moves later leaves its old entry in the event queue, so a timer is only a reason to look.
    fn timer(&mut self, at: Time, index: usize) {
        let sim_node = &mut self.nodes[index];
        // Another entry has taken this one's place, or the node is dead.
        if sim_node.timer != at || self.died[sim_node.id.0 as usize] != Time::NEVER {
            return;
        }
        if sim_node.node.poll_deadline().is_some_and(|deadline| deadline <= at) {
            self.now = at;
            sim_node.node.handle_timeout(at);
            self.serve(index);
        }
        // Never the same instant again, so that time moves on past a node that leaves its deadline standing.
        self.nodes[index].timer = Time::NEVER;
        self.arm(index, at + Span::from_ps(1));
    }

    /// Takes from a node whatever its port has room for, its reports and its deadline.
    #[inline]
    fn serve(&mut self, index: usize) {
        if let Some(sampler) = &mut self.sampler {
            sampler.peak_slots = sampler.peak_slots.max(self.nodes[index].node.slots_in_use());
        }
        if self.nodes[index].channel.is_none() {
            while self.serve_ports(index) {}
        }
        let (sim_node, links, now) = (&mut self.nodes[index], &mut self.links, self.now);
        while let Some(channel) = sim_node.channel.filter(|_| !sim_node.is_port_busy) {
            if let Some(trains) = &mut self.trains {
                let Some(packets) = trains.poll(now, index, &mut sim_node.node) else { break };
                // Only switches queue, so each packet is offered when the last has left.
                links.send_train(channel, packets, |free_at| free_at.max(now));
            } else {
                let Some(buffer) = links.fill(|space| sim_node.node.poll_transmit(now, space)) else { break };
                // Among flows, the time of a packet that only announces one is not worth an event.
                let is_brief = self.flows.is_some() && links.packet(buffer).len() <= BRIEF_BYTES;
                links.send(now, channel, buffer);
                if is_brief {
                    continue;
                }
            }
            let free_at = links.free_at(channel);
            if free_at > now {
                sim_node.is_port_busy = true;
                links.events.push(free_at, EventKind::PortReady, index as u32);
            }
        }
        while let Some(flows) = &mut self.flows
            && let Some(request) = sim_node.node.poll_flow()
        {
            flows.request(&mut Network { now, links, died: &self.died }, sim_node.id, request);
        }
        while let Some(event) = sim_node.node.poll_event() {
            self.reports.push_back(Event::Node(sim_node.id, event));
        }
        self.arm(index, now);
    }

    /// Takes a packet for each port that has room, of a node with several or with credits. Says whether it got any.
    fn serve_ports(&mut self, index: usize) -> bool {
        let (SimNode { id, node, .. }, links, now) = (&mut self.nodes[index], &mut self.links, self.now);
        let (ports, mut has_sent) = (self.topology.ports(*id), false);
        for (port, channel) in ports.iter().map(channel_of).enumerate() {
            if links.free_at(channel) > now
                || self.credits.as_ref().is_some_and(|credits| credits.queued(*id, port) > 0)
            {
                continue;
            }
            let Some(buffer) = links.fill(|space| node.poll_transmit_on(now, port, space)) else { continue };
            match &mut self.credits {
                None => links.send(now, channel, buffer),
                Some(credits) => credits.send(now, (&self.topology, links), channel, buffer, None),
            }
            has_sent = true;
            if links.free_at(channel) > now {
                links.events.push(links.free_at(channel), EventKind::PortReady, index as u32);
            }
        }
        has_sent
    }

    #[inline]
    fn arm(&mut self, index: usize, earliest: Time) {
        let sim_node = &mut self.nodes[index];
        let deadline = sim_node.node.poll_deadline().map_or(Time::NEVER, |deadline| deadline.max(earliest));
        if deadline < sim_node.timer {
            sim_node.timer = deadline;
            self.links.events.push(deadline, EventKind::Timer, index as u32);
        }
    }

    fn schedule(&mut self, at: Time, fault: FaultEvent) {
        self.links.events.keep_order();
        if at <= self.now {
            return self.apply(self.now, fault);
        }
        self.links.events.push(at, EventKind::Fault, self.fault_schedule.len() as u32);
        self.fault_schedule.push(fault);
    }

    fn apply(&mut self, at: Time, fault: FaultEvent) {
        self.now = at;
        self.checks_arrivals = true;
        match fault {
            FaultEvent::Kill(node) => {
                for node in [node].into_iter().chain(self.topology.accelerator_inside(node)) {
                    if !self.is_dead(node) {
                        self.died[node.0 as usize] = at;
                        self.reports.push_back(Event::Unreachable(node));
                    }
                }
            }
            FaultEvent::Faults(link, faults) => {
                let mut changed = Vec::new();
                for link in link.map_or(0..self.topology.links().len() as u32, |link| link.0..link.0 + 1) {
                    let ends = &mut self.links.channels[2 * link as usize..][..2];
                    let was_down = ends[0].transmitter.is_down();
                    ends.iter_mut().for_each(|end| end.transmitter.set_faults(faults));
                    changed.extend((ends[0].transmitter.is_down() != was_down).then_some(LinkId(link)));
                }
                let reports = |&node: &NodeId| self.topology.kind(node) == NodeKind::Switch && !self.is_dead(node);
                changed.retain(|&link| self.topology.link(link).ends.iter().any(reports));
                self.reports.extend(Event::carrier(changed, faults.down));
            }
        }
        self.with_flows(at, FlowLayer::reroute);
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
            let index = self.index_of(node);
            self.nodes[index].node.handle_control(self.now, control);
            self.serve(index);
        }
        Ok(())
    }

    fn configure(&mut self, switch: NodeId, control: SwitchControl) -> Result<()> {
        if let SwitchControl::Avoid(failures) = &control {
            self.with_flows(self.now, |flows, network| flows.avoid(network, failures));
        }
        self.switches[switch.0 as usize - self.topology.endpoints().len()].configure(control);
        Ok(())
    }

    fn next_event(&mut self, until: Time) -> Result<Option<Event<N::Event>>> {
        if self.reports.is_empty() {
            let (mut latest, mut steps) = (self.now, 0_u16);
            while self.reports.is_empty()
                && let Some((at, kind, number)) = self.pop_sampling(until)
            {
                self.step(at, kind, number);
                (latest, steps) = (latest.max(self.now), steps.wrapping_add(1));
                if steps == 0 {
                    self.progress.iter().for_each(|progress| progress(latest));
                }
            }
            // Whoever hears of a report must find all nodes at one moment.
            while self.links.events.looks_ahead()
                && let Some((at, kind, number)) = self.links.events.pop(latest)
            {
                self.step(at, kind, number);
            }
            self.now = if self.reports.is_empty() && until != Time::NEVER { latest.max(until) } else { latest };
        }
        self.capture.as_ref().map(CaptureWriter::check).transpose()?;
        Ok(self.reports.pop_front())
    }

    fn kill(&mut self, node: NodeId, at: Time) -> Result<()> {
        self.schedule(at, FaultEvent::Kill(node));
        Ok(())
    }

    fn set_faults(&mut self, link: Option<LinkId>, faults: Faults, at: Time) -> Result<()> {
        self.schedule(at, FaultEvent::Faults(link, faults));
        Ok(())
    }

    fn capture(&mut self, path: Option<&Path>) -> Result<()> {
        self.capture.take().map(CaptureWriter::finish).transpose()?;
        self.capture = path.map(|path| CaptureWriter::create(path, &self.topology)).transpose()?;
        self.capture.is_some().then(|| self.check_arrivals());
        Ok(())
    }

    fn stats(&mut self) -> Result<Stats> {
        let mut stats = self.links.stats();
        self.credits.iter().for_each(|credits| credits.complete(&self.links, &mut stats));
        Ok(stats)
    }

    fn take_levels(&mut self) -> Result<Vec<Step>> {
        self.sample(self.now);
        let ended = self.sampler.replace(Sampler::starting(self.now));
        Ok(ended.map(|sampler| sampler.log.steps()).unwrap_or_default())
    }

    fn meter(&mut self, accounts: Accounts) -> Result<Vec<Reading>> {
        let ended = std::mem::replace(&mut self.links.meter, Meter::new(accounts, N::mark).map(Box::new));
        Ok(ended.map(|meter| meter.readings()).unwrap_or_default())
    }

    fn finish(&mut self) -> Result<Stats> {
        self.capture(None)?;
        self.stats()
    }
}

/// An endpoint or an accelerator, and what the event queue holds for it.
struct SimNode<N> {
    id: NodeId,
    /// Its only channel, if it sends on that whenever the link is free.
    channel: Option<u32>,
    /// Its earliest timer in the event queue, or `Time::NEVER`.
    timer: Time,
    is_port_busy: bool,
    node: N,
}

#[derive(Clone, Copy)]
enum FaultEvent {
    Kill(NodeId),
    Faults(Option<LinkId>, Faults),
}

type Interceptor = Box<dyn FnMut(Crossing<'_>) -> bool + Send>;
