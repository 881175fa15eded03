//! The manager's state machine. Like a node it does no I/O: `handle_*` puts in, and `poll_*` takes out.

mod recovery;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use genz_collective::recovery::Progress;
use genz_collective::{AbortReason, GroupPlan, Health};
use genz_fabric::driver::Stats;
use genz_fabric::failures::Element;
use genz_fabric::switch::SwitchControl;
use genz_fabric::time::earliest;
use genz_fabric::topology::LinkId;
use genz_fabric::{NodeId, Span, Time};
use genz_wire::collective::Cause;

use crate::join::{self, JoinError, PendingJoin, Request};
use crate::monitor::{Monitor, Policy, Report};
use crate::planner::{Change, PlanError, Planner};
use crate::spec::GroupSpec;

/// Makes and dissolves a fabric's groups, and keeps them and its routes off the failures that nodes report.
pub struct Manager {
    planner: Planner,
    /// The endpoint of each rank of the fabric.
    placement: Vec<NodeId>,
    /// Gives the window and timers for a program's group of these members, with this timeout.
    tune: Box<dyn Fn(Vec<NodeId>, Span) -> GroupSpec + Send>,
    monitor: Monitor,
    /// What the switches and the endpoints were last told.
    health: Arc<Health>,
    /// The nodes whose channels have closed. Nobody waits for them, even before that takes effect on plans.
    dead: BTreeSet<NodeId>,
    /// Groups that not all members have asked for yet, oldest first.
    pending: Vec<PendingJoin>,
    /// Groups that all members have asked for, and that some node has yet to confirm.
    forming: BTreeMap<u32, PendingJoin>,
    /// For each group of programs, the members that have not released it.
    users: BTreeMap<u32, BTreeSet<NodeId>>,
    /// How many joins and leaves of a group id each node has yet to confirm.
    unconfirmed: BTreeMap<(u32, NodeId), u32>,
    /// The subgroups of each group, or of the last one with its id.
    subgroups: BTreeMap<u32, Vec<u32>>,
    /// The groups that are between two plans.
    suspended: BTreeMap<u32, Suspension>,
    /// The groups that have failed for some member, each with when to tell the rest.
    failing: BTreeMap<u32, (Time, AbortReason)>,
    /// The groups whose members have been told that they cannot go on.
    failed: BTreeSet<u32>,
    /// The failures that groups are recovering from, each with its time.
    causes: Vec<(Element, Time)>,
    /// Failures that came while some group was cut apart, and that it has yet to get around.
    postponed: Vec<(Element, Time)>,
    recoveries: Vec<Recovery>,
    outputs: VecDeque<(NodeId, Output)>,
}

/// A group whose members have been told to leave its tree.
struct Suspension {
    /// By rank, from those that have answered.
    progress: BTreeMap<u32, Progress>,
    deadline: Time,
}

/// A failure that the fabric's groups have gone on through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recovery {
    /// What failed.
    pub cause: Element,
    /// When it did or, for a link that kept its carrier, when it was first seen to deliver nothing.
    pub failed: Time,
    /// When every group had its new routes and plan.
    pub resumed: Time,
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
    /// Leave this group's tree, and answer with a [`Request::Progress`].
    Suspend(u32),
    /// This group cannot go on.
    Fail(u32, AbortReason),
    /// Tell your neighbours in this group of a recovery.
    Announce(u32, Cause),
    /// What has failed, and what the routes avoid.
    Health(Arc<Health>),
    /// The answer to the [`Request::Join`] with this ticket: the group's id, or why there is none.
    Answer(u64, Result<u32, JoinError>),
}

impl Manager {
    /// A manager with no groups, of a fabric on which everything works.
    pub fn new(
        planner: Planner,
        placement: Vec<NodeId>,
        policy: Policy,
        tune: impl Fn(Vec<NodeId>, Span) -> GroupSpec + Send + 'static,
    ) -> Self {
        Self {
            planner,
            placement,
            tune: Box::new(tune),
            monitor: Monitor::new(policy),
            health: Arc::default(),
            dead: BTreeSet::new(),
            pending: Vec::new(),
            forming: BTreeMap::new(),
            users: BTreeMap::new(),
            unconfirmed: BTreeMap::new(),
            subgroups: BTreeMap::new(),
            suspended: BTreeMap::new(),
            failing: BTreeMap::new(),
            failed: BTreeSet::new(),
            causes: Vec::new(),
            postponed: Vec::new(),
            recoveries: Vec::new(),
            outputs: VecDeque::new(),
        }
    }

