//! What a scenario breaks, and whom that cuts off from whom.

use std::sync::Arc;

use genz_fabric::failures::{Element, Failures};
use genz_fabric::routes::Routes;
use genz_fabric::topology::Topology;
use genz_fabric::{NodeId, Span};
use genz_lab::Scenario;

/// The truth about a scenario's failures, read from the scenario and not from the manager.
pub(super) struct Damage {
    pub topology: Arc<Topology>,
    /// Each death, and each time that a link is down or loses everything, with its start and any end.
    outages: Vec<(Element, Span, Option<Span>)>,
    /// Those that never end.
    pub lasting: Failures,
    /// When the last of those begins, if there is any.
    pub last: Option<Span>,
    /// How long the news of a link's return takes.
    reaction: Span,
}

impl Damage {
    /// The scenario must have run, so that its names are known to be good.
    pub fn new(scenario: &Scenario) -> Self {
        let topology = genz_runtime::setup::topology(scenario).expect("the scenario has run");
        let mut outages = Vec::new();
        for fault in scenario.faults.iter().filter(|fault| fault.down || fault.loss == 1.0) {
            let link = fault.link.as_ref().and_then(|name| topology.find_link(name));
            outages.extend(link.map(|link| (Element::Link(link), fault.from, fault.until)));
        }
        for kill in &scenario.kills {
            let nodes = topology.find(&kill.node).map(|node| [Some(node), topology.accelerator_inside(node)]);
            outages.extend(nodes.into_iter().flatten().flatten().map(|node| (Element::Node(node), kill.at, None)));
        }
        let lasting = || outages.iter().filter(|(.., until)| until.is_none());
        let (last, lasting) = (lasting().map(|&(_, from, _)| from).max(), failures(lasting()));
        Self { topology, outages, lasting, last, reaction: scenario.detect + scenario.replan }
    }

    /// When each failure begins, in nanoseconds.
    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.outages.iter().map(|(_, from, _)| from.as_ns())
    }

    /// Whether the node or link with this name has failed at some time up to then.
    pub fn includes(&self, name: &str, by_ns: u64) -> bool {
        let named = self.topology.find(name).map(Element::Node).or(self.topology.find_link(name).map(Element::Link));
        self.outages.iter().any(|&(element, from, _)| Some(element) == named && from.as_ns() <= by_ns)
    }

    /// The test of whether a node is dead or has no path from `from`, as far as anyone can know at that time.
    pub fn is_lost(&self, from: NodeId, at_ns: u64) -> impl Fn(NodeId) -> bool {
        let holds = |&&(_, start, until): &&(_, Span, Option<Span>)| {
            start.as_ns() <= at_ns && until.is_none_or(|until| at_ns <= (until + self.reaction).as_ns())
        };
        let failed = failures(self.outages.iter().filter(holds));
        let partitions = failed.partitions(&self.topology);
        move |node| !failed.connects(&self.topology, &partitions, [from, node])
    }

    /// Whether the lasting failures leave no part of the fabric that all these nodes are in.
    pub fn splits(&self, nodes: &[NodeId]) -> bool {
        self.lasting.common_parts(&self.topology, &self.lasting.partitions(&self.topology), nodes).is_empty()
    }

    /// Whether a lasting failure lies on the first route between the two, either way, though another may be left.
    pub fn lies_between(&self, one: NodeId, other: NodeId) -> bool {
        let routes = Routes::new(Arc::clone(&self.topology));
        let is_broken = |from, to| routes.path(from, to).is_none_or(|path| self.lasting.first_on(&path).is_some());
        is_broken(one, other) || is_broken(other, one)
    }
}

fn failures<'a>(outages: impl Iterator<Item = &'a (Element, Span, Option<Span>)>) -> Failures {
    let mut failures = Failures::default();
    outages.for_each(|&(element, ..)| _ = failures.set(element, true));
    failures
}
