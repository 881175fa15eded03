//! What a member's program posts, from a scenario or else from the member's own descriptors.

use std::path::PathBuf;
use std::sync::Arc;

use genz_collective::{CollectiveParams, Counts};
use genz_lab::Scenario;
use genz_lab::scenario::Workload;
use genz_runtime::setup;
use genz_runtime::workload::{Job, JobSet};
use genz_wire::collective::{Algorithm, DataType, Kind, Skew, Transfer};

use crate::conform::plan::ExportedGroup;

const MOST_POSTS: u64 = 1 << 10;
pub const MOST_BYTES: u64 = 4 << 20;

/// One collective of the program.
#[derive(Clone)]
#[allow(missing_docs, reason = "the types describe the others")]
pub struct Post {
    pub params: CollectiveParams,
    pub counts: Option<Arc<Counts>>,
    /// `None` where the tester cannot know.
    pub ch: Option<bool>,
    pub input: Option<Arc<[u8]>>,
    /// Where the program is to write its result.
    pub output: Option<PathBuf>,
}

impl Post {
    /// Whether it is one stream, which begins as soon as it is posted.
    pub(super) fn is_plain(&self) -> bool {
        self.params.skew == Skew::Wait && !self.is_by_reference()
    }

    /// Reductions, solo collectives and uneven blocks stay inline whatever is asked for.
    pub(super) fn is_by_reference(&self) -> bool {
        let CollectiveParams { transfer, skew, counts, .. } = self.params;
        transfer != Transfer::Inline && !self.params.reduces() && skew == Skew::Wait && counts == 0
    }
}

/// Barriers, sums of `u32` that are shorter and longer than the window, and the offered kinds that only move data.
pub fn usual_scenario(plan: &ExportedGroup, rank: u32, offered: &[Kind]) -> Scenario {
    let workload = |(kind, count, root)| {
        let mut workload = Workload::new(kind);
        (workload.data_type, workload.count, workload.root) = (DataType::U32, count, root);
        workload.ch = count > 200;
        workload
    };
    let sums = [(Kind::AllReduce, 64 * u64::from(plan.window) + 300, None), (Kind::Barrier, 0, None)];
    let roots = [(rank + 1) % plan.members.len() as u32, rank];
    let kinds = [Kind::Broadcast, Kind::Scatter, Kind::Gather].into_iter().filter(|kind| offered.contains(kind));
    let moves = kinds.flat_map(|kind| roots.map(|root| (kind, 200, Some(root))));
    let all = sums.into_iter().chain(moves).chain([(Kind::AllReduce, 200, None), (Kind::Barrier, 0, None)]);
    all.map(workload).fold(Scenario::default(), Scenario::with)
}

/// The posts of the group's `member`, and whether its program asks for an abort. It may be known to take seeded data.
pub fn posts(
    scenario: &Scenario,
    plan: &ExportedGroup,
    member: u32,
    is_seeded: bool,
) -> Result<(Vec<Post>, bool), String> {
    let failed = |error| format!("cannot use the scenario: {error}");
    // The plan may have had its topology from a flag.
    let ranks = match scenario.groups.is_empty() {
        true => plan.members.len(),
        false => setup::topology(scenario).and_then(|it| setup::placement(scenario, &it)).map_err(failed)?.len(),
    };
    let mut job_set = JobSet::new(scenario, ranks as u32).map_err(failed)?;
    let is_ours = |job: &Job| Some(&job_set.groups[job.group].name) == plan.name.as_ref() || job_set.groups.len() == 1;
    let jobs = Vec::from_iter((0..job_set.jobs.len()).filter(|&job| is_ours(&job_set.jobs[job])));
    let members = jobs.first().map(|&job| job_set.groups[job_set.jobs[job].group].ranks.clone()).unwrap_or_default();
    if members.len() != plan.members.len() {
        return Err(format!(
            "the scenario has no workload for the {} members of group {}",
            plan.members.len(),
            plan.id
        ));
    }
    jobs.iter().try_for_each(|&job| check(&job_set.jobs[job]))?;

    // A warm-up is posted only where the scenario asks for one.
    let warm_ups = jobs.iter().map(|&job| (job, scenario.workloads[job].warmup.unwrap_or(0)));
    let round = jobs.iter().map(|&job| (job, scenario.workloads[job].iterations));
    let runs = warm_ups.chain(std::iter::repeat_n(round, scenario.rounds.min(MOST_POSTS + 1) as usize).flatten());
    let order =
        Vec::from_iter(runs.flat_map(|(job, times)| (0..times).map(move |_| job)).take(MOST_POSTS as usize + 1));
    if order.len() as u64 > MOST_POSTS {
        return Err(format!("the scenario posts over {MOST_POSTS} collectives; a few of each kind are enough"));
    }
    let rank = members[member as usize];
    job_set.read_inputs(Some(rank)).map_err(failed)?;
    let post = |(at, &index): (usize, &usize)| {
        let Job { posting, workload, .. } = &job_set.jobs[index];
        let len = posting.problem().input_len(members.len(), member);
        let input = (is_seeded || workload.input.is_some() || len == 0)
            .then(|| job_set.input(index, rank, 0, len).into_vec().into());
        let output = job_set.output_folder(index).filter(|_| !order[at + 1..].contains(&index));
        let output = output.map(|folder| folder.join(format!("{rank}.bin")));
        Post { params: posting.params, counts: posting.table().cloned(), ch: Some(workload.ch), input, output }
    };
    let aborts = jobs.iter().flat_map(|&job| &scenario.workloads[job].aborts).any(|abort| abort.rank == rank);
    Ok((order.iter().enumerate().map(post).collect(), aborts))
}

fn check(Job { workload, posting, bytes, .. }: &Job) -> Result<(), String> {
    let why = match posting.params.algorithm {
        _ if workload.is_from_file() => "comes from a file",
        _ if workload.concurrent || workload.regroup || !workload.dissent.is_empty() => {
            "is concurrent, regroups or dissents"
        }
        _ if *bytes > MOST_BYTES => "has vectors of over 4 MiB",
        Algorithm::Accelerator | Algorithm::Nvls => return Ok(()),
        _ => "has a host algorithm",
    };
    Err(format!(
        "workload {:?} {why}; the tester plays short collectives on accelerators, one after another",
        workload.name
    ))
}
