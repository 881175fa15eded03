//! Writes little-endian pcapng, with an interface for each link.

use std::io::{self, Write};

use crate::pcap::{ENHANCED_PACKET, EPB_FLAGS, INTERFACE, SECTION_HEADER};

/// A pcapng file being written. It buffers nothing itself, so give it a buffered `W`.
#[derive(Debug)]
pub struct Writer<W: Write> {
    out: W,
    /// The blocks that are due before the next frame.
    pending: Vec<u8>,
    links: u32,
}

impl<W: Write> Writer<W> {
    /// Starts a capture. Nothing is written until the first frame, or the finish.
    pub fn new(out: W) -> Self {
        let mut body = [0x1a2b_3c4d, 1, u32::MAX, u32::MAX].map(u32::to_le_bytes).concat();
        option(&mut body, SHB_USERAPPL, b"genz");
        Self { out, pending: block(SECTION_HEADER, body), links: 0 }
    }

    /// Declares a link, named for its two ends as in `e0-s0`, and gives its number. An empty name is left out.
    pub fn add_link(&mut self, name: &str) -> u32 {
        let mut body = [LINKTYPE_ETHERNET, SNAP_LENGTH].map(u32::to_le_bytes).concat();
        if !name.is_empty() {
            option(&mut body, IF_NAME, &name.as_bytes()[..name.floor_char_boundary(usize::from(u16::MAX))]);
        }
        option(&mut body, IF_TSRESOL, &[NANOSECONDS]);
        self.pending.extend(block(INTERFACE, body));
        self.links += 1;
        self.links - 1
    }

    /// Records an Ethernet frame at a time of the fabric's, rounded down to a nanosecond.
    /// `outbound` means from the end that is named first.
    pub fn write(&mut self, link: u32, time_ps: u64, outbound: bool, frame: &[u8]) -> io::Result<()> {
        self.write_ns(link, time_ps / 1000, Some(outbound), frame)
    }

    /// As [`Writer::write`], in nanoseconds, for a frame whose direction may not be known.
    pub fn write_ns(&mut self, link: u32, time_ns: u64, outbound: Option<bool>, frame: &[u8]) -> io::Result<()> {
        self.write_pending()?;
        let (length, padding) = (frame.len() as u32, frame.len().wrapping_neg() % 4);
        let size = 44 + length + padding as u32;
        let head = [ENHANCED_PACKET, size, link, (time_ns >> 32) as u32, time_ns as u32, length, length];
        let direction = outbound.map_or(0, |outbound| if outbound { 2 } else { 1 });
        let tail = [0, 4 << 16 | u32::from(EPB_FLAGS), direction, 0, size];
        self.out.write_all(head.map(u32::to_le_bytes).as_flattened())?;
        self.out.write_all(frame)?;
        self.out.write_all(&tail.map(u32::to_le_bytes).as_flattened()[4 - padding..])
    }

    /// Flushes the capture and gives back what it was written to.
    pub fn finish(mut self) -> io::Result<W> {
        self.write_pending()?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn write_pending(&mut self) -> io::Result<()> {
        if self.pending.is_empty() { Ok(()) } else { self.out.write_all(&std::mem::take(&mut self.pending)) }
    }
}

const SHB_USERAPPL: u16 = 4;
const IF_NAME: u16 = 2;
const IF_TSRESOL: u16 = 9;
const LINKTYPE_ETHERNET: u32 = 1;
/// The format allows picoseconds, but Wireshark 4.0 overflows on them and shows 1.5 s as 1.0019 s.
const NANOSECONDS: u8 = 9;
const SNAP_LENGTH: u32 = 262_144;

fn option(body: &mut Vec<u8>, code: u16, value: &[u8]) {
    body.extend(code.to_le_bytes());
    body.extend((value.len() as u16).to_le_bytes());
    body.extend(value);
    body.resize(body.len().next_multiple_of(4), 0);
}

/// Frames a body that ends in options.
fn block(kind: u32, mut body: Vec<u8>) -> Vec<u8> {
    option(&mut body, 0, &[]);
    let size = (body.len() as u32 + 12).to_le_bytes();
    [&kind.to_le_bytes()[..], &size, &body, &size].concat()
}
