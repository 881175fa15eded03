//! The switches' tables for a group's multicast address (P22).

use std::collections::BTreeMap;

use genz_collective::GroupPlan;
use genz_fabric::NodeId;
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::Topology;
use genz_wire::GlobalId;

use crate::tree::Paths;

#[derive(Default)]
struct MulticastEntry {
    ports: Vec<NodeId>,
    first: Vec<(GlobalId, NodeId)>,
}

/// What to tell each of `switches`, which span the plan along `paths`.
pub(crate) fn multicast_tree(
    topology: &Topology,
    plan: &GroupPlan,
    paths: &Paths,
    switches: &[NodeId],
) -> Vec<(NodeId, SwitchControl)> {
    let mut tables: BTreeMap<NodeId, MulticastEntry> = BTreeMap::new();
    for (switch, parent) in switches.iter().filter_map(|&switch| Some((switch, paths.parent(switch)?))) {
        tables.entry(switch).or_default().ports.push(parent);
        tables.entry(parent).or_default().ports.push(switch);
    }
    // Accelerators listen to the group's address only if members may call them by it.
    for vertex in plan.members.iter().chain(plan.accelerators.iter().filter(|_| plan.encapsulate)) {
        tables.entry(vertex.switch(topology)).or_default().ports.push(vertex.node);
    }
    for member in plan.members.iter().filter(|_| plan.encapsulate) {
        let Some(first) = member.parent.map(|parent| plan.vertex(parent)) else { continue };
        let mut next = Some(member.switch(topology));
        while let Some(switch) = next {
            // Along the tree, since a unicast route may cross switches that know nothing of the group.
            next = paths.parent(switch).filter(|_| switch != topology.switch_of(first.node));
            tables.entry(switch).or_default().first.push((member.address, next.unwrap_or(first.node)));
        }
    }
    let control = |(switch, MulticastEntry { ports, first })| {
        (switch, SwitchControl::Multicast { mgid: plan.multicast, ports, first })
    };
    tables.into_iter().map(control).collect()
}
