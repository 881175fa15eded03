//! Hex as people paste it: a packet or frame a line, or the dumps of `xxd`, `hexdump -C`, `od`, tcpdump and Wireshark.

use genz_wire::{Error, Packet};

use super::Lines;
use crate::error::ReadError;
use crate::frame::{Content, Frame};
use crate::link::{self, LinkType};

/// The most bytes that several lines may add up to.
const LONGEST: usize = 1 << 18;

pub(crate) struct Hex<'a> {
    lines: Lines<'a>,
    bytes: Vec<u8>,
}

/// One line of a dump.
struct DumpRow {
    offset: usize,
    bytes: Vec<u8>,
}

/// Whether a line holds hex.
pub(super) fn recognises(line: &str) -> bool {
    row(line, 0).is_some() || from_hex(line).is_ok_and(|bytes| !bytes.is_empty())
}

/// Reads one line of hex, in either case, with or without `0x` and separators. A comment may follow it.
pub fn from_hex(line: &str) -> Result<Vec<u8>, String> {
    let end = ["#", "//", "/*", ";"].iter().filter_map(|mark| line.find(mark)).min().unwrap_or(line.len());
    let mut bytes = Vec::new();
    for word in line[..end].split(|c: char| c.is_whitespace() || ":,-_\"'{}[]\\".contains(c)) {
        let digits = ["0x", "0X", "x"].iter().find_map(|prefix| word.strip_prefix(prefix));
        let quote = || format!("{:?}", &word[..word.floor_char_boundary(24)]);
        match (digits.unwrap_or(word), digits.is_some()) {
            (digits, _) if !is_hex(digits) => {
                return Err(format!("{} is not hex; give one packet a line, and start comments with #", quote()));
            }
            (digit, true) if digit.len() == 1 => bytes.push(value(digit.as_bytes()[0])),
            (digits, _) if digits.len() % 2 == 1 => return Err(format!("{} has an odd number of hex digits", quote())),
            (digits, _) => bytes.extend(pairs(digits)),
        }
    }
    Ok(bytes)
}

impl<'a> Hex<'a> {
    pub(crate) fn new(lines: Lines<'a>) -> Self {
        Self { lines, bytes: Vec::new() }
    }

    pub(crate) fn next_frame(&mut self) -> Result<Option<Frame<'_>>, ReadError> {
        let mut titled = false;
        while let Some(line) = self.lines.next_line()? {
            if let Some(first) = row(&line, 0) {
                self.read_dump(first)?;
                return Ok(Some(self.frame(titled)));
            }
            match from_hex(&line) {
                Ok(bytes) if bytes.is_empty() => {}
                Ok(bytes) => {
                    self.bytes = bytes;
                    self.join_wrapped_lines()?;
                    return Ok(Some(self.frame(false)));
                }
                Err(_) if self.dump_follows()? => titled = line.contains(" > ") || line.contains("length"),
                Err(_) if is_tcpdump_remark(&line) => {}
                Err(problem) => return Err(self.lines.error(problem)),
            }
        }
        Ok(None)
    }

    /// Tells packets from frames. `sniffed` says that a sniffer made the dump, which may be of any protocol.
    fn frame(&self, sniffed: bool) -> Frame<'_> {
        let bytes = &self.bytes[..];
        let framed = LinkType::ALL.map(|link_type| link_type.open(bytes, false).0);
        let content = match framed.into_iter().find(|&content| content != Content::Foreign) {
            _ if starts_intact(bytes) => Content::Bare(bytes),
            Some(content) => content,
            // `tcpdump -x` leaves out the link header.
            None => match link::after_ethertype(bytes) {
                Content::Framed(packets) if Packet::new(bytes).is_err() => Content::Framed(packets),
                _ if sniffed => Content::Foreign,
                _ => Content::Bare(bytes),
            },
        };
        // Text does not say how long a frame was, so one that ends in its first packet counts as cut.
        let content = match content {
            Content::Framed(packets) if (1..genz_wire::MIN_PACKET).contains(&packets.len()) => Content::Bare(packets),
            content => content,
        };
        Frame { content, ..Frame::default() }
    }

    fn read_dump(&mut self, first: DumpRow) -> Result<(), ReadError> {
        if first.offset != 0 {
            return Err(self.lines.error(format!("the dump starts at offset {:#x}, and not at 0", first.offset)));
        }
        let (mut width, mut repeats) = (first.bytes.len(), false);
        self.bytes = first.bytes;
        while let Some(line) = self.lines.peek(0)? {
            if line.trim() == "*" {
                repeats = true;
                self.lines.next_line()?;
                continue;
            }
            let next = row(line, self.bytes.len()).or_else(|| closing_row(line, self.bytes.len(), repeats));
            let Some(next) = next.filter(|next| next.offset > 0) else { break };
            self.lines.next_line()?;
            if next.offset > LONGEST {
                return Err(self.lines.error("the dump is longer than any frame; start each packet at offset 0"));
            }
            while repeats && width > 0 && self.bytes.len() + width <= next.offset {
                self.bytes.extend_from_within(self.bytes.len() - width..);
            }
            if next.offset != self.bytes.len() {
                let (offset, held) = (next.offset, self.bytes.len());
                return Err(self.lines.error(format!("the offset is {offset:#x}, but {held:#x} bytes came before")));
            }
            (width, repeats) = (next.bytes.len(), false);
            self.bytes.extend(next.bytes);
        }
        Ok(())
    }

    /// Adds the next lines to one that stops inside a packet, if they finish it with the right `ecrc`.
    ///
    /// That reads `xxd -p` and C arrays, and still lets a packet that really was cut stand alone.
    fn join_wrapped_lines(&mut self) -> Result<(), ReadError> {
        let (mut joined, mut at) = (self.bytes.clone(), None);
        let mut borrowed = 0;
        while joined.len() < LONGEST {
            at = at.or_else(|| first_packet(&joined));
            match at.map(|at| Packet::new(&joined[at..])) {
                Some(Ok(packet)) if packet.check_ecrc().is_ok() => {
                    at = at.map(|at| at + packet.bytes().len());
                    self.bytes.extend(&joined[self.bytes.len()..]);
                    for _ in 0..std::mem::take(&mut borrowed) {
                        self.lines.next_line()?;
                    }
                    if at == Some(joined.len()) {
                        break;
                    }
                }
                None | Some(Err(Error::Truncated { .. })) => {
                    let more = self.lines.peek(borrowed)?.and_then(|line| from_hex(line).ok());
                    let Some(more) = more.filter(|more| !more.is_empty()) else { break };
                    joined.extend(more);
                    borrowed += 1;
                }
                Some(_) => break,
            }
        }
        Ok(())
    }

    fn dump_follows(&mut self) -> Result<bool, ReadError> {
        Ok(self.lines.peek(0)?.and_then(|line| row(line, 0)).is_some_and(|row| row.offset == 0))
    }
}

