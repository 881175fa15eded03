//! The driver with real processes and links, and a node that does little but send and count.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use genz_fabric::driver::{Config, Driver, Error, Event, Faults};
use genz_fabric::topology::{Spec, Topology};
use genz_fabric::{Node, NodeId, Span, Time};
use genz_linux::{LinkKind, Linux, LinuxNode, Options, Watcher};
use genz_wire::message::WriteMsg;
use genz_wire::{GlobalId, Header, Packet};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Serialize, Deserialize)]
enum Do {
    Send { to: GlobalId, packets: u32 },
    Expect(u32),
    Echo(ByteBuf),
    WakeAt(Time),
    Knock,
    Panic,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Said {
    Got { in_order: bool, at: Time },
    Echo(ByteBuf),
    Woke(Time),
    Knocked(u32),
}

#[derive(Default)]
struct Tester {
    header: Header,
    to_send: std::ops::Range<u32>,
    received: Vec<u32>,
    expected: Option<u32>,
    wake_at: Option<Time>,
    door: Option<(UnixStream, UnixStream)>,
    said: VecDeque<Said>,
}

impl Tester {
    fn check(&mut self, at: Time) {
        if self.expected.take_if(|expected| self.received.len() >= *expected as usize).is_some() {
            self.said.push_back(Said::Got { in_order: std::mem::take(&mut self.received).is_sorted(), at });
        }
    }
}

impl Node for Tester {
    type Control = Do;
    type Event = Said;

    fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        let packet = Packet::new(packet).unwrap();
        if packet.check_ecrc().is_ok() {
            self.received.push(WriteMsg::parse(packet).unwrap().msgid);
            self.check(now);
        }
    }

    fn handle_control(&mut self, now: Time, control: Do) {
        match control {
            Do::Send { to, packets } => (self.header.dst, self.to_send) = (to, 0..packets),
            Do::Expect(packets) => self.expected = Some(packets),
            Do::Echo(bytes) => self.said.push_back(Said::Echo(bytes)),
            Do::WakeAt(at) => self.wake_at = Some(at),
            Do::Knock => self.door.as_mut().unwrap().0.write_all(&[1]).unwrap(),
            Do::Panic => std::panic::resume_unwind(Box::new(())),
        }
        self.check(now);
    }

    fn handle_timeout(&mut self, now: Time) {
        self.said.extend(self.wake_at.take_if(|at| *at <= now).map(|_| Said::Woke(now)));
    }

    fn poll_transmit(&mut self, _: Time, space: &mut [u8]) -> Option<usize> {
        let msgid = self.to_send.next()?;
        Some(WriteMsg { header: self.header, msgid, payload: &[7; 256], ..WriteMsg::default() }.encode(space))
    }

    fn poll_event(&mut self) -> Option<Said> {
        self.said.pop_front()
    }

    fn poll_deadline(&self) -> Option<Time> {
        self.wake_at
    }
}

impl LinuxNode for Tester {
    fn start(&mut self, watcher: Watcher) -> io::Result<()> {
        watcher.watch(&self.door.insert(UnixStream::pair()?).1, 42)
    }

    fn handle_ready(&mut self, _: Time, token: u32) {
        self.door.as_mut().unwrap().1.read_exact(&mut [0]).unwrap();
        self.said.push_back(Said::Knocked(token));
    }
}

struct Fabric(Linux<Tester>);

impl Fabric {
    fn start(spec: Spec, config: Config, link: LinkKind) -> Option<Self> {
        let topology = Arc::new(spec.build().unwrap());
        let make = |node| Tester { header: Header::new(topology.address(node), GlobalId(0)), ..Tester::default() };
        match Linux::new(topology.clone(), config, Options { link, ..Options::default() }, make) {
            Err(error) if error.is_forbidden() && std::env::var_os("CI").is_none() => {
                // The test harness hides what `eprintln!` prints in a test that passes.
                let _ = writeln!(io::stderr(), "skipped: {error}");
                None
            }
            started => Some(Self(started.unwrap())),
        }
    }

    fn veth(shape: &str) -> Option<Self> {
        Self::start(shape.parse().unwrap(), Config::default(), LinkKind::Veth)
    }

