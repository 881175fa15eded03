//! What all of an endpoint's contexts use, and how that is lent to one operation.

use std::collections::VecDeque;
use std::sync::Arc;

use genz_collective::retry::acknowledge;
use genz_collective::{AbortReason, CollectiveParams, Counters, Diagnosis, GroupPlan, Health, Peer};
use genz_fabric::Time;
use genz_fabric::topology::Topology;
use genz_wire::MAX_PACKET;
use genz_wire::collective::{Cause, Head};

use crate::memory::Registry;
use crate::messages::Messages;
use crate::offload::{Costs, Offload};
use crate::{Completion, Error, Event};

/// How an endpoint behaves.
#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// What its work costs in virtual time.
    pub costs: Costs,
    /// Whether the buffers that it makes are [`crate::Buffer::Absent`].
    pub timing_only: bool,
    /// Whether long messages and streams go as flows. That needs `timing_only`.
    pub flows: bool,
}

pub struct Shared {
    pub topology: Arc<Topology>,
    /// Once anything has failed.
    pub health: Option<Arc<Health>>,
    pub config: Config,
    pub offload: Offload,
    pub registry: Registry,
    pub messages: Messages,
    pub counters: Counters,
    pub events: VecDeque<Event>,
    /// What subgroups have ended, each with its number.
    pub finished_shares: VecDeque<(u64, Completion)>,
    /// Whether a group with subgroups has retired a collective since they were last told.
    pub has_retired: bool,
    /// Acknowledgments and replies to polls for collectives that are not running.
    pub encoded: VecDeque<Box<[u8]>>,
    /// From the operations of the context that is being served, by collective. Empty between calls.
    pub requests: VecDeque<(u64, ControlRequest)>,
}

/// What is shared, lent to one operation at one instant.
pub struct OpContext<'a> {
    pub now: Time,
    pub plan: &'a Arc<GroupPlan>,
    pub rank: u32,
    pub collective: u64,
    pub shared: &'a mut Shared,
}

/// What an operation needs its context to tell the rest of the group.
pub enum ControlRequest {
    Ready(Box<CollectiveParams>),
    Done(u16),
    Keepalive(Option<Box<CollectiveParams>>),
    Busy,
    LastCall,
    Overdue,
    Mismatch(Cause),
    /// The timeout has passed and no abort reason has come.
    GiveUp,
}

impl Shared {
    pub fn new(topology: Arc<Topology>, config: Config) -> Self {
        let (registry, messages, counters, events, encoded, requests, finished_shares, has_retired) =
            Default::default();
        let offload = Offload::new(config.costs).with_flows(config.flows);
        Self {
            topology,
            health: None,
            config,
            offload,
            registry,
            messages,
            counters,
            events,
            encoded,
            requests,
            finished_shares,
            has_retired,
        }
    }

    /// The error that `rank` gets for an abort reason, with what the manager has found behind it.
    pub fn error(&self, now: Time, plan: &GroupPlan, rank: u32, mut reason: AbortReason) -> Error {
        let (topology, node) = (&self.topology, reason.cause.node);
        let name = topology.node_at(node).map_or("another member", |node| topology.name(node));
        let mut diagnosis = Diagnosis { node: name.to_owned(), node_rank: plan.rank_at(node), ..Diagnosis::default() };
        if let Some(health) = &self.health {
            health.diagnose(now, (topology, plan, rank), &mut reason, &mut diagnosis);
        }
        Error::Ended { reason, diagnosis: Box::new(diagnosis) }
    }
}

impl OpContext<'_> {
    pub fn request(&mut self, request: ControlRequest) {
        self.shared.requests.push_back((self.collective, request));
    }

    pub fn context(&self) -> u32 {
        self.plan.vertex(self.rank).context
    }

    /// Answers a request with a Standalone Acknowledgment.
    pub fn refuse(&mut self, request: &Head, reason: u8) {
        self.send(request, |response, space| acknowledge(response, reason, space));
    }

    /// Answers a request with what `encode` makes of the response's head.
    pub fn send(&mut self, request: &Head, encode: impl FnOnce(&Head, &mut [u8]) -> usize) {
        let (mut response, mut space) = (Head { response: true, responders: 0, ..*request }, [0; MAX_PACKET]);
        self.plan.address(&mut response, self.rank, Peer::Parent);
        let len = encode(&response, &mut space);
        self.shared.encoded.push_back(space[..len].into());
    }
}
