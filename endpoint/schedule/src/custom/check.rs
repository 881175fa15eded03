//! Runs a custom algorithm on symbols in the place of numbers, to learn whose data ends up where.
//!
//! Real data can only show that a result is wrong, and with `max` or `or` it may not even show that.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use genz_collective::{CollectiveParams, RankSet};
use genz_fabric::rng::mix;
use genz_wire::collective::{Kind, Op};

use super::builder::{Region, ScheduleBuilder, Step};
use super::intervals::Intervals;
use crate::{Action, Area, Schedule};

/// A rank, and one of its steps.
type Place = (usize, usize);

/// What a run of elements holds: the one at address `a` is element `a + shift` of a sum.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Symbol {
    sum: usize,
    shift: i64,
}

/// The first sums are the ranks' inputs, and have no operands.
struct Sum {
    operands: Option<[Symbol; 2]>,
    /// Over its terms: a hash of each one's rank, and that times its shift. Equal digests mean equal terms.
    digest: [u64; 2],
}

struct Machine<'a> {
    ranks: &'a [ScheduleBuilder],
    memories: Vec<Intervals<Option<Symbol>>>,
    sums: Vec<Sum>,
}

/// Says why, unless the schedules end and leave the collective's result at every rank.
pub(super) fn check(
    params: &CollectiveParams,
    ranks: &[ScheduleBuilder],
    schedules: &[Schedule],
) -> Result<(), String> {
    let mut machine = Machine::new(ranks);
    machine.run(schedules, &pair(ranks, schedules)?)?;
    let everyone = machine.sums.iter().take(ranks.len()).fold(0u64, |all, input| all.wrapping_add(input.digest[0]));
    (0..ranks.len()).try_for_each(|rank| machine.check_output(params, rank, everyone))
}

/// For each send and each receive, the step at its other end.
fn pair(ranks: &[ScheduleBuilder], schedules: &[Schedule]) -> Result<HashMap<Place, Place>, String> {
    let (mut unpaired, mut pairs) = (BTreeMap::new(), HashMap::new());
    let step_at = |(rank, step): Place| ranks[rank].steps[step];
    for (rank, schedule) in schedules.iter().enumerate() {
        for (index, step) in schedule.steps.iter().enumerate() {
            let (envelope, here) = match step.action {
                Action::Send { to, tag, .. } => ((rank, to as usize, tag), (rank, index)),
                Action::Recv { from: Some(from), tag: Some(tag), .. } => ((from as usize, rank, tag), (rank, index)),
                _ => continue,
            };
            let Some(there) = unpaired.remove(&envelope) else {
                unpaired.insert(envelope, here);
                continue;
            };
            let len = |place| <[_; 2]>::from(step_at(place).regions()).into_iter().flatten().next().map(Region::len);
            if len(here) != len(there) {
                let (one, other) = (step_at(there), step_at(here));
                return Err(format!("rank {} is to {one}, and rank {rank} to {other}; the lengths differ", there.0));
            }
            pairs.extend([(here, there), (there, here)]);
        }
    }
    match unpaired.into_values().next().map(|place| (place.0, step_at(place))) {
        Some((rank, step @ Step::Send { .. })) => Err(format!("rank {rank} is to {step}, which never receives it")),
        Some((rank, step)) => Err(format!("rank {rank} is to {step}, which never sends it")),
        None => Ok(pairs),
    }
}

impl<'a> Machine<'a> {
    fn new(ranks: &'a [ScheduleBuilder]) -> Self {
        let memory = |(sum, rank): (usize, &ScheduleBuilder)| {
            let mut memory = Intervals::new();
            memory.set(rank.addresses(rank.input()), Some(Symbol { sum, shift: 0 }));
            memory
        };
        let sums = (1..=ranks.len() as u64).map(|rank| Sum { operands: None, digest: [mix(rank), 0] }).collect();
        Self { ranks, memories: ranks.iter().enumerate().map(memory).collect(), sums }
    }

