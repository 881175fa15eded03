//! Measured arrival times, from a CSV file as a spreadsheet saves it.
//!
//! The header names the columns: `rank`, the arrival time, and optionally `iteration`. The time's unit is in its
//! heading, as in `arrival (us)`, or on each value.

use std::collections::BTreeMap;
use std::path::Path;

use genz_fabric::{Span, units};
use genz_scenario::{Error, Result};

/// How late each rank is in each iteration. Runs longer than the file start it over.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Arrivals {
    iterations: Vec<BTreeMap<u32, Span>>,
}

impl Arrivals {
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&genz_scenario::read_text(path)?)
            .map_err(|why| Error::input(format_args!("{}:{why}", path.display())))
    }

    /// A rank with no row is on time.
    pub fn lateness(&self, rank: u32, iteration: u64) -> Span {
        let rows = &self.iterations[(iteration % self.iterations.len() as u64) as usize];
        rows.get(&rank).copied().unwrap_or_default()
    }

    pub fn highest_rank(&self) -> u32 {
        self.iterations.iter().filter_map(|rows| rows.keys().next_back().copied()).max().unwrap_or(0)
    }

    /// An error starts with its line number.
    fn parse(text: &str) -> Result<Self, String> {
        let found = [b',', b';', b'\t', b'|'].into_iter().find_map(|delimiter| {
            let mut rows = rows(text, delimiter);
            let columns = rows.by_ref().take(TITLE_ROWS).find_map(|(_, row)| Columns::find(&row, delimiter))?;
            Some((columns, rows))
        });
        let (columns, rows) = found.ok_or("1: no header names a `rank` column and a time, as in: rank,arrival_us")?;

        let mut iterations = BTreeMap::<u64, BTreeMap<u32, (u128, u64)>>::new();
        let mut seen = BTreeMap::<u32, u64>::new();
        for (line, row) in rows {
            if columns.is_not_data(&row) {
                continue;
            }
            let (rank, iteration, time) = columns.read(&row).map_err(|why| format!("{line}: {why}"))?;
            // With no such column, a rank's rows are its iterations in order.
            let iteration = iteration.unwrap_or_else(|| *seen.entry(rank).and_modify(|n| *n += 1).or_default());
            if iterations.entry(iteration).or_default().insert(rank, (time, line)).is_some() {
                return Err(format!("{line}: rank {rank} already has an arrival in iteration {iteration}"));
            }
        }
        if iterations.is_empty() {
            return Err("1: the header has no arrivals under it".into());
        }
        let from_first = |rows: BTreeMap<u32, (u128, u64)>| {
            let first = rows.values().map(|&(ps, _)| ps).min().filter(|_| !columns.relative).unwrap_or(0);
            let lateness = |(rank, (ps, line))| match u64::try_from(ps - first) {
                Ok(ps) => Ok((rank, Span::from_ps(ps))),
                Err(_) => Err(format!("{line}: rank {rank} would be over 213 days late; check the unit")),
            };
            rows.into_iter().map(lateness).collect()
        };
        Ok(Self { iterations: iterations.into_values().map(from_first).collect::<Result<_, String>>()? })
    }
}

/// How far down the header may be.
const TITLE_ROWS: usize = 20;

/// Each row with its line number.
pub(super) fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = (u64, csv::StringRecord)> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).trim(csv::Trim::All).delimiter(delimiter);
    // Reading text with flexible rows cannot fail.
    let rows = builder.from_reader(text.as_bytes()).into_records().flatten();
    rows.map(|row| {
        // A row's position is before the empty lines that were skipped to reach it.
        let at = row.position().map_or((0, 0), |at| (at.line(), at.byte() as usize));
        (at.0 + text.bytes().skip(at.1).take_while(|&byte| byte == b'\n').count() as u64, row)
    })
}

struct Columns {
    header: csv::StringRecord,
    rank: usize,
    iteration: Option<usize>,
    time: usize,
    unit: Option<&'static str>,
    /// The times are lateness already, and not moments on a clock.
    relative: bool,
    delimiter: u8,
}

impl Columns {
    fn find(row: &csv::StringRecord, delimiter: u8) -> Option<Self> {
        let headings: Vec<String> = row.iter().map(str::to_lowercase).collect();
        let has = |column: usize, names: &[&str]| {
            headings[column].split(|c: char| !c.is_alphanumeric()).any(|word| names.contains(&word))
        };
        let find = |names: &[&str]| (0..headings.len()).find(|&column| has(column, names));
        let rank = find(&["rank"])?;
        let late = find(&["late", "lateness", "delay"]);
        let time = late.or_else(|| find(&["arrival", "arrived", "entered"])).or_else(|| find(&["time"]))?;
        let units: [&[&str]; 4] = [
            &["ns", "nanoseconds"],
            &["us", "µs", "μs", "usec", "microseconds"],
            &["ms", "msec", "milliseconds"],
            &["s", "sec", "seconds"],
        ];
        (time != rank).then(|| Self {
            header: row.clone(),
            rank,
            iteration: find(&["iteration", "iter", "step"]).filter(|&column| column != time),
            time,
            unit: units.into_iter().find(|names| has(time, names)).map(|names| names[0]),
            relative: late.is_some(),
            delimiter,
        })
    }

