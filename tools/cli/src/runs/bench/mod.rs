//! `genz bench`: runs one collective or one job over a sweep of settings, and reports it as nccl-tests does.

mod curves;
mod row;
mod sweep;
mod table;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use genz_fabric::driver::Progress;
use genz_lab::Error;
use genz_lab::algorithm::CustomAlgorithm;
use genz_lab::scenario::Driver;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::row::{Row, Sample};
use self::sweep::{Axes, OfBench, Sweep};
use super::flags::Flags;
use crate::analysis::{PictureFlags, Pictures, pictures};
use crate::failure::{Failure, Status, cannot_write};
use crate::output::{counted, create, print};

const AFTER_HELP: &str = "\
Each row is one setting, over all its seeds. `time` is the mean for one collective. `median` is the median of the \
seeds' medians, and `p99` the 99th percentile of their 99th percentiles. `busiest` is the bytes that one collective \
put on the busiest link, in one direction. --iterations is 1 in the simulator and 20 on namespaces, unless given.

Examples:
  genz bench all-reduce --topology star:16 --algorithm accelerator,ring
  genz bench broadcast --algorithm all --sizes 1K..4M --factor 4 --report broadcast.html
  genz bench all-reduce --sizes 1M --algorithm ring --skew wait,two-phase --lateness none,100us,1ms
  genz bench all-reduce --sizes 64K --vary loss=0,0.001,0.01 --seeds 20 --json
  genz bench step --model flow --algorithm accelerator,best --vary slow=none,1%=1.2
  genz bench all-reduce --driver veth --sizes 8,64K,1M
  genz bench all-reduce --topology clos:8x8x4,torus:8x8 --shard $SLURM_ARRAY_TASK_ID/8 --csv";

/// Sweep sizes, algorithms, topologies, lateness and skew modes, in the columns of nccl-tests
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// What to run: a collective such as all-reduce, a trace (a folder of .et files), or a schedule (.goal)
    what: PathBuf,
    /// What runs it: sim, veth or tap
    #[arg(long, alias = "link", default_value = "sim", value_parser = parse_driver)]
    pub driver: Driver,
    /// Simulations to run at once. Runs on namespaces always go one at a time [default: one for each core]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Print one JSON object in place of the table
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Write CSV to this file, or print it in place of the table
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    pictures: PictureFlags,
    #[command(flatten)]
    axes: Axes,
    #[command(flatten)]
    settings: Flags<OfBench>,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let prints_csv = args.csv.is_some() && args.csv_path().is_none();
    let mut show =
        |text: &str| if args.json || prints_csv { Ok(()) } else { print(|out| out.write_all(text.as_bytes())) };
    let swept = args.execute(&[], None, &mut show)?;
    let printed = match (prints_csv, args.json) {
        (true, _) => print(|out| table::write_csv(out, &swept.rows)),
        (_, true) => print(|out| writeln!(out, "{:#}", swept.json())),
        _ => Ok(()),
    };
    let status = Status::of(swept.rows.iter().all(Row::is_good)).after(printed)?;
    swept.refusal().map_or(Ok(status), |refusal| Err(Failure::Usage(refusal)))
}

/// Takes the table's next lines.
type Show<'a> = &'a mut dyn FnMut(&str) -> Result<(), Failure>;

impl Args {
    /// Runs the sweep, and writes the files that were asked for. Its algorithms may name `customs`.
    pub fn execute(
        &self,
        customs: &[CustomAlgorithm],
        progress: Option<Progress>,
        show: Show,
    ) -> Result<Swept, Failure> {
        let sweep = Sweep::new(&self.what, self.driver, &self.axes, &self.settings, customs)?;
        if self.pictures.trace.is_some() {
            return Err(Failure::usage("a sweep has no timeline: use --trace with `genz sim` or `genz run`"));
        }
        self.csv.iter().try_for_each(|csv| self.pictures.spare(csv, "CSV file"))?;
        self.pictures.check()?;
        let csv_file = self.csv_path().map(create).transpose()?;

        let cores = self.jobs.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        let swept = measure(&sweep, if self.driver == Driver::Sim { cores } else { 1 }, progress, show)?;
        if let Some(refusal) = swept.refusals.first().filter(|_| swept.rows.is_empty()) {
            return Err(Failure::usage(refusal));
        }
        if let Some((path, mut file)) = self.csv_path().zip(csv_file) {
            let written = table::write_csv(&mut file, &swept.rows).and_then(|()| file.commit());
            written.map_err(|error| Failure::Run(cannot_write(path, &error)))?;
        }
        self.pictures.write(|| swept.pictures())?;
        Ok(swept)
    }

