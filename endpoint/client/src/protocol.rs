//! What a program and its endpoint say to each other, and its form on the attach socket.
//!
//! A record is a sequence of little-endian 64-bit words, so that a C struct can be one. `docs/programs.md` has the
//! tables, which are a promise: a change to what a record means needs a new [`VERSION`].

#![allow(missing_docs, reason = "`docs/programs.md` describes each word")]

use genz_collective::CollectiveParams;
use genz_endpoint::{AbortTarget, Envelope};
use genz_fabric::{Span, Time};
use genz_wire::collective::{Activate, Algorithm, DataType, Filter, Kind, Op, Skew, Transfer, Trigger};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

use crate::{Error, ErrorKind};

/// The version of the attach protocol.
pub const VERSION: u64 = 1;

/// The longest record. It has room for a list of more ranks than namespaces can run.
pub const MAX_RECORD_BYTES: usize = 64 << 10;

/// Added to the token of a [`Verb::Join`], this names its group, even before the reply.
pub const BY_TOKEN: u32 = 1 << 31;

/// Stands for "any" or "none" in a word.
const NONE: u64 = u64::MAX;

/// From a program. The `token` is its own name for the operation, and comes back in the reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub token: u64,
    pub verb: Verb,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verb {
    /// The first record, which brings the shared memory's descriptor.
    Hello { version: u64 },
    /// Makes a group of these ranks of the fabric, once each has asked with the same `key` and list.
    Join { key: u64, timeout: Span, ranks: Arc<[u32]> },
    /// Gives a group up.
    Release { group: u32 },
    /// Posts the group's next collective. With `counts`, each rank has its own. One that is `uncounted` is left out of
    /// the count of who came last.
    Post {
        group: u32,
        place: BufferRange,
        ch: bool,
        ahead: bool,
        uncounted: bool,
        params: CollectiveParams,
        counts: Option<Vec<u32>>,
    },
    /// Enters the collective that was posted ahead with this token.
    Enter { group: u32 },
    /// Ends collectives at every member.
    Abort { group: u32, target: AbortTarget },
    /// Sends a tagged message.
    Send { group: u32, place: BufferRange, to: u32, tag: u32 },
    /// Receives one; `None` matches any.
    Receive { group: u32, place: BufferRange, from: Option<u32>, tag: Option<u32> },
    /// Lets the fabric's time pass.
    Sleep { span: Span, computing: bool },
}

/// Where an operation's buffers are in shared memory: the input, the output and a two-phase collective's partial
/// result, each starting at a multiple of 64 bytes after `offset`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BufferRange {
    pub offset: usize,
    pub input_len: usize,
    pub output_len: usize,
}

/// To a program. Every reply but [`Reply::Partial`] is its operation's last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// The answer to [`Verb::Hello`].
    Welcome { version: u64, rank: u32, size: u32, now: Time },
    /// The operation gave no result.
    Failed(Error),
    /// The group is ready.
    Joined { group: u32 },
    /// A collective has its result.
    Completed(Summary),
    /// Its first phase has one.
    Partial(Summary),
    /// A message has come.
    Received(Envelope),
    /// A send or a sleep is over.
    Done,
}

/// What is known of a collective's result besides its bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub responders: u32,
    pub overflow: bool,
    pub invalid: bool,
    pub call_handler: bool,
    pub contributors: Option<Vec<u32>>,
}

impl Verb {
    pub fn group(&mut self) -> Option<&mut u32> {
        match self {
            Self::Release { group } | Self::Enter { group } | Self::Abort { group, .. } => Some(group),
            Self::Post { group, .. } | Self::Send { group, .. } | Self::Receive { group, .. } => Some(group),
            Self::Hello { .. } | Self::Join { .. } | Self::Sleep { .. } => None,
        }
    }

    /// Its buffers, if it has any, and how many bytes of shared memory they span.
    pub fn place(&mut self) -> Option<(&mut BufferRange, usize)> {
        let (place, has_partial) = match self {
            Self::Post { place, params, .. } => (place, params.skew == Skew::TwoPhase),
            Self::Send { place, .. } | Self::Receive { place, .. } => (place, false),
            _ => return None,
        };
        let span = place.output_offset(has_partial) + place.output_len - place.offset;
        Some((place, span))
    }

