//! Everything that can be wrong with a scenario's groups and workloads, found before anything starts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use genz_collective::CollectiveParams;
use genz_endpoint::{Sizes, carried_size};
use genz_fabric::rng::Rng;
use genz_fabric::text::plain_key;
use genz_fabric::{Span, limits};
use genz_scenario::{
    Dissent, Driver, Error, Group, Model, Quorum, Result, Scenario, Workload, rank_list, settings, slow_ranks, unknown,
};
use genz_schedule::{Action, Schedule, algorithms, goal};
use genz_trace::Files;
use genz_wire::collective::{Algorithm, Kind, Skew};

use super::arrivals::Arrivals;
use super::jobs::{Job, JobSet};
use super::posting::{Posting, params_of};
use super::trace_job::TraceJob;

impl JobSet {
    /// Checks a scenario that has this many ranks. Input files are read later, by [`JobSet::read_inputs`].
    pub fn new(scenario: &Scenario, ranks: u32) -> Result<Self> {
        check_run(scenario)?;
        let groups = groups(scenario, ranks)?;
        let mut jobs = Vec::<Job>::new();
        let (mut timed, mut listed) = (false, 0);
        for given in &scenario.workloads {
            let stage = jobs.last().map_or(0, |job| job.stage + u32::from(!given.concurrent));
            // Once the groups have been made again the clock is running, so nothing can be left out of the time.
            timed |= given.regroup && !jobs.is_empty();
            let iterating = (given.iterations > 1 || scenario.rounds > 1) && given.trace.is_none();
            let warmup = Some(if timed { 0 } else { given.warmup.unwrap_or(3 * u64::from(iterating)) });
            let name = name(given, &jobs);
            let context = if scenario.workloads.len() > 1 { format!("workload {name:?}: ") } else { "".into() };
            let mut workload = given.clone();
            (workload.name, workload.warmup) = (name, warmup);
            let is_whole = require(
                "trace",
                !timed || given.trace.is_none(),
                "a trace needs all its ranks, so it cannot follow a regroup",
            );
            let why = "a custom algorithm needs all its ranks, so it cannot follow a regroup";
            let is_whole = is_whole.and(require("regroup", !timed || given.custom.is_none(), why));
            let job = is_whole.and_then(|()| job(workload, &groups, stage, scenario));
            let job = job.map_err(|Refusal { key, why }| given.origin.at(key).locate(Error::Input(context + &why)))?;
            listed += groups[job.group].ranks.len() as u64;
            limits::LISTED_RANKS.check(listed).map_err(Error::input)?;
            jobs.push(job);
        }
        let Scenario { rounds, seed, driver, .. } = *scenario;
        let timing_only = scenario.timing_only || scenario.model == Model::Flow;
        let verify = scenario.verify && !timing_only;
        Ok(Self { jobs, groups, ranks, rounds, seed, driver, verify, timing_only, report_all: false })
    }

    /// Reads each rank's input, or `only` one's, for the jobs that have a folder of them.
    pub fn read_inputs(&mut self, only: Option<u32>) -> Result<()> {
        for job in &mut self.jobs {
            let Some(folder) = &job.workload.input else { continue };
            let members = &self.groups[job.group].ranks;
            let giving =
                (0..).zip(members).filter(|&(place, _)| job.posting.params.blocks(place, members.len() as u32).0 > 0);
            let giving = giving.filter(|(_, rank)| only.is_none_or(|only| only == **rank));
            let read =
                |(place, &rank): (u32, &u32)| Ok((rank, read_input(folder, rank, &job.posting, place, members.len())?));
            job.inputs = Some(giving.map(read).collect::<Result<_>>()?);
        }
        Ok(())
    }
}

/// Why a setting cannot be used.
struct Refusal {
    key: &'static str,
    why: String,
}

fn blame<E: Display>(key: &'static str) -> impl Fn(E) -> Refusal {
    move |why| Refusal { key, why: why.to_string() }
}

fn require(key: &'static str, holds: bool, why: impl Display) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(blame(key)(why)) }
}

