//! A workload: what runs, which group runs it, and how its ranks behave.

use std::path::{Path, PathBuf};

use genz_fabric::Span;
use genz_schedule::custom::CustomAlgorithm;
use genz_wire::collective::{Activate, Algorithm, DataType, Filter, Kind, Op, Skew, Transfer, Trigger};

use crate::origin::Origin;

/// Some ranks that run collectives together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// What workloads call it.
    pub name: String,
    /// Its members, in the order of their places in it. Empty is every rank.
    pub ranks: Vec<u32>,
    /// Its access key, from 0 to 63. Switches keep an endpoint to the keys of its own groups.
    pub tenant: u8,
    /// Whether its members know no accelerator, and reach the first one by multicast encapsulation.
    pub encapsulate: bool,
    /// The number of its first collective. One just below 2^32 makes the numbers on the wire wrap.
    pub first_collective: u64,
    #[doc(hidden)]
    pub origin: Origin,
}

/// One collective, run some number of times by one group.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    /// What the report calls it. Empty is the collective's name.
    pub name: String,
    /// What to run, unless there is a `goal` or a `trace`.
    pub collective: Kind,
    /// A GOAL schedule to run in place of a collective.
    pub goal: Option<PathBuf>,
    /// A whole job to run in place of a collective: a folder of Chakra files, or one of them.
    pub trace: Option<PathBuf>,
    /// A JSON file of the trace's process groups.
    pub groups: Option<PathBuf>,
    /// Settings that hold only for some of the trace's process groups. Later ones go over earlier ones.
    pub in_group: Vec<GroupSetting>,
    /// A device's operations in a second, for the trace's computations that have no duration.
    pub flops: u64,
    /// The bits that it moves to or from its memory in a second, for the same.
    pub memory_rate: u64,
    /// The name of its group.
    pub group: String,
    /// The type of an element. Its key is `type`.
    pub data_type: DataType,
    /// How a reduction combines elements.
    pub op: Op,
    /// Which elements a map-reduce takes: a comparison, and a value as text.
    pub filter: Option<(Filter, String)>,
    /// `None` is the group's first member.
    pub root: Option<u32>,
    /// Elements for each rank.
    pub count: u64,
    /// In place of `count`: a CSV file of each rank's own, or the numbers themselves, as `3,0,5` or `1,2;3,4`.
    pub counts: Option<String>,
    /// Whether requests ask for the receiver's completion handler.
    pub ch: bool,
    /// Accelerators, or which host algorithm.
    pub algorithm: Algorithm,
    /// An algorithm of your own, which takes its place. A file cannot hold one.
    pub custom: Option<CustomAlgorithm>,
    /// Pieces of a pipelined broadcast, or of each share of a ring. `None` leaves it to the algorithm.
    pub tiles: Option<u32>,
    /// How data moves.
    pub transfer: Transfer,
    /// Timed collectives in each round.
    pub iterations: u64,
    /// Untimed ones before the start. `None` is 3 when iterating, and otherwise 0.
    pub warmup: Option<u64>,
    /// How many iterations a rank keeps posted at once.
    pub outstanding: u32,
    /// The longest that a rank stays in one collective.
    pub timeout: Span,
    /// Computation before each iteration, on every member.
    pub compute: Span,
    /// In its place: a distribution from which each rank draws in each iteration. Its key is `compute` too.
    pub drawn_compute: Option<Lateness>,
    /// How many times as long every computation takes.
    pub compute_scale: f64,
    /// Ranks whose computations take longer. Entries multiply.
    pub slow: Vec<Slow>,
    /// Computation between posting each iteration and waiting for it.
    pub overlap: Span,
    /// Who enters each iteration late. Entries add up.
    pub late: Vec<Late>,
    /// A CSV file of measured arrivals, which add to `late`.
    pub arrivals: Option<PathBuf>,
    /// What to do about late members.
    pub skew: Skew,
    /// How many ready members start the first phase. `None` is all but one.
    pub quorum: Option<Quorum>,
    /// How much longer to wait once the quorum is reached.
    pub grace: Span,
    /// When the second phase starts.
    pub late_trigger: Trigger,
    /// Who starts a solo collective.
    pub activate: Activate,
    /// How many iterations of a solo collective a rank keeps posted before it enters them.
    pub ahead: u32,
    /// Aborts that members send.
    pub aborts: Vec<Abort>,
    /// Members that post something else, to show how a disagreement ends.
    pub dissent: Vec<Dissent>,
    /// Whether it runs at once with the workload before it, and not after.
    pub concurrent: bool,
    /// Whether the fabric first makes its groups again, without the nodes and links that have failed by then.
    pub regroup: bool,
    /// Rank r's data is `r.bin` in this folder. `None` is seeded data.
    pub input: Option<PathBuf>,
    /// Rank r's last result goes to `r.bin` in this folder, and a partial one to `r.partial.bin`.
    pub output: Option<PathBuf>,
    #[doc(hidden)]
    pub origin: Origin,
}

/// How many members are enough.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Quorum {
    /// This many.
    Ranks(u32),
    /// This share of the group, from 0 to 100, rounded up.
    Percent(f64),
}

/// Ranks that enter each iteration late.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Late {
    /// Empty is every member.
    pub ranks: Vec<u32>,
    /// By how much.
    pub by: Lateness,
}

/// How late a rank is. Each rank draws its own value in each iteration.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Lateness {
    /// Always this.
    Fixed(Span),
    /// Anything from the first to the second.
    Uniform(Span, Span),
    /// Heavy-tailed: a Pareto distribution with this least value and this shape. A smaller shape is a heavier tail.
    Pareto(Span, f64),
    /// A normal distribution with this mean and this standard deviation, cut at 0.
    Normal(Span, Span),
}

