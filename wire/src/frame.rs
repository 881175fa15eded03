//! Ethernet frames of packets. Gen-Z has no such framing: **this is the project's own**.
//!
//! ```text
//! destination MAC, source MAC, EtherType 0x88B5, subtype 0x5A, version 0x01, packet, packet, ...
//! ```

use crate::train::Run;
use crate::{Error, GlobalId, MIN_PACKET, Packet, Result};

/// The IEEE's first EtherType for local experiments.
pub const ETHERTYPE: u16 = 0x88b5;
/// Tells these frames from other experiments'.
pub const SUBTYPE: u8 = 0x5a;
/// The version of the framing.
pub const VERSION: u8 = 1;
/// The bytes before a frame's first packet.
pub const HEADER_LEN: usize = 16;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The packets of one frame. After an error there are no more, since the next one's start is not known.
#[derive(Clone, Debug)]
pub struct Packets<'a>(&'a [u8]);

/// The Ethernet address of a component: locally administered, and ending in its global id.
pub fn mac(id: GlobalId) -> Mac {
    let [a, b, c, d] = id.0.to_be_bytes();
    [0x02, SUBTYPE, a, b, c, d]
}

/// The bytes that come before a frame's packets.
#[inline]
pub fn header(dst: Mac, src: Mac) -> [u8; HEADER_LEN] {
    let mut header = [0; HEADER_LEN];
    header[..6].copy_from_slice(&dst);
    header[6..12].copy_from_slice(&src);
    header[12..14].copy_from_slice(&ETHERTYPE.to_be_bytes());
    header[14..].copy_from_slice(&[SUBTYPE, VERSION]);
    header
}

/// The packets of an untagged Ethernet frame; `None` if it is of another protocol, and an error if of another version.
#[inline]
pub fn packets(frame: &[u8]) -> Result<Option<Packets<'_>>> {
    match frame.split_at_checked(14) {
        Some((ethernet, payload)) if ethernet[12..] == ETHERTYPE.to_be_bytes() => after_ethertype(payload),
        _ => Ok(None),
    }
}

/// As [`packets`], given what follows the EtherType.
#[inline]
pub fn after_ethertype(payload: &[u8]) -> Result<Option<Packets<'_>>> {
    match payload {
        [SUBTYPE, VERSION, packets @ ..] => Ok(Some(Packets(packets))),
        [SUBTYPE, version, ..] => Err(Error::Version(*version)),
        _ => Ok(None),
    }
}

impl<'a> Packets<'a> {
    /// Packets that lie back to back from the start of `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// The bytes not yet read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    /// The next packet, with all that follow it on the same route.
    #[doc(hidden)]
    #[inline]
    pub fn next_run(&mut self) -> Option<Result<Run<'a>>> {
        let bytes = self.0;
        let run = self.next()?.map(|first| Run::behind(first, bytes));
        Some(run.inspect(|run| self.0 = &bytes[run.bytes().len()..]))
    }
}

/// W12: whole packets, then padding. No `ecrc` is checked here, so a bad one loses only its own packet.
impl<'a> Iterator for Packets<'a> {
    type Item = Result<Packet<'a>>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        // Ethernet pads short frames with zeros.
        if self.0.len() < MIN_PACKET || self.0[..4] == [0; 4] {
            return None;
        }
        let packet = Packet::new(self.0);
        self.0 = match packet {
            Ok(packet) => &self.0[packet.bytes().len()..],
            Err(_) => &[],
        };
        Some(packet)
    }
}
