//! Everything that an accelerator has yet to send.
//!
//! P11: one queue keeps a poll behind the requests that it asks about, and its reply behind the answers. A packet for
//! many neighbours is queued once and encoded for each as the port has room. Where the port takes many at once,
//! consecutive segments are encoded as a train, which the driver can then have readdressed for each neighbour.

use std::collections::VecDeque;
use std::sync::Arc;

use genz_collective::{Peer, RankSet};
use genz_wire::collective::{Descriptor, Head};
use genz_wire::{MAX_PACKET, MAX_PAYLOAD, train};

use crate::payload::{BufferPool, Payload};
use crate::tree::TreePosition;

#[derive(Default)]
pub struct TxQueue {
    entries: VecDeque<Entry>,
    /// How many packets at the front go to each of their recipients together: as many as the first one's port took.
    burst: u32,
    /// The lowest position among the neighbours that has yet to get all of them, and how many it has.
    position: u32,
    sent: u32,
}

pub enum Entry {
    Unaddressed(Unaddressed),
    Encoded(Box<[u8]>),
}

/// A packet for each segment of `payload`, from that of `head` on.
pub struct Unaddressed {
    pub tree: TreePosition,
    pub head: Head,
    /// For the first packet.
    pub descriptor: Option<Box<Descriptor>>,
    pub payload: Payload,
    pub to: Recipients,
}

#[derive(PartialEq, Eq)]
pub enum Recipients {
    /// This neighbour.
    One(Peer),
    /// The children, or `only` these. If `data_for` is set, the others get no payload.
    Children { only: Option<Arc<RankSet>>, data_for: Option<Peer> },
    /// Every other neighbour.
    AllBut(Peer),
}

impl TxQueue {
    #[inline]
    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn poll_transmit(&mut self, space: &mut [u8], pool: &mut BufferPool) -> Option<usize> {
        loop {
            let front = match self.entries.front()? {
                Entry::Unaddressed(front) => front,
                Entry::Encoded(packet) => {
                    let len = packet.len();
                    space[..len].copy_from_slice(packet);
                    self.entries.pop_front();
                    return Some(len);
                }
            };
            let Some(position) = front.next_recipient(self.position) else {
                self.pop_burst(pool);
                continue;
            };
            let (len, count) = self.encode(front, position, space);
            self.burst = if self.burst == 0 { count } else { self.burst };
            self.sent += count;
            debug_assert!(self.sent <= self.burst, "every recipient gets the same packets");
            (self.position, self.sent) = if self.sent < self.burst { (position, self.sent) } else { (position + 1, 0) };
            return Some(len);
        }
    }

    /// Addresses the train that has just left, if that was the whole burst, to its next recipient.
    pub fn poll_readdress(&mut self, train: &mut [u8]) -> bool {
        let is_whole = self.burst > 1 && train::count(train) == self.burst as usize;
        let Some(Entry::Unaddressed(front)) = self.entries.front().filter(|_| is_whole) else { return false };
        let Some(position) = front.next_recipient(self.position) else { return false };
        let mut first = [0; MAX_PACKET];
        let len = front.encode(position, 0, front.payload.bytes(), &mut first);
        train::readdress(train, &first[..len]);
        self.position = position + 1;
        true
    }

    /// Writes what comes next for the neighbour at `position`, and gives its length in bytes and in packets.
    #[inline]
    fn encode(&self, front: &Unaddressed, position: u32, space: &mut [u8]) -> (usize, u32) {
        let may_lead = self.burst > 1 || self.burst == 0 && space.len() > MAX_PACKET && front.can_lead();
        if !may_lead {
            return (front.encode(position, 0, front.payload.bytes(), space), 1);
        }
        let most = if self.burst == 0 { usize::MAX } else { self.burst as usize };
        let mut payloads = self.consecutive_payloads(front).take(most).skip(self.sent as usize);
        let first = payloads.next().expect("a burst stays queued until every recipient has it");
        let size = front.encode(position, self.sent, first, space);
        let len = train::extend(space, size, payloads);
        (len, (len / size) as u32)
    }

    /// The payloads of the packets at the front that differ only in counting `segment` up.
    #[inline]
    fn consecutive_payloads<'a>(&'a self, front: &'a Unaddressed) -> impl Iterator<Item = &'a [u8; MAX_PAYLOAD]> {
        let mut ahead = 0;
        let blocks = self.entries.iter().map_while(move |entry| match entry {
            Entry::Unaddressed(next) if ahead == 0 || next.follows(front, ahead) => {
                ahead += next.payload.count();
                next.payload.full_blocks()
            }
            _ => None,
        });
        blocks.flatten().map(|block| &block.0)
    }

    /// Drops the packets that every recipient has. Those without any recipient go one by one.
    #[inline]
    fn pop_burst(&mut self, pool: &mut BufferPool) {
        let mut left = self.burst.max(1);
        (self.burst, self.position) = (0, 0);
        while left > 0 {
            let Some(Entry::Unaddressed(front)) = self.entries.front_mut() else { unreachable!("a burst is queued") };
            let count = front.payload.count();
            if left < count {
                front.payload = pool.slice(&front.payload, left..count);
                (front.head.segment, front.descriptor) = (front.head.segment + left, None);
                return;
            }
            left -= count;
            pool.free(std::mem::take(&mut front.payload));
            self.entries.pop_front();
        }
    }
}

impl Unaddressed {
    /// The position of the first recipient at or after `from`.
    #[inline]
    fn next_recipient(&self, from: u32) -> Option<u32> {
        let tree = &self.tree;
        match &self.to {
            Recipients::One(peer) => Some(tree.position(*peer)).filter(|&position| position >= from),
            Recipients::Children { only, .. } => {
                (from..tree.children()).find(|&child| only.as_ref().is_none_or(|only| only.contains(child)))
            }
            Recipients::AllBut(source) => (from..tree.neighbours()).find(|&position| tree.at(position) != *source),
        }
    }

    /// Encodes the segment that is this far `ahead` of its first, for the neighbour at `position`.
    #[inline]
    fn encode(&self, position: u32, ahead: u32, payload: &[u8], space: &mut [u8]) -> usize {
        let (peer, mut head) = (self.tree.at(position), Head { segment: self.head.segment + ahead, ..self.head });
        self.tree.plan.address(&mut head, self.tree.vertex, peer);
        let is_spared = matches!(self.to, Recipients::Children { data_for: Some(chosen), .. } if chosen != peer);
        head.encode(self.descriptor.as_deref(), None, if is_spared { &[] } else { payload }, space)
    }

    /// Whether its packets are full, and have the same length for every recipient.
    fn can_lead(&self) -> bool {
        let TreePosition { plan, vertex } = &self.tree;
        let in_subnet_0 = |vertex| plan.vertex(vertex).address.sid() == 0;
        (self.descriptor.is_none() && self.payload.full_blocks().is_some())
            && !matches!(self.to, Recipients::Children { data_for: Some(_), .. })
            && (!in_subnet_0(*vertex) || plan.neighbours(*vertex).all(|peer| in_subnet_0(plan.peer(*vertex, peer))))
    }

    /// Whether it is like `front`, but for being that many segments `ahead`.
    #[inline]
    fn follows(&self, front: &Self, ahead: u32) -> bool {
        let Head { header, reqctxid, rspctxid, segment, .. } = front.head;
        Head { header, reqctxid, rspctxid, segment, ..self.head } == front.head
            && segment.checked_add(ahead) == Some(self.head.segment)
            && (&self.to, &self.descriptor) == (&front.to, &None)
            && Arc::ptr_eq(&self.tree.plan, &front.tree.plan)
    }
}
