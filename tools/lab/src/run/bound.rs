//! What limited a workload, how much of its links it used, and how much accelerator memory it needed.
//!
//! Each possible limit gets the time for which it was busy, or would need at the least. The greatest is the bound,
//! unless none accounts for half of the workload's time: then most went on waiting for packets to cross.

use std::collections::BTreeMap;

use genz_collective::{CollectiveParams, GroupPlan, Vertex};
use genz_endpoint::slot_segments;
use genz_fabric::routes::Routes;
use genz_fabric::topology::{LinkId, NodeKind};
use genz_fabric::units::Rate;
use genz_fabric::{NodeId, Span};
use genz_reduce::Reduction;
use genz_runtime::CheckedScenario;
use genz_scenario::Driver;
use genz_schedule::algorithms::needs_accelerators;
use genz_wire::MAX_PAYLOAD;

use super::counting::Snapshot;
use super::verifier::{Verifier, plans_used};
use crate::report::{self, Bound, BoundKind};

/// The busiest part of each kind over a whole run, with its time in nanoseconds.
pub(super) struct Busiest<'a> {
    checked: &'a CheckedScenario<'a>,
    parts: Vec<(f64, BoundKind, String)>,
    /// What the members of each stage's workloads sent. The parts' time is shared out among the stages by it.
    packets: BTreeMap<u32, u64>,
    /// The same, of those workloads that use accelerators.
    accelerated: BTreeMap<u32, u64>,
}

impl<'a> Busiest<'a> {
    pub fn new(checked: &'a CheckedScenario<'a>, verifiers: &[Verifier], before: &Snapshot, after: &Snapshot) -> Self {
        let (topology, mut busiest) = (&checked.topology, BTreeMap::<_, (Span, _)>::new());
        let mut note = |kind, time, place| {
            let worst = busiest.entry(kind).or_insert((time, place));
            *worst = if time > worst.0 { (time, place) } else { *worst };
        };
        // A sender that waits behind a full link is not the cause, so this wins only if no link is nearly full.
        let blocked = |ps: u64| Span::from_ps(ps / 10 * 8);
        for (index, (link, ports)) in topology.links().iter().zip(&after.links.links).enumerate() {
            for (side, port) in ports.iter().enumerate() {
                let earlier = before.links.links.get(index).map(|ports| ports[side]).unwrap_or_default();
                let (bytes, place) = (port.bytes.saturating_sub(earlier.bytes), Ok(LinkId(index as u32)));
                let to = link.ends[1 - side];
                if let Some(rate) =
                    checked.scenario.accelerator_rate.filter(|_| topology.kind(to) == NodeKind::Accelerator)
                {
                    note(BoundKind::Accelerator, Rate::from_bps(rate).time_for(bytes), Err(to));
                }
                if !link.internal && (checked.scenario.driver == Driver::Sim || link.rate_given) {
                    note(BoundKind::Link, link.rate.time_for(bytes), place);
                    note(BoundKind::Window, blocked(port.stalled_ps.saturating_sub(earlier.stalled_ps)), place);
                }
            }
        }
        for (&node, state) in &after.nodes {
            let (now, earlier) =
                (state.counters, before.nodes.get(&node).map(|state| state.counters).unwrap_or_default());
            note(BoundKind::Host, Span::from_ps(now.busy_ps.saturating_sub(earlier.busy_ps)), Err(node));
            note(BoundKind::Window, blocked(now.blocked_ps.saturating_sub(earlier.blocked_ps)), Err(node));
        }
        let name = |place: Result<LinkId, NodeId>| {
            place.map_or_else(|node| topology.name(node).to_owned(), |link| topology.link_name(link))
        };
        let parts = busiest.into_iter().map(|(kind, (time, place))| (time.as_ns() as f64, kind, name(place))).collect();
        let (mut packets, mut accelerated) = (BTreeMap::new(), BTreeMap::new());
        for (verifier, job) in verifiers.iter().zip(&checked.job_set.jobs) {
            *packets.entry(job.stage).or_default() += verifier.packets;
            if needs_accelerators(job.posting.params.algorithm) || job.trace.is_some() {
                *accelerated.entry(job.stage).or_default() += verifier.packets;
            }
        }
        Self { checked, parts, packets, accelerated }
    }

