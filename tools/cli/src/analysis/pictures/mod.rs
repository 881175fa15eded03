//! Pictures of runs, sweeps and captures: an HTML report, SVG plots and a Perfetto trace.

mod bars;
mod capture;
mod curves;
mod map;
mod nodes;
mod page;
mod run_timeline;
mod runs;
mod set;
pub(super) mod svg;
mod tiers;
mod timeline;
mod trace;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use self::capture::pictures as of_capture;
pub use self::curves::{Curves, SweepPoint};
pub use self::runs::pictures as of_runs;
pub use self::set::Pictures;
use self::svg::Figure;
pub use self::svg::{size, time};
use crate::failure::{Failure, cannot_write};
use crate::output::create;

/// Where to write pictures.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Pictures")]
pub struct PictureFlags {
    /// Write one self-contained page with every picture
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Write the timeline, or a sweep's curves, as SVG
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// Write the timeline as a trace that Perfetto opens (not for a sweep)
    #[arg(long, value_name = "FILE.json")]
    pub trace: Option<PathBuf>,
}

impl PictureFlags {
    /// Whether any picture was asked for.
    pub fn wanted(&self) -> bool {
        self.paths().next().is_some()
    }

    /// Refuses a file that cannot be made. Call it before the work, so that none is wasted.
    pub fn check(&self) -> Result<(), Failure> {
        for (nth, path) in self.paths().enumerate() {
            if self.paths().take(nth).any(|earlier| earlier == path) {
                let path = path.display();
                return Err(Failure::usage(format_args!("{path} is named for two pictures: give each its own file")));
            }
            // Opening a pipe and closing it again would tell its reader that all has been written.
            if !path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
                create(path)?;
            }
        }
        Ok(())
    }

    /// Refuses to write a picture over a file that the command has another use for, which is `what`.
    pub fn spare(&self, file: &Path, what: &str) -> Result<(), Failure> {
        let resolved = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
        let refuse = |path: &Path| format!("{} is the {what}: name another file for the picture", path.display());
        let same = self.paths().find(|path| resolved(path).is_some_and(|path| Some(path) == resolved(file)));
        same.map_or(Ok(()), |path| Err(Failure::Usage(refuse(path))))
    }

    /// Writes those that were asked for, and draws nothing if none was.
    pub fn write(&self, draw: impl FnOnce() -> Pictures) -> Result<(), Failure> {
        if !self.wanted() {
            return Ok(());
        }
        let Pictures { page, plots, timelines } = draw();
        let plots = Figure::stack(plots.iter().map(|(heading, figure)| (&**heading, figure)));
        let timelines: Vec<_> = timelines.iter().map(|(name, timeline)| (&**name, timeline)).collect();
        save(&self.report, |out| write!(out, "{page}"))?;
        save(&self.plot, |out| write!(out, "{plots}"))?;
        save(&self.trace, |out| trace::write(out, &timelines))
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.report, &self.plot, &self.trace].into_iter().flatten()
    }
}

fn save(path: &Option<PathBuf>, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let Some(path) = path else { return Ok(()) };
    let mut file = create(path)?;
    let written = fill(&mut file).and_then(|()| file.commit());
    written.map_err(|error| Failure::Run(cannot_write(path, &error)))
}

/// Draws time and bandwidth against the setting that was swept.
pub fn of_sweep(title: &str, notes: &BTreeSet<&String>, curves: &Curves) -> Pictures {
    let mut pictures = Pictures::new(title);
    notes.iter().for_each(|note| pictures.page.note(format_args!("Note: {note}")));
    pictures.plot(&format!("Time: {title}"), curves.time());
    curves.bandwidth().into_iter().for_each(|figure| pictures.plot(&format!("Bus bandwidth: {title}"), figure));
    let rows = curves.points.iter().map(|point| {
        let [median, p99] = [point.time_ns, point.p99_ns].map(svg::time);
        [point.series.clone(), point.value.clone(), median, p99, svg::number(point.bus_bandwidth)]
    });
    pictures.page.details("Figures", ["Curve", &curves.setting, "Median", "99th percentile", "Bus GB/s"], rows);
    pictures
}
