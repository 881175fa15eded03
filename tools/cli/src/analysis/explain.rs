//! `genz explain`: reads a capture, and tells its story in words.

use std::io::{self, Write};
use std::path::PathBuf;

use genz_capture::{ReadError, Reader};
use genz_check::explain::{Explainer, Explanation};
use genz_fabric::Time;
use genz_fabric::driver::Progress;

use super::PictureFlags;
use super::pictures::{self, size, time};
use super::wording::{COLUMNS, FEW, headline, link_name, notable, row, troubles};
use crate::failure::{Failure, Status};
use crate::output::{aligned, counted, print, print_json};
use crate::packets::read_failure;

/// Say what happened in a capture: who was late, what was retried, what was never answered
#[derive(clap::Args)]
#[command(after_help = "Examples:
  genz sim all-reduce --topology tree:3x4 --late 11=2ms --capture run.pcapng
  genz explain run.pcapng
  genz explain run.pcapng --report run.html --trace run.json")]
pub struct ExplainArgs {
    /// A pcapng or pcap file from any capture tool, compressed or not; `-` is standard input
    pub file: PathBuf,
    /// List every collective; otherwise a long capture shows only those that stand out
    #[arg(long)]
    pub all: bool,
    /// Print one JSON object, with every collective
    #[arg(long)]
    json: bool,
    /// Read collective bodies in a hardware trace as this project's
    #[arg(long)]
    project_layout: bool,
    #[command(flatten)]
    pictures: PictureFlags,
}

/// How many collectives are listed without `--all`.
const LISTED: usize = 30;
/// A longer name from a capture does not widen its column.
const WIDEST: usize = 80;

impl ExplainArgs {
    pub fn run(self) -> Result<Status, Failure> {
        let (explanation, broke_off) = self.execute(None)?;
        let printed = if self.json { print_json(&explanation) } else { print(|out| tell(out, &explanation, self.all)) };
        let status = Status::Success.after(printed)?;
        broke_off.map_or(Ok(status), Err)
    }

    /// Explains the capture as far as it goes, and says why if it broke off. Writes the pictures that were asked for.
    pub fn execute(&self, progress: Option<&Progress>) -> Result<(Explanation, Option<Failure>), Failure> {
        self.pictures.check()?;
        self.pictures.spare(&self.file, "input")?;
        let mut explainer = Explainer::default();
        let broke_off = match self.read(&mut explainer, progress) {
            Err(error) if !error.broke_off() => return Err(read_failure(&self.file, &error)),
            read => read.err(),
        };
        let explanation = explainer.finish();
        self.pictures.write(|| pictures::of_capture(&self.file.to_string_lossy(), &explanation))?;
        Ok((explanation, broke_off.map(|error| read_failure(&self.file, &error))))
    }

    fn read(&self, explainer: &mut Explainer, progress: Option<&Progress>) -> Result<(), ReadError> {
        let mut reader = Reader::open(&self.file)?;
        if self.project_layout {
            reader.assume_own_bodies();
        }
        while let Some(frame) = reader.next_frame()? {
            explainer.add(&frame);
            progress.iter().for_each(|progress| progress(Time::ZERO));
        }
        Ok(())
    }
}

pub fn tell(out: &mut dyn Write, explanation: &Explanation, all: bool) -> io::Result<()> {
    let mut lines = vec![headline(explanation)];
    let listed = notable(explanation, if all { usize::MAX } else { LISTED });
    if !listed.is_empty() {
        let rows = listed.iter().map(|account| row(account));
        let mut table = aligned(usize::MAX, WIDEST, [COLUMNS.map(String::from)].into_iter().chain(rows));
        lines.extend([String::new()].into_iter().chain(table.next()));
        for (account, line) in listed.iter().zip(table) {
            lines.push(line);
            lines.extend(troubles(account).iter().map(|trouble| format!("      {trouble}")));
        }
    }
    if let more @ 1.. = explanation.collectives.len() - listed.len() {
        lines.push(format!("  These are the slowest and those that went wrong; --all lists the other {more}."));
    }
    if !explanation.recoveries.is_empty() {
        lines.extend(["".into(), "Recoveries".into()]);
        lines.extend(explanation.recoveries.iter().map(|recovery| format!("  {recovery}")));
    }
    if explanation.collectives.len() > 1 && !explanation.stragglers.is_empty() {
        lines.extend(["".into(), "Habitual stragglers".into()]);
        lines.extend(aligned(
            usize::MAX,
            WIDEST,
            explanation.stragglers.iter().take(FEW).map(|straggler| {
                let (times, total) = (counted(straggler.times, "time"), time(straggler.total_ns as f64));
                [straggler.member.to_string(), format!("last {times}"), format!("{total} late in all")]
            }),
        ));
    }
    if !explanation.links.is_empty() {
        let (packets, damaged) = (counted(explanation.packets, "packet"), explanation.damaged);
        lines.extend(["".into(), format!("Busiest links, of {packets} in all, {damaged} damaged")]);
        let row = |load| [link_name(load), size(load.bytes as f64), counted(load.packets, "packet")];
        lines.extend(aligned(usize::MAX, WIDEST, explanation.links.iter().take(FEW).map(row)));
    }
    if !explanation.caveats.is_empty() {
        lines.extend(["".into(), "What this capture cannot show".into()]);
        lines.extend(explanation.caveats.iter().map(|caveat| format!("  {caveat}")));
    }
    // Names come from the file, and must not drive the terminal.
    lines.iter().try_for_each(|line| writeln!(out, "{}", line.replace(char::is_control, "\u{fffd}")))
}
