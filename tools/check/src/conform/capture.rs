//! A capture against the protocol's rules.
//!
//! A packet appears once for each link that it crosses, perhaps again as a retry, and in no sure order. So packets are
//! first gathered into *exchanges*, one for each request and its answers, and those are judged at the end.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use genz_capture::{Found, Frame};
use genz_reduce::Reduction;
use genz_wire::ack::{Ack, reason};
use genz_wire::collective::{Acked, Collective, DataType, Flow, Head, Kind, Op};
use genz_wire::format::Style;
use genz_wire::multicast::Encap;
use genz_wire::{Class, Error, GlobalId, Packet};

use super::cases::rule_of_error;
use super::{Report, Rule};

/// The most requests in a capture, which take about 1 GiB.
pub const MOST_REQUESTS: usize = 4_000_000;
/// Payloads are kept, to check results, until they add up to this.
const PAYLOAD_BUDGET: usize = 256 << 20;

/// What is known of a capture beyond its bytes.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Links damaged packets on purpose, so a bad CRC is not the sender's fault.
    pub faults: bool,
    /// It lacks some links, or the start or end of the run.
    pub partial: bool,
    /// The size of every group, if it is not to be worked out from who takes part.
    pub size: Option<u32>,
    /// The sizes of single groups, by id.
    pub sizes: BTreeMap<u32, u32>,
}

/// Takes a capture's frames, and then reports on them.
pub struct Checker {
    options: Options,
    report: Report,
    exchanges: BTreeMap<(Segment, GlobalId, Option<GlobalId>), Exchange>,
    /// Reads and writes of memory that await an answer, by requester, responder and tag, with their frames.
    transfers: BTreeMap<(GlobalId, GlobalId, u16), Option<u64>>,
    groups: BTreeMap<(u32, u16), Group>,
    kept_bytes: usize,
    packets: u64,
    snapped: bool,
}

/// What the requests that are combined or repeated together have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Segment {
    group: (u32, u16),
    collective: u32,
    phase: u16,
    flow: Flow,
    kind: Kind,
    segment: u32,
    /// The origin and target of an addressed request.
    route: Option<(u32, u32)>,
}

/// One request between two neighbours, and its answer. A request that was encapsulated has no known responder.
#[derive(Default)]
struct Exchange {
    request: Option<Said>,
    response: Option<Said>,
    refused: bool,
}

/// What one packet said.
struct Said {
    frame: u64,
    tag: u16,
    contexts: (u32, u32),
    count: u32,
    elements: Option<(DataType, Op)>,
    /// The payload's length and CRC.
    print: (u16, u32),
    payload: Option<Box<[u8]>>,
}

#[derive(Default)]
struct Group {
    nodes: BTreeSet<GlobalId>,
    /// Nodes that send and that take fan-in requests.
    children: BTreeSet<GlobalId>,
    accelerators: BTreeSet<GlobalId>,
    aborted: BTreeSet<u32>,
    /// An All-Abort, or a node's death, can leave any request unanswered.
    all_aborted: bool,
}

/// One segment's exchanges, each with its requester and responder.
type Exchanges<'a> = [(GlobalId, GlobalId, &'a Exchange)];

impl Checker {
    /// A checker whose report is about `subject`.
    pub fn new(subject: &str, options: Options) -> Self {
        let (exchanges, transfers, groups) = Default::default();
        Self {
            options,
            report: Report::new(subject),
            exchanges,
            transfers,
            groups,
            kept_bytes: 0,
            packets: 0,
            snapped: false,
        }
    }

    /// Takes the next frame. False once the capture has more than [`MOST_REQUESTS`].
    pub fn add(&mut self, frame: &Frame<'_>) -> bool {
        for found in frame.packets().filter(|_| !frame.echo) {
            self.packets += 1;
            if let Some(packet) = self.check_format(frame, &found).filter(|_| !frame.hardware) {
                self.take(frame.number, packet);
            }
        }
        self.exchanges.len() + self.transfers.len() <= MOST_REQUESTS
    }

