//! From a scenario's settings to those of the topology, the driver and the nodes.

use std::sync::Arc;

use genz_fabric::NodeId;
use genz_fabric::driver::{Config, Costs};
use genz_fabric::topology::{Placement, Spec, Topology};
use genz_fabric::units::{Duration, Rate, Size};

use crate::scenario::Scenario;
use crate::{Error, Result, files};

/// Builds the scenario's topology, with its link settings.
pub fn topology(scenario: &Scenario) -> Result<Arc<Topology>> {
    let mut spec = spec(scenario)?;
    spec.rate = scenario.rate.map(Rate::from_bps).or(spec.rate);
    spec.delay = scenario.delay.map(Duration).or(spec.delay);
    spec.buffer = scenario.buffer.map(Size).or(spec.buffer);
    if let Some(which) = &scenario.accelerators {
        spec.accelerators = which.parse().map_err(Error::input)?;
    }
    if let Some(machine) = scenario.loggp {
        if scenario.rate.is_some() || scenario.delay.is_some() {
            return Err(Error::input("loggp sets the links' rate and delay; leave out `rate` and `delay`"));
        }
        spec.delay = Some(Duration(machine.latency / 2));
        spec.rate = Some(Rate::from_bps(8_000_000_000_000 / machine.gap_per_byte.as_ps().max(1)));
    }
    let topology = spec.build().map_err(Error::input)?;
    if scenario.loggp.is_some() && topology.switches().len() != 1 {
        return Err(Error::input(format_args!("loggp needs a star, such as star:16, and {topology} is not one")));
    }
    Ok(Arc::new(topology))
}

/// The endpoint of each rank.
pub fn placement(scenario: &Scenario, topology: &Topology) -> Result<Vec<NodeId>> {
    let placement: Placement = scenario.placement.parse().map_err(Error::input)?;
    topology.place(scenario.ranks.map(|ranks| ranks as usize), &placement, scenario.seed).map_err(Error::input)
}

/// How to run the topology. Faults are left out, since they have their times.
pub fn driver_config(scenario: &Scenario) -> Config {
    Config {
        seed: scenario.seed,
        costs: Costs {
            switch_latency: scenario.switch_latency,
            accelerator_latency: scenario.accelerator_latency,
            accelerator_rate: scenario.accelerator_rate.map(Rate::from_bps),
            cut_through: scenario.loggp.is_some(),
            payload_only: scenario.loggp.is_some(),
        },
        capture: scenario.capture.clone(),
        mtu: scenario.mtu,
        packets_per_frame: scenario.packets_per_frame,
        replicate: scenario.replicate,
        ..Config::default()
    }
}

fn spec(scenario: &Scenario) -> Result<Spec> {
    if let Some(path) = scenario.topology_file() {
        let spec = Spec::from_toml(&files::read_text(path)?);
        return spec.map_err(|error| Error::input(format_args!("{}: {error}", path.display())));
    }
    if !scenario.topology.contains('\n') {
        return scenario.topology.parse().map_err(Error::input);
    }
    // The table was written out afresh, so its line numbers would mislead.
    let spec = genz_fabric::text::from_toml(&scenario.topology);
    spec.map_err(|error| Error::input(format_args!("in [topology]: {}", error.message)))
}
