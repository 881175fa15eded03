//! The fault campaign: each seed picks a whole scenario, the simulator runs it, and checkers judge what came out.
//!
//! The checkers see only what programs and operators see: results, errors, plans and the report.

mod blame;
mod checkers;
mod coverage;
mod damage;
mod generate;
mod models;
mod observation;
mod paths;
mod rule;
mod shrink;
mod subject;
mod traffic;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use genz_accelerator::Defect;
use serde::Serialize;

pub use self::checkers::{CheckResult, check};
pub use self::coverage::Coverage;
pub use self::generate::scenario;
pub use self::models::{compare_models, flow_scenario};
pub use self::rule::{Rule, Violation};
pub use self::shrink::shrink;
pub use self::subject::Subject;
pub use self::traffic::Traffic;

/// A seed takes milliseconds, so one that takes this long is in a loop that virtual time does not end.
const HANG: Duration = Duration::from_secs(120);

/// What a range of seeds found.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Findings {
    /// Seeds that were run.
    pub seeds: u64,
    /// Ends of collectives that were judged, one for each member.
    pub ends: u64,
    /// How many seeds reached each path, by its name.
    pub paths: BTreeMap<String, u64>,
    /// The first violation of each failing seed.
    pub failures: BTreeMap<u64, Violation>,
}

/// Runs the seeds on several threads, calling `progress` after each. A seed that hangs is a failure, and ends the run.
///
/// A co-simulated node may take as long as it likes.
pub fn run(
    seeds: Range<u64>,
    subject: &Subject,
    threads: NonZero<usize>,
    mut progress: impl FnMut(u64, &CheckResult),
) -> Findings {
    let queue = Arc::new(Mutex::new(seeds));
    let (sender, receiver) = mpsc::channel();
    for _ in 0..threads.get() {
        let (queue, sender, subject) = (Arc::clone(&queue), sender.clone(), subject.clone());
        // Not scoped: a thread that hangs must not be waited for.
        std::thread::spawn(move || {
            while let Some(seed) = queue.lock().ok().and_then(|mut seeds| seeds.next()) {
                sender.send((seed, None)).ok()?;
                sender.send((seed, Some(check_seed(seed, &subject)))).ok()?;
            }
            Some(())
        });
    }
    drop(sender);
    let (mut findings, mut running) = (Findings::default(), BTreeMap::new());
    loop {
        match receiver.recv_timeout(HANG) {
            Ok((seed, None)) => drop(running.insert(seed, Instant::now())),
            Ok((seed, Some(result))) => {
                running.remove(&seed);
                progress(seed, &result);
                findings.add(seed, result);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return findings,
        }
        if let Some((&seed, _)) = running.iter().find(|(_, since)| since.elapsed() >= HANG && subject.cosims.is_empty())
        {
            let detail = format!("it was still running after {} s", HANG.as_secs());
            let result = CheckResult::from(Violation { rule: Rule::Ends, detail });
            progress(seed, &result);
            findings.add(seed, result);
            return findings;
        }
    }
}

fn check_seed(seed: u64, subject: &Subject) -> CheckResult {
    match subject.scenario(seed) {
        Ok(scenario) => check(&scenario, subject),
        Err(error) => Violation::from(error).into(),
    }
}

impl Findings {
    /// The paths, in the form that adds up over runs.
    pub fn coverage(&self) -> Coverage {
        Coverage::new(self.seeds, self.paths.clone())
    }

    fn add(&mut self, seed: u64, result: CheckResult) {
        self.seeds += 1;
        self.ends += result.ends;
        result.paths.into_iter().for_each(|path| *self.paths.entry(path).or_default() += 1);
        self.failures.extend(result.violation.map(|violation| (seed, violation)));
    }
}
