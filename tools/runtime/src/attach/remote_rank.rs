//! A rank's side of a job that spans machines. [`super::machines`] describes the exchange.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use genz_linux::{Clock, Options, RemotePart, Uplink};
use genz_scenario::{Driver, Error, Result, Scenario};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;

use super::AttachHost;
use super::connection::Connection;
use super::folder::JobFolder;
use super::machines::{Files, Hello, Part, Start};
use crate::node::NodeRuntime;
use crate::{partition, setup};

/// What stands in the place of one rank, and runs its program.
pub struct RemoteRank {
    /// Its number.
    pub rank: u32,
    /// The socket of its endpoint.
    pub socket: PathBuf,
    connection: Connection,
    /// This machine's nodes, if it is the lowest rank here.
    part: Option<RemotePart>,
    folder: JobFolder,
}

impl RemoteRank {
    /// Waits until the fabric is up, and gives what the manager has for every rank.
    pub fn join<T: DeserializeOwned>(manager: SocketAddr, secret: &str) -> Result<(Self, T)> {
        let rank = partition::launchers_rank(&|name| std::env::var(name).ok())
            .ok_or_else(|| Error::input("the launcher has not said which rank this is"))?;
        let lost = |cause| Error::run(format_args!("rank {rank} cannot reach the manager at {manager}: {cause}"));
        let greet =
            |hello| Connection::to(manager, secret).and_then(|connection| connection.send(&hello).map(|()| connection));
        let folder = JobFolder::create()?;
        let connection = greet(Hello::Rank(rank)).map_err(lost)?;
        let part = connection.receive::<Option<Part>>().map_err(lost)?;
        let mut part = part.map(|part| start_part(part, manager.port(), folder.path(), greet)).transpose()?;
        let told = part.iter().try_for_each(|_| connection.send(&folder.path()));
        match told.and_then(|()| connection.receive::<Start<T>>()) {
            Ok((socket, given)) => Ok((Self { rank, socket, connection, part, folder }, given)),
            Err(cause) => {
                Err(part.as_mut().and_then(RemotePart::failure).map_or_else(|| lost(cause), setup::linux_error))
            }
        }
    }

    /// A private folder, which goes with it.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Sends the manager the files in the folder that have these extensions. If it has this machine's nodes, it then waits
    /// for the other ranks; but not for long after a failure, which the launcher must hear of to end them.
    pub fn finish(self, extensions: &[&str], has_failed: bool) -> io::Result<()> {
        let paths = fs::read_dir(self.folder())?.flatten().map(|entry| entry.path());
        let wanted =
            paths.filter(|path| extensions.iter().any(|wanted| path.extension().is_some_and(|it| it == *wanted)));
        self.connection
            .send(&wanted.map(|path| fs::read(&path).map(|bytes| (path, bytes))).collect::<io::Result<Files>>()?)?;
        if self.part.is_some() {
            self.connection.0.set_read_timeout(has_failed.then_some(Duration::from_secs(1)))?;
            // The manager has no more to say than that it has gone.
            let _ = self.connection.receive::<()>();
        }
        Ok(())
    }
}

/// Links between machines are VXLAN, on the UDP port that has the manager's number, so that two runs do not meet.
fn start_part(
    part: Part,
    port: u16,
    folder: &Path,
    greet: impl Fn(Hello) -> io::Result<Connection>,
) -> Result<RemotePart> {
    let (clock, driver) = (Clock::reading(part.now), if part.is_tap { Driver::Tap } else { Driver::Veth });
    let mut scenario = Scenario::from_toml(&part.scenario)?;
    (scenario.topology, scenario.driver) = (part.topology, driver);
    let topology = setup::topology(&scenario)?;
    let (placement, machine) =
        (setup::placement(&scenario, &topology)?, |node: genz_fabric::NodeId| part.machines[node.0 as usize]);
    let (here, elsewhere): (BTreeSet<_>, _) = topology.nodes().iter().partition(|&&node| machine(node) == part.own);
    let leaving = here.iter().flat_map(|&node| topology.ports(node)).filter(|end| elsewhere.contains(&end.peer));
    let uplinks: BTreeMap<_, _> = leaving
        .map(|end| (end.link, Uplink::Vxlan { remote: (machine(end.peer), port).into(), vni: end.link.0 + 1 }))
        .collect();
    let options = Options { elsewhere, uplinks, ..setup::linux_options(&scenario) };
    let connect = |node| Ok(greet(Hello::Node(node))?.0);
    let make =
        |node| NodeRuntime::new(&scenario, &topology, node, AttachHost::new(&topology, node, &placement, Some(folder)));
    on_every_core(|| {
        RemotePart::start(topology.clone(), &setup::driver_config(&scenario), &options, clock, connect, make)
    })
    .map_err(setup::linux_error)
}

/// A launcher may have bound this rank to one core, which the whole machine's nodes should not have to share.
fn on_every_core<T>(start: impl FnOnce() -> T) -> T {
    let (this, mut all) = (Pid::from_raw(0), CpuSet::new());
    (0..CpuSet::count()).for_each(|core| _ = all.set(core));
    let own = sched_getaffinity(this).ok().filter(|_| sched_setaffinity(this, &all).is_ok());
    let started = start();
    own.inspect(|own| _ = sched_setaffinity(this, own));
    started
}
