//! A borrowed view of one packet: enough to forward it, or to choose the body that parses it.

use crate::format::section::{get, words};
use crate::format::table::{HEADER, PLAIN_END, SUBNETS};
use crate::{Error, Flaw, GlobalId, Header, MAX_PACKET, MIN_PACKET, Operation, Result, crc};

/// A packet whose `pcrc` is right and whose bytes are all there. Its `ecrc` has not been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a>(&'a [u8]);

/// Which typed body parses a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Class {
    /// [`crate::collective::Collective`], request or response.
    Collective,
    /// [`crate::ack::Ack`].
    Ack,
    /// [`crate::message::WriteMsg`], reliable or not.
    WriteMsg,
    /// [`crate::message::MulticastWriteMsg`].
    MulticastWriteMsg,
    /// [`crate::memory::Read`].
    Read,
    /// [`crate::memory::ReadResponse`].
    ReadResponse,
    /// [`crate::memory::Write`].
    Write,
    /// [`crate::memory::LdmRead`].
    LdmRead,
    /// [`crate::memory::LdmReadResponse`].
    LdmReadResponse,
    /// [`crate::multicast::Encap`], reliable or not.
    Encap,
    /// None does yet. [`crate::format::Dissection`] reads any packet.
    Other,
}

impl<'a> Packet<'a> {
    /// The packet at the start of `bytes`, which may go on beyond it.
    #[inline(always)]
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let truncated = |needed: usize| Error::Truncated { needed: needed as u16, found: bytes.len() as u16 };
        let Some(first) = bytes.first_chunk() else { return Err(truncated(MIN_PACKET)) };
        let first = [u32::from_le_bytes(*first)];
        let (len, found) = (get!(HEADER, first, "len") as u8, get!(HEADER, first, "pcrc") as u8);
        let expected = crc::pcrc(get!(HEADER, first, "vc") as u8, len);
        // W3: a length is trusted only under the right `pcrc`.
        if found != expected {
            return Err(Error::Pcrc { found, expected });
        }
        let size = 4 * usize::from(len);
        if !(MIN_PACKET..=MAX_PACKET).contains(&size) {
            return Err(Error::length(size, Flaw::OutOfRange));
        }
        // W5: all the words that `len` says are there.
        match bytes.get(..size) {
            Some(bytes) => Ok(Self(bytes)),
            None => Err(truncated(size)),
        }
    }

    /// Exactly the bytes of a packet whose first word is known to be right.
    #[inline(always)]
    pub(crate) fn trusted(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Checks the `ecrc`, as whoever consumes a packet must (W4).
    #[inline(always)]
    pub fn check_ecrc(&self) -> Result<()> {
        let found = get!(PLAIN_END, self.last_word(), "ecrc") as u32;
        let expected = crc::ecrc(&self.0[..self.0.len() - 3]);
        if found == expected { Ok(()) } else { Err(Error::Ecrc { found, expected }) }
    }

    /// Exactly the packet's bytes.
    #[inline(always)]
    pub fn bytes(&self) -> &'a [u8] {
        self.0
    }

    /// The fields that the sender chose.
    #[inline(always)]
    pub fn header(&self) -> Header {
        let words = self.first_words();
        let subnets = if get!(HEADER, words, "gc") == 1 { [words[3]] } else { [0] };
        Header {
            dst: GlobalId::new(get!(SUBNETS, subnets, "dsid") as u16, get!(HEADER, words, "dcid") as u16),
            src: GlobalId::new(get!(SUBNETS, subnets, "ssid") as u16, get!(HEADER, words, "scid") as u16),
            tag: get!(HEADER, words, "tag") as u16,
            akey: get!(HEADER, words, "akey") as u8,
            vc: get!(HEADER, words, "vc") as u8,
            deadline: get!(HEADER, words, "deadline") as u16,
            ecn: get!(HEADER, words, "ecn") == 1,
        }
    }

    /// The destination, or in the Multicast OpClass the group.
    #[inline(always)]
    pub fn dst(&self) -> GlobalId {
        self.header().dst
    }

    /// The source.
    #[inline(always)]
    pub fn src(&self) -> GlobalId {
        self.header().src
    }

    /// The OpClass and opcode, which have a name.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        let words = self.first_words();
        Operation::new(get!(HEADER, words, "ocl") as u8, get!(HEADER, words, "opcode") as u8)
    }

    /// Whether the destination is a multicast group.
    #[inline(always)]
    pub fn is_multicast(&self) -> bool {
        self.operation().is_multicast()
    }

    /// Which typed body parses it.
    #[inline(always)]
    pub fn class(&self) -> Class {
        match self.operation() {
            Operation::COLLECTIVE_REQUEST | Operation::COLLECTIVE_RESPONSE => Class::Collective,
            Operation::ACK => Class::Ack,
            Operation::MESSAGE | Operation::UNRELIABLE_MESSAGE => Class::WriteMsg,
            Operation::MULTICAST_MESSAGE => Class::MulticastWriteMsg,
            Operation::READ => Class::Read,
            Operation::READ_RESPONSE => Class::ReadResponse,
            Operation::WRITE => Class::Write,
            Operation::LDM_READ => Class::LdmRead,
            Operation::LDM_READ_RESPONSE => Class::LdmReadResponse,
            Operation::UNRELIABLE_ENCAP | Operation::RELIABLE_ENCAP => Class::Encap,
            _ => Class::Other,
        }
    }

    /// The four words that every packet has.
    #[inline(always)]
    pub(crate) fn first_words(&self) -> [u32; 4] {
        words(self.0)
    }

    #[inline(always)]
    pub(crate) fn last_word(&self) -> [u32; 1] {
        words(&self.0[self.0.len() - 4..])
    }
}
