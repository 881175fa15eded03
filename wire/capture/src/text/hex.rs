//! Hex as people paste it, and as tools export it: finds each frame's bytes among whatever else the text says.

use genz_wire::{Error, Packet};

use super::array::{self, Declaration};
use super::digits::from_hex;
use super::dump::{self, Row};
use super::{LONGEST, Lines};
use crate::error::ReadError;
use crate::frame::{Content, Frame};
use crate::link::{self, LinkType};
use crate::pcap::Capture;

pub(crate) struct Hex<'a> {
    lines: Lines<'a>,
    bytes: Vec<u8>,
    /// Whether it is tshark's JSON, in which nothing but `frame_raw` is a frame.
    is_json: bool,
}

/// The lines before a frame's bytes: a summary, a tree of fields, or a comment.
#[derive(Default)]
struct Preamble {
    /// Why its first line is not hex, which is the error if no dump or array follows.
    problem: Option<(u64, String)>,
    /// A sniffer wrote it, so the frame may be of any protocol.
    is_sniffed: bool,
    /// It has Wireshark's tree of fields, whose lines may look like hex.
    has_tree: bool,
    /// Its last line announces bytes that Wireshark made from a frame's, as by reassembly.
    is_derived: bool,
}

/// Whether a line holds hex.
pub(super) fn recognises(line: &str) -> bool {
    Row::parse(line, 0).is_some() || from_hex(line).is_ok_and(|bytes| !bytes.is_empty())
}

impl<'a> Hex<'a> {
    pub(crate) fn new(lines: Lines<'a>) -> Self {
        Self { lines, bytes: Vec::new(), is_json: false }
    }

    pub(crate) fn next_frame(&mut self) -> Result<Option<Frame<'_>>, ReadError> {
        let Some(sniffed) = self.next_bytes()? else { return Ok(None) };
        if Capture::recognises(&self.bytes) && !starts_intact(&self.bytes) {
            return Err(self
                .lines
                .error("this is a whole capture file in hex; give the file, or undo it with `xxd -r`"));
        }
        Ok(Some(self.frame(sniffed)))
    }

    /// Reads the next frame's bytes, and says whether a sniffer wrote them.
    fn next_bytes(&mut self) -> Result<Option<bool>, ReadError> {
        const MOST_PREAMBLE_LINES: u64 = 1 << 18;
        let mut preamble = Preamble::default();
        while let Some(line) = self.lines.next_line()? {
            if let Some((_, rest)) = line.split_once("\"frame_raw\":") {
                (self.bytes, self.is_json) = (self.json_string(rest)?, true);
                return Ok(Some(true));
            }
            if self.is_json {
                continue;
            }
            let (bytes, is_derived) = if let Some(first) = Row::parse(&line, 0).filter(|_| preamble.allows_dump(&line))
            {
                (dump::read(first, &mut self.lines)?, preamble.is_derived)
            } else if let Some(array) = Declaration::parse(&line) {
                preamble.is_sniffed |= array.is_sniffed();
                (array.read(&mut self.lines)?, array.is_derived())
            } else if let Some(bytes) = line.strip_prefix("|0   |") {
                // Wireshark's "K12 text".
                preamble.is_sniffed = true;
                (from_hex(&bytes.replace('|', " ")).map_err(|problem| self.lines.error(problem))?, false)
            } else {
                match (from_hex(&line), &preamble.problem) {
                    (Ok(bytes), _) if bytes.is_empty() => {}
                    (Ok(bytes), None) => {
                        self.bytes = bytes;
                        return self.join_wrapped_lines().map(|()| Some(false));
                    }
                    (_, Some((first, _))) if self.lines.number() - first > MOST_PREAMBLE_LINES => break,
                    (Ok(_), _) if preamble.has_tree => {}
                    (Ok(_), _) => break,
                    (Err(_), _) if is_remark(&line) => {}
                    (Err(problem), _) => {
                        preamble.add(&line, self.lines.number(), problem);
                        // The rest of a dump that has a bad row is no preamble to the next.
                        if !preamble.has_tree && Row::parse(&line, 1).is_some() {
                            break;
                        }
                    }
                }
                continue;
            };
            if !is_derived {
                self.bytes = bytes;
                return Ok(Some(preamble.is_sniffed));
            }
            preamble = Preamble::default();
        }
        preamble.error().map_or(Ok(None), Err)
    }

    /// The hex in the first string of `rest`, or else of the next line.
    fn json_string(&mut self, rest: &str) -> Result<Vec<u8>, ReadError> {
        let line = if rest.contains('"') { rest.to_owned() } else { self.lines.next_line()?.unwrap_or_default() };
        from_hex(line.split('"').nth(1).ok_or(ReadError::EndsEarly)?).map_err(|problem| self.lines.error(problem))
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
                Content::Framed(packets) if Packet::new(bytes).is_err() || starts_intact(packets) => {
                    Content::Framed(packets)
                }
                _ if sniffed || LinkType::ALL.iter().any(|link_type| link_type.carries_ip(bytes)) => Content::Foreign,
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
}

impl Preamble {
    fn add(&mut self, line: &str, number: u64, problem: String) {
        let mut words = line.split_whitespace();
        let is_summary = words.next().is_some_and(|word| word.parse::<u64>().is_ok()) && words.count() >= 4;
        self.problem.get_or_insert((number, problem));
        self.has_tree |= line.starts_with("Frame ") && line.contains(" on wire") || line.contains("\"_index\":");
        self.is_sniffed |= self.has_tree || is_summary || line.contains(" > ") || line.contains("length");
        self.is_derived =
            line.trim_end().ends_with(" bytes):") && !line.starts_with("Frame (") && !line.starts_with("Packet (");
    }

    /// In a tree, what is indented is a field.
    fn allows_dump(&self, line: &str) -> bool {
        !(self.has_tree && line.starts_with(' '))
    }

    fn error(self) -> Option<ReadError> {
        const NO_BYTES: &str = "this describes a frame, but its bytes do not follow; add -x to tshark, or -xx to \
                                tcpdump, or tick \"Bytes\" in Wireshark's export";
        let (line, problem) = self.problem?;
        Some(ReadError::Text { line, problem: if self.is_sniffed { NO_BYTES.to_owned() } else { problem } })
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

/// What tools say before and after their frames, which a terminal mixes in with them.
fn is_remark(line: &str) -> bool {
    let line = line.trim().trim_start_matches("^C");
    let starts = ["tcpdump:", "reading from file", "listening on", "Warning:", "Running as user", "Capturing on"];
    starts.iter().any(|start| line.starts_with(start))
        || ["captured", "by filter", "by kernel", "by interface"].iter().any(|end| line.ends_with(end))
        // The end of a tree that has its bytes inside it, from `tshark -V` alone.
        || ["Data: ", "[Length: "].iter().any(|start| line.starts_with(start))
        || array::is_length(line)
        || line.is_empty()
}
