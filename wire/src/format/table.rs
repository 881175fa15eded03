//! Every packet format, written once. The typed codecs, the JSON, the dissector and the manual's tables come from here.

use std::sync::LazyLock;

use super::Origin::{GenZ, Project, Unknown};
use super::{Format, Renames, Section};
use crate::Operation;

impl Format {
    /// Every format whose body is known.
    pub fn all() -> &'static [Self] {
        &FORMATS
    }

    /// The format of an operation's packets, which is [`Format::raw`] if its body is not known.
    pub fn of(operation: Operation) -> &'static Self {
        static INDEX: LazyLock<Vec<&Format>> = LazyLock::new(|| {
            let find = |op: Operation| Format::all().iter().find(|format| format.name == op.name());
            Operation::all().map(|operation| find(operation).unwrap_or(Format::raw(operation))).collect()
        });
        INDEX[operation.index()]
    }

    /// The format that shows any packet of an operation as a header, bytes and an `ecrc`.
    pub fn raw(operation: Operation) -> &'static Self {
        if operation.is_multicast() { &RAW_MULTICAST } else { &RAW_UNICAST }
    }
}

pub(crate) const HEADER: Section = Section::new(
    "dcid[4:0] len[2:0] dcid[8:5] len[6:3] dcid[11:9] vc:5 opcode[1:0] pcrc:6 opcode[4:2] ocl:5 tag:12 scid:12 \
     akey:6 deadline:10 ecn:1 gc:1 nh:1 pm:1",
);
pub(crate) const SUBNETS: Section = Section::optional("SUBNETS", "gc", "dsid:16 ssid:16");
pub(crate) const RKEY: Section = Section::optional("RKEY", "rk", "rkey:32");
pub(crate) const RCVTAG: Section = Section::optional("RCVTAG", "rt", "rcvtag:96");
pub(crate) const NEXT: Section = Section::optional("NEXT", "nh", "nexthdr:128");
pub(crate) const PLAIN_END: Section = Section::new("_:8 ecrc:24");
const PAYLOAD: Section = Section::new("payload");
const PAYLOAD_64: Section = Section::new("payload:512");

// Core64.
pub(crate) const ACK_LEAD: Section = Section::lead("rnr_qd:3 rs[2:0] reason:6");
pub(crate) const READ_RESPONSE_LEAD: Section = Section::lead("lp:1 _:3 padcnt:2 ms:2 rrspreason:4");
pub(crate) const READ_LEAD: Section = Section::lead("lp:1 ta:1 rk:1 rdsize:9");
pub(crate) const WRITE_LEAD: Section = Section::lead("lp:1 ta:1 rk:1 tc:1 ns:1 un:1 pu:1 rc:1 ms:2 padcnt:2");
pub(crate) const ADDRESS: Section = Section::new("addr[63:32] addr[31:0]");
const PARTIAL_LEAD: Section = Section::lead("lp:1 ta:1 rk:1 tc:1 ns:1 un:1 pu:1 rc:1 _:4");
const MASK: Section = Section::new("mask[31:0] mask[63:32]");
const CORE_END: Section = Section::new("_:5 pd:1 fps:2 ecrc:24");
const ACK: &[Section] = &[HEADER, ACK_LEAD, SUBNETS, NEXT, Section::new("rs[10:3] ecrc:24")];
const READ_RESPONSE: &[Section] = &[HEADER, READ_RESPONSE_LEAD, SUBNETS, PAYLOAD, NEXT, PLAIN_END];
const READ: &[Section] = &[HEADER, READ_LEAD, SUBNETS, RKEY, ADDRESS, NEXT, CORE_END];
const WRITE: &[Section] = &[HEADER, WRITE_LEAD, SUBNETS, RKEY, ADDRESS, PAYLOAD, NEXT, CORE_END];
const WRITE_PARTIAL: &[Section] = &[HEADER, PARTIAL_LEAD, SUBNETS, RKEY, ADDRESS, MASK, PAYLOAD_64, NEXT, CORE_END];

