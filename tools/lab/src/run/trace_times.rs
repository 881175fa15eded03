//! Where a trace's time went: each rank's computation and exposed communication, and the critical path.
//!
//! Every step began at the moment that its cause ended. So following causes back from any step covers the time before it
//! without a gap, and says what that time was spent on.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use genz_collective::GroupPlan;
use genz_endpoint::Path;
use genz_fabric::{Span, Time};
use genz_runtime::workload::TraceJob;
use genz_runtime::workload::log::StepTime;
use genz_trace::{Action, StepId};

use super::verifier::plans_used;
use crate::history::Stretch;
use crate::report::{self, Bound, BoundKind, GroupKind, Leg, Status, TraceTimes, Visit, Wait};

/// How many of the ranks that were waited for are named.
const WAITED_FOR: usize = 8;

/// A rank of the trace, and one of its steps.
type Place = (u32, StepId);

/// What the ranks have said of one trace.
pub(super) struct TraceLog<'a> {
    job: &'a TraceJob,
    /// The scenario's ranks, by the trace's.
    ranks: &'a [u32],
    /// By the trace's rank. Empty for one that did not finish.
    pub times: Vec<Vec<StepTime>>,
    /// The last two are the messages and the host's computation.
    kinds: Vec<GroupKind>,
    /// By process group.
    kind_of: Vec<usize>,
    fallbacks: BTreeSet<String>,
    trees: u32,
}

impl<'a> TraceLog<'a> {
    pub fn new(job: &'a TraceJob, ranks: &'a [u32]) -> Self {
        let (mut kinds, mut kind_of, mut numbers) = (Vec::new(), Vec::new(), BTreeMap::new());
        let named = |kind: &str| GroupKind { kind: kind.into(), ..GroupKind::default() };
        for group in &job.trace.groups {
            let number = *numbers.entry(&group.kind).or_insert(kinds.len());
            kinds.extend((number == kinds.len()).then(|| named(&group.kind)));
            let kind = &mut kinds[number];
            (kind.groups, kind.members) = (kind.groups + 1, kind.members.max(group.ranks.len() as u32));
            kind.operations += group.collectives.len() as u64;
            kind_of.push(number);
        }
        let steps = job.trace.programs.iter().flat_map(|program| &program.steps);
        let operations = steps.filter(|step| matches!(step.action, Action::Send { .. })).count() as u64;
        kinds.extend([GroupKind { operations, ..named("messages") }, named("host")]);
        Self { job, ranks, times: vec![Vec::new(); ranks.len()], kinds, kind_of, fallbacks: BTreeSet::new(), trees: 0 }
    }

    /// Notes how a process group's collectives go under its plan.
    pub fn note_plan(&mut self, group: u32, plan: &GroupPlan) {
        let kind = &mut self.kinds[self.kind_of[group as usize]];
        let postings = self.job.groups[group as usize].postings.chunk_by(|one, next| one.params == next.params);
        for params in postings.map(|alike| &alike[0].params) {
            let path = Path::of(plan, params);
            if !kind.paths.iter().any(|known| known == path.algorithm.name()) {
                kind.paths.push(path.algorithm.name().into());
            }
            self.fallbacks.extend(path.fallback.map(|why| format!("{}: {why}", kind.kind)));
            self.trees = self.trees.max(plans_used(plan, params).filter(|plan| plan.is_accelerated()).count() as u32);
        }
    }

    /// The scenario's ranks by their places in the group of a step, and the step in words.
    pub fn group_of(&self, place: Place) -> (Vec<u32>, String) {
        let Action::Collective { group, .. } = self.action(place) else {
            return (self.ranks.to_vec(), "a message".into());
        };
        let group = &self.job.trace.groups[group as usize];
        (group.ranks.iter().map(|&rank| self.ranks[rank as usize]).collect(), format!("group {:?}", group.name))
    }

    /// Up to `most` of each rank's first collectives, for drawing.
    pub fn visits(&self, workload: u32, origin: Time, most: usize) -> impl Iterator<Item = Visit> {
        let counts = self.job.trace.groups.iter().map(|group| group.collectives.len() as u64);
        let firsts = Vec::from_iter(counts.scan(0, |next, count| Some(std::mem::replace(next, *next + count))));
        let of_rank = |(rank, times): (u32, &Vec<StepTime>)| {
            let visits = (0..).zip(times).filter_map(|(step, time)| {
                let Action::Collective { group, serial } = self.action((rank, step)) else { return None };
                let (iteration, [entered_ns, done_ns]) = (
                    firsts[group as usize] + u64::from(serial),
                    [time.began, time.ended].map(|at| (at - origin).as_ns()),
                );
                Some(Visit {
                    rank: self.ranks[rank as usize],
                    workload,
                    iteration,
                    entered_ns,
                    done_ns,
                    ..Visit::default()
                })
            });
            Vec::from_iter(visits.take(most))
        };
        Vec::from_iter((0..).zip(&self.times).flat_map(of_rank)).into_iter()
    }

