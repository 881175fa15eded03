//! A capture against the protocol's rules.
//!
//! A packet appears once for each link that it crosses, perhaps again as a retry, and in no sure order. So packets are
//! first gathered into *transactions*, one for each request and its answers, and those are judged at the end.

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
use super::report::Report;
use super::rules::Rule;

/// The most requests in a capture, which take about 1 GiB.
pub const MOST_REQUESTS: usize = 4_000_000;
/// Payloads are kept, to check results, until they add up to this.
const PAYLOAD_BUDGET: usize = 256 << 20;

/// Records one check of what a frame holds.
macro_rules! check {
    ($self:ident, $rule:ident, $holds:expr, $frame:expr, $($why:tt)+) => {
        $self.report.check(Rule::$rule, $holds, format_args!("frame {}: {}", $frame, format_args!($($why)+)))
    };
}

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
#[derive(Default)]
pub struct Checker {
    options: Options,
    report: Report,
    transactions: BTreeMap<(SegmentKey, GlobalId, Option<GlobalId>), Transaction>,
    /// Reads and writes of memory that await an answer, by requester, responder and tag, with their frames.
    transfers: BTreeMap<(GlobalId, GlobalId, u16), Option<u64>>,
    groups: BTreeMap<(u32, u16), GroupNodes>,
    kept_bytes: usize,
    packets: u64,
}

/// What the requests that are combined or repeated together have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SegmentKey {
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
struct Transaction {
    request: Option<PacketRecord>,
    response: Option<PacketRecord>,
    refused: bool,
}

/// What one packet said.
struct PacketRecord {
    frame: u64,
    tag: u16,
    contexts: (u32, u32),
    count: u32,
    elements: Option<(DataType, Op)>,
    /// The payload's length and CRC.
    digest: (u16, u32),
    payload: Option<Box<[u8]>>,
}

#[derive(Default)]
struct GroupNodes {
    nodes: BTreeSet<GlobalId>,
    /// Nodes that send and that take fan-in requests.
    children: BTreeSet<GlobalId>,
    accelerators: BTreeSet<GlobalId>,
    aborted: BTreeSet<u32>,
    /// An All-Abort, or a node's death, can leave any request unanswered.
    all_aborted: bool,
}

/// One segment's transactions, each with its requester and responder.
type Transactions<'a> = [(GlobalId, GlobalId, &'a Transaction)];

impl Checker {
    /// A checker whose report is about `subject`.
    pub fn new(subject: &str, options: Options) -> Self {
        Self { options, report: Report::new(subject), ..Self::default() }
    }

    /// Takes the next frame. False once the capture has more than [`MOST_REQUESTS`].
    pub fn add(&mut self, frame: &Frame<'_>) -> bool {
        for found in frame.packets().filter(|_| !frame.echo) {
            self.packets += 1;
            if let Some(packet) = self.check_format(frame, &found).filter(|_| !frame.hardware) {
                self.take(frame.number, packet);
            }
        }
        self.transactions.len() + self.transfers.len() <= MOST_REQUESTS
    }

