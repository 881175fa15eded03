//! Files each packet under its collective.
//!
//! A packet may be seen on several links. A request counts where its path is first seen, and an answer where its path
//! is last seen, which is as near to the requester as the capture gets.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use genz_collective::recovery::Announcement;
use genz_collective::{COLLECTED, CollectiveParams, POLL_SPAN, Segments};
use genz_endpoint::write_msg::{Envelope, Label, Receipt, Role, Scope};
use genz_wire::ack::{Ack, reason};
use genz_wire::collective::{Acked, Cause, CauseCode, Collective, Field, Flow, Head, Kind};
use genz_wire::message::WriteMsg;
use genz_wire::multicast::Encap;
use genz_wire::{Class, GlobalId, Packet, Result};

use super::nodes::{GroupKey, LinkIndex, Nodes};

/// Messages of one channel whose collective is remembered.
const MOST_MESSAGES: usize = 4096;

/// No group is larger, since a responder count has 21 bits.
const MOST_RANKS: u32 = 1 << 21;

/// A group, and a Collective ID.
pub(super) type CollectiveKey = (GroupKey, u32);

/// A group, a sender and a receiver of Write MSG.
pub(super) type MessageFlowKey = (GroupKey, GlobalId, GlobalId);

/// All that has been seen of the collectives that are not yet summed up.
#[derive(Default)]
pub(super) struct Observer {
    pub nodes: Nodes,
    pub open: HashMap<CollectiveKey, OpenCollective>,
    /// The keys of `open`, oldest first.
    pub order: VecDeque<CollectiveKey>,
    pub channels: HashMap<MessageFlowKey, MessageFlow>,
    /// The shortest time from a request to its answer: the scale on which a delay is judged.
    pub round_trip_ns: Option<u64>,
    /// Each with when it was first seen. Every group that recovers sends the same one.
    pub announcements: BTreeMap<Announcement, u64>,
}

/// All that has been seen of one collective.
#[derive(Default)]
pub(super) struct OpenCollective {
    pub group: u32,
    pub kind: Option<Kind>,
    pub params: Option<CollectiveParams>,
    pub start_ns: Option<u64>,
    pub polls: u64,
    /// Whether a host algorithm runs it. Some members then send only after they have received.
    pub has_followers: bool,
    pub nodes: BTreeMap<GlobalId, Activity>,
    pub exchanges: BTreeMap<ExchangeKey, Exchange>,
    /// The packets of its messages, by sender and receiver.
    pub messages: BTreeMap<(GlobalId, GlobalId), SparseSet>,
    /// When each rank said that it had entered a skewed collective.
    pub announced: BTreeMap<u32, u64>,
    /// When each rank said that its program had the result of one.
    pub collected: BTreeMap<u32, u64>,
    pub abort: Option<ObservedAbort>,
}

/// What one component did in one collective.
#[derive(Clone, Copy, Default)]
pub(super) struct Activity {
    pub entered_ns: Option<u64>,
    /// The last data that reached it before it entered.
    pub prompted_ns: Option<u64>,
    /// The last news of the first phase, and of any later one.
    pub heard_ns: [Option<u64>; 2],
    /// When it first heard of an abort.
    pub told_ns: Option<u64>,
    pub retries: u64,
    /// The most members' data in one of its requests.
    pub contributors: u32,
}

/// Requests that differ only in their segment.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ExchangeKey {
    pub requester: GlobalId,
    pub responder: GlobalId,
    /// A control message's kind, or `None` for data.
    pub control: Option<u8>,
    flow: u8,
    phase: u16,
    /// An addressed request's origin and target.
    route: Option<(u32, u32)>,
}

#[derive(Default)]
pub(super) struct Exchange {
    pub asked: SparseSet,
    pub answered: SparseSet,
    first_asked_ns: Option<u64>,
    /// The furthest hop at which an answer has been seen.
    answer_hop: usize,
}

#[derive(Default)]
pub(super) struct ObservedAbort {
    pub all: bool,
    pub cause: Cause,
    pub missing: SparseSet,
    /// Who sent or was sent it.
    pub reached: BTreeSet<GlobalId>,
}

/// Write MSG packets from one member to another, which are numbered across collectives.
#[derive(Default)]
pub(super) struct MessageFlow {
    /// The first packet that has not been acknowledged.
    pub expected: Option<u32>,
    /// Each recent message's collective and phase, by its id.
    messages: BTreeMap<u32, (u32, u16)>,
    /// When the first packet was sent, until it is acknowledged.
    first_sent_ns: Option<u64>,
}

