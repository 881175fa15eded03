//! Names the capture formats that are not read, so that none is taken for a damaged file.

use std::io;

use crate::buffer::{CAPACITY, ReadBuffer};

const MAGICS: [(&[u8], &str); 17] = [
    (b"\xa1\xb2\xcd\x34", "big-endian modified pcap"),
    (b"\xa1\x2b\x3c\x4d", "Navtel pcap"),
    (b"\x4d\x3c\x2b\xa1", "Navtel pcap"),
    (b"\xab\x01\x00\x1c", "Ixia pcap"),
    (b"\xac\x01\x00\x1c", "Ixia pcap"),
    (b"\x1c\x00\x01\xab", "Ixia pcap"),
    (b"\x1c\x00\x01\xac", "Ixia pcap"),
    (b"snoop\0\0\0", "Sun snoop"),
    (b"RTSS", "Microsoft NetMon"),
    (b"GMBU", "Microsoft NetMon"),
    (b"TRSNIFF data", "Sniffer"),
    (b"XCP\0", "NetXray"),
    (b"ObserverPkt", "Viavi Observer"),
    (b"\x05VNF", "Visual Networks"),
    (b"TR\0\x64\0", "HP-UX nettl"),
    (b"\x01\x10\x4c\x00\x01\x05", "Novell LANalyzer"),
    (b"\xaa\xaa\xaa\xaa\x20\0\0\0", "InfoVista 5View"),
];

/// These have pcap's magic, or modified pcap's, and a longer header on each record. By the usual length, then theirs.
const VARIANTS: [(usize, usize, &str); 3] =
    [(16, 20, "Nokia pcap"), (16, 24, "Red Hat 6.1 pcap"), (24, 28, "SuSE 6.3 pcap")];

/// The format that a file's first bytes announce.
pub(crate) fn by_magic(start: &[u8]) -> Option<&'static str> {
    MAGICS.iter().find(|(magic, _)| start.starts_with(magic)).map(|&(_, name)| name)
}

/// The variant of pcap whose records start `buffer`, unless they have headers of the `usual` length.
///
/// Nothing in the file says which it is. As in Wireshark, it is the one under which the first few lengths make sense.
pub(crate) fn pcap_variant(
    buffer: &mut ReadBuffer<'_>,
    usual: usize,
    big_endian: bool,
) -> io::Result<Option<&'static str>> {
    let mut records = Records { buffer, big_endian };
    let Some([first, _]) = records.lengths(0)? else { return Ok(None) };
    // A live pipe is not kept waiting for more than the next header.
    if records.lengths(usual + first)?.is_some_and(|[kept, whole]| kept > 0 && kept == whole) || records.fit(usual)? {
        return Ok(None);
    }
    for (_, header, name) in VARIANTS.into_iter().filter(|variant| variant.0 == usual) {
        if records.fit(header)? {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

struct Records<'a, 'b> {
    buffer: &'a mut ReadBuffer<'b>,
    big_endian: bool,
}

impl Records<'_, '_> {
    /// Whether the first few make sense with headers of this length.
    fn fit(&mut self, header: usize) -> io::Result<bool> {
        let mut at = 0;
        for _ in 0..4 {
            match self.lengths(at)? {
                Some([kept, whole]) if (1..=whole).contains(&kept) && whole <= CAPACITY => at += header + kept,
                Some(_) => return Ok(false),
                None => return Ok(self.buffer.held().len() == at),
            }
        }
        Ok(true)
    }

    /// The captured and the original length in the header that starts `at` bytes on.
    fn lengths(&mut self, at: usize) -> io::Result<Option<[usize; 2]>> {
        let number = if self.big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        let words = self.buffer.fill(at + 16)?.get(at + 8..at + 16).map(|bytes| bytes.as_chunks().0);
        Ok(words.map(|words| [0, 1].map(|word| number(words[word]) as usize)))
    }
}