    /// The report, or `None` if there was no packet to judge. A capture that `broke_off` is partial.
    pub fn finish(mut self, broke_off: bool) -> Option<Report> {
        self.options.partial |= self.snapped || broke_off;
        self.find_encapsulated_responders();
        let exchanges = std::mem::take(&mut self.exchanges);
        let all: Vec<_> = exchanges
            .iter()
            .map(|((segment, from, to), exchange)| (segment, (*from, to.unwrap_or(*from), exchange)))
            .collect();
        for same in all.chunk_by(|a, b| a.0 == b.0) {
            let (segment, exchanges): (_, Vec<_>) = (same[0].0, same.iter().map(|entry| entry.1).collect());
            exchanges.iter().for_each(|exchange| self.judge_exchange(segment, exchange));
            match segment.flow {
                Flow::FanIn => self.judge_fan_in(segment, &exchanges),
                Flow::FanOut => self.judge_fan_out(segment, &exchanges),
                _ => {}
            }
        }
        self.judge_transfers();
        for rule in [Rule::S1, Rule::S2, Rule::P9] {
            if self.report.finding(rule).is_none() {
                self.report.skip(rule, "the capture has no collective packets");
            }
        }
        (self.packets > 0).then_some(self.report)
    }

    /// Gives the packet if it is sound.
    fn check_format<'a>(&mut self, frame: &Frame<'_>, found: &Found<'a>) -> Option<Packet<'a>> {
        let dissection = found.dissect();
        let describe = |what: &dyn fmt::Display| format!("frame {}: {what}", frame.number);
        let Some(error) = found.error(&dissection) else {
            for rule in [Rule::W3, Rule::W4, Rule::W5, Rule::W6, Rule::W7] {
                self.report.record(rule, Ok(()));
            }
            let set =
                dissection.fields().find(|(field, _)| field.style == Style::Reserved).map(|(field, _)| &field.name);
            self.report
                .check(Rule::W8, set.is_none(), || describe(&format!("{} is not 0", set.map_or("", |name| name))));
            return found.packet.ok();
        };
        let rule = if matches!(error, Error::Version(_)) { Rule::W12 } else { rule_of_error(error.kind())? };
        match error {
            Error::Truncated { .. } if frame.cut > 0 => {
                self.snapped = true;
                self.report.skip(rule, "packets that the snap length cut");
            }
            Error::Pcrc { .. } | Error::Ecrc { .. } if self.options.faults => {
                self.report.skip(rule, "packets that links damaged")
            }
            _ => self.report.check(rule, false, || describe(&error)),
        }
        None
    }

    fn take(&mut self, frame: u64, packet: Packet<'_>) {
        let header = packet.header();
        match packet.class() {
            Class::Collective => {
                _ = Collective::parse(packet).map(|packet| self.take_collective(frame, &packet, false))
            }
            Class::Encap => {
                let inner = Encap::parse(packet).and_then(|outer| Packet::new(outer.inner));
                let inner = inner.and_then(|inner| inner.check_ecrc().and_then(|()| Collective::parse(inner)));
                _ = inner.map(|inner| self.take_collective(frame, &inner, true));
            }
            Class::Read | Class::Write | Class::LdmRead if !is_memory_poll(packet) => {
                self.transfers.entry((header.src, header.dst, header.tag)).or_insert(Some(frame));
            }
            Class::ReadResponse | Class::LdmReadResponse => {
                _ = self.transfers.insert((header.dst, header.src, header.tag), None)
            }
            Class::Ack => _ = Ack::parse(packet).map(|ack| self.take_ack(&ack)),
            _ => {}
        }
    }

    fn take_ack(&mut self, ack: &Ack) {
        let (requester, responder) = (ack.header.dst, ack.header.src);
        match ack.next.as_ref().and_then(Acked::from_next) {
            _ if ack.reason == reason::RESP_NOT_READY_0 => {}
            Some(acked) => {
                self.exchanges.entry((Segment::of(acked), requester, Some(responder))).or_default().refused = true
            }
            None => _ = self.transfers.entry((requester, responder, ack.header.tag)).and_modify(|frame| *frame = None),
        }
    }