    pub fn is_answered(&self) -> bool {
        !matches!(self, Self::Release { .. } | Self::Enter { .. } | Self::Abort { .. })
    }
}

impl BufferRange {
    pub fn output_offset(&self, partial: bool) -> usize {
        let skipped = if partial { self.output_len.next_multiple_of(64) } else { 0 };
        self.offset + self.input_len.next_multiple_of(64) + skipped
    }

    fn words(self) -> [u64; 3] {
        [self.offset, self.input_len, self.output_len].map(|bytes| bytes as u64)
    }
}

impl Call {
    pub fn encode(&self) -> Vec<u8> {
        let head = |code: u64, rest: &[&[u64]]| record(code, self.token, rest);
        match self.verb {
            Verb::Hello { version } => head(0, &[&[version]]),
            Verb::Join { key, timeout, ref ranks } => head(1, &[&[key, timeout.as_ns()], &list(ranks)]),
            Verb::Release { group } => head(2, &[&[group.into()]]),
            Verb::Post { group, place, ch, ahead, uncounted, ref params, ref counts } => {
                let (flags, counts) = (bits(&[ch, ahead, counts.is_some(), uncounted]), counts.as_deref().map(list));
                head(
                    3,
                    &[&[group.into()], &place.words(), &[flags], &params_words(params), &counts.unwrap_or_default()],
                )
            }
            Verb::Enter { group } => head(4, &[&[group.into()]]),
            Verb::Abort { group, target: AbortTarget::Token(token) } => record(5, token, &[&[group.into(), 0]]),
            Verb::Abort { group, target: AbortTarget::Oldest } => head(5, &[&[group.into(), 1]]),
            Verb::Abort { group, target: AbortTarget::All } => head(5, &[&[group.into(), 2]]),
            Verb::Send { group, place, to, tag } => {
                head(6, &[&[group.into()], &place.words(), &[to.into(), tag.into()]])
            }
            Verb::Receive { group, place, from, tag } => {
                head(7, &[&[group.into()], &place.words(), &[from, tag].map(optional)])
            }
            Verb::Sleep { span, computing } => head(8, &[&[span.as_ns(), computing.into()]]),
        }
    }

    /// Words after those that a verb has are ignored.
    pub fn parse(record: &[u8]) -> Option<Self> {
        let mut words = Words(record);
        let (code, token) = (words.word()?, words.word()?);
        let verb = match code {
            0 => Verb::Hello { version: words.word()? },
            1 => Verb::Join { key: words.word()?, timeout: Span::from_ns(words.word()?), ranks: words.list()?.into() },
            2 => Verb::Release { group: words.number()? },
            3 => {
                let (group, place, [ch, ahead, has_counts, uncounted]) =
                    (words.number()?, words.place()?, words.bits()?);
                let (params, counts) = (words.params()?, if has_counts { Some(words.list()?) } else { None });
                Verb::Post { group, place, ch, ahead, uncounted, params, counts }
            }
            4 => Verb::Enter { group: words.number()? },
            5 => {
                let targets = [AbortTarget::Token(token), AbortTarget::Oldest, AbortTarget::All];
                Verb::Abort { group: words.number()?, target: *targets.get(words.number::<usize>()?)? }
            }
            6 => {
                Verb::Send { group: words.number()?, place: words.place()?, to: words.number()?, tag: words.number()? }
            }
            7 => {
                let (group, place) = (words.number()?, words.place()?);
                Verb::Receive { group, place, from: words.optional()?, tag: words.optional()? }
            }
            8 => Verb::Sleep { span: Span::from_ns(words.word()?), computing: words.word()? != 0 },
            _ => return None,
        };
        Some(Self { token, verb })
    }
}

impl Reply {
    pub(crate) fn unexpected(&self) -> Error {
        Error::disconnected(format_args!("the endpoint's reply does not fit the call: {self:?}"))
    }

