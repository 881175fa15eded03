//! What a node is told and what it reports, and the calls that it makes on its host.

use std::io;
use std::sync::Arc;

use genz_collective::{Counters, GroupPlan};
use genz_endpoint::{Command, Endpoint};
use genz_fabric::Time;
use genz_linux::Watcher;
use genz_manager::{JoinError, Request};
use serde::{Deserialize, Serialize};

use crate::ip;

/// What lives in an endpoint's loop and posts its commands: a built-in workload, or the way in for programs.
///
/// Whatever a method makes the endpoint report comes back through [`Host::handle_event`] before the loop goes on.
pub trait Host<N = Endpoint> {
    /// What the supervisor tells it.
    type Control;
    /// What it tells the supervisor.
    type Event;

    /// Takes a message from the supervisor.
    fn handle_control(&mut self, now: Time, control: Self::Control, endpoint: &mut N);

    /// Takes the manager's answer to a [`Request::Join`].
    fn handle_answer(&mut self, _now: Time, _ticket: u64, _result: Result<u32, JoinError>, _endpoint: &mut N) {}

    /// Takes what the endpoint reports of the host's commands.
    fn handle_event(&mut self, now: Time, event: genz_endpoint::Event, endpoint: &mut N);

    /// Does whatever was due by `now`.
    fn handle_timeout(&mut self, now: Time, endpoint: &mut N);

    /// The next thing to tell the supervisor.
    fn poll_event(&mut self) -> Option<Event<Self::Event>>;

    /// When [`Host::handle_timeout`] is next needed.
    fn poll_deadline(&self) -> Option<Time>;

    /// On namespaces, called once in the node's own process.
    fn start(&mut self, _watcher: Watcher) -> io::Result<()> {
        Ok(())
    }

    /// On namespaces, called when a watched descriptor is ready.
    fn handle_ready(&mut self, _now: Time, _token: u32, _endpoint: &mut N) {}
}

/// What a node is told.
#[derive(Debug, Serialize, Deserialize)]
pub enum Control<C> {
    /// Be the vertex with this number in a group. Answered by [`Event::Confirmed`].
    Join(Arc<GroupPlan>, u32),
    /// Forget this group. Answered by [`Event::Confirmed`].
    Leave(u32),
    /// From the manager to an endpoint.
    Endpoint(Command),
    /// For the host: the manager's answer to the request with this ticket.
    Answer(u64, Result<u32, JoinError>),
    /// Answer with [`Event::Inspected`].
    Inspect,
    /// Start the background flows' clock then, or with `None` stop them.
    Flows(Option<Time>),
    /// For the host.
    Host(C),
}

/// What a node reports.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event<E> {
    /// It has joined or left this group.
    Confirmed(u32),
    /// It has been polling its peers, so a link may be losing everything.
    Polling,
    /// From the host or the endpoint to the manager.
    Request(Request),
    /// The answer to [`Control::Inspect`].
    Inspected(Box<Inspection>),
    /// From the host.
    Host(E),
    /// A co-simulated node was asked for what it cannot do, which ends the run.
    Refused(String),
    /// A co-simulated node has failed, which ends the run.
    Broken(String),
}

/// A node's state at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inspection {
    /// What it has done so far.
    pub counters: Counters,
    /// Whether it holds no part of any collective.
    pub idle: bool,
    /// Whom each of its open collectives waits for, in words.
    pub waits: Vec<String>,
    /// The most memory that its process has held, if it has one of its own.
    pub peak_bytes: Option<u64>,
    /// What the background flows that end here have brought.
    pub flows: Vec<ip::Progress>,
}