    fn take_collective(&mut self, frame: u64, packet: &Collective<'_>, encapsulated: bool) {
        let head = &packet.head;
        let (requester, responder) =
            if head.response { (head.header.dst, head.header.src) } else { (head.header.src, head.header.dst) };
        let responder = Some(responder).filter(|_| !encapsulated);
        self.groups.entry((head.group, head.epoch)).or_default().note(head, requester, responder);
        let Some(acked) = Acked::from_next(&head.ack_next()).filter(|_| !head.poll) else { return };
        let route = head.route.filter(|_| head.flow == Flow::Addressed).map(|route| (route.origin, route.target));
        let (segment, is_stream) = (Segment { route, ..Segment::of(acked) }, head.flow != Flow::Notice);

        let keep = head.flow == Flow::FanIn && self.kept_bytes < PAYLOAD_BUDGET;
        let exchange = self.exchanges.entry((segment, requester, responder)).or_default();
        let slot = if head.response { &mut exchange.response } else { &mut exchange.request };
        let said = Said::of(frame, packet, keep && slot.is_none());
        match slot {
            // Notices gather more ranks between repeats.
            Some(_) if !is_stream => {}
            Some(first) => self.report.check(Rule::P5, (first.count, first.print) == (said.count, said.print), || {
                format!("frame {frame}: {segment} has another count or payload than in frame {}", first.frame)
            }),
            None => {
                self.kept_bytes += said.payload.as_ref().map_or(0, |payload| payload.len());
                *slot = Some(said);
                if is_stream && !head.response && head.segment == 0 {
                    self.report.check(Rule::S6, packet.descriptor().is_some(), || {
                        format!("frame {frame}: {segment} has none")
                    });
                }
            }
        }
    }

    /// Moves each encapsulated request to the exchange that holds its answer, if there is one.
    fn find_encapsulated_responders(&mut self) {
        let unknown: Vec<_> = self.exchanges.keys().filter(|key| key.2.is_none()).copied().collect();
        for key @ (segment, requester, _) in unknown {
            let answered = (segment, requester, Some(GlobalId(0)))..=(segment, requester, Some(GlobalId(u32::MAX)));
            if let Some(known) = self.exchanges.range(answered).next().map(|(&known, _)| known) {
                let request = self.exchanges.remove(&key).and_then(|exchange| exchange.request);
                let exchange = self.exchanges.entry(known).or_default();
                exchange.request = exchange.request.take().or(request);
            }
        }
    }

    fn judge_exchange(&mut self, segment: &Segment, &(from, to, exchange): &(GlobalId, GlobalId, &Exchange)) {
        let group = self.groups.entry(segment.group).or_default();
        let ended = group.all_aborted || group.aborted.contains(&segment.collective);
        let told = self.options.size.or(self.options.sizes.get(&segment.group.0).copied());
        let size = told.or((!self.options.partial && group.is_whole()).then(|| group.members()));
        for said in exchange.request.iter().chain(&exchange.response) {
            match size {
                Some(size) => self.report.check(Rule::S2, said.count <= size, || {
                    format!("frame {}: {segment} counts {} members, and the group has {size}", said.frame, said.count)
                }),
                None => self.report.skip(Rule::S2, "what needs all of a group's links, or its size"),
            }
        }
        match (&exchange.request, &exchange.response) {
            (Some(request), Some(response)) => {
                // An encapsulated request does not know the responder's context, and has 0.
                let contexts = request.contexts == response.contexts || request.contexts == (response.contexts.0, 0);
                self.report.record(Rule::P9, Ok(()));
                self.report.check(Rule::S1, contexts && request.tag == response.tag, || {
                    format!(
                        "frame {}: the tag or contexts differ from the request's in frame {}",
                        response.frame, request.frame
                    )
                });
            }
            (Some(_), None) if exchange.refused => self.report.record(Rule::P9, Ok(())),
            (None, Some(_)) if self.options.partial => {
                self.report.skip(Rule::S1, "responses whose requests are not in the capture")
            }
            (Some(_), None) if self.options.partial => {
                self.report.skip(Rule::P9, "requests whose answers are not in the capture")
            }
            (Some(_), None) if ended => self.report.skip(Rule::P9, "requests that an abort overtook"),
            // Nothing waits on a ping, so a run may end with some on their way.
            (Some(_), None) if segment.kind == Kind::Ping => {}
            (Some(request), None) => {
                self.report.check(Rule::P9, false, || {
                    format!("frame {}: {segment} from {from} is never answered", request.frame)
                });
            }
            (None, Some(response)) => {
                self.report.check(Rule::S1, false, || {
                    format!("frame {}: {to} answers {segment}, which {from} never sent", response.frame)
                });
            }
            (None, None) => {}
        }
    }

