//! pcap and pcapng. `pcap-parser` reads each record; the lengths, the buffering and the times are checked here.

use std::ops::Range;

use pcap_parser::{Block, EnhancedPacketBlock, InterfaceDescriptionBlock, OptionCode, PcapHeader, PcapNGOption};

use crate::buffer::{CAPACITY, ReadBuffer};
use crate::error::ReadError;
use crate::frame::Content;
use crate::link::LinkType;
use crate::other_formats;

/// The most interfaces in one section of a pcapng file, and the most bytes of their names.
const MOST_INTERFACES: usize = 400_000;
const MOST_NAME_BYTES: usize = 8 << 20;
const LONGEST_NAME: usize = 256;

pub(crate) const SECTION_HEADER: u32 = 0x0a0d_0d0a;
pub(crate) const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
pub(crate) const ENHANCED_PACKET: u32 = 6;
/// Wireshark lists these among the frames: custom blocks, systemd journal entries and sysdig events.
const NUMBERED: [u32; 6] = [0xbad, 0x4000_0bad, 9, 0x204, 0x216, 0x221];
pub(crate) const EPB_FLAGS: u16 = 2;

/// A pcap or pcapng file being read.
pub(crate) struct Capture<'a> {
    buffer: ReadBuffer<'a>,
    /// Of a pcap file. A pcapng file has none.
    header: Option<PcapHeader>,
    big_endian: bool,
    interfaces: Vec<InterfaceEntry>,
    names: String,
    /// The interfaces of earlier sections, so that each has a place of its own.
    earlier: u32,
}

/// Something that takes a frame number.
pub(crate) enum Entry {
    Frame(Record),
    Other,
}

/// One captured frame, whose bytes stay in the buffer until the next is read.
pub(crate) struct Record {
    /// How far before the buffer's start its bytes lie, and how many they are.
    back: usize,
    length: usize,
    original: usize,
    interface: usize,
    ticks: Option<u64>,
    pub(crate) outbound: Option<bool>,
}

struct InterfaceEntry {
    link_type: i32,
    snap_length: u32,
    name: Range<u32>,
    resolution: u8,
    offset_s: i64,
}

impl<'a> Capture<'a> {
    /// Whether a stream with this start is a capture.
    pub(crate) fn recognises(start: &[u8]) -> bool {
        let Some(magic) = start.first_chunk().copied() else { return false };
        let known = [SECTION_HEADER, 0xa1b2_c3d4, 0xa1b2_3c4d, 0xa1b2_cd34];
        known.contains(&u32::from_le_bytes(magic)) || known[..3].contains(&u32::from_be_bytes(magic))
    }

    pub(crate) fn new(buffer: ReadBuffer<'a>) -> Result<Self, ReadError> {
        let mut this =
            Self { buffer, header: None, big_endian: false, interfaces: Vec::new(), names: String::new(), earlier: 0 };
        if this.word(0) != SECTION_HEADER {
            this.require(24)?;
            let (_, header) =
                pcap_parser::parse_pcap_header(this.buffer.advance(24)).map_err(|_| damaged(0, "header"))?;
            let link_type = header.network.0;
            // AIX numbers its link types as SNMP does, where 6 is Ethernet.
            if (header.version_major, header.version_minor, link_type) == (2, 2, 6) {
                return Err(ReadError::OtherFormat("AIX pcap"));
            }
            let framing = LinkType::from_code(link_type).ok_or(ReadError::LinkType(link_type))?;
            let resolution = if header.is_nanosecond_precision() { 9 } else { 6 };
            this.interfaces.push(InterfaceEntry { link_type, snap_length: 0, name: 0..0, resolution, offset_s: 0 });
            let head = if header.is_modified_format() { 24 } else { 16 };
            (this.big_endian, this.header) = (header.is_bigendian(), Some(header));
            this.refuse_variants(framing, head)?;
        }
        Ok(this)
    }

    pub(crate) fn next_entry(&mut self) -> Result<Option<Entry>, ReadError> {
        while !self.buffer.fill(1)?.is_empty() {
            let entry = match &self.header {
                Some(header) => Some(Entry::Frame(self.pcap_record(header.is_modified_format())?)),
                None => self.block()?,
            };
            if entry.is_some() {
                return Ok(entry);
            }
        }
        Ok(None)
    }

    /// The latest record's bytes, and how many more the frame had.
    pub(crate) fn bytes(&self, record: &Record) -> (&[u8], usize) {
        (&self.buffer.passed(record.back)[..record.length], record.original.saturating_sub(record.length))
    }

