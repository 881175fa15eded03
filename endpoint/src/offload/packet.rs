//! What the engine puts in the RCVTAG and NEXT of its packets. These layouts are the project's own, and
//! `docs/offload.md` has their tables.

use std::ops::RangeInclusive;

use genz_reduce::Flags;
use genz_wire::MAX_PAYLOAD;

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

impl Label {
    /// A label that the channel has yet to number.
    #[inline]
    pub fn new(role: Role, word: u32) -> Self {
        Self { sequence: 0, epoch: 0, role, ask: false, echo: false, path: 0, word }
    }

    #[inline]
    pub fn parse(rcvtag: [u8; 12]) -> Option<Self> {
        const ROLES: [Role; 7] = [Role::Put, Role::Offer, Role::Data, Role::Get, Role::Poll, Role::Report, Role::Gap];
        let [sequence, middle, word] = words(&rcvtag);
        let role = *ROLES.get((middle >> 16 & 0xf) as usize)?;
        Some(Self {
            sequence,
            epoch: middle as u16,
            role,
            ask: middle >> 20 & 1 == 1,
            echo: middle >> 21 & 1 == 1,
            path: (middle >> 24 & 0xf) as u8,
            word,
        })
    }

    #[inline]
    pub fn encode(self) -> [u8; 12] {
        let flags = u32::from(self.ask) << 20 | u32::from(self.echo) << 21 | u32::from(self.path) << 24;
        bytes(&[self.sequence, u32::from(self.epoch) | (self.role as u32) << 16 | flags, self.word])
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
        let [collective, signature, tag, length] = words(&next);
        let length = usize::try_from(u64::from(word >> 16 & 0xff) << 32 | u64::from(length)).ok()?;
        let bit = |at: u32| word >> at & 1 == 1;
        let run = Scope::Run { collective: collective.into(), phase: word as u16 };
        let scope = if bit(24) { Scope::Program } else { run };
        Some(Self {
            scope,
            signature,
            tag,
            length,
            flags: Flags { overflow: bit(25), invalid: bit(26) },
            is_wide: bit(27),
            has_flowed: bit(28),
        })
    }

    /// The label's word, and NEXT.
    pub fn encode(&self) -> (u32, [u8; 16]) {
        let (collective, word) = match self.scope {
            Scope::Program => (0, 1 << 24),
            Scope::Run { collective, phase } => (collective as u32, u32::from(phase)),
        };
        let length = self.length as u64;
        let flags = u32::from(self.flags.overflow) << 25
            | u32::from(self.flags.invalid) << 26
            | u32::from(self.is_wide) << 27
            | u32::from(self.has_flowed) << 28;
        let next = bytes(&[collective, self.signature, self.tag, length as u32]);
        (word | ((length >> 32) as u32 & 0xff) << 16 | flags, next)
    }
}

impl Receipt {
    /// The last byte of NEXT in every acknowledgment that is not of a collective request.
    const MARK: u128 = 0xff;

    pub fn parse(next: [u8; 16]) -> Option<Self> {
        let bits = u128::from_le_bytes(next);
        let field = |at: u32| (bits >> at) as u32 & MASK_24;
        (bits >> 120 == Self::MARK).then(|| Self {
            expected: bits as u32,
            epoch: (bits >> 32) as u16,
            reqctxid: field(48),
            rspctxid: field(72),
            returned: field(96),
        })
    }

    pub fn encode(self) -> [u8; 16] {
        let field = |value: u32, at: u32| u128::from(value & MASK_24) << at;
        let head = u128::from(self.expected) | u128::from(self.epoch) << 32;
        let contexts = field(self.reqctxid, 48) | field(self.rspctxid, 72);
        (head | contexts | field(self.returned, 96) | Self::MARK << 120).to_le_bytes()
    }
}

/// Whether `a` comes before `b`, among numbers that wrap.
#[inline]
pub fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

#[inline]
fn words<const N: usize>(bytes: &[u8]) -> [u32; N] {
    let (chunks, _) = bytes.as_chunks();
    std::array::from_fn(|index| u32::from_le_bytes(chunks[index]))
}

#[inline]
fn bytes<const N: usize>(words: &[u32]) -> [u8; N] {
    let mut bytes = [0; N];
    for (chunk, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *chunk = word.to_le_bytes();
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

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
