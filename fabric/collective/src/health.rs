//! What the manager knows to have failed, and what that says of an error.
//!
//! The protocol finds only that some node is silent. That node may be healthy, with a dead switch on the way to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use genz_fabric::failures::{Element, Failures, Partitions};
use genz_fabric::routes::Routes;
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{NodeId, Time};
use genz_wire::collective::CauseCode;
use serde::{Deserialize, Serialize};

use crate::{AbortReason, Diagnosis, GroupPlan, RankSet, Vertex};

/// The members among whom every route is looked at, when a timeout gives no hint of which one has failed.
const MEMBERS_SEARCHED: usize = 512;

/// The state of a fabric, as its manager tells it to the endpoints.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Health {
    /// Counts the changes.
    pub serial: u64,
    /// Dead nodes, and links that carry nothing.
    pub failed: Failures,
    /// Those of the links that still have their carrier.
    pub silent: BTreeSet<LinkId>,
    /// When each link that had failed came back.
    pub returned: BTreeMap<LinkId, Time>,
    /// What the switches route around.
    pub avoided: Failures,
    /// Made on first use, and shared by the endpoints in one process.
    #[serde(skip)]
    pub view: OnceLock<FabricView>,
}

/// What follows from a [`Health`].
#[derive(Debug)]
pub struct FabricView {
    intact: Arc<Routes>,
    routes: Arc<Routes>,
    partitions: Partitions,
}

impl Health {
    /// The routes in force.
    pub fn routes(&self, topology: &Arc<Topology>) -> Arc<Routes> {
        Arc::clone(&self.view(topology).routes)
    }

    /// The first of `failures` on the way between two nodes, in either direction.
    pub fn obstacle(&self, topology: &Arc<Topology>, failures: &Failures, ends: [NodeId; 2]) -> Option<Element> {
        self.obstacle_by(topology, failures, ends, None)
    }

    /// The same, where the first of the two sends by this `port`.
    fn obstacle_by(
        &self,
        topology: &Arc<Topology>,
        failures: &Failures,
        ends: [NodeId; 2],
        port: Option<u8>,
    ) -> Option<Element> {
        let FabricView { intact, routes, .. } = self.view(topology);
        let by = |routes: &Routes, from, to| match port.filter(|_| from == ends[0]) {
            Some(port) => routes.path_by(port.into(), from, to),
            None => routes.path(from, to),
        };
        // Where no way is left, what has cut it lies on the way that there was.
        let path = |from, to| by(routes, from, to).or_else(|| by(intact, from, to));
        let one_way = |[from, to]: [NodeId; 2]| failures.first_on(&path(from, to).filter(|_| from != to)?);
        one_way(ends).or_else(|| one_way([ends[1], ends[0]]))
    }

    /// Those of `failures` that lie between neighbours in a group's tree.
    pub fn in_tree(&self, topology: &Arc<Topology>, failures: &Failures, plan: &GroupPlan) -> BTreeSet<Element> {
        let edges = plan.vertices().filter_map(|(_, vertex)| Some((vertex, plan.vertex(vertex.parent?).node)));
        // Only streams keep to the tree's port.
        let port = |vertex: &Vertex| plan.is_accelerated().then_some(vertex.port);
        edges
            .filter_map(|(vertex, parent)| self.obstacle_by(topology, failures, [vertex.node, parent], port(vertex)))
            .collect()
    }