    /// Gives each rank's computations in turn, and the waits between them, for drawing.
    pub fn stretches(&self, origin: Time, mut take: impl FnMut(u32, Stretch)) {
        let ns = |at: Time| (at - origin).as_ns();
        for (rank, &number) in (0..).zip(self.ranks) {
            let Some(mut idle_since) = self.times[rank as usize].iter().map(|time| time.began).min() else { continue };
            for StepTime { began, ended, .. } in self.computations(rank) {
                take(number, Stretch::exposed(ns(idle_since), ns(began)));
                take(number, Stretch::computing(ns(began), ns(ended)));
                idle_since = ended;
            }
        }
    }

    /// Fills in the trace's part of its workload's report, and of the ranks'.
    pub fn finish(mut self, origin: Time, workload: &mut report::Workload, rows: &mut [report::Rank]) {
        let paths = BTreeSet::from_iter(self.kinds.iter().flat_map(|kind| kind.paths.iter().map(String::as_str)));
        workload.path = if paths.is_empty() { "none".into() } else { Vec::from_iter(paths).join(", ") };
        workload.fallback =
            (!self.fallbacks.is_empty()).then(|| Vec::from_iter(self.fallbacks.iter().cloned()).join("; "));
        workload.trees = self.trees;
        let is_whole =
            self.times.iter().zip(&self.job.trace.programs).all(|(times, program)| times.len() == program.steps.len());
        if workload.status != Status::Ok || !is_whole {
            return;
        }
        let (mut computing, mut exposed) = (0, vec![0; self.kinds.len()]);
        for (rank, &number) in (0..).zip(self.ranks) {
            let ((computed, waits), row) = (self.exposure(rank), &mut rows[number as usize]);
            *row.compute_ns.get_or_insert(0) += computed.as_ns();
            *row.exposed_ns.get_or_insert(0) += waits.iter().fold(Span::ZERO, |sum, &wait| sum + wait).as_ns();
            computing += u128::from(computed.as_ps());
            for (kind, wait) in waits.into_iter().enumerate().filter(|&(_, wait)| wait > Span::ZERO) {
                *row.exposed_by_kind.entry(self.kinds[kind].kind.clone()).or_default() += wait.as_ns();
                exposed[kind] += u128::from(wait.as_ps());
            }
        }
        let mean = |ps: u128| (ps / self.ranks.len() as u128 / 1000) as u64;
        let mut times =
            TraceTimes { compute_ns: mean(computing), exposed_ns: mean(exposed.iter().sum()), ..TraceTimes::default() };
        let critical = self.critical_path(origin, &mut times);
        for ((kind, exposed), critical) in self.kinds.iter_mut().zip(exposed).zip(critical) {
            (kind.exposed_ns, kind.critical_ns) = (mean(exposed), critical.as_ns());
        }
        times.kinds = self.kinds.into_iter().filter(|kind| kind.operations + kind.exposed_ns > 0).collect();
        let mut by_rank = BTreeMap::<u32, u64>::new();
        times.critical_path.iter().for_each(|leg| *by_rank.entry(leg.rank).or_default() += leg.compute_ns);
        if let Some((rank, _)) = by_rank.iter().max_by_key(|&(rank, ns)| (ns, Reverse(rank)))
            && 2 * by_rank.values().sum::<u64>() >= workload.time_ns.max(1)
        {
            workload.bound = Bound { kind: BoundKind::Host, at: format!("rank {rank}") };
        }
        workload.trace = Some(times);
    }

    fn action(&self, (rank, step): Place) -> Action {
        self.job.trace.programs[rank as usize].steps[step as usize].action
    }

    fn time(&self, (rank, step): Place) -> StepTime {
        self.times[rank as usize][step as usize]
    }

    /// An index into the kinds.
    fn kind(&self, place: Place) -> usize {
        match self.action(place) {
            Action::Collective { group, .. } => self.kind_of[group as usize],
            Action::Send { .. } | Action::Receive { .. } => self.kinds.len() - 2,
            Action::Nothing | Action::Compute { .. } => self.kinds.len() - 1,
        }
    }

    fn last_step(&self, rank: u32) -> Option<StepId> {
        (0..self.times[rank as usize].len() as StepId).max_by_key(|&step| self.time((rank, step)).ended)
    }

