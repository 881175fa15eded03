//! What happened in a capture, collective by collective, worked out from its packets alone.
//!
//! [`Explainer::add`] files each packet under its collective. A collective is summed up when thousands of newer ones
//! have begun, or at the end, so a long capture costs little more than its summaries.

mod nodes;
mod observe;
mod summary;

use std::collections::{BTreeMap, HashMap, VecDeque};

use genz_capture::Frame;
use genz_wire::Error;
use genz_wire::collective::{Algorithm, DataType, Kind, Op, Skew};
use serde::Serialize;

use self::nodes::Nodes;
use self::observe::{Channel, ChannelKey, Key, Open};

/// The version of [`Explanation`]'s JSON. Adding a field does not change it.
const VERSION: u32 = 1;

/// Collectives that keep each member's times, for drawing.
const DRAWN: usize = 64;

/// A capture, explained. Times count from its first packet.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Explanation {
    /// The version of this layout.
    pub version: u32,
    /// Gen-Z packets, each counted on every link where it was seen.
    pub packets: u64,
    /// Those with a bad CRC or layout.
    pub damaged: u64,
    /// From the first packet to the last.
    pub duration_ns: u64,
    /// In the order in which they began.
    pub collectives: Vec<Account>,
    /// Who came last, most often first.
    pub stragglers: Vec<Straggler>,
    /// Busiest first.
    pub links: Vec<LinkLoad>,
    /// Each group's fan-in, where the links' names place its nodes.
    pub trees: Vec<Tree>,
    /// What this capture cannot show.
    pub caveats: Vec<String>,
}

/// One collective.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Account {
    /// The Collective Group ID. Host algorithms show only its low 16 bits.
    pub group: u32,
    /// Tells the group from earlier ones with that id.
    pub epoch: u16,
    /// The Collective ID.
    pub collective: u32,
    /// Unknown if only its abort was seen.
    pub kind: Option<Kind>,
    /// The type of its elements.
    #[serde(rename = "type")]
    pub data_type: Option<DataType>,
    /// A reduction's operator.
    pub op: Option<Op>,
    /// Elements for each rank.
    pub count: Option<u32>,
    /// What moved the data. A host algorithm names itself only when it is skewed or kept waiting.
    pub algorithm: Option<Algorithm>,
    /// What it does about late members.
    pub skew: Option<Skew>,
    /// The size of its group: the responder count, or the members seen if they are more.
    pub members: u32,
    /// Its first packet.
    pub start_ns: u64,
    /// From there until the last member had its last answer.
    pub duration_ns: u64,
    /// The member that came last, unless all came together.
    pub last: Option<Lateness>,
    /// Requests seen more than once.
    pub retries: u64,
    /// Questions to a late or silent peer.
    pub polls: u64,
    /// How it ended.
    pub outcome: Outcome,
    /// Its abort or failure in words, even one that came too late to stop it.
    pub abort: Option<String>,
    /// If it did not complete, the members that were never seen to enter.
    pub absent: Vec<Member>,
    /// Requests that got no final answer.
    pub unanswered: Vec<Unanswered>,
    /// Each member's times, for the first collectives only.
    #[serde(skip)]
    pub stays: Vec<Stay>,
}

/// How a collective ended, as far as the capture shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// Every request for data was answered.
    #[default]
    Completed,
    /// A member sent an Abort or All-Abort.
    Aborted,
    /// By a timeout, a mismatch or a dead node.
    Failed,
    /// The capture ends with requests unanswered.
    Unfinished,
}

/// A member, or on a link between switches, all the members behind an accelerator.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Member {
    /// Its global component id.
    pub id: u32,
    /// Its name in the capture's link names, or else its id in words.
    pub node: String,
    /// Its place in the group.
    pub rank: Option<u32>,
}

/// Who came last.
#[derive(Clone, Debug, Serialize)]
pub struct Lateness {
    /// Who.
    #[serde(flatten)]
    pub member: Member,
    /// How long after the first member it entered, or after it had all that it waited for.
    pub by_ns: u64,
}

/// A member that came last at least once.
#[derive(Clone, Debug, Serialize)]
pub struct Straggler {
    /// Who.
    #[serde(flatten)]
    pub member: Member,
    /// In how many collectives.
    pub times: u64,
    /// Its lateness in those, added up.
    pub total_ns: u64,
}

/// Requests from one node that another never answered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Unanswered {
    /// The requester.
    pub from: String,
    /// The responder.
    pub to: String,
    /// How many.
    pub requests: u64,
}

/// One member's time in one collective.
#[derive(Clone, Debug)]
pub struct Stay {
    /// Who.
    pub member: Member,
    /// Its first packet.
    pub entered_ns: u64,
    /// The end of the first phase, if it took part and another followed.
    pub partial_ns: Option<u64>,
    /// Its last answer.
    pub done_ns: u64,
    /// Its requests that were seen again.
    pub retries: u64,
}

/// The traffic on one direction of a link, or on an interface whose directions are not recorded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct LinkLoad {
    /// The name of the link or interface.
    pub link: String,
    /// The sending end.
    pub from: Option<String>,
    /// The receiving end.
    pub to: Option<String>,
    /// Packets seen.
    pub packets: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// The way that a group's fan-in takes.
