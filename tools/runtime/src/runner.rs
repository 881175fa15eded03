//! A running fabric: it carries the nodes' reports to the manager, and the manager's orders to the nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use genz_collective::GroupPlan;
use genz_endpoint::Command;
use genz_fabric::driver::{self, Driver};
use genz_fabric::topology::NodeKind;
use genz_fabric::{NodeId, Span, Time};
use genz_manager::{GroupSpec, Manager, Output, PlanError, Planner, Request};
use genz_scenario::{Error, Result, Scenario};
use serde::{Deserialize, Serialize};

use crate::node::{Control, Event, Host, Inspection, NodeRuntime};
use crate::{process, setup};

/// How often a wait on namespaces is checked for being in vain.
const LOOK_INTERVAL: Span = Span::from_ms(100);

/// Either driver, with the fabric's manager. Scenarios, `launch`, `genz up` and `genz mpirun` all run on one.
pub struct Runner<H, D> {
    /// What runs the nodes.
    pub driver: D,
    /// What is asked of it reaches the nodes at the next [`Runner::step`].
    pub manager: Manager,
    /// What became of each node that crashed or was given up, where the fabric is to outlive that. With `None`, a
    /// crash is an error.
    pub casualties: Option<BTreeMap<NodeId, String>>,
    /// How long to wait for processes that have been stopped, once nothing else is waited for. `None` is for ever.
    pub patience: Option<Span>,
    /// In the simulator, the time at which to give up waiting for anything.
    pub horizon: Option<Time>,
    /// Is called at each step.
    pub progress: Option<driver::Progress>,
    /// Since when each such process has been seen to be stopped, and when to look again.
    stopped: (BTreeMap<NodeId, Time>, Time),
    /// Whether every node runs here. Otherwise the manager does not know enough to act on silence.
    is_whole: bool,
    host: PhantomData<H>,
}

/// A failure that the fabric's groups went on through.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Recovery {
    /// The node or the link that failed: `s4`, or `s0-s4`.
    pub cause: String,
    /// When it did. For a link that stayed up, this is when it was first seen to deliver nothing.
    pub failed_ns: u64,
    /// When every group had its new routes and plan.
    pub resumed_ns: u64,
}

impl Recovery {
    #[doc(hidden)]
    pub fn new(cause: String, failed_ns: u64, resumed_ns: u64) -> Self {
        Self { cause, failed_ns, resumed_ns }
    }
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [failed, outage] = [self.failed_ns, self.resumed_ns - self.failed_ns].map(Span::from_ns);
        write!(f, "{} failed at {failed}, and the collectives went on {outage} later", self.cause)
    }
}

impl<H: Host, D: Driver<NodeRuntime<H>>> Runner<H, D> {
    /// Gives a fabric its manager. `placement` is the endpoint of each rank. For `reroutes`, see the manager's policy.
    pub fn new(driver: D, scenario: &Scenario, placement: Vec<NodeId>, reroutes: bool) -> Result<Self> {
        let (scenario, topology, limit) = (scenario.clone(), Arc::clone(driver.topology()), driver.window_limit());
        let is_whole = topology.nodes().iter().all(|&node| driver.runs(node));
        let why = "--recover needs one manager for the whole fabric, and some of these nodes run elsewhere";
        Error::refuse_first([(scenario.recover && !is_whole, why)])?;
        let (planner, policy) = (
            Planner::new(Arc::clone(&topology), scenario.slots).scrambled(scenario.scramble),
            setup::policy(&scenario, reroutes),
        );
        let tune = move |members, timeout| setup::group_spec(&scenario, &topology, members, timeout, limit);
        let (manager, (casualties, patience, stopped, host)) =
            (Manager::new(planner, placement, policy, tune), Default::default());
        Ok(Self { driver, manager, casualties, patience, horizon: None, progress: None, stopped, is_whole, host })
    }

