//! `genz encode`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use genz_capture::{Lines, ReadError, Writer, json, push_hex};
use genz_wire::{Packet, frame};
use serde_json::{Map, Value};

use super::pipe::{Streams, input_name, is_dash, read_failure};
use crate::failure::{Failure, Status, cannot_write};
use crate::output::create;

#[derive(clap::Args)]
pub struct EncodeArgs {
    /// JSON objects, one for each packet; `-` is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Work out len, padcnt, pcrc and ecrc even where they are given
    #[arg(long)]
    recompute: bool,
    /// Write pcapng instead of hex, keeping each packet's frame, time_ns, link and from; `-` is standard output
    #[arg(short = 'w', long, value_name = "FILE")]
    capture: Option<PathBuf>,
}

type Object = Map<String, Value>;

/// Gathers neighbouring packets that have the same frame number into one frame.
struct Framer<W: Write> {
    writer: Writer<W>,
    links: BTreeMap<String, u32>,
    place: FramePlace,
    frame: Vec<u8>,
}

/// Where a packet was captured.
#[derive(Default, PartialEq, Eq)]
struct FramePlace {
    frame: Option<u64>,
    time_ns: u64,
    link: String,
    outbound: Option<bool>,
}

pub fn run(args: &EncodeArgs, output: &Streams) -> Result<Status, Failure> {
    let done = match &args.capture {
        None => each_packet(args, output, |_, bytes| {
            output.append(|out| {
                push_hex(out, bytes);
                out.push(b'\n');
            })
        }),
        Some(path) if is_dash(path) && io::stdout().is_terminal() => {
            Err(Failure::usage("a capture is not text; name a file for --capture, or pipe it on"))
        }
        Some(path) if is_dash(path) => {
            capture(args, output, io::BufWriter::new(io::stdout()), Failure::output).map(drop)
        }
        Some(path) => {
            let failed = |error: io::Error| Failure::Usage(cannot_write(path, &error));
            capture(args, output, create(path)?, failed)?.commit().map_err(failed)
        }
    };
    output.flush().and(done).map(|()| Status::Success)
}

fn capture<W: Write>(
    args: &EncodeArgs,
    streams: &Streams,
    out: W,
    failed: impl Fn(io::Error) -> Failure,
) -> Result<W, Failure> {
    let mut framer =
        Framer { writer: Writer::new(out), links: BTreeMap::new(), place: FramePlace::default(), frame: Vec::new() };
    each_packet(args, streams, |place, bytes| framer.add(place, bytes).map_err(&failed))?;
    framer.finish().map_err(failed)
}

fn each_packet(
    args: &EncodeArgs,
    output: &Streams,
    mut take: impl FnMut(FramePlace, &[u8]) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let path: &Path = &args.file;
    let unreadable = |error: ReadError| read_failure(path, &error);
    let mut lines = Lines::new(output.open_input(path)?);
    while let Some((line, objects)) = next_objects(&mut lines).map_err(unreadable)? {
        let at = || format!("{}, line {line}", input_name(path));
        let refuse = |problem| Failure::usage(format!("{}: {problem}", at()));
        for object in &objects {
            let encoded = json::encode(object, args.recompute).map_err(refuse)?;
            for wrong in &encoded.wrong {
                output.note(format!("warning: {}: {wrong}; it is kept, and --recompute would mend it", at()));
            }
            if args.recompute && object.contains_key("raw") {
                output.note(format!("warning: {}: the bytes in \"raw\" are kept as they are", at()));
            }
            take(FramePlace::of(object).map_err(refuse)?, &encoded.bytes)?;
        }
    }
    Ok(())
}

/// The objects that start on the next line that has any, with that line's number.
///
/// An object may run over several lines, as `jq` prints it, and may stand in an array.
fn next_objects(lines: &mut Lines<'_>) -> Result<Option<(u64, Vec<Object>)>, ReadError> {
    const MOST_LINES: u64 = 1000;
    let (mut text, mut first) = (String::new(), 0);
    while let Some(line) = lines.next_line()? {
        if text.is_empty() && (line.trim_start().starts_with('#') || between_objects(&line).is_empty()) {
            continue;
        }
        if text.is_empty() {
            first = lines.number();
        }
        text.push_str(&line);
        text.push('\n');
        match objects(&text) {
            Ok(objects) => return Ok(Some((first, objects))),
            Err(error) if error.is_eof() && lines.number() - first < MOST_LINES && text.len() < 1 << 20 => {}
            Err(error) => return Err(not_json(first, &error.to_string())),
        }
    }
    if text.is_empty() { Ok(None) } else { Err(not_json(first, "it is never closed")) }
}

fn objects(mut text: &str) -> serde_json::Result<Vec<Object>> {
    let mut objects = Vec::new();
    loop {
        text = between_objects(text);
        let mut stream = serde_json::Deserializer::from_str(text).into_iter();
        let Some(object) = stream.next() else { return Ok(objects) };
        objects.push(object?);
        text = &text[stream.byte_offset()..];
    }
}

fn between_objects(text: &str) -> &str {
    text.trim_start_matches(|c: char| c.is_whitespace() || "[],".contains(c))
}

fn not_json(line: u64, why: &str) -> ReadError {
    // serde's position counts from the object's start, which would mislead.
    let why = why.split(" at line ").next().unwrap_or(why);
    ReadError::Text { line, problem: format!("expected a JSON object as `genz decode --json` writes ({why})") }
}

impl FramePlace {
    fn of(object: &Object) -> Result<Self, String> {
        let given = |key| object.get(key).filter(|value| !value.is_null());
        let number = |key| given(key).map(|n| n.as_u64().ok_or(format!("{key} must be a whole number from 0 up")));
        let text = |key| given(key).map(|text| text.as_str().ok_or(format!("{key} must be a string")));
        let link = text("link").transpose()?.unwrap_or_default();
        let outbound = text("from").transpose()?.zip(link.split_once('-')).map(|(from, (first, _))| from == first);
        let time_ns = number("time_ns").transpose()?.unwrap_or(0);
        Ok(Self { frame: number("frame").transpose()?, time_ns, link: link.to_owned(), outbound })
    }
}

impl<W: Write> Framer<W> {
    fn add(&mut self, place: FramePlace, packet: &[u8]) -> io::Result<()> {
        const LONGEST_FRAME: usize = 262_144;
        if place.frame.is_none() || place != self.place || self.frame.len() + packet.len() > LONGEST_FRAME {
            self.end_frame()?;
        }
        if self.frame.is_empty() {
            let header = Packet::new(packet).map(|packet| packet.header()).unwrap_or_default();
            self.frame.extend(frame::header(frame::mac(header.dst), frame::mac(header.src)));
        }
        self.place = place;
        self.frame.extend(packet);
        Ok(())
    }

    fn finish(mut self) -> io::Result<W> {
        self.end_frame()?;
        if self.links.is_empty() {
            // tcpdump refuses a capture that has no interface.
            self.writer.add_link("");
        }
        self.writer.finish()
    }

    fn end_frame(&mut self) -> io::Result<()> {
        if self.frame.is_empty() {
            return Ok(());
        }
        let FramePlace { time_ns, ref link, outbound, .. } = self.place;
        let link = *self.links.entry(link.clone()).or_insert_with(|| self.writer.add_link(link));
        self.writer.write_ns(link, time_ns, outbound, &std::mem::take(&mut self.frame))
    }
}
