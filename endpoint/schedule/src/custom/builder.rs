//! What a custom algorithm is given: one rank's buffers, and the steps that it may take on them.

use std::fmt::{self, Display};
use std::ops::Range;

use genz_collective::CollectiveParams;
use genz_fabric::limits;
use genz_wire::collective::Kind;
use serde::{Deserialize, Serialize};

use crate::Area;

/// One rank's steps in a collective.
///
/// Write them in the order in which one processor would take them. The engine runs them as early as their data allows:
/// a step waits only for earlier ones that write what it uses, or read what it writes. The nth send to a rank pairs
/// with that rank's nth receive from this one.
///
/// A barrier is an all-reduce of one element that takes no bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScheduleBuilder {
    collective: Kind,
    rank: u32,
    size: u32,
    root: u32,
    input_len: usize,
    output_len: usize,
    pub(super) scratch_len: usize,
    pub(super) steps: Vec<Step>,
}

/// A range of elements in a rank's input, output or scratch space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub(super) area: Area,
    pub(super) start: usize,
    pub(super) len: usize,
}

/// A step that cannot be taken, or a case that the algorithm does not handle.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Mistake(String);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Step {
    Send { to: u32, from: Region },
    Receive { from: u32, into: Region },
    Combine { into: Region, from: Region },
    Copy { into: Region, from: Region },
    Wait,
}

impl ScheduleBuilder {
    pub(super) fn new(params: &CollectiveParams, rank: u32, size: u32) -> Self {
        let (input_len, output_len) =
            if params.kind == Kind::Barrier { (1, 1) } else { params.layout(None, 1).lengths(rank, size) };
        let (collective, root) = (params.kind, params.root);
        Self { collective, rank, size, root, input_len, output_len, scratch_len: 0, steps: Vec::new() }
    }

    /// What the ranks are to compute.
    pub fn collective(&self) -> Kind {
        self.collective
    }

    /// Whose steps these are.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// The collective's root, or 0 if it has none.
    pub fn root(&self) -> u32 {
        self.root
    }

    /// What this rank gives. It cannot be written.
    pub fn input(&self) -> Region {
        Region { area: Area::Input, start: 0, len: self.input_len }
    }

    /// What this rank gets. The steps must fill it.
    pub fn output(&self) -> Region {
        Region { area: Area::Output, start: 0, len: self.output_len }
    }

    /// New working space of `len` elements.
    pub fn scratch(&mut self, len: usize) -> Result<Region, Mistake> {
        let start = self.scratch_len;
        limits::VECTOR_BYTES.check(start.saturating_add(len) as u64).map_err(Mistake::new)?;
        self.scratch_len += len;
        Ok(Region { area: Area::Scratch, start, len })
    }

    /// Sends a region to a rank. The steps after it do not wait, unless they write that region.
    pub fn send(&mut self, to: u32, from: Region) -> Result<(), Mistake> {
        self.add(Step::Send { to, from })
    }

    /// Fills a region with the next message from a rank, which must be as long.
    pub fn receive(&mut self, from: u32, into: Region) -> Result<(), Mistake> {
        self.add(Step::Receive { from, into })
    }

    /// `into = into op from`, by the collective's operator.
    pub fn combine(&mut self, into: Region, from: Region) -> Result<(), Mistake> {
        self.add(Step::Combine { into, from })
    }

    /// `into = from`. As in the built-in algorithms, it takes no time.
    pub fn copy(&mut self, into: Region, from: Region) -> Result<(), Mistake> {
        self.add(Step::Copy { into, from })
    }

    /// Holds all later steps until all earlier ones have ended. It changes when messages leave, and not the result.
    pub fn wait(&mut self) -> Result<(), Mistake> {
        self.add(Step::Wait)
    }

    /// Where a region lies, if the three buffers are laid end to end.
    pub(super) fn addresses(&self, region: Region) -> Range<usize> {
        let base = match region.area {
            Area::Input => 0,
            Area::Output => self.input_len,
            _ => self.input_len + self.output_len,
        };
        base + region.start..base + region.start + region.len
    }

    fn add(&mut self, step: Step) -> Result<(), Mistake> {
        limits::CUSTOM_STEPS.check(self.steps.len() as u64 + 1).map_err(Mistake::new)?;
        if let Some(why) = self.problem(step) {
            return Err(Mistake(format!("rank {} cannot {step}: {why}", self.rank)));
        }
        self.steps.push(step);
        Ok(())
    }

    fn problem(&self, step: Step) -> Option<String> {
        let (from, into) = step.regions();
        let is_foreign = |region: &Region| match region.area {
            Area::Input => region.start + region.len > self.input_len,
            Area::Output => region.start + region.len > self.output_len,
            _ => region.start + region.len > self.scratch_len,
        };
        let reduces = CollectiveParams::new(self.collective, 0).reduces() || self.collective == Kind::Barrier;
        Some(match (step, from.zip(into)) {
            (Step::Send { to: peer, .. } | Step::Receive { from: peer, .. }, _) if peer >= self.size => {
                format!("the last rank is {}", self.size - 1)
            }
            (Step::Combine { .. }, _) if !reduces => format!("{} has no operator", self.collective),
            _ if from.iter().chain(&into).any(is_foreign) => "that is a region of another rank".into(),
            _ if into.is_some_and(|into| into.area == Area::Input) => "the input is read-only".into(),
            (_, Some((from, into))) if from.len != into.len => "their lengths differ".into(),
            (_, Some((from, into))) if from.area == into.area && from.start.abs_diff(into.start) < from.len => {
                "they overlap".into()
            }
            _ => return None,
        })
    }
}

impl Region {
    /// How many elements it has.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Some of its elements, counted from its own first.
    pub fn slice(self, range: Range<usize>) -> Result<Self, Mistake> {
        if range.start > range.end || range.end > self.len {
            return Err(Mistake(format!("{self} has no elements {range:?}")));
        }
        Ok(Self { start: self.start + range.start, len: range.len(), ..self })
    }

    /// It in `parts` pieces. The first are one element longer if it does not divide evenly.
    pub fn split(self, parts: u32) -> Vec<Self> {
        let part = |index| crate::algorithms::nth_part(self.start..self.start + self.len, 1, index, parts as usize);
        (0..parts as usize).map(part).map(|part| Self { start: part.start, len: part.len(), ..self }).collect()
    }
}

impl Mistake {
    /// One of the algorithm's own, such as "it needs a power of two ranks".
    pub fn new(why: impl Display) -> Self {
        Self(why.to_string())
    }
}

impl Step {
    /// What it only reads, and what it writes.
    pub fn regions(self) -> (Option<Region>, Option<Region>) {
        match self {
            Self::Send { from, .. } => (Some(from), None),
            Self::Receive { into, .. } => (None, Some(into)),
            Self::Combine { into, from } | Self::Copy { into, from } => (Some(from), Some(into)),
            Self::Wait => (None, None),
        }
    }
}

impl Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}:{}]", format!("{:?}", self.area).to_lowercase(), self.start, self.start + self.len)
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Send { to, from } => write!(f, "send {from} to rank {to}"),
            Self::Receive { from, into } => write!(f, "receive {into} from rank {from}"),
            Self::Combine { into, from } => write!(f, "combine {from} into {into}"),
            Self::Copy { into, from } => write!(f, "copy {from} into {into}"),
            Self::Wait => f.write_str("wait"),
        }
    }
}