    fn id(&self, name: &str) -> NodeId {
        self.0.topology().find(name).unwrap()
    }

    fn tell(&mut self, name: &str, what: Do) {
        self.0.control(self.id(name), what).unwrap();
    }

    fn hear(&mut self) -> (NodeId, Said) {
        let Event::Node(node, said) = self.event() else { panic!("a node or a link has failed") };
        (node, said)
    }

    fn event(&mut self) -> Event<Said> {
        self.0.next_event(self.0.now() + Span::from_ms(20_000)).unwrap().expect("an event within 20 s")
    }

    /// Sends `packets`, waits for `expected` of them, and gives whether they came in order and how long that took.
    fn transfer(&mut self, from: &str, to: &str, packets: u32, expected: u32) -> (bool, Span) {
        let began = self.0.now();
        self.tell(to, Do::Expect(expected));
        self.tell(from, Do::Send { to: self.0.topology().address(self.id(to)), packets });
        match self.hear() {
            (node, Said::Got { in_order, at }) if node == self.id(to) => (in_order, at - began),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn packets_cross_three_switches_in_order_on_every_kind_of_link() {
    let small = Config { mtu: Some(1500), ..Config::default() };
    let single = Config { packets_per_frame: Some(1), ..Config::default() };
    for link in [LinkKind::Veth, LinkKind::Tap] {
        for config in [Config::default(), small.clone(), single.clone()] {
            let Some(mut fabric) = Fabric::start("tree:2x2".parse().unwrap(), config, link) else { continue };
            let packets = fabric.0.window_limit().unwrap().min(450);
            for (from, to) in [("e0", "e3"), ("e3", "a1"), ("a2", "e1")] {
                assert!(fabric.transfer(from, to, packets, packets).0);
            }
            let total = fabric.0.finish().unwrap().total();
            assert_eq!((total.packets, total.kernel_drops, total.refused), (12 * u64::from(packets), 0, 0));
        }
    }
}

#[test]
fn an_accelerator_on_a_real_link_has_its_own_process() {
    let text = "version = 1\nshape = 'star:2'\nlinks = [{ ends = ['a0', 's0'] }]";
    let Some(mut fabric) = Fabric::start(Spec::from_toml(text).unwrap(), Config::default(), LinkKind::Veth) else {
        return;
    };
    assert_ne!(fabric.0.pid(fabric.id("a0")), fabric.0.pid(fabric.id("s0")));
    assert!(fabric.transfer("e0", "a0", 10, 10).0);
}

#[test]
fn a_shaped_link_is_no_faster_than_it_was_told() {
    let spec = Spec::from_toml("version = 1\nshape = 'star:2'\nrate = '10Mb/s'\ndelay = '10ms'").unwrap();
    let Some(mut fabric) = Fabric::start(spec, Config::default(), LinkKind::Veth) else { return };
    let (in_order, took) = fabric.transfer("e0", "e1", 100, 100);
    assert!(in_order && took > Span::from_ms(20) + Span::from_ns(100 * 256 * 800), "{took}");
}

#[test]
fn faults_can_be_switched_on_for_one_link() {
    let Some(mut fabric) = Fabric::veth("star:2") else { return };
    let link = fabric.0.topology().find_link("e0-s0");
    let faults = Faults { loss: 0.1, duplicate: 0.1, reorder: 0.1, corrupt: 0.1, down: false };
    fabric.0.set_faults(link, faults, Time::ZERO).unwrap();
    fabric.transfer("e0", "e1", 200, 120);
    let stats = fabric.0.stats().unwrap();
    let [sent, _] = stats.links[link.unwrap().0 as usize];
    assert!([sent.lost, sent.duplicated, sent.reordered, sent.corrupted].iter().all(|count| (5..50).contains(count)));
    assert_eq!(stats.total().lost, sent.lost);
}

#[test]
fn frames_that_overflow_a_stopped_nodes_buffer_are_counted() {
    let Some(mut fabric) = Fabric::veth("star:2") else { return };
    let (receiver, link) = (fabric.id("e1"), fabric.0.topology().find_link("e1-s0").unwrap().0 as usize);
    let pid = Pid::from_raw(fabric.0.pid(receiver).unwrap() as i32);
    fabric.0.tolerate_silence(Span::from_ms(100));
    kill(pid, Signal::SIGSTOP).unwrap();
    let deadline = fabric.0.now() + Span::from_ms(60_000);
    while fabric.0.stats().unwrap().links[link][1].bytes < 10 << 20 && fabric.0.now() < deadline {
        fabric.tell("e0", Do::Send { to: fabric.0.topology().address(receiver), packets: 1_000 });
    }
    assert!(fabric.0.is_silent(receiver));
    kill(pid, Signal::SIGCONT).unwrap();
    while fabric.0.stats().unwrap().links[link][0].kernel_drops == 0 {
        assert!(fabric.0.next_event(fabric.0.now() + Span::from_ms(10)).is_ok() && fabric.0.now() < deadline);
    }
}

#[test]
fn large_messages_to_and_from_every_node_do_not_deadlock() {
    let Some(mut fabric) = Fabric::veth("star:2") else { return };
    let bytes = ByteBuf::from(vec![9; 4 << 20]);
    for name in ["e0", "e0", "e1", "a0"] {
        fabric.tell(name, Do::Echo(bytes.clone()));
    }
    assert!((0..4).all(|_| fabric.hear().1 == Said::Echo(bytes.clone())));
}

#[test]
fn a_node_wakes_for_its_deadline_and_for_its_own_descriptors() {
    let Some(mut fabric) = Fabric::veth("star:1") else { return };
    // The second deadline is later than the alarm that the first one set.
    for _ in 0..2 {
        let at = fabric.0.now() + Span::from_ms(20);
        fabric.tell("e0", Do::WakeAt(at));
        fabric.tell("e0", Do::WakeAt(at + Span::from_ms(10)));
        assert!(matches!(fabric.hear().1, Said::Woke(woke) if woke >= at));
    }
    let Some(mut fabric) = Fabric::veth("star:1") else { return };
    fabric.tell("e0", Do::Knock);
    assert_eq!(fabric.hear().1, Said::Knocked(42));
}

#[test]
fn a_crash_is_an_error_a_kill_is_an_event_and_the_rest_keeps_running() {
    for link in [LinkKind::Veth, LinkKind::Tap] {
        let Some(mut fabric) = Fabric::start("tree:2x3".parse().unwrap(), Config::default(), link) else { continue };
        for names in [&["s2", "a2"][..], &["a1"]] {
            fabric.0.kill(fabric.id(names[0]), Time::ZERO).unwrap();
            names.iter().for_each(|name| assert_eq!(fabric.event(), Event::Unreachable(fabric.id(name))));
        }
        fabric.tell("a1", Do::Echo(ByteBuf::new()));
        fabric.tell("e2", Do::Panic);
        let crash = fabric.0.next_event(fabric.0.now() + Span::from_ms(20_000)).unwrap_err();
        assert!(matches!(&crash, Error::Crashed { name, how, .. } if name == "e2" && how == "it panicked"), "{crash}");
        assert!(fabric.transfer("e0", "e1", 10, 10).0);
        fabric.0.stats().unwrap();
        assert_eq!([fabric.0.pid(fabric.id("e2")), fabric.0.pid(fabric.id("s2"))], [None, None]);
        assert!(fabric.0.next_event(Time::ZERO).unwrap().is_none());
    }
}

#[test]
fn a_node_that_cannot_be_made_stops_the_start() {
    let Some(_) = Fabric::veth("star:1") else { return };
    let topology = Arc::new(Topology::parse("star:3").unwrap());
    let make = |node| if node == NodeId(1) { std::panic::resume_unwind(Box::new(())) } else { Tester::default() };
    let error = Linux::new(topology, Config::default(), Options::default(), make).err().unwrap();
    assert_eq!(error.to_string(), "e1 crashed: it panicked");
}

#[test]
fn dropping_the_driver_ends_every_process() {
    let Some(fabric) = Fabric::veth("tree:2x2") else { return };
    let folders: Vec<_> =
        fabric.0.topology().nodes().iter().map(|&node| format!("/proc/{}", fabric.0.pid(node).unwrap())).collect();
    assert!(folders.iter().all(|folder| Path::new(folder).exists()));
    drop(fabric);
    assert!(!folders.iter().any(|folder| Path::new(folder).exists()));
}