    fn csv_path(&self) -> Option<&Path> {
        self.csv.as_deref().filter(|&path| path != Path::new("-"))
    }
}

/// A sweep that has run.
#[derive(Default)]
pub struct Swept {
    title: String,
    driver: Driver,
    pub rows: Vec<Row>,
    /// Why each of the other rows could not run. One impossible combination need not cost the whole sweep.
    refusals: Vec<String>,
}

impl Swept {
    pub fn json(&self) -> serde_json::Value {
        serde_json::json!({ "version": 1, "driver": self.driver, "rows": self.rows, "refused": self.refusals })
    }

    pub fn refusal(&self) -> Option<String> {
        self.refusals
            .first()
            .map(|first| format!("{} could not run, the first {first}", counted(self.refusals.len() as u64, "row")))
    }

    pub fn pictures(&self) -> Pictures {
        let size = self
            .rows
            .first()
            .map(|row| row.size)
            .filter(|&size| size > 0 && self.rows.iter().all(|row| row.size == size));
        let title = size.map_or(self.title.clone(), |size| format!("{} {}", pictures::size(size as f64), self.title));
        pictures::of_sweep(&title, &self.notes(), &curves::of(&self.rows))
    }

    fn notes(&self) -> BTreeSet<&String> {
        self.rows.iter().flat_map(|row| &row.notes).collect()
    }
}

/// Does every run of the sweep, and shows each row once it and all before it are done.
fn measure(sweep: &Sweep, jobs: usize, progress: Option<Progress>, show: Show) -> Result<Swept, Failure> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} runs, {elapsed}").map_err(Failure::run)?;
    let bar = if progress.is_some() { ProgressBar::hidden() } else { ProgressBar::new(sweep.runs() as u64) };
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    let mut show = |text: String| bar.suspend(|| show(&text));

    let mut outcome = Swept { title: sweep.title(), driver: sweep.base.driver, ..Swept::default() };
    let mut samples: Vec<Vec<Result<Sample, Error>>> = sweep.points.iter().map(|_| Vec::new()).collect();
    let mut next = 0;
    bar.tick();
    in_parallel(sweep.runs(), jobs, &|run| Sample::take(&sweep.scenario(run), progress.clone()), |run, sample| {
        bar.inc(1);
        samples[run / sweep.seeds].push(sample);
        while let Some(complete) = samples.get_mut(next).filter(|samples| samples.len() == sweep.seeds) {
            let point = &sweep.points[next];
            match std::mem::take(complete).into_iter().collect() {
                Ok(samples) => {
                    let row = Row::new(sweep, point, samples);
                    show(table::line(&outcome.title, &row, outcome.rows.last()))?;
                    outcome.rows.push(row);
                }
                Err(Error::Input(why)) => outcome.refusals.push(format!("{}: {why}", sweep.describe(point))),
                Err(error) => return Err(error.into()),
            }
            next += 1;
        }
        Ok(())
    })?;
    show(table::footer(&outcome.notes()))?;
    Ok(outcome)
}

/// Calls `work` for each number below `count` on up to `jobs` threads, and `done` on this one, until it fails.
fn in_parallel<T: Send>(
    count: usize,
    jobs: usize,
    work: &(impl Fn(usize) -> T + Sync),
    mut done: impl FnMut(usize, T) -> Result<(), Failure>,
) -> Result<(), Failure> {
    if jobs == 1 {
        return (0..count).try_for_each(|index| done(index, work(index)));
    }
    let next = &AtomicUsize::new(0);
    thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        let mut threads = Vec::new();
        for sender in std::iter::repeat_n(sender, jobs.min(count)) {
            let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let job = move || indexes.take_while(|&at| at < count).all(|at| sender.send((at, work(at))).is_ok());
            let spawned = thread::Builder::new().spawn_scoped(scope, job);
            let failed = |error| Failure::run(format_args!("cannot start a thread: {error}; try fewer --jobs"));
            threads.push(spawned.map_err(failed)?);
        }
        results.into_iter().try_for_each(|(index, result)| done(index, result))?;
        // A caller's `progress` may end the sweep by unwinding, which the scope would report as a panic.
        let ends = Vec::from_iter(threads.into_iter().map(thread::ScopedJoinHandle::join));
        ends.into_iter().for_each(|end| _ = end.map_err(std::panic::resume_unwind));
        Ok(())
    })
}

pub fn parse_driver(text: &str) -> Result<Driver, String> {
    let mut drivers = [Driver::Sim, Driver::Veth, Driver::Tap].into_iter();
    drivers.find(|driver| driver.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| "use sim, veth or tap".into())
}