    /// The report, or `None` if there was no packet to judge. A capture that `broke_off` is partial.
    pub fn finish(mut self, broke_off: bool) -> Option<Report> {
        self.options.partial |= broke_off;
        self.find_encapsulated_responders();
        let transactions = std::mem::take(&mut self.transactions);
        let all: Vec<_> = transactions
            .iter()
            .map(|((segment, from, to), transaction)| (segment, (*from, to.unwrap_or(*from), transaction)))
            .collect();
        for same in all.chunk_by(|a, b| a.0 == b.0) {
            let (segment, transactions): (_, Vec<_>) = (same[0].0, same.iter().map(|entry| entry.1).collect());
            transactions.iter().for_each(|transaction| self.check_transaction(segment, transaction));
            match segment.flow {
                Flow::FanIn => self.check_fan_in(segment, &transactions),
                Flow::FanOut => self.check_fan_out(segment, &transactions),
                _ => {}
            }
        }
        self.check_transfers();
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
        let Some(error) = found.error(&dissection) else {
            for rule in [Rule::W3, Rule::W4, Rule::W5, Rule::W6, Rule::W7] {
                self.report.record(rule, Ok(()));
            }
            let set = dissection.fields().map(|(field, _)| field).find(|field| field.style == Style::Reserved);
            check!(self, W8, set.is_none(), frame.number, "{} is not 0", set.map_or("", |field| &field.name));
            return found.packet.ok();
        };
        let rule = if matches!(error, Error::Version(_)) { Rule::W12 } else { rule_of_error(error.kind())? };
        match error {
            Error::Truncated { .. } if frame.cut > 0 => {
                self.options.partial = true;
                self.report.skip(rule, "packets that the snap length cut");
            }
            Error::Pcrc { .. } | Error::Ecrc { .. } if self.options.faults => {
                self.report.skip(rule, "packets that links damaged")
            }
            _ => self.report.fail(rule, format_args!("frame {}: {error}", frame.number)),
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
                self.transactions.entry((SegmentKey::of(acked), requester, Some(responder))).or_default().refused = true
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
        let (segment, is_stream) = (SegmentKey { route, ..SegmentKey::of(acked) }, head.flow != Flow::Notice);

        let keep = head.flow == Flow::FanIn && self.kept_bytes < PAYLOAD_BUDGET;
        let transaction = self.transactions.entry((segment, requester, responder)).or_default();
        let slot = if head.response { &mut transaction.response } else { &mut transaction.request };
        let record = PacketRecord::of(frame, packet, keep && slot.is_none());
        match slot {
            // Control messages gather more ranks between repeats.
            Some(_) if !is_stream => {}
            Some(PacketRecord { frame: first, count, digest, .. }) => {
                let same = (*count, *digest) == (record.count, record.digest);
                check!(self, P5, same, frame, "{segment} has another count or payload than in frame {first}");
            }
            None => {
                self.kept_bytes += record.payload.as_ref().map_or(0, |payload| payload.len());
                *slot = Some(record);
                if is_stream && !head.response && head.segment == 0 {
                    check!(self, S6, packet.descriptor().is_some(), frame, "{segment} has none");
                }
            }
        }
    }

    /// Moves each encapsulated request to the transaction that holds its answer, if there is one.
    fn find_encapsulated_responders(&mut self) {
        let unknown: Vec<_> = self.transactions.keys().filter(|key| key.2.is_none()).copied().collect();
        for key @ (segment, requester, _) in unknown {
            let answered = (segment, requester, Some(GlobalId(0)))..=(segment, requester, Some(GlobalId(u32::MAX)));
            if let Some(known) = self.transactions.range(answered).next().map(|(&known, _)| known) {
                let request = self.transactions.remove(&key).and_then(|transaction| transaction.request);
                let transaction = self.transactions.entry(known).or_default();
                transaction.request = transaction.request.take().or(request);
            }
        }
    }

    fn check_transaction(
        &mut self,
        segment: &SegmentKey,
        &(from, to, transaction): &(GlobalId, GlobalId, &Transaction),
    ) {
        let group = self.groups.entry(segment.group).or_default();
        let ended = group.all_aborted || group.aborted.contains(&segment.collective);
        let told = self.options.size.or(self.options.sizes.get(&segment.group.0).copied());
        let size = told.or((!self.options.partial && group.is_whole()).then(|| group.members()));
        for &PacketRecord { frame, count, .. } in transaction.request.iter().chain(&transaction.response) {
            match size {
                Some(size) => {
                    check!(self, S2, count <= size, frame, "{segment} counts {count} members, and the group has {size}")
                }
                None => self.report.skip(Rule::S2, "what needs all of a group's links, or its size"),
            }
        }
        match (&transaction.request, &transaction.response) {
            (Some(request), Some(response)) => {
                // An encapsulated request does not know the responder's context, and has 0.
                let contexts = request.contexts == response.contexts || request.contexts == (response.contexts.0, 0);
                self.report.record(Rule::P9, Ok(()));
                let (same, asked) = (contexts && request.tag == response.tag, request.frame);
                check!(
                    self,
                    S1,
                    same,
                    response.frame,
                    "the tag or contexts differ from the request's in frame {asked}"
                );
            }
            (Some(_), None) if transaction.refused => self.report.record(Rule::P9, Ok(())),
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
                check!(self, P9, false, request.frame, "{segment} from {from} is never answered");
            }
            (None, Some(response)) => {
                check!(self, S1, false, response.frame, "{to} answers {segment}, which {from} never sent");
            }
            (None, None) => {}
        }
    }

    fn check_fan_in(&mut self, segment: &SegmentKey, transactions: &Transactions<'_>) {
        let responses: Vec<&PacketRecord> = transactions.iter().filter_map(|entry| entry.2.response.as_ref()).collect();
        let with_data = responses.iter().find(|response| response.digest.0 > 0);
        for response in &responses {
            let (same, first) = (response.count == responses[0].count, responses[0].frame);
            check!(self, S2, same, response.frame, "{segment} has another count than in frame {first}");
            if let Some(first) = with_data.filter(|_| response.digest.0 > 0) {
                let (same, first) = (response.digest == first.digest, first.frame);
                check!(self, P6, same, response.frame, "{segment} has other bits than in frame {first}");
            }
        }
        if self.options.partial || !self.groups[&segment.group].is_whole() {
            return self.report.skip(Rule::S3, "what needs all of a group's links");
        }
        // By address, which is the order in which children are combined.
        let mut children: BTreeMap<GlobalId, Vec<&PacketRecord>> = BTreeMap::new();
        let mut upward: BTreeMap<GlobalId, &PacketRecord> = BTreeMap::new();
        for &(from, to, transaction) in transactions.iter().filter(|entry| entry.0 != entry.1) {
            children.entry(to).or_default().extend(&transaction.request);
            upward.extend(transaction.request.as_ref().map(|request| (from, request)));
        }
        for (accelerator, inputs) in children {
            let is_tree_root = !self.groups[&segment.group].children.contains(&accelerator);
            let result = with_data.or(responses.first()).copied().filter(|_| is_tree_root);
            if let Some(output) = upward.get(&accelerator).copied().or(result) {
                self.check_sum(segment, accelerator, output, &inputs);
                self.check_result(segment, accelerator, output, &inputs);
            }
        }
    }