    /// Fills in a workload whose times are known. `plan` is its group's, and `index` its job's.
    pub fn judge(&self, report: &mut report::Workload, index: usize, plan: &GroupPlan, params: &CollectiveParams) {
        let CheckedScenario { scenario, topology, job_set, .. } = self.checked;
        let (job, time) = (&job_set.jobs[index], report.time_ns as f64);
        let iterations = (report.completed + report.aborted + report.failed) as f64 / f64::from(report.members.max(1));
        let share = |(busy, kind, at): &(f64, BoundKind, String)| {
            let packets = if *kind == BoundKind::Accelerator { &self.accelerated } else { &self.packets };
            let (own, all) = (packets.get(&job.stage).copied().unwrap_or(0), packets.values().sum::<u64>());
            (busy * own as f64 / all.max(1) as f64 / iterations.max(1.0), *kind, at.clone())
        };
        let mut limits = Vec::from_iter(self.parts.iter().map(share));
        limits.extend(
            report
                .last
                .first()
                .map(|last| (report.arrival_skew.mean_ns as f64, BoundKind::Lateness, format!("rank {}", last.rank))),
        );
        let first = job_set.groups[job.group].ranks[0];
        let computing = job_set.computation(index, first, 0) + job.stretch(first, job.workload.overlap);
        limits.push((computing.as_ns() as f64, BoundKind::Host, "every rank".into()));

        let (trees, mut memory) = (Vec::from_iter(plans_used(plan, params)), BTreeMap::<NodeId, u64>::new());
        let segments = slot_segments(params, plan.size()).div_ceil(trees.len().max(1) as u32);
        let is_ordered =
            params.reduces() && Reduction::new(params.data_type, params.op, None).is_ok_and(|it| it.order_matters());
        for tree in trees.iter().filter(|tree| tree.is_accelerated() && !job.workload.is_from_file()) {
            let (kind, at) = match tree.shortfall.as_ref().filter(|why| why.contains("slots are short")) {
                Some(_) => (BoundKind::Slots, tree.name(tree.size()).to_owned()),
                None => (BoundKind::Window, format!("group {}", report.group)),
            };
            let rounds = segments.div_ceil(tree.window);
            limits.extend((rounds > 1).then(|| (f64::from(rounds) * self.round_trip(tree), kind, at)));
            let slots = u64::from(tree.window.min(segments)) * u64::from(tree.lanes.min(job.depth()));
            for accelerator in &tree.accelerators {
                // A slot holds its sum and its last result. Floats that come out of turn must wait beside them.
                let payloads = 2 + if is_ordered { accelerator.children.len() as u64 - 1 } else { 0 };
                *memory.entry(accelerator.node).or_default() += slots * payloads * MAX_PAYLOAD as u64;
            }
        }
        report.accelerator_bytes = memory.into_values().max().unwrap_or(0);

        let (kind, at) = match limits.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((busy, kind, at)) if busy >= time / 2.0 && busy > 0.0 => (kind, at),
            _ if scenario.driver != Driver::Sim => (BoundKind::Host, "this machine".into()),
            _ => (BoundKind::Latency, format!("the paths of group {}", report.group)),
        };
        report.bound = Bound { kind, at };

        let links = |member: &Vertex| topology.ports(member.node).iter().map(|port| topology.link(port.link));
        let is_shaped =
            scenario.driver == Driver::Sim || plan.members.iter().flat_map(links).all(|link| link.rate_given);
        let rate: u64 = plan.members.iter().map(|it| links(it).map(|link| link.rate.as_bps()).sum()).max().unwrap_or(1);
        // A rank's own block crosses no link.
        let crossing = job.bytes as f64
            * if params.kind.has_blocks() || plan.size() == 1 { 1.0 - 1.0 / f64::from(plan.size()) } else { 1.0 };
        let is_known = is_shaped && !job.workload.is_from_file() && report.completed > 0 && time > 0.0;
        report.link_share = is_known.then(|| crossing * 8e9 / time / rate as f64);
    }

    /// From the farthest member to the tree root and back, on an idle fabric, in nanoseconds.
    fn round_trip(&self, tree: &GroupPlan) -> f64 {
        let CheckedScenario { scenario, topology, .. } = self.checked;
        let (routes, mut down) = (Routes::new(topology.clone()), BTreeMap::<u32, Span>::new());
        // Parents come before their children.
        for (number, vertex) in tree.vertices().skip(tree.members.len()).chain(tree.vertices().take(tree.members.len()))
        {
            let Some(parent) = vertex.parent else { continue };
            let path = routes.path_by(vertex.port.into(), vertex.node, tree.vertex(parent).node).unwrap_or_default();
            let links = path.iter().map(|port| topology.link(port.link)).filter(|link| !link.internal);
            let hop = links.fold(Span::ZERO, |sum, link| sum + link.crossing_time() + scenario.switch_latency);
            down.insert(number, down.get(&parent).copied().unwrap_or_default() + hop + scenario.accelerator_latency);
        }
        2.0 * down.into_values().max().unwrap_or_default().as_ps() as f64 / 1000.0
    }
}
