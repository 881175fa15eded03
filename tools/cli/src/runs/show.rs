//! A report as text.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{Result, Write};

use genz_lab::Span;
use genz_lab::report::{Link, Rank, Report, Status, Summary, TraceTimes, Workload};
use genz_lab::scenario::{Driver, Model};
use genz_scenario::rank_list;

use crate::output::{counted, plain, table};

/// The most rows in a table of ranks or of links. `--json` has them all.
const ROWS: usize = 16;

/// The most workloads that are described in full.
const DETAILED: usize = 3;

pub fn report(out: &mut dyn Write, report: &Report) -> Result<()> {
    heading(out, report)?;
    if report.workloads.len() <= DETAILED {
        (0..report.workloads.len()).try_for_each(|index| workload(out, report, index))?;
    } else {
        workloads(out, report)?;
    }
    ranks(out, report)?;
    links(out, report)?;
    flows(out, report)?;
    ending(out, report)
}

pub fn time(ns: u64) -> String {
    Span::from_ns(ns).to_string()
}

/// Which driver ran, and on what.
fn heading(out: &mut dyn Write, report: &Report) -> Result<()> {
    let topology = report.settings["topology"].as_str().filter(|text| !text.contains('\n')).unwrap_or("a graph");
    let driver = match report.driver {
        Driver::Sim if report.model == Model::Flow => "Simulator (virtual time, flow model)".into(),
        Driver::Sim => "Simulator (virtual time)".into(),
        link => format!("Network namespaces ({link})"),
    };
    writeln!(out, "{driver}, {} on {}", counted(report.ranks.len() as u64, "rank"), plain(topology))
}

fn workload(out: &mut dyn Write, report: &Report, index: usize) -> Result<()> {
    let (workload, settings) = (&report.workloads[index], &report.settings["workload"][index]);
    let mut line = |label: &str, text: String| writeln!(out, "{}", format!("  {label:<14}{}", plain(&text)).trim_end());
    let word = |key: &str| settings[key].as_str().unwrap_or_default();
    let mut about = vec![workload.collective.clone()];
    if !matches!(workload.collective.as_str(), "barrier" | "goal" | "trace") {
        let count =
            if settings["counts"].is_null() { settings["count"].to_string() } else { "uneven counts of".into() };
        about.push(format!("{count} {}", word("type")));
    }
    about.extend(workload.collective.contains("reduce").then(|| word("op").to_owned()));
    about.extend((word("skew") != "wait").then(|| word("skew").to_owned()));
    about.push(format!("group {} of {}", workload.group, workload.members));
    line("", String::new())?;
    if workload.name != workload.collective {
        line("name", workload.name.clone())?;
    }
    line("workload", about.join(", "))?;
    line(
        "path",
        workload.path.clone() + &workload.fallback.as_ref().map(|why| format!(" ({why})")).unwrap_or_default(),
    )?;
    let each = match workload.iterations {
        1 => String::new(),
        all if workload.status == Status::Failed => format!(" each, over those of the {all} iterations that ran"),
        all => format!(" each, over {all} iterations"),
    };
    line("time", time(workload.time_ns) + &each)?;
    let share = workload
        .link_share
        .filter(|&share| share > 0.0)
        .map(|share| format!("; {:.1}% of the link's rate", 100.0 * share));
    line("bound", workload.bound.to_string() + &share.unwrap_or_default())?;
    if workload.accelerator_bytes > 0 {
        line(
            "accelerators",
            format!(
                "{}, and {} bytes of memory in the fullest",
                counted(workload.trees.into(), "tree"),
                workload.accelerator_bytes
            ),
        )?;
    }
    if !workload.result.is_empty() {
        line("result", workload.result.join(", ") + if workload.result_goes_on { ", ..." } else { "" })?;
    }
    for (raised, what) in [(workload.overflow, "a float overflowed"), (workload.invalid, "an operation was invalid")] {
        if raised {
            line("flag", what.into())?;
        }
    }
    if !workload.contributors.is_empty() && word("skew") != "solo" {
        line("first phase", format!("ranks {}", rank_list(&workload.contributors)))?;
    }
    if let Some(times) = &workload.trace {
        line("computation", format!("{}, the ranks' mean", time(times.compute_ns)))?;
        line("exposed", format!("{}, the ranks' mean", time(times.exposed_ns)))?;
        line("critical path", critical_path(times))?;
        let waits = times
            .waited_for
            .iter()
            .take(DETAILED)
            .map(|it| format!("rank {} ({}, {})", it.rank, time(it.waited_ns), counted(it.times, "time")));
        line(
            "waited for",
            if times.waited_for.is_empty() { "nobody".into() } else { waits.collect::<Vec<_>>().join(", ") },
        )?;
        return group_kinds(out, times);
    }
    line("ends", ends(workload))?;
    if let Some(last) = workload.last.first() {
        let often = if workload.iterations > 1 {
            format!(", {} of {} times", last.times, workload.iterations)
        } else {
            "".into()
        };
        line("came last", format!("rank {}{often}", last.rank))?;
    }
    let spread = |summary: Summary| match workload.iterations {
        1 => time(summary.mean_ns),
        _ => format!("mean {}, 99th percentile {}", time(summary.mean_ns), time(summary.p99_ns)),
    };
    line("arrival skew", spread(workload.arrival_skew))?;
    line("punctual wait", spread(workload.punctual_wait))?;
    workload.to_partial.map_or(Ok(()), |summary| line("to partial", spread(summary)))?;
    line("after last", spread(workload.after_last))
}

