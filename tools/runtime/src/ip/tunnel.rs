//! Ethernet frames in Write MSG packets. Carrying them so is this project's own convention.
//!
//! A frame is one unacknowledged message between two [`CONTEXT`]s, cut into packets of 256 bytes. Like Ethernet, the
//! tunnel may lose a frame, and leaves the remedy to TCP.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::Arc;

use genz_fabric::NodeId;
use genz_fabric::topology::{NodeKind, Topology};
use genz_wire::message::WriteMsg;
use genz_wire::{Class, GlobalId, Header, MAX_PAYLOAD, Packet};

/// The context id of the tunnel at every endpoint.
pub const CONTEXT: u32 = 0xff_0000;
/// The longest frame: as many packets as a word has bits to keep track of.
pub const MAX_FRAME: usize = 64 * MAX_PAYLOAD;
/// Endpoint `i` has the address 10.64.0.0 + `i` + 1, in a network of this prefix.
pub const PREFIX_BITS: u8 = 10;

/// Destination, source and EtherType.
pub const ETHERNET_HEADER: usize = 14;
pub const MTU: usize = 1500;

const NETWORK: Ipv4Addr = Ipv4Addr::new(10, 64, 0, 0);
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];
/// Frames that may wait for the link, and frames that may be partly received.
const QUEUE_FRAMES: usize = 128;

/// An endpoint's IP address.
pub fn address(endpoint: NodeId) -> Ipv4Addr {
    Ipv4Addr::from_bits(NETWORK.to_bits() + endpoint.0 + 1)
}

/// One endpoint's end of the tunnel.
pub struct Tunnel {
    topology: Arc<Topology>,
    node: NodeId,
    outgoing: VecDeque<Outgoing>,
    next_id: u32,
    /// Oldest first. Those that lost a packet are pushed out by newer ones.
    partial: VecDeque<Partial>,
}

struct Outgoing {
    frame: Vec<u8>,
    id: u32,
    /// The endpoints that have still to get it, by index.
    to: std::ops::Range<u32>,
    next_packet: usize,
}

struct Partial {
    from: GlobalId,
    id: u32,
    packets: u16,
    /// Bit `i` is set until packet `i` has come.
    missing: u64,
    frame: Vec<u8>,
}

impl Tunnel {
    pub fn new(topology: Arc<Topology>, node: NodeId) -> Self {
        Self { topology, node, outgoing: VecDeque::new(), next_id: 0, partial: VecDeque::new() }
    }

