//! The manager's state machine. Like a node it does no I/O: `handle_*` puts in, and `poll_*` takes out.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use genz_collective::GroupPlan;
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::{LinkId, NodeKind};
use genz_fabric::{NodeId, Span, Time};

use crate::join::{self, JoinError, PendingJoin, Request};
use crate::planner::{Change, GroupSpec, PlanError, Planner};
use crate::tree::Failures;

/// Makes and dissolves a fabric's groups, and keeps them and its routes off the failures that nodes report.
pub struct Manager {
    planner: Planner,
    /// The endpoint of each rank of the fabric.
    placement: Vec<NodeId>,
    /// Gives the window and timers for a program's group of these members, with this timeout.
    tune: Box<dyn Fn(Vec<NodeId>, Span) -> GroupSpec + Send>,
    reroute: Reroute,
    /// What the switches were last told to route around.
    avoided: Failures,
    /// Groups that not all members have asked for yet, oldest first.
    pending: Vec<PendingJoin>,
    /// Groups that all members have asked for, and that some node has yet to confirm.
    forming: BTreeMap<u32, PendingJoin>,
    /// For each group of programs, the members that have not released it.
    users: BTreeMap<u32, BTreeSet<NodeId>>,
    /// How many joins and leaves of a group id each node has yet to confirm.
    unconfirmed: BTreeMap<(u32, NodeId), u32>,
    outputs: VecDeque<(NodeId, Output)>,
}

/// When routes follow the failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reroute {
    /// As soon as one is reported or repaired.
    AtOnce,
    /// Only at [`Manager::reroute`], so that a scenario can show what a failure does to its collectives.
    OnRequest,
}

/// What the manager tells a node. A group's switches come before its vertices.
#[derive(Debug)]
pub enum Output {
    /// Change this switch's tables.
    Configure(SwitchControl),
    /// Be the vertex with this number in a group, and confirm it.
    Join(Arc<GroupPlan>, u32),
    /// Forget this group, and confirm it.
    Leave(u32),
    /// The answer to the [`Request::Join`] with this ticket: the group's id, or why there is none.
    Answer(u64, Result<u32, JoinError>),
}

impl Manager {
    /// A manager with no groups, of a fabric on which everything works.
    pub fn new(
        planner: Planner,
        placement: Vec<NodeId>,
        reroute: Reroute,
        tune: impl Fn(Vec<NodeId>, Span) -> GroupSpec + Send + 'static,
    ) -> Self {
        let tune = Box::new(tune);
        let (avoided, pending, forming, users, unconfirmed, outputs) = Default::default();
        Self { planner, placement, tune, reroute, avoided, pending, forming, users, unconfirmed, outputs }
    }

    /// Makes a group. It can be used once none of its nodes is [`unconfirmed`](Self::unconfirmed).
    pub fn create(&mut self, spec: &GroupSpec) -> Result<Arc<GroupPlan>, PlanError> {
        let change = self.planner.create(spec)?;
        Ok(self.apply(change, |plan, vertex| Output::Join(Arc::clone(plan), vertex)))
    }

    /// Dissolves a group, if it exists.
    pub fn dissolve(&mut self, group: u32) {
        self.users.remove(&group);
        if let Some(change) = self.planner.dissolve(group) {
            self.apply(change, |_, _| Output::Leave(group));
        }
    }

    /// Routes around all that has failed, and over all that has come back.
    pub fn reroute(&mut self) {
        let (topology, failures) = (self.planner.topology(), &self.planner.failures);
        let avoided = failures.between_switches(topology);
        if avoided != self.avoided {
            let (nodes, links) = (Vec::from_iter(avoided.nodes.clone()), Vec::from_iter(avoided.links.clone()));
            let control = SwitchControl::Avoid { nodes, links };
            let living = topology.switches().iter().filter(|switch| !avoided.nodes.contains(switch));
            self.outputs.extend(living.map(|&switch| (switch, Output::Configure(control.clone()))));
            self.avoided = avoided;
        }
    }

    /// Takes a program's request from its endpoint.
    pub fn handle_request(&mut self, now: Time, node: NodeId, request: Request) {
        match request {
            Request::Join { ticket, key, timeout, ranks } => {
                if let Err(error) = self.join(now, (node, ticket), key, timeout, &ranks) {
                    self.outputs.push_back((node, Output::Answer(ticket, Err(error))));
                }
            }
            Request::Withdraw { ticket } => self.pending.retain_mut(|join| {
                join.tickets.retain(|&asker, &mut held| (asker, held) != (node, ticket));
                !join.tickets.is_empty()
            }),
            Request::Release { group } => self.release(group, node),
        }
    }

    /// A node has joined or left a group.
    pub fn handle_confirmation(&mut self, node: NodeId, group: u32) {
        let key = (group, node);
        self.unconfirmed.entry(key).and_modify(|count| *count -= 1);
        self.unconfirmed.extract_if(key..=key, |_, count| *count == 0).for_each(drop);
        self.grant_if_confirmed(group);
    }

    /// Switches have lost the carrier on these links, or have it again.
    pub fn handle_carrier(&mut self, links: &[LinkId], is_up: bool) {
        let down = &mut self.planner.failures.links;
        let changed = links.iter().filter(|&link| if is_up { down.remove(link) } else { down.insert(*link) }).count();
        if changed > 0 && self.reroute == Reroute::AtOnce {
            self.reroute();
        }
    }

