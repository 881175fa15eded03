//! The steps that all typed bodies share: walking a packet's sections, and writing them.

use crate::format::section::{get, pack, put_words, words};
use crate::format::table::{HEADER, NEXT, PLAIN_END, SUBNETS};
use crate::{Class, Error, Flaw, Header, MAX_PACKET, MAX_PAYLOAD, Operation, Packet, Result, crc};

/// The bytes of `nexthdr`.
pub(crate) type Next = [u8; 4 * NEXT.words()];

/// What lies between a packet's `SUBNETS` and its `NEXT`, taken from the front.
pub(crate) struct BodyReader<'a> {
    /// The header's words, which end with the format's first 12 bits.
    pub(crate) lead: [u32; 4],
    pub(crate) next: Option<&'a Next>,
    rest: &'a [u8],
    size: usize,
}

/// Fills a packet from the front, and writes its header last, when the length is known.
pub(crate) struct BodyWriter<'a> {
    space: &'a mut [u8; MAX_PACKET],
    header: &'a Header,
    at: usize,
}

impl<'a> BodyReader<'a> {
    #[inline(always)]
    pub(crate) fn new(packet: Packet<'a>, class: Class) -> Result<Self> {
        if packet.class() != class {
            return Err(Error::Unexpected(packet.operation()));
        }
        let (bytes, lead) = (packet.bytes(), packet.first_words());
        let mut reader = Self { lead, next: None, rest: &bytes[12..bytes.len() - 4], size: bytes.len() };
        if get!(HEADER, lead, "gc") == 1 {
            reader.words::<{ SUBNETS.words() }>()?;
        }
        if get!(HEADER, lead, "nh") == 1 {
            let Some((rest, next)) = reader.rest.split_last_chunk() else { return Err(reader.flaw(Flaw::TooShort)) };
            (reader.rest, reader.next) = (rest, Some(next));
        }
        Ok(reader)
    }

    #[inline(always)]
    pub(crate) fn bytes<const N: usize>(&mut self) -> Result<&'a [u8; N]> {
        let Some((taken, rest)) = self.rest.split_first_chunk() else { return Err(self.flaw(Flaw::TooShort)) };
        self.rest = rest;
        Ok(taken)
    }

    #[inline(always)]
    pub(crate) fn words<const N: usize>(&mut self) -> Result<[u32; N]> {
        let Some((taken, rest)) = self.rest.split_at_checked(4 * N) else { return Err(self.flaw(Flaw::TooShort)) };
        self.rest = rest;
        Ok(words(taken))
    }

    /// All that is left, less its padding (W6).
    #[inline(always)]
    pub(crate) fn payload(&self, padcnt: u64) -> Result<&'a [u8]> {
        if self.rest.len() > MAX_PAYLOAD {
            return Err(self.flaw(Flaw::PayloadTooLong));
        }
        match self.rest.len().checked_sub(padcnt as usize) {
            Some(length) => Ok(&self.rest[..length]),
            None => Err(Error::padding(padcnt)),
        }
    }

    #[inline(always)]
    pub(crate) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Checks that nothing is left (W6).
    #[inline(always)]
    pub(crate) fn end(&self) -> Result<()> {
        if self.rest.is_empty() { Ok(()) } else { Err(self.flaw(Flaw::TooLong)) }
    }

    #[inline(always)]
    fn flaw(&self, flaw: Flaw) -> Error {
        Error::length(self.size, flaw)
    }
}

impl<'a> BodyWriter<'a> {
    #[inline(always)]
    pub(crate) fn new(space: &'a mut [u8], header: &'a Header) -> Self {
        let space = space.first_chunk_mut().expect("an encoder needs MAX_PACKET bytes of space");
        let mut writer = Self { space, header, at: 12 };
        if crosses_subnets(header) {
            writer.words(pack!(SUBNETS, "dsid" = header.dst.sid(), "ssid" = header.src.sid()));
        }
        writer
    }

    #[inline(always)]
    pub(crate) fn words<const N: usize>(&mut self, words: [u32; N]) {
        put_words(&mut self.space[self.at..], words);
        self.at += 4 * N;
    }

    #[inline(always)]
    pub(crate) fn bytes(&mut self, bytes: &[u8]) {
        self.space[self.at..][..bytes.len()].copy_from_slice(bytes);
        self.at += bytes.len();
    }

    /// Writes a payload with its padding, and gives `padcnt`.
    #[inline(always)]
    pub(crate) fn payload(&mut self, payload: &[u8]) -> u8 {
        assert!(payload.len() <= MAX_PAYLOAD, "a payload is at most MAX_PAYLOAD bytes");
        self.bytes(payload);
        put_words(&mut self.space[self.at..], [0]);
        let padcnt = payload.len().wrapping_neg() % 4;
        self.at += padcnt;
        padcnt as u8
    }

    /// Writes `NEXT`, the last word, the header and both CRCs (W2). Gives the packet's length.
    #[inline(always)]
    pub(crate) fn finish(mut self, operation: Operation, lead: [u32; 3], next: Option<&Next>, end: [u32; 1]) -> usize {
        if let Some(next) = next {
            self.bytes(next);
        }
        self.words(end);
        let (header, len) = (self.header, (self.at / 4) as u8);
        let [first, second, third] = pack!(
            HEADER,
            "dcid" = header.dst.cid(),
            "len" = len,
            "vc" = header.vc,
            "opcode" = operation.opcode,
            "pcrc" = crc::pcrc(header.vc, len),
            "ocl" = operation.ocl,
            "tag" = header.tag,
            "scid" = header.src.cid(),
            "akey" = header.akey,
            "deadline" = header.deadline,
            "ecn" = header.ecn,
            "gc" = crosses_subnets(header),
            "nh" = next.is_some(),
        );
        put_words(self.space, [first, second, third | lead[2]]);
        let [ecrc] = pack!(PLAIN_END, "ecrc" = crc::ecrc(&self.space[..self.at - 3]));
        put_words(&mut self.space[self.at - 4..], [end[0] | ecrc]);
        self.at
    }
}

/// Refuses a flag that announces fields whose layout is not known (W7).
#[inline(always)]
pub(crate) fn require_zero(field: &'static str, value: u64) -> Result<()> {
    if value == 0 { Ok(()) } else { Err(Error::Unsupported { field, value: value as u8 }) }
}

#[inline(always)]
fn crosses_subnets(header: &Header) -> bool {
    header.dst.sid() | header.src.sid() != 0
}
