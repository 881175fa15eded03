//! The tester's side of the link: who it plays, how it addresses packets, and how it waits for them.
//!
//! It uses the plan's JSON and the packet codec, and none of the protocol code that it may be testing.

use std::collections::VecDeque;
use std::time::Duration;

use genz_wire::ack::Ack;
use genz_wire::collective::{Acked, Cause, Collective, Descriptor, Flow, Head, Kind};
use genz_wire::{Class, GlobalId, Header, MAX_PACKET, Packet, frame};

use super::port::TestPort;
use crate::conform::cases::rule_of_error;
use crate::conform::plan::{ExportedGroup, ExportedVertex};
use crate::conform::{Report, Rule};

/// A check passes, or says what went wrong.
pub type TestResult<T = ()> = Result<T, String>;

pub struct Tester<'a> {
    pub plan: &'a ExportedGroup,
    /// The node's children in order, then its parent if it has one.
    pub neighbours: Vec<Neighbour<'a>>,
    pub children: usize,
    pub report: Report,
    node: &'a ExportedVertex,
    port: &'a mut dyn TestPort,
    timeout: Duration,
    inbox: VecDeque<Pdu>,
    heard: bool,
    /// The link's own failure, which ends the run.
    broken: Option<String>,
}

pub struct Neighbour<'a> {
    pub vertex: &'a ExportedVertex,
    /// The members on its side of the link, and the lowest of their ranks.
    pub members: u32,
    pub rank: u32,
}

/// A protocol data unit: a collective packet, or the acknowledgment of one, to or from the node.
#[derive(Clone, Debug, Default)]
pub struct Pdu {
    pub peer: usize,
    pub head: Head,
    pub descriptor: Option<Descriptor>,
    pub cause: Option<Cause>,
    pub payload: Vec<u8>,
    /// Set in an acknowledgment, whose `head` has what its `nexthdr` names.
    pub reason: Option<u8>,
}

