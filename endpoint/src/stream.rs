//! A member's side of one stream through the accelerators.
//!
//! Barrier, all-gather and the reductions are a fan-in. The other kinds first move their data, as a fan-out or as
//! requests addressed to single members, and then close with a fan-in of one empty segment. A member sends that once
//! its own requests are answered, so its response means that all data has arrived everywhere.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use genz_collective::{
    Blocks, CollectiveParams, Congestion, Counters, Counts, GroupPlan, Peer, PollTimer, Segments, Window,
};
use genz_fabric::Time;
use genz_fabric::cache::copy_around;
use genz_fabric::flow::FlowHandle;
use genz_reduce::{Flags, Reduction};
use genz_wire::collective::{Descriptor, Flow, Head, Kind, Route};
use genz_wire::train::{self, Train};
use genz_wire::{MAX_PACKET, MAX_PAYLOAD};

use crate::buffer::{Buffer, read_ahead};

/// Replies that may wait for the port. Only a peer that ignores its window gets near it; it is then asked again.
const MAX_REPLIES: usize = 1 << 20;

/// A result with more segments than this will have left the caches by the time that it is whole.
const CACHED_PIECES: u32 = 1024;

/// What a stream is to do.
pub struct StreamSpec {
    pub params: CollectiveParams,
    pub collective: u64,
    pub phase: u16,
    /// Whether its end is the collective's.
    pub last: bool,
    pub ch: bool,
    /// The pattern of movement, which differs from the parameters' in a skewed phase and when references are exchanged.
    pub pattern: Kind,
    /// Units in a block: elements in a reduction, otherwise bytes.
    pub block: usize,
    /// The blocks' own lengths, of which `block` is the greatest. Shorter ones are padded with empty segments.
    pub counts: Option<Arc<Counts>>,
    /// As NVLS does it, each piece of an all-reduce is first summed for one member, which then sends it to all (P28).
    pub in_two_passes: bool,
    pub part: Option<ReductionPart>,
    pub source: Buffer,
    pub sink: Buffer,
}

/// A member's part in a reduction.
#[derive(Clone, Copy)]
pub struct ReductionPart {
    pub reduction: Reduction,
    pub contribution: Contribution,
    /// Whether the result stays in carried form, for a later phase to go on from.
    pub keeps_carried: bool,
}

#[derive(Clone, Copy)]
pub enum Contribution {
    Input,
    /// The result of earlier phases, which stands for this many members and comes with their flags.
    Partial(u32, Flags),
    Nothing,
}

pub struct Stream {
    pub spec: StreamSpec,
    /// From the responses.
    pub responders: u32,
    pub flags: Flags,
    pub call_handler: bool,
    /// In the flow model, what must have crossed before its first request.
    pub bulk: Option<FlowHandle>,
    rank: u32,
    size: u32,
    /// Units in a full segment, and segments in a block.
    stride: usize,
    pieces: u32,
    /// With two passes: how many pieces the first is ahead, and the sums that this member has yet to spread.
    lead: u32,
    sums: BTreeMap<u32, Vec<u8>>,
    /// Of the requests now in the window.
    flow: Flow,
    window: Window,
    poll_timer: PollTimer,
    /// Addressed and stamped; each packet fills in the rest.
    template: Head,
    polls: Vec<(Option<Route>, Segments)>,
    replies: VecDeque<(Head, Option<Segments>)>,
}

/// One piece of a fan-in's vector.
struct Place {
    piece: u32,
    /// The one member that gets the sum or, if the piece `is_spread`, that gives it to all.
    owner: Option<u32>,
    is_spread: bool,
    /// Its units in the whole vector, and in its owner's block.
    units: Range<usize>,
    within: Range<usize>,
}

impl StreamSpec {
    /// Its blocks, in its units.
    #[inline]
    pub fn blocks(&self) -> Blocks<'_> {
        let unit = if self.counts.is_some() && !self.params.reduces() { self.params.data_type.size() } else { 1 };
        Blocks { kind: self.pattern, root: self.params.root, count: self.block, counts: self.counts.as_deref(), unit }
    }
}

