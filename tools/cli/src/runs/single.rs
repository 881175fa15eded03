//! `genz run` and `genz sim`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use genz_check::campaign::{Coverage, Traffic};
use genz_fabric::driver::Progress;
use genz_fabric::{Span, Time};
use genz_lab::cosim::Cosim;
use genz_lab::scenario::Driver;
use genz_lab::{Scenario, report};
use genz_runtime::{RunOptions, setup};
use indicatif::{ProgressBar, ProgressFinish};

use super::flags::RunFlags;
use super::{logs, scenarios, show};
use crate::analysis::{PictureFlags, pictures};
use crate::checks::coverage;
use crate::failure::{Failure, Status};
use crate::output::{note, plain, print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// A collective, a scenario (.toml), a schedule (.goal) or a trace (a folder of .et files). The collectives are
    /// barrier, broadcast, scatter, gather, all-gather, reduce, all-reduce, map-reduce, all-map-reduce, reduce-scatter and all-to-all
    pub what: PathBuf,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// Print the scenario file that these arguments stand for, and run nothing
    #[arg(long, conflicts_with = "json")]
    print_scenario: bool,
    /// Log to standard error, stamped with the fabric's time: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "off")]
    log: tracing::level_filters::LevelFilter,
    /// In the simulator, have a shell command play an accelerator or a member, in lockstep. Repeatable
    #[arg(long, value_name = "NODE=COMMAND")]
    cosim: Vec<Cosim>,
    /// In the simulator, add the paths that packets reach to this file, for `genz coverage`
    #[arg(long, value_name = "FILE")]
    coverage: Option<PathBuf>,
    #[command(flatten)]
    flags: RunFlags,
    #[command(flatten)]
    pictures: PictureFlags,
}

pub fn run(driver: Driver, args: &Args) -> Result<Status, Failure> {
    let scenario = args.scenario(driver)?;
    if args.print_scenario {
        return print(|out| out.write_all(scenario.to_toml().as_bytes())).map(|()| Status::Success);
    }
    logs::start(args.log);
    let signal = Arc::new(AtomicUsize::new(0));
    let options = RunOptions { signal: Some(Arc::clone(&signal)), progress: progress(), ..RunOptions::default() };
    let report = args.execute(&scenario, options)?;
    let ending = print_report(&report, args.json);
    args.draw(&scenario, &report)?;
    end_by(&signal);
    ending
}

impl Args {
    pub fn scenario(&self, driver: Driver) -> Result<Scenario, Failure> {
        let mut scenario = scenarios::named(&self.what, &self.flags)?;
        scenario.driver = driver;
        Ok(scenario)
    }

    /// Runs the scenario, unless its pictures could not be written.
    pub fn execute<'a>(&'a self, scenario: &Scenario, options: RunOptions<'a>) -> Result<report::Report, Failure> {
        self.pictures.spare(&self.what, "input")?;
        scenario.capture.iter().try_for_each(|capture| self.pictures.spare(capture, "capture"))?;
        self.pictures.check()?;
        if self.coverage.is_some() && scenario.driver != Driver::Sim {
            return Err(Failure::usage("--coverage needs the simulator; use `genz sim`"));
        }
        coverage::prepare(self.coverage.as_deref())?;
        let traffic = Traffic::default();
        let tap = self.coverage.is_some().then(|| traffic.tap(&self.cosim));
        let draws = options.draws || self.pictures.wanted();
        let report = genz_lab::run_with(scenario, RunOptions { cosims: &self.cosim, tap, draws, ..options })?;
        self.coverage.iter().try_for_each(|file| Coverage::of_run(traffic.paths()).add_to(file))?;
        Ok(report)
    }

    /// Writes the pictures that were asked for.
    pub fn draw(&self, scenario: &Scenario, report: &report::Report) -> Result<(), Failure> {
        if !self.pictures.wanted() {
            return Ok(());
        }
        let topology = setup::topology(scenario)?;
        self.pictures.write(|| pictures::of_runs(&topology, &[(&self.what.to_string_lossy(), report)]))
    }
}

/// On a terminal, a line that shows how far a long run has come, until it is dropped.
fn progress() -> Option<Progress> {
    let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    let (began, next_ms) = (Instant::now(), AtomicU64::new(2_000));
    (!bar.is_hidden()).then_some(Arc::new(move |now: Time| {
        let ms = began.elapsed().as_millis() as u64;
        if ms >= next_ms.load(Ordering::Relaxed) {
            next_ms.store(ms + 200, Ordering::Relaxed);
            let reached = Span::from_ns(now.as_ns());
            bar.set_message(format!("running for {} s; the fabric's clock is at {reached}", ms / 1000));
            bar.tick();
        }
    }))
}

/// Ends the process by the signal that was caught, if one was, so that a shell's loop ends too.
pub fn end_by(signal: &AtomicUsize) {
    if let signal @ 1.. = signal.load(Ordering::Relaxed) {
        let _ = signal_hook::low_level::emulate_default_handler(signal as i32);
    }
}

/// Prints a report, and gives how its run ended.
pub fn print_report(report: &report::Report, json: bool) -> Result<Status, Failure> {
    let printed = if json { print_json(report) } else { print(|out| show::report(out, report)) };
    report.cut_short.iter().for_each(|why| note(format_args!("error: {}", plain(why))));
    Status::of(report.status == report::Status::Ok).after(printed)
}
