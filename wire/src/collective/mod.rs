//! CollectiveReq and CollectiveRsp. The opcodes are Gen-Z's; **the bodies are this project's own**.

mod codec;
mod codes;

use serde::{Deserialize, Serialize};

pub use codec::{Acked, Collective};
pub use codes::{
    Activate, Algorithm, CauseCode, DataType, Field, Filter, Flow, Kind, Op, Skew, Transfer, Trigger, UnknownWord,
};

use crate::{GlobalId, Header};

/// What every collective packet carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// The common header.
    pub header: Header,
    /// CollectiveRsp if set, else CollectiveReq.
    pub response: bool,
    /// The collective, or the control message.
    pub kind: Kind,
    /// How the request moves through the tree.
    pub flow: Flow,
    /// Whether the responder runs its completion handler.
    pub ch: bool,
    /// A question about what has arrived, or the answer to one.
    pub poll: bool,
    /// The responder's context, 24 bits.
    pub rspctxid: u32,
    /// The requester's context, 24 bits.
    pub reqctxid: u32,
    /// Tells this group from earlier ones with the same id.
    pub epoch: u16,
    /// The Collective Group ID, 20 bits.
    pub group: u32,
    /// The phase within the collective, 12 bits.
    pub phase: u16,
    /// The Collective ID.
    pub collective: u32,
    /// The payload's place in the whole.
    pub segment: u32,
    /// 21 bits: members counted by a response, or in a request (`contributors`) those whose data it holds.
    pub responders: u32,
    /// The type of the elements.
    pub data_type: Option<DataType>,
    /// The reduction's operator.
    pub op: Option<Op>,
    /// Map-reduce's filter.
    pub filter: Option<Filter>,
    /// A float overflowed on the way to this payload.
    pub overflow: bool,
    /// An invalid float operation took place on the way to this payload.
    pub invalid: bool,
    /// The ends of an addressed request.
    pub route: Option<Route>,
}

/// The two ranks of an addressed request, 24 bits each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The rank that it goes to.
    pub target: u32,
    /// The rank that it comes from.
    pub origin: u32,
}

/// What members must agree on, too long to repeat in every segment.
///
/// It may gain fields, so start from [`Descriptor::default`] and set those that are needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Descriptor {
    /// The root rank, 24 bits.
    pub root: u32,
    /// The collective that is described, which in a control message differs from the packet's kind.
    pub subject: Kind,
    /// Whether this is the collective's last phase.
    pub last: bool,
    /// The number of elements.
    pub count: u32,
    /// The number of segments.
    pub segments: u32,
    /// The ranks that a first phase needs, 24 bits.
    pub quorum: u32,
    /// What moves the data.
    pub algorithm: Algorithm,
    /// What is done about late members.
    pub skew: Skew,
    /// How data reaches the fabric.
    pub transfer: Transfer,
    /// The number of tiles in a pipelined schedule, 24 bits.
    pub tiles: u32,
    /// When a later phase starts.
    pub trigger: Trigger,
    /// Who starts a solo collective.
    pub activate: Activate,
    /// How much longer to wait once the quorum is there.
    pub grace_ns: u64,
    /// A digest of the members' counts if they differ, and otherwise 0. `count` is then the greatest.
    pub counts: u32,
    /// The filter's reference value: one element, zero-extended.
    pub reference: Option<[u8; 32]>,
}

/// Why a collective was aborted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// What happened.
    pub code: CauseCode,
    /// In a mismatch, what differs.
    pub field: Field,
    /// The rank concerned, 24 bits.
    pub rank: u32,
    /// The node concerned.
    pub node: GlobalId,
    /// In a mismatch, one of the two values.
    pub first: u64,
    /// In a mismatch, the other.
    pub second: u64,
}
