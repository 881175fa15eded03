//! One group on one accelerator: which lane a packet belongs to, and what the coordinator's orders mean for the lanes.

use std::sync::Arc;

use genz_collective::{CollectiveParams, Coordinator, DataPlane, Directive, GroupPlan, MemberStatus, Peer, RankSet};
use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_wire::ack::reason;
use genz_wire::collective::{Acked, Collective, Flow};
use genz_wire::train::Train;
use genz_wire::{Header, MAX_PACKET};

use crate::Shared;
use crate::lane::{Arrival, Lane, Stream};
use crate::seat::Seat;

pub struct Group {
    seat: Seat,
    coordinator: Coordinator,
    lanes: Lanes,
    /// No timer here is earlier.
    deadline: Option<Time>,
}

/// A phase that leaves members out proves nothing about what those have received. So skewed collectives have lanes of
/// their own, where they cannot overwrite a result that a waiting collective still owes.
struct Lanes {
    waiting: Vec<Lane>,
    skewed: Vec<Lane>,
}

impl Group {
    pub fn new(plan: Arc<GroupPlan>, vertex: u32) -> Self {
        let bank = |wanted: bool| (0..plan.lanes).filter(|_| wanted).map(|_| Lane::default()).collect();
        Self {
            lanes: Lanes { waiting: bank(true), skewed: bank(plan.skewed) },
            coordinator: Coordinator::new(Arc::clone(&plan), vertex),
            seat: Seat { plan, vertex },
            deadline: None,
        }
    }

    pub fn plan(&self) -> &GroupPlan {
        &self.seat.plan
    }

    pub fn vertex(&self) -> u32 {
        self.seat.vertex
    }

    pub fn repeats(&self) -> u64 {
        self.coordinator.repeats()
    }

    pub fn is_idle(&self) -> bool {
        self.coordinator.is_idle() && self.lanes.waiting.iter().chain(&self.lanes.skewed).all(Lane::is_idle)
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.deadline
    }

    pub fn waits(&self) -> impl Iterator<Item = String> {
        let lanes = self.lanes.waiting.iter().chain(&self.lanes.skewed);
        lanes.filter_map(|lane| lane.wait(&self.seat)).chain(self.coordinator.waits())
    }

