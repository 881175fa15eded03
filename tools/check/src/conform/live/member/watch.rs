//! How far a member has come in its program, and whether each request that it sends is the one that is due.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use genz_collective::CollectiveParams;
use genz_lab::Scenario;
use genz_wire::Packet;
use genz_wire::collective::{CauseCode, Collective, Flow, Kind, Skew};

use super::program::{MOST_BYTES, Post, posts, usual_scenario};
use super::stream::{Exchange, Stream};
use crate::conform::live::TestPort;
use crate::conform::live::outcome::judge;
use crate::conform::live::pdu::{Key, Pdu};
use crate::conform::plan::ExportedGroup;
use crate::conform::{Report, Rule};

/// A member's program, and one life of it.
pub struct Program {
    pub posts: Vec<Post>,
    /// Whether `posts` are from a scenario. Otherwise they are learnt as they come.
    pub is_known: bool,
    pub asks_for_abort: bool,
    /// How many of them a first pass has shown the member able to finish.
    pub reach: usize,
    pub rank: u32,
    pub life: Life,
    first: u32,
    lanes: usize,
    shape: [u32; 3],
}

#[derive(Default)]
pub struct Life {
    /// Every request that is or will be due, of the streams that may have begun.
    pub due: BTreeMap<Key, Exchange>,
    /// Those that have come, as they came.
    pub seen: BTreeMap<Key, Pdu>,
    pub unanswered: BTreeSet<Key>,
    /// How often each may be sent again, because a reply to a poll has named it.
    lost: BTreeMap<Key, u32>,
    /// The posts that are over for the member.
    pub over: BTreeSet<usize>,
    /// The posts of which it has sent anything.
    pub entered: BTreeSet<usize>,
    /// The phases whose requests are in `due`.
    begun: BTreeSet<(u32, u16)>,
    /// The rule of a test that has sent it something to ignore. If it then runs ahead, it has taken that.
    pub bait: Option<Rule>,
    /// Whether a test has given it cause to ask for an abort.
    pub may_abort: bool,
}

impl Life {
    /// The rule to blame when the member runs ahead of `rule`. The bait explains nothing if it does so anyway.
    fn culprit(&self, rule: Rule, report: &Report) -> Rule {
        self.bait.filter(|_| !report.is_broken(rule)).unwrap_or(rule)
    }
}

impl Program {
    /// A member in virtual time gets its program through the port.
    pub fn new(
        plan: &ExportedGroup,
        rank: u32,
        scenario: Option<&Scenario>,
        port: &mut dyn TestPort,
    ) -> Result<Self, String> {
        let usual =
            (scenario.is_none() && port.is_virtual()).then(|| usual_scenario(plan, rank, &port.offered_kinds()));
        let scenario = scenario.or(usual.as_ref());
        let (posts, asks_for_abort) =
            scenario.map(|it| posts(it, plan, rank, port.is_virtual())).transpose()?.unwrap_or_default();
        let numbered = (0..).zip(&posts).map(|(index, post)| {
            let sizes = genz_endpoint::Sizes::of(&post.params, post.counts.as_deref(), rank, plan.members.len() as u32);
            ((plan.first_collective as u32).wrapping_add(index), post.clone(), sizes.map_or(0, |sizes| sizes.output))
        });
        port.load(plan.id, &Vec::from_iter(numbered))?;
        Ok(Self {
            posts,
            is_known: scenario.is_some(),
            asks_for_abort: asks_for_abort && !port.is_virtual(),
            reach: usize::MAX,
            rank,
            life: Life::default(),
            first: plan.first_collective as u32,
            lanes: plan.lanes as usize,
            shape: [rank, plan.members.len() as u32, plan.window],
        })
    }

    /// The first post that is not over.
    pub fn current(&self) -> usize {
        (0..).zip(&self.life.over).take_while(|(index, over)| index == *over).count()
    }

    pub fn number(&self, index: usize) -> u32 {
        self.first.wrapping_add(index as u32)
    }

    /// Whether it has all these posts, and each is plain.
    pub fn are_plain(&self, indices: Range<usize>) -> bool {
        self.posts.get(indices).is_some_and(|posts| posts.iter().all(Post::is_plain))
    }