// Messages.
pub(crate) const MESSAGE_LEAD: Section = Section::lead("rt:1 msgsz:11");
pub(crate) const MESSAGE_BODY: Section =
    Section::new("rspctxid:24 reqctxid[7:0] reqctxid[23:8] woff:11 ch:1 ns:1 er:1 padcnt:2 msgid:32");
pub(crate) const MESSAGE_END: Section = Section::new("_:5 ca:1 fps:2 ecrc:24");
pub(crate) const MULTICAST_BODY: Section = Section::new("_:16 woff:11 ch:1 ns:1 _:1 padcnt:2 msgid:32");
const MESSAGE: &[Section] = &[HEADER, MESSAGE_LEAD, SUBNETS, MESSAGE_BODY, RCVTAG, PAYLOAD, NEXT, MESSAGE_END];
const MULTICAST_MESSAGE: &[Section] =
    &[HEADER, MESSAGE_LEAD, SUBNETS, MULTICAST_BODY, RCVTAG, PAYLOAD, NEXT, PLAIN_END];

// Control.
const CONTROL_ADDRESS: Section = Section::new("driface:12 addr[51:32] addr[31:0]");
const CONTROL_WRITE_LEAD: Section = Section::lead("_:2 rk:1 dr:1 _:8");
const MANAGER: Section = Section::new("mgruuid:128");
const CONTROL_END: Section = Section::new("_:6 fps:2 ecrc:24");
const CONTROL_READ: &[Section] =
    &[HEADER, Section::lead("_:2 rk:1 dr:1 rdsize:8"), SUBNETS, RKEY, CONTROL_ADDRESS, MANAGER, NEXT, CONTROL_END];
const CONTROL_WRITE: &[Section] = &[
    HEADER,
    CONTROL_WRITE_LEAD,
    SUBNETS,
    RKEY,
    CONTROL_ADDRESS,
    PAYLOAD,
    MANAGER,
    NEXT,
    Section::new("padcnt:2 _:4 fps:2 ecrc:24"),
];
const CONTROL_WRITE_PARTIAL: &[Section] =
    &[HEADER, CONTROL_WRITE_LEAD, SUBNETS, RKEY, CONTROL_ADDRESS, MASK, PAYLOAD_64, MANAGER, NEXT, CONTROL_END];
const EVENT: &[Section] = &[
    HEADER,
    Section::lead("cv:1 sv:1 iv:1 event:8 _:1"),
    SUBNETS,
    Section::new("rccid:12 ifaceid:12 rcsid[7:0] rcsid[15:8] _:8 eventid:16 es:32"),
    NEXT,
    PLAIN_END,
];
const CONTROL_MESSAGE: &[Section] = &[
    HEADER,
    Section::lead("iv:1 msgsz:11"),
    SUBNETS,
    Section::new(
        "rspctxid:24 reqctxid[7:0] reqctxid[23:8] woff:11 ch:1 dr:1 sdr:1 padcnt:2 msgid:32 driface:12 instanceid:20",
    ),
    PAYLOAD,
    NEXT,
    CONTROL_END,
];

// Precision time.
const CLOCK: Section = Section::new("gtccid:12 _:4 gtcsid:16");
const TIME_REQUEST: &[Section] = &[HEADER, Section::lead("np:1 sv:1 _:10"), SUBNETS, CLOCK, NEXT, PLAIN_END];
const TIME_RESPONSE: &[Section] = &[
    HEADER,
    Section::lead("tp:1 sv:1 gu:1 _:9"),
    SUBNETS,
    CLOCK,
    Section::new("mastertime[31:0] mastertime[63:32] propdelay:32"),
    NEXT,
    PLAIN_END,
];