    /// Runs the fabric until a node reports something, which the manager has then seen, or gives `None` at `until`.
    pub fn step(&mut self, until: Time) -> Result<Option<driver::Event<Event<H::Event>>>> {
        loop {
            self.flush()?;
            let stop = self.manager.poll_deadline().map_or(until, |deadline| deadline.min(until));
            let event = match self.driver.next_event(stop) {
                Err(driver::Error::Crashed { node, how, .. }) if self.casualties.is_some() => {
                    Some(self.lose(node, &format!("crashed: {how}")))
                }
                event => event?,
            };
            let now = self.driver.now();
            process::stamp(now, None);
            self.progress.iter().for_each(|progress| progress(now));
            match event {
                Some(driver::Event::Node(
                    _,
                    Event::Request(Request::Repair { .. } | Request::Failed { .. }) | Event::Polling,
                )) if !self.is_whole => {
                    continue;
                }
                Some(driver::Event::Node(node, Event::Request(request))) => {
                    self.manager.handle_request(now, node, request);
                    continue;
                }
                Some(driver::Event::Node(_, Event::Polling)) => {
                    if self.manager.wants_counters(now) {
                        self.manager.handle_counters(now, &self.driver.sample_stats()?);
                    }
                    continue;
                }
                Some(driver::Event::Node(node, Event::Confirmed(id))) => self.manager.handle_confirmation(node, id),
                Some(driver::Event::Node(_, Event::Refused(why))) => return Err(Error::Input(why)),
                Some(driver::Event::Node(_, Event::Broken(why))) => return Err(Error::Run(why)),
                Some(driver::Event::Node(..)) => {}
                Some(driver::Event::LinksDown(ref links)) => self.manager.handle_carrier(now, links, false),
                Some(driver::Event::LinksUp(ref links)) => self.manager.handle_carrier(now, links, true),
                Some(driver::Event::Unreachable(node)) => self.manager.handle_unreachable(now, node),
                None => self.manager.handle_timeout(now),
            }
            if event.is_some() || stop == until {
                self.flush()?;
                process::stamp(now, None);
                return Ok(event);
            }
        }
    }

    /// The recoveries so far, with their times counted from `origin`.
    pub fn recoveries(&self, origin: Time) -> Vec<Recovery> {
        let named = |&genz_manager::Recovery { cause, failed, resumed }| {
            let [failed_ns, resumed_ns] = [failed, resumed].map(|at| (at - origin).as_ns());
            Recovery { cause: cause.name(self.driver.topology()), failed_ns, resumed_ns }
        };
        self.manager.recoveries().iter().map(named).collect()
    }

    /// Lets the fabric run until then.
    pub fn run_until(&mut self, until: Time) -> Result<()> {
        while self.step(until)?.is_some() {}
        Ok(())
    }

    /// Makes a group, and returns once its nodes have confirmed it.
    pub fn create(&mut self, spec: &GroupSpec) -> Result<Arc<GroupPlan>> {
        let plan = self.manager.create(spec).map_err(|error| match error {
            PlanError::Unreachable(_) => Error::run(error),
            _ => Error::input(error),
        })?;
        self.await_confirmation(plan.id).map(|()| plan)
    }

    /// Routes around the failures so far, and dissolves every group.
    pub fn clear(&mut self) -> Result<()> {
        self.manager.reroute(self.driver.now());
        for group in Vec::from_iter(self.manager.groups().filter(|plan| !plan.is_subgroup).map(|plan| plan.id)) {
            self.manager.dissolve(group);
            self.await_confirmation(group)?;
        }
        Ok(())
    }

    /// The state of every living endpoint and accelerator that answers by `until`.
    pub fn inspect(&mut self, until: Time) -> Result<BTreeMap<NodeId, Inspection>> {
        let topology = Arc::clone(self.driver.topology());
        let nodes = topology.nodes().iter().filter(|&&node| topology.kind(node) != NodeKind::Switch);
        let mut found = BTreeMap::new();
        self.ask(
            nodes.map(|&node| (node, Control::Inspect)),
            |now, _| now >= until,
            |node, event| {
                let Event::Inspected(inspection) = event else { return Ok(false) };
                found.insert(node, *inspection);
                Ok(true)
            },
        )?;
        Ok(found)
    }

    /// Tells each node something, and runs the fabric until `is_done` has said so of each one's answers.
    ///
    /// Gives the living nodes that were not done when the simulator had nothing left to do, or when `is_over` said so of
    /// the time and the casualties.
    pub fn ask(
        &mut self,
        questions: impl IntoIterator<Item = (NodeId, Control<H::Control>)>,
        is_over: impl Fn(Time, &BTreeMap<NodeId, String>) -> bool,
        mut is_done: impl FnMut(NodeId, Event<H::Event>) -> Result<bool>,
    ) -> Result<BTreeSet<NodeId>> {
        let mut waiting = BTreeSet::new();
        for (node, control) in questions {
            if self.driver.runs(node) && !self.manager.is_dead(node) {
                self.driver.control(node, control)?;
                waiting.insert(node);
            }
        }
        while !waiting.is_empty() {
            match self.step_for(&waiting, &is_over)? {
                Some(driver::Event::Node(node, event)) => _ = is_done(node, event)? && waiting.remove(&node),
                Some(driver::Event::Unreachable(_)) => waiting.retain(|&node| !self.manager.is_dead(node)),
                Some(_) => {}
                None => break,
            }
        }
        Ok(waiting)
    }

