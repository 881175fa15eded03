//! What the nodes and links counted during the timed part of a run.

use std::collections::BTreeMap;

use genz_collective::Counters;
use genz_fabric::driver::{PortStats, Stats};
use genz_fabric::topology::{LinkId, Topology};
use genz_fabric::{NodeId, Span};
use genz_runtime::node::Inspection;
use genz_runtime::{CheckedScenario, ip};

use crate::report::{self, Report};

/// The fabric's counters at one moment.
#[derive(Default)]
pub(super) struct Snapshot {
    pub nodes: BTreeMap<NodeId, Inspection>,
    pub links: Stats,
}

/// A counter's name in a report, and where it is kept.
type Counter<T> = (&'static str, fn(&T) -> u64);

const NODE_COUNTERS: [Counter<Counters>; 3] = [
    ("duplicates_ignored", |node| node.duplicates),
    ("damaged_ignored", |node| node.damaged),
    ("rejected", |node| node.rejected),
];

const PORT_COUNTERS: [Counter<PortStats>; 11] = [
    ("packets", |port| port.packets),
    ("bytes", |port| port.bytes),
    ("lost", |port| port.lost),
    ("duplicated", |port| port.duplicated),
    ("reordered", |port| port.reordered),
    ("corrupted", |port| port.corrupted),
    ("queue_drops", |port| port.dropped),
    ("kernel_drops", |port| port.kernel_drops),
    ("expired", |port| port.expired),
    ("ecn_marks", |port| port.ecn_marked),
    ("refused_by_switches", |port| port.refused),
];

/// Fills in what was counted between two readings, in a run that `lasted` this long.
pub(super) fn count(report: &mut Report, checked: &CheckedScenario, [before, after]: [&Snapshot; 2], lasted: Span) {
    let grown = |node: NodeId, counter: fn(&Counters) -> u64| {
        let read = |reading: &Snapshot| reading.nodes.get(&node).map_or(0, |state| counter(&state.counters));
        read(after).saturating_sub(read(before))
    };
    let total = |counter| after.nodes.keys().map(|&node| grown(node, counter)).sum();
    report.counters.extend(NODE_COUNTERS.map(|(name, counter)| (name.to_owned(), total(counter))));
    let trains = [
        ("trains_received", total(|node| node.trains_received)),
        ("trains_combined", total(|node| node.trains_combined)),
    ];
    report
        .counters
        .extend(trains.into_iter().filter(|&(_, count)| count > 0).map(|(name, count)| (name.into(), count)));
    report.retransmissions = total(|node| node.retransmissions);
    report.polls = total(|node| node.polls);
    for (rank, &node) in report.ranks.iter_mut().zip(&checked.nodes) {
        rank.packets = grown(node, |node| node.sent + node.received);
        rank.retransmissions = grown(node, |node| node.retransmissions);
    }
    let busy = after.nodes.iter().filter(|(_, state)| !state.idle);
    report.leftover = busy.map(|(&node, _)| checked.topology.name(node).to_owned()).collect();
    report.peak_node_bytes = after.nodes.values().filter_map(|state| state.peak_bytes).max();
    report.flows = count_flows(&checked.flows, &checked.topology, &after.nodes, lasted);
    count_links(report, &checked.topology, &before.links, &after.links);
}

fn count_links(report: &mut Report, topology: &Topology, before: &Stats, after: &Stats) {
    let mut totals = [0; PORT_COUNTERS.len()];
    for (index, (link, ports)) in topology.links().iter().zip(&after.links).enumerate() {
        for (side, port) in ports.iter().enumerate().filter(|_| !link.internal) {
            let earlier = before.links.get(index).map(|ports| ports[side]).unwrap_or_default();
            let grown = |counter: fn(&PortStats) -> u64| counter(port).saturating_sub(counter(&earlier));
            totals.iter_mut().zip(PORT_COUNTERS).for_each(|(total, (_, counter))| *total += grown(counter));
            let row = report::Link {
                link: topology.link_name(LinkId(index as u32)),
                from: topology.name(link.ends[side]).into(),
                to: topology.name(link.ends[1 - side]).into(),
                packets: grown(|port| port.packets),
                bytes: grown(|port| port.bytes),
                drops: grown(|port| port.lost + port.dropped + port.kernel_drops),
                ecn_marks: grown(|port| port.ecn_marked),
                expired: grown(|port| port.expired),
                peak_queue_bytes: port.peak_queue_bytes,
                stalled_ns: grown(|port| port.stalled_ps) / 1000,
            };
            report.links.extend((row.packets + row.drops > 0).then_some(row));
        }
    }
    report.counters.extend(PORT_COUNTERS.iter().map(|(name, _)| (*name).to_owned()).zip(totals));
}

/// The flows whose receivers lived to tell, in the scenario's order.
fn count_flows(
    flows: &[ip::Flow],
    topology: &Topology,
    nodes: &BTreeMap<NodeId, Inspection>,
    lasted: Span,
) -> Vec<report::Flow> {
    let mut heard: Vec<_> = nodes.values().flat_map(|state| &state.flows).collect();
    heard.sort_by_key(|progress| progress.flow);
    let row = |&ip::Progress { flow, bytes, time }| report::Flow {
        from: topology.name(flows[flow].from).into(),
        to: topology.name(flows[flow].to).into(),
        bytes,
        // One that has stalled must not look fast.
        time_ns: if flows[flow].bytes == Some(bytes) { time } else { time.max(lasted - flows[flow].start) }.as_ns(),
    };
    heard.into_iter().map(row).collect()
}
