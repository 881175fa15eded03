//! A packet wrapped for a multicast group. The opcodes are Gen-Z's; **the body is this project's own**.

use crate::codec::{BodyReader, BodyWriter};
use crate::format::section::pack;
use crate::format::table::ENCAP_LEAD;
use crate::{Class, Header, MAX_PACKET, Operation, Packet, Result};

/// The longest packet that can be wrapped, whatever the subnets.
pub const MAX_INNER: usize = MAX_PACKET - 20;

/// Multicast UnrelEncapRequest or ReliableEncapRequest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Encap<'a> {
    /// The common header, whose destination is the group.
    pub header: Header,
    /// ReliableEncapRequest if set.
    pub reliable: bool,
    /// One whole packet with its own CRCs, at most [`MAX_INNER`] bytes. Parsing does not look inside.
    pub inner: &'a [u8],
}

impl<'a> Encap<'a> {
    /// Reads one, without checking its `ecrc`.
    #[inline]
    pub fn parse(packet: Packet<'a>) -> Result<Self> {
        let inner = BodyReader::new(packet, Class::Encap)?.rest();
        Ok(Self { header: packet.header(), reliable: packet.operation() == Operation::RELIABLE_ENCAP, inner })
    }

    /// Writes it at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(&self, space: &mut [u8]) -> usize {
        assert!(self.inner.len().is_multiple_of(4), "a packet is a whole number of words");
        let mut writer = BodyWriter::new(space, &self.header);
        writer.bytes(self.inner);
        let operation = if self.reliable { Operation::RELIABLE_ENCAP } else { Operation::UNRELIABLE_ENCAP };
        writer.finish(operation, pack!(ENCAP_LEAD), None, [0])
    }
}
