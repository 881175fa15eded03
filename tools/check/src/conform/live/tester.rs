//! The tester's side of the link: who it plays, how it sends and waits, and how a test's end is recorded.
//!
//! It uses the plan's JSON and the packet codec, and none of the state machines that it may be testing.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fmt::Display;
use std::time::Duration;

use genz_lab::Scenario;
use genz_wire::collective::{Cause, CauseCode, Flow, Head, Kind};
use genz_wire::{Header, frame};

use super::Feature;
use super::forgery::spoil_ecrc;
use super::member::Program;
use super::outcome::{Stop, TestResult, judge, needs};
use super::pdu::{Key, Pdu, Sighting};
use super::port::TestPort;
use crate::conform::plan::{ExportedGroup, ExportedVertex, Plans};
use crate::conform::{Report, Rule};

/// The frames on the link: when each crossed, whether it came from the node, and its bytes.
pub type Recording = Vec<(Duration, bool, Vec<u8>)>;

/// A node that floods the link must not fill the tester's memory.
const MOST_KEPT: usize = 1 << 16;
const MOST_RECORDED_BYTES: usize = 64 << 20;

/// How long a process may take to start, and the longest wait on a wall clock for one of the node's timers.
const PATIENCE: Duration = Duration::from_secs(5);

/// What is known of the node besides its plan.
pub struct Options<'a> {
    /// Its name. It has joined the first group that has it.
    pub node: &'a str,
    /// The longest wait for any one packet.
    pub timeout: Duration,
    /// What a member's program posts.
    pub scenario: Option<&'a Scenario>,
    /// What it does beyond the basic level. `None` leaves that to be found out.
    pub offers: Option<BTreeSet<Feature>>,
}

pub struct Tester<'a> {
    pub plans: &'a Plans,
    pub plan: &'a ExportedGroup,
    pub node: &'a ExportedVertex,
    /// The node's children in order, then its parent if it has one.
    pub neighbours: Vec<Neighbour<'a>>,
    pub children: usize,
    /// For a member: what it posts, and how far it has come.
    pub program: Option<Program>,
    pub report: Report,
    /// Whether control messages are answered at once, as a live neighbour would. A test may take that over.
    pub answers_control: fn(&Pdu) -> bool,
    /// Whether the node is to be started afresh before the next test.
    pub is_spoiled: bool,
    /// Whether the tester starts the node, and so sees all that it sends.
    pub starts_node: bool,
    /// When this life of the node was first heard.
    pub heard_at: Option<Duration>,
    pub(super) rule: Rule,
    pub(super) inbox: VecDeque<Pdu>,
    /// The node's packets that are not collective.
    pub(super) others: VecDeque<Sighting>,
    /// The requests and polls that were sent to it.
    pub(super) asked: HashMap<(usize, Key, bool), Pdu>,
    /// How many responses each request may yet get: one for each time that it was sent, or named in a poll.
    pub(super) owed: HashMap<(usize, Key), u32>,
    pub(super) oddity: Option<Oddity>,
    pub(super) frames: usize,
    options: &'a Options<'a>,
    pub(super) port: &'a mut dyn TestPort,
    offered: BTreeMap<Feature, bool>,
    is_deaf_to_pings: bool,
    pings: u32,
    recording: (Recording, usize),
    /// The link's own failure, which ends the run.
    pub(super) broken: Option<String>,
}

pub struct Neighbour<'a> {
    pub vertex: &'a ExportedVertex,
    /// The members on its side of the link, lowest first.
    pub ranks: Vec<u32>,
}

