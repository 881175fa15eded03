//! In the flow model, a stream is one flow over all the edges of its tree, and then a real stream of one piece.
//!
//! The flow begins when every member has begun, since until then the windows let only a round trip's worth move. Each member
//! names the traffic on its own way through the tree, and the simulator merges what is combined or copied.

use std::collections::BTreeMap;

use genz_collective::GroupPlan;
use genz_fabric::flow::{Edge, FlowHandle, FlowRequest, Traffic};
use genz_fabric::meter::Mark;
use genz_wire::collective::{Head, Kind, Route};
use genz_wire::{Header, MAX_PACKET, MAX_PAYLOAD};

use crate::offload::NO_CHANNEL;
use crate::stream::{Contribution, StreamSpec};

/// A stream with no more pieces than this is cheaper, and more exact, as packets.
const FEWEST_PIECES: usize = 4;

/// Takes all but one piece out of a long stream among this many `members`, and gives the flow that stands for the rest.
/// With it come the packets that this member would have sent, and got as many of.
pub fn take_flow(
    plan: &GroupPlan,
    rank: u32,
    members: u32,
    spec: &mut StreamSpec,
) -> Option<(FlowRequest, FlowHandle, u64)> {
    let unit = spec.part.map_or(1, |part| part.reduction.carried_size());
    let stride = MAX_PAYLOAD / unit;
    let pieces = Some(spec.block.div_ceil(stride)).filter(|&pieces| pieces > FEWEST_PIECES)? as u64 - 1;
    let mut tree = TreeTraffic { plan, rank, spec, pieces, unit, edges: BTreeMap::new() };
    let (segments, window) = match spec.pattern {
        Kind::Broadcast => (tree.fan_out(), plan.window),
        Kind::Scatter | Kind::Gather | Kind::AllToAll => (tree.addressed(), plan.message_window()),
        _ => (tree.fan_in(), plan.window),
    };
    let (edges, handle) = (tree.edges.into_values().collect(), FlowHandle::default());
    let joint = Some(((plan.id, plan.epoch, spec.collective, spec.phase), members));
    let mark = Mark::Collective(plan.id as u16, spec.collective as u32);
    (spec.block, spec.counts) = (stride, None);
    let round_trips = (segments / u64::from(window)) as f64;
    // A root's first window of requests waits at the members that are late.
    let leads = rank == spec.params.root && matches!(spec.pattern, Kind::Broadcast | Kind::Scatter | Kind::Gather);
    let head_start = if leads { (f64::from(window) / segments.max(1) as f64).min(1.0) } else { 0.0 };
    let packets = match spec.pattern {
        Kind::AllToAll => 2 * segments,
        Kind::Scatter | Kind::Gather if !leads => pieces,
        _ => segments,
    };
    Some((
        FlowRequest {
            joint,
            edges,
            round_trips,
            weight: 1.0,
            head_start,
            mark,
            tag: NO_CHANNEL,
            watch: handle.watch(),
        },
        handle,
        packets,
    ))
}

/// One member's traffic on the edges of its group's tree.
struct TreeTraffic<'a> {
    plan: &'a GroupPlan,
    rank: u32,
    spec: &'a StreamSpec,
    /// Of a block, that go as the flow.
    pieces: u64,
    /// The bytes in each of the blocks' units.
    unit: usize,
    /// By their two vertices.
    edges: BTreeMap<[u32; 2], Edge>,
}

/// The requests or the responses of a movement, on one edge.
#[derive(Clone, Copy, Default)]
struct Packets {
    /// With and without a route in their headers.
    routed: u64,
    plain: u64,
    /// Payload that is merged with the other members', and payload that is this member's alone.
    shared: u64,
    own: u64,
}

