//! What `genz mpirun` says at exit: where the collective calls went, and who kept the others waiting.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, fs};

use crate::live::job::most_often_last;

/// Calls of all ranks together.
#[derive(Debug, Default)]
pub struct Summary {
    /// By function.
    offloaded: BTreeMap<String, u64>,
    /// By function and reason.
    declined: BTreeMap<(String, String), u64>,
    /// How many collectives each rank was the last to enter.
    last_counts: Vec<u64>,
}

impl Summary {
    /// Adds up the files that the ranks left as they exited.
    pub fn read(folder: &Path, last_counts: Vec<u64>) -> Self {
        let mut summary = Self { last_counts, ..Self::default() };
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "calls")) {
            fs::read_to_string(path).unwrap_or_default().lines().for_each(|line| _ = summary.add(line));
        }
        summary
    }

    /// A line has the function, the reason if it was not offloaded, and a count.
    fn add(&mut self, line: &str) -> Option<()> {
        let mut fields = line.split('\t');
        let (function, reason, calls) =
            (fields.next()?.to_owned(), fields.next()?, fields.next()?.parse::<u64>().ok()?);
        let total = match reason {
            "" => self.offloaded.entry(function).or_default(),
            reason => self.declined.entry((function, reason.to_owned())).or_default(),
        };
        *total = total.saturating_add(calls);
        Some(())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (offloaded, declined): (u64, u64) = (self.offloaded.values().sum(), self.declined.values().sum());
        if offloaded + declined == 0 {
            return writeln!(
                f,
                "no collective calls were counted. Ranks that are killed leave no count, and the shim does not see \
                 programs that are linked statically or started without LD_PRELOAD"
            );
        }
        writeln!(f, "{offloaded} calls offloaded and {declined} not, over all ranks")?;
        for (function, calls) in &self.offloaded {
            writeln!(f, "  {function:<26}{calls:>10}  offloaded")?;
        }
        for ((function, reason), calls) in &self.declined {
            writeln!(f, "  {function:<26}{calls:>10}  not offloaded: {reason}")?;
        }
        f.write_str(&most_often_last(&self.last_counts, "offloaded collectives").unwrap_or_default())
    }
}
