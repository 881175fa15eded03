//! Where in the text each step was written, so that errors can point there.

use crate::{Schedule, StepId};

/// An error at the start of a piece of the text.
pub struct ParseError<'a> {
    pub at: &'a str,
    pub message: String,
}

/// A rank's schedule, and where each of its steps was written.
#[derive(Default)]
pub struct RankSource<'a> {
    pub schedule: Schedule,
    pub origins: Vec<Origin<'a>>,
}

pub struct Origin<'a> {
    pub at: &'a str,
    pub label: Option<&'a str>,
}

impl RankSource<'_> {
    pub fn name(&self, step: StepId) -> String {
        self.origins[step as usize]
            .label
            .map_or_else(|| format!("operation {}", step + 1), |label| format!("`{label}`"))
    }
}

/// `a -> b -> a`, shortened if it is long.
pub fn circle<T>(items: &[T], arrow: &str, name: impl Fn(&T) -> String) -> String {
    const SHOWN: usize = 8;
    let more = (items.len() > SHOWN).then(|| format!("{} more, the last of which", items.len() - SHOWN));
    items.iter().take(SHOWN).map(&name).chain(more).chain([name(&items[0])]).collect::<Vec<_>>().join(arrow)
}
