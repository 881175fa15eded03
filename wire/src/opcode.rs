//! The names of Gen-Z's OpClasses and opcodes.

use std::fmt;
use std::sync::LazyLock;

/// An OpClass and an opcode within it, five bits each. It displays as `Core64 Write`, or `Core64 0x05` with no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Operation {
    /// The OpClass.
    pub ocl: u8,
    /// The opcode.
    pub opcode: u8,
}

impl Operation {
    pub(crate) const ACK: Self = Self::new(0x00, 0x00);
    pub(crate) const READ_RESPONSE: Self = Self::new(0x00, 0x01);
    pub(crate) const WRITE: Self = Self::new(0x00, 0x04);
    pub(crate) const READ: Self = Self::new(0x00, 0x1b);
    pub(crate) const LDM_READ_RESPONSE: Self = Self::new(0x03, 0x00);
    pub(crate) const LDM_READ: Self = Self::new(0x03, 0x04);
    pub(crate) const COLLECTIVE_RESPONSE: Self = Self::new(0x15, 0x03);
    pub(crate) const COLLECTIVE_REQUEST: Self = Self::new(0x15, 0x0b);
    pub(crate) const UNRELIABLE_MESSAGE: Self = Self::new(0x15, 0x1e);
    pub(crate) const MESSAGE: Self = Self::new(0x15, 0x1f);
    pub(crate) const UNRELIABLE_ENCAP: Self = Self::new(MULTICAST, 0x04);
    pub(crate) const RELIABLE_ENCAP: Self = Self::new(MULTICAST, 0x06);
    pub(crate) const MULTICAST_MESSAGE: Self = Self::new(MULTICAST, 0x1e);

    /// Keeps the low five bits of each.
    #[inline]
    pub const fn new(ocl: u8, opcode: u8) -> Self {
        Self { ocl: ocl & 31, opcode: opcode & 31 }
    }

