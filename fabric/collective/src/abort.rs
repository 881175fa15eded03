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

/// The `rank` of a cause that concerns no member.
pub const NO_RANK: u32 = 0xff_ffff;
/// The `node` of a mismatch whose other side is not known.
pub const NO_NODE: GlobalId = GlobalId(u32::MAX);

impl AbortReason {
    /// Whether a member asked for it, as against a fault.
    pub fn is_abort(&self) -> bool {
        self.cause.code == CauseCode::Requested
    }

    /// The reason in words, with `node` as the name of its cause's node.
    pub fn describe(&self, node: &str) -> String {
        let Cause { code, field, rank, first, second, .. } = self.cause;
        let missing = format!("{} {}", if self.missing.len() == 1 { "rank" } else { "ranks" }, self.missing);
        let who = if rank == NO_RANK { format!("a member behind {node}") } else { format!("rank {rank}") };
        match code {
            CauseCode::Requested if self.all => format!("{who} aborted all of the group's collectives"),
            CauseCode::Requested => format!("{who} aborted the collective"),
            CauseCode::Timeout if self.missing.is_empty() => {
                format!("{who} timed out, though no rank was found missing")
            }
            CauseCode::Timeout => format!("timed out waiting for {missing}"),
            CauseCode::Mismatch if field == Field::None => {
                format!(
                    "{who} and another member disagree on the algorithm, its tiles, the filter or the skew settings"
                )
            }
            CauseCode::Mismatch => match spelled(field, second).zip(spelled(field, first)) {
                Some((theirs, ours)) if first != second => {
                    let other = if rank == NO_RANK { "another" } else { node };
                    format!("members disagree on the {field}: {who} has {theirs}, and {other} has {ours}")
                }
                _ => format!("{who} and another member disagree on the {field}"),
            },
            _ if self.missing.is_empty() => format!("{node} does not answer"),
            _ => format!("{node} does not answer; missing: {missing}"),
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