    /// A long message leaves only once its receive has started, so here a send and its receive are one step.
    fn run(&mut self, schedules: &[Schedule], pairs: &HashMap<Place, Place>) -> Result<(), String> {
        let (mut waits, mut dependants, mut ready) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, Schedule { steps, .. }) in schedules.iter().enumerate() {
            waits.push(Vec::from_iter(steps.iter().map(|step| Some(step.all.len()))));
            dependants.push(vec![Vec::new(); steps.len()]);
            for (index, step) in steps.iter().enumerate().rev() {
                step.all.iter().for_each(|&earlier| dependants[rank][earlier as usize].push(index));
                ready.extend(step.all.is_empty().then_some((rank, index)));
            }
        }
        while let Some(here) = ready.pop() {
            let ends = || [here].into_iter().chain(pairs.get(&here).copied());
            if ends().all(|(rank, step)| waits[rank][step] == Some(0)) {
                self.take(here, ends().last().unwrap_or(here))?;
                for (rank, step) in ends() {
                    waits[rank][step] = None;
                    for &later in &dependants[rank][step] {
                        waits[rank][later] = waits[rank][later].map(|count| count - 1);
                        ready.extend((waits[rank][later] == Some(0)).then_some((rank, later)));
                    }
                }
            }
        }
        let first_open = |(rank, waits): (usize, &Vec<_>)| Some((rank, waits.iter().position(Option::is_some)?));
        let stuck = waits.iter().enumerate().filter_map(first_open).take(3);
        let stuck =
            Vec::from_iter(stuck.map(|(rank, step)| format!("rank {rank} waits to {}", self.ranks[rank].steps[step])));
        if stuck.is_empty() {
            return Ok(());
        }
        Err(format!(
            "it deadlocks, since a long message is sent only when its receive has started: {}",
            stuck.join("; ")
        ))
    }

    /// Takes a step, or the two ends of a message.
    fn take(&mut self, here: Place, there: Place) -> Result<(), String> {
        let regions = |(rank, step): Place| self.ranks[rank].steps[step].regions();
        let (source, sink) = if regions(here).0.is_some() { (here, there) } else { (there, here) };
        let (Some(from), Some(into)) = (regions(source).0, regions(sink).1) else { return Ok(()) };
        let combines = matches!(self.ranks[sink.0].steps[sink.1], Step::Combine { .. });
        let (from, into) = (self.ranks[source.0].addresses(from), self.ranks[sink.0].addresses(into));
        for (range, symbol) in self.read(source, from.clone())? {
            let range = range.start - from.start + into.start..range.end - from.start + into.start;
            let moved = Symbol { shift: symbol.shift + from.start as i64 - into.start as i64, ..symbol };
            if !combines {
                self.memories[sink.0].set(range, Some(moved));
                continue;
            }
            for (range, held) in self.read(sink, range)? {
                let [left, right] = [held, moved].map(|operand| self.digest(operand));
                let digest = [left[0].wrapping_add(right[0]), left[1].wrapping_add(right[1])];
                self.memories[sink.0].set(range, Some(Symbol { sum: self.sums.len(), shift: 0 }));
                self.sums.push(Sum { operands: Some([held, moved]), digest });
            }
        }
        Ok(())
    }

    fn read(&mut self, (rank, step): Place, range: Range<usize>) -> Result<Vec<(Range<usize>, Symbol)>, String> {
        let runs = self.memories[rank].within(range).map(|(range, symbol)| Some((range, (*symbol)?)));
        let step = self.ranks[rank].steps[step];
        runs.collect::<Option<_>>()
            .ok_or_else(|| format!("rank {rank} is to {step}, but has not written all that it reads"))
    }

    fn digest(&self, Symbol { sum, shift }: Symbol) -> [u64; 2] {
        let [ranks, shifts] = self.sums[sum].digest;
        [ranks, shifts.wrapping_add(ranks.wrapping_mul(shift as u64))]
    }

    /// `everyone` is the first half of the digest of a sum of all ranks.
    fn check_output(&mut self, params: &CollectiveParams, rank: usize, everyone: u64) -> Result<(), String> {
        let (builder, size) = (&self.ranks[rank], self.ranks.len() as u32);
        let (blocks, base) = (params.layout(None, 1), builder.addresses(builder.output()).start);
        // Each part of the output: the ranks that it is made of, and where it begins in their inputs.
        let parts: Vec<(Range<u32>, usize, Range<usize>)> = if params.reduces() || params.kind == Kind::Barrier {
            let first = if params.kind == Kind::ReduceScatter { blocks.of(rank as u32).start } else { 0 };
            vec![(0..size, first, 0..builder.output().len)]
        } else {
            let part = |from| blocks.between(from, rank as u32).map(|(given, got)| (from..from + 1, given.start, got));
            (0..size).filter_map(part).collect()
        };
        for (givers, first, part) in parts {
            let shift = first as i64 - (base + part.start) as i64;
            let ranks = if givers.len() == 1 { self.sums[givers.start as usize].digest[0] } else { everyone };
            let runs = self.memories[rank].within(base + part.start..base + part.end);
            for (range, symbol) in Vec::from_iter(runs.map(|(range, symbol)| (range, *symbol))).into_iter().rev() {
                if symbol.is_some_and(|symbol| self.digest(symbol) == [ranks, ranks.wrapping_mul(shift as u64)]) {
                    continue;
                }
                let terms = symbol.map(|symbol| self.terms(symbol)).unwrap_or_default();
                if let Some(flaws) = flaws(params, &terms, givers.clone(), shift, &range) {
                    let region = Region { area: Area::Output, start: range.start - base, len: range.len() };
                    let unwritten = if symbol.is_none() { "is never written, and so " } else { "" };
                    return Err(format!("rank {rank}'s {region} {unwritten}{flaws}"));
                }
            }
        }
        Ok(())
    }

    /// How often each input is in a sum, at each shift.
    fn terms(&self, symbol: Symbol) -> BTreeMap<Symbol, u64> {
        let mut terms = BTreeMap::from([(symbol, 1u64)]);
        // A sum is newer than its operands, so each is opened once.
        while let Some(operands) = terms.last_key_value().and_then(|(newest, _)| self.sums[newest.sum].operands)
            && let Some((Symbol { shift, .. }, times)) = terms.pop_last()
        {
            for operand in operands {
                let count = terms.entry(Symbol { shift: operand.shift + shift, ..operand }).or_default();
                *count = count.saturating_add(times);
            }
        }
        terms
    }
}

