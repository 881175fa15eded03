//! Starts the co-simulated nodes of a run, unless the scenario asks what they cannot give.

use std::collections::BTreeMap;

use genz_fabric::NodeId;
use genz_fabric::topology::NodeKind;
use genz_scenario::{Driver, Error, Model, Result};
use genz_schedule::algorithms::needs_accelerators;

use super::{Cosim, Lockstep};
use crate::CheckedScenario;

/// Starts each, and gives it with the node that it plays.
pub fn start_all(checked: &CheckedScenario, cosims: &[Cosim]) -> Result<BTreeMap<NodeId, Lockstep>> {
    let CheckedScenario { scenario, topology, job_set, flows, .. } = checked;
    let mut started = BTreeMap::new();
    for cosim in cosims {
        let node = topology.require(cosim.node()).map_err(|error| Error::input(format_args!("--cosim: {error}")))?;
        let (name, is_member) = (topology.name(node), topology.kind(node) == NodeKind::Endpoint);
        let has_flow = flows.iter().any(|flow| flow.from == node || flow.to == node);
        Error::refuse_first([
            (scenario.driver != Driver::Sim, "--cosim needs virtual time; use `genz sim`, or see `genz node`"),
            (scenario.model == Model::Flow, "--cosim needs packets; use `--model packet`"),
            (scenario.train_size.is_some(), "--cosim takes one packet at a time; leave out --train-size"),
            (
                topology.kind(node) == NodeKind::Switch,
                &format!("--cosim: {name} is a switch; name an accelerator or an endpoint"),
            ),
            (started.contains_key(&node), &format!("--cosim: {name} is given twice")),
            (has_flow, &format!("--cosim: {name} cannot be an end of a background flow")),
            (is_member && scenario.recover, "a co-simulated member takes no part in recovery; leave out --recover"),
            (is_member && job_set.jobs.iter().any(|job| job.trace.is_some()), "a co-simulated member runs no trace"),
        ])?;
        let lockstep = Lockstep::start(cosim)?;
        // With several groups, the node may have no part in the one that asks for more.
        let jobs = job_set.jobs.iter().filter(|job| scenario.groups.len() <= 1 && job.trace.is_none());
        let mut asked = jobs.map(|job| &job.posting.params).filter(|it| is_member || needs_accelerators(it.algorithm));
        if let Some(lacking) = asked.find_map(|params| lockstep.offer().lacks(params)) {
            return Err(Error::input(format_args!("{name} does not offer {lacking}")));
        }
        started.insert(node, lockstep);
    }
    Ok(started)
}