impl Stream {
    pub fn new(plan: &GroupPlan, rank: u32, mut spec: StreamSpec) -> Self {
        let stride = spec.part.map_or(MAX_PAYLOAD, |part| MAX_PAYLOAD / part.reduction.carried_size());
        let (pieces, size, is_root) = (spec.block.div_ceil(stride) as u32, plan.size(), rank == spec.params.root);
        let (flow, requests) = match spec.pattern {
            Kind::Broadcast if is_root => (Flow::FanOut, pieces),
            Kind::Scatter | Kind::Gather if is_root => (Flow::Addressed, pieces * (size - 1)),
            Kind::AllToAll => (Flow::Addressed, pieces * (size - 1)),
            _ => (Flow::Addressed, 0),
        };
        if let Some((from, to)) = spec.blocks().between(rank, rank) {
            spec.sink.copy_from(to.start, &spec.source, from.start, from.len());
        }
        let mut template =
            Head { kind: spec.params.kind, collective: spec.collective as u32, phase: spec.phase, ..Head::default() };
        spec.params.stamp(&mut template);
        // P8: where the data has one source, only that member's CH counts.
        template.ch = spec.ch && (is_root || !matches!(spec.params.kind, Kind::Broadcast | Kind::Scatter));
        let mut stream = Self {
            spec,
            responders: 0,
            flags: Flags::default(),
            call_handler: false,
            bulk: None,
            rank,
            size,
            stride,
            pieces,
            lead: pieces.min(plan.window.div_ceil(2)),
            sums: BTreeMap::new(),
            flow,
            window: Window::new(requests),
            poll_timer: PollTimer::patient(rank),
            template,
            polls: Vec::new(),
            replies: VecDeque::new(),
        };
        stream.turn_to_fan_in();
        stream
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.flow == Flow::FanIn && self.window.is_done()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.poll_timer.deadline()
    }

    pub fn last_progress(&self) -> Option<Time> {
        self.poll_timer.since()
    }

    /// Takes another member's request. One that does not fit is dropped; the closing fan-in shows the mismatch.
    pub fn request(&mut self, head: &Head, payload: &[u8]) {
        if self.replies.len() >= MAX_REPLIES {
            return;
        }
        let response = Head { response: true, responders: 1, ..*head };
        if head.poll {
            // Nothing is ever held here: what has arrived is answered ahead of this reply.
            let lost = Segments::not_held(head, payload, |_| false);
            return self.replies.push_back((Head { responders: 0, ..response }, Some(lost)));
        }
        let origin = match (head.flow, head.route, self.spec.pattern) {
            (Flow::FanOut, None, Kind::Broadcast) => self.spec.params.root,
            (Flow::Addressed, Some(route), Kind::Scatter | Kind::Gather | Kind::AllToAll)
                if route.target == self.rank =>
            {
                route.origin
            }
            _ => return,
        };
        let pulls = self.spec.pattern == Kind::Gather;
        let (from, to) = if pulls { (self.rank, origin) } else { (origin, self.rank) };
        let Some((_, sink)) = self.places(from, to, head.segment).filter(|_| from != to) else { return };
        if pulls || sink.len() == payload.len() {
            if !pulls {
                self.spec.sink.write(sink.start, payload);
            }
            self.replies.push_back((response, None));
        }
    }

    /// Takes a response, or the reply to a poll.
    #[inline]
    pub fn response(&mut self, now: Time, plan: &GroupPlan, head: &Head, payload: &[u8], counters: &mut Counters) {
        if head.flow != self.flow {
            counters.duplicates += 1;
        } else if head.poll {
            for segment in Segments::named(head, payload) {
                if let Some(index) = self.index(head.route, segment).filter(|&index| self.window.awaits(index)) {
                    self.window.lose(index, &plan.timers);
                    self.poll_timer.activity(now, &plan.timers);
                }
            }
        } else if let Some(index) = self.index(head.route, head.segment).filter(|&index| self.window.awaits(index)) {
            if self.store(index, head, payload) {
                if head.header.ecn {
                    self.window.slow_down(Congestion::Mark);
                }
                // P10: answers keep their order, so there is no need to wait for the timer to ask about a gap.
                let stride = if self.flow == Flow::Addressed { self.size - 1 } else { 1 };
                if self.window.overtaken(index, stride).next().is_some() {
                    self.poll(self.window.overtaken(index, stride).collect());
                }
                self.window.answer(index);
                self.poll_timer.progress(now, &plan.timers, self.window.is_waiting());
                self.turn_to_fan_in();
            }
        } else {
            counters.duplicates += 1;
        }
    }

