//! Registered memory: buffers that a group's members may read or write by address and R-Key.

mod remote;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use genz_collective::{Counters, GroupPlan};
use genz_wire::ack::{Ack, reason};
use genz_wire::memory::{LdmRead, LdmReadResponse, Read, ReadResponse, Write};
use genz_wire::{Class, Header, MAX_PAYLOAD, Packet};
pub use remote::{Block, Remote, TransferId};

use crate::Buffer;

/// Answers that may wait for the port. A request beyond them is dropped, and so asked again.
const MAX_ANSWERS: usize = 1 << 22;
/// Regions lie this far apart, which is more than the longest vector.
const REGION_SHIFT: u32 = 40;

/// What a member needs to reach a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reference {
    pub address: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// An endpoint's regions, and its answers to requests for them, which leave in the order the requests came (P11).
#[derive(Default)]
pub struct Registry {
    /// By R-Key. Keys are not reused, so a straggling request finds nothing.
    regions: BTreeMap<u32, MemoryRegion>,
    registrations: u32,
    answers: VecDeque<Response>,
}

struct MemoryRegion {
    address: u64,
    access: Access,
    plan: Arc<GroupPlan>,
    buffer: Buffer,
}

struct Response {
    header: Header,
    next: Option<[u8; 16]>,
    body: Body,
}

enum Body {
    /// With its reason.
    Ack(u8),
    /// `start` is where an LDM read began; its responses carry their distance from there.
    Data { rkey: u32, left: Range<usize>, start: Option<usize> },
}

impl Reference {
    /// The address, the R-Key and a reserved word, little-endian.
    pub const BYTES: usize = 16;

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        (u128::from(self.rkey) << 64 | u128::from(self.address)).to_le_bytes()
    }

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let both = u128::from_le_bytes(bytes);
        Self { address: both as u64, rkey: (both >> 64) as u32 }
    }
}

impl Registry {
    /// Opens `buffer` to the members of a group.
    pub fn register(&mut self, plan: &Arc<GroupPlan>, access: Access, buffer: Buffer) -> Reference {
        self.registrations = self.registrations.wrapping_add(1);
        // An odd multiplier gives every registration its own key, far from its neighbours'.
        let rkey = self.registrations.wrapping_mul(0x9e37_79b1);
        let address = u64::from(self.registrations) << REGION_SHIFT;
        self.regions.insert(rkey, MemoryRegion { address, access, plan: Arc::clone(plan), buffer });
        Reference { address, rkey }
    }

    pub fn deregister(&mut self, reference: Reference) -> Buffer {
        debug_assert!(self.regions.contains_key(&reference.rkey), "a region is withdrawn twice");
        self.regions.remove(&reference.rkey).map(|region| region.buffer).unwrap_or_default()
    }

    pub fn is_idle(&self) -> bool {
        self.regions.is_empty() && self.answers.is_empty()
    }

    /// Serves a Read, a Write or an LDM Read.
    pub fn handle_request(&mut self, packet: Packet<'_>, counters: &mut Counters) -> genz_wire::Result<()> {
        let header = packet.header();
        let (next, body) = match packet.class() {
            Class::Write => {
                let Write { rkey, addr, payload, next, .. } = Write::parse(packet)?;
                let found = self.find(&header, rkey, addr, payload.len(), Access::Write);
                let written = found.map(|(region, place)| region.buffer.write(place.start, payload));
                (next, written.map(|()| Body::Ack(reason::NO_ERROR)))
            }
            Class::LdmRead => {
                let LdmRead { rkey, addr, size, next, .. } = LdmRead::parse(packet)?;
                let found = self.find(&header, rkey, addr, size as usize, Access::Read);
                (next, found.map(|(_, left)| Body::Data { rkey: rkey.unwrap_or(0), start: Some(left.start), left }))
            }
            _ => {
                let Read { rkey, addr, size, next, .. } = Read::parse(packet)?;
                let size = Some(usize::from(size)).filter(|&size| size <= MAX_PAYLOAD).ok_or(reason::MALFORMED_PKT);
                let found = size.and_then(|size| self.find(&header, rkey, addr, size, Access::Read));
                (next, found.map(|(_, left)| Body::Data { rkey: rkey.unwrap_or(0), start: None, left }))
            }
        };
        let body = body.inspect_err(|_| counters.rejected += 1).unwrap_or_else(Body::Ack);
        if self.answers.len() < MAX_ANSWERS {
            self.answers.push_back(Response { header: header.reply(), next, body });
        }
        Ok(())
    }

