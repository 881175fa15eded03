//! Component ids, and the part of the common header that a sender chooses.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A component's or multicast group's id across subnets: `sid << 12 | cid`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GlobalId(pub u32);

/// The header fields that a sender chooses. The encoder works out the rest, and sets `gc` when either subnet is not 0.
///
/// Here and in every body, a value wider than its field loses its high bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The destination, or in the Multicast OpClass the group.
    pub dst: GlobalId,
    /// The source.
    pub src: GlobalId,
    /// 12 bits, which a response repeats.
    pub tag: u16,
    /// The access key, 6 bits.
    pub akey: u8,
    /// The virtual channel, 5 bits.
    pub vc: u8,
    /// 10 bits. A packet whose deadline runs out in a queue is discarded.
    pub deadline: u16,
    /// Whether the packet met congestion.
    pub ecn: bool,
}

impl GlobalId {
    /// The id of component `cid` (12 bits) in subnet `sid`.
    #[inline]
    pub const fn new(sid: u16, cid: u16) -> Self {
        Self((sid as u32) << 12 | (cid as u32 & 0xfff))
    }

    /// The subnet.
    #[inline]
    pub const fn sid(self) -> u16 {
        (self.0 >> 12) as u16
    }

    /// The component within its subnet.
    #[inline]
    pub const fn cid(self) -> u16 {
        (self.0 & 0xfff) as u16
    }
}

impl Header {
    /// A header from `src` to `dst`, with every other field 0.
    #[inline]
    pub const fn new(src: GlobalId, dst: GlobalId) -> Self {
        Self { dst, src, tag: 0, akey: 0, vc: 0, deadline: 0, ecn: false }
    }

    /// The header of a response to this request: the same tag, key and channel, going the other way.
    #[inline]
    pub const fn reply(&self) -> Self {
        Self { tag: self.tag, akey: self.akey, vc: self.vc, ..Self::new(self.dst, self.src) }
    }
}

impl fmt::Display for GlobalId {
    /// `5` in subnet 0, and `2:5` in subnet 2.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.sid() {
            0 => self.cid().fmt(f),
            sid => f.pad(&format!("{sid}:{}", self.cid())),
        }
    }
}
