//! What a group's slots need from outside themselves, and how they send.

use genz_collective::retry::acknowledge;
use genz_collective::{Counters, Peer, Segments};
use genz_fabric::Time;
use genz_wire::MAX_PACKET;
use genz_wire::collective::{Descriptor, Head};

use crate::payload::{BufferPool, Payload};
use crate::tree::TreePosition;
use crate::tx_queue::{Entry, Recipients, TxQueue, Unaddressed};

/// What all of an accelerator's groups use.
#[derive(Default)]
pub struct Resources {
    pub tx_queue: TxQueue,
    pub pool: BufferPool,
    pub counters: Counters,
}

/// The resources, lent to one group at one instant.
pub struct GroupEnv<'a> {
    pub now: Time,
    pub tree: &'a TreePosition,
    pub tx_queue: &'a mut TxQueue,
    pub pool: &'a mut BufferPool,
    pub counters: &'a mut Counters,
}

impl Resources {
    #[inline]
    pub fn lend<'a>(&'a mut self, now: Time, tree: &'a TreePosition) -> GroupEnv<'a> {
        GroupEnv { now, tree, tx_queue: &mut self.tx_queue, pool: &mut self.pool, counters: &mut self.counters }
    }
}

impl GroupEnv<'_> {
    /// Sends a packet for each segment of `payload`, from that of `head` on.
    #[inline]
    pub fn send(&mut self, to: Recipients, head: Head, descriptor: Option<Descriptor>, payload: Payload) {
        let (tree, descriptor) = (self.tree.clone(), descriptor.map(Box::new));
        self.tx_queue.push(Entry::Unaddressed(Unaddressed { tree, head, descriptor, payload, to }));
    }

    /// Sends one packet, with a copy of `bytes`.
    #[inline]
    pub fn send_copy(&mut self, to: Recipients, head: Head, descriptor: Option<Descriptor>, bytes: &[u8]) {
        let payload = self.pool.copy(bytes);
        self.send(to, head, descriptor, payload);
    }

    /// Answers `request` with a Standalone Acknowledgment.
    pub fn acknowledge(&mut self, peer: Peer, request: &Head, reason: u8) {
        let (mut head, mut space) = (Head { response: true, ..*request }, [0; MAX_PACKET]);
        self.tree.plan.address(&mut head, self.tree.vertex, peer);
        let len = acknowledge(&head, reason, &mut space);
        self.tx_queue.push(Entry::Encoded(space[..len].into()));
    }

    /// Sends a poll or, if `head` is a response, the reply to one (P10).
    pub fn poll(&mut self, peer: Peer, head: &Head, segments: &Segments) {
        let head = Head { poll: true, segment: segments.first, responders: 0, route: None, ..*head };
        self.counters.polls += u64::from(!head.response);
        self.send_copy(Recipients::One(peer), head, None, segments.bitmap());
    }
}
