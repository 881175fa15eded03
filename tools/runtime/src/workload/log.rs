//! What a rank remembers of its collectives until the supervisor takes it, in bounded memory.

#![allow(missing_docs, reason = "fields without a comment are named as in a report")]

use std::sync::Arc;

use genz_collective::{GroupPlan, RankSet};
use genz_endpoint::Error;
use genz_fabric::rng::mix;
use genz_fabric::{Span, Time};
use genz_trace::StepId;
use serde::{Deserialize, Serialize};

use super::Posting;

/// Part of a rank's history.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Log {
    /// One for each timed collective.
    pub records: Vec<Record>,
    /// The ends that told the rank something new.
    pub samples: Vec<Sample>,
    /// Only in the last log of a generation.
    pub totals: Vec<Totals>,
    /// Only there too: each job that is a trace, and the times of its steps in its last iteration.
    pub replays: Vec<(u32, Vec<StepTime>)>,
    /// Whom the endpoint was waiting for, if a collective came near its timeout.
    pub waits: Vec<String>,
    /// The bytes in `samples`.
    pub sample_bytes: usize,
}

/// One rank's stay in one timed collective.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Record {
    pub job: u32,
    pub iteration: u64,
    /// The computation before it, which counts as part of it.
    pub computed: Span,
    pub entered: Time,
    pub partial: Option<Time>,
    pub done: Time,
    pub retransmissions: u32,
    pub status: Status,
}

/// When a step of a trace ran.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StepTime {
    pub began: Time,
    pub ended: Time,
    /// The step of the same rank whose end let it begin.
    pub cause: Option<StepId>,
}

/// The end of a collective, or of its first phase, in full.
#[derive(Debug, Serialize, Deserialize)]
pub struct Sample {
    pub job: u32,
    /// Counts the warm-up too.
    pub serial: u64,
    pub partial: bool,
    /// The group ranks of those in the first phase.
    pub contributors: Option<RankSet>,
    pub responders: u32,
    /// In a trace, the step that failed.
    pub step: Option<StepId>,
    pub result: Result<genz_endpoint::Buffer, Error>,
}

/// What one rank's collectives of one job add up to.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub job: u32,
    /// Of the last that gave a result.
    pub responders: u32,
    pub handler_calls: u64,
    /// What the endpoint sent before each timed completion, since the last of any job.
    pub packets: u64,
    /// Timed results that were the same as one sent as a sample.
    pub repeats: u64,
    /// The digests of all results that were looked at, each mixed with its serial number.
    pub history: u64,
    pub overflow: bool,
    pub invalid: bool,
}

/// One rank's end of one collective or of its first phase, for an outside checker.
#[derive(Debug)]
pub struct Observed<'a> {
    /// An index into the scenario's workloads.
    pub workload: usize,
    /// Counts the workload's warm-up and then its timed iterations, from 0.
    pub serial: u64,
    /// The scenario's ranks, by their rank in the group. All other ranks here are the group's.
    pub members: &'a [u32],
    /// The group that ran it.
    pub plan: &'a Arc<GroupPlan>,
    /// Whose end it is.
    pub member: u32,
    /// What was posted, except by those who dissent.
    pub posting: &'a Posting,
    /// What each member gave.
    pub inputs: &'a [Vec<u8>],
    /// Whether this is a first phase's result.
    pub partial: bool,
    /// Who was in the first phase, unless the skew mode is `wait`.
    pub contributors: Option<&'a [u32]>,
    /// The responder count.
    pub responders: u32,
    /// The result, or why there is none.
    pub result: Result<&'a [u8], &'a Error>,
}

/// How a run, a workload or one collective ended. Worse ends compare greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// Everything finished, and no result was wrong.
    #[default]
    Ok,
    /// A member sent an Abort or All-Abort.
    Aborted,
    /// A collective ended in an error or never ended, or a result was wrong.
    Failed,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Ok => "ok",
            Self::Aborted => "aborted",
            Self::Failed => "failed",
        })
    }
}

/// How an error counts in a report.
pub fn status(error: &Error) -> Status {
    match error {
        Error::Ended { reason, .. } if reason.is_abort() => Status::Aborted,
        _ => Status::Failed,
    }
}

/// The digests of the latest different results.
#[derive(Default)]
pub(super) struct DigestSet(Vec<u64>);

impl Log {
    pub(super) fn add_sample(&mut self, sample: Sample) {
        self.sample_bytes += size_of::<Sample>() + sample.result.as_ref().map_or(0, genz_endpoint::Buffer::len);
        self.samples.push(sample);
    }

    /// Whether it is time to hand it over. Each handing wakes the supervisor, so it is rare; but all the ranks'
    /// logs are held at once, so the more ranks, the shorter each.
    pub(super) fn is_full(&self, ranks: u32) -> bool {
        let records = ((1 << 18) / ranks as usize).clamp(8, 2048);
        self.records.len() >= records || self.sample_bytes >= records * 128
    }
}

impl DigestSet {
    const CAPACITY: usize = 16;

    /// Notes a digest, and says whether it is new.
    pub fn insert(&mut self, digest: u64) -> bool {
        let new = !self.0.contains(&digest);
        if new {
            self.0.truncate(Self::CAPACITY - 1);
            self.0.insert(0, digest);
        }
        new
    }
}

/// A result in 64 bits, along with all that decides what it should be. It is to notice accidents, not attacks.
pub(super) fn digest(variant: u64, contributors: Option<&RankSet>, responders: u32, bytes: &[u8]) -> u64 {
    let head = fold(mix(variant << 32 | u64::from(responders)), contributors.map_or(&[], RankSet::bitmap));
    fold(head, bytes)
}

fn fold(head: u64, bytes: &[u8]) -> u64 {
    let ((words, rest), head) = (bytes.as_chunks(), mix(head ^ bytes.len() as u64));
    let words = words.iter().map(|&word| u64::from_le_bytes(word)).chain(rest.iter().map(|&byte| byte.into()));
    mix(words.fold(head, |all, word| (all ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_is_a_new_result() {
        let (mut seen, clean) = (DigestSet::default(), [7; 21]);
        assert!(seen.insert(digest(0, None, 4, &clean)) && !seen.insert(digest(0, None, 4, &clean)));
        assert!(seen.insert(digest(1, None, 4, &clean)) && seen.insert(digest(0, None, 3, &clean)));
        assert!(seen.insert(digest(0, Some(&RankSet::all(2)), 4, &clean)));
        for bit in 0..clean.len() * 8 {
            let mut flipped = clean;
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(digest(0, None, 4, &flipped), digest(0, None, 4, &clean));
        }
    }
}