impl TreeTraffic<'_> {
    /// The payload of the flow's part of a block of so many units.
    fn bytes(&self, units: usize) -> u64 {
        let whole = (units * self.unit) as u64;
        whole - whole / (self.pieces + 1)
    }

    /// Gives the number of segments, as the next two do.
    fn fan_in(&mut self) -> u64 {
        let (spec, pieces, size) = (self.spec, self.pieces, self.plan.size());
        let (vector, own) = (self.bytes(spec.block), self.bytes(spec.blocks().of(self.rank).len()));
        let (all, segments) = (self.bytes(spec.blocks().of(size - 1).end), pieces * u64::from(size));
        let packets = |routed, plain, shared, own| Packets { routed, plain, shared, own };
        let (up, down) = match spec.pattern {
            Kind::AllGather => (packets(0, segments, 0, own), packets(0, segments, all, 0)),
            Kind::ReduceScatter => (packets(segments, 0, all, 0), packets(segments, 0, 0, own)),
            Kind::Reduce | Kind::MapReduce => {
                let result = if self.rank == spec.params.root { vector } else { 0 };
                (packets(pieces, 0, vector, 0), packets(pieces, 0, 0, result))
            }
            _ if spec.in_two_passes => [packets(pieces, pieces, vector, vector / u64::from(size)); 2].into(),
            _ => {
                let gives = spec.part.is_some_and(|part| !matches!(part.contribution, Contribution::Nothing));
                (packets(0, pieces, if gives { vector } else { 0 }, 0), packets(0, pieces, vector, 0))
            }
        };
        for [child, parent] in self.path(self.rank, *self.ancestors(self.rank).last().expect("it is its own first")) {
            self.add([child, parent], up);
            self.add([parent, child], down);
        }
        up.routed + up.plain
    }

    fn fan_out(&mut self) -> u64 {
        let responses = Packets { plain: self.pieces, ..Packets::default() };
        let requests = Packets { shared: self.bytes(self.spec.block), ..responses };
        for [from, to] in self.path(self.spec.params.root, self.rank) {
            self.add([from, to], requests);
            self.add([to, from], responses);
        }
        self.pieces
    }

    fn addressed(&mut self) -> u64 {
        let (spec, size, rank) = (self.spec, self.plan.size(), self.rank);
        let peers = if spec.pattern == Kind::AllToAll { 0..size } else { spec.params.root..spec.params.root + 1 };
        let (typical, header) = (peers.start + (rank + size / 2) % peers.len() as u32, self.header([rank; 2], true));
        for peer in peers.filter(|&peer| peer != rank) {
            let (from, to) = if spec.pattern == Kind::Scatter { (peer, rank) } else { (rank, peer) };
            let data = self.bytes(spec.blocks().between(from, to).map_or(0, |(block, _)| block.len()));
            for [from, to] in self.path(from, to) {
                for (ends, bytes) in [([from, to], data), ([to, from], 0)] {
                    let (traffic, edge) = (Traffic::new(self.pieces, header, bytes), self.edge(ends));
                    edge.own = edge.own + traffic;
                    edge.on_trip |= peer == typical;
                }
            }
        }
        self.pieces * u64::from(size - 1)
    }

    fn add(&mut self, ends: [u32; 2], packets: Packets) {
        let routed = Traffic::new(packets.routed, self.header(ends, true), packets.shared);
        let shared = routed + Traffic::new(packets.plain, self.header(ends, false), 0);
        let edge = self.edge(ends);
        *edge = Edge { shared, own: Traffic { bytes: packets.own, packets: 0 }, on_trip: true, ..*edge };
    }

    fn edge(&mut self, ends: [u32; 2]) -> &mut Edge {
        let [from, to] = ends.map(|vertex| self.plan.vertex(vertex));
        self.edges.entry(ends).or_insert(Edge { from: from.node, port: from.port, to: to.node, ..Edge::default() })
    }

    /// The length of an empty packet between two vertices.
    fn header(&self, ends: [u32; 2], is_routed: bool) -> usize {
        let [from, to] = ends.map(|vertex| self.plan.vertex(vertex).address);
        let route = is_routed.then_some(Route { target: 0, origin: 0 });
        Head { header: Header::new(from, to), route, ..Head::default() }.encode(None, None, &[], &mut [0; MAX_PACKET])
    }

    fn ancestors(&self, vertex: u32) -> Vec<u32> {
        std::iter::successors(Some(vertex), |&vertex| self.plan.vertex(vertex).parent).collect()
    }

    /// The edges of the tree between two vertices, in order.
    fn path(&self, from: u32, to: u32) -> Vec<[u32; 2]> {
        let (mut up, mut down) = (self.ancestors(from), self.ancestors(to));
        let common = up.iter().rev().zip(down.iter().rev()).take_while(|(one, other)| one == other).count();
        up.truncate(up.len() - common + 1);
        down.truncate(down.len() - common);
        up.extend(down.into_iter().rev());
        up.windows(2).map(|pair| [pair[0], pair[1]]).collect()
    }
}
