//! Fabrics for Python programs: a simulation that takes turns with their threads, and one on namespaces.

use std::future::poll_fn;
use std::sync::Arc;

use genz_cli::embed;
use genz_runtime::attach::JobFabric;
use pyo3::prelude::*;

use crate::commands::{self, Flag};
use crate::group::Member;
use crate::simulation::Simulation;
use crate::{errors, waiting};

/// Calls `start` with each rank's member. It is to start a thread that calls `begin`, the program, and `end`.
#[pyfunction]
pub fn simulate(py: Python<'_>, flags: Vec<(String, Flag)>, start: Py<PyAny>) -> PyResult<()> {
    let scenario = embed::fabric(&commands::flags(flags)).map_err(errors::of_command)?;
    let simulation = Arc::new(Simulation::default());
    let shared = Arc::clone(&simulation);
    let work = move || {
        let (shared, start) = (&shared, &start);
        genz_lab::program::launch(&scenario, |member| async move {
            let Some(waiter) = shared.add() else { return Ok(()) };
            let member = Member::simulated(member, Arc::clone(&waiter), Arc::clone(shared));
            Python::attach(|py| start.call1(py, (member,)).map(drop)).inspect_err(|_| shared.end())?;
            poll_fn(|context| waiter.give_turn(context).map(Ok)).await
        })
    };
    let ended = waiting::in_background(py, work, || simulation.end());
    simulation.end();
    ended?.map_err(errors::of_command)?.into_iter().collect()
}

/// Starts a fabric on namespaces, gives `ready` the ranks' sockets, and keeps it up until `is_over()`. It forks.
#[pyfunction]
pub fn serve(flags: Vec<(String, Flag)>, ready: &Bound<'_, PyAny>, is_over: &Bound<'_, PyAny>) -> PyResult<()> {
    let scenario = embed::fabric(&commands::flags(flags)).map_err(errors::of_command)?;
    let mut fabric = JobFabric::open(&scenario).map_err(errors::of_command)?;
    ready.call1((fabric.sockets(),))?;
    let served = fabric.serve(|| is_over.call0().and_then(|answer| answer.is_truthy()).unwrap_or(true));
    served.and_then(|()| fabric.close()).map(drop).map_err(errors::of_command)
}
