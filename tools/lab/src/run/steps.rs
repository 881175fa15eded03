//! The steps of one run on a fabric that has started: groups, warm-up, workloads, logs and counters.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use genz_collective::Timers;
use genz_fabric::driver::Driver;
use genz_fabric::{NodeId, Span, Time};
use genz_linux::Options;
use genz_runtime::node::{Control, Event, Inspection, NodeRuntime};
use genz_runtime::workload::{Assignment, Membership, WorkloadControl, WorkloadDriver, WorkloadEvent};
use genz_runtime::{CheckedScenario, Runner};
use genz_scenario::{Result, rank_list};

use super::builder::ReportBuilder;
use super::counting::Snapshot;
use super::verifier::Verifier;
use crate::Report;

pub(super) struct ScenarioRun<'a, D> {
    checked: &'a CheckedScenario<'a>,
    pub runner: Runner<WorkloadDriver, D>,
    ranks: &'a BTreeMap<NodeId, u32>,
    report: ReportBuilder<'a>,
    /// The counters when the clock started, once it has.
    baseline: Option<Snapshot>,
    dead: BTreeSet<u32>,
    /// The number of a signal that has been caught, or 0.
    pub signal: Arc<AtomicUsize>,
    /// Whether a trace has failed at some rank. Like a real job, it then ends for all.
    has_trace_failed: bool,
    /// The co-simulated nodes.
    pub played: Vec<NodeId>,
}

impl<'a, D: Driver<NodeRuntime<WorkloadDriver>>> ScenarioRun<'a, D> {
    pub fn new(
        checked: &'a CheckedScenario,
        driver: D,
        ranks: &'a BTreeMap<NodeId, u32>,
        report: ReportBuilder<'a>,
    ) -> Result<Self> {
        let mut runner = Runner::new(driver, checked.scenario, checked.nodes.clone(), false)?;
        let give_up = Timers::new(Span::ZERO, checked.job_set.longest_timeout()).give_up;
        (runner.casualties, runner.patience) = (Some(BTreeMap::new()), Some(give_up));
        Ok(Self {
            checked,
            runner,
            ranks,
            report,
            baseline: None,
            dead: BTreeSet::new(),
            signal: Arc::default(),
            has_trace_failed: false,
            played: Vec::new(),
        })
    }

    /// `partition` is this machine's part, if others run the rest.
    pub fn run(mut self, partition: Option<&Options>) -> Result<Report> {
        for generation in self.checked.generations() {
            let members = self.make_groups(generation.clone(), partition.is_some())?;
            let at = self.start(&members)?;
            let origin = self.report.origin;
            self.run_jobs(&members, || WorkloadControl::Start { at, origin })?;
            self.collect(&members)?;
            self.report.verifiers[generation]
                .iter_mut()
                .for_each(|verifier| verifier.note_plans(self.runner.manager.groups()));
            if self.has_trace_failed {
                self.runner.clear()?;
                break;
            } else if self.is_cut_short()(Time::ZERO, self.runner.casualties.as_ref().unwrap_or(&BTreeMap::new())) {
                break;
            }
        }
        self.runner.horizon = None;
        let mut notes = self.report_casualties();
        self.run_flows(None)?;
        if let Some(options) = partition.filter(|_| !self.report.has_failed()) {
            genz_runtime::linger(&mut self.runner, options, self.checked.job_set.longest_timeout())?;
        }
        let nodes = self.settle()?;
        let unused = self.played.iter().filter(|node| nodes.get(node).is_some_and(|it| it.counters.received == 0));
        let name = |&node| self.checked.topology.name(node);
        notes.extend(unused.map(|node| format!("no packet reached {}, so this run does not test it", name(node))));
        self.report.turn(&mut self.runner.driver)?;
        let origin = self.report.origin;
        let after = Snapshot { nodes, links: self.runner.driver.finish()? };
        let mut report = self.report.finish(&self.baseline.unwrap_or_default(), &after, &Vec::from_iter(self.dead));
        report.recoveries = self.runner.recoveries(origin);
        report.notes.extend(notes);
        if let Some(options) = partition {
            report.ranks.retain(|row| !options.elsewhere.contains(&self.checked.nodes[row.rank as usize]));
            report.notes.push(match rank_list(&Vec::from_iter(report.ranks.iter().map(|row| row.rank))) {
                list if list.is_empty() => "no rank runs on this machine, so no result was checked here".into(),
                list => format!("this is one machine's share of the run: ranks {list}, and what its nodes sent"),
            });
        }
        Ok(report)
    }

