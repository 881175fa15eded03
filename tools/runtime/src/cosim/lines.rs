//! The protocol's lines of text: those that a command is told, and those that it answers.

use std::fmt::Display;
use std::str::FromStr;

use genz_capture::{from_hex, to_hex};
use genz_fabric::Time;
use genz_wire::collective::Kind;

use super::{Completion, Feature, Input, Join, Neighbour, Offer, Post};

/// It changes only if a line changes its meaning. New lines and keys may be added at any time.
const VERSION: u32 = 1;

/// A line from a command.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Offer(Offer),
    Packet(Vec<u8>),
    Done(Completion),
    /// The last line of every answer.
    Wait(Option<Time>),
}

/// The first line.
pub(super) fn start(node: &str) -> String {
    format!("start 0 version={VERSION} node={node}\n")
}

/// The line for an input.
pub(super) fn encode(now: Time, input: Input<'_>) -> String {
    let now = now.as_ps();
    match input {
        Input::Plan(json) => format!("plan {now} {json}\n"),
        Input::Join(join) => format!("join {now} {}\n", encode_join(join)),
        Input::Leave(group) => format!("leave {now} group={group}\n"),
        Input::Packet(packet) => format!("packet {now} {}\n", to_hex(packet)),
        Input::Wake => format!("wake {now}\n"),
        Input::Post(post) => format!("post {now} {}\n", encode_post(post)),
        Input::Abort(group) => format!("abort {now} group={group}\n"),
        Input::AllAbort(group) => format!("all-abort {now} group={group}\n"),
    }
}

fn encode_join(join: &Join) -> String {
    let Join { group, epoch, akey, window, lanes, first_collective, poll_ns, give_up_ns, timeout_ns, .. } = join;
    let Join { size, context, .. } = join;
    let list = |all: &[Neighbour]| Vec::from_iter(all.iter().map(|it| format!("{}:{}", it.address.0, it.context)));
    format!(
        "group={group} epoch={epoch} akey={akey} window={window} lanes={lanes} first_collective={first_collective} \
         poll_ns={poll_ns} give_up_ns={give_up_ns} timeout_ns={timeout_ns} size={size} rank={} address={} \
         context={context} parent={} children={}",
        join.rank.map_or(String::new(), |rank| rank.to_string()),
        join.address.0,
        list(join.parent.as_slice()).concat(),
        list(&join.children).join(","),
    )
}

fn encode_post(post: &Post) -> String {
    let Post { group, collective, kind, data_type, op, root, count, algorithm, transfer, output_bytes, .. } = post;
    let (filter, reference) = post.filter.map(|(filter, value)| (filter.name(), to_hex(&value))).unwrap_or_default();
    format!(
        "group={group} collective={collective} kind={kind} type={data_type} op={op} filter={filter} \
         reference={reference} root={root} count={count} algorithm={algorithm} transfer={transfer} ch={} \
         output_bytes={output_bytes} input={}",
        u8::from(post.ch),
        to_hex(&post.input),
    )
}

/// Reads a line that is neither blank nor a comment.
pub(super) fn parse(line: &str) -> Result<Answer, String> {
    let words = Vec::from_iter(line.split_ascii_whitespace());
    match words[..] {
        ["wait"] => Ok(Answer::Wait(None)),
        ["wait", until] => match until.parse() {
            Ok(ps) => Ok(Answer::Wait(Some(Time::from_ps(ps)))),
            Err(_) => Err("a time is a whole number of picoseconds".into()),
        },
        ["packet", hex] => from_hex(hex).map(Answer::Packet),
        ["done", ref pairs @ ..] => parse_done(pairs).map(Answer::Done),
        ["offer", ref pairs @ ..] => parse_offer(pairs).map(Answer::Offer),
        ["wait", ..] => Err("`wait` takes one time, or none".into()),
        ["packet", ..] => Err("`packet` takes one word of hex, and no time".into()),
        _ => {
            Err("a line starts with packet, done, offer or wait; start any other with #, or use standard error".into())
        }
    }
}

