//! Plans in the form that is promised to other implementations, which the internal one is not.

use genz_collective::{GroupPlan, Vertex};
use genz_fabric::NodeId;
use genz_fabric::topology::Topology;
use serde_json::{Value, json};

/// All that `genz plan` writes, around some results of [`group`].
pub fn document(mtu: Option<u32>, packets_per_frame: Option<u32>, groups: Vec<Value>) -> Value {
    json!({ "version": 1, "mtu": mtu, "packets_per_frame": packets_per_frame, "groups": groups })
}

/// One group, with its name in the scenario if that is known.
pub fn group(topology: &Topology, name: Option<&str>, plan: &GroupPlan) -> Value {
    let members = (0..).zip(&plan.members).map(|(rank, member)| vertex(topology, plan, member, ("rank", rank)));
    let accelerators =
        plan.accelerators.iter().map(|accelerator| vertex(topology, plan, accelerator, ("slots", plan.slots())));
    json!({
        "name": name,
        "id": plan.id,
        "epoch": plan.epoch,
        "akey": plan.akey,
        "multicast": plan.multicast.0,
        "window": plan.window,
        "lanes": plan.lanes,
        "skewed": plan.skewed,
        "encapsulate": plan.encapsulate,
        "first_collective": plan.first_collective,
        "poll_ns": plan.timers.poll.as_ns(),
        "give_up_ns": plan.timers.give_up.as_ns(),
        "timeout_ns": plan.timers.timeout.as_ns(),
        "shortfall": plan.shortfall,
        "members": members.collect::<Value>(),
        "accelerators": accelerators.collect::<Value>(),
    })
}

/// Children are in the order in which their data is combined.
fn vertex(topology: &Topology, plan: &GroupPlan, vertex: &Vertex, (key, value): (&str, u32)) -> Value {
    let name = |number: u32| plan.name(number);
    let switch = vertex.switch(topology);
    json!({
        "node": topology.name(vertex.node),
        key: value,
        "sid": vertex.address.sid(),
        "cid": vertex.address.cid(),
        "mac": mac(topology, vertex.node),
        "context": vertex.context,
        "external": topology.is_external(vertex.node),
        "switch": topology.name(switch),
        "switch_mac": mac(topology, switch),
        "parent": vertex.parent.map(name),
        "children": vertex.children.iter().map(|&child| name(child)).collect::<Value>(),
    })
}

fn mac(topology: &Topology, node: NodeId) -> String {
    topology.mac(node).map(|byte| format!("{byte:02x}")).join(":")
}