    fn judge_fan_in(&mut self, segment: &Segment, exchanges: &Exchanges<'_>) {
        let responses: Vec<&Said> = exchanges.iter().filter_map(|entry| entry.2.response.as_ref()).collect();
        let with_data = responses.iter().find(|response| response.print.0 > 0);
        for response in &responses {
            let differs = |what, other: &Said| {
                format!("frame {}: {segment} has {what} than in frame {}", response.frame, other.frame)
            };
            self.report
                .check(Rule::S2, response.count == responses[0].count, || differs("another count", responses[0]));
            if let Some(first) = with_data.filter(|_| response.print.0 > 0) {
                self.report.check(Rule::P6, response.print == first.print, || differs("other bits", first));
            }
        }
        if self.options.partial || !self.groups[&segment.group].is_whole() {
            return self.report.skip(Rule::S3, "what needs all of a group's links");
        }
        // By address, which is the order in which children are combined.
        let mut children: BTreeMap<GlobalId, Vec<&Said>> = BTreeMap::new();
        let mut upward: BTreeMap<GlobalId, &Said> = BTreeMap::new();
        for &(from, to, exchange) in exchanges.iter().filter(|entry| entry.0 != entry.1) {
            children.entry(to).or_default().extend(&exchange.request);
            upward.extend(exchange.request.as_ref().map(|request| (from, request)));
        }
        for (accelerator, inputs) in children {
            let is_top = !self.groups[&segment.group].children.contains(&accelerator);
            let result = with_data.or(responses.first()).copied().filter(|_| is_top);
            if let Some(output) = upward.get(&accelerator).copied().or(result) {
                self.judge_sum(segment, accelerator, output, &inputs);
                self.judge_result(segment, accelerator, output, &inputs);
            }
        }
    }

    fn judge_fan_out(&mut self, segment: &Segment, exchanges: &Exchanges<'_>) {
        let requests: Vec<&Said> = exchanges.iter().filter_map(|entry| entry.2.request.as_ref()).collect();
        for request in &requests {
            self.report.check(Rule::S4, request.print == requests[0].print, || {
                format!("frame {}: {segment} has another payload than in frame {}", request.frame, requests[0].frame)
            });
        }
        if self.options.partial || !self.groups[&segment.group].is_whole() {
            return;
        }
        let mut answers: BTreeMap<GlobalId, Vec<&Said>> = BTreeMap::new();
        exchanges.iter().for_each(|entry| answers.entry(entry.0).or_default().extend(&entry.2.response));
        for (responder, response) in exchanges.iter().filter_map(|entry| Some((entry.1, entry.2.response.as_ref()?))) {
            match answers.get(&responder) {
                Some(inputs) => self.judge_sum(segment, responder, response, inputs),
                None => self.report.check(Rule::S2, response.count <= 1, || {
                    format!(
                        "frame {}: {responder} counts {} for {segment}, but asked no one",
                        response.frame, response.count
                    )
                }),
            }
        }
    }

