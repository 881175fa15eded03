//! From a seed to a scenario.
//!
//! Fabrics and vectors are small, and windows are often tiny, so that a few milliseconds reach slot reuse, wrap-around
//! and every race. Heavy link faults stop long before any timeout, after which everything must finish.

use genz_collective::CollectiveParams;
use genz_fabric::rng::Rng;
use genz_fabric::topology::Topology;
use genz_lab::scenario::{Execute, FlowControl, Group, Late, Lateness, Quorum, Routing, Workload};
use genz_lab::{Activate, Algorithm, DataType, Filter, Kind, Op, Scenario, Skew, Span, Transfer, Trigger};
use genz_reduce::Reduction;
use genz_schedule::algorithms;

use super::models::{PAIRED, flow_scenario};

mod offered;
mod troubles;

pub(super) use offered::offered;

const TIMEOUT: Span = Span::from_ms(40);
/// Links number their random streams from 0.
const TRAIN_STREAM: u64 = u64::MAX;

/// The scenario of a seed.
pub fn scenario(seed: u64) -> Scenario {
    if seed % PAIRED == PAIRED - 1 {
        return flow_scenario(seed);
    }
    let mut random = Generator(Rng::new(seed));
    let mut scenario = Scenario::new(random.shape());
    scenario.seed = seed;
    let topology = Topology::parse(&scenario.topology).expect("the shapes are all valid");
    let ranks = random.fabric(&mut scenario, &topology);
    random.groups(&mut scenario, ranks);
    for nth in 0..random.one_of(&[1, 1, 2, 3, 4]) {
        let group = random.0.pick(&scenario.groups);
        let mut workload = random.workload(group);
        workload.concurrent = nth > 0 && random.chance(0.4);
        scenario.workloads.push(workload);
    }
    Generator(Rng::stream(seed, TRAIN_STREAM)).maybe(0.3, |random| random.trains(&mut scenario));
    if random.chance(0.8) {
        random.link_faults(&mut scenario, &topology);
    }
    if random.chance(0.2) {
        // As little as one packet, so that any circle of waiting would close.
        (scenario.flow_control, scenario.train_size) = (FlowControl::Credit, None);
        // With less room than that, even a poll has a link to itself, and a large or lossy fabric would outlast the timeout.
        let least = if scenario.faults.is_empty() && ranks <= 16 { 1 } else { 300 };
        scenario.buffer = Some(random.one_of(&[least, 400, 1024, 4096]));
    }
    scenario.ecn = random.maybe(0.1, |random| random.one_of(&[300, 2000]));
    random.troubles(&mut scenario, &topology);
    scenario
}

struct Generator(Rng);

impl Generator {
    fn chance(&mut self, probability: f64) -> bool {
        self.0.chance(probability)
    }

    fn within(&mut self, least: u32, most: u32) -> u32 {
        least + self.0.below(u64::from(most - least) + 1) as u32
    }

    fn one_of<T: Copy>(&mut self, items: &[T]) -> T {
        *self.0.pick(items)
    }

    /// The first of `items` with this probability, and otherwise any.
    fn mostly_first<T: Copy>(&mut self, probability: f64, items: &[T]) -> T {
        if self.chance(probability) { items[0] } else { self.one_of(items) }
    }

    fn maybe<T>(&mut self, probability: f64, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.chance(probability).then(|| make(self))
    }

    /// Mostly within a few round trips, where the races are.
    fn moment(&mut self) -> Span {
        let most_ns = self.one_of(&[3_000, 10_000, 10_000, 40_000, 300_000]);
        Span::from_ns(self.within(0, most_ns).into())
    }

    fn shape(&mut self) -> String {
        let (a, b) = (self.within(2, 3), self.within(1, 4));
        if self.chance(0.005) {
            return self.large_shape();
        }
        match self.within(0, 18) {
            16..=17 => format!("rail:{a}x{b}"),
            18 => format!("rail:4x{}x2x2", a - 1),
            0..=2 => format!("star:{}", self.within(1, 9)),
            3..=6 => format!("tree:{a}x{b}"),
            7 => format!("tree:2x2x{}", a - 1),
            8..=9 => format!("clos:{a}x{b}x2"),
            10 => "fat-tree:4".into(),
            11..=12 => format!("ring:{}", 2 + b),
            13 => format!("mesh:{a}x2"),
            _ => format!("torus:{a}x3"),
        }
    }

