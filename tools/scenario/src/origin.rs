//! Where in a file a table was written, for errors that are found only once the whole scenario is known.

use std::fmt::{self, Display};
use std::sync::Arc;

use crate::Error;

/// A scenario file's name and text.
pub(super) struct Source {
    pub name: String,
    pub text: String,
}

/// A table, and the offset in the text that errors point at.
///
/// It is empty for what was built in code. It is no part of a table's value, so all are equal.
#[derive(Clone, Default)]
pub struct Origin(Option<(Arc<Table>, usize)>);

struct Table {
    source: Arc<Source>,
    /// Each key's offset in the text.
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
        Self(Some((Arc::new(Table { source: Arc::clone(source), keys }), start)))
    }

    /// The line of this key, if the table has it.
    pub fn at(&self, key: &str) -> Self {
        Self(self.0.as_ref().map(|(table, start)| {
            let found = table.keys.iter().find(|(known, _)| known == key);
            (Arc::clone(table), found.map_or(*start, |&(_, offset)| offset))
        }))
    }

    /// Points an error here.
    pub fn locate(&self, error: Error) -> Error {
        match (&self.0, &error) {
            (Some((table, offset)), Error::Input(why)) => table.source.point(*offset, why),
            _ => error,
        }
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
        f.write_str(self.0.as_ref().map_or("code", |(table, _)| &table.source.name))
    }
}