    fn judge_sum(&mut self, segment: &Segment, node: GlobalId, output: &Said, inputs: &[&Said]) {
        let sum: u64 = inputs.iter().map(|input| u64::from(input.count)).sum();
        self.report.check(Rule::S2, sum == u64::from(output.count), || {
            format!(
                "frame {}: {node} counts {} for {segment}, and what it was sent adds up to {sum}",
                output.frame, output.count
            )
        });
    }

    fn judge_result(&mut self, segment: &Segment, node: GlobalId, output: &Said, inputs: &[&Said]) {
        let payloads: Option<Vec<&[u8]>> = inputs.iter().map(|input| input.payload.as_deref()).collect();
        let Some((payloads, result)) = payloads.zip(output.payload.as_deref()) else {
            return self.report.skip(Rule::S3, "payloads after the first 256 MiB");
        };
        let mut parts = payloads.into_iter().filter(|payload| !payload.is_empty());
        // A result that is for one rank may have been lost on its way, with only the empty copies captured.
        let Some(mut due) = parts.next().filter(|_| !result.is_empty()).map(<[u8]>::to_vec) else { return };
        let reduction = output.elements.and_then(|(data_type, op)| Reduction::new(data_type, op, None).ok());
        reduction.inspect(|reduction| parts.for_each(|part| _ = reduction.combine(&mut due, part)));
        self.report.check(Rule::S3, due == result, || {
            format!(
                "frame {}: {node}'s result for {segment} is not its children's payloads combined in order",
                output.frame
            )
        });
    }

    fn judge_transfers(&mut self) {
        let excused =
            self.options.partial || self.groups.values().any(|group| group.all_aborted || !group.aborted.is_empty());
        for (&(from, to, tag), frame) in self.transfers.iter().filter(|(_, frame)| frame.is_none() || !excused) {
            self.report.check(Rule::P9, frame.is_none(), || {
                format!(
                    "frame {}: the memory request from {from} to {to} with tag {tag} is never answered",
                    frame.unwrap_or(0)
                )
            });
        }
    }
}

/// A read of no bytes asks what was lost, and is not repeated if it is lost itself.
fn is_memory_poll(packet: Packet<'_>) -> bool {
    genz_wire::memory::Read::parse(packet).is_ok_and(|read| read.size == 0)
}

impl Segment {
    fn of(Acked { group, phase, collective, segment, epoch, kind, flow }: Acked) -> Self {
        Self { group: (group, epoch), collective, phase, flow, kind, segment, route: None }
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} group {} #{} seg {}", self.kind, self.flow, self.group.0, self.collective, self.segment)
    }
}

impl Said {
    fn of(frame: u64, packet: &Collective<'_>, keep: bool) -> Self {
        let Collective { head, payload, .. } = *packet;
        Self {
            frame,
            tag: head.header.tag,
            contexts: (head.reqctxid, head.rspctxid),
            count: head.responders,
            elements: head.data_type.zip(head.op),
            print: (payload.len() as u16, genz_wire::crc::ecrc(payload)),
            payload: keep.then(|| payload.into()),
        }
    }
}

impl Group {
    fn note(&mut self, head: &Head, requester: GlobalId, responder: Option<GlobalId>) {
        self.nodes.extend([Some(requester), responder].into_iter().flatten());
        if head.flow == Flow::FanIn {
            self.children.insert(requester);
            self.accelerators.extend(responder);
        }
        self.all_aborted |= head.kind == Kind::AllAbort;
        self.aborted.extend((head.kind == Kind::Abort).then_some(head.collective));
    }

    /// A capture of one link shows one requester of fan-ins, and counts that it cannot account for.
    fn is_whole(&self) -> bool {
        self.children.len() > 1 || self.children.is_empty() && self.nodes.len() > 2
    }

    /// No fewer than the group's members, if all of its links are in the capture.
    fn members(&self) -> u32 {
        (self.nodes.len() - self.accelerators.len()) as u32
    }
}