    pub fn encode(&self, token: u64) -> Vec<u8> {
        let head = |code: u64, rest: &[&[u64]]| record(code, token, rest);
        match *self {
            Self::Welcome { version, rank, size, now } => head(0, &[&[version, rank.into(), size.into(), now.as_ns()]]),
            Self::Failed(Error { kind, rank, ref missing, ref message }) => {
                [head(1, &[&[kind as u64, optional(rank)], &list(missing)]), message.clone().into_bytes()].concat()
            }
            Self::Joined { group } => head(2, &[&[group.into()]]),
            Self::Completed(ref summary) | Self::Partial(ref summary) => {
                let flags = [summary.overflow, summary.invalid, summary.call_handler, summary.contributors.is_some()];
                let contributors = list(summary.contributors.as_deref().unwrap_or_default());
                head(if self.is_last() { 3 } else { 4 }, &[&[summary.responders.into(), bits(&flags)], &contributors])
            }
            Self::Received(Envelope { from, tag, len }) => head(5, &[&[from.into(), tag.into(), len as u64]]),
            Self::Done => head(6, &[]),
        }
    }

    /// The token and the reply.
    pub fn parse(record: &[u8]) -> Option<(u64, Self)> {
        let mut words = Words(record);
        let (code, token) = (words.word()?, words.word()?);
        let reply = match code {
            0 => {
                let (version, rank, size) = (words.word()?, words.number()?, words.number()?);
                Self::Welcome { version, rank, size, now: Time::ZERO + Span::from_ns(words.word()?) }
            }
            1 => Self::Failed(Error {
                kind: *ErrorKind::ALL.get(words.number::<usize>()?)?,
                rank: words.optional()?,
                missing: words.list()?,
                message: String::from_utf8_lossy(words.0).into_owned(),
            }),
            2 => Self::Joined { group: words.number()? },
            3 | 4 => {
                let (responders, [overflow, invalid, call_handler, skewed]) = (words.number()?, words.bits()?);
                let contributors = Some(words.list()?).filter(|_| skewed);
                let summary = Summary { responders, overflow, invalid, call_handler, contributors };
                if code == 3 { Self::Completed(summary) } else { Self::Partial(summary) }
            }
            5 => Self::Received(Envelope { from: words.number()?, tag: words.number()?, len: words.number()? }),
            6 => Self::Done,
            _ => return None,
        };
        Some((token, reply))
    }

    pub fn is_last(&self) -> bool {
        !matches!(self, Self::Partial(_))
    }
}

fn record(code: u64, token: u64, rest: &[&[u64]]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(256);
    for word in [code, token].iter().chain(rest.iter().copied().flatten()) {
        bytes.extend_from_slice(&word.to_le_bytes());
    }
    bytes
}

fn list(ranks: &[u32]) -> Vec<u64> {
    std::iter::once(ranks.len() as u64).chain(ranks.iter().map(|&rank| rank.into())).collect()
}

fn bits(flags: &[bool]) -> u64 {
    flags.iter().rev().fold(0, |word, &flag| word << 1 | u64::from(flag))
}

fn optional(value: Option<u32>) -> u64 {
    value.map_or(NONE, u64::from)
}

fn params_words(params: &CollectiveParams) -> Vec<u64> {
    let (filter, reference) = params.filter.map_or((0, [0; 32]), |(filter, value)| (filter.code(), value));
    let what = [params.kind.code(), params.data_type.code(), params.op.code()].map(u64::from);
    let sizes = [params.root, params.count, params.algorithm.code().into(), params.tiles].map(u64::from);
    let how =
        [params.transfer.code(), params.skew.code(), params.trigger.code(), params.activate.code()].map(u64::from);
    let reference: Vec<_> = reference.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
    [&what[..], &sizes, &how, &[params.quorum.into(), params.grace.as_ns(), filter.into()], &reference].concat()
}

/// The unread part of a record.
struct Words<'a>(&'a [u8]);

