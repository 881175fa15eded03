//! A fabric that exists for one set of programs, with the faults of its scenario.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use genz_fabric::driver::{Driver, Stats};
use genz_fabric::topology::Topology;
use genz_fabric::{NodeId, Span, Time};
use genz_linux::Linux;
use genz_sim::Sim;
use tempfile::TempDir;

use super::desk::Letter;
use super::host::{self, Programs};
use super::registrar::Registrar;
use crate::assembly::{Mishaps, Notice, Station};
use crate::{Error, Result, Scenario, setup};

/// A driver with its registrar.
pub struct Stage<D> {
    pub driver: D,
    /// The endpoint of each rank.
    pub placement: Vec<NodeId>,
    registrar: Registrar,
    mishaps: Mishaps,
    origin: Time,
    /// When nodes and links fail, latest first.
    failures: Vec<Span>,
}

/// What [`Stage::step`] has for the programs.
pub enum News {
    Letter(NodeId, Letter),
    /// These are all the nodes that are dead by now.
    Dead(Vec<NodeId>),
}

/// A fabric on namespaces, to which processes of this user can attach.
pub struct Venue {
    stage: Stage<Linux<Station<Programs>>>,
    folder: TempDir,
}

impl Stage<Sim<Station<Programs>>> {
    pub fn simulate(scenario: &Scenario) -> Result<Self> {
        Self::new(scenario, None, |topology, make| Ok(Sim::new(topology, setup::driver_config(scenario), make)?))
    }
}

impl<D: Driver<Station<Programs>>> Stage<D> {
    fn new(
        scenario: &Scenario,
        sockets: Option<&Path>,
        start: impl FnOnce(Arc<Topology>, &dyn Fn(NodeId) -> Station<Programs>) -> Result<D>,
    ) -> Result<Self> {
        let topology = setup::topology(scenario)?;
        let (placement, mishaps) = (setup::placement(scenario, &topology)?, Mishaps::new(scenario, &topology)?);
        let make = |node| host::station(scenario, &topology, node, &placement, sockets);
        let mut driver = start(Arc::clone(&topology), &make)?;
        let origin = driver.now();
        mishaps.apply(&mut driver, origin)?;
        let cuts = scenario.faults.iter().filter(|fault| fault.down).map(|fault| fault.from);
        let mut failures: Vec<_> = mishaps.deaths().map(|(_, at)| at).chain(cuts).collect();
        failures.sort_by(|a, b| b.cmp(a));
        let registrar = Registrar::new(scenario, topology, placement.clone(), driver.window_limit());
        Ok(Self { driver, placement, registrar, mishaps, origin, failures })
    }

    /// Runs the fabric until there is news for a program, or gives `None` at `until`.
    pub fn step(&mut self, until: Time) -> Result<Option<News>> {
        loop {
            let failure = self.failures.last().map_or(Time::NEVER, |&at| self.origin + at);
            let stop = until.min(failure).min(self.registrar.deadline());
            match self.driver.next_event(stop)? {
                Some(genz_fabric::driver::Event::Node(node, notice)) => {
                    if let Some(Notice::Guest(host::Event::Letter(letter))) =
                        self.registrar.handle(&mut self.driver, node, notice)?
                    {
                        return Ok(Some(News::Letter(node, letter)));
                    }
                }
                Some(_) => {}
                None if stop == until => return Ok(None),
                None if stop == failure => {
                    let (nodes, links) = self.mishaps.failed(self.failures.pop().unwrap_or_default());
                    self.registrar.avoid(&mut self.driver, &nodes, &links)?;
                    return Ok(Some(News::Dead(nodes)));
                }
                None => self.registrar.expire(&mut self.driver)?,
            }
        }
    }
}

impl Venue {
    /// Starts the scenario's fabric.
    pub fn open(scenario: &Scenario) -> Result<Self> {
        // A socket's path holds 107 bytes, and LD_PRELOAD no path with a space or a colon.
        let is_plain = |text: &str| text.starts_with('/') && text.len() <= 64 && !text.contains([' ', ':']);
        let parent =
            Some(std::env::temp_dir()).filter(|path| path.to_str().is_some_and(is_plain)).unwrap_or("/tmp".into());
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("genz-").permissions(private).tempdir_in(&parent);
        let folder = folder.map_err(|cause| Error::run(format_args!("cannot make a folder for sockets: {cause}")))?;
        let stage = Stage::new(scenario, Some(folder.path()), |topology, make| {
            Ok(Linux::new(topology, setup::driver_config(scenario), setup::linux_options(scenario), make)?)
        })?;
        Ok(Self { stage, folder })
    }

    /// A private folder, which goes with the fabric.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Where each rank attaches.
    pub fn sockets(&self) -> Vec<PathBuf> {
        let topology = self.stage.driver.topology();
        self.stage.placement.iter().map(|&node| host::socket_path(self.folder(), topology.name(node))).collect()
    }

    /// Makes and dissolves groups until `is_over` says so. It is asked every 10 ms.
    pub fn serve(&mut self, mut is_over: impl FnMut() -> bool) -> Result<()> {
        while !is_over() {
            self.stage.step(self.stage.driver.now() + Span::from_ms(10))?;
        }
        Ok(())
    }

    /// Stops the fabric. Gives its counters, and how many collectives each rank was the last to enter.
    pub fn close(mut self) -> Result<(Stats, Vec<u64>)> {
        // The endpoints of programs that have just ended have yet to release their groups.
        let patience = self.stage.driver.now() + Span::from_ms(1_000);
        while self.stage.registrar.groups().next().is_some() && self.stage.driver.now() < patience {
            self.stage.step(self.stage.driver.now() + Span::from_ms(1))?;
        }
        Ok((self.stage.driver.finish()?, self.stage.registrar.last_counts().to_vec()))
    }
}
