//! The control socket: its requests and answers, as one line of JSON each way.

use std::io::{self, BufRead, ErrorKind};
use std::path::PathBuf;

use genz_collective::Counters;
use genz_fabric::driver::{Faults, PortStats};
use genz_fabric::topology::NodeKind;
use genz_scenario::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Recovery;

/// The version of the requests and of [`Status`].
pub const VERSION: u32 = 1;

/// What a supervisor can be asked.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Answered by a [`Status`].
    Status,
    /// Answered by the node's [`Location`].
    Locate(String),
    /// Replaces the faults of the named link, or of all.
    Faults(Option<String>, Faults),
    /// Stops a node for good.
    Kill(String),
    /// Completes the capture in progress, whose path is the answer, and starts one if a path is given.
    Capture(Option<PathBuf>),
    /// Answered twice: when it is taken, and when everything has gone.
    Down,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    pub version: u32,
    pub request: Request,
}

/// How to get into a node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Location {
    /// Its name, as the topology spells it.
    pub name: String,
    /// Its process.
    pub pid: u32,
    /// Where programs attach, if it is an endpoint with a rank.
    pub socket: Option<PathBuf>,
}

/// A running fabric at one moment.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// [`VERSION`].
    pub version: u32,
    /// The fabric's name.
    pub name: String,
    /// `veth` or `tap`.
    pub driver: String,
    /// Its topology, in a few words.
    pub topology: String,
    /// The supervisor's process.
    pub pid: u32,
    /// How long it has been up.
    pub uptime_ns: u64,
    /// Why endpoints have no IP interface, if they have none.
    pub no_ip: Option<String>,
    /// The capture in progress.
    pub capture: Option<PathBuf>,
    /// Every node.
    pub nodes: Vec<NodeStatus>,
    /// The groups that programs have made.
    pub groups: Vec<GroupStatus>,
    /// Every link outside a switch.
    pub links: Vec<LinkStatus>,
    /// The failures that its groups have gone on through.
    #[serde(default)]
    pub recoveries: Vec<Recovery>,
}

/// One node of a [`Status`].
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    /// Its name.
    pub name: String,
    /// What it is.
    pub kind: NodeKind,
    /// Whether it runs.
    pub state: State,
    /// How it crashed, if it did.
    pub cause: Option<String>,
    /// Its process, while it runs here.
    pub pid: Option<u32>,
    /// Its rank, if it has one.
    pub rank: Option<u32>,
    /// The address of its TAP interface.
    pub ip: Option<std::net::Ipv4Addr>,
    /// What an endpoint or accelerator has done.
    pub counters: Option<Counters>,
    /// Whom each of its open collectives waits for, in words.
    pub waits: Vec<String>,
}

/// Whether a node runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It does.
    Up,
    /// Its process lives, and did not answer.
    Silent,
    /// It was told to stop.
    Killed,
    /// Its process ended without being told to.
    Crashed,
    /// It is on another machine, or is someone else's implementation.
    Elsewhere,
}

/// One group of a [`Status`].
#[derive(Debug, Serialize, Deserialize)]
pub struct GroupStatus {
    /// Its Collective Group ID.
    pub id: u32,
    /// Tells it from earlier groups with that id.
    pub epoch: u16,
    /// By rank in the group.
    pub members: Vec<String>,
    /// The tree root first.
    pub accelerators: Vec<String>,
}

/// One link of a [`Status`].
#[derive(Debug, Serialize, Deserialize)]
pub struct LinkStatus {
    /// Its name.
    pub name: String,
    /// What its interfaces are called inside the nodes.
    pub interface: String,
    /// What it does to packets.
    pub faults: Faults,
    /// The counters of the end that is named first, and of the other.
    pub ends: [PortStats; 2],
}

/// An [`Error`] as it crosses a socket.
#[derive(Serialize, Deserialize)]
struct Refusal {
    message: String,
    bad_input: bool,
}

/// The line that carries an answer.
pub fn answer_line<T: Serialize>(answer: Result<T>) -> Vec<u8> {
    let refusal = |error: Error| Refusal { bad_input: !matches!(error, Error::Run(_)), message: error.to_string() };
    // Only a path that is not UTF-8 cannot be written.
    line(&answer.map_err(refusal))
        .unwrap_or_else(|error| line(&Err::<(), _>(refusal(Error::run(error)))).unwrap_or_default())
}

/// Reads what [`answer_line`] made.
pub fn parse_answer<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<Result<T>> {
    let mut line = String::new();
    if from.read_line(&mut line)? == 0 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let answer: Result<T, Refusal> = serde_json::from_str(&line)?;
    Ok(answer
        .map_err(|Refusal { message, bad_input }| if bad_input { Error::Input(message) } else { Error::Run(message) }))
}

pub(super) fn line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}