fn parse_done(pairs: &[&str]) -> Result<Completion, String> {
    let mut done = Completion::default();
    for pair in pairs {
        let (key, text) = split(pair)?;
        let flag = || value::<u8>(key, text).map(|bit| bit != 0);
        match key {
            "group" => done.group = value(key, text)?,
            "collective" => done.collective = value(key, text)?,
            "responders" => done.responders = value(key, text)?,
            "ch" => done.ch = flag()?,
            "overflow" => done.overflow = flag()?,
            "invalid" => done.invalid = flag()?,
            "output" => done.output = from_hex(text)?,
            "cause" => done.cause = Some(value(key, text)?),
            "rank" => done.rank = Some(value(key, text)?),
            "all" => done.all = flag()?,
            _ => return Err(format!("`done` has no key {key:?}")),
        }
    }
    Ok(done)
}

fn parse_offer(pairs: &[&str]) -> Result<Offer, String> {
    let mut offer = Offer::default();
    for pair in pairs {
        let (key, text) = split(pair)?;
        match key {
            "version" if value(key, text) == Ok(VERSION) => {}
            "version" => return Err(format!("this program speaks version {VERSION}")),
            "kinds" => offer.kinds = values(key, text)?,
            "types" => offer.types = values(key, text)?,
            "ops" => offer.ops = values(key, text)?,
            "features" => offer.features = values(key, text)?,
            "children" => offer.children = value(key, text)?,
            "window" => offer.window = value(key, text)?,
            "lanes" => offer.lanes = value(key, text)?,
            _ => return Err(format!("`offer` has no key {key:?}")),
        }
    }
    if offer.kinds.is_empty() || offer.kinds.iter().copied().any(Kind::is_control) {
        return Err("`kinds` needs at least one collective, and no control message".into());
    } else if offer.window == 0 || offer.lanes == 0 {
        return Err("`window` and `lanes` are at least 1".into());
    }
    Ok(offer)
}

fn split(pair: &str) -> Result<(&str, &str), String> {
    pair.split_once('=').ok_or_else(|| "the words after the first are KEY=VALUE".into())
}

fn value<T: FromStr<Err: Display>>(key: &str, text: &str) -> Result<T, String> {
    text.parse().map_err(|error| format!("{key}: {error}"))
}

fn values<T: FromStr<Err: Display>>(key: &str, text: &str) -> Result<Vec<T>, String> {
    text.split_terminator(',').map(|word| value(key, word)).collect()
}

impl FromStr for Feature {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let known = Self::WORDS.iter().find(|known| known.1 == word).map(|known| known.0);
        known.ok_or_else(|| {
            format!("unknown feature {word:?}; the choices are {}", Self::WORDS.map(|known| known.1).join(", "))
        })
    }
}

#[cfg(test)]
mod tests {
    use genz_wire::collective::CauseCode;

    use super::*;

    #[test]
    fn answers_are_read() {
        assert_eq!(parse("wait 1500\r"), Ok(Answer::Wait(Some(Time::from_ps(1500)))));
        assert_eq!(parse("packet 0aFF"), Ok(Answer::Packet(vec![10, 255])));
        let aborted = Completion { group: 2, cause: Some(CauseCode::Requested), rank: Some(3), ..Default::default() };
        assert_eq!(parse("done group=2 cause=requested rank=3 output="), Ok(Answer::Done(aborted)));
        let small = Offer { kinds: vec![Kind::Barrier], features: vec![Feature::Skew], lanes: 2, ..Offer::default() };
        assert_eq!(parse("offer version=1 kinds=barrier features=skew lanes=2"), Ok(Answer::Offer(small)));
    }

    #[test]
    fn nonsense_is_named() {
        for (line, why) in [
            ("wait 1.5", "picoseconds"),
            ("packet 12 abcd", "no time"),
            ("packet xx", "not hex"),
            ("done group", "KEY=VALUE"),
            ("offer types=u33", "unknown type"),
            ("offer version=2", "version 1"),
            ("offer window=0", "at least 1"),
            ("- bench.sv:3: $finish", "standard error"),
        ] {
            assert!(parse(line).is_err_and(|error| error.contains(why)), "{line}: {:?}", parse(line));
        }
    }
}
