//! Endpoints and accelerators in the simulator, driven by hand.

use std::sync::{Arc, Mutex};

use genz_accelerator::{Accelerator, Control};
use genz_collective::{AbortReason, CollectiveParams, Counters, GroupPlan, Timers};
use genz_endpoint::{Command, Completion, Endpoint, Error, Event, Post};
use genz_fabric::driver::{Config, Driver, Faults};
use genz_fabric::topology::{NodeKind, Topology};
use genz_fabric::{Node, NodeId, Span, Time};
use genz_manager::{GroupSpec, Manager, Output, Planner, Policy};
use genz_sim::Sim;
use genz_wire::Packet;
use genz_wire::collective::{Collective, DataType, Head, Kind};

pub const TIMEOUT: Span = Span::from_ms(1_000);

pub const KINDS: [Kind; 9] = [
    Kind::Barrier,
    Kind::Broadcast,
    Kind::Scatter,
    Kind::Gather,
    Kind::AllGather,
    Kind::Reduce,
    Kind::AllReduce,
    Kind::ReduceScatter,
    Kind::AllToAll,
];

pub struct Bench {
    pub sim: Sim<Part>,
    pub manager: Manager,
    pub plan: Arc<GroupPlan>,
    /// By endpoint, in the order in which they came.
    completions: Vec<Vec<Completion>>,
    pub others: Vec<(NodeId, Event)>,
}

pub enum Part {
    Endpoint(Box<Endpoint>),
    Accelerator(Box<Accelerator>),
}

macro_rules! either {
    ($part:expr, $node:ident => $call:expr) => {
        match $part {
            Part::Endpoint($node) => $call,
            Part::Accelerator($node) => $call,
        }
    };
}

pub enum Order {
    Command(Command),
    Control(Control),
    /// As if it had come off the link.
    Packet(Vec<u8>),
}

/// Each packet that has crossed a link, with the name of the node that it reached.
pub type Tap = Arc<Mutex<Vec<(String, Vec<u8>)>>>;

impl Bench {
    /// One group of all the endpoints.
    pub fn new(shape: &str) -> Self {
        Self::with(Topology::parse(shape).unwrap(), Config::default(), |_| {})
    }

    /// The same with few polls, for tests that sit out a timeout many times or with many members.
    pub fn patient(shape: &str) -> Self {
        Self::with(Topology::parse(shape).unwrap(), Config::default(), |spec| spec.timers.poll = TIMEOUT / 128)
    }

    pub fn with(topology: Topology, config: Config, adjust: impl FnOnce(&mut GroupSpec)) -> Self {
        let topology = Arc::new(topology);
        let make = |node| match topology.kind(node) {
            NodeKind::Endpoint => Part::Endpoint(Box::new(Endpoint::new(topology.clone(), Default::default()))),
            _ => Part::Accelerator(Box::default()),
        };
        let mut sim = Sim::new(topology.clone(), config, make).unwrap();
        let planner = Planner::new(topology.clone(), None);
        let mut manager = Manager::new(planner, Vec::new(), Policy::default(), |members, _| spec(members));
        let mut spec = spec(topology.endpoints().to_vec());
        adjust(&mut spec);
        let plan = create(&mut sim, &mut manager, &spec);
        let completions = topology.endpoints().iter().map(|_| Vec::new()).collect();
        Self { sim, manager, plan, completions, others: Vec::new() }
    }

    /// Makes another group, which the other methods then use, and gives the last one.
    pub fn regroup(&mut self, members: impl IntoIterator<Item = u32>) -> Arc<GroupPlan> {
        let plan = create(&mut self.sim, &mut self.manager, &spec(members.into_iter().map(NodeId).collect()));
        std::mem::replace(&mut self.plan, plan)
    }

    pub fn node(&self, name: &str) -> NodeId {
        self.sim.topology().find(name).unwrap()
    }

    pub fn tell(&mut self, rank: u32, command: Command) {
        self.sim.control(self.plan.members[rank as usize].node, Order::Command(command)).unwrap();
    }

    pub fn inject(&mut self, name: &str, packet: &[u8]) {
        self.sim.control(self.node(name), Order::Packet(packet.to_vec())).unwrap();
    }

