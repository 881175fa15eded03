//! Everything that can be wrong with a scenario's groups and workloads, found before anything starts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use genz_endpoint::algorithms;
use genz_endpoint::schedule::{Schedule, goal};
use genz_fabric::group::Terms;
use genz_fabric::limits;

use super::arrivals::Arrivals;
use super::{Job, Script, problem, with_members};
use crate::scenario::settings::{self, unknown};
use crate::scenario::{Driver, Group, Quorum, Scenario, Workload};
use crate::{Algorithm, Error, Kind, Result, Skew, Span, files};

impl Script {
    /// Checks a scenario that has this many ranks. Input files are read later, by [`Script::read_inputs`].
    pub fn new(scenario: &Scenario, ranks: u32) -> Result<Self> {
        check_run(scenario)?;
        let groups = groups(scenario, ranks)?;
        let mut jobs = Vec::<Job>::new();
        let (mut timed, mut listed) = (false, 0);
        for workload in &scenario.workloads {
            let stage = jobs.last().map_or(0, |job| job.stage + u32::from(!workload.concurrent));
            // Once the groups have been made again the clock is running, so nothing can be left out of the time.
            timed |= workload.regroup && !jobs.is_empty();
            let mut workload = workload.clone();
            workload.name = name(&workload, &jobs);
            let iterating = workload.iterations > 1 || scenario.rounds > 1;
            workload.warmup = Some(if timed { 0 } else { workload.warmup.unwrap_or(3 * u64::from(iterating)) });
            let context =
                if scenario.workloads.len() > 1 { format!("workload {:?}: ", workload.name) } else { "".into() };
            let origin = workload.origin.clone();
            let job = job(workload, &groups, stage, scenario);
            let job = job.map_err(|error| origin.locate(Error::input(format_args!("{context}{error}"))))?;
            listed += groups[job.group].ranks.len() as u64;
            limits::LISTED_RANKS.check(listed).map_err(Error::input)?;
            jobs.push(job);
        }
        let Scenario { rounds, seed, driver, timing_only, .. } = *scenario;
        let verify = scenario.verify && !timing_only;
        Ok(Self { jobs, groups, ranks, rounds, seed, driver, verify, timing_only, report_all: false })
    }

    /// Reads each rank's input, for the jobs that have a folder of them.
    pub fn read_inputs(&mut self) -> Result<()> {
        for job in &mut self.jobs {
            let Some(folder) = &job.workload.input else { continue };
            let members = &self.groups[job.group].ranks;
            let giving = (0..).zip(members).filter(|&(place, _)| job.terms.blocks(place, members.len() as u32).0 > 0);
            let read =
                |(place, &rank): (u32, &u32)| Ok((rank, read_input(folder, rank, &job.terms, place, members.len())?));
            job.inputs = Some(giving.map(read).collect::<Result<_>>()?);
        }
        Ok(())
    }
}

fn require(holds: bool, why: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::input(why)) }
}

fn check_run(scenario: &Scenario) -> Result<()> {
    let Scenario { workloads, rounds, timing_only, .. } = scenario;
    require(!workloads.is_empty(), "the scenario has nothing to run; add a [[workload]] table with a `collective`")?;
    limits::WORKLOADS.check(workloads.len() as u64).map_err(Error::input)?;
    require(scenario.window != Some(0), "the window must be at least 1")?;
    require(scenario.packets_per_frame != Some(0), "packets-per-frame must be at least 1")?;
    require(scenario.retry != Some(Span::ZERO), "the retry timer must be longer than 0")?;
    require(*rounds > 0, "rounds must be at least 1")?;
    require(*rounds == 1 || !workloads.iter().any(|w| w.regroup), "a scenario that regroups has only 1 round")?;
    require(!timing_only || scenario.driver == Driver::Sim, "timing-only is for the simulator; use `genz sim`")?;
    let files = workloads.iter().any(|workload| workload.input.is_some() || workload.output.is_some());
    require(!(*timing_only && files), "timing-only leaves out the data, so it has no input or output")
}

