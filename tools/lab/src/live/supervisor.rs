//! What the supervisor of a named fabric knows and does. [`super::server`] brings it the requests.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;

use genz_collective::Vertex;
use genz_fabric::driver::{self, Driver, Faults};
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{NodeId, Span, Time};
use genz_linux::{LinkKind, Linux, interface_name};

use super::control::{GroupStatus, LinkStatus, NodeStatus, Place, State, Status, VERSION};
use super::{Claim, Share};
use crate::assembly::{Control, Inspection, Mishaps, Notice, Station};
use crate::ip::{self, Ip};
use crate::program::host::{self, Programs};
use crate::program::registrar::Registrar;
use crate::{Error, Result, Scenario, setup};

/// How long the supervisor waits for a node before it calls it silent.
const INSPECTION_TIME: Span = Span::from_ms(1_500);

/// A running fabric with a name. Dropping it ends the fabric and frees the name.
pub struct Supervisor {
    driver: Linux<Station<Programs>>,
    topology: Arc<Topology>,
    placement: Vec<NodeId>,
    registrar: Registrar,
    /// Nodes that have ended, and how if it was a crash.
    dead: BTreeMap<NodeId, Option<String>>,
    /// Deaths that the command line asked for and that are still to come, latest first.
    doomed: Vec<(Time, NodeId)>,
    mishaps: Mishaps,
    origin: Time,
    /// By link, the faults last set by request.
    faults: Vec<Option<Faults>>,
    capture: Option<PathBuf>,
    no_ip: Option<String>,
    inspections: BTreeMap<NodeId, Inspection>,
    /// Last, so that the name is free only when the nodes have gone.
    pub(super) claim: Claim,
}

impl Supervisor {
    /// Starts this machine's share of the scenario's fabric. Its workloads are not run.
    pub fn start(claim: Claim, scenario: &Scenario, share: &Share) -> Result<Self> {
        let topology = setup::topology(scenario)?;
        let (placement, mishaps) = (setup::placement(scenario, &topology)?, Mishaps::new(scenario, &topology)?);
        let options = share.options(scenario, &topology)?;
        let no_ip = genz_linux::probe(LinkKind::Tap).err().map(|error| error.to_string());
        let folder = claim.home.folder();
        let make = |node| {
            let has_ip = no_ip.is_none() && topology.kind(node) == NodeKind::Endpoint;
            host::station(scenario, &topology, node, &placement, Some(&folder))
                .with_ip(has_ip.then(|| Ip::tap(&topology, node)))
        };
        let mut driver = Linux::new(Arc::clone(&topology), setup::driver_config(scenario), options, make)?;
        driver.tolerate_silence(INSPECTION_TIME);
        let origin = driver.now();
        mishaps.apply(&mut driver, origin)?;
        let mut doomed: Vec<_> = mishaps.deaths().map(|(node, at)| (origin + at, node)).collect();
        doomed.sort_by(|a, b| b.cmp(a));
        Ok(Self {
            registrar: Registrar::new(scenario, Arc::clone(&topology), placement.clone(), driver.window_limit()),
            faults: vec![None; topology.links().len()],
            capture: scenario.capture.clone(),
            dead: BTreeMap::new(),
            inspections: BTreeMap::new(),
            driver,
            topology,
            placement,
            doomed,
            mishaps,
            origin,
            no_ip,
            claim,
        })
    }

    /// Does all that is waiting, and says how long it can be until it is called again.
    pub(super) fn catch_up(&mut self) -> Result<Span> {
        loop {
            while self.step(Time::ZERO)? {}
            let now = self.driver.now();
            let deadline = self.doomed.last().map_or(Time::NEVER, |&(at, _)| at).min(self.registrar.deadline());
            if deadline > now {
                return Ok(deadline - now);
            }
            while let Some((_, node)) = self.doomed.pop_if(|(at, _)| *at <= now) {
                self.bury(node, None)?;
            }
            self.registrar.expire(&mut self.driver)?;
        }
    }

    /// The fabric as it is now.
    pub fn status(&mut self) -> Result<Status> {
        self.inspect()?;
        let stats = self.driver.stats()?;
        let topology = &*self.topology;
        let names = |vertices: &[Vertex]| vertices.iter().map(|vertex| topology.name(vertex.node).to_owned()).collect();
        let groups = self.registrar.groups().map(|plan| GroupStatus {
            id: plan.id,
            epoch: plan.epoch,
            members: names(&plan.members),
            accelerators: names(&plan.accelerators),
        });
        let uptime = self.driver.now() - self.origin;
        let links = (0..).map(LinkId).zip(stats.links).filter(|&(link, _)| !topology.link(link).internal);
        let links = links.map(|(link, ends)| LinkStatus {
            name: topology.link_name(link),
            interface: interface_name(topology, link),
            faults: self.faults[link.0 as usize].unwrap_or_else(|| self.mishaps.in_force(Some(link), uptime)),
            ends,
        });
        Ok(Status {
            version: VERSION,
            name: self.claim.home.name().to_owned(),
            driver: self.driver.name().to_owned(),
            topology: topology.to_string(),
            pid: std::process::id(),
            uptime_ns: uptime.as_ns(),
            no_ip: self.no_ip.clone(),
            capture: self.capture.clone(),
            nodes: topology.nodes().iter().map(|&node| self.describe(node)).collect(),
            groups: groups.collect(),
            links: links.collect(),
        })
    }

