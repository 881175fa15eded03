//! The flows in progress: their routes, their progress and their ends. [`MaxMin`] gives their rates.
//!
//! A flow's rate is that of its bytes on the channel which carries most of them, for each unit of its weight. Flows take no
//! room in the packets' queues.

use std::collections::BTreeMap;
use std::sync::Arc;

use genz_fabric::failures::Failures;
use genz_fabric::flow::{Edge, Edges, FlowKey, FlowRequest, FlowWatch, Links, Traffic};
use genz_fabric::routes::{Hops, Routes};
use genz_fabric::topology::Port;
use genz_fabric::{NodeId, Span, Time};
use slab::Slab;
use smallvec::{SmallVec, smallvec};

use crate::event_queue::EventKind;
use crate::link_layer::{LinkLayer, channel_of};
use crate::max_min::MaxMin;

/// A packet with a full payload and the usual header.
const FULL_PACKET: f64 = 296.0;

pub(crate) struct FlowLayer {
    routes: Arc<Routes>,
    avoided: Failures,
    /// Joint flows that some of their nodes have yet to ask for.
    gathering: BTreeMap<FlowKey, Flow>,
    flows: Slab<Flow>,
    shares: MaxMin,
    /// The flow that has each of the shares.
    owners: Vec<usize>,
    is_solution_due: bool,
}

/// The state of the links and nodes, lent for one call.
pub(crate) struct Network<'a> {
    pub now: Time,
    pub links: &'a mut LinkLayer,
    /// When each node died.
    pub died: &'a [Time],
}

#[derive(Default)]
struct Flow {
    parties: Parties,
    round_trips: f64,
    weight: f64,
    /// If there is a meter.
    account: Option<u32>,
    /// Until it begins: the part that could move before it did, and from when.
    head_start: Option<(f64, Time)>,
    /// What the whole flow puts on each channel, and its share of them. It has neither while a failure is in its way.
    traffic: Hops<(u32, Traffic)>,
    share: Option<u32>,
    /// The part of it that had crossed at `since`, what each picosecond adds, and the part that the links have counted.
    done: f64,
    since: Time,
    speed: f64,
    counted: f64,
    /// Its earliest entry in the event queue.
    timer: Option<Time>,
}

type Parties = SmallVec<[Party; 1]>;

/// A node that waits for a flow.
pub(crate) struct Party {
    pub node: NodeId,
    pub tag: u32,
    watch: FlowWatch,
    edges: Edges,
}

impl FlowLayer {
    pub fn new(routes: Arc<Routes>, links: &LinkLayer) -> Self {
        let shares = MaxMin::new(links.channels.iter().map(|channel| channel.transmitter.bytes_per_ps()));
        let (avoided, gathering, flows, owners, is_solution_due) = Default::default();
        Self { routes, avoided, gathering, flows, shares, owners, is_solution_due }
    }

    pub fn request(&mut self, network: &mut Network, node: NodeId, request: FlowRequest) {
        let FlowRequest { joint, edges, round_trips, weight, head_start, mark, tag, watch } = request;
        let account = network.links.meter.as_mut().and_then(|meter| meter.account(mark));
        let party = Party { node, tag, watch, edges };
        let flow = if let Some((key, parties)) = joint {
            let flow = self.gathering.entry(key).or_default();
            flow.parties.push(party);
            (flow.weight, flow.account) = (weight, account);
            flow.round_trips = flow.round_trips.max(round_trips);
            flow.head_start = flow.head_start.or((head_start > 0.0).then_some((head_start, network.now)));
            if flow.parties.len() < parties as usize {
                return;
            }
            self.gathering.remove(&key).unwrap_or_default()
        } else {
            Flow { parties: smallvec![party], round_trips, weight, account, ..Flow::default() }
        };
        let number = self.flows.insert(flow);
        self.place(network, number);
    }

    /// Follows the switches, which now route around these failures.
    pub fn avoid(&mut self, network: &mut Network, failures: &Failures) {
        if self.avoided != *failures {
            (self.routes, self.avoided) = (self.routes.avoiding(failures), failures.clone());
            self.reroute(network);
        }
    }

