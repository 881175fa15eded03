//! How much memory a run will need, and how much there is.

use std::fs::read_to_string;

use genz_fabric::topology::Topology;

use crate::scenario::Driver;
use crate::workload::{Script, problem};
use crate::{Algorithm, Error, Result};

/// Refuses a run that cannot fit, before any of its buffers exist.
pub(crate) fn check(script: &Script, topology: &Topology) -> Result<()> {
    let needed = estimate(script, topology);
    match available().filter(|&available| needed > available) {
        None => Ok(()),
        Some(available) => {
            let [needed, available] = [needed, available].map(|bytes| bytes as f64 / f64::from(1 << 30));
            let remedy = if script.timing_only { "" } else { ", or simulate with --timing-only" };
            let why = format!("this run needs about {needed:.1} GiB of memory, and {available:.1} GiB is free");
            Err(Error::input(format_args!("{why}; use a smaller count or fewer ranks{remedy}")))
        }
    }
}

/// The most memory that this process has held, less the program's own pages, which all nodes share.
pub(crate) fn peak_bytes() -> Option<u64> {
    let status = |key| kibibytes("/proc/self/status", key);
    Some(status("VmHWM:")?.saturating_sub(status("RssFile:")?))
}

fn estimate(script: &Script, topology: &Topology) -> u64 {
    let node_bytes: u64 = if script.driver == Driver::Sim { 6 << 10 } else { 1 << 20 };
    let parts: usize = script.jobs.iter().map(|job| script.groups[job.group].ranks.len()).sum();
    let nodes = topology.len() as u64 * node_bytes + parts as u64 * 1024;
    if script.timing_only {
        return nodes;
    }
    let jobs = script.jobs.iter().map(|job| {
        let (members, problem) = (script.groups[job.group].ranks.len(), problem(&job.params));
        let sum = |len: &dyn Fn(u32) -> usize| (0..members as u32).map(|place| len(place) as u64).sum::<u64>();
        let inputs = sum(&|place| problem.input_len(members, place));
        let outputs = sum(&|place| problem.output_len(members, place));
        let reduction = genz_reduce::Reduction::new(problem.data_type, problem.op, problem.filter).ok();
        let carried = reduction.filter(|_| job.params.reduces()).map_or(0, |reduction| {
            let lifted = inputs / reduction.input_size() as u64 * reduction.carried_size() as u64;
            let scratch = job.params.algorithm != Algorithm::Accelerator || job.params.is_phased();
            lifted * (2 * u64::from(!reduction.is_plain()) + u64::from(scratch))
        });
        let total = job.warmup() + job.workload.iterations * script.rounds;
        // The model has its own inputs. After a single iteration they take the place of the ranks'.
        let copies = u64::from(script.verify && total > 1) + u64::from(job.workload.input.is_some());
        (inputs + outputs + carried).saturating_mul(total.min(job.depth().into())) + inputs * copies
    });
    jobs.fold(nodes, u64::saturating_add)
}

/// What the system could give, or what this process's control group may take if that is less.
fn available() -> Option<u64> {
    let system = kibibytes("/proc/meminfo", "MemAvailable:")? + kibibytes("/proc/meminfo", "SwapFree:").unwrap_or(0);
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = std::path::Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
    let limit = |group: &std::path::Path| read_to_string(format!("/sys/fs/cgroup/{}/memory.max", group.display())).ok();
    Some(own.ancestors().filter_map(|group| limit(group)?.trim().parse().ok()).fold(system, u64::min))
}

fn kibibytes(file: &str, key: &str) -> Option<u64> {
    let text = read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    value.split_whitespace().next()?.parse::<u64>().ok().map(|kibibytes| kibibytes << 10)
}
