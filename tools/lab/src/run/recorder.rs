//! Keeps a run's [`History`], if it is to be drawn.

use std::collections::BTreeSet;
use std::ops::Range;

use genz_fabric::driver::{Driver, Result};
use genz_fabric::{Node, Time};
use genz_runtime::CheckedScenario;
use genz_runtime::workload::log::{Record, Status};

use crate::history::{History, Loads, Stretch};

/// About how many visits are kept, and how many stretches. A rank has no more of each in one workload than a picture
/// has pixels.
const ENTRIES: u64 = 1 << 19;
const MOST_A_RANK: u64 = 1024;
const FEWEST_A_RANK: u64 = 8;

pub(super) struct Recorder<'a> {
    checked: &'a CheckedScenario<'a>,
    /// How many visits, and how many stretches, a rank may have in one workload.
    pub entries_a_rank: u64,
    failed_jobs: BTreeSet<u32>,
    history: History,
}

impl<'a> Recorder<'a> {
    pub fn new(checked: &'a CheckedScenario) -> Self {
        let rows = u64::from(checked.job_set.ranks) * checked.job_set.jobs.len() as u64;
        let entries_a_rank = (ENTRIES / rows.max(1)).clamp(FEWEST_A_RANK, MOST_A_RANK);
        Self { checked, entries_a_rank, failed_jobs: BTreeSet::new(), history: History::default() }
    }

    /// Marks where a generation begins, and where the one before it has `ended`.
    pub fn turn<N: Node>(
        &mut self,
        origin: Time,
        ended: Option<Range<usize>>,
        driver: &mut impl Driver<N>,
    ) -> Result<()> {
        self.history.generations.extend(ended);
        let levels = driver.take_levels()?;
        self.history.levels.extend(levels.into_iter().map(|(at, levels)| ((at - origin).as_ns(), levels)));
        Ok(())
    }

    pub fn record(&mut self, origin: Time, rank: u32, record: &Record) {
        let job = &self.checked.job_set.jobs[record.job as usize];
        let [entered_ns, done_ns] = [record.entered, record.done].map(|at| (at - origin).as_ns());
        if record.status != Status::Ok && self.failed_jobs.insert(record.job) {
            self.history.failures.push((done_ns, format!("{} {}", job.workload.name, record.status)));
        }
        let iterations = job.workload.iterations.saturating_mul(self.checked.job_set.rounds);
        if job.trace.is_some() {
            if record.iteration + 1 < iterations || record.status != Status::Ok {
                self.add(record.job, rank, Stretch::undivided(entered_ns, done_ns));
            }
        } else if iterations > self.entries_a_rank {
            let hidden_until = done_ns.min(entered_ns + job.stretch(rank, job.workload.overlap).as_ns());
            let computing = Stretch::computing(entered_ns.saturating_sub(record.computed.as_ns()), hidden_until);
            self.add(record.job, rank, computing.join(Stretch::exposed(hidden_until, done_ns)));
        }
    }

    pub fn add(&mut self, job: u32, rank: u32, stretch: Stretch) {
        self.history.stretches.entry((job, rank)).or_default().push(stretch, self.entries_a_rank as usize);
    }

    /// Failures that were due after the run had `lasted_ns` are left out.
    pub fn finish(mut self, lasted_ns: u64, loads: Vec<Loads>) -> History {
        let failures = self.checked.faults.failures(&self.checked.topology);
        let timed = failures.map(|(at, name)| (at.as_ns(), format!("{name} fails")));
        self.history.failures.extend(timed.filter(|&(at_ns, _)| at_ns <= lasted_ns));
        self.history.failures.sort();
        History { loads, ..self.history }
    }
}
