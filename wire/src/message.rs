//! Write MSG, to one context or to a multicast group (Gen-Z 1.1).

use crate::codec::{BodyReader, BodyWriter};
use crate::format::section::{get, pack};
use crate::format::table::{MESSAGE_BODY, MESSAGE_END, MESSAGE_LEAD, MULTICAST_BODY, RCVTAG};
use crate::{Class, Header, Operation, Packet, Result};

/// One packet of a message: CtxId WriteMSG or UnrelWriteMSG. `fps` is sent as 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WriteMsg<'a> {
    /// The common header.
    pub header: Header,
    /// UnrelWriteMSG, which is not acknowledged.
    pub unreliable: bool,
    /// The message's number of packets, 11 bits. 0 means 2,048.
    pub msgsz: u16,
    /// The responder's context, 24 bits.
    pub rspctxid: u32,
    /// The requester's context, 24 bits.
    pub reqctxid: u32,
    /// This packet's index in the message, 11 bits.
    pub woff: u16,
    /// Whether the responder runs its completion handler.
    pub ch: bool,
    /// The `ns` bit.
    pub ns: bool,
    /// The `er` bit.
    pub er: bool,
    /// The `ca` bit.
    pub ca: bool,
    /// The message's id.
    pub msgid: u32,
    /// The 96-bit receive tag, least significant byte first.
    pub rcvtag: Option<[u8; 12]>,
    /// Up to 256 bytes.
    pub payload: &'a [u8],
    /// `nexthdr`.
    pub next: Option<[u8; 16]>,
}

/// One packet of a message to a multicast group: Multicast UnrelWriteMSG.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MulticastWriteMsg<'a> {
    /// The common header, whose destination is the group.
    pub header: Header,
    /// The message's number of packets, 11 bits. 0 means 2,048.
    pub msgsz: u16,
    /// This packet's index in the message, 11 bits.
    pub woff: u16,
    /// Whether the responders run their completion handlers.
    pub ch: bool,
    /// The `ns` bit.
    pub ns: bool,
    /// The message's id.
    pub msgid: u32,
    /// The 96-bit receive tag, least significant byte first.
    pub rcvtag: Option<[u8; 12]>,
    /// Up to 256 bytes.
    pub payload: &'a [u8],
    /// `nexthdr`.
    pub next: Option<[u8; 16]>,
}

impl<'a> WriteMsg<'a> {
    /// Reads one, without checking its `ecrc`.
    #[inline(always)]
    pub fn parse(packet: Packet<'a>) -> Result<Self> {
        let mut reader = BodyReader::new(packet, Class::WriteMsg)?;
        let body = reader.words::<{ MESSAGE_BODY.words() }>()?;
        Ok(Self {
            header: packet.header(),
            unreliable: packet.operation() == Operation::UNRELIABLE_MESSAGE,
            msgsz: get!(MESSAGE_LEAD, reader.lead, "msgsz") as u16,
            rspctxid: get!(MESSAGE_BODY, body, "rspctxid") as u32,
            reqctxid: get!(MESSAGE_BODY, body, "reqctxid") as u32,
            woff: get!(MESSAGE_BODY, body, "woff") as u16,
            ch: get!(MESSAGE_BODY, body, "ch") == 1,
            ns: get!(MESSAGE_BODY, body, "ns") == 1,
            er: get!(MESSAGE_BODY, body, "er") == 1,
            ca: get!(MESSAGE_END, packet.last_word(), "ca") == 1,
            msgid: get!(MESSAGE_BODY, body, "msgid") as u32,
            rcvtag: read_rcvtag(&mut reader)?,
            payload: reader.payload(get!(MESSAGE_BODY, body, "padcnt"))?,
            next: reader.next.copied(),
        })
    }

    /// Writes it at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(&self, space: &mut [u8]) -> usize {
        let mut writer = BodyWriter::new(space, &self.header);
        writer.words(pack!(
            MESSAGE_BODY,
            "rspctxid" = self.rspctxid,
            "reqctxid" = self.reqctxid,
            "woff" = self.woff,
            "ch" = self.ch,
            "ns" = self.ns,
            "er" = self.er,
            "padcnt" = self.payload.len().wrapping_neg() as u8,
            "msgid" = self.msgid,
        ));
        let lead = write_data(&mut writer, self.msgsz, self.rcvtag.as_ref(), self.payload);
        let operation = if self.unreliable { Operation::UNRELIABLE_MESSAGE } else { Operation::MESSAGE };
        writer.finish(operation, lead, self.next.as_ref(), pack!(MESSAGE_END, "ca" = self.ca))
    }
}

impl<'a> MulticastWriteMsg<'a> {
    /// Reads one, without checking its `ecrc`.
    #[inline(always)]
    pub fn parse(packet: Packet<'a>) -> Result<Self> {
        let mut reader = BodyReader::new(packet, Class::MulticastWriteMsg)?;
        let body = reader.words::<{ MULTICAST_BODY.words() }>()?;
        Ok(Self {
            header: packet.header(),
            msgsz: get!(MESSAGE_LEAD, reader.lead, "msgsz") as u16,
            woff: get!(MULTICAST_BODY, body, "woff") as u16,
            ch: get!(MULTICAST_BODY, body, "ch") == 1,
            ns: get!(MULTICAST_BODY, body, "ns") == 1,
            msgid: get!(MULTICAST_BODY, body, "msgid") as u32,
            rcvtag: read_rcvtag(&mut reader)?,
            payload: reader.payload(get!(MULTICAST_BODY, body, "padcnt"))?,
            next: reader.next.copied(),
        })
    }

    /// Writes it at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(&self, space: &mut [u8]) -> usize {
        let mut writer = BodyWriter::new(space, &self.header);
        writer.words(pack!(
            MULTICAST_BODY,
            "woff" = self.woff,
            "ch" = self.ch,
            "ns" = self.ns,
            "padcnt" = self.payload.len().wrapping_neg() as u8,
            "msgid" = self.msgid,
        ));
        let lead = write_data(&mut writer, self.msgsz, self.rcvtag.as_ref(), self.payload);
        writer.finish(Operation::MULTICAST_MESSAGE, lead, self.next.as_ref(), [0])
    }
}

#[inline(always)]
fn read_rcvtag(reader: &mut BodyReader<'_>) -> Result<Option<[u8; 4 * RCVTAG.words()]>> {
    Ok(if get!(MESSAGE_LEAD, reader.lead, "rt") == 1 { Some(*reader.bytes()?) } else { None })
}

/// Writes `RCVTAG` and the payload, and gives the bits that follow the header.
#[inline(always)]
fn write_data(writer: &mut BodyWriter<'_>, msgsz: u16, rcvtag: Option<&[u8; 12]>, payload: &[u8]) -> [u32; 3] {
    if let Some(rcvtag) = rcvtag {
        writer.bytes(rcvtag);
    }
    writer.payload(payload);
    pack!(MESSAGE_LEAD, "rt" = rcvtag.is_some(), "msgsz" = msgsz)
}
