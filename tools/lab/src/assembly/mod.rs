//! A running fabric and its manager, under either driver.

mod mishaps;
mod station;

use std::collections::{BTreeMap, BTreeSet};
use std::marker::PhantomData;
use std::sync::Arc;

use genz_collective::GroupPlan;
use genz_endpoint::Command;
use genz_fabric::driver::Driver;
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{NodeId, Time};
use genz_manager::{Change, GroupSpec, Manager, PlanError};

pub use self::mishaps::Mishaps;
pub use self::station::{Control, Guest, Inspection, Notice, Station, with_stamp};
use crate::{Error, Result};

/// The supervisor's side of a fabric. Its methods wait for the nodes, and what else the nodes say meanwhile is dropped.
pub(crate) struct Assembly<G, D> {
    pub driver: D,
    manager: Manager,
    /// When nodes die. Nobody waits for a node after that.
    deaths: BTreeMap<NodeId, Time>,
    guest: PhantomData<G>,
}

/// The manager of a scenario's groups. Nodes do not outlive it, so the epochs can always start from 1.
pub fn manager(topology: &Arc<Topology>, slots: Option<u32>) -> Manager {
    Manager::new(Arc::clone(topology), slots, 1)
}

impl<G: Guest, D: Driver<Station<G>>> Assembly<G, D> {
    pub fn new(driver: D, slots: Option<u32>) -> Self {
        Self { manager: manager(driver.topology(), slots), driver, deaths: BTreeMap::new(), guest: PhantomData }
    }

    /// Makes a group, and returns once every node of it has confirmed.
    pub fn create(&mut self, spec: &GroupSpec) -> Result<Arc<GroupPlan>> {
        let change = self.manager.create(spec).map_err(|error| match error {
            PlanError::Unreachable(_) => Error::run(error),
            _ => Error::input(error),
        })?;
        self.apply(change, |plan, vertex| match (vertex < plan.size(), Arc::clone(plan)) {
            (true, plan) => Control::Endpoint(Command::Join { plan, rank: vertex }),
            (false, plan) => Control::Accelerator(genz_accelerator::Control::Join { plan, vertex }),
        })
    }

    /// Dissolves every group, and keeps later ones off these failures.
    pub fn clear(&mut self, nodes: &[NodeId], links: &[LinkId]) -> Result<()> {
        for (switch, control) in self.manager.avoid(nodes, links) {
            self.driver.configure(switch, control)?;
        }
        for group in self.manager.groups().map(|plan| plan.id).collect::<Vec<_>>() {
            let Some(change) = self.manager.dissolve(group) else { continue };
            self.apply(change, |plan, vertex| match vertex < plan.size() {
                true => Control::Endpoint(Command::Leave { group }),
                false => Control::Accelerator(genz_accelerator::Control::Leave { group }),
            })?;
        }
        Ok(())
    }

    /// Starts the faults' clock at `origin`.
    pub fn suffer(&mut self, mishaps: &Mishaps, origin: Time) -> Result<()> {
        self.deaths.extend(mishaps.deaths().map(|(node, at)| (node, origin + at)));
        mishaps.apply(&mut self.driver, origin)
    }

    pub fn is_dead(&self, node: NodeId) -> bool {
        self.deaths.get(&node).is_some_and(|&at| at <= self.driver.now())
    }

    /// The state of every living endpoint and accelerator.
    pub fn inspect(&mut self) -> Result<BTreeMap<NodeId, Inspection>> {
        let topology = Arc::clone(self.driver.topology());
        let stations = topology.nodes().iter().filter(|&&node| topology.kind(node) != NodeKind::Switch);
        let mut found = BTreeMap::new();
        self.ask(stations.map(|&node| (node, Control::Inspect)), |node, notice| {
            let Notice::Inspected(inspection) = notice else { return Ok(false) };
            found.insert(node, *inspection);
            Ok(true)
        })?;
        Ok(found)
    }

    /// Tells each node something, and runs the fabric until `answered` has said of each that it is done.
    ///
    /// Gives the living nodes that never were, which happens only when the simulator has nothing left to do.
    pub fn ask(
        &mut self,
        questions: impl IntoIterator<Item = (NodeId, Control<G::Control>)>,
        mut answered: impl FnMut(NodeId, Notice<G::Event>) -> Result<bool>,
    ) -> Result<BTreeSet<NodeId>> {
        let mut waiting = BTreeSet::new();
        for (node, control) in questions {
            if self.driver.runs(node) && !self.is_dead(node) {
                self.driver.control(node, control)?;
                waiting.insert(node);
            }
        }
        while !waiting.is_empty() {
            let dying = self.deaths.iter().filter(|(node, _)| waiting.contains(node));
            let next_death = dying.map(|(&node, &at)| (at, node)).min();
            match (self.driver.next_event(next_death.map_or(Time::NEVER, |(at, _)| at))?, next_death) {
                (Some(genz_fabric::driver::Event::Node(node, notice)), _) => {
                    if answered(node, notice)? {
                        waiting.remove(&node);
                    }
                }
                (None, Some((_, node))) => drop(waiting.remove(&node)),
                (None, None) => break,
                _ => {}
            }
        }
        station::stamp_as_manager(self.driver.now());
        Ok(waiting)
    }

    /// Lets the fabric run until then.
    pub fn idle_until(&mut self, until: Time) -> Result<()> {
        while self.driver.next_event(until)?.is_some() {}
        Ok(())
    }

    fn apply(
        &mut self,
        Change { plan, switches }: Change,
        control: impl Fn(&Arc<GroupPlan>, u32) -> Control<G::Control>,
    ) -> Result<Arc<GroupPlan>> {
        for (switch, control) in switches {
            if !self.is_dead(switch) {
                self.driver.configure(switch, control)?;
            }
        }
        let controls = plan.vertices().map(|(number, vertex)| (vertex.node, control(&plan, number)));
        let silent = self.ask(controls, |_, notice| Ok(matches!(notice, Notice::Confirmed(id) if id == plan.id)))?;
        match silent.first() {
            Some(&node) => Err(Error::run(format_args!("{} did not confirm its group", plan.topology.name(node)))),
            None => Ok(plan),
        }
    }
}