    #[inline]
    pub fn poll_transmit(&mut self, space: &mut [u8]) -> Option<usize> {
        let Response { header, next, body } = self.answers.front_mut()?;
        let (header, next) = (*header, *next);
        let (len, more) = match body {
            Body::Ack(reason) => (Ack { header, reason: *reason, next }.encode(space), false),
            Body::Data { rkey, left, start } => match self.regions.get(rkey) {
                None => (Ack { header, reason: reason::INV_ACC_PERM, next }.encode(space), false),
                Some(region) => {
                    let payload = region.buffer.read(left.start, left.len().min(MAX_PAYLOAD));
                    let len = match *start {
                        Some(start) => {
                            LdmReadResponse { header, offset: (left.start - start) as u32, payload, next }.encode(space)
                        }
                        None => ReadResponse { header, reason: 0, payload, next }.encode(space),
                    };
                    left.start += payload.len();
                    (len, left.start < left.end)
                }
            },
        };
        if !more {
            self.answers.pop_front();
        }
        Some(len)
    }

    /// The bytes that a request names, or the reason for refusing it (P21). A request for none needs no particular access.
    fn find(
        &mut self,
        header: &Header,
        rkey: Option<u32>,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<(&mut MemoryRegion, Range<usize>), u8> {
        let region = rkey.and_then(|rkey| self.regions.get_mut(&rkey)).ok_or(reason::INV_ACC_PERM)?;
        if header.akey != region.plan.akey {
            return Err(reason::INV_ACC_KEY);
        } else if region.plan.rank_at(header.src).is_none() || access != region.access && len > 0 {
            return Err(reason::INV_ACC_PERM);
        }
        let start = address.checked_sub(region.address).and_then(|start| usize::try_from(start).ok());
        match start.and_then(|start| Some(start..start.checked_add(len)?)) {
            Some(place) if place.end <= region.buffer.len() => Ok((region, place)),
            _ => Err(reason::UNSUP_SERV_ADDR_RES),
        }
    }
}

#[cfg(test)]
mod tests {
    use genz_collective::Timers;
    use genz_fabric::topology::Topology;
    use genz_fabric::{NodeId, Span};
    use genz_manager::{GroupSpec, Planner};
    use genz_wire::MAX_PACKET;

    use super::*;

    #[test]
    fn a_write_needs_the_key_the_right_a_member_and_the_bounds() {
        let topology = Arc::new(Topology::parse("star:3").unwrap());
        let spec = GroupSpec::new(vec![NodeId(0), NodeId(1)], Timers::new(Span::from_us(1), Span::from_ms(1)));
        let plan = Planner::new(topology.clone(), None).create(&spec).unwrap().plan;
        let mut registry = Registry::default();
        let open = registry.register(&plan, Access::Write, vec![0; 8].into());
        let read_only = registry.register(&plan, Access::Read, vec![0; 8].into());
        let from = |node| Header::new(topology.address(NodeId(node)), topology.address(NodeId(0)));
        let good =
            Write { header: from(1), rkey: Some(open.rkey), addr: open.address + 4, payload: &[7; 4], next: None };
        let bad = Write { payload: &[9; 4], ..good };
        let cases = [
            (good, reason::NO_ERROR),
            (Write { rkey: None, ..bad }, reason::INV_ACC_PERM),
            (Write { rkey: Some(open.rkey + 1), ..bad }, reason::INV_ACC_PERM),
            (Write { rkey: Some(read_only.rkey), addr: read_only.address, ..bad }, reason::INV_ACC_PERM),
            (Write { header: from(2), ..bad }, reason::INV_ACC_PERM),
            (Write { header: Header { akey: 5, ..from(1) }, ..bad }, reason::INV_ACC_KEY),
            (Write { addr: open.address + 5, ..bad }, reason::UNSUP_SERV_ADDR_RES),
            (Write { addr: open.address - 1, ..bad }, reason::UNSUP_SERV_ADDR_RES),
            (Write { addr: u64::MAX, ..bad }, reason::UNSUP_SERV_ADDR_RES),
        ];
        for (write, expected) in cases {
            let mut space = [0; MAX_PACKET];
            let len = write.encode(&mut space);
            registry.handle_request(Packet::new(&space[..len]).unwrap(), &mut Counters::default()).unwrap();
            let len = registry.poll_transmit(&mut space).unwrap();
            assert_eq!(Ack::parse(Packet::new(&space[..len]).unwrap()).unwrap().reason, expected, "{write:?}");
        }
        assert_eq!(registry.deregister(open).into_vec(), [0, 0, 0, 0, 7, 7, 7, 7]);
        assert_eq!(registry.deregister(read_only).into_vec(), [0; 8]);
    }
}