    /// The test for a run that cannot go on: a signal has come, or a node has crashed that it cannot do without.
    fn is_cut_short(&self) -> impl Fn(Time, &BTreeMap<NodeId, String>) -> bool + use<'a, D> {
        let (signal, ranks, recover) = (Arc::clone(&self.signal), self.ranks, self.checked.scenario.recover);
        move |_, casualties| {
            signal.load(Ordering::Relaxed) != 0 || casualties.keys().any(|node| !recover || ranks.contains_key(node))
        }
    }

    /// Reports the signal and the casualties that ended the run, and gives notes on those that did not.
    fn report_casualties(&mut self) -> Vec<String> {
        let mut notes = Vec::new();
        for (node, what) in self.runner.casualties.iter().flatten() {
            let words = format!("{} {what}", self.checked.topology.name(*node));
            if self.checked.scenario.recover && !self.ranks.contains_key(node) {
                notes.push(words);
                continue;
            }
            self.report.cut_short(words);
            let survivors = self.runner.manager.survivors();
            self.dead.extend(self.ranks.iter().filter(|(node, _)| !survivors.contains(node)).map(|(_, &rank)| rank));
        }
        if self.signal.load(Ordering::Relaxed) != 0 {
            self.report.cut_short("the run was interrupted; its figures and its capture go as far as it came".into());
        }
        notes
    }

    /// Makes the groups of these jobs among the survivors, has their members make buffers, and gives their endpoints.
    fn make_groups(&mut self, jobs: Range<usize>, is_partitioned: bool) -> Result<Vec<NodeId>> {
        let CheckedScenario { nodes, job_set, .. } = self.checked;
        self.runner.clear()?;
        let survivors = self.baseline.is_some().then(|| self.runner.manager.survivors());
        let present = |rank: u32| survivors.as_ref().is_none_or(|alive| alive.contains(&nodes[rank as usize]));
        self.report.verifiers.extend(jobs.clone().map(|job| Verifier::new(job_set, job, Vec::new(), None)));
        let mut parts = BTreeMap::<NodeId, Vec<Assignment>>::new();
        // Machines that share a run must come to the same plans, whatever their buffers, and may start far apart.
        let window_limit = self.runner.driver.window_limit().filter(|_| !is_partitioned);
        for mut group in self.checked.groups(jobs, &present, window_limit) {
            if is_partitioned {
                group.spec.timers.give_up = group.spec.timers.timeout;
            }
            let plan = self.runner.create(&group.spec)?;
            let (members, window, lanes) = (plan.size(), plan.window, plan.lanes);
            tracing::info!(group = plan.id, members, window, lanes, "group made");
            self.report.tuning.get_or_insert((window, plan.timers.poll));
            self.report.loads.iter_mut().for_each(|log| log.note_group(&group.jobs, &plan));
            if let Some(number) = group.process_group {
                self.report.traces.get_mut(&group.jobs[0]).expect("only a trace has them").note_plan(number, &plan);
                for (member, vertex) in (0..).zip(&plan.members) {
                    let part = parts
                        .get_mut(&vertex.node)
                        .into_iter()
                        .flatten()
                        .find(|part| part.job as usize == group.jobs[0]);
                    let part = part.expect("a trace's own group is made first, and has all its ranks");
                    part.process_groups.push((number, Membership { group: plan.id, member }));
                }
                continue;
            }
            for job in group.jobs {
                let verifier = Verifier::new(job_set, job, group.members.clone(), Some(&plan));
                for (member, vertex) in (0..).zip(&plan.members) {
                    let part = Assignment {
                        job: job as u32,
                        group: plan.id,
                        member,
                        members,
                        posting: verifier.posting.clone(),
                        process_groups: Vec::new(),
                    };
                    parts.entry(vertex.node).or_insert_with(|| Vec::with_capacity(1)).push(part);
                }
                self.report.verifiers[job] = verifier;
            }
        }
        let members: Vec<_> = parts.keys().copied().collect();
        parts.values_mut().for_each(|parts| parts.sort_by_key(|part| part.job));
        self.tell(parts.into_iter().map(|(node, parts)| (node, WorkloadControl::Prepare(parts))))?;
        Ok(members)
    }

    /// Gives the moment at which the next jobs start. The first time, it warms up and starts the clock.
    fn start(&mut self, members: &[NodeId]) -> Result<Time> {
        if self.baseline.is_some() {
            self.report.turn(&mut self.runner.driver)?;
            return Ok(self.soon());
        }
        let mut baseline = Snapshot::default();
        if self.checked.job_set.jobs.iter().any(|job| job.warmup() > 0) {
            self.run_jobs(members, || WorkloadControl::WarmUp)?;
            baseline = Snapshot { nodes: self.settle()?, links: self.runner.driver.stats()? };
        }
        self.baseline = Some(baseline);
        self.report.turn(&mut self.runner.driver)?;
        self.report.origin = self.soon();
        self.checked.faults.apply(&mut self.runner.driver, self.report.origin)?;
        self.run_flows(Some(self.report.origin))?;
        tracing::info!(at = %self.report.origin, "the workloads start");
        Ok(self.report.origin)
    }

    fn run_flows(&mut self, origin: Option<Time>) -> Result<()> {
        // Receivers first, so that none misses the packet that opens its flow.
        let flows = &self.checked.flows;
        let mut ends = flows.iter().map(|flow| flow.to).chain(flows.iter().map(|flow| flow.from));
        Ok(ends.try_for_each(|node| self.runner.driver.control(node, Control::Flows(origin)))?)
    }

    /// A moment by which every node can have been told of it, so that all start together.
    fn soon(&self) -> Time {
        let telling = Span::from_us(2000 + 100 * self.checked.topology.len() as u64);
        self.runner.driver.now() + if self.is_simulated() { Span::ZERO } else { telling }
    }

    fn is_simulated(&self) -> bool {
        self.checked.scenario.driver == genz_scenario::Driver::Sim
    }

    fn run_jobs(&mut self, members: &[NodeId], control: impl Fn() -> WorkloadControl) -> Result<()> {
        let (mut stuck, running) =
            self.tell_until(members.iter().map(|&node| (node, control())), self.is_cut_short())?;
        match self.is_simulated() && !self.has_trace_failed {
            true => stuck.extend(running.iter().map(|node| self.ranks[node])),
            false => self.tell(running.into_iter().map(|node| (node, WorkloadControl::Stop)))?,
        }
        if !stuck.is_empty() {
            stuck.sort_unstable();
            self.report.stall(&stuck, &self.runner.inspect(Time::NEVER)?);
        }
        Ok(())
    }

    /// Takes the rest of the members' logs, a few at a time, so that long results are not all held twice.
    fn collect(&mut self, members: &[NodeId]) -> Result<()> {
        self.tell(members.iter().map(|&node| (node, WorkloadControl::Release)))?;
        let longest = self.checked.job_set.jobs.iter().map(|job| job.bytes).max().unwrap_or(0);
        for some in members.chunks(((16 << 20) / longest.max(1)).clamp(1, 1024) as usize) {
            self.dead
                .extend(some.iter().filter(|&&node| self.runner.manager.is_dead(node)).map(|node| self.ranks[node]));
            self.tell(some.iter().map(|&node| (node, WorkloadControl::Collect)))?;
        }
        Ok(())
    }

    /// Sends these to workload drivers, and takes their logs until they are done.
    fn tell(&mut self, controls: impl Iterator<Item = (NodeId, WorkloadControl)>) -> Result<()> {
        self.tell_until(controls, |_, _| false).map(drop)
    }

    /// The same, until `is_over`. Gives the ranks that have stalled, and the nodes that were not done.
    fn tell_until(
        &mut self,
        controls: impl Iterator<Item = (NodeId, WorkloadControl)>,
        is_over: impl Fn(Time, &BTreeMap<NodeId, String>) -> bool,
    ) -> Result<(Vec<u32>, BTreeSet<NodeId>)> {
        let (mut stuck, has_failed) = (Vec::new(), Cell::new(false));
        let is_over = |now, casualties: &_| has_failed.get() || is_over(now, casualties);
        let controls = controls.map(|(node, control)| (node, Control::Host(control)));
        let running = self.runner.ask(controls, is_over, |node, event| {
            let Event::Host(event) = event else { return Ok(false) };
            match event {
                WorkloadEvent::Log(log) => return self.report.take(self.ranks[&node], *log).map(|()| false),
                WorkloadEvent::Stalled => stuck.push(self.ranks[&node]),
                // One that was on its way when the rank was told to stop is the answer to that.
                WorkloadEvent::Failed => has_failed.set(!self.has_trace_failed),
                WorkloadEvent::Finished => {}
            }
            Ok(true)
        })?;
        self.has_trace_failed |= has_failed.get();
        Ok((stuck, running))
    }

    /// Lets the last acknowledgments and control messages arrive, for a bounded time, and gives the nodes' state then.
    fn settle(&mut self) -> Result<BTreeMap<NodeId, Inspection>> {
        let longest = match (self.is_simulated(), self.report.has_failed()) {
            (true, _) => self.checked.job_set.longest_timeout(),
            (false, true) => Span::from_ms(100),
            (false, false) => Span::from_ms(2000),
        };
        let end = self.runner.driver.now() + longest;
        let mut pause = self.report.tuning.map_or(longest, |(_, poll)| poll);
        loop {
            let nodes = self.runner.inspect(Time::NEVER)?;
            let now = self.runner.driver.now();
            if now >= end || nodes.values().all(|state| state.idle) {
                return Ok(nodes);
            }
            self.runner.run_until(end.min(now + pause))?;
            pause = pause * 2;
        }
    }
}
