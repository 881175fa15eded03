//! Where in a file a table was written, for errors that are found only once the whole scenario is known.

use std::fmt::{self, Display};
use std::sync::Arc;

use crate::Error;

/// A scenario file's name and text.
pub(super) struct Source {
    pub name: String,
    pub text: String,
}

/// Empty for what was built in code. It is no part of a table's value, so all are equal.
#[derive(Clone, Default)]
pub(crate) struct Origin(Option<Arc<Table>>);

struct Table {
    source: Arc<Source>,
    /// The offsets in the text of the table, and of each of its keys.
    start: usize,
    keys: Vec<(String, usize)>,
}

impl Source {
    /// An error that shows the line at `offset`.
    pub fn point(&self, offset: usize, why: impl Display) -> Error {
        let Self { name, text } = self;
        let number = text[..text.floor_char_boundary(offset)].matches('\n').count() + 1;
        let line: String = text.lines().nth(number - 1).unwrap_or("").trim().chars().take(100).collect();
        Error::Input(format!("{name}:{number}: {why}\n    {}", line.replace(char::is_control, " ")))
    }
}

impl Origin {
    pub(super) fn new(source: &Arc<Source>, start: usize, keys: Vec<(String, usize)>) -> Self {
        Self(Some(Arc::new(Table { source: Arc::clone(source), start, keys })))
    }

    /// Points an error at the key that it mentions first, or else at the table.
    pub fn locate(&self, error: Error) -> Error {
        let (Some(table), Error::Input(why)) = (&self.0, &error) else { return error };
        let mut words = why.split(|letter: char| !letter.is_alphanumeric() && letter != '-');
        let key = words.find_map(|word| table.keys.iter().find(|(key, _)| key == word));
        table.source.point(key.map_or(table.start, |&(_, offset)| offset), why)
    }
}

impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Origin {}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.as_ref().map_or("code", |table| &table.source.name))
    }
}