    /// Nodes on other machines are not waited for: each machine's manager comes to the same plans.
    fn await_confirmation(&mut self, group: u32) -> Result<()> {
        loop {
            self.flush()?;
            let waiting =
                BTreeSet::from_iter(self.manager.unconfirmed(group).filter(|&node| self.driver.runs(node)).take(1));
            let Some(&node) = waiting.first() else { return Ok(()) };
            if self.step_for(&waiting, |_, _| false)?.is_none() {
                let name = self.driver.topology().name(node);
                return Err(Error::run(format_args!("{name} did not confirm its group")));
            }
        }
    }

    /// [`Self::step`] while these nodes are waited for. On namespaces it looks up now and then, to see if it is in vain.
    fn step_for(
        &mut self,
        waiting: &BTreeSet<NodeId>,
        is_over: impl Fn(Time, &BTreeMap<NodeId, String>) -> bool,
    ) -> Result<Option<driver::Event<Event<H::Event>>>> {
        if self.driver.name() == "sim" {
            if is_over(self.driver.now(), &BTreeMap::new()) {
                return Ok(None);
            }
            let event = self.step(self.horizon.unwrap_or(Time::NEVER))?;
            return if event.is_none() && self.horizon.is_some() {
                Err(Error::run("the run was given up"))
            } else {
                Ok(event)
            };
        }
        loop {
            let (now, (since, next_look)) = (self.driver.now(), &mut self.stopped);
            if is_over(now, self.casualties.as_ref().unwrap_or(&BTreeMap::new())) {
                return Ok(None);
            } else if now >= *next_look {
                *next_look = now + LOOK_INTERVAL + Span::from_ms(waiting.len() as u64);
                let stopped = waiting.iter().filter(|&&node| self.driver.is_stopped(node));
                *since = stopped.map(|node| (*node, since.get(node).copied().unwrap_or(now))).collect();
                let is_overdue =
                    |node| since.get(node).zip(self.patience).is_some_and(|(&at, patience)| now - at >= patience);
                if let Some(&node) = waiting.first().filter(|_| waiting.iter().all(is_overdue)) {
                    *next_look = now;
                    let node = self.driver.topology().switch_around(node).unwrap_or(node);
                    let event = self.lose(node, "was stopped, as by SIGSTOP, and given up");
                    self.manager.handle_unreachable(now, node);
                    return Ok(Some(event));
                }
            }
            if let Some(event) = self.step(self.stopped.1.min(now + LOOK_INTERVAL))? {
                return Ok(Some(event));
            }
        }
    }

    /// Notes what became of a node, unless it was dead already.
    fn lose<E>(&mut self, node: NodeId, what: &str) -> driver::Event<E> {
        tracing::error!("{} {what}", self.driver.topology().name(node));
        if let Some(casualties) = self.casualties.as_mut().filter(|_| !self.manager.is_dead(node)) {
            casualties.insert(node, what.to_owned());
        }
        driver::Event::Unreachable(node)
    }

    fn command(&mut self, node: NodeId, command: Command) -> driver::Result<()> {
        self.driver.control(node, Control::Endpoint(command))
    }

    fn flush(&mut self) -> Result<()> {
        while let Some((node, output)) = self.manager.poll_output() {
            match output {
                Output::Configure(control) => self.driver.configure(node, control),
                Output::Join(plan, vertex) => self.driver.control(node, Control::Join(plan, vertex)),
                Output::Leave(group) => self.driver.control(node, Control::Leave(group)),
                Output::Suspend(group) => self.command(node, Command::Suspend { group }),
                Output::Fail(group, reason) => self.command(node, Command::Fail { group, reason }),
                Output::Announce(group, cause) => self.command(node, Command::Announce { group, cause }),
                Output::Health(health) => self.command(node, Command::Health(health)),
                Output::Answer(ticket, result) => self.driver.control(node, Control::Answer(ticket, result)),
            }?;
        }
        Ok(())
    }
}