    /// Names what is behind a death, or a timeout with nobody missing, and makes `missing` the ranks that are lost.
    ///
    /// It changes nothing if no known failure accounts for the error that `rank` has got.
    pub fn diagnose(
        &self,
        now: Time,
        (topology, plan, rank): (&Arc<Topology>, &GroupPlan, u32),
        reason: &mut AbortReason,
        diagnosis: &mut Diagnosis,
    ) {
        let is_timeout = reason.cause.code == CauseCode::Timeout && reason.missing.is_empty();
        if !is_timeout && reason.cause.code != CauseCode::Unreachable {
            return;
        }
        let (own_node, partitions) = (plan.vertex(rank).node, &self.view(topology).partitions);
        let own_parts = Vec::from_iter(self.failed.parts_of(topology, partitions, own_node).map(|(part, _)| part));
        let is_lost = |node| node != own_node && !self.failed.connects(topology, partitions, [own_node, node]);
        let lost = plan.shared.get(("lost", self.serial, own_parts.is_empty().then_some(rank), own_parts), || {
            (0..)
                .zip(&plan.members)
                .filter(|(_, member)| is_lost(member.node))
                .map(|(rank, _)| rank)
                .collect::<RankSet>()
        });
        let silent = topology.node_at(reason.cause.node).filter(|_| !is_timeout);
        let is_silent_lost = silent.is_some_and(is_lost);

        // A link may have come back while the news of the silence was on its way.
        let mut suspects = self.failed.clone();
        let recent = self.returned.iter().filter(|&(_, &at)| now - at <= plan.timers.give_up * 2);
        suspects.links.extend(recent.map(|(&link, _)| link));
        let key = (self.serial, suspects.links.len());
        let obstacle = |one, other| self.obstacle(topology, &suspects, [one, other]);
        let members = || plan.members.iter().map(|member| member.node);
        let plans = || plan.subgroups().map(|subgroup| &**subgroup).chain([plan]);
        let in_transit = || {
            let is_switch = |node: &NodeId| topology.kind(*node) == NodeKind::Switch;
            let is_trunk = |link: &&LinkId| topology.link(**link).ends.iter().all(is_switch);
            let trunks = suspects.links.iter().filter(is_trunk).map(|&link| Element::Link(link));
            trunks.chain(suspects.nodes.iter().copied().filter(is_switch).map(Element::Node)).collect::<BTreeSet<_>>()
        };
        let on_the_way =
            plan.shared.get(("on the way", key, silent.filter(|_| !is_silent_lost), is_timeout), || match silent {
                Some(_) if is_silent_lost => BTreeSet::new(),
                // Nobody knows which path a flow has taken.
                _ if plan.messages.is_adaptive && !in_transit().is_empty() => in_transit(),
                Some(silent) => plans()
                    .flat_map(GroupPlan::vertices)
                    .filter_map(|(_, vertex)| obstacle(vertex.node, silent))
                    .collect(),
                None => {
                    let some = || members().take(MEMBERS_SEARCHED);
                    some().flat_map(|one| some().filter_map(move |other| obstacle(one, other))).collect()
                }
            });
        let in_tree = plan.shared.get(("in the tree", key), || {
            plans().flat_map(|plan| self.in_tree(topology, &suspects, plan)).collect::<BTreeSet<_>>()
        });
        let is_accounted_for = match silent {
            Some(silent) => is_silent_lost || !on_the_way.is_empty() || members().all(|member| member != silent),
            None => !lost.is_empty() || !reason.is_slow(),
        };
        if is_accounted_for && !(in_tree.is_empty() && on_the_way.is_empty()) {
            diagnosis.failed = in_tree.union(&on_the_way).map(|&element| self.describe(topology, element)).collect();
            diagnosis.is_node_lost = is_silent_lost;
            diagnosis.is_recoverable = !plan.recover && lost.is_empty() && self.failed == suspects;
            reason.missing = RankSet::clone(&lost);
        }
    }

    fn describe(&self, topology: &Topology, element: Element) -> String {
        let name = element.name(topology);
        match element {
            Element::Node(_) => format!("{name} has failed"),
            Element::Link(link) if self.silent.contains(&link) => format!("the link {name} is up but delivers nothing"),
            Element::Link(_) if self.failed.contains(element) => format!("the link {name} is down"),
            Element::Link(_) => format!("the link {name} was down"),
        }
    }

    fn view(&self, topology: &Arc<Topology>) -> &FabricView {
        self.view.get_or_init(|| {
            let intact = Routes::new(Arc::clone(topology));
            FabricView { routes: intact.avoiding(&self.avoided), intact, partitions: self.failed.partitions(topology) }
        })
    }
}
