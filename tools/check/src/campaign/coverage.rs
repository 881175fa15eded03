//! The paths that runs have reached, by name, which show that they test what they claim to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::path::Path;

use genz_capture::AtomicFile;
use genz_lab::report::{Recovery, Visit};
use genz_lab::scenario::Fault;
use genz_lab::{Algorithm, Error, Result};
use serde::{Deserialize, Serialize};

use super::observation::{Observation, ObservedCollective};
use super::traffic::PacketPath;

const VERSION: u32 = 1;

/// How many runs have reached each path. As JSON it is a coverage file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    version: u32,
    /// The runs that it counts.
    pub runs: u64,
    /// By the path's name.
    pub paths: BTreeMap<String, u64>,
}

impl Default for Coverage {
    fn default() -> Self {
        Self::new(0, BTreeMap::new())
    }
}

impl Coverage {
    /// That of one run, which reached these paths.
    pub fn of_run(paths: BTreeSet<String>) -> Self {
        Self::new(1, paths.into_iter().map(|path| (path, 1)).collect())
    }

    /// Every path that packets can show, in the order of their topics. A name's first word is its topic.
    pub fn goals() -> impl Iterator<Item = String> {
        PacketPath::all().into_iter().map(|path| path.to_string())
    }

    /// Adds the runs of another.
    pub fn merge(&mut self, other: &Self) {
        self.runs = self.runs.saturating_add(other.runs);
        for (path, &runs) in &other.paths {
            let count = self.paths.entry(path.clone()).or_default();
            *count = count.saturating_add(runs);
        }
    }

    /// Reads a coverage file. An empty one has no runs.
    pub fn load(path: &Path) -> Result<Self> {
        let (text, shown) = (genz_scenario::read_text(path)?, path.display());
        match serde_json::from_str::<Self>(&text) {
            _ if text.is_empty() => Ok(Self::default()),
            Ok(coverage) if coverage.version == VERSION => Ok(coverage),
            Ok(Self { version, .. }) => Err(Error::input(format_args!(
                "{shown} is of version {version}, and this program reads version {VERSION}"
            ))),
            Err(error) => Err(Error::input(format_args!("{shown} is not a coverage file: {error}"))),
        }
    }

    /// Adds it to a coverage file, which need not exist. Several processes may do so at once.
    pub fn add_to(&self, path: &Path) -> Result<()> {
        let unwritable = |error| Error::input(format_args!("cannot write {}: {error}", path.display()));
        // The file is replaced whole, so the lock is on its folder. Some network file systems have no such locks.
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let folder = File::open(folder).map_err(unwritable)?;
        let _ = folder.lock();
        let mut total = if path.is_file() { Self::load(path)? } else { Self::default() };
        total.merge(self);
        AtomicFile::write(path, format!("{:#}\n", serde_json::json!(total))).map_err(unwritable)
    }

    pub(super) fn new(runs: u64, paths: BTreeMap<String, u64>) -> Self {
        Self { version: VERSION, runs, paths }
    }
}

pub(super) fn paths(run: &Observation) -> BTreeSet<String> {
    let mut paths = run.traffic.paths();
    let mut reached = |holds: bool, path: &dyn Display| paths.extend(holds.then(|| path.to_string()));
    run.report.counters.iter().for_each(|(name, &count)| reached(count > 0, &format_args!("counted {name}")));
    reached(run.report.retransmissions > 0, &"counted retransmissions");
    reached(run.report.polls > 0, &"counted polls");
    let recoveries = &run.report.recoveries;
    for Recovery { cause, failed_ns, .. } in recoveries {
        let is_silent = |fault: &Fault| fault.link.as_ref() == Some(cause) && fault.loss == 1.0;
        let what = match cause.as_bytes() {
            _ if run.scenario.faults.iter().any(is_silent) => "a silent link",
            name if name.contains(&b'-') => "a link",
            [b'a', ..] => "an accelerator",
            _ => "a switch",
        };
        reached(true, &format_args!("recovery from {what}"));
        let is_under_way = |other: &Recovery| (other.failed_ns + 1..other.resumed_ns).contains(failed_ns);
        reached(recoveries.iter().any(is_under_way), &"recovery from a failure during another");
    }
    reached(run.report.links.iter().any(|link| link.stalled_ns > 0), &"setup a port that waits for credit");
    reached(run.scenario.topology.starts_with("rail"), &"setup rails");
    reached(run.report.workloads.iter().any(|workload| workload.trees > 1), &"setup several trees");
    reached(run.scenario.workloads.iter().any(|workload| workload.counts.is_some()), &"setup uneven counts");
    reached(run.report.ranks.len() > 100, &"setup over 100 ranks");
    for (&(index, _), collective) in &run.collectives {
        let ObservedCollective { workload, params, partials, members, .. } = collective;
        let (report, succeeded) = (&run.report.workloads[index], collective.successes().next().is_some());
        let by = if run.is_accelerated(index) { "accelerators" } else { "hosts" };
        reached(succeeded, &format_args!("collective {} by {by}", params.kind));
        reached(succeeded, &format_args!("algorithm {}", report.path));
        reached(succeeded && workload.algorithm == Algorithm::Best, &"algorithm best");
        reached(succeeded, &format_args!("skew {} by {by}", params.skew));
        let as_asked = run.is_accelerated(index) && report.fallback.is_none();
        reached(succeeded && as_asked, &format_args!("transfer {}", params.transfer));
        let is_interrupted = |visit: &Visit| {
            let stay = visit.entered_ns..visit.done_ns;
            visit.workload as usize == index && recoveries.iter().any(|recovery| stay.contains(&recovery.resumed_ns))
        };
        let has_recovered = succeeded && run.report.timeline.iter().any(is_interrupted);
        reached(has_recovered, &format_args!("recovery of {} by {by}", params.kind));
        reached(has_recovered, &format_args!("recovery of skew {} by {by}", params.skew));
        reached(report.fallback.is_some(), &"setup a fallback or a shortfall");
        reached(workload.outstanding > 1 && workload.iterations > 1, &"setup several outstanding");
        reached(workload.group != run.scenario.workloads[0].group, &"setup several groups");
        reached(!partials.is_empty() && partials.len() < members.len(), &"skew partial result without the late");
        reached(succeeded && workload.regroup && run.has_errors(index), &"end success after regrouping");
        reached(!workload.aborts.is_empty() && !run.has_errors(usize::MAX), &"end abort too late");
        for (_, reason) in collective.abort_reasons() {
            let all = if reason.all && reason.is_abort() { " for all" } else { "" };
            reached(true, &format_args!("end {}{all} by {by}", reason.cause.code));
            reached(succeeded, &"end result for some, error for others");
        }
    }
    paths
}
