//! Reading text and TOML as people save it, with errors that give the line and suggest the nearest key.

use std::fmt;
use std::ops::Range;

use encoding_rs::{UTF_8, WINDOWS_1252};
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

/// What is wrong, and at which bytes of a text.
pub type Flaw = (Range<usize>, String);

/// The text of a file, in the encoding that its byte-order mark names or else in UTF-8. Every line ends in `\n` alone.
pub fn decode(file: &[u8]) -> String {
    // Release 0.1 read files in Latin-1 too, and what was stored with it must open whole.
    let unmarked = if str::from_utf8(file).is_ok() { UTF_8 } else { WINDOWS_1252 };
    normalize(&unmarked.decode(file).0)
}

/// Parses a TOML document, and puts its keys in their [plain](plain_key) form.
pub fn parse_toml(text: &str) -> Result<Spanned<DeTable<'_>>, Flaw> {
    let mut document = DeTable::parse(text).map_err(|error| {
        let (span, why) = flaw(error);
        // Text pasted from a web page may have no-break spaces, and then the line looks right.
        let line = text.lines().nth(line_at(text, span.start) - 1).unwrap_or_default();
        match line.chars().find(|letter| letter.is_whitespace() && !letter.is_ascii()) {
            Some(space) => (span, format!("{why}; this line has U+{:04X}, which is not a plain space", space as u32)),
            None => (span, why),
        }
    })?;
    fold_keys(document.get_mut()).map(|()| document)
}

/// Reads a TOML document into a type. It may have a byte-order mark, any kind of line ending, and keys in any case.
pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    limits::FILE_BYTES.check(text.len() as u64)?;
    let text = normalize(text);
    let read = parse_toml(&text).and_then(|document| T::deserialize(toml::Deserializer::from(document)).map_err(flaw));
    read.map_err(|(span, why)| Error {
        line: (span.end > 0).then(|| line_at(&text, span.start)),
        ..Error::new(with_suggestion(&why))
    })
}

/// A key or a flag as the manual writes it: in lower case, with hyphens.
pub fn plain_key(key: &str) -> String {
    key.trim().trim_start_matches('-').to_lowercase().replace('_', "-")
}

/// The line, from 1, that a byte is on.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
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

fn flaw(error: toml::de::Error) -> Flaw {
    (error.span().unwrap_or(0..0), error.message().to_owned())
}

fn fold_keys(table: &mut DeTable<'_>) -> Result<(), Flaw> {
    for (mut key, mut value) in std::mem::take(table) {
        *key.get_mut() = plain_key(key.get_ref()).into();
        if table.contains_key(key.get_ref().as_ref()) {
            return Err((key.span(), format!("{:?} is given twice", key.get_ref())));
        }
        // The keys of `hosts` are users' names for their machines.
        if key.get_ref() != "hosts" {
            fold_within(value.get_mut())?;
        }
        table.insert(key, value);
    }
    Ok(())
}

fn fold_within(value: &mut DeValue<'_>) -> Result<(), Flaw> {
    match value {
        DeValue::Table(table) => fold_keys(table),
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| fold_within(item.get_mut())),
        _ => Ok(()),
    }
}

fn normalize(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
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
