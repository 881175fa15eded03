//! One group on one accelerator: which slot bank a packet belongs to, and what the coordinator's directives mean there.

use std::sync::Arc;

use genz_collective::{CollectiveParams, Coordinator, DataPlane, Directive, GroupPlan, MemberStatus, Peer, RankSet};
use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_wire::ack::reason;
use genz_wire::collective::{Acked, Collective, Flow};
use genz_wire::train::Train;
use genz_wire::{Header, MAX_PACKET};

use crate::env::Resources;
use crate::fan_in::{Arrival, StreamId};
use crate::slot_bank::SlotBank;
use crate::tree::TreePosition;
use crate::tx_queue::Entry;

pub struct GroupState {
    pub tree: TreePosition,
    coordinator: Coordinator,
    banks: SlotBanks,
    /// No timer here is earlier.
    deadline: Option<Time>,
}

/// A bank for each lane, and then a second for each if the group runs skewed collectives.
///
/// P20: a phase that leaves members out proves nothing about what those have received. In banks of their own, skewed
/// collectives cannot overwrite a result that a waiting collective still owes.
struct SlotBanks {
    all: Vec<SlotBank>,
    lanes: u64,
}

impl GroupState {
    pub fn new(now: Time, plan: Arc<GroupPlan>, vertex: u32, resources: &mut Resources) -> Self {
        let all = (0..plan.lanes * (1 + u32::from(plan.skewed))).map(|_| SlotBank::default()).collect();
        let mut group = Self {
            banks: SlotBanks { all, lanes: plan.lanes.into() },
            coordinator: Coordinator::new(Arc::clone(&plan), vertex),
            tree: TreePosition { plan, vertex },
            deadline: None,
        };
        // P23: phases that were running under an earlier plan go on.
        group.apply_directives(now, resources);
        group
    }

    pub fn repeats(&self) -> u64 {
        self.coordinator.repeats()
    }

    pub fn slots_in_use(&self) -> u32 {
        self.banks.all.iter().map(SlotBank::slots_in_use).sum()
    }

    pub fn is_idle(&self) -> bool {
        self.coordinator.is_idle() && self.banks.all.iter().all(SlotBank::is_idle)
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.deadline
    }

    pub fn waits(&self) -> impl Iterator<Item = String> {
        self.banks.all.iter().filter_map(|bank| bank.wait(&self.tree)).chain(self.coordinator.waits())
    }

    /// Takes the train that `first` leads, and gives whether it is from a neighbour in this group (P1).
    #[inline]
    pub fn handle_train(&mut self, now: Time, first: &Collective, train: Train, resources: &mut Resources) -> bool {
        let Some(peer) = self.tree.plan.admit(&first.head, self.tree.vertex) else { return false };
        if first.head.flow == Flow::Notice {
            train.for_each(first, |packet| {
                self.coordinator.handle_packet(now, peer, packet, &self.banks);
                self.apply_directives(now, resources);
            });
        } else if let Some(collective) = self.coordinator.unwrap_collective(first.head.collective) {
            // P2: collectives are told apart by their whole numbers, of which the wire has the low bits.
            let stream = StreamId { collective, phase: first.head.phase };
            self.handle_data(now, Arrival { peer, stream, first, train }, resources);
        }
        true
    }

    /// Gives whether the acknowledgment is from a neighbour in this group. It is only ever a sign of life.
    pub fn handle_ack(&mut self, now: Time, header: &Header, acked: &Acked) -> bool {
        let peer = self.tree.plan.admit_ack(header, acked, self.tree.vertex);
        peer.inspect(|&peer| self.coordinator.handle_ack(now, peer)).is_some()
    }

