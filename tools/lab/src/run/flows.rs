//! A scenario's background flows: their names looked up before the run, and their figures gathered after it.

use std::collections::BTreeMap;

use genz_fabric::NodeId;
use genz_fabric::topology::{NodeKind, Topology};

use crate::assembly::Inspection;
use crate::{Error, Result, Scenario, ip, report};

pub(super) fn resolve(scenario: &Scenario, topology: &Topology) -> Result<Vec<ip::Flow>> {
    genz_fabric::limits::FLOWS.check(scenario.flows.len() as u64).map_err(Error::input)?;
    let endpoint = |name: &str| match topology.require(name) {
        Ok(node) if topology.kind(node) == NodeKind::Endpoint => Ok(node),
        Ok(_) => Err(Error::input(format_args!("flow: {name} is not an endpoint"))),
        Err(error) => Err(Error::input(format_args!("flow: {error}"))),
    };
    let resolve = |flow: &crate::scenario::Flow| match (endpoint(&flow.from)?, endpoint(&flow.to)?) {
        (from, to) if from == to => Err(Error::input(format_args!("flow: {} is at both ends", flow.from))),
        (from, to) => Ok(ip::Flow { from, to, bytes: flow.bytes, start: flow.start }),
    };
    scenario.flows.iter().map(resolve).collect()
}

/// The flows whose receivers lived to tell, in the scenario's order.
pub(super) fn report(
    flows: &[ip::Flow],
    topology: &Topology,
    nodes: &BTreeMap<NodeId, Inspection>,
) -> Vec<report::Flow> {
    let mut heard: Vec<_> = nodes.values().flat_map(|state| &state.flows).collect();
    heard.sort_by_key(|progress| progress.flow);
    let row = |&ip::Progress { flow, bytes, time }| report::Flow {
        from: topology.name(flows[flow].from).into(),
        to: topology.name(flows[flow].to).into(),
        bytes,
        time_ns: time.as_ns(),
    };
    heard.into_iter().map(row).collect()
}
