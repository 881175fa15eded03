//! What a new plan carries over from the one that it replaces. [`crate::recovery`] decides it.

use std::collections::BTreeMap;

use genz_fabric::Time;
use serde::{Deserialize, Serialize};

use crate::{AbortReason, CollectiveParams, RankSet};

/// What a plan takes over from the one that it replaces.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Handover {
    /// A collective that ended for any member ends for all (P13).
    pub ended: BTreeMap<u64, AbortReason>,
    /// An accelerated collective that is in neither map starts again.
    pub resumed: BTreeMap<u64, Resumption>,
    /// When the group last left a tree of accelerators.
    pub since: Time,
}

/// How one collective goes on.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resumption {
    /// All that any member had heard of. The last phase is the one that runs.
    pub activations: Option<Activations>,
    /// A member that posted what the phases were started with, to name in a mismatch (P15).
    pub witness: Option<u32>,
    /// A member that has the result of that phase, where others lack it (P24).
    pub holder: Option<(u32, HeldResult)>,
    /// Whether some member has the final result, so that it is too late for an abort (P13).
    pub is_committed: bool,
}

/// The phases that a tree root has started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activations {
    /// What they were started with.
    pub params: CollectiveParams,
    /// The members of the first phase, and of the latest ones.
    pub phases: BTreeMap<u16, RankSet>,
}

/// All about a result but its bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the flags are named as on the wire")]
pub struct HeldResult {
    /// The phase that gave it.
    pub phase: u16,
    /// Whether it is the collective's, and not a partial one.
    pub is_final: bool,
    pub overflow: bool,
    pub invalid: bool,
    pub ch: bool,
}

impl Activations {
    /// The latest phase, and its members.
    pub fn latest(&self) -> (u16, &RankSet) {
        self.phases.last_key_value().map(|(&phase, members)| (phase, members)).expect("an activation has a phase")
    }

    /// Forgets the phases that are not needed to run `phase`.
    pub fn forget_before(&mut self, phase: u16) {
        self.phases.retain(|&index, _| index == 0 || index + 1 >= phase);
    }
}
