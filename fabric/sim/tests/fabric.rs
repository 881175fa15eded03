//! The simulator under nodes that only send, receive and sleep.

use std::collections::VecDeque;
use std::sync::Arc;

use genz_fabric::driver::{Config, Costs, Driver, Event, Faults};
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::Topology;
use genz_fabric::units::Rate;
use genz_fabric::{Node, NodeId, Span, Time};
use genz_sim::Sim;
use genz_wire::collective::Head;
use genz_wire::memory::Write;
use genz_wire::multicast::Encap;
use genz_wire::train::Train;
use genz_wire::{GlobalId, Header, MAX_PACKET, MAX_PAYLOAD, Packet};

#[derive(Default)]
struct Probe {
    outbox: VecDeque<Vec<u8>>,
    alarm: Option<Time>,
    events: VecDeque<Seen>,
}

enum Order {
    Send(Vec<u8>),
    Alarm(Option<Time>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Seen {
    Tag(u16),
    Train(usize),
    Damaged,
    Alarm,
}

impl Node for Probe {
    type Control = Order;
    type Event = Seen;

    fn handle_packet(&mut self, _: Time, packet: &[u8]) {
        let intact = Packet::new(packet).ok().filter(|packet| packet.check_ecrc().is_ok());
        self.events.push_back(intact.map_or(Seen::Damaged, |packet| Seen::Tag(packet.header().tag)));
    }

    fn handle_train(&mut self, _: Time, train: Train<'_>) {
        self.events.push_back(Seen::Train(train.run().count()));
    }

    fn handle_control(&mut self, _: Time, order: Order) {
        match order {
            Order::Send(packet) => self.outbox.push_back(packet),
            Order::Alarm(at) => self.alarm = at,
        }
    }

    fn handle_timeout(&mut self, now: Time) {
        self.events.extend(self.alarm.take_if(|at| *at <= now).map(|_| Seen::Alarm));
    }

    fn poll_transmit(&mut self, _: Time, space: &mut [u8]) -> Option<usize> {
        let packet = self.outbox.pop_front()?;
        space[..packet.len()].copy_from_slice(&packet);
        Some(packet.len())
    }

    fn poll_event(&mut self) -> Option<Seen> {
        self.events.pop_front()
    }

    fn poll_deadline(&self) -> Option<Time> {
        self.alarm
    }
}

/// A fabric on which a byte takes 1 ns and a link's delay is 100 ns.
fn fabric(shape: &str, settings: &str, config: Config) -> Sim<Probe> {
    let text = format!("version = 1\nshape = '{shape}'\nrate = '8Gb/s'\ndelay = '100ns'\n{settings}");
    Sim::new(Arc::new(Topology::from_toml(&text).unwrap()), config, |_| Probe::default()).unwrap()
}

fn encoded(encode: impl FnOnce(&mut [u8]) -> usize) -> Vec<u8> {
    let mut space = [0; MAX_PACKET];
    let len = encode(&mut space);
    space[..len].to_vec()
}

/// Sends packets of 200 bytes, 176 of them payload, tagged from 0.
fn send(sim: &mut Sim<Probe>, from: &str, to: &str, packets: u16) {
    let [from, to] = [from, to].map(|name| sim.topology().find(name).unwrap());
    for tag in 0..packets {
        let header = Header { tag, ..Header::new(sim.topology().address(from), sim.topology().address(to)) };
        let packet = encoded(|space| Write { header, payload: &[1; 176], ..Write::default() }.encode(space));
        sim.control(from, Order::Send(packet)).unwrap();
    }
}

/// Runs to the end, and gives each event's time in ns and its node.
fn run(sim: &mut Sim<Probe>) -> Vec<(u64, u32, Seen)> {
    let next = || sim.next_event(Time::NEVER).unwrap().map(|event| (sim.now().as_ns(), event));
    let of_node = |(at, event)| if let Event::Node(node, seen) = event { Some((at, node.0, seen)) } else { None };
    let events = std::iter::from_fn(next).take(100_000).filter_map(of_node).collect();
    assert_eq!(sim.in_flight(), 0);
    events
}

fn ns(ns: u64) -> Time {
    Time::ZERO + Span::from_ns(ns)
}

#[test]
fn packets_take_the_time_that_rates_delays_and_costs_give() {
    let free = Costs::default();
    let accelerator_rate = Some(Rate::from_gbps(4));
    for (to, costs, times) in [
        ("e1", free, [600, 800]),
        ("e1", Costs { switch_latency: Span::from_ns(30), ..free }, [630, 830]),
        ("e1", Costs { loggp: true, ..free }, [376, 552]),
        ("a0", free, [400, 600]),
        ("a0", Costs { accelerator_latency: Span::from_ns(7), accelerator_rate, ..free }, [707, 1107]),
    ] {
        let mut sim = fabric("star:2", "", Config { costs, ..Config::default() });
        send(&mut sim, "e0", to, 2);
        assert_eq!(run(&mut sim).iter().map(|event| event.0).collect::<Vec<_>>(), times, "{costs:?}");
    }
}

#[test]
fn a_node_is_asked_for_a_packet_only_when_its_link_is_free() {
    let mut sim = fabric("star:2", "", Config::default());
    send(&mut sim, "e0", "e1", 10);
    assert!(sim.next_event(ns(399)).unwrap().is_none());
    assert_eq!((sim.now(), sim.node(NodeId(0)).outbox.len()), (ns(399), 8));
}

#[test]
fn a_fat_tree_carries_its_bisection() {
    let mut sim = fabric("fat-tree:4", "", Config::default());
    (0..16).for_each(|from| send(&mut sim, &format!("e{from}"), &format!("e{}", (from + 8) % 16), 100));
    assert_eq!(run(&mut sim).last().unwrap().0, 6 * 300 + 99 * 200);
}

#[test]
fn many_to_one_queues_and_drops_only_with_a_buffer() {
    for (settings, delivered, peak) in [("", 100, 51 * 200), ("buffer = 2000", 59, 2000)] {
        let mut sim = fabric("star:3", settings, Config::default());
        send(&mut sim, "e0", "e2", 50);
        send(&mut sim, "e1", "e2", 50);
        assert_eq!(run(&mut sim).len() as u64, delivered);
        let port = sim.finish().unwrap().links[2][1];
        assert_eq!((port.packets, port.dropped, port.peak_queue_bytes), (delivered, 100 - delivered, peak));
    }
}

#[test]
fn one_seed_gives_one_capture() {
    let folder = tempfile::tempdir().unwrap();
    let [first, again, other] = [1, 1, 2].map(|seed| {
        let faults = Faults { loss: 0.05, duplicate: 0.05, reorder: 0.05, corrupt: 0.05, down: false };
        let path = folder.path().join("run.pcapng");
        let mut sim =
            fabric("torus:3x3", "", Config { seed, faults, capture: Some(path.clone()), ..Config::default() });
        send(&mut sim, "e0", "e4", 300);
        let events = run(&mut sim);
        let tags = || events.iter().filter_map(|event| if let Seen::Tag(tag) = event.2 { Some(tag) } else { None });
        assert!(!tags().is_sorted() && events.iter().any(|event| event.2 == Seen::Damaged));
        sim.finish().unwrap();
        std::fs::read(path).unwrap()
    });
    assert!(first == again && first != other);
}

#[test]
fn a_link_fails_and_recovers_on_time() {
    let mut sim = fabric("star:2", "", Config::default());
    let link = sim.topology().find_link("s0-e0");
    sim.set_faults(link, Faults { down: true, ..Faults::default() }, ns(350)).unwrap();
    sim.set_faults(link, Faults::default(), ns(750)).unwrap();
    send(&mut sim, "e0", "e1", 5);
    assert_eq!(run(&mut sim), [(600, 1, Seen::Tag(0)), (1400, 1, Seen::Tag(4))]);
    assert_eq!(sim.stats().unwrap().total().lost, 3);
}

#[test]
fn the_dead_neither_send_nor_receive_nor_wake() {
    for (victim, delivered) in [("e0", 4), ("e1", 1), ("s0", 2), ("a0", 10)] {
        let mut sim = fabric("star:2", "", Config::default());
        let (victim, accelerator) = (sim.topology().find(victim).unwrap(), sim.topology().accelerators()[0]);
        sim.control(accelerator, Order::Alarm(Some(ns(5_000)))).unwrap();
        sim.kill(victim, ns(800)).unwrap();
        send(&mut sim, "e0", "e1", 10);
        let woke = usize::from(victim.0 < 2);
        assert_eq!(run(&mut sim).len(), delivered + woke, "{victim:?}");
    }
}

#[test]
fn a_timer_follows_its_deadline_and_a_cancelled_one_leaves_the_clock_alone() {
    let mut sim = fabric("star:1", "", Config::default());
    for at in [500, 100, 300] {
        sim.control(NodeId(0), Order::Alarm(Some(ns(at)))).unwrap();
    }
    assert_eq!(run(&mut sim), [(300, 0, Seen::Alarm)]);
    assert_eq!(sim.now(), ns(300));
}

#[test]
fn multicast_reaches_each_member_once_on_a_graph_with_loops() {
    let (mut sim, mgid) = (fabric("ring:3", "", Config::default()), GlobalId(7));
    for (switch, ports) in [("s0", "e0 s1"), ("s1", "s0 e1 s2"), ("s2", "s1 e2")] {
        let find = |name| sim.topology().find(name).unwrap();
        let (switch, ports) = (find(switch), ports.split(' ').map(find).collect());
        sim.configure(switch, SwitchControl::Multicast { mgid, ports, first: vec![] }).unwrap();
    }
    let (header, inner) = (Header::new(GlobalId(0), mgid), encoded(|space| Write::default().encode(space)));
    let packet = encoded(|space| Encap { header, reliable: false, inner: &inner }.encode(space));
    sim.control(NodeId(0), Order::Send(packet)).unwrap();
    assert_eq!(run(&mut sim).iter().map(|event| event.1).collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn a_script_can_drop_exactly_one_packet() {
    let mut sim = fabric("star:2", "", Config::default());
    sim.intercept(|crossing| crossing.to != NodeId(1) || Packet::new(crossing.packet).unwrap().header().tag != 1);
    send(&mut sim, "e0", "e1", 3);
    assert_eq!(run(&mut sim), [(600, 1, Seen::Tag(0)), (1000, 1, Seen::Tag(2))]);
}

#[test]
fn a_train_arrives_with_its_last_packet_and_a_loss_splits_it() {
    for (lost, lengths) in [(None, &[5][..]), (Some(1), &[1, 3]), (Some(4), &[4])] {
        let mut sim = fabric("star:2", "", Config { train_bytes: Some(4096), ..Config::default() });
        sim.intercept(move |crossing| Some(Packet::new(crossing.packet).unwrap().header().tag) != lost);
        let packet = |tag| {
            let header = Header { tag, ..Header::new(GlobalId(0), GlobalId(1)) };
            let head = Head { header, segment: tag.into(), ..Head::default() };
            encoded(|space| head.encode(None, None, &[7; MAX_PAYLOAD], space))
        };
        sim.control(NodeId(0), Order::Send((0..5).flat_map(packet).collect())).unwrap();
        let (size, relayed) = (packet(0).len() as u64, lengths.iter().sum::<usize>() as u64);
        // The switch has the first hop's packets at one moment, and sends each train on behind the last.
        let arrivals = lengths.iter().scan(5 * size + 200, |at, &len| {
            *at += len as u64 * size;
            Some((*at, 1, Seen::Train(len)))
        });
        assert_eq!(run(&mut sim), arrivals.collect::<Vec<_>>());
        let total = sim.finish().unwrap().total();
        assert_eq!((total.packets, total.bytes, total.lost), (5 + relayed, (5 + relayed) * size, 5 - relayed));
    }
}
