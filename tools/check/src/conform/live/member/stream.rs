//! Every packet of one stream, as the protocol's page on streams gives them for one member.

use std::ops::Range;

use genz_collective::{Blocks, CollectiveParams};
use genz_fabric::rng::mix;
use genz_reduce::Reduction;
use genz_wire::MAX_PAYLOAD;
use genz_wire::collective::{Algorithm, Flow, Kind, Route, Transfer};

use super::program::Post;
use crate::conform::live::pdu::Pdu;

const REFERENCE_BYTES: usize = 16;

/// One phase of one collective.
#[derive(Clone)]
pub struct Stream {
    pub post: Post,
    pub collective: u32,
    pub phase: u16,
    pub last: bool,
    /// How data moves, which in a phase or an exchange of references is not the collective's own way.
    pub pattern: Kind,
    /// Elements in a block, and the bytes of one as it is carried.
    pub count: usize,
    pub unit: usize,
    /// The member's data as it is carried, if that is known, and for how many members it stands.
    pub source: Option<Vec<u8>>,
    pub contributors: u32,
    /// What the closing response counts.
    pub responders: u32,
    pub rank: u32,
    pub size: u32,
    pub window: u32,
}

/// A request and its response. Either is the member's, and the other the tester's.
#[derive(Clone)]
pub struct Exchange {
    pub request: Pdu,
    pub response: Pdu,
    /// Whether the member's bytes are known, and not only how many they are.
    pub is_known: bool,
    /// Where the tester's bytes belong in the member's result.
    pub place: usize,
}

impl Stream {
    /// A whole collective with every member in it.
    pub fn new(post: &Post, collective: u32, [rank, size, window]: [u32; 3]) -> Self {
        let params = post.params;
        let reduction = Reduction::new(params.data_type, params.op, params.filter).ok().filter(|_| params.reduces());
        let lift = |input: &[u8]| {
            let Some(reduction) = reduction else { return input.to_vec() };
            let mut carried = vec![0; input.len() / reduction.input_size() * reduction.carried_size()];
            reduction.lift(rank, input, &mut carried);
            carried
        };
        Self {
            post: post.clone(),
            collective,
            phase: 0,
            last: true,
            pattern: params.kind,
            count: params.count as usize,
            unit: reduction.map_or(params.data_type.size(), |reduction| reduction.carried_size()),
            source: post.input.as_deref().map(lift),
            contributors: 1,
            responders: size,
            rank,
            size,
            window,
        }
    }

    /// Phase 0 of a collective by reference, which takes the references to those who need them.
    pub fn references(&self) -> Self {
        let pattern = match (self.pattern, self.writes()) {
            (Kind::Broadcast | Kind::Scatter, false) | (Kind::Gather, true) => Kind::Broadcast,
            (Kind::Broadcast | Kind::Scatter | Kind::Gather, _) => Kind::Gather,
            _ => Kind::AllGather,
        };
        Self { pattern, count: REFERENCE_BYTES, unit: 1, last: false, source: None, ..self.clone() }
    }

    /// Whether its blocks move by Write, and not by a read.
    pub fn writes(&self) -> bool {
        self.post.params.transfer == Transfer::Write
    }

    /// The member's own requests, with those of its fan-in last.
    pub fn outbound(&self) -> Vec<Exchange> {
        let mut all = self.moves(|from, _| from == self.rank);
        let segments = match self.pattern {
            Kind::AllGather | Kind::ReduceScatter => self.pieces() * self.size,
            _ if self.reduces() => self.pieces() << u8::from(self.has_two_passes()),
            _ => 0,
        };
        all.extend((0..segments.max(1)).map(|segment| self.fan_in(segment, segments.max(1))));
        all
    }

    /// P4: whether its data moves in another flow, so that the fan-in only ends it.
    pub fn has_closing_fan_in(&self) -> bool {
        matches!(self.pattern, Kind::Broadcast | Kind::Scatter | Kind::Gather | Kind::AllToAll)
    }

