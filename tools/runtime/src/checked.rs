//! A scenario in which nothing is left to be refused, and the groups that its workloads need.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use genz_collective::{CollectiveParams, GroupPlan, MessageTuning};
use genz_endpoint::slot_segments;
use genz_fabric::NodeId;
use genz_fabric::topology::{NodeKind, Topology};
use genz_manager::{GroupSpec, Planner, SplitSpec};
use genz_scenario::{Driver, Error, Result, Scenario};
use genz_schedule::algorithms;
use genz_wire::collective::{Algorithm, Skew};

use crate::workload::{Job, JobSet, Posting};
use crate::{FaultSchedule, ip, setup};

/// A scenario with its names looked up and its workloads checked.
#[allow(missing_docs, reason = "the types describe the fields")]
pub struct CheckedScenario<'a> {
    pub scenario: &'a Scenario,
    pub topology: Arc<Topology>,
    /// By rank.
    pub nodes: Vec<NodeId>,
    pub job_set: Arc<JobSet>,
    pub faults: FaultSchedule,
    pub flows: Vec<ip::Flow>,
    /// Whether someone else's code plays a node, which then expects each group to keep to its one tree.
    pub has_strangers: bool,
}

/// One group on the fabric, and the jobs that use it.
#[allow(missing_docs, reason = "the type describes its fields")]
pub struct JobGroup {
    /// The scenario's ranks, by rank in the group.
    pub members: Vec<u32>,
    pub jobs: Vec<usize>,
    /// If it is for a trace, and not that which carries its messages: which of the trace's groups it is.
    pub process_group: Option<u32>,
    pub spec: GroupSpec,
}

impl<'a> CheckedScenario<'a> {
    /// Checks everything that does not depend on this machine.
    pub fn new(scenario: &'a Scenario) -> Result<Self> {
        let topology = setup::topology(scenario)?;
        let nodes = setup::placement(scenario, &topology)?;
        let job_set = Arc::new(JobSet::new(scenario, nodes.len() as u32)?);
        let (faults, flows) = (FaultSchedule::new(scenario, &topology)?, flows(scenario, &topology)?);
        let has_strangers = !topology.spec().external.is_empty();
        Ok(Self { scenario, topology, nodes, job_set, faults, flows, has_strangers })
    }

    /// The groups that a run would start with, each with its name.
    pub fn plans(&self) -> Result<Vec<(String, Arc<GroupPlan>)>> {
        let mut planner =
            Planner::new(Arc::clone(&self.topology), self.scenario.slots).scrambled(self.scenario.scramble);
        let plan = |group: JobGroup| {
            let job = &self.job_set.jobs[group.jobs[0]];
            let own = job
                .trace
                .as_ref()
                .zip(group.process_group)
                .map(|(job, number)| &job.trace.groups[number as usize].name);
            let name = own.unwrap_or(&self.job_set.groups[job.group].name).clone();
            Ok((name, planner.create(&group.spec).map_err(Error::input)?.plan))
        };
        self.groups(self.generations().swap_remove(0), &|_| true, None).into_iter().map(plan).collect()
    }

    /// Whether links take time to send: all do in the simulator, and on namespaces those that were given a rate.
    pub fn has_rates(&self) -> bool {
        self.scenario.driver == Driver::Sim || self.topology.links().iter().any(|link| link.rate_given)
    }

    /// The runs of jobs between one making of the groups and the next.
    pub fn generations(&self) -> Vec<Range<usize>> {
        let mut generations = Vec::<Range<usize>>::new();
        for generation in self.job_set.jobs.chunk_by(|_, next| !next.workload.regroup) {
            let start = generations.last().map_or(0, |last| last.end);
            generations.push(start..start + generation.len());
        }
        generations
    }

    /// The groups for these jobs, among the ranks that `present` lets in.
    ///
    /// Collectives are matched by their order in a group, so jobs that run at once cannot share one: each gets a
    /// duplicate, as a program would make. So do jobs with different timeouts, since a group has one.
    pub fn groups(&self, generation: Range<usize>, present: &dyn Fn(u32) -> bool, limit: Option<u32>) -> Vec<JobGroup> {
        let mut uses = BTreeMap::new();
        let mut shared = BTreeMap::<_, Vec<usize>>::new();
        for index in generation.clone() {
            let job = &self.job_set.jobs[index];
            let duplicate: u32 = *uses.entry((job.group, job.stage)).and_modify(|uses| *uses += 1).or_default();
            shared.entry((job.group, duplicate, job.workload.timeout)).or_default().push(index);
        }
        let mut groups: Vec<_> = shared.into_values().filter_map(|jobs| self.group(jobs, present, limit)).collect();
        groups.extend(generation.flat_map(|job| self.process_groups(job, limit)));
        for (left, group) in (1..).zip(groups.iter_mut().rev()) {
            group.spec.sharing = left;
        }
        groups
    }

