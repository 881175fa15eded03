//! This project's own nodes against the live checks, in virtual time: whole, and with faults planted around them.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use genz_accelerator::{Accelerator, Control, Defect};
use genz_collective::{CollectiveParams, GroupPlan};
use genz_endpoint::{Command, Config, Endpoint, Post};
use genz_fabric::topology::Topology;
use genz_fabric::{Node, Time};
use genz_lab::Scenario;
use genz_lab::scenario::Workload;
use genz_wire::collective::{Collective, Flow, Head, Kind};
use genz_wire::{MAX_PACKET, Packet, frame};
use serde_json::{Value, json};

use super::*;
use crate::conform::Rule;

/// Changes the head of a collective packet on its way into or out of the node. False drops the packet.
type Fault = fn(&mut Head, bool) -> bool;

struct SimulatedPort<N> {
    node: N,
    now: Time,
    sent: VecDeque<Vec<u8>>,
    fault: Fault,
}

impl<N: Node> SimulatedPort<N> {
    fn new(mut node: N, controls: impl IntoIterator<Item = N::Control>, fault: Fault) -> Self {
        controls.into_iter().for_each(|control| node.handle_control(Time::ZERO, control));
        let mut port = Self { node, now: Time::ZERO, sent: VecDeque::new(), fault };
        port.drain();
        port
    }

    fn drain(&mut self) {
        let mut space = [0; MAX_PACKET];
        while let Some(length) = self.node.poll_transmit(self.now, &mut space) {
            let packet = self.spoil(&space[..length], false);
            self.sent.extend(packet.map(|packet| [&frame::header([2; 6], [4; 6])[..], &packet].concat()));
        }
        while self.node.poll_event().is_some() {}
    }

    fn spoil(&self, bytes: &[u8], inward: bool) -> Option<Vec<u8>> {
        let read = Packet::new(bytes).and_then(|packet| packet.check_ecrc().and_then(|()| Collective::parse(packet)));
        let Ok(mut read) = read else { return Some(bytes.to_vec()) };
        let mut space = [0; MAX_PACKET];
        (self.fault)(&mut read.head, inward).then(|| {
            let length = read.head.encode(read.descriptor().as_ref(), read.cause().as_ref(), read.payload, &mut space);
            space[..length].to_vec()
        })
    }
}

impl<N: Node> TestPort for SimulatedPort<N> {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        for packet in frame::packets(bytes).unwrap().unwrap() {
            if let Some(packet) = self.spoil(packet.unwrap().bytes(), true) {
                self.node.handle_packet(self.now, &packet);
            }
        }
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
}

const SHAPE: &str = "tree:3x3";

fn group() -> GroupPlan {
    let scenario = Scenario::new(SHAPE).with(Workload::new(Kind::AllReduce));
    let mut plans = genz_runtime::CheckedScenario::new(&scenario).unwrap().plans().unwrap();
    let plan = Arc::into_inner(plans.remove(0).1).unwrap();
    let mut plan = GroupPlan { window: 8, first_collective: u64::from(u32::MAX), ..plan };
    // The tester plays the part of a link that loses packets.
    plan.timers.is_lossless = false;
    plan
}

fn exported(plan: &GroupPlan) -> Plans {
    let name = |vertex: u32| plan.name(vertex);
    let vertices: Vec<Value> = (plan.vertices())
        .map(|(number, vertex)| {
            json!({
                "node": name(number), "sid": vertex.address.sid(), "cid": vertex.address.cid(), "context": vertex.context,
                "mac": "020202020202", "switch_mac": "040404040404", "parent": vertex.parent.map(name),
                "children": vertex.children.iter().map(|&child| name(child)).collect::<Value>(),
            })
        })
        .collect();
    let (members, accelerators) = vertices.split_at(plan.members.len());
    let group = json!({
        "id": plan.id, "epoch": plan.epoch, "akey": plan.akey, "window": plan.window, "lanes": plan.lanes,
        "first_collective": plan.first_collective, "poll_ns": plan.timers.poll.as_ns(),
        "members": members, "accelerators": accelerators,
    });
    Plans::parse(&json!({ "version": 1, "groups": [group] }).to_string()).unwrap()
}

