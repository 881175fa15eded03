//! What a scenario breaks, and whom that cuts off from whom.

use std::sync::Arc;

use genz_fabric::failures::{Element, Failures};
use genz_fabric::routes::Routes;
use genz_fabric::topology::Topology;
use genz_fabric::{NodeId, Span};
use genz_lab::Scenario;
use genz_lab::scenario::Fault;

/// The truth about a scenario's failures, read from the scenario and not from the manager.
pub(super) struct Damage {
    pub topology: Arc<Topology>,
    /// The nodes that it kills, and the links that it cuts or silences and never restores.
    pub lasting: Failures,
    /// Those, and the links that come back.
    pub all: Failures,
    /// When the last of the lasting ones happens, if there is any.
    pub last: Option<Span>,
    routes: Arc<Routes>,
    detours: Arc<Routes>,
}

impl Damage {
    /// The scenario must have run, so that its names are known to be good.
    pub fn new(scenario: &Scenario) -> Self {
        let topology = genz_runtime::setup::topology(scenario).expect("the scenario has run");
        let outages = || scenario.faults.iter().filter(|fault| fault.down || fault.loss == 1.0);
        let cuts = || outages().filter(|fault| fault.until.is_none());
        let link = |fault: &Fault| topology.find_link(fault.link.as_ref()?);
        let killed = scenario.kills.iter().filter_map(|kill| topology.find(&kill.node));
        let nodes = killed.flat_map(|node| [Some(node), topology.accelerator_inside(node)]).flatten().collect();
        let lasting = Failures { nodes, links: cuts().filter_map(link).collect() };
        let all = Failures { links: outages().filter_map(link).collect(), ..lasting.clone() };
        let last = cuts().map(|fault| fault.from).chain(scenario.kills.iter().map(|kill| kill.at)).max();
        let routes = Routes::new(Arc::clone(&topology));
        Self { detours: routes.avoiding(&lasting), topology, lasting, all, last, routes }
    }

    /// Whether the node or link with this name fails at some time.
    pub fn includes(&self, name: &str) -> bool {
        let element = self.topology.find(name).map(Element::Node).or(self.topology.find_link(name).map(Element::Link));
        element.is_some_and(|element| self.all.contains(element))
    }

    /// Whether one of the two is dead, or no path at all is left between them.
    pub fn separates(&self, one: NodeId, other: NodeId) -> bool {
        self.blocks(&self.detours, one, other)
    }

    /// Whether it lies on the route that packets take between the two, either way, though another path may be left.
    pub fn lies_between(&self, one: NodeId, other: NodeId) -> bool {
        self.blocks(&self.routes, one, other) || self.blocks(&self.routes, other, one)
    }

    fn blocks(&self, routes: &Routes, from: NodeId, to: NodeId) -> bool {
        let is_broken = |path: Vec<_>| self.lasting.first_on(&path).is_some();
        self.lasting.nodes.contains(&from) || from != to && routes.path(from, to).is_none_or(is_broken)
    }
}