// The project's own bodies: collectives.
pub(crate) const COLLECTIVE_LEAD: Section = Section::lead("kind:5 flow:2 ch:1 poll:1 ro:1 ds:1 cs:1");
pub(crate) const COLLECTIVE_BODY: Section = Section::new(
    "rspctxid:24 reqctxid[7:0] reqctxid[23:8] epoch:16 group:20 phase:12 collective:32 segment:32 \
     responders:21 type:5 op:5 _:1",
);
pub(crate) const ROUTE: Section = Section::optional("ROUTE", "ro", "target:24 _:8 origin:24 _:8");
pub(crate) const DESCRIPTOR: Section = Section::optional(
    "DESCRIPTOR",
    "ds",
    "root:24 subject:5 last:1 rv:1 _:1 count:32 segments:32 quorum:24 algorithm:4 skew:2 transfer:2 \
     tiles:24 trigger:1 activate:1 _:6 grace[31:0] grace[63:32] counts:32",
);
pub(crate) const REFERENCE: Section = Section::optional("REFERENCE", "rv", "reference:256");
pub(crate) const CAUSE: Section = Section::optional(
    "CAUSE",
    "cs",
    "cause:4 field:4 rank:24 node:32 first[31:0] first[63:32] second[31:0] second[63:32]",
);
pub(crate) const COLLECTIVE_END: Section = Section::new("padcnt:2 overflow:1 invalid:1 filter:3 _:1 ecrc:24");
const COLLECTIVE: &[Section] = &[
    HEADER,
    COLLECTIVE_LEAD,
    SUBNETS,
    COLLECTIVE_BODY,
    ROUTE,
    DESCRIPTOR,
    REFERENCE,
    CAUSE,
    PAYLOAD,
    NEXT,
    COLLECTIVE_END,
];

/// What this project puts in the `nexthdr` of an acknowledgment of a collective request. `other` is not 0 in the
/// acknowledgments of all other requests.
#[doc(hidden)]
pub const ACKED: Section =
    Section::new("group:20 phase:12 collective:32 segment:32 epoch:16 kind:5 flow:2 _:1 other:8");

/// What the offload engine and data by reference put in `rcvtag` and `nexthdr`. `docs/offload.md` explains the fields.
pub mod inset {
    use super::Section;

    /// The `rcvtag` of every packet of the offload engine.
    pub const LABEL: Section = Section::new("sequence:32 epoch:16 role:4 ask:1 echo:1 _:2 path:4 _:4 word:32");
    /// The label's `word` in a message's first packet.
    pub const ENVELOPE_WORD: Section =
        Section::new("phase:16 length[39:32] program:1 overflow:1 invalid:1 wide:1 flowed:1 _:3");
    /// The `nexthdr` of that packet.
    pub const ENVELOPE: Section = Section::new("collective:32 signature:32 tag:32 length[31:0]");
    /// The `nexthdr` of an acknowledgment of the engine's packets.
    pub const RECEIPT: Section =
        Section::new("sequence:32 epoch:16 reqctxid[15:0] reqctxid[23:16] rspctxid:24 returned:24 other:8");
    /// The `nexthdr` of a request for memory, and of its answers.
    pub const TRANSFER_ID: Section =
        Section::new("collective:32 index:32 epoch:16 reqctxid[15:0] reqctxid[23:16] poll:16 other:8");

    /// `other` in a [`RECEIPT`].
    pub const RECEIPT_MARK: u8 = 0xff;
    /// `other` in a [`TRANSFER_ID`].
    pub const TRANSFER_ID_MARK: u8 = 0xfe;
}

pub(crate) static INSETS: [(&str, Section); 6] = [
    ("acked", ACKED),
    ("label", inset::LABEL),
    ("envelope_word", inset::ENVELOPE_WORD),
    ("envelope", inset::ENVELOPE),
    ("receipt", inset::RECEIPT),
    ("transfer_id", inset::TRANSFER_ID),
];
pub(crate) const MARKS: &[(u8, &str)] =
    &[(0, "acked"), (inset::TRANSFER_ID_MARK, "transfer-id"), (inset::RECEIPT_MARK, "receipt")];
pub(crate) const ROLES: &[(u8, &str)] =
    &[(0, "put"), (1, "offer"), (2, "data"), (3, "get"), (4, "poll"), (5, "report"), (6, "gap")];