    /// Takes a train of results in one go, if they are the oldest that are awaited and need no more than copying.
    #[inline]
    pub fn results(&mut self, now: Time, plan: &GroupPlan, head: &Head, train: Train<'_>) -> bool {
        let is_result = (head.flow, self.flow, head.poll || head.header.ecn) == (Flow::FanIn, Flow::FanIn, false)
            && (self.spec.pattern, self.spec.in_two_passes) == (Kind::AllReduce, false)
            && self.spec.part.is_some_and(|part| part.reduction.is_plain());
        let (first, count) = (head.segment as usize, train.run().count());
        let sink = self.spec.sink.bytes_mut().and_then(|sink| sink.as_chunks_mut().0.get_mut(first..first + count));
        let Some(sink) = sink.filter(|_| is_result && count > 1 && self.window.answer_oldest(head.segment, count))
        else {
            return false;
        };
        if self.pieces > CACHED_PIECES {
            copy_around(sink, train.payloads());
        } else {
            sink.iter_mut().zip(train.payloads()).for_each(|(place, payload)| *place = *payload);
        }
        self.note_result(head);
        self.poll_timer.progress(now, &plan.timers, self.window.is_waiting());
        true
    }

    /// P10: the timer only polls.
    pub fn handle_timeout(&mut self, now: Time, plan: &GroupPlan) {
        if self.poll_timer.expired(now, &plan.timers) {
            self.polls.clear();
            self.poll(self.window.in_flight().collect());
        }
    }

    /// Asks about these requests.
    fn poll(&mut self, requests: Vec<u32>) {
        let mut owed: Vec<_> = requests.into_iter().map(|index| self.destination(index)).collect();
        owed.sort_unstable();
        for peer in owed.chunk_by(|a, b| a.0 == b.0) {
            let segments: Vec<u32> = peer.iter().map(|&(_, segment)| segment).collect();
            let route = peer[0].0.map(|target| Route { target, origin: self.rank });
            self.polls.extend(Segments::of(&segments).map(|segments| (route, segments)));
        }
    }

    /// The next packet, within one of this many `shares` of the window (P3). Replies leave in their requests' order (P11).
    #[inline]
    pub fn poll_transmit(
        &mut self,
        now: Time,
        plan: &GroupPlan,
        shares: u32,
        space: &mut [u8],
        counters: &mut Counters,
    ) -> Option<usize> {
        let rank = self.rank;
        let send = |mut head: Head, descriptor: Option<Descriptor>, payload: &[u8], space: &mut [u8]| {
            plan.address(&mut head, rank, Peer::Parent);
            Some(head.encode(descriptor.as_ref(), None, payload, space))
        };
        if let Some((head, lost)) = self.replies.pop_front() {
            let pulled = head.route.filter(|_| self.spec.pattern == Kind::Gather);
            let pulled = pulled.and_then(|route| self.places(self.rank, route.origin, head.segment));
            let payload = match (&lost, pulled) {
                (Some(lost), _) => lost.bitmap(),
                (None, Some((source, _))) => self.spec.source.read(source.start, source.len()),
                (None, None) => &[],
            };
            return send(head, None, payload, space);
        }
        let head = Head { flow: self.flow, ..self.template };
        if let Some((route, segments)) = self.polls.pop() {
            counters.polls += 1;
            return send(Head { poll: true, route, segment: segments.first, ..head }, None, segments.bitmap(), space);
        }
        let width = (if self.flow == Flow::Addressed { plan.message_window() } else { plan.window } / shares).max(1);
        // Where a window leaves as one frame, a last round of a few segments would cost as much as a full one.
        let width = if space.len() > MAX_PACKET { self.window.evenly(width) } else { width };
        let lost = self.window.next_lost().inspect(|_| counters.retransmissions += 1);
        let index = lost.or_else(|| self.has_next().then(|| self.window.next_new(width))?)?;
        self.poll_timer.arm(now, &plan.timers);
        let (target, segment) = self.destination(index);
        let descriptor = (segment == 0).then(|| self.descriptor());
        let len = if self.flow == Flow::FanIn {
            self.contribute(Head { segment, ..head }, |head, payload| send(head, descriptor, payload, space))?
        } else {
            let from = self.places(self.rank, target.unwrap_or(self.rank), segment).map_or(0..0, |(from, _)| from);
            let route = target.map(|target| Route { target, origin: self.rank });
            send(Head { segment, route, ..head }, descriptor, self.spec.source.read(from.start, from.len()), space)?
        };
        Some(if lost.is_none() && space.len() >= 2 * len { self.follow(segment, width, space, len) } else { len })
    }

