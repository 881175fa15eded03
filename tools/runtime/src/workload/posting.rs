//! One collective of a workload, as its members post it.

use std::sync::Arc;

use genz_collective::{CollectiveParams, Counts};
use genz_model::Problem;
use genz_scenario::{Quorum, Workload, quorum_size};
use serde::{Deserialize, Serialize};

/// What a member posts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Posting {
    /// With the summary of `counts` in them.
    pub params: CollectiveParams,
    /// If the members' counts differ: as they were given, and as the endpoint takes them.
    pub counts: Option<(Arc<[u32]>, Arc<Counts>)>,
}

impl Posting {
    /// The posting of these `members`, with the root as a rank among them. A root that is gone is replaced by the first.
    pub(super) fn new(
        params: CollectiveParams,
        counts: Option<Vec<u32>>,
        workload: &Workload,
        members: &[u32],
    ) -> Self {
        let root = members.iter().position(|&rank| Some(rank) == workload.root).unwrap_or(0) as u32;
        Self::of_size(CollectiveParams { root, ..params }, counts, workload.quorum, members.len() as u32)
    }

    /// The posting of a group of `size`, whose root is in the parameters.
    pub(super) fn of_size(
        params: CollectiveParams,
        counts: Option<Vec<u32>>,
        quorum: Option<Quorum>,
        size: u32,
    ) -> Self {
        let table = counts.as_ref().map(|given| Arc::new(Counts::new(size as usize, given)));
        let (count, digest) = table.as_ref().map_or((params.count, 0), |table| table.summary());
        let counts = counts.map(Arc::from).zip(table);
        let quorum = quorum_size(quorum, size);
        Self { params: CollectiveParams { quorum, count, counts: digest, ..params }.normalised(), counts }
    }

    /// Refuses what the endpoints of a group of `size` would.
    pub(super) fn check(&self, size: u32) -> Result<(), String> {
        let sizes = genz_endpoint::Sizes::of(&self.params, self.table().map(Arc::as_ref), self.params.root, size);
        sizes.map(drop).map_err(|error| error.to_string())
    }

    /// What the model is to compute.
    pub fn problem(&self) -> Problem {
        let CollectiveParams { kind, data_type, op, filter, root, count, .. } = self.params;
        Problem {
            kind,
            data_type,
            op,
            filter,
            root,
            count: count as usize,
            counts: self.counts.as_ref().map(|(given, _)| Arc::clone(given)),
        }
    }

    /// The blocks' lengths, if they differ.
    pub fn table(&self) -> Option<&Arc<Counts>> {
        self.counts.as_ref().map(|(_, table)| table)
    }
}

/// A workload's settings as parameters, but for its count, its root and its filter.
pub(super) fn params_of(workload: &Workload) -> CollectiveParams {
    let Workload { collective, data_type, op, algorithm, transfer, skew, grace, activate, .. } = *workload;
    let (tiles, trigger) = (workload.tiles.unwrap_or(0), workload.late_trigger);
    CollectiveParams {
        data_type,
        op,
        algorithm,
        tiles,
        transfer,
        skew,
        grace,
        trigger,
        activate,
        ..CollectiveParams::new(collective, 0)
    }
}