    /// A post as one stream with every member in it.
    pub fn stream(&self, index: usize) -> Stream {
        Stream::new(&self.posts[index], self.number(index), self.shape)
    }

    /// Makes a stream's requests due, unless they are.
    pub fn begin(&mut self, stream: &Stream) {
        if self.life.begun.insert((stream.collective, stream.phase)) {
            for exchange in stream.outbound() {
                self.life.unanswered.insert(exchange.request.key());
                self.life.due.insert(exchange.request.key(), exchange);
            }
        }
    }

    /// The unanswered requests of one phase that have come, in order.
    pub fn waiting(&self, collective: u32, phase: u16) -> impl Iterator<Item = &Exchange> {
        let life = &self.life;
        self.unanswered(collective, phase).filter(|key| life.seen.contains_key(key)).map(|key| &life.due[key])
    }

    pub fn unanswered(&self, collective: u32, phase: u16) -> impl Iterator<Item = &Key> {
        self.life.unanswered.range((collective, phase, 0, None, 0, 0)..(collective, phase + 1, 0, None, 0, 0))
    }

    /// Whether the member has been told that a request was lost, and has not sent it again.
    pub fn is_owed_again(&self, key: &Key) -> bool {
        self.life.lost.get(key).is_some_and(|&times| times > 0)
    }

    /// Notes what the tester has told the member.
    pub fn note_sent(&mut self, pdu: &Pdu) {
        match (pdu.head.response && pdu.reason.is_none(), pdu.head.poll) {
            (true, true) => pdu.named().for_each(|key| *self.life.lost.entry(key).or_default() += 1),
            (true, false) => _ = self.life.unanswered.remove(&pdu.key()),
            _ if pdu.is_request() && matches!(pdu.head.kind, Kind::Abort | Kind::AllAbort) => {
                self.life.over.insert(pdu.head.collective.wrapping_sub(self.first) as usize);
            }
            _ => {}
        }
    }

    /// Judges a packet of the member's. Gives whether it is a request with data, which is then in `seen`.
    pub fn observe(&mut self, pdu: &Pdu, report: &mut Report) -> bool {
        let index = pdu.head.collective.wrapping_sub(self.first) as usize;
        let too_soon = self.life.culprit(if self.owes_a_closing_fan_in() { Rule::P4 } else { Rule::P3 }, report);
        let mut fail = |rule, why: &str| report.fail(rule, pdu.seen.blame(pdu, why));
        if pdu.head.response || pdu.head.flow == Flow::Notice && pdu.head.kind != Kind::Probe {
            let is_invited = self.life.may_abort || self.asks_for_abort || !self.is_known;
            match pdu.cause.filter(|_| pdu.is_request() && pdu.head.kind != Kind::Ping).map(|cause| cause.code) {
                Some(CauseCode::Mismatch) if !self.life.may_abort => fail(Rule::P15, "no descriptor has differed"),
                Some(CauseCode::Requested) if !is_invited => fail(Rule::P13, "the scenario has no abort"),
                _ => {}
            }
            return false;
        }
        // P2: every earlier collective has come, has been ended, or has begun while the tester was not listening.
        let next = self.life.entered.last().map_or(0, |last| last + 1).max(self.current());
        if index > next
            && (self.lanes == 1 || index > next + self.lanes)
            && (next..index).any(|it| !self.life.over.contains(&it))
        {
            fail(Rule::P2, &format!("`collective` is {}, expected {}", pdu.head.collective, self.number(next)));
            return true;
        }
        self.life.entered.insert(index);
        if index >= self.current() + self.lanes && pdu.head.flow != Flow::Notice {
            let (open, lanes) = (self.number(self.current()), self.lanes);
            fail(too_soon, &format!("collective {open} is not over, and the plan's `lanes` is {lanes}"));
        }
        self.learn(index, pdu);
        let Some(post) = self.posts.get(index).filter(|_| pdu.head.flow != Flow::Notice) else { return false };
        let is_skewed = post.params.skew != Skew::Wait;
        if !is_skewed && !self.life.begun.contains(&(pdu.head.collective, 0)) {
            let stream = self.stream(index);
            self.begin(&if post.is_by_reference() { stream.references() } else { stream });
        }
        let stranger = if pdu.head.poll { pdu.named().find(|key| !self.life.due.contains_key(key)) } else { None };
        if let Some(key) = stranger {
            fail(Rule::P10, &format!("its bitmap names segment {}, which the member has no cause to send", key.5));
        } else if !pdu.head.poll && !self.life.due.contains_key(&pdu.key()) {
            match self.life.begun.contains(&(pdu.head.collective, pdu.head.phase)) {
                false if is_skewed => fail(Rule::P18, "the member is not in a phase of that number"),
                false if pdu.head.phase == 1 && self.posts[index].is_by_reference() => {
                    fail(Rule::P21, "its blocks have not moved")
                }
                _ => fail(Rule::S7, "its collective has no such flow, phase, target or segment"),
            }
        } else if !pdu.head.poll {
            self.take_request(pdu, report);
        }
        !pdu.head.poll
    }

