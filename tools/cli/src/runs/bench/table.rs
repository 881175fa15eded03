//! Rows as text and as CSV. As in nccl-tests, every line of the text that is not a row starts with `#`.

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde_json::Value;

use super::row::Row;
use crate::output::{counted, formula_guard};

/// Each column's name, unit and width.
const COLUMNS: [(&str, &str, usize); 12] = [
    ("size", "(B)", 11),
    ("count", "(elements)", 10),
    ("type", "", 5),
    ("redop", "", 9),
    ("time", "(us)", 11),
    ("algbw", "(GB/s)", 7),
    ("busbw", "(GB/s)", 7),
    ("#wrong", "", 6),
    ("median", "(us)", 11),
    ("p99", "(us)", 11),
    ("busiest", "(B)", 11),
    ("link", "", 8),
];

/// The same for a whole job, which has one row for each setting. The setting follows them.
const JOB_COLUMNS: [(&str, &str, usize); 6] = [
    ("time", "(us)", 13),
    ("p99", "(us)", 13),
    ("compute", "(us)", 13),
    ("exposed", "(us)", 13),
    ("busiest", "(B)", 13),
    ("link", "", 10),
];

/// A row, under whatever headings it does not share with the one before.
pub fn line(title: &str, row: &Row, previous: Option<&Row>) -> String {
    let mut text = if previous.is_none() { format!("# {title}\n") } else { String::new() };
    let in_series = previous.filter(|previous| previous.series == row.series);
    if row.is_job && previous.is_none() {
        text += &format!("#\n{}", headers(&JOB_COLUMNS));
    } else if !row.is_job && in_series.is_none() {
        text += &heading(row);
    }
    if let Some(why) = row.fallback.as_ref().filter(|_| in_series.is_none_or(|last| last.path != row.path)) {
        text += &format!("# ran {}: {why}\n", row.path);
    }
    text += &match row.is_job {
        true => format!("{}  {}\n", aligned(' ', &JOB_COLUMNS, job_cells(row)).trim_end(), row.series),
        false => aligned(' ', &COLUMNS, cells(row)),
    };
    if !row.is_good() {
        text += &format!("# {}: {}\n", row.status, row.error.as_deref().unwrap_or("see above").replace('\n', " "));
    }
    text
}

pub fn footer(notes: &BTreeSet<&String>) -> String {
    let gap = (!notes.is_empty()).then(|| "#\n".to_owned());
    gap.into_iter().chain(notes.iter().map(|note| format!("# {note}\n"))).collect()
}

/// Writes the header, even for a shard that has no rows, and then the rows.
pub fn write_csv(out: &mut dyn Write, rows: &[Row]) -> io::Result<()> {
    let fields = |row: &Row| serde_json::to_value(row).and_then(serde_json::from_value::<serde_json::Map<_, _>>);
    let mut records = vec![fields(&Row::default())?.into_iter().map(|(name, _)| name).collect::<Vec<_>>()];
    for row in rows {
        records.push(fields(row)?.into_values().map(csv_cell).collect());
    }
    // The CSV writer would hide the kind of an I/O error, and with it a closed pipe.
    let mut writer = csv::Writer::from_writer(Vec::new());
    records.iter().try_for_each(|record| writer.write_record(record))?;
    out.write_all(&writer.into_inner().map_err(io::Error::other)?)
}

fn heading(row: &Row) -> String {
    let sizes =
        [counted(row.ranks, "rank"), counted(row.seeds, "seed"), counted(row.iterations, "iteration")].join(", ");
    let place = if row.series.contains(&row.topology) { String::new() } else { format!(" on {}", row.topology) };
    format!("#\n# {}{place}: {sizes}\n{}", row.series, headers(&COLUMNS))
}

fn headers<const N: usize>(columns: &[(&str, &str, usize); N]) -> String {
    let (names, units) = (columns.map(|(name, _, _)| name.to_owned()), columns.map(|(_, unit, _)| unit.to_owned()));
    aligned('#', columns, names) + &aligned('#', columns, units)
}

fn us(ns: u64) -> String {
    format!("{:.2}", ns as f64 / 1e3)
}

fn job_cells(row: &Row) -> [String; JOB_COLUMNS.len()] {
    let [compute, exposed] = [row.compute_ns, row.exposed_ns].map(|ns| ns.map_or("N/A".into(), us));
    [us(row.time_ns), us(row.p99_ns), compute, exposed, row.busiest_link_bytes.to_string(), row.busiest_link.clone()]
}

fn cells(row: &Row) -> [String; COLUMNS.len()] {
    [
        row.size.to_string(),
        row.count.to_string(),
        row.data_type.map_or("none", |data_type| data_type.name()).to_owned(),
        row.op.map_or("none", |op| op.name()).to_owned(),
        us(row.time_ns),
        format!("{:.2}", row.algbw),
        format!("{:.2}", row.busbw),
        row.wrong.map_or("N/A".to_owned(), |wrong| wrong.to_string()),
        us(row.median_ns),
        us(row.p99_ns),
        row.busiest_link_bytes.to_string(),
        row.busiest_link.clone(),
    ]
}

fn aligned<const N: usize>(lead: char, columns: &[(&str, &str, usize); N], cells: [String; N]) -> String {
    let cells = cells.iter().zip(columns).map(|(cell, &(_, _, width))| format!("{cell:>width$}"));
    format!("{lead}{}\n", cells.collect::<Vec<_>>().join(" ").trim_end())
}

/// Names of nodes and files come from users.
fn csv_cell(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => format!("{}{text}", formula_guard(&text)),
        number => number.to_string(),
    }
}