    pub(crate) fn link_type(&self, record: &Record) -> i32 {
        self.interfaces[record.interface].link_type
    }

    pub(crate) fn link(&self, record: &Record) -> Option<&str> {
        let name = &self.interfaces[record.interface].name;
        Some(&self.names[name.start as usize..name.end as usize]).filter(|name| !name.is_empty())
    }

    pub(crate) fn place(&self, record: &Record) -> u32 {
        self.earlier.wrapping_add(record.interface as u32)
    }

    /// `pcap-parser`'s own helpers mishandle powers of two, picoseconds and big-endian offsets.
    pub(crate) fn time_ns(&self, record: &Record) -> Option<u64> {
        let (ticks, interface) = (record.ticks?, &self.interfaces[record.interface]);
        let since = match interface.resolution {
            power @ 0..=9 => i128::from(ticks) * 10_i128.pow(9 - u32::from(power)),
            power @ 10..=127 => 10_i128.checked_pow(u32::from(power) - 9).map_or(0, |unit| i128::from(ticks) / unit),
            power => (i128::from(ticks) * 1_000_000_000) >> (power & 127),
        };
        Some((since + i128::from(interface.offset_s) * 1_000_000_000).clamp(0, u64::MAX.into()) as u64)
    }

    /// A first frame that is ours, after a record header of `head` bytes, shows without waiting that this is no variant.
    fn refuse_variants(&mut self, link_type: LinkType, head: usize) -> Result<(), ReadError> {
        let first = self.buffer.fill(head + 1)?.get(head..).unwrap_or_default();
        if link_type.open(first, false).0 != Content::Foreign {
            return Ok(());
        }
        let variant = other_formats::pcap_variant(&mut self.buffer, head, self.big_endian)?;
        variant.map_or(Ok(()), |name| Err(ReadError::OtherFormat(name)))
    }

    fn pcap_record(&mut self, modified: bool) -> Result<Record, ReadError> {
        let (offset, head) = (self.buffer.offset(), if modified { 24 } else { 16 });
        self.require(head)?;
        let size = head + self.word(8) as usize;
        self.require(size)?;
        let parse = match (modified, self.big_endian) {
            (true, _) => pcap_parser::parse_pcap_frame_modified,
            (_, true) => pcap_parser::parse_pcap_frame_be,
            (_, false) => pcap_parser::parse_pcap_frame,
        };
        let (_, frame) = parse(self.buffer.advance(size)).map_err(|_| damaged(offset, "record"))?;
        let per_second = 10_u64.pow(self.interfaces[0].resolution.into());
        let ticks = Some(u64::from(frame.ts_sec) * per_second + u64::from(frame.ts_usec));
        let length = frame.data.len();
        Ok(Record { back: length, length, original: frame.origlen as usize, interface: 0, ticks, outbound: None })
    }

    /// Reads one block, which may or may not be a frame.
    fn block(&mut self) -> Result<Option<Entry>, ReadError> {
        let offset = self.buffer.offset();
        self.require(12)?;
        if self.word(0) == SECTION_HEADER {
            self.start_section(offset)?;
        }
        let (kind, size) = (self.word(0), self.word(4) as usize);
        if size < 12 || size % 4 != 0 {
            return Err(damaged(offset, "block length"));
        }
        if ![INTERFACE, OBSOLETE_PACKET, SIMPLE_PACKET, ENHANCED_PACKET].contains(&kind) {
            let entry = NUMBERED.contains(&kind).then_some(Entry::Other);
            return if self.buffer.skip(size)? { Ok(entry) } else { Err(ReadError::EndsEarly) };
        }
        self.require(size)?;
        let parse = if self.big_endian { pcap_parser::parse_block_be } else { pcap_parser::parse_block_le };
        let record = match parse(&self.buffer.held()[..size]).map_err(|_| damaged(offset, "block"))?.1 {
            Block::InterfaceDescription(block) => {
                let (interface, name) = describe(&block, self.big_endian);
                self.add_interface(interface, &name)?;
                None
            }
            Block::EnhancedPacket(block) => Some(enhanced(&block, size, self.big_endian)),
            Block::SimplePacket(block) => Some(self.simple(block.origlen as usize, size)),
            _ => Some(self.obsolete(size).ok_or_else(|| damaged(offset, "block"))?),
        };
        if record.as_ref().is_some_and(|record| record.interface >= self.interfaces.len()) {
            return Err(damaged(offset, "interface number"));
        }
        self.buffer.advance(size);
        Ok(record.map(Entry::Frame))
    }