    /// Up to 200 endpoints.
    fn large_shape(&mut self) -> String {
        let (a, b) = (self.within(4, 10), self.within(4, 20));
        match self.within(0, 6) {
            6 => format!("rail:{b}x{}", a.min(8)),
            0 => format!("star:{}", a * b),
            1 => format!("tree:{}x2x{b}", a / 2),
            2 => format!("clos:{a}x{b}x{}", self.within(2, 4)),
            3 => format!("fat-tree:{}", self.one_of(&[6, 8])),
            4 => format!("mesh:{a}x{}", b / 2),
            _ => format!("torus:{a}x{}", 2 + b / 4),
        }
    }

    /// Sets up the fabric, and gives the number of ranks.
    fn fabric(&mut self, scenario: &mut Scenario, topology: &Topology) -> u32 {
        let endpoints = topology.endpoints().len() as u32;
        scenario.ranks = self.maybe(0.3, |random| random.within(1, endpoints));
        scenario.placement = self.mostly_first(0.5, &["packed", "spread", "random"]).into();
        scenario.accelerators = self.maybe(0.25, |random| {
            let some: Vec<_> =
                topology.switches().iter().filter(|_| random.chance(0.4)).map(|&node| topology.name(node)).collect();
            if some.is_empty() { "none".into() } else { some.join(",") }
        });
        scenario.slots = self.maybe(0.15, |random| random.one_of(&[1, 2, 4, 8, 32]));
        scenario.window = self.maybe(0.6, |random| random.one_of(&[1, 2, 3, 4, 8]));
        scenario.slot_fallback = self.chance(0.2);
        scenario.trees = self.maybe(0.1, |random| random.within(2, 3));
        scenario.routing = self.mostly_first(0.7, &[Routing::Static, Routing::Adaptive]);
        scenario.local_rate = self.maybe(0.5, |_| 900_000_000_000).filter(|_| scenario.topology.starts_with("rail"));
        scenario.replicate = self.chance(0.7);
        scenario.execute = self.maybe(0.15, |_| Execute::Host);
        if self.chance(0.2) {
            scenario.overhead = Span::from_ns(self.within(0, 1000).into());
            scenario.switch_latency = Span::from_ns(self.within(0, 300).into());
            scenario.accelerator_latency = Span::from_ns(self.within(0, 300).into());
        }
        scenario.ranks.unwrap_or(endpoints)
    }

    /// The first group is everyone. The others overlap at random, and put their members in any order.
    fn groups(&mut self, scenario: &mut Scenario, ranks: u32) {
        scenario.groups.push(Group::new(Group::ALL, 0..ranks));
        for nth in 0..self.one_of(&[0, 0, 1, 2, 3]) {
            let mut members: Vec<_> = (0..ranks).collect();
            self.0.shuffle(&mut members);
            members.truncate(self.within(1, ranks) as usize);
            let mut group = Group::new(format!("g{nth}"), members);
            group.tenant = self.one_of(&[0, 0, 5]);
            scenario.groups.push(group);
        }
        for group in &mut scenario.groups {
            group.encapsulate = self.chance(0.15);
            group.first_collective = self.maybe(0.2, |random| (1 << 32) - u64::from(random.within(1, 4))).unwrap_or(0);
        }
    }

    fn workload(&mut self, group: &Group) -> Workload {
        let kinds: Vec<_> =
            [Kind::AllReduce].iter().chain(Kind::ALL).copied().filter(|kind| !kind.is_control()).collect();
        let kind = self.mostly_first(0.15, &kinds);
        let mut workload = Workload::new(kind);
        (workload.group, workload.timeout, workload.warmup) = (group.name.clone(), TIMEOUT, Some(0));
        workload.root = Some(self.one_of(&group.ranks));
        self.data(&mut workload, group.ranks.len() as u32);
        workload.algorithm = self.mostly_first(0.45, &algorithms::offering(kind));
        workload.tiles =
            self.maybe(0.3, |random| random.within(1, 5)).filter(|_| workload.algorithm == Algorithm::Ring);
        workload.transfer = self.mostly_first(0.4, Transfer::ALL);
        workload.ch = self.chance(0.3);
        workload.iterations = self.one_of(if group.ranks.len() > 16 { &[1, 2] } else { &[1, 1, 2, 3, 6] });
        workload.outstanding = self.one_of(&[1, 1, 2, 5]);
        self.skew(&mut workload, group);
        if kind.has_blocks() && workload.skew == Skew::Wait && self.chance(0.3) {
            let (size, most) = (group.ranks.len(), workload.count as u32);
            let mut row = || {
                Vec::from_iter((0..size).map(|_| (self.within(0, most) * u32::from(self.chance(0.8))).to_string()))
                    .join(",")
            };
            workload.counts =
                Some(Vec::from_iter((0..if kind == Kind::AllToAll { size } else { 1 }).map(|_| row())).join(";"));
        }
        workload
    }