fn groups(scenario: &Scenario, ranks: u32) -> Result<Vec<Group>> {
    limits::GROUPS.check(scenario.groups.len() as u64).map_err(Error::input)?;
    let mut groups = vec![Group::new(Group::ALL, 0..ranks)];
    let (mut names, mut listed) = (BTreeSet::new(), 0);
    for group in &scenario.groups {
        let require = |holds, why: std::fmt::Arguments| require(holds, why).map_err(|error| group.origin.locate(error));
        let (mut group, name) = (group.clone(), &group.name);
        require(!name.is_empty(), format_args!("every group needs a `name`"))?;
        require(names.insert(name.to_lowercase()), format_args!("two groups are named {name:?}"))?;
        require(group.tenant < 64, format_args!("group {name:?}: a tenant is an access key, from 0 to 63"))?;
        if group.ranks.is_empty() {
            group.ranks = (0..ranks).collect();
        }
        listed += group.ranks.len() as u64;
        limits::LISTED_RANKS.check(listed).map_err(Error::input)?;
        let mut seen = BTreeSet::new();
        for &rank in &group.ranks {
            require(rank < ranks, format_args!("group {name:?} has rank {rank}, but the last rank is {}", ranks - 1))?;
            require(seen.insert(rank), format_args!("group {name:?} has rank {rank} twice"))?;
        }
        if name.eq_ignore_ascii_case(Group::ALL) {
            groups[0] = group;
        } else {
            groups.push(group);
        }
    }
    Ok(groups)
}

/// A name that no earlier job has.
fn name(workload: &Workload, earlier: &[Job]) -> String {
    let kind = if workload.goal.is_some() { "goal" } else { workload.collective.name() };
    let name = if workload.name.is_empty() { kind } else { &workload.name };
    let taken = earlier.iter().any(|job| job.workload.name == name);
    if taken { format!("{name}-{}", earlier.len() + 1) } else { name.to_owned() }
}

fn job(mut workload: Workload, groups: &[Group], stage: u32, scenario: &Scenario) -> Result<Job> {
    let group = groups.iter().position(|group| group.name.to_lowercase() == workload.group.to_lowercase());
    let names = groups.iter().map(|group| group.name.as_str());
    let group = group.ok_or_else(|| Error::Input(unknown("group", &workload.group, names)))?;
    let members = &groups[group].ranks;
    workload.root = workload.root.or(Some(members[0]));
    workload.late.iter_mut().for_each(|late| late.ranks.sort_unstable());
    workload.aborts.sort_by_key(|abort| abort.at);
    check_pace(&workload, scenario.rounds)?;
    check_ranks(&workload, &groups[group])?;

    let terms = terms(&workload, members)?;
    let dissent = workload.dissent.iter().map(|dissent| {
        let mut theirs = workload.clone();
        let known = settings::of_workload().find(|setting| setting.key == dissent.key);
        let keys = settings::of_workload().map(|setting| setting.key);
        let setting = known.ok_or_else(|| Error::Input(unknown("setting", &dissent.key, keys)))?;
        (setting.set)(&mut theirs, &dissent.value).map_err(Error::Input)?;
        Ok((dissent.rank, self::terms(&theirs, members)?))
    });
    let dissent = dissent.collect::<Result<BTreeMap<_, _>>>()?;
    let bytes = dissent.values().chain([&terms]).map(|terms| longest(terms, members.len())).max().unwrap_or(0);
    limits::VECTOR_BYTES.check(bytes).map_err(Error::input)?;

    let schedules = workload.goal.as_deref().map_or(Ok(Vec::new()), |path| schedules(path, members.len()))?;
    let arrivals = workload.arrivals.as_deref().map(Arrivals::load).transpose()?;
    if let Some(rank) = arrivals.as_ref().map(Arrivals::highest_rank) {
        let last = groups.iter().flat_map(|group| &group.ranks).max().map_or(0, |&last| last);
        require(rank <= last, format_args!("the arrivals have rank {rank}, but the last rank is {last}"))?;
    }
    Ok(Job { workload, group, stage, terms, dissent, bytes, schedules, inputs: None, arrivals })
}

fn check_pace(workload: &Workload, rounds: u64) -> Result<()> {
    require(workload.iterations > 0, "iterations must be at least 1")?;
    let total = workload.iterations.saturating_mul(rounds).saturating_add(workload.warmup.unwrap_or(0));
    limits::ITERATIONS.check(total).map_err(Error::input)?;
    require(workload.outstanding > 0, "outstanding must be at least 1")?;
    limits::OUTSTANDING.check(workload.outstanding.max(workload.ahead).into()).map_err(Error::input)?;
    require(workload.timeout > Span::ZERO, "the timeout must be longer than 0")?;
    require(!(workload.concurrent && workload.regroup), "a workload that regroups cannot be concurrent")
}

