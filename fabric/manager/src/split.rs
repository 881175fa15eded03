//! Subgroups: one for each rail, or several trees of the same members where one would be the bottleneck (P27).

use std::collections::BTreeMap;
use std::sync::Arc;

use genz_collective::GroupPlan;
use genz_fabric::routes::Routes;
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::units::Rate;

/// The most trees that are tried unasked.
pub const MOST_TREES: u32 = 8;
/// More trees cost more slots, so they must take at most this share of the time.
pub const WORTHWHILE: f64 = 0.85;

/// Which subgroups a group asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct SplitSpec {
    /// One for each rail, if its members span servers.
    pub rails: bool,
    /// Otherwise, how many trees its all-reduces are striped over. `None` is as many as help.
    pub trees: Option<u32>,
    /// The shortest vector that is striped.
    pub least_bytes: usize,
    /// How fast an accelerator takes data in, if that is limited.
    pub accelerator_rate: Option<Rate>,
}

/// How many of a group's streams cross each link.
#[derive(Clone, Debug, Default)]
pub struct Load(BTreeMap<LinkId, u32>);

impl Load {
    pub(crate) fn on(&self, link: LinkId) -> u32 {
        self.0.get(&link).copied().unwrap_or(0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a tree. Its results come down as its requests go up, so one direction stands for both.
    pub(crate) fn add(&mut self, routes: &Arc<Routes>, plan: &GroupPlan) {
        let edges = plan.vertices().filter_map(|(_, vertex)| {
            routes.path_by(vertex.port.into(), vertex.node, plan.vertex(vertex.parent?).node)
        });
        edges.flatten().for_each(|port| *self.0.entry(port.link).or_default() += 1);
    }

    /// The time of a bit of each stream at the busiest link, and whether that is some member's only one.
    pub(crate) fn bottleneck(&self, topology: &Topology, accelerator_rate: Option<Rate>) -> (f64, bool) {
        let time = |(&link, &streams): (&LinkId, &u32)| {
            let (near, rate) = (topology.link(link).ends[0], topology.link(link).rate);
            let rate = accelerator_rate
                .filter(|_| topology.kind(near) == NodeKind::Accelerator)
                .map_or(rate, |own| own.min(rate));
            (
                f64::from(streams) / rate.as_bps() as f64,
                topology.kind(near) == NodeKind::Endpoint && !topology.is_multihomed(near),
            )
        };
        self.0.iter().map(time).fold((0.0, true), |worst, next| if next > worst { next } else { worst })
    }
}
