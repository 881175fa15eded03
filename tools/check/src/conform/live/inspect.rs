//! What must hold of every packet that the node sends, whichever test is running.
//!
//! A packet that breaks one of these rules is still read as it was meant. So a wrong CRC or context fails its own rule,
//! and not every test that was waiting for the packet.

use genz_wire::collective::{Flow, Head, Kind};
use genz_wire::format::{Dissection, Style};
use genz_wire::multicast::Encap;
use genz_wire::{Class, Error, GlobalId, Packet, frame};

use super::pdu::{Difference, Pdu, Sighting};
use super::tester::{Oddity, Tester};
use crate::conform::Rule;
use crate::conform::cases::rule_of_error;

impl Tester<'_> {
    pub(super) fn take_frame(&mut self, bytes: &[u8]) {
        let mut rest = match frame::packets(bytes) {
            Ok(None) => return,
            Ok(Some(packets)) => packets.rest().to_vec(),
            Err(error) => {
                let why = format!("the node sent a frame that is {error}");
                // If that is all that it sends, no test can be made.
                return if self.heard_at.is_none() {
                    self.broken = Some(why)
                } else {
                    self.report.fail(Rule::W12, why)
                };
            }
        };
        self.record(true, bytes);
        self.heard_at = self.heard_at.or(Some(self.now()));
        let mut count = 0;
        while rest.len() >= 16 && rest[..4] != [0; 4] {
            let Some(length) = self.take_packet(&mut rest, false) else { break };
            rest.drain(..length);
            count += 1;
        }
        if let Some(most) = self.plans.packets_per_frame.filter(|&most| count > most) {
            self.report
                .fail(Rule::W12, format_args!("frame {} has {count} packets, and the plan allows {most}", self.frames));
        }
    }

    /// Takes the packet that `bytes` begin with, and gives its length if that can be known.
    fn take_packet(&mut self, bytes: &mut [u8], is_encapsulated: bool) -> Option<usize> {
        let mut seen = Sighting { frame: self.frames, to: "a neighbour".into(), bytes: bytes.into(), is_encapsulated };
        let flaw = Packet::new(bytes).err();
        if matches!(flaw, Some(Error::Pcrc { .. })) {
            // Its six bits have one right value.
            (0..64).any(|pcrc| {
                bytes[3] = bytes[3] & 3 | pcrc << 2;
                !matches!(Packet::new(bytes), Err(Error::Pcrc { .. }))
            });
        }
        self.note(&seen, Rule::W3, flaw);
        let packet = Packet::new(bytes).ok()?;
        seen.bytes.truncate(packet.bytes().len());
        let peer = self.neighbours.iter().position(|neighbour| neighbour.vertex.address() == packet.dst());
        seen.to = peer.map_or(format!("component {}", packet.dst()), |peer| self.name(peer).into());
        if flaw.is_none() {
            self.note(&seen, Rule::W4, packet.check_ecrc().err());
        }
        let dissection = Dissection::new(packet.bytes());
        let set = dissection
            .fields()
            .map(|(field, _)| field)
            .find(|field| matches!(field.style, Style::Reserved | Style::Padding))
            .filter(|_| self.oddity != Some(Oddity::Harmless));
        let why = set.map(|field| seen.blame("a packet", format_args!("`{}` must be sent as 0", field.name)));
        self.report.record(Rule::W8, why.map_or(Ok(()), Err));
        match Pdu::parse(packet) {
            Ok(Some(pdu)) => self.take_pdu(Pdu { seen, ..pdu }, peer),
            Ok(None) if packet.class() == Class::Encap && !is_encapsulated => self.take_encapsulated(packet, &seen),
            Ok(None) => self.others.push_back(seen),
            Err(error) => self.note(&seen, Rule::W6, Some(error)),
        }
        Some(packet.bytes().len())
    }

    /// Records that `rule` was kept, or the error under the rule that it breaks.
    fn note(&mut self, seen: &Sighting, rule: Rule, error: Option<Error>) {
        match error {
            Some(error) => self.report.fail(rule_of_error(error.kind()).unwrap_or(rule), seen.blame("a packet", error)),
            None => self.report.record(rule, Ok(())),
        }
    }

    fn take_encapsulated(&mut self, packet: Packet<'_>, seen: &Sighting) {
        let Ok(Encap { header, reliable, inner }) = Encap::parse(packet) else { return };
        let fields = [("mgid", header.dst.0, self.plan.multicast), ("reliable", reliable.into(), 0)];
        self.compare(Rule::P22, "an encapsulated request", seen, &fields);
        self.take_packet(&mut inner.to_vec(), true);
    }

    fn take_pdu(&mut self, mut pdu: Pdu, peer: Option<usize>) {
        let Some(peer) = peer.or((self.neighbours.len() == 1).then_some(0)) else {
            return self.report.fail(Rule::P1, pdu.seen.blame(&pdu, "that is not a neighbour"));
        };
        pdu.peer = peer;
        self.check_address(&pdu);
        if pdu.head.response {
            self.check_response(&pdu);
        } else if pdu.head.flow == Flow::Notice && (self.answers_control)(&pdu) {
            // A control message that goes unanswered makes the node give its neighbour up for dead.
            let is_upward = Some(peer) == self.parent() || pdu.head.kind == Kind::Ping;
            let (responders, bitmap) =
                if is_upward { (1, pdu.payload.clone()) } else { (self.members(peer), Vec::new()) };
            self.send(&pdu.response(responders, bitmap));
        }
        let is_taken = self.program.as_mut().is_some_and(|program| program.observe(&pdu, &mut self.report));
        self.inbox.extend((!is_taken).then_some(pdu));
    }

    fn check_address(&mut self, pdu: &Pdu) {
        let (head, mut due) = (&pdu.head, self.addressed(pdu.head, self.node, self.neighbours[pdu.peer].vertex));
        if pdu.seen.is_encapsulated {
            (due.header.dst, due.rspctxid) = (GlobalId(self.plan.multicast), 0);
        } else if pdu.reason.is_some() {
            (due.reqctxid, due.rspctxid) = (0, 0);
        }
        let values = |Head { header, reqctxid, rspctxid, group, epoch, .. }: &Head| {
            [header.src.0, header.dst.0, header.akey.into(), *reqctxid, *rspctxid, *group, (*epoch).into()]
        };
        let (names, found, wanted) =
            (["scid", "dcid", "akey", "reqctxid", "rspctxid", "group", "epoch"], values(head), values(&due));
        let fields: [_; 7] = std::array::from_fn(|at| (names[at], found[at], wanted[at]));
        // A forgery explains a response's wrong field only if the node's other responses are right.
        let may_echo_a_forgery =
            matches!(self.oddity, Some(Oddity::Forged(_))) && self.rule == Rule::P1 && !self.report.is_broken(Rule::S1);
        let rule = match (pdu.seen.is_encapsulated, head.response) {
            (true, _) if (found[1], found[4]) != (wanted[1], wanted[4]) => Rule::P22,
            (_, true) if !may_echo_a_forgery => Rule::S1,
            _ => Rule::P1,
        };
        self.compare(rule, &pdu.to_string(), &pdu.seen, &fields);
        let tags = [("tag", head.header.tag.into(), due.header.tag.into())];
        let may_differ = self.oddity == Some(Oddity::Harmless);
        self.compare(Rule::S1, &pdu.to_string(), &pdu.seen, if may_differ { &[] } else { &tags });
    }

    /// S1: it repeats what its request said.
    fn check_response(&mut self, response: &Pdu) {
        // An acknowledgment does not say whether it is of a poll, nor where an addressed request went.
        let is_its = |request: &&Pdu| response.replies_to(request);
        let request = match response.reason {
            Some(_) => self.asked.values().find(is_its),
            None => self.asked.get(&(response.peer, response.key(), response.head.poll)),
        };
        let Some(request) = request.or_else(|| self.asked.values().find(is_its)) else {
            let why = match self.oddity {
                Some(Oddity::Forged(field)) => {
                    format!("it answers a packet with a wrong {field}, which it should have ignored")
                }
                _ => "it answers no request that was due an answer".into(),
            };
            // The tests of these rules send packets that are to get no answer.
            let rule =
                if matches!(self.rule, Rule::P1 | Rule::P2 | Rule::W3 | Rule::W4) { self.rule } else { Rule::S1 };
            return self.report.fail(rule, response.seen.blame(response, why));
        };
        if self.program.is_some() && response.reason.is_none() && !response.head.poll {
            match self.owed.get_mut(&(response.peer, response.key())) {
                Some(0) => self.report.fail(Rule::P9, response.seen.blame(response, "that request has had its answer")),
                Some(owed) => *owed -= 1,
                None => {}
            }
        }
        let mut due = response.clone();
        due.head.kind = request.head.kind;
        if response.reason.is_none() && !response.head.poll {
            let Head { data_type, op, route, .. } = request.head;
            due.head = Head { data_type, op, route, ..due.head };
            let counted = response.cause.filter(|_| request.head.kind == Kind::RollCall);
            due.cause = request.cause.map(|cause| match counted {
                Some(counted) => genz_wire::collective::Cause { first: counted.first, second: counted.second, ..cause },
                None => cause,
            });
        }
        let why = response.differences(&due).first().map(|difference| response.seen.blame(response, difference));
        self.report.record(Rule::S1, why.map_or(Ok(()), Err));
    }

    /// Takes each field's name, its value, and the value that is due.
    pub(super) fn compare(&mut self, rule: Rule, what: &str, seen: &Sighting, fields: &[(&str, u32, u32)]) {
        match fields.iter().find(|(_, found, due)| found != due) {
            Some((field, found, due)) => self.report.fail(rule, seen.blame(what, Difference::new(field, found, due))),
            // P1 is about what the node takes, which only its own tests show.
            None if rule == Rule::P1 => {}
            None => self.report.record(rule, Ok(())),
        }
    }
}
