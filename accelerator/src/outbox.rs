//! Everything that an accelerator has yet to send, in one queue.
//!
//! One queue keeps a poll behind the requests that it asks about, and its reply behind the answers. A packet for many
//! neighbours is queued once and encoded for each as the port has room. Where the port takes many at once, a run of
//! segments is encoded once as a train, and only readdressed for each neighbour.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use genz_collective::retry::acknowledge;
use genz_collective::{Peer, RankSet, Segments};
use genz_wire::collective::{Descriptor, Head};
use genz_wire::{MAX_PACKET, MAX_PAYLOAD, train};

use crate::cells::{Cell, Cells, bytes};
use crate::seat::Seat;

#[derive(Default)]
pub struct Outbox {
    queue: VecDeque<Item>,
    /// The first letter and its followers, if it has any, as addressed to one of its audience.
    train: Vec<u8>,
    /// The part of that train that is still to leave, and the length of its packets.
    unsent: Range<usize>,
    size: usize,
    pub cells: Cells,
}

/// A packet before it is addressed.
pub struct Letter {
    pub head: Head,
    pub descriptor: Option<Box<Descriptor>>,
    pub payload: Option<Cell>,
}

/// The neighbours that a letter goes to.
#[derive(PartialEq, Eq)]
pub enum Audience {
    One(Peer),
    /// The children, or `only` these. If `data_for` is set, the others get no payload.
    Children {
        only: Option<Arc<RankSet>>,
        data_for: Option<Peer>,
    },
    AllBut(Peer),
}

enum Item {
    Letter { seat: Seat, letter: Letter, audience: Audience, next: u32 },
    Encoded(Box<[u8]>),
}

impl Outbox {
    #[inline]
    pub fn send(&mut self, seat: &Seat, letter: Letter, audience: Audience) {
        self.queue.push_back(Item::Letter { seat: seat.clone(), letter, audience, next: 0 });
    }

    pub fn send_encoded(&mut self, packet: &[u8]) {
        self.queue.push_back(Item::Encoded(packet.into()));
    }

    /// Answers `request` with a Standalone Acknowledgment.
    pub fn acknowledge(&mut self, seat: &Seat, peer: Peer, request: &Head, reason: u8) {
        let (mut head, mut space) = (Head { response: true, ..*request }, [0; MAX_PACKET]);
        seat.plan.address(&mut head, seat.vertex, peer);
        let len = acknowledge(&head, reason, &mut space);
        self.send_encoded(&space[..len]);
    }

    /// Sends a poll or, if `head` is a response, the reply to one.
    pub fn poll(&mut self, seat: &Seat, peer: Peer, head: &Head, segments: &Segments) {
        let head = Head { poll: true, segment: segments.first, responders: 0, route: None, ..*head };
        let letter = self.letter(head, None, segments.bitmap());
        self.send(seat, letter, Audience::One(peer));
    }

