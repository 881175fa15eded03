//! Case files: good packets with their fields, and bad ones with the error expected.

use std::io::Read;

use genz_capture::{Lines, ReadError, from_hex};
use genz_wire::Operation;
use genz_wire::format::{Format, Origin};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::rules::Rule;

/// The version of a case that names none. Adding a member does not change it.
const VERSION: u32 = 1;

/// One packet, and what a codec must make of it.
#[derive(Clone, Debug)]
pub struct Case {
    /// Its file and line, and what it is about.
    pub name: String,
    /// The rule that it tests.
    pub rule: Rule,
    /// The packet.
    pub bytes: Vec<u8>,
    /// What it decodes to.
    pub expected: Expected,
}

/// What a packet decodes to.
#[derive(Clone, Debug)]
pub enum Expected {
    /// No error, this format, and at least these fields.
    Good {
        /// The operation's name.
        format: String,
        /// As `genz decode --json` writes them.
        fields: Map<String, Value>,
    },
    /// An error of this kind.
    Bad(String),
}

/// The cases that come with the program.
pub fn built_in() -> Vec<Case> {
    let files = [
        ("genz-1.1.jsonl", include_str!("../../cases/genz-1.1.jsonl")),
        ("project.jsonl", include_str!("../../cases/project.jsonl")),
        ("edges.jsonl", include_str!("../../cases/edges.jsonl")),
    ];
    files.iter().flat_map(|(name, text)| read(name, text.as_bytes()).expect("the built-in cases are sound")).collect()
}

/// Reads a file of cases, one JSON object a line.
pub fn read(file_name: &str, input: impl Read) -> Result<Vec<Case>, ReadError> {
    let (mut lines, mut cases) = (Lines::new(input), Vec::new());
    while let Some(text) = lines.next_line()? {
        if !text.trim().is_empty() && !text.trim_start().starts_with('#') {
            cases.push(case(&text, format!("{file_name}:{}", lines.number())).map_err(|problem| lines.error(problem))?);
        }
    }
    Ok(cases)
}

/// The rule that an error of this kind falls under.
pub(super) fn rule_of_error(kind: &str) -> Option<Rule> {
    let kinds = [
        ("pcrc", Rule::W3),
        ("ecrc", Rule::W4),
        ("truncated", Rule::W5),
        ("malformed", Rule::W6),
        ("unsupported", Rule::W7),
    ];
    kinds.into_iter().find(|known| known.0 == kind).map(|known| known.1)
}

/// Read before the rest of a line, which another version may lay out differently.
#[derive(Deserialize)]
struct Versioned {
    version: Option<u32>,
}

#[derive(Deserialize)]
struct Line {
    rule: Option<Rule>,
    about: Option<String>,
    hex: String,
    format: Option<String>,
    fields: Option<Map<String, Value>>,
    error: Option<String>,
}

fn case(text: &str, place: String) -> Result<Case, String> {
    if let Ok(Versioned { version: Some(version) }) = serde_json::from_str(text)
        && version != VERSION
    {
        return Err(format!("it is a case of version {version}, and this program reads version {VERSION}"));
    }
    let line: Line = serde_json::from_str(text).map_err(|error| error.to_string().replace("line 1 ", ""))?;
    let bytes = from_hex(&line.hex)?;
    let name = match line.about.as_ref().or(line.format.as_ref()) {
        _ if bytes.is_empty() => return Err("\"hex\" is empty".to_owned()),
        Some(about) => format!("{place} ({about})"),
        None => place,
    };
    let (usual, expected) = match (line.error, line.format, line.fields) {
        (Some(kind), ..) => {
            let rule =
                rule_of_error(&kind).ok_or("\"error\" is one of pcrc, ecrc, truncated, malformed and unsupported")?;
            (rule, Expected::Bad(kind))
        }
        (None, Some(format), Some(fields)) => {
            let operation = Operation::named(&format).ok_or_else(|| format!("unknown format {format:?}"))?;
            let rule = match Format::of(operation).origin() {
                Origin::GenZ => Rule::W1,
                Origin::Project => Rule::W10,
                _ => Rule::W9,
            };
            (rule, Expected::Good { format: operation.name().to_owned(), fields })
        }
        _ => return Err("a case needs either \"error\", or \"format\" and \"fields\"".to_owned()),
    };
    Ok(Case { name, rule: line.rule.unwrap_or(usual), bytes, expected })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_members_are_ignored_and_another_version_is_refused() {
        let count = |line: &str| read("a", line.as_bytes()).map(|cases| cases.len()).map_err(|error| error.to_string());
        assert_eq!(count(r#"{"version": 1, "hex": "80", "error": "truncated", "note": []}"#), Ok(1));
        assert_eq!(
            count(r#"{"version": 2, "packets": []}"#).unwrap_err(),
            "line 1: it is a case of version 2, and this program reads version 1"
        );
    }
}