    /// Puts the segments after this new one behind it as a train, if they are simply the source's next bytes.
    fn follow(&mut self, segment: u32, width: u32, space: &mut [u8], len: usize) -> usize {
        let is_in_order = match (self.spec.pattern, self.spec.part) {
            (Kind::ReduceScatter, _) => false,
            _ if self.spec.in_two_passes => false,
            (_, Some(ReductionPart { reduction, contribution, .. })) => {
                matches!(contribution, Contribution::Input) && reduction.is_plain()
            }
            (_, None) => self.flow == Flow::FanOut,
        };
        let source = self.spec.source.bytes().filter(|_| is_in_order).unwrap_or_default();
        let payloads = source.as_chunks().0.iter().skip(segment as usize + 1).map(read_ahead);
        let total = train::extend(space, len, payloads.take(self.window.room(width) as usize));
        self.window.take_new(total / len - 1);
        total
    }

    /// P4: once this member's own requests are all answered, begins the fan-in.
    #[inline]
    fn turn_to_fan_in(&mut self) {
        if self.flow != Flow::FanIn && self.window.is_done() {
            self.flow = Flow::FanIn;
            self.window = Window::new(self.fan_in_segments());
            self.polls.clear();
        }
    }

    fn fan_in_segments(&self) -> u32 {
        let segments = match self.spec.pattern {
            Kind::AllGather | Kind::ReduceScatter => self.pieces * self.size,
            _ if self.spec.part.is_some() => self.pieces << u8::from(self.spec.in_two_passes),
            _ => 0,
        };
        segments.max(1)
    }

    fn descriptor(&self) -> Descriptor {
        let segments = if self.flow == Flow::FanIn { self.fan_in_segments() } else { self.pieces };
        let mut descriptor = self.spec.params.descriptor();
        (descriptor.segments, descriptor.last) = (segments, self.spec.last);
        descriptor
    }

    /// The rank that request `index` is addressed to, if any, and its segment. Ranks take turns, starting with the next.
    #[inline]
    fn destination(&self, index: u32) -> (Option<u32>, u32) {
        if self.flow != Flow::Addressed {
            return (None, index);
        }
        let others = self.size - 1;
        (Some((self.rank + 1 + index % others) % self.size), index / others)
    }

    #[inline]
    fn index(&self, route: Option<Route>, segment: u32) -> Option<u32> {
        if self.flow != Flow::Addressed {
            return Some(segment);
        }
        let route = route.filter(|route| route.origin == self.rank && route.target != self.rank)?;
        segment.checked_mul(self.size - 1)?.checked_add((route.target + self.size - self.rank - 1) % self.size)
    }

    /// The units of one piece of a block.
    #[inline]
    fn piece(&self, piece: u32, block: Range<usize>) -> Range<usize> {
        let edge = |piece: usize| block.end.min(block.start + piece * self.stride);
        edge(piece as usize)..edge(piece as usize + 1)
    }

    /// Where a piece that moves between two ranks lies in the one's source and the other's sink.
    fn places(&self, from: u32, to: u32, piece: u32) -> Option<(Range<usize>, Range<usize>)> {
        let (source, sink) = self.spec.blocks().between(from, to).filter(|_| piece < self.pieces)?;
        Some((self.piece(piece, source), self.piece(piece, sink)))
    }

    /// What a fan-in's segment is about.
    #[inline]
    fn locate(&self, segment: u32) -> Place {
        let whole = |piece, owner, is_spread| {
            let units = self.piece(piece, 0..self.spec.block);
            Place { piece, owner, is_spread, within: units.clone(), units }
        };
        match self.spec.pattern {
            Kind::AllGather | Kind::ReduceScatter => {
                let (owner, piece) = (segment % self.size, segment / self.size);
                let block = self.spec.blocks().of(owner);
                let (within, units) = (self.piece(piece, 0..block.len()), self.piece(piece, block));
                Place { piece, owner: Some(owner), is_spread: self.spec.part.is_none(), within, units }
            }
            // The first pass has a start of `lead` pieces. Then the two take turns, and the second ends alone.
            _ if self.spec.in_two_passes && self.pieces > 0 => {
                let (piece, is_spread) = match segment.checked_sub(self.lead) {
                    None => (segment, false),
                    Some(_) if segment >= 2 * self.pieces - self.lead => (segment - self.pieces, true),
                    Some(turn) => (turn / 2 + turn % 2 * self.lead, turn % 2 == 0),
                };
                whole(piece, Some(piece % self.size), is_spread)
            }
            Kind::Reduce | Kind::MapReduce => whole(segment, Some(self.spec.params.root), false),
            _ if self.spec.part.is_some() => whole(segment, None, false),
            _ => Place { piece: 0, owner: None, is_spread: true, within: 0..0, units: 0..0 },
        }
    }

