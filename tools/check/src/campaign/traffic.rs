//! The paths that packets show: kinds, flows, types, operators, and each way of recovering.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex, PoisonError};

use genz_lab::cosim::Cosim;
use genz_reduce::Reduction;
use genz_runtime::tap::{Seen, Tap};
use genz_wire::ack::{Ack, reason};
use genz_wire::collective::{CauseCode, Collective, DataType, Filter, Flow, Head, Kind, Op};
use genz_wire::multicast::Encap;
use genz_wire::{Class, Packet};

/// How many packets are remembered, to tell a repeat.
const REMEMBERED: usize = 1 << 20;

/// The paths that the packets of one run have reached. Its clones share them.
#[derive(Clone, Debug, Default)]
pub struct Traffic(Arc<Mutex<Reached>>);

#[derive(Debug, Default)]
struct Reached {
    paths: BTreeSet<PacketPath>,
    /// A hash of each recent packet's identity.
    seen: HashSet<u64>,
}

/// Each `bool` is whether the packet is a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PacketPath {
    Kind(Kind, bool),
    Flow(Flow, bool),
    Type(DataType),
    Op(Op),
    Reduction(DataType, Op),
    Filter(Filter),
    Poll(Flow, bool),
    Repeat(Flow, bool),
    NotReady,
    Aborted,
    Damaged,
    LastCall,
    NewTree,
    Cause(CauseCode),
}

impl Traffic {
    /// Takes one packet, which may be damaged. The same packet at another `place`, such as a link, is no repeat.
    pub fn observe(&self, place: u32, packet: &[u8]) {
        let mut reached = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if reached.observe(place, packet).is_err() {
            reached.paths.insert(PacketPath::Damaged);
        }
    }

    /// Feeds it from a simulation: with the packets of these nodes or, if there are none, with all.
    pub fn tap(&self, cosims: &[Cosim]) -> Tap {
        let traffic = self.clone();
        Tap {
            nodes: cosims.iter().map(|cosim| cosim.node().to_owned()).collect(),
            watch: Arc::new(move |node, _, seen| {
                if let Seen::Received(packet) | Seen::Sent(packet) = seen {
                    traffic.observe(node.0, packet);
                }
            }),
        }
    }

    /// Their names.
    pub fn paths(&self) -> BTreeSet<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).paths.iter().map(PacketPath::to_string).collect()
    }
}

impl Reached {
    fn observe(&mut self, place: u32, bytes: &[u8]) -> genz_wire::Result<()> {
        let mut packet = Packet::new(bytes)?;
        packet.check_ecrc()?;
        if packet.class() == Class::Encap {
            packet = Packet::new(Encap::parse(packet)?.inner)?;
        }
        match packet.class() {
            Class::Collective => self.observe_collective(place, &Collective::parse(packet)?),
            Class::Ack => self.paths.extend(match Ack::parse(packet)?.reason {
                reason::RESP_NOT_READY_0 => Some(PacketPath::NotReady),
                reason::PKT_EXE_ABORT => Some(PacketPath::Aborted),
                _ => None,
            }),
            _ => {}
        }
        Ok(())
    }

    fn observe_collective(&mut self, place: u32, packet: &Collective<'_>) {
        let Head { kind, flow, response, data_type, op, filter, phase, .. } = packet.head;
        if packet.head.poll {
            return self.paths.extend([PacketPath::Poll(flow, response)]);
        }
        self.paths.extend([PacketPath::Kind(kind, response), PacketPath::Flow(flow, response)]);
        match (kind, phase) {
            (Kind::Ping, 1) => self.paths.extend([PacketPath::LastCall]),
            (Kind::Ping, 3) => self.paths.extend([PacketPath::NewTree]),
            (Kind::Abort | Kind::AllAbort, _) => self.paths.extend(packet.cause().map(|it| PacketPath::Cause(it.code))),
            _ if kind.is_control() => {}
            _ => {
                let reduction = data_type.zip(op).map(|(data_type, op)| PacketPath::Reduction(data_type, op));
                let elements =
                    [data_type.map(PacketPath::Type), op.map(PacketPath::Op), filter.map(PacketPath::Filter)];
                self.paths
                    .extend(elements.into_iter().chain([reduction]).flatten().filter(|_| !packet.payload.is_empty()));
                if self.is_repeat(place, &packet.head) {
                    self.paths.insert(PacketPath::Repeat(flow, response));
                }
            }
        }
    }

    fn is_repeat(&mut self, place: u32, head: &Head) -> bool {
        let Head { header, response, flow, group, epoch, collective, phase, segment, route, .. } = *head;
        let ends = (header.src.0, header.dst.0, route.map(|route| (route.origin, route.target)));
        let identity = (place, ends, response, flow, group, epoch, collective, phase, segment);
        if self.seen.len() == REMEMBERED {
            self.seen.clear();
        }
        !self.seen.insert(BuildHasherDefault::<DefaultHasher>::new().hash_one(identity))
    }
}

impl PacketPath {
    /// Every path that the protocol allows.
    pub fn all() -> BTreeSet<Self> {
        let mut all = BTreeSet::from([Self::NotReady, Self::Aborted, Self::Damaged, Self::LastCall, Self::NewTree]);
        for response in [false, true] {
            all.extend(Kind::ALL.iter().map(|&kind| Self::Kind(kind, response)));
            all.extend(Flow::ALL.iter().map(|&flow| Self::Flow(flow, response)));
            let streams = Flow::ALL.iter().filter(|&&flow| flow != Flow::Notice);
            all.extend(streams.flat_map(|&flow| [Self::Poll(flow, response), Self::Repeat(flow, response)]));
        }
        for &data_type in DataType::ALL {
            let ops = Op::ALL.iter().filter(|&&op| Reduction::new(data_type, op, None).is_ok());
            all.extend(ops.flat_map(|&op| [Self::Type(data_type), Self::Op(op), Self::Reduction(data_type, op)]));
        }
        all.extend(Filter::ALL.iter().copied().map(Self::Filter));
        all.extend(CauseCode::ALL.iter().copied().map(Self::Cause));
        all
    }
}

/// The first word is the path's topic.
impl fmt::Display for PacketPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = |response| if response { "response" } else { "request" };
        match *self {
            Self::Kind(kind, response) => write!(f, "kind {kind} {}", side(response)),
            Self::Flow(flow, response) => write!(f, "flow {flow} {}", side(response)),
            Self::Type(data_type) => write!(f, "type {data_type}"),
            Self::Op(op) => write!(f, "op {op}"),
            Self::Reduction(data_type, op) => write!(f, "reduction {data_type} {op}"),
            Self::Filter(filter) => write!(f, "filter {filter}"),
            Self::Poll(flow, false) => write!(f, "recovery {flow} poll"),
            Self::Poll(flow, true) => write!(f, "recovery {flow} poll response"),
            Self::Repeat(flow, response) => write!(f, "recovery repeated {flow} {}", side(response)),
            Self::NotReady => f.write_str("recovery not-ready acknowledgment"),
            Self::Aborted => f.write_str("recovery abort acknowledgment"),
            Self::Damaged => f.write_str("recovery damaged packet"),
            Self::LastCall => f.write_str("recovery last call"),
            Self::NewTree => f.write_str("recovery new tree"),
            Self::Cause(code) => write!(f, "cause {code}"),
        }
    }
}
