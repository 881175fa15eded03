//! One workload's results: checked against the model, counted, and written to files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use genz_capture::AtomicFile;
use genz_collective::{CollectiveParams, GroupPlan};
use genz_endpoint::{Buffer, Path};
use genz_model::Model;
use genz_runtime::workload::log::{Observed, Record, Sample, Totals};
use genz_runtime::workload::{JobSet, problem};
use genz_scenario::{Error, Result};
use genz_wire::collective::{Algorithm, Kind, Skew};

use super::timing::Timing;
use crate::report::{self, Status};

/// Elements of a result that a report shows.
const SHOWN: usize = 4;

pub(super) struct Verifier<'a> {
    job_set: &'a JobSet,
    job: usize,
    pub members: Vec<u32>,
    group_ranks: BTreeMap<u32, u32>,
    plan: Option<Arc<GroupPlan>>,
    pub params: CollectiveParams,
    /// By variant of the input, each made when first needed.
    models: BTreeMap<u64, Model<Vec<u8>>>,
    /// For each history of results, the first rank that had it.
    histories: BTreeMap<u64, u32>,
    /// Whose result the report shows.
    shown: Option<u32>,
    folder: Option<PathBuf>,
    written: BTreeSet<PathBuf>,
    pub timing: Timing,
    /// The first few ways in which results were wrong.
    complaints: Vec<String>,
    report: report::Workload,
}

impl<'a> Verifier<'a> {
    /// The verifier of a job that these members run under this plan. With no plan, none of them survived.
    pub fn new(job_set: &'a JobSet, index: usize, members: Vec<u32>, plan: Option<&Arc<GroupPlan>>) -> Self {
        let job = &job_set.jobs[index];
        let params = if members.is_empty() { job.params } else { job.params_among(&members) };
        let is_goal = job.workload.goal.is_some();
        let mut report = report::Workload {
            name: job.workload.name.clone(),
            collective: if is_goal { "goal" } else { params.kind.name() }.into(),
            group: job_set.groups[job.group].name.clone(),
            members: members.len() as u32,
            path: if is_goal { "schedule" } else { "none" }.into(),
            bytes: job.bytes,
            iterations: job.workload.iterations * job_set.rounds,
            ..Default::default()
        };
        if let Some(plan) = plan.filter(|_| !is_goal) {
            describe_path(&mut report, plan, &params);
        }
        Self {
            job_set,
            job: index,
            group_ranks: members.iter().copied().zip(0..).collect(),
            members,
            plan: plan.cloned(),
            params,
            models: BTreeMap::new(),
            histories: BTreeMap::new(),
            shown: None,
            folder: job_set.output_folder(index),
            timing: Timing::default(),
            written: BTreeSet::new(),
            complaints: Vec::new(),
            report,
        }
    }

