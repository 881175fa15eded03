//! Starts a checked scenario's fabric in its driver.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use genz_capture::AtomicFile;
use genz_fabric::driver::Config;
use genz_fabric::limits;
use genz_runtime::ip::Ip;
use genz_runtime::node::NodeRuntime;
use genz_runtime::workload::WorkloadDriver;
use genz_runtime::{CheckedScenario, RunOptions, cosim, process, setup};
use genz_scenario::{Error, Result};
use genz_sim::Sim;

use super::builder::ReportBuilder;
use super::memory;
use super::steps::ScenarioRun;
use crate::Report;

/// Runs a scenario whose algorithms are settled.
pub(super) fn run(
    mut checked: CheckedScenario,
    RunOptions { defect, observer, partition, signal, horizon, progress, cosims, tap, draws }: RunOptions,
) -> Result<Report> {
    let scenario = checked.scenario;
    if partition.is_some() && checked.generations().len() > 1 {
        return Err(Error::input("`regroup` needs one manager for the whole fabric: use `genz run` or `genz sim`"));
    }
    let partition = partition.map(|partition| partition.options(scenario, &checked.topology)).transpose()?;
    prepare(&mut checked, partition.is_some(), observer.is_some())?;
    checked.has_strangers |= !cosims.is_empty();
    let mut locksteps = cosim::start_all(&checked, cosims)?;
    let played = Vec::from_iter(locksteps.keys().copied());

    let CheckedScenario { topology, nodes, job_set, flows, .. } = &checked;
    let ranks: BTreeMap<_, _> = nodes.iter().copied().zip(0..).collect();
    let make = |node| {
        let host = WorkloadDriver::new(Arc::clone(job_set), ranks.get(&node).copied().unwrap_or(0));
        let runtime = match locksteps.remove(&node) {
            Some(lockstep) => NodeRuntime::cosim(lockstep, topology, node, host),
            None => NodeRuntime::new(scenario, topology, node, host)
                .with_accelerator(|| setup::accelerator(scenario, defect))
                .with_ip(Ip::flows(topology, node, flows)),
        };
        match tap.as_ref().filter(|tap| tap.is_on(topology.name(node))) {
            Some(tap) => runtime.tapped(Arc::clone(&tap.watch)),
            None => runtime,
        }
    };
    let report = ReportBuilder::new(&checked, observer.map(|observer| observer as _), draws);
    if scenario.driver == genz_scenario::Driver::Sim {
        // Without a failure or a regrouping, no time depends on when the runner hears of something.
        let looks_ahead = checked.generations().len() == 1 && flows.is_empty();
        let driver = Sim::new(Arc::clone(topology), Config { looks_ahead, ..setup::driver_config(scenario) }, make)?;
        let mut run = ScenarioRun::new(&checked, driver, &ranks, report)?;
        (run.runner.horizon, run.runner.driver.progress, run.runner.progress) = (horizon, progress.clone(), progress);
        run.played = played;
        run.run(partition.as_ref())
    } else {
        let options = partition.clone().unwrap_or_else(|| setup::linux_options(scenario));
        let driver = setup::linux(scenario, topology, options, make)?;
        signal.iter().try_for_each(process::catch_signals).map_err(Error::run)?;
        let mut run = ScenarioRun::new(&checked, driver, &ranks, report)?;
        (run.runner.progress, run.signal) = (progress, signal.unwrap_or_default());
        run.run(partition.as_ref())
    }
}

/// Makes sure of the processes, the memory, the inputs and the places for outputs.
fn prepare(checked: &mut CheckedScenario, is_partitioned: bool, report_all: bool) -> Result<()> {
    let CheckedScenario { scenario, topology, job_set, .. } = checked;
    if let Some(&node) = topology.nodes().iter().find(|&&node| topology.is_external(node) && !is_partitioned) {
        let name = topology.name(node);
        return Err(Error::input(format_args!("{name} is external, so nothing here plays it; see `genz node`")));
    }
    if scenario.driver != genz_scenario::Driver::Sim {
        let within = limits::PROCESSES.check((topology.endpoints().len() + topology.switches().len()) as u64);
        within.map_err(|error| Error::input(format_args!("{error}; use `genz sim`")))?;
    }
    memory::check(job_set, topology, scenario.recover)?;
    let job_set = Arc::get_mut(job_set).expect("no node has the jobs yet");
    job_set.report_all = report_all;
    job_set.read_inputs(None)?;
    let unwritable = |path: &Path, error| Error::input(format_args!("cannot write {}: {error}", path.display()));
    for folder in (0..job_set.jobs.len()).filter_map(|job| job_set.output_folder(job)) {
        let tried = std::fs::create_dir_all(&folder).and_then(|()| AtomicFile::create(folder.join("0.bin")));
        tried.map_err(|error| unwritable(&folder, error))?;
    }
    // Opening a pipe only to close it would end its reader.
    if let Some(path) = scenario.capture.as_ref().filter(|path| !path.exists() || path.is_file() || path.is_dir()) {
        AtomicFile::create(path).map_err(|error| unwritable(path, error))?;
    }
    Ok(())
}
