//! One record of any input, and the packets in it.

use genz_wire::format::{Dissection, Format, Origin};
use genz_wire::{Error, GlobalId, MIN_PACKET, Packet};

/// An Ethernet frame of a capture, a line or dump of hex, or a packet of a trace.
#[derive(Clone, Copy, Debug, Default)]
pub struct Frame<'a> {
    /// Its place in the input, from 1. Frames of other protocols count, as they do in Wireshark.
    pub number: u64,
    /// When it was seen, on the capture's own clock.
    pub time_ns: Option<u64>,
    /// The name of its link or interface.
    pub link: Option<&'a str>,
    /// Whether it left the interface, or the end that is named first in the link's name.
    pub outbound: Option<bool>,
    /// The nodes that sent and received it on this hop, if its Ethernet addresses say so.
    pub hop: Option<[GlobalId; 2]>,
    /// A request and its response have the same place. It is the link's number in a capture of links.
    pub place: u32,
    /// Whether it is an earlier frame seen again on another interface, as by `tcpdump -i any`.
    pub echo: bool,
    /// Whether it comes from Gen-Z hardware, which does not use this project's bodies.
    pub hardware: bool,
    /// The bytes at its end that the capture's snap length cut off.
    pub cut: usize,
    pub(crate) content: Content<'a>,
}

/// What a frame holds, once any link header is off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Content<'a> {
    /// Another protocol.
    #[default]
    Foreign,
    /// Packets, and perhaps Ethernet's padding and FCS.
    Framed(&'a [u8]),
    /// At least one packet, and nothing else.
    Bare(&'a [u8]),
    /// A framing version that is not known.
    Version(u8, &'a [u8]),
}

/// One packet of a frame, whole or not.
#[derive(Clone, Copy, Debug)]
pub struct Found<'a> {
    /// The packet's bytes, or the rest of the frame if its end is not known.
    pub bytes: &'a [u8],
    /// The packet, unless it is cut short or its `pcrc` is wrong. Its `ecrc` has not been checked.
    pub packet: Result<Packet<'a>, Error>,
    hardware: bool,
}

/// The packets of a frame, damaged ones too.
#[derive(Clone, Debug)]
pub struct FramePackets<'a> {
    frame: Frame<'a>,
    at: usize,
}

impl<'a> Frame<'a> {
    /// Its packets.
    pub fn packets(&self) -> FramePackets<'a> {
        FramePackets { frame: *self, at: 0 }
    }

    /// The nodes that sent and received it, if its direction is known and its link is named for them, as in `e0-s0`.
    pub fn ends(&self) -> Option<(&'a str, &'a str)> {
        let (first, second) = self.link?.split_once('-').filter(|(_, second)| !second.contains('-'))?;
        Some(if self.outbound? { (first, second) } else { (second, first) })
    }
}

impl<'a> Found<'a> {
    /// The packet at the start of `bytes`, outside any frame.
    pub fn new(bytes: &'a [u8]) -> Self {
        let packet = Packet::new(bytes);
        Self { bytes: packet.map_or(bytes, |packet| packet.bytes()), packet, hardware: false }
    }

    /// Its fields. A body that is the project's own is left as bytes if the frame came from hardware.
    pub fn dissect(&self) -> Dissection<'a> {
        let bytes = if matches!(self.packet, Err(Error::Version(_))) { &[] } else { self.bytes };
        Dissection::with(bytes, |operation| match Format::of(operation) {
            format if self.hardware && format.origin() == Origin::Project => Format::raw(operation),
            format => format,
        })
    }

    /// What is wrong with it, given its dissection.
    pub fn error(&self, dissection: &Dissection<'_>) -> Option<Error> {
        self.packet.err().or(dissection.error())
    }
}

impl<'a> Iterator for FramePackets<'a> {
    type Item = Found<'a>;

    fn next(&mut self) -> Option<Found<'a>> {
        let bytes = match self.frame.content {
            Content::Foreign => return None,
            Content::Version(version, bytes) => return Some(self.last(bytes, Error::Version(version))),
            Content::Framed(all) if self.ends_frame(all) => return None,
            Content::Bare(all) if self.at > 0 && is_zero(&all[self.at..]) => return None,
            Content::Framed(all) | Content::Bare(all) => &all[self.at..],
        };
        Some(match Packet::new(bytes) {
            Ok(packet) => {
                self.at += packet.bytes().len();
                Found { bytes: packet.bytes(), packet: Ok(packet), hardware: self.frame.hardware }
            }
            Err(error) => self.last(bytes, error),
        })
    }
}

impl<'a> FramePackets<'a> {
    fn last(&mut self, bytes: &'a [u8], error: Error) -> Found<'a> {
        self.frame.content = Content::Foreign;
        Found { bytes, packet: Err(error), hardware: self.frame.hardware }
    }

    /// Whether what is left, with any that was cut off, is only padding and FCS.
    fn ends_frame(&self, all: &[u8]) -> bool {
        // What the shortest Ethernet frame leaves for packets, with or without a VLAN tag and an FCS.
        const PADDED: [usize; 3] = [40, 44, 48];
        let rest = &all[self.at..];
        match rest.get(..4) {
            _ if rest.len() + self.frame.cut < MIN_PACKET => true,
            Some(word) => is_zero(word),
            None => self.at > 0 && is_zero(rest) && PADDED.contains(&(all.len() + self.frame.cut)),
        }
    }
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}
