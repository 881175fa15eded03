//! The page for `explain`.

use std::collections::BTreeMap;

use genz_check::explain::{CollectiveSummary, Explanation, FanInTree, Outcome};

use super::bars;
use super::map::{Heat, Map, MapLink, MapNode};
use super::set::Pictures;
use super::svg::{size, time};
use super::timeline::{Band, Mark, Stay, Timeline, trace_critical_path};
use crate::analysis::wording::{COLUMNS, headline, link_name, notable, row, troubles};
use crate::output::counted;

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
            let words = format!("{}, {} in all", counted(straggler.times, "time"), time(straggler.total_ns as f64));
            (straggler.member.to_string(), straggler.times as f64, words)
        });
        pictures.plot("Who came last", bars::bars(bars));
    }
    if !listed.is_empty() {
        let has_all = listed.len() == accounts.len();
        pictures.page.heading(if has_all { "Collectives" } else { "The collectives that stand out" });
        pictures.page.table(COLUMNS, listed.into_iter().map(row));
    }
    if let Some(map) = map(explanation) {
        pictures.loads("", &map, &Heat::of([&map]));
        let places: BTreeMap<_, _> = map.nodes.iter().map(|place| &place.name).zip(0..).collect();
        let edges = |tree: &FanInTree| {
            tree.edges.iter().filter_map(|(child, parent)| Some([*places.get(child)?, *places.get(parent)?])).collect()
        };
        pictures.trees(&map, explanation.trees.iter().map(|tree| (tree.group.to_string(), edges(tree))));
    } else {
        let bar = |load| (link_name(load), load.bytes as f64, size(load.bytes as f64));
        let bars = explanation.links.iter().take(MOST_BARS).map(bar);
        pictures.page.figure("Busiest links", &bars::bars(bars));
    }
    if !explanation.caveats.is_empty() {
        pictures.page.heading("What this capture cannot show");
        explanation.caveats.iter().for_each(|caveat| pictures.page.note(caveat));
    }
    pictures
}

const MOST_LISTED: usize = 40;
const MOST_BARS: usize = 8;

/// A band for each group. Where the members' times were not kept for every collective, each band has one row.
fn timeline(explanation: &Explanation) -> Timeline {
    let accounts = &explanation.collectives;
    let is_summary = explanation.lacks_member_times;
    let mut members = BTreeMap::new();
    for member in accounts.iter().flat_map(|it| it.member_times.iter().map(|stay| &stay.member).chain(&it.absent)) {
        let known = members.entry(member.id).or_insert_with(|| member.clone());
        known.rank = known.rank.filter(|_| known.rank == member.rank);
    }
    let ids = Vec::from_iter(members.keys().copied());
    let row = |id: u32| ids.partition_point(|&other| other < id);
    let mut groups = BTreeMap::<u32, Band>::new();
    for account in accounts {
        let band = groups.entry(account.group).or_default();
        let whole = whole_stay(account, band.collectives.len());
        band.collectives.push(format!(
            "{} {}",
            account.kind.map_or("collective", |kind| kind.name()),
            account.collective
        ));
        if is_summary {
            band.stays.push(whole);
            continue;
        }
        band.rows.extend(account.absent.iter().map(|member| row(member.id)));
        band.stays.extend(account.member_times.iter().map(|stay| Stay {
            row: row(stay.member.id),
            entered_ns: stay.entered_ns,
            partial_ns: stay.partial_ns,
            done_ns: stay.done_ns,
            retries: stay.retries,
            ..whole
        }));
    }
    let label = |(group, band): (u32, Band)| {
        let collectives = counted(band.collectives.len() as u64, "collective");
        band.labelled(format_args!("Group {group}: {collectives}"))
    };
    let bands = groups.into_iter().filter(|(_, band)| !band.stays.is_empty()).map(label).collect();
    let mut timeline = Timeline { bands, ..Timeline::default() };
    if is_summary {
        timeline.rows.push("all members".into());
        timeline.notes.push("Among this many collectives, each is drawn from its first packet to its last.");
    } else {
        timeline.rows.extend(members.values().map(ToString::to_string));
        trace_critical_path(&mut timeline.bands);
    }
    for recovery in &explanation.recoveries {
        timeline.marks.extend([Mark::cause_of(recovery), Mark::recovery(recovery)]);
    }
    timeline.marks.sort();
    timeline
}

fn whole_stay(account: &CollectiveSummary, collective: usize) -> Stay {
    let &CollectiveSummary { start_ns, duration_ns, retries, outcome, .. } = account;
    let has_failed = outcome != Outcome::Completed;
    Stay { collective, entered_ns: start_ns, done_ns: start_ns + duration_ns, retries, has_failed, ..Stay::default() }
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
