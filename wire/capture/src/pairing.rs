//! Pairs responses with their requests, and finds repeats, in bounded memory.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use genz_wire::ack::{Ack, reason};
use genz_wire::collective::{Acked, Collective, Flow, Head};
use genz_wire::{GlobalId, Packet};

use crate::Frame;

/// The requests in each of two generations. A response that comes later than that many requests is not paired.
const GENERATION: usize = 100_000;

/// Remembers recent requests.
#[derive(Default)]
pub struct Pairing {
    recent: Requests,
    older: Requests,
}

/// How a packet relates to an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// It answers the request in this frame, after this long.
    Answers {
        /// The frame of the request's latest copy.
        frame: u64,
        /// The time since that copy, if the capture has times.
        delay_ns: Option<u64>,
    },
    /// It repeats the request in this frame: a retry, or a copy that a link made.
    Repeats {
        /// The frame of the copy before.
        frame: u64,
    },
}

type Requests = HashMap<u64, SeenRequest, BuildHasherDefault<KeyHasher>>;

#[derive(Clone, Copy)]
struct SeenRequest {
    frame: u64,
    time_ns: Option<u64>,
    /// Tells a repeat from a new request with the same key. `None` where the next can only be new.
    fingerprint: Option<u32>,
}

impl Pairing {
    /// Takes the next undamaged packet of a capture.
    pub fn relate(&mut self, frame: &Frame<'_>, packet: Packet<'_>) -> Option<Relation> {
        if frame.echo {
            return None;
        }
        let head = Collective::parse(packet).ok().filter(|_| !frame.hardware).map(|collective| collective.head);
        let (key, by_tag) = key(frame.place, packet, head.as_ref());
        if packet.operation().is_response() {
            let request = self.recent.get_mut(&key).or_else(|| self.older.get_mut(&key))?;
            if by_tag {
                request.fingerprint = None;
            }
            let delay_ns = frame.time_ns.zip(request.time_ns).map(|(now, then)| now.saturating_sub(then));
            return Some(Relation::Answers { frame: request.frame, delay_ns });
        }
        let fingerprint = head.is_none_or(|head| !head.poll).then(|| fingerprint(packet));
        let earlier = self.remember(key, SeenRequest { frame: frame.number, time_ns: frame.time_ns, fingerprint })?;
        (fingerprint.is_some() && earlier.fingerprint == fingerprint)
            .then_some(Relation::Repeats { frame: earlier.frame })
    }

    fn remember(&mut self, key: u64, request: SeenRequest) -> Option<SeenRequest> {
        if self.recent.len() == GENERATION {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        self.recent.insert(key, request).or_else(|| self.older.get(&key).copied())
    }
}

/// What a request and its response have in common, and whether that is no more than the 12-bit tag.
fn key(place: u32, packet: Packet<'_>, head: Option<&Head>) -> (u64, bool) {
    let header = packet.header();
    let ends = |requester: GlobalId, responder: GlobalId| u64::from(requester.0) << 32 | u64::from(responder.0);
    let mut key = KeyHasher(place.into());
    key.write_u64(if packet.operation().is_response() {
        ends(header.dst, header.src)
    } else {
        ends(header.src, header.dst)
    });
    let ack = Ack::parse(packet).ok();
    let acked = ack.and_then(|ack| Acked::from_next(&ack.next?));
    let named = head.map(Head::ack_next).or(acked.and(ack).and_then(|ack| ack.next));
    // A poll names the same segment as the request that it asks about. Control messages are their own polls.
    let not_ready = ack.is_some_and(|ack| ack.reason == reason::RESP_NOT_READY_0);
    let is_poll = head.is_some_and(|head| head.poll) || not_ready && acked.is_some_and(|a| a.flow != Flow::Notice);
    key.write_u64(u64::from(header.tag) << 1 | u64::from(is_poll));
    if let Some(Head { flow: Flow::Addressed, route: Some(route), .. }) = head {
        key.write_u64(u64::from(route.origin) << 32 | u64::from(route.target));
    }
    key.write(named.as_ref().map_or(&[], |named| named));
    (key.finish(), named.is_none())
}

/// Sums the bytes after the header, since switches may change the header on the way.
fn fingerprint(packet: Packet<'_>) -> u32 {
    let bytes = packet.bytes();
    genz_wire::crc::ecrc(&bytes[11..bytes.len() - 3]) | u32::from(packet.operation().opcode) << 24
}

/// One multiplication a word. Keys are 64-bit hashes themselves, so a table needs no stronger one.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.as_chunks().0.iter().for_each(|&word| self.write_u64(u64::from_le_bytes(word)));
    }

    fn write_u64(&mut self, word: u64) {
        let product = u128::from(self.0.wrapping_mul(0xd134_2543_de82_ef95) ^ word ^ 0x243f_6a88_85a3_08d3)
            * 0x9e37_79b9_7f4a_7c15;
        self.0 = (product >> 64) as u64 ^ product as u64;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