    /// Makes a group. It can be used once none of its nodes is [`unconfirmed`](Self::unconfirmed).
    pub fn create(&mut self, spec: &GroupSpec) -> Result<Arc<GroupPlan>, PlanError> {
        let change = self.planner.create(spec)?;
        let join = |plan: &Arc<GroupPlan>, vertex| Output::Join(Arc::clone(plan), vertex);
        let plan = self.apply(change, join);
        plan.subgroups().for_each(|subgroup| self.tell(subgroup, subgroup.vertices().map(|(number, _)| number), join));
        self.subgroups.insert(plan.id, plan.subgroups().map(|subgroup| subgroup.id).collect());
        Ok(plan)
    }

    /// Dissolves a group, if it exists.
    pub fn dissolve(&mut self, group: u32) {
        self.users.remove(&group);
        self.suspended.remove(&group);
        self.failing.remove(&group);
        self.failed.remove(&group);
        if let Some(change) = self.planner.dissolve(group) {
            let plan = self.apply(change, |_, _| Output::Leave(group));
            plan.subgroups().for_each(|subgroup| self.dissolve(subgroup.id));
        }
    }

    /// Routes around all that has failed, and over all that has come back.
    pub fn reroute(&mut self, now: Time) {
        let failures = self.monitor.advance(now, Time::NEVER, self.planner.topology());
        self.handle_change(now, failures.unwrap_or_default(), true);
    }

    /// Takes a request from an endpoint.
    pub fn handle_request(&mut self, now: Time, node: NodeId, request: Request) {
        match request {
            Request::Join { ticket, key, timeout, ranks } => {
                if let Err(error) = self.join(now, (node, ticket), key, timeout, ranks) {
                    self.outputs.push_back((node, Output::Answer(ticket, Err(error))));
                }
            }
            Request::Withdraw { ticket } => self.pending.retain_mut(|join| {
                join.tickets.retain(|&asker, &mut held| (asker, held) != (node, ticket));
                !join.tickets.is_empty()
            }),
            Request::Release { group } => self.release(group, node),
            Request::Progress { group, epoch, progress } => self.handle_progress(now, node, (group, epoch), *progress),
            Request::Repair { group } if self.planner.group(group).is_some_and(|plan| plan.is_accelerated()) => {
                self.suspend(now, group);
            }
            Request::Repair { .. } => {}
            Request::Failed { group, reason } => self.handle_failure(now, group, reason),
        }
    }

    /// A node has joined or left a group.
    pub fn handle_confirmation(&mut self, node: NodeId, group: u32) {
        let key = (group, node);
        self.unconfirmed.entry(key).and_modify(|count| *count -= 1);
        self.unconfirmed.extract_if(key..=key, |_, count| *count == 0).for_each(drop);
        Vec::from_iter(self.forming.keys().copied()).into_iter().for_each(|group| self.grant_if_confirmed(group));
    }

    /// Switches have lost the carrier on these links, or have it again.
    pub fn handle_carrier(&mut self, now: Time, links: &[LinkId], is_up: bool) {
        for &link in links {
            self.monitor.report(
                now,
                now,
                if is_up { Report::Carrier(link) } else { Report::Failed(Element::Link(link)) },
            );
        }
        self.take_reports(now);
    }

    /// Says whether it is time to read the ports' counters, given that a node has been polling in vain.
    pub fn wants_counters(&self, now: Time) -> bool {
        now >= self.monitor.next_sweep
    }

    /// Takes the ports' counters, which show a link that has its carrier and delivers nothing.
    pub fn handle_counters(&mut self, now: Time, stats: &Stats) {
        // Without recovery there is no hurry: the link need only be known by the time that a node is given up.
        let wanted =
            self.groups().map(|plan| if plan.recover { plan.timers.poll } else { plan.timers.give_up / 16 }).min();
        let interval = wanted.unwrap_or_default().max(self.monitor.policy.sweep_interval);
        self.monitor.next_sweep = now + interval;
        self.monitor.sweep(now, self.planner.topology(), stats, interval);
        self.take_reports(now);
    }

    /// A node has stopped for good, with the accelerator inside it if it is a switch. Nobody waits for them any more.
    pub fn handle_unreachable(&mut self, now: Time, node: NodeId) {
        for node in [Some(node), self.planner.topology().accelerator_inside(node)].into_iter().flatten() {
            if self.dead.insert(node) {
                self.monitor.report(now, now, Report::Failed(Element::Node(node)));
                self.forget(node);
            }
        }
        self.take_reports(now);
    }

