//! What the commands share for writing to standard output and standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use crate::failure::Failure;

/// Writes to standard output through a buffer, which is empty again before any process is forked.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).map_err(Failure::output)
}

/// Prints one line of JSON.
pub fn print_json(value: &impl serde::Serialize) -> Result<(), Failure> {
    print(|out| serde_json::to_writer(&mut *out, value).map_err(io::Error::from).and_then(|()| writeln!(out)))
}

/// Says something on standard error, which may itself be a closed pipe.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Aligns columns: the first `left` to the left, and the rest, which are figures, to the right.
pub fn table(
    out: &mut dyn Write,
    left: usize,
    header: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> io::Result<()> {
    let header = header.iter().map(|&cell| cell.to_owned()).collect();
    let rows: Vec<Vec<_>> = [header].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    for row in &rows {
        let cell = |(column, (cell, &width)): (usize, (&String, &usize))| match column < left {
            true => format!("  {:<width$}", plain(cell)),
            false => format!("  {:>width$}", plain(cell)),
        };
        writeln!(out, "{}", row.iter().zip(&widths).enumerate().map(cell).collect::<String>().trim_end())?;
    }
    Ok(())
}

/// `1 rank`, `2 ranks`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A user's name for something must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}