/// What is odd about the packets that the running test has sent last.
#[derive(Clone, Copy, PartialEq)]
pub enum Oddity {
    /// This field is wrong, so the node must ignore them.
    Forged(&'static str),
    /// Only their tags or reserved bits are odd, and the node may repeat those.
    Harmless,
}

impl<'a> Tester<'a> {
    pub fn new(
        port: &'a mut dyn TestPort,
        plans: &'a Plans,
        plan: &'a ExportedGroup,
        node: &'a ExportedVertex,
        program: Option<Program>,
        options: &'a Options<'a>,
    ) -> Result<Self, String> {
        let side = |name: &String, below: bool| {
            let vertex = plan.find(name)?;
            let subtree = plan.subtree(if below { vertex } else { node });
            let ranks = (0..).zip(&plan.members).filter(|(_, member)| subtree.contains(&*member.node) == below);
            Some(Neighbour { vertex, ranks: ranks.map(|(rank, _)| rank).collect() })
        };
        let children = node.children.iter().map(|child| side(child, true));
        let neighbours = Vec::from_iter(children.chain(node.parent.iter().map(|parent| side(parent, false))).flatten());
        let is_alone = if program.is_some() { node.parent.is_none() } else { node.children.is_empty() };
        if plan.accelerators.is_empty()
            || is_alone
            || neighbours[..node.children.len()].iter().any(|it| it.ranks.is_empty())
        {
            return Err("a live test needs a group that has accelerators".into());
        } else if plan.members.len() > 2048 {
            return Err("a live test takes a group of at most 2,048 members, whose bitmap is one packet".into());
        }
        let role = if program.is_some() { "member" } else { "accelerator" };
        Ok(Self {
            plans,
            plan,
            node,
            neighbours,
            children: node.children.len(),
            program,
            report: Report::new(format!("the {role} {}", node.node)),
            answers_control: |_| true,
            is_spoiled: true,
            starts_node: true,
            heard_at: None,
            rule: Rule::P1,
            inbox: VecDeque::new(),
            others: VecDeque::new(),
            asked: HashMap::new(),
            owed: HashMap::new(),
            oddity: None,
            frames: 0,
            options,
            port,
            offered: BTreeMap::new(),
            is_deaf_to_pings: false,
            pings: 0,
            recording: Default::default(),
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

    /// How many members are on a neighbour's side of its link.
    pub fn members(&self, peer: usize) -> u32 {
        self.neighbours[peer].ranks.len() as u32
    }

    pub fn size(&self) -> u32 {
        self.plan.members.len() as u32
    }

    pub fn now(&self) -> Duration {
        self.port.now()
    }

    pub fn poll_time(&self) -> Duration {
        Duration::from_nanos(self.plan.poll_ns)
    }

    /// Runs one test, and records its end under its rule. Gives whether it passed.
    pub fn run(&mut self, rule: Rule, feature: Option<Feature>, test: impl FnOnce(&mut Self) -> TestResult) -> bool {
        let is_listed = |feature| Some(self.options.offers.as_ref()?.contains(&feature));
        let is_usual = |feature: Feature| (feature.is_usual() && self.program.is_none()).then_some(true);
        let known = feature.and_then(|it| is_listed(it).or(is_usual(it)).or(self.offered.get(&it).copied()));
        let not_offered = format!("the node does not offer `{}`", feature.map_or("", Feature::name));
        // A test may run another inside it.
        let outer = (std::mem::replace(&mut self.rule, rule), std::mem::replace(&mut self.answers_control, |_| true));
        let outcome = match known {
            _ if self.broken.is_some() => return false,
            Some(false) => Err(Stop::NotChecked(not_offered.clone())),
            _ => test(self),
        };
        (self.rule, self.answers_control) = outer;
        self.oddity = None;
        if self.heard_at.is_none() && matches!(outcome, Err(Stop::Broken(..) | Stop::Unseen(_))) {
            let (name, address) = (&self.node.node, self.node.address());
            let advice = "check the interface, and that the node has been started afresh with this plan";
            let why = self.port.ending().unwrap_or(advice.into());
            self.broken.get_or_insert(format!("nothing came from {name} (component {address}); {why}"));
        }
        match outcome {
            Ok(()) => self.report.record(rule, Ok(())),
            Err(Stop::NotChecked(ref why)) => self.report.skip(rule, why),
            Err(Stop::Unseen(_)) if known.is_none() => {
                self.offered.extend(feature.map(|feature| (feature, false)));
                self.report.skip(rule, &not_offered);
                self.is_spoiled |= self.starts_node;
            }
            Err(Stop::Broken(_, ref why) | Stop::Unseen(ref why)) => {
                let blamed = if let Err(Stop::Broken(Some(other), _)) = outcome { other } else { rule };
                let ending = self.port.ending().map(|ending| format!("; {ending}")).unwrap_or_default();
                self.report.fail(blamed, format_args!("{why}{ending}"));
                self.is_spoiled = true;
            }
        }
        if matches!(outcome, Ok(()) | Err(Stop::Broken(..))) {
            self.offered.extend(feature.map(|feature| (feature, true)));
        }
        outcome.is_ok()
    }

    /// Starts the node afresh, and says whether the tester can.
    pub fn restart(&mut self) -> bool {
        let started = self.port.restart().inspect_err(|error| _ = self.broken.get_or_insert(error.to_string()));
        self.starts_node = started.unwrap_or(false);
        if self.starts_node {
            (self.inbox, self.others, self.asked, self.owed, self.heard_at) = Default::default();
        }
        self.is_spoiled &= !self.starts_node && self.frames > 0;
        self.starts_node
    }

    pub fn finish(self) -> Result<(Report, Recording), String> {
        self.broken.map_or(Ok((self.report, self.recording.0)), Err)
    }

    pub fn send(&mut self, pdu: &Pdu) {
        self.note_sent(pdu);
        self.send_frame(&self.encode(pdu, |_| {}));
    }

    /// Sends PDUs several to a frame, each frame beginning with a packet whose ecrc is wrong.
    pub fn send_behind_damage(&mut self, pdus: &[Pdu], per_frame: usize) {
        let mut damaged = self.encode(&pdus[0], |head| head.group ^= 1);
        spoil_ecrc(&mut damaged);
        for some in pdus.chunks(per_frame) {
            some.iter().for_each(|pdu| self.note_sent(pdu));
            let packets = some.iter().flat_map(|pdu| self.encode(pdu, |_| {}));
            self.send_frame(&Vec::from_iter(damaged.iter().copied().chain(packets)));
        }
    }

    /// Notes that the node has been sent this, in some form that it should take.
    pub fn note_sent(&mut self, pdu: &Pdu) {
        if !pdu.head.response {
            self.asked.insert((pdu.peer, pdu.key(), pdu.head.poll), pdu.clone());
            let keys = if pdu.head.poll { pdu.named().collect() } else { vec![pdu.key()] };
            keys.into_iter().for_each(|key| *self.owed.entry((pdu.peer, key)).or_default() += 1);
        }
        self.program.iter_mut().for_each(|program| program.note_sent(pdu));
    }

    /// Addresses a PDU from its peer to the node, lets `alter` spoil that, and encodes it.
    pub fn encode(&self, pdu: &Pdu, alter: impl FnOnce(&mut Head)) -> Vec<u8> {
        let mut head = self.addressed(pdu.head, self.neighbours[pdu.peer].vertex, self.node);
        alter(&mut head);
        pdu.encode(&head)
    }

    /// Sends packets in one frame, padded as real Ethernet pads it.
    pub fn send_frame(&mut self, packets: &[u8]) {
        let mut bytes = [&frame::header(self.node.mac, self.node.switch_mac), packets].concat();
        bytes.resize(bytes.len().max(60), 0);
        if let Err(error) = self.port.send(&bytes) {
            self.broken.get_or_insert(error.to_string());
        }
        self.record(false, &bytes);
    }

    /// Refuses a test of frames that hold this many packets, if the node gets none.
    pub fn needs_frames_of(&self, packets: u32) -> TestResult {
        needs(!self.port.is_virtual(), "in lockstep, packets come without frames")?;
        needs(self.plans.packets_per_frame.is_none_or(|most| most >= packets), "the plan limits the packets in a frame")
    }

    /// Refuses a test that would wait too long for one of the plan's timers. Gives the time, and some slack.
    pub fn needs_timer(&self, name: &str, ns: Option<u64>) -> TestResult<(Duration, Duration)> {
        let time = Duration::from_nanos(ns.unwrap_or(0));
        let why = format!("it would take {time:?} to see `{name}` run out; give `genz plan` a --timeout of 2s");
        needs(ns.is_some() && (time < PATIENCE || self.port.is_virtual()), &why)?;
        Ok((
            time,
            self.poll_time() * 4 + if self.port.is_virtual() { Duration::ZERO } else { Duration::from_millis(300) },
        ))
    }

    /// For a packet. A wait for a poll must outlast the node's own timer.
    pub fn longest_wait(&self) -> Duration {
        self.options.timeout + self.poll_time() * 2
    }

    /// Listens until `holds`, and says whether it came to. `None` is the longest wait for a packet.
    pub fn until(&mut self, longest: Option<Duration>, mut holds: impl FnMut(&mut Self) -> bool) -> bool {
        let starting = if self.heard_at.is_none() && self.starts_node { PATIENCE } else { Duration::ZERO };
        let end = self.now() + longest.unwrap_or(self.longest_wait() + starting);
        while !holds(self) {
            if self.now() >= end || self.broken.is_some() || self.heard_at.is_none() && self.port.ending().is_some() {
                return false;
            }
            let step = if self.port.is_virtual() { end } else { end.min(self.now() + Duration::from_millis(100)) };
            match self.port.receive(step) {
                Ok(frame) => frame.iter().for_each(|frame| self.take_frame(frame)),
                Err(error) => self.broken = Some(error.to_string()),
            }
            self.inbox.drain(..self.inbox.len().saturating_sub(MOST_KEPT));
            self.others.drain(..self.others.len().saturating_sub(MOST_KEPT));
        }
        true
    }

    /// Takes the first PDU that fits, waiting for it if need be.
    pub fn find(&mut self, longest: Option<Duration>, fits: impl Fn(&Pdu) -> bool) -> Option<Pdu> {
        let (mut found, mut looked) = (None, 0);
        self.until(longest, |tester| {
            let from = std::mem::replace(&mut looked, tester.inbox.len().min(MOST_KEPT - 256));
            found = tester.inbox.range(from..).position(&fits).and_then(|at| tester.inbox.remove(from + at));
            found.is_some()
        });
        found
    }

    /// The same, where none is a failure. `what` names it.
    pub fn expect(&mut self, what: impl Display, fits: impl Fn(&Pdu) -> bool) -> TestResult<Pdu> {
        self.find(None, fits).ok_or_else(|| Stop::from(format!("{what} did not come (after frame {})", self.frames)))
    }

    /// The response to a request that has been sent.
    pub fn answer(&mut self, request: &Pdu) -> TestResult<Pdu> {
        self.expect(format_args!("the response to {}'s {request}", self.name(request.peer)), |pdu| pdu.answers(request))
    }

    pub fn ask(&mut self, request: &Pdu) -> TestResult<Pdu> {
        self.send(request);
        self.answer(request)
    }

    /// The node's request that should equal `due`.
    pub fn request(&mut self, due: &Pdu) -> TestResult<Pdu> {
        self.expect(format_args!("the {due} to {}", self.name(due.peer)), |pdu| pdu.is_copy(due))
    }

    /// The same, as the first sign of a feature. The node has had its chance once it has settled.
    pub fn sign(&mut self, what: impl Display, fits: impl Fn(&Pdu) -> bool) -> TestResult<Pdu> {
        self.settle();
        self.find(Some(self.poll_time()), fits).ok_or_else(|| Stop::Unseen(format!("{what} did not come")))
    }

    /// Fails if anything that fits has come once the node has settled.
    pub fn forbid(&mut self, why: &str, fits: impl Fn(&Pdu) -> bool) -> TestResult {
        self.settle();
        self.take_all(fits).first().map_or(Ok(()), |pdu| Err(pdu.seen.blame(pdu, why).into()))
    }

    /// Takes every PDU that has come and fits.
    pub fn take_all(&mut self, fits: impl Fn(&Pdu) -> bool) -> Vec<Pdu> {
        let (taken, left): (Vec<_>, Vec<_>) = self.inbox.drain(..).partition(fits);
        self.inbox = left.into();
        taken
    }

    pub fn pause(&mut self, time: Duration) {
        self.until(Some(time), |_| false);
    }

    /// A ping from the first neighbour that no earlier response can be taken for.
    pub fn ping(&mut self) -> Pdu {
        self.pings += 1;
        let mut ping = Pdu::new(0, Kind::Ping, Flow::Notice, self.plan.first_collective as u32);
        ping.head.phase = 4 + (self.pings % 4000) as u16;
        ping
    }

    /// Waits until the node has sent whatever it was going to. A ping's answer may overtake that, and a second's may not.
    pub fn settle(&mut self) {
        for _ in 0..2 {
            let ping = self.ping();
            self.send(&ping);
            let longest = self.is_deaf_to_pings.then(|| self.poll_time().max(Duration::from_millis(10)));
            self.is_deaf_to_pings = self.find(longest, |pdu| pdu.replies_to(&ping)).is_none();
        }
    }

    /// Whether no test of a rule has failed, so that others may rest on it.
    pub fn rests_on(&self, rule: Rule) -> TestResult {
        needs(!self.report.is_broken(rule), &format!("it rests on {rule}, which is broken"))
    }

    /// P12: times the node's polls for a request.
    pub fn check_pace(&mut self, request: &Pdu) -> TestResult {
        const PAUSES: u32 = 8;
        self.rests_on(Rule::P10)?;
        // The clock starts before the first poll can have been sent, so delays on the way only lengthen the pauses.
        let began = self.now();
        self.settle();
        self.take_all(Pdu::is_poll);
        let polls = (0..=PAUSES).map(|_| self.expect("a further poll", |pdu| pdu.asks_about(request)));
        let poll = polls.collect::<TestResult<Vec<_>>>()?.swap_remove(0);
        let (pause, least) = ((self.now() - began) / PAUSES, self.poll_time());
        let why = format!("polls come every {pause:?}, expected at most one in the plan's {least:?}");
        if pause >= least * 3 / 4 { Ok(()) } else { Err(poll.seen.blame(&poll, why).into()) }
    }

    /// A cause that concerns a member.
    pub fn cause(&self, code: CauseCode, rank: u32) -> Cause {
        Cause { code, rank, node: self.plan.members[rank as usize].address(), ..Cause::default() }
    }

    /// Compares every field, and blames the rule that each belongs to, or else `rule`. The test goes on.
    pub fn judge(&mut self, rule: Rule, found: &Pdu, due: &Pdu) -> bool {
        judge(&mut self.report, rule, found, due)
    }

    pub(super) fn addressed(&self, head: Head, from: &ExportedVertex, to: &ExportedVertex) -> Head {
        let tag = (head.segment.wrapping_add(head.collective << 6) & 0xfff) as u16;
        let (reqctxid, rspctxid) = if head.response { (to.context, from.context) } else { (from.context, to.context) };
        let header = Header { akey: self.plan.akey, tag, ..Header::new(from.address(), to.address()) };
        Head { header, reqctxid, rspctxid, group: self.plan.id, epoch: self.plan.epoch, ..head }
    }

    pub(super) fn record(&mut self, is_nodes: bool, frame: &[u8]) {
        self.frames += 1;
        self.recording.1 += frame.len();
        if self.recording.1 <= MOST_RECORDED_BYTES {
            self.recording.0.push((self.port.now(), is_nodes, frame.into()));
        }
    }
}
