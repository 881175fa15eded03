//! From the ranks' logs to a report.

use std::collections::{BTreeMap, BTreeSet};

use genz_collective::Diagnosis;
use genz_fabric::topology::{DEFAULT_DELAY, DEFAULT_RATE};
use genz_fabric::{Node, NodeId, Span, Time, driver};
use genz_runtime::CheckedScenario;
use genz_runtime::node::Inspection;
use genz_runtime::workload::Job;
use genz_runtime::workload::log::{Log, Observed, Record, Sample, status};
use genz_scenario::{Driver, Quorum, Result, Scenario, rank_list};
use genz_wire::collective::CauseCode;

use super::bound::judge;
use super::busiest::Busiest;
use super::counting::{Snapshot, count};
use super::loads::LoadLog;
use super::notes::{external_nodes, notes};
use super::recorder::Recorder;
use super::trace_times::TraceLog;
use super::verifier::Verifier;
use crate::report::{self, Report, Status, Visit};

/// About how many entries a timeline holds for each workload, and in at most how many iterations.
const VISITS: u64 = 1 << 16;
const VISITED_ITERATIONS: u64 = 256;

/// The most different errors, and the most waiting nodes, that a report spells out.
const SPELLED_OUT: usize = 16;

pub(super) struct ReportBuilder<'a> {
    checked: &'a CheckedScenario<'a>,
    /// By job, for those that have begun.
    pub verifiers: Vec<Verifier<'a>>,
    /// By job, for those that are traces.
    pub traces: BTreeMap<usize, TraceLog<'a>>,
    /// From which the scenario's times count.
    pub origin: Time,
    /// The first group's window and retry timer, once it has been made.
    pub tuning: Option<(u32, Span)>,
    observer: Option<&'a mut dyn FnMut(Observed)>,
    /// If the run is to be drawn.
    recorder: Option<Recorder<'a>>,
    /// If it is to be drawn, or its workloads' bounds must be told apart.
    pub loads: Option<LoadLog<'a>>,
    /// Each error's job and words, and who had it.
    errors: BTreeMap<(u32, String), BTreeSet<u32>>,
    /// For each rank, whom its first failure blamed.
    blames: BTreeMap<u32, Vec<u32>>,
    /// Who waited for whom when a timeout was near.
    waits: BTreeMap<u32, Vec<String>>,
    /// Whether a collective timed out with no rank to blame.
    deadlocked: bool,
    report: Report,
}

impl<'a> ReportBuilder<'a> {
    pub fn new(checked: &'a CheckedScenario, observer: Option<&'a mut dyn FnMut(Observed)>, draws: bool) -> Self {
        let name = |node| checked.topology.name(node).to_owned();
        let rank = |(rank, &node)| report::Rank { rank, node: name(node), ..Default::default() };
        let ranks = (0..).zip(&checked.nodes).map(rank).collect();
        let (driver, model) = (checked.scenario.driver, checked.scenario.model);
        let report = Report { version: 1, driver, model, ranks, ..Report::default() };
        let (verifiers, origin, tuning, errors, blames, waits, deadlocked) = Default::default();
        let log = |(index, job): (usize, &'a Job)| {
            Some((index, TraceLog::new(job.trace.as_ref()?, &checked.job_set.groups[job.group].ranks)))
        };
        let traces = checked.job_set.jobs.iter().enumerate().filter_map(log).collect();
        let recorder = draws.then(|| Recorder::new(checked));
        let loads = (draws || Busiest::needs_loads(checked)).then(|| LoadLog::new(checked));
        Self {
            checked,
            verifiers,
            traces,
            origin,
            tuning,
            observer,
            recorder,
            loads,
            errors,
            blames,
            waits,
            deadlocked,
            report,
        }
    }

    /// Marks where a generation begins or the last ends.
    pub fn turn<N: Node>(&mut self, driver: &mut impl driver::Driver<N>) -> Result<()> {
        let Some(log) = &mut self.loads else { return Ok(()) };
        let ended = log.turn(driver)?;
        Ok(self.recorder.as_mut().map_or(Ok(()), |recorder| recorder.turn(self.origin, ended, driver))?)
    }

