//! A scenario's workloads, checked and ready to run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use genz_endpoint::Buffer;
use genz_fabric::Span;
use genz_fabric::rng::{Rng, mix};
use genz_scenario::{Driver, Group, Workload, draw_lateness};
use genz_schedule::Schedule;
use genz_wire::collective::Skew;

use super::arrivals::Arrivals;
use super::posting::Posting;
use super::trace_job::TraceJob;

/// The longest result that is checked in every iteration on namespaces, where checking takes the endpoint's own time.
const SMALL_BYTES: u64 = 4096;

/// How many different inputs a short vector takes in turn, so that data from another iteration shows as wrong.
const VARIANTS: u64 = 3;

/// A scenario's workloads, checked, with their files read. Every endpoint shares it.
#[allow(missing_docs, reason = "the other fields are the scenario's")]
pub struct JobSet {
    pub jobs: Vec<Job>,
    /// With their ranks spelled out. The first is `all`.
    pub groups: Vec<Group>,
    pub ranks: u32,
    pub rounds: u64,
    pub seed: u64,
    pub driver: Driver,
    pub verify: bool,
    pub timing_only: bool,
    /// Every end of a collective is reported whole, even where it repeats an earlier one.
    pub report_all: bool,
}

/// One workload, ready to run.
pub struct Job {
    /// With `name`, `root` and `warmup` filled in.
    pub workload: Workload,
    /// An index into [`JobSet::groups`].
    pub group: usize,
    /// Jobs of one stage run at once.
    pub stage: u32,
    /// For the whole group, with the root as a rank in it.
    pub posting: Posting,
    /// What the ranks that disagree post.
    pub dissent: BTreeMap<u32, Posting>,
    /// The longest input or result of a rank.
    pub bytes: u64,
    /// The schedules of a GOAL file or a custom algorithm, by rank in the group.
    pub schedules: Vec<Arc<Schedule>>,
    /// All the computation in them.
    pub computing: Span,
    /// A whole job, in place of a collective. The job's own group then carries its messages.
    pub trace: Option<TraceJob>,
    /// The slow ranks, each with how many times as long its computations take.
    pub slowness: BTreeMap<u32, f64>,
    /// What was read from the input folder, by rank.
    pub(super) inputs: Option<BTreeMap<u32, Vec<u8>>>,
    pub(super) arrivals: Option<Arrivals>,
}

impl JobSet {
    /// What a job's members post, when they are only these of its group.
    pub fn posting_among(&self, job: usize, members: &[u32]) -> Posting {
        let Job { posting, workload, group, .. } = &self.jobs[job];
        let (all, present) = (&self.groups[*group].ranks, BTreeSet::from_iter(members));
        // A list has one row.
        let stays = |index: usize, len: usize| {
            present.contains(&all[index % all.len()]) && (len == all.len() || present.contains(&all[index / all.len()]))
        };
        let counts = posting.counts.as_ref().map(|(given, _)| {
            (0..given.len()).filter(|&index| stays(index, given.len())).map(|index| given[index]).collect()
        });
        Posting::new(posting.params, counts, workload, members)
    }

    /// What `rank` gives to a job in the iterations that have this variant.
    pub fn input(&self, job: usize, rank: u32, variant: u64, len: usize) -> Buffer {
        let Job { inputs, posting: Posting { params, .. }, .. } = &self.jobs[job];
        let mut buffer = Buffer::zeroed(len, self.timing_only);
        match (buffer.bytes_mut(), inputs.as_ref().and_then(|inputs| inputs.get(&rank))) {
            (None, _) => {}
            (Some(bytes), Some(given)) => bytes.iter_mut().zip(given).for_each(|(to, from)| *to = *from),
            (Some(bytes), None) => {
                let seed = self.seed ^ mix(job as u64 * VARIANTS + variant);
                genz_reduce::fill_seeded(params.data_type, seed, rank, bytes);
            }
        }
        buffer
    }

    /// How long `rank` computes before it enters an iteration.
    pub fn computation(&self, job: usize, rank: u32, iteration: u64) -> Span {
        let mut rng = Rng::stream(mix(!self.seed ^ mix(iteration)), (job as u64) << 32 | u64::from(rank));
        let Workload { compute, drawn_compute, .. } = self.jobs[job].workload;
        self.jobs[job].stretch(rank, drawn_compute.map_or(compute, |drawn| draw_lateness(drawn, &mut rng)))
    }

    /// How much later than that it enters.
    pub fn lateness(&self, job: usize, rank: u32, iteration: u64) -> Span {
        let Job { workload, arrivals, .. } = &self.jobs[job];
        let measured = arrivals.as_ref().map_or(Span::ZERO, |arrivals| arrivals.lateness(rank, iteration));
        // A draw depends on nothing that the run does, so every algorithm and skew mode meets the same arrivals.
        let mut rng = Rng::stream(mix(self.seed ^ mix(iteration)), (job as u64) << 32 | u64::from(rank));
        let applies =
            workload.late.iter().filter(|late| late.ranks.is_empty() || late.ranks.binary_search(&rank).is_ok());
        applies.fold(measured, |sum, late| sum + draw_lateness(late.by, &mut rng))
    }

    /// Where a job's results go. Jobs that name the same folder each get their own inside it.
    pub fn output_folder(&self, job: usize) -> Option<PathBuf> {
        let Workload { output, name, .. } = &self.jobs[job].workload;
        let folder = output.as_ref()?;
        if self.jobs.iter().filter(|other| other.workload.output == *output).count() == 1 {
            return Some(folder.clone());
        }
        let plain = name.chars().all(|c| c.is_alphanumeric() || "-_ ".contains(c));
        Some(folder.join(if plain { name.clone() } else { format!("workload.{}", job + 1) }))
    }

    /// The longest that a rank may stay in any one collective.
    pub fn longest_timeout(&self) -> Span {
        self.jobs.iter().map(|job| job.workload.timeout).max().unwrap_or_default()
    }

    /// Whether a job's results are looked at in every iteration, and not only in its last.
    pub fn checks_each(&self, job: usize) -> bool {
        self.report_all || (self.verify && (self.driver == Driver::Sim || self.jobs[job].bytes <= SMALL_BYTES))
    }
}

impl Job {
    /// How long a computation takes at `rank`.
    pub fn stretch(&self, rank: u32, span: Span) -> Span {
        match self.workload.compute_scale * self.slowness.get(&rank).unwrap_or(&1.0) {
            1.0 => span,
            factor => Span::from_ps((span.as_ps() as f64 * factor).round() as u64),
        }
    }

    /// How many iterations a rank may have entered at once. In a trace that setting is for each process group.
    pub fn outstanding(&self) -> u32 {
        if self.trace.is_some() { 1 } else { self.workload.outstanding }
    }

    /// Untimed iterations. Serial numbers count these first, and then the timed ones.
    pub fn warmup(&self) -> u64 {
        self.workload.warmup.unwrap_or(0)
    }

    /// The most iterations that a rank has posted at once.
    pub fn depth(&self) -> u32 {
        self.outstanding().max(if self.posting.params.skew == Skew::Solo { self.workload.ahead } else { 0 })
    }

    /// Which input the iteration with this serial number has.
    pub fn variant(&self, serial: u64) -> u64 {
        serial % self.variants()
    }

    pub(super) fn variants(&self) -> u64 {
        if self.inputs.is_none() && self.bytes <= SMALL_BYTES { VARIANTS } else { 1 }
    }
}