/// Where the first packet of a line would start, once there are bytes enough to tell.
fn first_packet(bytes: &[u8]) -> Option<usize> {
    match LinkType::Ethernet.open(bytes, false).0 {
        _ if bytes.len() < genz_wire::frame::HEADER_LEN => None,
        Content::Framed(packets) if !starts_intact(bytes) => Some(bytes.len() - packets.len()),
        _ => Some(0),
    }
}

fn starts_intact(bytes: &[u8]) -> bool {
    Packet::new(bytes).and_then(|packet| packet.check_ecrc()).is_ok()
}

/// Reads a line that starts with an offset. Without a colon, only the `expected` offset or 0 is told from data.
fn row(line: &str, expected: usize) -> Option<DumpRow> {
    let (first, rest) = line.trim_start().split_once([' ', '\t'])?;
    let digits = first.trim_start_matches("0x").trim_end_matches(':');
    let offset = usize::from_str_radix(digits, 16).ok().filter(|_| (4..=8).contains(&digits.len()))?;
    let mut rest = rest.trim_start();
    let single_bytes = rest.split(' ').next()?.len() == 2;
    let is_marked = first.ends_with(':') && (digits.starts_with("00") || expected > 0);
    if !(is_marked || single_bytes && (offset == 0 || expected > 0 && offset >= expected)) {
        return None;
    }
    let mut bytes = Vec::new();
    loop {
        let (group, after) = rest.split_once(' ').unwrap_or((rest, ""));
        // Two spaces come before the text column, and in `hexdump -C` after the eighth byte.
        if group.is_empty() && single_bytes && bytes.len() == 8 && after.split(' ').next()?.len() == 2 {
            rest = after;
        } else if group.is_empty() || group.len() % 2 == 1 || !is_hex(group) {
            return (!bytes.is_empty()).then_some(DumpRow { offset, bytes });
        } else {
            bytes.extend(pairs(group));
            rest = after;
        }
    }
}

/// `hexdump` and `od` end with the length alone on a line.
fn closing_row(line: &str, held: usize, repeats: bool) -> Option<DumpRow> {
    let offset = usize::from_str_radix(line.trim(), 16).ok().filter(|_| (6..=8).contains(&line.trim().len()))?;
    (offset == held || repeats).then_some(DumpRow { offset, bytes: Vec::new() })
}

/// What tcpdump says before and after its frames, which a terminal mixes in with them.
fn is_tcpdump_remark(line: &str) -> bool {
    let line = line.trim().trim_start_matches("^C");
    ["tcpdump:", "reading from file", "listening on", "Warning:"].iter().any(|start| line.starts_with(start))
        || ["captured", "by filter", "by kernel", "by interface"].iter().any(|end| line.ends_with(end))
        || line.is_empty()
}

fn is_hex(digits: &str) -> bool {
    digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn pairs(digits: &str) -> impl Iterator<Item = u8> {
    digits.as_bytes().as_chunks().0.iter().map(|&[high, low]| value(high) << 4 | value(low))
}

fn value(digit: u8) -> u8 {
    (digit & 15) + if digit.is_ascii_digit() { 0 } else { 9 }
}