    /// Whether this member has what the next new segment is to carry.
    #[inline]
    fn has_next(&self) -> bool {
        let is_due =
            |place: Place| !place.is_spread || place.owner != Some(self.rank) || self.sums.contains_key(&place.piece);
        self.bulk.as_ref().is_none_or(FlowHandle::has_ended)
            && (!self.spec.in_two_passes || is_due(self.locate(self.window.upcoming())))
    }

    /// Fills in a fan-in request, and hands it to `send` with its payload.
    #[inline]
    fn contribute<T>(&self, mut head: Head, send: impl FnOnce(Head, &[u8]) -> T) -> T {
        let Place { piece, owner, is_spread, units, within } = self.locate(head.segment);
        head.responders = 1;
        let Some(ReductionPart { reduction, contribution, .. }) = self.spec.part.filter(|_| !is_spread) else {
            let own = || {
                self.sums.get(&piece).map_or_else(|| self.spec.source.read(within.start, within.len()), Vec::as_slice)
            };
            return send(head, if owner == Some(self.rank) { own() } else { &[] });
        };
        head.route = owner.map(|target| Route { target, origin: target });
        let read = |size: usize| self.spec.source.read(units.start * size, units.len() * size);
        match contribution {
            Contribution::Input if reduction.is_plain() => send(head, read(reduction.input_size())),
            Contribution::Input => {
                let carried = &mut [0; MAX_PAYLOAD][..units.len() * reduction.carried_size()];
                reduction.lift(self.rank, read(reduction.input_size()), carried);
                send(head, carried)
            }
            Contribution::Partial(responders, Flags { overflow, invalid }) => {
                send(Head { responders, overflow, invalid, ..head }, read(reduction.carried_size()))
            }
            Contribution::Nothing => send(Head { responders: 0, ..head }, &[]),
        }
    }

    /// Keeps what the response to request `index` brings, and says whether it is what was asked for.
    #[inline]
    fn store(&mut self, index: u32, head: &Head, payload: &[u8]) -> bool {
        let fits = match (self.flow, self.spec.part) {
            (Flow::FanIn, Some(part)) => self.store_reduced(index, part, head.responders, payload),
            (Flow::FanIn, None) => self.store_at(self.locate(index).units, payload),
            _ => {
                let (target, piece) = self.destination(index);
                let pulled = target.filter(|_| self.spec.pattern == Kind::Gather);
                let sink = pulled.and_then(|target| self.places(target, self.rank, piece));
                return self.store_at(sink.map_or(0..0, |(_, sink)| sink), payload);
            }
        };
        if fits {
            self.note_result(head);
        }
        fits
    }

    #[inline]
    fn note_result(&mut self, head: &Head) {
        self.responders = head.responders;
        self.call_handler |= head.ch;
        self.flags |= Flags { overflow: head.overflow, invalid: head.invalid };
    }

    #[inline]
    fn store_reduced(&mut self, segment: u32, part: ReductionPart, members: u32, payload: &[u8]) -> bool {
        let (Place { piece, owner, is_spread, within: units, .. }, reduction) = (self.locate(segment), part.reduction);
        let carried = scaled(&units, reduction.carried_size());
        if is_spread {
            self.sums.extract_if(piece..=piece, |_, _| carried.len() == payload.len()).for_each(drop);
        } else if owner.is_some_and(|owner| owner != self.rank) {
            return true;
        } else if self.spec.in_two_passes && owner.is_some() {
            self.sums.insert(piece, payload.to_vec());
            return carried.len() == payload.len();
        }
        if part.keeps_carried || reduction.is_plain() || carried.len() != payload.len() {
            return self.store_at(carried, payload);
        }
        if let Some(sink) = self.spec.sink.bytes_mut() {
            self.flags |= reduction.finish(members, payload, &mut sink[scaled(&units, reduction.output_size())]);
        }
        true
    }

    #[inline]
    fn store_at(&mut self, place: Range<usize>, payload: &[u8]) -> bool {
        let fits = place.len() == payload.len();
        if fits {
            self.spec.sink.write(place.start, payload);
        }
        fits
    }
}

#[inline]
fn scaled(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start * by..range.end * by
}