    pub fn submit(&mut self, rank: u32, post: Post) {
        self.tell(rank, Command::Post(Box::new(post)));
    }

    /// Posts with the rank's [`input`].
    pub fn post(&mut self, rank: u32, params: CollectiveParams) {
        self.submit(rank, self.post_of(rank, params));
    }

    pub fn post_of(&self, rank: u32, params: CollectiveParams) -> Post {
        let len = params.blocks(rank, self.plan.size()).0 * params.count;
        Post::new(self.plan.id, 0, params, bytes(&input(rank, len)).into())
    }

    pub fn post_all(&mut self, params: CollectiveParams) {
        self.post_all_but(&[], params);
    }

    pub fn post_all_but(&mut self, late: &[u32], params: CollectiveParams) {
        (0..self.plan.size()).filter(|rank| !late.contains(rank)).for_each(|rank| self.post(rank, params));
    }

    pub fn run_for(&mut self, span: Span) {
        let until = self.sim.now() + span;
        while let Some(event) = self.sim.next_event(until).unwrap() {
            let genz_fabric::driver::Event::Node(node, event) = event else { continue };
            match event {
                Event::Completed(completion) => self.completions[node.0 as usize].push(*completion),
                other => self.others.push((node, other)),
            }
        }
    }

    /// Runs past every timeout, and checks that no living node has any state left.
    pub fn settle(&mut self) {
        self.run_for(TIMEOUT * 3);
        for (node, part) in self.parts().filter(|&(node, _)| !self.sim.is_dead(node)) {
            let (idle, waits) = either!(part, node => (node.is_idle(), node.waits()));
            assert!(
                idle && part.poll_deadline().is_none(),
                "{} is not idle: {waits:?}",
                self.sim.topology().name(node)
            );
        }
    }

    /// The rank's completions in this group since this was last asked.
    pub fn take(&mut self, rank: u32) -> Vec<Completion> {
        let node = self.plan.members[rank as usize].node;
        self.completions[node.0 as usize].extract_if(.., |completion| completion.group == self.plan.id).collect()
    }

    pub fn take_one(&mut self, rank: u32) -> Completion {
        let mut all = self.take(rank);
        assert_eq!(all.len(), 1, "rank {rank} has these completions: {all:?}");
        all.remove(0)
    }

    /// Settles, and checks that every rank has the right result, and nothing else.
    pub fn expect_right(&mut self, params: CollectiveParams) -> Vec<Completion> {
        self.settle();
        let size = self.plan.size();
        let check = |rank| {
            let completion = self.take_one(rank);
            assert_eq!(
                completion.result.as_ref().map(|outcome| outcome.responders),
                Ok(size),
                "rank {rank}: {params:?}"
            );
            assert!(
                completion.output.bytes() == Some(&bytes(&expected(params, rank, size))),
                "rank {rank}: {params:?}"
            );
            completion
        };
        (0..size).map(check).collect()
    }

    pub fn counters(&self) -> Counters {
        let mut sum = Counters::default();
        for (_, part) in self.parts() {
            sum += either!(part, node => node.counters());
        }
        sum
    }

    /// Loses the first collective packet that is about to reach `name` and that `wanted` picks.
    pub fn lose_one(&mut self, name: &str, wanted: impl Fn(&Head) -> bool + Send + 'static) {
        let (node, mut lost) = (self.node(name), false);
        self.sim.intercept(move |crossing| {
            let this = !lost && crossing.to == node && head(crossing.packet).is_some_and(|head| wanted(&head));
            lost |= this;
            !this
        });
    }

    pub fn tap(&mut self) -> Tap {
        let (tap, topology) = (Tap::default(), self.sim.topology().clone());
        let seen = tap.clone();
        self.sim.intercept(move |crossing| {
            seen.lock().unwrap().push((topology.name(crossing.to).to_owned(), crossing.packet.to_vec()));
            true
        });
        tap
    }

    fn parts(&self) -> impl Iterator<Item = (NodeId, &Part)> {
        let topology = self.sim.topology();
        topology.endpoints().iter().chain(topology.accelerators()).map(|&node| (node, self.sim.node(node)))
    }
}

fn spec(members: Vec<NodeId>) -> GroupSpec {
    GroupSpec::new(members, Timers::new(Span::from_us(50), TIMEOUT))
}

