//! One reader for every input, which it tells by content.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::{Instant, SystemTime};

use crate::buffer::ReadBuffer;
use crate::echo::EchoFilter;
use crate::error::ReadError;
use crate::frame::{Content, Frame};
use crate::link::LinkType;
use crate::pcap::{Capture, Entry, Record};
use crate::text::{self, Hex, Lines, Trace};
use crate::{Interface, compression, other_formats};

/// Streams frames from pcap, pcapng, hex or an OHB trace, compressed or not, or from an interface, in bounded memory.
pub struct Reader<'a> {
    input: Input<'a>,
    counts: Counts,
    echoes: EchoFilter,
    /// The name of the latest frame's link, where the input has only a number for it.
    link: String,
    own_bodies: bool,
}

/// What has been read so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// All frames.
    pub frames: u64,
    /// Frames of other protocols, which have no packets.
    pub foreign: u64,
    /// The latest link type met that cannot carry these frames.
    pub foreign_link_type: Option<i32>,
    /// Lines of a trace that continue a packet whose start it lacks.
    pub orphan_lines: u64,
}

enum Input<'a> {
    Capture(Capture<'a>),
    Hex(Hex<'a>),
    Trace(Trace<'a>),
    Live { interface: Interface, until: Option<Instant>, frame: Vec<u8> },
}

impl<'a> Reader<'a> {
    /// Reads a file, or standard input if the path is `-`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        match path.as_ref() {
            path if path == Path::new("-") => Self::new(io::stdin()),
            path => Self::new(File::open(path)?),
        }
    }

    /// Reads a stream, which need not be buffered.
    pub fn new(input: impl Read + 'a) -> Result<Self, ReadError> {
        let mut buffer = compression::decompress(ReadBuffer::new(input))?;
        let start = buffer.fill(12)?;
        if let Some(format) = other_formats::by_magic(start) {
            return Err(ReadError::OtherFormat(format));
        }
        // pcapng's magic is made of line ends, so blank lines of text can look like it.
        let is_text = start.len() > 4 && start.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
        if Capture::recognises(start) && !is_text {
            return Ok(Self::of(Input::Capture(Capture::new(buffer)?)));
        }
        let mut lines = Lines::new(buffer);
        Ok(Self::of(if text::is_trace(&mut lines)? {
            Input::Trace(Trace::new(lines))
        } else {
            Input::Hex(Hex::new(lines))
        }))
    }

    /// Reads frames from an interface as they pass, for ever or until the given time.
    pub fn live(interface: Interface, until: Option<Instant>) -> Self {
        Self::of(Input::Live { interface, until, frame: Vec::new() })
    }

    /// Reads this project's bodies in a hardware trace too.
    pub fn assume_own_bodies(&mut self) {
        self.own_bodies = true;
    }

    /// The next frame, of this protocol or another. `None` at the end.
    pub fn next_frame(&mut self) -> Result<Option<Frame<'_>>, ReadError> {
        let frame = match &mut self.input {
            Input::Capture(capture) => capture.next_entry()?.map(|entry| match entry {
                Entry::Frame(record) => captured(capture, &record, &mut self.echoes, &mut self.link, &mut self.counts),
                Entry::Other => Frame::default(),
            }),
            Input::Hex(hex) => hex.next_frame()?,
            Input::Trace(trace) => trace.next_frame(&mut self.link, &mut self.counts.orphan_lines)?,
            Input::Live { interface, until, frame } => receive(interface, *until, frame)?,
        };
        let Some(frame) = frame else { return Ok(None) };
        self.counts.frames += 1;
        self.counts.foreign += u64::from(frame.content == Content::Foreign);
        Ok(Some(Frame { number: self.counts.frames, hardware: frame.hardware && !self.own_bodies, ..frame }))
    }

    /// What has been read so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    fn of(input: Input<'a>) -> Self {
        Self { input, counts: Counts::default(), echoes: EchoFilter::default(), link: String::new(), own_bodies: false }
    }
}

fn captured<'a>(
    capture: &'a Capture<'_>,
    record: &Record,
    echoes: &mut EchoFilter,
    link: &'a mut String,
    counts: &mut Counts,
) -> Frame<'a> {
    let Some(link_type) = LinkType::from_code(capture.link_type(record)) else {
        counts.foreign_link_type = Some(capture.link_type(record));
        return Frame::default();
    };
    let (bytes, cut) = capture.bytes(record);
    let (content, sighting) = link_type.open(bytes, cut > 0);
    let (time_ns, place) = (capture.time_ns(record), capture.place(record));
    let (name, outbound) = (capture.link(record), record.outbound);
    let mut frame =
        Frame { time_ns, link: name, outbound, hop: link_type.hop(bytes), place, cut, content, ..Frame::default() };
    if let (Some(sighting), Content::Framed(packets)) = (sighting, content) {
        (frame.echo, frame.outbound) = (echoes.is_echo(sighting, packets), Some(sighting.is_outbound()));
        if let Some(index) = sighting.interface {
            *link = format!("if{index}");
            frame.link = Some(link);
        }
    }
    frame
}

fn receive<'a>(
    interface: &'a mut Interface,
    until: Option<Instant>,
    frame: &'a mut Vec<u8>,
) -> Result<Option<Frame<'a>>, ReadError> {
    while until.is_none_or(|until| Instant::now() < until) {
        if let Some(bytes) = interface.receive().map_err(ReadError::Io)? {
            bytes.clone_into(frame);
            let time_ns = SystemTime::UNIX_EPOCH.elapsed().ok().map(|since| since.as_nanos() as u64);
            let (content, _) = LinkType::Ethernet.open(frame, false);
            return Ok(Some(Frame { time_ns, link: Some(interface.name()), content, ..Frame::default() }));
        }
    }
    Ok(None)
}
