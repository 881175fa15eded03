//! What the supervisor of a named fabric knows and does. [`super::server`] brings it the requests.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;

use genz_collective::Vertex;
use genz_fabric::driver::{Driver, Faults};
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{NodeId, Span, Time};
use genz_linux::{LinkKind, Linux, interface_name};
use genz_scenario::{Error, Result, Scenario};

use super::NameLock;
use super::control::{GroupStatus, LinkStatus, Location, NodeStatus, State, Status, VERSION};
use crate::attach::{AttachHost, socket_path};
use crate::ip::{self, Ip};
use crate::node::{Inspection, NodeRuntime};
use crate::{FaultSchedule, Partition, Runner, setup};

/// How long the supervisor waits for a node before it calls it silent.
const INSPECTION_TIME: Span = Span::from_ms(1_500);

/// A running fabric with a name. Dropping it ends the fabric and frees the name.
pub struct Supervisor {
    runner: Runner<AttachHost, Linux<NodeRuntime<AttachHost>>>,
    topology: Arc<Topology>,
    /// The faults that the command line asked for, which only `status` reads.
    schedule: FaultSchedule,
    origin: Time,
    /// By link, the faults last set by request.
    faults: Vec<Option<Faults>>,
    capture: Option<PathBuf>,
    no_ip: Option<String>,
    /// Last, so that the name is free only when the nodes have gone.
    pub(super) lock: NameLock,
}

impl Supervisor {
    /// Starts this machine's partition of the scenario's fabric. Its workloads are not run.
    pub fn start(lock: NameLock, scenario: &Scenario, partition: &Partition) -> Result<Self> {
        let topology = setup::topology(scenario)?;
        let (placement, schedule) = (setup::placement(scenario, &topology)?, FaultSchedule::new(scenario, &topology)?);
        let options = partition.options(scenario, &topology)?;
        let no_ip = genz_linux::probe(LinkKind::Tap).err().map(|error| error.to_string());
        let folder = lock.dir.folder();
        let make = |node| {
            let has_ip = no_ip.is_none() && topology.kind(node) == NodeKind::Endpoint;
            NodeRuntime::new(scenario, &topology, node, AttachHost::new(&topology, node, &placement, Some(&folder)))
                .with_ip(has_ip.then(|| Ip::tap(&topology, node)))
        };
        let mut driver = setup::linux(scenario, &topology, options, make)?;
        driver.tolerate_silence(INSPECTION_TIME);
        let origin = driver.now();
        schedule.apply(&mut driver, origin)?;
        let mut runner = Runner::new(driver, scenario, placement, true)?;
        runner.casualties = Some(BTreeMap::new());
        Ok(Self {
            faults: vec![None; topology.links().len()],
            capture: scenario.capture.clone(),
            runner,
            topology,
            schedule,
            origin,
            no_ip,
            lock,
        })
    }

    /// Does all that is waiting, and says how long it can be until it is called again.
    pub(super) fn catch_up(&mut self) -> Result<Span> {
        self.runner.run_until(self.runner.driver.now())?;
        Ok(self.runner.manager.poll_deadline().unwrap_or(Time::NEVER) - self.runner.driver.now())
    }

    /// The fabric as it is now.
    pub fn status(&mut self) -> Result<Status> {
        let inspections = self.runner.inspect(self.runner.driver.now() + INSPECTION_TIME)?;
        let stats = self.runner.driver.stats()?;
        let topology = &*self.topology;
        let names = |vertices: &[Vertex]| vertices.iter().map(|vertex| topology.name(vertex.node).to_owned()).collect();
        let groups = self.runner.manager.groups().map(|plan| GroupStatus {
            id: plan.id,
            epoch: plan.epoch,
            members: names(&plan.members),
            accelerators: names(&plan.accelerators),
        });
        let uptime = self.runner.driver.now() - self.origin;
        let links = (0..).map(LinkId).zip(stats.links).filter(|&(link, _)| !topology.link(link).internal);
        let links = links.map(|(link, ends)| LinkStatus {
            name: topology.link_name(link),
            interface: interface_name(topology, link),
            faults: self.faults[link.0 as usize].unwrap_or_else(|| self.schedule.in_force(Some(link), uptime)),
            ends,
        });
        Ok(Status {
            version: VERSION,
            name: self.lock.dir.name().to_owned(),
            driver: self.runner.driver.name().to_owned(),
            topology: topology.to_string(),
            pid: std::process::id(),
            uptime_ns: uptime.as_ns(),
            no_ip: self.no_ip.clone(),
            capture: self.capture.clone(),
            nodes: topology.nodes().iter().map(|&node| self.describe(node, inspections.get(&node))).collect(),
            groups: groups.collect(),
            links: links.collect(),
            recoveries: self.runner.recoveries(self.origin),
        })
    }

