//! Where one collective stands at one member. Its program and its engine each move through their own states.

use std::collections::BTreeMap;
use std::sync::Arc;

use genz_collective::recovery::{Activations, HeldResult};
use genz_collective::{CollectiveParams, Counts, Phase};
use genz_fabric::Time;
use genz_fabric::time::earliest;
use genz_reduce::Flags;
use genz_wire::collective::{Head, Skew};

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
    pub(super) counts: Option<Arc<Counts>>,
    pub(super) reference: Option<Box<ByReference>>,
    pub(super) phases: Option<Box<Phases>>,
    /// What the program is to get, with the time from which it may.
    pub(super) result: Option<(Time, Result<Outcome, Error>)>,
    /// The latest result that the engine has had.
    pub(super) held: Option<HeldResult>,
    pub(super) retained: Option<Box<Retained>>,
    pub(super) redo: Option<Box<Redo>>,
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
pub struct Phases {
    /// Those that are to come, the first, and the last two that have begun.
    pub activations: Activations,
    /// The first that has not begun.
    pub next: u16,
    pub running: Option<Phase>,
    /// The result so far, if this member was in the last phase.
    pub partial: Buffer,
    pub flags: Flags,
    /// Whether the program's output has yet to be filled from `partial`.
    pub share_due: bool,
}

/// P24: a copy of what the others would need of this member if they had to finish the collective again.
pub struct Retained {
    /// The result if every member gets the same, and otherwise the input.
    pub data: Buffer,
    pub ch: bool,
}

/// P24: some members had the result of this collective or phase when their group recovered, and some had not.
pub struct Redo {
    /// One that had.
    pub holder: u32,
    pub held: HeldResult,
    /// Whether the holder hands its result over. Otherwise all run the collective again.
    pub is_handed_over: bool,
    /// Set if this member had it too.
    pub helper: Option<Helper>,
}

/// A member that takes part only for the others' sake.
pub struct Helper {
    /// Stands in for the program's, which may be gone.
    pub post: Post,
    pub was_finished: bool,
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

    /// When its stream or transfer last had an answer, or began to wait for one.
    pub fn last_progress(&self) -> Option<Time> {
        match self {
            Self::Stream(stream) => stream.last_progress(),
            Self::Remote(remote) => remote.last_progress(),
            _ => None,
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self, Self::Finished | Self::Ended)
    }
}

impl Operation {
    /// One of which nothing is left.
    pub fn over() -> Self {
        Self { program: ProgramState::Completed, engine: EngineState::Finished, ..Self::default() }
    }

    /// Whether accelerators carry it, as against a schedule.
    pub fn is_accelerated(&self) -> bool {
        self.agreed.is_some_and(|agreed| agreed.path.is_stream)
    }

    /// Whether its program, or the group that this one is a subgroup of, has posted it.
    pub fn is_posted(&self) -> bool {
        !matches!(self.program, ProgramState::NotPosted)
    }

    pub fn is_skewed(&self) -> bool {
        self.agreed.is_some_and(|agreed| agreed.params.skew != Skew::Wait)
    }

    pub(super) fn helper(&self) -> Option<&Helper> {
        self.redo.as_ref()?.helper.as_ref()
    }

    /// The post whose buffers the engine works on.
    pub(super) fn lender(&mut self) -> Option<&mut Post> {
        match self.redo.as_mut().and_then(|redo| redo.helper.as_mut()) {
            Some(helper) => Some(&mut helper.post),
            None => self.program.post_mut(),
        }
    }

    /// Whether this member's requests set CH.
    pub(super) fn sets_ch(&self) -> bool {
        self.helper().map(|helper| &helper.post).or(self.program.post()).is_some_and(|post| post.ch)
    }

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
        (!agreed.path.is_stream).then_some(&agreed.params)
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
