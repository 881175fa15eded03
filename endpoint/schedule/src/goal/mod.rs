//! GOAL, the text in which LogGOPSim takes its schedules.
//!
//! ```text
//! num_ranks 2
//! rank 0 {
//!   work: calc 500
//!   ping: send 8b to 1 tag 3
//!   ping requires work
//! }
//! rank 1 { ping: recv 8b from -1 tag 3 }
//! ```
//!
//! GOAL gives sizes but no contents, so every message of a rank uses the start of its scratch buffer.

mod matching;
mod source;
mod syntax;
mod write;

use std::collections::BTreeMap;

use genz_fabric::text;
use source::{Origin, ParseError, RankSource, circle};
use syntax::{Block, Statement};
pub use write::{write_header, write_rank};

use crate::{Invalid, Schedule, Step, StepId};

/// The longest file that [`parse`] takes.
const MAX_FILE_BYTES: usize = genz_fabric::limits::FILE_BYTES.max as usize;

/// A file that is well formed, in which every message has a receiver and nothing waits in a circle.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Goal {
    /// One for each rank. A rank without a block has nothing to do.
    pub schedules: Vec<Schedule>,
}

/// What is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Error {
    /// Counted from 1.
    pub line: usize,
    /// The cause, and where it can be told, the remedy.
    pub message: String,
}

/// Reads a file: UTF-8 or UTF-16, with any line ends, and keywords in any case.
pub fn parse(file: &[u8]) -> Result<Goal, Error> {
    if file.len() > MAX_FILE_BYTES {
        let message = format!("the file is longer than the limit of {} MiB", MAX_FILE_BYTES >> 20);
        return Err(Error { line: 1, message });
    }
    let text = text::decode(file);
    assemble(&text).map_err(|fault| Error {
        line: text::line_at(&text, nom::Offset::offset(&*text, fault.at)),
        message: fault.message,
    })
}

fn assemble(text: &str) -> Result<Goal, ParseError<'_>> {
    let (count, blocks) = syntax::file(text)?;
    let mut ranks: Vec<Option<RankSource>> = (0..count).map(|_| None).collect();
    for block in blocks {
        let place = &mut ranks[block.rank as usize];
        if place.is_some() {
            return Err(ParseError {
                at: block.at,
                message: format!("rank {} has a second block; merge them", block.rank),
            });
        }
        *place = Some(link(&block, count)?);
    }
    let ranks: Vec<RankSource> = ranks.into_iter().map(Option::unwrap_or_default).collect();
    matching::check(&ranks)?;
    Ok(Goal { schedules: ranks.into_iter().map(|rank| rank.schedule).collect() })
}

/// Turns labels into step numbers. A dependency may come before the operations that it names.
fn link<'a>(block: &Block<'a>, ranks: u32) -> Result<RankSource<'a>, ParseError<'a>> {
    let mut rank = RankSource::default();
    let mut labels = BTreeMap::new();
    for statement in &block.statements {
        let &Statement::Operation { at, label, action, cpu, nic } = statement else { continue };
        if let Some(label) = label
            && labels.insert(label, rank.origins.len() as StepId).is_some()
        {
            return Err(ParseError { at, message: format!("rank {} already has a label `{label}`", block.rank) });
        }
        let bytes = action.reads().or(action.writes()).map_or(0, |region| region.len);
        rank.schedule.scratch_bytes = rank.schedule.scratch_bytes.max(bytes);
        rank.schedule.steps.push(Step { cpu, nic, ..Step::new(action) });
        rank.origins.push(Origin { at, label });
    }
    let find = |label: &'a str| {
        let unknown = || ParseError { at: label, message: format!("rank {} has no label `{label}`", block.rank) };
        labels.get(label).copied().ok_or_else(unknown)
    };
    for statement in &block.statements {
        let &Statement::Dependency { waiter, on, only_started } = statement else { continue };
        let step = &mut rank.schedule.steps[find(waiter)? as usize];
        if only_started { &mut step.started } else { &mut step.all }.push(find(on)?);
    }
    match rank.schedule.validate(ranks) {
        Ok(()) => Ok(rank),
        Err(Invalid::Cycle(cycle)) => {
            let message =
                format!("rank {} has a cycle: {}", block.rank, circle(&cycle, " requires ", |&s| rank.name(s)));
            Err(ParseError { at: rank.origins[cycle[0] as usize].at, message })
        }
        Err(other) => Err(ParseError { at: block.at, message: other.to_string() }),
    }
}

#[cfg(test)]
mod tests {
    use genz_fabric::Span;

    use super::*;
    use crate::{Action, Area, Region};

    const SAMPLE: &str = "// A ping.\nnum_ranks 3\n\nrank 0 {\n  ping irequires work /* named\n early */\n  \
        work: calc 500 cpu 1\n  ping: send 8b to 1 nic 2 tag 3\n}\nrank 1 { recv 16b from -1 tag -1 }\n";

    fn error(text: &str) -> String {
        parse(text.as_bytes()).unwrap_err().to_string()
    }

    fn two_ranks(first: &str, second: &str) -> String {
        format!("num_ranks 2\nrank 0 {{\n{first}\n}}\nrank 1 {{\n{second}\n}}\n")
    }