    pub fn take(&mut self, rank: u32, log: Log) -> Result<()> {
        log.records.iter().for_each(|record| self.record(rank, record));
        for sample in &log.samples {
            let verifier = &mut self.verifiers[sample.job as usize];
            if let Some(observer) = &mut self.observer {
                verifier.show(rank, sample, *observer);
            }
            verifier.sample(rank, sample)?;
            if let Err(error) = &sample.result {
                self.error(rank, sample, error);
            }
        }
        for (job, times) in log.replays {
            let trace = self.traces.get_mut(&(job as usize)).expect("only a trace has steps");
            trace.times[self.verifiers[job as usize].group_ranks[&rank] as usize] = times;
        }
        if !log.waits.is_empty() {
            self.waits.insert(rank, log.waits);
        }
        for totals in &log.totals {
            self.verifiers[totals.job as usize].totals(rank, totals);
            let rank = &mut self.report.ranks[rank as usize];
            rank.responders = totals.responders;
            rank.handler_calls += totals.handler_calls;
        }
        Ok(())
    }

    /// Notes that these ranks never finished, and who was waiting for whom.
    pub fn stall(&mut self, ranks: &[u32], nodes: &BTreeMap<NodeId, Inspection>) {
        self.report.stalled = true;
        self.fail(format!("the run stalled with {} unfinished", some_ranks(ranks)));
        let name = |node| self.checked.topology.name(node);
        let waits = nodes.iter().flat_map(|(&node, state)| state.waits.iter().map(move |wait| (node, wait)));
        self.report.errors.extend(waits.take(SPELLED_OUT).map(|(node, wait)| format!("{}: {wait}", name(node))));
    }

    /// Notes what ended the run before its time.
    pub fn cut_short(&mut self, why: String) {
        self.report.cut_short.push(why.clone());
        self.fail(why);
    }

    pub fn has_failed(&self) -> bool {
        self.report.status == Status::Failed
    }

    /// `dead` is the ranks whose endpoints were killed before they had handed over their logs.
    pub fn finish(mut self, before: &Snapshot, after: &Snapshot, dead: &[u32]) -> Report {
        self.finish_times();
        self.finish_errors(dead);
        let strays: Vec<_> = self.verifiers.iter().filter_map(Verifier::strays).collect();
        let end = self
            .verifiers
            .iter()
            .filter_map(|verifier| verifier.timing.span())
            .map(|(_, last)| last - self.origin)
            .max();
        let loads = self.loads.take().map(|log| log.loads).unwrap_or_default();
        self.finish_workloads(&Busiest::new(self.checked, &self.verifiers, &loads, [before, after]));
        self.finish_traces();
        let lasted_ns = end.map_or(u64::MAX, Span::as_ns);
        self.report.history = self.recorder.map(|recorder| recorder.finish(lasted_ns, loads)).unwrap_or_default();
        count(&mut self.report, self.checked, [before, after], end.unwrap_or_default());
        let in_force = in_force(self.checked, self.tuning);
        self.report.notes =
            [notes(self.checked, &self.report), strays, external_nodes(&self.checked.topology, &after.links)].concat();
        self.report.settings = in_force.settings();
        self.report
    }

    fn fail(&mut self, why: String) {
        self.report.status = Status::Failed;
        self.report.errors.push(why);
    }

    fn record(&mut self, rank: u32, record: &Record) {
        let Record { job: workload, iteration, retransmissions, status, .. } = *record;
        self.verifiers[workload as usize].record(rank, record);
        let ns = |time: Time| (time - self.origin).as_ns();
        let (entered_ns, partial_ns, done_ns) = (ns(record.entered), record.partial.map(ns), ns(record.done));
        let row = &mut self.report.ranks[rank as usize];
        row.entered_ns = Some(row.entered_ns.map_or(entered_ns, |first| first.min(entered_ns)));
        row.done_ns = row.done_ns.max(Some(done_ns));
        row.partial_ns = row.partial_ns.max(partial_ns);
        if iteration < self.visits_a_rank() && !self.traces.contains_key(&(workload as usize)) {
            let job = &self.checked.job_set.jobs[workload as usize];
            let [computed_ns, overlap_ns] = [record.computed, job.stretch(rank, job.workload.overlap)].map(Span::as_ns);
            self.report.timeline.push(Visit {
                rank,
                workload,
                iteration,
                entered_ns,
                computed_ns,
                overlap_ns,
                partial_ns,
                done_ns,
                retransmissions,
                status,
            });
        }
        self.recorder.iter_mut().for_each(|recorder| recorder.record(self.origin, rank, record));
    }