    fn start_section(&mut self, offset: u64) -> Result<(), ReadError> {
        self.big_endian = match self.buffer.held()[8..12] {
            [0x1a, 0x2b, 0x3c, 0x4d] => true,
            [0x4d, 0x3c, 0x2b, 0x1a] => false,
            _ => return Err(damaged(offset, "byte-order mark")),
        };
        self.earlier = self.earlier.wrapping_add(self.interfaces.len() as u32);
        self.interfaces.clear();
        self.names.clear();
        Ok(())
    }

    fn add_interface(&mut self, interface: InterfaceEntry, name: &str) -> Result<(), ReadError> {
        if self.interfaces.len() == MOST_INTERFACES || self.names.len() > MOST_NAME_BYTES {
            return Err(ReadError::TooManyInterfaces(self.interfaces.len()));
        }
        let start = self.names.len() as u32;
        self.names.push_str(&name[..name.floor_char_boundary(LONGEST_NAME)]);
        self.interfaces.push(InterfaceEntry { name: start..self.names.len() as u32, ..interface });
        Ok(())
    }

    fn simple(&self, original: usize, size: usize) -> Record {
        let snap = self.interfaces.first().map(|first| first.snap_length as usize).filter(|&snap| snap > 0);
        let length = original.min(size - 16).min(snap.unwrap_or(usize::MAX));
        Record { back: size - 12, length, original, interface: 0, ticks: None, outbound: None }
    }

    fn obsolete(&self, size: usize) -> Option<Record> {
        let room = size.checked_sub(32)?;
        let length = Some(self.word(20) as usize).filter(|&length| length <= room)?;
        let interface = if self.big_endian { self.word(8) >> 16 } else { self.word(8) & 0xffff } as usize;
        let ticks = Some(u64::from(self.word(12)) << 32 | u64::from(self.word(16)));
        Some(Record { back: size - 28, length, original: self.word(24) as usize, interface, ticks, outbound: None })
    }

    fn require(&mut self, size: usize) -> Result<(), ReadError> {
        if size > CAPACITY {
            return Err(damaged(self.buffer.offset(), "length, over 1 MiB"));
        }
        if self.buffer.fill(size)?.len() < size { Err(ReadError::EndsEarly) } else { Ok(()) }
    }

    fn word(&self, at: usize) -> u32 {
        number(&self.buffer.held()[at..at + 4], self.big_endian) as u32
    }
}

fn describe(block: &InterfaceDescriptionBlock<'_>, big_endian: bool) -> (InterfaceEntry, String) {
    let name = option(&block.options, OptionCode::IfName).unwrap_or_default();
    let interface = InterfaceEntry {
        link_type: block.linktype.0,
        snap_length: block.snaplen,
        name: 0..0,
        resolution: option(&block.options, OptionCode::IfTsresol).and_then(<[u8]>::first).map_or(6, |&power| power),
        offset_s: option(&block.options, OptionCode::IfTsoffset).map_or(0, |bytes| number(bytes, big_endian) as i64),
    };
    // A name is printed on people's terminals.
    let name = String::from_utf8_lossy(name).trim_end_matches('\0').replace(char::is_control, "\u{fffd}");
    (interface, name)
}

fn enhanced(block: &EnhancedPacketBlock<'_>, size: usize, big_endian: bool) -> Record {
    Record {
        back: size - 28,
        length: block.caplen as usize,
        original: block.origlen as usize,
        interface: block.if_id as usize,
        ticks: Some(u64::from(block.ts_high) << 32 | u64::from(block.ts_low)),
        outbound: match option(&block.options, OptionCode(EPB_FLAGS)).map_or(0, |flags| number(flags, big_endian) & 3) {
            1 => Some(false),
            2 => Some(true),
            _ => None,
        },
    }
}

fn option<'a>(options: &'a [PcapNGOption<'_>], code: OptionCode) -> Option<&'a [u8]> {
    options.iter().find(|option| option.code == code)?.as_bytes().ok()
}

fn number(bytes: &[u8], big_endian: bool) -> u64 {
    let push = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
    if big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rev().fold(0, push) }
}

fn damaged(offset: u64, what: &'static str) -> ReadError {
    ReadError::Damaged { offset, what }
}
