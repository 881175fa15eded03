//! This project's own nodes against the live tests, in virtual time. The command line's tests plant bugs in others.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use genz_accelerator::{Accelerator, Control, Defect};
use genz_collective::GroupPlan;
use genz_endpoint::{Command, Config, Endpoint, Event};
use genz_fabric::{Node, Time};
use genz_lab::Scenario;
use genz_runtime::cosim::Completion;
use genz_runtime::{CheckedScenario, plan};
use genz_wire::memory::Write;
use genz_wire::{MAX_PACKET, Packet, frame};

use super::*;
use crate::conform::Rule;

/// Gives the node what it needs next, and notes its results.
type Host<N> = fn(&mut SimulatedPort<N>);

struct SimulatedPort<N> {
    make: Box<dyn Fn(Time) -> N>,
    host: Host<N>,
    node: N,
    now: Time,
    sent: VecDeque<Vec<u8>>,
    program: (u32, Vec<(u32, Post, usize)>),
    posted: usize,
    results: BTreeMap<u32, Completion>,
    can_restart: bool,
}

impl<N: Node> SimulatedPort<N> {
    fn new(make: impl Fn(Time) -> N + 'static, host: Host<N>) -> Self {
        let (node, (now, sent, program, posted, results)) = (make(Time::ZERO), Default::default());
        Self { make: Box::new(make), host, node, now, sent, program, posted, results, can_restart: true }
    }

    fn drain(&mut self) {
        let mut space = [0; MAX_PACKET];
        (self.host)(self);
        while let Some(length) = self.node.poll_transmit(self.now, &mut space) {
            self.sent.push_back([&frame::header([2; 6], [4; 6])[..], &space[..length]].concat());
            (self.host)(self);
        }
    }
}

impl<N: Node> TestPort for SimulatedPort<N> {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        frame::packets(bytes)
            .unwrap()
            .unwrap()
            .flatten()
            .for_each(|packet| self.node.handle_packet(self.now, packet.bytes()));
        self.drain();
        Ok(())
    }

    fn receive(&mut self, until: Duration) -> io::Result<Option<Vec<u8>>> {
        let until = Time::from_ps(until.as_nanos() as u64 * 1000);
        while self.sent.is_empty() && self.now < until {
            self.now = self.node.poll_deadline().map_or(until, |deadline| deadline.clamp(self.now, until));
            self.node.handle_timeout(self.now);
            self.drain();
        }
        Ok(self.sent.pop_front())
    }

    fn now(&self) -> Duration {
        Duration::from_nanos(self.now.as_ns())
    }

    fn restart(&mut self) -> io::Result<bool> {
        if self.can_restart || self.posted == 0 && self.now == Time::ZERO {
            (self.node, self.posted, self.results) = ((self.make)(self.now), 0, BTreeMap::new());
            self.sent.clear();
            self.drain();
            self.sent.retain(|_| self.can_restart);
        }
        Ok(self.can_restart)
    }

    fn is_virtual(&self) -> bool {
        true
    }

    fn load(&mut self, group: u32, posts: &[(u32, Post, usize)]) -> Result<(), String> {
        self.program = (group, posts.into());
        Ok(())
    }

    fn completion(&self, collective: u32) -> Option<&Completion> {
        self.results.get(&collective)
    }
}

fn post_in_turn(port: &mut SimulatedPort<Endpoint>) {
    while let Some(event) = port.node.poll_event() {
        if let Event::Completed(ended) = event {
            let (outcome, mut done) = (ended.result.unwrap_or_default(), Completion::default());
            (done.responders, done.ch, done.output) =
                (outcome.responders, outcome.call_handler, ended.output.into_vec());
            port.results.insert(ended.token as u32, done);
        }
    }
    if let Some((number, post, _)) = port.program.1.get(port.posted).filter(|_| port.results.len() == port.posted) {
        let input = post.input.as_deref().unwrap().to_vec().into();
        let mut posted = genz_endpoint::Post::new(port.program.0, (*number).into(), post.params, input);
        (posted.counts, posted.ch, port.posted) = (post.counts.clone(), post.ch == Some(true), port.posted + 1);
        port.node.handle_control(port.now, Command::Post(Box::new(posted)));
        post_in_turn(port);
    }
}

fn scenario(settings: &str, workloads: &[&str]) -> Scenario {
    let common = "topology = 'tree:3x3'\nwindow = 16\nscramble = 7\nretry = '100us'\ntimeout = '1s'\ncount = 200\n";
    let tables = Vec::from_iter(workloads.iter().map(|fields| format!("{{ {fields} }}"))).join(", ");
    Scenario::from_toml(&format!("{common}workload = [{tables}]\n{settings}")).unwrap()
}

/// Tests one of our nodes with every feature required. `change` makes its plan differ from the tester's.
fn test(
    scenario: &Scenario,
    node: &str,
    defect: Option<Defect>,
    change: fn(&mut GroupPlan),
    can_restart: bool,
) -> Report {
    test_with_host(scenario, node, defect, change, can_restart, post_in_turn)
}