    fn visits_a_rank(&self) -> u64 {
        let usual = (VISITS / u64::from(self.checked.job_set.ranks)).clamp(1, VISITED_ITERATIONS);
        self.recorder.as_ref().map_or(usual, |recorder| recorder.entries_a_rank)
    }

    fn error(&mut self, rank: u32, &Sample { job, step, .. }: &Sample, error: &genz_endpoint::Error) {
        let verifier = &self.verifiers[job as usize];
        let in_trace = step.map(|step| self.traces[&(job as usize)].group_of((verifier.group_ranks[&rank], step)));
        let members = in_trace.as_ref().map_or(&verifier.members, |(members, _)| members);
        let mut words = error.to_string();
        if let genz_endpoint::Error::Ended { reason, diagnosis } = error {
            // An endpoint knows only ranks in the group.
            let rank_at = |member: u32| members.get(member as usize).copied();
            let (mut reason, node_rank) = (reason.clone(), diagnosis.node_rank.and_then(rank_at));
            reason.missing = reason.missing.iter().filter_map(rank_at).collect();
            reason.cause.rank = rank_at(reason.cause.rank).unwrap_or(reason.cause.rank);
            words = reason.describe(&Diagnosis { node_rank, ..Diagnosis::clone(diagnosis) });
            // Where the manager knows of no failure, only an accelerator on a silent node's switch can tell the two apart.
            let topology = &self.checked.topology;
            let silent = topology.node_at(reason.cause.node).filter(|_| reason.cause.code == CauseCode::Unreachable);
            let is_watched =
                |node| topology.accelerator_of(topology.switch_of(node)).is_some_and(|watcher| watcher != node);
            if let Some(node) = silent.filter(|&node| !is_watched(node) && diagnosis.failed.is_empty()) {
                let switch = topology.name(topology.switch_of(node));
                words += &format!(" (it, its switch {switch} or the way there has failed)");
            }
            self.deadlocked |=
                reason.cause.code == CauseCode::Timeout && reason.missing.is_empty() && diagnosis.failed.is_empty();
            if !reason.is_abort() {
                self.blames.entry(rank).or_insert_with(|| reason.missing.iter().collect());
            }
        }
        words += &in_trace.map(|(_, what)| format!(", in {what}")).unwrap_or_default();
        self.report.status = self.report.status.max(status(error));
        self.report.ranks[rank as usize].error.get_or_insert_with(|| words.clone());
        self.errors.entry((job, words)).or_default().insert(rank);
    }

    fn finish_times(&mut self) {
        let spans = || self.verifiers.iter().filter_map(|verifier| verifier.timing.span());
        let whole = spans().map(|(first, _)| first).min().zip(spans().map(|(_, last)| last).max());
        let jobs = &self.checked.job_set.jobs;
        let turns = self.verifiers.iter().zip(jobs).map(|(verifier, job)| {
            verifier.timing.iterations.div_ceil(if jobs.len() == 1 { 1 } else { job.workload.iterations })
        });
        let turns = turns.max().unwrap_or(0).max(1);
        self.report.time_ns = whole.map_or(0, |(first, last)| ((last - first) / turns).as_ns());
        for (&job, trace) in &self.traces {
            self.report.timeline.extend(trace.visits(job as u32, self.origin, self.visits_a_rank() as usize));
        }
        self.report.timeline.sort_by_key(|visit| (visit.rank, visit.entered_ns, visit.workload, visit.iteration));
    }

    fn finish_traces(&mut self) {
        for (job, trace) in std::mem::take(&mut self.traces) {
            if let Some(recorder) = &mut self.recorder {
                trace.stretches(self.origin, |rank, stretch| recorder.add(job as u32, rank, stretch));
            }
            trace.finish(self.origin, &mut self.report.workloads[job], &mut self.report.ranks);
        }
    }