    fn data(&mut self, workload: &mut Workload, members: u32) {
        let kind = workload.collective;
        workload.data_type =
            if self.chance(0.3) { self.one_of(&[DataType::F32, DataType::F64]) } else { self.one_of(DataType::ALL) };
        let filter = kind.is_filtered().then_some((Filter::Eq, [0; 32]));
        let reductions: Vec<_> =
            Op::ALL.iter().filter_map(|&op| Reduction::new(workload.data_type, op, filter).ok()).collect();
        let reduction = self.mostly_first(0.4, &reductions);
        workload.op = reduction.op();
        if filter.is_some() {
            workload.filter = Some((self.one_of(Filter::ALL), self.one_of(&["0", "1", "100"]).into()));
        }
        let element =
            if CollectiveParams::new(kind, 0).reduces() { reduction.carried_size() } else { reduction.input_size() };
        let blocks = if matches!(kind, Kind::AllGather | Kind::ReduceScatter | Kind::AllToAll) { members } else { 1 };
        // Rarely, a message is too long to be sent eagerly.
        let most_bytes =
            if members <= 4 && self.chance(0.02) { 160_000 } else { self.one_of(&[0, 64, 256, 600, 600, 2000, 4000]) };
        workload.count = self.within(u32::from(most_bytes > 0), (most_bytes / element as u32).div_ceil(blocks)).into();
    }

    fn skew(&mut self, workload: &mut Workload, group: &Group) {
        let reduces = CollectiveParams::new(workload.collective, 0).reduces();
        workload.skew = if reduces {
            self.mostly_first(0.35, Skew::ALL)
        } else {
            self.mostly_first(0.6, &[Skew::Wait, Skew::Solo])
        };
        workload.quorum = self.maybe(0.7, |random| Quorum::Ranks(random.within(1, group.ranks.len() as u32)));
        workload.grace = self.maybe(0.3, Self::moment).unwrap_or_default();
        workload.late_trigger = self.one_of(Trigger::ALL);
        workload.activate = self.one_of(Activate::ALL);
        for _ in 0..self.one_of(&[0, 0, 1, 1, 2, 3]) {
            workload.late.push(Late::fixed(self.one_of(&group.ranks), self.moment()));
        }
        if self.chance(0.3) {
            workload.late.push(Late::new([], Lateness::Uniform(Span::ZERO, self.moment())));
        }
    }

    /// Turns trains on. Plain reductions and messages form them.
    fn trains(&mut self, scenario: &mut Scenario) {
        scenario.train_size = Some(self.one_of(&[1024, 2048, 4096, 16_384]));
        self.lengthen(scenario);
    }

    /// Keeps several segments of long vectors in flight, mostly to accelerators.
    fn lengthen(&mut self, scenario: &mut Scenario) {
        scenario.window = self.maybe(0.6, |random| random.one_of(&[2, 3, 5, 8, 16]));
        for workload in &mut scenario.workloads {
            let size = workload.data_type.size() as u32;
            if self.chance(0.6) {
                workload.collective = self.mostly_first(0.6, &[Kind::AllReduce, Kind::Reduce]);
                workload.op = self.mostly_first(0.6, &[Op::Sum, Op::Product, Op::Max]);
                (workload.algorithm, workload.tiles, workload.filter, workload.counts) =
                    (Algorithm::Accelerator, None, None, None);
                workload.count = (self.within(800, 8000) / size).into();
            } else if workload.collective == Kind::Broadcast {
                workload.count = (self.within(800, 8000) / size).into();
            }
        }
    }
}
