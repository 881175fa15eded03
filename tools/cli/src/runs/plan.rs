//! `genz plan`: all that someone else's node needs to take a place in a group.

use std::path::PathBuf;

use genz_collective::{GroupPlan, Vertex};
use genz_fabric::NodeId;
use genz_fabric::topology::Topology;
use genz_lab::scenario::Driver;
use genz_runtime::CheckedScenario;
use serde_json::{Value, json};

use super::flags::RunFlags;
use super::{Link, single};
use crate::failure::{Failure, Status};
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// A collective, a scenario (.toml), a schedule (.goal) or a trace, as for `genz run`
    #[arg(default_value = "all-reduce")]
    what: PathBuf,
    /// Give the window and timers of a run on namespaces, and not of the simulator. Where the host's socket buffers
    /// are small a run narrows its window; give both the same --window to be sure
    #[arg(long, value_enum, ignore_case = true)]
    link: Option<Link>,
    #[command(flatten)]
    flags: RunFlags,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let mut scenario = single::scenario(&args.what, &args.flags)?;
    scenario.driver = args.link.map_or(Driver::Sim, Driver::from);
    let checked = CheckedScenario::new(&scenario)?;
    let groups: Vec<_> = checked.plans()?.iter().map(|(name, plan)| group(&checked.topology, name, plan)).collect();
    let (mtu, packets_per_frame) = (scenario.mtu, scenario.packets_per_frame);
    let plans = json!({ "version": 1, "mtu": mtu, "packets_per_frame": packets_per_frame, "groups": groups });
    print(|out| writeln!(out, "{plans:#}")).map(|()| Status::Success)
}

/// A plan in the form that is promised, which the internal one is not.
fn group(topology: &Topology, name: &str, plan: &GroupPlan) -> Value {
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
        "sid": vertex.address.0 >> 12,
        "cid": vertex.address.0 & 0xfff,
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
