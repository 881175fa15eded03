//! A job that is ready to run.

use std::ops::Range;
use std::sync::Arc;

use genz_fabric::Span;
use genz_wire::collective::{DataType, Kind, Op};

/// A step's place in its rank's program.
pub type StepId = u32;

/// Every rank's program. Whatever the fabric's timing, they all run to their ends.
#[derive(Debug, Default)]
pub struct Trace {
    /// By rank.
    pub programs: Vec<Program>,
    /// Those of two or more members that have a collective.
    pub groups: Vec<ProcessGroup>,
    /// About how long it would take if communication were free.
    pub computing: Span,
    /// What was ignored or assumed.
    pub notes: Vec<String>,
}

/// One rank's steps.
#[derive(Debug, Default)]
pub struct Program {
    /// Each comes after all that it depends on.
    pub steps: Vec<Step>,
    pub(crate) successors: Vec<StepId>,
}

/// A node of a graph, linked.
#[derive(Debug)]
pub struct Step {
    /// What its file calls it.
    pub id: u64,
    /// What people call it.
    pub name: Arc<str>,
    /// What it does.
    pub action: Action,
    /// How many steps it depends on.
    pub needs: u32,
    pub(crate) successors: Range<u32>,
}

/// What a step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Action {
    /// It ends as it begins.
    Nothing,
    /// It takes the rank's device, or its host, for a while.
    Compute { span: Span, on_host: bool },
    /// A message for the step `receive` of the rank `to`. If it `is_buffered`, the step ends as it begins.
    Send { to: u32, receive: StepId, bytes: u64, is_buffered: bool },
    /// The message of the step `send` of the rank `from`.
    Receive { from: u32, send: StepId, bytes: u64 },
    /// The collective with this number in one of the trace's groups.
    Collective { group: u32, serial: u32 },
}

/// Ranks that run collectives together.
#[derive(Debug, Default)]
pub struct ProcessGroup {
    /// What the trace calls it.
    pub name: String,
    /// What it has in common with others: its purpose if the trace says, and otherwise its shape.
    pub kind: String,
    /// Its members, in order.
    pub ranks: Vec<u32>,
    /// In the order in which all members enter them.
    pub collectives: Vec<Collective>,
    /// For each member, its step in each collective.
    pub steps: Vec<Vec<StepId>>,
}

impl ProcessGroup {
    /// Each member's rank, and its step in the collective with this serial number.
    pub fn members(&self, serial: usize) -> Vec<(u32, StepId)> {
        self.ranks.iter().zip(&self.steps).map(|(&rank, steps)| (rank, steps[serial])).collect()
    }
}

/// A collective on which the members agree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Collective {
    /// Which.
    pub kind: Kind,
    /// The length of one rank's block.
    pub block_bytes: u64,
    /// In its place, where blocks differ: each member's or, in an all-to-all, a square with a row for each sender.
    pub counts: Vec<u64>,
    /// A place in the group.
    pub root: u32,
    /// The type of an element, if it is known.
    pub data_type: Option<DataType>,
    /// The operator, if it is known.
    pub op: Option<Op>,
    /// Whether its operator is the program's own, which no accelerator could run.
    pub has_user_op: bool,
}

impl Program {
    /// The steps that depend on this one.
    pub fn successors(&self, step: StepId) -> &[StepId] {
        let Range { start, end } = self.steps[step as usize].successors;
        &self.successors[start as usize..end as usize]
    }
}

impl Trace {
    /// A rank's step in a message to the user.
    pub fn describe(&self, rank: u32, step: StepId) -> String {
        let Step { id, name, .. } = &self.programs[rank as usize].steps[step as usize];
        format!("rank {rank}'s {}", crate::graph::describe(*id, name))
    }
}
