//! A schedule: one rank's part in a collective, as a graph of sends, receives and computations.
//!
//! The offload engine runs it the way FFLIB runs one on Portals 4. Each step has a counter that its dependencies
//! raise, and is triggered when the counter reaches its threshold. A short [`Action::Send`] is a triggered put, a long
//! one is pulled by its receiver (a get), and [`Action::Combine`] is a triggered atomic on the endpoint's own memory.
//!
//! # What the engine promises
//!
//! 1. A step starts once all of [`Step::all`] have completed, all of [`Step::started`] have started, and one of
//!    [`Step::any`] has completed (if it names any). It starts once only. Steps that become ready together start in
//!    index order. A dependency may name a later step.
//! 2. Sends to one peer leave one after another, in the order in which they started, with no pause between them. Sends
//!    to different peers interleave by packet. A send that waits for its receiver holds back no other.
//! 3. A message takes the earliest started receive that it matches, and a receive the earliest message. Two messages
//!    from one peer never overtake each other. A message that comes before its receive, or before its run, waits.
//! 4. In an algorithm's schedule, a message that is not as long as its receive's region is a mismatch. In a GOAL
//!    file's, a longer message is cut to fit. Empty messages are sent like any other.
//! 5. A run finishes when every step that is not [`Step::optional`] has completed; the engine goes on resending
//!    what is not yet acknowledged. A schedule without steps finishes at once.
//!
//! # What a schedule promises
//!
//! 1. It passes [`Schedule::validate`], and its regions lie inside their buffers.
//! 2. It changes no byte that a send is reading: the write depends on the send, or on a message that the peer sends
//!    after receiving. Writing the value that a byte already has is allowed.
//! 3. It reads no byte of `Output` or `Scratch` that it has not written, unless the value does not matter (GOAL).

use genz_fabric::Span;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A step's position in [`Schedule::steps`].
pub type StepId = u32;

/// Most steps wait for few others.
pub type StepIds = SmallVec<[StepId; 4]>;

/// What one rank does in one phase of a collective.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    /// The graph's nodes.
    pub steps: Vec<Step>,
    /// The size of [`Area::Scratch`], which the engine provides for each run.
    pub scratch_bytes: usize,
    /// Whether it is one leg of a long schedule, and not the last. The next takes over all buffers but the scratch.
    pub is_continued: bool,
}

/// An action and what it waits for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// What to do.
    pub action: Action,
    /// All of these must have completed: GOAL's `requires`.
    pub all: StepIds,
    /// One of these must have completed, unless there are none.
    pub any: StepIds,
    /// All of these must have started: GOAL's `irequires`.
    pub started: StepIds,
    /// The run may finish without this step, and then withdraws it.
    pub optional: bool,
    /// The processor that pays for the step. Those of one rank work side by side, each at one step at a time.
    pub cpu: u8,
    /// Which of several equally good links a send takes or, on a LogGOPS machine, whose gap applies to it.
    pub nic: u8,
}

/// What a step does. Peers are ranks of the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Sends a message reliably. It completes when its last byte has left, and `from` is then free to change.
    Send {
        /// The receiver, which may be this rank.
        to: u32,
        /// What the receiver matches on.
        tag: u32,
        /// The message.
        from: Region,
    },
    /// Sends a message once to the group's multicast address: switches copy it, and nobody acknowledges or resends it.
    /// It completes when its last byte has left.
    Multicast {
        /// What the receivers match on.
        tag: u32,
        /// The message.
        from: Region,
    },
    /// Receives a message of [`Action::Send`]. It completes when all of it is in place.
    Recv {
        /// The sender; `None` takes any.
        from: Option<u32>,
        /// The tag; `None` takes any.
        tag: Option<u32>,
        /// Where the message goes.
        into: Region,
    },
    /// Receives a message of [`Action::Multicast`]. It never completes if a packet was lost or came before the run
    /// started, so the step is always [`Step::optional`].
    RecvMulticast {
        /// The sender.
        from: u32,
        /// The tag.
        tag: u32,
        /// Where the message goes.
        into: Region,
    },
    /// `into = into op from`, by the run's reduction. The regions are equally long and do not overlap.
    Combine {
        /// The left operand and the result.
        into: Region,
        /// The right operand.
        from: Region,
    },
    /// `into = from`, at no cost in time. The regions are equally long and do not overlap.
    Copy {
        /// The destination.
        into: Region,
        /// The source.
        from: Region,
    },
    /// Has a subgroup that this rank is in sum a region, in its place.
    AllReduce {
        /// The subgroup's id.
        group: u32,
        /// This rank's part, and then the result.
        into: Region,
    },
    /// Keeps the step's processor busy. `Calc(Span::ZERO)` only joins dependencies.
    Calc(Span),
}

