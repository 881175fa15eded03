//! MLCommons' Chakra format: a run of protobuf records, each after its length. `docs/traces.md` lists what is read.

mod read;
mod records;
mod write;

use genz_wire::collective::Kind;

pub use self::read::{Device, read};
pub use self::write::write;

/// The collectives, by their `comm_type`. Chakra has two codes for a reduce-scatter.
const KINDS: [Kind; 10] = [
    Kind::AllReduce,
    Kind::Reduce,
    Kind::AllGather,
    Kind::Gather,
    Kind::Scatter,
    Kind::Broadcast,
    Kind::AllToAll,
    Kind::ReduceScatter,
    Kind::ReduceScatter,
    Kind::Barrier,
];

/// Part of the name of the node whose input lists the process groups.
const GROUPS_NODE: &str = "process_group:init";

/// The value of `genz_op` for an operator of the program's own.
const USER_OP: &str = "user";

/// An entry of that list.
#[derive(serde::Serialize, serde::Deserialize)]
struct ListedGroup {
    pg_name: String,
    #[serde(default)]
    pg_desc: Option<String>,
    #[serde(default)]
    ranks: Vec<u32>,
}
