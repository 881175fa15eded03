//! What limited a workload, how much of its links it used, and how much accelerator memory it needed.
//!
//! Each possible limit gets the time for which it was busy, or would need at the least. The greatest is the bound,
//! unless none accounts for half of the workload's time: then most went on waiting for packets to cross.

use std::collections::BTreeMap;

use genz_collective::{CollectiveParams, GroupPlan, Vertex};
use genz_endpoint::slot_segments;
use genz_fabric::routes::Routes;
use genz_fabric::{NodeId, Span};
use genz_reduce::Reduction;
use genz_runtime::CheckedScenario;
use genz_scenario::Driver;
use genz_wire::MAX_PAYLOAD;

use super::busiest::Busiest;
use super::verifier::plans_used;
use crate::report::{self, Bound, BoundKind};

/// Fills in a workload whose times are known. `plan` is its group's, and `index` its job's.
pub(super) fn judge(
    checked: &CheckedScenario,
    busiest: &Busiest,
    report: &mut report::Workload,
    index: usize,
    plan: &GroupPlan,
    params: &CollectiveParams,
) {
    let CheckedScenario { scenario, topology, job_set, .. } = checked;
    let (job, time) = (&job_set.jobs[index], report.time_ns as f64);
    let iterations = (report.completed + report.aborted + report.failed) as f64 / f64::from(report.members.max(1));
    let mut limits = busiest.during(index);
    limits.iter_mut().for_each(|(busy, ..)| *busy /= iterations.max(1.0));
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
        limits.extend((rounds > 1).then(|| (f64::from(rounds) * round_trip(checked, tree), kind, at)));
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
    let is_shaped = scenario.driver == Driver::Sim || plan.members.iter().flat_map(links).all(|link| link.rate_given);
    let rate: u64 = plan.members.iter().map(|it| links(it).map(|link| link.rate.as_bps()).sum()).max().unwrap_or(1);
    // A rank's own block crosses no link.
    let crossing = job.bytes as f64
        * if params.kind.has_blocks() || plan.size() == 1 { 1.0 - 1.0 / f64::from(plan.size()) } else { 1.0 };
    let is_known = is_shaped && !job.workload.is_from_file() && report.completed > 0 && time > 0.0;
    report.link_share = is_known.then(|| crossing * 8e9 / time / rate as f64);
}

/// From the farthest member to the tree root and back, on an idle fabric, in nanoseconds.
fn round_trip(checked: &CheckedScenario, tree: &GroupPlan) -> f64 {
    let CheckedScenario { scenario, topology, .. } = checked;
    let (routes, mut down) = (Routes::new(topology.clone()), BTreeMap::<u32, Span>::new());
    // Parents come before their children.
    for (number, vertex) in tree.vertices().skip(tree.members.len()).chain(tree.vertices().take(tree.members.len())) {
        let Some(parent) = vertex.parent else { continue };
        let path = routes.path_by(vertex.port.into(), vertex.node, tree.vertex(parent).node).unwrap_or_default();
        let links = path.iter().map(|port| topology.link(port.link)).filter(|link| !link.internal);
        let hop = links.fold(Span::ZERO, |sum, link| sum + link.crossing_time() + scenario.switch_latency);
        down.insert(number, down.get(&parent).copied().unwrap_or_default() + hop + scenario.accelerator_latency);
    }
    2.0 * down.into_values().max().unwrap_or_default().as_ps() as f64 / 1000.0
}