#[derive(Clone, Debug, Serialize)]
pub struct Tree {
    /// The low 16 bits of the Collective Group ID.
    pub group: u16,
    /// Pairs of child and parent. An accelerator inside a switch has the switch's name.
    pub edges: Vec<(String, String)>,
}

/// Reads frames in the order of their capture.
#[derive(Default)]
pub struct Explainer {
    explanation: Explanation,
    nodes: Nodes,
    first_ns: Option<u64>,
    open: HashMap<Key, Open>,
    /// The keys of `open`, oldest first.
    order: VecDeque<Key>,
    channels: HashMap<ChannelKey, Channel>,
    /// The shortest time from a request to its answer: the scale on which a delay is judged.
    round_trip_ns: Option<u64>,
    truncated: u64,
    from_hardware: u64,
    ranks_assumed: bool,
    entries_hidden: bool,
    members_hidden: bool,
}

impl Explainer {
    /// Takes the next frame.
    pub fn add(&mut self, frame: &Frame<'_>) {
        for found in frame.packets().filter(|_| !frame.echo) {
            let now_ns = frame.time_ns.map_or(0, |ns| ns.saturating_sub(*self.first_ns.get_or_insert(ns)));
            self.explanation.packets += 1;
            self.explanation.duration_ns = self.explanation.duration_ns.max(now_ns);
            let place = self.nodes.count(frame, found.bytes.len());
            match found.packet.and_then(|packet| packet.check_ecrc().map(|()| packet)) {
                Ok(_) if frame.hardware => self.from_hardware += 1,
                Ok(packet) => self.explanation.damaged += u64::from(self.observe(now_ns, place, packet).is_err()),
                Err(Error::Truncated { .. }) if frame.cut > 0 => self.truncated += 1,
                Err(_) => self.explanation.damaged += 1,
            }
        }
    }

    /// Sums up what is still open.
    pub fn finish(mut self) -> Explanation {
        while !self.order.is_empty() {
            self.close_oldest();
        }
        let caveats = self.caveats();
        let stragglers = stragglers(&self.explanation.collectives);
        Explanation {
            version: VERSION,
            stragglers,
            trees: self.nodes.trees(),
            links: self.nodes.loads(),
            caveats,
            ..self.explanation
        }
    }

    fn caveats(&self) -> Vec<String> {
        let Self { truncated, from_hardware, .. } = *self;
        let accounts = &self.explanation.collectives;
        let caveats = [
            (
                self.nodes.is_one_link() && !accounts.is_empty(),
                "This capture shows one link, so it has only the members and requests that crossed it. It cannot show \
                 who was late elsewhere (that is just a long wait for an answer), nor other links' retries and loads."
                    .into(),
            ),
            (
                self.members_hidden && !self.nodes.is_one_link(),
                "It lacks the links of some members, so the last to come is only the last of those that it shows.".into(),
            ),
            (self.first_ns.is_none() && !accounts.is_empty(), "It has no times, so nobody is seen to be late.".into()),
            (
                truncated > 0,
                format!("The snap length cut {truncated} frames short, and what they lost is not counted; use `tcpdump -s 0`."),
            ),
            (
                from_hardware > 0,
                format!("{from_hardware} packets are from Gen-Z hardware, whose collective bodies are not this project's; see --project-layout."),
            ),
            (
                self.ranks_assumed,
                "Most packets carry no rank, so a group's ranks are taken to follow its component ids, as they do unless \
                 placed otherwise."
                    .into(),
            ),
            (
                self.entries_hidden,
                "In a host algorithm a member is seen to enter when it first sends. So a late one is missed if it only receives, or if no \
                 one sends before it."
                    .into(),
            ),
            (
                accounts.iter().any(|account| account.retries > 0),
                "Retries include copies that a link made, and leave out requests lost before any capture point.".into(),
            ),
        ];
        caveats.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
    }
}

fn stragglers(accounts: &[Account]) -> Vec<Straggler> {
    let mut by_id = BTreeMap::new();
    for Lateness { member, by_ns } in accounts.iter().filter_map(|account| account.last.as_ref()) {
        let straggler =
            by_id.entry(member.id).or_insert_with(|| Straggler { member: member.clone(), times: 0, total_ns: 0 });
        straggler.times += 1;
        straggler.total_ns = straggler.total_ns.saturating_add(*by_ns);
        // A node may have another rank in each of its groups.
        straggler.member.rank = straggler.member.rank.filter(|_| straggler.member.rank == member.rank);
    }
    let mut stragglers: Vec<_> = by_id.into_values().collect();
    stragglers.sort_by_key(|straggler| std::cmp::Reverse((straggler.times, straggler.total_ns)));
    stragglers
}

impl std::fmt::Display for Member {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.rank {
            Some(rank) => write!(f, "rank {rank} ({})", self.node),
            None => f.write_str(&self.node),
        }
    }
}

impl Outcome {
    /// As in the JSON.
    pub fn name(self) -> &'static str {
        ["completed", "aborted", "failed", "unfinished"][self as usize]
    }
}