/// A range of bytes in one of a run's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// Which buffer.
    pub buffer: Area,
    /// The first byte.
    pub offset: usize,
    /// How many bytes.
    pub len: usize,
}

/// The buffers of a run. In a reduction all four hold elements in their carried form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Area {
    /// What this rank gives. Read-only.
    Input,
    /// What this rank gets.
    Output,
    /// Working space.
    Scratch,
    /// The result of the earlier phases. Read-only.
    Partial,
}

/// Why a schedule cannot be run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    /// A dependency names a step that does not exist.
    #[error("step {step} depends on step {missing}, which does not exist")]
    Dependency {
        /// The step at fault.
        step: StepId,
        /// What it names.
        missing: StepId,
    },
    /// A peer is outside the group.
    #[error("step {step} names rank {rank}, but the group has {ranks} ranks")]
    Peer {
        /// The step at fault.
        step: StepId,
        /// What it names.
        rank: u32,
        /// The group's size.
        ranks: u32,
    },
    /// A region is unusable.
    #[error("step {step} {problem}")]
    Region {
        /// The step at fault.
        step: StepId,
        /// What is wrong, as the rest of a sentence.
        problem: &'static str,
    },
    /// Each of these steps waits for the next, and the last for the first.
    #[error("steps {0:?} wait for each other in a cycle")]
    Cycle(Vec<StepId>),
}

impl Schedule {
    /// Checks what can be checked without the peers' schedules or the buffers, for a group of `ranks`.
    pub fn validate(&self, ranks: u32) -> Result<(), Invalid> {
        for (id, step) in (0..).zip(&self.steps) {
            if let Some(missing) = step.dependencies().find(|&other| other as usize >= self.steps.len()) {
                return Err(Invalid::Dependency { step: id, missing });
            }
            if let Some(rank) = step.action.peer().filter(|&rank| rank >= ranks) {
                return Err(Invalid::Peer { step: id, rank, ranks });
            }
            if let Some(problem) = self.region_problem(step.action) {
                return Err(Invalid::Region { step: id, problem });
            }
        }
        self.cycle().map_or(Ok(()), |cycle| Err(Invalid::Cycle(cycle)))
    }

    fn region_problem(&self, action: Action) -> Option<&'static str> {
        let (reads, writes) = (action.reads(), action.writes());
        if writes.is_some_and(|into| matches!(into.buffer, Area::Input | Area::Partial)) {
            return Some("writes to a read-only buffer");
        }
        if reads.iter().chain(&writes).any(|r| r.buffer == Area::Scratch && r.end() > self.scratch_bytes) {
            return Some("reaches past the end of the scratch buffer");
        }
        let (from, into) = reads.zip(writes)?;
        (from.len != into.len || from.overlaps(into)).then_some("has regions that overlap or differ in length")
    }

    /// A depth-first search with its own stack, since a file may chain a million steps.
    fn cycle(&self) -> Option<Vec<StepId>> {
        #[derive(Clone, Copy, PartialEq)]
        enum Mark {
            New,
            OnPath,
            Done,
        }
        let mut marks = vec![Mark::New; self.steps.len()];
        let mut path = Vec::new();
        for first in 0..self.steps.len() {
            if marks[first] == Mark::New {
                marks[first] = Mark::OnPath;
                path.push((first as StepId, self.steps[first].dependencies()));
            }
            while let Some((step, rest)) = path.last_mut() {
                match rest.next().map(|next| (next, marks[next as usize])) {
                    Some((next, Mark::New)) => {
                        marks[next as usize] = Mark::OnPath;
                        path.push((next, self.steps[next as usize].dependencies()));
                    }
                    Some((next, Mark::OnPath)) => {
                        return Some(path.iter().map(|&(id, _)| id).skip_while(|&id| id != next).collect());
                    }
                    Some((_, Mark::Done)) => {}
                    None => {
                        marks[*step as usize] = Mark::Done;
                        path.pop();
                    }
                }
            }
        }
        None
    }
}

