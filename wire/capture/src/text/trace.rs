//! IntelliProp's "OHB" hardware traces. A line holds 32 bytes, as eight words in reverse order:
//!
//! ```text
//! time: 0x1a2b last data: 0x001 0x00000000 0x00000000 0x00000000 0x00000000 W3 W2 W1 W0 first
//! ```

use std::collections::BTreeMap;

use genz_wire::{MAX_PACKET, Packet};
use nom::bytes::complete::tag_no_case;
use nom::character::complete::{hex_digit1, space0, space1};
use nom::combinator::{all_consuming, map_res, opt, verify};
use nom::multi::many_m_n;
use nom::sequence::{preceded, terminated};
use nom::{IResult, Parser};

use super::Lines;
use crate::error::ReadError;
use crate::frame::{Content, Frame};

pub(crate) struct Trace<'a> {
    lines: Lines<'a>,
    /// The unfinished packet of each interface.
    open: BTreeMap<Option<u16>, PartialPacket>,
    latest: PartialPacket,
    /// A line that starts a packet, kept while the one that it interrupted is given.
    waiting: Option<TraceLine>,
    ending: Option<Ending>,
}

#[derive(Default)]
struct PartialPacket {
    cycles: u64,
    interface: Option<u16>,
    bytes: Vec<u8>,
}

struct TraceLine {
    part: PartialPacket,
    first: bool,
    last: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Clean,
    Early,
}

/// Whether a line is meant as one of a trace's packet lines, or as its end.
pub(super) fn recognises(line: &str) -> bool {
    from_time(line).is_some() || is_end(line)
}

impl<'a> Trace<'a> {
    pub(crate) fn new(lines: Lines<'a>) -> Self {
        Self { lines, open: BTreeMap::new(), latest: PartialPacket::default(), waiting: None, ending: None }
    }

    pub(crate) fn next_frame<'s>(
        &'s mut self,
        link: &'s mut String,
        orphan_lines: &mut u64,
    ) -> Result<Option<Frame<'s>>, ReadError> {
        let Some(packet) = self.next_packet(orphan_lines)? else { return Ok(None) };
        self.latest = packet;
        let PartialPacket { cycles, interface, ref bytes } = self.latest;
        *link = interface.map_or_else(String::new, |interface| format!("if{interface}"));
        Ok(Some(Frame {
            // A cycle is 2.5 ns.
            time_ns: Some(cycles.saturating_mul(5) / 2),
            link: interface.map(|_| link.as_str()),
            hardware: true,
            // Whatever fills the last line after the packet's end means nothing.
            content: Content::Bare(Packet::new(bytes).map_or(bytes, |packet| packet.bytes())),
            ..Frame::default()
        }))
    }

    fn next_packet(&mut self, orphan_lines: &mut u64) -> Result<Option<PartialPacket>, ReadError> {
        while let Some(line) = self.next_line()? {
            let interface = line.part.interface;
            let (packet, last) = match (self.open.remove(&interface), line.first) {
                (Some(unfinished), true) => {
                    self.waiting = Some(line);
                    return Ok(Some(unfinished));
                }
                (None, true) => (line.part, line.last),
                (Some(mut packet), false) => {
                    packet.bytes.extend(line.part.bytes);
                    (packet, line.last)
                }
                (None, false) => {
                    *orphan_lines += 1;
                    continue;
                }
            };
            if last || packet.bytes.len() >= MAX_PACKET {
                return Ok(Some(packet));
            }
            self.open.insert(interface, packet);
        }
        match (self.open.pop_first(), self.ending) {
            (None, Some(Ending::Early)) => Err(ReadError::EndsEarly),
            (unfinished, _) => Ok(unfinished.map(|(_, packet)| packet)),
        }
    }

    fn next_line(&mut self) -> Result<Option<TraceLine>, ReadError> {
        while self.waiting.is_none() && self.ending.is_none() {
            let Some(text) = self.lines.next_line()? else {
                self.ending = Some(if self.open.is_empty() { Ending::Clean } else { Ending::Early });
                break;
            };
            match from_time(&text).map(line) {
                Some(Ok((_, line))) => self.waiting = Some(line),
                Some(Err(_)) if self.lines.peek(0)?.is_none() => self.ending = Some(Ending::Early),
                Some(Err(_)) => {
                    return Err(self.lines.error("expected `time: T [last] data: [INTERFACE]`, 8 words, `[first]`"));
                }
                None if is_end(&text) => self.ending = Some(Ending::Clean),
                None => {}
            }
        }
        Ok(self.waiting.take())
    }
}

/// A packet line from `time:` on. A serial console's log may put its own prefix before that.
fn from_time(line: &str) -> Option<&str> {
    let lower = line.to_ascii_lowercase();
    let at = lower.find("time:")?;
    (lower[at..].contains("data:") && !line.trim_start().starts_with('#')).then(|| &line[at..])
}

fn is_end(line: &str) -> bool {
    ["Starting", "ZMMU", "Dump"].iter().try_fold(line, |rest, word| Some(rest.split_once(word)?.1)).is_some()
}

fn line(text: &str) -> IResult<&str, TraceLine> {
    let word = |word| preceded(space0, tag_no_case(word));
    let values = verify(many_m_n(8, 9, preceded(space0, number)), |values: &Vec<u64>| {
        values.iter().rev().take(8).all(|&value| value <= u32::MAX.into())
    });
    let time = preceded((word("time:"), space0), number);
    let whole = (time, opt(word("last")), word("data:"), values, opt(word("first")));
    let (rest, (cycles, last, _, values, first)) = all_consuming(terminated(whole, space0)).parse(text)?;
    let bytes = values.iter().rev().take(8).flat_map(|&value| (value as u32).to_le_bytes()).collect();
    let interface = (values.len() == 9).then(|| values[0] as u16 & 0xfff);
    Ok((
        rest,
        TraceLine { part: PartialPacket { cycles, interface, bytes }, first: first.is_some(), last: last.is_some() },
    ))
}

/// A number that is a whole word of the line, so that the `f` of `first` is not one.
fn number(text: &str) -> IResult<&str, u64> {
    let digits = preceded(opt(tag_no_case("0x")), hex_digit1);
    let end = space1.or(nom::combinator::eof);
    map_res(terminated(digits, end), |digits| u64::from_str_radix(digits, 16)).parse(text)
}
