//! GOAL's grammar. One word of lookahead decides every choice, so the first error is final and says what was expected.

use genz_fabric::Span;
use nom::branch::alt;
use nom::bytes::complete::{tag, take_till, take_until, take_while1};
use nom::character::complete::anychar;
use nom::combinator::{eof, recognize};
use nom::multi::many0_count;
use nom::{IResult, Parser};

use super::source::ParseError;
use crate::{Action, Area, Region};

/// The most ranks that a file may have.
const MAX_RANKS: u32 = 1 << 16;
/// The longest message that a file may have.
const MAX_MESSAGE_BYTES: usize = genz_fabric::limits::VECTOR_BYTES.max as usize;

/// `rank R { ... }`.
pub(super) struct Block<'a> {
    pub at: &'a str,
    pub rank: u32,
    pub statements: Vec<Statement<'a>>,
}

pub(super) enum Statement<'a> {
    Operation { at: &'a str, label: Option<&'a str>, action: Action, cpu: u8, nic: u8 },
    Dependency { waiter: &'a str, on: &'a str, only_started: bool },
}

/// The number of ranks, and the blocks in the order written.
pub(super) fn file(text: &str) -> Result<(u32, Vec<Block<'_>>), ParseError<'_>> {
    let mut words = Words { rest: text };
    words.keyword("num_ranks")?;
    let expected = format!("a number of ranks from 1 to {MAX_RANKS}");
    let ranks = words.number(&expected, |ranks| (1..=MAX_RANKS).contains(ranks))?;
    let mut grammar = Grammar { words, ranks, a_rank: format!("a rank from 0 to {}", ranks - 1) };
    let mut blocks = Vec::new();
    while !grammar.words.peek()?.is_empty() {
        blocks.push(grammar.block()?);
    }
    Ok((ranks, blocks))
}

struct Grammar<'a> {
    words: Words<'a>,
    ranks: u32,
    a_rank: String,
}

impl<'a> Grammar<'a> {
    fn block(&mut self) -> Result<Block<'a>, ParseError<'a>> {
        let at = self.words.keyword("rank")?;
        let rank = self.rank()?;
        self.words.keyword("{")?;
        let mut statements = Vec::new();
        while !self.words.skip("}")? {
            statements.push(self.statement()?);
        }
        Ok(Block { at, rank, statements })
    }

    fn statement(&mut self) -> Result<Statement<'a>, ParseError<'a>> {
        let first = self.words.value("a label, an operation or `}`", label)?;
        if self.words.skip(":")? {
            let verb = self.words.part(char::is_alphabetic)?;
            return self.operation(first, Some(first), verb);
        }
        for (keyword, only_started) in [("requires", false), ("irequires", true)] {
            if self.words.skip(keyword)? {
                let on = self.words.value("a label", label)?;
                return Ok(Statement::Dependency { waiter: first, on, only_started });
            }
        }
        if ["send", "recv", "calc"].iter().any(|verb| first.eq_ignore_ascii_case(verb)) {
            return self.operation(first, None, first);
        }
        Err(unexpected(self.words.peek()?, "`:`, `requires` or `irequires`"))
    }

    fn operation(
        &mut self,
        at: &'a str,
        label: Option<&'a str>,
        verb: &'a str,
    ) -> Result<Statement<'a>, ParseError<'a>> {
        let mut action = self.action(verb)?;
        let (mut cpu, mut nic) = (0, 0);
        loop {
            if self.words.option("cpu")? {
                cpu = self.words.number("a number from 0 to 255", |_| true)?;
            } else if self.words.option("nic")? {
                nic = self.words.number("a number from 0 to 255", |_| true)?;
            } else if self.words.option("tag")? {
                self.tag(&mut action)?;
            } else {
                return Ok(Statement::Operation { at, label, action, cpu, nic });
            }
        }
    }

    fn action(&mut self, verb: &'a str) -> Result<Action, ParseError<'a>> {
        match verb.to_ascii_lowercase().as_str() {
            "send" => {
                let from = self.size()?;
                self.words.keyword("to")?;
                Ok(Action::Send { to: self.rank()?, tag: 0, from })
            }
            "recv" => {
                let into = self.size()?;
                self.words.keyword("from")?;
                let from = self.words.number(&self.a_rank, |&rank: &i64| (-1..self.ranks.into()).contains(&rank))?;
                let from = u32::try_from(from).ok();
                Ok(Action::Recv { from, tag: Some(0), into })
            }
            "calc" => Ok(Action::Calc(Span::from_ns(self.words.number("a whole number of nanoseconds", |_| true)?))),
            _ => Err(unexpected(verb, "`send`, `recv` or `calc`")),
        }
    }

    fn tag(&mut self, action: &mut Action) -> Result<(), ParseError<'a>> {
        let at = self.words.rest;
        // LogGOPSim keeps the low 32 bits, and a receive with all of them set takes any tag.
        let low = self.words.number("a tag, or -1", |tag: &i128| (-1..=u64::MAX.into()).contains(tag))? as u32;
        match action {
            Action::Send { tag, .. } => *tag = low,
            Action::Recv { tag, .. } => *tag = Some(low).filter(|&tag| tag != u32::MAX),
            _ => return Err(ParseError { at, message: "a `calc` has no tag".into() }),
        }
        Ok(())
    }

