//! Reads and writes of remote memory. The Core64 formats are Gen-Z 1.1; **the LDM bodies are this project's own**.
//!
//! Flags that have no field here are sent as 0 and ignored on receipt.

use crate::codec::{BodyReader, BodyWriter, require_zero};
use crate::format::section::{get, pack};
use crate::format::table::{
    ADDRESS, LDM_OFFSET, LDM_READ_LEAD, LDM_RESPONSE_LEAD, LDM_SIZE, READ_LEAD, READ_RESPONSE_LEAD, RKEY, WRITE_LEAD,
};
use crate::{Class, Header, Operation, Packet, Result};

/// Core64 Read, answered by one [`ReadResponse`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Read {
    /// The common header.
    pub header: Header,
    /// The key to the region.
    pub rkey: Option<u32>,
    /// The address of the first byte.
    pub addr: u64,
    /// The number of bytes (`rdsize`), 9 bits.
    pub size: u16,
    /// `nexthdr`.
    pub next: Option<[u8; 16]>,
}

/// Core64 ReadResponse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadResponse<'a> {
    /// The common header.
    pub header: Header,
    /// `rrspreason`, 4 bits.
    pub reason: u8,
    /// Up to 256 bytes.
    pub payload: &'a [u8],
    /// `nexthdr`.
    pub next: Option<[u8; 16]>,
}

/// Core64 Write, answered by an acknowledgment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Write<'a> {
    /// The common header.
    pub header: Header,
    /// The key to the region.
    pub rkey: Option<u32>,
    /// The address of the first byte.
    pub addr: u64,
    /// Up to 256 bytes.
    pub payload: &'a [u8],
    /// `nexthdr`.
    pub next: Option<[u8; 16]>,
}

/// LDM1Read, answered by as many [`LdmReadResponse`]s as its size needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LdmRead {
    /// The common header.
    pub header: Header,
    /// The key to the region.
    pub rkey: Option<u32>,
    /// The address of the first byte.
    pub addr: u64,
    /// The number of bytes.
    pub size: u32,
    /// `nexthdr`.
    pub next: Option<[u8; 16]>,
}

/// LDM1ReadResponse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LdmReadResponse<'a> {
    /// The common header.
    pub header: Header,
    /// The payload's distance in bytes from the address that was read.
    pub offset: u32,
    /// Up to 256 bytes.
    pub payload: &'a [u8],
    /// `nexthdr`.
    pub next: Option<[u8; 16]>,
}

impl Read {
    /// Reads one, without checking its `ecrc`.
    #[inline]
    pub fn parse(packet: Packet<'_>) -> Result<Self> {
        let mut reader = BodyReader::new(packet, Class::Read)?;
        require_zero("lp", get!(READ_LEAD, reader.lead, "lp"))?;
        let (rkey, addr) = read_place(get!(READ_LEAD, reader.lead, "rk"), &mut reader)?;
        reader.end()?;
        let size = get!(READ_LEAD, reader.lead, "rdsize") as u16;
        Ok(Self { header: packet.header(), rkey, addr, size, next: reader.next.copied() })
    }

    /// Writes it at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(&self, space: &mut [u8]) -> usize {
        let mut writer = BodyWriter::new(space, &self.header);
        write_place(&mut writer, self.rkey, self.addr);
        let lead = pack!(READ_LEAD, "rk" = self.rkey.is_some(), "rdsize" = self.size);
        writer.finish(Operation::READ, lead, self.next.as_ref(), [0])
    }
}

impl<'a> ReadResponse<'a> {
    /// Reads one, without checking its `ecrc`.
    #[inline]
    pub fn parse(packet: Packet<'a>) -> Result<Self> {
        let reader = BodyReader::new(packet, Class::ReadResponse)?;
        require_zero("lp", get!(READ_RESPONSE_LEAD, reader.lead, "lp"))?;
        require_zero("ms", get!(READ_RESPONSE_LEAD, reader.lead, "ms"))?;
        let reason = get!(READ_RESPONSE_LEAD, reader.lead, "rrspreason") as u8;
        let payload = reader.payload(get!(READ_RESPONSE_LEAD, reader.lead, "padcnt"))?;
        Ok(Self { header: packet.header(), reason, payload, next: reader.next.copied() })
    }