fn critical_path(times: &TraceTimes) -> String {
    let mut ranks = Vec::from_iter(times.critical_path.iter().map(|leg| leg.rank));
    ranks.sort_unstable();
    ranks.dedup();
    let computing = times.critical_path.iter().map(|leg| leg.compute_ns).sum();
    let through = if ranks.len() > ROWS {
        counted(ranks.len() as u64, "rank")
    } else {
        format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, rank_list(&ranks))
    };
    format!(
        "{} of computation and {} of communication, through {through}",
        time(computing),
        time(times.kinds.iter().map(|kind| kind.critical_ns).sum())
    )
}

fn group_kinds(out: &mut dyn Write, times: &TraceTimes) -> Result<()> {
    let rows = times.kinds.iter().map(|kind| {
        let counts = [kind.groups.into(), kind.members.into(), kind.operations]
            .map(|count| if count == 0 { "-".into() } else { count.to_string() });
        [kind.kind.clone(), kind.paths.join(", ")]
            .into_iter()
            .chain(counts)
            .chain([kind.exposed_ns, kind.critical_ns].map(time))
            .collect()
    });
    writeln!(out)?;
    table(out, 2, &["kind", "path", "groups", "members", "operations", "exposed", "on critical path"], rows)
}

/// Of many ranks, those that finished last.
fn ranks(out: &mut dyn Write, report: &Report) -> Result<()> {
    let mut shown: Vec<&Rank> = report.ranks.iter().collect();
    shown.sort_by_key(|rank| Reverse((rank.done_ns.is_none() && rank.error.is_some(), rank.done_ns, rank.entered_ns)));
    shown.truncate(if shown.len() > ROWS { ROWS / 2 } else { ROWS });
    shown.sort_by_key(|rank| rank.rank);
    let partials = report.ranks.iter().any(|rank| rank.partial_ns.is_some());
    let is_trace = report.ranks.iter().any(|rank| rank.compute_ns.is_some());
    let keep = |column: usize| match column {
        3 => partials,
        5 | 6 => is_trace,
        7 => !is_trace,
        _ => true,
    };
    let moment = |ns: Option<u64>| ns.map_or("-".into(), time);
    let row = |rank: &&Rank| {
        let names = [rank.rank.to_string(), rank.node.clone()];
        let times = [rank.entered_ns, rank.partial_ns, rank.done_ns, rank.compute_ns, rank.exposed_ns].map(moment);
        let cells = names.into_iter().chain(times).chain([rank.responders.to_string(), rank.packets.to_string()]);
        cells.enumerate().filter(|&(column, _)| keep(column)).map(|(_, cell)| cell).collect()
    };
    let header = ["rank", "node", "entered", "partial", "done", "computation", "exposed", "responders", "packets"];
    let header: Vec<_> = (0..header.len()).filter(|&column| keep(column)).map(|column| header[column]).collect();
    writeln!(out)?;
    table(out, 2, &header, shown.iter().map(row))?;
    left_out(out, report.ranks.len() - shown.len(), "ranks that finished no later")
}