    fn group(&self, jobs: Vec<usize>, present: &dyn Fn(u32) -> bool, limit: Option<u32>) -> Option<JobGroup> {
        let all = || jobs.iter().map(|&job| &self.job_set.jobs[job]);
        let first = &self.job_set.jobs[jobs[0]];
        let members: Vec<_> =
            self.job_set.groups[first.group].ranks.iter().copied().filter(|&rank| present(rank)).collect();
        let postings = Vec::from_iter(all().flat_map(|job| job.dissent.values().chain([&job.posting])));
        let spec = self.spec(first, &members, &postings, all().map(Job::depth).max()?, limit);
        (!members.is_empty()).then_some(JobGroup { members, jobs, process_group: None, spec })
    }

    /// None, unless the job is a trace.
    fn process_groups(&self, index: usize, limit: Option<u32>) -> impl Iterator<Item = JobGroup> {
        let job = &self.job_set.jobs[index];
        let all = job.trace.iter().flat_map(|trace| (0..).zip(trace.trace.groups.iter().zip(&trace.groups)));
        all.map(move |(number, (group, settings))| {
            let members =
                Vec::from_iter(group.ranks.iter().map(|&rank| self.job_set.groups[job.group].ranks[rank as usize]));
            let depth = settings.outstanding.max(settings.ahead);
            let spec = self.spec(job, &members, &Vec::from_iter(&settings.postings), depth, limit);
            JobGroup { members, jobs: vec![index], process_group: Some(number), spec }
        })
    }

    /// A group in which these members can keep `depth` of these postings open.
    fn spec(&self, job: &Job, members: &[u32], postings: &[&Posting], depth: u32, limit: Option<u32>) -> GroupSpec {
        let (group, nodes) =
            (&self.job_set.groups[job.group], members.iter().map(|&rank| self.nodes[rank as usize]).collect());
        let spec = setup::group_spec(self.scenario, &self.topology, nodes, job.workload.timeout, limit);
        let all_params = || postings.iter().map(|posting| &posting.params);
        let accelerated = || all_params().filter(|params| algorithms::needs_accelerators(params.algorithm));
        // Lanes cost slots. A skewed collective also needs them to let the punctual run ahead of the late.
        let lanes = if all_params().any(|params| params.skew != Skew::Wait) { spec.lanes } else { 1 };
        // Only a simulation or a shaped link gains by more paths.
        let may_spread = !self.has_strangers && self.has_rates();
        let carries_all_to_all = may_spread && self.topology.has_many_paths(&spec.members);
        let all_reduces = || accelerated().filter(|params| params.kind.is_all_reduce());
        let has_long = all_reduces().any(|params| {
            params.algorithm == Algorithm::Accelerator
                && slot_segments(params, 1) as usize * genz_wire::MAX_PAYLOAD >= spec.split.least_bytes
        });
        let split = SplitSpec {
            rails: spec.split.rails && all_reduces().any(|params| params.algorithm != Algorithm::Accelerator),
            trees: self
                .scenario
                .trees
                .filter(|_| all_reduces().next().is_some())
                .or((!may_spread || !has_long || self.scenario.slots.is_some()).then_some(1)),
            ..spec.split
        };
        GroupSpec {
            split,
            akey: group.tenant,
            lanes: lanes.max(depth),
            skewed: accelerated().any(CollectiveParams::is_phased),
            waiting: accelerated().any(|params| !params.is_phased()),
            segments: accelerated().map(|params| slot_segments(params, members.len() as u32)).max().unwrap_or(0),
            messages: MessageTuning { carries_all_to_all, ..spec.messages },
            encapsulate: group.encapsulate,
            first_collective: group.first_collective,
            ..spec
        }
    }
}

fn flows(scenario: &Scenario, topology: &Topology) -> Result<Vec<ip::Flow>> {
    genz_fabric::limits::FLOWS.check(scenario.flows.len() as u64).map_err(Error::input)?;
    let endpoint = |name: &str| match topology.require(name) {
        Ok(node) if topology.kind(node) == NodeKind::Endpoint => Ok(node),
        Ok(_) => Err(Error::input(format_args!("flow: {name} is not an endpoint"))),
        Err(error) => Err(Error::input(format_args!("flow: {error}"))),
    };
    let resolve = |flow: &genz_scenario::Flow| match (endpoint(&flow.from)?, endpoint(&flow.to)?) {
        (from, to) if from == to => Err(Error::input(format_args!("flow: {} is at both ends", flow.from))),
        (from, to) => Ok(ip::Flow { from, to, bytes: flow.bytes, start: flow.start }),
    };
    scenario.flows.iter().map(resolve).collect()
}