    pub fn handle_timeout(&mut self, now: Time, resources: &mut Resources) {
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return;
        }
        self.deadline = None;
        self.coordinator.handle_timeout(now, &self.banks);
        self.apply_directives(now, resources);
        for bank in &mut self.banks.all {
            bank.handle_timeout(&mut resources.lend(now, &self.tree));
            self.deadline = earliest(self.deadline, bank.deadline());
        }
    }

    #[inline]
    fn handle_data(&mut self, now: Time, arrival: Arrival<'_>, resources: &mut Resources) {
        let Arrival { peer, stream, first, train } = arrival;
        let (tree, head, env) = (&self.tree, &first.head, &mut resources.lend(now, &self.tree));
        // P9, P13: a collective that was ended gets no more results, and its requests are refused.
        if self.coordinator.is_ended(stream.collective) {
            if !head.response {
                train.for_each(first, |packet| env.acknowledge(peer, &packet.head, reason::PKT_EXE_ABORT));
            }
            return;
        }
        let (bank, skewed) = self.banks.of(stream.collective);
        // Only the tree root's activation starts a phase; any member's first request starts a waiting stream. One from
        // above can overtake a lost result that this bank still needs, and is then asked for again (P7).
        let overtakes = peer == Peer::Parent && bank.awaits_result();
        if bank.current() < Some(stream) && !skewed && !head.response && !overtakes {
            bank.begin(stream, None, env);
            self.coordinator.note_started(stream.collective);
        }
        // P15: every descriptor is compared with the first.
        if head.segment == 0
            && bank.current() == Some(stream)
            && let Some(theirs) = CollectiveParams::of(first)
        {
            let sender = match (head.flow, head.route) {
                (Flow::Addressed, Some(route)) => route.origin,
                (Flow::FanOut, _) if theirs.root < tree.plan.size() => theirs.root,
                // A child sends on only what all below it agree on.
                _ => tree.plan.member_below(tree.plan.peer(tree.vertex, peer)),
            };
            let (ours, holder) = bank.params.get_or_insert((theirs, sender));
            if let Some(cause) = self.coordinator.disagreement([(ours, Some(*holder)), (&theirs, Some(sender))]) {
                self.coordinator.request_abort(now, stream.collective, cause, &self.banks);
                return self.apply_directives(now, resources);
            }
        }
        bank.handle_train(arrival, env);
        self.deadline = earliest(self.deadline, bank.deadline());
    }

    fn apply_directives(&mut self, now: Time, resources: &mut Resources) {
        while let Some(directive) = self.coordinator.poll_directive() {
            let env = &mut resources.lend(now, &self.tree);
            match directive {
                Directive::Stop(collective) | Directive::End(collective, _) => {
                    let (bank, _) = self.banks.of(collective);
                    if bank.serves(collective) {
                        bank.abandon(env);
                    }
                }
                Directive::Fail(_) => {
                    self.banks.all.iter_mut().for_each(|bank| bank.abandon(env));
                }
                Directive::Activate(collective, phase, params, members) if params.is_phased() => {
                    self.activate(now, StreamId { collective, phase }, &members, resources);
                }
                // A solo collective has every member, so here it is like a waiting one.
                Directive::Activate(..) | Directive::Compare(..) | Directive::Extend(_) => {}
            }
        }
        let mut space = [0; MAX_PACKET];
        while let Some(len) = self.coordinator.poll_transmit(&mut space) {
            resources.tx_queue.push(Entry::Encoded(space[..len].into()));
        }
        self.deadline = earliest(self.deadline, self.coordinator.poll_deadline());
    }

    /// P18, P19: starts a phase among the children that have any of its members below them.
    fn activate(&mut self, now: Time, stream: StreamId, members: &RankSet, resources: &mut Resources) {
        self.coordinator.note_started(stream.collective);
        let (TreePosition { plan, vertex }, [_, index]) = (&self.tree, self.banks.indices(stream.collective));
        // Members may ask for a phase that the plan has no bank for, and an activation may come late.
        let Some(bank) = self.banks.all.get_mut(index).filter(|bank| bank.current() < Some(stream)) else { return };
        let takes_part = |&child: &u32| reaches(plan, plan.peer(*vertex, Peer::Child(child)), members);
        let only = (0..self.tree.children()).filter(takes_part).collect();
        bank.begin(stream, Some(Arc::new(only)), &mut resources.lend(now, &self.tree));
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

impl SlotBanks {
    /// P7: where a collective's banks are: the one for waiting, and the one for skew if the group has any.
    #[inline]
    fn indices(&self, collective: u64) -> [usize; 2] {
        let lane = collective % self.lanes;
        [lane as usize, (self.lanes + lane) as usize]
    }

    /// The bank of a collective, and whether that has been activated as a skewed one.
    #[inline]
    fn of(&mut self, collective: u64) -> (&mut SlotBank, bool) {
        let [waiting, skewed] = self.indices(collective);
        let is_skewed = self.all.get(skewed).is_some_and(|bank| bank.serves(collective));
        (&mut self.all[if is_skewed { skewed } else { waiting }], is_skewed)
    }
}

impl DataPlane for SlotBanks {
    fn is_complete(&self, collective: u64) -> bool {
        self.indices(collective)
            .iter()
            .filter_map(|&index| self.all.get(index))
            .any(|bank| bank.is_complete(collective))
    }

    fn member_status(&self, _: u64) -> Option<MemberStatus> {
        None
    }
}
