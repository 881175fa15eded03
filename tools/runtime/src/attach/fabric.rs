//! A fabric that exists for one set of programs, with the faults of its scenario.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use genz_fabric::driver::{self, Driver, Stats};
use genz_fabric::topology::Topology;
use genz_fabric::{NodeId, Span, Time};
use genz_linux::Linux;
use genz_scenario::{Result, Scenario};

use super::folder::JobFolder;
use super::host::{AttachHost, socket_path};
use super::machines::Machines;
use super::sessions::AttachEvent;
use super::stragglers::Stragglers;
use crate::node::{Event, NodeRuntime};
use crate::{FaultSchedule, Recovery, Runner, setup};

/// A fabric on namespaces, to which processes of this user can attach.
pub struct JobFabric {
    runner: Runner<AttachHost, Linux<NodeRuntime<AttachHost>>>,
    stragglers: Stragglers,
    folder: JobFolder,
}

/// Starts a fabric for programs on the driver that `drive` makes. Given a folder, its endpoints listen there.
pub fn start<D: Driver<NodeRuntime<AttachHost>>>(
    scenario: &Scenario,
    sockets: Option<&Path>,
    drive: impl FnOnce(&Arc<Topology>, &dyn Fn(NodeId) -> NodeRuntime<AttachHost>) -> Result<D>,
) -> Result<Runner<AttachHost, D>> {
    let topology = setup::topology(scenario)?;
    let (placement, faults) = (setup::placement(scenario, &topology)?, FaultSchedule::new(scenario, &topology)?);
    let host = |node| AttachHost::new(&topology, node, &placement, sockets);
    let mut driver = drive(&topology, &|node| NodeRuntime::new(scenario, &topology, node, host(node)))?;
    let origin = driver.now();
    faults.apply(&mut driver, origin)?;
    let mut runner = Runner::new(driver, scenario, placement, true)?;
    runner.casualties = scenario.recover.then(BTreeMap::new);
    Ok(runner)
}

impl JobFabric {
    /// Starts the scenario's fabric.
    pub fn open(scenario: &Scenario) -> Result<Self> {
        let folder = JobFolder::create()?;
        let runner = start(scenario, Some(folder.path()), |topology, make| {
            setup::linux(scenario, topology, setup::linux_options(scenario), make)
        })?;
        Ok(Self { runner, stragglers: Stragglers::default(), folder })
    }

    /// Starts it on the machines where its ranks turn out to be, unless `is_over` says that they will not come.
    pub fn across(scenario: &Scenario, machines: &mut Machines, is_over: impl FnMut() -> bool) -> Result<Self> {
        let runner = start(scenario, None, |topology, _| machines.start_nodes(scenario, topology, is_over))?;
        Ok(Self { runner, stragglers: Stragglers::default(), folder: JobFolder::create()? })
    }

    /// A private folder, which goes with the fabric.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Where each rank attaches.
    pub fn sockets(&self) -> Vec<PathBuf> {
        let topology = self.runner.driver.topology();
        self.runner.manager.placement().iter().map(|&node| socket_path(self.folder(), topology.name(node))).collect()
    }

    /// Makes and dissolves groups until `is_over` says so. It is asked at least every 10 ms.
    pub fn serve(&mut self, mut is_over: impl FnMut() -> bool) -> Result<()> {
        while !is_over() {
            self.step(Span::from_ms(10))?;
        }
        Ok(())
    }

    /// The failures that its groups have gone on through.
    pub fn recoveries(&self) -> Vec<Recovery> {
        self.runner.recoveries(Time::ZERO)
    }

    /// Stops the fabric. Gives its counters, and how many collectives each rank was the last to enter.
    pub fn close(&mut self) -> Result<(Stats, Vec<u64>)> {
        // The endpoints of programs that have just ended have yet to release their groups.
        let deadline = self.runner.driver.now() + Span::from_ms(1_000);
        while self.runner.manager.groups().next().is_some() && self.runner.driver.now() < deadline {
            self.step(Span::from_ms(1))?;
        }
        Ok((self.runner.driver.finish()?, std::mem::take(&mut self.stragglers).finish(self.runner.manager.placement())))
    }

    fn step(&mut self, longest: Span) -> Result<()> {
        if let Some(driver::Event::Node(node, Event::Host(event))) =
            self.runner.step(self.runner.driver.now() + longest)?
            && let AttachEvent::Entered { group, times, is_last } = event
            && let Some(plan) = self.runner.manager.groups().find(|plan| plan.id == group)
        {
            self.stragglers.add(plan, node, &times, is_last);
        }
        Ok(())
    }
}
