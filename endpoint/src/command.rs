//! What a program tells its endpoint, and what it hears back.

use std::sync::Arc;

use genz_collective::recovery::Progress;
use genz_collective::{AbortReason, CollectiveParams, Counts, Diagnosis, GroupPlan, Health, RankSet};
use genz_fabric::Time;
use genz_schedule::Schedule;
use genz_wire::collective::Cause;
use serde::{Deserialize, Serialize};

use crate::Buffer;

/// From a program, or from the manager. A `token` is the program's own name for an operation, and comes back with it.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Command {
    /// Become `rank` of a group or, if the plan has a handover, go on under it.
    Join { plan: Arc<GroupPlan>, rank: u32 },
    /// Forget a group; its open collectives end with [`Error::NoSuchGroup`].
    Leave { group: u32 },
    /// Leave the group's tree until the next plan comes. Answered by [`Event::Suspended`].
    Suspend { group: u32 },
    /// The group cannot go on.
    Fail { group: u32, reason: AbortReason },
    /// Tell the neighbours in the group's tree of a recovery.
    Announce { group: u32, cause: Cause },
    /// What has failed, and what the routes now avoid.
    Health(Arc<Health>),
    /// Post the group's next collective. Every member must post the same ones in the same order.
    Post(Box<Post>),
    /// Enter a collective that was posted ahead.
    Enter { group: u32, token: u64 },
    /// End collectives at every member.
    Abort { group: u32, target: AbortTarget },
    /// Send a tagged message to rank `to`.
    Send { group: u32, token: u64, to: u32, tag: u32, buffer: Buffer },
    /// Receive a message into `buffer`; `None` matches any.
    Receive { group: u32, token: u64, from: Option<u32>, tag: Option<u32>, buffer: Buffer },
    /// The program computes `until` then, which holds up schedules that run on the host.
    Compute { until: Time },
}

/// Which collectives to abort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AbortTarget {
    /// The one posted with this token, if it is still open.
    Token(u64),
    /// This member's oldest open one or, if it has none, the one that it would post next.
    Oldest,
    /// All that any member has posted: an All-Abort.
    All,
}

/// One member's part in a collective.
#[derive(Debug, Serialize, Deserialize)]
pub struct Post {
    /// The group's id.
    pub group: u32,
    /// The program's name for it.
    pub token: u64,
    /// What the members agree on.
    pub params: CollectiveParams,
    /// What this rank gives, of the length that [`crate::Sizes`] states. Ignored where it gives nothing.
    pub input: Buffer,
    /// Where the result goes. One of another length is replaced, so an empty one will do.
    pub output: Buffer,
    /// Sets CH on this member's requests.
    pub ch: bool,
    /// Hands it to the offload engine without entering it. A solo collective can then run before [`Command::Enter`].
    pub ahead: bool,
    /// A schedule to run in place of the parameters' algorithm. A GOAL file's is posted as a barrier: it runs on the
    /// buffers as they are, and its messages are cut to fit.
    pub schedule: Option<Arc<Schedule>>,
    /// The blocks' lengths, where the parameters say that they differ.
    pub counts: Option<Arc<Counts>>,
}

/// To a program, or to the manager.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Event {
    /// Where this member stood when it left the plan with this epoch.
    Suspended { group: u32, epoch: u16, progress: Box<Progress> },
    /// A host algorithm needs a tree for its control messages, and the accelerators' has broken.
    TreeBroken { group: u32 },
    /// A death has ended the group for this member.
    GroupFailed { group: u32, reason: AbortReason },
    /// The first phase of a two-phase collective has ended, with this rank in it.
    Partial { group: u32, token: u64, at: Time, contributors: RankSet, output: Buffer },
    /// A collective has ended. Every post gets exactly one.
    Completed(Box<Completion>),
    /// A message's last packet has left, or it cannot be sent.
    Sent { group: u32, token: u64, result: Result<(), Error>, buffer: Buffer },
    /// A message has arrived, or cannot.
    Received { group: u32, token: u64, result: Result<Envelope, Error>, buffer: Buffer },
}

/// Where a message came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    /// The sender's rank.
    pub from: u32,
    /// Its tag.
    pub tag: u32,
    /// Its length in bytes.
    pub len: usize,
}

/// The end of a collective at one member.
#[derive(Debug, Serialize, Deserialize)]
pub struct Completion {
    /// The group's id.
    pub group: u32,
    /// As posted.
    pub token: u64,
    /// When the program entered it.
    pub entered: Time,
    /// When it ended.
    pub done: Time,
    /// What came of it.
    pub result: Result<Outcome, Error>,
    /// As posted, for reuse.
    pub input: Buffer,
    /// The result, if there is one.
    pub output: Buffer,
}

/// A collective that gave its result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// Members whose part is in the result, the root among them.
    pub responders: u32,
    /// The ranks in the first phase, unless the skew mode is `wait`.
    pub contributors: Option<RankSet>,
    /// A float overflowed.
    pub overflow: bool,
    /// A float operation was invalid.
    pub invalid: bool,
    /// A requester set CH: the program's completion handler is to be called, once.
    pub call_handler: bool,
}

/// Why an operation gave no result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// The group ended it.
    #[error("{}", reason.describe(diagnosis))]
    Ended {
        /// The cause and the missing ranks.
        reason: AbortReason,
        /// What lies behind it.
        diagnosis: Box<Diagnosis>,
    },
    /// It was refused as posted. A refused collective takes no number, so the other members go on waiting.
    #[error("{0}")]
    Refused(String),
    /// The endpoint is not, or no longer, in the group.
    #[error("this endpoint is not a member of group {0}")]
    NoSuchGroup(u32),
}

impl Post {
    /// The completion of one that never began.
    pub(crate) fn refused(self, now: Time, error: Error) -> Completion {
        let Self { group, token, input, output, .. } = self;
        Completion { group, token, entered: now, done: now, result: Err(error), input, output }
    }

    /// A collective that is entered at once, without CH.
    pub fn new(group: u32, token: u64, params: CollectiveParams, input: Buffer) -> Self {
        Self {
            group,
            token,
            params,
            input,
            output: Buffer::default(),
            ch: false,
            ahead: false,
            schedule: None,
            counts: None,
        }
    }
}
