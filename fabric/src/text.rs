//! Reading TOML as people save it, with errors that give the line and suggest the nearest key.

use std::fmt;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::limits;

/// What is wrong with a file or a flag, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// The line, from 1, if one is to blame.
    pub line: Option<usize>,
    /// The cause and its remedy.
    pub message: String,
    /// The names that the message is about, by which [`Error::locate`] finds the line.
    subjects: Vec<String>,
}

/// Reads a TOML document. It may have a byte-order mark, any kind of line ending, and keys in any case.
pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    limits::FILE_BYTES.check(text.len() as u64)?;
    let text = normalize(text);
    let document = DeTable::parse(&text).map(|table| Spanned::new(table.span(), in_lower_case(table.into_inner())));
    document.and_then(|document| T::deserialize(toml::Deserializer::from(document))).map_err(|error| Error {
        line: error.span().filter(|span| span.end > 0).map(|span| line_at(&text, span.start)),
        ..Error::new(with_suggestion(error.message()))
    })
}

/// The choice that `word` is most likely a slip for, if any is close.
pub fn nearest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let letters = |text: &str| -> String {
        let letters = text.chars().filter(|letter| !matches!(letter, '-' | '_')).flat_map(char::to_lowercase);
        letters.take(2 * limits::NAME_BYTES.max as usize).collect()
    };
    let word = letters(word);
    let distances = choices.into_iter().map(|choice| (strsim::osa_distance(&word, &letters(choice)), choice));
    let (distance, choice) = distances.min_by_key(|&(distance, _)| distance)?;
    (distance <= word.len().div_ceil(3)).then_some(choice)
}

/// `; did you mean "..."?`, to end a message with, or nothing if no choice is close.
pub fn suggestion<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    nearest(word, choices).map(|choice| format!("; did you mean {choice:?}?")).unwrap_or_default()
}

impl Error {
    /// An error with no line.
    pub fn new(message: impl Into<String>) -> Self {
        Self { line: None, message: message.into(), subjects: Vec::new() }
    }

    /// An error about something that the file names in quotes.
    pub fn about(name: &str, message: impl Into<String>) -> Self {
        Self { subjects: vec![name.to_owned()], ..Self::new(message) }
    }

    /// An error about names that the file lists together, such as the ends of a link.
    pub fn about_all(names: &[String], message: impl Into<String>) -> Self {
        Self { subjects: names.to_vec(), ..Self::new(message) }
    }

    /// Points an error that has no line at one in `text` that quotes what it is about. For one name that is the
    /// first, where it is declared; for several it is the last, since they may have been declared together too.
    #[must_use]
    pub fn locate(mut self, text: &str) -> Self {
        let quotes = |line: &str, name| line.contains(&format!("\"{name}\"")) || line.contains(&format!("'{name}'"));
        let text = normalize(text);
        let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim_start().starts_with('#'));
        let mut lines = lines.filter(|(line, _)| self.subjects.iter().all(|name| quotes(line, name)));
        let found = match self.subjects.len() {
            0 => None,
            1 => lines.next(),
            _ => lines.last(),
        };
        self.line = self.line.or(found.map(|(_, number)| number));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for Error {}

impl From<limits::Exceeded> for Error {
    fn from(exceeded: limits::Exceeded) -> Self {
        Self::new(exceeded.to_string())
    }
}

/// Folds the keys of a document and of the tables in its arrays. Those of a table that stands alone are users' names.
fn in_lower_case(table: DeTable<'_>) -> DeTable<'_> {
    let mut folded = DeTable::new();
    for (mut key, mut value) in table {
        if let DeValue::Array(items) = value.get_mut() {
            for item in items.iter_mut() {
                if let DeValue::Table(inner) = item.get_mut() {
                    *inner = in_lower_case(std::mem::take(inner));
                }
            }
        }
        // A key that is given twice keeps its case, and is refused as unknown.
        let lower = key.get_ref().to_lowercase();
        if !folded.contains_key(lower.as_str()) {
            *key.get_mut() = lower.into();
        } else if *key.get_ref() == lower {
            *key.get_mut() = lower.to_uppercase().into();
        }
        folded.insert(key, value);
    }
    folded
}

fn normalize(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// Adds the nearest choice to serde's "unknown field `a`, expected one of `b`, `c`".
fn with_suggestion(message: &str) -> String {
    let message = message.trim_end().replace("unknown field", "unknown key").replace("missing field", "missing key");
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next().filter(|_| message.starts_with("unknown ")).and_then(|word| nearest(word, quoted)) {
        Some(choice) => format!("{}; did you mean `{choice}`?", message.split(", expected").next().unwrap_or_default()),
        None => message,
    }
}
