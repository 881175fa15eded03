//! All that came out of one scenario.

use std::collections::BTreeMap;
use std::sync::Arc;

use genz_collective::{AbortReason, CollectiveParams, GroupPlan};
use genz_endpoint::{Error, Path};
use genz_lab::scenario::Workload;
use genz_lab::{Algorithm, Report, Scenario};
use genz_model::Problem;
use genz_runtime::RunOptions;
use genz_runtime::workload::log::Observed;

use super::subject::Subject;
use super::traffic::Traffic;

/// A scenario's report, and every member's end of every collective.
pub(super) struct Observation<'a> {
    pub scenario: &'a Scenario,
    pub report: Report,
    /// By workload and iteration.
    pub collectives: BTreeMap<(usize, u64), ObservedCollective<'a>>,
    pub traffic: Traffic,
}

/// One iteration of one workload.
pub(super) struct ObservedCollective<'a> {
    /// Each member's result or error.
    pub ends: Vec<MemberEnd>,
    pub partials: Vec<MemberEnd>,
    pub name: String,
    pub workload: &'a Workload,
    /// The scenario's ranks, by their rank in the group.
    pub members: Vec<u32>,
    pub plan: Arc<GroupPlan>,
    pub params: CollectiveParams,
    pub problem: Problem,
    pub inputs: Vec<Vec<u8>>,
}

/// How a collective, or its first phase, ended at one member.
#[derive(PartialEq)]
pub(super) struct MemberEnd {
    /// The member's rank in the group.
    pub member: u32,
    /// What its program got.
    pub result: Result<Vec<u8>, Error>,
    pub contributors: Option<Vec<u32>>,
    pub responders: u32,
}

impl<'a> Observation<'a> {
    /// Runs the scenario.
    pub fn new(scenario: &'a Scenario, subject: &Subject) -> genz_lab::Result<Self> {
        let mut collectives = BTreeMap::new();
        let mut observe = |seen: Observed| {
            let collective = collectives.entry((seen.workload, seen.serial)).or_insert_with(|| ObservedCollective {
                name: format!("workload {} ({}), iteration {}", seen.workload, seen.posting.params.kind, seen.serial),
                workload: &scenario.workloads[seen.workload],
                members: seen.members.to_vec(),
                plan: Arc::clone(seen.plan),
                params: seen.posting.params,
                problem: seen.posting.problem(),
                inputs: seen.inputs.to_vec(),
                ends: Vec::new(),
                partials: Vec::new(),
            });
            let contributors = seen.contributors.map(<[u32]>::to_vec);
            let result = seen.result.map(<[u8]>::to_vec).map_err(Clone::clone);
            let ends = if seen.partial { &mut collective.partials } else { &mut collective.ends };
            ends.push(MemberEnd { member: seen.member, contributors, responders: seen.responders, result });
        };
        let (Subject { defect, cosims, watches_packets, .. }, traffic) = (subject, Traffic::default());
        let tap = watches_packets.then(|| traffic.tap(cosims));
        let options =
            RunOptions { defect: *defect, observer: Some(&mut observe), cosims, tap, ..RunOptions::default() };
        let report = genz_lab::run_with(scenario, options)?;
        Ok(Self { scenario, report, collectives, traffic })
    }

    /// Those of one workload, by iteration.
    pub fn collectives_of(&self, workload: usize) -> impl Iterator<Item = &ObservedCollective<'a>> {
        self.collectives.range((workload, 0)..(workload + 1, 0)).map(|(_, collective)| collective)
    }

    /// The workload before which the groups of this one were made.
    pub fn regrouped_at(&self, workload: usize) -> usize {
        self.scenario.workloads[..=workload].iter().rposition(|workload| workload.regroup).unwrap_or(0)
    }

    /// Whether any member got an error in one of the first `workloads`.
    pub fn has_errors(&self, workloads: usize) -> bool {
        self.collectives.range(..(workloads, 0)).any(|(_, collective)| collective.abort_reasons().next().is_some())
    }

    /// Whether it was one stream through the group's own tree. With several trees it ends as a host algorithm does.
    pub fn is_accelerated(&self, workload: usize) -> bool {
        let report = &self.report.workloads[workload];
        let is_striped = self.collectives_of(workload).any(|it| !Path::of(&it.plan, &it.params).is_stream);
        [Algorithm::Accelerator, Algorithm::Nvls].map(Algorithm::name).contains(&&*report.path) && !is_striped
    }
}

impl ObservedCollective<'_> {
    /// Each member that got one, by its rank in the group.
    pub fn abort_reasons(&self) -> impl Iterator<Item = (u32, &AbortReason)> {
        self.ends.iter().filter_map(|end| match &end.result {
            Err(Error::Ended { reason, .. }) => Some((end.member, reason)),
            _ => None,
        })
    }

    /// The members that got a result, each with its rank in the scenario.
    pub fn successes(&self) -> impl Iterator<Item = (u32, &MemberEnd)> {
        self.ends.iter().filter(|end| end.result.is_ok()).map(|end| (self.members[end.member as usize], end))
    }
}
