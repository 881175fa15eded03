//! One workload's results: checked against the plain model, counted, and written to files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use genz_capture::AtomicFile;
use genz_collective::{CollectiveParams, GroupPlan, RankSet};
use genz_endpoint::{Buffer, Path};
use genz_model::Model;
use genz_runtime::workload::log::{Observed, Record, Sample, Totals};
use genz_runtime::workload::{JobSet, Posting};
use genz_scenario::{Error, Result};
use genz_schedule::algorithms;
use genz_wire::collective::Skew;

use super::timing::Timing;
use crate::report::{self, Status};

/// Elements of a result that a report shows.
const SHOWN: usize = 4;

pub(super) struct Verifier<'a> {
    job_set: &'a JobSet,
    job: usize,
    pub members: Vec<u32>,
    pub group_ranks: BTreeMap<u32, u32>,
    plan: Option<Arc<GroupPlan>>,
    pub posting: Posting,
    /// By variant of the input, each made when first needed.
    models: BTreeMap<u64, Model<Vec<u8>>>,
    /// The latest set of contributors, and the same as a list.
    first_phase: (RankSet, Vec<u32>),
    /// For each history of results, the first rank that had it.
    histories: BTreeMap<u64, u32>,
    /// Whose result the report shows.
    shown: Option<u32>,
    folder: Option<PathBuf>,
    written: BTreeSet<PathBuf>,
    pub timing: Timing,
    /// What its members sent.
    pub packets: u64,
    /// The first few ways in which results were wrong.
    complaints: Vec<String>,
    report: report::Workload,
}

impl<'a> Verifier<'a> {
    /// The verifier of a job that these members run under this plan. With no plan, none of them survived.
    pub fn new(job_set: &'a JobSet, index: usize, members: Vec<u32>, plan: Option<&Arc<GroupPlan>>) -> Self {
        let job = &job_set.jobs[index];
        let posting = if members.is_empty() { job.posting.clone() } else { job_set.posting_among(index, &members) };
        let params = posting.params;
        let is_from_file = job.workload.is_from_file();
        let mut report = report::Workload {
            name: job.workload.name.clone(),
            collective: job.workload.what().into(),
            group: job_set.groups[job.group].name.clone(),
            members: members.len() as u32,
            path: if is_from_file { "schedule" } else { "none" }.into(),
            bytes: job.bytes,
            iterations: job.workload.iterations * job_set.rounds,
            ..Default::default()
        };
        if let Some(plan) = plan.filter(|_| !is_from_file) {
            describe_path(&mut report, plan, &params);
            job.workload.custom.iter().for_each(|custom| report.path = custom.name().into());
        }
        Self {
            job_set,
            job: index,
            group_ranks: members.iter().copied().zip(0..).collect(),
            members,
            plan: plan.cloned(),
            posting,
            models: BTreeMap::new(),
            first_phase: Default::default(),
            histories: BTreeMap::new(),
            shown: None,
            folder: job_set.output_folder(index),
            timing: Timing::default(),
            packets: 0,
            written: BTreeSet::new(),
            complaints: Vec::new(),
            report,
        }
    }

