//! The manager's side of a job that spans machines.
//!
//! The user's launcher starts a [`super::RemoteRank`] in the place of each rank, and those connect here:
//!
//! 1. Each says which rank it is. Its address tells which machine it is on.
//! 2. The lowest rank of each machine gets a [`Part`], and starts that machine's nodes. They connect too.
//! 3. Each gets a [`Start`], runs its program, and sends back the files that the program has left.
//! 4. The connections close when the fabric has ended.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use genz_fabric::topology::Topology;
use genz_fabric::{NodeId, Time};
use genz_linux::{Clock, Linux, LinuxNode};
use genz_scenario::{Driver, Error, Result, Scenario};
use serde::{Deserialize, Serialize};

use super::connection::{Connection, new_secret};
use super::socket_path;
use crate::setup;

/// The first message of a connection.
#[derive(Serialize, Deserialize)]
pub(super) enum Hello {
    Rank(u32),
    Node(NodeId),
}

type Greeting = (Hello, Connection);

/// What a machine needs to start its nodes. It need not have the manager's files.
#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    /// As a file has it, but for the two that follow.
    pub scenario: String,
    pub topology: String,
    pub is_tap: bool,
    /// Where each node runs, and which of those this machine is.
    pub machines: Vec<IpAddr>,
    pub own: IpAddr,
    pub now: Time,
}

/// The socket of a rank's endpoint, and what every rank is given.
pub(super) type Start<T> = (PathBuf, T);

/// Files, by name.
pub(super) type Files = Vec<(PathBuf, Vec<u8>)>;

/// The machines of one job. Dropping it tells them that the fabric has ended.
pub struct Machines {
    /// `None` once everyone has connected.
    listener: Option<TcpListener>,
    address: SocketAddr,
    secret: String,
    greeted: (mpsc::Sender<Greeting>, mpsc::Receiver<Greeting>),
    /// By rank, each with its endpoint's socket.
    ranks: Vec<(Arc<Connection>, PathBuf)>,
    collectors: Vec<JoinHandle<io::Result<()>>>,
}

impl Machines {
    /// Listens on this address and no other.
    pub fn listen(address: SocketAddr) -> Result<Self> {
        Error::refuse_first([(
            address.ip().is_unspecified(),
            "--listen needs the one address by which the machines reach this one",
        )])?;
        let open = || {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            let (address, secret, (ranks, collectors)) = (listener.local_addr()?, new_secret()?, Default::default());
            io::Result::Ok(Self {
                listener: Some(listener),
                address,
                secret,
                greeted: mpsc::channel(),
                ranks,
                collectors,
            })
        };
        open().map_err(|cause| Error::input(format_args!("cannot listen on {address}: {cause}")))
    }

    /// Where the ranks connect, and the secret that they need.
    pub fn invitation(&self) -> (SocketAddr, &str) {
        (self.address, &self.secret)
    }

    /// Waits for the ranks, unless `is_over`, and has their machines start the scenario's nodes.
    pub(super) fn start_nodes<N: LinuxNode>(
        &mut self,
        scenario: &Scenario,
        topology: &Arc<Topology>,
        mut is_over: impl FnMut() -> bool,
    ) -> Result<Linux<N>> {
        let failed = |cause| Error::run(format_args!("cannot start the fabric on the ranks' machines: {cause}"));
        let (placement, mut ranks) = (setup::placement(scenario, topology)?, BTreeMap::new());
        while ranks.len() < placement.len() {
            let (Hello::Rank(rank), connection) = self.accept(&mut is_over).map_err(failed)? else { continue };
            let machine = connection.0.peer_addr().map_err(failed)?.ip();
            if rank as usize >= placement.len() || ranks.insert(rank, (machine, connection)).is_some() {
                let size = placement.len();
                return Err(Error::run(format_args!(
                    "the launcher has started a rank {rank} too many; the job was to have {size}"
                )));
            }
        }
        let (of_ranks, connections): (Vec<_>, Vec<_>) = ranks.into_values().unzip();
        let (machines, clock) = (machines_of(topology, &placement, &of_ranks), Clock::start());
        let mut shapeless = scenario.clone();
        shapeless.topology = Scenario::default().topology;
        let shape = scenario.topology_file().map(genz_scenario::read_text).transpose()?;
        let (shape, mut leaders) = (shape.map_or(scenario.topology.clone(), |file| file + "\n"), BTreeMap::new());
        for (&own, connection) in of_ranks.iter().zip(&connections) {
            let (scenario, is_tap) = (shapeless.to_toml(), scenario.driver == Driver::Tap);
            let part = || Part {
                scenario,
                topology: shape.clone(),
                is_tap,
                machines: machines.clone(),
                own,
                now: clock.now(),
            };
            connection.send(&(!leaders.contains_key(&own)).then(part)).map_err(failed)?;
            leaders.entry(own).or_insert(connection);
        }
        let (config, options) = (setup::driver_config(scenario), setup::linux_options(scenario));
        let driver = Linux::remote(Arc::clone(topology), config, options, clock, || {
            loop {
                if let (Hello::Node(node), connection) = self.accept(&mut is_over)? {
                    return Ok((node, connection.0));
                }
            }
        });
        let driver = driver.map_err(setup::linux_error)?;
        let folders = leaders.into_iter().map(|(machine, leader)| Ok((machine, leader.receive()?)));
        let folders: BTreeMap<_, PathBuf> = folders.collect::<io::Result<_>>().map_err(failed)?;
        let sockets =
            of_ranks.iter().zip(&placement).map(|(machine, &node)| socket_path(&folders[machine], topology.name(node)));
        (self.ranks, self.listener) = (connections.into_iter().map(Arc::new).zip(sockets).collect(), None);
        Ok(driver)
    }

