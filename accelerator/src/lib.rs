//! The collective accelerator: a node at a switch that combines fan-ins and repeats fan-outs.
//!
//! It knows little of the kinds of collective. Each packet says how it moves and how it is combined.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

mod combine;
mod defect;
mod env;
mod fan_in;
mod fan_out;
mod group;
mod payload;
mod slot_bank;
mod train_slot;
mod tree;
mod tx_queue;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use genz_collective::{Counters, GroupPlan, destination_context};
use genz_fabric::time::earliest;
use genz_fabric::{Node, Time};
use genz_wire::ack::Ack;
use genz_wire::collective::{Acked, Collective};
use genz_wire::multicast::Encap;
use genz_wire::train::{self, Train};
use genz_wire::{Class, MAX_PACKET, Packet};
use serde::{Deserialize, Serialize};

pub use crate::defect::Defect;
use crate::defect::Planted;
use crate::env::Resources;
use crate::group::GroupState;

/// One accelerator, with the groups that it serves.
#[derive(Default)]
pub struct Accelerator {
    /// By context.
    groups: BTreeMap<u32, GroupState>,
    resources: Resources,
    /// No group's timer is earlier.
    deadline: Option<Time>,
    planted: Option<Box<Planted>>,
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

impl Accelerator {
    /// An accelerator that serves no group yet, with a planted bug if one is given.
    pub fn with_defect(defect: Option<Defect>) -> Self {
        Self { planted: defect.map(Planted::new).map(Box::new), ..Self::default() }
    }

    /// One that neither keeps nor combines payloads, for a run in which they are all zeros and none comes in a train.
    pub fn timing_only() -> Self {
        let mut accelerator = Self::default();
        accelerator.resources.pool.is_timing_only = true;
        accelerator
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        let repeats: u64 = self.groups.values().map(GroupState::repeats).sum();
        Counters { polls: self.resources.counters.polls + repeats, ..self.resources.counters }
    }

    /// Whether no slot is in use and nothing is unanswered.
    pub fn is_idle(&self) -> bool {
        self.resources.tx_queue.is_empty() && self.groups.values().all(GroupState::is_idle)
    }

    /// Whom each open collective waits for here, in words.
    pub fn waits(&self) -> Vec<String> {
        self.groups.values().flat_map(GroupState::waits).collect()
    }

    /// Gives whether the sound train was for this accelerator's groups. Of the packets that it acts on, only
    /// collective ones have followers.
    #[inline]
    fn receive(&mut self, now: Time, train: Train<'_>) -> genz_wire::Result<bool> {
        let packet = train.run().first();
        Ok(match packet.class() {
            Class::Collective => self.deliver(now, &Collective::parse(packet)?, train),
            Class::Encap => self.decapsulate(now, &Encap::parse(packet)?)?,
            Class::Ack => {
                let ack = Ack::parse(packet)?;
                let acked = ack.next.as_ref().and_then(Acked::from_next);
                acked.is_some_and(|acked| {
                    self.groups.values_mut().any(|group| group.handle_ack(now, &ack.header, &acked))
                })
            }
            // A member's multicast data reaches every listener on the group's address.
            _ => packet.is_multicast(),
        })
    }

    #[inline]
    fn deliver<'a>(&mut self, now: Time, packet: &Collective<'a>, train: Train<'a>) -> bool {
        let Some(group) = self.groups.get_mut(&destination_context(&packet.head)) else {
            let vertices = self.groups.values().map(|group| (&*group.tree.plan, group.tree.vertex));
            let mistaken = self.planted.as_ref().and_then(|planted| planted.mistake(packet, vertices));
            return mistaken.is_some_and(|packet| self.deliver(now, &packet, train));
        };
        let admitted = group.handle_train(now, packet, train, &mut self.resources);
        self.deadline = earliest(self.deadline, group.deadline());
        if let Some(planted) = self.planted.as_mut().filter(|_| admitted) {
            train.for_each(packet, |packet| planted.observe(packet));
        }
        admitted
    }

    /// P22: takes a request from a member that knows only its group's address. Where switches replicate, every
    /// accelerator of the group gets it, and all but the member's own let it pass.
    fn decapsulate(&mut self, now: Time, outer: &Encap<'_>) -> genz_wire::Result<bool> {
        let inner = Packet::new(outer.inner)?;
        inner.check_ecrc()?;
        let mut packet = Collective::parse(inner)?;
        let Some(group) = self.groups.values().find(|group| group.tree.plan.multicast == outer.header.dst) else {
            return Ok(false);
        };
        if group.tree.plan.neighbour(group.tree.vertex, outer.header.src).is_none() {
            return Ok(true);
        }
        let here = group.tree.plan.vertex(group.tree.vertex);
        (packet.head.header.dst, packet.head.rspctxid) = (here.address, here.context);
        Ok(inner.src() == outer.header.src && !packet.head.response && self.deliver(now, &packet, inner.into()))
    }

    fn leave(&mut self, id: u32) {
        for (_, group) in self.groups.extract_if(.., |_, group| group.tree.plan.id == id) {
            self.resources.counters.polls += group.repeats();
        }
    }
}

impl Node for Accelerator {
    type Control = Control;
    type Event = Infallible;

    fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        match Packet::new(packet) {
            Ok(packet) => self.handle_train(now, packet.into()),
            Err(error) => self.resources.counters.arrived(1, Err(error)),
        }
    }

    #[inline]
    fn handle_train(&mut self, now: Time, train: Train<'_>) {
        train.check(|train| {
            let count = train.map_or(1, |train| train.run().count());
            let taken = train.and_then(|train| self.receive(now, train));
            self.resources.counters.arrived(count, taken);
        });
    }

    fn handle_control(&mut self, now: Time, control: Control) {
        match control {
            Control::Join { plan, vertex } => {
                self.leave(plan.id);
                let context = plan.vertex(vertex).context;
                self.groups.insert(context, GroupState::new(now, plan, vertex, &mut self.resources));
            }
            Control::Leave { group } => self.leave(group),
        }
    }

    fn handle_timeout(&mut self, now: Time) {
        self.deadline = None;
        for group in self.groups.values_mut() {
            group.handle_timeout(now, &mut self.resources);
            self.deadline = earliest(self.deadline, group.deadline());
        }
    }

    #[inline]
    fn poll_transmit(&mut self, _: Time, space: &mut [u8]) -> Option<usize> {
        let Resources { tx_queue, pool, counters } = &mut self.resources;
        let len = match &mut self.planted {
            None => tx_queue.poll_transmit(space, pool)?,
            Some(planted) => tx_queue
                .poll_transmit(&mut space[..MAX_PACKET], pool)
                .inspect(|&len| _ = planted.spoil(&mut space[..len]))?,
        };
        counters.sent += train::count(&space[..len]) as u64;
        Some(len)
    }

    fn poll_readdress(&mut self, train: &mut [u8]) -> bool {
        let is_next = self.resources.tx_queue.poll_readdress(train);
        self.resources.counters.sent += if is_next { train::count(train) as u64 } else { 0 };
        is_next
    }

    fn slots_in_use(&self) -> u32 {
        self.groups.values().map(GroupState::slots_in_use).sum()
    }

    fn poll_event(&mut self) -> Option<Infallible> {
        None
    }

    fn poll_deadline(&self) -> Option<Time> {
        self.deadline
    }
}