    /// All 1,024, named or not.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..32).flat_map(|ocl| (0..32).map(move |opcode| Self { ocl, opcode }))
    }

    /// The operation that [`Operation::name`] calls this, in any case.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|operation| operation.name().eq_ignore_ascii_case(name))
    }

    /// The OpClass's name, a space, and the opcode's. A number stands for a name that is not known.
    pub fn name(self) -> &'static str {
        static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| Operation::all().map(spell).collect());
        &NAMES[self.index()]
    }

    /// Whether it answers a request.
    #[inline]
    pub const fn is_response(self) -> bool {
        self.opcode < 4
    }

    /// Whether it is in the Multicast OpClass, where the destination is a group.
    #[inline]
    pub const fn is_multicast(self) -> bool {
        self.ocl == MULTICAST
    }

    pub(crate) fn index(self) -> usize {
        usize::from(self.ocl & 31) << 5 | usize::from(self.opcode & 31)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

fn spell(Operation { ocl, opcode }: Operation) -> String {
    let Some((_, class, opcodes)) = CLASSES.iter().find(|class| class.0 == ocl) else {
        let class = if ocl >= FIRST_VENDOR_CLASS { "Vendor" } else { "OpClass" };
        return format!("{class}{ocl:#04x} {opcode:#04x}");
    };
    let prefix = format!("{opcode:02x}:");
    match opcodes.split(' ').find_map(|entry| entry.strip_prefix(&prefix)) {
        Some(name) => format!("{class} {name}"),
        None => format!("{class} {opcode:#04x}"),
    }
}

const MULTICAST: u8 = 0x16;
const FIRST_VENDOR_CLASS: u8 = 0x18;

/// Each OpClass, with its opcodes in hexadecimal.
const CLASSES: &[(u8, &str, &str)] = &[
    (
        0x00,
        "Core64",
        "00:StandaloneAck 01:ReadResponse 02:CacheLineAttrResponse 04:Write 07:WritePoison 08:Interrupt \
         09:PersistentFlush 0b:Writeback 0c:ReadExclusive 0d:ReadShared 0e:Release 0f:CacheLineAttrRequest \
         10:WakeThread 11:CapabilitiesRead 12:CapabilitiesWrite 13:WritePartial 14:Exclusive 1a:MultiOp 1b:Read \
         1c:WriteUnderMask 1d:NIRRelease",
    ),
    (
        0x01,
        "Control",
        "00:StandaloneAck 01:ReadResponse 04:Write 08:Interrupt 09:NoOp 0a:UnsolicitedEvent 0b:CStatePowerCtl \
         0c:RKeyUpdate 0d:AEAD 13:WritePartial 1b:Read 1c:CtlCTXIDNIRRelease 1d:CtlNIRRelease 1e:UnrelWriteMSG \
         1f:WriteMSG",
    ),
    (
        0x02,
        "Atomic1",
        "00:AtomicResponse 01:AtomicResultsResponse 04:Add 05:Sum 06:Swap 07:CAS 08:CASNotEqual 09:LogicalOR \
         0a:LogicalXOR 0b:LogicalAND 0c:LoadMax 0d:LoadMin 0e:TestZeroAndModify 0f:IncrementBounded \
         10:IncrementEqual 11:DecrementBounded 12:CompareStoreTwin 13:AtomicVectorSum 14:AtomicVectorLogical \
         15:AtomicFetch",
    ),
    (
        0x03,
        "LDM1",
        "00:LDM1ReadResponse 01:BufferAllocateResponse 04:LDM1Read 05:BufferPut 06:BufferGet 07:BufferPutv \
         08:BufferGetv 09:SignaledBufferPut 0a:SignaledBufferGet 0b:DynamicBufferPut 0c:DynamicBufferGet \
         0e:SignaledDynamicBufferPut 0f:SignaledDynamicBufferGet 10:DynamicBufferAllocate 11:DynamicBufferRelease \
         12:BufferSecuredPut 13:BufferSecuredGet 14:DynamicBufferSecuredPut 15:DynamicBufferSecuredGet",
    ),
    (0x04, "Adv1", "00:PatternResponse 04:PatternSet 05:PatternCount 06:PatternMatch"),
    (0x05, "Adv2", "00:EncapResponse 01:PTRSP 02:MACK 04:EncapRequest 1f:PTREQ"),
    (0x14, "DR", "00:StandaloneAck 01:ReadResponse 04:Write 1b:Read 1e:UnrelWriteMSG"),
    (
        0x15,
        "CtxId",
        "01:TranslationRsp 02:TranslationInvalidateRsp 03:CollectiveRsp 04:TranslationReq 05:PRGReq 06:PRGRspNotif \
         07:TranslationInvalidateReq 08:StopMarkerReq 09:PRGRelease 0a:PRGEvictionNotif 0b:CollectiveReq \
         0c:Enqueue 0d:Dequeue 1d:CTXIDNIRRelease 1e:UnrelWriteMSG 1f:WriteMSG",
    ),
    (
        0x16,
        "Multicast",
        "02:VendorDefinedResponse1 03:VendorDefinedResponse2 04:UnrelEncapRequest 05:Write 06:ReliableEncapRequest \
         08:UnrelWrite 1a:VendorDefined1 1b:VendorDefined2 1c:VendorDefined3 1d:VendorDefined4 1e:UnrelWriteMSG \
         1f:WriteMSG",
    ),
    (
        0x17,
        "SOD",
        "00:ACK 01:ReadResponse 02:EncapResponse 04:Write 05:Sync 06:WritePersistent 08:Interrupt 09:Enqueue \
         0a:Dequeue 0b:NIRR 1b:Read 1c:EncapRequest 1f:WriteMSG",
    ),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operation_is_found_by_its_name() {
        assert_eq!(Operation::new(2, 7).name(), "Atomic1 CAS");
        assert_eq!(Operation::new(0, 5).name(), "Core64 0x05");
        assert_eq!(Operation::new(0x19, 1).name(), "Vendor0x19 0x01");
        assert!(Operation::all().all(|operation| Operation::named(operation.name()) == Some(operation)));
    }
}
