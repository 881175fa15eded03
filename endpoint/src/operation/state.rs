//! Where one collective stands at one member. Its program and its engine each move through their own states.

use std::collections::BTreeMap;

use genz_collective::{CollectiveParams, Phase, RankSet};
use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_reduce::Flags;
use genz_wire::collective::{Algorithm, Head};

use crate::memory::{Access, Reference, Remote};
use crate::stream::Stream;
use crate::{Buffer, Error, Outcome, Path, Post, Sizes};

#[derive(Default)]
pub struct Operation {
    pub(super) program: ProgramState,
    pub engine: EngineState,
    pub(super) reported: Reported,
    /// The first activation's, or else as posted.
    pub(super) agreed: Option<AgreedParams>,
    pub(super) reference: Option<Box<ByReference>>,
    pub(super) phases: Option<Box<Phases>>,
    /// What the program is to get, with the time from which it may.
    pub(super) result: Option<(Time, Result<Outcome, Error>)>,
    /// Requests that came before their stream began, by phase, origin and segment.
    pub(super) early: BTreeMap<(u16, u32, u32), (Head, Vec<u8>)>,
    pub(super) timer: Option<WaitTimer>,
    /// The next moment at which `advance` has something to do.
    pub(super) wake: Option<Time>,
}

/// The program goes through these in order, and may leave out `Ahead`.
#[derive(Default)]
pub enum ProgramState {
    /// It is late.
    #[default]
    NotPosted,
    /// Posted and not entered. If `unattended`, the engine can do this member's whole part meanwhile.
    Ahead { post: Box<Post>, unattended: bool },
    /// Waiting for its completion since then.
    Entered { post: Box<Post>, at: Time },
    /// It has had its completion.
    Completed,
}

/// The engine waits before each piece of work, and stays in one of the last two states.
#[derive(Default)]
pub enum EngineState {
    /// For the program, or for an activation.
    #[default]
    Waiting,
    Stream(Box<Stream>),
    Remote(Box<Remote>),
    /// The offload engine runs its schedule.
    Schedule,
    Finished,
    /// The group ended it.
    Ended,
}

/// The last thing that this member has told the tree root. Each is said at most once, and in this order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reported {
    #[default]
    Nothing,
    Ready,
    Mismatch,
    Collected,
}

#[derive(Clone, Copy)]
pub struct AgreedParams {
    pub params: CollectiveParams,
    pub sizes: Sizes,
    pub path: Path,
}

/// How far a collective by reference has come.
pub struct ByReference {
    /// Of the buffer that the other members read or write.
    pub exposed: Reference,
    pub access: Access,
    pub moved: bool,
}

/// How far a skewed collective has come.
#[derive(Default)]
pub struct Phases {
    /// The members of each phase that has been activated and not begun.
    pub activated: BTreeMap<u16, RankSet>,
    pub next: u16,
    /// The members of the first phase.
    pub first: RankSet,
    /// The members whose data is in the result so far.
    pub counted: RankSet,
    pub running: Option<Phase>,
    /// The result so far, if this member was in the last phase.
    pub partial: Buffer,
    pub flags: Flags,
    /// Whether the program's output has yet to be filled from `partial`.
    pub share_due: bool,
}

/// Runs while the program or the engine waits on the group.
#[derive(Clone, Copy)]
pub struct WaitTimer {
    pub since: Time,
    pub next_keepalive: Time,
    /// How many of the steps towards the timeout have been taken.
    pub alarms: usize,
}

impl ProgramState {
    pub fn post(&self) -> Option<&Post> {
        if let Self::Ahead { post, .. } | Self::Entered { post, .. } = self { Some(post) } else { None }
    }

    pub fn post_mut(&mut self) -> Option<&mut Post> {
        if let Self::Ahead { post, .. } | Self::Entered { post, .. } = self { Some(post) } else { None }
    }

    pub fn entered(&self) -> Option<Time> {
        if let Self::Entered { at, .. } = *self { Some(at) } else { None }
    }

    pub fn is_completed(&self) -> bool {
        matches!(self, Self::Completed)
    }
}

impl EngineState {
    pub fn is_working(&self) -> bool {
        matches!(self, Self::Stream(_) | Self::Remote(_) | Self::Schedule)
    }

    /// Whether its stream or transfer has ended, and has yet to be taken in.
    #[inline]
    pub fn is_done(&self) -> bool {
        match self {
            Self::Stream(stream) => stream.is_done(),
            Self::Remote(remote) => remote.is_done(),
            _ => false,
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self, Self::Finished | Self::Ended)
    }
}

impl Operation {
    /// The program's name for it, while the program waits for it.
    pub fn token(&self) -> Option<u64> {
        self.program.post().map(|post| post.token)
    }

    /// The parameters that this member posted.
    pub fn params(&self) -> Option<&CollectiveParams> {
        self.program.post().map(|post| &post.params)
    }

    /// Its parameters, if this member has finished it by a host algorithm, which says nothing of how far the others are.
    pub fn host_params(&self) -> Option<&CollectiveParams> {
        let has_left = self.program.is_completed() && !matches!(self.engine, EngineState::Ended);
        let agreed = self.agreed.as_ref().filter(|_| has_left)?;
        (agreed.path.algorithm != Algorithm::Accelerator).then_some(&agreed.params)
    }

    /// Whether nobody can be waiting for this member's program.
    pub fn is_present(&self) -> bool {
        match self.program {
            ProgramState::NotPosted => false,
            ProgramState::Ahead { unattended, .. } => unattended || matches!(self.result, Some((_, Ok(_)))),
            ProgramState::Entered { .. } | ProgramState::Completed => true,
        }
    }

    /// Whether it holds nothing but, perhaps, an ending for a program that has yet to come.
    pub fn is_idle(&self) -> bool {
        self.engine.is_over() && self.program.post().is_none()
    }

    pub fn is_over(&self) -> bool {
        self.engine.is_over() && self.program.is_completed()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        match &self.engine {
            EngineState::Stream(stream) => earliest(self.wake, stream.deadline()),
            EngineState::Remote(remote) => earliest(self.wake, remote.deadline()),
            _ => self.wake,
        }
    }

    /// Says whether this is news to the tree root, which is then taken to have been told.
    pub(super) fn report(&mut self, what: Reported) -> bool {
        let is_news = self.reported < what;
        self.reported = self.reported.max(what);
        is_news
    }
}
