//! What the engine puts in the RCVTAG and NEXT of its packets. The layouts are in `genz-wire`'s table of formats.

use std::ops::RangeInclusive;

use genz_fabric::meter::Pair;
use genz_reduce::Flags;
use genz_wire::format::inset::{ENVELOPE, ENVELOPE_WORD, LABEL, RECEIPT, RECEIPT_MARK};
use genz_wire::format::section::{bytes, get, pack, words};
use genz_wire::{GlobalId, Header, MAX_PAYLOAD};

/// The most payload that one Write MSG can have: `msgsz` counts up to 2,048 packets.
pub const MAX_WRITE_BYTES: usize = 2048 * MAX_PAYLOAD;

/// Counts of returned credit, and context ids, have 24 bits.
pub const MASK_24: u32 = 0x00ff_ffff;

/// What a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Begins a message, and its eager bytes.
    Put,
    /// Begins a message that has no eager bytes and waits for a [`Role::Get`].
    Offer,
    /// Continues a message.
    Data,
    /// Asks for the rest of a message.
    Get,
    /// Asks what has arrived.
    Poll,
    /// Answers a poll.
    Report,
    /// Reports, unasked, that packets are missing.
    Gap,
}

/// The RCVTAG of every packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub sequence: u32,
    pub epoch: u16,
    pub role: Role,
    /// The sender asks for an acknowledgment.
    pub ask: bool,
    /// In a report: a packet has come with ECN set since the last.
    pub echo: bool,
    /// Which of the channels between the two it is on, of 16. Each may take another link.
    pub path: u8,
    /// Part of the [`Envelope`] in a message's first packet, and the credit returned in a report.
    pub word: u32,
}

/// Where a message is matched: apart for each phase of each collective, and for programs' own messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Program,
    Run { collective: u64, phase: u16 },
}

/// What the first packet says of its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Only the low 32 bits of a collective's number cross the wire.
    pub scope: Scope,
    pub signature: u32,
    pub tag: u32,
    pub length: usize,
    pub flags: Flags,
    /// Whether its eager part is as long as the plan's `eager_scale` allows.
    pub is_wide: bool,
    /// In the flow model: all of it has crossed, ahead of this packet.
    pub has_flowed: bool,
}

/// The NEXT of an acknowledgment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// Every packet before this one has arrived.
    pub expected: u32,
    pub epoch: u16,
    /// The context that sent the packets.
    pub reqctxid: u32,
    /// The context that received them.
    pub rspctxid: u32,
    /// All the credit returned so far, modulo 2²⁴.
    pub returned: u32,
}

const ROLES: [Role; 7] = [Role::Put, Role::Offer, Role::Data, Role::Get, Role::Poll, Role::Report, Role::Gap];

impl Label {
    /// A label that the channel has yet to number.
    #[inline]
    pub fn new(role: Role, word: u32) -> Self {
        Self { sequence: 0, epoch: 0, role, ask: false, echo: false, path: 0, word }
    }

    #[inline]
    pub fn parse(rcvtag: [u8; 12]) -> Option<Self> {
        let words = words::<{ LABEL.words() }>(&rcvtag);
        Some(Self {
            sequence: get!(LABEL, words, "sequence") as u32,
            epoch: get!(LABEL, words, "epoch") as u16,
            role: *ROLES.get(get!(LABEL, words, "role") as usize)?,
            ask: get!(LABEL, words, "ask") == 1,
            echo: get!(LABEL, words, "echo") == 1,
            path: get!(LABEL, words, "path") as u8,
            word: get!(LABEL, words, "word") as u32,
        })
    }

    #[inline]
    pub fn encode(self) -> [u8; 12] {
        bytes(pack!(
            LABEL,
            "sequence" = self.sequence,
            "epoch" = self.epoch,
            "role" = self.role as u8,
            "ask" = self.ask,
            "echo" = self.echo,
            "path" = self.path,
            "word" = self.word,
        ))
    }
}

impl Scope {
    /// Those of every phase of the collectives from `first` to `last`.
    pub fn phases(first: u64, last: u64) -> RangeInclusive<Self> {
        Self::Run { collective: first, phase: 0 }..=Self::Run { collective: last, phase: u16::MAX }
    }
}

