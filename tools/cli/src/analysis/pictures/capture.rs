//! The page for `explain`.

use std::collections::BTreeMap;

use genz_check::explain::{Explanation, FanInTree, Outcome};

use super::map::{Map, MapLink, MapNode};
use super::plot;
use super::set::Pictures;
use super::svg::{size, time};
use super::timeline::{Timeline, TimelineEntry};
use crate::analysis::wording::{COLUMNS, headline, link_name, notable, row, troubles};

pub fn pictures(title: &str, explanation: &Explanation) -> Pictures {
    let mut pictures = Pictures::new(title);
    let accounts = &explanation.collectives;
    pictures.page.note(headline(explanation));
    pictures.page.facts(&[
        ("Collectives", accounts.len().to_string()),
        ("Time", time(explanation.duration_ns as f64)),
        ("Packets", explanation.packets.to_string()),
        ("Retries", accounts.iter().map(|account| account.retries).sum::<u64>().to_string()),
        ("Damaged", explanation.damaged.to_string()),
    ]);
    let listed = notable(explanation, MOST_LISTED);
    let wrong = listed.iter().flat_map(|account| troubles(account).into_iter().map(move |trouble| (account, trouble)));
    for (account, trouble) in wrong.take(MOST_BARS) {
        pictures.page.error(format_args!("Collective {} of group {}: {trouble}", account.collective, account.group));
    }
    pictures.timeline("Timeline, as the packets show it", timeline(explanation));
    if accounts.len() > 1 && !explanation.stragglers.is_empty() {
        let bars = explanation.stragglers.iter().take(MOST_BARS).map(|straggler| {
            let words = format!("{} times, {} in all", straggler.times, time(straggler.total_ns as f64));
            (straggler.member.to_string(), straggler.times as f64, words)
        });
        pictures.plot("Who came last", plot::bars(bars));
    }
    if !listed.is_empty() {
        let has_all = listed.len() == accounts.len();
        pictures.page.heading(if has_all { "Collectives" } else { "The collectives that stand out" });
        pictures.page.table(COLUMNS, listed.into_iter().map(row));
    }
    if let Some(map) = map(explanation) {
        pictures.loads(&map);
        let places: BTreeMap<_, _> = map.nodes.iter().map(|place| &place.name).zip(0..).collect();
        let edges = |tree: &FanInTree| {
            tree.edges.iter().filter_map(|(child, parent)| Some([*places.get(child)?, *places.get(parent)?])).collect()
        };
        pictures.trees(&map, explanation.trees.iter().map(|tree| (tree.group.to_string(), edges(tree))));
    } else {
        let bar = |load| (link_name(load), load.bytes as f64, size(load.bytes as f64));
        let bars = explanation.links.iter().take(MOST_BARS).map(bar);
        pictures.page.figure("Busiest links", &plot::bars(bars));
    }
    if !explanation.caveats.is_empty() {
        pictures.page.heading("What this capture cannot show");
        explanation.caveats.iter().for_each(|caveat| pictures.page.note(caveat));
    }
    pictures
}

const MOST_LISTED: usize = 40;
const MOST_BARS: usize = 8;

fn timeline(explanation: &Explanation) -> Timeline {
    let drawn: Vec<_> = explanation.collectives.iter().filter(|account| !account.member_times.is_empty()).collect();
    let mut members = BTreeMap::new();
    for member in
        drawn.iter().flat_map(|account| account.member_times.iter().map(|stay| &stay.member).chain(&account.absent))
    {
        let known = members.entry(member.id).or_insert_with(|| member.clone());
        known.rank = known.rank.filter(|_| known.rank == member.rank);
    }
    let ids: Vec<_> = members.keys().collect();
    let mut timeline = Timeline { rows: members.values().map(ToString::to_string).collect(), ..Timeline::default() };
    for (collective, account) in drawn.into_iter().enumerate() {
        let kind = account.kind.map_or("collective", |kind| kind.name());
        timeline.collectives.push(format!("{kind} {}", account.collective));
        timeline.stays.extend(account.member_times.iter().map(|stay| TimelineEntry {
            row: ids.partition_point(|&&id| id < stay.member.id),
            collective,
            entered_ns: stay.entered_ns,
            partial_ns: stay.partial_ns,
            done_ns: stay.done_ns,
            retries: stay.retries,
            succeeded: account.outcome == Outcome::Completed,
        }));
    }
    timeline
}

/// The topology, if every link is named for its ends. Only a switch is ever named second.
fn map(explanation: &Explanation) -> Option<Map> {
    let mut links = BTreeMap::<_, [u64; 2]>::new();
    // Shorter names first, so that e2 comes before e10.
    let mut nodes = BTreeMap::<_, bool>::new();
    for load in &explanation.links {
        let ((first, second), from) = load.link.split_once('-').zip(load.from.as_deref())?;
        let ends = [first, second].map(|name| (name.len(), name));
        links.entry(ends).or_default()[usize::from(from != first)] += load.bytes;
        nodes.entry(ends[0]).or_default();
        nodes.insert(ends[1], true);
    }
    let mut firsts = BTreeMap::<_, u32>::new();
    links.keys().for_each(|[first, _]| *firsts.entry(*first).or_default() += 1);
    let names: Vec<_> = nodes.keys().collect();
    let edge = |(ends, &bytes): (&[(usize, &str); 2], _)| MapLink {
        ends: ends.map(|end| names.partition_point(|&&name| name < end)),
        bytes,
    };
    // The root of a tree is first in all of its links, but an endpoint has only one.
    let place = |(node, &second): (&(usize, &str), &bool)| MapNode {
        name: node.1.into(),
        is_switch: second || firsts[node] > 1,
    };
    Some(Map { nodes: nodes.iter().map(place).collect(), links: links.iter().map(edge).collect(), columns: None })
}
