//! A packet as the tester thinks of it, and how one differs from what was expected.

use std::fmt::{self, Display};

use genz_capture::to_hex;
use genz_collective::{CollectiveParams, RankSet};
use genz_wire::ack::Ack;
use genz_wire::collective::{Acked, Cause, Collective, Descriptor, Flow, Head, Kind};
use genz_wire::format::Dissection;
use genz_wire::{Class, Header, MAX_PACKET, Packet};

/// A protocol data unit: a collective packet, or the acknowledgment of one, to or from the node.
#[derive(Clone, Debug, Default)]
pub struct Pdu {
    /// Which of the node's neighbours is at the other end.
    pub peer: usize,
    pub head: Head,
    pub descriptor: Option<Descriptor>,
    pub cause: Option<Cause>,
    pub payload: Vec<u8>,
    /// Set in an acknowledgment, whose `head` has what its `nexthdr` names.
    pub reason: Option<u8>,
    /// Where one from the node was seen, and how it began.
    pub seen: Sighting,
}

#[derive(Clone, Debug, Default)]
pub struct Sighting {
    pub frame: usize,
    pub to: String,
    pub bytes: Vec<u8>,
    pub is_encapsulated: bool,
}

/// What tells one request from all others on its link: collective, phase, flow, route, kind of control, and segment.
pub type Key = (u32, u16, u8, Option<(u32, u32)>, u8, u32);

/// A field that is not what it should be.
pub struct Difference {
    pub field: String,
    words: String,
}

impl Pdu {
    pub fn new(peer: usize, kind: Kind, flow: Flow, collective: u32) -> Self {
        Self { peer, head: Head { kind, flow, collective, ..Head::default() }, ..Self::default() }
    }

    /// A control message with a cause. An abort has the cause's code as its phase.
    pub fn control(peer: usize, kind: Kind, collective: u32, cause: Cause) -> Self {
        let mut pdu = Self { cause: Some(cause), ..Self::new(peer, kind, Flow::Notice, collective) };
        pdu.head.phase = cause.code.code().into();
        pdu
    }

    /// A control message that describes a collective, to or from the first neighbour.
    pub fn describing(kind: Kind, collective: u32, params: &CollectiveParams) -> Self {
        let mut pdu = Self { descriptor: Some(params.descriptor()), ..Self::new(0, kind, Flow::Notice, collective) };
        params.stamp(&mut pdu.head);
        pdu
    }

    /// The same, to or from another neighbour.
    pub fn with_peer(&self, peer: usize) -> Self {
        Self { peer, ..self.clone() }
    }

    /// The response to this request.
    pub fn response(&self, responders: u32, payload: Vec<u8>) -> Self {
        let head = Head { response: true, responders, ..self.head };
        Self { peer: self.peer, head, cause: self.cause, payload, ..Self::default() }
    }

    /// The acknowledgment of this request.
    pub fn acknowledgment(&self, reason: u8) -> Self {
        Self { reason: Some(reason), ..self.response(0, Vec::new()) }
    }

    /// A poll for the segments that are so far from this request's.
    pub fn poll(&self, distances: &[u32]) -> Self {
        let route = self.head.route.filter(|_| self.head.flow == Flow::Addressed);
        let head = Head { poll: true, responders: 0, route, ..self.head };
        Self { peer: self.peer, head, payload: bitmap(distances.iter().copied()), ..Self::default() }
    }

    /// The reply to this poll that says that these segments were lost.
    pub fn lost(&self, segments: impl IntoIterator<Item = u32>) -> Self {
        self.response(0, bitmap(segments.into_iter().map(|segment| segment.wrapping_sub(self.head.segment))))
    }

    pub fn key(&self) -> Key {
        let Head { collective, phase, flow, route, kind, segment, .. } = self.head;
        let ends = route.filter(|_| flow == Flow::Addressed).map(|route| (route.target, route.origin));
        (collective, phase, flow.code(), ends, if flow == Flow::Notice { kind.code() } else { 0 }, segment)
    }

    /// The set bits of its payload.
    pub fn bits(&self) -> Vec<u32> {
        Vec::from_iter(
            (0..self.payload.len() as u32 * 8).filter(|bit| self.payload[*bit as usize / 8] >> (bit % 8) & 1 == 1),
        )
    }

    /// The requests that a poll, or the reply to one, names.
    pub fn named(&self) -> impl Iterator<Item = Key> + use<> {
        let key = self.key();
        self.bits().into_iter().map(move |bit| (key.0, key.1, key.2, key.3, key.4, key.5.wrapping_add(bit)))
    }