impl Envelope {
    pub fn parse(word: u32, next: [u8; 16]) -> Option<Self> {
        let (word, next) = ([word], words::<{ ENVELOPE.words() }>(&next));
        let (collective, phase) = (get!(ENVELOPE, next, "collective"), get!(ENVELOPE_WORD, word, "phase") as u16);
        let (overflow, invalid) =
            (get!(ENVELOPE_WORD, word, "overflow") == 1, get!(ENVELOPE_WORD, word, "invalid") == 1);
        let is_program = get!(ENVELOPE_WORD, word, "program") == 1;
        Some(Self {
            scope: if is_program { Scope::Program } else { Scope::Run { collective, phase } },
            signature: get!(ENVELOPE, next, "signature") as u32,
            tag: get!(ENVELOPE, next, "tag") as u32,
            length: usize::try_from(get!(ENVELOPE_WORD, word, "length") | get!(ENVELOPE, next, "length")).ok()?,
            flags: Flags { overflow, invalid },
            is_wide: get!(ENVELOPE_WORD, word, "wide") == 1,
            has_flowed: get!(ENVELOPE_WORD, word, "flowed") == 1,
        })
    }

    /// The label's word, and NEXT.
    pub fn encode(&self) -> (u32, [u8; 16]) {
        let (collective, phase) = match self.scope {
            Scope::Program => (0, 0),
            Scope::Run { collective, phase } => (collective, phase),
        };
        let [word] = pack!(
            ENVELOPE_WORD,
            "phase" = phase,
            "length" = self.length as u64,
            "program" = self.scope == Scope::Program,
            "overflow" = self.flags.overflow,
            "invalid" = self.flags.invalid,
            "wide" = self.is_wide,
            "flowed" = self.has_flowed,
        );
        let next = pack!(
            ENVELOPE,
            "collective" = collective,
            "signature" = self.signature,
            "tag" = self.tag,
            "length" = self.length as u64,
        );
        (word, bytes(next))
    }
}

impl Receipt {
    pub fn parse(next: [u8; 16]) -> Option<Self> {
        let words = words::<{ RECEIPT.words() }>(&next);
        (get!(RECEIPT, words, "other") == RECEIPT_MARK.into()).then(|| Self {
            expected: get!(RECEIPT, words, "sequence") as u32,
            epoch: get!(RECEIPT, words, "epoch") as u16,
            reqctxid: get!(RECEIPT, words, "reqctxid") as u32,
            rspctxid: get!(RECEIPT, words, "rspctxid") as u32,
            returned: get!(RECEIPT, words, "returned") as u32,
        })
    }

    pub fn encode(self) -> [u8; 16] {
        bytes(pack!(
            RECEIPT,
            "sequence" = self.expected,
            "epoch" = self.epoch,
            "reqctxid" = self.reqctxid,
            "rspctxid" = self.rspctxid,
            "returned" = self.returned,
            "other" = RECEIPT_MARK,
        ))
    }
}

/// A group's contexts end in the low bits of its id, so `group` may be one of them.
pub fn pair(group: u32, header: &Header) -> Pair {
    (group as u16, header.src, header.dst)
}

/// A group's multicast address is its id. Some node may have that address too, so it cannot stand for the receiver.
pub fn multicast_pair(header: &Header) -> Pair {
    (header.dst.0 as u16, header.src, GlobalId(u32::MAX))
}

/// Whether `a` comes before `b`, among numbers that wrap.
#[inline]
pub fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roles_have_the_exported_codes() {
        let exported = genz_wire::format::Codes::all().into_iter().find(|codes| codes.field == "role").unwrap();
        let exported = Vec::from_iter(exported.words.iter().map(|&(code, word)| (code, word.to_owned())));
        assert_eq!(exported, ROLES.map(|role| (role as u8, format!("{role:?}").to_lowercase())));
    }

    #[test]
    fn the_layouts_are_pinned() {
        let label = Label {
            sequence: 0x0403_0201,
            epoch: 0x0605,
            role: Role::Data,
            ask: true,
            echo: false,
            path: 0,
            word: 0x0c0b_0a09,
        };
        assert_eq!(label.encode(), [1, 2, 3, 4, 5, 6, 0x12, 0, 9, 10, 11, 12]);
        assert_eq!(Label::parse(label.encode()), Some(label));
        assert_eq!(Label::parse([0xff; 12]), None);

        let scope = Scope::Run { collective: 1, phase: 5 };
        let flags = Flags { overflow: false, invalid: true };
        let envelope =
            Envelope { scope, signature: 2, tag: 3, length: 0x06_0000_0004, flags, is_wide: false, has_flowed: false };
        let (word, next) = envelope.encode();
        assert_eq!((word, next), (0x0406_0005, [1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 4, 0, 0, 0]));
        assert_eq!(Envelope::parse(word, next), Some(envelope));

        let receipt = Receipt { expected: 1, epoch: 2, reqctxid: 3, rspctxid: 4, returned: 5 };
        assert_eq!(receipt.encode(), [1, 0, 0, 0, 2, 0, 3, 0, 0, 4, 0, 0, 5, 0, 0, 0xff]);
        assert_eq!(Receipt::parse(receipt.encode()), Some(receipt));
        assert_eq!(Receipt::parse([0; 16]), None);
    }
}
