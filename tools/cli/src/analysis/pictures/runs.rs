//! The page for `run` and `sim`, made from their reports.

use std::collections::BTreeSet;

use genz_fabric::topology::{NodeKind, Shape, Topology};
use genz_lab::Report;
use genz_lab::history::MOST_LOADS;
use genz_lab::scenario::{Driver, Model};

use super::bars::bars;
use super::map::{Heat, Map, MapLink, MapNode};
use super::page::Page;
use super::run_timeline::timeline;
use super::set::Pictures;
use super::svg::{self, Figure};

/// Draws runs on one topology. Several are first compared.
pub fn pictures(topology: &Topology, runs: &[(&str, &Report)]) -> Pictures {
    let mut names: Vec<_> =
        runs.iter().flat_map(|(_, report)| &report.workloads).map(|workload| &*workload.name).collect();
    names.dedup();
    let mut pictures = Pictures::new(format_args!("{} on {topology}", svg::clipped(&names.join(", "), 60)));
    if runs.len() > 1 {
        pictures.plot("Time from the first entry to the last completion", comparison(runs));
    }
    for &(label, report) in runs {
        if runs.len() > 1 {
            pictures.page.section(label);
        }
        summarise(&mut pictures.page, report);
        let heading = if runs.len() > 1 { format!("Timeline: {label}") } else { "Timeline".into() };
        pictures.timeline(&format!("{heading} ({})", driver(report)), timeline(report));
        draw_fabric(&mut pictures, topology, report);
        let text = |value: &serde_json::Value| value.as_str().map_or(value.to_string(), Into::into);
        let settings = report.settings.iter().map(|(key, value)| [key.clone(), text(value)]);
        pictures.page.details("Settings", ["Setting", "Value"], settings);
    }
    pictures
}

const MOST_ERRORS: usize = 10;

fn driver(report: &Report) -> String {
    format!("{}{}", report.driver, if report.model == Model::Flow { ", flow model" } else { "" })
}

fn comparison(runs: &[(&str, &Report)]) -> Figure {
    let bar = |&(label, report): &(&str, &Report)| {
        let partial = report.workloads.iter().find_map(|workload| workload.to_partial);
        let partial =
            partial.map_or(String::new(), |time| format!("; partial result at {}", svg::time(time.mean_ns as f64)));
        (format!("{label} ({})", driver(report)), report.time_ns as f64, svg::time(report.time_ns as f64) + &partial)
    };
    bars(runs.iter().map(bar))
}

fn summarise(page: &mut Page, report: &Report) {
    page.note(match report.driver {
        Driver::Sim if report.model == Model::Flow => {
            "Simulated in virtual time, with long vectors as flows: the times predict a fabric.".into()
        }
        Driver::Sim => "Simulated in virtual time: the times predict a fabric.".into(),
        driver => format!("Run on network namespaces over {driver}: the times describe the machine that ran it."),
    });
    let time = |ns: u64| svg::time(ns as f64);
    page.facts(&[
        ("Status", report.status.to_string()),
        ("Time", time(report.time_ns)),
        ("Ranks", report.ranks.len().to_string()),
        ("Retransmissions", report.retransmissions.to_string()),
        ("Polls", report.polls.to_string()),
        ("Packets lost", report.links.iter().map(|link| link.drops).sum::<u64>().to_string()),
    ]);
    report.errors.iter().take(MOST_ERRORS).for_each(|error| page.error(error));
    let header = [
        "Workload",
        "Members",
        "Size",
        "Path",
        "Median",
        "99th percentile",
        "Arrival skew",
        "Most often last",
        "Status",
    ];
    let rows = report.workloads.iter().map(|workload| {
        let fallback = workload.fallback.as_ref().map_or(String::new(), |why| format!(" ({why})"));
        [
            workload.name.clone(),
            workload.members.to_string(),
            svg::size(workload.bytes as f64),
            format!("{}{fallback}", workload.path),
            time(workload.duration.median_ns),
            time(workload.duration.p99_ns),
            time(workload.arrival_skew.median_ns),
            workload.last.first().map_or("–".into(), |straggler| format!("rank {}", straggler.rank)),
            workload.status.to_string(),
        ]
    });
    page.table(header, rows);
    for times in report.workloads.iter().filter_map(|workload| workload.trace.as_ref()) {
        page.facts(&[
            ("Mean computation", time(times.compute_ns)),
            ("Mean exposed communication", time(times.exposed_ns)),
        ]);
        let rows = times.kinds.iter().map(|it| {
            [it.kind.clone(), it.paths.join(", "), it.operations.to_string(), time(it.exposed_ns), time(it.critical_ns)]
        });
        page.table(["Kind of group", "Path", "Operations", "Exposed", "On the critical path"], rows);
    }
    report.notes.iter().for_each(|note| page.note(format_args!("Note: {note}")));
}

/// Draws the loads of each workload, all to one scale, and the trees that it used.
fn draw_fabric(pictures: &mut Pictures, topology: &Topology, report: &Report) {
    let maps = Vec::from_iter(report.history.loads.iter().map(|loads| map(topology, &loads.link_bytes)));
    let (heat, mut drawn) = (Heat::of(maps.iter().map(|(map, _)| map)), BTreeSet::new());
    for (loads, (map, places)) in report.history.loads.iter().zip(&maps) {
        let workloads = || loads.workloads.iter().filter_map(|&index| report.workloads.get(index));
        let names = svg::clipped(&Vec::from_iter(workloads().map(|it| &*it.name)).join(", "), 80);
        pictures.loads(&format!(": {}{names}", if loads.is_total { "all traffic during " } else { "" }), map, &heat);
        let place = |name: &str| topology.find(name).map(|node| places[node.0 as usize]);
        let edges = |tree: &[(String, String)]| {
            tree.iter().filter_map(|(child, parent)| Some([place(child)?, place(parent)?])).collect()
        };
        let trees =
            workloads().filter(|it| !loads.is_total && !it.tree.is_empty() && drawn.insert((&it.group, &it.tree)));
        pictures.trees(map, Vec::from_iter(trees.map(|it| (it.group.clone(), edges(&it.tree)))).into_iter());
    }
    if report.workloads.len() > MOST_LOADS {
        pictures.page.note(format_args!("Only the first {MOST_LOADS} workloads have their own loads drawn."));
    }
}

/// The map, and each node's place on it. An accelerator inside its switch shares the switch's.
fn map(topology: &Topology, link_bytes: &[[u64; 2]]) -> (Map, Vec<usize>) {
    let mut map = Map::default();
    if let Some(Shape::Grid { sizes, .. }) = topology.shape() {
        map.columns = sizes.first().filter(|_| sizes.len() > 1).map(|&columns| columns as usize);
    }
    let mut places = Vec::new();
    for &node in topology.nodes() {
        let kind = topology.kind(node);
        if kind == NodeKind::Accelerator && topology.link(topology.uplink(node).link).internal {
            places.push(places[topology.switch_of(node).0 as usize]);
        } else {
            places.push(map.nodes.len());
            map.nodes.push(MapNode { name: topology.name(node).into(), is_switch: kind == NodeKind::Switch });
        }
    }
    for (link, &bytes) in topology.links().iter().zip(link_bytes).filter(|(link, _)| !link.internal) {
        map.links.push(MapLink { ends: link.ends.map(|node| places[node.0 as usize]), bytes });
    }
    (map, places)
}