    /// The other members' requests to it.
    pub fn inbound(&self) -> Vec<Exchange> {
        self.moves(|_, to| to == self.rank)
    }

    /// The bytes that the member should end up with, if its own are known.
    pub fn result(&self) -> Option<Vec<u8>> {
        let mut result = vec![0; self.blocks().lengths(self.rank, self.size).1];
        if let Some((from, to)) = self.blocks().between(self.rank, self.rank) {
            result[to].copy_from_slice(&self.source.as_ref()?[from]);
        }
        let brought = self.outbound().into_iter().map(|exchange| (exchange.place, exchange.response.payload));
        for (place, bytes) in brought.chain(self.inbound().into_iter().map(|it| (it.place, it.request.payload))) {
            result[place..place + bytes.len()].copy_from_slice(&bytes);
        }
        Some(result)
    }

    pub fn blocks(&self) -> Blocks<'_> {
        let (root, counts) = (self.post.params.root, self.post.counts.as_deref());
        Blocks { kind: self.pattern, root, count: self.count, counts, unit: self.unit }
    }

    /// The tester's own data, for these bytes of the result. As floats of any width they are finite.
    pub fn filler(&self, bytes: Range<usize>) -> Vec<u8> {
        let seed = u64::from(self.collective) << 32 | u64::from(self.phase) << 28;
        bytes.map(|at| mix(seed ^ at as u64) as u8 & 0x3f).collect()
    }

    fn reduces(&self) -> bool {
        CollectiveParams::new(self.pattern, 0).reduces()
    }

    fn has_two_passes(&self) -> bool {
        let is_whole = self.phase == 0 && self.responders == self.size;
        self.post.params.algorithm == Algorithm::Nvls && is_whole && self.pattern.is_all_reduce()
    }

    /// The bytes of a full segment. Only a reduction keeps its elements whole.
    fn stride(&self) -> usize {
        if self.reduces() { MAX_PAYLOAD / self.unit * self.unit } else { MAX_PAYLOAD }
    }

    fn pieces(&self) -> u32 {
        (self.count * self.unit).div_ceil(self.stride()) as u32
    }

    fn piece(&self, piece: u32, block: Range<usize>) -> Range<usize> {
        let edge = |piece: u32| block.end.min(block.start + piece as usize * self.stride());
        edge(piece)..edge(piece + 1)
    }

    fn own(&self, bytes: Range<usize>) -> Vec<u8> {
        self.source.as_ref().map_or(vec![0; bytes.len()], |source| source[bytes].to_vec())
    }

    fn request(&self, flow: Flow, segment: u32, segments: u32, payload: Vec<u8>) -> Pdu {
        let params = self.post.params;
        let mut pdu = Pdu { payload, ..Pdu::new(0, params.kind, flow, self.collective) };
        (pdu.head.phase, pdu.head.segment) = (self.phase, segment);
        params.stamp(&mut pdu.head);
        // P8: where the data has one source, only that member's CH counts.
        let counts = self.rank == params.root || !matches!(params.kind, Kind::Broadcast | Kind::Scatter);
        pdu.head.ch = self.post.ch == Some(true) && counts;
        let mut descriptor = params.descriptor();
        (descriptor.segments, descriptor.last) = (segments, self.last);
        Pdu { descriptor: (segment == 0).then_some(descriptor), ..pdu }
    }

    /// The fan-out or the addressed requests, between the ranks that `is_wanted` as their origin and target.
    fn moves(&self, is_wanted: impl Fn(u32, u32) -> bool) -> Vec<Exchange> {
        let (me, root, pulls) = (self.rank, self.post.params.root, self.pattern == Kind::Gather);
        let pairs: Vec<_> = match self.pattern {
            Kind::Broadcast if self.size > 1 => vec![(root, if me == root { (me + 1) % self.size } else { me })],
            Kind::Scatter | Kind::Gather => (0..self.size).map(|target| (root, target)).collect(),
            Kind::AllToAll => (0..self.size).flat_map(|other| [(me, other), (other, me)]).collect(),
            _ => Vec::new(),
        };
        let exchange = |(origin, target): (u32, u32), segment| {
            let (from, to) = if pulls { (target, origin) } else { (origin, target) };
            let (given, got) = self.blocks().between(from, to)?;
            let (given, got) = (self.piece(segment, given), self.piece(segment, got));
            let (place, data) = if from == me { (0, self.own(given)) } else { (got.start, self.filler(got)) };
            let (asked, answered) = if pulls { (Vec::new(), data) } else { (data, Vec::new()) };
            let flow = if self.pattern == Kind::Broadcast { Flow::FanOut } else { Flow::Addressed };
            let mut request = self.request(flow, segment, self.pieces(), asked);
            request.head.route = (flow == Flow::Addressed).then_some(Route { origin, target });
            let response =
                request.response(if flow == Flow::FanOut && origin == me { self.size - 1 } else { 1 }, answered);
            Some(Exchange { request, response, is_known: self.source.is_some(), place })
        };
        let pairs = pairs.into_iter().filter(|&(origin, target)| origin != target && is_wanted(origin, target));
        pairs.flat_map(|pair| (0..self.pieces()).filter_map(move |segment| exchange(pair, segment))).collect()
    }

    fn fan_in(&self, segment: u32, segments: u32) -> Exchange {
        let (pieces, whole) = (self.pieces(), self.piece(segment, 0..self.count * self.unit));
        let lead = pieces.min(self.window.div_ceil(2));
        // Its bytes in the whole vector; the one member that gets their sum or, if it is spread, that gives them.
        let (bytes, owner, is_spread) = match self.pattern {
            Kind::AllGather | Kind::ReduceScatter => {
                let owner = segment % self.size;
                (self.piece(segment / self.size, self.blocks().of(owner)), Some(owner), !self.reduces())
            }
            // P28.
            _ if self.has_two_passes() && pieces > 0 => {
                let (piece, is_spread) = match segment.checked_sub(lead) {
                    None => (segment, false),
                    Some(_) if segment >= 2 * pieces - lead => (segment - pieces, true),
                    Some(turn) => (turn / 2 + turn % 2 * lead, turn % 2 == 0),
                };
                (self.piece(piece, 0..self.count * self.unit), Some(piece % self.size), is_spread)
            }
            Kind::Reduce | Kind::MapReduce => (whole, Some(self.post.params.root), false),
            _ if self.reduces() => (whole, None, false),
            _ => (0..0, None, true),
        };
        let is_mine = owner.is_none_or(|owner| owner == self.rank);
        let in_block = owner.filter(|_| matches!(self.pattern, Kind::AllGather | Kind::ReduceScatter));
        let in_block = bytes.start - in_block.map_or(0, |owner| self.blocks().of(owner).start);
        let payload = match (is_spread, is_mine) {
            _ if self.contributors == 0 => Vec::new(),
            (true, false) => Vec::new(),
            (true, true) if self.reduces() => self.filler(bytes.clone()),
            (true, true) => self.own(in_block..in_block + bytes.len()),
            (false, _) => self.own(bytes.clone()),
        };
        let result = match (is_spread, is_mine) {
            (true, true) => payload.clone(),
            (false, false) => Vec::new(),
            _ => self.filler(bytes.clone()),
        };
        let mut request = self.request(Flow::FanIn, segment, segments, payload);
        request.head.responders = self.contributors;
        request.head.route = owner.filter(|_| !is_spread).map(|target| Route { target, origin: target });
        let place = if result.is_empty() {
            0
        } else if is_spread {
            bytes.start
        } else {
            in_block
        };
        Exchange {
            response: request.response(self.responders, result),
            request,
            is_known: self.source.is_some(),
            place,
        }
    }
}
