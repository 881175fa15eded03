//! Each rank's own count, from a CSV file as a spreadsheet or pandas saves it.
//!
//! It is one row or one column of numbers or, for an all-to-all, a square: a row for each sender. A header is passed over,
//! and so is a first column of labels, which a header marks by leaving its cell empty or calling it `rank`.
//! Where it names a `rank` and a `count` column, only those are read.

use genz_fabric::units;
use genz_scenario::Workload;
use genz_wire::collective::Kind;

use super::arrivals::rows;

/// The counts of a workload whose group has this many `ranks`, row by row.
pub(super) fn load(workload: &Workload, given: &str, ranks: usize) -> Result<Vec<u32>, String> {
    let is_square = workload.collective == Kind::AllToAll;
    match workload.counts_file() {
        Some(path) => {
            let text = genz_scenario::read_text(path).map_err(|error| error.to_string())?;
            parse(&text, ranks, is_square).map_err(|why| format!("{}:{why}", path.display()))
        }
        None => parse(&given.replace(';', "\n"), ranks, is_square).map_err(|why| format!("counts, row {why}")),
    }
}

/// An error starts with its line number.
fn parse(text: &str, ranks: usize, is_square: bool) -> Result<Vec<u32>, String> {
    let data = || text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let delimiter =
        [b';', b'\t', b'|', b','].into_iter().find(|&mark| data().any(|line| line.as_bytes().contains(&mark)));
    let mut lines = Vec::new();
    for (line, row) in rows(text, delimiter.unwrap_or(b' ')).filter(|(_, row)| !row[0].starts_with('#')) {
        let mut cells =
            Vec::from_iter(row.iter().filter(|cell| delimiter.is_some() || !cell.is_empty()).map(str::to_owned));
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        lines.extend((!cells.is_empty()).then_some((line, cells)));
    }
    let is_header =
        |cells: &[String]| cells[0].is_empty() || cells.iter().all(|cell| cell.starts_with(char::is_alphabetic));
    // A title may stand above the header.
    let above =
        lines.iter().take_while(|(_, cells)| is_header(cells) || cells[0].to_lowercase().contains("rank")).count();
    let mut header = lines.drain(..above).next_back().map(|(_, cells)| cells).unwrap_or_default();
    let column = |name: &str| header.iter().position(|cell| cell.to_lowercase().trim_end_matches('s') == name);
    match (column("rank"), column("count")) {
        (Some(rank), Some(count)) if !is_square => {
            for (line, cells) in &mut lines {
                let picked = [rank, count].map(|at| cells.get(at).filter(|cell| !cell.is_empty()).cloned());
                *cells =
                    Option::from_iter(picked).ok_or_else(|| format!("{line}: this row lacks its rank or count"))?;
            }
            header = vec!["rank".to_owned()];
        }
        (Some(0), None) if header.len() == 1 => {
            return Err("1: there is a column of ranks, and none of counts".to_owned());
        }
        _ => {}
    }
    let is_label = |name: &String| {
        name.is_empty() || ["rank", "from", "source", "src"].iter().any(|word| name.to_lowercase().starts_with(word))
    };
    let width = lines.first().map_or(0, |(_, cells)| cells.len());
    let has_labels =
        header.first().is_some_and(is_label) && width == if is_square { ranks + 1 } else { 2 } && lines.len() == ranks;
    if has_labels {
        let rank = |cells: &[String]| {
            cells[0].trim_start_matches(|c: char| !c.is_ascii_digit()).trim_end_matches(".0").parse::<usize>().ok()
        };
        lines.sort_by_key(|(_, cells)| rank(cells));
        if let Some((at, (line, _))) = lines.iter().enumerate().find(|(at, (_, cells))| rank(cells) != Some(*at)) {
            return Err(format!(
                "{line}: the first column must name each rank once, and rank {at} is missing or repeated"
            ));
        }
    }
    let wanted = if is_square || lines.len() == 1 { ranks } else { 1 };
    let mut counts = Vec::new();
    for (line, cells) in &lines {
        let cells = &cells[usize::from(has_labels)..];
        if cells.len() != wanted {
            return Err(format!(
                "{line}: this row has {} counts, and with {ranks} ranks it needs {wanted}",
                cells.len()
            ));
        }
        for cell in cells {
            let count = units::parse_count(cell.strip_suffix(".0").unwrap_or(cell))
                .ok()
                .and_then(|count| u32::try_from(count).ok());
            // A spreadsheet may mean a thousand by it, or one.
            let is_ambiguous = cell.contains(',')
                || cell.split_once('.').is_some_and(|(_, rest)| rest.len() == 3 && rest.parse::<u32>().is_ok());
            counts.push(
                count
                    .filter(|_| !is_ambiguous)
                    .ok_or_else(|| format!("{line}: {cell:?} is not a count; write it as 1024"))?,
            );
        }
    }
    let (last, needed) = (lines.last().map_or(1, |(line, _)| *line), if is_square { ranks * ranks } else { ranks });
    if counts.len() == needed {
        Ok(counts)
    } else {
        Err(format!("{last}: there are {} counts, and {ranks} ranks need {needed}", counts.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_and_a_square_are_read_as_people_save_them() {
        for text in [
            "3,0,1K",
            "3\n0\n1024\n",
            "count\r\n3.0\r\n0\r\n1024",
            "rank;count\n2;1024\n0;3\n1;0;\n",
            "Tokens,,\n,,\ncount,node,rank\n3,a,0.0\n0,b,1.0\n1024,c,2.0\n",
            "# sizes\n3  0 1024",
        ] {
            assert_eq!(parse(text, 3, false), Ok(vec![3, 0, 1024]), "{text:?}");
        }
        for text in ["1,2\n3,4", ",0,1\n0,1,2\n1,3,4\n", "to0\tto1\n1\t2\n\n3\t4"] {
            assert_eq!(parse(text, 2, true), Ok(vec![1, 2, 3, 4]), "{text:?}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, expected) in [
            ("1,2\n3", "2: this row has 1"),
            ("1,2", "1: there are 2"),
            ("1,2\n3,-4", "2: \"-4\""),
            ("1;2\n3;1.024", "2: \"1.024\""),
        ] {
            assert!(parse(text, 2, true).unwrap_err().starts_with(expected), "{text:?}");
        }
        for (text, expected) in
            [("rank\n0\n1", "1: there is a column of ranks"), ("rank,count\n0,\n1,", "2: this row lacks")]
        {
            assert!(parse(text, 2, false).unwrap_err().starts_with(expected), "{text:?}");
        }
    }
}