fn check_run(scenario: &Scenario) -> Result<()> {
    let Scenario { ref workloads, rounds, timing_only, driver, .. } = *scenario;
    limits::WORKLOADS.check(workloads.len() as u64).map_err(Error::input)?;
    let files = workloads.iter().any(|workload| workload.input.is_some() || workload.output.is_some());
    Error::refuse_first([
        (workloads.is_empty(), "the scenario has nothing to run; add a [[workload]] table with a `collective`"),
        (rounds == 0, "rounds must be at least 1"),
        (rounds > 1 && workloads.iter().any(|w| w.regroup), "a scenario that regroups has only 1 round"),
        (timing_only && driver != Driver::Sim, "timing-only is for the simulator; use `genz sim`"),
        (timing_only && files, "timing-only leaves out the data, so it has no input or output"),
    ])
}

fn groups(scenario: &Scenario, ranks: u32) -> Result<Vec<Group>> {
    limits::GROUPS.check(scenario.groups.len() as u64).map_err(Error::input)?;
    let mut groups = vec![Group::new(Group::ALL, 0..ranks)];
    let (mut names, mut listed) = (BTreeSet::new(), 0);
    for group in &scenario.groups {
        let checked = check_group(group, ranks, &mut names);
        checked.map_err(|Refusal { key, why }| group.origin.at(key).locate(Error::Input(why)))?;
        let mut group = group.clone();
        if group.ranks.is_empty() {
            group.ranks = (0..ranks).collect();
        }
        listed += group.ranks.len() as u64;
        limits::LISTED_RANKS.check(listed).map_err(Error::input)?;
        if group.name.eq_ignore_ascii_case(Group::ALL) {
            groups[0] = group;
        } else {
            groups.push(group);
        }
    }
    Ok(groups)
}

fn check_group(group: &Group, ranks: u32, names: &mut BTreeSet<String>) -> Result<(), Refusal> {
    let (name, last, mut seen) = (&group.name, ranks - 1, BTreeSet::new());
    require("name", !name.is_empty(), "every group needs a `name`")?;
    require("name", names.insert(name.to_lowercase()), format_args!("two groups are named {name:?}"))?;
    require("tenant", group.tenant < 64, format_args!("group {name:?}: a tenant is an access key, from 0 to 63"))?;
    group.ranks.iter().try_for_each(|&rank| {
        require("ranks", rank <= last, format_args!("group {name:?} has rank {rank}, but the last rank is {last}"))?;
        require("ranks", seen.insert(rank), format_args!("group {name:?} has rank {rank} twice"))
    })
}

/// A name that no earlier job has.
fn name(workload: &Workload, earlier: &[Job]) -> String {
    let name = if workload.name.is_empty() { workload.what() } else { &workload.name };
    let numbered = (earlier.len() + 1..).map(|number| format!("{name}-{number}"));
    let mut names = std::iter::once(name.to_owned()).chain(numbered);
    names.find(|name| earlier.iter().all(|job| job.workload.name != *name)).expect("the numbers do not run out")
}

fn job(mut workload: Workload, groups: &[Group], stage: u32, scenario: &Scenario) -> Result<Job, Refusal> {
    let group = groups.iter().position(|group| group.name.to_lowercase() == workload.group.to_lowercase());
    let names = groups.iter().map(|group| group.name.as_str());
    let group = group.ok_or_else(|| unknown("group", &workload.group, names)).map_err(blame("group"))?;
    let members = &groups[group].ranks;
    if workload.custom.is_some() {
        // The group is planned, and the collective announced, as for any host algorithm.
        workload.algorithm = algorithms::fallback(workload.collective, 0, members.len() as u32);
    }
    workload.root = workload.root.or(Some(members[0]));
    workload.late.iter_mut().for_each(|late| late.ranks.sort_unstable());
    workload.aborts.sort_by_key(|abort| abort.at);
    check_pace(&workload, scenario.rounds)?;
    check_ranks(&workload, &groups[group])?;

    let posting = posting(&workload, members)?;
    let dissent =
        workload.dissent.iter().map(|dissent| Ok((dissent.rank, dissenting(&workload, dissent, &groups[group])?)));
    let dissent = dissent.collect::<Result<BTreeMap<_, _>, String>>().map_err(blame("dissent"))?;
    let bytes = dissent.values().chain([&posting]).map(|posting| longest(posting, members.len())).max().unwrap_or(0);
    limits::VECTOR_BYTES.check(bytes).map_err(blame("count"))?;

    let arrivals = workload.arrivals.as_deref().map(Arrivals::load).transpose().map_err(blame("arrivals"))?;
    if let Some(rank) = arrivals.as_ref().map(Arrivals::highest_rank) {
        let last = groups.iter().flat_map(|group| &group.ranks).max().map_or(0, |&last| last);
        require("arrivals", rank <= last, format_args!("the arrivals have rank {rank}, but the last rank is {last}"))?;
    }
    // The same ranks are slow in every workload of a group.
    let slowness = slow_ranks(&workload.slow, members, &mut Rng::new(scenario.seed));
    let (schedules, computing, trace, inputs) = Default::default();
    let mut job = Job {
        workload,
        group,
        stage,
        posting,
        dissent,
        bytes,
        schedules,
        computing,
        trace,
        slowness,
        inputs,
        arrivals,
    };
    add_schedules(&mut job, members)?;
    add_custom(&mut job, members)?;
    add_trace(&mut job, members)?;
    Ok(job)
}