/// Ranks whose computations take longer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Slow {
    /// Empty is every member.
    pub ranks: Vec<u32>,
    /// The share of those that is slow, from 0 to 100 and rounded up. The seed picks them.
    pub percent: f64,
    /// How many times as long.
    pub factor: f64,
}

/// One setting of a workload, changed for some of a trace's process groups.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupSetting {
    /// A group's name, or a kind of group such as `dp`.
    pub group: String,
    /// The setting, such as `algorithm`.
    pub key: String,
    /// Its value there.
    pub value: String,
}

/// An Abort or All-Abort that a member sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abort {
    /// Who sends it.
    pub rank: u32,
    /// When.
    pub at: Span,
    /// Whether it ends all of the group's open collectives, and not only the sender's oldest.
    pub all: bool,
}

/// A member that posts a workload with one setting changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dissent {
    /// Who.
    pub rank: u32,
    /// The setting, such as `count`.
    pub key: String,
    /// Its value at that member.
    pub value: String,
}

impl Group {
    /// The name of the group that every scenario has.
    pub const ALL: &str = "all";

    /// A group of these ranks.
    pub fn new(name: impl Into<String>, ranks: impl IntoIterator<Item = u32>) -> Self {
        Self { name: name.into(), ranks: ranks.into_iter().collect(), ..Self::default() }
    }
}

impl Workload {
    /// One such collective by every rank, with every setting at its default.
    pub fn new(collective: Kind) -> Self {
        Self {
            name: String::new(),
            collective,
            goal: None,
            trace: None,
            groups: None,
            in_group: Vec::new(),
            flops: 400_000_000_000_000,
            memory_rate: 24_000_000_000_000,
            group: Group::ALL.into(),
            data_type: DataType::F32,
            op: Op::Sum,
            filter: None,
            root: None,
            count: 1024,
            counts: None,
            ch: false,
            algorithm: Algorithm::Accelerator,
            custom: None,
            tiles: None,
            transfer: Transfer::Inline,
            iterations: 1,
            warmup: None,
            outstanding: 1,
            timeout: Span::from_ms(30_000),
            compute: Span::ZERO,
            drawn_compute: None,
            compute_scale: 1.0,
            slow: Vec::new(),
            overlap: Span::ZERO,
            late: Vec::new(),
            arrivals: None,
            skew: Skew::Wait,
            quorum: None,
            grace: Span::ZERO,
            late_trigger: Trigger::All,
            activate: Activate::Any,
            ahead: 4,
            aborts: Vec::new(),
            dissent: Vec::new(),
            concurrent: false,
            regroup: false,
            input: None,
            output: None,
            origin: Origin::default(),
        }
    }

    /// What it runs: `trace`, `goal`, or the collective's name.
    #[doc(hidden)]
    pub fn what(&self) -> &'static str {
        match (&self.trace, &self.goal) {
            (Some(_), _) => "trace",
            (_, Some(_)) => "goal",
            _ => self.collective.name(),
        }
    }

    /// The name of the algorithm that it asks for.
    #[doc(hidden)]
    pub fn algorithm_name(&self) -> &str {
        self.custom.as_ref().map_or(self.algorithm.name(), CustomAlgorithm::name)
    }

    /// Whether a file says what it runs, in place of `collective`.
    #[doc(hidden)]
    pub fn is_from_file(&self) -> bool {
        self.trace.is_some() || self.goal.is_some()
    }

    /// The file that `counts` names, if it names one.
    #[doc(hidden)]
    pub fn counts_file(&self) -> Option<&Path> {
        self.counts
            .as_ref()
            .filter(|text| !text.chars().all(|c| c.is_ascii_digit() || ",; ".contains(c)))
            .map(Path::new)
    }
}

impl Late {
    /// These ranks are late by this much.
    pub fn new(ranks: impl IntoIterator<Item = u32>, by: Lateness) -> Self {
        Self { ranks: ranks.into_iter().collect(), by }
    }

    /// One rank is always this late.
    pub fn fixed(rank: u32, by: Span) -> Self {
        Self::new([rank], Lateness::Fixed(by))
    }
}

impl Slow {
    /// These ranks take this many times as long.
    pub fn new(ranks: impl IntoIterator<Item = u32>, factor: f64) -> Self {
        Self { ranks: ranks.into_iter().collect(), percent: 100.0, factor }
    }

    /// This share of the members, from 0 to 100, takes this many times as long.
    pub fn share(percent: f64, factor: f64) -> Self {
        Self { ranks: Vec::new(), percent, factor }
    }
}

impl GroupSetting {
    /// In this group, or this kind of group, this setting has this value.
    pub fn new(group: impl Into<String>, key: impl Into<String>, value: impl Into<String>) -> Self {
        Self { group: group.into(), key: key.into(), value: value.into() }
    }
}

impl Abort {
    /// An Abort, which ends one collective.
    pub fn one(rank: u32, at: Span) -> Self {
        Self { rank, at, all: false }
    }

    /// An All-Abort, which ends all that are open in the group.
    pub fn all(rank: u32, at: Span) -> Self {
        Self { rank, at, all: true }
    }
}

impl Dissent {
    /// This rank has this value for this setting.
    pub fn new(rank: u32, key: impl Into<String>, value: impl Into<String>) -> Self {
        Self { rank, key: key.into(), value: value.into() }
    }
}
