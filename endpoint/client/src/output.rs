//! What collectives and receives give.

use std::ops::Deref;

use crate::Error;
use crate::element::Stored;
use crate::protocol::Reply;
use crate::session::Answer;

/// A collective's result at one member. It dereferences to its elements.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output<T> {
    /// Empty at a member that gets nothing.
    pub data: Vec<T>,
    /// How many members have a part in it.
    pub responders: u32,
    /// The ranks in the first phase, unless the skew mode is `wait`.
    pub contributors: Option<Vec<u32>>,
    /// Finite floats gave an infinity.
    pub overflow: bool,
    /// Floats that were not NaN gave one.
    pub invalid: bool,
}

/// A message that has been received.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message<T> {
    /// The sender's rank.
    pub from: u32,
    /// The sender's tag.
    pub tag: u32,
    /// What it sent.
    pub data: Vec<T>,
}

impl<T: Stored> Output<T> {
    pub(crate) fn decode((reply, bytes): Answer) -> Result<Self, Error> {
        match reply {
            Reply::Completed(summary) | Reply::Partial(summary) => Ok(Self {
                data: T::from_bytes(bytes),
                responders: summary.responders,
                contributors: summary.contributors,
                overflow: summary.overflow,
                invalid: summary.invalid,
            }),
            other => Err(other.unexpected()),
        }
    }
}

impl<T> Deref for Output<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.data
    }
}
