//! The id of a node, which nearly every other file needs.

use serde::{Deserialize, Serialize};

/// A node's index in its topology.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);
