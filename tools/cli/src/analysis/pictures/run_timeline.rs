//! The timeline of a run, from its report.

use std::collections::BTreeMap;

use genz_lab::Report;
use genz_lab::history::Stretch;
use genz_lab::report::{Status, Workload};
use genz_lab::scenario::Model;

use super::timeline::{Activity, Band, Interval, Leg, Mark, Stay, Timeline, trace_critical_path};
use crate::output::counted;

pub fn timeline(report: &Report) -> Timeline {
    let rows = BTreeMap::from_iter(report.ranks.iter().map(|rank| rank.rank).zip(0..));
    let (mut bands, mut notes) = (bands(report, &rows), Vec::new());
    for generation in &report.history.generations {
        let Some(together) = bands.get_mut(generation.clone()) else { continue };
        if together.iter().all(|band| band.summary.is_empty()) {
            trace_critical_path(together);
        } else if report.workloads[generation.clone()].iter().any(|it| it.collective != "trace") {
            notes = vec!["Among this many collectives, or beside a trace, the critical path is not worked out."];
        }
    }
    if report.workloads.iter().any(|workload| workload.collective == "goal") {
        notes.push("A GOAL schedule is drawn whole: its calc steps are inside its communication.");
    }
    let named = bands.into_iter().zip(&report.workloads).map(|(band, workload)| band.labelled(describe(workload)));
    let bands = named.filter(|band| !(band.stays.is_empty() && band.summary.is_empty())).collect();
    // Flows take no room in queues or slots.
    let mut levels = if report.model == Model::Flow { Vec::new() } else { report.history.levels.clone() };
    levels.sort_by_key(|&(at_ns, _)| at_ns);
    Timeline {
        rows: rows.keys().map(|rank| format!("rank {rank}")).collect(),
        bands,
        marks: marks(report),
        levels,
        notes,
    }
}

fn describe(Workload { name, collective, path, members, iterations, .. }: &Workload) -> String {
    let what = if name == collective { String::new() } else { format!(": {collective}") };
    let times = if *iterations > 1 { format!(", {iterations} times") } else { String::new() };
    let [name, path] = [name, path].map(|words| super::svg::clipped(words, 28));
    format!("{name}{what} by {path}, {}{times}", counted((*members).into(), "rank"))
}

/// One for each workload.
fn bands(report: &Report, rows: &BTreeMap<u32, usize>) -> Vec<Band> {
    let mut bands = vec![Band::default(); report.workloads.len()];
    let mut collectives = BTreeMap::new();
    for visit in &report.timeline {
        let index = visit.workload as usize;
        let (Some(&row), Some(band)) = (rows.get(&visit.rank), bands.get_mut(index)) else { continue };
        let collective = *collectives.entry((index, visit.iteration)).or_insert_with(|| {
            band.collectives.push(format!("{} {}", report.workloads[index].name, visit.iteration));
            band.collectives.len() - 1
        });
        band.stays.push(Stay {
            row,
            collective,
            entered_ns: visit.entered_ns,
            computed_ns: visit.computed_ns,
            overlap_ns: visit.overlap_ns,
            partial_ns: visit.partial_ns,
            done_ns: visit.done_ns,
            retries: visit.retransmissions.into(),
            has_failed: visit.status != Status::Ok,
        });
    }
    for (&(workload, rank), stretches) in &report.history.stretches {
        if let Some((&row, band)) = rows.get(&rank).zip(bands.get_mut(workload as usize)) {
            band.summary.extend(stretches.all().iter().flat_map(|stretch| intervals(row, stretch)));
        }
    }
    for (band, workload) in bands.iter_mut().zip(&report.workloads) {
        // A rank that died left no times, and only this says that it was a member.
        if workload.members as usize == rows.len() {
            band.rows = rows.values().copied().collect();
        }
        let legs = workload.trace.iter().flat_map(|times| &times.critical_path);
        let leg = |leg: &genz_lab::report::Leg| {
            Some(Leg { row: *rows.get(&leg.rank)?, from_ns: leg.start_ns, to_ns: leg.end_ns })
        };
        band.path = legs.filter_map(leg).collect();
    }
    bands
}

fn intervals(row: usize, stretch: &Stretch) -> impl Iterator<Item = Interval> + use<> {
    let &Stretch { start_ns, end_ns, compute_ns, exposed_ns, undivided_ns } = stretch;
    let parts =
        [(Activity::Computing, compute_ns), (Activity::Undivided, undivided_ns), (Activity::Running, exposed_ns)];
    parts.into_iter().filter(|&(_, ns)| ns > 0).map(move |(activity, ns)| {
        let share = (ns as f64 / (end_ns - start_ns) as f64).min(1.0);
        Interval { row, activity, from_ns: start_ns, to_ns: end_ns, share, collective: None }
    })
}

/// The manager also finds failures that no one had planned, such as a crash or a link that loses everything.
fn marks(report: &Report) -> Vec<Mark> {
    let mut marks =
        Vec::from_iter(report.history.failures.iter().map(|(at_ns, words)| Mark::failure(*at_ns, words.clone())));
    for recovery in &report.recoveries {
        let found = Mark::cause_of(recovery);
        if !marks.iter().any(|mark| mark.words == found.words && mark.at_ns <= found.at_ns) {
            marks.push(found);
        }
        marks.push(Mark::recovery(recovery));
    }
    marks.sort();
    marks
}