    /// The message in `packet`, if it is for the tunnel. Its `ecrc` is not yet checked.
    #[inline]
    pub fn recognise(packet: Packet<'_>) -> Option<WriteMsg<'_>> {
        let message = (packet.class() == Class::WriteMsg).then(|| WriteMsg::parse(packet).ok()).flatten();
        message.filter(|message| message.unreliable && message.rspctxid == CONTEXT)
    }

    /// Whether nothing waits to be sent.
    pub fn is_empty(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Whether [`Tunnel::send`] would keep a frame.
    pub fn has_room(&self) -> bool {
        self.outgoing.len() < QUEUE_FRAMES
    }

    /// Queues a frame for the endpoint that has its destination address, or for all the others if none does.
    pub fn send(&mut self, frame: Vec<u8>) {
        if self.has_room() && (ETHERNET_HEADER..=MAX_FRAME).contains(&frame.len()) {
            let to = self.receiver(&frame).map_or(0..self.topology.endpoints().len() as u32, |to| to.0..to.0 + 1);
            self.outgoing.push_back(Outgoing { frame, id: self.next_id, to, next_packet: 0 });
            self.next_id = self.next_id.wrapping_add(1);
        }
    }

    /// Fills in the Ethernet header before an IPv4 packet for an endpoint, and queues the frame.
    pub fn send_ipv4(&mut self, mut frame: Vec<u8>) {
        if let Some(to) = word(&frame, ETHERNET_HEADER + 16).and_then(|address| self.owner(address)) {
            frame[..6].copy_from_slice(&self.topology.mac(to));
            frame[6..12].copy_from_slice(&self.topology.mac(self.node));
            frame[12..14].copy_from_slice(&IPV4);
            self.send(frame);
        }
    }

    pub fn poll_transmit(&mut self, space: &mut [u8]) -> Option<usize> {
        loop {
            let next = self.outgoing.front_mut()?;
            let to = NodeId(next.to.start);
            if next.to.is_empty() {
                self.outgoing.pop_front();
            } else if let Some(payload) =
                next.frame.chunks(MAX_PAYLOAD).nth(next.next_packet).filter(|_| to != self.node)
            {
                let message = WriteMsg {
                    header: Header::new(self.topology.address(self.node), self.topology.address(to)),
                    unreliable: true,
                    msgsz: next.frame.len().div_ceil(MAX_PAYLOAD) as u16,
                    rspctxid: CONTEXT,
                    reqctxid: CONTEXT,
                    woff: next.next_packet as u16,
                    msgid: next.id,
                    payload,
                    ..WriteMsg::default()
                };
                next.next_packet += 1;
                return Some(message.encode(space));
            } else {
                (next.to.start, next.next_packet) = (to.0 + 1, 0);
            }
        }
    }

    /// Takes one packet, and gives the frame that it completes.
    pub fn receive(&mut self, message: &WriteMsg) -> Option<Vec<u8>> {
        let WriteMsg { header, msgsz: packets, msgid: id, woff, payload, .. } = *message;
        let is_last = woff + 1 == packets;
        if woff >= packets || packets > 64 || (payload.len() != MAX_PAYLOAD && !is_last) {
            return None;
        }
        let known = self.partial.iter().rposition(|p| (p.from, p.id, p.packets) == (header.src, id, packets));
        let index = known.unwrap_or_else(|| {
            if self.partial.len() == QUEUE_FRAMES {
                self.partial.pop_front();
            }
            let (missing, frame) = (u64::MAX >> (64 - packets), vec![0; usize::from(packets) * MAX_PAYLOAD]);
            self.partial.push_back(Partial { from: header.src, id, packets, missing, frame });
            self.partial.len() - 1
        });
        let partial = &mut self.partial[index];
        if partial.missing >> woff & 1 == 0 {
            return None;
        }
        partial.missing &= !(1 << woff);
        let start = usize::from(woff) * MAX_PAYLOAD;
        partial.frame.get_mut(start..start + payload.len())?.copy_from_slice(payload);
        if is_last {
            partial.frame.truncate(start + payload.len());
        }
        if partial.missing == 0 { self.partial.remove(index).map(|whole| whole.frame) } else { None }
    }

    /// The one endpoint that a frame is for, if that can be told.
    fn receiver(&self, frame: &[u8]) -> Option<NodeId> {
        let by_mac =
            self.topology.node_at(GlobalId(word(frame, 2)?)).filter(|&node| self.topology.mac(node) == frame[..6]);
        // An ARP request goes only to the address's owner, or a large fabric would do little but flood.
        let by_arp = || self.owner(word(frame, ETHERNET_HEADER + 24).filter(|_| frame[12..14] == ARP)?);
        by_mac.or_else(by_arp).filter(|&node| self.topology.kind(node) == NodeKind::Endpoint)
    }

    fn owner(&self, address: u32) -> Option<NodeId> {
        self.topology.endpoints().get(address.checked_sub(NETWORK.to_bits() + 1)? as usize).copied()
    }
}

fn word(frame: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*frame.get(at..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use genz_wire::MAX_PACKET;

    use super::*;

    fn tunnel(node: u32) -> Tunnel {
        Tunnel::new(Arc::new(Topology::parse("star:4").unwrap()), NodeId(node))
    }

    fn frame(to: [u8; 6], length: usize) -> Vec<u8> {
        to.into_iter().chain((6..length).map(|at| at as u8)).collect()
    }

    /// The packets that `e1` makes of a frame.
    fn packets(frame: &[u8]) -> Vec<Vec<u8>> {
        let (mut tunnel, mut space) = (tunnel(1), [0; MAX_PACKET]);
        tunnel.send(frame.to_vec());
        std::iter::from_fn(|| tunnel.poll_transmit(&mut space).map(|length| space[..length].to_vec())).collect()
    }

    fn message(packet: &[u8]) -> WriteMsg<'_> {
        Tunnel::recognise(Packet::new(packet).unwrap()).unwrap()
    }

    #[test]
    fn a_frame_of_any_length_survives_reordering_and_duplicates() {
        for length in [14, 255, 256, 257, 1514, MAX_FRAME] {
            let mut far = tunnel(2);
            let frame = frame(far.topology.mac(NodeId(2)), length);
            let mut packets = packets(&frame);
            packets.extend(packets.last().filter(|_| length > 256).cloned());
            let frames: Vec<_> = packets.iter().rev().filter_map(|packet| far.receive(&message(packet))).collect();
            assert_eq!(frames, [frame]);
        }
    }

    #[test]
    fn a_broadcast_goes_to_all_the_others_and_an_arp_request_to_one() {
        let far = tunnel(0);
        let receivers = |frame: &[u8]| -> Vec<_> {
            packets(frame).iter().map(|packet| far.topology.node_at(message(packet).header.dst).unwrap().0).collect()
        };
        let mut frame = frame([0xff; 6], 42);
        assert_eq!(receivers(&frame), [0, 2, 3]);
        frame[12..14].copy_from_slice(&ARP);
        frame[38..].copy_from_slice(&address(NodeId(3)).octets());
        assert_eq!(receivers(&frame), [3]);
    }

    #[test]
    fn packets_that_make_no_frame_take_bounded_memory() {
        let mut tunnel = tunnel(0);
        for msgid in 0..1_000 {
            for (msgsz, woff, length) in [(0, 0, 256), (65, 0, 256), (2, 2, 256), (2, 0, 3), (3, 2, 1), (3, 2, 256)] {
                let message = WriteMsg { msgsz, woff, msgid, payload: &[0; 256][..length], ..WriteMsg::default() };
                assert_eq!(tunnel.receive(&message), None);
            }
        }
        assert_eq!(tunnel.partial.len(), QUEUE_FRAMES);
    }
}