    /// Writes it at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(&self, space: &mut [u8]) -> usize {
        let mut writer = BodyWriter::new(space, &self.header);
        let padcnt = writer.payload(self.payload);
        let lead = pack!(READ_RESPONSE_LEAD, "padcnt" = padcnt, "rrspreason" = self.reason);
        writer.finish(Operation::READ_RESPONSE, lead, self.next.as_ref(), [0])
    }
}

impl<'a> Write<'a> {
    /// Reads one, without checking its `ecrc`.
    #[inline]
    pub fn parse(packet: Packet<'a>) -> Result<Self> {
        let mut reader = BodyReader::new(packet, Class::Write)?;
        require_zero("lp", get!(WRITE_LEAD, reader.lead, "lp"))?;
        require_zero("ms", get!(WRITE_LEAD, reader.lead, "ms"))?;
        let (rkey, addr) = read_place(get!(WRITE_LEAD, reader.lead, "rk"), &mut reader)?;
        let payload = reader.payload(get!(WRITE_LEAD, reader.lead, "padcnt"))?;
        Ok(Self { header: packet.header(), rkey, addr, payload, next: reader.next.copied() })
    }

    /// Writes it at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(&self, space: &mut [u8]) -> usize {
        let mut writer = BodyWriter::new(space, &self.header);
        write_place(&mut writer, self.rkey, self.addr);
        let padcnt = writer.payload(self.payload);
        let lead = pack!(WRITE_LEAD, "rk" = self.rkey.is_some(), "padcnt" = padcnt);
        writer.finish(Operation::WRITE, lead, self.next.as_ref(), [0])
    }
}

impl LdmRead {
    /// Reads one, without checking its `ecrc`.
    #[inline]
    pub fn parse(packet: Packet<'_>) -> Result<Self> {
        let mut reader = BodyReader::new(packet, Class::LdmRead)?;
        let (rkey, addr) = read_place(get!(LDM_READ_LEAD, reader.lead, "rk"), &mut reader)?;
        let size = get!(LDM_SIZE, reader.words::<{ LDM_SIZE.words() }>()?, "size") as u32;
        reader.end()?;
        Ok(Self { header: packet.header(), rkey, addr, size, next: reader.next.copied() })
    }

    /// Writes it at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(&self, space: &mut [u8]) -> usize {
        let mut writer = BodyWriter::new(space, &self.header);
        write_place(&mut writer, self.rkey, self.addr);
        writer.words(pack!(LDM_SIZE, "size" = self.size));
        writer.finish(Operation::LDM_READ, pack!(LDM_READ_LEAD, "rk" = self.rkey.is_some()), self.next.as_ref(), [0])
    }
}

impl<'a> LdmReadResponse<'a> {
    /// Reads one, without checking its `ecrc`.
    #[inline]
    pub fn parse(packet: Packet<'a>) -> Result<Self> {
        let mut reader = BodyReader::new(packet, Class::LdmReadResponse)?;
        let offset = get!(LDM_OFFSET, reader.words::<{ LDM_OFFSET.words() }>()?, "offset") as u32;
        let payload = reader.payload(get!(LDM_RESPONSE_LEAD, reader.lead, "padcnt"))?;
        Ok(Self { header: packet.header(), offset, payload, next: reader.next.copied() })
    }

    /// Writes it at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(&self, space: &mut [u8]) -> usize {
        let mut writer = BodyWriter::new(space, &self.header);
        writer.words(pack!(LDM_OFFSET, "offset" = self.offset));
        let padcnt = writer.payload(self.payload);
        writer.finish(
            Operation::LDM_READ_RESPONSE,
            pack!(LDM_RESPONSE_LEAD, "padcnt" = padcnt),
            self.next.as_ref(),
            [0],
        )
    }
}

/// Reads `RKEY`, if `rk` announces it, and the address.
#[inline(always)]
fn read_place(rk: u64, reader: &mut BodyReader<'_>) -> Result<(Option<u32>, u64)> {
    let rkey = if rk == 1 { Some(get!(RKEY, reader.words::<{ RKEY.words() }>()?, "rkey") as u32) } else { None };
    Ok((rkey, get!(ADDRESS, reader.words::<{ ADDRESS.words() }>()?, "addr")))
}

#[inline(always)]
fn write_place(writer: &mut BodyWriter<'_>, rkey: Option<u32>, addr: u64) {
    if let Some(rkey) = rkey {
        writer.words(pack!(RKEY, "rkey" = rkey));
    }
    writer.words(pack!(ADDRESS, "addr" = addr));
}
