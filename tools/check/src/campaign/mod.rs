//! The fault campaign: each seed picks a whole scenario, the simulator runs it, and checkers judge what came out.
//!
//! The checkers see only what programs and operators see: results, errors and the report.

mod checkers;
mod generate;
mod shrink;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use genz_accelerator::Defect;
use genz_lab::Scenario;
use serde::Serialize;

pub use self::generate::scenario;
pub use self::shrink::shrink;

/// A seed takes milliseconds, so one that takes this long is in a loop that virtual time does not end.
const HANG: Duration = Duration::from_secs(120);

/// A promise that a run can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// The scenario runs, without a refusal or a panic.
    Runs,
    /// Results match the plain model, and members get the same bits.
    Right,
    /// The responder count is the number of contributors, and a first phase has its quorum.
    CountsOnce,
    /// Bits do not depend on faults or on the order of arrival.
    TreeOrder,
    /// Every collective ends exactly once at each living member, within its timeout.
    Ends,
    /// Every error has a cause in the scenario, and names it.
    Blames,
    /// Members agree on whether an accelerated collective was aborted.
    OneVerdict,
    /// A member that disagrees is found out.
    Mismatch,
    /// Nobody leaves a barrier before everyone has entered.
    Barrier,
    /// A completion handler runs once if CH is set, and otherwise not.
    Handlers,
    /// Nothing is sent again unless something was lost.
    NoNeedlessRetry,
    /// No node holds anything at the end.
    NoStateLeft,
    /// One seed gives one run.
    Repeats,
}

/// A broken promise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Violation {
    /// Which.
    pub rule: Rule,
    /// How.
    pub detail: String,
}

/// How many seeds reached each path, by its name.
pub type Paths = BTreeMap<String, u64>;

/// What a range of seeds found.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Findings {
    /// Seeds that were run.
    pub seeds: u64,
    /// Ends of collectives that were judged, one for each member.
    pub ends: u64,
    /// What the seeds reached.
    pub paths: Paths,
    /// The first violation of each failing seed.
    pub failures: BTreeMap<u64, Violation>,
}

/// What one scenario showed.
#[derive(Debug, Default)]
pub struct Trial {
    /// Ends of collectives that were judged.
    pub ends: u64,
    /// The paths that it reached.
    pub paths: Vec<String>,
    /// The first broken promise.
    pub violation: Option<Violation>,
}

/// Runs one scenario and judges it.
pub fn trial(scenario: &Scenario, defect: Option<Defect>) -> Trial {
    catch_unwind(AssertUnwindSafe(|| checkers::judge(scenario, defect))).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Trial::broke(Rule::Runs, format!("it panicked: {}", message.unwrap_or("with no message")))
    })
}

/// Runs the seeds on several threads, calling `progress` after each. A seed that hangs is a failure, and ends the run.
pub fn run(
    seeds: Range<u64>,
    defect: Option<Defect>,
    threads: NonZero<usize>,
    mut progress: impl FnMut(u64, &Trial),
) -> Findings {
    let queue = Arc::new(Mutex::new(seeds));
    let (sender, news) = mpsc::channel();
    for _ in 0..threads.get() {
        let (queue, sender) = (Arc::clone(&queue), sender.clone());
        // Not scoped: a thread that hangs must not be waited for.
        std::thread::spawn(move || {
            while let Some(seed) = queue.lock().ok().and_then(|mut seeds| seeds.next()) {
                sender.send((seed, None)).ok()?;
                sender.send((seed, Some(trial(&scenario(seed), defect)))).ok()?;
            }
            Some(())
        });
    }
    drop(sender);
    let (mut findings, mut running) = (Findings::default(), BTreeMap::new());
    loop {
        match news.recv_timeout(HANG) {
            Ok((seed, None)) => drop(running.insert(seed, Instant::now())),
            Ok((seed, Some(trial))) => {
                running.remove(&seed);
                progress(seed, &trial);
                findings.add(seed, trial);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return findings,
        }
        if let Some((&seed, _)) = running.iter().find(|(_, since)| since.elapsed() >= HANG) {
            let trial = Trial::broke(Rule::Ends, format!("it was still running after {} s", HANG.as_secs()));
            progress(seed, &trial);
            findings.add(seed, trial);
            return findings;
        }
    }
}

impl Trial {
    fn broke(rule: Rule, detail: String) -> Self {
        Self { violation: Some(Violation { rule, detail }), ..Self::default() }
    }
}

impl Findings {
    fn add(&mut self, seed: u64, trial: Trial) {
        self.seeds += 1;
        self.ends += trial.ends;
        trial.paths.into_iter().for_each(|path| *self.paths.entry(path).or_default() += 1);
        self.failures.extend(trial.violation.map(|violation| (seed, violation)));
    }
}

impl std::fmt::Display for Violation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rule = serde_json::to_value(self.rule).unwrap_or_default();
        write!(f, "{}: {}", rule.as_str().unwrap_or_default(), self.detail)
    }
}