fn test_with_host(
    scenario: &Scenario,
    node: &str,
    defect: Option<Defect>,
    change: fn(&mut GroupPlan),
    can_restart: bool,
    members_host: Host<Endpoint>,
) -> Report {
    let checked = CheckedScenario::new(scenario).unwrap();
    let mut group = Arc::into_inner(checked.plans().unwrap().remove(0).1).unwrap();
    let exported = plan::document(None, None, vec![plan::group(&checked.topology, Some("all"), &group)]);
    // The tester plays the part of a link that loses packets.
    group.timers.is_lossless = false;
    change(&mut group);
    let (plan, topology) = (Arc::new(group), Arc::clone(&checked.topology));
    let vertex = plan.vertices().find(|vertex| plan.name(vertex.0) == node).unwrap().0;
    let offers = Some(Feature::ALL.iter().copied().collect());
    let options = Options { node, timeout: Duration::from_millis(20), scenario: Some(scenario), offers };
    let run = |port: &mut dyn TestPort| check(port, &Plans::parse(&exported.to_string()).unwrap(), &options).unwrap().0;
    fn joined<N: Node>(mut node: N, now: Time, join: N::Control) -> N {
        node.handle_control(now, join);
        node
    }
    if vertex < plan.size() {
        let join = move |now| {
            let endpoint = Endpoint::new(Arc::clone(&topology), Config::default());
            joined(endpoint, now, Command::Join { plan: Arc::clone(&plan), rank: vertex })
        };
        return run(&mut SimulatedPort { can_restart, ..SimulatedPort::new(join, members_host) });
    }
    let join =
        move |now| joined(Accelerator::with_defect(defect), now, Control::Join { plan: Arc::clone(&plan), vertex });
    run(&mut SimulatedPort {
        can_restart,
        ..SimulatedPort::new(join, |port| while port.node.poll_event().is_some() {})
    })
}

#[track_caller]
fn assert_keeps(report: &Report, unchecked: &[Rule]) {
    let is_unchecked = |rule: &Rule| report.finding(*rule).is_some_and(|found| found.passed == 0);
    assert!(report.broken().is_empty(), "{report}");
    assert_eq!(Vec::from_iter(Rule::ALL.iter().copied().filter(is_unchecked)), unchecked, "{report}");
}

const ENCAPSULATED: &str = "[[group]]\nname = 'all'\nencapsulate = true\nfirst-collective = 4294967294";

#[test]
fn our_accelerators_keep_every_rule() {
    let scenario =
        scenario(ENCAPSULATED, &["collective = 'all-reduce', count = 2000", "collective = 'reduce', skew = 'quorum'"]);
    for can_restart in [true, false] {
        assert_keeps(&test(&scenario, "a0", None, |_| {}, can_restart), &[Rule::W12, Rule::P12, Rule::P22]);
        assert_keeps(&test(&scenario, "a1", None, |_| {}, can_restart), &[Rule::W12, Rule::P20]);
    }
}

#[test]
fn our_members_keep_every_rule_in_every_collective() {
    let kinds = ["broadcast", "scatter", "gather", "all-gather", "all-to-all"];
    let moved = kinds.iter().flat_map(|kind| {
        ["inline", "read", "write", "ldm"].map(|how| format!("collective = '{kind}', transfer = '{how}'"))
    });
    let others = [
        "collective = 'all-reduce', count = 2000, ch = true",
        "collective = 'barrier'",
        "collective = 'reduce', op = 'minloc'",
        "collective = 'broadcast', root = 1, count = 2000",
        "collective = 'reduce-scatter', counts = '3,0,90,1,1,1,1,1,200'",
        "collective = 'all-map-reduce', filter = 'gt:0', type = 'i16'",
        "collective = 'all-reduce', algorithm = 'nvls', count = 1000",
        "collective = 'reduce-scatter', skew = 'two-phase', count = 9",
        "collective = 'all-reduce', skew = 'quorum'",
        "collective = 'gather', skew = 'solo'",
    ];
    let workloads =
        Vec::from_iter(others.map(String::from).into_iter().chain(moved).chain(["collective = 'barrier'".into()]));
    let scenario = scenario(ENCAPSULATED, &Vec::from_iter(workloads.iter().map(String::as_str)));
    for node in ["e0", "e1", "e8"] {
        assert_keeps(&test(&scenario, node, None, |_| {}, true), &[Rule::W12]);
    }
}

#[test]
fn endless_writes_of_no_bytes_to_any_address_end_in_a_verdict() {
    fn with_empty_writes(port: &mut SimulatedPort<Endpoint>) {
        post_in_turn(port);
        let Some((header, packet)) = port.sent.back().map(|last| last.split_at(frame::HEADER_LEN)) else { return };
        let Ok(write) = Packet::new(packet).and_then(Write::parse) else { return };
        let mut space = [0; MAX_PACKET];
        let length = Write { addr: write.addr ^ 1 << 40, payload: &[], next: None, ..write }.encode(&mut space);
        let empty = [header, &space[..length]].concat();
        port.sent.insert(port.sent.len() - 1, empty);
    }
    let scenario = scenario("", &["collective = 'broadcast', transfer = 'write'", "collective = 'barrier'"]);
    let report = test_with_host(&scenario, "e0", None, |_| {}, true, with_empty_writes);
    assert!(report.is_broken(Rule::P21) && report.to_string().contains("was never asked for"), "{report}");
}

#[test]
fn what_one_life_cannot_show_is_not_checked() {
    let scenario = scenario("", &["collective = 'all-reduce', count = 2000"; 2]);
    let report = test(&scenario, "e1", None, |_| {}, false);
    assert!(report.broken().is_empty() && report.finding(Rule::P3).unwrap().passed == 0, "{report}");
    assert!([Rule::P1, Rule::P10, Rule::P13].iter().all(|&rule| report.finding(rule).unwrap().passed > 0), "{report}");
}

#[test]
fn a_planted_fault_breaks_its_rule_alone() {
    let scenario = scenario("outstanding = 2", &["collective = 'all-reduce', count = 2000"; 3]);
    let broken = |node, defect, change| test(&scenario, node, defect, change, true).broken();
    assert_eq!(broken("a0", Some(Defect::NoDuplicateCheck), |_| {}), [Rule::P5]);
    assert_eq!(broken("e1", None, |plan| plan.window += 1), [Rule::P3]);
    assert_eq!(broken("e1", None, |plan| plan.first_collective += 7), [Rule::P2]);
}
