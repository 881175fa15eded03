//! How a collective can end without a result, and the words for it.

use genz_wire::GlobalId;
use genz_wire::collective::{Algorithm, Cause, CauseCode, DataType, Field, Kind, Op, Skew, Transfer};
use serde::{Deserialize, Serialize};

use crate::RankSet;

/// Why a collective ended without a result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AbortReason {
    /// Whether it was aimed at all of the group's collectives.
    pub all: bool,
    /// What happened, and the rank or node that it concerns.
    pub cause: Cause,
    /// The ranks that had not entered, or that no longer answer.
    pub missing: RankSet,
}

/// What a member adds to an [`AbortReason`] from what it knows of the fabric.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The name of the cause's node.
    pub node: String,
    /// That node's rank, if it is a member.
    pub node_rank: Option<u32>,
    /// Whether that node is dead or cut off, as against merely behind a broken route.
    pub is_node_lost: bool,
    /// A clause for each known failure that the group has met.
    pub failed: Vec<String>,
    /// Whether recovery is off, and would have saved the collective.
    pub is_recoverable: bool,
}

/// The `second` of a timeout's cause, when some member's data was still moving (P16).
pub const STILL_MOVING: u64 = u64::MAX;
/// The `rank` of a cause that concerns no member.
pub const NO_RANK: u32 = 0xff_ffff;
/// The `node` of a mismatch whose other side is not known.
pub const NO_NODE: GlobalId = GlobalId(u32::MAX);

impl AbortReason {
    /// Whether a member asked for it, as against a fault.
    pub fn is_abort(&self) -> bool {
        self.cause.code == CauseCode::Requested
    }

    /// Whether it is a timeout that came while data was still moving.
    pub fn is_slow(&self) -> bool {
        (self.cause.code, self.cause.second) == (CauseCode::Timeout, STILL_MOVING)
    }

    /// The reason in words.
    pub fn describe(&self, diagnosis: &Diagnosis) -> String {
        let who = match self.cause.rank {
            NO_RANK => format!("a member behind {}", diagnosis.node),
            rank => format!("rank {rank}"),
        };
        match self.cause.code {
            CauseCode::Requested if self.all => format!("{who} aborted all of the group's collectives"),
            CauseCode::Requested => format!("{who} aborted the collective"),
            CauseCode::Mismatch => self.describe_mismatch(&who, diagnosis),
            CauseCode::Timeout if diagnosis.failed.is_empty() => self.describe_timeout(),
            _ => self.describe_failure(diagnosis),
        }
    }

    fn describe_mismatch(&self, who: &str, diagnosis: &Diagnosis) -> String {
        let Cause { field, rank, node, first, second, .. } = self.cause;
        let other = match diagnosis.node_rank {
            Some(other) if other != rank => format!("rank {other}"),
            None if rank != NO_RANK && node != NO_NODE => diagnosis.node.clone(),
            _ => "another member".into(),
        };
        match spelled(field, second).zip(spelled(field, first)) {
            Some((theirs, ours)) if first != second => {
                format!("members disagree on the {field}: {who} has {theirs}, and {other} has {ours}")
            }
            _ if field == Field::None => {
                format!("{who} and {other} disagree on the algorithm, its tiles, the filter or the skew settings")
            }
            _ => format!("{who} and {other} disagree on the {field}"),
        }
    }

    fn describe_timeout(&self) -> String {
        if !self.missing.is_empty() {
            format!("timed out waiting for {}", self.missing.listed())
        } else if self.is_slow() {
            "timed out while data was still moving; the fabric is slow for this much, so give it a longer timeout"
                .into()
        } else if self.all {
            "timed out before the group could say who is missing; this fabric's round trip needs a longer timeout"
                .into()
        } else {
            "timed out in a deadlock: every rank has entered, and none can go on; look at the order of their sends, \
             receives and collectives"
                .into()
        }
    }

    fn describe_failure(&self, Diagnosis { node, is_node_lost, failed, is_recoverable, .. }: &Diagnosis) -> String {
        const NAMED: usize = 4;
        let more = (failed.len() > NAMED).then(|| format!("so have {} more", failed.len() - NAMED));
        let why = Vec::from_iter(failed.iter().take(NAMED).cloned().chain(more)).join(", and ");
        let what = match (self.cause.code, self.missing.is_empty()) {
            (CauseCode::Timeout, false) => format!("the timeout was too short for the group to find that {why}"),
            _ if failed.is_empty() || why == format!("{node} has failed") => format!("{node} does not answer"),
            (_, false) if !is_node_lost => why,
            _ if *is_node_lost => format!("{node} does not answer: {why}"),
            _ => format!("the group's packets are lost on their way: {why}"),
        };
        match self.cause.code {
            _ if *is_recoverable => format!("{what}; every member is alive, so --recover would have gone on"),
            _ if self.missing.is_empty() => what,
            CauseCode::Timeout => format!("{what}, so give it a longer one; missing: {}", self.missing.listed()),
            _ => format!("{what}; missing: {}", self.missing.listed()),
        }
    }
}

fn spelled(field: Field, value: u64) -> Option<String> {
    let code = u8::try_from(value).ok();
    let name = match field {
        Field::Root | Field::Count => return Some(value.to_string()),
        Field::Kind => Kind::from_code(code?)?.name(),
        Field::Type => DataType::from_code(code?)?.name(),
        Field::Op => Op::from_code(code?)?.name(),
        Field::Algorithm => Algorithm::from_code(code?)?.name(),
        Field::Transfer => Transfer::from_code(code?)?.name(),
        Field::Skew => Skew::from_code(code?)?.name(),
        _ => return None,
    };
    Some(name.to_owned())
}
