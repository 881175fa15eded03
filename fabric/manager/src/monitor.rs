//! What the manager knows of the fabric's failures: from nodes' reports, and from their ports' counters.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use genz_collective::Health;
use genz_fabric::driver::Stats;
use genz_fabric::failures::{Element, Failures};
use genz_fabric::time::earliest;
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{Span, Time};

/// A link is silent once this many packets in a row have not come out of it. At 20% loss the odds are 4 in a billion.
const SILENT_PACKETS: u64 = 12;
/// A link's hold-down doubles each time that it returns, up to this many times.
const MOST_DOUBLINGS: u32 = 16;

/// How quickly a manager acts on failures, and how far it goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// Whether routes follow the failures by themselves. Otherwise they wait for [`crate::Manager::reroute`], so that a
    /// scenario can show what a failure does to its collectives.
    pub reroutes: bool,
    /// From a failure to the manager's answer, where that does not take its own time.
    pub reaction: Span,
    /// How long a link that has returned for the first time stays out of use, unless it is needed.
    pub hold_down: Span,
    /// The least time between two readings of the ports' counters.
    pub sweep_interval: Span,
}

#[derive(Default)]
pub(crate) struct Monitor {
    pub policy: Policy,
    /// Reports that have yet to take effect, each with the time of its failure and of its effect.
    reports: VecDeque<(Time, Time, Report)>,
    /// Dead nodes, and links without a carrier.
    failed: Failures,
    pub silent: BTreeSet<LinkId>,
    /// For each link that has failed and returned: how often, when it last did, and until when it is held down.
    returned: BTreeMap<LinkId, (u32, Time, Option<Time>)>,
    /// For each direction of a link that has lost or still holds packets.
    samples: BTreeMap<(LinkId, usize), Sample>,
    pub next_sweep: Time,
    serial: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Report {
    Failed(Element),
    Carrier(LinkId),
    Silent(LinkId, bool),
}

/// One direction's counters when its far end was first seen with this count.
struct Sample {
    sent: u64,
    received: u64,
    /// When it was first seen to have taken [`SILENT_PACKETS`] more.
    suspected: Option<Time>,
    is_silent: bool,
}

impl Monitor {
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    pub fn report(&mut self, now: Time, since: Time, report: Report) {
        self.reports.push_back((since, now + self.policy.reaction, report));
    }