fn add_schedules(job: &mut Job, members: &[u32]) -> Result<(), Refusal> {
    let Some(path) = &job.workload.goal else { return Ok(()) };
    for (mut schedule, &rank) in schedules(path, members.len())?.into_iter().zip(members) {
        for step in &mut schedule.steps {
            if let Action::Calc(span) = &mut step.action {
                *span = job.stretch(rank, *span);
                job.computing = job.computing + *span;
            }
        }
        job.schedules.push(Arc::new(schedule));
    }
    Ok(())
}

fn add_custom(job: &mut Job, members: &[u32]) -> Result<(), Refusal> {
    let Workload { custom: Some(custom), skew, counts, dissent, .. } = &job.workload else { return Ok(()) };
    require("algorithm", !job.workload.is_from_file(), "a custom algorithm runs one collective, and not a file")?;
    require("skew", *skew == Skew::Wait, "a custom algorithm has no skew mode but wait")?;
    require("algorithm", counts.is_none() && dissent.is_empty(), "a custom algorithm takes no counts and no dissent")?;
    let (params, size) = (job.posting.params, members.len() as u32);
    let reduction = Sizes::of(&params, None, 0, size).map_err(blame("collective"))?.reduction;
    let element_size = if params.kind == Kind::Barrier { 0 } else { carried_size(&params, reduction) };
    let schedules = custom.schedules(&params, size, element_size).map_err(blame("algorithm"))?;
    job.schedules = schedules.into_iter().map(Arc::new).collect();
    Ok(())
}

fn add_trace(job: &mut Job, members: &[u32]) -> Result<(), Refusal> {
    let Workload { trace: Some(path), goal, aborts, dissent, input, output, .. } = &job.workload else { return Ok(()) };
    require("trace", goal.is_none(), "a workload has a `goal` or a `trace`, and not both")?;
    require(
        "trace",
        aborts.is_empty() && dissent.is_empty(),
        "abort and dissent are for one collective, and not for a trace",
    )?;
    require("trace", input.is_none() && output.is_none(), "a trace has no data, and so no input or output")?;
    let files = Files::find(path).map_err(blame("trace"))?;
    let trace = TraceJob::load(&job.workload, &files, members.len() as u32).map_err(blame("trace"))?;
    let longest = members.iter().map(|&rank| job.stretch(rank, trace.trace.computing)).max().unwrap_or_default();
    limits::TRACE_HOURS.check(longest.as_ns().div_ceil(3_600_000_000_000)).map_err(blame("trace"))?;
    // A rank may rightly wait for as long as the others compute. No order of their computations takes twice another.
    job.workload.timeout = job.workload.timeout + longest * 2;
    job.trace = Some(trace);
    Ok(())
}

