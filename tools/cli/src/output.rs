//! What the commands share for writing to standard output, standard error and files.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use genz_capture::AtomicFile;

use crate::failure::{Failure, cannot_write};

/// Writes to standard output through a buffer, which is empty again before any process is forked.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).map_err(Failure::output)
}

/// Writes a text to a file, or with no path or `-` to standard output.
pub fn print_or_write(path: Option<&Path>, text: &str) -> Result<(), Failure> {
    match path.filter(|&path| path != "-") {
        Some(path) => AtomicFile::write(path, text).map_err(|error| Failure::Usage(cannot_write(path, &error))),
        None => print(|out| out.write_all(text.as_bytes())),
    }
}

/// Prints one line of JSON.
pub fn print_json(value: &impl serde::Serialize) -> Result<(), Failure> {
    print(|out| serde_json::to_writer(&mut *out, value).map_err(io::Error::from).and_then(|()| writeln!(out)))
}

/// Says something on standard error, which may itself be a closed pipe.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Starts a file that appears whole or not at all. Call it before the work, so that none is wasted on a bad path.
pub fn create(path: &Path) -> Result<AtomicFile, Failure> {
    AtomicFile::create(path).map_err(|error| Failure::Usage(cannot_write(path, &error)))
}

/// Prints rows under a header. The first `left` columns go to the left, and the rest, which are figures, to the right.
pub fn table(
    out: &mut dyn Write,
    left: usize,
    header: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> io::Result<()> {
    let header = header.iter().map(|&cell| cell.to_owned()).collect();
    aligned(left, usize::MAX, [header].into_iter().chain(rows))
        .try_for_each(|line| writeln!(out, "{}", plain(&line).trim_end()))
}

/// Rows as lines, in columns of up to `widest` characters, of which the first `left` go to the left.
pub fn aligned<R: AsRef<[String]>>(
    left: usize,
    widest: usize,
    rows: impl Iterator<Item = R>,
) -> impl Iterator<Item = String> {
    let rows: Vec<_> = rows.collect();
    let width = |column: usize| rows.iter().map(|row| row.as_ref()[column].chars().count().min(widest)).max();
    let widths: Vec<_> = (0..rows.first().map_or(0, |row| row.as_ref().len())).filter_map(width).collect();
    let cell = move |(column, cell): (usize, &String)| match widths[column] {
        width if column < left => format!("  {cell:<width$}"),
        width => format!("  {cell:>width$}"),
    };
    rows.into_iter()
        .map(move |row| row.as_ref().iter().enumerate().map(&cell).collect::<String>().trim_end().to_owned())
}

/// `1 rank`, `2 ranks`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// What must come before a text in a CSV file, lest a spreadsheet run it as a formula.
pub fn formula_guard(text: &str) -> &'static str {
    if text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" }
}

/// A text as one word of a shell's command.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A user's name for something must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}
