//! `genz explain`: reads a capture, and tells its story in words.

use std::io::{self, Write};
use std::path::PathBuf;

use genz_capture::{ReadError, Reader};
use genz_check::explain::{Account, Explainer, Explanation, LinkLoad, Outcome};
use genz_wire::collective::{Algorithm, Skew};

use super::PictureFlags;
use super::pictures::{size, time};
use crate::failure::{Failure, Status};
use crate::output::{counted, print, print_json};
use crate::packets::read_failure;

#[derive(clap::Args)]
pub struct Explain {
    /// A pcapng or pcap file from any capture tool, gzipped or not; `-` is standard input
    file: PathBuf,
    /// List every collective; otherwise a long capture shows only those that stand out
    #[arg(long)]
    all: bool,
    /// Print one JSON object, with every collective
    #[arg(long)]
    json: bool,
    /// Read collective bodies in a hardware trace as this project's
    #[arg(long)]
    project_layout: bool,
    #[command(flatten)]
    pictures: PictureFlags,
}

/// The columns of [`row`].
pub const COLUMNS: [&str; 9] =
    ["Group", "Id", "Collective", "Members", "Start", "Duration", "Came last", "Retries", "End"];

/// How many collectives are listed without `--all`, and how many items of any other list.
const LISTED: usize = 30;
const FEW: usize = 5;

impl Explain {
    pub fn run(self) -> Result<Status, Failure> {
        self.pictures.check()?;
        self.pictures.spare(&self.file, "input")?;
        let mut explainer = Explainer::default();
        let broke_off = match self.read(&mut explainer) {
            Err(error) if !error.broke_off() => return Err(read_failure(&self.file, &error)),
            read => read.err(),
        };
        let explanation = explainer.finish();
        self.pictures.write_explanation(&self.file.display().to_string(), &explanation)?;
        let printed = if self.json { print_json(&explanation) } else { print(|out| tell(out, &explanation, self.all)) };
        let status = Status::Success.after(printed)?;
        broke_off.map_or(Ok(status), |error| Err(read_failure(&self.file, &error)))
    }

    fn read(&self, explainer: &mut Explainer) -> Result<(), ReadError> {
        let mut reader = Reader::open(&self.file)?;
        if self.project_layout {
            reader.assume_own_bodies();
        }
        while let Some(frame) = reader.next_frame()? {
            explainer.add(&frame);
        }
        Ok(())
    }
}

/// The one or two sentences that a reader came for.
pub fn headline(explanation: &Explanation) -> String {
    let all = explanation.collectives.len();
    let ended = |outcome| explanation.collectives.iter().filter(|account| account.outcome == outcome).count();
    let ends = [Outcome::Completed, Outcome::Aborted, Outcome::Failed, Outcome::Unfinished]
        .map(|outcome| (ended(outcome), outcome));
    let ends: Vec<_> =
        ends.iter().filter(|end| end.0 > 0).map(|(count, outcome)| format!("{count} {}", outcome.name())).collect();
    let summary = match all {
        0 => return format!("No collective is among the {}.", counted(explanation.packets, "Gen-Z packet")),
        _ => format!(
            "{} in {}: {}.",
            counted(all as u64, "collective"),
            time(explanation.duration_ns as f64),
            ends.join(", ")
        ),
    };
    match explanation.stragglers.iter().max_by_key(|straggler| straggler.total_ns) {
        None => summary,
        Some(worst) if all == 1 => {
            format!("{summary} The last to come was {}, {} late.", worst.member, time(worst.total_ns as f64))
        }
        Some(worst) => {
            let mean = time(worst.total_ns as f64 / worst.times as f64);
            format!(
                "{summary} The longest wait was for {}: last in {} of them, {mean} late on average.",
                worst.member, worst.times
            )
        }
    }
}

/// At most `most` collectives, in their own order: those that went wrong, then the slowest.
pub fn notable(explanation: &Explanation, most: usize) -> Vec<&Account> {
    let mut accounts: Vec<_> = explanation.collectives.iter().enumerate().collect();
    accounts
        .sort_by_key(|(_, account)| std::cmp::Reverse((account.outcome != Outcome::Completed, account.duration_ns)));
    accounts.truncate(most);
    accounts.sort_by_key(|&(place, _)| place);
    accounts.into_iter().map(|(_, account)| account).collect()
}