    /// Says so if the group has lost its accelerators under this workload. `groups` are the plans now in force.
    pub fn note_plans<'p>(&mut self, mut groups: impl Iterator<Item = &'p Arc<GroupPlan>>) {
        let plan = groups.find(|plan| self.plan.as_ref().is_some_and(|first| first.id == plan.id));
        if let Some((plan, handover)) = plan.and_then(|plan| Some((plan, plan.handover.as_ref()?)))
            && self.report.path == Algorithm::Accelerator.name()
            && self.timing.span().is_some_and(|(_, end)| end > handover.since && !plan.is_accelerated())
        {
            describe_path(&mut self.report, plan, &self.params);
            self.report.fallback = Some("it began on accelerators, and the group lost them".into());
        }
    }

    pub fn record(&mut self, rank: u32, record: &Record) {
        self.timing.add(rank, record, self.members.len());
        self.report.status = self.report.status.max(record.status);
        match record.status {
            Status::Ok => self.report.completed += 1,
            Status::Aborted => self.report.aborted += 1,
            _ => self.report.failed += 1,
        }
    }

    pub fn totals(&mut self, rank: u32, totals: &Totals) {
        self.report.checked += if self.verifies() { totals.repeats } else { 0 };
        self.report.overflow |= totals.overflow;
        self.report.invalid |= totals.invalid;
        self.histories.entry(totals.history).or_insert(rank);
    }

    /// Checks a result, and keeps what the report and the output folder need of it.
    pub fn sample(&mut self, rank: u32, sample: &Sample) -> Result<()> {
        let Ok(output) = &sample.result else { return Ok(()) };
        let (member, warmup) = (self.group_ranks[&rank], self.job_set.jobs[self.job].warmup());
        if self.verifies() {
            self.report.checked += u64::from(!sample.partial && sample.serial >= warmup);
            if let Err(why) = self.check(member, sample, output.bytes().unwrap_or_default()) {
                let which = if sample.partial { "partial result" } else { "result" };
                self.complain(format!("rank {rank}'s {which} in collective {} is wrong: {why}", sample.serial));
            }
        }
        if sample.serial + 1 < warmup + self.report.iterations {
            return Ok(());
        }
        if let Some(group_ranks) = sample.contributors.as_ref().filter(|_| self.report.contributors.is_empty()) {
            self.report.contributors =
                group_ranks.iter().filter_map(|at| self.members.get(at as usize)).copied().collect();
        }
        self.keep_last(rank, member, sample.partial, output)
    }

    pub fn show(&self, rank: u32, sample: &Sample, observer: &mut dyn FnMut(Observed)) {
        let contributors: Option<Vec<_>> = sample.contributors.as_ref().map(|group_ranks| group_ranks.iter().collect());
        observer(Observed {
            workload: self.job,
            serial: sample.serial,
            members: &self.members,
            plan: self.plan.as_ref().expect("only a member of a group has results"),
            member: self.group_ranks[&rank],
            params: &self.params,
            inputs: &self.inputs(self.job_set.jobs[self.job].variant(sample.serial)),
            partial: sample.partial,
            contributors: contributors.as_deref(),
            responders: sample.responders,
            result: sample.result.as_ref().map(|output| output.bytes().unwrap_or_default()),
        });
    }

    /// The workload's report, and what was wrong with its results.
    pub fn finish(mut self) -> (report::Workload, Vec<String>) {
        let all_get_one = self.verifies() && matches!(self.params.kind, Kind::AllReduce | Kind::AllMapReduce);
        let everyone_finished = self.report.completed == self.report.iterations * self.members.len() as u64;
        let mut ranks = self.histories.values().copied();
        if let Some((one, other)) = ranks.next().zip(ranks.next()).filter(|_| all_get_one && everyone_finished) {
            self.complain(format!("ranks {one} and {other} did not get the same bits in every iteration"));
        }
        self.timing.finish(&mut self.report, self.job_set.rounds > 1 && self.job_set.jobs.len() > 1);
        (self.report, self.complaints)
    }

    /// A GOAL file has no data. And where members disagree, those who finish before they hear of it have no model.
    fn verifies(&self) -> bool {
        let job = &self.job_set.jobs[self.job];
        self.job_set.verify && job.dissent.is_empty() && job.workload.goal.is_none()
    }

    fn check(&mut self, member: u32, sample: &Sample, result: &[u8]) -> Result<(), String> {
        let variant = self.job_set.jobs[self.job].variant(sample.serial);
        if !self.models.contains_key(&variant) {
            self.models.insert(variant, Model::new(problem(&self.params), self.inputs(variant)));
        }
        let model = self.models.get_mut(&variant).expect("it was just made");
        let first_phase = sample.contributors.as_ref().filter(|_| sample.partial || self.params.skew == Skew::Quorum);
        let counted: Option<Vec<_>> = first_phase.map(|group_ranks| group_ranks.iter().collect());
        let checked = match &counted {
            Some(counted) if sample.partial => model.check_partial(sample.serial, counted, member, result),
            _ => model.check(sample.serial, counted.as_deref(), member, result),
        };
        checked.map_err(|wrong| wrong.to_string())?;
        let expected = counted.map_or(self.members.len(), |counted| counted.len());
        match sample.responders as usize {
            found if found == expected => Ok(()),
            found => Err(format!("its responder count is {found}, not {expected}")),
        }
    }

    fn inputs(&self, variant: u64) -> Vec<Vec<u8>> {
        let len = |member| problem(&self.params).input_len(self.members.len(), member);
        let input = |(member, &rank)| self.job_set.input(self.job, rank, variant, len(member)).into_vec();
        (0..).zip(&self.members).map(input).collect()
    }

    fn complain(&mut self, complaint: String) {
        self.report.wrong += 1;
        self.report.status = Status::Failed;
        if self.complaints.len() < 4 {
            self.complaints.push(complaint);
        }
    }

    /// A warning, if the output folder holds files that look like this run's results and are not.
    pub fn strays(&self) -> Option<String> {
        let folder = self.folder.as_ref()?;
        let is_result = |name: &String| {
            let stem = name.strip_suffix(".bin").map(|stem| stem.trim_end_matches(".partial"));
            stem.is_some_and(|stem| stem.parse::<u32>().is_ok()) && !self.written.contains(&folder.join(name))
        };
        let names = std::fs::read_dir(folder).ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let strays: BTreeSet<_> = names.filter(is_result).collect();
        let (first, more) = (strays.first()?, strays.len() - 1);
        let others = if more > 0 { format!(" and {more} more like it") } else { String::new() };
        Some(format!("this run did not write {first}{others} in {}", folder.display()))
    }

    fn keep_last(&mut self, rank: u32, member: u32, partial: bool, output: &Buffer) -> Result<()> {
        let blocks = self.params.blocks(member, self.members.len() as u32).1;
        let Some(bytes) = output.bytes().filter(|_| blocks > 0) else { return Ok(()) };
        if !partial && self.shown.is_none_or(|shown| rank < shown) {
            let size = bytes.len().checked_div(blocks as usize * self.params.count as usize).unwrap_or(0).max(1);
            let problem = problem(&self.params);
            self.report.result = bytes.chunks_exact(size).take(SHOWN).map(|element| problem.format(element)).collect();
            self.shown = Some(rank);
        }
        let Some(folder) = &self.folder else { return Ok(()) };
        let path = folder.join(format!("{rank}{}.bin", if partial { ".partial" } else { "" }));
        let written = AtomicFile::write(&path, bytes);
        self.written.insert(path.clone());
        written.map_err(|error| Error::run(format_args!("cannot write {}: {error}", path.display())))
    }
}

fn describe_path(report: &mut report::Workload, plan: &GroupPlan, params: &CollectiveParams) {
    let path = Path::of(plan, params);
    report.path = path.algorithm.name().into();
    let shortfall = plan.shortfall.clone().filter(|_| params.algorithm == Algorithm::Accelerator);
    report.fallback = match (path.fallback, shortfall) {
        (Some(why), Some(shortfall)) if plan.is_accelerated() => Some(format!("{why}; {shortfall}")),
        (why, shortfall) => shortfall.or(why.map(str::to_owned)),
    };
    if path.algorithm == Algorithm::Accelerator {
        let name = |vertex| plan.name(vertex).to_owned();
        let edges = plan.vertices().filter_map(|(number, vertex)| Some((name(number), name(vertex.parent?))));
        report.tree = edges.collect();
    }
}
