//! The control socket: one line of JSON each way, and the client's side of it.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use genz_collective::Counters;
use genz_fabric::driver::{Faults, PortStats};
use genz_fabric::topology::NodeKind;
use genz_scenario::{Error, Result};
use nix::sys::signal::{Signal, kill};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::RuntimeDir;
use crate::Recovery;

/// The version of the requests and of [`Status`].
pub const VERSION: u32 = 1;

/// Longer than the supervisor itself waits for a node, with time to write out a large capture.
const ANSWER_TIME: Duration = Duration::from_secs(180);
/// How often a client that waits looks whether the supervisor has been stopped.
const STOP_CHECK: Duration = Duration::from_millis(200);
/// A supervisor that has not even taken a request to go down by now is killed.
const DOWN_TIME: Duration = Duration::from_secs(5);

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
    /// It is on another host, or is someone else's implementation.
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

impl RuntimeDir {
    /// Asks the supervisor, and gives its answer.
    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let mut connection = self.send(request).map_err(|error| self.unreachable(&error))?;
        self.read_answer(&mut connection, ANSWER_TIME).map_err(|error| self.unreachable(&error))?
    }

    /// Ends the fabric in whatever state it is, and gives whether there was anything to end.
    pub fn down(&self) -> Result<bool> {
        if !self.exists() {
            return Ok(false);
        }
        let answer = self.send(Request::Down).and_then(|mut connection| {
            self.read_answer::<()>(&mut connection, DOWN_TIME)?.map_err(io::Error::other)?;
            self.read_answer::<()>(&mut connection, ANSWER_TIME)
        });
        if let Ok(outcome) = answer {
            return outcome.map(|()| true);
        }
        // Its nodes die with it, so killing it cleans up all but the folder.
        let deadline = Instant::now() + DOWN_TIME;
        while let Some(supervisor) = self.supervisor().filter(|pid| pid.as_raw() > 0 && Instant::now() < deadline) {
            let _ = kill(supervisor, Signal::SIGKILL);
            std::thread::sleep(Duration::from_millis(5));
        }
        self.lock().map(|_| true)
    }

    fn send(&self, request: Request) -> io::Result<BufReader<UnixStream>> {
        self.check_running()?;
        let mut stream = UnixStream::connect(self.control_socket())?;
        stream.write_all(&line(&Envelope { version: VERSION, request })?)?;
        Ok(BufReader::new(stream))
    }

    fn read_answer<T: DeserializeOwned>(
        &self,
        from: &mut BufReader<UnixStream>,
        within: Duration,
    ) -> io::Result<Result<T>> {
        let deadline = Instant::now() + within;
        from.get_ref().set_read_timeout(Some(STOP_CHECK))?;
        while from.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) && Instant::now() < deadline {
            self.check_running()?;
        }
        from.get_ref().set_read_timeout(Some(deadline.saturating_duration_since(Instant::now()).max(STOP_CHECK)))?;
        parse_answer(from)
    }

    /// A supervisor that has been stopped would never answer.
    fn check_running(&self) -> io::Result<()> {
        match self.supervisor().filter(|pid| genz_linux::is_stopped(pid.as_raw().cast_unsigned())) {
            Some(pid) => {
                Err(io::Error::other(format!("its supervisor is stopped, and `kill -CONT {pid}` lets it go on")))
            }
            None => Ok(()),
        }
    }

    fn unreachable(&self, error: &io::Error) -> Error {
        let name = self.name();
        let down = format!("`genz down --name {name}`");
        match (self.exists(), self.supervisor()) {
            (true, Some(_)) if error.kind() == ErrorKind::NotFound => {
                Error::run(format_args!("the fabric {name} is still starting"))
            }
            (true, Some(_)) => Error::run(format_args!("the fabric {name} does not answer: {error}. {down} ends it")),
            (true, None) => Error::run(format_args!(
                "the supervisor of {name} has died, and its nodes with it. {down} clears its files"
            )),
            (false, _) => {
                let others: Vec<_> = Self::all().unwrap_or_default().iter().map(|dir| dir.name().to_owned()).collect();
                let hint = if others.is_empty() {
                    "`genz up` starts one".to_owned()
                } else {
                    format!("--name can be {}", others.join(", "))
                };
                Error::input(format_args!("no fabric named {name} is up: {hint}"))
            }
        }
    }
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

fn line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}
