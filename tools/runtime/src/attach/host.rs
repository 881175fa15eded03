//! The host through which programs reach an endpoint: by its socket on namespaces, by the driver in the simulator.

use std::io;
use std::path::{Path, PathBuf};

use genz_client::protocol::{Call, Verb};
use genz_endpoint::{Buffer, Endpoint};
use genz_fabric::topology::Topology;
use genz_fabric::{Node, NodeId, Time};
use genz_linux::Watcher;
use genz_manager::JoinError;

use super::server::Server;
use super::sessions::{AttachEvent, SessionTable};
use crate::node::{Event, Host};

/// Serves the programs of one endpoint.
pub struct AttachHost {
    sessions: SessionTable,
    /// Where to listen, with this endpoint's rank and the number of ranks.
    address: Option<(PathBuf, u32, u32)>,
    server: Option<Server>,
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

impl AttachHost {
    /// The host at a node. Given a folder, an endpoint that has a rank listens in it.
    pub fn new(topology: &Topology, node: NodeId, placement: &[NodeId], folder: Option<&Path>) -> Self {
        let address = folder.and_then(|folder| {
            let rank = placement.iter().position(|&placed| placed == node)?;
            Some((socket_path(folder, topology.name(node)), rank as u32, placement.len() as u32))
        });
        Self { sessions: SessionTable::default(), address, server: None }
    }

    fn flush(&mut self, now: Time, endpoint: &mut Endpoint) {
        self.sessions.commands.drain(..).for_each(|command| endpoint.handle_control(now, command));
        if let Some(server) = &mut self.server {
            self.sessions.replies.drain(..).for_each(|reply| server.deliver(reply));
        }
    }
}

impl Host for AttachHost {
    /// A call of the simulated program, with its input.
    type Control = (Call, Buffer);
    type Event = AttachEvent;

    fn handle_control(&mut self, now: Time, (call, input): Self::Control, endpoint: &mut Endpoint) {
        let room = if let Verb::Receive { place, .. } = call.verb { place.output_len } else { 0 };
        self.sessions.handle_call(now, 0, call, input, vec![0; room].into());
        self.flush(now, endpoint);
    }

    fn handle_answer(&mut self, now: Time, ticket: u64, result: Result<u32, JoinError>, endpoint: &mut Endpoint) {
        self.sessions.handle_answer(ticket, result);
        self.flush(now, endpoint);
    }

    fn handle_event(&mut self, now: Time, event: genz_endpoint::Event, endpoint: &mut Endpoint) {
        self.sessions.handle_event(event);
        self.flush(now, endpoint);
    }

    fn handle_timeout(&mut self, now: Time, endpoint: &mut Endpoint) {
        self.sessions.handle_timeout(now);
        self.flush(now, endpoint);
    }

    fn poll_event(&mut self) -> Option<Event<AttachEvent>> {
        self.sessions
            .events
            .pop_front()
            .or_else(|| Some(Event::Host(AttachEvent::Reply(self.sessions.replies.pop_front()?))))
    }

    fn poll_deadline(&self) -> Option<Time> {
        self.sessions.deadline()
    }

    fn start(&mut self, watcher: Watcher) -> io::Result<()> {
        if let Some((path, rank, size)) = &self.address {
            self.server = Some(Server::listen(path, watcher, *rank, *size)?);
        }
        Ok(())
    }

    fn handle_ready(&mut self, now: Time, token: u32, endpoint: &mut Endpoint) {
        if let Some(server) = &mut self.server {
            server.handle_ready(now, token, &mut self.sessions);
        }
        self.flush(now, endpoint);
    }
}
