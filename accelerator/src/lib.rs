//! The collective accelerator: a component beside a switch that combines fan-ins and repeats fan-outs.
//!
//! It knows little of the kinds of collective. Each packet says how it moves and how it is combined.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

mod cells;
mod convoy;
mod fan_in;
mod fan_out;
mod group;
mod lane;
mod outbox;
mod seat;
mod tally;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use genz_collective::{Counters, GroupPlan, destination_context};
use genz_fabric::time::earliest;
use genz_fabric::{Node, Time};
use genz_wire::ack::Ack;
use genz_wire::collective::{Acked, Collective};
use genz_wire::multicast::Encap;
use genz_wire::train::{self, Train};
use genz_wire::{Class, Packet};
use group::Group;
use outbox::Outbox;
use serde::{Deserialize, Serialize};

/// One accelerator, with the groups that it serves.
#[derive(Default)]
pub struct Accelerator {
    /// By context.
    groups: BTreeMap<u32, Group>,
    shared: Shared,
    events: VecDeque<Event>,
    /// No group's timer is earlier.
    deadline: Option<Time>,
}

/// From the manager.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Control {
    /// Serve a group as this vertex of its plan.
    Join { plan: Arc<GroupPlan>, vertex: u32 },
    /// Forget a group and free its slots.
    Leave { group: u32 },
}

/// To the manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Event {
    /// The group is usable here.
    Joined { group: u32 },
    /// The group is gone from here.
    Left { group: u32 },
}

/// A bug planted on purpose, to show that the checkers catch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Defect {
    /// A repeated request is combined again.
    NoDuplicateCheck,
    /// Floats are added as they arrive, not in tree order.
    FloatsOnArrival,
}

/// What all of an accelerator's groups use.
#[derive(Default)]
struct Shared {
    outbox: Outbox,
    counters: Counters,
    defect: Option<Defect>,
}

impl Accelerator {
    /// An accelerator that serves no group yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same, with a planted bug.
    pub fn with_defect(defect: Option<Defect>) -> Self {
        Self { shared: Shared { defect, ..Shared::default() }, ..Self::default() }
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        let repeats: u64 = self.groups.values().map(Group::repeats).sum();
        Counters { polls: self.shared.counters.polls + repeats, ..self.shared.counters }
    }

    /// Whether no slot is in use and nothing is unanswered.
    pub fn is_idle(&self) -> bool {
        self.shared.outbox.is_empty() && self.groups.values().all(Group::is_idle)
    }

    /// Whom each open collective waits for here, in words.
    pub fn waits(&self) -> Vec<String> {
        self.groups.values().flat_map(Group::waits).collect()
    }

    /// Gives whether the sound train was for this accelerator's groups. Only collective packets have followers.
    #[inline]
    fn receive(&mut self, now: Time, train: Train<'_>) -> genz_wire::Result<bool> {
        let packet = train.run().first();
        Ok(match packet.class() {
            Class::Collective => self.deliver(now, &Collective::parse(packet)?, train),
            Class::Encap => self.unwrap(now, &Encap::parse(packet)?)?,
            Class::Ack => {
                let ack = Ack::parse(packet)?;
                let acked = ack.next.as_ref().and_then(Acked::from_next);
                acked
                    .is_some_and(|acked| self.groups.values_mut().any(|group| group.take_ack(now, &ack.header, &acked)))
            }
            // A member's multicast data reaches every listener on the group's address.
            _ => packet.is_multicast(),
        })
    }

    #[inline]
    fn deliver<'a>(&mut self, now: Time, packet: &Collective<'a>, train: Train<'a>) -> bool {
        let Some(group) = self.groups.get_mut(&destination_context(&packet.head)) else { return false };
        let admitted = group.handle_train(now, packet, train, &mut self.shared);
        self.deadline = earliest(self.deadline, group.deadline());
        admitted
    }

    /// Takes a request from a member that knows only its group's address. Where switches replicate, every accelerator
    /// of the group gets it, and all but the member's own let it pass.
    fn unwrap(&mut self, now: Time, outer: &Encap<'_>) -> genz_wire::Result<bool> {
        let inner = Packet::new(outer.inner)?;
        inner.check_ecrc()?;
        let mut packet = Collective::parse(inner)?;
        let Some(group) = self.groups.values().find(|group| group.plan().multicast == outer.header.dst) else {
            return Ok(false);
        };
        if group.plan().neighbour(group.vertex(), outer.header.src).is_none() {
            return Ok(true);
        }
        let here = group.plan().vertex(group.vertex());
        (packet.head.header.dst, packet.head.rspctxid) = (here.address, here.context);
        Ok(inner.src() == outer.header.src && !packet.head.response && self.deliver(now, &packet, inner.into()))
    }

    fn leave(&mut self, id: u32) {
        for (_, group) in self.groups.extract_if(.., |_, group| group.plan().id == id) {
            self.shared.counters.polls += group.repeats();
        }
    }
}

impl Node for Accelerator {
    type Control = Control;
    type Event = Event;

    fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        match Packet::new(packet) {
            Ok(packet) => self.handle_train(now, packet.into()),
            Err(error) => self.shared.counters.arrived(1, Err(error)),
        }
    }

    #[inline]
    fn handle_train(&mut self, now: Time, train: Train<'_>) {
        train.check(|train| {
            let count = train.map_or(1, |train| train.run().count());
            let taken = train.and_then(|train| self.receive(now, train));
            self.shared.counters.arrived(count, taken);
        });
    }

    fn handle_control(&mut self, _: Time, control: Control) {
        match control {
            Control::Join { plan, vertex } => {
                self.leave(plan.id);
                self.events.push_back(Event::Joined { group: plan.id });
                self.groups.insert(plan.vertex(vertex).context, Group::new(plan, vertex));
            }
            Control::Leave { group } => {
                self.leave(group);
                self.events.push_back(Event::Left { group });
            }
        }
    }

    fn handle_timeout(&mut self, now: Time) {
        self.deadline = None;
        for group in self.groups.values_mut() {
            group.handle_timeout(now, &mut self.shared);
            self.deadline = earliest(self.deadline, group.deadline());
        }
    }

    #[inline]
    fn poll_transmit(&mut self, _: Time, space: &mut [u8]) -> Option<usize> {
        let len = self.shared.outbox.poll_transmit(space)?;
        self.shared.counters.sent += train::count(&space[..len]) as u64;
        Some(len)
    }

    fn poll_readdress(&mut self, train: &mut [u8]) -> bool {
        let is_next = self.shared.outbox.poll_readdress(train);
        self.shared.counters.sent += if is_next { train::count(train) as u64 } else { 0 };
        is_next
    }

    fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn poll_deadline(&self) -> Option<Time> {
        self.deadline
    }
}