    /// A node has stopped for good. Nobody waits for it any more.
    pub fn handle_unreachable(&mut self, node: NodeId) {
        self.planner.failures.nodes.insert(node);
        if self.planner.topology().kind(node) == NodeKind::Switch && self.reroute == Reroute::AtOnce {
            self.reroute();
        }
        self.unconfirmed.retain(|&(_, silent), _| silent != node);
        for group in Vec::from_iter(self.users.keys().copied()) {
            self.grant_if_confirmed(group);
            self.release(group, node);
        }
        for join in Vec::from_iter(self.pending.extract_if(.., |join| join.members.contains(&node))) {
            let dead = join.ranks(|member| member == node).unwrap_or_default();
            self.answer(&join, &Err(JoinError::Dead(dead)));
        }
    }

    /// Fails the groups that have not formed in time, naming who was missing.
    pub fn handle_timeout(&mut self, now: Time) {
        for join in Vec::from_iter(self.pending.extract_if(.., |join| join.deadline <= now)) {
            let missing = join.ranks(|member| !join.tickets.contains_key(&member)).unwrap_or_default();
            self.answer(&join, &Err(JoinError::Missing(missing)));
        }
        for (group, join) in Vec::from_iter(self.forming.extract_if(.., |_, join| join.deadline <= now)) {
            let silent = self.unconfirmed(group).next().map_or("a node", |node| self.planner.topology().name(node));
            self.answer(&join, &Err(JoinError::Unconfirmed(silent.to_owned())));
            self.dissolve(group);
        }
    }

    /// The next thing to tell a node.
    pub fn poll_output(&mut self) -> Option<(NodeId, Output)> {
        self.outputs.pop_front()
    }

    /// When [`Manager::handle_timeout`] is next needed.
    pub fn poll_deadline(&self) -> Option<Time> {
        self.pending.iter().chain(self.forming.values()).map(|join| join.deadline).min()
    }

    /// The groups that exist, by id.
    pub fn groups(&self) -> impl Iterator<Item = &Arc<GroupPlan>> {
        self.planner.groups()
    }

    /// The endpoint of each rank of the fabric.
    pub fn placement(&self) -> &[NodeId] {
        &self.placement
    }

    /// The living nodes that have yet to confirm that they have joined or left a group.
    pub fn unconfirmed(&self, group: u32) -> impl Iterator<Item = NodeId> {
        self.unconfirmed.range((group, NodeId(0))..=(group, NodeId(u32::MAX))).map(|(&(_, node), _)| node)
    }

    /// Whether a node is known to have stopped.
    pub fn is_dead(&self, node: NodeId) -> bool {
        self.planner.failures.nodes.contains(&node)
    }

    /// The ranks' endpoints that can still reach each other. If the fabric has split, the most numerous part.
    pub fn survivors(&self) -> BTreeSet<NodeId> {
        self.planner.failures.survivors(self.planner.topology(), &self.placement)
    }

    /// Takes one member's request, and makes the group if it was the last.
    fn join(
        &mut self,
        now: Time,
        asker: (NodeId, u64),
        key: u64,
        timeout: Span,
        ranks: &[u32],
    ) -> Result<(), JoinError> {
        join::check(&self.placement, asker.0, ranks, timeout)?;
        let members: Vec<_> = ranks.iter().map(|&rank| self.placement[rank as usize]).collect();
        let mut join = PendingJoin { key, members, timeout, deadline: now + timeout, tickets: [asker].into() };
        let is_same = |other: &PendingJoin| {
            other.key == key && !other.tickets.contains_key(&asker.0) && other.members == join.members
        };
        let index = self.pending.iter().position(is_same).unwrap_or(self.pending.len());
        match self.pending.get_mut(index) {
            Some(known) => {
                known.tickets.extend([asker]);
                (known.timeout, known.deadline) = (known.timeout.min(timeout), known.deadline.min(join.deadline));
            }
            None => match join.ranks(|member| self.is_dead(member)) {
                Some(dead) => return Err(JoinError::Dead(dead)),
                None => self.pending.push(join),
            },
        }
        if self.pending[index].tickets.len() == ranks.len() {
            join = self.pending.remove(index);
            // Nobody knows how many groups are to come, so each leaves half of the free slots.
            match self.create(&GroupSpec { sharing: 2, ..(self.tune)(join.members.clone(), join.timeout) }) {
                Ok(plan) => {
                    self.users.insert(plan.id, join.members.iter().copied().collect());
                    self.forming.insert(plan.id, PendingJoin { deadline: now + join.timeout, ..join });
                }
                Err(cause) => self.answer(&join, &Err(JoinError::Refused(cause.to_string()))),
            }
        }
        Ok(())
    }

    fn grant_if_confirmed(&mut self, group: u32) {
        if self.unconfirmed(group).next().is_none()
            && let Some(join) = self.forming.remove(&group)
        {
            self.answer(&join, &Ok(group));
        }
    }

    /// A member that is done may still have to resend to the others, so a group lasts until all have released it.
    fn release(&mut self, group: u32, node: NodeId) {
        if self.users.get_mut(&group).is_some_and(|users| users.remove(&node) && users.is_empty()) {
            self.forming.remove(&group);
            self.dissolve(group);
        }
    }

    fn answer(&mut self, join: &PendingJoin, result: &Result<u32, JoinError>) {
        self.outputs.extend(join.tickets.iter().map(|(&node, &ticket)| (node, Output::Answer(ticket, result.clone()))));
    }

    fn apply(&mut self, change: Change, output: impl Fn(&Arc<GroupPlan>, u32) -> Output) -> Arc<GroupPlan> {
        let Change { plan, switches } = change;
        self.outputs.extend(switches.into_iter().map(|(switch, control)| (switch, Output::Configure(control))));
        for (number, vertex) in plan.vertices() {
            if !self.is_dead(vertex.node) {
                *self.unconfirmed.entry((plan.id, vertex.node)).or_default() += 1;
                self.outputs.push_back((vertex.node, output(&plan, number)));
            }
        }
        plan
    }
}