pub fn row(account: &Account) -> [String; 9] {
    let mut what = vec![account.kind.map_or("unknown", |kind| kind.name()).to_owned()];
    what.extend(account.op.map(|op| op.to_string()));
    what.extend(account.count.zip(account.data_type).map(|(count, data_type)| format!("{count}×{data_type}")));
    what.extend(
        account
            .algorithm
            .filter(|&algorithm| algorithm != Algorithm::Accelerator)
            .map(|algorithm| algorithm.to_string()),
    );
    what.extend(account.skew.filter(|&skew| skew != Skew::Wait).map(|skew| skew.to_string()));
    [
        account.group.to_string(),
        account.collective.to_string(),
        what.join(" "),
        account.members.to_string(),
        time(account.start_ns as f64),
        time(account.duration_ns as f64),
        account.last.as_ref().map_or("–".into(), |last| format!("{} by {}", last.member, time(last.by_ns as f64))),
        account.retries.to_string(),
        account.outcome.name().into(),
    ]
}

/// What went wrong in a collective, a sentence for each thing.
pub fn troubles(account: &Account) -> Vec<String> {
    let too_late = if account.outcome == Outcome::Completed { ", too late to stop it" } else { "" };
    let mut troubles: Vec<_> = account.abort.iter().map(|abort| format!("{abort}{too_late}")).collect();
    if !account.absent.is_empty() {
        troubles.push(format!("never seen to enter: {}", few(account.absent.iter().map(ToString::to_string))));
    }
    if !account.unanswered.is_empty() {
        let owed = account.unanswered.iter().map(|owed| format!("{} from {} to {}", owed.requests, owed.from, owed.to));
        troubles.push(format!("requests never answered: {}", few(owed)));
    }
    troubles
}

pub fn link_name(load: &LinkLoad) -> String {
    load.from.as_ref().zip(load.to.as_ref()).map_or(load.link.clone(), |(from, to)| format!("{from} → {to}"))
}

fn tell(out: &mut dyn Write, explanation: &Explanation, all: bool) -> io::Result<()> {
    let mut lines = vec![headline(explanation)];
    let listed = notable(explanation, if all { usize::MAX } else { LISTED });
    if !listed.is_empty() {
        let mut table =
            aligned([COLUMNS.map(String::from)].into_iter().chain(listed.iter().map(|account| row(account))))
                .into_iter();
        lines.extend([String::new()].into_iter().chain(table.next()));
        for (account, line) in listed.iter().zip(table) {
            lines.push(line);
            lines.extend(troubles(account).iter().map(|trouble| format!("      {trouble}")));
        }
    }
    if let more @ 1.. = explanation.collectives.len() - listed.len() {
        lines.push(format!("  These are the slowest and those that went wrong; --all lists the other {more}."));
    }
    if explanation.collectives.len() > 1 && !explanation.stragglers.is_empty() {
        lines.extend(["".into(), "Habitual stragglers".into()]);
        lines.extend(aligned(explanation.stragglers.iter().take(FEW).map(|straggler| {
            let (times, total) = (counted(straggler.times, "time"), time(straggler.total_ns as f64));
            [straggler.member.to_string(), format!("last {times}"), format!("{total} late in all")]
        })));
    }
    if !explanation.links.is_empty() {
        let (packets, damaged) = (counted(explanation.packets, "packet"), explanation.damaged);
        lines.extend(["".into(), format!("Busiest links, of {packets} in all, {damaged} damaged")]);
        let loads = explanation.links.iter().take(FEW);
        lines.extend(aligned(
            loads.map(|load| [link_name(load), size(load.bytes as f64), counted(load.packets, "packet")]),
        ));
    }
    if !explanation.caveats.is_empty() {
        lines.extend(["".into(), "What this capture cannot show".into()]);
        lines.extend(explanation.caveats.iter().map(|caveat| format!("  {caveat}")));
    }
    // Names come from the file, and must not drive the terminal.
    lines.iter().try_for_each(|line| writeln!(out, "{}", line.replace(char::is_control, "\u{fffd}")))
}

fn aligned<const N: usize>(rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = rows.collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(80));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}")).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

fn few(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(FEW);
    let more = (more > 0).then(|| format!("and {more} more"));
    items.take(FEW).chain(more).collect::<Vec<_>>().join(", ")
}
