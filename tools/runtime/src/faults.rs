//! A scenario's faults and deaths, as a timetable for the driver. The manager never reads it.

use std::collections::{BTreeMap, BTreeSet};

use genz_fabric::driver::{Driver, Faults};
use genz_fabric::topology::{LinkId, Topology};
use genz_fabric::{Node, NodeId, Span, Time, limits};
use genz_scenario::{Error, Fault, Result, Scenario};

use crate::setup;

/// What goes wrong and when, with the names looked up.
#[derive(Debug)]
pub struct FaultSchedule {
    faults: Vec<(Option<LinkId>, Fault)>,
    deaths: BTreeMap<NodeId, Span>,
}

impl FaultSchedule {
    /// Checks the scenario's faults and kills against its topology.
    pub fn new(scenario: &Scenario, topology: &Topology) -> Result<Self> {
        limits::FAULTS.check(scenario.faults.len() as u64).map_err(Error::input)?;
        let faults = scenario.faults.iter().map(|fault| Ok((check(fault, topology)?, fault.clone())));
        let mut deaths = BTreeMap::new();
        for kill in &scenario.kills {
            let node = topology.require(&kill.node).map_err(|error| Error::input(format_args!("kill: {error}")))?;
            deaths.entry(node).and_modify(|at| *at = kill.at.min(*at)).or_insert(kill.at);
        }
        Ok(Self { faults: faults.collect::<Result<_>>()?, deaths })
    }

    /// Hands the timetable to a driver, with its times counted from `origin`.
    pub fn apply<N: Node>(&self, driver: &mut impl Driver<N>, origin: Time) -> Result<()> {
        for (link, faults, at) in self.changes() {
            driver.set_faults(link, faults, origin + at)?;
        }
        for (&node, &at) in &self.deaths {
            driver.kill(node, origin + at)?;
        }
        Ok(())
    }

    /// When each node is killed and each link goes down, with its name.
    pub fn failures(&self, topology: &Topology) -> impl Iterator<Item = (Span, String)> {
        let deaths = self.deaths.iter().map(|(&node, &at)| (at, topology.name(node).to_owned()));
        let downs = self.faults.iter().filter(|(_, fault)| fault.down);
        let name = |link: Option<LinkId>| link.map_or("every link".into(), |link| topology.link_name(link));
        deaths.chain(downs.map(move |(link, fault)| (fault.from, name(*link))))
    }

    /// Setting every link's faults wipes out one link's, so at each moment those are set again after it.
    fn changes(&self) -> Vec<(Option<LinkId>, Faults, Span)> {
        let mut moments = BTreeMap::<Span, BTreeSet<Option<LinkId>>>::new();
        for (link, fault) in &self.faults {
            for at in [Some(fault.from), fault.until].into_iter().flatten() {
                let touched = moments.entry(at).or_default();
                touched.insert(*link);
                if link.is_none() {
                    touched.extend(self.named_links().into_iter().map(Some));
                }
            }
        }
        let each = moments.into_iter().flat_map(|(at, links)| links.into_iter().map(move |link| (link, at)));
        each.map(|(link, at)| (link, self.in_force(link, at), at)).collect()
    }

    fn named_links(&self) -> BTreeSet<LinkId> {
        self.faults.iter().filter_map(|&(link, _)| link).collect()
    }

    /// The faults of one link at a time, or with `None` those that every link has.
    pub fn in_force(&self, link: Option<LinkId>, at: Span) -> Faults {
        let applies = |(on, fault): &&(Option<LinkId>, Fault)| {
            (on.is_none() || *on == link) && fault.from <= at && fault.until.is_none_or(|until| at < until)
        };
        self.faults.iter().filter(applies).fold(Faults::default(), |all, (_, fault)| Faults {
            loss: all.loss.max(fault.loss),
            duplicate: all.duplicate.max(fault.duplicate),
            reorder: all.reorder.max(fault.reorder),
            corrupt: all.corrupt.max(fault.corrupt),
            down: all.down || fault.down,
        })
    }
}

/// Gives the fault's link, if it has one.
fn check(fault: &Fault, topology: &Topology) -> Result<Option<LinkId>> {
    setup::chances([fault.loss, fault.duplicate, fault.reorder, fault.corrupt])
        .map_err(|error| fault.origin.locate(error))?;
    if fault.until.is_some_and(|until| until <= fault.from) {
        return Err(fault.origin.at("until").locate(Error::input("a fault's `until` must be after its `from`")));
    }
    let link = fault.link.as_ref().map(|name| setup::link(topology, name));
    link.transpose().map_err(|error| fault.origin.at("link").locate(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_links_own_faults_outlast_a_change_to_all() {
        let text = "fail-link = 's1-s0@1ms'\n[[fault]]\nloss = 0.5\nuntil = '2ms'";
        let topology = Topology::parse("tree:2x2").unwrap();
        let schedule = FaultSchedule::new(&Scenario::from_toml(text).unwrap(), &topology).unwrap();
        let changes = schedule
            .changes()
            .into_iter()
            .map(|(link, f, at)| (at.as_ns() / 1_000_000, link.is_some(), f.loss, f.down));
        let expected = [
            (0, false, 0.5, false),
            (0, true, 0.5, false),
            (1, true, 0.5, true),
            (2, false, 0.0, false),
            (2, true, 0.0, true),
        ];
        assert_eq!(changes.collect::<Vec<_>>(), expected);
    }
}