    fn owes_a_closing_fan_in(&self) -> bool {
        let (index, fan_in) = (self.current(), Flow::FanIn.code());
        let is_owed = |key: &Key| key.2 == fan_in && !self.life.seen.contains_key(key);
        self.unanswered(self.number(index), 0).any(is_owed) && self.stream(index).has_closing_fan_in()
    }

    /// Without a scenario, a descriptor is all that says what was posted.
    fn learn(&mut self, index: usize, pdu: &Pdu) {
        if self.is_known || index != self.posts.len() {
            return;
        }
        let bytes = pdu.encode(&pdu.head);
        let params = Packet::new(&bytes).and_then(Collective::parse).ok().and_then(|read| CollectiveParams::of(&read));
        let is_playable = |params: &CollectiveParams| {
            let bytes = u64::from(params.count) * params.data_type.size() as u64 * u64::from(self.shape[1]);
            params.counts == 0
                && bytes <= MOST_BYTES * 16
                && genz_endpoint::Sizes::of(params, None, 0, self.shape[1]).is_ok()
        };
        let post = |params| Post { params, counts: None, ch: None, input: None, output: None };
        self.posts.extend(params.filter(is_playable).map(post));
    }

    fn take_request(&mut self, pdu: &Pdu, report: &mut Report) {
        let (key, window) = (pdu.key(), self.shape[2]);
        let Exchange { request, is_known, .. } = &self.life.due[&key];
        let mut due = request.clone();
        let earlier = self.life.seen.get(&key);
        if !is_known && due.payload.len() == pdu.payload.len() {
            due.payload.clone_from(&earlier.unwrap_or(pdu).payload);
        }
        if !self.is_known {
            due.head.ch = pdu.head.ch;
        }
        // The rules give a count only to a fan-in's requests.
        if pdu.head.flow != Flow::FanIn {
            due.head.responders = pdu.head.responders.min(1);
        }
        let blame = |why: String| Err(pdu.seen.blame(pdu, why));
        if let Some(earlier) = earlier {
            let allowed = self.life.lost.entry(key).or_default();
            let outcome = match pdu.differences(earlier).first() {
                _ if *allowed == 0 => {
                    blame("it was sent again, though no reply to a poll said that it was lost".into())
                }
                Some(difference) => blame(format!("it was sent again with a change: {difference}")),
                None => Ok(()),
            };
            *allowed = allowed.saturating_sub(1);
            return outcome.unwrap_or_else(|why| report.fail(Rule::P10, why));
        }
        judge(report, if pdu.head.phase > 0 && due.head.op.is_some() { Rule::P19 } else { Rule::S7 }, pdu, &due);
        let mut open = self.unanswered(key.0, key.1);
        let oldest = self.unanswered(key.0, key.1).find(|other| other.2 == key.2).map_or(key.5, |other| other.5);
        if pdu.head.flow != Flow::Addressed && key.5 >= oldest + window {
            report.record(
                self.life.culprit(Rule::P3, report),
                blame(format!("segment {oldest} is unanswered, and the plan's `window` is {window}")),
            );
        } else if pdu.head.flow == Flow::FanIn && key.5 == 0 && open.any(|other| other.2 != key.2) {
            report.record(
                self.life.culprit(Rule::P4, report),
                blame("the member's own requests are not all answered".into()),
            );
        }
        drop(open);
        *self.life.lost.entry(key).or_default() = 0;
        self.life.seen.insert(key, pdu.clone());
    }
}
