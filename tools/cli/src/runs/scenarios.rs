//! The scenario that a command's argument stands for: a collective, a scenario file, a schedule or a trace.

use std::path::Path;

use genz_lab::scenario::Workload;
use genz_lab::{Kind, Scenario};
use genz_schedule::goal;
use genz_trace::Files;

use super::flags::Flags;
use crate::failure::Failure;

/// The scenario that `what` names, as the flags change it.
pub fn named<S>(what: &Path, flags: &Flags<S>) -> Result<Scenario, Failure> {
    let extension = what.extension().map(|extension| extension.to_string_lossy().to_lowercase());
    let mut scenario = match extension.as_deref() {
        Some("toml") => Scenario::load(what)?,
        Some("goal") => of_schedule(what)?,
        // A folder that has a collective's name is a trace only if it is written as a path.
        _ if Files::is_trace(what) && what.to_string_lossy().parse::<Kind>().is_err() => of_trace(what)?,
        _ => of_collective(what)?,
    };
    flags.apply(&mut scenario)?;
    if scenario.topology.is_empty() && !flags.has("topology") {
        scenario.topology = format!("star:{}", scenario.ranks.unwrap_or(1));
    }
    Ok(scenario)
}

/// With no topology, so that it runs on a star of its own size unless flags say otherwise.
fn of_file(workload: Workload, ranks: Option<u32>) -> Scenario {
    let mut scenario = Scenario::new("").with(workload);
    scenario.ranks = ranks;
    scenario
}

fn of_schedule(path: &Path) -> Result<Scenario, Failure> {
    let goal = goal::parse(genz_scenario::read_text(path)?.as_bytes());
    let ranks = goal.map_err(|error| Failure::usage(format_args!("{}: {error}", path.display())))?.schedules.len();
    let mut workload = Workload::new(Kind::default());
    workload.goal = Some(path.into());
    Ok(of_file(workload, Some(ranks as u32)))
}

/// A single file suits any number of ranks.
fn of_trace(path: &Path) -> Result<Scenario, Failure> {
    let mut workload = Workload::new(Kind::default());
    workload.trace = Some(path.into());
    Ok(of_file(workload, Some(Files::find(path)?.ranks()).filter(|&ranks| ranks > 1)))
}

/// One collective, with every setting at its default.
pub fn of_collective(name: &Path) -> Result<Scenario, Failure> {
    let mut scenario = Scenario::default().with(Workload::new(Kind::default()));
    match scenario.set("collective", &name.to_string_lossy()) {
        Ok(()) => Ok(scenario),
        Err(_) if name.exists() || name.extension().is_some() || name.to_string_lossy().contains('/') => {
            let shown = name.display();
            Err(Failure::usage(format_args!(
                "{shown} is neither a scenario (.toml) nor a schedule (.goal), nor a folder of .et files"
            )))
        }
        Err(error) => Err(Failure::usage(error.to_string().trim_start_matches("collective: "))),
    }
}
