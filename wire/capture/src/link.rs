//! Link headers: Ethernet with any VLAN tags, and the "cooked" ones of `tcpdump -i any`.

use deku::{DekuContainerRead, DekuRead};
use etherparse::{EtherType, Ethernet2HeaderSlice, SingleVlanHeaderSlice};
use genz_wire::{Error, GlobalId, frame};

use crate::frame::Content;

/// The link types that can carry these frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkType {
    Ethernet,
    Sll,
    Sll2,
}

/// Where a cooked capture saw a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CapturePoint {
    pub(crate) interface: Option<u32>,
    /// Linux's packet type: to this host, to another, outgoing and so on.
    kind: u16,
    sender: [u8; 8],
}

impl LinkType {
    pub(crate) const ALL: [Self; 3] = [Self::Ethernet, Self::Sll, Self::Sll2];

    /// From a capture's `LINKTYPE_` number, whose high bits tell of an FCS.
    pub(crate) fn from_code(code: i32) -> Option<Self> {
        match code & 0xffff {
            1 => Some(Self::Ethernet),
            113 => Some(Self::Sll),
            276 => Some(Self::Sll2),
            _ => None,
        }
    }

    /// Takes the link headers off a frame. `cut` says that the capture lacks its end.
    pub(crate) fn open(self, frame: &[u8], cut: bool) -> (Content<'_>, Option<CapturePoint>) {
        let Some((ethertype, payload, sighting)) = self.header(frame) else { return (Content::Foreign, None) };
        match strip_tags(ethertype, payload) {
            Some((frame::ETHERTYPE, [] | [frame::SUBTYPE])) if cut => (Content::Framed(&[]), sighting),
            Some((frame::ETHERTYPE, payload)) => (after_ethertype(payload), sighting),
            _ => (Content::Foreign, None),
        }
    }

    /// Whether these bytes are a frame of IP or ARP, which is what else a link is likely to carry.
    pub(crate) fn carries_ip(self, frame: &[u8]) -> bool {
        let content = self.header(frame).and_then(|(ethertype, payload, _)| strip_tags(ethertype, payload));
        matches!(content, Some((0x0800, [0x45..=0x4f, ..]) | (0x86dd, [0x60..=0x6f, ..]) | (0x0806, [0, 1, 8, 0, ..])))
    }

    /// The nodes whose addresses are a frame's source and destination.
    pub(crate) fn hop(self, frame: &[u8]) -> Option<[GlobalId; 2]> {
        let header = Ethernet2HeaderSlice::from_slice(frame).ok().filter(|_| self == Self::Ethernet)?;
        let id = |mac @ [_, _, id @ ..]: frame::Mac| {
            Some(GlobalId(u32::from_be_bytes(id))).filter(|&id| frame::mac(id) == mac)
        };
        Some([id(header.source())?, id(header.destination())?])
    }

    fn header(self, frame: &[u8]) -> Option<(u16, &[u8], Option<CapturePoint>)> {
        Some(match self {
            Self::Ethernet => {
                let header = Ethernet2HeaderSlice::from_slice(frame).ok()?;
                (header.ether_type().0, &frame[header.slice().len()..], None)
            }
            Self::Sll => {
                let ((payload, _), header) = Sll::from_bytes((frame, 0)).ok()?;
                let point = CapturePoint::new(None, header.kind, header.address, header.address_length);
                (header.protocol, payload, Some(point))
            }
            Self::Sll2 => {
                let ((payload, _), header) = Sll2::from_bytes((frame, 0)).ok()?;
                let Sll2 { protocol, interface, kind, address_length, address } = header;
                (
                    protocol,
                    payload,
                    Some(CapturePoint::new(Some(interface), kind.into(), address, address_length.into())),
                )
            }
        })
    }
}

impl CapturePoint {
    fn new(interface: Option<u32>, kind: u16, mut sender: [u8; 8], address_length: u16) -> Self {
        // Past the address lies whatever the kernel's ring held before, which differs from frame to frame.
        sender.iter_mut().skip(address_length.into()).for_each(|byte| *byte = 0);
        Self { interface, kind, sender }
    }

    pub(crate) fn is_outbound(self) -> bool {
        const PACKET_OUTGOING: u16 = 4;
        self.kind == PACKET_OUTGOING
    }
}

pub(crate) fn after_ethertype(payload: &[u8]) -> Content<'_> {
    match frame::after_ethertype(payload) {
        Ok(Some(packets)) => Content::Framed(packets.rest()),
        Err(Error::Version(version)) => Content::Version(version, payload),
        _ => Content::Foreign,
    }
}

// etherparse has no SLL2, and its SLL refuses most hardware types, loopback among them.
#[derive(DekuRead)]
#[deku(endian = "big")]
struct Sll {
    kind: u16,
    #[deku(pad_bytes_before = "2")]
    address_length: u16,
    address: [u8; 8],
    protocol: u16,
}

#[derive(DekuRead)]
#[deku(endian = "big")]
struct Sll2 {
    protocol: u16,
    #[deku(pad_bytes_before = "2")]
    interface: u32,
    #[deku(pad_bytes_before = "2")]
    kind: u8,
    address_length: u8,
    address: [u8; 8],
}

fn strip_tags(mut ethertype: u16, mut payload: &[u8]) -> Option<(u16, &[u8])> {
    const TAGS: [EtherType; 3] =
        [EtherType::VLAN_TAGGED_FRAME, EtherType::PROVIDER_BRIDGING, EtherType::VLAN_DOUBLE_TAGGED_FRAME];
    while TAGS.contains(&EtherType(ethertype)) {
        let tag = SingleVlanHeaderSlice::from_slice(payload).ok()?;
        (ethertype, payload) = (tag.ether_type().0, &payload[tag.slice().len()..]);
    }
    Some((ethertype, payload))
}