    /// Whether it belongs to the same segment of the same movement as `other`, on any link.
    pub fn is_like(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.key(), other.key());
        (ours.0, ours.1, ours.2, ours.4, ours.5) == (theirs.0, theirs.1, theirs.2, theirs.4, theirs.5)
    }

    /// Whether it is a request, and not a poll.
    pub fn is_request(&self) -> bool {
        !self.head.response && !self.head.poll
    }

    pub fn is_poll(&self) -> bool {
        !self.head.response && self.head.poll
    }

    /// Whether it is `request` again, or on its way to `request`'s peer.
    pub fn is_copy(&self, request: &Self) -> bool {
        self.is_request() && self.peer == request.peer && self.is_like(request)
    }

    /// Whether it is a response to `request`, or an acknowledgment of it.
    pub fn replies_to(&self, request: &Self) -> bool {
        self.head.response && self.peer == request.peer && self.is_like(request)
    }

    /// Whether it is the response to `request`, or to that poll.
    pub fn answers(&self, request: &Self) -> bool {
        self.replies_to(request) && self.reason.is_none() && self.head.poll == request.head.poll
    }

    /// Whether it is a poll about `request`.
    pub fn asks_about(&self, request: &Self) -> bool {
        self.is_poll() && self.peer == request.peer && self.named().any(|key| key == request.key())
    }

    /// Its bytes, with this head.
    pub fn encode(&self, head: &Head) -> Vec<u8> {
        let mut space = [0; MAX_PACKET];
        let length = match self.reason {
            Some(reason) => Ack { header: head.header, reason, next: Some(head.ack_next()) }.encode(&mut space),
            None => head.encode(self.descriptor.as_ref(), self.cause.as_ref(), &self.payload, &mut space),
        };
        space[..length].to_vec()
    }

    /// `None` for a packet that is neither collective nor an acknowledgment of one.
    pub fn parse(packet: Packet<'_>) -> genz_wire::Result<Option<Self>> {
        Ok(match packet.class() {
            Class::Collective => {
                let read = Collective::parse(packet)?;
                let (descriptor, cause, payload) = (read.descriptor(), read.cause(), read.payload.to_vec());
                Some(Self { head: read.head, descriptor, cause, payload, ..Self::default() })
            }
            Class::Ack => {
                let Ack { header, reason, next } = Ack::parse(packet)?;
                let Some(acked) = next.as_ref().and_then(Acked::from_next) else { return Ok(None) };
                let Acked { group, phase, collective, segment, epoch, kind, flow } = acked;
                let named = Head { group, phase, collective, segment, epoch, kind, flow, ..Head::default() };
                Some(Self { head: Head { header, response: true, ..named }, reason: Some(reason), ..Self::default() })
            }
            _ => None,
        })
    }

    /// The fields in which it differs from `due`, by the names that `genz decode` shows. Addresses are left out.
    pub fn differences(&self, due: &Self) -> Vec<Difference> {
        let encode = |pdu: &Self| {
            let head = Head { header: Header::default(), reqctxid: 0, rspctxid: 0, group: 0, epoch: 0, ..pdu.head };
            Self { payload: Vec::new(), seen: Sighting::default(), ..*pdu }.encode(&head)
        };
        let ([ours, theirs], mut found) = ([self, due].map(encode), Vec::new());
        if ours != theirs {
            let [ours, theirs] = [ours, theirs].map(|bytes| genz_capture::json::fields(&Dissection::new(&bytes)));
            let both = ours.iter().filter_map(|(field, value)| Some((field, value, theirs.get(field)?)));
            let differing =
                both.filter(|(field, ours, theirs)| ours != theirs && !["len", "pcrc", "ecrc"].contains(&&***field));
            let plain = |value: &serde_json::Value| value.as_str().map_or(value.to_string(), Into::into);
            found.extend(differing.map(|(field, ours, theirs)| Difference::new(field, plain(ours), plain(theirs))));
        }
        // A bitmap may end in any number of zeros.
        match self.head.poll || self.head.flow == Flow::Notice {
            true if self.bits() == due.bits() => {}
            true => found.push(Difference::new("payload", bits(self), bits(due))),
            false => found.extend(Difference::of_bytes("payload", &self.payload, &due.payload)),
        }
        found
    }
}

impl Difference {
    pub fn new(field: &str, found: impl Display, due: impl Display) -> Self {
        Self { field: field.into(), words: format!("`{field}` is {found}, expected {due}") }
    }

    /// The lengths, or else the first word that differs.
    pub fn of_bytes(field: &str, found: &[u8], due: &[u8]) -> Option<Self> {
        if found.len() != due.len() {
            return Some(Self::new(field, format_args!("{} bytes long", found.len()), due.len()));
        }
        let (word, (found, due)) =
            found.chunks(4).zip(due.chunks(4)).enumerate().find(|(_, (ours, due))| ours != due)?;
        Some(Self::new(field, format_args!("{} from byte {}", to_hex(found), 4 * word), to_hex(due)))
    }
}

impl Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words)
    }
}

impl Display for Pdu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Head { kind, flow, collective, phase, segment, response, poll, .. } = self.head;
        let what = match (self.reason, response, poll) {
            (Some(_), ..) => "acknowledgment",
            (_, false, false) => "request",
            (_, false, true) => "poll",
            (_, true, false) => "response",
            (_, true, true) => "reply to a poll",
        };
        write!(f, "{kind} {flow} {what} (collective {collective}, phase {phase}, segment {segment})")
    }
}

impl Sighting {
    /// What is wrong with the packet, and on a second line where it is and how it begins.
    pub fn blame(&self, what: impl Display, why: impl Display) -> String {
        const SHOWN_BYTES: usize = 40;
        let words = Vec::from_iter(self.bytes.chunks(4).take(SHOWN_BYTES / 4).map(to_hex)).join(" ");
        let more = if self.bytes.len() > SHOWN_BYTES { " …" } else { "" };
        format!("{what} to {}: {why}\nframe {}: {words}{more}", self.to, self.frame)
    }
}

/// Bit n is bit `n % 8` of byte `n / 8`.
pub fn bitmap(bits: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for bit in bits {
        bytes.resize(bytes.len().max(bit as usize / 8 + 1), 0);
        bytes[bit as usize / 8] |= 1 << (bit % 8);
    }
    bytes
}

fn bits(pdu: &Pdu) -> String {
    format!("a bitmap of {{{}}}", RankSet::from_bitmap(&pdu.payload))
}
