//! Collective packets to bytes and back. Every segment of every collective passes through here.

use super::{
    Activate, Algorithm, Cause, CauseCode, DataType, Descriptor, Field, Filter, Flow, Head, Kind, Op, Route, Skew,
    Transfer, Trigger,
};
use crate::codec::{BodyReader, BodyWriter};
use crate::format::section::{bytes, get, pack, words};
use crate::format::table::{
    ACKED, CAUSE, COLLECTIVE_BODY as BODY, COLLECTIVE_END as END, COLLECTIVE_LEAD as LEAD, DESCRIPTOR, REFERENCE, ROUTE,
};
use crate::{Class, Error, GlobalId, Operation, Packet, Result};

/// A CollectiveReq or CollectiveRsp. Its rare options stay as bytes until they are asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Collective<'a> {
    /// What every collective packet carries.
    pub head: Head,
    /// Elements, or a bitmap.
    pub payload: &'a [u8],
    descriptor: Option<&'a DescriptorBytes>,
    reference: Option<&'a ReferenceBytes>,
    cause: Option<&'a CauseBytes>,
}

/// The collective request that an acknowledgment names in its `nexthdr`. The fields are those of its [`Head`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each field is documented on `Head`")]
pub struct Acked {
    pub group: u32,
    pub phase: u16,
    pub collective: u32,
    pub segment: u32,
    pub epoch: u16,
    pub kind: Kind,
    pub flow: Flow,
}

type DescriptorBytes = [u8; 4 * DESCRIPTOR.words()];
type ReferenceBytes = [u8; 4 * REFERENCE.words()];
type CauseBytes = [u8; 4 * CAUSE.words()];

/// Reads a coded field, and returns an error from the function if the code is not known.
macro_rules! code {
    ($type:ident, $section:expr, $words:expr, $name:literal) => {{
        let value = get!($section, $words, $name) as u8;
        $type::from_code(value).ok_or(Error::Unsupported { field: $name, value })?
    }};
    (Option<$type:ident>, $section:expr, $words:expr, $name:literal) => {
        if get!($section, $words, $name) == 0 { None } else { Some(code!($type, $section, $words, $name)) }
    };
}

impl<'a> Collective<'a> {
    /// Reads one, without checking its `ecrc`.
    #[inline(always)]
    pub fn parse(packet: Packet<'a>) -> Result<Self> {
        let mut reader = BodyReader::new(packet, Class::Collective)?;
        let (lead, body, end) = (reader.lead, reader.words::<{ BODY.words() }>()?, packet.last_word());
        let route = if get!(LEAD, lead, "ro") == 1 { Some(read_route(reader.words()?)) } else { None };
        let descriptor = if get!(LEAD, lead, "ds") == 1 { Some(reader.bytes()?) } else { None };
        let reference = if descriptor.is_some_and(has_reference) { Some(reader.bytes()?) } else { None };
        let cause = if get!(LEAD, lead, "cs") == 1 { Some(reader.bytes()?) } else { None };
        let payload = reader.payload(get!(END, end, "padcnt"))?;
        let head = Head {
            header: packet.header(),
            response: packet.operation().is_response(),
            kind: code!(Kind, LEAD, lead, "kind"),
            flow: code!(Flow, LEAD, lead, "flow"),
            ch: get!(LEAD, lead, "ch") == 1,
            poll: get!(LEAD, lead, "poll") == 1,
            rspctxid: get!(BODY, body, "rspctxid") as u32,
            reqctxid: get!(BODY, body, "reqctxid") as u32,
            epoch: get!(BODY, body, "epoch") as u16,
            group: get!(BODY, body, "group") as u32,
            phase: get!(BODY, body, "phase") as u16,
            collective: get!(BODY, body, "collective") as u32,
            segment: get!(BODY, body, "segment") as u32,
            responders: get!(BODY, body, "responders") as u32,
            data_type: code!(Option<DataType>, BODY, body, "type"),
            op: code!(Option<Op>, BODY, body, "op"),
            filter: code!(Option<Filter>, END, end, "filter"),
            overflow: get!(END, end, "overflow") == 1,
            invalid: get!(END, end, "invalid") == 1,
            route,
        };
        if let Some(descriptor) = descriptor {
            read_descriptor(descriptor, None)?;
        }
        if let Some(cause) = cause {
            read_cause(cause)?;
        }
        Ok(Self { head, payload, descriptor, reference, cause })
    }

    /// The descriptor, if the packet carries one.
    #[inline]
    pub fn descriptor(&self) -> Option<Descriptor> {
        read_descriptor(self.descriptor?, self.reference).ok()
    }

    /// The cause, if the packet carries one.
    #[inline]
    pub fn cause(&self) -> Option<Cause> {
        read_cause(self.cause?).ok()
    }
}

