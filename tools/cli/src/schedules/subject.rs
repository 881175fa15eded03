//! The collective that `genz schedule` describes: its plan, its phases and its ranks' schedules.

use std::collections::BTreeMap;
use std::sync::Arc;

use genz_collective::{CollectiveParams, GroupPlan, Phase, RankSet, Timers};
use genz_fabric::topology::Topology;
use genz_fabric::{Span, limits};
use genz_lab::scenario::{Lateness, Workload};
use genz_lab::{Algorithm, Scenario, Skew, Trigger};
use genz_manager::{GroupSpec, Planner};
use genz_reduce::Reduction;
use genz_runtime::setup;
use genz_schedule::Schedule;
use genz_schedule::algorithms::{self, Job};

use crate::failure::Failure;
use crate::output::note;

/// One collective in one group.
pub struct Subject {
    pub topology: Arc<Topology>,
    pub plan: Arc<GroupPlan>,
    pub params: CollectiveParams,
    pub element_size: usize,
}

impl Subject {
    pub fn new(scenario: &Scenario) -> Result<Self, Failure> {
        let Workload { collective, data_type, op, algorithm, root, count, tiles, skew, .. } = scenario.workloads[0];
        let topology = setup::topology(scenario)?;
        let spec = GroupSpec::new(setup::placement(scenario, &topology)?, Timers::new(Span::ZERO, Span::ZERO));
        let plan = Planner::new(Arc::clone(&topology), None).create(&spec).map_err(Failure::usage)?.plan;

        let count = u32::try_from(count).map_err(|_| Failure::usage("--count is over the limit of 4294967295"))?;
        let (root, tiles) = (root.unwrap_or(0), tiles.unwrap_or(0));
        limits::TILES.check(tiles.into()).map_err(Failure::usage)?;
        let mut params = CollectiveParams {
            data_type,
            op,
            algorithm,
            root,
            tiles,
            skew,
            ..CollectiveParams::new(collective, count)
        };
        let element_size = match params.reduces() {
            true => Reduction::new(data_type, op, None).map_err(Failure::usage)?.carried_size(),
            false => data_type.size(),
        };
        if algorithms::needs_accelerators(algorithm) && algorithm != Algorithm::Accelerator {
            return Err(Failure::usage(format_args!(
                "{algorithm} leaves its work to accelerators; `genz plan` prints their tree"
            )));
        } else if algorithm == Algorithm::Best {
            return Err(Failure::usage("`genz sim --algorithm best` says which is fastest; name that one here"));
        } else if algorithm == Algorithm::Accelerator && !plan.is_accelerated() {
            params.algorithm = algorithms::fallback(collective, count as usize * element_size, plan.size());
            note(format_args!("no accelerator can serve, so the group falls back to {}", params.algorithm));
        }
        algorithms::check(params.algorithm, collective, plan.size(), count).map_err(Failure::usage)?;
        if params.is_phased() {
            algorithms::check_phases(params.algorithm, plan.size(), count).map_err(Failure::usage)?;
        }
        let subject = Self { topology, plan, params: params.normalised(), element_size };
        subject.require_rank("--root", root)?;
        Ok(subject)
    }

    fn require_rank(&self, flag: &str, rank: u32) -> Result<u32, Failure> {
        let last = self.plan.size() - 1;
        let outside = || Failure::usage(format_args!("{flag}: there is no rank {rank}; the ranks are 0 to {last}"));
        (rank <= last).then_some(rank).ok_or_else(outside)
    }

    pub fn schedules<'a>(&'a self, phase: Option<&'a Phase>) -> impl Iterator<Item = (u32, Schedule)> {
        let Self { topology, plan, params, element_size } = self;
        let job = Job {
            topology,
            plan,
            params,
            algorithm: params.algorithm,
            element_size: *element_size,
            rank: 0,
            phase,
            counts: None,
            leg: None,
        };
        (0..plan.size()).map(move |rank| (rank, algorithms::generate(&Job { rank, ..job })))
    }
}

/// The phases that follow when the quorum is the punctual ranks, and each phase ends before the next arrival.
/// `None` is the ordinary collective.
pub fn phases(workload: &Workload, subject: &Subject) -> Result<Vec<Option<Phase>>, Failure> {
    if !subject.params.is_phased() || workload.late.is_empty() {
        return Ok(vec![None]);
    }
    if !subject.params.reduces() {
        return Err(Failure::usage(format_args!("only reductions run in phases, and {} is none", workload.collective)));
    }
    let mut lateness = vec![Span::ZERO; subject.plan.size() as usize];
    for late in &workload.late {
        let Lateness::Fixed(by) = late.by else {
            return Err(Failure::usage("--late: give a fixed time, as in 3=2ms, so that it is known who is late"));
        };
        // No ranks named means all of them.
        for rank in late.ranks.iter().copied().chain((0..subject.plan.size()).filter(|_| late.ranks.is_empty())) {
            let sum = &mut lateness[subject.require_rank("--late", rank)? as usize];
            *sum = *sum + by;
        }
    }
    let mut arrivals: BTreeMap<Span, RankSet> = BTreeMap::new();
    (0..).zip(lateness).for_each(|(rank, by)| _ = arrivals.entry(by).or_default().insert(rank));
    let mut waves: Vec<RankSet> = arrivals.into_values().collect();
    let all = RankSet::all(subject.plan.size());
    if waves.len() == 1 {
        return Ok(vec![None]);
    }
    if workload.late_trigger == Trigger::All || workload.skew == Skew::Quorum {
        waves = vec![waves[0].clone(), all.without(&waves[0])];
    }

    let mut holders = RankSet::new();
    let phase = |(index, wave): (u16, RankSet)| {
        let members = holders.union(&wave);
        let holders = std::mem::replace(&mut holders, members.clone());
        let last = members == all;
        Some(match holders.first().filter(|_| workload.skew == Skew::Quorum) {
            Some(sender) => {
                let holders = RankSet::from_iter([sender]);
                Phase { index, members: wave.union(&holders), contributors: RankSet::new(), holders, last }
            }
            None => Phase { index, members, contributors: wave, holders, last },
        })
    };
    Ok((0..=u16::MAX).zip(waves).map(phase).collect())
}
