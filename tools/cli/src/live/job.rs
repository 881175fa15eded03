//! What `genz mpirun` and `genz launch` share: their flags, and what they say at the end.

use std::io::{self, Write};
use std::path::PathBuf;

use genz_fabric::driver::Stats;
use genz_lab::scenario::Driver;
use genz_lab::{Algorithm, Scenario, Span};
use genz_runtime::attach::JobFabric;
use genz_trace::Files;

use super::recording;
use crate::failure::{Failure, Status};
use crate::runs::flags::{FabricFlags, Link};

/// The flags of a fabric that exists for one job.
#[derive(clap::Args)]
pub struct JobArgs {
    /// The kind of link
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    link: Link,
    /// What carries out collectives. Those that it does not offer go to the accelerators
    #[arg(long, default_value = "accelerator")]
    pub algorithm: Algorithm,
    /// Also write the program's communication, and the computation between, as a trace for `genz sim`
    #[arg(long, value_name = "FOLDER")]
    pub record: Option<PathBuf>,
    #[command(flatten)]
    fabric: FabricFlags,
}

impl JobArgs {
    /// Unless the flags give a topology, a star of `processes`, of `--ranks` or of the cores.
    pub fn scenario(&self, processes: Option<u32>) -> Result<Scenario, Failure> {
        let mut scenario = Scenario::default();
        scenario.driver = self.link.into();
        self.fabric.apply(&mut scenario)?;
        if !self.fabric.has("topology") {
            let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
            scenario.topology = format!("star:{}", processes.or(scenario.ranks).unwrap_or_else(cores));
        }
        Ok(scenario)
    }

    /// Refuses a folder that cannot take the recording, before the job has run for nothing.
    pub fn prepare(&self) -> Result<(), Failure> {
        Ok(self.record.as_deref().map_or(Ok(()), Files::prepare)?)
    }

    /// Saves the recording under `name`, and says how the job went, after the command's own `summary`.
    pub fn conclude(
        &self,
        fabric: &JobFabric,
        stats: &Stats,
        name: &str,
        summary: &str,
        failures: &[String],
    ) -> Result<Status, Failure> {
        let recorded = match &self.record {
            Some(folder) if failures.is_empty() => recording::save(fabric.folder(), folder, name),
            Some(_) => Ok("genz: a job that fails is not recorded\n".into()),
            None => {
                Ok("genz: times here describe this machine; for a fabric's, use --record and then `genz sim`\n".into())
            }
        };
        let carried = format!("links carried {} packets, on {}", stats.total().packets, Driver::from(self.link));
        let recoveries = fabric.recoveries().into_iter().map(|recovery| format!("recovered: {recovery}"));
        let lines = [carried].into_iter().chain(recoveries).chain(failures.iter().cloned());
        // Standard output is the program's.
        let _ = write!(io::stderr(), "{summary}{}", String::from_iter(lines.map(|line| format!("genz: {line}\n"))));
        let _ = write!(io::stderr(), "{}", recorded?);
        Ok(Status::of(failures.is_empty()))
    }
}

pub fn parse_timeout(text: &str) -> Result<Span, String> {
    let span = genz_fabric::units::parse_span(text).map_err(|error| error.to_string())?;
    if span == Span::ZERO { Err("--timeout must be above zero".into()) } else { Ok(span) }
}

/// A line on who kept the others waiting, from how many of `what` each rank was the last to enter.
pub fn most_often_last(last_counts: &[u64], what: &str) -> Option<String> {
    let (rank, count) = last_counts.iter().enumerate().rev().max_by_key(|&(_, count)| count)?;
    let all: u64 = last_counts.iter().sum();
    (all > 0).then(|| format!("rank {rank} was most often last: in {count} of {all} {what}\n"))
}