    /// Looks for links that take packets and deliver none. `interval` is the time between two sweeps.
    pub fn sweep(&mut self, now: Time, topology: &Topology, stats: &Stats, interval: Span) {
        for (link, ends) in (0..).map(LinkId).zip(&stats.links).filter(|&(link, _)| !topology.link(link).internal) {
            let is_explained = self.failed.links.contains(&link) || self.has_dead_end(topology, link);
            let mut was_silent = false;
            let silent_since = [0, 1].map(|side| {
                let (sent, received) = (ends[side].packets, ends[1 - side].received);
                let known = self.samples.remove(&(link, side));
                was_silent |= known.as_ref().is_some_and(|sample| sample.is_silent);
                let fresh = Sample { sent, received, suspected: None, is_silent: false };
                let mut sample = known.filter(|sample| sample.received == received).unwrap_or(fresh);
                sample.suspected = sample.suspected.or((sent >= sample.sent + SILENT_PACKETS).then_some(now));
                // Those packets may be on their way, and one end's counters may be a sweep older than the other's.
                sample.is_silent = sample.suspected.is_some_and(|at| now - at >= interval * 2);
                let since = sample.suspected.filter(|_| sample.is_silent && !is_explained);
                self.samples.extend((sent > received && !is_explained).then_some(((link, side), sample)));
                since
            });
            let since = earliest(silent_since[0], silent_since[1]);
            if since.is_some() != was_silent {
                self.report(now, since.unwrap_or(now), Report::Silent(link, since.is_some()));
            }
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        let held = self.returned.values().filter_map(|&(.., until)| until).min();
        earliest(self.reports.front().map(|&(_, due, _)| due), held)
    }

    /// Lets the reports take effect that are due by `until`. Gives the failures among them, if anything has changed.
    pub fn advance(&mut self, now: Time, until: Time, topology: &Topology) -> Option<Vec<(Element, Time)>> {
        let ended = self.returned.values_mut().filter_map(|(.., held)| held.take_if(|held| *held <= now));
        let (mut has_changed, mut failures) = (ended.count() > 0, Vec::new());
        while let Some((since, _, report)) = self.reports.pop_front_if(|(_, due, _)| *due <= until) {
            let (element, has_failed, is_news) = match report {
                // A dead node explains its links' silence.
                Report::Silent(link, _) if self.has_dead_end(topology, link) => {
                    has_changed |= self.silent.remove(&link);
                    continue;
                }
                Report::Failed(element) => (element, true, self.failed.set(element, true)),
                Report::Carrier(link) => (Element::Link(link), false, self.failed.links.remove(&link)),
                Report::Silent(link, true) => (Element::Link(link), true, self.silent.insert(link)),
                Report::Silent(link, false) => (Element::Link(link), false, self.silent.remove(&link)),
            };
            has_changed |= is_news;
            failures.extend((is_news && has_failed).then_some((element, since)));
            if let (Element::Link(link), true) = (element, is_news && !has_failed) {
                let returns = self.returned.get(&link).map_or(0, |&(returns, ..)| returns);
                let until = now + self.policy.hold_down * (1 << returns.min(MOST_DOUBLINGS));
                self.returned.insert(link, (returns + 1, now, Some(until).filter(|&until| until > now)));
            }
        }
        has_changed.then_some(failures)
    }

    /// Dead nodes, and links without a carrier.
    pub fn failed(&self) -> &Failures {
        &self.failed
    }

    /// What routes and plans are to keep off: the failures, and the doubtful links that nobody needs.
    ///
    /// A silent link shows that it works again only by carrying packets, so one that is needed stays in use.
    pub fn unusable(&mut self, topology: &Topology) -> Failures {
        let held = self.returned.iter().filter(|(_, (.., until))| until.is_some()).map(|(&link, _)| link);
        let ends = |link| topology.link(link).ends;
        let is_open = |&link: &LinkId| {
            let is_fixed = |end| {
                self.failed.nodes.contains(&end)
                    || topology.kind(end) == NodeKind::Endpoint && !topology.is_multihomed(end)
            };
            !self.failed.links.contains(&link) && !ends(link).into_iter().any(is_fixed)
        };
        let doubtful =
            Vec::from_iter(held.filter(|link| !self.silent.contains(link)).chain(self.silent.clone()).filter(is_open));
        let mut unusable = self.failed.clone();
        unusable.links.extend(&doubtful);
        let mut partitions = unusable.partitions(topology);
        let (of_endpoints, others): (Vec<_>, Vec<_>) =
            doubtful.into_iter().partition(|&link| topology.is_multihomed(ends(link)[0]));
        for link in others.into_iter().chain(of_endpoints) {
            let [near, far] = ends(link);
            let is_needed = match topology.kind(near) {
                NodeKind::Switch => partitions.join(topology, [near, far]),
                // It is needed if it leads to some endpoint that no other link does.
                NodeKind::Endpoint => {
                    let there = partitions.root(topology, far);
                    let is_there =
                        |other| unusable.parts_of(topology, &partitions, other).any(|(part, _)| part == there);
                    let mut beyond = topology.endpoints().iter().filter(|&&other| other != near && is_there(other));
                    !unusable.reaches_fabric(topology, near)
                        || beyond.any(|&other| !unusable.connects(topology, &partitions, [near, other]))
                }
                NodeKind::Accelerator => false,
            };
            if is_needed {
                unusable.links.remove(&link);
                // Otherwise it would be dropped again, though it works, when another's hold-down ends.
                self.returned.entry(link).and_modify(|(.., held)| *held = None);
            }
        }
        unusable
    }

    /// What to tell the endpoints, when the routes avoid these.
    pub fn health(&mut self, avoided: Failures) -> Health {
        self.serial += 1;
        let (silent, mut failed) = (&self.silent - &self.failed.links, self.failed.clone());
        failed.links.extend(&silent);
        let returned = self.returned.iter().map(|(&link, &(_, at, _))| (link, at)).collect();
        Health { serial: self.serial, failed, silent, returned, avoided, ..Health::default() }
    }

    fn has_dead_end(&self, topology: &Topology, link: LinkId) -> bool {
        topology.link(link).ends.iter().any(|end| self.failed.nodes.contains(end))
    }
}
