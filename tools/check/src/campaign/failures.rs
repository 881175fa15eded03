//! What a scenario breaks for good, and whom that cuts off from whom.

use std::sync::Arc;

use genz_fabric::routes::Routes;
use genz_fabric::topology::{LinkId, Port, Topology};
use genz_fabric::{NodeId, Span};
use genz_lab::Scenario;

/// The nodes that a scenario kills, and the links that it cuts and never restores.
pub(super) struct Failures {
    pub topology: Arc<Topology>,
    pub dead: Vec<NodeId>,
    /// When the last of them happens, if there is any.
    pub last: Option<Span>,
    cut: Vec<LinkId>,
    routes: Arc<Routes>,
    detours: Arc<Routes>,
}

impl Failures {
    /// The scenario must have run, so that its names are known to be good.
    pub fn new(scenario: &Scenario) -> Self {
        let topology = genz_runtime::setup::topology(scenario).expect("the scenario has run");
        let cuts = || scenario.faults.iter().filter(|fault| fault.down && fault.until.is_none());
        let cut: Vec<_> = cuts().filter_map(|fault| topology.find_link(fault.link.as_ref()?)).collect();
        let dead: Vec<_> = scenario.kills.iter().filter_map(|kill| topology.find(&kill.node)).collect();
        let last = cuts().map(|fault| fault.from).chain(scenario.kills.iter().map(|kill| kill.at)).max();
        let routes = Routes::new(Arc::clone(&topology));
        Self { detours: routes.avoiding(&dead, &cut), topology, dead, last, cut, routes }
    }

    /// Whether one of the two is dead, or no path at all is left between them.
    pub fn separate(&self, one: NodeId, other: NodeId) -> bool {
        self.block(&self.detours, one, other)
    }

    /// Whether they lie on the route that packets take between the two, either way, though another path may be left.
    pub fn lie_between(&self, one: NodeId, other: NodeId) -> bool {
        self.block(&self.routes, one, other) || self.block(&self.routes, other, one)
    }

    fn block(&self, routes: &Routes, from: NodeId, to: NodeId) -> bool {
        let is_broken = |port: &Port| self.cut.contains(&port.link) || self.dead.contains(&port.peer);
        self.dead.contains(&from) || from != to && routes.path(from, to).is_none_or(|path| path.iter().any(is_broken))
    }
}