impl Step {
    /// A step that waits for nothing.
    pub fn new(action: Action) -> Self {
        Self {
            action,
            all: StepIds::new(),
            any: StepIds::new(),
            started: StepIds::new(),
            optional: false,
            cpu: 0,
            nic: 0,
        }
    }

    /// Every step that this one names, in any way.
    pub fn dependencies(&self) -> impl Iterator<Item = StepId> + '_ {
        self.all.iter().chain(&self.any).chain(&self.started).copied()
    }
}

impl Action {
    /// The one rank at the other end, if there is one.
    pub fn peer(self) -> Option<u32> {
        match self {
            Self::Send { to: rank, .. } | Self::RecvMulticast { from: rank, .. } => Some(rank),
            Self::Recv { from, .. } => from,
            _ => None,
        }
    }

    /// The region that is only read.
    pub fn reads(self) -> Option<Region> {
        match self {
            Self::Send { from, .. } | Self::Multicast { from, .. } => Some(from),
            Self::Combine { from, .. } | Self::Copy { from, .. } => Some(from),
            _ => None,
        }
    }

    /// The region that is written.
    pub fn writes(self) -> Option<Region> {
        match self {
            Self::Recv { into, .. } | Self::RecvMulticast { into, .. } => Some(into),
            Self::Combine { into, .. } | Self::Copy { into, .. } | Self::AllReduce { into, .. } => Some(into),
            _ => None,
        }
    }
}

impl Region {
    /// `len` bytes of `buffer`, from `offset`.
    pub const fn new(buffer: Area, offset: usize, len: usize) -> Self {
        Self { buffer, offset, len }
    }

    /// One past the last byte.
    pub const fn end(self) -> usize {
        self.offset.saturating_add(self.len)
    }

    /// The bytes' positions in their buffer.
    pub const fn range(self) -> std::ops::Range<usize> {
        self.offset..self.end()
    }

    /// Whether the two share a byte.
    fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer && self.offset.max(other.offset) < self.end().min(other.end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting(action: Action, all: &[StepId]) -> Step {
        Step { all: all.into(), ..Step::new(action) }
    }

    fn check(steps: Vec<Step>) -> Result<(), String> {
        Schedule { steps, scratch_bytes: 8, is_continued: false }.validate(2).map_err(|error| error.to_string())
    }

    #[test]
    fn a_cycle_is_named_without_the_steps_that_lead_to_it() {
        let join = |all| waiting(Action::Calc(Span::ZERO), all);
        assert_eq!(check(vec![join(&[1]), join(&[2]), join(&[])]), Ok(()));
        let cycle = check(vec![join(&[1]), join(&[2]), join(&[1])]);
        assert_eq!(cycle.unwrap_err(), "steps [1, 2] wait for each other in a cycle");
        assert_eq!(check(vec![join(&[1])]).unwrap_err(), "step 0 depends on step 1, which does not exist");
    }

    #[test]
    fn regions_and_peers_are_checked() {
        let scratch = |offset, len| Region::new(Area::Scratch, offset, len);
        let problem = |action| check(vec![Step::new(action)]).err().unwrap_or_default();
        assert_eq!(problem(Action::Copy { into: scratch(0, 4), from: scratch(4, 4) }), "");
        assert!(problem(Action::Copy { into: scratch(0, 4), from: scratch(3, 4) }).contains("overlap"));
        assert!(problem(Action::Copy { into: scratch(0, 4), from: scratch(5, 4) }).contains("past the end"));
        let input = Region::new(Area::Input, 0, 4);
        assert!(problem(Action::Recv { from: None, tag: None, into: input }).contains("read-only"));
        assert!(problem(Action::Send { to: 2, tag: 0, from: input }).contains("rank 2"));
    }
}