    /// Says so if the group has lost its accelerators under this workload. `groups` are the plans now in force.
    pub fn note_plans<'p>(&mut self, mut groups: impl Iterator<Item = &'p Arc<GroupPlan>>) {
        let plan = groups.find(|plan| self.plan.as_ref().is_some_and(|first| first.id == plan.id));
        if let Some((plan, handover)) = plan.and_then(|plan| Some((plan, plan.handover.as_ref()?)))
            && self.plan.as_ref().is_some_and(|first| Path::of(first, &self.posting.params).is_stream)
            && self.timing.span().is_some_and(|(_, end)| end > handover.since && !plan.is_accelerated())
        {
            describe_path(&mut self.report, plan, &self.posting.params);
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
        self.packets += totals.packets;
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
            posting: &self.posting,
            inputs: &self.inputs(self.job_set.jobs[self.job].variant(sample.serial)),
            partial: sample.partial,
            contributors: contributors.as_deref(),
            responders: sample.responders,
            result: sample.result.as_ref().map(|output| output.bytes().unwrap_or_default()),
        });
    }

    /// The workload's report, and what was wrong with its results.
    pub fn finish(
        mut self,
        judge: impl FnOnce(&mut report::Workload, usize, &GroupPlan, &CollectiveParams),
    ) -> (report::Workload, Vec<String>) {
        let all_get_one = self.verifies() && self.posting.params.kind.is_all_reduce();
        let everyone_finished = self.report.completed == self.report.iterations * self.members.len() as u64;
        let mut ranks = self.histories.values().copied();
        if let Some((one, other)) = ranks.next().zip(ranks.next()).filter(|_| all_get_one && everyone_finished) {
            self.complain(format!("ranks {one} and {other} did not get the same bits in every iteration"));
        }
        self.timing.finish(&mut self.report, self.job_set.rounds > 1 && self.job_set.jobs.len() > 1);
        if let Some(plan) = &self.plan {
            judge(&mut self.report, self.job, plan, &self.posting.params);
        }
        (self.report, self.complaints)
    }

    /// A GOAL file or a trace has no data. And where members disagree, those who finish before they hear of it have no model.
    fn verifies(&self) -> bool {
        let job = &self.job_set.jobs[self.job];
        self.job_set.verify && job.dissent.is_empty() && !job.workload.is_from_file()
    }

    fn check(&mut self, member: u32, sample: &Sample, result: &[u8]) -> Result<(), String> {
        let variant = self.job_set.jobs[self.job].variant(sample.serial);
        if !self.models.contains_key(&variant) {
            self.models.insert(variant, Model::new(self.posting.problem(), self.inputs(variant)));
        }
        let model = self.models.get_mut(&variant).expect("it was just made");
        let first_phase =
            sample.contributors.as_ref().filter(|_| sample.partial || self.posting.params.skew == Skew::Quorum);
        if let Some(ranks) = first_phase.filter(|&ranks| *ranks != self.first_phase.0) {
            self.first_phase = (ranks.clone(), ranks.iter().collect());
        }
        let counted = first_phase.map(|_| &self.first_phase.1[..]);
        let checked = match counted {
            Some(counted) if sample.partial => model.check_partial(sample.serial, counted, member, result),
            _ => model.check(sample.serial, counted, member, result),
        };
        checked.map_err(|wrong| wrong.to_string())?;
        let expected = counted.map_or(self.members.len(), |counted| counted.len());
        match sample.responders as usize {
            found if found == expected => Ok(()),
            found => Err(format!("its responder count is {found}, not {expected}")),
        }
    }

    fn inputs(&self, variant: u64) -> Vec<Vec<u8>> {
        let len = |member| self.posting.problem().input_len(self.members.len(), member);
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
        let blocks = self.posting.params.blocks(member, self.members.len() as u32).1;
        let Some(bytes) = output.bytes().filter(|_| blocks > 0) else { return Ok(()) };
        if !partial && self.shown.is_none_or(|shown| rank < shown) {
            let problem = self.posting.problem();
            self.report.result =
                bytes.chunks_exact(problem.output_size()).take(SHOWN).map(|element| problem.format(element)).collect();
            self.report.result_goes_on = bytes.len() > SHOWN * problem.output_size();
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
    let used = Vec::from_iter(plans_used(plan, params));
    let shortfall = used
        .iter()
        .find_map(|plan| plan.shortfall.clone())
        .or(plan.shortfall.clone().filter(|_| used.is_empty()))
        .filter(|_| algorithms::needs_accelerators(params.algorithm));
    report.fallback = match (path.fallback, shortfall) {
        (Some(why), Some(shortfall)) if plan.is_accelerated() => Some(format!("{why}; {shortfall}")),
        (why, shortfall) => shortfall.or(why.map(str::to_owned)),
    };
    report.trees = used.iter().filter(|plan| plan.is_accelerated()).count() as u32;
    report.is_starved = used.iter().any(|plan| plan.is_starved);
    report.tree.clear();
    for plan in used.into_iter().filter(|plan| plan.is_accelerated()) {
        let name = |vertex| plan.name(vertex).to_owned();
        report.tree.extend(plan.vertices().filter_map(|(number, vertex)| Some((name(number), name(vertex.parent?)))));
    }
}

/// The plans whose trees carry a collective's data.
pub(super) fn plans_used<'p>(plan: &'p GroupPlan, params: &CollectiveParams) -> impl Iterator<Item = &'p GroupPlan> {
    let path = Path::of(plan, params);
    let is_split = !path.is_stream && algorithms::needs_accelerators(path.algorithm);
    plan.subgroups().filter(move |_| is_split).map(Arc::as_ref).chain(path.is_stream.then_some(plan))
}