    /// Has the ranks run their programs. The files that those leave come to `folder`.
    pub fn start_ranks(&mut self, given: &impl Serialize, folder: &Path) -> Result<()> {
        for (rank, (connection, socket)) in self.ranks.iter().enumerate() {
            connection
                .send(&(socket, given))
                .map_err(|cause| Error::run(format_args!("cannot reach rank {rank}: {cause}")))?;
            let (connection, folder) = (Arc::clone(connection), folder.to_owned());
            self.collectors.push(thread::spawn(move || {
                let save = |(name, bytes): (PathBuf, _)| {
                    std::fs::write(folder.join(name.file_name().unwrap_or_default()), bytes)
                };
                connection.receive::<Files>()?.into_iter().try_for_each(save)
            }));
        }
        Ok(())
    }

    /// Whether every rank's program has ended.
    pub fn have_ended(&self) -> bool {
        self.collectors.iter().all(JoinHandle::is_finished)
    }

    /// The next connection that has the secret. Each proves it in a thread, so that a silent one holds up no other.
    fn accept(&self, is_over: &mut impl FnMut() -> bool) -> io::Result<Greeting> {
        while let Some(listener) = self.listener.as_ref().filter(|_| !is_over()) {
            match listener.accept() {
                Ok((stream, from)) => {
                    let (secret, greeted) = (self.secret.clone(), self.greeted.0.clone());
                    thread::Builder::new().spawn(move || {
                        match Connection::accepted(stream, &secret).and_then(|it| Ok((it.receive()?, it))) {
                            Ok(greeting) => drop(greeted.send(greeting)),
                            Err(cause) => tracing::warn!("refused a connection from {from}: {cause}"),
                        }
                    })?;
                }
                Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {
                    return Err(error);
                }
                Err(_) => {
                    if let Ok(greeting) = self.greeted.1.recv_timeout(Duration::from_millis(2)) {
                        return Ok(greeting);
                    }
                }
            }
        }
        Err(io::Error::other("the launcher has ended first"))
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        // A collector may still hold the connection.
        self.ranks.iter().for_each(|(connection, _)| _ = connection.0.shutdown(std::net::Shutdown::Both));
    }
}

/// Where each node runs. An endpoint is with its rank. Another node is with the first rank that the topology puts on the
/// same host, or else with the nearest node that has a machine.
fn machines_of(topology: &Topology, placement: &[NodeId], of_ranks: &[IpAddr]) -> Vec<IpAddr> {
    let ranked = || placement.iter().copied().zip(of_ranks.iter().copied());
    let of_hosts =
        BTreeMap::from_iter(ranked().rev().filter_map(|(node, machine)| Some((topology.host(node)?, machine))));
    let hosted = topology.nodes().iter().filter_map(|&node| Some((node, *of_hosts.get(topology.host(node)?)?)));
    let (mut offers, mut machines) = (VecDeque::from_iter(ranked().chain(hosted)), vec![None; topology.len()]);
    while let Some((node, machine)) = offers.pop_front() {
        if machines[node.0 as usize].is_none() {
            machines[node.0 as usize] = Some(machine);
            offers.extend(topology.ports(node).iter().map(|port| (port.peer, machine)));
        }
    }
    machines.into_iter().map(|machine| machine.unwrap_or(of_ranks[0])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn switches_follow_their_hosts_or_else_the_nearest_rank() {
        let machines = |file: &str| {
            let topology = Topology::from_toml(&format!("version = 1\nshape = 'tree:2x2'\n{file}")).unwrap();
            let of_ranks = [1, 1, 2, 2].map(|last| IpAddr::from([192, 0, 2, last]));
            let machines = machines_of(&topology, topology.endpoints(), &of_ranks);
            ["s0", "s1", "s2"].map(|name| machines[topology.find(name).unwrap().0 as usize] == of_ranks[0])
        };
        assert_eq!(machines(""), [true, true, false]);
        assert_eq!(machines("hosts = { alpha = ['s1'], beta = ['s0', 's2'] }"), [false, true, false]);
    }

    #[test]
    fn only_the_secret_lets_a_connection_in_and_a_silent_one_holds_up_none() {
        let machines = Machines::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let (address, secret) = machines.invitation();
        let _silent = std::net::TcpStream::connect(address).unwrap();
        thread::scope(|scope| {
            let ranks = scope.spawn(|| {
                let refusal = Connection::to(address, &new_secret().unwrap()).err();
                Connection::to(address, secret).unwrap().send(&Hello::Rank(7)).unwrap();
                refusal
            });
            assert!(matches!(machines.accept(&mut || false).unwrap().0, Hello::Rank(7)));
            assert!(ranks.join().unwrap().unwrap().to_string().contains("secret of another run"));
        });
        assert!(Machines::listen(([0, 0, 0, 0], 0).into()).is_err());
    }
}