/// How the terms at these addresses differ from each giver's input, taken once at this shift.
fn flaws(
    params: &CollectiveParams,
    terms: &BTreeMap<Symbol, u64>,
    givers: Range<u32>,
    shift: i64,
    addresses: &Range<usize>,
) -> Option<String> {
    let times = |rank: &u32| terms.get(&Symbol { sum: *rank as usize, shift }).copied().unwrap_or(0);
    let may_repeat = params.kind == Kind::Barrier
        || matches!(params.op, Op::Min | Op::Max | Op::And | Op::Or | Op::Land | Op::Lor | Op::MinLoc | Op::MaxLoc);
    let named = |ranks: RankSet| match ranks.len() {
        0 => None,
        1 => Some(format!("the data of rank {ranks}")),
        _ => Some(format!("the data of ranks {ranks}")),
    };
    let missing = named(givers.clone().filter(|rank| times(rank) == 0).collect());
    let repeated = named(givers.clone().filter(|rank| times(rank) > 1 && !may_repeat).collect());
    let how_often = if givers.clone().any(|rank| times(&rank) > 2) { "more than once" } else { "twice" };
    let stray = terms.keys().find(|term| term.shift != shift || !givers.contains(&(term.sum as u32))).map(|term| {
        let start = (addresses.start as i64 + term.shift) as usize;
        let region = Region { area: Area::Input, start, len: addresses.len() };
        format!("has rank {}'s {region}, which belongs elsewhere", term.sum)
    });
    let flaws = [
        missing.map(|whose| format!("is missing {whose}")),
        repeated.map(|whose| format!("has {whose} counted {how_often}")),
        stray,
    ];
    flaws.into_iter().flatten().reduce(|all, flaw| format!("{all}, and {flaw}"))
}