    /// An empty row, a comment, or the header again.
    fn is_not_data(&self, row: &csv::StringRecord) -> bool {
        row.iter().all(str::is_empty) || row[0].starts_with('#') || *row == self.header
    }

    fn read(&self, row: &csv::StringRecord) -> Result<(u32, Option<u64>, u128), String> {
        if row.iter().skip(self.header.len()).any(|cell| !cell.is_empty()) {
            return Err("this row has more cells than the header".into());
        }
        let cell = |column: usize| row.get(column).unwrap_or("");
        let number = |column: usize, what: &str| {
            let whole = cell(column).split_once(['.', ',']).filter(|(_, rest)| matches!(*rest, "0" | "00"));
            let digits = whole.map_or(cell(column), |(digits, _)| digits);
            digits.parse::<u32>().map_err(|_| format!("{:?} is not {what}", cell(column)))
        };
        let iteration = self.iteration.map(|column| number(column, "an iteration's number")).transpose()?;
        Ok((number(self.rank, "a rank")?, iteration.map(u64::from), self.time(cell(self.time))?))
    }

    /// In picoseconds.
    fn time(&self, cell: &str) -> Result<u128, String> {
        let mut text = cell.replace(char::is_whitespace, "");
        if let Some((whole, rest)) = text.split_once(',') {
            let digits = rest.chars().take_while(char::is_ascii_digit).count();
            if rest.contains(['.', ',']) || whole.contains('.') || (digits == 3 && whole != "0") {
                return Err(format!(
                    "the comma in {cell:?} may mark thousands or decimals; save plain numbers, as 1234.5"
                ));
            }
            text = text.replace(',', ".");
        } else if self.delimiter == b';' && looks_grouped(&text) {
            return Err(format!(
                "the point in {cell:?} may mark thousands or decimals; save with commas between cells"
            ));
        }
        if text.parse().is_ok_and(f64::is_finite) {
            text += self.unit.ok_or_else(|| format!("{cell} has no unit; put one in the heading, as arrival_us"))?;
        }
        units::parse_picoseconds(&text)
            .ok_or_else(|| format!("{cell:?} is not a time from 0 up; correct the row, or remove it"))
    }
}

/// Whether this could be thousands as they are written where semicolons part the cells: `1.250`.
fn looks_grouped(text: &str) -> bool {
    text.split_once('.').is_some_and(|(whole, rest)| rest.len() == 3 && whole.len() <= 3 && !whole.starts_with('0'))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "iteration,rank,arrival_us\n0,0,10\n0,1,12.5\n1,0,40\n1,1,30\n";

    #[test]
    fn moments_may_count_from_1970() {
        let arrivals = Arrivals::parse("rank,time_s\n0,1766678400.000001\n1,1766678400.000003500\n").unwrap();
        assert_eq!([0, 1].map(|rank| arrivals.lateness(rank, 0).as_ns()), [0, 2500]);
    }

    #[test]
    fn arrivals_count_from_each_iterations_first_and_start_over() {
        let arrivals = Arrivals::parse(PLAIN).unwrap();
        let late = |rank, iteration| arrivals.lateness(rank, iteration).as_ns();
        assert_eq!(
            [late(0, 0), late(1, 0), late(0, 1), late(1, 1), late(1, 2), late(7, 0)],
            [0, 2500, 10_000, 0, 2500, 0]
        );
    }

    #[test]
    fn spreadsheets_give_the_same() {
        for saved in [
            "Run 4;;\r\n;;\r\nRank;Iteration;Arrival (µs)\r\n0;1;10\r\n1;1;12,5\r\n;;\r\n0;2;40\r\n1;2;30\r\n",
            "rank\ttime [ns]\r0\t0\r1\t2.5E+03\r0\t10 000\r1\t0\r",
            "\"rank\",\"lateness\",host\n0,0ns,a\n1.0,2.5us,b\n# again\n0,0.01 ms,a\n1,0s,b",
        ] {
            assert_eq!(Arrivals::parse(saved), Arrivals::parse(PLAIN), "{saved}");
        }
    }

    #[test]
    fn what_is_unclear_is_refused_by_line() {
        for (text, expected) in [
            ("0,10\n1,12", "1: no header"),
            ("rank,arrival\n\n0,10", "3: 10 has no unit"),
            ("rank,arrival_us\n0,\"1,250\"", "2: the comma"),
            ("rank,arrival_us\n0,1,250", "2: this row has more cells"),
            ("rank,arrival_us\nTotal,5", "2: \"Total\" is not a rank"),
            ("iter,rank,time_ms\n0,0,1\n0,0,2", "3: rank 0 already"),
        ] {
            let message = Arrivals::parse(text).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