    fn check_fan_out(&mut self, segment: &SegmentKey, transactions: &Transactions<'_>) {
        let requests: Vec<&PacketRecord> = transactions.iter().filter_map(|entry| entry.2.request.as_ref()).collect();
        for request in &requests {
            let (same, first) = (request.digest == requests[0].digest, requests[0].frame);
            check!(self, S4, same, request.frame, "{segment} has another payload than in frame {first}");
        }
        if self.options.partial || !self.groups[&segment.group].is_whole() {
            return;
        }
        let mut answers: BTreeMap<GlobalId, Vec<&PacketRecord>> = BTreeMap::new();
        transactions.iter().for_each(|entry| answers.entry(entry.0).or_default().extend(&entry.2.response));
        for (responder, response) in transactions.iter().filter_map(|entry| Some((entry.1, entry.2.response.as_ref()?)))
        {
            let PacketRecord { frame, count, .. } = *response;
            match answers.get(&responder) {
                Some(inputs) => self.check_sum(segment, responder, response, inputs),
                None => {
                    check!(self, S2, count <= 1, frame, "{responder} counts {count} for {segment}, but asked no one")
                }
            }
        }
    }

    fn check_sum(&mut self, segment: &SegmentKey, node: GlobalId, output: &PacketRecord, inputs: &[&PacketRecord]) {
        let sum: u64 = inputs.iter().map(|input| u64::from(input.count)).sum();
        let (frame, count) = (output.frame, u64::from(output.count));
        check!(
            self,
            S2,
            sum == count,
            frame,
            "{node} counts {count} for {segment}, and what it was sent adds up to {sum}"
        );
    }

    fn check_result(&mut self, segment: &SegmentKey, node: GlobalId, output: &PacketRecord, inputs: &[&PacketRecord]) {
        let payloads: Option<Vec<&[u8]>> = inputs.iter().map(|input| input.payload.as_deref()).collect();
        let Some((payloads, result)) = payloads.zip(output.payload.as_deref()) else {
            return self.report.skip(Rule::S3, "payloads after the first 256 MiB");
        };
        let mut parts = payloads.into_iter().filter(|payload| !payload.is_empty());
        // A result that is for one rank may have been lost on its way, with only the empty copies captured.
        let Some(mut due) = parts.next().filter(|_| !result.is_empty()).map(<[u8]>::to_vec) else { return };
        let reduction = output.elements.and_then(|(data_type, op)| Reduction::new(data_type, op, None).ok());
        reduction.inspect(|reduction| parts.for_each(|part| _ = reduction.combine(&mut due, part)));
        let why = "is not its children's payloads combined in order";
        check!(self, S3, due == result, output.frame, "{node}'s result for {segment} {why}");
    }

    fn check_transfers(&mut self) {
        let excused =
            self.options.partial || self.groups.values().any(|group| group.all_aborted || !group.aborted.is_empty());
        for (&(from, to, tag), frame) in self.transfers.iter().filter(|(_, frame)| frame.is_none() || !excused) {
            let request = format_args!("the memory request from {from} to {to} with tag {tag}");
            check!(self, P9, frame.is_none(), frame.unwrap_or(0), "{request} is never answered");
        }
    }
}

/// A read of no bytes asks what was lost, and is not repeated if it is lost itself.
fn is_memory_poll(packet: Packet<'_>) -> bool {
    genz_wire::memory::Read::parse(packet).is_ok_and(|read| read.size == 0)
}

impl SegmentKey {
    fn of(Acked { group, phase, collective, segment, epoch, kind, flow }: Acked) -> Self {
        Self { group: (group, epoch), collective, phase, flow, kind, segment, route: None }
    }
}

impl fmt::Display for SegmentKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} group {} #{} seg {}", self.kind, self.flow, self.group.0, self.collective, self.segment)
    }
}

impl PacketRecord {
    fn of(frame: u64, packet: &Collective<'_>, keep: bool) -> Self {
        let Collective { head, payload, .. } = *packet;
        Self {
            frame,
            tag: head.header.tag,
            contexts: (head.reqctxid, head.rspctxid),
            count: head.responders,
            elements: head.data_type.zip(head.op),
            digest: (payload.len() as u16, genz_wire::crc::ecrc(payload)),
            payload: keep.then(|| payload.into()),
        }
    }
}

impl GroupNodes {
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
