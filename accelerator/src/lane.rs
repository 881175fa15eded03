//! A lane: the slots that collectives `c`, `c + lanes`, `c + 2 * lanes` and so on use in turn.

use std::sync::Arc;

use genz_collective::{CollectiveParams, Peer, RankSet, Segments};
use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_wire::ack::reason;
use genz_wire::collective::{Collective, Flow, Head};
use genz_wire::train::Train;

use crate::Shared;
use crate::fan_in::FanIn;
use crate::fan_out::FanOut;
use crate::outbox::Audience;
use crate::seat::Seat;

/// One phase of one collective. Later streams compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub collective: u64,
    pub phase: u16,
}

/// A train of one stream, from a neighbour that has been admitted.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub now: Time,
    pub seat: &'a Seat,
    pub peer: Peer,
    pub stream: Stream,
    pub first: &'a Collective<'a>,
    pub train: Train<'a>,
}

#[derive(Default)]
pub struct Lane {
    current: Option<Stream>,
    /// The first to be heard of, and the vertex that they came from.
    pub params: Option<(CollectiveParams, u32)>,
    /// The newest collective whose last result left in an earlier stream than the current one.
    completed: Option<u64>,
    fan_in: FanIn,
    fan_out: FanOut,
}

impl Lane {
    #[inline]
    pub fn current(&self) -> Option<Stream> {
        self.current
    }

    /// Turns to a later stream, which all children take part in, or `only` these.
    pub fn begin(&mut self, seat: &Seat, stream: Stream, only: Option<Arc<RankSet>>, shared: &mut Shared) {
        self.completed = self.newest_complete();
        (self.current, self.params) = (Some(stream), None);
        self.fan_in.begin(seat, stream, only, shared);
        self.fan_out.abandon(seat, shared);
    }

    pub fn abandon(&mut self, seat: &Seat, shared: &mut Shared) {
        self.fan_in.abandon(seat, shared);
        self.fan_out.abandon(seat, shared);
    }

    /// Whether `collective` has given its last result here, and a member may still be waiting for that.
    ///
    /// A later stream proves nothing: a collective that members ran among themselves may be over for only some.
    pub fn is_complete(&self, collective: u64) -> bool {
        [self.completed, self.newest_complete()].contains(&Some(collective))
    }

    fn newest_complete(&self) -> Option<u64> {
        self.current.filter(|_| self.fan_in.is_complete()).map(|current| current.collective).or(self.completed)
    }

    #[inline]
    pub fn awaits_result(&self) -> bool {
        self.fan_in.awaits(Peer::Parent)
    }

    pub fn is_idle(&self) -> bool {
        self.fan_in.is_idle() && self.fan_out.is_idle()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        earliest(self.fan_in.deadline(), self.fan_out.deadline())
    }

    /// Whom it waits for, in words.
    pub fn wait(&self, seat: &Seat) -> Option<String> {
        let current = self.current.filter(|_| !self.is_idle())?;
        let awaited = |&peer: &Peer| self.fan_in.awaits(peer) || self.fan_out.awaits(seat.position(peer));
        let vertices = seat.plan.neighbours(seat.vertex).filter(awaited).map(|peer| seat.plan.peer(seat.vertex, peer));
        Some(seat.plan.describe_wait(current.collective, vertices))
    }

    /// Takes a train of any of this lane's streams.
    #[inline]
    pub fn handle_train(&mut self, arrival: Arrival<'_>, shared: &mut Shared) {
        match (arrival.first.head, arrival.peer) {
            (Head { flow: Flow::FanIn, response: false, poll: false, .. }, Peer::Child(child)) => {
                self.fan_in.requests(arrival, child, self.current == Some(arrival.stream), shared);
            }
            _ => arrival.train.for_each(arrival.first, |packet| self.handle_packet(&arrival, packet, shared)),
        }
    }

    #[inline]
    fn handle_packet(&mut self, arrival: &Arrival<'_>, packet: &Collective<'_>, shared: &mut Shared) {
        let Arrival { now, seat, peer, stream, .. } = *arrival;
        let (head, current) = (&packet.head, self.current == Some(stream));
        match (head.flow, head.response, peer) {
            (Flow::Addressed, ..) if self.current <= Some(stream) => relay(seat, peer, packet, shared),
            (Flow::FanIn, false, Peer::Child(child)) => {
                answer_poll(seat, peer, packet, |segment| current && self.fan_in.holds(seat, child, segment), shared);
            }

            (Flow::FanIn, true, Peer::Parent) if current => self.fan_in.response(now, seat, packet, shared),
            (Flow::FanOut, false, _) if head.poll => {
                answer_poll(seat, peer, packet, |segment| current && self.fan_out.holds(seat, peer, segment), shared);
            }
            (Flow::FanOut, false, _) if current => self.fan_out.request(now, seat, peer, packet, shared),
            (Flow::FanOut, true, _) if current => self.fan_out.response(now, seat, peer, packet, shared),
            _ => shared.counters.duplicates += 1,
        }
    }

    pub fn handle_timeout(&mut self, now: Time, seat: &Seat, shared: &mut Shared) {
        self.fan_in.handle_timeout(now, seat, shared);
        self.fan_out.handle_timeout(now, seat, shared);
    }
}

fn answer_poll(seat: &Seat, peer: Peer, poll: &Collective<'_>, held: impl Fn(u32) -> bool, shared: &mut Shared) {
    let lost = Segments::not_held(&poll.head, poll.payload, held);
    if lost.offsets.is_empty() {
        shared.outbox.acknowledge(seat, peer, &poll.head, reason::RESP_NOT_READY_0);
    } else {
        shared.outbox.poll(seat, peer, &Head { response: true, ..poll.head }, &lost);
    }
}

/// Passes on a request for one member, or its response. There is nothing to add up, so it takes no slot, and its
/// origin retries it from end to end.
fn relay(seat: &Seat, peer: Peer, packet: &Collective<'_>, shared: &mut Shared) {
    let ends = packet.head.route.map(|route| match packet.head.response {
        false => (seat.towards(route.origin), seat.towards(route.target)),
        true => (seat.towards(route.target), seat.towards(route.origin)),
    });
    match ends {
        Some((from, to)) if from == peer && to != peer => {
            let letter = shared.outbox.letter(packet.head, packet.descriptor(), packet.payload);
            shared.outbox.send(seat, letter, Audience::One(to));
        }
        _ => shared.counters.rejected += 1,
    }
}