    pub(super) fn locate(&self, name: &str) -> Result<Place> {
        let (node, pid) = self.living(name)?;
        let name = self.topology.name(node);
        let socket = self.placement.contains(&node).then(|| host::socket_path(&self.claim.home.folder(), name));
        Ok(Place { name: name.to_owned(), pid, socket })
    }

    pub(super) fn set_faults(&mut self, link: Option<&str>, faults: Faults) -> Result<()> {
        setup::chances([faults.loss, faults.duplicate, faults.reorder, faults.corrupt])?;
        let link = link.map(|name| setup::link(&self.topology, name)).transpose()?;
        self.driver.set_faults(link, faults, Time::ZERO)?;
        match link {
            Some(link) => self.faults[link.0 as usize] = Some(faults),
            None => self.faults.fill(Some(faults)),
        }
        // Nodes answer in order, so once they have given their counters the change is in force.
        Ok(self.driver.stats().map(drop)?)
    }

    pub(super) fn kill(&mut self, name: &str) -> Result<()> {
        let (node, _) = self.living(name)?;
        self.driver.kill(node, Time::ZERO)?;
        self.bury(node, None)?;
        Ok(self.driver.stats().map(drop)?)
    }

    /// Gives the path of the capture that it completed.
    pub(super) fn capture(&mut self, path: Option<PathBuf>) -> Result<Option<PathBuf>> {
        if path.is_none() && self.capture.is_none() {
            return Err(Error::input("no capture is in progress: `genz capture FILE` starts one"));
        }
        let outcome = self.driver.capture(path.as_deref());
        if outcome.is_err() && !self.driver.is_capturing() {
            self.capture = None;
        }
        outcome.map_err(Error::input)?;
        Ok(std::mem::replace(&mut self.capture, path))
    }

    /// Ends the fabric, and completes its capture.
    pub fn finish(mut self) -> Result<()> {
        Ok(self.driver.finish().map(drop)?)
    }

    /// Takes one piece of news, and says whether there was any by `until`.
    fn step(&mut self, until: Time) -> Result<bool> {
        match self.driver.next_event(until) {
            Ok(None) => return Ok(false),
            Ok(Some(driver::Event::Node(node, notice))) => {
                if let Some(Notice::Inspected(inspection)) = self.registrar.handle(&mut self.driver, node, notice)? {
                    self.inspections.insert(node, *inspection);
                }
            }
            Ok(Some(_)) => {}
            Err(driver::Error::Crashed { node, name, how }) => {
                tracing::error!("{name} crashed: {how}");
                self.bury(node, Some(how))?;
            }
            Err(other) => return Err(other.into()),
        }
        Ok(true)
    }

    /// Notes a node's end, and keeps routes and later groups off it.
    fn bury(&mut self, node: NodeId, crash: Option<String>) -> Result<()> {
        let inside = self.topology.ports(node).iter().filter(|port| self.topology.link(port.link).internal);
        let inside = inside.map(|port| port.peer).filter(|&peer| self.topology.kind(peer) == NodeKind::Accelerator);
        let nodes: Vec<_> = inside.chain([node]).collect();
        for &node in &nodes {
            self.dead.entry(node).or_insert(crash.clone());
        }
        self.registrar.avoid(&mut self.driver, &nodes, &[])
    }

    fn inspect(&mut self) -> Result<()> {
        self.inspections.clear();
        let stations = self.topology.nodes().iter().filter(|&&node| self.topology.kind(node) != NodeKind::Switch);
        let mut waiting: BTreeSet<_> = stations.copied().filter(|&node| self.driver.runs(node)).collect();
        waiting.iter().try_for_each(|&node| self.driver.control(node, Control::Inspect))?;
        let deadline = self.driver.now() + INSPECTION_TIME;
        while let Some(node) = waiting.first() {
            if self.inspections.contains_key(node) || self.dead.contains_key(node) {
                waiting.pop_first();
            } else if !self.step(deadline)? {
                break;
            }
        }
        Ok(())
    }

    fn describe(&self, node: NodeId) -> NodeStatus {
        let (kind, inspection) = (self.topology.kind(node), self.inspections.get(&node));
        let state = match self.dead.get(&node) {
            Some(Some(_)) => State::Crashed,
            Some(None) => State::Killed,
            None if !self.driver.runs(node) => State::Elsewhere,
            None if self.driver.is_silent(node) => State::Silent,
            None => State::Up,
        };
        NodeStatus {
            name: self.topology.name(node).to_owned(),
            kind,
            state,
            cause: self.dead.get(&node).cloned().flatten(),
            pid: self.driver.pid(node).filter(|_| !self.dead.contains_key(&node)),
            rank: self.placement.iter().position(|&placed| placed == node).map(|rank| rank as u32),
            ip: (kind == NodeKind::Endpoint && self.no_ip.is_none()).then(|| ip::address(node)),
            counters: inspection.map(|inspection| inspection.counters),
            waits: inspection.map(|inspection| inspection.waits.clone()).unwrap_or_default(),
        }
    }

    /// The node with this name and its process, if it runs here.
    fn living(&self, name: &str) -> Result<(NodeId, u32)> {
        let node = self.topology.require(name).map_err(Error::input)?;
        let why = match (self.dead.get(&node), self.driver.pid(node)) {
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
        self.driver.as_fd()
    }
}