fn check_pace(workload: &Workload, rounds: u64) -> Result<(), Refusal> {
    require("iterations", workload.iterations > 0, "iterations must be at least 1")?;
    let total = workload.iterations.saturating_mul(rounds).saturating_add(workload.warmup.unwrap_or(0));
    limits::ITERATIONS.check(total).map_err(blame("iterations"))?;
    require("outstanding", workload.outstanding > 0, "outstanding must be at least 1")?;
    limits::OUTSTANDING.check(workload.outstanding.into()).map_err(blame("outstanding"))?;
    limits::OUTSTANDING.check(workload.ahead.into()).map_err(blame("ahead"))?;
    require("timeout", workload.timeout > Span::ZERO, "the timeout must be longer than 0")?;
    require("concurrent", !(workload.concurrent && workload.regroup), "a workload that regroups cannot be concurrent")
}

fn check_ranks(workload: &Workload, group: &Group) -> Result<(), Refusal> {
    let members: BTreeSet<_> = group.ranks.iter().copied().collect();
    let mut named = (workload.root.iter().map(|&rank| ("root", rank)))
        .chain(workload.late.iter().flat_map(|late| &late.ranks).map(|&rank| ("late", rank)))
        .chain(workload.slow.iter().flat_map(|slow| &slow.ranks).map(|&rank| ("slow", rank)))
        .chain(workload.aborts.iter().map(|abort| (if abort.all { "all-abort" } else { "abort" }, abort.rank)))
        .chain(workload.dissent.iter().map(|dissent| ("dissent", dissent.rank)));
    if let Some((key, rank)) = named.find(|(_, rank)| !members.contains(rank)) {
        let (name, ranks) = (&group.name, rank_list(&group.ranks));
        return Err(Refusal { key, why: format!("{key} names rank {rank}, but group {name:?} has ranks {ranks}") });
    }
    let (size, Some(Quorum::Ranks(quorum))) = (members.len() as u32, workload.quorum) else { return Ok(()) };
    let why = format_args!("the quorum must be from 1 to {size}, the size of the group");
    require("quorum", (1..=size).contains(&quorum), why)
}

/// What a member that dissents posts.
fn dissenting(workload: &Workload, dissent: &Dissent, group: &Group) -> Result<Posting, String> {
    let (mut theirs, key) = (workload.clone(), plain_key(&dissent.key));
    let setting = settings::of_workload().find(|setting| setting.key == key);
    let setting =
        setting.ok_or_else(|| unknown("setting", &key, settings::of_workload().map(|setting| setting.key)))?;
    (setting.set)(&mut theirs, &dissent.value)?;
    check_ranks(&theirs, group).and_then(|()| posting(&theirs, &group.ranks)).map_err(|refusal| refusal.why)
}

fn posting(workload: &Workload, members: &[u32]) -> Result<Posting, Refusal> {
    let Workload { collective: kind, data_type, skew, .. } = *workload;
    if workload.is_from_file() {
        require("skew", skew == Skew::Wait || workload.goal.is_none(), "a GOAL schedule has no skew mode but wait")?;
        // The file takes the place of a host algorithm.
        let params =
            CollectiveParams { algorithm: Algorithm::Dissemination, ..CollectiveParams::new(Kind::Barrier, 0) };
        return Ok(Posting { params, counts: None });
    }
    require("collective", !kind.is_control(), format_args!("{kind} is not a collective that a workload can run"))?;
    limits::ELEMENTS.check(workload.count).map_err(blame("count"))?;
    let maps = kind.is_filtered();
    require("collective", !maps || workload.filter.is_some(), format_args!("{kind} needs a filter, such as gt:5"))?;
    let filter = workload.filter.as_ref().map(|(filter, value)| {
        let value = genz_reduce::parse_value(data_type, value);
        value.map(|value| (*filter, value)).map_err(|error| format!("filter: {error}"))
    });
    let filter = filter.transpose().map_err(blame("filter"))?;
    let params = CollectiveParams { filter, count: workload.count as u32, ..params_of(workload) };
    let filtered = maps || !params.reduces() || params.filter.is_none();
    require("filter", filtered, format_args!("{kind} takes no filter; map-reduce and all-map-reduce do"))?;
    let why = format_args!("{kind} has no counts; scatter, gather, all-gather, reduce-scatter and all-to-all do");
    require("counts", workload.counts.is_none() || kind.has_blocks(), why)?;
    let counts = workload.counts.as_ref().map(|given| super::counts::load(workload, given, members.len()));
    let posting = Posting::new(params, counts.transpose().map_err(blame("counts"))?, workload, members);
    let (params, size) = (posting.params, members.len() as u32);
    algorithms::check(params.algorithm, kind, size, params.count).map_err(blame("algorithm"))?;
    // What is left is a collective that does not go with its other settings.
    posting.check(size).map_err(blame("collective"))?;
    Ok(posting)
}