impl Words<'_> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (&first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(first)
    }

    fn word(&mut self) -> Option<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        self.word()?.try_into().ok()
    }

    fn optional(&mut self) -> Option<Option<u32>> {
        let word = self.word()?;
        if word == NONE { Some(None) } else { word.try_into().ok().map(Some) }
    }

    fn bits<const N: usize>(&mut self) -> Option<[bool; N]> {
        self.word().map(|word| std::array::from_fn(|bit| word >> bit & 1 == 1))
    }

    fn list(&mut self) -> Option<Vec<u32>> {
        (0..self.word()?).map(|_| self.number()).collect()
    }

    fn place(&mut self) -> Option<BufferRange> {
        // Small enough that sums of them cannot overflow.
        let mut bytes = || self.number().filter(|&bytes| bytes < usize::MAX / 8);
        Some(BufferRange { offset: bytes()?, input_len: bytes()?, output_len: bytes()? })
    }

    fn params(&mut self) -> Option<CollectiveParams> {
        Some(CollectiveParams {
            kind: Kind::from_code(self.number()?)?,
            data_type: DataType::from_code(self.number()?)?,
            op: Op::from_code(self.number()?)?,
            root: self.number()?,
            count: self.number()?,
            counts: 0,
            algorithm: Algorithm::from_code(self.number()?)?,
            tiles: self.number()?,
            transfer: Transfer::from_code(self.number()?)?,
            skew: Skew::from_code(self.number()?)?,
            trigger: Trigger::from_code(self.number()?)?,
            activate: Activate::from_code(self.number()?)?,
            quorum: self.number()?,
            grace: Span::from_ns(self.word()?),
            filter: match (self.number()?, self.bytes()?) {
                (0, _) => None,
                (code, reference) => Some((Filter::from_code(code)?, reference)),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_survive_the_socket_and_no_cut_one_is_taken() {
        let place = BufferRange { offset: 64, input_len: 3, output_len: 9 };
        let filter = Some((Filter::Gt, [7; 32]));
        let params = CollectiveParams {
            filter,
            skew: Skew::Solo,
            quorum: 3,
            tiles: 2,
            ..CollectiveParams::new(Kind::MapReduce, 5)
        };
        for verb in [
            Verb::Hello { version: VERSION },
            Verb::Join { key: 9, timeout: Span::from_ms(1), ranks: [2, 0].into() },
            Verb::Release { group: 1 },
            Verb::Post { group: 1, place, ch: false, ahead: true, uncounted: false, params, counts: None },
            Verb::Post { group: 1, place, ch: true, ahead: false, uncounted: true, params, counts: Some(vec![3, 0]) },
            Verb::Enter { group: 1 },
            Verb::Abort { group: 1, target: AbortTarget::Token(4) },
            Verb::Abort { group: 1, target: AbortTarget::All },
            Verb::Send { group: 1, place, to: 2, tag: u32::MAX },
            Verb::Receive { group: 1, place, from: None, tag: Some(u32::MAX) },
            Verb::Sleep { span: Span::from_us(2), computing: true },
        ] {
            let call = Call { token: 4, verb };
            let record = call.encode();
            assert!((0..record.len()).all(|len| Call::parse(&record[..len]).is_none()), "{call:?}");
            assert_eq!(Call::parse(&record), Some(call));
        }
    }

    #[test]
    fn replies_survive_the_socket() {
        for reply in [
            Reply::Welcome { version: VERSION, rank: 1, size: 2, now: Time::from_ps(3_000) },
            Reply::Failed(Error { missing: vec![1, 5], ..Error::new(ErrorKind::Timeout, "late") }),
            Reply::Joined { group: 3 },
            Reply::Completed(Summary { responders: 2, invalid: true, ..Summary::default() }),
            Reply::Partial(Summary { contributors: Some(vec![0]), ..Summary::default() }),
            Reply::Received(Envelope { from: 1, tag: 2, len: 3 }),
            Reply::Done,
        ] {
            assert_eq!(Reply::parse(&reply.encode(8)), Some((8, reply)));
        }
    }
}