/// One way to make a packet that the node must not take for its neighbour's.
pub type Forgery = (&'static str, fn(&mut Head));

pub const FORGERIES: [Forgery; 6] = [
    ("source", |head| head.header.src = GlobalId(head.header.src.0 ^ 0x800_0000)),
    ("rspctxid", |head| head.rspctxid ^= 0x80_0000),
    ("reqctxid", |head| head.reqctxid ^= 0x80_0000),
    ("group", |head| head.group ^= 0x8_0000),
    ("epoch", |head| head.epoch ^= 0x8000),
    ("access key", |head| head.header.akey ^= 0x20),
];

impl<'a> Tester<'a> {
    pub fn new(
        port: &'a mut dyn TestPort,
        plan: &'a ExportedGroup,
        node: &'a ExportedVertex,
        is_member: bool,
        timeout: Duration,
    ) -> TestResult<Self> {
        let side = |name: &String, below: bool| {
            let vertex = plan.find(name)?;
            let subtree = plan.subtree(if below { vertex } else { node });
            let mut ranks = (0..).zip(&plan.members).filter(|(_, member)| subtree.contains(&*member.node) == below);
            let members = ranks.clone().count() as u32;
            Some(Neighbour { vertex, members, rank: ranks.next().map_or(0, |(rank, _)| rank) })
        };
        let is_alone = if is_member { node.parent.is_none() } else { node.children.is_empty() };
        if plan.accelerators.is_empty() || plan.encapsulate || is_alone {
            return Err("a live test needs a group that has accelerators and does not encapsulate".to_owned());
        }
        let children = node.children.iter().map(|child| side(child, true));
        let neighbours: Vec<_> =
            children.chain(node.parent.iter().map(|parent| side(parent, false))).flatten().collect();
        let role = if is_member { "member" } else { "accelerator" };
        Ok(Self {
            plan,
            neighbours,
            children: node.children.len(),
            report: Report::new(format!("the {role} {}", node.node)),
            node,
            port,
            // A wait for a poll must outlast the node's own timer.
            timeout: timeout + Duration::from_nanos(plan.poll_ns.saturating_mul(2)),
            inbox: VecDeque::new(),
            heard: false,
            broken: None,
        })
    }

    /// The position of the node's parent among its neighbours.
    pub fn parent(&self) -> Option<usize> {
        (self.neighbours.len() > self.children).then_some(self.children)
    }

    pub fn name(&self, peer: usize) -> &'a str {
        &self.neighbours[peer].vertex.node
    }

    /// Runs one check and records it. Once the node has shown that it is not there, the rest are not waited for.
    pub fn run(&mut self, rule: Rule, check: impl FnOnce(&mut Self) -> TestResult) {
        if self.broken.is_some() {
            return;
        }
        let outcome = check(self);
        if outcome.is_err() && !self.heard {
            self.broken.get_or_insert(format!(
                "nothing came from {} (component {}); check the interface, and start the node afresh with this plan",
                self.node.node,
                self.node.address()
            ));
        }
        self.report.record(rule, outcome);
    }

    pub fn finish(self) -> TestResult<Report> {
        self.broken.map_or(Ok(self.report), Err)
    }

    pub fn send(&mut self, pdu: &Pdu) {
        self.send_frame(&self.encode(pdu, |_| {}));
    }

    /// Addresses a PDU from its peer to the node, lets `alter` spoil that, and encodes it.
    pub fn encode(&self, pdu: &Pdu, alter: impl FnOnce(&mut Head)) -> Vec<u8> {
        let mut head = self.addressed(pdu.head, self.neighbours[pdu.peer].vertex, self.node);
        alter(&mut head);
        let mut space = [0; MAX_PACKET];
        let length = match pdu.reason {
            Some(reason) => Ack { header: head.header, reason, next: Some(head.ack_next()) }.encode(&mut space),
            None => head.encode(pdu.descriptor.as_ref(), pdu.cause.as_ref(), &pdu.payload, &mut space),
        };
        space[..length].to_vec()
    }

    /// Sends packets in one frame, padded as real Ethernet pads it.
    pub fn send_frame(&mut self, packets: &[u8]) {
        let mut bytes = [&frame::header(self.node.mac, self.node.switch_mac), packets].concat();
        bytes.resize(bytes.len().max(60), 0);
        if let Err(error) = self.port.send(&bytes) {
            self.broken.get_or_insert(format!("cannot send: {error}"));
        }
    }

    /// Takes the first PDU that fits, waiting for it if need be. `what` names it for the failure.
    pub fn expect(&mut self, what: &str, fits: impl Fn(&Pdu) -> bool) -> TestResult<Pdu> {
        let (until, mut looked) = (self.port.now() + self.timeout, 0);
        loop {
            if let Some(at) = self.inbox.range(looked..).position(&fits) {
                return Ok(self.inbox.remove(looked + at).unwrap_or_default());
            }
            self.trim_inbox();
            looked = self.inbox.len();
            if !self.listen(until) {
                return Err(format!("{what} did not come"));
            }
        }
    }

    /// Takes every PDU that has come and fits.
    pub fn take_all(&mut self, fits: impl Fn(&Pdu) -> bool) -> Vec<Pdu> {
        let (taken, left): (Vec<_>, Vec<_>) = self.inbox.drain(..).partition(fits);
        self.inbox = left.into();
        taken
    }

    /// Pings the node. It answers in order, so whatever earlier packets made it send has come when this returns.
    pub fn ping(&mut self, collective: u32) -> TestResult {
        let head = Head { kind: Kind::Ping, flow: Flow::Notice, collective, ..Head::default() };
        let ping = Pdu { head, ..Pdu::default() };
        self.send(&ping);
        self.expect("the response to a ping", |pdu| pdu.answers(&ping)).map(drop)
    }

    /// The first neighbour's request for a collective to be aborted.
    pub fn abort(&self, collective: u32) -> Pdu {
        let Neighbour { vertex, rank, .. } = self.neighbours[0];
        let head = Head { kind: Kind::Abort, flow: Flow::Notice, collective, ..Head::default() };
        Pdu { head, cause: Some(Cause { rank, node: vertex.address(), ..Cause::default() }), ..Pdu::default() }
    }

    fn addressed(&self, head: Head, from: &ExportedVertex, to: &ExportedVertex) -> Head {
        let tag = (head.segment.wrapping_add(head.collective << 6) & 0xfff) as u16;
        let (reqctxid, rspctxid) = if head.response { (to.context, from.context) } else { (from.context, to.context) };
        let header = Header { akey: self.plan.akey, tag, ..Header::new(from.address(), to.address()) };
        Head { header, reqctxid, rspctxid, group: self.plan.id, epoch: self.plan.epoch, ..head }
    }

    /// A node that floods the link must not fill the tester's memory.
    fn trim_inbox(&mut self) {
        const MOST_PDUS: usize = 1 << 16;
        self.inbox.drain(..self.inbox.len().saturating_sub(MOST_PDUS));
    }

    /// Takes one frame. False if none came in time.
    fn listen(&mut self, until: Duration) -> bool {
        let received = self.port.receive(until).inspect_err(|error| _ = self.broken.get_or_insert(error.to_string()));
        let Ok(Some(bytes)) = received else { return false };
        match frame::packets(&bytes) {
            Ok(packets) => packets.into_iter().flatten().for_each(|packet| self.take(packet)),
            Err(error) => self.report.fail(Rule::W12, format!("the node sent a frame that is {error}")),
        }
        self.port.now() <= until
    }

    fn take(&mut self, packet: genz_wire::Result<Packet<'_>>) {
        if packet.is_ok_and(|packet| packet.src() != self.node.address()) {
            return;
        }
        self.heard = true;
        let mut pdu = match packet.and_then(Pdu::parse) {
            Ok(Some(pdu)) => pdu,
            Ok(None) => return,
            Err(error) => {
                let rule = rule_of_error(error.kind()).unwrap_or(Rule::W12);
                return self.report.fail(rule, format!("the node sent a packet with {error}"));
            }
        };
        let to = pdu.head.header.dst;
        let Some(peer) = self.neighbours.iter().position(|neighbour| neighbour.vertex.address() == to) else {
            return self.report.fail(Rule::P1, format!("the node sent a packet to {to}, which is not its neighbour"));
        };
        pdu.peer = peer;
        self.check_address(&pdu);
        // A control message that goes unanswered makes the node give its neighbour up for dead.
        if pdu.head.flow == Flow::Notice && !pdu.head.response {
            let is_upward = Some(peer) == self.parent() || pdu.head.kind == Kind::Ping;
            let responders = if is_upward { 1 } else { self.neighbours[peer].members };
            let payload = if is_upward { pdu.payload.clone() } else { Vec::new() };
            self.send(&Pdu { cause: pdu.cause, ..pdu.response(responders, payload) });
        }
        self.inbox.push_back(pdu);
    }

    fn check_address(&mut self, pdu: &Pdu) {
        let (head, due) = (&pdu.head, self.addressed(pdu.head, self.node, self.neighbours[pdu.peer].vertex));
        let has_contexts = pdu.reason.is_none();
        let wrong = [
            ("access key", head.header.akey != due.header.akey),
            ("group or epoch", (head.group, head.epoch) != (due.group, due.epoch)),
            ("contexts", has_contexts && (head.reqctxid, head.rspctxid) != (due.reqctxid, due.rspctxid)),
            ("tag", head.response && head.header.tag != due.header.tag),
        ];
        let (rule, name) = (if head.response { Rule::S1 } else { Rule::P1 }, self.name(pdu.peer));
        match wrong.into_iter().find(|wrong| wrong.1) {
            Some((what, _)) => self.report.fail(rule, format!("a packet to {name} has the wrong {what}")),
            None if head.response => self.report.record(rule, Ok(())),
            None => {}
        }
    }
}