    fn finish_errors(&mut self, dead: &[u32]) {
        // Each side of a split fabric blames the other, so the blame that most ranks share is the one that stands.
        let mut votes = BTreeMap::<_, usize>::new();
        self.blames.values().for_each(|blamed| *votes.entry(blamed).or_default() += 1);
        let reason = votes.into_iter().max_by_key(|&(blamed, votes)| (votes, blamed));
        self.report.missing = reason.map(|(blamed, _)| blamed.clone()).unwrap_or_default();

        let mut errors: Vec<_> = std::mem::take(&mut self.errors).into_iter().collect();
        errors.sort_by_key(|((job, _), ranks)| (*job, std::cmp::Reverse(ranks.len())));
        for ((job, words), ranks) in errors.into_iter().take(SPELLED_OUT) {
            let name = &self.checked.job_set.jobs[job as usize].workload.name;
            let ranks = some_ranks(&ranks.into_iter().collect::<Vec<_>>());
            self.report.errors.push(format!("{name}, at {ranks}: {words}"));
        }
        let waits =
            self.waits.iter().flat_map(|(rank, waits)| waits.iter().map(move |wait| format!("rank {rank}: {wait}")));
        self.report.errors.extend(waits.take(if self.deadlocked { SPELLED_OUT } else { 0 }));
        for &rank in dead {
            let why =
                if self.report.cut_short.is_empty() { "its endpoint was killed" } else { "its endpoint was lost" };
            self.report.ranks[rank as usize].error.get_or_insert_with(|| why.into());
        }
        if self.report.missing.is_empty() {
            self.report.missing = dead.to_vec();
        }
        if !dead.is_empty() && !self.has_failed() {
            self.fail(format!("{} died before the run had ended", some_ranks(dead)));
        }
    }

    fn finish_workloads(&mut self, busiest: &Busiest) {
        for verifier in std::mem::take(&mut self.verifiers) {
            let (workload, complaints) =
                verifier.finish(|report, job, plan, params| judge(self.checked, busiest, report, job, plan, params));
            self.report.errors.extend(complaints.iter().map(|complaint| format!("{}: {complaint}", workload.name)));
            self.report.status = self.report.status.max(workload.status);
            if !workload.contributors.is_empty() {
                self.report.contributors.clone_from(&workload.contributors);
            }
            self.report.workloads.push(workload);
        }
    }
}

fn some_ranks(ranks: &[u32]) -> String {
    let list = rank_list(ranks);
    match ranks.len() {
        1 => format!("rank {list}"),
        count if list.len() > 60 => format!("{count} ranks"),
        _ => format!("ranks {list}"),
    }
}

/// The scenario, with what was left to defaults filled in.
fn in_force(checked: &CheckedScenario, tuning: Option<(u32, Span)>) -> Scenario {
    let mut scenario = checked.scenario.clone();
    let spec = checked.topology.spec();
    let simulated = scenario.driver == Driver::Sim;
    scenario.ranks = Some(checked.job_set.ranks);
    scenario.rate = spec.rate.or(simulated.then_some(DEFAULT_RATE)).map(|rate| rate.as_bps());
    scenario.delay = spec.delay.map(|delay| delay.0).or(simulated.then_some(DEFAULT_DELAY));
    (scenario.local_rate, scenario.local_delay) =
        (spec.local_rate.map(|rate| rate.as_bps()), spec.local_delay.map(|delay| delay.0));
    scenario.buffer = spec.buffer.map(|size| size.0);
    scenario.accelerators = Some(spec.accelerators.to_string());
    scenario.execute = Some(genz_runtime::setup::execute(checked.scenario));
    (scenario.window, scenario.retry) = tuning.unzip();
    scenario.verify = checked.job_set.verify;
    for (workload, job) in scenario.workloads.iter_mut().zip(&checked.job_set.jobs) {
        workload.clone_from(&job.workload);
        if job.posting.params.is_phased() {
            workload.quorum = Some(Quorum::Ranks(job.posting.params.quorum));
        }
    }
    scenario
}