    /// Looks at every flow's route again, after a failure or a repair.
    pub fn reroute(&mut self, network: &mut Network) {
        for number in Vec::from_iter(self.flows.iter().map(|(number, _)| number)) {
            self.lift(network, number);
            self.place(network, number);
        }
    }

    /// Sets the rates, once all that begins or ends at this instant has done so.
    pub fn solve(&mut self, network: &mut Network) {
        let (Self { shares, flows, owners, .. }, mut withdrawn) = (&mut *self, Vec::new());
        shares.solve(|share, rate| {
            let number = owners[share as usize];
            let flow = &mut flows[number];
            flow.advance(network.now);
            flow.speed = rate / flow.length();
            flow.arm(network, number);
            withdrawn.extend(flow.parties[0].watch.is_withdrawn().then_some(number));
        });
        self.is_solution_due = false;
        for number in withdrawn {
            self.lift(network, number);
            self.flows.remove(number);
        }
    }

    /// Takes a flow's entry in the event queue. If the flow has ended, gives those who waited for it.
    pub fn handle_timer(&mut self, network: &mut Network, number: usize) -> Option<Parties> {
        let flow = self.flows.get_mut(number).filter(|flow| flow.timer == Some(network.now))?;
        flow.timer = None;
        if flow.end().is_none_or(|end| end > network.now) {
            flow.arm(network, number);
            return None;
        }
        self.lift(network, number);
        let parties = self.flows.remove(number).parties;
        parties.iter().for_each(|party| party.watch.end());
        Some(parties)
    }

    /// Puts a flow on its routes, unless a failure lies on one.
    fn place(&mut self, network: &mut Network, number: usize) {
        let Some((traffic, trip_ps)) = self.route(network, &self.flows[number]) else { return };
        let flow = &mut self.flows[number];
        (flow.traffic, flow.since) = (traffic, network.now);
        if flow.traffic.is_empty() {
            flow.done = 1.0;
            return flow.arm(network, number);
        }
        let length = flow.length();
        let loads = flow.traffic.iter().map(|&(channel, traffic)| (channel, traffic.bytes as f64 / length)).collect();
        let least_ps = flow.round_trips * trip_ps;
        if let Some((part, since)) = flow.head_start.take() {
            let time = |&(channel, traffic): &(u32, Traffic)| {
                traffic.bytes as f64 / network.links.channels[channel as usize].transmitter.bytes_per_ps()
            };
            let alone_ps = flow.traffic.iter().map(time).fold(least_ps, f64::max);
            // The last member's answers take half a round trip to open the window again.
            flow.done =
                ((part * alone_ps - trip_ps / 2.0).min((network.now - since).as_ps() as f64) / alone_ps).max(0.0);
        }
        let share = self.shares.insert(loads, length / least_ps);
        flow.share = Some(share);
        self.owners.resize(self.owners.len().max(share as usize + 1), 0);
        self.owners[share as usize] = number;
        self.ask_for_solution(network);
    }

    /// Takes a flow off its routes, whose links count what has crossed them.
    fn lift(&mut self, network: &mut Network, number: usize) {
        let flow = &mut self.flows[number];
        flow.advance(network.now);
        let part = |whole: u64| (whole as f64 * (flow.done - flow.counted)).round() as u64;
        for (channel, Traffic { bytes, packets }) in flow.traffic.drain(..) {
            network.links.charge(flow.account, channel, part(bytes));
            let channel = &mut network.links.channels[channel as usize];
            channel.transmitter.counters.bytes += part(bytes);
            channel.transmitter.counters.packets += part(packets);
            channel.delivered += part(packets);
        }
        (flow.counted, flow.speed) = (flow.done, 0.0);
        flow.share.take().into_iter().for_each(|share| self.shares.remove(share));
        self.ask_for_solution(network);
    }