fn check_ranks(workload: &Workload, group: &Group) -> Result<()> {
    let members: BTreeSet<_> = group.ranks.iter().copied().collect();
    let named = (workload.root.iter().map(|&rank| ("root", rank)))
        .chain(workload.late.iter().flat_map(|late| &late.ranks).map(|&rank| ("late", rank)))
        .chain(workload.aborts.iter().map(|abort| ("abort", abort.rank)))
        .chain(workload.dissent.iter().map(|dissent| ("dissent", dissent.rank)));
    for (key, rank) in named {
        if !members.contains(&rank) {
            let (name, ranks) = (&group.name, crate::scenario::values::rank_list(&group.ranks));
            return Err(Error::input(format_args!("{key} names rank {rank}, but group {name:?} has ranks {ranks}")));
        }
    }
    match workload.quorum {
        Some(Quorum::Ranks(ranks)) if ranks == 0 || ranks as usize > members.len() => {
            Err(Error::input(format_args!("the quorum must be from 1 to {}, the size of the group", members.len())))
        }
        _ => Ok(()),
    }
}

fn terms(workload: &Workload, members: &[u32]) -> Result<Terms> {
    let Workload { collective: kind, data_type, op, algorithm, transfer, skew, grace, activate, .. } = *workload;
    if workload.goal.is_some() {
        require(skew == Skew::Wait, "a GOAL schedule has no skew mode but wait")?;
        // The schedule takes the place of a host algorithm.
        return Ok(Terms { algorithm: Algorithm::Dissemination, ..Terms::new(Kind::Barrier, 0) });
    }
    require(!kind.is_control(), format_args!("{kind} is not a collective that a workload can run"))?;
    limits::ELEMENTS.check(workload.count).map_err(Error::input)?;
    let maps = matches!(kind, Kind::MapReduce | Kind::AllMapReduce);
    require(!maps || workload.filter.is_some(), format_args!("{kind} needs a filter, such as gt:5"))?;
    let filter = workload.filter.as_ref().map(|(filter, value)| {
        let value = genz_reduce::parse_value(data_type, value);
        value.map(|value| (*filter, value)).map_err(|error| Error::input(format_args!("filter: {error}")))
    });
    let terms = Terms {
        data_type,
        op,
        filter: filter.transpose()?,
        algorithm,
        tiles: workload.tiles.unwrap_or(0),
        transfer,
        skew,
        grace,
        trigger: workload.late_trigger,
        activate,
        ..Terms::new(kind, workload.count as u32)
    };
    let filtered = maps || !terms.reduces() || terms.filter.is_none();
    require(filtered, format_args!("{kind} takes no filter; map-reduce and all-map-reduce do"))?;
    let terms = with_members(terms, workload, members);
    if algorithm != Algorithm::Accelerator {
        algorithms::check(algorithm, kind, members.len() as u32, terms.count).map_err(Error::input)?;
    }
    genz_endpoint::Sizes::of(&terms, terms.root, members.len() as u32).map_err(Error::input)?;
    Ok(terms)
}

/// The root gives and gets at least as much as anyone.
fn longest(terms: &Terms, members: usize) -> u64 {
    let problem = problem(terms);
    problem.input_len(members, terms.root).max(problem.output_len(members, terms.root)) as u64
}

fn schedules(path: &Path, members: usize) -> Result<Vec<Arc<Schedule>>> {
    let goal = goal::parse(files::read_text(path)?.as_bytes());
    let goal = goal.map_err(|error| Error::input(format_args!("{}: {error}", path.display())))?;
    let (file, ranks) = (path.display(), goal.schedules.len());
    let remedy = format_args!("use a topology such as star:{ranks}, or set ranks to {ranks}");
    require(ranks == members, format_args!("{file} has {ranks} ranks, and its group has {members}; {remedy}"))?;
    Ok(goal.schedules.into_iter().map(Arc::new).collect())
}

fn read_input(folder: &Path, rank: u32, terms: &Terms, place: u32, members: usize) -> Result<Vec<u8>> {
    let path = folder.join(format!("{rank}.bin"));
    let cannot = |error| Error::input(format_args!("cannot read {}, rank {rank}'s input: {error}", path.display()));
    let (found, needed) = (path.metadata().map_err(cannot)?.len(), problem(terms).input_len(members, place) as u64);
    if found != needed {
        let element = u64::from(terms.blocks(place, members as u32).0) * terms.data_type.size() as u64;
        let remedy = match found % element {
            0 => format!("set count to {}", found / element),
            _ => "check the type and the count".into(),
        };
        let (file, count, data_type) = (path.display(), terms.count, terms.data_type);
        let why = format!("{file} has {found} bytes, but a count of {count} {data_type} needs {needed}; {remedy}");
        return Err(Error::Input(why));
    }
    std::fs::read(&path).map_err(cannot)
}
