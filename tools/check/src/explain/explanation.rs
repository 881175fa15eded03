//! What `genz explain` finds, as its JSON has it.

use genz_lab::report::Recovery;
use genz_wire::collective::{Algorithm, DataType, Kind, Op, Skew};
use serde::Serialize;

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
    pub collectives: Vec<CollectiveSummary>,
    /// Who came last, most often first.
    pub stragglers: Vec<StragglerTotal>,
    /// The failures that collectives went on through, oldest first.
    pub recoveries: Vec<Recovery>,
    /// Busiest first.
    pub links: Vec<LinkLoad>,
    /// Each group's fan-in, where the links' names place its nodes.
    pub trees: Vec<FanInTree>,
    /// What this capture cannot show.
    pub caveats: Vec<String>,
    /// Whether it had too many collectives to keep each member's times in them all.
    #[serde(skip)]
    pub lacks_member_times: bool,
}

/// One collective.
#[derive(Clone, Debug, Default, Serialize)]
pub struct CollectiveSummary {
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
    pub last: Option<LastArrival>,
    /// Requests seen more than once.
    pub retries: u64,
    /// Questions to a late or silent peer.
    pub polls: u64,
    /// How it ended.
    pub outcome: Outcome,
    /// Its abort or failure in words, even one that came too late to stop it.
    pub abort: Option<String>,
    /// If it did not complete, the members that were never seen to enter.
    pub absent: Vec<Participant>,
    /// Requests that got no final answer.
    pub unanswered: Vec<Unanswered>,
    /// Each member's times, for the first collectives only.
    #[serde(skip)]
    pub member_times: Vec<MemberTimes>,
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
pub struct Participant {
    /// Its global component id.
    pub id: u32,
    /// Its name in the capture's link names, or else its id in words.
    pub node: String,
    /// Its place in the group.
    pub rank: Option<u32>,
}

/// Who came last.
#[derive(Clone, Debug, Serialize)]
pub struct LastArrival {
    /// Who.
    #[serde(flatten)]
    pub member: Participant,
    /// How long after the first member it entered, or after it had all that it waited for.
    pub by_ns: u64,
}

/// A member that came last at least once.
#[derive(Clone, Debug, Serialize)]
pub struct StragglerTotal {
    /// Who.
    #[serde(flatten)]
    pub member: Participant,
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
pub struct MemberTimes {
    /// Who.
    pub member: Participant,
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
pub struct FanInTree {
    /// The low 16 bits of the Collective Group ID.
    pub group: u16,
    /// Pairs of child and parent. An accelerator inside a switch has the switch's name.
    pub edges: Vec<(String, String)>,
}

impl std::fmt::Display for Participant {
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
