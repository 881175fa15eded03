//! A slot bank: the slots that collectives `c`, `c + lanes`, `c + 2 * lanes` and so on use in turn (P7).

use std::sync::Arc;

use genz_collective::{CollectiveParams, Peer, RankSet, Segments};
use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_wire::ack::reason;
use genz_wire::collective::{Collective, Flow, Head};

use crate::env::GroupEnv;
use crate::fan_in::{Arrival, FanIn, StreamId};
use crate::fan_out::FanOut;
use crate::tree::TreePosition;
use crate::tx_queue::Recipients;

#[derive(Default)]
pub struct SlotBank {
    current: Option<StreamId>,
    /// The first to be heard of, and a member that has them.
    pub params: Option<(CollectiveParams, u32)>,
    /// The newest collective whose last result left in an earlier stream than the current one.
    completed: Option<u64>,
    fan_in: FanIn,
    fan_out: FanOut,
}

impl SlotBank {
    #[inline]
    pub fn current(&self) -> Option<StreamId> {
        self.current
    }

    #[inline]
    pub fn serves(&self, collective: u64) -> bool {
        self.current.is_some_and(|current| current.collective == collective)
    }

    /// Turns to a later stream, which all children take part in, or `only` these.
    pub fn begin(&mut self, stream: StreamId, only: Option<Arc<RankSet>>, env: &mut GroupEnv) {
        debug_assert!(self.current < Some(stream), "a slot bank never turns back");
        self.completed = self.newest_complete();
        (self.current, self.params) = (Some(stream), None);
        self.fan_in.begin(stream, only, env);
        self.fan_out.abandon(env);
    }

    pub fn abandon(&mut self, env: &mut GroupEnv) {
        self.fan_in.abandon(env);
        self.fan_out.abandon(env);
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

    pub fn slots_in_use(&self) -> u32 {
        self.fan_in.slots_in_use() + self.fan_out.slots_in_use()
    }

    pub fn is_idle(&self) -> bool {
        self.fan_in.is_idle() && self.fan_out.is_idle()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        earliest(self.fan_in.deadline(), self.fan_out.deadline())
    }

    /// Whom it waits for, in words.
    pub fn wait(&self, tree: &TreePosition) -> Option<String> {
        let current = self.current.filter(|_| !self.is_idle())?;
        let awaited = |&peer: &Peer| self.fan_in.awaits(peer) || self.fan_out.awaits(tree.position(peer));
        let vertices = tree.plan.neighbours(tree.vertex).filter(awaited).map(|peer| tree.plan.peer(tree.vertex, peer));
        Some(tree.plan.describe_wait(current.collective, vertices))
    }

    /// Takes a train of any of this bank's streams.
    #[inline]
    pub fn handle_train(&mut self, arrival: Arrival<'_>, env: &mut GroupEnv) {
        let Arrival { peer, stream, first, train } = arrival;
        let (head, tree, current) = (&first.head, env.tree, self.current == Some(stream));
        match (head.flow, head.response, peer) {
            (Flow::FanIn, false, Peer::Child(child)) if !head.poll => {
                return self.fan_in.handle_requests(arrival, child, current, env);
            }
            (Flow::FanIn, true, Peer::Parent) if current => return self.fan_in.handle_responses(arrival, env),
            _ => {}
        }
        train.for_each(first, |packet| match (head.flow, head.response, peer) {
            (Flow::Addressed, ..) if self.current <= Some(stream) => relay(peer, packet, env),
            (Flow::FanIn, false, Peer::Child(child)) => {
                answer_poll(peer, packet, |segment| current && self.fan_in.holds(tree, child, segment), env);
            }
            (Flow::FanOut, false, _) if head.poll => {
                answer_poll(peer, packet, |segment| current && self.fan_out.holds(tree, peer, segment), env);
            }
            (Flow::FanOut, false, _) if current => self.fan_out.handle_request(peer, packet, env),
            (Flow::FanOut, true, _) if current => self.fan_out.handle_response(peer, packet, env),
            _ => env.counters.duplicates += 1,
        });
    }

    pub fn handle_timeout(&mut self, env: &mut GroupEnv) {
        self.fan_in.handle_timeout(env);
        self.fan_out.handle_timeout(env);
    }
}

/// P10: says which of the polled segments are not held, or else that all will be answered.
fn answer_poll(peer: Peer, poll: &Collective<'_>, held: impl Fn(u32) -> bool, env: &mut GroupEnv) {
    let lost = Segments::not_held(&poll.head, poll.payload, held);
    if lost.offsets.is_empty() {
        env.acknowledge(peer, &poll.head, reason::RESP_NOT_READY_0);
    } else {
        env.poll(peer, &Head { response: true, ..poll.head }, &lost);
    }
}

/// Passes on a request for one member, or its response. There is nothing to add up, so it takes no slot, and its
/// origin retries it from end to end.
fn relay(peer: Peer, packet: &Collective<'_>, env: &mut GroupEnv) {
    let ends = packet.head.route.map(|route| match packet.head.response {
        false => (env.tree.towards(route.origin), env.tree.towards(route.target)),
        true => (env.tree.towards(route.target), env.tree.towards(route.origin)),
    });
    match ends {
        Some((from, to)) if from == peer && to != peer => {
            env.send_copy(Recipients::One(to), packet.head, packet.descriptor(), packet.payload)
        }
        _ => env.counters.rejected += 1,
    }
}