impl Head {
    /// Writes a packet at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(
        &self,
        descriptor: Option<&Descriptor>,
        cause: Option<&Cause>,
        payload: &[u8],
        space: &mut [u8],
    ) -> usize {
        let mut writer = BodyWriter::new(space, &self.header);
        writer.words(pack!(
            BODY,
            "rspctxid" = self.rspctxid,
            "reqctxid" = self.reqctxid,
            "epoch" = self.epoch,
            "group" = self.group,
            "phase" = self.phase,
            "collective" = self.collective,
            "segment" = self.segment,
            "responders" = self.responders,
            "type" = self.data_type.map_or(0, DataType::code),
            "op" = self.op.map_or(0, Op::code),
        ));
        if let Some(route) = self.route {
            writer.words(pack!(ROUTE, "target" = route.target, "origin" = route.origin));
        }
        if let Some(descriptor) = descriptor {
            writer.words(descriptor_words(descriptor));
            if let Some(reference) = &descriptor.reference {
                writer.bytes(reference);
            }
        }
        if let Some(cause) = cause {
            writer.words(cause_words(cause));
        }
        let padcnt = writer.payload(payload);
        let lead = pack!(
            LEAD,
            "kind" = self.kind.code(),
            "flow" = self.flow.code(),
            "ch" = self.ch,
            "poll" = self.poll,
            "ro" = self.route.is_some(),
            "ds" = descriptor.is_some(),
            "cs" = cause.is_some(),
        );
        let filter = self.filter.map_or(0, Filter::code);
        let end =
            pack!(END, "padcnt" = padcnt, "overflow" = self.overflow, "invalid" = self.invalid, "filter" = filter);
        let operation = if self.response { Operation::COLLECTIVE_RESPONSE } else { Operation::COLLECTIVE_REQUEST };
        writer.finish(operation, lead, None, end)
    }

    /// The `nexthdr` of an acknowledgment of this request.
    #[inline]
    pub fn ack_next(&self) -> [u8; 16] {
        bytes(pack!(
            ACKED,
            "group" = self.group,
            "phase" = self.phase,
            "collective" = self.collective,
            "segment" = self.segment,
            "epoch" = self.epoch,
            "kind" = self.kind.code(),
            "flow" = self.flow.code(),
        ))
    }
}

impl Acked {
    /// Reads an acknowledgment's `nexthdr`. `None` if it answers something other than a collective request.
    #[inline]
    pub fn from_next(next: &[u8; 16]) -> Option<Self> {
        let words = words::<{ ACKED.words() }>(next);
        if get!(ACKED, words, "other") != 0 {
            return None;
        }
        Some(Self {
            group: get!(ACKED, words, "group") as u32,
            phase: get!(ACKED, words, "phase") as u16,
            collective: get!(ACKED, words, "collective") as u32,
            segment: get!(ACKED, words, "segment") as u32,
            epoch: get!(ACKED, words, "epoch") as u16,
            kind: Kind::from_code(get!(ACKED, words, "kind") as u8)?,
            flow: Flow::from_code(get!(ACKED, words, "flow") as u8)?,
        })
    }
}

#[inline(always)]
fn read_route(words: [u32; ROUTE.words()]) -> Route {
    Route { target: get!(ROUTE, words, "target") as u32, origin: get!(ROUTE, words, "origin") as u32 }
}

#[inline(always)]
fn has_reference(descriptor: &DescriptorBytes) -> bool {
    get!(DESCRIPTOR, words::<{ DESCRIPTOR.words() }>(descriptor), "rv") == 1
}

fn read_descriptor(bytes: &DescriptorBytes, reference: Option<&ReferenceBytes>) -> Result<Descriptor> {
    let words = words::<{ DESCRIPTOR.words() }>(bytes);
    Ok(Descriptor {
        root: get!(DESCRIPTOR, words, "root") as u32,
        subject: code!(Kind, DESCRIPTOR, words, "subject"),
        last: get!(DESCRIPTOR, words, "last") == 1,
        count: get!(DESCRIPTOR, words, "count") as u32,
        segments: get!(DESCRIPTOR, words, "segments") as u32,
        quorum: get!(DESCRIPTOR, words, "quorum") as u32,
        algorithm: code!(Algorithm, DESCRIPTOR, words, "algorithm"),
        skew: code!(Skew, DESCRIPTOR, words, "skew"),
        transfer: code!(Transfer, DESCRIPTOR, words, "transfer"),
        tiles: get!(DESCRIPTOR, words, "tiles") as u32,
        trigger: code!(Trigger, DESCRIPTOR, words, "trigger"),
        activate: code!(Activate, DESCRIPTOR, words, "activate"),
        grace_ns: get!(DESCRIPTOR, words, "grace"),
        counts: get!(DESCRIPTOR, words, "counts") as u32,
        reference: reference.copied(),
    })
}

fn descriptor_words(descriptor: &Descriptor) -> [u32; DESCRIPTOR.words()] {
    pack!(
        DESCRIPTOR,
        "root" = descriptor.root,
        "subject" = descriptor.subject.code(),
        "last" = descriptor.last,
        "rv" = descriptor.reference.is_some(),
        "count" = descriptor.count,
        "segments" = descriptor.segments,
        "quorum" = descriptor.quorum,
        "algorithm" = descriptor.algorithm.code(),
        "skew" = descriptor.skew.code(),
        "transfer" = descriptor.transfer.code(),
        "tiles" = descriptor.tiles,
        "trigger" = descriptor.trigger.code(),
        "activate" = descriptor.activate.code(),
        "grace" = descriptor.grace_ns,
        "counts" = descriptor.counts,
    )
}

fn read_cause(bytes: &CauseBytes) -> Result<Cause> {
    let words = words::<{ CAUSE.words() }>(bytes);
    Ok(Cause {
        code: code!(CauseCode, CAUSE, words, "cause"),
        field: code!(Field, CAUSE, words, "field"),
        rank: get!(CAUSE, words, "rank") as u32,
        node: GlobalId(get!(CAUSE, words, "node") as u32),
        first: get!(CAUSE, words, "first"),
        second: get!(CAUSE, words, "second"),
    })
}

fn cause_words(cause: &Cause) -> [u32; CAUSE.words()] {
    pack!(
        CAUSE,
        "cause" = cause.code.code(),
        "field" = cause.field.code(),
        "rank" = cause.rank,
        "node" = cause.node.0,
        "first" = cause.first,
        "second" = cause.second,
    )
}
