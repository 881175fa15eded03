//! Built-in workloads: a scenario checked and made ready, and the guest that plays it at each endpoint.

mod arrivals;
mod check;
pub(crate) mod log;
pub(crate) mod player;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use genz_collective::CollectiveParams;
use genz_endpoint::Buffer;
use genz_fabric::rng::{Rng, mix};
use genz_schedule::Schedule;

use self::arrivals::Arrivals;
use crate::model::Problem;
use crate::scenario::{Driver, Group, Lateness, Quorum, Workload};
use crate::{Skew, Span};

/// The longest result that is checked in every iteration on namespaces, where checking takes the endpoint's own time.
const SMALL_BYTES: u64 = 4096;

/// How many different inputs a short vector takes in turn, so that data from another iteration shows as wrong.
const VARIANTS: u64 = 3;

/// A scenario's workloads, checked, with their files read. Every endpoint shares it.
pub(crate) struct Script {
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
pub(crate) struct Job {
    /// With `name`, `root` and `warmup` filled in.
    pub workload: Workload,
    /// An index into [`Script::groups`].
    pub group: usize,
    /// Jobs of one stage run at once.
    pub stage: u32,
    /// For the whole group, with the root as a place in it.
    pub params: CollectiveParams,
    /// The parameters of the ranks that disagree.
    pub dissent: BTreeMap<u32, CollectiveParams>,
    /// The longest input or result of a rank.
    pub bytes: u64,
    /// A GOAL file's schedules, by place in the group.
    pub schedules: Vec<Arc<Schedule>>,
    /// What was read from the input folder, by rank.
    inputs: Option<BTreeMap<u32, Vec<u8>>>,
    arrivals: Option<Arrivals>,
}

impl Script {
    /// What `rank` gives to a job in the iterations that have this variant.
    pub fn input(&self, job: usize, rank: u32, variant: u64, len: usize) -> Buffer {
        let Job { inputs, params, .. } = &self.jobs[job];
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
    pub fn delay(&self, job: usize, rank: u32, iteration: u64) -> Span {
        let Job { workload, arrivals, .. } = &self.jobs[job];
        let measured = arrivals.as_ref().map_or(Span::ZERO, |arrivals| arrivals.lateness(rank, iteration));
        // A draw depends on nothing that the run does, so every algorithm and skew mode meets the same arrivals.
        let mut rng = Rng::stream(mix(self.seed ^ mix(iteration)), (job as u64) << 32 | u64::from(rank));
        let applies =
            workload.late.iter().filter(|late| late.ranks.is_empty() || late.ranks.binary_search(&rank).is_ok());
        applies.fold(workload.compute + measured, |sum, late| sum + draw(late.by, &mut rng))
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

    /// Whether a job's results are looked at in every iteration, and not only in its last.
    pub fn checks_each(&self, job: usize) -> bool {
        self.report_all || (self.verify && (self.driver == Driver::Sim || self.jobs[job].bytes <= SMALL_BYTES))
    }
}

impl Job {
    /// Untimed iterations. Serial numbers count these first, and then the timed ones.
    pub fn warmup(&self) -> u64 {
        self.workload.warmup.unwrap_or(0)
    }

    /// The most iterations that a rank has posted at once.
    pub fn depth(&self) -> u32 {
        let Workload { outstanding, ahead, skew, .. } = self.workload;
        if skew == Skew::Solo { outstanding.max(ahead) } else { outstanding }
    }

    /// Which input the iteration with this serial number has.
    pub fn variant(&self, serial: u64) -> u64 {
        serial % self.variants()
    }

    pub fn variants(&self) -> u64 {
        if self.inputs.is_none() && self.bytes <= SMALL_BYTES { VARIANTS } else { 1 }
    }

    /// The parameters among these members, which may be fewer than the group began with. A root that is gone is replaced
    /// by the first member.
    pub fn params_among(&self, members: &[u32]) -> CollectiveParams {
        with_members(self.params, &self.workload, members)
    }
}

/// What the model is to compute for these parameters.
pub(crate) fn problem(params: &CollectiveParams) -> Problem {
    let CollectiveParams { kind, data_type, op, filter, root, count, .. } = *params;
    Problem { kind, data_type, op, filter, root, count: count as usize }
}

fn with_members(params: CollectiveParams, workload: &Workload, members: &[u32]) -> CollectiveParams {
    let size = members.len() as u32;
    let quorum = match workload.quorum {
        None => size - 1,
        Some(Quorum::Ranks(ranks)) => ranks,
        Some(Quorum::Percent(share)) => (share * f64::from(size) / 100.0).ceil() as u32,
    };
    let root = members.iter().position(|&rank| Some(rank) == workload.root).unwrap_or(0) as u32;
    CollectiveParams { root, quorum: quorum.clamp(1, size), ..params }.normalised()
}

fn draw(lateness: Lateness, rng: &mut Rng) -> Span {
    match lateness {
        Lateness::Fixed(by) => by,
        Lateness::Uniform(least, most) => least + Span::from_ps(rng.below((most - least).as_ps().saturating_add(1))),
        Lateness::Pareto(least, shape) => {
            // The tail is cut, so that one draw cannot run off the end of the fabric's clock.
            let factor = (1.0 - rng.unit()).powf(-1.0 / shape).min(1e6);
            Span::from_ps((least.as_ps() as f64 * factor) as u64)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sorted_draws(lateness: Lateness) -> Vec<u64> {
        let mut rng = Rng::new(7);
        let mut draws: Vec<_> = (0..20_000).map(|_| draw(lateness, &mut rng).as_ns()).collect();
        draws.sort_unstable();
        draws
    }

    #[test]
    fn draws_follow_their_distributions() {
        let uniform = sorted_draws(Lateness::Uniform(Span::from_us(1), Span::from_us(3)));
        assert!(uniform[0] >= 1000 && uniform[19_999] <= 3000 && uniform[10_000].abs_diff(2000) < 30);
        // With shape 2, a quarter lie above twice the least, and a hundredth above ten times.
        let pareto = sorted_draws(Lateness::Pareto(Span::from_us(1), 2.0));
        assert!(pareto[0] >= 1000 && pareto[15_000].abs_diff(2000) < 50 && pareto[19_800].abs_diff(10_000) < 1000);
    }
}