// The project's own bodies (W10): large data moves and multicast.
pub(crate) const LDM_READ_LEAD: Section = Section::lead("_:2 rk:1 _:9");
pub(crate) const LDM_SIZE: Section = Section::new("size:32");
pub(crate) const LDM_RESPONSE_LEAD: Section = Section::lead("_:4 padcnt:2 _:6");
pub(crate) const LDM_OFFSET: Section = Section::new("offset:32");
pub(crate) const ENCAP_LEAD: Section = Section::lead("_:12");
const LDM_READ: &[Section] = &[HEADER, LDM_READ_LEAD, SUBNETS, RKEY, ADDRESS, LDM_SIZE, NEXT, PLAIN_END];
const LDM_RESPONSE: &[Section] = &[HEADER, LDM_RESPONSE_LEAD, SUBNETS, LDM_OFFSET, PAYLOAD, NEXT, PLAIN_END];
const ENCAP: &[Section] = &[HEADER, ENCAP_LEAD, SUBNETS, Section::new("packet"), NEXT, PLAIN_END];

/// What can be said of a packet whose body is not known (W9).
const RAW: &[Section] =
    &[HEADER, Section::lead("lead:12"), SUBNETS, Section::new("body"), Section::new("tail:8 ecrc:24")];

const MULTICAST_NAMES: Renames = &[("dcid", "mgid"), ("dsid", "gmcp")];

static FORMATS: [Format; 25] = [
    Format::new("Core64 StandaloneAck", GenZ, ACK, &[]),
    Format::new("Core64 ReadResponse", GenZ, READ_RESPONSE, &[]),
    Format::new("Core64 Write", GenZ, WRITE, &[]),
    Format::new("Core64 WritePartial", GenZ, WRITE_PARTIAL, &[]),
    Format::new("Core64 Read", GenZ, READ, &[]),
    Format::new("CtxId WriteMSG", GenZ, MESSAGE, &[]),
    Format::new("CtxId UnrelWriteMSG", GenZ, MESSAGE, &[]),
    Format::new("Multicast UnrelWriteMSG", GenZ, MULTICAST_MESSAGE, MULTICAST_NAMES),
    Format::new("Control StandaloneAck", GenZ, ACK, &[]),
    Format::new("Control ReadResponse", GenZ, READ_RESPONSE, &[]),
    Format::new("Control Read", GenZ, CONTROL_READ, &[]),
    Format::new("Control Write", GenZ, CONTROL_WRITE, &[]),
    Format::new("Control WritePartial", GenZ, CONTROL_WRITE_PARTIAL, &[]),
    Format::new("Control UnsolicitedEvent", GenZ, EVENT, &[]),
    Format::new("Control WriteMSG", GenZ, CONTROL_MESSAGE, &[]),
    Format::new("Control UnrelWriteMSG", GenZ, CONTROL_MESSAGE, &[]),
    Format::new("DR UnrelWriteMSG", GenZ, CONTROL_MESSAGE, &[]),
    Format::new("Adv2 PTREQ", GenZ, TIME_REQUEST, &[]),
    Format::new("Adv2 PTRSP", GenZ, TIME_RESPONSE, &[]),
    Format::new("CtxId CollectiveReq", Project, COLLECTIVE, &[("responders", "contributors")]),
    Format::new("CtxId CollectiveRsp", Project, COLLECTIVE, &[]),
    Format::new("LDM1 LDM1Read", Project, LDM_READ, &[]),
    Format::new("LDM1 LDM1ReadResponse", Project, LDM_RESPONSE, &[]),
    Format::new("Multicast UnrelEncapRequest", Project, ENCAP, MULTICAST_NAMES),
    Format::new("Multicast ReliableEncapRequest", Project, ENCAP, MULTICAST_NAMES),
];

static RAW_UNICAST: Format = Format::new("raw", Unknown, RAW, &[]);
static RAW_MULTICAST: Format = Format::new("raw", Unknown, RAW, MULTICAST_NAMES);