/// Of many links, the busiest.
fn links(out: &mut dyn Write, report: &Report) -> Result<()> {
    let mut both = BTreeMap::<&str, (usize, [u64; 4])>::new();
    for (order, Link { link, from, to, packets, bytes, drops, .. }) in report.links.iter().enumerate() {
        let (_, counts) = both.entry(link).or_insert((order, [0; 4]));
        counts[usize::from(*link != format!("{from}-{to}"))] += packets;
        counts[2] += bytes;
        counts[3] += drops;
    }
    let mut shown: Vec<_> = both.iter().collect();
    shown.sort_by_key(|(_, (order, counts))| (Reverse(counts[2]), *order));
    shown.truncate(if shown.len() > ROWS { ROWS / 2 } else { ROWS });
    shown.sort_by_key(|(_, (order, _))| *order);
    let rows = shown
        .iter()
        .map(|(link, (_, counts))| [link.to_string()].into_iter().chain(counts.map(|n| n.to_string())).collect());
    writeln!(out)?;
    table(out, 1, &["link", "packets ->", "packets <-", "bytes", "drops"], rows)?;
    left_out(out, both.len() - shown.len(), "links that carried no more")
}

fn flows(out: &mut dyn Write, report: &Report) -> Result<()> {
    if report.flows.is_empty() {
        return Ok(());
    }
    let rows = report.flows.iter().take(ROWS).map(|flow| {
        let rate = format!("{:.2}", flow.bytes as f64 * 8.0 / flow.time_ns.max(1) as f64);
        vec![format!("{} > {}", flow.from, flow.to), flow.bytes.to_string(), time(flow.time_ns), rate]
    });
    writeln!(out)?;
    table(out, 1, &["TCP flow", "bytes", "time", "Gb/s"], rows)
}

/// The notes, the errors and the status.
fn ending(out: &mut dyn Write, report: &Report) -> Result<()> {
    writeln!(out)?;
    report.notes.iter().try_for_each(|note| writeln!(out, "note: {}", plain(note)))?;
    report.recoveries.iter().try_for_each(|recovery| writeln!(out, "recovered: {}", plain(&recovery.to_string())))?;
    let mut errors = report.errors.iter().filter(|error| !report.cut_short.contains(error));
    errors.try_for_each(|error| writeln!(out, "error: {}", plain(error)))?;
    let mut facts =
        vec![time(report.time_ns), counted(report.retransmissions, "retransmission"), counted(report.polls, "poll")];
    facts.extend(report.peak_node_bytes.map(|bytes| format!("at most {:.1} MiB a node", bytes as f64 / 1048576.0)));
    if !report.missing.is_empty() {
        let ranks = if report.missing.len() == 1 { "rank" } else { "ranks" };
        facts.insert(0, format!("missing {ranks} {}", rank_list(&report.missing)));
    }
    writeln!(out, "{}: {}", report.status, facts.join("; "))
}

fn workloads(out: &mut dyn Write, report: &Report) -> Result<()> {
    let row = |workload: &Workload| {
        let Workload { name, group, path, status, iterations, .. } = workload;
        let words = [
            name.clone(),
            group.clone(),
            path.clone(),
            workload.bound.to_string(),
            status.to_string(),
            iterations.to_string(),
        ];
        let times = [workload.time_ns, workload.arrival_skew.mean_ns, workload.after_last.mean_ns].map(time);
        words.into_iter().chain(times).chain([workload.checked.to_string(), workload.wrong.to_string()]).collect()
    };
    let header = [
        "workload",
        "group",
        "path",
        "bound",
        "status",
        "iterations",
        "time",
        "skew",
        "after last",
        "checked",
        "wrong",
    ];
    writeln!(out)?;
    table(out, 5, &header, report.workloads.iter().map(row))?;
    let mut fallbacks =
        report.workloads.iter().filter_map(|workload| Some((&workload.name, workload.fallback.as_ref()?)));
    fallbacks.try_for_each(|(name, why)| writeln!(out, "  {}: {}", plain(name), plain(why)))
}

fn ends(workload: &Workload) -> String {
    let Workload { completed, aborted, failed, checked, wrong, .. } = *workload;
    let verdict = match (checked, wrong) {
        (0, 0) => "none checked".into(),
        (_, 0) => format!("{checked} checked and right"),
        _ => format!("{wrong} WRONG"),
    };
    let others = [(aborted, Status::Aborted), (failed, Status::Failed)].into_iter().filter(|&(count, _)| count > 0);
    let others: String = others.map(|(count, status)| format!("; {count} {status}")).collect();
    format!("{}, {verdict}{others}", counted(completed, "result"))
}

fn left_out(out: &mut dyn Write, count: usize, what: &str) -> Result<()> {
    if count == 0 { Ok(()) } else { writeln!(out, "  and {count} {what}; --json lists all") }
}