    pub(super) fn locate(&self, name: &str) -> Result<Location> {
        let (node, pid) = self.living(name)?;
        let name = self.topology.name(node);
        let socket =
            self.runner.manager.placement().contains(&node).then(|| socket_path(&self.lock.dir.folder(), name));
        Ok(Location { name: name.to_owned(), pid, socket })
    }

    pub(super) fn set_faults(&mut self, link: Option<&str>, faults: Faults) -> Result<()> {
        setup::chances([faults.loss, faults.duplicate, faults.reorder, faults.corrupt])?;
        let link = link.map(|name| setup::link(&self.topology, name)).transpose()?;
        self.runner.driver.set_faults(link, faults, Time::ZERO)?;
        match link {
            Some(link) => self.faults[link.0 as usize] = Some(faults),
            None => self.faults.fill(Some(faults)),
        }
        // Nodes answer in order, so once they have given their counters the change is in force.
        Ok(self.runner.driver.stats().map(drop)?)
    }

    pub(super) fn kill(&mut self, name: &str) -> Result<()> {
        let (node, _) = self.living(name)?;
        self.runner.driver.kill(node, Time::ZERO)?;
        Ok(self.runner.driver.stats().map(drop)?)
    }

    /// Gives the path of the capture that it completed.
    pub(super) fn capture(&mut self, path: Option<PathBuf>) -> Result<Option<PathBuf>> {
        if path.is_none() && self.capture.is_none() {
            return Err(Error::input("no capture is in progress: `genz capture FILE` starts one"));
        }
        let outcome = self.runner.driver.capture(path.as_deref());
        if outcome.is_err() && !self.runner.driver.is_capturing() {
            self.capture = None;
        }
        outcome.map_err(Error::input)?;
        Ok(std::mem::replace(&mut self.capture, path))
    }

    /// Ends the fabric, and completes its capture.
    pub fn finish(mut self) -> Result<()> {
        Ok(self.runner.driver.finish().map(drop)?)
    }

    fn describe(&self, node: NodeId, inspection: Option<&Inspection>) -> NodeStatus {
        let (kind, end) = (self.topology.kind(node), self.end_of(node));
        let state = match end {
            Some(Some(_)) => State::Crashed,
            Some(None) => State::Killed,
            None if !self.runner.driver.runs(node) => State::Elsewhere,
            None if self.runner.driver.is_silent(node) => State::Silent,
            None => State::Up,
        };
        NodeStatus {
            name: self.topology.name(node).to_owned(),
            kind,
            state,
            cause: end.flatten().map(str::to_owned),
            pid: self.runner.driver.pid(node).filter(|_| end.is_none()),
            rank: self.runner.manager.placement().iter().position(|&placed| placed == node).map(|rank| rank as u32),
            ip: (kind == NodeKind::Endpoint && self.no_ip.is_none()).then(|| ip::address(node)),
            counters: inspection.map(|inspection| inspection.counters),
            waits: inspection.map(|inspection| inspection.waits.clone()).unwrap_or_default(),
        }
    }

    /// Whether a node has ended, and how if it crashed.
    fn end_of(&self, node: NodeId) -> Option<Option<&str>> {
        let how = |node| self.runner.casualties.as_ref()?.get(&node)?.strip_prefix("crashed: ");
        let switch = self.topology.switch_around(node);
        self.runner.manager.is_dead(node).then(|| how(node).or_else(|| how(switch?)))
    }

    /// The node with this name and its process, if it runs here.
    fn living(&self, name: &str) -> Result<(NodeId, u32)> {
        let node = self.topology.require(name).map_err(Error::input)?;
        let why = match (self.end_of(node), self.runner.driver.pid(node)) {
            (None, Some(pid)) => return Ok((node, pid)),
            (Some(Some(how)), _) => format!("has crashed: {how}"),
            (Some(None), _) => "has been killed".to_owned(),
            (None, None) => "does not run on this machine".to_owned(),
        };
        Err(Error::input(format_args!("{} {why}", self.topology.name(node))))
    }
}

/// Readable when there is something to catch up with.
impl AsFd for Supervisor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.runner.driver.as_fd()
    }
}