    #[test]
    fn every_construct_is_read() {
        let [first, second, third] = &parse(SAMPLE.as_bytes()).unwrap().schedules[..] else { panic!("three ranks") };
        let scratch = |len| Region::new(Area::Scratch, 0, len);
        let ping = Step::new(Action::Send { to: 1, tag: 3, from: scratch(8) });
        let work = Step { cpu: 1, ..Step::new(Action::Calc(Span::from_ns(500))) };
        assert_eq!(first.steps, [work, Step { started: vec![0].into(), nic: 2, ..ping }]);
        assert_eq!(second.steps, [Step::new(Action::Recv { from: None, tag: None, into: scratch(16) })]);
        assert_eq!((first.scratch_bytes, second.scratch_bytes, third), (8, 16, &Schedule::default()));
    }

    #[test]
    fn files_as_editors_save_them_mean_the_same() {
        let utf16: Vec<u8> = format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            SAMPLE.replace('\n', "\r\n"),
            SAMPLE.replace('\n', "\r"),
            SAMPLE.replace(' ', "\t"),
            SAMPLE.to_uppercase(),
            format!("\u{feff}{}", SAMPLE.trim_end()),
        ];
        for file in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(parse(&file).unwrap(), parse(SAMPLE.as_bytes()).unwrap());
        }
    }

    #[test]
    fn the_spellings_of_loggopsim_are_read() {
        let plain = two_ranks("a: send 8b to 1 tag 4294967295 cpu 1", "b: recv 8b from 0 tag -1");
        for send in ["a: send 8 b to 1 tag -1 cpu 1", "a:send8bto1tag18446744073709551615cpu1"] {
            let text = two_ranks(send, "b: recv 8b from0 tag 4294967295").replace("rank ", "rank");
            assert_eq!(parse(text.as_bytes()), parse(plain.as_bytes()));
        }
    }

    #[test]
    fn what_is_written_reads_back_the_same() {
        let goal = parse(SAMPLE.as_bytes()).unwrap();
        let mut text = Vec::new();
        write_header(&mut text, 3).unwrap();
        (0..).zip(&goal.schedules).for_each(|(rank, schedule)| write_rank(&mut text, rank, schedule).unwrap());
        assert_eq!(parse(&text).unwrap(), goal);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (statements, expected) in [
            ("a: sned 8b to 1", "line 3: expected `send`, `recv` or `calc`, found `sned`"),
            ("a: send 8 to 1", "line 3: expected a size of at most 16 GiB, such as `8b`, found `8`"),
            ("a: send 99999999999b to 1", "line 3: expected a size of at most 16 GiB"),
            ("\r\n\r\na: send 8b to 2", "line 5: expected a rank from 0 to 1, found `2`"),
            ("a: send 8b to -1", "line 3: expected a rank from 0 to 1, found `-1`"),
            ("a: calc 1.5", "line 3: expected a whole number of nanoseconds, found `1.5`"),
            ("a: calc 1 cpu 256", "line 3: expected a number from 0 to 255, found `256`"),
            ("a: calc 1\na: calc 2", "line 4: rank 0 already has a label `a`"),
            ("a: calc 1\na requires b", "line 4: rank 0 has no label `b`"),
            ("a needs b", "line 3: expected `:`, `requires` or `irequires`, found `needs`"),
            ("/* open", "line 3: this comment is never closed with `*/`"),
            ("a: calc 1\nb: calc 1\na requires b\nb irequires a", "line 3: rank 0 has a cycle: `a` requires `b` req"),
        ] {
            let found = error(&two_ranks(statements, ""));
            assert!(found.starts_with(expected), "{statements:?} gave {found:?}");
        }
        assert_eq!(error(""), "line 1: expected `num_ranks`, found the end of the file");
        assert_eq!(error("num_ranks 0"), "line 1: expected a number of ranks from 1 to 65536, found `0`");
        assert!(error("num_ranks 1 rank 0 {}\nrank 0 {}").starts_with("line 2: rank 0 has a second block"));
    }

    #[test]
    fn messages_that_cannot_meet_are_named() {
        for (first, second, expected) in [
            ("a: send 1b to 1 tag 1", "b: recv 1b from 0 tag 2", "line 6: unmatched receive `b` of rank 1"),
            ("send 1b to 1", "a: recv 1b from -1\nb: recv 1b from 0", "line 6: unmatched receive `a` of rank 1"),
            ("a: send 1b to 1\nb: send 1b to 1", "recv 1b from 0", "line 4: unmatched send `b` of rank 0"),
            (
                "r: recv 1b from 1\ns: send 1b to 1\ns requires r",
                "q: recv 1b from -1\nt: send 1b to 0\nt requires q",
                "line 3: a cycle across ranks: `r` of rank 0 waits for `t` of rank 1 waits for `q` of rank 1 waits \
                 for `s` of rank 0 waits for `r` of rank 0",
            ),
        ] {
            let found = error(&two_ranks(first, second));
            assert!(found.starts_with(expected), "{found}");
        }
        let posted_is_enough = "r: recv 1b from 1\ns: send 1b to 1\ns irequires r";
        let answer = "q: recv 1b from 0\nt: send 1b to 0\nt requires q";
        assert!(parse(two_ranks(posted_is_enough, answer).as_bytes()).is_ok());
    }

    #[test]
    fn a_file_cut_anywhere_is_read_or_refused() {
        let refused = (0..SAMPLE.len()).filter(|&end| parse(&SAMPLE.as_bytes()[..end]).is_err()).count();
        // Only the cuts around `num_ranks 3`, and the one after the last brace, leave a whole file.
        assert_eq!(SAMPLE.len() - refused, 4);
    }
}