    #[inline]
    pub fn letter(&mut self, head: Head, descriptor: Option<Descriptor>, payload: &[u8]) -> Letter {
        Letter { head, descriptor: descriptor.map(Box::new), payload: self.cells.copy(payload) }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    pub fn poll_transmit(&mut self, space: &mut [u8]) -> Option<usize> {
        while self.unsent.is_empty() {
            let (len, is_first) = match self.queue.front_mut()? {
                Item::Encoded(packet) => {
                    let len = packet.len();
                    space[..len].copy_from_slice(packet);
                    self.pop();
                    return Some(len);
                }
                Item::Letter { seat, letter, audience, next } => {
                    let is_first = *next == 0;
                    let Some((peer, with_data)) = audience.next(seat, next) else {
                        self.pop();
                        continue;
                    };
                    seat.plan.address(&mut letter.head, seat.vertex, peer);
                    let payload = if with_data { bytes(&letter.payload) } else { &[] };
                    (letter.head.encode(letter.descriptor.as_deref(), None, payload, space), is_first)
                }
            };
            if !self.train.is_empty() {
                train::readdress(&mut self.train, &space[..len]);
            } else if !(is_first && space.len() >= 2 * len && self.couple(space, len)) {
                return Some(len);
            }
            (self.unsent, self.size) = (0..self.train.len(), len);
        }
        let len = self.unsent.len().min(space.len() / self.size * self.size);
        space[..len].copy_from_slice(&self.train[self.unsent.start..][..len]);
        self.unsent.start += len;
        Some(len)
    }

    /// Addresses the train that has just left, if it left whole, to the next of its audience.
    pub fn poll_readdress(&mut self, train: &mut [u8]) -> bool {
        let is_whole = self.unsent.is_empty() && !train.is_empty() && train.len() == self.train.len();
        let Some(Item::Letter { seat, letter, audience, next }) = self.queue.front_mut().filter(|_| is_whole) else {
            return false;
        };
        let Some((peer, _)) = audience.next(seat, next) else { return false };
        seat.plan.address(&mut letter.head, seat.vertex, peer);
        let mut first = [0; MAX_PACKET];
        let len = letter.head.encode(letter.descriptor.as_deref(), None, bytes(&letter.payload), &mut first);
        train::readdress(train, &first[..len]);
        true
    }

    /// Takes the letters that can follow the first off the queue and into a train, if there are any. The first is in
    /// `space`.
    fn couple(&mut self, space: &mut [u8], size: usize) -> bool {
        let mut items = self.queue.iter();
        let Some(first) = items.next().filter(|first| first.can_lead()) else { return false };
        let len = train::extend(space, size, items.zip(1..).map_while(|(item, ahead)| item.behind(first, ahead)));
        for item in self.queue.drain(1..len / size) {
            self.cells.free(item.into_payload());
        }
        self.train.extend_from_slice(if len > size { &space[..len] } else { &[] });
        len > size
    }

    fn pop(&mut self) {
        self.cells.free(self.queue.pop_front().and_then(Item::into_payload));
        self.train.clear();
    }
}

impl Item {
    fn into_payload(self) -> Option<Cell> {
        match self {
            Self::Letter { letter, .. } => letter.payload,
            Self::Encoded(_) => None,
        }
    }

    /// Whether it is a letter that has the same payload and length for all of its audience.
    fn can_lead(&self) -> bool {
        let Self::Letter { seat, audience, .. } = self else { return false };
        let in_subnet_0 = |vertex| seat.plan.vertex(vertex).address.sid() == 0;
        let mut peers = seat.plan.neighbours(seat.vertex).map(|peer| seat.plan.peer(seat.vertex, peer));
        !matches!(audience, Audience::Children { data_for: Some(_), .. })
            && (!in_subnet_0(seat.vertex) || peers.all(in_subnet_0))
    }

    /// Its payload, if it is like `first` but for being that many segments `ahead`.
    #[inline]
    fn behind(&self, first: &Self, ahead: u32) -> Option<&[u8; MAX_PAYLOAD]> {
        let (
            Self::Letter { seat, letter, audience, .. },
            Self::Letter { seat: leader, letter: led, audience: all, .. },
        ) = (self, first)
        else {
            return None;
        };
        let Head { header, reqctxid, rspctxid, segment, .. } = led.head;
        let follows = Head { header, reqctxid, rspctxid, segment, ..letter.head } == led.head
            && segment.checked_add(ahead) == Some(letter.head.segment)
            && (audience, &letter.descriptor) == (all, &None)
            && Arc::ptr_eq(&seat.plan, &leader.plan);
        bytes(&letter.payload).try_into().ok().filter(|_| follows)
    }
}

impl Audience {
    /// The neighbour at or after position `next`, and whether it gets the payload.
    #[inline]
    fn next(&self, seat: &Seat, next: &mut u32) -> Option<(Peer, bool)> {
        loop {
            let position = *next;
            *next += 1;
            match self {
                Self::One(peer) => return (position == 0).then_some((*peer, true)),
                Self::Children { .. } if position >= seat.children() => return None,
                Self::Children { only, data_for } => {
                    if only.as_ref().is_none_or(|only| only.contains(position)) {
                        let peer = Peer::Child(position);
                        return Some((peer, data_for.is_none_or(|chosen| chosen == peer)));
                    }
                }
                Self::AllBut(_) if position >= seat.neighbours() => return None,
                Self::AllBut(source) => {
                    if seat.at(position) != *source {
                        return Some((seat.at(position), true));
                    }
                }
            }
        }
    }
}
