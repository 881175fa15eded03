//! `genz coverage`, and the file that `--coverage` adds to.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use genz_check::campaign::Coverage;

use crate::failure::{Failure, Status};
use crate::output::{counted, print, print_json};

/// Show what the runs in coverage files have reached, and what they have not
#[derive(clap::Args)]
#[command(after_help = "Examples:
  genz sim all-reduce --loss 2% --coverage coverage.json
  genz campaign --seeds 100 --coverage coverage.json
  genz coverage coverage.json")]
pub struct Args {
    /// Files that --coverage wrote. Several are added up
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Name every path that is missing, however many
    #[arg(long, conflicts_with = "json")]
    all: bool,
    /// Print one JSON object, which is a coverage file with a list of what is missing
    #[arg(long)]
    json: bool,
}

/// How many of a topic's missing paths are named.
const NAMED: usize = 12;

impl Args {
    pub fn run(&self) -> Result<Status, Failure> {
        let mut total = Coverage::default();
        for file in &self.files {
            total.merge(&Coverage::load(file)?);
        }
        let printed = if self.json {
            let mut json = serde_json::to_value(&total).map_err(Failure::run)?;
            json["missing"] = Coverage::goals().filter(|goal| !total.paths.contains_key(goal)).collect();
            print_json(&json)
        } else {
            print(|out| summarise(out, &total, if self.all { usize::MAX } else { NAMED }))
        };
        printed.map(|()| Status::Success)
    }
}

/// Makes sure that a run's coverage can be added to this file, before any work is spent.
pub fn prepare(file: Option<&Path>) -> Result<(), Failure> {
    Ok(file.into_iter().try_for_each(|file| Coverage::default().add_to(file))?)
}

fn summarise(out: &mut dyn Write, coverage: &Coverage, named: usize) -> io::Result<()> {
    writeln!(out, "Paths that the packets of {} have reached:", counted(coverage.runs, "run"))?;
    let goals = Vec::from_iter(Coverage::goals());
    let goals = Vec::from_iter(goals.iter().filter_map(|goal| Some((goal.split_once(' ')?, goal))));
    for topic in goals.chunk_by(|((one, _), _), ((next, _), _)| one == next) {
        let missing = topic.iter().filter(|(_, goal)| !coverage.paths.contains_key(*goal));
        let missing = Vec::from_iter(missing.map(|((_, name), _)| *name));
        let ((name, _), _) = topic[0];
        write!(out, "  {name:<9} {:>3} of {}", topic.len() - missing.len(), topic.len())?;
        match missing.len() {
            0 => writeln!(out)?,
            count if count <= named => writeln!(out, "; missing: {}", missing.join(", "))?,
            count => writeln!(out, "; missing: {} and {} more", missing[..named].join(", "), count - named)?,
        }
    }
    Ok(())
}
