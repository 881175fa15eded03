//! What a co-simulated node is told, and what it answers.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use genz_fabric::Time;
use genz_wire::collective::{Algorithm, CauseCode, DataType, Filter, Kind, Op, Transfer};

use super::process::Process;
use super::{Join, Offer};

/// An accelerator or a member of your own. Virtual time stands still while it works.
pub trait CosimNode: Send {
    /// What it can do. It is asked once, before the first step.
    fn offer(&self) -> Offer {
        Offer::default()
    }

    /// Takes one input, and fills in `output`, which starts empty. `now` never goes back. An error ends the run.
    fn step(&mut self, now: Time, input: Input<'_>, output: &mut Output) -> Result<(), String>;
}

/// One thing that happens to a node. A node passes over those that it has no use for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Input<'a> {
    /// Groups as `genz plan` writes them, on one line. A [`Input::Join`] follows for each that the node is in.
    Plan(&'a str),
    /// It is now in this group, and forgets any earlier one with the same id.
    Join(&'a Join),
    /// It is no longer in the group with this id.
    Leave(u32),
    /// A packet has arrived. A link may have damaged it.
    Packet(&'a [u8]),
    /// The time that it asked for in [`Output::wake`] has come.
    Wake,
    /// A member's program has entered a collective.
    Post(&'a Post),
    /// A member's program aborts its oldest open collective in the group with this id.
    Abort(u32),
    /// A member's program aborts all the collectives of the group with this id.
    AllAbort(u32),
}

/// A node's answer to one input.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Output {
    /// The packets that it sends now. They leave in order, as fast as its link takes them.
    pub packets: Vec<Vec<u8>>,
    /// The collectives that have ended at a member.
    pub completions: Vec<Completion>,
    /// When it needs an [`Input::Wake`], which must be later than now. Each answer replaces the last one's.
    pub wake: Option<Time>,
}

/// A collective as a member's program enters it. Its skew mode is `wait`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields without a comment are named as in a packet")]
pub struct Post {
    pub group: u32,
    pub collective: u32,
    pub kind: Kind,
    pub data_type: DataType,
    pub op: Op,
    /// With its reference value.
    pub filter: Option<(Filter, [u8; 32])>,
    pub root: u32,
    pub count: u32,
    pub algorithm: Algorithm,
    pub transfer: Transfer,
    pub ch: bool,
    /// What this member gives.
    pub input: Vec<u8>,
    /// The length of what it gets.
    pub output_bytes: usize,
}

/// The end of a posted collective. Start from [`Completion::default`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields without a comment are named as in a packet")]
pub struct Completion {
    pub group: u32,
    pub collective: u32,
    pub responders: u32,
    /// Whether the program's completion handler is called.
    pub ch: bool,
    pub overflow: bool,
    pub invalid: bool,
    /// The result.
    pub output: Vec<u8>,
    /// Why there is no result, if there is none.
    pub cause: Option<CauseCode>,
    /// The rank that the cause names, if it names one.
    pub rank: Option<u32>,
    /// Whether the cause came in an `all-abort`.
    pub all: bool,
}

/// Who plays one node of a fabric. Each run starts it afresh.
#[derive(Clone)]
pub struct Cosim {
    node: String,
    player: Player,
}

#[derive(Clone)]
enum Player {
    Command(String),
    InProcess(Arc<dyn Fn() -> Box<dyn CosimNode> + Send + Sync>),
}

impl Cosim {
    /// The node with this name is whatever `make` gives.
    pub fn new<N: CosimNode + 'static>(node: &str, make: impl Fn() -> N + Send + Sync + 'static) -> Self {
        Self { node: node.to_owned(), player: Player::InProcess(Arc::new(move || Box::new(make()))) }
    }

    /// The node with this name is played by a shell command.
    pub fn command(node: &str, command: &str) -> Self {
        Self { node: node.to_owned(), player: Player::Command(command.to_owned()) }
    }

    /// The node's name.
    pub fn node(&self) -> &str {
        &self.node
    }

    pub(super) fn start(&self) -> Result<Box<dyn CosimNode>, String> {
        match &self.player {
            Player::Command(command) => Ok(Box::new(Process::start(&self.node, command)?)),
            Player::InProcess(make) => Ok(make()),
        }
    }
}

impl FromStr for Cosim {
    type Err = String;

    /// Reads `NODE=COMMAND`.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |node: &str| !node.is_empty() && !node.contains(char::is_whitespace);
        match text.split_once('=') {
            Some((node, command)) if is_name(node) && !command.trim().is_empty() => Ok(Self::command(node, command)),
            _ => Err("give a node and the command that plays it, as in a0=./bench".into()),
        }
    }
}

impl fmt::Display for Cosim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.player {
            Player::Command(command) => write!(f, "{}={command}", self.node),
            Player::InProcess(_) => f.write_str(&self.node),
        }
    }
}

impl fmt::Debug for Cosim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cosim({self})")
    }
}
