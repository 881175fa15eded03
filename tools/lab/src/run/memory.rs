//! How much memory a run will need.

use genz_fabric::topology::Topology;
use genz_runtime::workload::JobSet;
use genz_scenario::{Driver, Error, Result};
use genz_wire::collective::Algorithm;

/// Refuses a run that cannot fit, before any of its buffers exist.
pub(crate) fn check(job_set: &JobSet, topology: &Topology, recover: bool) -> Result<()> {
    let needed = estimate(job_set, topology, recover);
    match genz_runtime::process::available_bytes().filter(|&available| needed > available) {
        None => Ok(()),
        Some(available) => {
            let [needed, available] = [needed, available].map(|bytes| bytes as f64 / f64::from(1 << 30));
            let remedy = if job_set.timing_only { "" } else { ", or simulate with --timing-only" };
            let why = format!("this run needs about {needed:.1} GiB of memory, and {available:.1} GiB is free");
            Err(Error::input(format_args!("{why}; use a smaller count or fewer ranks{remedy}")))
        }
    }
}

fn estimate(job_set: &JobSet, topology: &Topology, recover: bool) -> u64 {
    let node_bytes: u64 = if job_set.driver == Driver::Sim { 6 << 10 } else { 1 << 20 };
    let parts: usize = job_set.jobs.iter().map(|job| job_set.groups[job.group].ranks.len()).sum();
    let traces = || job_set.jobs.iter().filter_map(|job| Some(&job.trace.as_ref()?.trace));
    let parts = parts + traces().flat_map(|trace| &trace.groups).map(|group| group.ranks.len()).sum::<usize>();
    let steps: usize = traces().flat_map(|trace| &trace.programs).map(|program| program.steps.len()).sum();
    let nodes = topology.len() as u64 * node_bytes + parts as u64 * 1024 + steps as u64 * 32;
    if job_set.timing_only {
        return nodes;
    }
    let jobs = job_set.jobs.iter().map(|job| {
        let (members, problem) = (job_set.groups[job.group].ranks.len(), job.posting.problem());
        let sum = |len: &dyn Fn(u32) -> usize| (0..members as u32).map(|member| len(member) as u64).sum::<u64>();
        let inputs = sum(&|member| problem.input_len(members, member));
        let outputs = sum(&|member| problem.output_len(members, member));
        let reduction = genz_reduce::Reduction::new(problem.data_type, problem.op, problem.filter).ok();
        let carried = reduction.filter(|_| job.posting.params.reduces()).map_or(0, |reduction| {
            let lifted = inputs / reduction.input_size() as u64 * reduction.carried_size() as u64;
            let scratch = job.posting.params.algorithm != Algorithm::Accelerator
                || topology.links().len() >= topology.len()
                || job.posting.params.is_phased();
            lifted * (2 * u64::from(!reduction.is_plain()) + u64::from(scratch))
        });
        let total = job.warmup() + job.workload.iterations * job_set.rounds;
        // The model has its own inputs. After a single iteration they take the place of the ranks'.
        let copies = u64::from(job_set.verify && total > 1) + u64::from(job.workload.input.is_some());
        // Members keep a copy for each lane, and need one more to help others through a recovery.
        let is_retained = recover && job.posting.params.algorithm == Algorithm::Accelerator;
        let copies = copies + u64::from(is_retained) * (total.min(u64::from(job.depth()) + 1) + 1);
        let scratch = job.schedules.iter().filter(|_| job.workload.custom.is_some()).map(|it| it.scratch_bytes as u64);
        (inputs + outputs + carried + scratch.sum::<u64>()).saturating_mul(total.min(job.depth().into()))
            + inputs * copies
    });
    jobs.fold(nodes, u64::saturating_add)
}
