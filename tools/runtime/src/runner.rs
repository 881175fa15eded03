//! A running fabric: it carries the nodes' reports to the manager, and the manager's orders to the nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::marker::PhantomData;
use std::sync::Arc;

use genz_collective::GroupPlan;
use genz_fabric::driver::{self, Driver};
use genz_fabric::topology::NodeKind;
use genz_fabric::{NodeId, Time};
use genz_manager::{GroupSpec, Manager, Output, PlanError, Planner, Reroute};
use genz_scenario::{Error, Result, Scenario};

use crate::node::{Control, Event, Host, Inspection, NodeRuntime};
use crate::{process, setup};

/// Either driver, with the fabric's manager. Scenarios, `launch`, `genz up` and `genz mpirun` all run on one.
pub struct Runner<H, D> {
    /// What runs the nodes.
    pub driver: D,
    /// What is asked of it reaches the nodes at the next [`Runner::step`].
    pub manager: Manager,
    /// How each node that crashed did so, where the fabric is to outlive a crash. With `None`, a crash is an error.
    pub crashes: Option<BTreeMap<NodeId, String>>,
    host: PhantomData<H>,
}

impl<H: Host, D: Driver<NodeRuntime<H>>> Runner<H, D> {
    /// Gives a fabric its manager. `placement` is the endpoint of each rank.
    pub fn new(driver: D, scenario: &Scenario, placement: Vec<NodeId>, reroute: Reroute) -> Self {
        let (scenario, topology, limit) = (scenario.clone(), Arc::clone(driver.topology()), driver.window_limit());
        let planner = Planner::new(Arc::clone(&topology), scenario.slots);
        let tune = move |members, timeout| setup::group_spec(&scenario, &topology, members, timeout, limit);
        Self { driver, manager: Manager::new(planner, placement, reroute, tune), crashes: None, host: PhantomData }
    }

    /// Runs the fabric until a node reports something, which the manager has then seen, or gives `None` at `until`.
    pub fn step(&mut self, until: Time) -> Result<Option<driver::Event<Event<H::Event>>>> {
        loop {
            self.flush()?;
            let stop = self.manager.poll_deadline().map_or(until, |deadline| deadline.min(until));
            let event = match (self.driver.next_event(stop), &mut self.crashes) {
                (Err(driver::Error::Crashed { node, name, how }), Some(crashes)) => {
                    tracing::error!("{name} crashed: {how}");
                    let topology = self.driver.topology();
                    for node in [Some(node), topology.accelerator_inside(node)].into_iter().flatten() {
                        crashes.extend((!self.manager.is_dead(node)).then(|| (node, how.clone())));
                        self.manager.handle_unreachable(node);
                    }
                    Some(driver::Event::Unreachable(node))
                }
                (event, _) => event?,
            };
            match event {
                Some(driver::Event::Node(node, Event::Request(request))) => {
                    self.manager.handle_request(self.driver.now(), node, request);
                    continue;
                }
                Some(driver::Event::Node(node, Event::Confirmed(id))) => self.manager.handle_confirmation(node, id),
                Some(driver::Event::Node(..)) => {}
                Some(driver::Event::LinksDown(ref links)) => self.manager.handle_carrier(links, false),
                Some(driver::Event::LinksUp(ref links)) => self.manager.handle_carrier(links, true),
                Some(driver::Event::Unreachable(node)) => self.manager.handle_unreachable(node),
                None => self.manager.handle_timeout(self.driver.now()),
            }
            if event.is_some() || stop == until {
                self.flush()?;
                process::stamp(self.driver.now(), None);
                return Ok(event);
            }
        }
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
        self.manager.reroute();
        for group in Vec::from_iter(self.manager.groups().map(|plan| plan.id)) {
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
        self.ask(nodes.map(|&node| (node, Control::Inspect)), until, |node, event| {
            let Event::Inspected(inspection) = event else { return Ok(false) };
            found.insert(node, *inspection);
            Ok(true)
        })?;
        Ok(found)
    }

    /// Tells each node something, and runs the fabric until `is_done` has said so of each one's answers.
    ///
    /// Gives the living nodes that were not done by `until`, or when the simulator had nothing left to do.
    pub fn ask(
        &mut self,
        questions: impl IntoIterator<Item = (NodeId, Control<H::Control>)>,
        until: Time,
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
            match self.step(until)? {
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
            let Some(node) = self.manager.unconfirmed(group).find(|&node| self.driver.runs(node)) else {
                return Ok(());
            };
            if self.step(Time::NEVER)?.is_none() {
                return Err(Error::run(format_args!(
                    "{} did not confirm its group",
                    self.driver.topology().name(node)
                )));
            }
        }
    }

    fn flush(&mut self) -> Result<()> {
        while let Some((node, output)) = self.manager.poll_output() {
            match output {
                Output::Configure(control) => self.driver.configure(node, control),
                Output::Join(plan, vertex) => self.driver.control(node, Control::Join(plan, vertex)),
                Output::Leave(group) => self.driver.control(node, Control::Leave(group)),
                Output::Answer(ticket, result) => self.driver.control(node, Control::Answer(ticket, result)),
            }?;
        }
        Ok(())
    }
}