fn create(sim: &mut Sim<Part>, manager: &mut Manager, spec: &GroupSpec) -> Arc<GroupPlan> {
    let plan = manager.create(spec).unwrap();
    while let Some((node, output)) = manager.poll_output() {
        match output {
            Output::Configure(control) => sim.configure(node, control),
            Output::Join(plan, rank) if rank < plan.size() => {
                sim.control(node, Order::Command(Command::Join { plan, rank }))
            }
            Output::Join(plan, vertex) => sim.control(node, Order::Control(Control::Join { plan, vertex })),
            other => panic!("{other:?}"),
        }
        .unwrap();
    }
    plan
}

pub fn lossy(seed: u64) -> Config {
    Config {
        seed,
        faults: Faults { loss: 0.1, duplicate: 0.1, reorder: 0.1, corrupt: 0.05, down: false },
        ..Config::default()
    }
}

pub fn tree() -> Topology {
    Topology::parse("tree:2x3").unwrap()
}

/// A collective of `u32`, rooted at rank 0.
pub fn params(kind: Kind, count: u32) -> CollectiveParams {
    CollectiveParams { data_type: DataType::U32, ..CollectiveParams::new(kind, count) }
}

pub fn input(rank: u32, len: u32) -> Vec<u32> {
    (0..len).map(|index| (rank + 1).wrapping_mul(0x9e37_79b9).wrapping_add(index * (rank + 3))).collect()
}

pub fn sum(ranks: impl IntoIterator<Item = u32>, len: u32) -> Vec<u32> {
    let add = |all: Vec<u32>, rank| all.iter().zip(input(rank, len)).map(|(a, b)| a.wrapping_add(b)).collect();
    ranks.into_iter().fold(vec![0; len as usize], add)
}

pub fn expected(params: CollectiveParams, rank: u32, size: u32) -> Vec<u32> {
    let CollectiveParams { count, root, .. } = params;
    let share = |whole: Vec<u32>| whole[(rank * count) as usize..][..count as usize].to_vec();
    match params.kind {
        Kind::Gather | Kind::Reduce if rank != root => Vec::new(),
        Kind::Broadcast => input(root, count),
        Kind::Scatter => share(input(root, size * count)),
        Kind::Gather | Kind::AllGather => (0..size).flat_map(|from| input(from, count)).collect(),
        Kind::Reduce | Kind::AllReduce => sum(0..size, count),
        Kind::ReduceScatter => share(sum(0..size, size * count)),
        Kind::AllToAll => (0..size).flat_map(|from| share(input(from, size * count))).collect(),
        _ => Vec::new(),
    }
}

pub fn bytes(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn head(packet: &[u8]) -> Option<Head> {
    Packet::new(packet).and_then(Collective::parse).ok().map(|packet| packet.head)
}

/// The abort reason and its words.
pub fn ended(completion: &Completion) -> (&AbortReason, String) {
    match &completion.result {
        Err(error @ Error::Ended { reason, .. }) => (reason, error.to_string()),
        other => panic!("it was not ended: {other:?}"),
    }
}

impl Node for Part {
    type Control = Order;
    type Event = Event;

    fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        either!(self, node => node.handle_packet(now, packet));
    }

    fn handle_control(&mut self, now: Time, order: Order) {
        match (self, order) {
            (part, Order::Packet(packet)) => part.handle_packet(now, &packet),
            (Self::Endpoint(endpoint), Order::Command(command)) => endpoint.handle_control(now, command),
            (Self::Accelerator(accelerator), Order::Control(control)) => accelerator.handle_control(now, control),
            _ => panic!("an order for another kind of node"),
        }
    }

    fn handle_timeout(&mut self, now: Time) {
        either!(self, node => node.handle_timeout(now));
    }

    fn poll_transmit(&mut self, now: Time, space: &mut [u8]) -> Option<usize> {
        either!(self, node => node.poll_transmit(now, space))
    }

    fn poll_event(&mut self) -> Option<Event> {
        match self {
            Self::Endpoint(endpoint) => endpoint.poll_event(),
            Self::Accelerator(_) => None,
        }
    }

    fn poll_deadline(&self) -> Option<Time> {
        either!(self, node => node.poll_deadline())
    }
}