impl Pdu {
    /// The response to this request.
    pub fn response(&self, responders: u32, payload: Vec<u8>) -> Self {
        Self { peer: self.peer, head: Head { response: true, responders, ..self.head }, payload, ..Self::default() }
    }

    /// The acknowledgment of this request.
    pub fn acknowledgment(&self, reason: u8) -> Self {
        Self { reason: Some(reason), ..self.response(0, Vec::new()) }
    }

    /// A poll for the segments in `bitmap`, counted from this request's.
    pub fn poll(&self, bitmap: u8) -> Self {
        let head = Head { poll: true, responders: 0, ..self.head };
        Self { peer: self.peer, head, payload: vec![bitmap], ..Self::default() }
    }

    /// Whether it belongs to the same segment of the same movement as `other`, on any link.
    pub fn is_like(&self, other: &Self) -> bool {
        let identity = |head: &Head| (head.kind, head.flow, head.collective, head.phase, head.segment);
        identity(&self.head) == identity(&other.head)
    }

    /// Whether it is a request with data, and not a poll.
    pub fn is_request(&self) -> bool {
        !self.head.response && !self.head.poll
    }

    /// Whether it is the response to `request`, or to that poll.
    pub fn answers(&self, request: &Self) -> bool {
        self.head.response
            && self.reason.is_none()
            && (self.peer, self.head.poll) == (request.peer, request.head.poll)
            && self.is_like(request)
    }

    /// Whether it is a poll about `request`'s segment.
    pub fn asks_about(&self, request: &Self) -> bool {
        let bit = request.head.segment.wrapping_sub(self.head.segment) as usize;
        (self.head.poll && !self.head.response)
            && (self.peer, self.head.collective, self.head.flow)
                == (request.peer, request.head.collective, request.head.flow)
            && self.payload.get(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 == 1)
    }

    fn parse(packet: Packet<'_>) -> genz_wire::Result<Option<Self>> {
        packet.check_ecrc()?;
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
}

/// Passes if the two are equal.
pub fn same<T: PartialEq + std::fmt::Debug>(what: &str, found: T, due: T) -> TestResult {
    if found == due { Ok(()) } else { Err(format!("{what} is {found:?}, and {due:?} was due")) }
}
