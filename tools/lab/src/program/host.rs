//! The guest through which programs reach an endpoint: by its socket on namespaces, by the driver in the simulator.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use genz_endpoint::{Buffer, Endpoint};
use genz_fabric::topology::Topology;
use genz_fabric::{Node, NodeId, Time};
use genz_linux::Watcher;
use serde::{Deserialize, Serialize};

use super::Error;
use super::desk::{Desk, Letter, Petition};
use super::protocol::{Call, Verb};
use super::server::Server;
use crate::Scenario;
use crate::assembly::{Guest, Station};

/// Serves the programs of one endpoint.
pub struct Programs {
    desk: Desk,
    /// Where to listen, with this endpoint's rank and the number of ranks.
    address: Option<(PathBuf, u32, u32)>,
    server: Option<Server>,
}

/// From the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Control {
    /// The registrar's answer to a program that asked for a group.
    Grant { ticket: u64, result: Result<u32, Error> },
    /// A call of the simulated program, with its input.
    Call(Call, Buffer),
}

/// To the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// For the registrar.
    Petition(Petition),
    /// For the simulated program.
    Letter(Letter),
}

/// A node of a fabric for programs. Given a folder, an endpoint that has a rank listens in it.
pub fn station(
    scenario: &Scenario,
    topology: &Arc<Topology>,
    node: NodeId,
    placement: &[NodeId],
    folder: Option<&Path>,
) -> Station<Programs> {
    let address = folder.and_then(|folder| {
        let rank = placement.iter().position(|&placed| placed == node)?;
        Some((socket_path(folder, topology.name(node)), rank as u32, placement.len() as u32))
    });
    Station::new(scenario, topology, node, Programs { desk: Desk::default(), address, server: None })
}

/// Where the endpoint with this name listens.
pub fn socket_path(folder: &Path, endpoint: &str) -> PathBuf {
    // A name from a topology file may hold a slash, or be too long for a socket's path.
    if endpoint.len() > 16 || endpoint.contains(['/', '\0']) {
        let digest = endpoint.bytes().fold(0, |digest, byte| genz_fabric::rng::mix(digest ^ u64::from(byte)));
        return folder.join(format!("{digest:016x}.sock"));
    }
    folder.join(format!("{endpoint}.sock"))
}

impl Programs {
    fn empty_desk(&mut self, now: Time, endpoint: &mut Endpoint) {
        self.desk.commands.drain(..).for_each(|command| endpoint.handle_control(now, command));
        if let Some(server) = &mut self.server {
            self.desk.letters.drain(..).for_each(|letter| server.deliver(letter));
        }
    }
}

impl Guest for Programs {
    type Control = Control;
    type Event = Event;

    fn handle_control(&mut self, now: Time, control: Control, endpoint: &mut Endpoint) {
        match control {
            Control::Grant { ticket, result } => self.desk.handle_grant(ticket, result),
            Control::Call(call, input) => {
                let room = if let Verb::Receive { place, .. } = call.verb { place.output_len } else { 0 };
                self.desk.handle_call(now, 0, call, input, vec![0; room].into());
            }
        }
        self.empty_desk(now, endpoint);
    }

    fn handle_event(
        &mut self,
        now: Time,
        event: genz_endpoint::Event,
        endpoint: &mut Endpoint,
    ) -> Option<genz_endpoint::Event> {
        let unclaimed = self.desk.handle_event(event);
        self.empty_desk(now, endpoint);
        unclaimed
    }

    fn handle_timeout(&mut self, now: Time, endpoint: &mut Endpoint) {
        self.desk.handle_timeout(now);
        self.empty_desk(now, endpoint);
    }

    fn poll_event(&mut self) -> Option<Event> {
        let petition = self.desk.petitions.pop_front().map(Event::Petition);
        petition.or_else(|| self.desk.letters.pop_front().map(Event::Letter))
    }

    fn poll_deadline(&self) -> Option<Time> {
        self.desk.deadline()
    }

    fn start(&mut self, watcher: Watcher) -> io::Result<()> {
        if let Some((path, rank, size)) = &self.address {
            self.server = Some(Server::listen(path, watcher, *rank, *size)?);
        }
        Ok(())
    }

    fn handle_ready(&mut self, now: Time, token: u32, endpoint: &mut Endpoint) {
        if let Some(server) = &mut self.server {
            server.handle_ready(now, token, &mut self.desk);
        }
        self.empty_desk(now, endpoint);
    }
}
