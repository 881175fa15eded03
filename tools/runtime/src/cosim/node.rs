//! What a co-simulated node is told, and what it answers.

use genz_fabric::Time;
use genz_wire::collective::{Algorithm, CauseCode, DataType, Filter, Kind, Op, Transfer};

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