/// With equal counts, the root gives and gets at least as much as anyone.
fn longest(posting: &Posting, members: usize) -> u64 {
    let (problem, root) = (posting.problem(), posting.params.root);
    let ranks = if posting.counts.is_some() { 0..members as u32 } else { root..root + 1 };
    ranks.map(|rank| problem.input_len(members, rank).max(problem.output_len(members, rank))).max().unwrap_or(0) as u64
}

fn schedules(path: &Path, members: usize) -> Result<Vec<Schedule>, Refusal> {
    let goal = goal::parse(genz_scenario::read_text(path).map_err(blame("goal"))?.as_bytes());
    let goal = goal.map_err(|error| format!("{}: {error}", path.display())).map_err(blame("goal"))?;
    let (file, ranks) = (path.display(), goal.schedules.len());
    let remedy = format_args!("use a topology such as star:{ranks}, or set ranks to {ranks}");
    require("goal", ranks == members, format_args!("{file} has {ranks} ranks, and its group has {members}; {remedy}"))?;
    Ok(goal.schedules)
}

fn read_input(folder: &Path, rank: u32, posting: &Posting, place: u32, members: usize) -> Result<Vec<u8>> {
    let path = folder.join(format!("{rank}.bin"));
    let cannot = |error| Error::input(format_args!("cannot read {}, rank {rank}'s input: {error}", path.display()));
    let (found, needed) = (path.metadata().map_err(cannot)?.len(), posting.problem().input_len(members, place) as u64);
    if found != needed && posting.counts.is_some() {
        return Err(Error::input(format_args!("{} has {found} bytes, but the counts need {needed}", path.display())));
    } else if found != needed {
        let params = &posting.params;
        let element = u64::from(params.blocks(place, members as u32).0) * params.data_type.size() as u64;
        let remedy = match found % element {
            0 => format!("set count to {}", found / element),
            _ => "check the type and the count".into(),
        };
        let (file, count, data_type) = (path.display(), params.count, params.data_type);
        let why = format!("{file} has {found} bytes, but a count of {count} {data_type} needs {needed}; {remedy}");
        return Err(Error::Input(why));
    }
    std::fs::read(&path).map_err(cannot)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job_set(text: &str) -> Result<JobSet> {
        JobSet::new(&Scenario::from_toml(text)?, 8)
    }

    #[test]
    fn an_error_points_at_the_key_that_it_is_about() {
        for (lines, expected) in [
            ("[[workload]]\n[[workload]]\nname = 'count'\nroot = 9", r#"6: workload "count": root names rank 9"#),
            ("late = '9=1ms'\n[[workload]]\nroot = 1", "3: late names rank 9"),
            ("abort = '1@1ms'\nall-abort = '9@1ms'", "4: all-abort names rank 9"),
            ("outstanding = 2\nahead = 5000", "4: "),
            ("algorithm = 'dissemination'", "3: the dissemination algorithm"),
            ("root = 1\ndissent = '3:Root=9'", "4: root names rank 9"),
            ("[[workload]]\ngroup = 'g'", r#"4: unknown group "g""#),
            ("[[group]]\nname = 'tenant'\ntenant = 1\nranks = '7-8'", r#"6: group "tenant" has rank 8"#),
        ] {
            let message = job_set(&format!("collective = 'reduce'\ncount = 1\n{lines}")).err().unwrap().to_string();
            assert!(message.starts_with(&format!("scenario:{expected}")), "{message}");
        }
    }

    #[test]
    fn no_two_workloads_get_one_name() {
        let job_set = job_set("collective = 'barrier'\nworkload = [{ name = 'barrier-3' }, {}, {}]").unwrap();
        let names: Vec<_> = job_set.jobs.iter().map(|job| &job.workload.name).collect();
        assert_eq!(names, ["barrier-3", "barrier", "barrier-4"]);
    }
}