    /// Takes the train that `packet` leads, and gives whether it is from a neighbour in this group.
    #[inline]
    pub fn handle_train<'a>(
        &mut self,
        now: Time,
        packet: &Collective<'a>,
        train: Train<'a>,
        shared: &mut Shared,
    ) -> bool {
        let Some(peer) = self.seat.plan.admit(&packet.head, self.seat.vertex) else { return false };
        if packet.head.flow == Flow::Notice {
            train.for_each(packet, |packet| {
                self.coordinator.handle_packet(now, peer, packet, &self.lanes);
                self.obey(shared);
            });
        } else if let Some(collective) = self.coordinator.unwrap_collective(packet.head.collective) {
            self.handle_data(now, peer, Stream { collective, phase: packet.head.phase }, packet, train, shared);
        }
        true
    }

    /// Gives whether the acknowledgment is from a neighbour in this group. It is only ever a sign of life.
    pub fn take_ack(&mut self, now: Time, header: &Header, acked: &Acked) -> bool {
        let peer = self.seat.plan.admit_ack(header, acked, self.seat.vertex);
        peer.inspect(|&peer| self.coordinator.handle_ack(now, peer)).is_some()
    }

    pub fn handle_timeout(&mut self, now: Time, shared: &mut Shared) {
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return;
        }
        self.deadline = None;
        self.coordinator.handle_timeout(now, &self.lanes);
        self.obey(shared);
        for lane in self.lanes.waiting.iter_mut().chain(&mut self.lanes.skewed) {
            lane.handle_timeout(now, &self.seat, shared);
            self.deadline = earliest(self.deadline, lane.deadline());
        }
    }

    #[inline]
    fn handle_data<'a>(
        &mut self,
        now: Time,
        peer: Peer,
        stream: Stream,
        packet: &Collective<'a>,
        train: Train<'a>,
        shared: &mut Shared,
    ) {
        let (seat, head) = (&self.seat, &packet.head);
        if self.coordinator.is_ended(stream.collective) {
            if !head.response {
                train.for_each(packet, |packet| {
                    shared.outbox.acknowledge(seat, peer, &packet.head, reason::PKT_EXE_ABORT)
                });
            }
            return;
        }
        let (lane, skewed) = self.lanes.of(stream.collective);
        // Only the top's activation starts a phase; any member's first request starts a waiting stream. One from above
        // can overtake a lost result that this lane still needs, and is then asked for again.
        let overtakes = peer == Peer::Parent && lane.awaits_result();
        if lane.current() < Some(stream) && !skewed && !head.response && !overtakes {
            lane.begin(seat, stream, None, shared);
            self.coordinator.note_started(stream.collective);
        }
        if head.segment == 0
            && lane.current() == Some(stream)
            && let Some(theirs) = CollectiveParams::of(packet)
        {
            let sender = head.route.filter(|_| head.flow == Flow::Addressed).map(|route| route.origin);
            let sender = sender.unwrap_or_else(|| seat.plan.peer(seat.vertex, peer));
            let (ours, first) = lane.params.get_or_insert((theirs, sender));
            if let Some(cause) = self.coordinator.disagreement((ours, Some(*first)), (&theirs, sender)) {
                self.coordinator.request_abort(now, stream.collective, cause, &self.lanes);
                return self.obey(shared);
            }
        }
        lane.handle_train(Arrival { now, seat, peer, stream, first: packet, train }, shared);
        self.deadline = earliest(self.deadline, lane.deadline());
    }

    fn obey(&mut self, shared: &mut Shared) {
        while let Some(directive) = self.coordinator.poll_directive() {
            match directive {
                Directive::Stop(collective) | Directive::End(collective, _) => {
                    let (lane, _) = self.lanes.of(collective);
                    if lane.current().is_some_and(|current| current.collective == collective) {
                        lane.abandon(&self.seat, shared);
                    }
                }
                Directive::Fail(_) => {
                    let lanes = self.lanes.waiting.iter_mut().chain(&mut self.lanes.skewed);
                    lanes.for_each(|lane| lane.abandon(&self.seat, shared));
                }
                Directive::Activate(collective, phase, params, members) if params.is_phased() => {
                    self.activate(Stream { collective, phase }, &members, shared);
                }
                // A solo collective has every member, so here it is like a waiting one.
                Directive::Activate(..) | Directive::Compare(..) => {}
            }
        }
        let mut space = [0; MAX_PACKET];
        while let Some(len) = self.coordinator.poll_transmit(&mut space) {
            shared.outbox.send_encoded(&space[..len]);
        }
        self.deadline = earliest(self.deadline, self.coordinator.poll_deadline());
    }

    fn activate(&mut self, stream: Stream, members: &RankSet, shared: &mut Shared) {
        self.coordinator.note_started(stream.collective);
        let (seat, index) = (&self.seat, self.lanes.index(stream.collective));
        let Some(lane) = self.lanes.skewed.get_mut(index).filter(|lane| lane.current() < Some(stream)) else { return };
        let children = 0..seat.children();
        let only =
            children.filter(|&child| reaches(&seat.plan, seat.plan.peer(seat.vertex, Peer::Child(child)), members));
        lane.begin(seat, stream, Some(Arc::new(only.collect())), shared);
    }
}

/// Whether any of `members` is at or below `vertex`.
fn reaches(plan: &GroupPlan, vertex: u32, members: &RankSet) -> bool {
    let mut pending = vec![vertex];
    while let Some(vertex) = pending.pop() {
        if members.contains(vertex) {
            return true;
        }
        pending.extend(&plan.vertex(vertex).children);
    }
    false
}

impl Lanes {
    #[inline]
    fn index(&self, collective: u64) -> usize {
        (collective % self.waiting.len() as u64) as usize
    }

    /// The lane of a collective, and whether that has been activated as a skewed one.
    #[inline]
    fn of(&mut self, collective: u64) -> (&mut Lane, bool) {
        let index = self.index(collective);
        let is_current = |lane: &&mut Lane| lane.current().is_some_and(|current| current.collective == collective);
        match self.skewed.get_mut(index).filter(is_current) {
            Some(lane) => (lane, true),
            None => (&mut self.waiting[index], false),
        }
    }
}

impl DataPlane for Lanes {
    fn is_complete(&self, collective: u64) -> bool {
        let index = self.index(collective);
        self.waiting[index].is_complete(collective)
            || self.skewed.get(index).is_some_and(|lane| lane.is_complete(collective))
    }

    fn member_status(&self, _: u64) -> Option<MemberStatus> {
        None
    }
}