fn accelerator(node: &str, defect: Option<Defect>, fault: Fault) -> Result<Report, Error> {
    let plan = Arc::new(group());
    let (plans, vertex) = (exported(&plan), plan.vertices().find(|v| plan.name(v.0) == node).unwrap().0);
    let mut port = SimulatedPort::new(Accelerator::with_defect(defect), [Control::Join { plan, vertex }], fault);
    check(&mut port, &plans, node, Duration::from_millis(1))
}

/// `change` makes the member's plan differ from the one that the tester has.
fn member(change: fn(&mut GroupPlan), fault: Fault) -> Report {
    let mut plan = group();
    let (plans, id) = (exported(&plan), plan.id);
    change(&mut plan);
    let params = CollectiveParams::new(Kind::AllReduce, 1000);
    let post = |token| Command::Post(Box::new(Post::new(id, token, params, vec![1; 4000].into())));
    let commands = [Command::Join { plan: Arc::new(plan), rank: 1 }, post(0), post(1), post(2)];
    let endpoint = Endpoint::new(Arc::new(Topology::parse(SHAPE).unwrap()), Config::default());
    check(&mut SimulatedPort::new(endpoint, commands, fault), &plans, "e1", Duration::from_millis(1)).unwrap()
}

#[test]
fn our_nodes_keep_every_rule() {
    let reports = ["a0", "a1"].map(|node| accelerator(node, None, |_, _| true).unwrap());
    for report in reports.iter().chain([&member(|_| {}, |_, _| true)]) {
        assert!(report.to_string().ends_with("broken: 0, not checked: 0\n"), "{report}");
    }
}

#[test]
fn each_broken_accelerator_is_caught_by_its_rule() {
    let planted = |defect| accelerator("a0", Some(defect), |_, _| true).unwrap().broken();
    assert_eq!(planted(Defect::NoDuplicateCheck), [Rule::P5]);
    assert_eq!(planted(Defect::FloatsOnArrival), [Rule::P6]);

    let dropping = |fault: Fault| accelerator("a1", None, fault).unwrap().broken();
    assert_eq!(dropping(|head, _| head.route.is_none()), [Rule::S5]);
    assert_eq!(dropping(|head, inward| inward || head.kind != Kind::Ping), [Rule::P17]);
    assert_eq!(dropping(|head, inward| !inward || head.kind != Kind::Abort || head.phase != 0), [Rule::P13]);
    assert_eq!(dropping(|head, _| head.segment < 8), [Rule::P7]);
    assert_eq!(dropping(|head, _| head.kind != Kind::Broadcast || head.flow != Flow::FanIn), [Rule::P4]);
    let wrong_tag: Fault = |head, inward| {
        head.header.tag ^= u16::from(!inward);
        true
    };
    assert_eq!(dropping(wrong_tag), [Rule::S1]);
}

#[test]
fn each_broken_member_is_caught_by_its_rule() {
    assert_eq!(member(|plan| plan.window = 9, |_, _| true).broken(), [Rule::P3]);
    assert_eq!(member(|plan| plan.lanes += 1, |_, _| true).broken(), [Rule::P3]);
    assert_eq!(member(|plan| plan.first_collective += 7, |_, _| true).broken(), [Rule::P2]);
    let any_key: Fault = |head, _| {
        head.header.akey = 0;
        true
    };
    assert_eq!(member(|_| {}, any_key).broken(), [Rule::P1]);
    let no_count: Fault = |head, _| {
        head.responders *= u32::from(head.response);
        true
    };
    assert_eq!(member(|_| {}, no_count).broken(), [Rule::S2]);
}

#[test]
fn a_silent_link_is_an_error_and_not_a_report() {
    assert!(
        matches!(accelerator("a0", None, |_, _| false), Err(Error::Link(why)) if why.starts_with("nothing came from a0"))
    );
}
