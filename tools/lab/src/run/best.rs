//! `best`: each host algorithm is tried on the workload's own group and fabric, and the fastest is taken.
//!
//! A trial is one simulated collective, with nobody late and nothing lost. It stops once it is behind the best so far.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use genz_collective::CollectiveParams;
use genz_fabric::driver::Progress;
use genz_fabric::{Span, Time};
use genz_runtime::{CheckedScenario, RunOptions};
use genz_scenario::{Driver, Group, Scenario, Workload};
use genz_schedule::algorithms;
use genz_wire::collective::Algorithm;

use super::start;
use crate::report::Status;

/// MultiTree takes long to plan for more ranks than this, and gains only where endpoints have wide links.
const MULTITREE_RANKS: u32 = 128;

/// The scenario with each `best` replaced. One that no trial can settle is left to the endpoints' rule of thumb.
pub(super) fn resolve<'a>(checked: &CheckedScenario<'a>, progress: Option<&Progress>) -> Cow<'a, Scenario> {
    let (mut scenario, mut known) = (Cow::Borrowed(checked.scenario), Vec::<(Scenario, Algorithm)>::new());
    for (index, job) in
        checked.job_set.jobs.iter().enumerate().filter(|(_, job)| job.posting.params.algorithm == Algorithm::Best)
    {
        let (trial, params) = (trial(checked.scenario, &job.workload), job.posting.params);
        let ranks = checked.job_set.groups[job.group].ranks.len() as u32;
        let candidates = candidates(checked, &params, ranks);
        let fastest = known.iter().find(|(earlier, _)| *earlier == trial).map(|&(_, algorithm)| algorithm);
        let fastest = fastest.unwrap_or_else(|| race(trial.clone(), &candidates, progress));
        known.push((trial, fastest));
        scenario.to_mut().workloads[index].algorithm = fastest;
    }
    scenario
}

/// The same for the collectives of traces. One trial serves those of a kind of group that are within a factor of two.
pub(super) fn resolve_traces(checked: &mut CheckedScenario, progress: Option<&Progress>) {
    let (mut known, mut chosen) = (HashMap::new(), Vec::new());
    for (index, job) in checked.job_set.jobs.iter().enumerate() {
        let all = job.trace.iter().flat_map(|it| it.trace.groups.iter().zip(&it.groups).enumerate());
        for (number, (group, settings)) in all {
            let postings = settings.postings.iter().map(|posting| posting.params).enumerate();
            for (serial, params) in postings.filter(|(_, params)| params.algorithm == Algorithm::Best) {
                let class = (params.count as usize * params.data_type.size()).checked_ilog2();
                let key = (index, &group.kind, group.ranks.len(), params.kind, class, params.is_phased());
                let fastest = known.entry(key).or_insert_with(|| {
                    let mut workload = Workload::new(params.kind);
                    (workload.data_type, workload.op, workload.count) =
                        (params.data_type, params.op, params.count.into());
                    workload.tiles = (params.tiles > 0).then_some(params.tiles);
                    let (mut trial, ranks) =
                        (trial(checked.scenario, &workload), &checked.job_set.groups[job.group].ranks);
                    trial.groups = vec![Group::new(Group::ALL, group.ranks.iter().map(|&rank| ranks[rank as usize]))];
                    race(trial, &candidates(checked, &params, group.ranks.len() as u32), progress)
                });
                chosen.push((index, number, serial, *fastest));
            }
        }
    }
    let jobs = &mut Arc::get_mut(&mut checked.job_set).expect("no node has the jobs yet").jobs;
    for (index, number, serial, algorithm) in chosen {
        let trace = jobs[index].trace.as_mut().expect("it had one a moment ago");
        trace.groups[number].postings[serial].params.algorithm = algorithm;
    }
}

/// The likeliest first, so that the others' trials stop soon.
fn candidates(checked: &CheckedScenario, params: &CollectiveParams, ranks: u32) -> Vec<Algorithm> {
    let is_wide = checked.topology.link(checked.topology.uplink(checked.nodes[0]).link).width > 1;
    let mut candidates = Vec::from_iter(algorithms::on_hosts(params.kind).filter(|&algorithm| {
        let fits = !params.is_phased() || algorithms::check_phases(algorithm, ranks, params.count).is_ok();
        fits && (algorithm != Algorithm::MultiTree || ranks <= MULTITREE_RANKS || is_wide)
    }));
    let likely = algorithms::fallback(params.kind, params.count as usize * params.data_type.size(), ranks);
    candidates.sort_by_key(|&algorithm| algorithm != likely);
    candidates
}

fn trial(scenario: &Scenario, workload: &Workload) -> Scenario {
    let mut plain = Workload::new(workload.collective);
    (plain.group, plain.filter, plain.counts) =
        (workload.group.clone(), workload.filter.clone(), workload.counts.clone());
    (plain.data_type, plain.op, plain.root, plain.count, plain.tiles) =
        (workload.data_type, workload.op, workload.root, workload.count, workload.tiles);
    let mut trial = scenario.clone();
    (trial.faults, trial.kills, trial.flows, trial.capture, trial.recover) = Default::default();
    (trial.driver, trial.timing_only, trial.rounds, trial.workloads) = (Driver::Sim, true, 1, vec![plain]);
    trial
}

fn race(mut trial: Scenario, candidates: &[Algorithm], progress: Option<&Progress>) -> Algorithm {
    let mut best = (Algorithm::Best, None);
    for &algorithm in candidates {
        trial.workloads[0].algorithm = algorithm;
        let horizon = best.1.map(|ns| Time::ZERO + Span::from_ns(ns));
        let options = RunOptions { horizon, progress: progress.cloned(), ..RunOptions::default() };
        if let Ok(report) = CheckedScenario::new(&trial).and_then(|checked| start::run(checked, options))
            && report.status == Status::Ok
            && best.1.is_none_or(|ns| report.time_ns < ns)
        {
            best = (algorithm, Some(report.time_ns));
        }
    }
    best.0
}
