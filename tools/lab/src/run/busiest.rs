//! Which links and nodes were busy for longest while a workload ran.
//!
//! Ports and nodes count their time over the whole run. A workload is charged with its stage's part of that time, and
//! only where it has traffic itself.

use std::collections::BTreeMap;

use genz_fabric::topology::{LinkId, NodeKind};
use genz_fabric::units::Rate;
use genz_fabric::{NodeId, Span};
use genz_runtime::CheckedScenario;
use genz_scenario::Driver;
use genz_schedule::algorithms::needs_accelerators;

use super::counting::Snapshot;
use super::verifier::Verifier;
use crate::history::{Loads, MOST_LOADS};
use crate::report::BoundKind;

/// A time in nanoseconds, what it went on, and where.
pub(super) type Limit = (f64, BoundKind, String);

#[derive(Clone, Copy)]
enum Place {
    /// One direction of a link, by the side that sends.
    Link(LinkId, usize),
    Node(NodeId),
}

pub(super) struct Busiest<'a> {
    checked: &'a CheckedScenario<'a>,
    readings: [&'a Snapshot; 2],
    division: Division<'a>,
}

enum Division<'a> {
    /// By the bytes that each job put on each link.
    Measured(BTreeMap<usize, &'a [[u64; 2]]>),
    /// The whole run's limits, by the packets that each stage's members sent. With one workload, that is exact.
    Estimated { whole: Vec<Limit>, packets: BTreeMap<u32, u64>, accelerated: BTreeMap<u32, u64> },
}

impl<'a> Busiest<'a> {
    /// Whether the run should keep its workloads' loads for this. On namespaces, a link without a rate is never busy.
    pub fn needs_loads(checked: &CheckedScenario) -> bool {
        (2..=MOST_LOADS).contains(&checked.job_set.jobs.len()) && checked.has_rates()
    }

    pub fn new(
        checked: &'a CheckedScenario<'a>,
        verifiers: &[Verifier],
        loads: &'a [Loads],
        readings: [&'a Snapshot; 2],
    ) -> Self {
        let own = loads.iter().filter(|loads| !loads.is_total && loads.workloads.len() == 1);
        let own = BTreeMap::from_iter(own.map(|loads| (loads.workloads[0], loads.link_bytes.as_slice())));
        if Self::needs_loads(checked) && own.len() == verifiers.len() {
            return Self { checked, readings, division: Division::Measured(own) };
        }
        let (mut packets, mut accelerated) = (BTreeMap::new(), BTreeMap::new());
        for (verifier, job) in verifiers.iter().zip(&checked.job_set.jobs) {
            *packets.entry(job.stage).or_default() += verifier.packets;
            if needs_accelerators(job.posting.params.algorithm) || job.trace.is_some() {
                *accelerated.entry(job.stage).or_default() += verifier.packets;
            }
        }
        let whole = limits(checked, readings, |_| 1.0);
        Self { checked, readings, division: Division::Estimated { whole, packets, accelerated } }
    }

    /// The busiest part of each kind, over all of a job's iterations.
    pub fn during(&self, job: usize) -> Vec<Limit> {
        let CheckedScenario { topology, job_set, .. } = self.checked;
        let stage = job_set.jobs[job].stage;
        match &self.division {
            Division::Measured(loads) => limits(self.checked, self.readings, |place| {
                let bytes = |links: &[[u64; 2]]| match place {
                    Place::Link(link, side) => links[link.0 as usize][side],
                    Place::Node(node) => topology.ports(node).iter().flat_map(|port| links[port.link.0 as usize]).sum(),
                };
                if bytes(loads[&job]) == 0 {
                    return 0.0;
                }
                let beside = loads.iter().filter(|&(&other, _)| job_set.jobs[other].stage == stage);
                beside.map(|(_, links)| bytes(links)).sum::<u64>() as f64
                    / loads.values().map(|links| bytes(links)).sum::<u64>() as f64
            }),
            Division::Estimated { whole, packets, accelerated } => {
                let share = |(busy, kind, at): &Limit| {
                    let packets = if *kind == BoundKind::Accelerator { accelerated } else { packets };
                    let (own, all) = (packets.get(&stage).copied().unwrap_or(0), packets.values().sum::<u64>());
                    (busy * own as f64 / all.max(1) as f64, *kind, at.clone())
                };
                whole.iter().map(share).collect()
            }
        }
    }
}

/// The busiest part of each kind, if each counts for its `share` of the time between two readings.
fn limits(checked: &CheckedScenario, [before, after]: [&Snapshot; 2], share: impl Fn(Place) -> f64) -> Vec<Limit> {
    let (topology, mut busiest) = (&checked.topology, BTreeMap::new());
    let mut note = |kind, time: Span, share: f64, place| {
        let time = time.as_ps() as f64 / 1000.0 * share;
        let worst = busiest.entry(kind).or_insert((time, place));
        *worst = if time > worst.0 { (time, place) } else { *worst };
    };
    // A sender that waits behind a full link is not the cause, so this wins only if no link is nearly full.
    let blocked = |ps: u64| Span::from_ps(ps / 10 * 8);
    for (index, (link, ports)) in topology.links().iter().zip(&after.links.links).enumerate() {
        for (side, port) in ports.iter().enumerate() {
            let earlier = before.links.links.get(index).map(|ports| ports[side]).unwrap_or_default();
            let (bytes, place) = (port.bytes.saturating_sub(earlier.bytes), Place::Link(LinkId(index as u32), side));
            let (to, share) = (link.ends[1 - side], share(place));
            if let Some(rate) = checked.scenario.accelerator_rate.filter(|_| topology.kind(to) == NodeKind::Accelerator)
            {
                note(BoundKind::Accelerator, Rate::from_bps(rate).time_for(bytes), share, Place::Node(to));
            }
            if !link.internal && (checked.scenario.driver == Driver::Sim || link.rate_given) {
                note(BoundKind::Link, link.rate.time_for(bytes), share, place);
                note(BoundKind::Window, blocked(port.stalled_ps.saturating_sub(earlier.stalled_ps)), share, place);
            }
        }
    }
    for (&node, state) in &after.nodes {
        let (now, earlier) = (state.counters, before.nodes.get(&node).map(|state| state.counters).unwrap_or_default());
        let (place, share) = (Place::Node(node), share(Place::Node(node)));
        note(BoundKind::Host, Span::from_ps(now.busy_ps.saturating_sub(earlier.busy_ps)), share, place);
        note(BoundKind::Window, blocked(now.blocked_ps.saturating_sub(earlier.blocked_ps)), share, place);
    }
    let name = |place| match place {
        Place::Link(link, _) => topology.link_name(link),
        Place::Node(node) => topology.name(node).to_owned(),
    };
    busiest.into_iter().map(|(kind, (time, place))| (time, kind, name(place))).collect()
}