    fn rank(&mut self) -> Result<u32, ParseError<'a>> {
        self.words.number(&self.a_rank, |&rank| rank < self.ranks)
    }

    fn size(&mut self) -> Result<Region, ParseError<'a>> {
        const A_SIZE: &str = "a size of at most 16 GiB, such as `8b`";
        let (at, len) = (self.words.peek()?, self.words.number(A_SIZE, |&len| len <= MAX_MESSAGE_BYTES)?);
        if !self.words.prefix("b")? {
            return Err(unexpected(at, A_SIZE));
        }
        Ok(Region::new(Area::Scratch, 0, len))
    }
}

/// The text as words and punctuation marks. The empty word is the end.
#[derive(Clone, Copy)]
struct Words<'a> {
    rest: &'a str,
}

impl<'a> Words<'a> {
    fn next(&mut self) -> Result<&'a str, ParseError<'a>> {
        match (blank, word).parse(self.rest) {
            Ok((rest, (_, word))) if !(word == "/" && rest.starts_with('*')) => {
                self.rest = rest;
                Ok(word)
            }
            outcome => {
                let at = outcome.map_or(self.rest, |(_, (_, slash))| slash);
                Err(ParseError { at, message: "this comment is never closed with `*/`".into() })
            }
        }
    }

    fn peek(mut self) -> Result<&'a str, ParseError<'a>> {
        self.next()
    }

    /// Takes the keyword if it is next.
    fn skip(&mut self, keyword: &str) -> Result<bool, ParseError<'a>> {
        let mut ahead = *self;
        let found = ahead.next()?.eq_ignore_ascii_case(keyword);
        if found {
            *self = ahead;
        }
        Ok(found)
    }

    /// Takes the first `len` bytes of the next word. LogGOPSim needs no space between a keyword and a number.
    fn split(&mut self, len: usize) -> Result<&'a str, ParseError<'a>> {
        let start = nom::Offset::offset(self.rest, self.peek()?);
        let (part, rest) = self.rest[start..].split_at(len);
        self.rest = rest;
        Ok(part)
    }

    /// The start of the next word, as far as it `fits`, or else all of it.
    fn part(&mut self, fits: impl Fn(char) -> bool) -> Result<&'a str, ParseError<'a>> {
        let word = self.peek()?;
        self.split(word.find(|c| !fits(c)).filter(|&len| len > 0).unwrap_or(word.len()))
    }

    /// Takes the keyword if the next word begins with it.
    fn prefix(&mut self, keyword: &str) -> Result<bool, ParseError<'a>> {
        let found = self.peek()?.get(..keyword.len()).is_some_and(|start| start.eq_ignore_ascii_case(keyword));
        self.split(if found { keyword.len() } else { 0 }).map(|_| found)
    }

    /// As `prefix`, unless the word is a label that begins the next statement.
    fn option(&mut self, keyword: &str) -> Result<bool, ParseError<'a>> {
        let mut ahead = *self;
        let is_label =
            ahead.next().is_ok() && (ahead.skip(":")? || ahead.skip("requires")? || ahead.skip("irequires")?);
        Ok(!is_label && self.prefix(keyword)?)
    }

    fn keyword(&mut self, keyword: &str) -> Result<&'a str, ParseError<'a>> {
        let word = self.peek()?;
        if self.prefix(keyword)? { Ok(word) } else { Err(unexpected(word, &format!("`{keyword}`"))) }
    }

    fn value<T>(&mut self, expected: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T, ParseError<'a>> {
        let word = self.next()?;
        read(word).ok_or_else(|| unexpected(word, expected))
    }

    fn number<T: std::str::FromStr>(&mut self, expected: &str, fits: impl Fn(&T) -> bool) -> Result<T, ParseError<'a>> {
        let digits = self.part(|c| !c.is_alphabetic())?;
        digits.parse().ok().filter(fits).ok_or_else(|| unexpected(digits, expected))
    }
}

fn blank(text: &str) -> IResult<&str, usize> {
    let line_comment = recognize((tag("//"), take_till(|c| c == '\n' || c == '\r')));
    let block_comment = recognize((tag("/*"), take_until("*/"), tag("*/")));
    many0_count(alt((take_while1(char::is_whitespace), line_comment, block_comment))).parse(text)
}

fn word(text: &str) -> IResult<&str, &str> {
    alt((take_while1(|c: char| c.is_alphanumeric() || "_-.".contains(c)), recognize(anychar), eof)).parse(text)
}

fn label(word: &str) -> Option<&str> {
    word.starts_with(|c: char| c.is_alphabetic() || c == '_').then_some(word)
}

fn unexpected<'a>(word: &'a str, expected: &str) -> ParseError<'a> {
    let shown: String = word.chars().take(40).flat_map(char::escape_debug).collect();
    let found = if word.is_empty() { "the end of the file".into() } else { format!("`{shown}`") };
    ParseError { at: word, message: format!("expected {expected}, found {found}") }
}