    /// When a rank's device computed or, if that has nothing to do, its host.
    fn computations(&self, rank: u32) -> Vec<StepTime> {
        let computations = |wanted| {
            let is_wanted = |&step: &StepId| matches!(self.action((rank, step)), Action::Compute { on_host, .. } if on_host == wanted);
            Vec::from_iter(
                (0..self.times[rank as usize].len() as StepId).filter(is_wanted).map(|step| self.time((rank, step))),
            )
        };
        let mut busy =
            Some(computations(false)).filter(|device| !device.is_empty()).unwrap_or_else(|| computations(true));
        busy.sort_by_key(|time| (time.began, time.ended));
        // The wait at the end is that before a last computation of no length.
        busy.extend(self.last_step(rank).map(|step| {
            let ended = self.time((rank, step)).ended;
            StepTime { began: ended, ended, cause: Some(step) }
        }));
        busy
    }

    /// How long a rank computed, and how long it waited for each kind while it did not.
    fn exposure(&self, rank: u32) -> (Span, Vec<Span>) {
        let (mut computed, mut waits, mut idle_since) = (Span::ZERO, vec![Span::ZERO; self.kinds.len()], Time::ZERO);
        for StepTime { began, ended, mut cause } in self.computations(rank) {
            let mut until = began;
            while let Some(step) = cause.filter(|_| until > idle_since) {
                let (time, wait) = (self.time((rank, step)), &mut waits[self.kind((rank, step))]);
                *wait = *wait + (until - time.began.max(idle_since));
                (until, cause) = (time.began, time.cause);
            }
            (computed, idle_since) = (computed + (ended - began), ended);
        }
        (computed, waits)
    }

    /// Those who took part in a step: all members of a collective, or both ends of a message.
    fn partners(&self, place: Place) -> Vec<Place> {
        match self.action(place) {
            Action::Collective { group, serial } => self.job.trace.groups[group as usize].members(serial as usize),
            Action::Send { to: rank, receive: step, is_buffered: false, .. }
            | Action::Receive { from: rank, send: step, .. } => {
                vec![place, (rank, step)]
            }
            _ => vec![place],
        }
    }

    /// Goes back from the last step of all, each time to whoever came last. Gives each kind's part of the path.
    fn critical_path(&self, origin: Time, times: &mut TraceTimes) -> Vec<Span> {
        let lasts = (0..self.ranks.len() as u32).filter_map(|rank| Some((rank, self.last_step(rank)?)));
        let mut next = lasts.max_by_key(|&place| (self.time(place).ended, Reverse(place.0)));
        let (mut critical, mut waits) = (vec![Span::ZERO; self.kinds.len()], BTreeMap::<u32, (u64, Span)>::new());
        let (mut computed, ns) = (Span::ZERO, |at: Time| (at - origin).as_ns());
        // Since when some rank further along the path has been waiting. A rank that only passes a delay on is not to blame.
        let mut waiting_since = Time::NEVER;
        while let Some(place) = next {
            // A rank that came only as the step ended, or later, did not hold it up.
            let (ended, mut partners) = (self.time(place).ended, self.partners(place));
            partners.retain(|&partner| partner == place || self.time(partner).began < ended);
            let last = partners
                .iter()
                .copied()
                .max_by_key(|&partner| (self.time(partner).began, partner == place))
                .unwrap_or(place);
            let (StepTime { began, cause, .. }, rank) = (self.time(last), self.ranks[place.0 as usize]);
            if let Some(first) =
                partners.iter().map(|&partner| self.time(partner).began).min().filter(|&first| first < began)
            {
                waits.entry(self.ranks[last.0 as usize]).or_default().0 += 1;
                waiting_since = waiting_since.min(first);
            }
            if times.critical_path.last().is_none_or(|leg| leg.rank != rank) {
                times.critical_path.push(Leg { rank, end_ns: ns(ended), ..Leg::default() });
                computed = Span::ZERO;
            }
            let part = if matches!(self.action(place), Action::Compute { .. }) {
                let (_, waited) = waits.entry(rank).or_default();
                *waited = *waited + (ended - began.max(waiting_since).min(ended));
                &mut computed
            } else {
                &mut critical[self.kind(place)]
            };
            *part = *part + (ended - began);
            let (leg, name) = (
                times.critical_path.last_mut().expect("there is a leg"),
                &self.job.trace.programs[place.0 as usize].steps[place.1 as usize].name,
            );
            (leg.start_ns, leg.compute_ns, leg.step) = (ns(began), computed.as_ns(), name.to_string());
            next = cause.map(|step| (last.0, step));
        }
        times.critical_path.reverse();
        times.waited_for =
            waits.into_iter().map(|(rank, (times, waited))| Wait { rank, times, waited_ns: waited.as_ns() }).collect();
        times.waited_for.retain(|wait| wait.waited_ns > 0);
        times.waited_for.sort_by_key(|wait| Reverse(wait.waited_ns));
        times.waited_for.truncate(WAITED_FOR);
        critical
    }
}