    fn ask_for_solution(&mut self, network: &mut Network) {
        if !self.shares.is_solved() && !std::mem::replace(&mut self.is_solution_due, true) {
            network.links.events.push(network.now, EventKind::Rates, 0);
        }
    }

    /// What a flow puts on each channel, and its longest round trip in picoseconds.
    fn route(&self, network: &Network, flow: &Flow) -> Option<(Hops<(u32, Traffic)>, f64)> {
        let (mut crossings, mut longest) = (Hops::new(), 0.0_f64);
        for party in &flow.parties {
            let mut trip = 0.0;
            for edge in party.edges.iter().filter(|edge| edge.from != edge.to) {
                for (hop, channel) in self.path(network, edge)?.iter().map(channel_of).enumerate() {
                    let port = &network.links.channels[channel as usize].transmitter;
                    trip += if edge.on_trip {
                        port.delay().as_ps() as f64 + FULL_PACKET / port.bytes_per_ps()
                    } else {
                        0.0
                    };
                    crossings.extend(
                        (edge.links == Links::All || (edge.links == Links::First) == (hop == 0))
                            .then_some((channel, edge)),
                    );
                }
            }
            longest = longest.max(trip);
        }
        // Two edges of a tree may cross one link, and then each puts its shared traffic on it. A multicast has no tree's edges.
        let source = |edge: &Edge| (edge.from, (flow.parties.len() > 1).then_some(edge.to));
        crossings.sort_unstable_by_key(|&(channel, edge)| (channel, source(edge)));
        let of_edge = |same: &[(u32, &Edge)]| {
            let shared = same.iter().map(|(_, edge)| edge.shared).max().unwrap_or_default();
            same.iter().fold(shared, |sum, (_, edge)| sum + edge.own)
        };
        let traffic = crossings.chunk_by(|one, other| one.0 == other.0).map(|same| {
            let edges = same.chunk_by(|one, other| source(one.1) == source(other.1));
            (same[0].0, edges.map(of_edge).fold(Traffic::default(), |sum, traffic| sum + traffic))
        });
        // A message's edge is only the way out.
        let trip = if flow.parties.len() > 1 { longest } else { 2.0 * longest };
        Some((traffic.filter(|(_, traffic)| traffic.bytes > 0).collect(), trip))
    }

    /// An endpoint with several links changes to another when the routes no longer use the one that it had.
    fn path(&self, network: &Network, edge: &Edge) -> Option<Hops<Port>> {
        let is_alive = |node: NodeId| network.died[node.0 as usize] == Time::NEVER;
        let is_whole = |path: &Hops<Port>| {
            let is_up = |port| !network.links.channels[channel_of(port) as usize].transmitter.is_down();
            is_alive(edge.from) && path.iter().all(|port| is_up(port) && is_alive(port.peer))
        };
        let other = || self.routes.path(edge.from, edge.to).filter(|_| self.avoided != Failures::default());
        self.routes.path_by(edge.port.into(), edge.from, edge.to).filter(is_whole).or_else(|| other().filter(is_whole))
    }
}

impl Flow {
    /// Its bytes on the channel that carries most, over its weight. A lighter flow gets as much less from an equal rate.
    fn length(&self) -> f64 {
        self.traffic.iter().map(|(_, traffic)| traffic.bytes).max().unwrap_or(0) as f64 / self.weight
    }

    fn advance(&mut self, now: Time) {
        (self.done, self.since) = ((self.done + self.speed * (now - self.since).as_ps() as f64).min(1.0), now);
    }

    fn end(&self) -> Option<Time> {
        let left = 1.0 - self.done;
        (left == 0.0 || self.speed > 0.0).then(|| self.since + Span::from_ps((left / self.speed).round() as u64))
    }

    /// An end that moves later leaves its old entry in the event queue, so a timer is only a reason to look.
    fn arm(&mut self, network: &mut Network, number: usize) {
        if let Some(end) = self.end().filter(|&end| self.timer.is_none_or(|timer| end < timer)) {
            self.timer = Some(end);
            network.links.events.push(end, EventKind::FlowEnd, number as u32);
        }
    }
}