    fn forget(&mut self, node: NodeId) {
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

    /// Acts on the failures that are due, and fails the groups that have not formed in time, naming who was missing.
    pub fn handle_timeout(&mut self, now: Time) {
        self.take_reports(now);
        self.give_up_suspended(now);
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
        let joins = self.pending.iter().chain(self.forming.values()).map(|join| join.deadline);
        let groups =
            self.suspended.values().map(|group| group.deadline).chain(self.failing.values().map(|&(at, _)| at));
        earliest(joins.chain(groups).min(), self.monitor.deadline())
    }

    /// The groups that exist, subgroups among them, by id.
    pub fn groups(&self) -> impl Iterator<Item = &Arc<GroupPlan>> {
        self.planner.groups()
    }

    /// The endpoint of each rank of the fabric.
    pub fn placement(&self) -> &[NodeId] {
        &self.placement
    }

    /// The living nodes that have yet to confirm that they have joined or left a group.
    pub fn unconfirmed(&self, group: u32) -> impl Iterator<Item = NodeId> {
        let groups = self.subgroups.get(&group).into_iter().flatten().copied().chain([group]);
        groups
            .flat_map(|id| self.unconfirmed.range((id, NodeId(0))..=(id, NodeId(u32::MAX))))
            .map(|(&(_, node), _)| node)
    }

    /// Whether a node is known to have stopped.
    pub fn is_dead(&self, node: NodeId) -> bool {
        self.dead.contains(&node)
    }

    /// The ranks' endpoints that can still reach each other. If the fabric has split, the most numerous part.
    pub fn survivors(&self) -> BTreeSet<NodeId> {
        let (topology, failed) = (self.planner.topology(), self.monitor.failed());
        let (partitions, mut parts) = (failed.partitions(topology), BTreeMap::<_, Vec<_>>::new());
        for (rank, &node) in self.placement.iter().enumerate() {
            let own = BTreeSet::from_iter(failed.parts_of(topology, &partitions, node).map(|(part, _)| part));
            own.into_iter().for_each(|part| parts.entry(part).or_default().push(rank));
        }
        let largest = parts.into_values().min_by_key(|ranks| (std::cmp::Reverse(ranks.len()), ranks[0]));
        largest.into_iter().flatten().map(|rank| self.placement[rank]).collect()
    }

    /// The failures that groups have gone on through, oldest first.
    pub fn recoveries(&self) -> &[Recovery] {
        &self.recoveries
    }

    /// Takes one member's request, and makes the group if it was the last.
    fn join(
        &mut self,
        now: Time,
        asker: (NodeId, u64),
        key: u64,
        timeout: Span,
        ranks: Arc<[u32]>,
    ) -> Result<(), JoinError> {
        let is_same = |other: &PendingJoin| {
            let awaits = other.sorted_members.contains(&asker.0) && !other.tickets.contains_key(&asker.0);
            other.key == key && awaits && (Arc::ptr_eq(&other.asked, &ranks) || other.asked == ranks)
        };
        let index =
            self.pending.iter().position(is_same).filter(|_| timeout > Span::ZERO).unwrap_or(self.pending.len());
        if index == self.pending.len() {
            join::check(&self.placement, asker.0, &ranks, timeout)?;
            let members = Vec::from_iter(ranks.iter().map(|&rank| self.placement[rank as usize]));
            let (sorted_members, deadline, tickets) =
                (members.iter().copied().collect(), now + timeout, BTreeMap::new());
            let join = PendingJoin { key, asked: ranks, members, sorted_members, timeout, deadline, tickets };
            if let Some(dead) = join.ranks(|member| self.is_dead(member)) {
                return Err(JoinError::Dead(dead));
            }
            self.pending.push(join);
        }
        let join = &mut self.pending[index];
        join.tickets.extend([asker]);
        (join.timeout, join.deadline) = (join.timeout.min(timeout), join.deadline.min(now + timeout));
        if join.tickets.len() == join.members.len() {
            let join = self.pending.remove(index);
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
        self.configure(switches);
        self.tell(&plan, plan.vertices().map(|(number, _)| number), output);
        plan
    }

    fn configure(&mut self, switches: impl IntoIterator<Item = (NodeId, SwitchControl)>) {
        self.outputs.extend(switches.into_iter().map(|(switch, control)| (switch, Output::Configure(control))));
    }

    /// Has these vertices join or leave, and notes that they owe a confirmation.
    fn tell(
        &mut self,
        plan: &Arc<GroupPlan>,
        vertices: impl Iterator<Item = u32>,
        output: impl Fn(&Arc<GroupPlan>, u32) -> Output,
    ) {
        for (number, node) in vertices.map(|number| (number, plan.vertex(number).node)) {
            if !self.is_dead(node) {
                *self.unconfirmed.entry((plan.id, node)).or_default() += 1;
                self.outputs.push_back((node, output(plan, number)));
            }
        }
    }
}