/// A set that is cheap whether its numbers are dense or scattered.
#[derive(Default)]
pub(super) struct SparseSet(BTreeMap<u32, u64>);

impl Observer {
    pub fn observe(&mut self, now_ns: u64, index: LinkIndex, packet: Packet<'_>) -> Result<()> {
        let hop = self.nodes.hop(packet.src(), packet.dst(), index);
        match packet.class() {
            Class::Collective => self.collective(now_ns, hop, &Collective::parse(packet)?),
            Class::Ack => self.acknowledgment(now_ns, hop, &Ack::parse(packet)?),
            Class::WriteMsg => self.message(now_ns, hop, &WriteMsg::parse(packet)?),
            Class::Encap => {
                let inner = Packet::new(Encap::parse(packet)?.inner)?;
                if inner.class() == Class::Collective {
                    self.collective(now_ns, hop, &Collective::parse(inner)?);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn open(&mut self, key: CollectiveKey) -> &mut OpenCollective {
        self.open.entry(key).or_insert_with(|| {
            self.order.push_back(key);
            OpenCollective { group: key.0.0.into(), ..OpenCollective::default() }
        })
    }

    fn collective(&mut self, now_ns: u64, hop: usize, packet: &Collective<'_>) {
        let head = &packet.head;
        let recovered = Some(head)
            .filter(|head| !head.response)
            .and_then(|head| self.nodes.note_context(head.group as u16, head.epoch, head.header.src, head.reqctxid));
        if let Some(group) = recovered {
            // What was asked of the old tree is owed no answer.
            self.open.iter_mut().filter(|(key, _)| key.0 == group).for_each(|(_, open)| open.exchanges.clear());
        }
        if let Some(announcement) = Announcement::of(packet) {
            self.announcements.entry(announcement).or_insert(now_ns);
            return;
        }
        let Some(group) = self.nodes.current(head.group as u16, head.epoch) else { return };
        let key = (group, head.collective);
        self.learn_roles(key.0, packet);
        let open = self.open(key);
        open.group = head.group;
        open.params = open.params.or_else(|| CollectiveParams::of(packet));
        open.kind =
            open.kind.or(open.params.map(|params| params.kind)).or(Some(head.kind).filter(|kind| !kind.is_control()));
        if head.poll {
            open.polls += u64::from(hop == 0 && !head.response);
        } else if head.response {
            let answer_ns = open.answer(now_ns, hop, ExchangeKey::of(head), head.segment);
            self.note_round_trip(answer_ns);
        } else {
            open.request(now_ns, hop, packet);
        }
    }

    /// Only an accelerator is sent a fan-in, and only members and accelerators send one.
    fn learn_roles(&mut self, group: GroupKey, packet: &Collective<'_>) {
        let Head { header, response, flow, poll, responders, .. } = packet.head;
        let group = self.nodes.groups.entry(group).or_default();
        *group.seen.entry(header.src).or_default() |= flow != Flow::Notice;
        *group.seen.entry(header.dst).or_default() |= flow == Flow::FanIn;
        if flow == Flow::FanIn {
            let (child, parent) = if response { (header.dst, header.src) } else { (header.src, header.dst) };
            // An encapsulated request is addressed to the group, and only its response names the accelerator.
            if response || !group.parents.contains_key(&child) {
                group.parents.insert(child, parent);
            }
            self.nodes.accelerators.insert(parent);
            // In a later phase, a member that brings an earlier result speaks for many too.
            if !response && responders > 1 && packet.head.phase == 0 {
                self.nodes.accelerators.insert(header.src);
            }
            group.size = group.size.max(if poll { 0 } else { responders });
        }
        // Towards an accelerator, a member speaks only for itself.
        if !response && !poll && !group.ranks.contains_key(&header.src) {
            let rank = match flow {
                Flow::Addressed => packet.head.route.map(|route| route.origin),
                Flow::Notice if packet.head.kind == Kind::Probe && self.nodes.accelerators.contains(&header.dst) => {
                    ranks(packet).next()
                }
                _ => None,
            };
            group.ranks.extend(rank.map(|rank| (header.src, rank)));
        }
    }

    fn acknowledgment(&mut self, now_ns: u64, hop: usize, ack: &Ack) {
        let (Some(next), header) = (ack.next, ack.header) else { return };
        if let Some(Acked { group, epoch, collective, segment, kind, flow, phase, .. }) = Acked::from_next(&next) {
            let open =
                self.nodes.current(group as u16, epoch).and_then(|group| self.open.get_mut(&(group, collective)));
            if let Some(open) = open.filter(|_| ack.reason != reason::RESP_NOT_READY_0) {
                let key = ExchangeKey::of(&Head { header, response: true, kind, flow, phase, ..Head::default() });
                let exchange = open.exchanges.entry(key).or_default();
                exchange.answer_hop = exchange.answer_hop.max(hop);
                exchange.answered.insert(segment);
            }
        } else if let Some(receipt) = Receipt::parse(next) {
            self.receipt(now_ns, ((receipt.reqctxid as u16, receipt.epoch), header.dst, header.src), receipt.expected);
        }
    }

    fn receipt(&mut self, now_ns: u64, key: MessageFlowKey, expected: u32) {
        let Some(channel) = self.channels.get_mut(&key) else { return };
        if channel.expected.is_none_or(|known| expected.wrapping_sub(known).cast_signed() > 0) {
            channel.expected = Some(expected);
        }
        let answer_ns = channel.first_sent_ns.take().map(|sent_ns| now_ns.saturating_sub(sent_ns));
        self.note_round_trip(answer_ns);
    }

    fn note_round_trip(&mut self, ns: Option<u64>) {
        self.round_trip_ns = self.round_trip_ns.into_iter().chain(ns).min();
    }

    fn message(&mut self, now_ns: u64, hop: usize, message: &WriteMsg<'_>) {
        let Some(label) = message.rcvtag.and_then(Label::parse) else { return };
        let (group, src, dst) = ((message.reqctxid as u16, label.epoch), message.header.src, message.header.dst);
        self.nodes.note_context(group.0, group.1, src, message.reqctxid);
        let envelope = message.next.and_then(|next| Envelope::parse(label.word, next));
        let fresh = || MessageFlow { first_sent_ns: Some(now_ns), ..MessageFlow::default() };
        let messages = match label.role {
            Role::Report | Role::Gap => return self.receipt(now_ns, (group, dst, src), label.sequence),
            Role::Get => {
                // A member asks for the rest of a long message once it has posted the receive.
                let asked =
                    self.channels.get(&(group, dst, src)).and_then(|channel| channel.messages.get(&message.msgid));
                let open =
                    asked.filter(|_| hop == 0).and_then(|&(collective, _)| self.open.get_mut(&(group, collective)));
                return open.into_iter().for_each(|open| open.enter(now_ns, src));
            }
            _ => &mut self.channels.entry((group, src, dst)).or_insert_with(fresh).messages,
        };
        if let Some(Envelope { scope: Scope::Run { collective, phase }, .. }) = envelope {
            messages.insert(message.msgid, (collective as u32, phase));
            if messages.len() > MOST_MESSAGES {
                messages.pop_first();
            }
        }
        let known = if label.role == Role::Poll { messages.values().next_back() } else { messages.get(&message.msgid) };
        let Some(&(collective, phase)) = known else { return };
        if label.role == Role::Poll {
            let open = self.open.get_mut(&(group, collective));
            return open.into_iter().for_each(|open| open.polls += u64::from(hop == 0));
        }
        self.nodes.groups.entry(group).or_default().seen.extend([(src, true), (dst, true)]);
        let open = self.open((group, collective));
        open.kind = open.kind.or_else(|| kind_of(envelope?.signature));
        open.has_followers = true;
        if hop == 0 {
            open.enter(now_ns, src);
            let new = open.messages.entry((src, dst)).or_default().insert(label.sequence);
            open.nodes.entry(src).or_default().retries += u64::from(!new);
        }
        open.hear(now_ns, dst, phase);
    }
}

impl OpenCollective {
    fn request(&mut self, now_ns: u64, hop: usize, packet: &Collective<'_>) {
        let head = &packet.head;
        if head.flow == Flow::Notice {
            self.control(now_ns, packet);
        }
        if hop > 0 {
            return;
        }
        let exchange = self.exchanges.entry(ExchangeKey::of(head)).or_default();
        exchange.first_asked_ns.get_or_insert(now_ns);
        let new = exchange.asked.insert(head.segment);
        if head.flow == Flow::Notice {
            // A control message is its own poll, and one from a subtree is sent again as more ranks join it.
            self.polls +=
                u64::from(head.kind == Kind::Ping || (!new && !matches!(head.kind, Kind::Probe | Kind::Done)));
        } else {
            self.enter(now_ns, head.header.src);
            let activity = self.nodes.entry(head.header.src).or_default();
            activity.retries += u64::from(!new);
            activity.contributors = activity.contributors.max(head.responders);
        }
    }

    fn control(&mut self, now_ns: u64, packet: &Collective<'_>) {
        let Head { kind, header, .. } = packet.head;
        match (kind, packet.cause()) {
            (Kind::Probe, _) => {
                self.start_ns.get_or_insert(now_ns);
                ranks(packet).for_each(|rank| _ = self.announced.entry(rank).or_insert(now_ns));
            }
            (Kind::Done, _) if packet.head.phase == COLLECTED => {
                ranks(packet).for_each(|rank| _ = self.collected.entry(rank).or_insert(now_ns));
            }
            (Kind::Abort | Kind::AllAbort, Some(cause)) => {
                let fresh = || ObservedAbort { all: kind == Kind::AllAbort, cause, ..Default::default() };
                let abort = self.abort.get_or_insert_with(fresh);
                // A death ends the whole group, whatever else was asked for before.
                if cause.code == CauseCode::Unreachable && abort.cause.code != CauseCode::Unreachable {
                    abort.cause = cause;
                }
                ranks(packet).for_each(|rank| _ = abort.missing.insert(rank));
                abort.reached.extend([header.src, header.dst]);
                self.nodes.entry(header.dst).or_default().told_ns.get_or_insert(now_ns);
            }
            _ => {}
        }
    }

    /// Files a response. If it is the first of its exchange, gives how long it took.
    fn answer(&mut self, now_ns: u64, hop: usize, key: ExchangeKey, segment: u32) -> Option<u64> {
        let exchange = self.exchanges.entry(key).or_default();
        let further = hop > exchange.answer_hop;
        exchange.answer_hop = exchange.answer_hop.max(hop);
        let news = hop == exchange.answer_hop && (exchange.answered.insert(segment) || further);
        let took_ns = exchange.first_asked_ns.take().map(|asked_ns| now_ns.saturating_sub(asked_ns));
        if news && key.control.is_none() {
            self.hear(now_ns, key.requester, key.phase);
        }
        took_ns
    }

    fn enter(&mut self, now_ns: u64, node: GlobalId) {
        self.start_ns.get_or_insert(now_ns);
        self.nodes.entry(node).or_default().entered_ns.get_or_insert(now_ns);
    }

    fn hear(&mut self, now_ns: u64, node: GlobalId, phase: u16) {
        self.start_ns.get_or_insert(now_ns);
        let activity = self.nodes.entry(node).or_default();
        activity.heard_ns[usize::from(phase > 0)] = Some(now_ns);
        if activity.entered_ns.is_none() && self.has_followers {
            activity.prompted_ns = Some(now_ns);
        }
    }
}

impl ExchangeKey {
    fn of(head: &Head) -> Self {
        let (src, dst) = (head.header.src, head.header.dst);
        let (requester, responder) = if head.response { (dst, src) } else { (src, dst) };
        let route = head.route.filter(|_| head.flow == Flow::Addressed).map(|route| (route.origin, route.target));
        let control = (head.flow == Flow::Notice).then_some(head.kind.code());
        Self { requester, responder, control, flow: head.flow.code(), phase: head.phase, route }
    }
}

impl SparseSet {
    /// Says whether the number is new.
    fn insert(&mut self, number: u32) -> bool {
        let (word, bit) = (self.0.entry(number / 64).or_default(), 1 << (number % 64));
        let new = *word & bit == 0;
        *word |= bit;
        new
    }

    /// How many of these `other` lacks.
    pub fn beyond(&self, other: &Self) -> u64 {
        self.0.iter().map(|(at, word)| u64::from((word & !other.0.get(at).unwrap_or(&0)).count_ones())).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().flat_map(|(at, word)| (at * 64..=at * 64 + 63).filter(move |n| word >> (n % 64) & 1 == 1))
    }
}

/// The ranks in a control message's bitmap.
fn ranks<'a>(packet: &Collective<'a>) -> impl Iterator<Item = u32> + use<'a> {
    // A control message's `segment` counts whole bitmaps, where a poll's counts bits.
    let first = Head { segment: packet.head.segment.saturating_mul(POLL_SPAN), ..packet.head };
    Segments::named(&first, packet.payload).filter(|&rank| rank < MOST_RANKS)
}

/// A message has no descriptor, but its signature has the kind as one of its digits.
fn kind_of(signature: u32) -> Option<Kind> {
    let agrees = |kind: &Kind| {
        CollectiveParams::differing_field(CollectiveParams::new(*kind, 0).signature(), signature) != Field::Kind
    };
    Kind::ALL.iter().copied().filter(|kind| !kind.is_control()).find(agrees)
}
